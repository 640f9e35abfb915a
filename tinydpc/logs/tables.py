"""From a text or .mat file to named columns. Nothing here knows what the columns mean."""

import csv
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tinydpc.errors import InputError

MAX_BYTES = 50_000_000
MAX_SAMPLES = 1_000_000

DELIMITERS = ",;\t| "  # the earlier one wins a tie
NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?|[+-]?(nan|inf)", re.IGNORECASE)
THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}(\1\d{3})*((?!\1)[.,]\d+)?")
WORD = re.compile(r'(?:"[^"]*"|[^\s"])+(?:\s+[(\[][^()\[\]]*[)\]])?')  # "y (rad)" is one word
UNIT = re.compile(r"[(\[]([^()\[\]]*)[)\]]")
COMMENT = re.compile(r"\s*(%|//|#(?![A-Z/0]+[!?]|N/A))")  # but #DIV/0! is a spreadsheet's cell
MONITOR_CLOCK = re.compile(r"^\d\d:\d\d:\d\d\.\d{3} -> ")  # the Arduino serial monitor's prefix


@dataclass(frozen=True)
class Table:
    path: Path
    header: Sequence[str]  # empty if the file has none
    rows: Sequence[Sequence[str]]  # a row that does not fit the columns has no cells
    lines: Sequence[int]  # each row's line number
    width: int
    decimal: str = "."
    skipped: Sequence[int] = ()  # lines that hold no sample: banners, comments, blank rows
    cut_off: bool = False  # the file seems to stop in the middle of its last number


def read_table(path: Path, known: Collection[str]) -> Table:
    """Read `path`. A line that holds one of the `known` names is the header, wherever it is."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is over the limit of {MAX_BYTES // 10**6} MB. Shorten it.")
        if path.suffix.lower() == ".mat":
            return _read_mat(path)
        text = path.read_text(encoding="utf-8-sig", errors="replace")
        return _read_text(path, text, {key(name) for name in known})
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except csv.Error as error:
        raise _no_table(path) from error


def key(name: str) -> str:
    """A column's name without its case, quotes, spacing and unit."""
    return re.sub(r"[\s_\"']", "", UNIT.sub("", name)).casefold()


def number(cell: str, decimal: str) -> float | None:
    """The value of a cell, or None if it is not a number with this decimal mark."""
    separator = "," if decimal == "." else "."
    if separator in cell:
        grouped = THOUSANDS.fullmatch(cell)
        if not grouped or grouped[1] != separator:
            return None
        cell = cell.replace(separator, "")
    try:
        return None if "_" in cell else float(cell.replace(",", "."))
    except ValueError:
        return None


