"""From a file or from arrays to columns of numbers. Nothing here knows what the columns mean."""

import csv
import json
import re
import unicodedata
from array import array
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from itertools import product
from pathlib import Path
from statistics import median, mode
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.io import loadmat

from tinydpc.arrays import Array
from tinydpc.errors import InputError

Source = str | Path | Array | Mapping[str, Array]

MAX_BYTES = 50_000_000
MAX_SAMPLES = 1_000_000
SAMPLE_LINES = 200  # enough to settle a file's format
TOO_LONG = (
    f"it is over the limit of {MAX_SAMPLES:,} samples. Shorten it, or check the unit of time."
)

WORD = re.compile(r'(?:"[^"]*"|[^\s"])+(?:\s+[(\[][^()\[\]]*[)\]])?')  # "y (rad)" is one word
UNIT = re.compile(r"[(\[]([^()\[\]]*)[)\]]")
THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}(\1\d{3})*((?!\1)[.,]\d+)?")
CLOCK = re.compile(r"(\d+):(\d\d):(\d\d(?:\.\d+)?)")
DOTTED = re.compile(r"^(\d\d)\.(\d\d)\.(\d{4})")  # a date with points has the day first
DATED = re.compile(r"\d[:T]\d\d|^\d{4}-")
# A comment or a blank row. But #DIV/0! is a spreadsheet's cell, and a lone "" an empty one.
NO_SAMPLE = re.compile(r'\s*(%|//|```|#(?![A-Z/0]+[!?]|N/A))|(?!""$)[\s,;|"]*$')


@dataclass(frozen=True)
class Table:
    name: str
    header: Sequence[str]  # each is "" if there is no header
    values: Array  # (row, column); NaN where a cell is empty, and inf where it is unreadable
    lines: NDArray[np.intp]  # each row's line number
    text: Sequence[str] = ()  # the file's lines
    dated: Collection[int] = ()  # the columns of dates or times of day, which are in seconds
    cut_off: int = 0  # the last line, if the file seems to stop in the middle of a number
    notes: list[str] = field(default_factory=list)

    def title(self, j: int) -> str:
        return f"{self.header[j]} (column {j + 1})" if self.header[j] else f"column {j + 1}"

    def describe(self) -> str:
        return f"The columns are: {', '.join(map(self.title, range(len(self.header))[:30]))}."

    def error(self, fault: str, row: int | np.intp | None = None) -> InputError:
        if row is None:
            return InputError(f"{self.name}: {fault}")
        quote = f' "{self.text[self.lines[row] - 1][:80]}"' if self.text else ""
        return InputError(f"{self.name}, line {self.lines[row]}{quote}: {fault}")

    def note(self, what: str, lines: NDArray[np.intp]) -> None:
        listed = ", ".join(map(str, lines[:8])) + ", ..." * (len(lines) > 8)
        self.notes.extend([f"{what}: {len(lines)} (line {listed})."] if listed else [])


