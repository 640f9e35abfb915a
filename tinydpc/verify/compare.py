"""The controller beside LQIs and the optimum, on the model and on plants that differ from it."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from tinydpc import models, run_experiment
from tinydpc.arrays import Array, Tensor, leaves, refill
from tinydpc.control import plants, scenarios
from tinydpc.control.controller import Controller
from tinydpc.control.plants import Plants
from tinydpc.control.region import Region
from tinydpc.logs.runs import Run
from tinydpc.verify import margins, optimal


@dataclass(frozen=True)
class Comparison:
    table: dict[str, dict[str, Any]]  # the scores of each controller on each plant
    nominal: dict[str, Run]
    report: str


def rivals(model: models.Model) -> dict[str, models.Model]:
    """The problems of the LQIs. A linear law cannot both ride a state limit and be quick."""
    p = model.problem
    careful = replace(p, controller=replace(p.controller, form="lqi"))
    found = {"LQI": careful}
    if np.isfinite(p.state_limits).any():
        loss, robustness = replace(p.loss, state_limits=0.0), replace(p.robustness, held=0.0)
        found["fast LQI"] = replace(careful, loss=loss, robustness=robustness)
    return {name: replace(model, problem=problem) for name, problem in found.items()}


def comparison(model: models.Model, controllers: Mapping[str, Controller]) -> Comparison:
    """The integer controllers follow the default steps, with sensor noise; then loads step."""
    problem, region = model.problem, plants.widened(model)
    r, (cases, rigs) = run_experiment.steps(problem, region), _mismatches(model, region)
    load = plants.loads(model, region).mean(axis=1, keepdims=True)
    x, u = (a.repeat(len(cases), 1) for a in (region.rest, scenarios.first_input(model, region)))
    signals = r[:, :, None].repeat(len(cases), 2), np.tile(load, (len(r), 1, len(cases)))
    runs = {}
    for name, c in controllers.items():
        run = run_experiment.follow(
            model, region, c, rigs, (x, u), *signals, np.random.default_rng(0)
        )
        runs[name] = [run_experiment.column(run, i) for i in range(len(cases))]
    singles = (
        refill(rigs, {k: a[..., [i]] for k, a in leaves(rigs).items()}) for i in range(len(cases))
    )
    runs["optimal"] = [_floor(model, region, plant, r, load) for plant in singles]

    skip = run_experiment.skipped(problem, region, len(r))
    table = {
        case: {name: run_experiment.scores(problem, each[i], skip) for name, each in runs.items()}
        for i, case in enumerate(cases)
    }
    names = "".join(f"{name:16}" for name in runs)
    lines = ["Simulated RMSE (samples outside a limit)", f"  {'':18}{names}"]
    for case, row in table.items():
        cells = "".join(f"{s['rmse']:.4g} ({s['violations']})".ljust(16) for s in row.values())
        lines.append(f"  {case:18}{cells}".rstrip())
    lines.append("Simulated load steps")
    for name, c in controllers.items():
        steps = margins.load_steps(model, region, c)
        table["nominal"][name]["load_steps"] = [asdict(step) for step in steps]
        lines += [f"  {name:18}{step}" for step in steps]
    return Comparison(table, {name: each[0] for name, each in runs.items()}, "\n".join(lines))


def _mismatches(model: models.Model, region: Region) -> tuple[list[str], Plants]:
    """The model; its least certain parameter (or its gain) at either end; one sample of delay."""
    spreads, gain = plants.spreads(model, region), model.problem.robustness.gain
    name = max(spreads, key=lambda name: spreads[name][1] / spreads[name][0], default="gain")
    low, high = spreads.get(name, (1 - gain, 1 + gain))
    factors, delay = np.array([1, low, high, 1]), model.delays[:, None] + [0, 0, 0, 1]
    parameters = {name: model.parameters[name] * factors} if spreads else {}
    rigs = plants.given(region, parameters, delay, 1 if spreads else factors)
    return ["nominal", f"{name} x{low:.2f}", f"{name} x{high:.2f}", "delay 1"], rigs


def _floor(model: models.Model, region: Region, plant: Plants, r: Array, load: Array) -> Run:
    """One plant's optimal responses to the steps of r.

    Each starts from the last level's equilibrium, a delay after the preview shows the step. The
    optimiser knows the plant and its exact state, and is spared noise, slew and rounding.
    """
    problem, p, gain = model.problem, plants.values(model, plant, load), plant.lag.sum(axis=0)

    def step(x: Tensor, u: Tensor) -> tuple[Tensor, Tensor]:
        x = model.bound(model.step(x, gain * u + plant.offset, p))
        return x, model.output(x, p)

    changes = np.flatnonzero(np.diff(r, axis=0).any(axis=1)) + 1
    lead = problem.controller.preview - int(plants.delays(plant).min())
    starts, time = np.clip(changes - lead, 0, len(r) - 2), np.arange(len(r))
    x, u, _ = plants.settle(model, region, plant, r[np.r_[0, changes]].T, load)
    level, y = np.searchsorted(starts, time, side="right"), model.output(x, p).T
    xs, us, ys = x.T[level], u.T[level], y[level]
    if changes.size:
        shortest = np.diff(np.r_[starts, len(r) - 1]).min()
        k = np.arange(min(max(lead, 0) + 2 * region.settling, shortest))[:, None] + starts
        guess, target = us[k], y[np.searchsorted(changes, k + 1, side="right")]
        best = optimal.trajectories(
            problem, region, step, x[:, :-1], guess.swapaxes(1, 2), target.swapaxes(1, 2)
        )
        us[k], xs[k + 1], ys[k + 1] = (a.swapaxes(1, 2) for a in best)
        xs[starts], ys[starts] = x.T[:-1], y[:-1]
    return Run(r, ys, us, xs, np.zeros(len(r), int))
