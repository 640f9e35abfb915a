"""The commands of the CLI, as plain functions: each reads its files, runs a stage and reports.

They are also the Python API. `problem` is a path, a loaded Problem, or None for the aeropendulum.
A stage whose inputs have not changed is not run again.
"""

import json
import shutil
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from tinydpc import (
    ROOT,
    artifacts,
    codegen,
    device,
    dpc,
    logs,
    models,
    plots,
    run_experiment,
    sysid,
)
from tinydpc.aeroshield import board
from tinydpc.aeroshield.board import VIRTUAL
from tinydpc.arrays import Array
from tinydpc.artifacts import Document
from tinydpc.control.controller import Controller
from tinydpc.control.region import survey
from tinydpc.errors import InputError, JobError
from tinydpc.export import fixed, twin
from tinydpc.files import write_atomically
from tinydpc.logs import records
from tinydpc.logs.runs import Run
from tinydpc.problem import Problem, load
from tinydpc.problem.schema import nearest
from tinydpc.verify import compare as comparing
from tinydpc.verify import trials as trying
from tinydpc.verify import verdict as judging

Source = Problem | Path | str | None
Where = Path | str


def init(folder: Where, example: str = "starter") -> Path:
    """Copy an example into a new folder, and return its problem file."""
    known = sorted(path.parent.name for path in ROOT.glob("examples/*/problem.toml"))
    if example not in known:
        raise InputError(f"there is no example {example}; {nearest(example, known)}")
    folder, source = Path(folder), ROOT / "examples" / example
    files = [source / "plant.py", source / "problem.toml"]
    for file in files:
        if (folder / file.name).exists():
            raise InputError(f"{folder / file.name} exists; choose another folder")
    folder.mkdir(parents=True, exist_ok=True)
    for file in files:
        shutil.copyfile(file, folder / file.name)
    print(f"Wrote plant.py and problem.toml in {folder}. Next: tinydpc run {folder}")
    return folder / "problem.toml"


def identify(
    problem: Source = None,
    data: Sequence[Where] | Where = (),
    validate: Where | None = None,
    *,
    columns: Mapping[str, str] | None = None,
    validate_columns: Mapping[str, str] | None = None,
    keep: bool = False,
    out: Where = "build",
    port: str | None = None,
    seed: int | None = None,
) -> Document:
    """Fit the plant to logs, or to two experiments recorded through the port; write model.json.

    With `keep` and no `data`, the existing model stays, or is fitted again to its own logs.
    """
    p, path = _problem(problem), Path(out) / "model.json"
    old, plant = artifacts.previous(path), artifacts.plant_digest(p)
    data = [data] if isinstance(data, Where) else list(data)
    if keep and old and not data:
        known = old["logs"]
        own_logs = not old["recorded"] and all(Path(log).exists() for log in known["data"])
        if old["plant"] == plant and not own_logs:
            return old
        if old["recorded"].get("port") not in VIRTUAL:
            data, validate = known["data"], known["validate"]
            columns, validate_columns = known["columns"], known["validate_columns"]
    recorded, origin = {}, ", ".join(map(str, data))
    if not data:
        if validate:
            raise InputError("a validation log needs a log to fit as well: give --data")
        port = board.choose_port(p, port)
        seed = old.get("recorded", {}).get("seed", 0) if seed is None else seed
        recorded = {"port": port, "seed": seed, "rig": artifacts.rig_digest(p)}
        if port in VIRTUAL and (old.get("plant"), old.get("recorded")) == (plant, recorded):
            return _up_to_date(path, old)
        data, validate = _record(p, Path(out), port, seed)
        origin = f"experiments recorded on {VIRTUAL.get(port, port)}"
    sources = artifacts.sources(data, validate, columns or {}, validate_columns or {})
    if (old.get("plant"), old.get("logs")) == (plant, sources):
        return _up_to_date(path, old)

    mapping = {} if recorded else p.identify.columns | sources["columns"]
    fitted = [_read(p, log, mapping) for log in data]
    mapping |= {} if recorded else p.identify.validate_columns | sources["validate_columns"]
    result = sysid.identify(p, fitted, _read(p, validate, mapping) if validate else None)
    print(f"Identified from {origin}\n{result}")
    inputs, score = {"plant": plant, "logs": sources, "recorded": recorded}, result.held_out
    saved = artifacts.save(path, result.document() | inputs)
    title = f"Validation: {score.method}"
    plots.fit(Path(out) / "fit.png", title, p, score.measured, {"model": score.simulated})
    return saved


