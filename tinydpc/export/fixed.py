"""A controller in integers, with formats chosen so that no input can overflow a sum.

At the edge, a signal is a count of 2^-exponent of the plant's unit. Inside, every signal has a
slot in one int32 vector v, and every matrix is a `Map` from v to some of its slots.
templates/step.c names the slots, and docs/c-interface.md gives the formats.
"""

import json
import zlib
from dataclasses import asdict, dataclass, replace
from functools import cached_property

import numpy as np

from tinydpc.arrays import Array
from tinydpc.control.controller import Controller
from tinydpc.errors import JobError
from tinydpc.export import fixed_mlp
from tinydpc.export.fixed_mlp import FULL, Integers, Network

ONE = FULL - 2**12  # 1.0 in s and z: short of the clip, so that rounding alone raises no flag
NOT_A_NUMBER = -(2**31)  # the count for NaN and infinity
ABSURD = 30  # a y or r this many widths outside its range is a fault, not a measurement
HEADROOM = 16  # a prediction may lie up to this many half ranges from the middle of y's
MOST_SLOTS = 8192  # the twin's sums are exact up to this many terms
BAD_INPUT, REFERENCE_CLIPPED, CLAMPED, WILD_READING = 1, 2, 4, 8  # status bits


@dataclass(frozen=True)
class Sensors:
    """y and r enter v as (clip(count) - centre) * gain. Each field is (ny, 1)."""

    exponent: Integers
    y_low: Integers
    y_high: Integers
    r_low: Integers
    r_high: Integers
    centre: Integers
    gain: Integers
    sane: Integers  # a count further than this from the centre is absurd
    gate: Integers  # in the format of v; 0 if there is none
    has_r: Integers  # 0 if no map reads this column of r


@dataclass(frozen=True)
class Actuators:
    """u enters v as (count - centre) << shift. Each field is (nu, 1)."""

    exponent: Integers
    low: Integers
    high: Integers
    safe: Integers
    move: Integers  # the most counts in a sample; 0 if there is no slew
    centre: Integers
    shift: Integers
    wide: Integers  # the demand has this many bits more range than u has in v, and so never clips


@dataclass(frozen=True)
class Map:
    """v[first:] = clip((coefficients v >> 32) + offset, to 31 - shift bits) << shift."""

    first: int
    coefficients: Integers  # (rows, len(v)), each within int32
    offset: Integers  # (rows, 1)
    shift: Integers  # (rows, 1)

    def runs(self, row: int) -> list[Integers]:
        """The row's columns that are not zero, split wherever they skip one."""
        columns = np.flatnonzero(self.coefficients[row])
        return np.split(columns, np.flatnonzero(np.diff(columns) > 1) + 1) if columns.size else []

    @cached_property
    def columns(self) -> slice:
        """The stretch of v that the map reads."""
        read = np.flatnonzero(self.coefficients.any(axis=0))
        return slice(read[0], read[-1] + 1) if read.size else slice(0)

    @cached_property
    def halves(self) -> Array:
        """Those columns as 2^11 high + low, whose sums with v stay below 2^53."""
        high = np.rint(self.coefficients[:, self.columns] / 2**11)
        return np.vstack([high, self.coefficients[:, self.columns] - high * 2**11])


@dataclass(frozen=True)
class Fixed:
    """Everything that decides what the exported step computes."""

    period: float  # seconds
    sizes: dict[str, int]  # of the parts of v, in their order
    errors: int  # how many features come before the context
    sensors: Sensors
    actuators: Actuators
    maps: dict[str, Map]  # start, predict, features, law and update
    edges: Integers  # (guards, 2, nu, 1): low and high, in the format of the demand
    network: Network | None

    @cached_property
    def hash(self) -> int:
        """CRC-32 of every field above."""
        return zlib.crc32(json.dumps(asdict(self), default=np.ndarray.tolist).encode())


