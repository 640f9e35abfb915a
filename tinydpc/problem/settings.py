"""Each dataclass is a table of the problem file. docs/problem.md describes every key."""

import math
from dataclasses import dataclass, field
from typing import Annotated, Literal

import numpy as np

from tinydpc.arrays import Array
from tinydpc.problem.schema import Range, Span, Within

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
class DeadTime:
    """Seconds from a command to its effect: a first guess, unless it is `fixed`."""

    SHORTHAND = "value"
    value: Weight = 0.0
    fixed: bool = False


@dataclass(frozen=True)
class Input:
    limits: Span
    safe: float | None = None
    excite: Span | None = None
    slew: Annotated[float, Within(1e-30, 1e30)] | None = None  # units a second
    dead_time: DeadTime = DeadTime()


@dataclass(frozen=True)
class Disturbance:
    """What acts on the plant and is not ours to set. The plant reads it as it does a parameter."""

    range: Span
    measured: bool = False
    forecast: bool = False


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
    rows: str = ":"
    min_fit: float = 40.0
    samples: Annotated[int, Within(200, 1_000_000)] = 4800
    rollout: Annotated[int, Within(2, 2000)] = 100
    steps: Steps = 1200
    rate: Share = 0.003


@dataclass(frozen=True)
class Form:
    form: Literal["observer", "paper", "lqi"] = "observer"
    preview: Annotated[int, Within(0, 100)] = 12
    hidden: Widths = (20, 12)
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
    state_limits: Weight = 50.0
    input_limits: Weight = 0.01
    terminal: Weight = 0.0
    riccati: bool = False
    release: Weight = 2.0
    shape: Weight = 0.01  # has no effect: the law is now linear near its target by its form
    margin: Annotated[float, Within(0, 0.1)] = 0.01
    knee: Weight = 0.03


@dataclass(frozen=True)
class Train:
    sampling: Literal["episodes", "uniform"] = "episodes"
    horizon: Annotated[int, Within(2, 2000)] | None = None
    batch: Annotated[int, Within(1, 100_000)] = 256
    steps: Steps | None = None
    rate: Share = 0.015
    decay: Share = 0.005


@dataclass(frozen=True)
class Robustness:
    spread: Share = 0.15
    gain: Share = 0.1
    load: Share | None = None
    delay: Annotated[int, Within(0, 20)] = 1
    held: Share = 0.05
    unannounced: Share = 0.04


@dataclass(frozen=True)
class Verify:
    runs: Annotated[int, Within(10, 100_000)] = 2000
    confidence: Share = 0.95
    limits_kept: Share = 0.98
    offset: Weight = 0.01
    gain_margin: Weight = 1.5
    delay_margin: Annotated[int, Within(0, 20)] = 1
    integer_error: Weight = 0.01


@dataclass(frozen=True)
class Experiment:
    levels: Matrix = ()
    hold: Annotated[float, Within(1e-9, 1e12)] | None = None
    skip: Weight | None = None


@dataclass(frozen=True)
class Export:
    target: str | None = None
    kernel: Literal["auto", "fast", "compact"] = "auto"
    weights: Literal["flash", "ram"] = "flash"
    prefix: str = "dpc"


@dataclass(frozen=True)
class Problem:
    period: Annotated[float, Within(1e-6, 1e6)]
    inputs: dict[str, Input]
    outputs: dict[str, Output]
    states: dict[str, State] = field(default_factory=dict)
    disturbances: dict[str, Disturbance] = field(default_factory=dict)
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
    def regulated(self) -> list[int]:
        """The positions of the outputs that must come to their reference: those with a weight."""
        return [i for i, y in enumerate(self.outputs.values()) if y.setpoints and y.weight]

    @property
    def measured(self) -> list[str]:
        """The disturbances that are columns of a log, and follow the outputs in the C's y."""
        return [name for name, d in self.disturbances.items() if d.measured]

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

    @property
    def guesses(self) -> dict[str, Array]:
        """Each parameter's first guess, and the middle of each disturbance's range."""
        values = {name: np.array(entry.value) for name, entry in self.parameters.items()}
        return values | {name: np.array(np.mean(d.range)) for name, d in self.disturbances.items()}

    @property
    def magnitudes(self) -> Array:
        """Of each state and then each input, as a column, so that tiny units do no harm.

        A state with no range is taken to be like the smallest output. None is taken to exceed 1.
        """
        outputs = np.abs(self.setpoints).max(axis=1).min()
        own = {y.state: y.setpoints for y in self.outputs.values()}
        spans = [x.range or own.get(name) or [outputs] for name, x in self.states.items()]
        return np.array([[min(np.abs(span).max(), 1)] for span in (*spans, *self.input_limits)])
