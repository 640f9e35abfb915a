"""The commands of the CLI, as plain functions: each reads its files, runs a stage and reports.

They are also the Python API. `problem` is a path, a loaded Problem, or None for ./problem.toml or
else the aeropendulum. A stage whose inputs have not changed is not run again.
"""

import contextlib
import json
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tinydpc import (
    ROOT,
    artifacts,
    codegen,
    device,
    dpc,
    files,
    logs,
    models,
    plots,
    run_experiment,
    sysid,
)
from tinydpc.aeroshield import board
from tinydpc.aeroshield.board import VIRTUAL
from tinydpc.artifacts import Document
from tinydpc.control.controller import Controller
from tinydpc.control.region import survey
from tinydpc.errors import InputError, JobError
from tinydpc.logs import records, tables
from tinydpc.logs.runs import Run
from tinydpc.problem import Problem, load
from tinydpc.problem.schema import nearest
from tinydpc.problem.settings import Identify
from tinydpc.verify.compare import comparison, rivals
from tinydpc.verify.verdict import examine, shortfalls

Source = Problem | Path | str | None
Where = Path | str
CANDIDATE = "candidate"  # in OUT: a new policy, until it has earned a verified one's place
RECORDED = ("identification.csv", "validation.csv")


class Stored(NamedTuple):
    """The current results in OUT."""

    fitted: Document
    plant: models.Model  # as identified; `models.for_control` gives what the controller is for
    home: Path  # the policy's folder
    policy: Document
    controller: Controller
    verdict: Document  # empty unless it is about this very controller and these criteria


def init(folder: Where, example: str = "starter") -> Path:
    """Copy an example into a new folder, and return its problem file."""
    known = sorted(path.parent.name for path in ROOT.glob("examples/*/problem.toml"))
    if example not in known:
        raise InputError(f"there is no example {example}; {nearest(example, known)}")
    folder, source = Path(folder), ROOT / "examples" / example
    copies = {folder / name: (source / name).read_bytes() for name in ("plant.py", "problem.toml")}
    for path in filter(Path.exists, copies):
        raise InputError(f"{path} exists; choose another folder")
    files.write_together(copies)
    print(f"Wrote plant.py and problem.toml in {folder}. Next: tinydpc run {folder}")
    return folder / "problem.toml"


def identify(
    problem: Source = None,
    data: Sequence[tables.Source] | tables.Source = (),
    validate: tables.Source | None = None,
    *,
    columns: Mapping[str, str] | None = None,
    validate_columns: Mapping[str, str] | None = None,
    rows: str | None = None,
    keep: bool = False,
    out: Where = "build",
    port: str | None = None,
    seed: int | None = None,
) -> Document:
    """Fit the plant to logs, or to two experiments recorded through the port; write model.json.

    With no `data`, a model keeps its logs unless a port is named, and with `keep` even then.
    """
    p, out, path = _problem(problem), Path(out), Path(out) / "model.json"
    files.claim(out)
    old = artifacts.previous(path)
    current, recorded = artifacts.describes(old, p, out), old.get("recorded", {})
    data = list(data) if isinstance(data, Sequence) and not isinstance(data, str) else [data]
    given = dict(validate=validate, columns=columns, validate_columns=validate_columns, rows=rows)
    given = {key: value for key, value in given.items() if value is not None}
    how: Document = {"validate": None, "columns": {}, "validate_columns": {}, "rows": None}
    if data:
        how, recorded = how | given | {"data": data}, {}
    elif old and recorded.get("port") not in VIRTUAL and (keep or port is None):
        if not (known := artifacts.find_logs(old["logs"], out)):
            if given or not current:
                raise InputError(f"a log of {path} is gone or has changed; give --data or --port")
            print(f"A log of {path} is gone or has changed. The model stays until you give --data.")
            return old
        print("The model keeps its logs. To replace them, give --data or name a --port.")
        how = {key: known.get(key) for key in (*how, "data")} | given
    elif given:
        raise InputError("--validate, --columns and --rows need a log to fit: give --data")
    elif keep and current:
        return old
    else:
        port = board.choose_port(p, port)
        seed = recorded.get("seed", 0) if seed is None else seed
        recorded = {"port": port, "seed": seed, "rig": artifacts.rig_digest(p)}
        if port in VIRTUAL and current and recorded == old["recorded"]:
            return _up_to_date(path, old)
        *how["data"], how["validate"] = _record(p, out, port, seed, old)
    every = [log for log in (*how["data"], how["validate"]) if log is not None]
    sources = how | {"data": list(map(_name, how["data"])), "validate": _name(how["validate"])}
    sources["hashes"] = list(map(artifacts.log_digest, every))
    compared = sources.keys() if data else sources.keys() - {"data", "validate"}  # they may move
    if current and all(old["logs"].get(key) == sources[key] for key in compared):
        return _up_to_date(path, old)

    if p.plant:
        models.build(p)  # it explains a faulty plant; the hashes are then of what the fit will use
    inputs = {"plant": artifacts.plant_digest(p), "equations": artifacts.equations_digest(p)}
    result = _fit(p, how, recorded.get("port"), out)
    for log in (Path(log) for log in every if isinstance(log, Where) and not recorded):
        if files.is_ours(log) and log.parent.name != files.RECORDINGS:
            files.keep(log, out)  # the next run replaces it, and a later fit may need it
    simulated = recorded.get("port") in VIRTUAL or _simulated(sources, old, out)
    origin = {"logs": sources | {"out": str(out.resolve())}, "recorded": recorded}
    saved = artifacts.save(path, result.document() | inputs | origin | {"simulated": simulated})
    _plot_fit(result, out / "fit.png")
    return saved


