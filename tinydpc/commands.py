"""The commands of the CLI, as plain functions: each reads its files, runs a stage and reports.

They are also the Python API. `problem` is a path, a loaded Problem, or None for ./problem.toml or
else the aeropendulum. A stage whose inputs have not changed is not run again.
"""

import json
import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tinydpc import artifacts, codegen, device, dpc, files, models, plots, run_experiment, sysid
from tinydpc.aeroshield import board
from tinydpc.aeroshield.board import VIRTUAL
from tinydpc.arrays import Array
from tinydpc.artifacts import Document, policies, sources
from tinydpc.artifacts.policies import Stored
from tinydpc.control.region import Region, survey
from tinydpc.errors import InputError, JobError
from tinydpc.logs import read_log, read_reference, records, tables
from tinydpc.logs.runs import Run
from tinydpc.problem import EXAMPLES, Problem, check_memory, load
from tinydpc.problem.schema import nearest
from tinydpc.problem.settings import Identify
from tinydpc.verify.compare import comparison, rivals
from tinydpc.verify.verdict import examine, shortfalls

Source = Problem | Path | str | None
Where = Path | str
RECORDED = ("identification.csv", "validation.csv")


def init(folder: Where, example: str = "starter") -> Path:
    """Copy an example into a new folder, and return its problem file."""
    known = sorted(path.parent.name for path in EXAMPLES.glob("*/problem.toml"))
    if example not in known:
        raise InputError(f"there is no example {example}; {nearest(example, known)}")
    folder, names = Path(folder), ("plant.py", "problem.toml")
    for name in names:
        if (folder / name).exists():
            raise InputError(f"{folder / name} exists; choose another folder")
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:  # they are the user's from now on, so no ledger lists them
        shutil.copyfile(EXAMPLES / example / name, folder / name)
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

    if data:  # the user's logs
        choice, recorded = sources.OPTIONS | given | {"data": data}, {}
    elif old and recorded.get("port") not in VIRTUAL and (keep or port is None):  # as before
        if not (known := sources.find(old["logs"], out)):
            if given or not current:
                raise InputError(f"a log of {path} is gone or has changed; give --data or --port")
            print(f"A log of {path} is gone or has changed. The model stays until you give --data.")
            return old
        print("The model keeps its logs, whatever the seed. For others, give --data or a --port.")
        choice = known | given
    elif given:
        raise InputError("--validate, --columns and --rows need a log to fit: give --data")
    elif keep and current:
        return _up_to_date(path, old)
    else:  # two new experiments
        port = board.choose_port(p, port)
        seed = recorded.get("seed", 0) if seed is None else seed
        recorded = {"port": port, "seed": seed, "rig": artifacts.rig_digest(p)}
        if port in VIRTUAL and current and recorded == old["recorded"]:
            return _up_to_date(path, old)
        first, second = _record(p, out, port, seed, old)
        choice = sources.OPTIONS | {"data": [first], "validate": second}

    used = sources.describe(choice, out)
    moved = {"out"} if data else {"out", "data", "validate"}  # a path counts only if it is given
    if current and all(old["logs"][key] == used[key] for key in used.keys() - moved):
        return _up_to_date(path, old)
    if p.plant:
        models.build(p)  # it explains a faulty plant; the hashes are then of what the fit will use
    inputs = {"plant": artifacts.plant_digest(p), "equations": artifacts.equations_digest(p)}
    result = _fit(p, choice, recorded.get("port"), out)
    if not recorded:
        sources.preserve(choice, out)
    simulated = recorded.get("port") in VIRTUAL or sources.simulated(used, old, out)
    origin = {"logs": used, "recorded": recorded, "simulated": simulated}
    saved = artifacts.save(path, result.document() | inputs | origin)
    _plot_fit(result, out / "fit.png")
    return saved


def train(problem: Source = None, *, out: Where = "build", seed: int | None = None) -> Document:
    """Train and verify. The seed defaults to the existing policy's, or 0.

    A verified policy stays until the new one, in OUT/candidate, has passed too.
    """
    p, out = _problem(problem), Path(out)
    plant, fitted = artifacts.current_model(p, out)
    current = policies.current(p, fitted, out)
    if seed is None:
        seed = next(iter(current.values()), artifacts.previous(out / "policy.json")).get("seed", 0)
    for home, policy in current.items():
        if (policy["seed"], policy["ended"]) != (seed, "finished"):
            continue
        if not policy.get("migrated") or _verdict(policies.read(p, out, home))["passed"]:
            _up_to_date(home / "policy.json", policy)
            break
        print("The stored policy is from an earlier release, and fails today's verification.")
    else:
        model, home = models.for_control(plant), policies.new_home(out)
        inputs = {"trained_from": artifacts.trained_from(p, fitted), "seed": seed}
        policy = _train(model, inputs, out, home, partial(shortfalls, model, seed))
    _judge(policies.read(p, out, home))
    return policy


