"""Logs and references as signals on a uniform time grid. docs/logs.md describes the files."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from types import MappingProxyType

import numpy as np

from tinydpc.arrays import Array
from tinydpc.errors import InputError
from tinydpc.logs import clock
from tinydpc.logs.columns import choose, find, parse_spec
from tinydpc.logs.tables import MAX_SAMPLES, TOO_LONG, UNIT, Source, Table, key, read_table

REFERENCE_NAMES = ("r", "ref", "reference", "setpoint")
COUNTER_NAMES = ("", "k", "n", "i", "index", "sample", "step", "row")
PLAIN = "Write plain numbers, and dates as in 2024-01-31 08:00:00."


@dataclass(frozen=True)
class Log:
    values: Array  # (time, signal); NaN where missing, but never in the first or last row
    notes: tuple[str, ...]  # what was skipped or assumed, for the user to read
    period: float  # seconds from one row of `values` to the next


def read_log(
    source: Source,
    names: Sequence[str],
    period: float,
    columns: Mapping[str, str] = MappingProxyType({}),
    rows: str = ":",
    *,
    any_period: bool = False,
    prefer: Mapping[str, str] = MappingProxyType({}),
) -> Log:
    """The signals `names`, every `period` seconds or, with `any_period`, at the log's own period.

    `columns` maps a name, or "time", to "NAME [* FACTOR] [+ OFFSET]". `rows` is "FIRST:LAST",
    counted from 1. `prefer` maps a name to one that is looked for first in a .mat file.
    """
    if unknown := set(columns) - {*names, "time"}:
        raise InputError(f'"{min(unknown)}" is not a signal. Choose from time, {", ".join(names)}.')
    titles = [parse_spec(spec)[0] for spec in columns.values()]
    table = _chosen_rows(read_table(source, [*names, *titles, *clock.TIME_NAMES]), rows)
    if not any(table.header) and not columns and len(table.header) == len(names):
        table = replace(table, header=names)
        table.notes.append(f"There is no header, so the columns are read as {', '.join(names)}.")
    taken = [choose(table, name, columns.get(name), prefer.get(name)) for name in names]
    for name, j in zip(names, taken, strict=True):
        if taken.count(j) > 1:
            raise table.error(f"{table.title(j)} is chosen twice. Give {name} a column of its own.")
        if name not in columns and key(table.header[j]) != key(name):
            table.notes.append(f"{name} is read from the variable {table.header[j]}.")
    time, unit = clock.log_time(table, taken, columns.get("time", ""), period)
    grid, step = _on_grid(table, table.values[:, taken], time, unit / period)
    _, factors, offsets = zip(*(parse_spec(columns.get(name, name)) for name in names), strict=True)
    own = period if step == 1 else float(f"{step * period:.6g}")
    pace = f"it is sampled every {own:.4g} s, and the problem's period is {period:g} s."
    table.notes.extend([pace] if own != period else [])
    if not any_period:
        if abs(step - 1) > clock.TOLERANCE:
            raise table.error(f"{pace} Correct the period, or pass any_period=True.")
        grid = grid[np.linspace(0.5, len(grid) - 0.5, round((len(grid) - 1) * step) + 1, dtype=int)]
    notes = tuple(f"{Path(table.name).name}: {note}" for note in table.notes)
    return Log(grid * factors + offsets, notes, own if any_period else period)


def read_reference(path: Path, outputs: Sequence[str], period: float) -> Array:
    """A reference (time, ny): one row a sample or, with a time column, one row a break point.

    Each break point holds until the next. The last row is the last sample of the run.
    """
    # The output's own name comes last: in a run.csv that column is the measurement.
    choices = [[f"r_{name}", *REFERENCE_NAMES * (len(outputs) == 1), name] for name in outputs]
    table = read_table(path, [*chain(*choices), *clock.TIME_NAMES])
    if not any(table.header) and len(table.header) == len(outputs):
        table = replace(table, header=outputs)
    taken = [next((j for n in names if (j := find(table, n)) is not None), -1) for names in choices]
    if -1 in taken or not len(table.values):
        cure = f'Under a header, write "time" and "{choices[taken.index(min(taken))][1]}".'
        raise table.error(f"there is no reference. {table.describe()} {cure}")
    index, rising = clock.find_time(table, taken)
    rows = np.arange(len(table.values))
    for j, title in enumerate(table.header if index is None else ()):
        counts = key(title) in COUNTER_NAMES and np.ptp(table.values[:, j] - rows) == 0
        if j not in taken and (j in rising or clock.unit(table, j)) and not counts:
            raise table.error(f'{table.title(j)} may be a time. Call it "time (s)", or remove it.')
    values = table.values[:, taken]
    time = rows.astype(float) * period if index is None else table.values[:, index]
    missing = np.isnan(values).any(axis=1)
    # A run.csv has empty cells where the link lost a sample. The reference before them holds.
    is_run = index is not None and find(table, "status") is not None and not missing.all()
    if (faulty := ~np.isfinite(time) | np.isinf(values).any(axis=1) | missing & (not is_run)).any():
        raise table.error(f"this line cannot be read. {PLAIN}", faulty.argmax())
    unit = 1 if index is None else clock.unit(table, index)
    if index is not None and not unit and UNIT.search(table.header[index]):
        raise table.error(f"the unit of {table.title(index)} is unknown. Use s, ms, min or h.")
    starts = np.rint(clock.elapsed(table, time, rows) * (unit or 1) / period)
    if starts[-1] >= MAX_SAMPLES:
        raise table.error(TOO_LONG)
    held = np.searchsorted(starts[~missing], np.arange(starts[-1] + 1), side="right") - 1
    return np.asarray(values[~missing][np.maximum(held, 0)])


def _chosen_rows(table: Table, rows: str) -> Table:
    ends, count = re.fullmatch(r"\s*(\d*)\s*:\s*(\d*)\s*", rows), len(table.values)
    first, last = (int(ends[1] or 1), int(ends[2] or count)) if ends else (0, 0)
    if rows != ":" and not 1 <= first <= last <= count:
        raise table.error(f'cannot take the rows "{rows}". Write FIRST:LAST, within 1:{count}.')
    chosen = slice(first - 1, last)
    return replace(table, values=table.values[chosen], lines=table.lines[chosen])


def _on_grid(table: Table, values: Array, time: Array, scale: float) -> tuple[Array, float]:
    """The samples on a uniform grid, and its step. `scale` turns stamps into periods."""
    timed = np.isfinite(time)
    before, middle, after = time[:-2], time[1:-1], time[2:]
    timed[1:-1] &= ~((before < after) & timed[2:] & ((middle < before) | (middle > after)))
    damaged = np.isinf(values).any(axis=1) | ~timed | (table.lines == table.cut_off)
    values[damaged] = np.nan
    unusable = np.isnan(values).any(axis=1)
    # So much damage is a format that was misunderstood, and not a few bytes lost.
    if damaged.sum() > max(3, 0.2 * len(time)) or unusable.sum() > len(time) / 2:
        count = f"{unusable.sum()} of {len(time)} lines are unusable like this one."
        raise table.error(f"{count} {PLAIN}", unusable.argmax())
    if len(complete := np.flatnonzero(~unusable)) < 2:
        raise table.error("there are fewer than two complete samples. Record a longer log.")
    table.note("Damaged or cut-off lines, read as missing", np.unique(table.lines[damaged]))
    table.note("Lines with empty or NaN cells, read as missing", table.lines[unusable & ~damaged])

    kept = complete[0] + np.flatnonzero(timed[complete[0] : complete[-1] + 1])
    ticks = clock.elapsed(table, time, kept) * scale
    # A stamp that repeats now and then is a line written twice, and one that often does a batch.
    if (repeats := np.r_[False, np.diff(ticks[1:]) == 0, False]).mean() <= 0.05:
        table.note("Lines replaced by the next, at the same time", table.lines[kept[repeats]])
        kept, ticks = kept[~repeats], ticks[~repeats]
    slots, step = clock.grid(table, ticks)
    lost, gaps = slots[-1] + 1 - len(slots), kept[1:][np.diff(slots) > np.diff(kept)]
    table.note(f"Lines after a gap in time, with {lost} sample(s) missing", table.lines[gaps])
    grid = np.full((slots[-1] + 1, values.shape[1]), np.nan)
    grid[slots] = values[kept]
    return grid, step