def train(problem: Source = None, *, out: Where = "build", seed: int | None = None) -> Document:
    """Train and verify. The seed defaults to the existing policy's, or 0.

    A verified policy stays until the new one, in OUT/candidate, has passed too.
    """
    p, out = _problem(problem), Path(out)
    plant, fitted = artifacts.current_model(p, out)
    files.claim(out)
    inputs: Document = {"trained_from": artifacts.trained_from(p, fitted)}
    old = artifacts.previous((_holder(out, inputs) or out) / "policy.json")
    inputs |= {"seed": old.get("seed", 0) if seed is None else seed, "ended": "finished"}
    if home := _holder(out, inputs) or _passes_as_stored(p, out, old, inputs["seed"]):
        policy = _up_to_date(home / "policy.json", artifacts.load(home / "policy.json"))
    else:
        verified = old and artifacts.previous(out / "verification.json").get("passed")
        home, began = out / CANDIDATE if verified else out, time.monotonic()
        model = models.for_control(plant)
        result = dpc.train(model, inputs["seed"], partial(shortfalls, model, inputs["seed"]))
        policy = _save_policy(inputs | asdict(result), out, home)
        print(f"Trained in {time.monotonic() - began:.0f} s; test loss {result.test_loss:.4g}")
        plots.training(home / "training.png", "Loss on simulated rollouts", result.history)
        if result.ended == "interrupted":
            raise JobError(f"training was interrupted; its best checkpoint is in {home}")
        if result.ended == "diverged":
            print("Training diverged; its best checkpoint was kept. Try a lower train.rate.")
    _judge(p, out, _stored(p, out, home))
    return policy


def verify(problem: Source = None, *, out: Where = "build") -> Document:
    """Judge the integer controller and write verification.json. Raises JobError if it fails."""
    p = _problem(problem)
    return _judge(p, Path(out), _stored(p, out))


def export(
    problem: Source = None, *, out: Where = "build", unverified: bool = False
) -> codegen.Report:
    """Write the controller as C into OUT/c. It must have passed, unless `unverified` is given."""
    p = _problem(problem)
    refusal = "" if unverified else "no C is written without --unverified"
    return _export(p, _cleared(p, out, refusal=refusal)[0], Path(out))


