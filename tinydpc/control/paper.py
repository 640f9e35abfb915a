"""The paper's design: u = net(y, first difference of y, integrator, R), and its data set."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from tinydpc import models
from tinydpc.arrays import Array, Tensor, from_unit, leaves, to_unit
from tinydpc.autodiff import mlp
from tinydpc.control import design, lq, plants, recipe, scenarios
from tinydpc.control.controller import Controller
from tinydpc.control.region import Region, readings
from tinydpc.control.scenarios import Scenario, State, Trajectory
from tinydpc.problem import Problem

ZOOM = 3.0  # a feature's range is this many times its usual size


def build(model: models.Model, region: Region, rng: np.random.Generator) -> design.Design:
    """The filter state is y[k-1] and the integrator."""
    problem, settings = model.problem, model.problem.controller
    shared, tracked, outputs = design.ranges(problem, region, 2), problem.tracked, len(region.y)
    ny, nu, half_range = len(shared["y_range"]), len(region.u), np.diff(shared["y_range"]) / 2
    s, _, y, window, one, _ = design.signals(problem, ny + len(tracked), queue=1)
    gain = (settings.integrator_gain or problem.period) / settings.integrator_limit
    integrator = s[ny:] + gain * (half_range * (y - window[0]))[tracked]
    fastest = ZOOM * np.abs(region.c @ (region.a - np.eye(len(region.a)))) @ region.x_scale
    difference = (half_range * (y - s[:ny]))[:outputs] / fastest
    features = np.vstack([y, difference, s[ny:], *window[:, tracked], one])[:, :-nu]

    u_mid = to_unit(region.u, problem.input_limits)
    start = np.vstack([np.eye(ny, ny + 1), np.zeros((len(tracked) + nu, ny + 1))])
    start[-nu:, -1:] = u_mid
    layers = mlp.initialise([len(features) - 1, *settings.hidden, nu], rng)
    layers[-1] = (recipe.LAST_LAYER * layers[-1][0], u_mid)

    def controller(w: Mapping[str, Tensor]) -> Controller:
        (first, bias), *later = mlp.layers_of(w)
        return Controller(
            **shared,
            queue=1,
            start=start,
            predict=np.zeros((ny, len(s))),
            gate=np.full((ny, 1), 2.0),
            features=features,
            errors=len(features) - 1,
            gains=np.zeros((nu, len(features))),
            layers=((ZOOM * first, bias), *later),
            thresholds=(),
            guards=(),
            update=np.vstack([y, integrator]),
        )

    return design.Design(mlp.named(layers), controller)


def ending(
    model: models.Model, region: Region, run: Trajectory, r: Tensor
) -> tuple[Tensor, Tensor]:
    """The input that holds each r, and the cost of all the samples beyond the horizon.

    Both come from the LQ problem with the loss's weights. A horizon that is much shorter than the
    plant's motion needs them.
    """
    problem, q, (nx, nu) = model.problem, model.problem.loss, region.b.shape
    c, settings = region.c[problem.tracked], problem.controller
    steady = lq.rest(region.a, region.b, c)[:, nx:] @ np.eye(len(region.y))[problem.tracked]
    state, integral, u = np.split(np.eye(nx + len(c) + nu), [nx, nx + len(c)])
    gain = settings.integrator_gain or problem.period
    motion = np.vstack([region.a @ state + region.b @ u, integral + gain * c @ state])
    weights = [y.weight for y in problem.outputs.values() if y.setpoints]
    weights += [each.weight for each in problem.states.values()]
    weights += [q.integrator] * len(c) + [q.input] * nu
    cost: Array = np.sqrt(weights)[:, None] * np.vstack([c @ state, state, integral, u])
    p = lq.cost_to_go(motion[:, :-nu], motion[:, -nu:], cost[:, :-nu], cost[:, -nu:])

    summed = settings.integrator_limit * run.s[-1][-len(c) :]
    end = np.concatenate([run.x[-1] - region.x - steady[:nx] @ (r[-1] - region.y), summed])
    holding = np.stack([region.u + steady[nx:] @ (r[k] - region.y) for k in range(r.shape[0])])
    return holding, np.sum(end * (p @ end), axis=0)


def integrator_weights(problem: Problem, states: int) -> Array:
    """On the square of each filter state, (states, 1). The integrators are the last of them."""
    weight = (
        (problem.controller.form == "paper")
        * problem.loss.integrator
        * problem.controller.integrator_limit**2
    )
    return np.asarray(weight * (np.arange(states)[:, None] >= states - len(problem.tracked)))


class Samples:
    """The paper's data set: one fixed batch of uniformly drawn states and references."""

    rollouts = 1

    def __init__(
        self,
        model: models.Model,
        region: Region,
        c: Controller,
        batch: int,
        rng: np.random.Generator,
    ) -> None:
        problem, length = model.problem, scenarios.horizon(model, region)
        around = np.hstack([region.x - region.x_scale, region.x + region.x_scale])
        given = [state.range for state in problem.states.values()]
        spans = np.array([span or row for span, row in zip(given, around, strict=True)])
        x = model.bound(from_unit(rng.uniform(-1, 1, (len(spans), batch)), spans))
        # Half of the references step once, at any time that the rollout or its preview can see.
        before, after = rng.uniform(-1, 1, (2, len(problem.tracked), batch))
        k = np.arange(length + c.preview + 1)[:, None, None]
        r = from_unit(
            np.where(k < rng.integers(1, 2 * len(k), batch), before, after), problem.setpoints
        )
        s = rng.uniform(-1, 1, (len(c.update), batch))
        rigs, spans = plants.draw(model, region, np.zeros(batch), rng), plants.loads(model, region)
        load, u = (
            from_unit(rng.uniform(-1, 1, (len(spans), batch)), spans),
            np.tile(region.u, batch),
        )
        start = scenarios.at_rest(model, c, rigs, x, u, load)
        # The paper's filter holds the last reading, a step back in time, and the integrator.
        p = plants.values(model, rigs, load)
        s[: len(c.y_range)] = to_unit(readings(model, 2 * x - model.step(x, u, p), p), c.y_range)
        reset = np.full(batch, problem.controller.form != "paper")
        start = replace(start, memory=replace(start.memory, s=s), reset=reset)
        self.scenario = scenarios.build(
            model, region, c, rigs, start, r, np.tile(load, (len(r), 1, 1)), rng
        )
        self.scenario = replace(self.scenario, joined=k[:length, 0] > 0)
        for array in leaves(self.scenario).values():  # read-only: a program copies it only once
            array.setflags(write=False)

    def draw(self) -> Scenario:
        return self.scenario

    def advance(self, end: State) -> None:
        """Every rollout starts from the same samples."""
