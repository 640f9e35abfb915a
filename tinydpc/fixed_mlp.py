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

from tinydpc import mlp
from tinydpc.arrays import Array
from tinydpc.errors import JobError

Integers: TypeAlias = NDArray[np.int64]

LOW, HIGH = -32768, 32767  # int16; a feature of 1.0 is HIGH
WEIGHT_LIMIT = 4095  # the largest constant that Thumb-2 adds in one instruction
TANH_END = 6.0  # 1 - tanh(6) is below half a count
TANH_SHIFT = 7  # the table has an entry every 2^7 counts
TANH_TABLE = np.rint(HIGH * np.tanh(np.linspace(-TANH_END, TANH_END, 513))).astype(np.int64)


@dataclass(frozen=True)
class Layer:
    weights: Integers  # (outputs, inputs)
    bias: Integers  # (outputs, 1), with half a count added so that the shift rounds
    shift: Integers  # (outputs, 1); zero in the last layer

    @property
    def bound(self) -> Integers:
        """No partial sum exceeds |bias| + 2^15 sum |weights|, whatever the int16 inputs."""
        return np.asarray(abs(self.bias) - LOW * abs(self.weights).sum(axis=1, keepdims=True))


@dataclass(frozen=True)
class Network:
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
            x = TANH_TABLE[index] + ((rise + (1 << (TANH_SHIFT - 1))) >> TANH_SHIFT)
    return last.weights @ x + last.bias


def quantise(layers: Sequence[mlp.Layer], activation: str) -> Network:
    """The integer network for features in [-1, 1]. A signal is worth zero + unit * count."""
    *hidden, (last_weights, last_bias) = layers
    x = _probes(layers)
    zero, unit = np.zeros((len(x), 1)), np.full((len(x), 1), 1 / HIGH)
    result = []
    for weights, bias in hidden:
        per_count, at_zero = weights * unit.T, weights @ zero + bias
        sums = weights @ x + bias
        sum_zero, sum_unit = _sum_format(activation, sums, at_zero, HIGH * _row_sums(per_count))
        rest = (x[:, :1] - zero) / unit
        result.append(_hidden_layer(per_count / sum_unit, (at_zero - sum_zero) / sum_unit, rest))
        x = mlp.ACTIVATIONS[activation](sums)
        zero, unit = sum_zero, sum_unit
        if activation in ("sigmoid", "tanh"):
            middle = mlp.ACTIVATIONS[activation](np.zeros_like(bias))
            zero, unit = middle, (1 - middle) / HIGH

    per_count, at_zero = last_weights * unit.T, last_weights @ zero + last_bias
    # Half of int32, so that the difference of two evaluations fits too.
    scale = _largest_scale(per_count, at_zero, 2**30)
    result.append(_round(per_count * scale, at_zero * scale, (x[:, :1] - zero) / unit, 0 * scale))
    return Network(tuple(result), activation in ("sigmoid", "tanh"), 1 / scale)


def _probes(layers: Sequence[mlp.Layer]) -> Array:
    """Features that stretch the neurons: the origin first, then corners of [-1, 1]^inputs."""
    gain = np.eye(layers[0][0].shape[1])
    corners = [np.sign(np.random.default_rng(0).uniform(-1, 1, (len(gain), 2000)))]
    for weights, _ in layers:
        gain = weights @ gain
        corners += [np.sign(gain.T), -np.sign(gain.T)]  # the extremes, were the network linear
    return np.hstack([np.zeros((len(gain.T), 1)), *corners])


def _sum_format(activation: str, sums: Array, centre: Array, radius: Array) -> tuple[Array, Array]:
    """Zero and unit of each neuron before its activation, given that it is in centre ± radius.

    That interval grows too loose with depth to set a ReLU's span, so the span ends a margin above
    the largest of the probed `sums`. Beyond it the neuron saturates; it cannot overflow.
    """
    if activation in ("sigmoid", "tanh"):
        end = 2 * TANH_END if activation == "sigmoid" else TANH_END
        return np.zeros_like(centre), np.full_like(centre, end / -LOW)
    top = sums.max(axis=1, keepdims=True) + 0.25 * np.ptp(sums, axis=1, keepdims=True)
    top = np.minimum(top, centre + radius)
    top = np.maximum(top, (abs(centre) + radius) / 1000 + 1e-12)  # a dead neuron needs a span too
    unit = np.minimum(top, 6.0 if activation == "relu6" else np.inf) / (HIGH - LOW)
    return -LOW * unit, unit


def _hidden_layer(weights: Array, bias: Array, rest: Array) -> Layer:
    """Round a layer that maps counts to counts, with the largest shift each neuron allows."""
    bias = bias + 0.5
    shift = np.floor(np.log2(_largest_scale(weights, bias, 2**31)))
    if shift.min() < 0:
        raise JobError("the network's weights are too large for 16 bits; train with weight decay")
    shift = np.minimum(shift, 30)
    return _round(weights * 2**shift, bias * 2**shift, rest, shift)


def _largest_scale(weights: Array, bias: Array, sum_limit: int) -> Array:
    """By how much each row can be multiplied before a weight or `Layer.bound` meets its limit."""
    rounding = -LOW * (weights.shape[1] + 1)  # the most that rounding adds to the bound
    by_sum = (abs(bias) - LOW * _row_sums(weights)) / (sum_limit - rounding)
    by_weight = abs(weights).max(axis=1, keepdims=True) / WEIGHT_LIMIT
    return np.asarray(1 / np.maximum(by_sum, by_weight).clip(1e-30))


def _round(weights: Array, bias: Array, rest: Array, shift: Array) -> Layer:
    """The bias takes up the weights' rounding at `rest`, the inputs when all features are 0."""
    rounded = np.rint(weights)
    bias = np.rint(bias + (weights - rounded) @ rest)
    return Layer(rounded.astype(np.int64), bias.astype(np.int64), shift.astype(np.int64))


def _row_sums(matrix: Array) -> Array:
    return np.asarray(abs(matrix).sum(axis=1, keepdims=True))
