"""Guards: for a limited state that an input moves directly, the inputs that keep it within limits.

The observer's model predicts the state a few samples ahead, with the input held:

    x[k + ahead] = free (estimate, u[k-1]) + effect u

Solved for u at either limit, this gives a band in which the input must stay, much as a cascade
clamps its current demand. Training then moves the band and its edges.
"""

from dataclasses import dataclass

import numpy as np

from tinydpc import models
from tinydpc.arrays import Array, Tensor
from tinydpc.control import plants, recipe
from tinydpc.control.controller import Guard
from tinydpc.control.observer import Observer
from tinydpc.control.region import Region

# An input that enters a state's own derivative moves it about as far in its second sample as in its
# first; one that acts through another state moves it three times as far.
DIRECT = 1.5
FAR = 64.0  # half spans of the input: the edge of a band that has no limit on that side


@dataclass(frozen=True)
class Band:
    """low <= u[input] - centre (estimate, u[k-1]) <= high, in the region's scales."""

    input: int
    centre: Array
    edges: Array  # low and high
    room: Array  # by how much each edge moves as its limit moves to the nearest equilibrium

    def guard(self, inputs: int, centre: Tensor, move: Tensor, inwards: Tensor) -> Guard:
        """With what training adds to the centre and the two edges, in shares of the room."""
        own = np.eye(inputs)[:, [self.input]]
        edges = self.edges + self.room * (recipe.GUARD_MARGIN + 2 * recipe.FINE * inwards)
        centre = centre + recipe.FINE * np.abs(self.room).max() * move
        return Guard(
            own @ centre, own * edges[0] - FAR * (1 - own), own * edges[1] + FAR * (1 - own)
        )


def bands(model: models.Model, region: Region, o: Observer) -> list[Band]:
    """One for each state that has a well-behaved one, looking as little ahead as will do."""
    (n, nu), found = o.b.shape, []
    limits = (model.problem.state_limits - region.x) / region.x_scale
    rooms = plants.room(model, region) / region.x_scale * [1, -1]
    estimate, previous, u = np.split(np.eye(n + 2 * nu), [n, n + nu])
    late = o.delays % 1  # the part of the first sample in which u[k-1] still acts
    predictions = [o.a @ estimate + o.b * late @ previous + o.b * (1 - late) @ u]
    while len(predictions) < recipe.GUARD_AHEAD:
        predictions.append(o.a @ predictions[-1] + o.b @ u)
    for i in np.flatnonzero(np.isfinite(limits).any(axis=1)):
        j = int(np.abs(o.b[i]).argmax())
        if abs((o.a @ o.b)[i, j]) > DIRECT * abs(o.b[i, j]):
            continue
        for row in (prediction[i] for prediction in predictions[1:]):
            effect, others = row[n + nu + j], row[-nu:] * (np.arange(nu) != j)
            if abs(effect) < 1 / FAR:
                continue
            centre = -np.r_[row[:n], row[n:-nu] + others] / effect
            if _well_behaved(o, int(i), j, centre, effect, model.problem.robustness.delay + 1):
                order = np.argsort(limits[i] / effect)
                edges = np.clip(limits[i] / effect, -FAR, FAR)
                found.append(Band(j, centre, edges[order], (rooms[i] / effect)[order]))
                break
    return found


def _well_behaved(o: Observer, i: int, j: int, centre: Array, effect: float, delay: int) -> bool:
    """Whether state i, riding the band on a plant with `delay`, comes to its limit and stays.

    It does not where the input first moves the state the wrong way, as a cart's under its pole.
    """
    nx, n, late = o.nx, len(o.a), o.delays[j] % 1
    loop = np.eye(nx + delay + 1, k=-1)  # of x and the queue u[k-1], u[k-2], ...
    loop[: nx + 1] = 0
    loop[:nx, :nx], loop[:nx, -2:] = o.a[:nx, :nx], np.outer(o.b[:nx, j], [1 - late, late])
    loop[nx, : nx + 1] = [*centre[:nx], centre[n + j]]
    state, peak = np.zeros(len(loop)), 0.0
    for _ in range(4 * recipe.GUARD_AHEAD):
        state = loop @ state + np.eye(len(loop))[nx] / effect
        peak = max(peak, state[i])
    return bool(peak < 1 + recipe.GUARD_OVERSHOOT and np.abs(np.linalg.eigvals(loop)).max() < 1.001)