def flash(problem: Source = None, *, out: Where = "build", port: str | None = None) -> Path | None:
    """Export, build the Due image, and write it to the board if a real port is named."""
    p = _problem(problem)
    port = board.choose_port(p, port)
    stored, folder = _cleared(p, out, port)
    _export(p, stored, folder)
    if port == "sim":
        print(f"Port {VIRTUAL[port]}: there is nothing to flash.")
        return None
    image = board.flash(p, folder, stored.controller, port)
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
    stored, folder = _cleared(p, out, port)
    p, c, knob = stored.plant.problem, stored.controller, reference == "potentiometer"
    if knob and port in VIRTUAL:
        raise InputError("only a real board has a potentiometer to turn; name its port")
    if rig and port not in VIRTUAL:
        raise InputError("--rig chooses the plant behind a virtual port, not a real one")
    region = survey(models.for_control(stored.plant))
    if reference and not knob:
        tracked = [name for name, y in p.outputs.items() if y.setpoints]
        r = logs.read_reference(Path(reference), tracked, p.period)
    else:
        r = run_experiment.steps(p, region)
    slack = 1e-6 * np.abs(p.setpoints).max(axis=1)  # a replayed run holds float32 values
    if np.any(r < p.setpoints[:, 0] - slack) or np.any(r > p.setpoints[:, 1] + slack):
        raise InputError(
            f"the reference runs from {r.min():g} to {r.max():g}, outside the trained setpoints "
            f"{p.setpoints.tolist()}; check its units, or widen `setpoints` and train again"
        )
    rig, plant = _stand_in(stored, port, rig)
    virtual = run_experiment.make_rig(plant, seed or 0)
    if port == "sim":
        run = run_experiment.simulate(virtual, c, r)
    else:
        run = board.follow(stored.plant, c, r, knob, virtual, port, folder)
    _save_run(p, run, out / "run.csv", port)
    metrics = run_experiment.scores(p, run, run_experiment.skipped(p, region, len(r)))
    metrics |= {"port": port, "rig": rig, "step_cycles": run.cycles, "stopped": run.stopped}
    files.write_atomically(out / "metrics.json", json.dumps(metrics, indent=1) + "\n")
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
    stored, out = _stored(_problem(problem), out), Path(out)
    model, controllers = models.for_control(stored.plant), {"DPC": stored.controller}
    for (name, rival), folder in zip(rivals(model).items(), ("lqi", "lqi-fast"), strict=False):
        controllers[name] = _lqi(rival, stored.policy, out / folder)
    result = comparison(model, controllers)
    files.write_atomically(out / "compare.json", json.dumps(result.table, indent=1) + "\n")
    print(result.report)
    plots.runs(out / "compare.png", "Simulated, nominal plant", model.problem, result.nominal)
    return result.table


def serve(problem: Source = None, *, out: Where = "build", seed: int | None = None) -> None:
    """Run the emulated Due in real time on a pseudo-terminal, until Ctrl-C."""
    p = _problem(problem)
    stored, folder = _cleared(p, out, board.choose_port(p, "emulator"))
    rig = run_experiment.make_rig(_stand_in(stored, "emulator", None)[1], seed or 0)
    device.serve(board.image(p, folder, stored.controller), rig)


def restore(folder: Where, *, out: Where = "build") -> None:
    """Put the model, policy and verdict of a folder in OUT/history back in place."""
    artifacts.load(Path(folder) / "model.json")
    files.claim(Path(out))
    files.copy_results(Path(folder), Path(out))
    print(f"Restored {folder} to {out}.")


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
    fitted = identify(p, out=out, port=port, seed=seed, **options)
    board.check_model(fitted, board.choose_port(p, port))
    train(p, out=out, seed=seed)
    flash(p, out=out, port=port)
    return experiment(p, reference=reference, rig=rig, out=out, port=port, seed=seed)


def _problem(problem: Source) -> Problem:
    problem = problem or ("." if Path("problem.toml").exists() else None)
    p = problem if isinstance(problem, Problem) else load(problem)
    board.check(p)
    return p


def _up_to_date(path: Path, document: Document) -> Document:
    print(f"{path} is up to date.")
    return document


def _name(log: tables.Source | None) -> str | None:
    return str(Path(log).resolve()) if isinstance(log, Where) else None if log is None else "arrays"


