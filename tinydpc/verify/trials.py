"""The integer controller on random plants, with random references, loads and holds."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tinydpc import dpc, models, run_experiment
from tinydpc.arrays import Array
from tinydpc.control import additions, plants, scenarios
from tinydpc.control.controller import Controller
from tinydpc.control.episodes import Episodes
from tinydpc.control.recipe import BUSY
from tinydpc.control.region import Region
from tinydpc.logs.runs import Run
from tinydpc.problem.settings import Verify

PATIENCE = 30  # settling times after the busy rollouts, at most, in which every run must settle
SPARE = 0.2  # a setpoint counts as reachable if it leaves this share of the way to each limit
SIGMAS = 2  # of a sensor's noise, by which a settled output may move as well


@dataclass(frozen=True)
class Incident:
    """The worst moment of one kind in any run, and the samples around it."""

    severity: float
    text: str
    began: float  # seconds from the run's start to the first of these samples
    run: Run


@dataclass(frozen=True)
class Trials:
    """One entry for each run. Errors are shares of the span of the setpoints."""

    kept: NDArray[np.bool_]  # stayed within the limits that count
    excused: NDArray[np.bool_]  # kept those, but passed a limit where no input could prevent it
    lost: NDArray[np.bool_]  # ran away
    offset: Array  # the last mean error, or zero if the last setpoint cannot be reached
    moving: NDArray[np.bool_]  # had not come to rest by the end
    cost: float  # the mean of the plant file's own
    nearest: Incident | None  # to a limit, or furthest past one
    restless: Incident  # the first to run away, or else the furthest from settled at the end


@np.errstate(all="ignore")
def run(model: models.Model, region: Region, c: Controller, rng: np.random.Generator) -> Trials:
    problem, runs = model.problem, _runs(model.problem.verify)
    episodes = Episodes(model, region, c, runs, rng, training=False)
    policy, length = run_experiment.Shipped(c, runs), episodes.length
    unit, (low, high) = plants.clearance(model, region), np.hsplit(problem.state_limits, 2)
    broken, passed, lost = np.zeros((3, runs), bool)
    recent: list[tuple[Array, ...]] = []  # the last two rollouts
    nearest, runaway, costs, allowed = None, None, [], problem.verify.offset

    def incident(severity: float, what: str, i: int, k: int) -> Incident:
        r, y, u, x = (np.concatenate(each)[..., i] for each in zip(*recent, strict=True))
        end = (part + 1) * length
        text = f"{what}, {(end - length + k + 1) * c.period:.4g} s into a run"
        plant = _describe(model, scenario, i, k)
        began = (end - len(r)) * c.period
        return Incident(severity, f"{text}, {plant}", began, Run(r, y, u, x, 0 * r))

    for part in range(BUSY + 3 + PATIENCE * region.settling // length):
        scenario = episodes.draw(still=part >= BUSY)
        now = dpc.rollout(model, region, c, scenario, policy)
        episodes.advance(now.end)
        policy.seen.clear()
        recent = [*recent[-1:], (scenario.r[:, problem.tracked], now.y, now.u, now.x)]
        costs += [np.mean(additions.own_cost(model, now, scenario))] * (part < BUSY)
        away = scenarios.ran_away(region, now.x).any(axis=1)
        if away.any() and not runaway:
            k, i = map(int, np.argwhere(away)[0])
            runaway = incident(np.inf, "the plant had run away", i, k)
        lost |= away.any(axis=0)
        passed |= ((now.x < low) | (now.x > high)).any(axis=(0, 1))
        beyond = np.fmax(scenario.low - now.x, now.x - scenario.high) / unit
        beyond = np.where((scenario.counts == 1) & ~np.isnan(beyond), beyond, -np.inf)
        broken |= (beyond > 0).any(axis=(0, 1))
        if beyond.max() > (nearest.severity if nearest else -np.inf):
            k, j, i = map(int, np.unravel_index(beyond.argmax(), beyond.shape))
            value, name = now.x[k, j, i], list(problem.states)[j]
            limit = min(problem.state_limits[j], key=lambda limit: abs(limit - value))
            side = "past" if beyond.max() > 0 else "from"
            what = f"{name} was {value:.4g}, {abs(value - limit):.3g} {side} its limit of {limit:g}"
            nearest = incident(beyond.max(), what, i, k)

        if part == BUSY + 1:  # by now the preview holds nothing new
            last = scenario.r[-1, problem.tracked], episodes.loads()
            reachable = plants.settle(model, region, scenario.plants, *last, SPARE)[2]
        if part > BUSY:
            error = np.nan_to_num((now.y - scenario.r) / (2 * region.y_scale), nan=1e3)
            offset = reachable * abs(error.mean(axis=0))[problem.regulated].max(axis=0, initial=0)
            swing = error.std(axis=0) - SIGMAS * region.noise / (2 * region.y_scale)
            swing = swing[problem.tracked].max(axis=0)
            settled = np.all(lost | (np.maximum(offset, swing) <= allowed / 2))
            if settled and episodes.now.hold.max() <= -length:
                break

    worst = np.maximum(offset, swing)
    i = int(worst.argmax())
    what = f"the last error was {offset[i]:.2%} of the span, with a swing of {max(swing[i], 0):.2%}"
    restless = runaway or incident(worst[i], what, i, length - 1)
    kept, moving, cost = ~broken & ~lost, (swing > allowed) & ~lost, float(np.mean(costs))
    return Trials(kept, kept & passed, lost, offset, moving, cost, nearest, restless)


def _runs(criteria: Verify) -> int:
    """As many as are asked for; or more, if even a perfect result could not meet the criterion."""
    if not (0 < criteria.limits_kept <= 0.9999 and criteria.confidence < 1):
        return criteria.runs
    needed = np.log(1 - criteria.confidence) / np.log(criteria.limits_kept)
    return max(criteria.runs, int(needed) + 1)


def _describe(model: models.Model, scenario: scenarios.Scenario, i: int, k: int) -> str:
    """Plant i at sample k, in words."""
    rigs, problem, loads = scenario.plants, model.problem, scenario.loads[k, :, i]
    factors = {name: a[i] / model.parameters[name] for name, a in rigs.parameters.items()}
    parts = [f"{name} x{factor:.2f}" for name, factor in factors.items() if abs(factor - 1) > 0.005]
    parts += [f"{name} = {loads[j]:.3g}" for j, name in enumerate(problem.disturbances)]
    for j, name in enumerate(problem.inputs):
        gain, load = rigs.lag[:, j, i].sum(), loads[j - len(problem.inputs)]
        seconds = plants.delays(rigs)[j, i] * problem.period
        parts.append(f"{name} acting x{gain:.2f}, offset by {load:+.2g} and {seconds:.3g} s late")
    return "on a plant with " + ", ".join(parts)
