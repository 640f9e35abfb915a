"""Differentiable predictive control: sample scenarios, roll the closed loop out, descend the loss.

Trajectories are (time, feature, batch), and one column of the batch is one plant with its own
parameters, delay, noise and reference. A scenario is a dictionary of arrays:

    x, s, past   the plant's state, the controller's state and the latest inputs, at the start
    restart      the columns whose controller is reset
    p.NAME       each parameter that varies
    lag, load    the plant feels  sum over j of lag[j] u[k - j]  +  load[k]
    noise        on the measurement
    windows, r   the reference as the controller sees it at k (scaled), and as it is at k + 1
    held, moves, stays   when a hand holds the plant, and what each state does then
    late, joined, strict   masks for terms of the loss
"""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from scipy.optimize import differential_evolution

from tinydpc import models
from tinydpc.arrays import Array, Tensor, from_unit, to_unit
from tinydpc.autodiff import adamw, rules
from tinydpc.autodiff.replay import Program
from tinydpc.control import controller, forms, lq, references
from tinydpc.control.controller import Controller
from tinydpc.control.region import Region, survey
from tinydpc.errors import JobError
from tinydpc.progress import Progress

Arrays = dict[str, Tensor]
Policy = Callable[[int, Tensor, Tensor], tuple[Tensor, Tensor, Tensor]]  # k, s, y -> u, demand, s

# Independent random streams of one seed.
TRAINING, VALIDATION, TEST, VERIFICATION, WEIGHTS, SURVEY = range(6)
WORK = 460_000  # by default, training steps x samples in a rollout
CHECKPOINTS = 12
GRADIENT_CLIP = 0.05
# How often each thing happens in the default scenarios.
VARIED = 0.7  # that a parameter differs: a rig is seldom wrong in every way at once
DELAYED = 0.3
OVERDELAYED = 0.25  # one sample more than is asked for, which buys margin
REPLACED = 0.3  # that a column goes on with another plant after a rollout
RESET = 0.15  # that the new plant's controller has just been reset, and has not settled

# ---- Plants that differ from the model ----


def spreads(model: models.Model, region: Region) -> dict[str, tuple[float, float]]:
    """The factors by which each parameter varies.

    The default shrinks for a parameter that would move a steady input, or a state with limits, by
    over a tenth of its scale: 15 % is modest for a mass, but not for a temperature in kelvin.
    """
    problem, found = model.problem, {}
    limited = np.isfinite(problem.state_limits).any(axis=1)
    for name, entry in problem.parameters.items():
        if name in model.parameters and entry.spread:
            found[name] = entry.spread
        elif name in model.parameters and not entry.fixed and problem.robustness.spread:
            nudged = model.parameters | {name: model.parameters[name] * 1.001}
            x, u, _ = model.equilibrium(region.y[problem.tracked], nudged, region.x, region.u)
            moved = [(u - region.u) / region.u_scale, ((x - region.x) / region.x_scale)[limited]]
            sensitivity = np.abs(np.vstack(moved)).max() / 0.001
            share = min(problem.robustness.spread, 0.1 / (sensitivity + 1e-9))
            found[name] = (1 / (1 + share), 1 + share)
    return found


def draw_plants(
    model: models.Model, region: Region, delays: Array, rng: np.random.Generator
) -> Arrays:
    """A random plant for each delay."""
    settings, count, plants = model.problem.robustness, len(delays), {}
    for name, (low, high) in spreads(model, region).items():
        factor = low * (high / low) ** rng.beta(0.6, 0.6, count)  # the ends are what is hard
        plants[f"p.{name}"] = model.parameters[name] * factor ** (rng.random(count) < VARIED)
    gain = 1 + settings.gain * rng.uniform(-1, 1, (len(region.u), count))
    load = settings.load * region.u_scale * rng.uniform(-1, 1, gain.shape)
    lag = gain * (np.arange(delays.max() + 1)[:, None, None] == delays)
    return plants | {"lag": lag, "offset": (1 - gain) * region.u + load}


