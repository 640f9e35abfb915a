"""The problem file: each dataclass is a TOML table. docs/problem.md describes every key."""

import math
import tomllib
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np

from tinydpc import ROOT
from tinydpc.arrays import Array
from tinydpc.errors import InputError
from tinydpc.schema import Range, Span, Within, fill, nearest

DEFAULT = ROOT / "examples" / "aeropendulum" / "problem.toml"
MAX_SIGNALS = 32
MAX_WEIGHTS = 200_000
MAX_TAPE = 5e8  # horizon x batch x (neurons + signals): the floats that a backward pass keeps
UNBOUNDED = (-math.inf, math.inf)

Weight = Annotated[float, Within(0, 1e12)]
Share = Annotated[float, Within(0, 1)]
Steps = Annotated[int, Within(1, 10_000_000)]
Widths = tuple[Annotated[int, Within(1, 1024)], ...]
Activation = Literal["relu", "relu6", "sigmoid", "tanh"]
Matrix = tuple[tuple[float, ...], ...]


@dataclass(frozen=True)
class State:
    limits: Range = UNBOUNDED  # what the controller must keep
    bounds: Range = UNBOUNDED  # what physics enforces: an end stop, an overflow
    range: Span | None = None
    start: float | None = None
    held: Literal["free", "frozen", "zero"] = "free"
    disturbed: bool = False
    weight: Weight = 0.0


@dataclass(frozen=True)
class Input:
    limits: Span
    safe: float | None = None
    excite: Span | None = None


@dataclass(frozen=True)
class Output:
    state: str | None = None
    setpoints: Span | None = None  # none: measured but not tracked
    noise: Weight | None = None
    weight: Weight = 1.0


@dataclass(frozen=True)
class Parameter:
    SHORTHAND = "value"
    value: float
    fixed: bool = False
    bounds: Range | None = None
    spread: Span | None = None
    rig: float | None = None


@dataclass(frozen=True)
class Network:
    """A learned term of the plant, with the range of each argument and each result."""

    inputs: tuple[Span, ...]
    outputs: tuple[Span, ...]
    hidden: Widths = (30, 30, 30)
    activation: Activation = "tanh"


@dataclass(frozen=True)
class Linear:
    a: Matrix
    b: Matrix
    c: Matrix
    x0: tuple[float, ...] = (0.0,)
    u0: tuple[float, ...] = (0.0,)


@dataclass(frozen=True)
class Identify:
    columns: dict[str, str] = field(default_factory=dict)
    validate_columns: dict[str, str] = field(default_factory=dict)
    min_fit: float = 40.0
    samples: Annotated[int, Within(200, 1_000_000)] = 4800
    rollout: Annotated[int, Within(2, 2000)] = 100
    steps: Steps = 1200
    rate: Share = 0.003


@dataclass(frozen=True)
class Form:
    form: Literal["observer", "paper", "lqi"] = "observer"
    preview: Annotated[int, Within(0, 100)] = 12
    hidden: Widths = (20, 16)
    activation: Activation = "relu"
    integrator_gain: Weight | None = None
    integrator_limit: Annotated[float, Within(1e-9, 1e12)] = 1.0


@dataclass(frozen=True)
class Loss:
    scaled: bool = True
    absolute: Weight = 0.5
    integrator: Weight = 0.0
    input: Weight = 0.0
    smoothing: Weight = 0.004
    settling: Weight = 5.0
    state_limits: Weight = 20.0
    input_limits: Weight = 0.01
    terminal: Weight = 0.0
    riccati: bool = False
    release: Weight = 2.0
    shape: Weight = 0.01
    margin: Annotated[float, Within(0, 0.1)] = 0.016
    knee: Weight = 0.03


@dataclass(frozen=True)
class Train:
    sampling: Literal["episodes", "uniform"] = "episodes"
    horizon: Annotated[int, Within(2, 2000)] | None = None
    batch: Annotated[int, Within(1, 100_000)] = 96
    steps: Steps | None = None
    rate: Share = 0.015
    decay: Share = 0.005


@dataclass(frozen=True)
class Robustness:
    spread: Share = 0.15
    gain: Share = 0.1
    load: Share = 0.02
    delay: Annotated[int, Within(0, 20)] = 1
    held: Share = 0.05
    unannounced: Share = 0.04


