"""Fully connected networks."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np
from scipy.special import expit

from tinydpc.arrays import Array, Tensor

Layer = tuple[Tensor, Tensor]  # weights (outputs, inputs) and bias (outputs, 1)

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": lambda z: np.maximum(z, 0.0),
    "relu6": lambda z: np.clip(z, 0.0, 6.0),
    "sigmoid": expit,
    "tanh": np.tanh,
}


def initialise(sizes: Sequence[int], rng: np.random.Generator) -> list[tuple[Array, Array]]:
    """Weights of variance 1 / fan-in and zero biases; `sizes` runs from inputs to outputs."""
    return [
        (rng.normal(size=(after, before)) / np.sqrt(before), np.zeros((after, 1)))
        for before, after in pairwise(sizes)
    ]


def forward(layers: Sequence[Layer], activation: str, z: Tensor) -> Tensor:
    """z <- activation(W z + b) for each layer; the last one is linear. z is (inputs, batch)."""
    *hidden, (last_weights, last_bias) = layers
    for weights, bias in hidden:
        z = ACTIVATIONS[activation](weights @ z + bias)
    return last_weights @ z + last_bias
