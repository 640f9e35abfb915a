"""Run, log, score: the integer controller on simulated plants, and the results of any run."""

from dataclasses import replace
from typing import Any

import numpy as np

from tinydpc import dpc, models, sysid
from tinydpc.arrays import Array, Tensor, from_unit
from tinydpc.control import default, plants, scenarios
from tinydpc.control.controller import Controller, Memory
from tinydpc.control.plants import Plants
from tinydpc.control.region import Region, survey
from tinydpc.control.rig import Rig
from tinydpc.errors import InputError
from tinydpc.export import fixed, twin
from tinydpc.logs.runs import Run
from tinydpc.problem import Problem

MAX_SAMPLES = 1_000_000
SETTLING_TIMES = 6  # how long a level is held by default
CHUNK = 500  # samples in each rollout of a long run, which bounds its memory


class Shipped:
    """The integer controller as a rollout's policy. The twin keeps its own memory.

    With `played`, (time, nu, batch), those inputs are applied in place of the controller's.
    """

    def __init__(self, c: Controller, batch: int, played: Array | None = None) -> None:
        self.twin, self.played = twin.Twin(fixed.quantise(c), batch), played
        self.spans = np.tile(c.y_range, (c.preview + 1, 1))
        self.seen: list[tuple[Array, Tensor]] = []  # each sample's readings and status

    def __call__(
        self, c: Controller, memory: Memory, y: Array, window: Array
    ) -> tuple[Array, Array, Memory]:
        if self.played is None:
            u, status = self.twin.step(y, from_unit(window, self.spans))
        else:
            u, status = self.played[len(self.seen)], np.zeros(y.shape[1], int)
        self.seen.append((y.astype(np.float32), status))
        return u, u, memory


@np.errstate(all="ignore")
def follow(
    model: models.Model,
    region: Region,
    c: Controller,
    rigs: Plants,
    start: tuple[Array, Array],
    r: Array,
    loads: Array,
    rng: np.random.Generator | None = None,
    played: Array | None = None,
) -> Run:
    """From `start` = (x, u) and a reset, along setpoints and loads of (time, signal, batch).

    The run's arrays have the batch as a last axis. With no `rng` the sensors have no noise.
    """
    state = scenarios.at_rest(model, c, rigs, *start, loads[0])
    policy, xs, us = Shipped(c, r.shape[2], played), [state.x[None]], []
    held = [np.pad(a, [(0, c.preview + 1), (0, 0), (0, 0)], mode="edge") for a in (r, loads)]
    for first in range(0, len(r), CHUNK):
        setpoints, load = (a[first : first + CHUNK + c.preview + 1] for a in held)
        scenario = scenarios.build(model, region, c, rigs, state, setpoints, load, rng)
        run = dpc.rollout(model, region, c, scenario, policy)
        state = run.end
        xs.append(run.x)
        us.append(run.u)
    y, status = map(np.array, zip(*policy.seen, strict=True))
    return Run(r, y.astype(float), np.concatenate(us), np.concatenate(xs)[:-1], status)


def column(run: Run, i: int) -> Run:
    """One plant's run, out of a batch."""
    return Run(run.r[..., i], run.y[..., i], run.u[..., i], run.x[..., i], run.status[..., i])


