"""The time of each row: which column holds it, and the uniform grid that its stamps describe."""

import re
from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import minimum_filter1d

from tinydpc.arrays import Array
from tinydpc.logs.columns import choose, only, parse_spec
from tinydpc.logs.tables import MAX_SAMPLES, TOO_LONG, UNIT, Table, key

Rows = NDArray[np.intp]

SECONDS_IN = {
    **dict.fromkeys(["s", "sec", "secs", "second", "seconds"], 1.0),
    **dict.fromkeys(["ms", "msec", "millis", "milliseconds"], 1e-3),
    **dict.fromkeys(["us", "\N{GREEK SMALL LETTER MU}s", "usec", "micros", "microseconds"], 1e-6),
    **dict.fromkeys(["min", "mins", "minutes"], 60.0),
    **dict.fromkeys(["h", "hr", "hrs", "hour", "hours"], 3600.0),
}
TIME_NAMES = ("time", "timestamp", "datetime", "elapsed", "elapsedtime", "tout")
TIME = re.compile(rf"(?:{'|'.join(TIME_NAMES)}|t(?![sh]?$))/?({'|'.join(SECONDS_IN)})?")
# Midnight; a timer of 16 or 32 bits; micros() or millis() divided down before it was printed.
WRAPS = (86400, 2**16, 2**32, 2**32 / 1e3, 2**32 / 1e6)
GUESSES = {1: "seconds", 1e-3: "milliseconds", 1e-6: "microseconds"}  # for stamps with no unit
FAR = 25  # a log this much faster or slower than the problem more likely has another unit
TOLERANCE = 0.02  # a period that is off by less does no harm
CLOCK_ERROR = 0.005  # of a ceramic resonator, as on an Arduino Uno
CURE = 'Give the unit of time, as in time = "1 * 0.001", or set time = "none".'


def unit(table: Table, j: int) -> float | None:
    """The seconds in the unit of a column such as "Zeit (ms)", "zeit_ms", "timeMs" or "millis"."""
    title = table.header[j].casefold()
    word = re.search(r"((?<=[\W_])s|[^\W_]{2,})$", title)  # a lone h or s is more likely a length
    parts = UNIT.search(title) or TIME.fullmatch(key(title)) or word
    return 1.0 if j in table.dated else parts and SECONDS_IN.get((parts[1] or "").strip())


def find_time(table: Table, taken: Collection[int]) -> tuple[int | None, list[int]]:
    """The time column, if there is one, and all the spare columns that rise steadily."""
    spare = {j: title for j, title in enumerate(table.header) if j not in taken}
    known = np.where(np.isinf(table.values), np.nan, table.values)
    later, earlier = known[1:], known[:-1]
    rises = (later > earlier).sum(0) > 5 * (later < earlier).sum(0) + len(later) / 200
    rising = [j for j in spare if rises[j] or j in table.dated and np.isnan(known[:, j]).all()]
    found = [j for j in spare if TIME.fullmatch(key(spare[j]))]
    found = found or [j for j in rising if unit(table, j)]
    return only(table, "time", found or [j for j in spare if spare[j].lower() == "t"]), rising


def elapsed(table: Table, time: Array, rows: Rows) -> Array:
    """The time of `rows` since the first, going on where the clock ran over and began at zero."""
    steps = np.diff(time[rows], prepend=time[rows[0]])
    for wrap in WRAPS:
        steps[(steps >= -wrap) & (steps + wrap < wrap / 16)] += wrap
    if (back := rows[steps < 0]).size:
        raise table.error("time goes back. Keep one record in a file, or choose its rows.", back[0])
    return np.cumsum(steps)


