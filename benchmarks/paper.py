"""The paper's Tables 1 and 2 and Figures 2 to 4. `make paper` runs these steps, in this order:

    ode        get the logs, and fit the ODE, its linearisation and our own model
    ude        fit the UDE
    row NAME   train or solve one controller, and run its C in the emulated Due
    report     write results.csv, tables.md and the figures

Every run is emulated, against a simulated plant.
"""

import argparse
import contextlib
import csv
import io
import json
from dataclasses import asdict
from pathlib import Path
from typing import Any, cast

import numpy as np

from benchmarks import empc, targets
from benchmarks.measuring import markdown
from tinydpc import (
    ROOT,
    artifacts,
    commands,
    device,
    logs,
    models,
    plots,
    problem,
    run_experiment,
    sysid,
)
from tinydpc.aeroshield import board
from tinydpc.arrays import Array
from tinydpc.control.region import survey
from tinydpc.control.rig import Rig
from tinydpc.errors import InputError, JobError
from tinydpc.files import write_atomically
from tinydpc.logs import records
from tinydpc.logs.runs import Run
from tinydpc.problem import Problem

# What the paper reports: RMSE in rad, memory in bytes, and the slowest step in ms.
PUBLISHED = {
    "linear-3": (0.0719, 7302, 2.50),
    "linear-6": (0.067, 9328, 3.73),
    "linear-12": (0.0355, 14656, 6.17),
    "empc-3": (0.0601, 16160, 1.93),
    "empc-6": (0.0548, 61008, 2.06),
    "ode-6": (0.1031, None, 6.46),
    "ode-12": (0.0772, None, 6.46),
    "ude-6": (0.1115, None, 6.46),
    "ude-12": (0.0925, None, 6.46),
    "default": (None, None, None),
}
PUBLISHED_FITS = {"ode": 84.26, "ude": 77.09, "linear": 55.93, "default": None}
LABELS = {"linear": "dpc-linear", "ode": "dpc-ode", "ude": "dpc-ude"}
COLUMNS = ["controller", "horizon", "rmse", "violations", "flash_bytes", "cycles"]
GENTLE = 1.0  # volts; on the virtual rig, the firmware's check before a run ends below this
EMPC_SECONDS = 120
NO_LOGS = (
    "No real log was given, so the paper's models were fitted to a simulation of its own Table 1. "
    "Such a fit only gives Table 1 back, so the tables of parameters and of fits are left out. "
    "For those, give logs of an AeroShield: make paper DATA=... VALIDATE=..."
)
EMULATED = (
    "The paper's figures are from a physical rig, on its own reference. Ours are from the emulated "
    "Due against simulated plants, on our own steps, and the cycles are modelled."
)


def load(name: str) -> Problem:
    return problem.load(None if name == "default" else ROOT / "examples" / "paper" / f"{name}.toml")


def fit_ode(out: Path, data: list[str], validate: str | None) -> None:
    """With no logs given, the paper's are simulated from its Table 1, and ours from our rig."""
    commands.identify(data=data, validate=validate, out=out / "default")
    commands.identify(load("ode"), data, validate, out=out / "ode", port="sim")
    fit(out, "linear")


def fit(out: Path, name: str) -> None:
    sources = artifacts.load(out / "ode" / "model.json")["logs"]
    commands.identify(load(name), sources["data"], sources["validate"], out=out / name)


class Handover(Rig):
    """The AeroShield while the firmware zeroes and checks it, and then the model under test.

    A linear or learned model is not valid for a hanging arm, so it would fail that check.
    """

    def __init__(self, model: models.Model) -> None:
        self.rig = run_experiment.make_rig(models.virtual_rig(load("default")), 0)
        self.next = run_experiment.make_rig(model, 0)

    def advance(self, volts: Any, seconds: float) -> None:
        self.rig = self.next if volts > GENTLE else self.rig
        self.rig.advance(volts, seconds)

    def measure(self) -> Array:
        return self.rig.measure()