def train(problem: Source = None, *, out: Where = "build", seed: int | None = None) -> Document:
    """Train, write policy.json, and verify. The seed defaults to the existing policy's, or 0."""
    p, path = _problem(problem), Path(out) / "policy.json"
    model, fitted = _model(p, out)
    old = artifacts.previous(path)
    seed = old.get("seed", 0) if seed is None else seed
    inputs = {"trained_from": artifacts.trained_from(p, fitted), "seed": seed, "ended": "finished"}
    if all(old.get(key) == value for key, value in inputs.items()):
        policy = _up_to_date(path, old)
    else:
        began = time.monotonic()
        result = dpc.train(model, seed)
        policy = artifacts.save(path, inputs | asdict(result))
        print(f"Trained in {time.monotonic() - began:.0f} s; test loss {result.test_loss:.4g}")
        plots.training(Path(out) / "training.png", "Loss on simulated rollouts", result.history)
        if result.ended == "interrupted":
            raise JobError(f"training was interrupted; its best checkpoint is in {path}")
        if result.ended == "diverged":
            print("Training diverged; its best checkpoint was kept. Try a lower train.rate.")
    verify(p, out=out)
    return policy


def verify(problem: Source = None, *, out: Where = "build") -> Document:
    """Judge the integer controller and write verification.json. Raises JobError if it fails."""
    p, path = _problem(problem), Path(out) / "verification.json"
    model, c, policy = _policy(p, out)
    verdict = artifacts.current_verdict(p, Path(out), policy)
    if not verdict:
        trials = trying.trials(model, c, policy["seed"])
        loops = trying.loops(model, c)
        float_rmse = trying.trials(model, c, policy["seed"], integer=False).rmse
        error = twin.sampled_error(c, fixed.quantise(c))
        checks = judging.checks(p.verify, trials, loops, error, float_rmse)
        verdict = {
            "subject": artifacts.subject(p, policy),
            "passed": all(check.passed for check in checks),
            "checks": checks,
            "report": judging.report(checks, float(trials.clamped.mean())),
        }
        verdict = artifacts.save(path, verdict)
        plots.verdict(Path(out) / "verification.png", "Verification, in simulation", trials, loops)
    print(verdict["report"])
    if not verdict["passed"]:
        failed = ", ".join(check["name"] for check in verdict["checks"] if not check["passed"])
        raise JobError(f"verification failed on {failed}; docs/verification.md says what to try")
    return verdict


def export(problem: Source = None, *, out: Where = "build") -> codegen.Report:
    """Write the controller as C into OUT/c, and say so if it has not passed verification."""
    p = _problem(problem)
    return _export(p, out, _cleared(p, out)[1])


def flash(problem: Source = None, *, out: Where = "build", port: str | None = None) -> Path | None:
    """Export, build the Due image, and write it to the board if a real port is named."""
    p = _problem(problem)
    port = board.choose_port(p, port)
    _, c = _cleared(p, out, port)
    _export(p, out, c)
    if port == "sim":
        print(f"Port {VIRTUAL[port]}: there is nothing to flash.")
        return None
    image = board.flash(p, out, c, port)
    print(f"{image}, {image.stat().st_size:,} B, is on port {VIRTUAL.get(port, port)}.")
    return image