def verify(problem: Source = None, *, out: Where = "build") -> Document:
    """Judge the integer controller and write verification.json. Raises JobError if it fails."""
    return _judge(policies.read(_problem(problem), Path(out)))


def export(
    problem: Source = None, *, out: Where = "build", unverified: bool = False
) -> codegen.Report:
    """Write the controller as C into OUT/c. It must have passed, unless `unverified` is given."""
    stored = policies.read(_problem(problem), Path(out))
    _check_passed(stored, "" if unverified else "no C is written without --unverified")
    return _export(stored, stored.out)


def flash(problem: Source = None, *, out: Where = "build", port: str | None = None) -> Path | None:
    """Export, build the Due image, and write it to the board if a real port is named."""
    p = _problem(problem)
    port = board.choose_port(p, port)
    stored, folder = _cleared(p, out, port)
    _export(stored, folder)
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
    if seed is not None and port not in VIRTUAL:
        print("The seed has no effect on an experiment with a real rig.")
    region = survey(models.for_control(stored.plant))
    r = _reference(p, region, None if knob else reference)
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
    stored = policies.read(p := _problem(problem), out := Path(out))
    model, controllers = models.for_control(stored.plant), {"DPC": stored.controller}
    hashes = artifacts.trained_from(p, stored.fitted)
    inputs = {"trained_from": hashes, "seed": stored.policy["seed"]}
    for (name, rival), folder in zip(rivals(model).items(), ("lqi", "lqi-fast"), strict=False):
        lqi = artifacts.previous(out / folder / "policy.json")
        if lqi.get("migrated") or not (inputs | {"ended": "finished"}).items() <= lqi.items():
            lqi = _train(rival, inputs, out, out / folder)
        controllers[name] = artifacts.controller_of(lqi)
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
    files.copy(Path(folder), files.RESULTS, Path(out))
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


def _fit(p: Problem, choice: Document, port: str | None, out: Path) -> sysid.Identified:
    """Read the logs and fit. The problem's columns and rows are not for what a `port` recorded."""

    def read(log: tables.Source, columns: Mapping[str, str], rows: str = ":") -> records.Record:
        names, prefer = [*p.outputs, *p.inputs, *p.measured], board.preferred_variables(p)
        got = read_log(log, names, p.period, columns, rows, any_period=True, prefer=prefer)
        for note in got.notes:
            print(note)
        return records.of(p, sources.name(log), got.values, got.period)

    usual = Identify() if port else p.identify
    columns = usual.columns | choice["columns"]
    data = [read(log, columns, choice["rows"] or usual.rows) for log in choice["data"]]
    columns |= usual.validate_columns | choice["validate_columns"]
    if choice["validate_columns"] and choice["validate"] is None:
        print("--validate-columns has no effect without --validate.")
    held_out = None if choice["validate"] is None else read(choice["validate"], columns)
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


def _record(p: Problem, out: Path, port: str, seed: int, old: Document) -> Iterator[Path]:
    """Two experiments, as in the paper: one to fit and one to validate."""
    rig, ours = _virtual_rig(p, port), old["logs"]["hashes"] if old.get("recorded") else []
    for path in (out / name for name in RECORDED):
        if path.exists() and not files.is_ours(path) and sources.digest(path) not in ours:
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


def _train(
    model: models.Model, inputs: Document, out: Path, home: Path, aims: dpc.Shortfalls | None = None
) -> Document:
    """Train, and write the policy and its `inputs` into `home`, even after Ctrl-C."""
    for key in ("train.batch", "verify.runs"):  # only the model tells its dead time and substeps
        check_memory(model.problem, key, model.delays.max(), model.substeps)
    began = time.monotonic()
    result = dpc.train(model, inputs["seed"], aims)
    files.copy(out, ["model.json"], home)  # so that `home` can serve as an OUT
    policy = artifacts.save(home / "policy.json", inputs | asdict(result))
    print(f"Trained in {time.monotonic() - began:.0f} s; test loss {result.test_loss:.4g}")
    plots.training(home / "training.png", "Loss on simulated rollouts", result.history)
    if result.ended == "interrupted":
        raise JobError(f"training was interrupted; its best checkpoint is in {home}")
    if result.ended == "diverged":
        print("Training diverged; its best checkpoint was kept. Try a lower train.rate.")
    return policy


