"""Experiments with the integer controller on the nonlinear model: its margins, and load steps."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from tinydpc import models, run_experiment
from tinydpc.arrays import Array, from_unit
from tinydpc.control import plants, recipe
from tinydpc.control.controller import Controller
from tinydpc.control.region import Region

GAINS = (1.1, 1.25, 1.5, 1.75, 2.0, 2.5, 3.0, 4.0)  # each is tried up and down
DELAYS = (1, 2, 3, 4, 6, 8, 12, 16, 20)  # samples, on top of the dead time
KICK = 0.15  # of half an input's span, for three samples
WINDOWS = 4  # for which the motion is watched, after one in which the loop settles
WINDOW = 3  # settling times, and the dead time
SHRINKS = 0.75  # a motion that is not yet small is dying out if it shrinks by this much a window
CHATTER = 0.05  # of an input's span: the swing that counts as small
RECOVERED = 0.1  # of the peak error


@dataclass(frozen=True)
class Margins:
    """One entry for each setpoint: the most that is borne after both a kick and a large step."""

    setpoints: Array  # (tracked, count)
    gain: Array  # the factor, up or down, on any one input; 0 if the model itself does not settle
    delay: Array  # samples


def setpoints(model: models.Model, region: Region, along: int) -> Array:
    """Points along the diagonal of the setpoints, and its corners, as columns."""
    unit = np.linspace(-1, 1, along) * np.ones((len(model.problem.tracked), 1))
    corners = np.sign(np.random.default_rng(0).normal(size=(len(unit), 8)))
    return from_unit(np.unique(np.hstack([unit, corners]), axis=1), model.problem.setpoints)


def measure(model: models.Model, region: Region, c: Controller) -> Margins:
    """Raise the gain and the delay until the motion no longer dies out."""
    problem, nu, levels = model.problem, len(region.u), setpoints(model, region, 5)
    asked = max(problem.verify.gain_margin, 1)
    factors = np.unique([*GAINS, asked, recipe.BOOST * asked])
    delays = np.unique([*DELAYS, max(needed_delay(model), 1)])
    scaled = [
        1 + np.eye(nu)[j] * (f**sign - 1) for f in factors for sign in (1, -1) for j in range(nu)
    ]
    gains = np.column_stack([*scaled, *np.ones((len(delays) + 1, nu))])
    extra = np.r_[np.zeros(len(scaled)), delays, 0]

    # A column for each of these changes, each setpoint, and a kick or a step.
    change, level, kicked = np.indices((len(extra), levels.shape[1], 2)).reshape(3, -1)
    r, middle = levels[:, level], region.y[problem.tracked]
    before = np.where(kicked, r, np.where(r > middle, *np.hsplit(problem.setpoints, 2)))
    load = plants.loads(model, region).mean(axis=1, keepdims=True).repeat(len(level), axis=1)
    _, holding, _ = model.equilibrium(r, model.parameters, region.x, region.u)
    rigs = plants.given(region, {}, model.delays[:, None] + extra[change], gains[:, change])
    rigs = replace(rigs, offset=(1 - gains[:, change]) * holding)  # it is the moves that are scaled

    window = _window(model, region)
    k = np.arange((WINDOWS + 1) * window)[:, None, None] - window
    loads = np.tile(load, (len(k), 1, 1))
    loads[window : window + 3, -nu:] += KICK * region.u_scale * kicked
    start = plants.settle(model, region, rigs, before, load)[:2]
    run = run_experiment.follow(model, region, c, rigs, start, np.where(k < 0, before, r), loads)
    dies = _dies_out(model, run.y, run.u, r, window)
    calm = np.asarray(dies.reshape(len(extra), -1, 2).all(axis=2))

    def borne(values: Array, passes: NDArray[np.bool_], least: float) -> Array:
        return np.asarray(calm[-1] * np.r_[least, values][passes.cumprod(axis=0).sum(axis=0)])

    by_gain = np.asarray(calm[: len(scaled)].reshape(len(factors), 2 * nu, -1).all(axis=1))
    return Margins(levels, borne(factors, by_gain, 1), borne(delays, calm[len(scaled) : -1], 0))


def needed_delay(model: models.Model) -> int:
    """The delay margin that is asked for, and the possible error of the dead time."""
    return model.problem.verify.delay_margin + int(plants.delay_errors(model).max())


def _window(model: models.Model, region: Region) -> int:
    return int(WINDOW * (max(region.settling, 20) + model.delays.max()))


def _dies_out(model: models.Model, y: Array, u: Array, r: Array, window: int) -> NDArray[np.bool_]:
    """Whether each column's errors and input moves are small by its last window, or shrinking."""
    problem = model.problem
    error, u = (
        a[-3 * window :].reshape(3, window, *a.shape[1:]) for a in (y[:, problem.tracked] - r, u)
    )
    free = ~np.isin(problem.tracked, problem.regulated)[:, None]
    size = np.where(free, np.ptp(error, axis=1) / 2, np.abs(error).max(axis=1))
    size /= problem.verify.offset / 2 * np.diff(problem.setpoints)
    swing = np.ptp(u, axis=1) / 2 / (CHATTER * np.diff(problem.input_limits))
    first, second, last = np.hstack([size, swing]).max(axis=1)
    return np.asarray((last <= 1) | (last < SHRINKS * second) & (second < SHRINKS * first))


