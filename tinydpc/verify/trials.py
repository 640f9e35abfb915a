"""Simulated runs of the integer controller on random plants."""

from typing import Any

import numpy as np

from tinydpc import dpc, models, run_experiment
from tinydpc.arrays import Tensor, from_unit
from tinydpc.control.controller import Controller
from tinydpc.control.region import survey
from tinydpc.export import fixed, twin
from tinydpc.verify import poles, verdict


def integer_policy(
    c: Controller, integer: twin.Twin, scenario: dpc.Arrays, flags: list[Any]
) -> dpc.Policy:
    spans = np.tile(c.y_range, (c.preview + 1, 1))

    def policy(k: int, s: Tensor, y: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        u, status = integer.step(y, from_unit(scenario["windows"][k], spans))
        flags.append(status)
        return u, u, s  # the twin keeps its own state

    return policy


@np.errstate(all="ignore")
def trials(model: models.Model, c: Controller, seed: int, integer: bool = True) -> verdict.Trials:
    """Random plants follow random references for four rollouts, then hold the last setpoint."""
    problem, region, runs = model.problem, dpc.widened(model), model.problem.verify.runs
    rng = np.random.default_rng([seed, dpc.VERIFICATION])
    episodes = dpc.Episodes(model, region, c, runs, rng, training=False)
    waiting = -(-run_experiment.SETTLING_TIMES * region.settling // episodes.length)
    bits, flags = twin.Twin(fixed.quantise(c), runs), [np.zeros(runs, int)]
    limits, span = problem.state_limits, np.diff(problem.setpoints)
    kept, errors = np.ones(runs, bool), []
    for part in range(4 + integer * (waiting + 2)):
        scenario = episodes.draw(flat=part >= 4)
        bit_exact = integer_policy(c, bits, scenario, flags)
        policy = bit_exact if integer else dpc.float_policy(c, scenario)
        run = dpc.rollout(model, region, policy, scenario)
        episodes.advance(run.end)
        inside = (limits[:, :1] <= run.x) & (run.x <= limits[:, 1:])
        kept &= (inside & (np.abs(run.x - region.x) < 0.99 * dpc.leash(region))).all(axis=(0, 1))
        errors.append(np.nan_to_num((run.y - scenario["r"])[:, problem.tracked] / span, nan=1e3))
    reachable = dpc.settle(model, region, episodes.now, scenario["r"][-1, problem.tracked])[2]
    return verdict.Trials(
        kept=kept,
        offset=np.abs(np.concatenate(errors[-2:]).mean(axis=0)).max(axis=0)[reachable],
        clamped=np.bitwise_or.reduce(flags) & fixed.CLAMPED > 0,
        rmse=float(np.sqrt(np.mean(np.square(errors[:4])))),
    )


def loops(model: models.Model, c: Controller) -> list[poles.Loop]:
    """The nominal closed loop, linearised at 13 setpoints along the range, and at its corners."""
    problem, region, p = model.problem, survey(model), model.parameters
    along = from_unit(np.linspace(-1, 1, 13)[None], problem.setpoints)
    r = np.unique(np.hstack([along, region.steady_y[problem.tracked]]).round(9), axis=1)
    r = 0.999 * r + 0.001 * region.y[problem.tracked]  # off the corner of the reference's clip
    x, u, _ = model.equilibrium(r, p, region.x, region.u)
    step, output = (lambda x, u: model.step(x, u, p)), (lambda x: model.output(x, p))
    return [poles.examine(step, output, c, x[:, [i]], u[:, [i]]) for i in range(r.shape[1])]
