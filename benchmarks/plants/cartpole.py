"""The cart-pole with a lag in its force, dry friction, pivot damping and encoder steps."""

import numpy as np
from scipy.linalg import expm, solve_discrete_are

from benchmarks.plants.loop import (
    EXCESS,
    Columns,
    Figure,
    Figures,
    Law,
    Played,
    Truth,
    ahead,
    excess,
    levels,
    rk4,
    rounded,
)
from tinydpc.arrays import Array

T = 0.02
STEPS = np.array([5e-5, 2 * np.pi / 4096])  # of the readings of position and tilt


def slope(x: Array, u: float, push: float) -> Array:
    _, speed, tilt, spin, motor = x
    friction = 0.1 * speed + 0.05 * np.tanh(speed / 0.02)
    force = motor + push - friction + 0.06 * spin**2 * np.sin(tilt)
    torque, coupling = 0.06 * 9.81 * np.sin(tilt) - 5e-4 * spin, 0.06 * np.cos(tilt)
    cart, pole = np.linalg.solve([[0.75, coupling], [coupling, 0.0245]], [force, torque])
    return np.array([speed, cart, spin, pole, (u - motor) / 0.008])


def simulate(law: Law, r: Array, push: Array | float = 0.0) -> Array:
    """Rows of position, speed, tilt, force, and the readings of position and tilt."""
    x, rows, pushes = np.array([0, 0, 0.02, 0, 0]), [], push + 0 * r
    law.reset()
    for k, window in enumerate(ahead(r, 0.0)):
        y = rounded(x[[0, 2]], STEPS)
        u = float(np.clip(law.step(y, window), -10, 10))
        rows.append((*x[:3], u, *y))
        if abs(x[2]) < 1.5:  # a fallen pole stays down
            x = rk4(slope, x, T, 3, u, pushes[k])
    return np.array(rows).T


def record(rng: np.random.Generator) -> Columns:
    """In closed loop, since the plant is unstable."""
    shaken = Played(levels(rng, 3000, (-1, 1), 8), Baseline())
    force, position, tilt = simulate(shaken, levels(rng, 3000, (-0.3, 0.3), 160))[3:]
    return {"time": T * np.arange(3000.0), "position": position, "tilt": tilt, "force": force}


class Baseline(Law):
    """An LQI on the first guesses, with differenced rates and a ramp on the setpoint."""

    def reset(self) -> None:
        # Position, speed, tilt, spin, the integral of position, and the force as a held state.
        inverse, motion = np.linalg.inv([[0.7, 0.06], [0.06, 0.024]]), np.zeros((6, 6))
        motion[0, 1] = motion[2, 3] = motion[4, 0] = 1
        motion[np.ix_([1, 3], [1, 2, 5])] = inverse @ np.array([[-0.1, 0, 1], [0, 0.06 * 9.81, 0]])
        a, b = np.hsplit(expm(motion * T)[:5], [5])
        p = solve_discrete_are(a, b, np.diag([100, 1, 30, 0, 100]), [[1]])
        self.gain = np.linalg.solve(1 + b.T @ p @ b, b.T @ p @ a)[0]
        self.last: Array | None = None
        self.ramp = self.integral = 0.0

    def step(self, y: Array, r: Array) -> float:
        speed, spin = 0 * y if self.last is None else (y - self.last) / T
        self.last = y
        self.ramp += np.clip(r[0, 0] - self.ramp, -0.42 * T, 0.42 * T)
        self.integral += T * np.clip(y[0] - self.ramp, -0.05, 0.05)
        return float(-self.gain @ [y[0] - self.ramp, speed, y[1], spin, self.integral])


def score(law: Law) -> Figures:
    r = np.repeat([0, 0.2, -0.4, 0.4, 0], 250)
    steps, against = simulate(law, r), simulate(law, r, np.repeat([0, -0.8], [51, 1199]))
    loads = simulate(law, np.zeros(1600), np.repeat([0, 0.5, -0.3, 0], 400))
    runs = np.hstack([steps, against, loads])
    return {
        "tracking": np.abs(steps[0] - r).mean(),
        "load": np.abs(loads[0, 400:]).mean(),
        "excess": max(excess(runs[i], limit) for i, limit in enumerate((0.5, 0.6, 0.2))),
        "offset": np.abs(loads[0].reshape(4, 400)[:, -100:].mean(axis=1)).max(),
        "ripple": loads[3, -100:].std(),
    }


FIGURES = {
    "tracking": Figure("Mean error on setpoint steps, m"),
    "load": Figure("Mean error on load steps, m"),
    "excess": Figure(EXCESS, 0.03),
    "offset": Figure("Steady offset, m", 0.005),
    "ripple": Figure("Ripple of the force at rest, N", 0.3),
}
TRUTH = Truth(record, score, FIGURES, Baseline, "LQI")