def simulate(rig: Rig, c: Controller, reference: Array, played: Array | None = None) -> Run:
    """The `sim` port: the integer controller, in Python, against a model.

    Each disturbance starts in the middle of its range, and steps within the middle half of it.
    """
    model, region = rig.model, replace(plants.widened(rig.model), noise=rig.noise)
    spans = plants.loads(model, region)
    unit = np.zeros((len(reference), len(spans), 1))
    hold = SETTLING_TIMES * region.settling
    for i in range(len(model.problem.disturbances)):
        first = min(hold * (3 + i) // 2, len(unit) - 1)
        unit[first:, i] = sysid.aprbs(len(unit) - first, np.array([[-0.5, 0.5]]), hold, rig.rng)
    nominal = plants.given(region, {}, model.delays[:, None])
    start, r = (rig.x, scenarios.first_input(model, region)), reference[:, :, None]
    run = follow(model, region, c, nominal, start, r, from_unit(unit, spans), rig.rng, played)
    lost = scenarios.ran_away(region, run.x).any(axis=(1, 2))
    stopped = f"The plant ran away after {lost.argmax() * c.period:g} s." if lost.any() else None
    return replace(column(run, 0), stopped=stopped)


def steps(problem: Problem, region: Region) -> Array:
    """The default reference, (time, tracked outputs): the problem's levels, or six of our own."""
    unit = np.array([[-0.4, 0.5, -0.8, 0.8, 0.2, -0.2]])
    turns = np.vstack([np.roll(unit, i) for i in range(len(problem.tracked))])
    levels = np.array(problem.experiment.levels or from_unit(turns, problem.setpoints).T)
    seconds = problem.experiment.hold
    hold = max(round(seconds / problem.period), 1) if seconds else SETTLING_TIMES * region.settling
    if hold * len(levels) > MAX_SAMPLES:
        raise InputError(f"an experiment may have at most {MAX_SAMPLES:,} samples")
    return np.repeat(levels, hold, axis=0)


def skipped(problem: Problem, region: Region, samples: int) -> int:
    """The samples of start-up that the RMSE leaves out; never the whole run."""
    seconds, default = problem.experiment.skip, SETTLING_TIMES // 2 * region.settling
    skip = default if seconds is None else round(seconds / problem.period)
    return skip if skip < samples else 0


def make_rig(model: models.Model, seed: int) -> Rig:
    region = survey(model)
    return Rig(model, region.rest, region.noise, seed)


def excitation(problem: Problem, region: Region, rng: np.random.Generator) -> Array:
    """The inputs of an identification experiment, (time, nu): pseudo-random steps."""
    steady = np.column_stack([region.steady_u.min(axis=1), region.steady_u.max(axis=1)])
    given = [u.excite for u in problem.inputs.values()]
    span = np.array([levels or row for levels, row in zip(given, steady, strict=True)])
    return sysid.aprbs(problem.identify.samples, span, region.settling, rng)


def excite(model: models.Model, seed: int) -> Run:
    """One simulated identification experiment.

    A plant that cannot be left alone is held by an LQ regulator, and its reference is stepped.
    """
    problem, region, rig = model.problem, plants.widened(model), make_rig(model, seed)
    linear = replace(problem, controller=replace(problem.controller, form="lqi"))
    regulator = default.build(replace(model, problem=linear), region, rig.rng)
    c, samples = regulator.controller(regulator.weights), problem.identify.samples
    if plants.stable(region):
        u, r = (
            excitation(problem, region, rig.rng),
            np.zeros((samples, len(problem.tracked))),
        )
        return replace(simulate(rig, c, r, u[:, :, None]), r=r * np.nan, stopped=None)
    inner = 0.8 * problem.setpoints + 0.2 * region.y[problem.tracked]
    run = simulate(rig, c, sysid.aprbs(samples, inner, region.settling, rig.rng))
    away = np.abs(run.y[:, problem.tracked] - run.r) > np.diff(problem.setpoints).T
    if run.stopped or away[samples // 2 :].mean() > 0.5:
        return replace(
            run,
            stopped="The recording's own regulator, which holds this unstable plant, lost it. "
            "So the log shows nothing of use. Narrow `setpoints`, or give a log of your own.",
        )
    return run


def scores(problem: Problem, run: Run, skip: int) -> dict[str, Any]:
    """RMSE after the first `skip` samples, and how many samples of all broke a limit."""
    squares = (run.y[:, problem.tracked] - run.r)[skip if skip < len(run.r) else 0 :] ** 2
    squares = squares[np.isfinite(squares).all(axis=1)]
    limits = np.vstack([problem.state_limits, problem.input_limits])
    both = np.hstack([run.x, run.u])
    return {
        "rmse": float(np.sqrt(squares.mean())) if squares.size else None,
        "rmse_by_output": np.sqrt(squares.mean(axis=0)).tolist() if squares.size else None,
        "violations": int(((both < limits[:, 0]) | (both > limits[:, 1])).any(axis=1).sum()),
        "samples": len(run.y),
        "lost": int(np.isnan(run.y).any(axis=1).sum()),
        "flagged": int(np.count_nonzero(run.status)),
    }


def summary(metrics: dict[str, Any]) -> str:
    rmse = ", ".join(f"{value:.4g}" for value in metrics["rmse_by_output"] or []) or "unknown"
    lines = [
        f"  RMSE {rmse}; of {metrics['samples']} samples, {metrics['violations']} broke a limit, "
        f"{metrics['flagged']} raised a status flag and {metrics['lost']} were lost"
    ]
    if cycles := metrics["step_cycles"]:
        source = "the emulator's estimate" if metrics["port"] == "emulator" else "the board's count"
        lines.append(f"  Slowest control step: {cycles:,.0f} cycles, by {source}")
    return "\n".join(lines)


def to_csv(problem: Problem, run: Run) -> str:
    """Nine digits, which give a float32 back exactly. What is not known is an empty cell."""
    tracked = [f"r_{name}" for name, y in problem.outputs.items() if y.setpoints]
    wanted = tracked if len(tracked) > 1 else ["r"]
    header = ["time", *wanted, *problem.outputs, *problem.measured, *problem.inputs, "status"]
    time = problem.period * np.arange(len(run.y))
    table = np.column_stack([time, run.r, run.y, run.u, run.status])
    row = ",".join(["%.9g"] * len(header)) + "\n"
    body = "".join(row % tuple(values) for values in table.tolist())
    return ",".join(header) + "\n" + body.replace("nan", "")


if __name__ == "__main__":
    from tinydpc.cli import main_of

    main_of("experiment")
