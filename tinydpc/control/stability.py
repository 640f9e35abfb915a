"""A penalty on the linear loop's gain margin, which a rollout is too short to see.

A slow oscillation hardly grows within one rollout, and what lowers its error there often feeds it
later. Near the target the law is linear, so its growth can be had from powers of a matrix.
"""

from itertools import product
from typing import NamedTuple, cast

import numpy as np

from tinydpc import models
from tinydpc.arrays import Array, Scale, Tensor, from_unit
from tinydpc.control import controller, observer, recipe
from tinydpc.control.controller import Controller
from tinydpc.control.region import Region, readings, secants


class Rest(NamedTuple):
    """The model linearised at one setpoint, and the controller's context there."""

    a: Array
    b: Array
    c: Array
    context: Array


def rests(model: models.Model, region: Region, c: Controller) -> list[Rest]:
    """At both ends of the setpoints. The gains are linear in the context, and lie between."""
    if model.problem.controller.form == "paper" or c.queue * len(region.u) > recipe.LONGEST_QUEUE:
        return []
    found, nc = [], len(c.gains) // len(region.u)
    for end in (-1.0, 1.0):
        r = from_unit(np.full((1, 1), end), model.problem.setpoints)
        x, u, _ = model.equilibrium(r, model.parameters, region.x, region.u)
        y = readings(model, x, model.parameters)
        memory, seen = controller.steady_memory(c, y, u), controller.scale_reference(c, y)
        z = c.features @ np.vstack([memory.s, memory.q, *[seen] * (c.preview + 2), [1]])
        slopes = secants(model, x, u, region.x_scale, region.u_scale)
        found.append(Rest(*slopes, z[c.errors : c.errors + nc].clip(-1, 1)))
    return found


def loop(model: models.Model, region: Region, c: Controller, at: Rest, gain: Scale) -> Tensor:
    """The matrix that advances (x, s, q) near the rest, with `gain` on the inputs."""
    (nx, nu), ns, ny = at.b.shape, c.update.shape[0], len(at.c)
    n = nx + ns + c.queue * nu
    x, s, q = np.split(np.eye(n), [nx, nx + ns])
    y = at.c @ (region.x_scale * x) * (2 / np.diff(c.y_range))[:ny]
    v = np.vstack([s, q, y, np.zeros((c.features.shape[1] - len(s) - len(q) - ny, n))])
    u = np.kron(np.eye(nu), at.context.T) @ c.gains @ c.features @ v
    sent = [u, *q.reshape(c.queue, nu, n)]
    felt = sum(observer.share(model.delays - j)[:, None] * each for j, each in enumerate(sent))
    moved = at.a @ (region.x_scale * x) + at.b @ (gain * np.diff(c.u_range) / 2 * felt)
    return np.concatenate([moved / region.x_scale, c.update @ np.concatenate([v, u]), u, q[:-nu]])


def growth(matrix: Tensor, samples: int) -> Tensor:
    """The logarithm of the largest |pole|, from how much a power grows when it is squared.

    The power is the first of 2 that is at least `samples`. It is scaled to a norm of 1 throughout.
    """
    size = [np.sqrt(np.sum(matrix**2))]
    for _ in range(int(np.ceil(np.log2(samples))) + 1):
        matrix = (matrix / size[-1]) @ (matrix / size[-1])
        size.append(np.sqrt(np.sum(matrix**2)) + 1e-20)
    # log |M^(2n)| - log |M^n| is the last size's logarithm, plus log |M^n|.
    power = sum(np.log(each) / 2**k for k, each in enumerate(size[:-1]))
    return cast(Tensor, power + np.log(size[-1]) / 2 ** (len(size) - 2))


def penalty(model: models.Model, region: Region, c: Controller, places: list[Rest]) -> Tensor:
    """By how much the loop fails to die out in a settling time, with more or less gain."""
    factor = recipe.LINEAR_MARGIN * max(model.problem.verify.gain_margin, 1)
    settling, found = region.settling + c.queue, np.zeros(())
    for at, sign, row in product(places, (1, -1), np.eye(len(region.u))):
        matrix = loop(model, region, c, at, factor ** (sign * row[:, None]))
        rate = growth(matrix, recipe.WATCHED * settling)
        found = found + recipe.UNSTABLE * np.maximum(settling * rate + recipe.DECAY, 0.0)
    return found
