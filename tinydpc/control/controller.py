"""The one controller form. The paper's policies, an LQI and the default differ only in matrices.

Inside the controller every signal is scaled so that its range is [-1, 1]. It remembers a filter
state s and a queue q of its latest inputs, and is given the readings y and the reference window
R = (r[k], ..., r[k + preview]):

    v  = (s, q, y, R, 1)                a wild reading in y is replaced by its prediction
    z  = clip(features v)               z starts with the errors e, then the context c
    u  = c' gains z + net(e, c)         the last entry of c is 1
    u  is clipped by each guard, then by the slew, then by the input limits
    s' = clip(update (v, u))
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tinydpc.arrays import Array, Tensor, from_unit, to_unit
from tinydpc.autodiff import mlp

# After a real jump an innovation grows at most with the square of time, so fourfold in a sample.
GROWTH = 4


class Guard(NamedTuple):
    """low <= u - centre z <= high: the inputs that keep a state within its limits."""

    centre: Tensor  # (nu, nz)
    low: Tensor  # (nu, 1)
    high: Tensor


@dataclass(frozen=True)
class Controller:
    """Ranges are rows of (low, high) in the plant's units. Measured disturbances count among y."""

    period: float  # seconds
    preview: int  # future reference samples
    queue: int  # past inputs that are remembered, at least one
    outputs: tuple[str, ...]
    inputs: tuple[str, ...]
    y_range: Array  # (ny, 2): scales y and r alike; y is clipped to it
    r_range: Array  # (ny, 2): the setpoints that training covered; r is clipped to it
    u_range: Array  # (nu, 2): the input limits
    u_safe: Array  # (nu,): applied when y or r is not a usable number
    slew: Array  # (nu,): the largest move in a sample; the whole range if there is no limit
    start: Array  # (ns + nu, ny + 1): s, and the input that fills q, from the first (y, 1)
    predict: Array  # (ny, ns): the y that s expects
    gate: Array  # (ny, 1): the least innovation that can be wild; 2 is never passed
    features: Tensor  # (nz, len(v))
    errors: int  # how many features are errors
    gains: Tensor  # (nu nc, nz): for each input, a row for each entry of the context
    layers: tuple[mlp.Layer, ...]  # empty in a linear controller
    thresholds: tuple[Tensor, ...]  # (neurons, nc): min(threshold c, 0) joins a layer's bias
    activation: str
    guards: tuple[Guard, ...]
    update: Tensor  # (ns, len(v) + nu)


@dataclass(frozen=True)
class Memory:
    s: Tensor  # (ns, batch)
    q: Tensor  # (queue nu, batch): u[k-1], u[k-2], ...
    innovation: Tensor  # (ny, batch): the size of the last one


def scale_reference(c: Controller, r: Array) -> Array:
    """References (..., ny, batch) in the plant's units, as the controller sees them."""
    return to_unit(np.clip(r, c.r_range[:, :1], c.r_range[:, 1:]), c.y_range)


def first_memory(c: Controller, y: Tensor) -> Memory:
    """After a reset, from the first readings (ny, batch)."""
    y, ns = np.clip(to_unit(y, c.y_range), -1.0, 1.0), c.update.shape[0]
    first = np.clip(c.start @ np.concatenate([y, np.ones((1, y.shape[1]))]), -1.0, 1.0)
    return Memory(first[:ns], np.concatenate([first[ns:]] * c.queue), np.ones(y.shape))


def restart(c: Controller, m: Memory, y: Tensor, reset: Tensor) -> Memory:
    """`m`, but for the columns that have just been reset."""
    pairs = zip(vars(first_memory(c, y)).values(), vars(m).values(), strict=True)
    return Memory(*(np.where(reset, first, kept) for first, kept in pairs))


def step(c: Controller, m: Memory, y: Tensor, window: Tensor) -> tuple[Tensor, Tensor, Memory]:
    """One sample for a batch: y is (ny, batch), `window` the scaled R, (ny (preview + 1), batch).

    Returns the input in the plant's units, the scaled demand before any clip, and the memory.
    """
    nu, y = len(c.u_range), np.clip(to_unit(y, c.y_range), -1.0, 1.0)
    innovation = y - c.predict @ m.s
    if np.any(c.gate < 2):
        y = y - innovation * (np.abs(innovation) > c.gate + GROWTH * m.innovation)
    v = np.concatenate([m.s, m.q, y, window, np.ones((1, y.shape[1]))])
    z = np.clip(c.features @ v, -1.0, 1.0)

    nc = c.gains.shape[0] // nu
    errors, context = z[: c.errors], z[c.errors : c.errors + nc]
    demand = np.eye(nu).repeat(nc, axis=1) @ (c.gains @ z * np.concatenate([context] * nu))
    if c.layers:
        offsets = [np.minimum(threshold @ context, 0.0) for threshold in c.thresholds]
        demand = demand + mlp.forward(c.layers, c.activation, errors, offsets)

    u = demand
    for guard in c.guards:
        centre = guard.centre @ z
        u = centre + np.clip(u - centre, guard.low, guard.high)
    if np.any((move := 2 * c.slew[:, None] / np.diff(c.u_range)) < 2):
        u = m.q[:nu] + np.clip(u - m.q[:nu], -move, move)
    u = np.clip(u, -1.0, 1.0)

    s = np.clip(c.update @ np.concatenate([v, u]), -1.0, 1.0)
    q = np.concatenate([u, m.q[:-nu]]) if c.queue > 1 else u
    return from_unit(u, c.u_range), demand, Memory(s, q, np.abs(innovation))


def steady_memory(c: Controller, y: Array, u: Array) -> Memory:
    """Where the memory comes to rest while the input is u and y stays at its reference."""
    ns, y, u = len(c.update), to_unit(y, c.y_range), to_unit(u, c.u_range)
    q = np.tile(u, (c.queue, 1))
    rest = np.vstack([q, np.tile(y, (c.preview + 2, 1)), np.ones_like(y[:1]), u])
    s = np.linalg.lstsq(np.eye(ns) - c.update[:, :ns], c.update[:, ns:] @ rest, rcond=1e-9)[0]
    return Memory(np.clip(s, -1.0, 1.0), q, np.zeros(y.shape))
