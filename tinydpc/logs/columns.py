"""Which column of a table holds a signal."""

import re

import numpy as np

from tinydpc.arrays import Array
from tinydpc.errors import InputError
from tinydpc.logs.tables import UNIT, Table, key

AMOUNT = r"[+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?"
# A minus needs a space before it, since "TC-1" is a name.
SPEC = re.compile(rf"(.+?)(?:\s*\*\s*({AMOUNT}))?(?:\s*(\+|(?<=\s)-)\s*({AMOUNT}))?")


def parse_spec(spec: str) -> tuple[str, float, float]:
    """Split "NAME [* FACTOR] [+ OFFSET]" into its three parts."""
    parts = SPEC.fullmatch(spec.strip())
    if not parts or "*" in UNIT.sub("", parts[1]):
        raise InputError(f'Cannot read the column "{spec}". Write NAME [* FACTOR] [+ OFFSET].')
    return parts[1], float(parts[2] or 1), float(parts[4] or 0) * (-1 if parts[3] == "-" else 1)


def find(table: Table, name: str) -> int | None:
    """The column with this name. Case and unit count only to tell two columns apart."""
    found = [j for j, title in enumerate(table.header) if key(title) == key(name)]
    exact = [j for j in found if name in (table.header[j], UNIT.sub("", table.header[j]).strip())]
    return only(table, name, exact or found)


def only(table: Table, name: str, found: list[int]) -> int | None:
    if len(found) > 1:
        raise table.error(f'"{name}" could be {" or ".join(map(table.title, found))}. Say which.')
    return found[0] if found else None


def choose(table: Table, name: str, spec: str | None, preferred: str | None = None) -> int:
    """The column that `spec` describes or, with no spec, the one called `name`."""
    title = parse_spec(spec)[0] if spec else name
    index = find(table, title) if spec or not table.name.lower().endswith(".mat") else None
    if title.isdecimal():
        index = int(title) - 1 if 1 <= int(title) <= len(table.header) else None
    elif index is None and table.name.lower().endswith(".mat"):
        index = _variable(table, preferred) if preferred and not spec else None
        index = _variable(table, title) if index is None else index
    if index is None:
        cure = f'Give its name or position, as in {name} = "1". It may end in * FACTOR + OFFSET.'
        raise table.error(f'there is no column "{title}". {table.describe()} {cure}')
    return index


def _variable(table: Table, name: str) -> int | None:
    """The MATLAB variable that starts with `name`, and with which all the others that do start.

    So "u" finds uval beside uvalde, but not uest beside uval. A setpoint such as yref is never y.
    """
    starts = re.compile(rf"{re.escape(key(name))}(?!r$|d$|sp$|ref|set|des|cmd|target)")
    keys = {j: key(title) for j, title in enumerate(table.header) if starts.match(key(title))}
    stem = min(keys.values(), key=len, default=name)
    if (index := find(table, name if stem == key(name) else stem)) is None:
        return None
    # A multiple of the variable is the same signal in another unit, so it is a rival too.
    x = np.nan_to_num(table.values.T)
    rivals = [j for j in keys if not keys[j].startswith(stem) or _is_multiple(x[j], x[index])]
    return only(table, name, sorted({index, *rivals}))


def _is_multiple(a: Array, b: Array) -> bool:
    return bool((a != b).any() and (a @ b) ** 2 > 0.999999999 * (a @ a) * (b @ b))
