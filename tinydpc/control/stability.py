"""A penalty on the linear loop's gain margin, which a rollout is too short to see.

A slow oscillation hardly grows within one rollout, and what lowers its error there often feeds it
later. Near the target the law is linear, so its growth can be had from powers of a matrix.
"""

from itertools import product
from typing import cast

import numpy as np

from tinydpc import models
from tinydpc.arrays import Scale, Tensor
from tinydpc.control import observer, recipe
from tinydpc.control.controller import Controller
from tinydpc.control.region import Region


def loop(model: models.Model, region: Region, c: Controller, gain: Scale) -> Tensor:
    """The matrix that advances (x, s, q) about the middle setpoint, with `gain` on the inputs."""
    (nx, nu), ns, ny = region.b.shape, c.update.shape[0], len(region.y)
    n, nc = nx + ns + c.queue * nu, c.gains.shape[0] // nu
    x, s, q = np.split(np.eye(n), [nx, nx + ns])
    y = region.c @ (region.x_scale * x) * (2 / np.diff(c.y_range))[:ny]
    v = np.vstack([s, q, y, np.zeros((c.features.shape[1] - len(s) - len(q) - ny, n))])
    u = np.eye(nu * nc)[nc - 1 :: nc] @ c.gains @ c.features @ v
    sent = [u, *q.reshape(c.queue, nu, n)]
    felt = sum(observer.share(model.delays - j)[:, None] * each for j, each in enumerate(sent))
    moved = region.a @ (region.x_scale * x) + region.b @ (gain * np.diff(c.u_range) / 2 * felt)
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


def penalty(model: models.Model, region: Region, c: Controller) -> Scale:
    """By how much the loop fails to die out in a settling time, with more or less gain."""
    problem, nu = model.problem, len(region.u)
    if problem.controller.form == "paper" or c.queue * nu > recipe.LONGEST_QUEUE:
        return 0.0
    settling, found = region.settling + c.queue, np.zeros(())
    for (more, weight), sign, row in product(recipe.LINEAR_MARGINS, (1, -1), np.eye(nu)):
        gain = (more * max(problem.verify.gain_margin, 1)) ** (sign * row[:, None])
        rate = growth(loop(model, region, c, gain), recipe.WATCHED * settling)
        found = found + weight * np.maximum(settling * rate + recipe.DECAY, 0.0)
    return found
