"""Penalties on the default controller's shape near its target, where rollouts show little.

A loop creeps into a false equilibrium too slowly for a rollout to see, and a kink beside the
target costs no tracking until it eats the gain margin. So the law is probed there directly.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.linalg import null_space

from tinydpc.arrays import Array, Tensor
from tinydpc.control.observer import Observer

PROBES = 1024
PUSH = 0.5  # the least share of the LQ law's push that training should leave
BEND = 0.2  # the weight of a bend, against that of a lack of push


@dataclass(frozen=True)
class Probes:
    errors: Array  # x - xt, the preview and u[k-1] - ut, at rest off the target
    off: Array  # the features there
    on: Array  # the features on the target, in the same context
    size: Array  # of each nudge, in usual sizes of the features
    nudge: Array  # a small move of the features, with the reference still


def draw(
    model: Observer, ahead: int, spans: Array, usual: Array, rng: np.random.Generator
) -> Probes:
    """Rests from 0.3 % to 10 % off the target, and nudges of 0.3 % to 3 %, in random contexts.

    `ahead` counts the preview's features; `spans` and `usual` are columns with a row per feature.
    """
    ny, nu = len(model.c), model.b.shape[1]
    nx = len(model.a) - ny
    equilibria = null_space(np.hstack([np.eye(nx) - model.a[:nx, :nx], -model.b[:nx]]))
    rest = equilibria @ rng.normal(size=(equilibria.shape[1], PROBES))
    rest *= np.geomspace(0.003, 0.1, PROBES) / np.linalg.norm(rest, axis=0)
    errors = np.vstack([rest[:nx], np.zeros((ahead, PROBES)), rest[nx:]])

    moving = nx + ahead + nu + 2 * ny  # the errors and the surprises; the context follows
    on = np.zeros((len(spans), PROBES))
    on[moving:] = rng.uniform(-1, 1, on[moving:].shape)
    on[-ny:] /= 2  # the mean of d seldom fills its range
    off = np.vstack([errors / spans[: len(errors)], on[len(errors) :]])

    size = np.geomspace(0.003, 0.03, PROBES)
    nudge = rng.normal(size=on.shape) * (usual / spans) * size
    nudge[nx : nx + ahead] = nudge[moving:] = 0
    return Probes(errors, off, on, size, nudge)


def penalty(at: Probes, net: Callable[[Tensor], Tensor], gain: Tensor, lq_gain: Array) -> Tensor:
    """The lack of push, and the bend. At a false equilibrium the push, u - u[k-1], is zero."""
    previous, centre = at.errors[-len(lq_gain) :], net(at.on)
    push = gain @ at.errors + net(at.off) - centre - previous
    lq_push = lq_gain @ at.errors - previous
    share = np.sum(push * (lq_push / np.sum(lq_push**2, axis=0)), axis=0)
    bend = net(at.on + at.nudge) + net(at.on - at.nudge) - 2 * centre
    return np.mean(np.maximum(PUSH - share, 0.0)) + BEND * np.mean(np.abs(bend) / at.size)
