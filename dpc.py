"""Differentiable predictive control: sample scenarios, roll the closed loop out, descend the loss.

Trajectories are (time, feature, batch), and one column of the batch is one plant with its own
parameters, delay, noise and reference. A scenario is a dictionary of arrays:

    x, s, past   the plant's state, the controller's state and the latest inputs, at the start
    restart      the columns whose controller is reset
    p.NAME       each parameter that varies
    lag, load    the plant feels  sum over j of lag[j] u[k - j]  +  load[k]
    noise        on the measurement
    windows, r   the reference as the controller sees it at k, and as it is at k + 1
    held, moves, stays   when a hand holds the plant, and what each state does then
    late, joined, strict   masks for terms of the loss
"""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from scipy.optimize import minimize

from tinydpc import adamw, autodiff, controller, forms, models, references
from tinydpc.arrays import Array, Tensor
from tinydpc.controller import Controller, from_unit, to_unit
from tinydpc.errors import JobError
from tinydpc.models import Model
from tinydpc.progress import Progress
from tinydpc.region import Region
from tinydpc.replay import Program

Arrays = dict[str, Tensor]
Policy = Callable[[int, Tensor, Tensor], tuple[Tensor, Tensor, Tensor]]  # k, s, y -> u, demand, s

# Independent random streams of one seed.
TRAINING, VALIDATION, TEST, VERIFICATION, WEIGHTS, SURVEY = range(6)
WORK = 330_000  # the default number of training steps times the samples in a rollout
CHECKPOINTS = 12
CLIP = 0.05
PEAK = 2
LATE = 0.2
ABS0 = 0.1
LAX = 0.05
RESTART = 0.12

# ---- Plants that differ from the model ----


def spreads(model: Model, region: Region) -> dict[str, tuple[float, float]]:
    """The factors by which each parameter varies.

    The default shrinks for a parameter that would move the steady input by over a twentieth of
    its span: 15 % is modest for a mass, but not for an ambient temperature in kelvin.
    """
    problem, found = model.problem, {}
    for name, entry in problem.parameters.items():
        if name in model.parameters and entry.spread:
            found[name] = entry.spread
        elif name in model.parameters and not entry.fixed and problem.robustness.spread:
            nudged = model.parameters | {name: model.parameters[name] * 1.001}
            _, u, _ = model.equilibrium(region.y[problem.tracked], nudged, region.x, region.u)
            sensitivity = np.abs((u - region.u) / region.u_scale).max() / 0.001
            share = min(problem.robustness.spread, 0.1 / (sensitivity + 1e-9))
            found[name] = (1 / (1 + share), 1 + share)
    return found


def draw_plants(model: Model, region: Region, delays: Array, rng: np.random.Generator) -> Arrays:
    """A random plant for each delay. Small errors are likelier than the ends of their ranges."""
    settings, shape = model.problem.robustness, (len(region.u), len(delays))
    plants = {
        f"p.{name}": model.parameters[name]
        * low
        * (high / low) ** rng.beta(PEAK, PEAK, len(delays))
        for name, (low, high) in spreads(model, region).items()
    }
    gain = 1 + settings.gain * rng.uniform(-1, 1, shape)
    plants["lag"] = gain * (np.arange(delays.max() + 1)[:, None, None] == delays)
    load = settings.load * region.u_scale * rng.uniform(-1, 1, shape)
    return plants | {"offset": (1 - gain) * region.u + load}


def parameters(model: Model, scenario: Mapping[str, Tensor]) -> Arrays:
    return {name: scenario.get(f"p.{name}", value) for name, value in model.parameters.items()}


def settle(model: Model, region: Region, plants: Arrays, r: Array) -> tuple[Tensor, ...]:
    """Each plant's equilibrium at r: the state, the command that holds it, and if it exists."""
    x, felt, found = model.equilibrium(r, parameters(model, plants), region.x, region.u)
    u = (felt - plants["offset"]) / plants["lag"].sum(axis=0)
    found &= np.all(np.abs(to_unit(u, model.problem.input_limits)) <= 1, axis=0)
    return np.where(found, x, region.x), np.where(found, u, region.u), found