def quantise(c: Controller) -> Fixed:
    """The integer form of `c`. Raises JobError if it has none."""
    arrays = [c.start, c.predict, c.gate, c.features, c.gains, c.update, c.u_safe, c.slew]
    arrays += [*c.thresholds, *(part for group in (*c.layers, *c.guards) for part in group)]
    if not all(np.isfinite(array).all() for array in arrays):
        raise JobError("the controller holds NaN or infinity; train it again")
    ns, ny, nu, nz = len(c.update), len(c.y_range), len(c.u_range), len(c.features)
    sizes = {"s": ns, "q": c.queue * nu, "y": ny, "r": ny * (c.preview + 1), "next": ns, "u": nu}
    sizes |= {"p": ny, "z": nz, "n": nu, "g": len(c.gains), "centres": len(c.guards) * nu}
    if (nv := sum(sizes.values())) > MOST_SLOTS:
        raise JobError(f"the controller has {nv} signals, and at most {MOST_SLOTS} can be exported")
    starts = np.cumsum([0, *sizes.values()])
    first = dict(zip(sizes, starts.tolist(), strict=False))
    network, per_count = fixed_mlp.quantise(c) if c.layers else (None, np.zeros((nu, 1)))

    # Each signal of the float controller, as rows that multiply the integer (v, 1).
    s, q, y, r, _, u, _, z, n, _, _, one = np.split(np.eye(nv + 1), starts[1:])
    sensors, actuators = _sensors(c), _actuators(c)
    y_one = (sensors.y_high - sensors.y_low) / 2 * sensors.gain
    y_zero = ((sensors.y_high + sensors.y_low) / 2 - sensors.centre) * sensors.gain
    u_ends = (c.u_range * 2.0**actuators.exponent - actuators.centre) * 2.0**actuators.shift
    u_one, u_zero = np.diff(u_ends) / 2, u_ends.mean(axis=1, keepdims=True)
    y, r = (((x.reshape(-1, ny, nv + 1) - y_zero * one) / y_one).reshape(x.shape) for x in (y, r))
    q, u = (((x.reshape(-1, nu, nv + 1) - u_zero * one) / u_one).reshape(x.shape) for x in (q, u))
    s, z, nc = s / ONE, z / ONE, len(c.gains) // nu
    z[c.errors + nc - 1] = one
    v = np.vstack([s, q, y, r, one])

    # The law, in the format of u: each row of the gains for every input, then each guard's centre.
    gains = (c.gains @ z).reshape(nu, nc, -1).transpose(1, 0, 2)
    gains[-1] += per_count * n
    law = np.array([*gains, *(guard.centre @ z for guard in c.guards)]) * u_one
    law[nc - 1 :] += u_zero * one
    # n may reach 2 FULL, so it counts twice. An edge beyond this reach changes nothing.
    reach = _bound(law).sum(axis=0) + (per_count * u_one + 2) * FULL
    edges = np.reshape([guard[1:] for guard in c.guards], (-1, 2, nu, 1)) * u_one
    wide = np.ceil(np.log2(reach / FULL)).astype(np.int64)
    if wide.max() > 17:  # which leaves 2^12 counts or more for half the range of u
        raise JobError("the controller's linear and network gains are too large for 32 bits")

    state, held = np.split(c.start @ np.vstack([y, one]), [ns])
    matrices = {
        "start": ("next", np.vstack([state * ONE, held * u_one + u_zero * one])),
        "predict": ("p", (c.predict @ s * y_one + y_zero * one) * (sensors.gate > 0)),
        "features": ("z", c.features @ v * ONE),
        "law": ("g", (law / 2**wide).reshape(-1, nv + 1)),
        "update": ("next", c.update @ np.vstack([v, u]) * ONE),
    }
    maps = {name: _map(name, first[slot], matrix) for name, (slot, matrix) in matrices.items()}
    read = np.vstack([each.coefficients for each in maps.values()])[:, first["r"] : first["next"]]
    sensors = replace(sensors, has_r=np.sign(abs(read).reshape(-1, ny, 1).max(axis=0)))
    edges = np.rint(edges.clip(-reach, reach) / 2**wide).astype(np.int64)
    actuators = replace(actuators, wide=wide)
    return Fixed(float(c.period), sizes, int(c.errors), sensors, actuators, maps, edges, network)