def read_table(source: Source, known: Collection[str]) -> Table:
    """In a text file, the line that holds most of the `known` names is the header."""
    if not isinstance(source, str | Path):
        return _from_arrays("data", source)
    path = Path(source)
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is over the limit of {MAX_BYTES // 10**6} MB. Shorten it.")
        if path.suffix.lower() == ".mat":
            return _from_matlab(path)
        data = path.read_bytes().lstrip(b"\0")  # a board's reset leaves zeros on the serial line
        text = data.decode(json.detect_encoding(data), errors="replace")
        return _from_text(str(path), text, set(map(key, known)))
    except (OSError, csv.Error) as error:
        raise InputError(f"Cannot read {path}: {getattr(error, 'strerror', error)}.") from error


def key(name: str) -> str:
    """A column's name without its case, quotes, spacing and unit."""
    return re.sub(r"[\s_\"',;]", "", UNIT.sub("", name)).casefold()


def _from_text(name: str, text: str, known: set[str]) -> Table:
    text = unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-")
    text, prefixed = re.subn(r"\d\d:\d\d:\d\d\.\d{3} -> ", "", text)  # the Arduino serial monitor's
    if len(lines := text.splitlines()) > MAX_SAMPLES + SAMPLE_LINES:
        raise InputError(f"{name}: {TOO_LONG}")
    body = [i for i, line in enumerate(lines) if not NO_SAMPLE.match(line)]
    sample = [lines[i] for i in body[:: len(body) // SAMPLE_LINES + 1]]
    delimiter, decimal = _marks(name, sample, known)

    def numeric(line: str) -> list[int]:
        cells = _split(line, delimiter)
        return [j for j, cell in enumerate(cells) if cell and _number(cell, decimal) != np.inf]

    counts = np.bincount([j for line in sample for j in numeric(line)], minlength=1)
    usual = set(np.flatnonzero(counts > counts.max() / 2).tolist())
    first = next((i for i in body if usual and usual <= set(numeric(lines[i]))), None)
    if first is None:
        raise InputError(f"{name} holds no table of numbers. Save it as CSV, or as .mat.")
    least = max(usual) + 1  # a row may leave out the columns of text after its numbers
    width = max(least, int(median(len(_split(line, delimiter)) for line in sample)))
    # A serial capture may begin with the tail of an earlier run, so the header may follow numbers.
    titles = {i: line for i, line in enumerate(lines[: first + SAMPLE_LINES]) if not numeric(line)}
    top, header = _header(titles, delimiter, first, least, known)
    # Spaces cannot mark an empty cell, so there a longer header is out of step too.
    if header and (len(header) < least or delimiter == " " and len(header) > width):
        raise InputError(f"{name}: the header has {len(header)} names for {width} columns.")
    body = [i for i in body if (i > top and lines[i] != lines[top] if header else i >= first)]
    # A lone word under the header is more likely a damaged sample than a row of units.
    if body and body[0] in titles and (delimiter in lines[body[0]] or UNIT.match(lines[body[0]])):
        for j, unit in enumerate(_split(lines[body.pop(0)], delimiter)[: len(header)]):
            header[j] += f" ({unit.strip('()[]')})" if unit.strip("-") else ""
    header += [""] * (width - len(header))
    if len(body) * (width := len(header)) > MAX_BYTES:
        raise InputError(f"{name}: {TOO_LONG}")

    dated = [j for j, c in enumerate(_split(lines[first], delimiter)) if DATED.search(c)]
    values, numbers, length = array("d"), [], max(median(map(len, sample)), width)
    for i in body:
        cells = _split(lines[i], delimiter)
        # A misfit keeps its place, and lines that ran together stand for several samples.
        count = max(round(len(lines[i]) / length), 1) if len(cells) > width else 1
        places = len(cells) if delimiter == " " else lines[i].count(delimiter) + 1
        cells = cells if least <= places and len(cells) <= width else ["?"] * width
        cells += [""] * (width - len(cells))
        values.extend([_number(c, decimal, j in dated) for j, c in enumerate(cells)] * count)
        numbers += [i + 1] * count
    *above, last = [len(_split(lines[i], delimiter)[-1]) for i in body[-20:]] or [0]
    cut_off = len(lines) if text[-1] not in "\r\n" and last < min(above, default=0) else 0
    rows = np.reshape(values, (-1, width))
    table = Table(name, header, rows, np.array(numbers), lines, dated, cut_off)
    table.note("Skipped lines with no sample", np.setdiff1d(range(len(lines)), [top, *body]) + 1)
    table.notes.extend(["The serial monitor's time stamps are ignored."] if prefixed else [])
    return table


def _marks(name: str, lines: list[str], known: set[str]) -> tuple[str, str]:
    """The delimiter and the decimal mark that leave the most digits in well-formed numbers."""

    def numbers(line: str, delimiter: str, decimal: str) -> list[str]:
        return [cell for cell in _split(line, delimiter) if np.isfinite(_number(cell, decimal))]

    def digits(line: str, delimiter: str) -> int:
        return max(sum(map(str.isdigit, "".join(numbers(line, delimiter, m)))) for m in ".,")

    # Under a header of one name, "0,5" is one number and not two. The earlier choice wins a tie.
    is_single = any(key(line) in known and "," not in line for line in lines)
    choices = ";" * is_single + ",;\t| "
    late = [line for line in lines[len(lines) // 2 :] if re.search(r"\d", line)]  # past the titles
    for line, d in product(lines, "|\t;,"):  # a delimiter between known names needs no vote
        if late and d in late[0] and len(known.intersection(map(key, _split(line, d)))) > 1:
            choices = d
    delimiter = mode([max(choices, key=partial(digits, line)) for line in late] or ",")
    readings = {m: [c for line in lines for c in numbers(line, delimiter, m)] for m in ".,"}
    # Semicolons are how spreadsheets make room for decimal commas, so there a comma wins a tie.
    marks = ",." if delimiter == ";" and "," in "".join(readings[","]) else ".,"
    decimal, other = sorted(marks, key=lambda mark: -len(readings[mark]))
    # The other mark is taken for thousands only if some number shows both, as 1,234.5 does.
    grouped = [cell for cell in readings[decimal] if other in cell and THOUSANDS.fullmatch(cell)]
    if grouped and not any(decimal in cell for cell in grouped):
        raise InputError(f'{name}: the "{other}" in {grouped[0]} may mark decimals or thousands.')
    return delimiter, decimal


def _header(
    titles: dict[int, str], delimiter: str, first: int, width: int, known: set[str]
) -> tuple[int, list[str]]:
    """The line with the most known names, or else a line of names above the `first` sample."""
    best: tuple[tuple[int, bool], int, list[str]] = (0, True), -1, []
    for i, line in titles.items():
        names = _split(line.lstrip("#%/ "), delimiter)
        words = WORD.findall(re.sub("[#,;|]", " ", line))  # for a header with another delimiter
        names = words if len(names) == 1 and known.issuperset(map(key, words)) else names
        fits = len(names) == width or len(names) > width and delimiter != " "
        score = len(known.intersection(map(key, names))), fits
        if any(names) and (score > best[0] or score == best[0] and i < first):
            best = score, i, names
    return best[1:]


def _split(line: str, delimiter: str) -> list[str]:
    """One line at a time, so that a stray quote damages only its own line."""
    line = line.rstrip(delimiter + " ")
    if delimiter == " ":
        cells = WORD.findall(line)
    elif '"' in line:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    else:
        cells = line.split(delimiter)
    return [cell.strip(" \t\"'") for cell in cells]


def _number(cell: str, decimal: str, is_date: bool | None = None) -> float:
    """A cell's value, or inf if it has none. It may be a date unless `is_date` says otherwise."""
    if is_date or is_date is None and DATED.search(cell):
        return _seconds(cell)
    other = "," if decimal == "." else "."
    if other in cell and (marks := THOUSANDS.fullmatch(cell)) and marks[1] == other:
        cell = cell.replace(other, "")
    try:
        return np.inf if other in cell or "_" in cell else float(cell.replace(",", ".") or "nan")
    except ValueError:
        return np.inf


def _seconds(cell: str) -> float:
    if clock := CLOCK.fullmatch(cell.replace(",", ".")):
        return int(clock[1]) * 3600 + int(clock[2]) * 60 + float(clock[3])
    try:
        moment = datetime.fromisoformat(DOTTED.sub(r"\3-\2-\1", cell).replace("/", "-"))
    except ValueError:
        return np.inf
    return (moment - datetime(2000, 1, 1, tzinfo=moment.tzinfo)).total_seconds()


def _from_arrays(name: str, source: Any) -> Table:
    header = list(source.keys()) if hasattr(source, "keys") else []
    try:
        values = np.array(np.transpose([source[k] for k in header]) if header else source, float)
        count, width = values.shape
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be a 2-D array, or named vectors of one length.") from error
    return Table(name, list(map(str, header)) or [""] * width, values, np.arange(count) + 1)


def _from_matlab(path: Path) -> Table:
    """Each vector is a column, as is each column of a matrix: data1, data2, ..."""
    try:
        variables = loadmat(path)
    except Exception as error:  # scipy raises a dozen kinds on a damaged file
        raise InputError(f"Cannot read {path} ({error}). Use save -v7 in MATLAB.") from error
    vectors = {}
    for name, value in variables.items():
        if not name.startswith("__") and np.asarray(value).dtype.kind in "buif" and value.ndim == 2:
            series = value.T if len(value) > value.shape[1] else value
            for j, vector in enumerate(series if value.size > 1 else [], 1):
                vectors[f"{name}{j}" if len(series) > 1 else name] = vector
    if (length := max(map(len, vectors.values()), default=0)) * len(vectors) > MAX_BYTES:
        raise InputError(f"{path}: {TOO_LONG}")
    padded = {name: np.r_[v, np.full(length - len(v), np.nan)] for name, v in vectors.items()}
    return _from_arrays(str(path), padded)