def _fit(p: Problem, how: Document, port: str | None, out: Path) -> sysid.Identified:
    """Read the logs and fit. The problem's columns and rows are not for what a `port` recorded."""

    def read(log: tables.Source, columns: Mapping[str, str], rows: str = ":") -> records.Record:
        names, prefer = [*p.outputs, *p.inputs, *p.measured], board.preferred_variables(p)
        got = logs.read_log(log, names, p.period, columns, rows, any_period=True, prefer=prefer)
        for note in got.notes:
            print(note)
        return records.of(p, str(_name(log)), got.values, got.period)

    usual = Identify() if port else p.identify
    columns = usual.columns | how["columns"]
    data = [read(log, columns, how["rows"] or usual.rows) for log in how["data"]]
    columns |= usual.validate_columns | how["validate_columns"]
    if how["validate_columns"] and how["validate"] is None:
        print("--validate-columns has no effect without --validate.")
    held_out = None if how["validate"] is None else read(how["validate"], columns)
    origin = ", ".join(record.name for record in data)
    origin = f"experiments recorded on {VIRTUAL.get(port, port)}" if port else origin
    try:
        result = sysid.identify(p, data, held_out)
    except sysid.Refused as refusal:
        print(f"Refused, from {origin}\n{refusal.result}")
        _plot_fit(refusal.result, out / "refused.png")
        raise
    print(f"Identified from {origin}\n{result}")
    return result


def _plot_fit(result: sysid.Identified, path: Path) -> None:
    score = result.held_out
    p, title = replace(result.model.problem, period=score.period), f"Validation: {score.method}"
    plots.fit(path, title, p, score.measured, {"model": score.simulated})


def _simulated(sources: Document, old: Document, out: Path) -> bool:
    """Whether a fitted log is a run of ours with no copy in `recordings`, as a real one has."""
    folders = {out, *(Path(log).parent for log in sources["data"])}
    written = [entry for folder in folders for entry in files.written(folder)]
    runs = {code for code, path in written if path.parent.parent.name != files.HISTORY}
    runs -= {code for code, path in written if path.parent.name == files.RECORDINGS}
    if old.get("simulated") and (old["recorded"] or old["logs"]["hashes"] == sources["hashes"]):
        runs.update(old["logs"]["hashes"])
    return not runs.isdisjoint(sources["hashes"][: len(sources["data"])])


def _record(p: Problem, out: Path, port: str, seed: int, old: Document) -> Iterator[Path]:
    """Two experiments, as in the paper: one to fit and one to validate."""
    rig, ours = _virtual_rig(p, port), old["logs"]["hashes"] if old.get("recorded") else []
    for path in (out / name for name in RECORDED):
        if path.exists() and not files.is_ours(path) and artifacts.log_digest(path) not in ours:
            raise InputError(
                f"a recording would replace your {path}; move it, or give it as --data"
            )
    image = None if port == "sim" else board.recorder(out, port)
    for own, name in enumerate(RECORDED, 2 * seed):
        run = board.excite(rig, port, image, own) if image else run_experiment.excite(rig, own)
        yield (path := _save_run(p, run, out / name, port))
        if run.stopped:
            raise JobError(f"the recording ended early; its samples are in {path}. {run.stopped}")


def _virtual_rig(p: Problem, port: str) -> models.Model:
    if not p.states or (p.networks and port in VIRTUAL):
        raise InputError("without all of its equations, a plant has no virtual rig; give --data")
    return models.virtual_rig(p)


def _save_run(p: Problem, run: Run, path: Path, port: str) -> Path:
    """A real board's run also goes into OUT/recordings, under a name that is never used again."""
    text, kept, folder = run_experiment.to_csv(p, run), path, path.parent / files.RECORDINGS
    if port not in VIRTUAL:
        kept = folder / f"{path.stem}-{files.next_number(folder)}.csv"
        files.write_atomically(kept, text)
        print(f"Recorded {kept}")
    files.write_atomically(path, text)
    return kept


def _holder(out: Path, entries: Document, folders: Sequence[str] = (".", CANDIDATE)) -> Path | None:
    """The first of OUT's folders whose policy has these entries."""
    policies = ((out / name, artifacts.previous(out / name / "policy.json")) for name in folders)
    return next((home for home, policy in policies if entries.items() <= policy.items()), None)


def _passes_as_stored(p: Problem, out: Path, old: Document, seed: int) -> Path | None:
    """OUT, if its policy comes from format 1, is for this problem and seed, and passes today."""
    if old.get("migrated") and old["seed"] == seed:
        with contextlib.suppress(InputError, JobError):
            _judge(p, out, _stored(p, out))
            return out
    return None


def _save_policy(policy: Document, out: Path, home: Path) -> Document:
    """Write a policy with OUT's model beside it, so that its folder can serve as an OUT."""
    files.write_atomically(home / "model.json", (out / "model.json").read_bytes())
    return artifacts.save(home / "policy.json", policy)


