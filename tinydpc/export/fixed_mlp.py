"""A network in integers: 16-bit signals and weights, 32-bit sums.

    sum = weights x + bias + min(thresholds c, 0)
    x  <- activate(saturate(sum >> shift))            the last layer's sums are the output

Each neuron spreads its own span over the whole of int16. A ReLU's span starts at 0 and a ReLU6's
also ends by 6, so for them the saturation is the activation. A sigmoid is a rescaled tanh.
"""

from dataclasses import dataclass
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from tinydpc.arrays import Array
from tinydpc.autodiff import mlp
from tinydpc.control.controller import Controller
from tinydpc.errors import JobError

Integers = NDArray[np.int64]

FULL = 2**30  # the bound on every int32 signal but the network's output, which may reach 2 FULL
LOW, HIGH = -32768, 32767  # int16
FINE, COARSE = 15, 18  # the shifts that take a feature to 16 bits, and to 13
CONTEXT_ONE = FULL >> COARSE  # so the thresholds, which are small, keep more bits
SHORT_WEIGHT = 4095  # Thumb-2 adds a constant up to this in one instruction
GOOD_ENOUGH = 0.001  # error on the probes, as a share of the input range: half the target
TANH_END = 6.0  # 1 - tanh(6) is below half a count
TANH_SHIFT = 7  # the table has an entry every 2^7 counts
TANH_TABLE = np.rint(HIGH * np.tanh(np.linspace(-TANH_END, TANH_END, 513))).astype(np.int64)


@dataclass(frozen=True)
class Layer:
    weights: Integers  # (outputs, inputs)
    bias: Integers  # (outputs, 1), with half a count added so that the shift rounds
    thresholds: Integers  # (outputs, contexts); with no columns if the network has none
    shift: Integers  # (outputs, 1); zero in the last layer


@dataclass(frozen=True)
class Network:
    shifts: Integers  # (errors + contexts, 1): take the features from int32 to int16
    layers: tuple[Layer, ...]
    smooth: bool  # whether the hidden layers go through the tanh table


def forward(network: Network, z: Array) -> Integers:
    """The last layer's sums for features z (len(shifts), batch), with 1.0 as FULL."""
    x = ((z.astype(np.int64) + (1 << network.shifts - 1)) >> network.shifts).clip(LOW, HIGH)
    x, context = np.split(x.astype(np.float64), [network.layers[0].weights.shape[1]])
    for layer in network.layers:  # float64 holds these sums exactly, and multiplies faster
        offset = np.minimum(layer.thresholds @ context, 0)
        sums = (layer.weights @ x.astype(np.float64) + layer.bias + offset).astype(np.int64)
        x = (sums >> layer.shift).clip(LOW, HIGH)
        if network.smooth:
            index, fraction = np.divmod(x - LOW, 1 << TANH_SHIFT)
            rise = (TANH_TABLE[index + 1] - TANH_TABLE[index]) * fraction
            x = TANH_TABLE[index] + (rise >> TANH_SHIFT)
    return np.asarray(sums)


def quantise(c: Controller) -> tuple[Network, Array]:
    """The network with the shortest weights that will do, and what a count of each output is."""
    # The corners at which each neuron would be largest and least, were the network linear. Only
    # these set the formats, so neurons with like weights round alike and can cancel exactly.
    gains = accumulate((w for w, _ in c.layers[:-1]), lambda gain, weights: weights @ gain)
    corners = np.sign(np.vstack([np.zeros(c.errors), *gains]).T)  # the origin comes first
    corners = np.hstack([corners, -corners])
    rng, contexts = np.random.default_rng(0), c.thresholds[0].shape[1] if c.thresholds else 0
    errors = np.hstack([corners, rng.uniform(-1, 1, (c.errors, 2000)) * np.logspace(-2, 0, 2000)])
    context = rng.uniform(-1, 1, (contexts, errors.shape[1]))
    context[-1:] = 1
    offsets = [np.minimum(threshold @ context, 0) for threshold in c.thresholds]
    exact = mlp.forward(c.layers, c.activation, errors, offsets)
    in_use = abs(exact - exact[:, :1]) <= 2  # any further from the origin's, the input saturates

    def error(candidate: tuple[Network, Array]) -> float:
        n = forward(candidate[0], np.vstack([errors, context]) * FULL) * candidate[1]
        return max(GOOD_ENOUGH, float(abs(n - exact)[in_use].max() / 2))

    return min((_convert(c, corners, contexts, k * SHORT_WEIGHT) for k in (1, 2, 4)), key=error)