def widened(model: Model) -> Region:
    """The model's region, with the steady inputs and outputs of random plants added to its own."""
    region, rng, setpoints = (
        models.survey(model),
        np.random.default_rng(SURVEY),
        model.problem.setpoints,
    )
    plants = draw_plants(model, region, np.zeros(512), rng)
    r = from_unit(np.clip(rng.normal(size=(len(setpoints), 512)), -1, 1), setpoints)
    x, u, found = settle(model, region, plants, r)
    y = model.output(x, parameters(model, plants))
    steady_u, steady_y = (
        np.hstack([region.steady_u, u[:, found]]),
        np.hstack([region.steady_y, y[:, found]]),
    )
    return replace(region, steady_u=steady_u, steady_y=steady_y)


# ---- Scenarios ----


def horizon(model: Model, region: Region) -> int:
    """Samples in a rollout: by default the preview, and the time to settle after a step."""
    settle_time = min(max(round(1.15 * region.settling), 40), 150)
    return model.problem.train.horizon or model.problem.controller.preview + settle_time


def resting_input(model: Model, region: Region) -> Array:
    """The input before a run: the safe one, unless runs start from the operating point."""
    return region.u if np.all(region.rest == region.x) else model.problem.safe_input[:, None]


def leash(region: Region) -> Array:
    """How far from the operating point a state may run before a rollout stops it."""
    return np.asarray(12 * region.x_scale + 2 * np.abs(region.rest - region.x))


def _reference(model: Model, region: Region, unit: Array) -> Array:
    """Scaled setpoints, (time, tracked, batch), as references for all outputs."""
    r = np.tile(region.y, (len(unit), 1, unit.shape[2]))
    r[:, model.problem.tracked] = from_unit(unit, model.problem.setpoints)
    return r