def log_time(table: Table, taken: list[int], spec: str, period: float) -> tuple[Array, float]:
    """Each row's stamp, and the seconds in the stamps' unit."""
    index, rising = (None, []) if spec else find_time(table, taken)
    index = choose(table, "time", spec) if spec and spec != "none" else index
    for j in rising if index is None else []:
        x = table.values[np.isfinite(table.values[:, j]), j]
        step = (x[-1] - x[0]) / (len(x) - 1)
        is_even = len(x) > 2 and np.ptp(x - step * np.arange(len(x))) < 0.01 * (x[-1] - x[0])
        if is_even and not _fits(step, 1) and not any(_fits(step * u, period) for u in GUESSES):
            raise table.error(f"{table.title(j)} rises by {step:.4g} a row, like a time. {CURE}")
        table.notes.append(f"The rising values of {table.title(j)} are not read as time.")
    if index is None:
        table.notes.append(f"With no time column, the period is assumed to be {period:g} s.")
        return np.arange(len(table.values), dtype=float), period
    time, title = table.values[:, index], table.title(index)
    if stated := parse_spec(spec)[1] if spec and "*" in spec else unit(table, index):
        return time, stated
    step = _usual_step(time[np.isfinite(time)]) if np.isfinite(time).sum() > 1 else period
    guess = next((u for u in GUESSES if _fits(step * u, period, 0.25)), None)
    if not guess and (UNIT.search(table.header[index]) or not 1 / FAR < step / period < FAR):
        raise table.error(f"{title} rises by {step:.4g} a row, in no known unit. {CURE}")
    if guess != 1:  # seconds that agree with the period need no remark
        table.notes.append(f"{title} has no unit, and is read in {GUESSES[guess or 1]}.")
    return time, guess or 1


def grid(table: Table, ticks: Array) -> tuple[Rows, float]:
    """Each sample's place on a uniform grid, and the grid's step: exactly 1 if the stamps agree.

    `ticks` are the stamps in periods of the problem.
    """
    if not (step := _usual_step(ticks)) > 0:
        raise table.error(f"the time stands still. {CURE}")
    # Stamps that keep to the problem's grid have phases that add up, whatever their jitter.
    phasor = np.exp(2j * np.pi * ticks).mean()
    slots = np.rint(ticks - np.angle(phasor) / (2 * np.pi))
    counts, rows = np.diff(slots), np.arange(len(ticks), dtype=float)
    in_phase = abs(phasor) > 0.2 + len(rows) ** -0.5 and max(abs(np.diff(ticks) - counts)) < 0.8
    batch = len(rows) / (1 + np.sum(np.diff(ticks) > step / 4))  # the rows that arrive together
    if not (in_phase and counts.min() == np.median(counts) == 1):
        for _ in range(3):  # the count of lost samples and the step each refine the other
            step = _line(slots := _slots(ticks / step), ticks)[0]
        # Many gaps that leave the rows on a straight line are the beat of a coarse clock.
        if slots[-1] > rows[-1] + 3 and np.ptp(_line(rows, ticks)[1]) < 1.2 * batch:
            slots = rows
    if (slots := slots - slots[0])[-1] >= MAX_SAMPLES:
        raise table.error(TOO_LONG)
    step, errors = _line(slots, ticks)
    scatter = np.ptp(np.quantile(errors, [0.1, 0.9]))
    if scatter > 2 + 2 * batch + 0.02 * len(ticks):
        raise table.error("the rate of sampling changes. Resample the log, or choose its rows.")
    return slots.astype(int), 1 if _fits(step, 1, scatter / slots[-1] + CLOCK_ERROR) else step


def _line(slots: Array, ticks: Array) -> tuple[float, Array]:
    """The step of the best straight line, and each stamp's distance from it in steps."""
    step, start = np.polyfit(slots, ticks, 1)
    return float(step), (ticks - start) / step - slots


def _fits(value: float, target: float, tolerance: float = TOLERANCE) -> bool:
    return abs(value - target) <= tolerance * target


def _usual_step(time: Array) -> float:
    """The median step or, for stamps that come in batches, the mean over a long stretch."""
    steps, lag = np.diff(time), max(len(time) // 4, 1)
    spans = np.sort(time[lag:] - time[:-lag]) / lag
    mean = spans[np.isclose(spans, spans[len(spans) // 2], rtol=1 / 3, atol=0)].mean()
    return float(mean if np.mean(steps < mean / 4) > 0.05 else np.median(steps))


def _slots(ticks: Array) -> Array:
    """Count the periods. The next stamps make up for a late one, but never for a lost sample."""
    lag = ticks - np.arange(len(ticks))
    batch = np.diff(np.flatnonzero(np.r_[True, np.diff(ticks) > 0.5, True])).max()
    lasting = minimum_filter1d(lag, 2 * batch + 9, mode="nearest", origin=-batch - 4)  # looks ahead
    lost = np.rint(np.diff(lasting)).clip(0)
    # The last stamps have none after them, so they are excused the lateness seen elsewhere.
    lost[-batch:] *= lost[-batch:] > (lag - lasting).max() + 0.5
    return np.cumsum(np.r_[0, 1 + lost])
