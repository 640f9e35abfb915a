"""AdamW in each matrix's own axes: SOAP (Vyas et al., 2024). It needs about half the steps.

The axes of a weight matrix are the eigenvectors of the running means of G G' and G' G, where G is
its gradient. Along them the gradient's entries are nearly independent, as Adam assumes.
"""

from collections.abc import Mapping

import numpy as np

from tinydpc.arrays import Array
from tinydpc.autodiff.adamw import BETA2, AdamW

REFRESH = 10  # steps between updates of the axes


class Soap(AdamW):
    """Every weight is a matrix. Adam's two moments are kept in the turned axes."""

    def __init__(self, weights: Mapping[str, Array], decay: float, clip: float) -> None:
        super().__init__(weights, decay, clip)
        self.axes = [[np.eye(n) for n in w.shape] for w in weights.values()]
        self.moments = [[np.zeros((n, n)) for n in w.shape] for w in weights.values()]

    def direction(self, g: Array) -> Array:
        each = self.parts(g), self.parts(self.m), self.parts(self.v), self.axes, self.moments
        for part, m, v, axes, (rows, columns) in zip(*each, strict=True):
            rows += (1 - BETA2) * (part @ part.T - rows)
            columns += (1 - BETA2) * (part.T @ part - columns)
            if self.steps % REFRESH == 0:
                new = [np.linalg.eigh(moment)[1] for moment in (rows, columns)]
                left, right = new[0].T @ axes[0], axes[1].T @ new[1]
                m[:], v[:], axes[:] = left @ m @ right, left**2 @ v @ right**2, new
            part[:] = axes[0].T @ part @ axes[1]
        turned = super().direction(g)
        for part, (left, right) in zip(self.parts(turned), self.axes, strict=True):
            part[:] = left @ part @ right.T
        return turned
