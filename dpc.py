"""Differentiable predictive control: roll the closed loop out, and descend its loss.

Trajectories are (time, feature, batch), and one column of the batch is one plant. The same code
runs on arrays and on the autodiff tape, whose backward pass is backpropagation through time.
"""

import copy
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Literal, cast

import numpy as np

from tinydpc import models
from tinydpc.arrays import Array, Tensor, leaves, refill, total
from tinydpc.autodiff import adamw, rules, soap
from tinydpc.autodiff.replay import Program
from tinydpc.control import (
    additions,
    controller,
    default,
    paper,
    plants,
    recipe,
    scenarios,
    stability,
)
from tinydpc.control.additions import Emphasis
from tinydpc.control.controller import Controller, Memory
from tinydpc.control.episodes import Episodes
from tinydpc.control.region import Region, readings
from tinydpc.control.scenarios import Scenario, State, Trajectory
from tinydpc.errors import JobError
from tinydpc.progress import Progress

Policy = Callable[[Controller, Memory, Tensor, Tensor], tuple[Tensor, Tensor, Memory]]
TRAINING, VALIDATION, TEST, VERIFICATION, WEIGHTS = range(5)  # independent streams of one seed


def rollout(
    model: models.Model,
    region: Region,
    c: Controller,
    scenario: Scenario,
    policy: Policy = controller.step,
) -> Trajectory:
    """Close the loop for N samples: (1b) and (1c)."""
    rigs, x, mean = scenario.plants, scenario.start.x, scenario.start.mean
    u_low, u_high = np.hsplit(model.problem.input_limits, 2)
    x_low, x_high = np.hsplit(model.bound(region.x + scenarios.farthest(region) * [-1, 1]), 2)
    sent = [
        scenario.start.past[j] for j in range(scenario.start.past.shape[0])
    ]  # u[k-1], u[k-2], ...
    driven, rows = [model.actuate(u) for u in sent], []
    for k in range(scenario.r.shape[0]):
        p = plants.values(model, rigs, scenario.loads[k])
        y = readings(model, x, p) + scenario.noise[k]
        if k == 0:
            memory = controller.restart(c, scenario.start.memory, y, scenario.start.reset)
        u, demand, memory = policy(c, memory, y, scenario.windows[k])  # (1c)

        driven = [model.actuate(u), *driven[: len(sent)]]
        felt, mean = plants.felt(rigs, driven, mean, region.settling)
        felt = np.clip(felt, u_low, u_high) + scenario.loads[k][-len(u_low) :]
        moved = np.clip(model.step(x, felt, p), x_low, x_high)  # (1b)
        x = moved if scenario.held is None else plants.hold(model, scenario.held[k], x, moved)

        rows.append((x, model.output(x, p), memory.s, u, sent[0], demand))
        sent = [u, *sent[:-1]]
    xs, ys, ss, us, before, demands = (np.stack(column) for column in zip(*rows, strict=True))
    end = State(x, np.stack(sent), mean, memory, np.zeros(x.shape[1], bool))
    return Trajectory(xs, ys, ss, us, us - before, demands, end)


def equation_2a(
    model: models.Model, region: Region, run: Trajectory, scenario: Scenario
) -> tuple[Tensor, Tensor]:
    """Each rollout's cost for a sample, (batch,); and apart, its states' penalties, (nx, batch)."""
    problem, q, steps = model.problem, model.problem.loss, run.u.shape[0]
    x_unit, y_unit, u_unit = scenarios.units(model, region)
    q_r = np.array([[y.weight * bool(y.setpoints)] for y in problem.outputs.values()])
    q_x = np.array([[state.weight] for state in problem.states.values()])
    q_i = paper.integrator_weights(problem, run.s.shape[1])
    steady_u, cost_to_go = paper.ending(model, region, run, scenario.r) if q.riccati else (0, 0)

    e = (run.y - scenario.r) / y_unit * (1 if scenario.held is None else 1 - scenario.held)
    x, u, du = run.x / x_unit, (run.u - steady_u) / u_unit, run.du / u_unit
    x_low, x_high, limit_unit = scenarios.soft_limits(model, region, scenario)
    x_excess = np.abs(run.x - np.clip(run.x, x_low, x_high)) / limit_unit
    u_excess = np.abs(run.demand - np.clip(run.demand, -1, 1)) * (region.u_scale / u_unit)

    stage = (
        total(q_r, e**2) + total(q_x, x**2) + total(q_i, run.s**2)  # Qr: tracking
        + total(q.input, u**2)  # Qu: effort
        + total(q.input_limits, u_excess)  # Qcu: input penalty
        + total(q.smoothing, du**2) * scenario.joined  # Qdu: smoothing
    )  # fmt: skip
    terminal = total(q.terminal * (q_r > 0), e[-1:] ** 2) + cost_to_go  # QcN
    state_penalty = q.state_limits * np.sum(x_excess, axis=0)  # Qcx
    return np.sum(stage + terminal / steps, axis=0) / steps, state_penalty / steps