def _verdict(stored: Stored) -> Document:
    """The content of verification.json. The controller is examined unless that is current."""
    if stored.verdict:
        return stored.verdict
    model, c, home = models.for_control(stored.plant), stored.controller, stored.home
    check_memory(model.problem, "verify.runs", model.delays.max())
    found = examine(model, c, stored.policy["seed"])
    subject = artifacts.subject(stored.problem, c, stored.policy)
    verdict = {"subject": subject, "passed": not found.failed, "checks": found.checks}
    verdict |= {"load_steps": found.load_steps, "report": found.report}
    saved = artifacts.save(home / "verification.json", verdict)
    plots.verdict(home / "verification.png", "Verification, in simulation", model.problem, found)
    return saved


def _judge(stored: Stored) -> Document:
    """Report the verdict. A candidate that passes takes the place of OUT's policy."""
    verdict, is_candidate = _verdict(stored), stored.home != stored.out
    print(verdict["report"])
    if not verdict["passed"]:
        if is_candidate:
            print(f"The earlier policy stays in {stored.out}, and this one is in {stored.home}.")
        failed = ", ".join(check["name"] for check in verdict["checks"] if not check["passed"])
        raise JobError(f"verification failed on {failed}; docs/verification.md says what to try")
    if is_candidate:
        policies.promote(stored.out)
    return verdict


def _check_passed(stored: Stored, refusal: str) -> bool:
    """Whether the controller has passed. If not, fail with the `refusal`, or with none warn."""
    if stored.verdict.get("passed"):
        return True
    fault = "failed verification" if stored.verdict else "has not been verified"
    if refusal:
        raise JobError(f"the controller {fault}, so {refusal}; see `tinydpc verify`")
    print(f"This controller {fault}. Keep it off a real plant.")
    return False


def _cleared(p: Problem, out: Where, port: str) -> tuple[Stored, Path]:
    """The results, if they may run on the port, and the folder for their C and their image."""
    stored = policies.read(p, Path(out))
    board.check_model(stored.fitted, port)
    passed = _check_passed(stored, "" if port in VIRTUAL else "it stays off a real board")
    return stored, stored.out if passed else stored.out / "unverified"


def _export(stored: Stored, out: Path) -> codegen.Report:
    to, unverified = stored.problem.export, not stored.verdict.get("passed")
    target = to.target or ("any" if stored.problem.board == "none" else "due")
    options = {"kernel": to.kernel, "weights": to.weights, "board": target, "prefix": to.prefix}
    report = codegen.export(stored.controller, out / "c", unverified=unverified, **options)
    print(f"Exported to {out / 'c'}. {report}")
    return report


def _reference(p: Problem, region: Region, file: Where | None) -> Array:
    """The setpoints of an experiment, (time, tracked outputs): the file's, or the problem's."""
    if file:
        tracked = [name for name, y in p.outputs.items() if y.setpoints]
        r = read_reference(Path(file), tracked, p.period)
    else:
        r = run_experiment.steps(p, region)
    slack = 1e-6 * np.abs(p.setpoints).max(axis=1)  # a replayed run holds float32 values
    if np.any(r < p.setpoints[:, 0] - slack) or np.any(r > p.setpoints[:, 1] + slack):
        raise InputError(
            f"the reference runs from {r.min():g} to {r.max():g}, outside the trained setpoints "
            f"{p.setpoints.tolist()}; check its units, or widen `setpoints` and train again"
        )
    return r


def _stand_in(stored: Stored, port: str, rig: str | None) -> tuple[str, models.Model]:
    """The plant behind a virtual port. A model of a real log stands for the user's own rig."""
    emulated, recorded_on = port == "emulator", stored.fitted["recorded"].get("port")
    if rig == "virtual" or (not rig and emulated and recorded_on in VIRTUAL):
        return "virtual rig", _virtual_rig(stored.plant.problem, port)
    # The firmware starts from a hanging arm, far from any linearisation.
    model = stored.plant if emulated else models.for_control(stored.plant)
    return "identified model" if port in VIRTUAL else "real rig", model