def experiment(
    problem: Source = None,
    *,
    reference: Where | None = None,
    rig: str | None = None,
    out: Where = "build",
    port: str | None = None,
    seed: int | None = None,
) -> Document:
    """Run the controller on the port, and write run.csv and metrics.json.

    `reference` is a file, "potentiometer", or None for the problem's steps.
    """
    p, out = _problem(problem), Path(out)
    port = board.choose_port(p, port)
    model, c = _cleared(p, out, port)
    region, knob = survey(model), reference == "potentiometer"
    if knob and port in VIRTUAL:
        raise InputError("only a real board has a potentiometer to turn; name its port")
    r = _reference(p, reference) if reference and not knob else run_experiment.steps(p, region)
    slack = 1e-6 * np.abs(p.setpoints).max(axis=1)  # a replayed run holds float32 values
    if np.any(r < p.setpoints[:, 0] - slack) or np.any(r > p.setpoints[:, 1] + slack):
        raise InputError(
            f"the reference runs from {r.min():g} to {r.max():g}, outside the trained setpoints "
            f"{p.setpoints.tolist()}; check its units, or widen `setpoints` and train again"
        )
    rig, plant = _stand_in(p, out, port, rig)
    virtual = run_experiment.make_rig(plant, seed or 0)
    if port == "sim":
        run = run_experiment.simulate(virtual, c, r)
    else:
        run = board.follow(models.build(p, model.parameters), c, r, knob, virtual, port, out)
    _save_run(p, run, out / "run.csv", port)
    metrics = run_experiment.scores(p, run, run_experiment.skipped(p, region, len(r)))
    metrics |= {"port": port, "rig": rig, "step_cycles": run.cycles, "stopped": run.stopped}
    write_atomically(out / "metrics.json", json.dumps(metrics, indent=1) + "\n")
    where = f"{VIRTUAL[port]}, against the {rig}" if port in VIRTUAL else f"the board on {port}"
    print(f"Experiment on {where}\n{run_experiment.summary(metrics)}")
    plots.runs(out / "run.png", f"Experiment on {where}", p, {"run": run})
    if run.stopped:
        raise JobError(
            f"the run ended early, and its samples are in {out / 'run.csv'}. {run.stopped}"
        )
    return metrics


def compare(problem: Source = None, *, out: Where = "build") -> Document:
    """Simulate the controller beside tuned LQIs, which are kept in OUT, and the optimum."""
    p, out = _problem(problem), Path(out)
    model, c, policy = _policy(p, out)
    # A linear law cannot both ride a state limit and be quick, so there is an LQI for each.
    careful = replace(p, controller=replace(p.controller, form="lqi"))
    loss, robustness = replace(p.loss, state_limits=0.0), replace(p.robustness, held=0.0)
    controllers = {"DPC": c, "LQI": _lqi(replace(model, problem=careful), policy, out / "lqi")}
    if np.isfinite(p.state_limits).any():
        fast = replace(model, problem=replace(careful, loss=loss, robustness=robustness))
        controllers["fast LQI"] = _lqi(fast, policy, out / "lqi-fast")
    region = survey(model)
    r, (cases, plants) = run_experiment.steps(p, region), comparing.mismatches(model, region)
    runs = {k: comparing.follow(model, region, v, plants, r) for k, v in controllers.items()}
    singles = [{key: a[..., [i]] for key, a in plants.items()} for i in range(len(cases))]
    runs["optimal"] = [comparing.floor(model, region, plant, r) for plant in singles]
    skip = run_experiment.skipped(p, region, len(r))
    table = {
        case: {name: run_experiment.scores(p, each[i], skip) for name, each in runs.items()}
        for i, case in enumerate(cases)
    }
    write_atomically(out / "compare.json", json.dumps(table, indent=1) + "\n")
    print(comparing.comparison(table))
    nominal = {name: each[0] for name, each in runs.items()}
    plots.runs(out / "compare.png", "Simulated, nominal plant", p, nominal)
    return table


def serve(problem: Source = None, *, out: Where = "build", seed: int | None = None) -> None:
    """Run the emulated Due in real time on a pseudo-terminal, until Ctrl-C."""
    p = _problem(problem)
    _, c = _cleared(p, out, board.choose_port(p, "emulator"))
    plant = _stand_in(p, out, "emulator", None)[1]
    device.serve(board.image(p, out, c), run_experiment.make_rig(plant, seed or 0))


def run(
    problem: Source = None,
    *,
    reference: Where | None = None,
    rig: str | None = None,
    out: Where = "build",
    port: str | None = None,
    seed: int | None = None,
    **options: Any,
) -> Document:
    """identify, train, flash, experiment. `options` are the remaining ones of `identify`."""
    p = _problem(problem)
    identify(p, out=out, port=port, seed=seed, **options)
    train(p, out=out, seed=seed)
    flash(p, out=out, port=port)
    return experiment(p, reference=reference, rig=rig, out=out, port=port, seed=seed)


def _problem(problem: Source) -> Problem:
    p = problem if isinstance(problem, Problem) else load(problem)
    board.check(p)
    return p


def _up_to_date(path: Path, document: Document) -> Document:
    print(f"{path} is up to date.")
    return document


def _read(p: Problem, path: Where, columns: Mapping[str, str]) -> records.Record:
    log = logs.read_log(Path(path), [*p.outputs, *p.inputs], p.period, columns)
    for note in log.notes:
        print(note)
    return records.Record(str(path), *np.hsplit(log.values, [len(p.outputs)]))


