"""Run, log, score: experiments on a simulated plant, and the results of any run."""

from dataclasses import replace
from typing import Any

import numpy as np

from tinydpc import dpc, models, sysid
from tinydpc.arrays import Array, from_unit
from tinydpc.control import forms
from tinydpc.control.controller import Controller
from tinydpc.control.region import Region, survey
from tinydpc.control.rig import Rig
from tinydpc.errors import InputError
from tinydpc.export import fixed, twin
from tinydpc.logs.runs import Run
from tinydpc.problem import Problem

MAX_SAMPLES = 1_000_000
SETTLING_TIMES = 6  # how long a level is held by default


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


def simulate(rig: Rig, c: Controller, reference: Array) -> Run:
    """The `sim` port: the integer controller, in Python, against a model."""
    integer, problem = twin.Twin(fixed.quantise(c)), rig.model.problem
    r = np.tile(c.y_range.mean(axis=1), (len(reference) + c.preview, 1))
    r[:, problem.tracked] = np.pad(reference, [(0, c.preview), (0, 0)], mode="edge")
    rows = []
    for k in range(len(reference)):
        y = rig.measure().astype(np.float32).astype(float)
        u, status = integer.step(y, r[k : k + c.preview + 1].reshape(-1, 1))
        rows.append((y[:, 0], u[:, 0], rig.x[:, 0].copy(), status[0]))
        rig.advance(rig.model.actuate(u), problem.period)
    y, u, x, status = map(np.array, zip(*rows, strict=True))
    run = Run(reference, y, u, x, status)
    return run if np.isfinite(run.x).all() else replace(run, stopped="The model diverged.")


def excitation(problem: Problem, region: Region, rng: np.random.Generator) -> Array:
    """The inputs of an identification experiment, (time, nu): pseudo-random steps."""
    steady = np.column_stack([region.steady_u.min(axis=1), region.steady_u.max(axis=1)])
    given = [u.excite for u in problem.inputs.values()]
    span = np.array([levels or row for levels, row in zip(given, steady, strict=True)])
    return sysid.aprbs(problem.identify.samples, span, region.settling, rng)


def excite(model: models.Model, seed: int) -> Run:
    """One simulated identification experiment.

    A plant that cannot be left alone is held by an LQI, and its reference is stepped.
    """
    problem, region, rig = model.problem, survey(model), make_rig(model, seed)
    rng, samples = np.random.default_rng(seed), problem.identify.samples
    u = excitation(problem, region, rng)
    if np.abs(np.linalg.eigvals(region.a)).max() > 1 - 1e-6:
        lqi = forms.lqi(problem, dpc.widened(model))
        inner = 0.8 * problem.setpoints + 0.2 * region.y[problem.tracked]
        reference = sysid.aprbs(samples, inner, region.settling, rng)
        return simulate(rig, lqi.controller(lqi.weights), reference)
    x, y = (a[:samples, :, 0] for a in models.simulate(model, region.rest, u[:, :, None]))
    y = y + region.noise.T * rng.normal(size=y.shape)
    return Run(np.full((samples, len(problem.tracked)), np.nan), y, u, x, np.zeros(samples, int))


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
    header = ["time", *wanted, *problem.outputs, *problem.inputs, "status"]
    time = problem.period * np.arange(len(run.y))
    table = np.column_stack([time, run.r, run.y, run.u, run.status])
    row = ",".join(["%.9g"] * len(header)) + "\n"
    body = "".join(row % tuple(values) for values in table.tolist())
    return ",".join(header) + "\n" + body.replace("nan", "")


if __name__ == "__main__":
    from tinydpc.cli import main_of

    main_of("experiment")