class Episodes:
    """Endless runs on random plants, cut into rollouts; each rollout goes on from the last.

    So the observer meets true steady states and long holds, which one short rollout never reaches.
    In training, a column now and then starts again with another plant, from rest or from an
    equilibrium; hands hold some plants; and some have one more sample of delay than is asked for,
    which buys margin.
    """

    rollouts = 16  # that make up a validation or test score

    def __init__(
        self,
        model: Model,
        region: Region,
        ns: int,
        batch: int,
        rng: np.random.Generator,
        training: bool = True,
    ) -> None:
        problem, settings, count = (
            model.problem,
            model.problem.robustness,
            max(4096 * training, batch),
        )
        self.model, self.region, self.rng, self.training = model, region, rng, training
        self.length, self.batch = horizon(model, region), batch
        delays = rng.integers(1, settings.delay + 1, count) if settings.delay else np.zeros(count)
        delays = np.where(rng.random(count) < 0.6, 0, delays)
        beyond = rng.random(count) < LATE * training
        plants = draw_plants(model, region, np.where(beyond, settings.delay + 1, delays), rng)
        r = rng.uniform(-1, 1, (len(problem.tracked), count))
        x, u, _ = settle(model, region, plants, from_unit(r, problem.setpoints))
        cold = rng.random(count) < 0.5
        self.pool = plants | {
            "x": np.where(cold, region.rest, x),
            "s": np.zeros((ns, count)),
            "past": np.tile(
                np.where(cold, resting_input(model, region), u), (settings.delay + 1, 1, 1)
            ),
            "strict": np.where(beyond, LAX, 1.0),
            "ahead": np.tile(r, (problem.controller.preview + 1, 1, 1)),  # already in the preview
            "hold": np.zeros(count),  # samples until the hand lets go
            "announced": rng.random(count) >= settings.unannounced,
        }
        self.now = {name: array[..., :batch].copy() for name, array in self.pool.items()}
        self.restart = np.ones(batch, bool)

    def draw(self, flat: bool = False) -> Arrays:
        """The next rollout's scenario. A `flat` reference stays where it is."""
        problem, region, rng, now = self.model.problem, self.region, self.rng, self.now
        length, preview, k = (
            self.length,
            problem.controller.preview,
            np.arange(self.length)[:, None],
        )
        last = now["ahead"][-1]
        coming = (
            np.tile(last, (length, 1, 1)) if flat else references.continuation(last, length, rng)
        )
        unit = np.concatenate([now["ahead"], coming])
        now["ahead"] = unit[length:]
        r = _reference(self.model, region, unit)
        unannounced = np.tile(r[:length], (1, preview + 1, 1))
        held = self._holds()
        steady = np.all(unit[length // 2 :] == unit[-1], axis=(0, 1)) & ~held[0] & ~self.restart
        gusts = problem.robustness.load * rng.normal(size=(length, len(region.u), self.batch))
        scenario = {name: now[name] for name in now if name.startswith("p.")} | {
            **{name: now[name] for name in ("x", "s", "past", "lag", "strict")},
            "restart": self.restart,
            "load": now["offset"] + region.u_scale * gusts,
            "noise": region.noise * rng.normal(size=(length, len(region.y), self.batch)),
            "windows": np.where(now["announced"], references.windows(r[:-1], preview), unannounced),
            "r": r[1 : length + 1],
            "held": held[:, None],
            "late": steady & (k >= 0.7 * length),
            "joined": (k > 0) | ~self.restart,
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
        grabs = (self.now["hold"] <= 0) & (
            rng.random(self.batch) < problem.robustness.held * holdable
        )
        rollouts = rng.integers(0, 3, self.batch) + rng.uniform(0.15, 0.4, self.batch)
        release = np.where(grabs, rollouts * self.length, self.now["hold"])
        self.now["hold"] = release - self.length
        return np.arange(self.length)[:, None] < release

    def advance(self, end: Mapping[str, Tensor]) -> None:
        """Go on from where a rollout ended. In training, a column that ran away starts again."""
        self.now.update((name, np.array(end[name], float)) for name in ("x", "s", "past"))
        near = np.all(np.abs(self.now["x"] - self.region.x) < leash(self.region) / 2, axis=0)
        self.restart = (~near | (self.rng.random(self.batch) < RESTART)) & self.training
        fresh = self.rng.integers(len(self.pool["hold"]), size=self.restart.sum())
        for name, array in self.pool.items():
            self.now[name][..., self.restart] = array[..., fresh]


class Samples:
    """The paper's data set: one fixed batch of uniformly drawn states and references."""

    rollouts = 1

    def __init__(
        self, model: Model, region: Region, c: Controller, rng: np.random.Generator
    ) -> None:
        problem, length, batch = model.problem, horizon(model, region), model.problem.train.batch
        around = np.hstack([region.x - region.x_scale, region.x + region.x_scale])
        spans = np.array(
            [x.range or row for x, row in zip(problem.states.values(), around, strict=True)]
        )
        x = model.bound(from_unit(rng.uniform(-1, 1, (len(spans), batch)), spans))
        # Half of the references step once, at any time that the rollout or its preview can see.
        before, after = rng.uniform(-1, 1, (2, len(problem.tracked), batch))
        k = np.arange(length + c.preview + 1)[:, None, None]
        r = _reference(
            model, region, np.where(k < rng.integers(1, 2 * len(k), batch), before, after)
        )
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
            "windows": references.windows(r[:-1], c.preview),
            "r": r[1 : length + 1],
            "held": np.zeros((length, 1, 1)),
            "late": 0.0,
            "joined": k[:length, 0] > 0,
            "strict": 1.0,
        }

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


def rollout(model: Model, region: Region, policy: Policy, scenario: Arrays) -> Trajectory:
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
        x = (
            scenario["moves"][k] * moved + scenario["stays"][k] * x
            if "moves" in scenario
            else moved
        )
        y = model.output(x, p)
        rows.append((x, y, s, u, past[0], demand))
        past = [u, *past[:-1]]
    xs, ys, ss, us, before, demands = (np.stack(column) for column in zip(*rows, strict=True))
    return Trajectory(
        xs, ys, ss, us, us - before, demands, {"x": x, "s": s, "past": np.stack(past)}
    )


def float_policy(c: Controller, scenario: Arrays) -> Policy:
    windows = to_unit(scenario["windows"], np.tile(c.y_range, (c.preview + 1, 1)))

    def policy(k: int, s: Tensor, y: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        if k == 0:
            s = np.where(scenario["restart"], controller.first_state(c, y), s)
        return controller.step(c, s, y, windows[k])

    return policy


def loss(model: Model, region: Region, run: Trajectory, scenario: Arrays) -> Tensor:
    """Equation (2a), averaged over time and the batch. docs/math.md explains the added terms."""
    problem, q, held = model.problem, model.problem.loss, scenario["held"]
    x_unit, y_unit, u_unit = (
        (region.x_scale, region.y_scale, region.u_scale) if q.scaled else (1, 1, 1)
    )
    q_r = np.array([[y.weight * bool(y.setpoints)] for y in problem.outputs.values()])
    q_x = np.array([[state.weight] for state in problem.states.values()])
    error = (run.y - scenario["r"]) / y_unit
    e, side = (1 - held) * error, np.sign(np.sum(held * error, axis=0))  # side: where it was held
    integral = problem.controller.integrator_limit * run.s
    q_i = q.integrator * (np.arange(run.s.shape[1])[:, None] >= len(region.y))
    low, high = _soft_limits(model, region)
    outside = np.abs(run.x - np.clip(run.x, low, high)) / x_unit
    overdriven = np.abs(run.demand - np.clip(run.demand, -1, 1)) * (region.u_scale / u_unit)

    tracking = _total(q_r, e**2) + _total(q_x, (run.x / x_unit) ** 2) + _total(q_i, integral**2)
    effort = _total(q.input, (run.u / u_unit) ** 2)
    state_penalty = _total(q.state_limits, outside) * scenario["strict"]
    input_penalty = _total(q.input_limits, overdriven)
    terminal_penalty = _total(q.terminal * (q_r > 0), np.stack([e[-1] ** 2]))
    smoothing = _total(q.smoothing, (run.du / u_unit) ** 2) * scenario["joined"]
    chatter = _total(q.settling, (run.du / u_unit) ** 2) * scenario["late"]
    offset = _total(q.absolute * q_r, np.abs(e)) * (ABS0 + scenario["late"])
    overshoot = _total(q.release * q_r, np.maximum(-side * e, 0))
    stage = (
        tracking + effort + state_penalty + input_penalty + smoothing + chatter + offset + overshoot
    )

    steps = run.u.shape[0]
    if model.cost:
        p = parameters(model, scenario)
        stage += np.concatenate(
            [model.cost(run.x[k], run.u[k], scenario["r"][k], p) for k in range(steps)]
        )
    cost = np.sum(stage + terminal_penalty / steps, axis=0) / steps
    return np.mean(
        q.knee * np.log1p(np.maximum(cost, 0) / q.knee) + np.minimum(cost, 0) if q.knee else cost
    )


def _total(weight: Tensor, term: Tensor) -> Tensor:
    """The weighted sum over the features, (time, batch). A term with no weight costs no time."""
    return np.sum(weight * term, axis=1) if np.any(weight) else 0.0


def _soft_limits(model: Model, region: Region) -> tuple[Array, Array]:
    """The state limits, each moved inwards by `margin` of its distance from the equilibria."""
    limits, margin = model.problem.state_limits, model.problem.loss.margin
    nearest = np.column_stack([region.steady_x.min(axis=1), region.steady_x.max(axis=1)])
    soft = limits - margin * np.nan_to_num(limits - nearest, posinf=0, neginf=0)
    return soft[:, :1], soft[:, 1:]


# ---- Training ----


@dataclass(frozen=True)
class Trained:
    controller: Controller
    history: list[tuple[int, float, float]]  # step, training loss, validation loss
    test_loss: float
    ended: Literal["finished", "interrupted", "diverged"]


class Objective:
    """The loss of a design's weights, and its gradient by backpropagation through time."""

    def __init__(self, model: Model, seed: int) -> None:
        self.model, self.region, self.seed = model, widened(model), seed
        self.design = forms.design(
            model.problem, self.region, np.random.default_rng([seed, WEIGHTS])
        )
        self.first = self.design.controller(self.design.weights)

    def data(self, stream: int) -> Episodes | Samples:
        rng, settings = np.random.default_rng([self.seed, stream]), self.model.problem.train
        if settings.sampling == "uniform":
            return Samples(self.model, self.region, self.first, rng)
        return Episodes(self.model, self.region, len(self.first.update), settings.batch, rng)

    def value(self, c: Controller, scenario: Arrays) -> Arrays:
        run = rollout(self.model, self.region, float_policy(c, scenario), scenario)
        return {"loss": loss(self.model, self.region, run, scenario), **run.end}

    def with_gradient(self, v: Arrays) -> Arrays:
        """v holds the weights and a scenario. Each weight's gradient is returned under its name."""
        out, names = self.value(self.design.controller(v), v), list(self.design.weights)
        return out | dict(
            zip(names, autodiff.gradient(out["loss"], [v[n] for n in names]), strict=True)
        )


def _score(program: Program, weights: Arrays, data: Episodes | Samples) -> float:
    """The mean loss on a copy of `data`, so that every score sees the same samples."""
    data, losses = copy.deepcopy(data), []
    for _ in range(data.rollouts):
        out = program(weights | data.draw())
        data.advance(out)
        losses.append(float(out["loss"]))
    return float(np.nan_to_num(np.mean(losses), nan=np.inf, posinf=np.inf))


def train(model: Model, seed: int = 0) -> Trained:
    """Minimise (2a) by AdamW, and return the checkpoint with the lowest validation loss."""
    objective, settings = Objective(model, seed), model.problem.train
    if model.problem.controller.form == "lqi":
        return _tune(objective)
    training, validation = objective.data(TRAINING), objective.data(VALIDATION)
    best = objective.design.weights
    program = Program(objective.with_gradient, best | objective.data(TRAINING).draw())
    optimiser = adamw.AdamW(best, settings.decay, CLIP if model.problem.loss.scaled else np.inf)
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
                history.append((step, float(np.nanmean(recent)), score))
                recent.clear()
                if score < lowest:
                    best, lowest = copy.deepcopy(optimiser.weights), score
            progress.show(step, f"validation loss {lowest:.4g}")
    except KeyboardInterrupt:
        ended = "interrupted"
    progress.close()
    if not np.isfinite(lowest):
        raise JobError(
            "the closed loop gives NaN from the start; look for a root, a logarithm or a division in the plant"
        )
    return Trained(
        objective.design.controller(best),
        history,
        _score(program, best, objective.data(TEST)),
        ended,
    )


def _tune(objective: Objective) -> Trained:
    """An LQI has few factors, and a Riccati equation hides their gradient: search them directly."""

    def matrices(tuning: Array) -> Arrays:
        c = objective.design.controller({"tuning": tuning})
        return {"start": c.start, "linear": c.linear, "update": c.update}

    def value(v: Arrays) -> Arrays:
        return objective.value(
            replace(objective.first, start=v["start"], linear=v["linear"], update=v["update"]), v
        )

    training, validation, test = map(objective.data, (TRAINING, VALIDATION, TEST))
    tuning = objective.design.weights["tuning"]
    program = Program(value, matrices(tuning) | objective.data(TRAINING).draw())
    history = [
        (
            0,
            _score(program, matrices(tuning), training),
            _score(program, matrices(tuning), validation),
        )
    ]
    search = minimize(
        lambda tuning: _score(program, matrices(tuning), training),
        tuning,
        method="Nelder-Mead",
        bounds=[(-6, 6)] * len(tuning),
        options={
            "maxfev": 250,
            "initial_simplex": np.vstack([tuning, -np.eye(len(tuning))]),
            "adaptive": True,
        },
    )
    history.append((search.nfev, search.fun, _score(program, matrices(search.x), validation)))
    c = objective.design.controller({"tuning": search.x})
    return Trained(c, history, _score(program, matrices(search.x), test), "finished")


if __name__ == "__main__":
    from tinydpc.cli import main_of

    main_of("train")