def _stored(p: Problem, out: Where, home: Path | None = None) -> Stored:
    """The results for this problem. The candidate serves if the verified policy is stale."""
    plant, fitted = artifacts.current_model(p, out := Path(out))
    files.claim(out)
    expected = artifacts.trained_from(p, fitted)
    home = home or _holder(out, {"trained_from": expected}) or out
    policy = artifacts.load(path := home / "policy.json")
    accepted = artifacts.accepted(p, fitted, policy)
    for source in expected:
        if policy["trained_from"].get(source) not in accepted[source]:
            raise InputError(f"{path} is stale: the {source} has changed; run `tinydpc train`")
    c, verdict = artifacts.controller_of(policy), artifacts.previous(home / "verification.json")
    current = verdict.get("subject") == artifacts.subject(p, c, policy)
    return Stored(fitted, plant, home, policy, c, verdict if current else {})


def _judge(p: Problem, out: Path, stored: Stored) -> Document:
    """Give the verdict. A candidate that passes takes the place of OUT's policy."""
    model, (_, _, home, policy, c, verdict) = models.for_control(stored.plant), stored
    if not verdict:
        found = examine(model, c, policy["seed"])
        verdict = {"subject": artifacts.subject(p, c, policy), "passed": not found.failed}
        verdict |= {"checks": found.checks, "load_steps": found.load_steps, "report": found.report}
        verdict = artifacts.save(home / "verification.json", verdict)
        plots.verdict(
            home / "verification.png", "Verification, in simulation", model.problem, found
        )
    print(verdict["report"])
    if not verdict["passed"]:
        if home != out:
            print(f"The verified policy stays in {out}, and this one is in {home}.")
        failed = ", ".join(check["name"] for check in verdict["checks"] if not check["passed"])
        raise JobError(f"verification failed on {failed}; docs/verification.md says what to try")
    if home != out:
        _save_policy(policy, out, home)  # the model may have been fitted again to the same result
        files.copy_results(home, out)
        for name in files.RESULTS:
            (home / name).unlink(missing_ok=True)
    return verdict


def _lqi(model: models.Model, policy: Document, folder: Path) -> Controller:
    """Tune an LQI in place of `policy`, into a folder of OUT."""
    inputs = {key: policy[key] for key in ("trained_from", "seed")}
    if not _holder(folder, inputs, ["."]):
        _save_policy(inputs | asdict(dpc.train(model, policy["seed"])), folder.parent, folder)
    return artifacts.controller_of(artifacts.load(folder / "policy.json"))


def _cleared(p: Problem, out: Where, port: str = "sim", refusal: str = "") -> tuple[Stored, Path]:
    """The results, if they may run on the port, and the folder for their C and their image."""
    stored = _stored(p, out)
    board.check_model(stored.fitted, port)
    if stored.verdict.get("passed"):
        return stored, Path(out)
    fault = "failed verification" if stored.verdict else "has not been verified"
    if refusal := refusal if port in VIRTUAL else "it stays off a real board":
        raise JobError(f"the controller {fault}, so {refusal}; see `tinydpc verify`")
    print(f"This controller {fault}. Keep it off a real plant.")
    return stored, Path(out) / "unverified"


def _export(p: Problem, stored: Stored, out: Path) -> codegen.Report:
    to, unverified = p.export, not stored.verdict.get("passed")
    target = to.target or ("any" if p.board == "none" else "due")
    options = {"kernel": to.kernel, "weights": to.weights, "board": target, "prefix": to.prefix}
    report = codegen.export(stored.controller, out / "c", unverified=unverified, **options)
    print(f"Exported to {out / 'c'}. {report}")
    return report


def _stand_in(stored: Stored, port: str, rig: str | None) -> tuple[str, models.Model]:
    """The plant behind a virtual port. A model of a real log stands for the user's own rig."""
    emulated = port == "emulator"
    if rig == "virtual" or (
        not rig and emulated and stored.fitted["recorded"].get("port") in VIRTUAL
    ):
        return "virtual rig", _virtual_rig(stored.plant.problem, port)
    # The firmware starts from a hanging arm, far from any linearisation.
    model = stored.plant if emulated else models.for_control(stored.plant)
    return "identified model" if port in VIRTUAL else "real rig", model