@dataclass(frozen=True)
class LoadStep:
    name: str
    size: float
    output: str  # the one that is upset most
    peak: float  # its largest error
    recovery: float | None  # seconds until the error stays within a tenth of that

    def __str__(self) -> str:
        back = "does not recover" if self.recovery is None else f"recovers in {self.recovery:.3g} s"
        moves = f"{self.output} moves by {self.peak:.3g}"
        return f"when {self.name} steps by {self.size:.3g}, {moves} and {back}"


def load_steps(model: models.Model, region: Region, c: Controller) -> list[LoadStep]:
    """In the middle of the setpoints, each load steps across the middle half of its range.

    The loads are the disturbances or, if there are none, a load on each input.
    """
    problem, window = model.problem, _window(model, region)
    names = list(problem.disturbances) or [f"a load on {name}" for name in problem.inputs]
    spans = plants.loads(model, region)
    spans[-len(region.u) :] = 2 * recipe.LOAD * region.u_scale * [-1, 1]
    k = np.arange(5 * window)[:, None, None] - 2 * window
    loads = from_unit(np.where(k < 0, -0.5, 0.5) * np.eye(len(spans), len(names)), spans)
    r = np.tile(region.y[problem.tracked], (len(k), 1, len(names)))
    rigs = plants.given(region, {}, np.tile(model.delays[:, None], len(names)))
    start = plants.settle(model, region, rigs, r[0], loads[0])[:2]
    y = run_experiment.follow(model, region, c, rigs, start, r, loads).y[2 * window - 1 :]
    errors, found = np.abs(y - y[0])[1:, problem.tracked], []
    for i, name in enumerate(names):
        j = int((errors[:, :, i] / np.diff(problem.setpoints).T).max(axis=0).argmax())
        error, output = errors[:, j, i], list(problem.outputs)[problem.tracked[j]]
        small = max(RECOVERED * error.max(), region.noise[problem.tracked[j], 0])
        last = np.flatnonzero(error > small).max(initial=-1) + 1
        seconds = last * c.period if last < len(error) else None
        found.append(LoadStep(name, np.ptp(spans[i]) / 2, output, error.max(), seconds))
    return found


def holds_heavy_load(model: models.Model, region: Region, c: Controller) -> bool:
    """Whether it settles after a step across the setpoints, with and against a heavy load."""
    problem, window, nu = model.problem, _window(model, region), len(region.u)
    k = np.arange((WINDOWS + 2) * window)[:, None, None] / window
    r = from_unit(np.where(k < 2, -1, 1) * np.array([1, 1, -1, -1]), problem.setpoints)
    loads = np.tile(plants.loads(model, region).mean(axis=1, keepdims=True), (len(k), 1, 4))
    loads[:, -nu:] = np.minimum(k, 1) * plants.heavy_load(model, region) * [1, -1, 1, -1]
    rigs = plants.given(region, {}, np.tile(model.delays[:, None], 4))
    start = plants.settle(model, region, rigs, r[0], loads[0])[:2]
    run = run_experiment.follow(model, region, c, rigs, start, r, loads)
    return bool(_dies_out(model, run.y, run.u, r[-1], window).all())