def parameters(model: models.Model, scenario: Mapping[str, Tensor]) -> Arrays:
    return {name: scenario.get(f"p.{name}", value) for name, value in model.parameters.items()}


def settle(model: models.Model, region: Region, plants: Arrays, r: Array) -> tuple[Tensor, ...]:
    """Each plant's equilibrium at r: the state, the command that holds it, and if it exists."""
    x, felt, found = model.equilibrium(r, parameters(model, plants), region.x, region.u)
    u = (felt - plants["offset"]) / plants["lag"].sum(axis=0)
    found &= np.all(np.abs(to_unit(u, model.problem.input_limits)) <= 1, axis=0)
    found &= np.all(x == np.clip(x, *np.hsplit(model.problem.state_limits, 2)), axis=0)
    return np.where(found, x, region.x), np.where(found, u, region.u), found


def widened(model: models.Model) -> Region:
    """The model's region, with the steady inputs and outputs of random plants added to its own."""
    region, setpoints = survey(model), model.problem.setpoints
    rng = np.random.default_rng(SURVEY)
    plants = draw_plants(model, region, np.zeros(512), rng)
    r = from_unit(np.clip(rng.normal(size=(len(setpoints), 512)), -1, 1), setpoints)
    x, u, found = settle(model, region, plants, r)
    y = model.output(x, parameters(model, plants))
    return replace(
        region,
        steady_u=np.hstack([region.steady_u, u[:, found]]),
        steady_y=np.hstack([region.steady_y, y[:, found]]),
    )


# ---- Scenarios ----


def horizon(model: models.Model, region: Region) -> int:
    """Samples in a rollout: by default the preview, and the time to settle after a step."""
    settle_time = min(max(round(1.15 * region.settling), 40), 150)
    return model.problem.train.horizon or int(model.problem.controller.preview + settle_time)


def resting_input(model: models.Model, region: Region) -> Array:
    """The input before a run: the safe one, unless runs start from the operating point."""
    return region.u if np.all(region.rest == region.x) else model.problem.safe_input[:, None]


def leash(region: Region) -> Array:
    """How far from the operating point a state may run before a rollout stops it."""
    return np.asarray(12 * region.x_scale + 2 * np.abs(region.rest - region.x))


def _reference(model: models.Model, region: Region, unit: Array) -> Array:
    """Scaled setpoints, (time, tracked, batch), as references for all outputs."""
    r = np.tile(region.y, (len(unit), 1, unit.shape[2]))
    r[:, model.problem.tracked] = from_unit(unit, model.problem.setpoints)
    return r


