"""Fully connected networks."""

from collections.abc import Callable, Mapping, Sequence
from itertools import count, pairwise, takewhile
from typing import cast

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


def forward(
    layers: Sequence[Layer], activation: str, z: Tensor, offsets: Sequence[Tensor] = ()
) -> Tensor:
    """z <- activation(W z + b + offset) for each layer; the last one is linear.

    z is (inputs, batch). The offsets, one for each hidden layer, may be left out.
    """
    *hidden, (last_weights, last_bias) = layers
    for i, (weights, bias) in enumerate(hidden):
        total = weights @ z + bias
        z = ACTIVATIONS[activation](total + offsets[i] if offsets else total)
    return cast(Tensor, last_weights @ z + last_bias)


def named(layers: Sequence[Layer], prefix: str = "") -> dict[str, Tensor]:
    """The layers as arrays named w0, b0, w1, ..., as an optimiser and a file keep them."""
    return {
        f"{prefix}{kind}{i}": array
        for i, layer in enumerate(layers)
        for kind, array in zip("wb", layer, strict=True)
    }


def layers_of(arrays: Mapping[str, Tensor], prefix: str = "") -> tuple[Layer, ...]:
    """The inverse of `named`."""
    depth = takewhile(lambda i: f"{prefix}w{i}" in arrays, count())
    return tuple((arrays[f"{prefix}w{i}"], arrays[f"{prefix}b{i}"]) for i in depth)