def to_counts(value: Array, exponent: Integers) -> Integers:
    """float32(value) 2^exponent, rounded towards zero and clipped to ±FULL; or NOT_A_NUMBER."""
    with np.errstate(over="ignore", invalid="ignore"):
        scaled = np.asarray(value, dtype=np.float32) * 2.0**exponent
    return np.where(np.isfinite(scaled), scaled.clip(-FULL, FULL), NOT_A_NUMBER).astype(np.int64)


def _exponent(names: tuple[str, ...], span: Array) -> Integers:
    """The finest counts that keep each (low, high) below 2^24, where float32 holds them all."""
    exponent = 24 - np.frexp(abs(span).max(axis=1, keepdims=True))[1].astype(np.int64)
    for name, (low, high), (e,) in zip(names, span, exponent, strict=True):
        if not (abs(e) <= 90 and 2**12 <= (high - low) * 2.0**e < np.inf):
            raise JobError(
                f"float32 cannot resolve the range of {name}, {low:g} to {high:g}; "
                "subtract its offset or change its unit"
            )
    return np.asarray(exponent)


def _sensors(c: Controller) -> Sensors:
    both = np.hstack([c.y_range, c.r_range])
    span = np.column_stack([both.min(axis=1), both.max(axis=1)])
    exponent, gated = _exponent(c.outputs, span), c.gate < 2
    low, high = np.hsplit(to_counts(span, exponent), 2)
    y_low, y_high, r_low, r_high = np.hsplit(to_counts(both, exponent), 4)
    centre, headroom = (low + high) // 2, abs(c.predict * gated).sum(axis=1, keepdims=True)
    gain = (ONE / headroom.clip(1, HEADROOM) // (high - centre)).astype(np.int64)
    gate = (c.gate * (y_high - y_low) / 2 * gain).clip(1, FULL).astype(np.int64) * gated
    sane = high - centre + ABSURD * (high - low)
    return Sensors(exponent, y_low, y_high, r_low, r_high, centre, gain, sane, gate, 0 * gate)


def _actuators(c: Controller) -> Actuators:
    """The limits and the slew are rounded inwards, so that u keeps them exactly."""
    exponent = _exponent(c.inputs, c.u_range)
    low, high = np.hsplit(c.u_range * 2.0**exponent, 2)
    low, high = np.ceil(low).astype(np.int64), np.floor(high).astype(np.int64)
    # One count less, since what dpc_applied reports may lie between two counts.
    move = np.floor(c.slew[:, None] * 2.0**exponent).clip(max=FULL).astype(np.int64) - 1
    if move.min() < 1:
        raise JobError(f"float32 cannot resolve the slew of {c.inputs[move.argmin()]}")
    move *= c.slew[:, None] < np.diff(c.u_range)
    safe, centre = to_counts(c.u_safe[:, None], exponent).clip(low, high), (low + high) // 2
    shift = np.floor(np.log2(ONE / (high - centre))).astype(np.int64)
    return Actuators(exponent, low, high, safe, move, centre, shift, 0 * shift)


def _bound(matrix: Array) -> Array:
    """The most that each row of matrix (v, 1) can be."""
    return np.asarray(abs(matrix[..., :-1]).sum(-1, keepdims=True) * FULL + abs(matrix[..., -1:]))


def _map(name: str, first: int, matrix: Array) -> Map:
    """Each row takes the finest resolution at which its coefficients fit 32 bits and its sum 64."""
    excess = np.maximum(2 * abs(matrix[:, :-1]).max(axis=1, keepdims=True), _bound(matrix) / 2**31)
    shift = np.ceil(np.log2(np.maximum(1.001 * excess, 1)))  # 1.001 leaves room for rounding
    if (shift > 15).any():
        raise JobError(f"the controller's {name} gains are too large for 32 bits")
    parts = (matrix[:, :-1] * 2 ** (32 - shift), matrix[:, -1:] / 2**shift, shift)
    return Map(first, *(np.rint(part).astype(np.int64) for part in parts))
