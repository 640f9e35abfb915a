"""Run, log, score: experiments on a port, and the simulated runs behind verify and compare."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tinydpc import (
    device,
    dpc,
    fixed,
    forms,
    models,
    newton,
    optimal,
    references,
    stability,
    sysid,
    twin,
    verification,
)
from tinydpc.arrays import Array, Tensor
from tinydpc.controller import Controller, from_unit, to_unit
from tinydpc.errors import InputError
from tinydpc.problem import Problem
from tinydpc.region import Region

MAX_SAMPLES = 1_000_000
SETTLING_TIMES = 6  # how long a level is held by default


@dataclass(frozen=True)
class Run:
    """One row a sample, in the plant's units; NaN where a value was lost or is not known."""

    r: Array  # (time, tracked outputs)
    y: Array
    u: Array
    x: Array
    status: NDArray[Any]  # the flags of dpc_step
    cycles: float | None = None  # of the slowest step on a board
    stopped: str | None = None  # why it ended early


# ---- Experiments ----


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


def make_rig(model: models.Model, seed: int) -> models.Rig:
    region = models.survey(model)
    return models.Rig(model, region.rest, region.noise, seed)


def simulate(rig: models.Rig, c: Controller, reference: Array) -> Run:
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


def on_board(model: models.Model, port: str, image: Path, samples: Array, **options: Any) -> Run:
    """A run of the firmware, real or emulated; `options` are those of `device.run`."""
    got = device.run(port, image, samples, **options)
    r, y, u = got.r[:, None], got.y[:, None], got.u[:, None]
    cycles = float(np.nanmax(got.cycles)) if np.isfinite(got.cycles).any() else None
    return Run(r, y, u, _states_seen(model, y), got.status, cycles, got.stopped)


def _states_seen(model: models.Model, y: Array) -> Array:
    """The states that a board's log shows: the measured one, and the one that is its rate."""
    problem = model.problem
    x = np.full((len(y), len(problem.states)), np.nan)
    if state := next(iter(problem.outputs.values())).state:
        row, u = list(problem.states).index(state), problem.input_limits.mean(axis=1)[:, None]
        slopes = newton.jacobian(lambda x: model.dynamics(x, u, model.parameters), model.guess())
        x[:, row] = y[:, 0]
        if not model.discrete and np.allclose(np.sort(slopes[0, row]), np.eye(x.shape[1])[-1]):
            # Over four samples, so that the sensor's steps are not mistaken for speed.
            x[2:-2, slopes[0, row].argmax()] = (y[4:, 0] - y[:-4, 0]) / (4 * problem.period)
    return x


def excite(model: models.Model, port: str, image: Path | None, seed: int) -> Run:
    """One identification experiment: pseudo-random steps on the inputs.

    On `sim`, a plant that cannot be left alone is held by an LQI, and its reference is stepped.
    """
    problem, region, rig = model.problem, models.survey(model), make_rig(model, seed)
    rng, samples = np.random.default_rng(seed), problem.identify.samples
    steady = np.column_stack([region.steady_u.min(axis=1), region.steady_u.max(axis=1)])
    given = [u.excite for u in problem.inputs.values()]
    span = np.array([levels or row for levels, row in zip(given, steady, strict=True)])
    u = sysid.aprbs(samples, span, region.settling, rng)
    if image:
        return on_board(model, port, image, u[:, 0], mode="input", controller_hash=None, rig=rig)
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


# ---- Verification ----


