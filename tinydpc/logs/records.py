"""Records for identification: checking them, and cutting them into a batch of segments."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from tinydpc.arrays import Array
from tinydpc.errors import InputError
from tinydpc.problem import Problem

MIN_SAMPLES = 30
MAX_GAP = 10  # samples over which a missing input may be taken as held


@dataclass(frozen=True)
class Record:
    name: str
    y: Array  # (time, ny); NaN where missing
    u: Array  # (time, nu); NaN where missing
    d: Array = field(default_factory=lambda: np.zeros((0, 0)))  # (time, measured disturbances)
    period: float | None = field(default=None, kw_only=True)  # seconds; None for the problem's

    def part(self, start: int, stop: int) -> "Record":
        return replace(self, y=self.y[start:stop], u=self.u[start:stop], d=self.d[start:stop])


def of(problem: Problem, name: str, values: Array, period: float | None = None) -> Record:
    """A record of `values`, whose columns are the outputs, inputs and measured disturbances."""
    y, u, d = np.hsplit(values, np.cumsum([len(problem.outputs), len(problem.inputs)]))
    return Record(name, y, u, d, period=period)


@dataclass(frozen=True)
class Segments:
    y: Array  # (length, ny, count)
    weight: Array  # 1 / the output's standard deviation; 0 where y is missing or the record over
    u: Array  # (length, nu, count)
    linked: NDArray[np.intp]  # the segments whose end is the start of the next one
    starts: list[int]  # a number for each segment's first sample, the same however records are cut

    def opening(self, length: int) -> "Segments":
        return Segments(
            self.y[:length], self.weight[:length], self.u[:length], self.linked[:0], self.starts
        )


def unbroken(record: Record) -> list[Record]:
    """The stretches between long gaps, with the input held over the short ones."""
    known = np.flatnonzero(~np.isnan(record.u).any(axis=1))
    latest = known[np.searchsorted(known, np.arange(len(record.u)), side="right") - 1]
    filled = replace(record, u=record.u[latest])
    runs = np.split(known, np.flatnonzero(np.diff(known) > MAX_GAP) + 1)
    return [filled.part(run[0], run[-1] + 1) for run in runs]


def cut(records: Sequence[Record], length: int) -> Segments:
    ys, us, linked, starts = [], [], [], []
    for number, record in enumerate(records):
        for start in range(0, len(record.u), length):
            part = record.part(start, start + length)
            padding = [(0, length - len(part.u)), (0, 0)]
            ys.append(np.pad(part.y, padding, constant_values=np.nan))
            us.append(np.pad(part.u, padding, mode="edge"))
            starts.append(start * len(records) + number)
            linked.append(start + length < len(record.u))
    y = np.stack(ys, axis=2)
    spread = np.nanstd(y, axis=(0, 2))[:, None]
    weight = ~np.isnan(y) / np.where(spread > 0, spread, 1.0)
    return Segments(np.nan_to_num(y), weight, np.stack(us, axis=2), np.flatnonzero(linked), starts)


def check(problem: Problem, records: Sequence[Record], moving: bool = True) -> None:
    """Refuse records that cannot describe the problem's plant, and say why.

    A record that only validates need not have `moving` inputs: a step response will do.
    """
    for record in records:
        if len(record.u) < MIN_SAMPLES:
            raise InputError(f"{record.name} has {len(record.u)} samples; {MIN_SAMPLES} are needed")
        for (name, output), values in zip(problem.outputs.items(), record.y.T, strict=True):
            if output.setpoints and _out_of_scale(values, *output.setpoints):
                raise InputError(
                    f"{_extent(record, name, values)}, far from its setpoints "
                    f"{list(output.setpoints)}. Are the columns swapped, or the units different? "
                    f'For degrees in place of radians, give --columns "{name}={name} * 0.0174533".'
                )
        for name, (low, high), values in zip(
            problem.inputs, problem.input_limits, record.u.T, strict=True
        ):
            slack = 0.05 * (high - low)
            if np.nanmin(values) < low - slack or np.nanmax(values) > high + slack:
                raise InputError(
                    f"{_extent(record, name, values)}, outside its limits [{low:g}, {high:g}]. "
                    "Are the columns swapped, or the units different?"
                )
    both = np.concatenate([np.hstack([record.u, record.y]) for record in records])
    for name, values in zip([*problem.inputs, *problem.outputs], both.T, strict=True):
        if np.nanmin(values) == np.nanmax(values) and (moving or name in problem.outputs):
            raise InputError(
                f"{name} is constant in {', '.join(record.name for record in records)}, so it "
                "shows nothing of the plant. Check the columns, or record with the input moving."
            )


def suspicion(records: Sequence[Record]) -> str:
    """The likeliest reason why a model fits these records badly."""
    y_moves, u_moves = (
        np.mean(np.concatenate([np.diff(getattr(record, kind), axis=0) != 0 for record in records]))
        for kind in "yu"
    )
    if u_moves > 3 * y_moves:
        return "The output moves in steps and the input smoothly: the columns look swapped."
    return (
        "Check for swapped columns, units (degrees for radians), the period, the first guesses "
        "and dynamics that the plant function leaves out."
    )


def _out_of_scale(values: Array, low: float, high: float) -> bool:
    size, middle = max(abs(low), abs(high)), np.nanmedian(values)
    too_far = max(low - middle, middle - high) > 3 * max(high - low, size / 4)
    return bool(too_far or np.nanpercentile(np.abs(values), 95) > 10 * size)


def _extent(record: Record, name: str, values: Array) -> str:
    return f"{record.name}: {name} runs from {np.nanmin(values):.4g} to {np.nanmax(values):.4g}"
