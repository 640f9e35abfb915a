"""A simulated plant, for the ports that have no real one."""

import math
from collections import deque

import numpy as np

from tinydpc import models
from tinydpc.arrays import Array, Scale


class Rig:
    """A model with a noisy sensor, which can be advanced by any time, as an emulator needs."""

    def __init__(self, model: models.Model, x: Array, noise: Array, seed: int) -> None:
        self.model, self.x, self.noise, self.rng = model, x, noise, np.random.default_rng(seed)
        self._y, self._step = model.output(x, model.parameters), models.stepper(model, 1)
        # The inputs on their way through the dead time, each with the seconds that it lasts.
        late = float(model.delays.max()) * model.problem.period
        self._coming: deque[tuple[Scale, float]] = deque(
            [(model.problem.safe_input[:, None], late)]
        )
        self._owed = 0.0  # seconds by which a discrete model is behind

    def advance(self, u: Scale, seconds: float) -> None:
        """Send an input, which has already been through the driver, for some time."""
        self._coming.append((u, seconds))
        while seconds > 1e-12:
            u, lasts = self._coming.popleft()
            if lasts > seconds:
                self._coming.appendleft((u, lasts - seconds))
            self._hold(u, min(lasts, seconds))
            seconds -= lasts

    def _hold(self, u: Scale, seconds: float) -> None:
        period = self.model.problem.period
        if self.model.discrete:
            self._owed += seconds
            steps, seconds = int(self._owed / period + 0.5), period
            self._owed -= steps * period
        else:
            steps = math.ceil(seconds / (1.01 * period))
            seconds /= max(steps, 1)
        for _ in range(steps):
            now = self._step({"x": self.x, "u": u, "seconds": seconds})
            self.x, self._y = now["x"], now["y"]

    def measure(self) -> Array:
        """The outputs, (ny, 1)."""
        return np.asarray(self._y + self.noise * self.rng.normal(size=self.noise.shape))
