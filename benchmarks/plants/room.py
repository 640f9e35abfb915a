"""The room with a slow radiator, sun and occupants, and readings in steps of 0.1 K."""

import numpy as np

from benchmarks.plants.loop import (
    Columns,
    Figure,
    Figures,
    Law,
    Played,
    Truth,
    ahead,
    levels,
    rk4,
    rounded,
)
from tinydpc.arrays import Array

T, DAY = 900, 96  # seconds in a sample, and samples in a day


def slope(x: Array, heat: float, gains: float, outdoor: float) -> Array:
    air, wall, radiator = x
    into_air = radiator + gains + 0.5 * (wall - air) + 0.04 * (outdoor - air)
    into_wall = 0.5 * (air - wall) + 0.06 * (outdoor - wall)
    return np.array([into_air / 2500, into_wall / 20000, (heat - radiator) / 600])


def simulate(law: Law, days: int, rng: np.random.Generator) -> Array:
    """Rows of air temperature, its lower limit, heat, and the readings of air and outdoors."""
    hours = np.arange(days * DAY) * 24 / DAY
    fronts = np.interp(hours, 48 * np.arange(days), rng.normal(0, 3, days))
    outdoor = 3 + 5 * np.sin((hours - 9) * np.pi / 12) + fronts
    occupied = (hours % 24 >= 7) & (hours % 24 < 19)
    gains = 0.4 * np.maximum(0, np.sin((hours - 6) * np.pi / 12)) ** 2 + 0.2 * occupied
    least, x, rows = np.where(occupied, 21.0, 16.0), np.array([20.0, 18, 1]), []
    law.reset()
    for k, window in enumerate(ahead(least, outdoor)):
        y = rounded(np.array([x[0], outdoor[k]]), 0.1)
        u = float(np.clip(law.step(y, window), 0, 5))
        rows.append((x[0], least[k], u, *y))
        x = rk4(slope, x, T, 3, u, gains[k], outdoor[k])
    return np.array(rows).T


def record(rng: np.random.Generator) -> Columns:
    heat, air, outdoor = simulate(Played(levels(rng, 21 * DAY, (0, 3), 30)), 21, rng)[2:]
    return {"time": T * np.arange(21.0 * DAY), "air": air, "outdoor": outdoor, "heat": heat}


class Baseline(Law):
    """PI on the lower limit, started two hours early."""

    def reset(self) -> None:
        self.integral = 1.5

    def step(self, y: Array, r: Array) -> float:
        u = float(np.clip(1.5 * (r[:9, 0].max() + 0.1 - y[0]) + self.integral, 0, 5))
        self.integral += (u - self.integral) / 4
        return u


def score(law: Law) -> Figures:
    """Twelve days, after two in which the walls settle."""
    air, least, heat = simulate(law, 14, np.random.default_rng(5))[:3, 2 * DAY :]
    return {"kwh": heat.sum() / 4, "kelvin_hours": np.maximum(least - air, 0).sum() / 4}


FIGURES = {
    "kwh": Figure("Energy, kWh", 388),
    "kelvin_hours": Figure("Shortfall from comfort, K h", 1.5),
}
TRUTH = Truth(record, score, FIGURES, Baseline, "PI with early start")
