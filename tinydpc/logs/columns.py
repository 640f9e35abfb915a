"""Which column of a table holds a signal, and its values in the problem's units."""

import math
import re
from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime

import numpy as np

from tinydpc.arrays import Array
from tinydpc.errors import InputError
from tinydpc.logs.tables import UNIT, Table, key, number

AMOUNT = r"(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?"
# A minus needs a space before it, since "TC-1" is a name.
SPEC = re.compile(rf"(.+?)(?:\s*\*\s*([+-]?{AMOUNT}))?(?:\s*(\+|(?<=\s)-)\s*([+-]?{AMOUNT}))?")
CLOCK = re.compile(r"(\d+):(\d\d):(\d\d(?:\.\d+)?)")

SECONDS_IN = {
    **dict.fromkeys(["s", "sec", "secs", "second", "seconds"], 1.0),
    **dict.fromkeys(["ms", "msec", "millis", "milliseconds"], 1e-3),
    **dict.fromkeys(["us", "\N{GREEK SMALL LETTER MU}s", "micros", "microseconds"], 1e-6),
    **dict.fromkeys(["min", "minutes"], 60.0),
    **dict.fromkeys(["h", "hours"], 3600.0),
}
TIME_NAMES = ("time", "t", "timestamp", "datetime", "elapsed", "elapsedtime", "tout")
TIME = re.compile(
    rf"(?:{'|'.join(TIME_NAMES)})/?({'|'.join(SECONDS_IN)})?|(seconds|millis|micros|ms)"
)


@dataclass(frozen=True)
class Column:
    """The signal is cell * factor + offset."""

    index: int
    factor: float = 1.0
    offset: float = 0.0


def parse_spec(spec: str) -> tuple[str, float | None, float]:
    """Split "NAME [* FACTOR] [+ OFFSET]" into its three parts."""
    parts = SPEC.fullmatch(spec.strip())
    if not parts or "*" in UNIT.sub("", parts[1]):
        raise InputError(f'Cannot read the column "{spec}". Write NAME [* FACTOR] [+ OFFSET].')
    name, factor, sign, offset = parts.groups()
    return name, float(factor) if factor else None, float(offset or 0) * (-1 if sign == "-" else 1)


def named(table: Table, name: str) -> int | None:
    """The column with this name. Case and unit count only to tell two columns apart."""
    found = [j for j, title in enumerate(table.header) if key(title) == key(name)]
    if len(found) > 1:
        exact = [
            j for j in found if name in (table.header[j], UNIT.sub("", table.header[j]).strip())
        ]
        if len(exact) != 1:
            raise _ambiguous(table, name, found)
        return exact[0]
    return found[0] if found else None


def find_signal(table: Table, name: str, spec: str | None) -> Column:
    """The column that `spec` describes or, with no spec, the one called `name`."""
    title, factor, offset = parse_spec(spec) if spec else (name, None, 0.0)
    if title.isdecimal():
        index = int(title) - 1 if 1 <= int(title) <= table.width else None
    elif table.path.suffix.lower() == ".mat":
        index = _variable(table, title, prefer_radians=not spec)
    else:
        index = named(table, title)
    if index is None:
        raise InputError(
            f'{table.path} has no column "{title}". {describe(table)} '
            f'Say which one holds {name}, by name or position, such as {name} = "1".'
        )
    return Column(index, 1.0 if factor is None else factor, offset)


def find_time(table: Table, spec: str | None, taken: Collection[int]) -> tuple[Column | None, bool]:
    """The time column, scaled to seconds, and whether its unit was stated."""
    if spec == "none":
        return None, False
    if spec:
        column = find_signal(table, "time", spec)
        if parse_spec(spec)[1] is not None or not table.header:
            return column, column.factor != 1
        found = [column.index]
    else:
        found = [j for j, title in enumerate(table.header) if j not in taken and _is_time(title)]
        # Beside "time", a column "T" or "Ts" is a temperature or the period.
        found = [j for j in found if key(table.header[j]) not in ("t", "ts")] or found
        if len(found) > 1:
            raise _ambiguous(table, "time", found)
    if not found:
        return None, False
    unit = _time_unit(table.header[found[0]])
    return Column(found[0], SECONDS_IN.get(unit, 1.0)), unit in SECONDS_IN


def describe(table: Table) -> str:
    if table.header:
        return f"Its columns are: {', '.join(table.header)}."
    return f"It has {table.width} column(s) and no header."


def place(table: Table, row: int) -> str:
    word = "sample" if table.path.suffix.lower() == ".mat" else "line"
    return f"{table.path}, {word} {table.lines[row]}"


def read_column(table: Table, column: Column, is_time: bool = False) -> Array:
    """The column's values, with NaN for a cell that is empty or unreadable."""
    values = np.full(len(table.rows), np.nan)
    for k, row in enumerate(table.rows):
        cell = row[column.index] if row else ""
        value = number(cell, table.decimal)
        if value is None:
            values[k] = _clock_seconds(cell) if is_time else np.nan
            continue
        value = value * column.factor + column.offset
        if not math.isfinite(value):
            raise InputError(
                f'{place(table, k)}: column {column.index + 1} holds "{cell}", which is not a '
                "finite number. Correct it, or empty the cell to mark the sample as missing."
            )
        values[k] = value
    return values


def _variable(table: Table, name: str, prefer_radians: bool) -> int | None:
    """The MATLAB variable that starts with `name`, and with which all the others that do start.

    So "u" finds uval beside uvalde, but not uest beside uval. A workspace often holds an angle
    both as the sensor gave it and in radians: "y" finds yrad before y.
    """
    keys = [key(title) for title in table.header]
    for start in [key(name) + "rad"] * prefer_radians + [key(name)]:
        found = [j for j, title in enumerate(keys) if title.startswith(start)]
        if found:
            shortest = min((keys[j] for j in found), key=len)
            if not all(keys[j].startswith(shortest) for j in found):
                raise _ambiguous(table, name, found)
            return named(table, name if shortest == key(name) else shortest)
    return None


def _ambiguous(table: Table, name: str, found: list[int]) -> InputError:
    choices = " or ".join(f"{table.header[j]} (column {j + 1})" for j in found)
    return InputError(f'{table.path}: "{name}" could be {choices}. Say which, by name or position.')


def _is_time(title: str) -> bool:
    # T (degC) is a temperature and Ts the period, but t (s) and t_s are times.
    if key(title) == "t":
        return _time_unit(title) in ("", *SECONDS_IN)
    return title.casefold() != "ts" and bool(TIME.fullmatch(key(title)))


def _time_unit(title: str) -> str:
    if bracket := UNIT.search(title):
        return bracket[1].strip().casefold()
    parts = TIME.fullmatch(key(title))
    return (parts[1] or parts[2] or "") if parts else ""


def _clock_seconds(cell: str) -> float:
    """Seconds from a time of day or an ISO 8601 date and time; NaN from anything else."""
    if clock := CLOCK.fullmatch(cell.replace(",", ".")):
        return int(clock[1]) * 3600 + int(clock[2]) * 60 + float(clock[3])
    try:
        moment = datetime.fromisoformat(cell)
    except ValueError:
        return math.nan
    return (moment - datetime(2000, 1, 1, tzinfo=moment.tzinfo)).total_seconds()
