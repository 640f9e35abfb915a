"""Records for identification: checking them, and bridging their gaps."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import median_filter

from tinydpc.arrays import Array, to_unit
from tinydpc.errors import InputError
from tinydpc.problem import Problem

MIN_SAMPLES = 30
MAX_GAP = 10  # samples over which a missing input may be taken as held
DAMAGED = 0.02  # the share of an input's samples that may lie outside its limits
TURNS = (2 * np.pi, 360, 1024, 4096, 65536)  # in radians, degrees and an encoder's counts


@dataclass(frozen=True)
class Record:
    name: str
    y: Array  # (time, ny); NaN where missing
    u: Array  # (time, nu); NaN where missing
    d: Array = field(default_factory=lambda: np.zeros((0, 0)))  # (time, measured disturbances)
    period: float | None = field(default=None, kw_only=True)  # seconds; None for the problem's

    def __post_init__(self) -> None:
        object.__setattr__(self, "d", self.d if self.d.size else self.u[:, :0])

    def part(self, start: int, stop: int) -> "Record":
        return replace(self, y=self.y[start:stop], u=self.u[start:stop], d=self.d[start:stop])


def of(problem: Problem, name: str, values: Array, period: float | None = None) -> Record:
    """A record of `values`, whose columns are the outputs, inputs and measured disturbances."""
    y, u, d = np.hsplit(values, np.cumsum([len(problem.outputs), len(problem.inputs)]))
    return Record(name, y, u, d, period=period)


def spread(values: Array) -> Array:
    """The RMS of each column, (time, n), with its largest twentieth cut down; never 0."""
    size = np.nanpercentile(np.abs(values), 95, axis=0)
    rms = np.sqrt(np.nanmean(np.minimum(np.abs(values), np.where(size, size, np.inf)) ** 2, axis=0))
    return np.where(rms > 0, rms, 1.0)


def smoothed(y: Array) -> Array:
    """The running median of five samples in each column, with the missing ones interpolated."""
    time = np.arange(len(y))
    filled = [np.interp(time, time[v == v], v[v == v]) if any(v == v) else 0 * time for v in y.T]
    return np.asarray(median_filter(np.transpose(filled), (5, 1), mode="mirror"), float)


def unbroken(problem: Problem, record: Record) -> list[Record]:
    """The stretches between long gaps in the inputs, which are held over the short ones.

    An input far outside its limits cannot have been applied, so it counts as missing.
    """
    known = np.flatnonzero(
        ~_impossible(problem, record).any(axis=1)
        & np.isfinite(np.hstack([record.u, record.d])).all(axis=1)
    )
    latest = known[np.searchsorted(known, np.arange(len(record.u)), side="right") - 1]
    filled = replace(record, u=record.u[latest], d=record.d[latest])
    runs = np.split(known, np.flatnonzero(np.diff(known) > MAX_GAP) + 1)
    return [filled.part(run[0], run[-1] + 1) for run in runs]


def _impossible(problem: Problem, record: Record) -> NDArray[np.bool_]:
    return np.asarray(np.abs(to_unit(record.u.T, problem.input_limits)).T > 1.1)


def at_period(problem: Problem, records: Sequence[Record]) -> Problem:
    """The problem as its logs sample it."""
    periods = [record.period or problem.period for record in records]
    if np.allclose(periods, problem.period, rtol=0.01, atol=0):
        return problem
    if problem.discrete or np.ptp(periods) > 0.01 * periods[0]:
        needed = "a discrete plant needs its own" if problem.discrete else "they must share one"
        found = ", ".join(f"{r.name} {h:.4g} s" for r, h in zip(records, periods, strict=True))
        raise InputError(f"period is {problem.period:g} s, and the logs have {found}; {needed}")
    substeps = problem.substeps and math.ceil(problem.substeps * periods[0] / problem.period)
    return replace(problem, period=periods[0], substeps=substeps)


def check(problem: Problem, records: Sequence[Record], moving: bool = True) -> None:
    """Refuse records that cannot describe the problem's plant, and say why.

    A record that only validates need not have `moving` inputs: a step response will do.
    """
    for record in records:
        whole = np.isfinite(np.hstack([record.y, record.u])).sum(axis=0).min()
        if whole < MIN_SAMPLES:
            raise InputError(f"{record.name} has {whole} samples; {MIN_SAMPLES} are needed")
        shares = _impossible(problem, record).mean(axis=0)
        for (name, entry), u, share in zip(problem.inputs.items(), record.u.T, shares, strict=True):
            if share > DAMAGED:
                raise InputError(
                    f"{_extent(record, name, u)}, outside its limits {list(entry.limits)}. "
                    "Are the columns swapped, or the units different?"
                )
        for (name, output), y in zip(problem.outputs.items(), smoothed(record.y).T, strict=True):
            if (output.state or not problem.plant) and _wraps(y):
                raise InputError(
                    f"{_extent(record, name, y)} and jumps from end to end, like an angle that "
                    "wraps. Count whole turns, in the log (np.unwrap) and for the controller."
                )
    both = np.concatenate([np.hstack([record.u, record.y]) for record in records])
    for name, values in zip([*problem.inputs, *problem.outputs], both.T, strict=True):
        if np.nanmin(values) == np.nanmax(values) and (moving or name in problem.outputs):
            raise InputError(
                f"{name} is constant in {', '.join(record.name for record in records)}, so it "
                "shows nothing of the plant. Check the columns, or record with the input moving."
            )


def out_of_scale(problem: Problem, records: Sequence[Record]) -> str:
    """A sentence on an output that lies far from its setpoints, if there is one."""
    for record in records:
        for i, (low, high) in zip(problem.tracked, problem.setpoints, strict=True):
            name, y, size = list(problem.outputs)[i], record.y[:, i], max(-low, high)
            away = max(low - np.nanmedian(y), np.nanmedian(y) - high)
            if away > 3 * max(high - low, size / 4) or np.nanpercentile(abs(y), 95) > 10 * size:
                return (
                    f"{_extent(record, name, y)}, far from its setpoints [{low:g}, {high:g}]. "
                    "Are the columns swapped, or the units different? For degrees in place of "
                    f'radians, give --columns "{name}={name} * 0.0174533".'
                )
    return ""


def suspicion(records: Sequence[Record]) -> str:
    """The likeliest reason why a model fits these records badly."""
    y_moves, u_moves = (np.mean(np.diff(v, axis=0) != 0) for v in (records[0].y, records[0].u))
    if u_moves > 3 * y_moves:
        return "The output moves in steps and the input smoothly: the columns look swapped."
    return (
        "Check the columns, the units, the period and the first guesses, and for dynamics or "
        "[disturbances] that the problem leaves out."
    )


def _wraps(y: Array) -> bool:
    """Whether y spans one turn, and crosses it in one sample though it usually moves little."""
    span, moves = np.ptp(y), np.abs(np.diff(y))
    turn = np.isclose(span, TURNS, rtol=0.03).any()
    return bool(turn and moves.max() > 0.8 * span and np.mean(moves[moves > 0] < 0.1 * span) > 0.8)


def _extent(record: Record, name: str, values: Array) -> str:
    return f"{record.name}: {name} runs from {np.nanmin(values):.4g} to {np.nanmax(values):.4g}"