@dataclass(frozen=True)
class Verify:
    runs: Annotated[int, Within(10, 100_000)] = 600
    confidence: Share = 0.95
    limits_kept: Share = 0.8
    offset: Weight = 0.01
    gain_margin: Weight = 1.1
    delay_margin: Annotated[int, Within(0, 20)] = 1
    integer_error: Weight = 0.01


@dataclass(frozen=True)
class Experiment:
    levels: Matrix = ()
    hold: Annotated[float, Within(1e-9, 1e12)] | None = None
    skip: Weight | None = None


@dataclass(frozen=True)
class Export:
    target: str = "due"
    kernel: Literal["auto", "fast", "compact"] = "auto"
    weights: Literal["flash", "ram"] = "flash"
    prefix: str = "dpc"


@dataclass(frozen=True)
class Problem:
    period: Annotated[float, Within(1e-6, 1e6)]
    states: dict[str, State]
    inputs: dict[str, Input]
    outputs: dict[str, Output]
    plant: str | None = None  # once loaded, an absolute path
    linear: Linear | None = None
    discrete: bool = False
    substeps: Annotated[int, Within(1, 100)] | None = None
    linearise_at: tuple[float, ...] = ()
    board: Literal["none", "aeroshield"] = "none"
    parameters: dict[str, Parameter] = field(default_factory=dict)
    networks: dict[str, Network] = field(default_factory=dict)
    identify: Identify = Identify()
    controller: Form = Form()
    loss: Loss = Loss()
    train: Train = Train()
    robustness: Robustness = Robustness()
    verify: Verify = Verify()
    experiment: Experiment = Experiment()
    export: Export = Export()

    @property
    def tracked(self) -> list[int]:
        """The positions of the outputs that follow a reference."""
        return [i for i, y in enumerate(self.outputs.values()) if y.setpoints]

    @property
    def setpoints(self) -> Array:
        return np.array([y.setpoints for y in self.outputs.values() if y.setpoints])

    @property
    def input_limits(self) -> Array:
        return np.array([u.limits for u in self.inputs.values()])

    @property
    def state_limits(self) -> Array:
        return np.array([x.limits for x in self.states.values()])

    @property
    def safe_input(self) -> Array:
        """What each input is given as `safe`, or else the value nearest to zero that it allows."""
        return np.array([np.clip(u.safe or 0.0, *u.limits) for u in self.inputs.values()])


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
    _require(bool(p.plant) != bool(p.linear), 'give either plant = "plant.py" or a [linear] table')
    _require(p.tracked, "no output has `setpoints`, so there is nothing to control")
    _require(
        len(p.tracked) <= len(p.inputs),
        f"{len(p.inputs)} input(s) cannot hold {len(p.tracked)} outputs at their setpoints; "
        "leave out `setpoints` for an output that is only measured",
    )
    names = [name.lower() for name in (*p.inputs, *p.outputs, "time", "r", "status")]
    _require(
        len(set(names)) == len(names),
        "inputs and outputs need names that differ from each other and from time, r and status",
    )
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
    _require(
        p.board == "none" or (len(p.inputs), len(p.outputs), p.period) == (1, 1, 0.01),
        "the AeroShield has one input, one output and a period of 0.01 s",
    )


def _check_sizes(p: Problem) -> None:
    nx, nu, ny = len(p.states), len(p.inputs), len(p.outputs)
    _require(
        min(nx, nu, ny) > 0 and max(nx, nu, ny) <= MAX_SIGNALS,
        f"states, inputs and outputs must each number 1 to {MAX_SIGNALS}",
    )
    for hidden in (p.controller.hidden, *(net.hidden for net in p.networks.values())):
        weights = sum(a * b for a, b in pairwise(hidden))
        _require(
            weights <= MAX_WEIGHTS and len(hidden) <= 16,
            f"a network may have at most 16 hidden layers and {MAX_WEIGHTS:,} weights between them",
        )
    width = sum(p.controller.hidden) + 10 * nx + ny * p.controller.preview
    _require(
        (p.train.horizon or 100) * p.train.batch * width <= MAX_TAPE,
        "train.horizon x train.batch x network size is too large to keep in memory; lower one",
    )
    if p.linear:
        for name, rows, columns in (("a", nx, nx), ("b", nx, nu), ("c", ny, nx)):
            shape = [len(row) for row in getattr(p.linear, name)]
            _require(shape == [columns] * rows, f"linear.{name} must be {rows} x {columns}")
        _require(
            len(p.linear.x0) in (1, nx) and len(p.linear.u0) in (1, nu),
            "linear.x0 needs a value for each state, and linear.u0 one for each input",
        )
