"""AdamW (Loshchilov and Hutter, 2019), with gradient clipping and a cosine schedule."""

import math
from collections.abc import Mapping

import numpy as np

from tinydpc.arrays import Array, Tensor

BETA1, BETA2, EPSILON = 0.9, 0.99, 1e-8


class AdamW:
    """Holds the weights as one vector; `weights` names views of it, which each step updates."""

    def __init__(self, weights: Mapping[str, Array], decay: float, clip: float = math.inf) -> None:
        self.decay, self.clip, self.steps = decay, clip, 0
        self.theta = np.concatenate([np.ravel(w) for w in weights.values()], dtype=float)
        self.m, self.v = np.zeros_like(self.theta), np.zeros_like(self.theta)
        parts = np.split(self.theta, np.cumsum([np.size(w) for w in weights.values()])[:-1])
        self.weights = {
            name: part.reshape(np.shape(w))
            for (name, w), part in zip(weights.items(), parts, strict=True)
        }

    def step(self, gradients: Mapping[str, Tensor], rate: float) -> bool:
        """Take one step, or return False and change nothing if a gradient is not finite."""
        g = np.concatenate([gradients[name].ravel() for name in self.weights], dtype=float)
        norm = math.sqrt(g @ g)
        if not math.isfinite(norm):
            return False
        if norm > self.clip:
            g *= self.clip / norm
        self.steps += 1
        self.m = BETA1 * self.m + (1 - BETA1) * g
        self.v = BETA2 * self.v + (1 - BETA2) * g**2
        m_hat = self.m / (1 - BETA1**self.steps)
        v_hat = self.v / (1 - BETA2**self.steps)
        self.theta -= rate * (m_hat / (np.sqrt(v_hat) + EPSILON) + self.decay * self.theta)
        return True


def cosine(step: int, steps: int) -> float:
    """The share of the learning rate at `step`: up over 2 % of the steps, then down to zero."""
    warm_up = min(1.0, (step + 1) / (0.02 * steps))
    return warm_up * (1 + math.cos(math.pi * step / steps)) / 2