def _convert(c: Controller, x: Array, contexts: int, largest: int) -> tuple[Network, Array]:
    """Layer by layer, with no weight above `largest`, given the corners x.

    A signal is worth zero + unit * count, and |count| <= reach. So |weights| reach + |bias| + the
    deepest threshold bounds a neuron's sum and all its partial sums, and is kept within int32.
    """
    size = np.linalg.norm(c.layers[0][0], axis=0)[:, None] + 1e-30
    # A feature with small weights gives up bits, which its weights gain.
    shifts = (FINE + np.rint(np.log2(size.max() / size))).clip(max=COARSE).astype(np.int64)
    zero, unit, reach = np.zeros(shifts.shape), 2**shifts / FULL, FULL >> shifts
    live = c.features[: c.errors].any(axis=1)  # the weights of a feature that is always 0 can go
    smooth, layers = c.activation in ("sigmoid", "tanh"), []
    for i, (weights, bias) in enumerate(c.layers):
        rest, sums, hidden = (x[:, :1] - zero) / unit, weights @ x + bias, i < len(c.layers) - 1
        weights, bias = weights * unit.T, weights @ zero + bias  # from counts
        offsets = c.thresholds[i] if contexts and hidden else np.zeros((len(bias), contexts))
        radius, depth = abs(weights) @ reach, abs(offsets).sum(axis=1, keepdims=True)
        zero, unit = 0 * bias, 0 * bias + 1
        if hidden:
            zero, unit = _span(c.activation, sums, bias + radius, abs(bias) + radius + depth)
            bias = bias - zero + unit / 2

        # By how much each row can be multiplied before its sum or a weight meets its limit.
        rounding = reach.sum() + contexts * CONTEXT_ONE + 1  # the most that rounding adds to a sum
        by_sum = (abs(bias) + radius + depth) / (2**31 - rounding)
        sizes = [by_sum, abs(weights) / largest, abs(offsets) / CONTEXT_ONE / HIGH]
        room = 1 / np.hstack(sizes).max(axis=1, keepdims=True).clip(min=1e-30)
        shift = np.floor(np.log2(room * unit)).clip(max=30) * hidden
        if hidden and shift.min() < 1:
            raise JobError("the network's weights are too large for 16 bits; add weight decay")
        scale = 2**shift / unit if hidden else room
        rounded = np.rint(weights * scale)
        bias = bias * scale + (weights * scale - rounded) @ rest  # so the origin stays exact
        parts = (rounded * (live if i == 0 else 1), bias, offsets / CONTEXT_ONE * scale, shift)
        layers.append(Layer(*(np.rint(part).astype(np.int64) for part in parts)))

        x, reach = mlp.ACTIVATIONS[c.activation](sums), np.full(bias.shape, -LOW)
        if smooth:
            zero = mlp.ACTIVATIONS[c.activation](0 * zero)
            unit = (1 - zero) / HIGH
    shifts = np.vstack([shifts, np.full((contexts, 1), COARSE)])
    return Network(shifts, tuple(layers), smooth), 1 / scale


def _span(activation: str, sums: Array, highest: Array, size: Array) -> tuple[Array, Array]:
    """Zero and unit of each neuron's sum, given values that it took and bounds on it and its terms.

    Interval bounds grow too loose with depth to set a ReLU's span alone, so it ends a margin above
    the largest sum seen, if that is lower. Beyond it the neuron saturates; it cannot overflow.
    """
    if activation in ("sigmoid", "tanh"):
        end = 2 * TANH_END if activation == "sigmoid" else TANH_END
        return np.zeros_like(size), np.full_like(size, end / -LOW)
    top = sums.max(axis=1, keepdims=True) + 0.5 * np.ptp(sums, axis=1, keepdims=True)
    top = np.maximum(np.minimum(top, highest), size / 500 + 1e-9)  # a dead neuron needs a span too
    unit = np.minimum(top, 6.0 if activation == "relu6" else np.inf) / (HIGH - LOW)
    return -LOW * unit, unit