def _integer_policy(
    c: Controller, integer: twin.Twin, scenario: dpc.Arrays, flags: list[Any]
) -> dpc.Policy:
    spans = np.tile(c.y_range, (c.preview + 1, 1))

    def policy(k: int, s: Tensor, y: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        u, status = integer.step(y, from_unit(scenario["windows"][k], spans))
        flags.append(status)
        return u, u, s  # the twin keeps its own state

    return policy


@np.errstate(all="ignore")
def trials(
    model: models.Model, c: Controller, seed: int, integer: bool = True
) -> verification.Trials:
    """Random plants follow random references for four rollouts, then hold the last setpoint."""
    problem, region, runs = model.problem, dpc.widened(model), model.problem.verify.runs
    rng = np.random.default_rng([seed, dpc.VERIFICATION])
    episodes = dpc.Episodes(model, region, c, runs, rng, training=False)
    waiting = -(-SETTLING_TIMES * region.settling // episodes.length)
    bits, flags = twin.Twin(fixed.quantise(c), runs), [np.zeros(runs, int)]
    limits, span = problem.state_limits, np.diff(problem.setpoints)
    kept, errors = np.ones(runs, bool), []
    for part in range(4 + integer * (waiting + 2)):
        scenario = episodes.draw(flat=part >= 4)
        bit_exact = _integer_policy(c, bits, scenario, flags)
        policy = bit_exact if integer else dpc.float_policy(c, scenario)
        run = dpc.rollout(model, region, policy, scenario)
        episodes.advance(run.end)
        inside = (limits[:, :1] <= run.x) & (run.x <= limits[:, 1:])
        kept &= (inside & (np.abs(run.x - region.x) < 0.99 * dpc.leash(region))).all(axis=(0, 1))
        errors.append(np.nan_to_num((run.y - scenario["r"])[:, problem.tracked] / span, nan=1e3))
    reachable = dpc.settle(model, region, episodes.now, scenario["r"][-1, problem.tracked])[2]
    return verification.Trials(
        kept=kept,
        offset=np.abs(np.concatenate(errors[-2:]).mean(axis=0)).max(axis=0)[reachable],
        clamped=np.bitwise_or.reduce(flags) & fixed.CLAMPED > 0,
        rmse=float(np.sqrt(np.mean(np.square(errors[:4])))),
    )


def loops(model: models.Model, c: Controller) -> list[stability.Loop]:
    """The nominal closed loop, linearised at 13 setpoints along the range, and at its corners."""
    problem, region, p = model.problem, models.survey(model), model.parameters
    along = from_unit(np.linspace(-1, 1, 13)[None], problem.setpoints)
    r = np.unique(np.hstack([along, region.steady_y[problem.tracked]]).round(9), axis=1)
    r = 0.999 * r + 0.001 * region.y[problem.tracked]  # off the corner of the reference's clip
    x, u, _ = model.equilibrium(r, p, region.x, region.u)
    step, output = (lambda x, u: model.step(x, u, p)), (lambda x: model.output(x, p))
    return [stability.examine(step, output, c, x[:, [i]], u[:, [i]]) for i in range(r.shape[1])]


# ---- Comparison ----


def mismatches(model: models.Model, region: Region) -> tuple[list[str], dpc.Arrays]:
    """The model; its least certain parameter (or its gain) at either end; one sample of delay."""
    spreads, gain = dpc.spreads(model, region), model.problem.robustness.gain
    name = max(spreads, key=lambda name: spreads[name][1] / spreads[name][0], default="gain")
    low, high = spreads.get(name, (1 - gain, 1 + gain))
    factors = np.array([1, low, high, 1])
    gains = np.ones((len(region.u), 4)) * (1 if spreads else factors)
    plants = {
        "lag": gains * np.array([[[1, 1, 1, 0]], [[0, 0, 0, 1]]]),
        "offset": (1 - gains) * region.u,
    }
    if spreads:
        plants[f"p.{name}"] = model.parameters[name] * factors
    return ["nominal", f"{name} x{low:.2f}", f"{name} x{high:.2f}", "delay 1"], plants


@np.errstate(all="ignore")
def follow(
    model: models.Model, region: Region, c: Controller, plants: dpc.Arrays, reference: Array
) -> list[Run]:
    """The integer controller on each of the plants, with the sensors' noise."""
    problem, length, batch = model.problem, len(reference), plants["lag"].shape[-1]
    r = np.tile(region.y, (length + c.preview, 1, batch))
    r[:, problem.tracked] = np.pad(reference, [(0, c.preview), (0, 0)], mode="edge")[:, :, None]
    noise = region.noise * np.random.default_rng(0).normal(size=r.shape)
    scenario = plants | {
        "x": np.repeat(region.rest, batch, axis=1),
        "s": np.zeros((1, batch)),
        "past": np.tile(dpc.resting_input(model, region), (1, 1, batch)),
        "load": np.tile(plants["offset"], (length, 1, 1)),
        "noise": noise,
        "r": r[:length],
        "windows": references.windows(to_unit(r, c.y_range), c.preview),
    }
    flags: list[Any] = []
    policy = _integer_policy(c, twin.Twin(fixed.quantise(c), batch), scenario, flags)
    run = dpc.rollout(model, region, policy, scenario)
    x, y = (np.concatenate([a[:1], a[:-1]]) for a in (run.x, run.y))  # x[k], to go with r[k]
    return [
        Run(reference, y[..., i], run.u[..., i], x[..., i], np.array(flags)[:, i])
        for i in range(batch)
    ]


def floor(model: models.Model, region: Region, plant: dpc.Arrays, reference: Array) -> Run:
    """One plant's optimal responses to the steps of `reference`.

    Each starts from the last level's equilibrium when the preview shows the step. The optimiser
    knows the plant and its exact state, and is spared noise and the driver's rounding.
    """
    problem, p, gain = model.problem, dpc.parameters(model, plant), plant["lag"].sum(axis=0)

    def step(x: Tensor, u: Tensor) -> tuple[Tensor, Tensor]:
        x = model.bound(model.step(x, gain * u + plant["offset"], p))
        return x, model.output(x, p)

    changes = np.flatnonzero(np.diff(reference, axis=0).any(axis=1)) + 1
    x, u, _ = dpc.settle(model, region, plant, reference[np.r_[0, changes]].T)
    level = np.searchsorted(changes, np.arange(len(reference)), side="right")
    xs, us, ys = x.T[level], u.T[level], model.output(x, p).T[level]
    if changes.size:
        lead = max(problem.controller.preview - plant["lag"][:, 0, 0].argmax(), 0)
        shortest = np.diff(np.r_[0, changes, len(reference) - 1]).min()
        time = np.arange(min(lead + 2 * region.settling, shortest))[:, None]
        k = time + np.maximum(changes - lead, 0)  # (time, step)
        guess, target = us[k].swapaxes(1, 2), ys[k + 1].swapaxes(1, 2)
        best = optimal.trajectories(problem, region, step, x[:, :-1], guess, target)
        us[k], xs[k + 1], ys[k + 1] = (a.swapaxes(1, 2) for a in best)
    return Run(reference, ys, us, xs, np.zeros(len(reference), int))


def comparison(table: dict[str, dict[str, Any]]) -> str:
    """`table` holds the scores of each controller in each case."""
    names = "".join(f"{name:16}" for name in table["nominal"])
    lines = ["Simulated RMSE (samples outside a limit)", f"  {'':18}{names}lowest RMSE"]
    for case, row in table.items():
        cells = "".join(f"{s['rmse']:.4g} ({s['violations']})".ljust(16) for s in row.values())
        rivals = {name: scored["rmse"] for name, scored in row.items() if name != "optimal"}
        lines.append(f"  {case:18}{cells}{min(rivals, key=rivals.__getitem__)}")
    return "\n".join(lines)


if __name__ == "__main__":
    from tinydpc.cli import main_of

    main_of("experiment")
