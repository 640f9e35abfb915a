"""The servo with an amplifier's lag, dry friction, encoder steps and 10-bit PWM."""

from collections.abc import Callable

import numpy as np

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

T = 0.001
Override = Callable[[int, Array, float], float]  # from k, y and u, the input that is applied


def slope(x: Array, volts: float, load: float, free: bool) -> Array:
    _, speed, current, supply = x
    torque = 0.0365 * current - 2e-6 * speed - 0.003 * np.tanh(speed / 0.5) - load
    rise = (supply - 3.1 * current - 0.0365 * speed) / 2.51e-3
    return np.array([speed, free * torque / 4e-5, rise, (volts - supply) / 3e-4])


def simulate(
    law: Law,
    r: Array,
    load: Array | float = 0.0,
    jammed: range = range(0),
    override: Override = lambda k, y, u: u,
) -> Array:
    """Rows of angle, current, volts and the reading."""
    x, rows, loads = np.zeros(4), [], load + 0 * r
    law.reset()
    for k, window in enumerate(ahead(r)):
        y = rounded(x[:1], 2 * np.pi / 2000)
        asked = law.step(y, window)
        if (u := override(k, y, asked)) != asked:
            law.applied(u)
        rows.append((x[0], x[2], u, y[0]))
        volts, free = float(rounded(np.clip(u, -24, 24), 24 / 512)), k not in jammed
        x = rk4(slope, x * (1, free, 1, 1), T, 4, volts, loads[k], free)
    return np.array(rows).T


def record(rng: np.random.Generator) -> Columns:
    """In open loop, so the angle wanders far from the setpoints."""
    volts, angle = simulate(Played(levels(rng, 4000, (-8, 8), 80)), np.zeros(4000))[2:]
    return {"time": T * np.arange(4000.0), "angle": angle, "volts": volts}


class Baseline(Law):
    """A cascade: position, then PI speed, then a clamped current demand turned into volts."""

    def reset(self) -> None:
        self.last = self.speed = self.integral = self.current = 0.0

    def step(self, y: Array, r: Array) -> float:
        self.speed += 0.6 * ((y[0] - self.last) / T - self.speed)
        self.last, error = y[0], r[0, 0] - y[0]
        lack = np.sign(error) * min(45 * abs(error), np.sqrt(3200 * abs(error))) - self.speed
        self.current = np.clip(0.2 * lack + self.integral, -2.8, 2.8)
        self.integral += 7 * T * lack * (abs(self.current) < 2.8)
        return float(2.96 * self.current + 0.0365 * self.speed)

    def applied(self, u: float) -> None:
        self.integral += 0.05 * ((u - 0.0365 * self.speed) / 2.96 - self.current)


def handed_over(law: Law) -> Array:
    """The angle after an operator has held a load by hand for a second, and then let go."""
    hand = Baseline()
    hand.reset()

    def manual(k: int, y: Array, u: float) -> float:
        return hand.step(y, np.zeros((1, 1))) if k < 1000 else u

    return simulate(law, np.zeros(1400), np.repeat([0, 0.03], [51, 1349]), override=manual)[
        0, 1000:
    ]


def score(law: Law) -> Figures:
    """The hard moves are under the full load either way, through a jam, and on a weak supply."""
    r, move = np.repeat([0, 1, -2, 3, 2.9, 0], 400), np.repeat([0.0, 3.0], [300, 900])
    steps = simulate(law, r)
    loads = simulate(law, np.zeros(2000), np.repeat([0, 0.03, -0.02, 0.0], 500))
    hard = [simulate(law, move, np.repeat([0, load], [51, 1149])) for load in (0.06, -0.06)]
    hard.append(simulate(law, move, jammed=range(300, 500)))
    hard.append(simulate(law, move, override=lambda k, y, u: float(np.clip(u, -3, 3))))
    return {
        "tracking": np.abs(steps[0] - r).mean(),
        "load": np.abs(loads[0]).mean(),
        "excess": max(excess(run[1], 3) for run in (steps, loads, *hard)),
        "offset": max(abs(run[0, -100:].mean() - 3) for run in hard),
        "ripple": loads[2, -100:].std(),
        "overshoot": max(run[0].max() - 3 for run in hard),
        "bump": np.abs(handed_over(law)).max(),
    }


FIGURES = {
    "tracking": Figure("Mean error on setpoint steps, rad"),
    "load": Figure("Mean error on load steps, rad"),
    "excess": Figure(EXCESS, 0.03),
    "offset": Figure("Steady offset, rad", 0.01),
    "ripple": Figure("Ripple of the input at rest, V", 0.5),
    "overshoot": Figure("Overshoot on hard moves, rad", 2.0),
    "bump": Figure("Bump at a hand-over, rad", 0.02),
}
TRUTH = Truth(record, score, FIGURES, Baseline, "cascaded PI")