def row(out: Path, name: str) -> None:
    kind, _, horizon = name.partition("-")
    family, folder = "linear" if kind == "empc" else kind, out / name
    p = load(family if kind == "empc" else name)
    write_atomically(folder / "model.json", (out / family / "model.json").read_bytes())
    plant = models.restore(p, artifacts.load(folder / "model.json"))
    result: dict[str, Any] = {
        "controller": LABELS.get(kind, kind),
        "horizon": int(horizon or p.controller.preview),
    }
    if kind == "empc":  # the paper keeps the state limits at N = 3 and 12, and drops them at 6
        solution = empc.solve(
            *empc.linear_model(plant), int(horizon), EMPC_SECONDS, state_limits=horizon != "6"
        )
        result |= {
            "size": f"{len(solution.regions)} regions",
            "complete": solution.complete,
            "table_bytes": solution.table_bytes,
        }
        empc.export(solution, folder / "c")
    else:
        with contextlib.suppress(JobError):  # a failed verdict is a result, and is reported
            commands.train(p, out=folder)
        commands.export(p, out=folder, unverified=True)
        verified = artifacts.load(folder / "verification.json")["passed"]
        result |= {"size": "-".join(map(str, p.controller.hidden)), "verified": verified}
    if name in PUBLISHED:
        cost, model = targets.step_cost(folder / "c"), models.for_control(plant)
        own, on_rig = (_run(plant, m, folder) for m in (model, models.virtual_rig(load("default"))))
        if own.stopped:
            raise JobError(f"{name} did not finish on its own model: {own.stopped}")
        skip = run_experiment.skipped(p, survey(model), len(own.r))
        result |= run_experiment.scores(p, own, skip) | {"flash_bytes": cost.flash_bytes}
        preview = 0 if kind == "empc" else p.controller.preview
        result["cycles"] = _cycles_along(own, folder, preview)
        result |= {
            "rig": run_experiment.scores(p, on_rig, skip),
            "rig_stopped": on_rig.stopped,
            "run": asdict(own),
        }
    write_atomically(folder / "row.json", json.dumps(result, default=np.ndarray.tolist))


def _run(plant: models.Model, behind: models.Model, folder: Path) -> Run:
    image = device.build_image(folder / "c", folder / "firmware")
    r = run_experiment.steps(plant.problem, survey(plant))
    return board.run(plant, "emulator", image, r[:, 0], "reference", Handover(behind))


def _cycles_along(run: Run, folder: Path, preview: int) -> int:
    """The slowest step around the run's changes of level, where a region search takes longest."""
    changes = np.flatnonzero(np.diff(run.r[:, 0]))
    samples = (changes[:, None] + np.arange(-preview, 30)).ravel()
    readings = np.hstack([run.y[samples], run.r[samples[:, None] + np.arange(preview + 1), 0]])
    return targets.run_m3(folder / "c", readings).cycles


def report(out: Path) -> None:
    rows = {name: json.loads((out / name / "row.json").read_text()) for name in PUBLISHED}
    text = io.StringIO()
    writer = csv.DictWriter(text, COLUMNS, extrasaction="ignore", lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows.values())
    write_atomically(out / "results.csv", text.getvalue())
    tables = "\n\n".join([*_table_1(out), *_table_2(out, rows)]) + "\n"
    write_atomically(out / "tables.md", tables)
    print(tables)
    _figure_2(out)
    for number, names in (
        (3, ["empc-6", "linear-6", "linear-12"]),
        (4, ["ode-6", "ode-12", "ude-6", "ude-12", "default"]),
    ):
        runs = {
            name: Run(**{key: cast(Any, np.array(a)) for key, a in rows[name]["run"].items()})
            for name in names
        }
        title = f"Figure {number}: each on its own model, in the emulated Due"
        plots.runs(out / f"figure{number}.png", title, load(names[1]), runs)


