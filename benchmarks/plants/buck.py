"""The averaged converter with ESR, saturation, half a period of delay and 12-bit readings."""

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

T = 2e-5
STEPS = np.array([6.6, 20, 20]) / 4096  # of the readings of voltage, current and supply


def terminal(x: Array, conductance: float) -> float:
    """The output voltage, for x = (the coil's current, the capacitor's voltage)."""
    return float((x[1] + 0.01 * x[0]) / (1 + 0.01 * conductance))


def slope(x: Array, volts: float, conductance: float) -> Array:
    current, voltage = x[0], terminal(x, conductance)
    rise = (volts - 0.06 * current - voltage) * (1 + (current / 12) ** 2) / 45e-6
    return np.array([rise, (current - conductance * voltage) / 200e-6])


def simulate(law: Law, r: Array, conductance: Array, supply: Array) -> Array:
    """Rows of voltage, current, duty, and the readings of voltage, current and supply."""
    rng, x, last, rows = np.random.default_rng(0), np.zeros(2), 0.0, []
    law.reset()
    for k, window in enumerate(ahead(r, 0.0, supply)):
        voltage = terminal(x, conductance[k])
        y = rounded(np.array([voltage, x[0], supply[k]]) + STEPS * rng.normal(0, 0.5, 3), STEPS)
        u = law.step(y, window)
        rows.append((voltage, x[0], u, *y))
        duty = float(rounded(np.clip(u, 0, 0.95), 1 / 1024))
        for share in (last, duty):
            x = rk4(slope, x, T / 2, 1, share * supply[k], conductance[k])
        last = duty
    return np.array(rows).T


def record(rng: np.random.Generator) -> Columns:
    duty, supply = levels(rng, 4300, (0.3, 0.42), 80), levels(rng, 4300, (11, 13), 400)
    run = simulate(Played(duty), 0 * duty, np.full(4300, 1 / 3), supply)[:, 300:]
    names = ("duty", "voltage", "current", "supply")
    return {"time": T * np.arange(4000.0), **dict(zip(names, run[2:], strict=True))}


class Baseline(Law):
    """A PI voltage loop around a clamped current loop, with feed-forward of the supply."""

    def reset(self) -> None:
        self.integral = 0.0

    def step(self, y: Array, r: Array) -> float:
        voltage, current, supply = y
        error = r[0, 0] - voltage
        wanted = np.clip(1.9 * error + self.integral, -3.7, 3.7)
        self.integral += 4750 * T * error * (abs(wanted) < 3.7)
        return float((voltage + 0.05 * current + 0.9 * (wanted - current)) / supply)


def score(law: Law) -> Figures:
    """Ten stretches: three setpoints, two loads, three supplies, an overload and its end."""
    r = np.repeat([5, 3.3, 5, 5, 5, 5, 5, 5, 5, 5], 500)
    conductance = np.repeat([0.2, 0.2, 0.2, 0.6, 0.05, 0.05, 0.05, 0.05, 1.0, 0.2], 500)
    supply = np.repeat([12.0, 12, 12, 12, 12, 16, 9, 12, 12, 12], 500)
    voltage, current, duty = simulate(law, r, conductance, supply)[:3].reshape(3, 10, 500)
    error = voltage - r.reshape(10, 500)
    return {
        "tracking": np.abs(error[:3]).mean(),
        "load": np.abs(error[3:5]).mean(),
        "line": np.abs(error[5:8]).mean(),
        "excess": excess(current, 4),
        "offset": np.abs(np.delete(error, 8, 0)[:, -100:].mean(axis=1)).max(),
        "ripple": duty[:, -100:].std(axis=1).max(),
        "overshoot": error[[0, 9]].max(),  # at the start, and after the overload
    }


FIGURES = {
    "tracking": Figure("Mean error on setpoint steps, V"),
    "load": Figure("Mean error on load steps, V"),
    "line": Figure("Mean error on supply steps, V"),
    "excess": Figure(EXCESS, 0.03),
    "offset": Figure("Steady offset, V", 0.005),
    "ripple": Figure("Ripple of the duty at rest", 0.01),
    "overshoot": Figure("Overshoot, V", 0.5),
}
TRUTH = Truth(record, score, FIGURES, Baseline, "cascaded PI")
