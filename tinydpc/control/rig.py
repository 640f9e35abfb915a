"""A simulated plant, for the ports that have no real one."""

import math

import numpy as np

from tinydpc import models
from tinydpc.arrays import Array, Tensor


class Rig:
    """A model with a noisy sensor, standing in for the real plant behind a virtual port."""

    def __init__(self, model: models.Model, x: Array, noise: Array, seed: int) -> None:
        self.model, self.x, self.noise = model, x, noise
        self._y = model.output(x, model.parameters)
        self._advance, self._rng = models.stepper(model, 1), np.random.default_rng(seed)
        self._owed = 0.0  # seconds by which a discrete model is behind

    def advance(self, u: Tensor, seconds: float) -> None:
        """Hold the input, which has already been through the driver, for some time."""
        period = self.model.problem.period
        if self.model.discrete:
            self._owed += seconds
            steps, seconds = int(self._owed / period + 0.5), period
            self._owed -= steps * period
        else:
            steps = math.ceil(seconds / (1.01 * period))
            seconds /= max(steps, 1)
        for _ in range(steps):
            now = self._advance({"x": self.x, "u": u, "seconds": seconds})
            self.x, self._y = now["x"], now["y"]

    def measure(self) -> Array:
        """The outputs, (ny, 1)."""
        return np.asarray(self._y + self.noise * self._rng.normal(size=self.noise.shape))