def _reference(p: Problem, path: Where) -> Array:
    tracked = [name for name, y in p.outputs.items() if y.setpoints]
    return logs.read_reference(Path(path), tracked, p.period)


def _record(p: Problem, out: Path, port: str, seed: int) -> tuple[list[Where], Path]:
    """Two experiments, as in the paper: one to fit and one to validate."""
    if p.networks and port in VIRTUAL:
        raise InputError(
            "a plant with learned terms has no virtual rig to record from; give --data"
        )
    image = None if port == "sim" else board.recorder(out, port)
    rig, paths = models.virtual_rig(p), []
    for i, name in enumerate(("identification", "validation")):
        own = 2 * seed + i
        run = board.excite(rig, port, image, own) if image else run_experiment.excite(rig, own)
        paths.append(_save_run(p, run, out / f"{name}.csv", port))
        if run.stopped:
            raise JobError(
                f"the recording ended early, and its samples are in {paths[-1]}. {run.stopped}"
            )
    return [paths[0]], paths[1]


def _save_run(p: Problem, run: Run, path: Path, port: str) -> Path:
    """A real board's run also goes into OUT/recordings, under a name that is never used again."""
    text, kept = run_experiment.to_csv(p, run), path
    if port not in VIRTUAL:
        folder = path.parent / "recordings"
        taken = [file.stem.rpartition("-")[2] for file in folder.glob("*-*.csv")]
        number = max((int(digits) for digits in taken if digits.isdecimal()), default=0) + 1
        kept = folder / f"{path.stem}-{number:04}.csv"
        write_atomically(kept, text)
        print(f"Recorded {kept}")
    write_atomically(path, text)
    return kept


def _model(p: Problem, out: Where) -> tuple[models.Model, Document]:
    fitted = artifacts.current_model(p, Path(out))
    return models.for_control(models.restore(p, fitted)), fitted


def _policy(p: Problem, out: Where) -> tuple[models.Model, Controller, Document]:
    policy = artifacts.current_policy(p, Path(out))
    return _model(p, out)[0], artifacts.controller_of(policy), policy


def _lqi(model: models.Model, policy: Document, folder: Path) -> Controller:
    """Tune an LQI in place of `policy`, into a folder that can serve as OUT."""
    inputs = {key: policy[key] for key in ("trained_from", "seed")}
    lqi = artifacts.previous(folder / "policy.json")
    if any(lqi.get(key) != value for key, value in inputs.items()):
        tuned = dpc.train(model, policy["seed"])
        write_atomically(folder / "model.json", (folder.parent / "model.json").read_bytes())
        lqi = artifacts.save(folder / "policy.json", inputs | asdict(tuned))
    return artifacts.controller_of(lqi)


def _cleared(p: Problem, out: Where, port: str = "sim") -> tuple[models.Model, Controller]:
    """The current controller, if it may run on the port."""
    model, c, policy = _policy(p, out)
    verdict = artifacts.current_verdict(p, Path(out), policy)
    if not verdict.get("passed"):
        fault = "failed verification" if verdict else "has not been verified"
        if port not in VIRTUAL:
            raise JobError(
                f"the controller {fault}, so it stays off a real board; see `tinydpc verify`"
            )
        print(f"This controller {fault}. Keep it off a real plant.")
    return model, c


def _export(p: Problem, out: Where, c: Controller) -> codegen.Report:
    to, folder = p.export, Path(out) / "c"
    options = {"kernel": to.kernel, "weights": to.weights, "board": to.target, "prefix": to.prefix}
    report = codegen.export(c, folder, unverified=False, **options)
    print(f"Exported to {folder}. {report}")
    return report


def _stand_in(p: Problem, out: Where, port: str, rig: str | None) -> tuple[str, models.Model]:
    """The plant behind a virtual port. A model of a real log stands for the user's own rig."""
    model, fitted = _model(p, out)
    if rig is None and port == "emulator" and fitted["recorded"].get("port") in VIRTUAL:
        rig = "virtual"
    if port not in VIRTUAL:
        return "real rig", model
    if port == "emulator":  # the firmware starts from a hanging arm, far from any linearisation
        model = models.restore(p, fitted)
    if rig == "virtual":
        return "virtual rig", models.virtual_rig(p)
    return "identified model", model
