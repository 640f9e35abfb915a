"""Records for identification: checking them, and bridging their gaps."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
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


def filled(y: Array) -> Array:
    """y, (time, n), with its missing samples interpolated."""
    time = np.arange(len(y))
    columns = [np.interp(time, time[v == v], v[v == v]) if any(v == v) else 0 * time for v in y.T]
    return np.array(columns, float).T


def smoothed(y: Array) -> Array:
    """The running median of each column, which no three wild samples in a row can move."""
    return np.asarray(median_filter(filled(y), (7, 1), mode="mirror"))


def unbroken(problem: Problem, records: Sequence[Record]) -> list[Record]:
    """The stretches between long gaps in the inputs, which are held over the short ones.

    An input or a disturbance far outside its range was damaged in the log, and counts as missing.
    """
    parts = []
    for record in records:
        known = np.flatnonzero(np.all(_excess(problem, record) <= 1, axis=1))
        latest = known[np.searchsorted(known, np.arange(len(record.u)), side="right") - 1]
        held = replace(record, u=record.u[latest], d=record.d[latest])
        runs = np.split(known, np.flatnonzero(np.diff(known) > MAX_GAP) + 1)
        parts += [held.part(run[0], run[-1] + 1) for run in runs]
    return parts


def _excess(problem: Problem, record: Record) -> Array:
    """Above 1 where an input passes its limits by 5 % of their span, or a disturbance by 200 %."""
    ranges = np.reshape([problem.disturbances[name].range for name in problem.measured], (-1, 2))
    u, d = to_unit(record.u.T, problem.input_limits), to_unit(record.d.T, ranges)
    return np.asarray(np.abs(np.vstack([u / 1.1, d / 5])).T)


def at_period(problem: Problem, records: Sequence[Record]) -> Problem:
    """The problem as its logs sample it."""
    periods = [record.period or problem.period for record in records]
    if np.allclose(periods, problem.period, rtol=0.005, atol=0):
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
    spans = {name: f"limits {list(entry.limits)}" for name, entry in problem.inputs.items()}
    spans |= {name: f"range {list(problem.disturbances[name].range)}" for name in problem.measured}
    for record in records:
        excess, given = _excess(problem, record), np.hstack([record.u, record.d])
        for i, (name, span) in enumerate(spans.items()):
            if np.mean(excess[:, i] > 1) > DAMAGED:
                raise InputError(
                    f"{_extent(record, name, given[:, i])}, outside its {span} in the problem. "
                    "Are the columns swapped, or the units different?"
                )
        whole = np.sum(np.isfinite(record.y) & np.all(excess <= 1, axis=1)[:, None], axis=0).min()
        if whole < MIN_SAMPLES:
            raise InputError(f"{record.name} has {whole} samples; {MIN_SAMPLES} are needed")
        for (name, output), y in zip(problem.outputs.items(), record.y.T, strict=True):
            if (output.state or not problem.plant) and _wraps(y[:, None]):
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
    """Whether y, (time, 1), stays within one turn and jumps for good across all of it."""
    jumps, usual = np.abs(np.diff(y, axis=0)), smoothed(y)
    lasting = jumps[np.abs(np.diff(usual, axis=0)) > 0.5 * jumps]
    return any(np.ptp(usual) < 1.01 * t and np.any(abs(lasting - t) < 0.04 * t) for t in TURNS)


def _extent(record: Record, name: str, values: Array) -> str:
    return f"{record.name}: {name} runs from {np.nanmin(values):.4g} to {np.nanmax(values):.4g}"
