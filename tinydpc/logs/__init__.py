"""Logs and references as signals on a uniform time grid. docs/logs.md describes the files."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType

import numpy as np
from numpy.typing import NDArray

from tinydpc.arrays import Array
from tinydpc.errors import InputError
from tinydpc.logs.columns import (
    TIME_NAMES,
    Column,
    describe,
    find_signal,
    find_time,
    named,
    parse_spec,
    place,
    read_column,
)
from tinydpc.logs.tables import MAX_SAMPLES, Table, key, read_table
from tinydpc.logs.wild import find_wild

PERIOD_TOLERANCE = 0.02
REFERENCE_NAMES = ("r", "ref", "reference", "setpoint")


@dataclass(frozen=True)
class Log:
    values: Array  # (time, signal); NaN where missing, but never in the first or last row
    notes: tuple[str, ...]  # what was skipped or assumed, for the user to read
    period: float  # seconds from one row of `values` to the next


def read_log(
    source: Path,
    names: Sequence[str],
    period: float,
    columns: Mapping[str, str] = MappingProxyType({}),
    rows: str = ":",
    *,
    any_period: bool = False,
    prefer: Mapping[str, str] = MappingProxyType({}),
) -> Log:
    """The signals `names`, every `period` seconds.

    `columns` maps a name, or "time", to "NAME [* FACTOR] [+ OFFSET]", where NAME is a header
    name or a position counted from 1.
    """
    path = source
    if rows != ":":
        raise InputError("Rows cannot be chosen yet.")
    if unknown := set(columns) - {*names, "time"}:
        raise InputError(f'"{min(unknown)}" is not a signal. Choose from time, {", ".join(names)}.')
    titles = [parse_spec(spec)[0] for spec in columns.values()]
    table = read_table(path, [*names, *titles, *TIME_NAMES])
    signals, notes = _signal_columns(table, names, columns)
    clock, has_unit = find_time(table, columns.get("time"), [c.index for c in signals])
    notes += _note("Skipped lines that hold no sample", table.skipped)

    values = np.column_stack([read_column(table, column) for column in signals])
    time = _row_times(table, clock, period)
    damaged = _damaged(table, signals, values) | np.isnan(time) | _out_of_order(time)
    damaged[-1] |= table.cut_off
    values[damaged] = np.nan
    lines = np.array(table.lines)
    incomplete = np.isnan(values).any(axis=1)
    # So much damage is a format that was misunderstood, and not a few bytes lost.
    if damaged.sum() > max(3, 0.2 * len(lines)) or incomplete.mean() > 0.5:
        cure = (
            f"{incomplete.sum()} of {len(lines)} lines are unusable. Write plain numbers in them."
        )
        raise _unreadable(table, int(incomplete.argmax()), cure)
    notes += _note("Damaged or cut-off lines, read as missing samples", lines[damaged])
    notes += _note("Lines with empty cells, read as missing values", lines[incomplete & ~damaged])

    for name, signal in zip(names, values.T, strict=True):
        present = np.flatnonzero(~np.isnan(signal))
        wild = present[find_wild(signal[present])]
        signal[wild] = np.nan
        notes += _note(f"Lines with a wild value of {name}, read as missing", lines[wild])

    if clock:
        kept = np.flatnonzero(~damaged)
        values, remarks = _on_grid(table, kept, time[kept], values[kept], period, has_unit)
        notes += remarks
    complete = np.flatnonzero(~np.isnan(values).any(axis=1))
    if len(complete) < 2:
        raise InputError(f"{path} holds fewer than two complete samples. Record a longer log.")
    values = values[complete[0] : complete[-1] + 1]
    return Log(values, tuple(f"{path.name}: {n}" for n in notes), period)


def read_reference(path: Path, outputs: Sequence[str], period: float) -> Array:
    """A reference (time, ny): one row a sample or, with a time column, one row a break point.

    Each break point holds until the next. The last row is the last sample of the run.
    """
    known = [*REFERENCE_NAMES, *outputs, *(f"r_{name}" for name in outputs), *TIME_NAMES]
    table = read_table(path, known)
    signals = _reference_columns(table, outputs)
    clock, _ = find_time(table, None, [c.index for c in signals])
    values = np.column_stack([read_column(table, column) for column in signals])
    time = _row_times(table, clock, period)

    missing = np.isnan(values).any(axis=1)
    # A run.csv has empty cells where the link lost a sample. The reference before them holds.
    is_run = clock is not None and named(table, "status") is not None and not missing.all()
    faulty = np.isnan(time) | (_damaged(table, signals, values) if is_run else missing)
    if faulty.any():
        raise _unreadable(table, int(faulty.argmax()), "Correct or remove the line.")
    _check_order(table, np.arange(len(time)), time)
    starts = np.rint((time - time[0]) / period)
    _check_length(table, starts[-1], period)
    held = np.searchsorted(starts[~missing], np.arange(starts[-1] + 1), side="right") - 1
    return np.asarray(values[~missing][np.maximum(held, 0)])


def _signal_columns(
    table: Table, names: Sequence[str], specs: Mapping[str, str]
) -> tuple[list[Column], list[str]]:
    if not table.header and not specs and table.width == len(names):
        note = f"There is no header, so the columns are read as {', '.join(names)}."
        return [Column(j) for j in range(len(names))], [note]
    signals = [find_signal(table, name, specs.get(name)) for name in names]
    notes = []
    for k, (name, column) in enumerate(zip(names, signals, strict=True)):
        if column.index in [other.index for other in signals[:k]]:
            raise InputError(
                f"{table.path}: column {column.index + 1} is chosen for {name} and for another "
                "signal. Give each signal a column of its own."
            )
        title = table.header[column.index] if table.header else name
        if table.path.suffix.lower() == ".mat" and key(title) != key(name):
            notes.append(f"{name} is read from the variable {title}.")
    return signals, notes


def _reference_columns(table: Table, outputs: Sequence[str]) -> list[Column]:
    if not table.header and table.width == len(outputs):
        return [Column(j) for j in range(len(outputs))]
    signals = []
    for output in outputs:
        # The output's own name comes last: in a run.csv that column is the measurement.
        choices = [f"r_{output}", *(REFERENCE_NAMES if len(outputs) == 1 else ()), output]
        index = next((j for name in choices if (j := named(table, name)) is not None), None)
        if index is None:
            raise InputError(
                f"{table.path} has no reference for {output}. {describe(table)} In a header line, "
                f'call its column "{choices[1]}", and a time column "time".'
            )
        signals.append(Column(index))
    return signals


def _row_times(table: Table, clock: Column | None, period: float) -> Array:
    if clock:
        return read_column(table, clock, is_time=True)
    return np.arange(len(table.rows), dtype=np.float64) * period


def _damaged(table: Table, signals: list[Column], values: Array) -> NDArray[np.bool_]:
    """Rows that do not fit the columns, or have text where a number belongs."""
    damaged = np.zeros(len(values), bool)
    for k, j in np.argwhere(np.isnan(values)).tolist():
        damaged[k] |= not table.rows[k] or table.rows[k][signals[j].index] != ""
    return damaged


def _out_of_order(time: Array) -> NDArray[np.bool_]:
    """Single time stamps that do not lie between their neighbours."""
    before, middle, after = time[:-2], time[1:-1], time[2:]
    return np.pad((before < after) & ((middle < before) | (middle > after)), 1)[: len(time)]


def _on_grid(
    table: Table, rows: NDArray[np.intp], time: Array, values: Array, period: float, has_unit: bool
) -> tuple[Array, list[str]]:
    """Move each sample to the nearest grid point. No value is interpolated."""
    if len(time) < 2:
        return values, []
    _check_order(table, rows, time)
    notes = []
    ticks = (time - time[0]) / period
    if not has_unit and 750 < np.median(np.diff(ticks)) < 1250:
        ticks /= 1000
        notes.append("The time column has no unit. Only milliseconds fit the period.")
    steps = np.diff(ticks)
    # Stamps that keep to the grid have phases that add up; stamps that drift across it cancel.
    phasor = np.exp(2j * np.pi * ticks).mean()
    keeps_to_grid = abs(phasor) > 0.3
    _check_period(table, steps, period, keeps_to_grid)
    _check_length(table, ticks[-1], period)

    # The first stamp has jitter like any other, so the grid takes the mean phase of them all.
    slots = np.rint(ticks - np.angle(phasor) / (2 * np.pi)).astype(int)
    slots -= slots[0]
    grid = np.full((slots[-1] + 1, values.shape[1]), np.nan)
    grid[slots] = values
    # A slow clock passes over a grid point now and then, with no sample lost.
    jumps = np.diff(slots)
    slipped = (jumps == 2) & (steps < 1.5) & (not keeps_to_grid)
    grid[slots[:-1][slipped] + 1] = values[:-1][slipped]

    lines = np.array(table.lines)[rows[1:]]
    gaps = (jumps > 1) & ~slipped
    lost = (jumps[gaps] - 1).sum()
    notes += _note(f"Lines after a gap in time, with {lost} sample(s) missing in all", lines[gaps])
    notes += _note("Lines that replace the sample before, at the same time", lines[jumps == 0])
    return grid, notes


def _check_period(table: Table, steps: Array, period: float, keeps_to_grid: bool) -> None:
    """`steps` are the intervals between time stamps, in periods."""
    usual = float(np.median(steps))
    if abs(usual - 1) < 0.25:
        # The mean is a finer measure than the median, once the long gaps are left out.
        short = steps[steps < 2.5]
        count = np.rint(short).sum()
        if keeps_to_grid or abs(short.sum() - count) <= PERIOD_TOLERANCE * count:
            return
        usual = short.sum() / count
    raise InputError(
        f"{table.path} is sampled every {usual * period:.4g} s, but the problem's period is "
        f'{period:g} s. Correct the period, or the unit, as in time = "time * 0.001". '
        'To ignore the time column, set time = "none".'
    )


def _check_order(table: Table, rows: NDArray[np.intp], time: Array) -> None:
    for k in np.flatnonzero(np.diff(time) < 0)[:1]:
        raise InputError(
            f"{place(table, rows[k + 1])}: time goes back from {time[k]:g} s to {time[k + 1]:g} s. "
            "Keep one record in a file, in order of time."
        )


def _check_length(table: Table, samples: float, period: float) -> None:
    if samples >= MAX_SAMPLES:
        raise InputError(
            f"{table.path} spans {samples * period:g} s, which is over the limit of "
            f"{MAX_SAMPLES:,} samples of {period:g} s. Shorten it, or check the unit of time."
        )


def _unreadable(table: Table, row: int, cure: str) -> InputError:
    cells = " | ".join(table.rows[row])[:80]
    fault = f'cannot read a sample from "{cells}"' if cells else f"expected {table.width} column(s)"
    return InputError(f"{place(table, row)}: {fault}. {cure}")


def _note(what: str, lines: Iterable[int]) -> list[str]:
    """A sentence that counts `lines` and lists the first few, or nothing if there are none."""
    numbers = [str(line) for line in dict.fromkeys(lines)]
    listed = ", ".join(numbers[:8]) + (", ..." if len(numbers) > 8 else "")
    return [f"{what}: {len(numbers)} (line {listed})."] if numbers else []