def _table_1(out: Path) -> list[str]:
    def identifiable(g: float, c: float, l: float, m: float, K: float) -> list[str]:  # noqa: E741
        return [f"{value:.4g}" for value in (l, K / m, c / m)]

    fitted = {name: artifacts.load(out / name / "model.json") for name in PUBLISHED_FITS}
    if fitted["ode"]["simulated"]:
        return [NO_LOGS]
    theirs = identifiable(**{name: entry.value for name, entry in load("ode").parameters.items()})
    values = zip(
        ["l, m", "K / m", "c / m"], theirs, identifiable(**fitted["ode"]["parameters"]), strict=True
    )
    fits = [
        [name, PUBLISHED_FITS[name], f"{fitted[name]['validation_fit'][0]:.1f}"] for name in fitted
    ]
    return [
        markdown(["Identifiable from Table 1", "Paper", "Ours"], [list(row) for row in values]),
        markdown(["Validation fit, %", "Paper, on its log", "Ours"], fits),
    ]


def _table_2(out: Path, rows: dict[str, Any]) -> list[str]:
    header = ["Controller", "N", "Size", "RMSE, paper", "RMSE, own model", "RMSE, virtual rig"]
    header += [
        "Violations, model / rig",
        "Verified",
        "Bytes, paper",
        "Bytes",
        "ms, paper",
        "Cycles",
    ]
    table = []
    for name, r in rows.items():
        rmse, size, ms = PUBLISHED[name]
        on_rig = "stopped by a guard" if r["rig_stopped"] else f"{r['rig']['rmse']:.4f}"
        verified = {True: "yes", False: "no", None: None}[r.get("verified")]
        table.append([r["controller"], r["horizon"], r["size"], rmse, f"{r['rmse']:.4f}", on_rig])
        violations = f"{r['violations']} / {r['rig']['violations']}"
        table[-1] += [violations, verified, size, r["flash_bytes"], ms, r["cycles"]]
    big = json.loads((out / "empc-12" / "row.json").read_text())
    ending = "is complete" if big["complete"] else f"was stopped after {EMPC_SECONDS} s"
    return [
        EMULATED,
        markdown(header, table),
        f"Explicit MPC at N = 12 {ending}: {big['size']}, {big['table_bytes']:,} B of tables.",
    ]


def _figure_2(out: Path) -> None:
    ode = artifacts.load(out / "ode" / "model.json")
    sources, simulated = ode["logs"], {}
    log = logs.read_log(Path(sources["validate"] or sources["data"][-1]), ["y", "u"], 0.01)
    record = records.Record("", *np.hsplit(log.values, 2))
    for name in PUBLISHED_FITS:
        fitted = artifacts.load(out / name / "model.json")
        if fitted["logs"] != sources:  # a model of another plant
            continue
        model = models.build(load(name), fitted["parameters"])
        score = sysid.score(models.for_control(model), [record])
        simulated[f"{name}, {score.fit[0]:.1f} %"] = score.simulated
    against = "a simulation of the paper's own Table 1" if ode["simulated"] else "the log"
    title = f"Figure 2: the models against {against}"
    plots.fit(out / "figure2.png", title, load("ode"), score.measured, simulated)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("step", choices=["ode", "ude", "row", "report"])
    parser.add_argument("name", nargs="?")
    parser.add_argument("--out", type=Path, default=Path("build/paper"))
    parser.add_argument("--data", action="append", default=[])
    parser.add_argument("--validate")
    args = parser.parse_args()
    steps = {
        "ode": lambda: fit_ode(args.out, args.data, args.validate),
        "ude": lambda: fit(args.out, "ude"),
        "row": lambda: row(args.out, args.name),
        "report": lambda: report(args.out),
    }
    try:
        steps[args.step]()
    except (InputError, JobError) as error:
        parser.exit(2 if isinstance(error, InputError) else 1, f"{error}\n")


if __name__ == "__main__":
    main()
