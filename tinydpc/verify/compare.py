"""The controller beside tuned LQIs and the optimum."""

from typing import Any

import numpy as np

from tinydpc import dpc, models
from tinydpc.arrays import Array, Tensor, to_unit
from tinydpc.control import references
from tinydpc.control.controller import Controller
from tinydpc.control.region import Region
from tinydpc.export import fixed, twin
from tinydpc.logs.runs import Run
from tinydpc.verify import optimal
from tinydpc.verify.trials import integer_policy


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
    policy = integer_policy(c, twin.Twin(fixed.quantise(c), batch), scenario, flags)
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
