"""What the simulations share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tinydpc.arrays import Array

AHEAD = 101  # rows of the reference that a controller is offered: the longest preview, and now
Columns = Mapping[str, Array]
Figures = dict[str, float]


class Law:
    """A controller of one input, with the three calls of the exported C."""

    def reset(self) -> None:
        raise NotImplementedError

    def step(self, y: Array, r: Array) -> float:
        """`r` has a row for each coming sample, and a column for each entry of y."""
        raise NotImplementedError

    def applied(self, u: float) -> None:
        """`u` reached the plant in place of the latest result. A law may take no notice."""


@dataclass(frozen=True)
class Figure:
    """Less is better. One without a `bound` of its own is held against the baseline's."""

    label: str
    bound: float | None = None


@dataclass(frozen=True)
class Truth:
    record: Callable[[np.random.Generator], Columns]
    score: Callable[[Law], Figures]
    figures: dict[str, Figure]
    baseline: type[Law]
    baseline_name: str


EXCESS = "Limit excess, share of the limit"


class Played(Law):
    """A signal added to a controller's input; with no controller, the signal alone."""

    def __init__(self, signal: Array, law: Law | None = None) -> None:
        self.signal, self.law = signal, law

    def reset(self) -> None:
        self.coming = iter(self.signal)
        if self.law:
            self.law.reset()

    def step(self, y: Array, r: Array) -> float:
        return (self.law.step(y, r) if self.law else 0.0) + float(next(self.coming))


def rk4(slope: Callable[..., Array], x: Array, seconds: float, steps: int, *held: float) -> Array:
    """Integrate dx/dt = slope(x, *held). The truth does not borrow the product's integrator."""
    h = seconds / steps
    for _ in range(steps):
        k1 = slope(x, *held)
        k2 = slope(x + h / 2 * k1, *held)
        k3 = slope(x + h / 2 * k2, *held)
        x = x + h / 6 * (k1 + 2 * k2 + 2 * k3 + slope(x + h * k3, *held))
    return x


def ahead(*columns: Array | float) -> Array:
    """Entry k is the table of these columns from sample k on; the last row is held."""
    table = np.column_stack(np.broadcast_arrays(*columns))
    padded = np.pad(table, [(0, AHEAD - 1), (0, 0)], mode="edge")
    return np.lib.stride_tricks.sliding_window_view(padded, AHEAD, axis=0).swapaxes(1, 2)


def levels(rng: np.random.Generator, n: int, span: tuple[float, float], hold: int) -> Array:
    """Random levels, each held for between a quarter of `hold` and all of it."""
    return np.repeat(rng.uniform(*span, n), rng.integers(hold // 4 + 1, hold + 1, n))[:n]


def rounded(value: Array, step: Array | float) -> Array:
    return np.round(value / step) * step


def excess(values: Array, limit: float) -> float:
    """How far the largest |value| lies beyond the limit, as a share of it."""
    return max(0.0, float(np.abs(values).max()) / limit - 1)


def write_log(path: Path, columns: Columns) -> Path:
    table = np.column_stack(list(columns.values()))
    np.savetxt(path, table, "%.7g", ",", header=",".join(columns), comments="")
    return path
