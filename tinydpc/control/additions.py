"""What the default recipe adds to the paper's loss, and the multipliers that training adjusts."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import cast

import numpy as np

from tinydpc import models
from tinydpc.arrays import Array, Scale, Tensor, total
from tinydpc.control import plants, recipe, scenarios
from tinydpc.control.region import Region
from tinydpc.control.scenarios import Scenario, Trajectory


@dataclass
class Emphasis:
    """Multipliers on parts of the loss, so that users need state only the criteria."""

    limits: Array  # (nx, 1): on each state's penalty
    margins: Array  # on the plants that are there for margin
    settling: Array  # on the error and the input's moves, where the loop should be at rest
    aim: float = recipe.BROKEN  # the share of the broken runs that verification allows

    @staticmethod
    def none(states: int) -> "Emphasis":
        return Emphasis(np.ones((states, 1)), np.ones(()), np.ones(()))

    def follow(self, model: models.Model, x: Array, scenario: Scenario) -> None:
        """Raise a state's multiplier while too many runs break its limits, and else lower it.

        A run is a rollout from a reset and the later ones, as in verification.
        """
        if model.problem.loss.knee and scenario.judged is not None:
            broken = ((x < scenario.low) | (x > scenario.high)).any(axis=0) & (scenario.counts == 1)
            reset = scenario.start.reset
            starts, later = (
                max(int(np.sum(scenario.judged & each)), 1) for each in (reset, ~reset)
            )
            share = np.where(reset, 1 / starts, (recipe.BUSY - 1) / later)
            allowed = self.aim * max(1 - model.problem.verify.limits_kept, 1e-3)
            error = np.minimum(broken @ share[:, None] / allowed - 1, recipe.PENALTY_JUMP)
            least, most = np.multiply(recipe.PENALTY_RANGE, recipe.BROKEN / self.aim)
            self.limits = np.clip(self.limits * np.exp(recipe.PENALTY_RATE * error), least, most)

    def stress(self, missed: Collection[str]) -> None:
        """Answer the checks of a verdict that were missed."""
        if "limits kept" in missed:
            self.aim /= recipe.LIMIT_STRESS
            self.limits *= recipe.LIMIT_STRESS
        if {"gain margin", "delay margin", "poles", "heavy load", "settling"} & set(missed):
            self.margins *= recipe.STRESS
        if {"steady offset", "poles", "settling"} & set(missed):
            self.settling *= recipe.STRESS


def cost(
    model: models.Model, region: Region, run: Trajectory, scenario: Scenario, emphasis: Emphasis
) -> Tensor:
    """The terms that the paper lacks, for a sample of each rollout, (batch,)."""
    problem, q = model.problem, model.problem.loss
    _, y_unit, u_unit = scenarios.units(model, region)
    q_r = np.array([[y.weight * bool(y.setpoints)] for y in problem.outputs.values()])
    held = 0.0 if scenario.held is None else scenario.held
    error, du = (run.y - scenario.r) / y_unit, run.du / u_unit
    e = error * (1 - held)
    short = np.sign(np.sum(held * error, axis=0)) * e  # positive on the side where it was held
    # With nothing to track, chatter is all that a plant for margin pays, and must not rule the law.
    for_margin = recipe.FOR_MARGIN if problem.regulated else recipe.PACE
    at_rest = emphasis.settling * _either(scenario, 1.0, for_margin)
    stage = (
        total(q.absolute * q_r, np.abs(e)) * (recipe.MOVING + at_rest * scenario.steady)  # offset
        + total(q.settling, du**2) * (at_rest * scenario.quiet)  # chatter
        + total(
            q.release * q_r * (scenario.held is not None), np.maximum(-short, recipe.SHORT * short)
        )
        + own_cost(model, run, scenario) * _either(scenario, 1 / _own_scale(model, region), 0.0)
    )
    return cast(Tensor, np.mean(np.broadcast_to(stage, scenario.r.shape[::2]), axis=0))


def _either(scenario: Scenario, usual: Scale, for_margin: Scale) -> Scale:
    return usual if scenario.judged is None else np.where(scenario.judged, usual, for_margin)


def own_cost(model: models.Model, run: Trajectory, scenario: Scenario) -> Tensor:
    """The plant file's cost(x, u, r, p), (time, batch), if it has one."""
    if not model.cost:
        return np.zeros(())
    ps = (
        plants.values(model, scenario.plants, scenario.loads[k]) for k in range(scenario.r.shape[0])
    )
    return np.concatenate(
        [model.cost(run.x[k], run.u[k], scenario.r[k], p) for k, p in enumerate(ps)]
    )


def _own_scale(model: models.Model, region: Region) -> float:
    """If nothing is tracked, the user's cost has no scale to share, so it counts in its own."""
    if model.problem.regulated or not (model.cost and model.problem.loss.scaled):
        return 1.0
    usual = model.cost(region.steady_x, region.steady_u, region.steady_y, model.parameters)
    return float(np.abs(usual).mean() / recipe.OWN_COST) or 1.0


def balance(
    model: models.Model,
    paper: Tensor,
    added: Tensor,
    penalties: Tensor,
    scenario: Scenario,
    emphasis: Emphasis,
) -> Tensor:
    """Each rollout's part in the loss, (batch,), from its two costs and its states' penalties.

    Above a knee a cost counts logarithmically, so that a few hard rollouts do not drown the rest.
    The penalties have a knee of their own, or they would be muted in just the runs that need them.
    """
    knee = model.problem.loss.knee
    if not knee:
        return cast(Tensor, paper + added + np.sum(penalties, axis=0))
    weight = 1.0 if scenario.held is None else np.where(scenario.held[0][0], recipe.FOR_HOLDS, 1.0)
    weight = weight * _either(scenario, 1.0, emphasis.margins)
    cost = _either(scenario, 1.0, recipe.PACE) * paper + added
    limits = np.sum(
        emphasis.limits * _compress(scenario.counts * penalties, recipe.LIMIT_KNEE), axis=0
    )
    return cast(Tensor, weight * _compress(cost, knee) + limits)


def _compress(cost: Tensor, knee: float) -> Tensor:
    return cast(Tensor, knee * np.log1p(np.maximum(cost, 0) / knee) + np.minimum(cost, 0))
