"""A network in integers: 16-bit signals and weights, 32-bit sums.

    hidden layer   x <- activate(saturate((weights x + bias) >> shift))
    last layer     n  = weights x + bias

Each neuron spreads its own span over the whole of int16. A ReLU's span starts at 0 and a ReLU6's
also ends by 6, so for them the saturation is the activation. A sigmoid is a rescaled tanh.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from tinydpc.arrays import Array
from tinydpc.autodiff import mlp
from tinydpc.errors import JobError

Integers: TypeAlias = NDArray[np.int64]

LOW, HIGH = -32768, 32767  # int16
FEATURE_ONE = 0x7F80  # near HIGH, and a constant that Thumb-2 compares in one instruction
SHORT_WEIGHT = 4095  # Thumb-2 adds a constant up to this in one instruction
GOOD_ENOUGH = 0.0015  # error on the probes, as a share of the input range
TANH_END = 6.0  # 1 - tanh(6) is below half a count
TANH_SHIFT = 7  # the table has an entry every 2^7 counts
TANH_TABLE = np.rint(HIGH * np.tanh(np.linspace(-TANH_END, TANH_END, 513))).astype(np.int64)


@dataclass(frozen=True)
class Layer:
    weights: Integers  # (outputs, inputs)
    bias: Integers  # (outputs, 1), with half a count added so that the shift rounds
    shift: Integers  # (outputs, 1); zero in the last layer


@dataclass(frozen=True)
class Network:
    limits: Integers  # (inputs, 1): the count that stands for a feature of 1.0
    layers: tuple[Layer, ...]
    smooth: bool  # whether the hidden layers go through the tanh table
    unit: Array  # (outputs, 1): what one count of the last layer is worth


def forward(network: Network, x: Integers) -> Integers:
    """The last layer's sums (outputs, batch) for int16 features x (inputs, batch)."""
    *hidden, last = network.layers
    for layer in hidden:
        x = ((layer.weights @ x + layer.bias) >> layer.shift).clip(LOW, HIGH)
        if network.smooth:
            index, fraction = np.divmod(x - LOW, 1 << TANH_SHIFT)
            rise = (TANH_TABLE[index + 1] - TANH_TABLE[index]) * fraction
            x = TANH_TABLE[index] + (rise >> TANH_SHIFT)
    return last.weights @ x + last.bias


def quantise(layers: Sequence[mlp.Layer], activation: str) -> Network:
    """The integer network for features in [-1, 1], with the shortest weights that will do."""
    z = _probes(layers)
    exact = mlp.forward(layers, activation, z)
    in_use = abs(exact - exact[:, :1]) <= 2  # any further from the origin's, the input saturates

    def error(network: Network) -> float:
        counts = np.rint(z * network.limits).astype(np.int64)
        return float(abs(forward(network, counts) * network.unit - exact)[in_use].max() / 2)

    tried = []
    for largest in (SHORT_WEIGHT, 2 * SHORT_WEIGHT, 4 * SHORT_WEIGHT):
        tried.append(_convert(layers, activation, z, largest))
        if error(tried[-1]) <= GOOD_ENOUGH:
            break
    return min(tried, key=error)


def _probes(layers: Sequence[mlp.Layer]) -> Array:
    """Features on which to try the network: the origin first, then out to the corners."""
    gain = np.eye(layers[0][0].shape[1])
    spread = np.random.default_rng(0).uniform(-1, 1, (len(gain), 1000))
    probes = [0 * spread[:, :1], spread * np.geomspace(0.01, 1, 1000), np.sign(spread)]
    for weights, _ in layers:
        gain = weights @ gain
        probes += [np.sign(gain.T), -np.sign(gain.T)]  # the extremes, were the network linear
    return np.hstack(probes)


