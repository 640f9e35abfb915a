"""Fill a frozen dataclass from a TOML table, checking every key, type and range."""

import dataclasses
import difflib
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from tinydpc.errors import InputError

T = TypeVar("T")


@dataclass(frozen=True)
class Within:
    """Annotates a number with the closed interval that it must lie in."""

    low: float
    high: float


Range = tuple[float, float]  # (low, high); either end may be infinite
Span = Annotated[Range, "finite"]


def nearest(word: str, known: Iterable[str]) -> str:
    """A hint for a misspelled `word`."""
    names = list(known)
    close = difflib.get_close_matches(word, names, n=1, cutoff=0.5)
    return f"did you mean {close[0]}?" if close else f"the choices are {', '.join(names) or 'none'}"


def convert(kind: Any, value: Any, key: str) -> Any:
    """`value` as the type `kind`; `key` is its dotted name, for messages."""

    def require(holds: bool, expected: str) -> None:
        if not holds:
            raise InputError(f"{key} must be {expected}, not {value!r}")

    origin, args = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        return convert(next(arg for arg in args if arg is not NoneType), value, key)
    if origin is Annotated:
        result, note = convert(args[0], value, key), args[1]
        if isinstance(note, Within):
            require(note.low <= result <= note.high, f"between {note.low:g} and {note.high:g}")
        else:
            require(all(map(math.isfinite, result)), "finite")
        return result
    if kind == Range:
        pair = isinstance(value, list) and [type(end) in (int, float) for end in value] == [1, 1]
        require(pair and value[0] < value[1], "[low, high], with low below high")
        return float(value[0]), float(value[1])
    if origin is tuple:  # a single item needs no brackets
        items = value if isinstance(value, list) else [value]
        return tuple(convert(args[0], item, key) for item in items)
    if origin is Literal:
        require(str(value).lower() in args, f"one of {', '.join(args)}")
        return value.lower()
    if origin is dict:
        require(isinstance(value, dict), "a table")
        for name in value:
            if not re.fullmatch(r"[A-Za-z]\w{0,30}", name, re.ASCII):
                raise InputError(
                    f"{key}: {name!r} is not a name: a letter, then letters, digits, _"
                )
        return {name: convert(args[1], item, f"{key}.{name}") for name, item in value.items()}
    if dataclasses.is_dataclass(kind):
        if shorthand := not isinstance(value, dict) and getattr(kind, "SHORTHAND", None):
            value = {shorthand: value}
        require(isinstance(value, dict), "a table")
        return fill(kind, value, f"{key}.")  # type: ignore[arg-type]
    if kind is float:
        require(type(value) in (int, float) and math.isfinite(value), "a number")
        return float(value)
    if kind is str and type(value) is int:  # a column's position
        return str(value)
    require(type(value) is kind, {int: "a whole number", bool: "true or false"}.get(kind, "text"))
    return value


def fill(kind: type[T], table: dict[str, Any], prefix: str = "") -> T:
    """An instance of the dataclass `kind`. Keys may be in any letter case."""
    hints = get_type_hints(kind, include_extras=True)
    fields = {field.name: field for field in dataclasses.fields(kind)}  # type: ignore[arg-type]
    values = {}
    for key, value in table.items():
        name = key.lower()
        if name not in fields:
            raise InputError(f"unknown key {prefix}{key}; {nearest(name, fields)}")
        if name in values:
            raise InputError(f"{prefix}{name} is given twice")
        values[name] = convert(hints[name], value, prefix + name)
    for name, field in fields.items():
        if name not in values and field.default is field.default_factory:
            raise InputError(f"{prefix}{name} is missing")
    return kind(**values)