def loss(
    model: models.Model, region: Region, run: Trajectory, scenario: Scenario, emphasis: Emphasis
) -> Tensor:
    """The batch's mean of (2a) and our additions, which the paper's recipes weigh with zero."""
    cost, state_penalty = equation_2a(model, region, run, scenario)
    added = additions.cost(model, region, run, scenario, emphasis)
    return cast(
        Tensor, np.mean(additions.balance(model, cost, added, state_penalty, scenario, emphasis))
    )


class Objective:
    """The loss of a design's weights, and its gradient by backpropagation through time."""

    def __init__(self, model: models.Model, seed: int) -> None:
        self.model, self.region, self.seed = model, plants.widened(model), seed
        build = paper.build if model.problem.controller.form == "paper" else default.build
        self.design = build(model, self.region, np.random.default_rng([seed, WEIGHTS]))
        self.first = self.design.controller(self.design.weights)
        self.rests = stability.rests(model, self.region, self.first)
        self.plain = Emphasis.none(len(self.region.x))
        self.example = self.data(TRAINING).draw()
        first = self.design.weights | leaves(self.example) | leaves(self.plain)
        self.program = Program(self.with_gradient, first)

    def data(self, stream: int) -> Episodes | paper.Samples:
        kind = paper.Samples if self.model.problem.train.sampling == "uniform" else Episodes
        rng = np.random.default_rng([self.seed, stream])
        return kind(self.model, self.region, self.first, self.model.problem.train.batch, rng)

    def value(self, v: dict[str, Tensor]) -> dict[str, Tensor]:
        """v holds the weights, and the arrays of a scenario and of an emphasis."""
        scenario = refill(self.example, v)
        c, emphasis = self.design.controller(v), refill(self.plain, v)
        run = rollout(self.model, self.region, c, scenario)
        value = loss(self.model, self.region, run, scenario, emphasis)
        value = value + emphasis.margins * stability.penalty(self.model, self.region, c, self.rests)
        return {"loss": value, "x": run.x} | leaves(run.end)

    def with_gradient(self, v: dict[str, Tensor]) -> dict[str, Tensor]:
        """Each weight's gradient is returned under the weight's name."""
        out, names = self.value(v), list(self.design.weights)
        gradients = rules.gradient(out["loss"], [v[name] for name in names])
        return out | dict(zip(names, gradients, strict=True))

    def next(
        self, weights: dict[str, Array], data: Episodes | paper.Samples, emphasis: Emphasis
    ) -> dict[str, Array]:
        """The loss and the gradients on the next rollout of `data`."""
        scenario = data.draw()
        out = self.program(weights | leaves(scenario) | leaves(emphasis))
        if emphasis is not self.plain:
            emphasis.follow(self.model, out["x"], scenario)
        data.advance(refill(scenario.start, out))
        return out

    def score(self, weights: dict[str, Array], data: Episodes | paper.Samples) -> float:
        """The mean loss on a copy of `data`, so that every score sees the same samples."""
        data = copy.deepcopy(data, {id(self.model): self.model})
        losses = [float(self.next(weights, data, self.plain)["loss"]) for _ in range(data.rollouts)]
        return float(np.nan_to_num(np.mean(losses), nan=np.inf, posinf=np.inf))


