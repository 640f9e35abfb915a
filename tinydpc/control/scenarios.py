"""What a rollout is given: the plants, their state, and the signals that drive them.

Signals are (time, feature, batch), and one column of the batch is one plant.
"""

from dataclasses import dataclass

import numpy as np

from tinydpc import models
from tinydpc.arrays import Array, Scale, Tensor
from tinydpc.control import controller, plants, recipe
from tinydpc.control.controller import Controller, Memory
from tinydpc.control.plants import Plants
from tinydpc.control.region import Region, readings


@dataclass(frozen=True)
class State:
    """The closed loop between two rollouts."""

    x: Tensor
    past: Tensor  # (delay, nu, batch): the commands u[k-1], u[k-2], ...
    mean: Tensor  # the slow mean of the input
    memory: Memory
    reset: Tensor  # the columns whose controller starts afresh


@dataclass(frozen=True)
class Scenario:
    plants: Plants
    start: State
    r: Tensor  # r[1], ..., r[N], for every output
    windows: Tensor  # the scaled references and forecasts, as the controller sees them at k
    loads: Tensor  # the disturbances, then the load on each input
    noise: Tensor  # on the readings
    low: Tensor  # the limits on x[1], ..., x[N]
    high: Tensor
    counts: Scale = 1.0  # (nx, batch): the weight of each state's limits; they are judged at 1
    held: Tensor | None = None  # (time, 1, batch): when a hand or a jam holds the plant
    judged: Tensor | None = None  # (batch,): the plants that are not just there for margin
    joined: Scale = 1.0  # (time, batch): when there is a last input to move from
    steady: Scale = 0.0  # (time, batch): when the error should have gone
    quiet: Scale = 0.0  # (time, batch): when the input should be still as well


@dataclass(frozen=True)
class Trajectory:
    x: Tensor  # x[1], ..., x[N]
    y: Tensor  # the same samples, without noise
    s: Tensor  # the controller's filter state
    u: Tensor  # u[0], ..., u[N-1]
    du: Tensor  # u[k] - u[k-1]
    demand: Tensor  # u before any clip, scaled to [-1, 1]
    end: State


def units(model: models.Model, region: Region) -> tuple[Scale, Scale, Scale]:
    """What counts as 1 of x, y and u in the loss."""
    scales = region.x_scale, region.y_scale, region.u_scale
    return scales if model.problem.loss.scaled else (1.0, 1.0, 1.0)


def soft_limits(
    model: models.Model, region: Region, scenario: Scenario
) -> tuple[Tensor, Tensor, Scale]:
    """Where the state penalty starts, and what counts as 1 of it.

    Each limit moves inwards by `margin` of its distance from the equilibria; more after a reset.
    """
    q, room = model.problem.loss, plants.room(model, region)
    share = q.margin * (1 + (recipe.AFTER_RESET - 1) * scenario.start.reset) if q.margin else 0.0
    unit = np.minimum(region.x_scale, plants.clearance(model, region)) if q.scaled else 1.0
    return scenario.low + share * room[:, :1], scenario.high - share * room[:, 1:], unit


def horizon(model: models.Model, region: Region) -> int:
    """Samples in a rollout: by default the preview, twice the delay, and the time to settle.

    A step takes longer where a moderate controller would take a state past its limits.
    """
    problem = model.problem
    slower = max(np.max(region.x_scale / plants.clearance(model, region)), 1)
    settling = np.clip(1.15 * region.settling * np.sqrt(slower), *recipe.HORIZON)
    return problem.train.horizon or round(
        problem.controller.preview + 2 * model.delays.max() + settling
    )


def farthest(region: Region) -> Array:
    """How far from the operating point a state may go before a rollout stops it."""
    return np.asarray(recipe.RUNAWAY * region.x_scale + 2 * np.abs(region.rest - region.x))


def ran_away(region: Region, x: Array, share: float = 0.99) -> Tensor:
    """Which entries of x have gone that `share` of the way, or are not numbers."""
    return ~(np.abs(x - region.x) < share * farthest(region))


def at_rest(
    model: models.Model, c: Controller, rigs: Plants, x: Array, u: Array, load: Array
) -> State:
    """Loops that have stood at (x, u) for long."""
    y = readings(model, x, plants.values(model, rigs, load))
    past = np.tile(u, (max(*rigs.taps, 1), 1, 1))
    return State(x, past, u, controller.steady_memory(c, y, u), np.zeros(x.shape[1], bool))


def first_input(model: models.Model, region: Region) -> Array:
    """The input before a run: the safe one, unless runs start from the operating point."""
    return region.u if np.all(region.rest == region.x) else model.problem.safe_input[:, None]


def build(
    model: models.Model,
    region: Region,
    c: Controller,
    rigs: Plants,
    start: State,
    r: Array,
    loads: Array,
    rng: np.random.Generator | None,
    announced: Tensor | bool = True,
) -> Scenario:
    """From the setpoints and loads at k = 0, ..., N + preview. With no `rng` there is no noise.

    A column that is not `announced` sees its present reference all along its preview.
    """
    problem, length, ny = model.problem, len(r) - c.preview - 1, len(region.y)
    measured = [i for i, d in enumerate(problem.disturbances.values()) if d.measured]
    columns = np.concatenate([np.tile(region.y, (len(r), 1, r.shape[2])), loads[:, measured]], 1)
    columns[:, problem.tracked] = r
    seen = controller.scale_reference(c, columns)
    windows = np.concatenate([seen[j : j + length] for j in range(c.preview + 1)], axis=1)
    blind = ~np.broadcast_to(announced, r.shape[2])
    windows[..., blind] = np.tile(seen[:length, :, blind], (1, c.preview + 1, 1))
    noise = np.zeros((length, *columns.shape[1:]))
    if rng:
        noise[:, :ny] = region.noise * rng.normal(size=(length, ny, r.shape[2]))
    low, high = np.hsplit(problem.state_limits, 2)
    return Scenario(
        rigs, start, columns[1 : length + 1, :ny], windows, loads[:length], noise, low, high
    )
