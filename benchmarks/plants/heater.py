"""The heater with 22 s of dead time, a lag in its sensor, and readings in steps of 0.1 K."""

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
    rounded,
)
from tinydpc.arrays import Array


def simulate(law: Law, r: Array, inlet: Array | float = 20.0, dead_time: int = 22) -> Array:
    """Rows of temperature, command, valve and the reading. A sample is a second."""
    rng, pipe, rows, inlets = np.random.default_rng(0), [0.0] * dead_time, [], inlet + 0 * r
    water = sensor = 20.0
    law.reset()
    for k, window in enumerate(ahead(r)):
        y = rounded(sensor + rng.normal(0, 0.03, 1), 0.1)
        u = float(np.clip(law.step(y, window), 0, 100))
        pipe.append(pipe[-1] + np.clip(u - pipe[-1], -2, 2))
        rows.append((water, u, pipe[-1], y[0]))
        water += -np.expm1(-1 / 60) * (inlets[k] + 0.8 * pipe.pop(0) - water)
        sensor += -np.expm1(-1 / 4) * (water - sensor)
    return np.array(rows).T


def record(rng: np.random.Generator, samples: int = 3000) -> Columns:
    valve, temperature = simulate(Played(levels(rng, samples, (15, 80), 250)), np.zeros(samples))[
        2:
    ]
    return {"time": np.arange(samples, dtype=float), "temperature": temperature, "valve": valve}


class Baseline(Law):
    """PI by the SIMC rule, with external reset and a slew limit."""

    def reset(self) -> None:
        self.integral = self.u = 0.0

    def step(self, y: Array, r: Array) -> float:
        wanted = 62 / (0.8 * 50) * (r[0, 0] - y[0]) + self.integral
        self.u = np.clip(np.clip(wanted, self.u - 2, self.u + 2), 0, 100)
        self.integral += (self.u - self.integral) / 62
        return float(self.u)


def score(law: Law) -> Figures:
    """The errors are for the logs' dead time. The rest is the worst of that and 3 s either way."""
    r = np.repeat([50.0, 70, 45, 55, 55, 55], 500)
    inlet = np.repeat([20.0, 20, 20, 20, 13, 22], 500)
    runs = np.array([simulate(law, r, inlet, dead_time) for dead_time in (22, 19, 25)])
    error = (runs[:, 0] - r).reshape(3, 6, 500)
    return {
        "tracking": np.abs(error[0, :4]).mean(),
        "load": np.abs(error[0, 4:]).mean(),
        "excess": excess(runs[:, 0], 75),
        "offset": np.abs(error[:, :, -50:].mean(axis=2)).max(),
        "ripple": runs[:, 1, -100:].std(axis=1).max(),
        "slew": np.abs(np.diff(runs[:, 1])).max(),
    }


FIGURES = {
    "tracking": Figure("Mean error on setpoint steps, K"),
    "load": Figure("Mean error on load steps, K"),
    "excess": Figure(EXCESS, 0),
    "offset": Figure("Steady offset, K", 0.1),
    "ripple": Figure("Ripple of the valve at rest, %", 1.5),
    "slew": Figure("Fastest move of the valve, %/s", 2.001),
}
TRUTH = Truth(record, score, FIGURES, Baseline, "PI")
