"""The poles of the closed loop, linearised at its equilibria."""

from dataclasses import replace

import numpy as np

from tinydpc import dpc, models, newton
from tinydpc.arrays import Array, Scale, leaves, refill
from tinydpc.control import plants, scenarios
from tinydpc.control.controller import Controller
from tinydpc.control.region import Region


def of(model: models.Model, region: Region, c: Controller, r: Array) -> Array:
    """At each column of setpoints r, as rows of (real, imaginary); none if a loop has no rest.

    These are the float controller's, since an integer one has no slopes.
    """
    model, count = replace(model, actuator=None), r.shape[1]
    r = (
        0.999 * r + 0.001 * region.y[model.problem.tracked]
    )  # off the corner of the reference's clip
    rigs = plants.given(region, {}, np.tile(model.delays[:, None], count))
    load = plants.loads(model, region).mean(axis=1, keepdims=True).repeat(count, axis=1)
    x, u, _ = plants.settle(model, region, rigs, r, load)
    rest = scenarios.at_rest(model, c, rigs, x, u, load)
    rest = replace(rest, memory=replace(rest.memory, innovation=1 + rest.memory.innovation))
    signals = (np.tile(a, (c.preview + 2, 1, 1)) for a in (r, load))
    scenario = scenarios.build(model, region, c, rigs, rest, next(signals), next(signals), None)

    # The loop's state, as one vector of scaled deviations from that rest.
    scales: dict[str, Scale] = {
        ".x": region.x_scale,
        ".past": region.u_scale,
        ".memory.s": 1,
        ".memory.q": 1,
    }
    origin = {name: leaves(rest)[name] for name in scales}
    ends = np.cumsum([a.size // count for a in origin.values()])

    def one_sample(z: Array) -> Array:
        parts = zip(origin.items(), np.split(z, ends[:-1]), strict=True)
        moved = {name: a + scales[name] * part.reshape(a.shape) for (name, a), part in parts}
        end = leaves(
            dpc.rollout(model, region, c, replace(scenario, start=refill(rest, moved))).end
        )
        return np.vstack([((end[n] - a) / scales[n]).reshape(-1, count) for n, a in origin.items()])

    z, found = newton.solve(lambda z: one_sample(z) - z, np.zeros((ends[-1], count)))
    if not found.all():
        return np.zeros((0, 2))
    poles = np.linalg.eigvals(newton.jacobian(one_sample, z, np.full((len(z), 1), 1e-6))).ravel()
    return np.column_stack([poles.real, poles.imag])