def _read_text(path: Path, text: str, known: set[str]) -> Table:
    if text.count("\n") > MAX_SAMPLES:
        raise InputError(f"{path} is over the limit of {MAX_SAMPLES:,} lines. Shorten it.")
    text = unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-")
    lines = [MONITOR_CLOCK.sub("", line) for line in text.removesuffix("\n").split("\n")]
    content = [i for i, line in enumerate(lines) if _has_content(line)]
    # An even spread of lines is enough to settle the format.
    sample = [lines[i] for i in content[:: len(content) // 200 + 1]]
    delimiter = _delimiter(sample)
    cells = [_split(line, delimiter) for line in lines]
    numeric = _numeric_columns([_split(line, delimiter) for line in sample])
    if not numeric:
        raise _no_table(path)

    first = next((i for i in content if _is_data(cells[i], numeric)), len(lines))
    top = _header_line(lines, delimiter, first, numeric[-1] + 1, known)
    header = [] if top is None else _heading(lines[top], delimiter)
    body = [i for i in content if i >= (first if top is None else top + 1)]
    body = [i for i in body if lines[i] != lines[top]] if top is not None else body
    if header and body and _is_units(cells[body[0]]):
        header = _with_units(header, cells[body.pop(0)])
    if not body:
        raise _no_table(path)

    width = Counter(len(_trim(cells[i])) for i in body).most_common(1)[0][0]
    width = max(width, numeric[-1] + 1)
    # Spaces cannot mark an empty cell, so there a longer header is out of step too.
    too_long = delimiter == " " and len(header) > width
    if top is not None and (len(header) <= numeric[-1] or too_long):
        raise InputError(
            f"{path}, line {top + 1}: the header has {len(header)} names but the rows have "
            f"{width} columns. Give each column one name, separated as the numbers are."
        )
    width = max(width, len(header))
    rows, numbers = _fit_rows(lines, cells, body, numeric[-1] + 1, width)
    used = {*body, top}
    skipped = [i + 1 for i in range(len(lines)) if i not in used]
    decimal = _decimal_mark(path, rows, numbers, delimiter)
    cut_off = not text.endswith("\n") and _ends_short(rows)
    return Table(path, header, rows, numbers, width, decimal, skipped, cut_off)


def _no_table(path: Path) -> InputError:
    return InputError(f"{path} holds no table of numbers. Save it as CSV in UTF-8, or as .mat.")


def _has_content(line: str) -> bool:
    # In a table of one column, "" is an empty cell and not a blank row.
    return line == '""' or (line.lstrip(DELIMITERS + '"') != "" and not COMMENT.match(line))


def _split(line: str, delimiter: str) -> list[str]:
    if delimiter == " ":
        cells = WORD.findall(line)
    elif '"' in line:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    else:
        cells = line.split(delimiter)
    return [cell.strip(" \t\"'") for cell in cells]


def _trim(cells: list[str]) -> list[str]:
    """Without the empty cells that trailing delimiters leave."""
    end = len(cells)
    while end and not cells[end - 1]:
        end -= 1
    return cells[:end]


def _looks_numeric(cell: str) -> bool:
    return len(cell) < 100 and bool(NUMBER.fullmatch(cell) or THOUSANDS.fullmatch(cell))


def _delimiter(sample: list[str]) -> str:
    """The delimiter that leaves the most digits inside well-formed numbers."""

    def digits(delimiter: str) -> int:
        cells = (cell for line in sample for cell in _split(line, delimiter))
        return sum(sum(map(str.isdigit, cell)) for cell in cells if _looks_numeric(cell))

    scores = {delimiter: digits(delimiter) for delimiter in DELIMITERS}
    # Under a header of one name, "0,5" is one number and not two.
    titles = [line for line in sample if not _looks_numeric(line.strip())]
    if titles and "," not in titles[-1] and scores[";"] == max(scores.values()):
        return ";"
    return max(scores, key=lambda delimiter: scores[delimiter])


def _numeric_columns(sample: list[list[str]]) -> list[int]:
    """The columns that usually hold a number."""
    counts = Counter(j for row in sample for j, cell in enumerate(row) if _looks_numeric(cell))
    most = max(counts.values(), default=0)
    return sorted(j for j, count in counts.items() if count > most / 2)


def _is_data(cells: list[str], numeric: list[int]) -> bool:
    return len(cells) > numeric[-1] and all(_looks_numeric(cells[j]) for j in numeric)


def _heading(line: str, delimiter: str) -> list[str]:
    return _trim(_split(line.lstrip("#%/ "), delimiter))


def _header_line(
    lines: list[str], delimiter: str, first: int, width: int, known: set[str]
) -> int | None:
    """The line with the most known names, or else a line of names just above the numbers."""
    # A serial capture may begin with the tail of an earlier run, so look past the first numbers.
    headings = {i: _heading(line, delimiter) for i, line in enumerate(lines[: first + 200])}
    headings = {
        i: names for i, names in headings.items() if names and not any(map(_looks_numeric, names))
    }
    hits = {i: len(known & set(map(key, names))) for i, names in headings.items()}
    if any(hits.values()):
        return max(hits, key=lambda i: (hits[i], len(headings[i]) >= width))
    # Known names that are separated in another way must not pass for a banner.
    for i in headings:
        words = re.findall(r"\w+", UNIT.sub("", lines[i]))
        if i < first and len(words) > 1 and known.issuperset(map(key, words)):
            return i
    above = [i for i, names in headings.items() if i < first and len(names) >= width]
    return next((i for i in reversed(above) if delimiter != " " or len(headings[i]) == width), None)


def _is_units(cells: list[str]) -> bool:
    """A lone word is more likely a damaged sample, unless it is in brackets."""
    has_number = any(_looks_numeric(cell) or cell[:1].isdigit() for cell in cells)
    return not has_number and (len(cells) > 1 or bool(UNIT.fullmatch(cells[0])))


def _with_units(header: list[str], units: list[str]) -> list[str]:
    """Fold a row of units into the header above it."""
    units = [unit.strip("()[]") for unit in units] + [""] * len(header)
    return [f"{name} ({unit})" if unit else name for name, unit in zip(header, units, strict=False)]


def _fit_rows(
    lines: list[str], cells: list[list[str]], body: list[int], least: int, width: int
) -> tuple[list[list[str]], list[int]]:
    """One row of `width` cells a sample, and its line number. A misfit keeps its place, empty."""
    usual_length = float(np.median([len(lines[i]) for i in body]))
    rows: list[list[str]] = []
    numbers = []
    for i in body:
        row = cells[i]
        too_many = any(row[width:])
        if too_many or len(row) < least:
            # Lines that ran together, their line end lost, stand for several samples.
            count = max(round(len(lines[i]) / usual_length), 1) if too_many else 1
            rows += [[]] * count
            numbers += [i + 1] * count
        else:
            rows.append(row + [""] * (width - len(row)))
            numbers.append(i + 1)
    return rows, numbers


def _decimal_mark(path: Path, rows: list[list[str]], numbers: list[int], delimiter: str) -> str:
    """The mark that most numbers use, leaving out those such as 1,234 that could use either."""
    stride = len(rows) // 1000 + 1
    sample = zip(rows[::stride], numbers[::stride], strict=True)
    cells = [(cell, line) for row, line in sample for cell in row if _looks_numeric(cell)]
    votes: Counter[str] = Counter()
    for cell, _ in cells:
        marks = [mark for mark in ".," if number(cell, mark) is not None]
        votes.update(marks if len(marks) == 1 else [])
    if not votes and delimiter == ";" and any("," in cell for cell, _ in cells):
        votes[","] = 1  # semicolons are how spreadsheets make room for decimal commas
    decimal, other = (",", ".") if votes[","] > votes["."] else (".", ",")

    # The other mark is taken for thousands only if some number shows both, as 1,234.5 does.
    grouped = [(c, line) for c, line in cells if other in c and number(c, decimal) is not None]
    if grouped and not any(decimal in cell for cell, _ in grouped):
        cell, line = grouped[0]
        raise InputError(
            f'{path}, line {line}: the "{other}" in {cell} may mark decimals or thousands. '
            "Use one decimal mark throughout, and none for thousands."
        )
    return decimal


def _ends_short(rows: list[list[str]]) -> bool:
    """Whether the very last cell is shorter than all those just above it."""
    lengths = [len(_trim(row)[-1]) for row in rows[-20:] if any(row)]
    return len(lengths) > 1 and lengths[-1] < min(lengths[:-1])


def _read_mat(path: Path) -> Table:
    """Each long vector is a column, as is each column of a long matrix: data1, data2, ..."""
    from scipy.io import loadmat  # slow to import, and seldom needed

    with path.open("rb") as file:
        try:
            variables = loadmat(file)
        except Exception as error:  # scipy raises a dozen kinds on a damaged file
            raise InputError(f"Cannot read {path} ({error}). Use save -v7 in MATLAB.") from error
    columns = {}
    for name, value in variables.items():
        is_real = isinstance(value, np.ndarray) and value.dtype.kind in "buif" and value.ndim == 2
        if is_real and not name.startswith("__") and value.size > 1:
            series = value.T if len(value) > value.shape[1] else value
            for j, column in enumerate(series, 1):
                columns[name if len(series) == 1 else f"{name}{j}"] = column
    if not columns:
        raise InputError(f"{path} holds no vector of numbers. Save each signal as a variable.")
    length = max(map(len, columns.values()))
    if length > MAX_SAMPLES or length * len(columns) > 10 * MAX_SAMPLES:
        raise InputError(f"{path} is over the limit of {MAX_SAMPLES:,} samples. Shorten it.")
    cells = [
        [*map(repr, column.astype(float).tolist()), *[""] * (length - len(column))]
        for column in columns.values()
    ]
    rows = list(zip(*cells, strict=True))
    return Table(path, list(columns), rows, range(1, length + 1), len(columns))