def _convert(layers: Sequence[mlp.Layer], activation: str, x: Array, largest: int) -> Network:
    """Layer by layer, with no weight above `largest`, given the probes x.

    A signal is worth zero + unit * count, and |count| <= reach. So |weights| reach + |bias|
    bounds a neuron's sum and all its partial sums, and is kept within int32.
    """
    smooth = activation in ("sigmoid", "tanh")
    limits = _feature_limits(layers[0][0])
    zero, unit, reach = np.zeros(limits.shape), 1 / limits, limits
    result = []
    for depth, (weights, bias) in enumerate(layers, start=1):
        rest, sums = (x[:, :1] - zero) / unit, weights @ x + bias
        weights, bias = weights * unit.T, weights @ zero + bias  # from counts
        if depth == len(layers):
            break
        zero, unit = _sum_format(activation, sums, bias, abs(weights) @ reach)
        weights, bias = weights / unit, (bias - zero) / unit + 0.5  # to counts, rounded
        shift = np.floor(np.log2(_room(weights, bias, reach, largest, 2**31))).clip(max=30)
        if shift.min() < 1:
            raise JobError("the network's weights are too large for 16 bits; add weight decay")
        result.append(_round(weights * 2**shift, bias * 2**shift, shift, rest))
        x, reach = mlp.ACTIVATIONS[activation](sums), np.full(bias.shape, -LOW)
        if smooth:
            zero = mlp.ACTIVATIONS[activation](0 * zero)
            unit = (1 - zero) / HIGH

    # Half of int32, so that the difference of two evaluations fits too.
    scale = _room(weights, bias, reach, largest, 2**30)
    result.append(_round(weights * scale, bias * scale, 0 * scale, rest))
    return Network(limits, tuple(result), smooth, 1 / scale)


def _feature_limits(weights: Array) -> Integers:
    """Up to 3 bits fewer for the features with small weights, which gives those weights more."""
    size = np.linalg.norm(weights, axis=0)[:, None] + 1e-30
    bits = np.rint(np.log2(size.max() / size)).clip(max=3)
    return np.asarray(FEATURE_ONE / 2**bits, dtype=np.int64)


def _sum_format(activation: str, sums: Array, centre: Array, radius: Array) -> tuple[Array, Array]:
    """Zero and unit of each neuron's sum, which lies in centre ± radius and took the values `sums`.

    Interval bounds grow too loose with depth to set a ReLU's span alone, so it ends a margin above
    the largest sum seen, if that is lower. Beyond it the neuron saturates; it cannot overflow.
    """
    if activation in ("sigmoid", "tanh"):
        end = 2 * TANH_END if activation == "sigmoid" else TANH_END
        return np.zeros_like(centre), np.full_like(centre, end / -LOW)
    top = sums.max(axis=1, keepdims=True) + 0.25 * np.ptp(sums, axis=1, keepdims=True)
    top = np.minimum(top, centre + radius)
    top = np.maximum(top, (abs(centre) + radius) / 1000 + 1e-12)  # a dead neuron needs a span too
    unit = np.minimum(top, 6.0 if activation == "relu6" else np.inf) / (HIGH - LOW)
    return -LOW * unit, unit


def _room(weights: Array, bias: Array, reach: Integers, largest: int, sum_limit: int) -> Array:
    """By how much each row can be multiplied before a weight or its sum meets its limit."""
    rounding = reach.sum() + 1  # the most that `_round` adds to the bound
    by_sum = (abs(weights) @ reach + abs(bias)) / (sum_limit - rounding)
    by_weight = abs(weights).max(axis=1, keepdims=True) / largest
    return np.asarray(1 / np.maximum(by_sum, by_weight).clip(min=1e-30))


def _round(weights: Array, bias: Array, shift: Array, rest: Array) -> Layer:
    """The bias takes up the weights' rounding at `rest`, the inputs when all features are 0."""
    rounded = np.rint(weights)
    bias = np.rint(bias + (weights - rounded) @ rest)
    return Layer(rounded.astype(np.int64), bias.astype(np.int64), shift.astype(np.int64))