class Episodes:
    """Endless runs on random plants, cut into rollouts; each rollout goes on from the last.

    So the observer meets true steady states and long holds, which one short rollout never reaches.
    In training, a column often goes on with another plant, which has settled or is just starting;
    hands hold some plants; and some have more delay than is asked for.
    """

    rollouts = 16  # that make up a validation or test score

    def __init__(
        self,
        model: models.Model,
        region: Region,
        c: Controller,
        batch: int,
        rng: np.random.Generator,
        training: bool = True,
    ) -> None:
        problem, settings = model.problem, model.problem.robustness
        count = max(4096, batch) if training else batch  # plants in the pool to restart from
        self.model, self.region, self.rng, self.training = model, region, rng, training
        self.length, self.batch, self.y_range = horizon(model, region), batch, c.y_range
        delays = rng.integers(1, settings.delay + 1, count) if settings.delay else np.zeros(count)
        delays = np.where(rng.random(count) < DELAYED, delays, 0)
        beyond = rng.random(count) < OVERDELAYED * training
        plants = draw_plants(model, region, np.where(beyond, settings.delay + 1, delays), rng)
        r = rng.uniform(-1, 1, (len(problem.tracked), count))
        x, u, _ = settle(model, region, plants, from_unit(r, problem.setpoints))
        s = controller.steady_state(c, model.output(x, parameters(model, plants)), u)
        restart = rng.random(count) < (RESET if training else 1.0)
        cold = restart & (rng.random(count) < 0.7)
        u = np.where(cold, resting_input(model, region), u)
        self.pool = plants | {
            "x": np.where(cold, region.rest, x),
            "s": s,
            "restart": restart,
            "past": np.tile(u, (settings.delay + 1, 1, 1)),
            "strict": np.where(beyond, 0.1, 1.0),  # those must be stable, not within limits
            "ahead": np.tile(r, (problem.controller.preview + 1, 1, 1)),  # already in the preview
            "hold": np.zeros(count),  # samples until the hand lets go
            "announced": rng.random(count) >= settings.unannounced,
        }
        self.now = {name: array[..., :batch].copy() for name, array in self.pool.items()}

    def draw(self, flat: bool = False) -> Arrays:
        """The next rollout's scenario. A `flat` reference stays where it is."""
        problem, region, rng, now = self.model.problem, self.region, self.rng, self.now
        length, preview, last = self.length, problem.controller.preview, now["ahead"][-1]
        # Just after a reset the observer knows nothing of the plant, and must not set the pace.
        coming = np.where(now["restart"] | flat, last, references.continuation(last, length, rng))
        unit = np.concatenate([now["ahead"], coming])
        now["ahead"] = unit[length:]
        r = _reference(self.model, region, unit)
        seen = to_unit(r[:-1], self.y_range)
        unannounced = np.tile(seen[:length], (1, preview + 1, 1))

        k, held = np.arange(length)[:, None], self._holds()
        unchanged = np.all(unit == unit[-1], axis=1)
        calm = unchanged.all(axis=0) & ~held[0] & ~now["restart"]
        settled = unchanged[length // 2 :].all(axis=0) & ~held[-1]
        gusts = problem.robustness.load * rng.normal(size=(length, len(region.u), self.batch))
        scenario = {name: now[name] for name in now if name.startswith("p.")} | {
            **{name: now[name] for name in ("x", "s", "past", "lag", "strict", "restart")},
            "load": now["offset"] + region.u_scale * gusts,
            "noise": region.noise * rng.normal(size=(length, len(region.y), self.batch)),
            "windows": np.where(now["announced"], references.windows(seen, preview), unannounced),
            "r": r[1 : length + 1],
            "held": held[:, None],
            "late": calm & (k >= 0.3 * length) | settled & (k >= 0.88 * length),
            "joined": (k > 0) | ~now["restart"],
        }
        kinds = np.array([[state.held] for state in problem.states.values()])
        if np.any(kinds != "free"):
            scenario["moves"] = ~held[:, None] | (kinds == "free")
            scenario["stays"] = held[:, None] & (kinds == "frozen")
        return scenario

    def _holds(self) -> Tensor:
        """Where a hand holds the plant, (time, batch). It lets go early in a rollout."""
        problem, rng = self.model.problem, self.rng
        holdable = self.training and any(state.held != "free" for state in problem.states.values())
        chance = problem.robustness.held * holdable
        grabs = (self.now["hold"] <= 0) & (rng.random(self.batch) < chance)
        rollouts = rng.integers(0, 3, self.batch) + rng.uniform(0.15, 0.4, self.batch)
        release = np.where(grabs, rollouts * self.length, self.now["hold"])
        self.now["hold"] = release - self.length
        return np.arange(self.length)[:, None] < release

    def advance(self, end: Mapping[str, Tensor]) -> None:
        """Go on from where a rollout ended. In training, a column that ran away is replaced."""
        self.now.update((name, np.array(end[name], float)) for name in ("x", "s", "past"))
        near = np.all(np.abs(self.now["x"] - self.region.x) < leash(self.region) / 2, axis=0)
        moving_on = (self.rng.random(self.batch) < REPLACED) & (self.now["hold"] <= 0)
        replaced = (moving_on | ~near) & self.training
        fresh = self.rng.integers(len(self.pool["hold"]), size=replaced.sum())
        self.now["restart"] = np.zeros(self.batch, bool)
        for name, array in self.pool.items():
            self.now[name][..., replaced] = array[..., fresh]


class Samples:
    """The paper's data set: one fixed batch of uniformly drawn states and references."""

    rollouts = 1

    def __init__(
        self, model: models.Model, region: Region, c: Controller, rng: np.random.Generator
    ) -> None:
        problem, length, batch = model.problem, horizon(model, region), model.problem.train.batch
        around = np.hstack([region.x - region.x_scale, region.x + region.x_scale])
        given = [state.range for state in problem.states.values()]
        spans = np.array([span or row for span, row in zip(given, around, strict=True)])
        x = model.bound(from_unit(rng.uniform(-1, 1, (len(spans), batch)), spans))
        # Half of the references step once, at any time that the rollout or its preview can see.
        before, after = rng.uniform(-1, 1, (2, len(problem.tracked), batch))
        k = np.arange(length + c.preview + 1)[:, None, None]
        change = rng.integers(1, 2 * len(k), batch)
        r = _reference(model, region, np.where(k < change, before, after))
        # The paper's filter holds the last measurement, a step back in time, and the integrator.
        p, u = model.parameters, np.tile(region.u, batch)
        s = rng.uniform(-1, 1, (len(c.update), batch))
        s[: len(region.y)] = to_unit(model.output(2 * x - model.step(x, u, p), p), c.y_range)
        self.scenario = draw_plants(model, region, np.zeros(batch), rng)
        self.scenario |= {
            "x": x,
            "s": s,
            "past": u[None],
            "restart": np.full(batch, problem.controller.form != "paper"),
            "load": np.tile(self.scenario["offset"], (length, 1, 1)),
            "noise": region.noise * rng.normal(size=(length, len(region.y), batch)),
            "windows": references.windows(to_unit(r[:-1], c.y_range), c.preview),
            "r": r[1 : length + 1],
            "held": np.zeros((length, 1, 1)),
            "late": 0.0,
            "joined": k[:length, 0] > 0,
            "strict": 1.0,
        }
        for array in self.scenario.values():  # read-only, so a program need copy it only once
            np.asarray(array).setflags(write=False)

    def draw(self) -> Arrays:
        return self.scenario

    def advance(self, end: Mapping[str, Tensor]) -> None:
        """Every rollout starts from the same samples."""


# ---- The closed loop and its loss ----


@dataclass(frozen=True)
class Trajectory:
    x: Tensor  # x[1], ..., x[N]
    y: Tensor  # the same samples, without noise
    s: Tensor
    u: Tensor  # u[0], ..., u[N-1]
    du: Tensor  # u[k] - u[k-1]
    demand: Tensor  # u before its clip, scaled to [-1, 1]
    end: Arrays  # what the next rollout starts from


def rollout(model: models.Model, region: Region, policy: Policy, scenario: Arrays) -> Trajectory:
    """Close the loop for N samples: (1b) and (1c)."""
    p, x, s, lag = parameters(model, scenario), scenario["x"], scenario["s"], scenario["lag"]
    past = [scenario["past"][j] for j in range(scenario["past"].shape[0])]  # u[k-1], u[k-2], ...
    driven = [model.actuate(u) for u in past]
    x_low = np.maximum(model.bounds[:, :1], region.x - leash(region))
    x_high = np.minimum(model.bounds[:, 1:], region.x + leash(region))
    u_low, u_high = np.hsplit(model.problem.input_limits, 2)
    y, rows = model.output(x, p), []
    for k in range(scenario["r"].shape[0]):
        u, demand, s = policy(k, s, y + scenario["noise"][k])
        driven = [model.actuate(u), *driven[: len(past)]]
        felt = sum((lag[j] * driven[j] for j in range(lag.shape[0])), scenario["load"][k])
        moved = np.clip(model.step(x, np.clip(felt, u_low, u_high), p), x_low, x_high)
        if "moves" in scenario:
            moved = scenario["moves"][k] * moved + scenario["stays"][k] * x
        x, y = moved, model.output(moved, p)
        rows.append((x, y, s, u, past[0], demand))
        past = [u, *past[:-1]]
    xs, ys, ss, us, before, demands = (np.stack(column) for column in zip(*rows, strict=True))
    end = {"x": x, "s": s, "past": np.stack(past)}
    return Trajectory(xs, ys, ss, us, us - before, demands, end)


def float_policy(c: Controller, scenario: Arrays) -> Policy:
    def policy(k: int, s: Tensor, y: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        if k == 0:
            s = np.where(scenario["restart"], controller.first_state(c, y), s)
        return controller.step(c, s, y, scenario["windows"][k])

    return policy


def loss(model: models.Model, region: Region, run: Trajectory, scenario: Arrays) -> Tensor:
    """Equation (2a), averaged over time and the batch. docs/math.md explains the added terms."""
    problem, q, held, late = model.problem, model.problem.loss, scenario["held"], scenario["late"]
    scales = region.x_scale, region.y_scale, region.u_scale
    x_unit, y_unit, u_unit = scales if q.scaled else (1, 1, 1)
    q_r = np.array([[y.weight * bool(y.setpoints)] for y in problem.outputs.values()])
    q_x = np.array([[state.weight] for state in problem.states.values()])
    q_i = q.integrator * (np.arange(run.s.shape[1])[:, None] >= len(region.y))
    steady_u, cost_to_go = _lq_ending(model, region, run, scenario["r"]) if q.riccati else (0, 0)

    error = (run.y - scenario["r"]) / y_unit
    e = (1 - held) * error
    lagging = np.sign(np.sum(held * error, axis=0)) * e  # positive on the side where it was held
    x, integral = run.x / x_unit, problem.controller.integrator_limit * run.s
    u, du = (run.u - steady_u) / u_unit, run.du / u_unit
    x_low, x_high = _soft_limits(model, region, scenario["restart"])
    x_excess = np.abs(run.x - np.clip(run.x, x_low, x_high)) / x_unit
    u_excess = np.abs(run.demand - np.clip(run.demand, -1, 1)) * (region.u_scale / u_unit)

    stage = (
        _total(q_r, e**2) + _total(q_x, x**2) + _total(q_i, integral**2)  # Qr: tracking
        + _total(q.input, u**2)  # Qu: effort
        + _total(q.state_limits, x_excess) * scenario["strict"]  # Qcx: state penalty
        + _total(q.input_limits, u_excess)  # Qcu: input penalty
        + _total(q.smoothing, du**2) * scenario["joined"]  # Qdu: smoothing
        + _total(q.settling, du**2) * late  # chatter
        + _total(q.absolute * q_r, np.abs(e)) * (0.03 + late)  # offset
        + _total(q.release * q_r, np.maximum(-lagging, 0.3 * lagging))  # after a hold
        + _own_cost(model, run, scenario)
    )  # fmt: skip
    terminal = _total(q.terminal * (q_r > 0), np.stack([e[-1] ** 2])) + cost_to_go  # QcN
    steps = run.u.shape[0]
    return np.mean(_compress(np.sum(stage + terminal / steps, axis=0) / steps, q.knee))


def _total(weight: Tensor, term: Tensor) -> Tensor:
    """The weighted sum over the features, (time, batch). A term with no weight costs no time."""
    return np.sum(weight * term, axis=1) if np.any(weight) else 0.0


def _compress(cost: Tensor, knee: float) -> Tensor:
    """Logarithmic above the knee, so that a few hard rollouts do not drown the rest."""
    return knee * np.log1p(np.maximum(cost, 0) / knee) + np.minimum(cost, 0) if knee else cost


def _own_cost(model: models.Model, run: Trajectory, scenario: Arrays) -> Tensor:
    """The plant file's cost(x, u, r, p), if it has one."""
    if not model.cost:
        return 0.0
    p, r = parameters(model, scenario), scenario["r"]
    return np.concatenate([model.cost(run.x[k], run.u[k], r[k], p) for k in range(r.shape[0])])


def _lq_ending(
    model: models.Model, region: Region, run: Trajectory, r: Tensor
) -> tuple[Tensor, Tensor]:
    """The input that holds each r, and the cost of all the samples beyond the horizon.

    Both come from the LQ problem with the same weights. A horizon that is much shorter than the
    plant's motion needs them.
    """
    problem, q, (nx, nu) = model.problem, model.problem.loss, region.b.shape
    c, settings = region.c[problem.tracked], problem.controller
    balance = np.block([[np.eye(nx) - region.a, -region.b], [c, np.zeros((len(c), nu))]])
    steady = np.linalg.pinv(balance)[:, nx:] @ np.eye(len(region.y))[problem.tracked]
    x, integral, u = np.split(np.eye(nx + len(c) + nu), [nx, nx + len(c)])
    gain = settings.integrator_gain or problem.period
    motion = np.vstack([region.a @ x + region.b @ u, integral + gain * c @ x])
    weights = [y.weight for y in problem.outputs.values() if y.setpoints]
    weights += [state.weight for state in problem.states.values()]
    weights += [q.integrator] * len(c) + [q.input] * nu
    cost = np.sqrt(weights)[:, None] * np.vstack([c @ x, x, integral, u])
    p = lq.cost_to_go(motion[:, :-nu], motion[:, -nu:], cost[:, :-nu], cost[:, -nu:])

    summed = settings.integrator_limit * np.eye(run.s.shape[1])[len(region.y) :] @ run.s[-1]
    end = np.concatenate([run.x[-1] - region.x - steady[:nx] @ (r[-1] - region.y), summed])
    holding = np.stack([region.u + steady[nx:] @ (r[k] - region.y) for k in range(r.shape[0])])
    return holding, np.sum(end * (p @ end), axis=0)


def _soft_limits(model: models.Model, region: Region, restart: Tensor) -> tuple[Tensor, Tensor]:
    """The state limits, each moved inwards by `margin` of its distance from the equilibria.

    Just after a reset the margin is wider, since the observer has yet to learn the plant.
    """
    limits, margin = model.problem.state_limits, model.problem.loss.margin
    nearest = np.column_stack([region.steady_x.min(axis=1), region.steady_x.max(axis=1)])
    room = np.nan_to_num(limits - nearest, posinf=0, neginf=0)
    share = margin * (1 + 7 * restart) if margin else 0.0
    return limits[:, :1] - share * room[:, :1], limits[:, 1:] - share * room[:, 1:]


# ---- Training ----


@dataclass(frozen=True)
class Trained:
    controller: Controller
    history: list[tuple[int, float, float]]  # step, training loss, validation loss
    test_loss: float
    ended: Literal["finished", "interrupted", "diverged"]


class Objective:
    """The loss of a design's weights, and its gradient by backpropagation through time."""

    def __init__(self, model: models.Model, seed: int) -> None:
        self.model, self.region, self.seed = model, widened(model), seed
        rng = np.random.default_rng([seed, WEIGHTS])
        self.design = forms.design(model.problem, self.region, rng)
        self.first = self.design.controller(self.design.weights)

    def data(self, stream: int) -> Episodes | Samples:
        rng, settings = np.random.default_rng([self.seed, stream]), self.model.problem.train
        if settings.sampling == "uniform":
            return Samples(self.model, self.region, self.first, rng)
        return Episodes(self.model, self.region, self.first, settings.batch, rng)

    def value(self, c: Controller, scenario: Arrays) -> Arrays:
        run = rollout(self.model, self.region, float_policy(c, scenario), scenario)
        return {"loss": loss(self.model, self.region, run, scenario), **run.end}

    def with_gradient(self, v: Arrays) -> Arrays:
        """v holds the weights and a scenario. Each weight's gradient is returned under its name."""
        out, names = self.value(self.design.controller(v), v), list(self.design.weights)
        out["loss"] = out["loss"] + self.design.penalty(v)
        gradients = rules.gradient(out["loss"], [v[name] for name in names])
        return out | dict(zip(names, gradients, strict=True))


def _score(program: Program, weights: Arrays, data: Episodes | Samples) -> float:
    """The mean loss on a copy of `data`, so that every score sees the same samples."""
    data, losses = copy.deepcopy(data), []
    for _ in range(data.rollouts):
        out = program(weights | data.draw())
        data.advance(out)
        losses.append(float(out["loss"]))
    return float(np.nan_to_num(np.mean(losses), nan=np.inf, posinf=np.inf))


def train(model: models.Model, seed: int = 0) -> Trained:
    """Minimise (2a) by AdamW, and return the checkpoint with the lowest validation loss."""
    if model.problem.controller.form == "lqi":
        return _tune(model, seed)
    objective, settings = Objective(model, seed), model.problem.train
    training, validation = objective.data(TRAINING), objective.data(VALIDATION)
    best = objective.design.weights
    program = Program(objective.with_gradient, best | objective.data(TRAINING).draw())
    clip = GRADIENT_CLIP if model.problem.loss.scaled else np.inf
    optimiser = adamw.AdamW(best, settings.decay, clip)
    steps = settings.steps or WORK // max(horizon(model, objective.region), 60)
    lowest = _score(program, best, validation)
    history, recent, failures = [(0, lowest, lowest)], [], 0
    progress = Progress("train", steps)
    ended: Literal["finished", "interrupted", "diverged"] = "finished"
    try:
        for step in range(1, steps + 1):
            out = program(optimiser.weights | training.draw())
            training.advance(out)
            stepped = optimiser.step(out, settings.rate * adamw.cosine(step - 1, steps))
            failures = 0 if stepped else failures + 1
            if failures > 20:
                ended = "diverged"
                break
            recent.append(float(out["loss"]))
            if step % max(steps // CHECKPOINTS, 1) == 0 or step == steps:
                score = _score(program, optimiser.weights, validation)
                history.append((step, float(np.mean(recent)), score))
                recent.clear()
                if score < lowest:
                    best, lowest = copy.deepcopy(optimiser.weights), score
            progress.show(step, f"validation loss {lowest:.4g}")
    except KeyboardInterrupt:
        ended = "interrupted"
    progress.close()
    if not np.isfinite(lowest):
        raise JobError("the closed loop gives NaN; look for a root or a division in the plant")
    test_loss = _score(program, best, objective.data(TEST))
    return Trained(objective.design.controller(best), history, test_loss, ended)


def _tune(model: models.Model, seed: int) -> Trained:
    """An LQI has few factors, and a Riccati equation hides their gradient: search them directly.

    The loss has no knee here, or the search would give up on the plants that are hardest to hold.
    """
    plain = replace(model.problem, loss=replace(model.problem.loss, knee=0.0))
    objective = Objective(replace(model, problem=plain), seed)

    def matrices(tuning: Array) -> Arrays:
        c = objective.design.controller({"tuning": tuning})
        return {"start": c.start, "linear": c.linear, "update": c.update}

    def value(v: Arrays) -> Arrays:
        c = replace(objective.first, start=v["start"], linear=v["linear"], update=v["update"])
        return objective.value(c, v)

    def score(tuning: Array, data: Episodes | Samples) -> float:
        return _score(program, matrices(tuning), data)

    training, validation, test = map(objective.data, (TRAINING, VALIDATION, TEST))
    first = objective.design.weights["tuning"]
    program = Program(value, matrices(first) | objective.data(TRAINING).draw())
    effort = {"popsize": 3, "maxiter": 20, "polish": False}
    bounds = [(-4, 4)] * len(first)
    search = differential_evolution(score, bounds, (training,), x0=first, seed=seed, **effort)
    history = [(0, score(first, training), score(first, validation))]
    history += [(search.nfev, search.fun, score(search.x, validation))]
    c = objective.design.controller({"tuning": search.x})
    return Trained(c, history, score(search.x, test), "finished")


if __name__ == "__main__":
    from tinydpc.cli import main_of

    main_of("train")
