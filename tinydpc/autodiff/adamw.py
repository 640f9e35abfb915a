"""AdamW (Loshchilov and Hutter, 2019), with gradient clipping and a cosine schedule."""

import math
from collections.abc import Mapping
from itertools import accumulate, pairwise

import numpy as np

from tinydpc.arrays import Array, Tensor

BETA1, BETA2, EPSILON = 0.9, 0.99, 1e-8


class AdamW:
    """Holds the weights as one vector; `weights` names views of it, which each step updates."""

    def __init__(self, weights: Mapping[str, Array], decay: float, clip: float = math.inf) -> None:
        self.decay, self.clip, self.steps = decay, clip, 0
        self.theta = np.concatenate([np.ravel(w) for w in weights.values()], dtype=float)
        self.m, self.v = np.zeros_like(self.theta), np.zeros_like(self.theta)
        self._shapes = [np.shape(w) for w in weights.values()]
        self._ends = [0, *accumulate(np.size(w) for w in weights.values())]
        self.weights = dict(zip(weights, self.parts(self.theta), strict=True))

    def parts(self, vector: Array) -> list[Array]:
        """Views of a vector, shaped as the weights are."""
        places = zip(pairwise(self._ends), self._shapes, strict=True)
        return [vector[start:stop].reshape(shape) for (start, stop), shape in places]

    def step(self, gradients: Mapping[str, Tensor], rate: float) -> bool:
        """Take one step, or return False and change nothing if a gradient is not finite."""
        g = np.concatenate([gradients[name].ravel() for name in self.weights], dtype=float)
        norm = math.sqrt(g @ g)
        if not math.isfinite(norm):
            return False
        if norm > self.clip:
            g *= self.clip / norm
        self.steps += 1
        self.theta -= rate * (self.direction(g) + self.decay * self.theta)
        return True

    def direction(self, g: Array) -> Array:
        self.m = BETA1 * self.m + (1 - BETA1) * g
        self.v = BETA2 * self.v + (1 - BETA2) * g**2
        m_hat = self.m / (1 - BETA1**self.steps)
        v_hat = self.v / (1 - BETA2**self.steps)
        return np.asarray(m_hat / (np.sqrt(v_hat) + EPSILON))


def cosine(step: int, steps: int) -> float:
    """The share of the learning rate at `step`: up over 2 % of the steps, then down to zero."""
    warm_up = min(1.0, (step + 1) / (0.02 * steps))
    return warm_up * (1 + math.cos(math.pi * step / steps)) / 2
