"""A controller in integers, with formats chosen so that no input can overflow a sum.

At the edge, a signal is a count of 2^-exponent of the plant's unit. Inside, every signal has a
slot in one int32 vector, in which a range of [-1, 1] is about ±2^30:

    v = (s, y, R, 1, u, n)        n = net(z) - net(context * z)

`start`, `features`, `demand` and `update` are each a `Map` of v. See docs/c-interface.md.
"""

import json
import zlib
from dataclasses import asdict, dataclass, replace
from functools import cached_property

import numpy as np

from tinydpc.arrays import Array, to_unit
from tinydpc.control.controller import Controller
from tinydpc.errors import JobError
from tinydpc.export import fixed_mlp
from tinydpc.export.fixed_mlp import Integers, Network

ONE = 2**30
ABSURD = 30  # a y or r this many widths outside its range is a fault, not a measurement
BAD_INPUT, REFERENCE_CLIPPED, CLAMPED = 1, 2, 4  # status bits


@dataclass(frozen=True)
class Sensors:
    """How y and r enter v: (clip(count) - centre) * gain. Each field is (ny, 1)."""

    exponent: Integers
    sane_low: Integers
    sane_high: Integers
    y_low: Integers
    y_high: Integers
    r_low: Integers
    r_high: Integers
    centre: Integers
    gain: Integers


@dataclass(frozen=True)
class Actuators:
    """How u leaves v: low + (high - low) (u + ONE) / (2 ONE), in counts. Each field is (nu, 1)."""

    exponent: Integers
    low: Integers
    high: Integers
    safe: Integers


@dataclass(frozen=True)
class Map:
    """clip(round(coefficients v / 2^32), ±limit) * gain, summed in 64 bits."""

    coefficients: Integers  # (rows, len(v)), each within int32
    limit: Integers  # (rows, 1): the count that stands for 1.0
    gain: Integers  # (rows, 1): brings that count to the format of the result


@dataclass(frozen=True)
class Fixed:
    """Everything that decides what the exported step computes."""

    period_us: int
    preview: int
    sensors: Sensors
    actuators: Actuators
    start: Map
    features: Map
    demand: Map
    update: Map
    network: Network | None
    context: Integers | None  # (nz, 1), as in Controller

    @property
    def sizes(self) -> tuple[int, int, int]:
        """ns, ny and nu."""
        return len(self.update.limit), len(self.sensors.gain), len(self.demand.limit)

    def context_layer(self) -> tuple[Integers, fixed_mlp.Layer]:
        """The features that net(context * z) reads (at least one), and its first layer on them."""
        assert self.network is not None and self.context is not None
        kept = np.flatnonzero(self.context) if self.context.any() else np.arange(1)
        first = self.network.layers[0]
        return kept, replace(first, weights=(first.weights * self.context.T)[:, kept])

    @cached_property
    def hash(self) -> int:
        """CRC-32 of every integer above."""
        content = asdict(self)
        if self.network:
            del content["network"]["unit"]  # a float, and already part of `demand`
        return zlib.crc32(json.dumps(content, default=np.ndarray.tolist).encode())


def quantise(c: Controller) -> Fixed:
    """The integer form of `c`. Raises JobError if it has none."""
    parameters = [c.start, c.features, c.linear, c.update, *(p for pair in c.layers for p in pair)]
    if not all(np.isfinite(p).all() for p in [*parameters, c.u_safe]):
        raise JobError("the controller holds NaN or infinity; train it again")
    ns, ny, nu = len(c.update), len(c.y_range), len(c.u_range)
    nv = ns + ny * (c.preview + 2) + 1
    sensors = _sensors(c)
    network = fixed_mlp.quantise(c.layers, c.activation) if c.layers else None

    # The float controller's (v, u, n) is `worth` @ the integer v.
    worth = np.eye(nv + 2 * nu) / ONE
    readings = np.arange(ns, nv - 1)
    middle = to_unit(sensors.centre / 2.0**sensors.exponent, c.y_range)
    per_count = 2 / np.diff(c.y_range) / 2.0**sensors.exponent / sensors.gain
    worth[readings, readings] = np.tile(per_count[:, 0], c.preview + 2)
    worth[readings, nv - 1] = np.tile(middle[:, 0], c.preview + 2) / ONE
    worth[-nu:, -nu:] = np.diag(network.unit[:, 0]) if network else 0.0
    bound = np.repeat([ONE, 2.0 * ONE], [nv + nu, nu])  # of each |v|

    start = c.start @ worth[[*range(ns, ns + ny), nv - 1]]
    features = c.features @ worth[:nv] if network else worth[:0]
    demand = c.linear @ worth[:nv] + worth[-nu:]
    update = c.update @ worth[: nv + nu]
    has_context = network is not None and c.context is not None
    return Fixed(
        period_us=round(c.period * 1e6),
        preview=c.preview,
        sensors=sensors,
        actuators=_actuators(c),
        start=_map("start", start, bound, ONE),
        features=_map("feature", features, bound, network.limits if network else ONE),
        demand=_map("linear and network", demand, bound, ONE),
        update=_map("update", update, bound, ONE),
        network=network,
        context=np.array(c.context, dtype=np.int64) if has_context else None,
    )


def to_counts(value: Array, exponent: Integers) -> Integers:
    """float32(value) 2^exponent, rounded towards zero. NaN and all beyond ±2^30 give ±2^30."""
    with np.errstate(over="ignore", invalid="ignore"):
        scaled = np.asarray(value, dtype=np.float32) * 2.0**exponent
    return np.asarray(np.fmax(np.fmin(scaled, ONE), -ONE), dtype=np.int64)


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
    exponent = _exponent(c.outputs, span)
    low, high = np.hsplit(to_counts(span, exponent), 2)
    y_low, y_high, r_low, r_high = np.hsplit(to_counts(both, exponent), 4)
    margin, centre = ABSURD * (high - low), (low + high) // 2
    gain = ONE // (high - centre)
    return Sensors(
        exponent, low - margin, high + margin, y_low, y_high, r_low, r_high, centre, gain
    )


def _actuators(c: Controller) -> Actuators:
    """The limits are rounded inwards, so that u keeps them exactly."""
    exponent = _exponent(c.inputs, c.u_range)
    low, high = np.hsplit(c.u_range * 2.0**exponent, 2)
    low, high = np.ceil(low).astype(np.int64), np.floor(high).astype(np.int64)
    return Actuators(exponent, low, high, to_counts(c.u_safe[:, None], exponent).clip(low, high))


def _map(name: str, matrix: Array, bound: Array, one: Integers | int) -> Map:
    """clip(matrix v, ±1) with 1.0 as `one`, for |v| <= bound.

    Each row takes the finest resolution at which its coefficients fit 32 bits and its sum 64.
    """
    per_coefficient = abs(matrix).max(axis=1, keepdims=True) * 2.0**32 / 2**31
    per_sum = abs(matrix) @ bound[:, None] * 2.0**32 / 2**63
    excess = 1.001 * one * np.maximum(per_coefficient, per_sum)  # 1.001 leaves room for rounding
    gain = 2 ** np.ceil(np.log2(np.maximum(excess, 1)))
    if (one / gain < np.minimum(one, fixed_mlp.FEATURE_ONE)).any():
        raise JobError(f"the controller's {name} gains are too large for 32 bits")
    limit = one // gain
    coefficients = np.rint(matrix * limit * 2.0**32)
    return Map(coefficients.astype(np.int64), limit.astype(np.int64), gain.astype(np.int64))
