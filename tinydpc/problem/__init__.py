"""What the user writes: loading a problem file, and checking its tables against each other."""

import tomllib
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

from tinydpc import ROOT
from tinydpc.errors import InputError
from tinydpc.problem.schema import fill, nearest
from tinydpc.problem.settings import UNBOUNDED
from tinydpc.problem.settings import Problem as Problem

EXAMPLES = ROOT / "examples"
DEFAULT = EXAMPLES / "aeropendulum" / "problem.toml"
MAX_SIGNALS = 32
MAX_WEIGHTS = 200_000
MAX_MEMORY = 2e9  # bytes that a training step may hold, and so may verification
LONGEST_SETTLING = 150  # samples; the automatic horizon adds the preview and twice the dead time


def load(path: Path | str | None = None) -> Problem:
    """Read a problem file, or the problem.toml in a folder. The default is the aeropendulum."""
    path = Path(path or DEFAULT)
    if path.is_dir():
        path /= "problem.toml"
    try:
        problem = fill(Problem, _read(path))
        _check_signals(problem)
        _check_sizes(problem)
    except (InputError, tomllib.TOMLDecodeError) as error:
        raise InputError(f"{path}: {error}") from None
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}") from None
    if problem.linear is None:  # an output that is named as a state measures it
        outputs = {
            name: replace(y, state=y.state or name if name in problem.states else y.state)
            for name, y in problem.outputs.items()
        }
        problem = replace(problem, outputs=outputs)
    return problem


def check_memory(p: Problem, key: str, delay: float = 0, substeps: int = 1) -> None:
    """Refuse a `key`, train.batch or verify.runs, whose rollouts would not fit in MAX_MEMORY.

    `delay` is the dead time in samples. The figures are measured bytes for a sample of a rollout.
    """
    horizon = p.train.horizon or round(LONGEST_SETTLING + p.controller.preview + 2 * delay)
    window = (len(p.outputs) + len(p.measured)) * (p.controller.preview + 1)
    signals = len(p.states) + len(p.inputs) + len(p.disturbances)
    count, size = p.verify.runs, 220 + 16 * window + 100 * signals
    if key == "train.batch":
        learned = sum(sum(net.hidden) for net in p.networks.values())
        plant = 130 * signals + (p.substeps or substeps) * (25 * signals + 11 * learned)
        controller = 7 * sum(p.controller.hidden) + 42 * window + 10 * round(delay) * len(p.inputs)
        count, size = p.train.batch, 250 + plant + controller
    _require(
        count <= (most := int(MAX_MEMORY / (horizon * size))),
        f"{key} is too large for {MAX_MEMORY / 1e9:g} GB of memory: for this problem, with a "
        f"horizon of {horizon}, it may be at most {most}",
    )


def _read(path: Path, depth: int = 0) -> dict[str, Any]:
    """The file's table, laid over that of the file which it names as `base`."""
    table = tomllib.loads(path.read_text(encoding="utf-8-sig", errors="replace"))
    for key, value in table.items():
        if key.lower() == "plant" and isinstance(value, str):
            table[key] = str((path.parent / value).resolve())
    if "base" not in table:
        return table
    if depth > 8:
        raise InputError("the files named as `base` form a loop")
    return dict(_merge(_read(path.parent / str(table.pop("base")), depth + 1), table))


def _merge(base: Any, changes: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(changes, dict)):
        return changes
    return base | {key: _merge(base.get(key), value) for key, value in changes.items()}


def _require(holds: object, message: str) -> None:
    if not holds:
        raise InputError(message)


def _check_signals(p: Problem) -> None:
    _require(not (p.plant and p.linear), 'give plant = "plant.py" or a [linear] table, not both')
    _require(
        bool(p.states) == bool(p.plant or p.linear) and (p.states or not p.parameters | p.networks),
        'plant = "plant.py" or [linear] goes with [states]; to have a linear model fitted, '
        "leave out all three, and [parameters] and [networks]",
    )
    _require(p.tracked, "no output has `setpoints`, so there is nothing to control")
    _require(
        len(p.tracked) <= len(p.inputs),
        f"{len(p.inputs)} input(s) cannot hold {len(p.tracked)} outputs at their setpoints; "
        "leave out `setpoints` for an output that is only measured",
    )
    names = [name.lower() for name in (*p.inputs, *p.outputs, *p.measured, "time", "r", "status")]
    _require(
        len(set(names)) == len(names),
        "inputs, outputs and measured disturbances need names that differ from each other and "
        "from time, r and status",
    )
    for name, d in p.disturbances.items():
        _require(d.measured or not d.forecast, f"disturbances.{name}: a forecast needs `measured`")
        _require(
            p.plant or (d.measured and not p.linear),
            f"disturbances.{name} needs a plant file that reads it as p.{name}",
        )
        _require(name not in p.parameters | p.networks, f"{name} is a disturbance and a parameter")
    for name, y in p.outputs.items():
        if y.state is not None and y.state not in p.states:
            raise InputError(f"outputs.{name}: no state {y.state}; {nearest(y.state, p.states)}")
    for name, u in p.inputs.items():
        given = [value for value in (u.safe, *(u.excite or ())) if value is not None]
        inside = all(u.limits[0] <= value <= u.limits[1] for value in given)
        _require(inside, f"inputs.{name}: `safe` and `excite` must lie within `limits`")
    for name, parameter in p.parameters.items():
        low, high = parameter.bounds or UNBOUNDED
        _require(low <= parameter.value <= high, f"parameters.{name} lies outside its bounds")
        positive = min(parameter.spread or [1]) > 0
        _require(positive, f"parameters.{name}.spread needs positive factors")
    for levels in (*p.experiment.levels, p.linearise_at or p.tracked):
        _require(
            len(levels) == len(p.tracked),
            f"linearise_at and each of experiment.levels need {len(p.tracked)} value(s)",
        )
    _require(
        not p.loss.riccati or (p.controller.form == "paper" and not p.loss.scaled),
        'loss.riccati needs form = "paper" and scaled = false',
    )


def _check_sizes(p: Problem) -> None:
    nx, nu, ny = len(p.states), len(p.inputs), len(p.outputs)
    _require(
        max(nx, nu, ny + len(p.disturbances)) <= MAX_SIGNALS,
        f"states, inputs, and outputs with disturbances may each number at most {MAX_SIGNALS}",
    )
    for hidden in (p.controller.hidden, *(net.hidden for net in p.networks.values())):
        weights = sum(a * b for a, b in pairwise(hidden))
        _require(
            weights <= MAX_WEIGHTS and len(hidden) <= 16,
            f"a network may have at most 16 hidden layers and {MAX_WEIGHTS:,} weights between them",
        )
    check_memory(p, "train.batch")
    if p.linear:
        for name, rows, columns in (("a", nx, nx), ("b", nx, nu), ("c", ny, nx)):
            shape = [len(row) for row in getattr(p.linear, name)]
            _require(shape == [columns] * rows, f"linear.{name} must be {rows} x {columns}")
        _require(
            len(p.linear.x0) in (1, nx) and len(p.linear.u0) in (1, nu),
            "linear.x0 needs a value for each state, and linear.u0 one for each input",
        )