class Descent:
    """AdamW on the objective. `best` is the last checkpoint near the lowest validation loss."""

    def __init__(self, objective: Objective) -> None:
        self.objective, self.settings = objective, objective.model.problem.train
        self.training, self.validation = objective.data(TRAINING), objective.data(VALIDATION)
        self.best, self.emphasis = objective.design.weights, copy.deepcopy(objective.plain)
        self.lowest = self.last = objective.score(self.best, self.validation)
        self.history, self.rate = [(0, self.lowest, self.lowest)], self.settings.rate
        if not np.isfinite(self.lowest):
            raise JobError("the closed loop gives NaN; look for a root or a division in the plant")

    def optimiser(self) -> adamw.AdamW:
        """The paper's recipes, in the plant's units, keep plain AdamW."""
        if self.objective.model.problem.loss.scaled:
            return soap.Soap(self.best, self.settings.decay, recipe.GRADIENT_CLIP)
        return adamw.AdamW(self.best, self.settings.decay)

    def run(self, steps: int, share: float, tolerance: float) -> bool:
        """Go on from `best` at a `share` of the rate. False if it blows up again and again."""
        form = "the LQI" if self.objective.model.problem.controller.form == "lqi" else "the network"
        optimiser, progress, done, rollbacks = (
            self.optimiser(),
            Progress(f"train {form}", steps),
            0,
            0,
        )
        while done < steps and rollbacks <= recipe.ROLLBACKS:
            until, losses, sound = min(done + steps // recipe.CHECKPOINTS + 1, steps), [], 0
            # The multipliers wait for the first checkpoint, since any new law breaks limits.
            emphasis = self.emphasis if len(self.history) > 1 else self.objective.plain
            for step in range(done, until):
                out = self.objective.next(optimiser.weights, self.training, emphasis)
                sound += optimiser.step(out, share * self.rate * adamw.cosine(step, steps))
                losses.append(float(out["loss"]))
                progress.show(step + 1, f"loss {np.mean(losses):.4g}")
            score = self.objective.score(optimiser.weights, self.validation)
            worse = (score - self.lowest) / (abs(self.lowest) or 1.0)
            if sound < len(losses) / 2 or worse > max(recipe.BLOW_UP, tolerance):
                self.rate, rollbacks = self.rate * recipe.SLOWER, rollbacks + 1
                progress.close()
                print(
                    f"The loss rose, so training is rolled back. Its rate is now {self.rate:.2g}."
                )
                optimiser, self.training = self.optimiser(), self.objective.data(TRAINING)
                continue
            taken, done = self.history[-1][0] + until - done, until
            self.history.append((taken, float(np.nanmean(losses)), score))
            if worse <= tolerance:
                self.best, self.last = copy.deepcopy(optimiser.weights), score
                self.lowest = min(score, self.lowest)
        progress.close()
        return done == steps


@dataclass(frozen=True)
class Trained:
    controller: Controller
    history: list[tuple[int, float, float]]  # step, training loss, validation loss
    test_loss: float
    ended: Literal["finished", "interrupted", "diverged"]


# The criteria that a controller fails on validation runs, and the stricter aims that it misses.
Shortfalls = Callable[[Controller], tuple[Collection[str], Collection[str]]]


def train(model: models.Model, seed: int = 0, shortfalls: Shortfalls | None = None) -> Trained:
    """Minimise the loss. If `shortfalls` finds any, go on with more emphasis on them.

    A missed aim gets one more round. A failed criterion gets several, one from new weights.
    Of the rounds, the one with the fewest shortfalls is kept, and of those the lowest loss.
    """
    objective = Objective(model, seed)
    descent, rounds = Descent(objective), []
    steps = model.problem.train.steps or recipe.steps(objective.example.r.shape[0])
    ended: Literal["finished", "interrupted", "diverged"] = "finished"
    try:
        if not descent.run(steps, 1.0, recipe.TOLERANCE):
            ended = "diverged"
        while shortfalls and ended == "finished" and isinstance(descent.training, Episodes):
            failed, missed = shortfalls(objective.design.controller(descent.best))
            rounds.append(((len(failed), len(missed), descent.last), descent.best))
            passes = min(key[0] for key, _ in rounds) == 0
            if not missed or len(rounds) > (1 if passes else recipe.ROUNDS):
                break
            why = f"to pass on {', '.join(failed)}" if failed else "to leave more room"
            print(f"Training goes on for round {len(rounds) + 1}, {why}.")
            if len(rounds) == recipe.AFRESH:  # it may be stuck, as where an input stays saturated
                history, descent = descent.history, Descent(Objective(model, seed + recipe.OTHER))
                descent.run(steps, recipe.SLOWER, recipe.TOLERANCE)
                done = history[-1][0]
                descent.history = history + [(done + k, a, b) for k, a, b in descent.history]
                continue
            descent.emphasis.stress(missed)
            price = recipe.PRICE if failed else recipe.TOLERANCE
            descent.run(round(recipe.ROUND * steps) + 1, recipe.ROUND, price)
    except KeyboardInterrupt:
        ended = "interrupted"
    best = min(rounds, key=lambda each: each[0])[1] if rounds else descent.best
    test_loss = objective.score(best, objective.data(TEST))
    return Trained(objective.design.controller(best), descent.history, test_loss, ended)


if __name__ == "__main__":
    from tinydpc.cli import main_of

    main_of("train")
