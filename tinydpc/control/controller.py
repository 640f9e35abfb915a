"""The one controller form. The paper's policies, an LQI and the default differ only in matrices.

Inside the controller every signal is scaled so that its range is [-1, 1]. With the filter state
s, the measurement y and the reference window R = (r[k], ..., r[k + preview]):

    v  = (s, y, R, 1)
    z  = clip(features v)
    u  = clip(linear v + net(z) - net(context * z))
    s' = clip(update (v, u))

On the first sample after a reset, s = clip(start (y, 1)).
"""

from dataclasses import dataclass

import numpy as np

from tinydpc.arrays import Array, Tensor, from_unit, to_unit
from tinydpc.autodiff import mlp


@dataclass(frozen=True)
class Controller:
    """Ranges are rows of (low, high) in the plant's units; nv = ns + ny (preview + 2) + 1."""

    period: float  # seconds
    preview: int  # future reference samples
    outputs: tuple[str, ...]
    inputs: tuple[str, ...]
    y_range: Array  # (ny, 2): scales y and r alike; y is clipped to it
    r_range: Array  # (ny, 2): the setpoints that training covered; r is clipped to it
    u_range: Array  # (nu, 2): the input limits
    u_safe: Array  # (nu,): applied when y or r is not a usable number
    start: Tensor  # (ns, ny + 1)
    features: Tensor  # (nz, nv)
    linear: Tensor  # (nu, nv)
    update: Tensor  # (ns, nv + nu)
    layers: tuple[mlp.Layer, ...]  # empty in a linear controller
    activation: str
    context: Array | None  # (nz, 1): 1 for the features that stay at the target, else 0


def scale_reference(c: Controller, r: Array) -> Array:
    """References (..., ny, batch) in the plant's units, as the controller sees them."""
    return np.asarray(to_unit(np.clip(r, c.r_range[:, :1], c.r_range[:, 1:]), c.y_range))


def first_state(c: Controller, y: Tensor) -> Tensor:
    """The filter state after a reset, from the first measurement (ny, batch)."""
    y = np.clip(to_unit(y, c.y_range), -1.0, 1.0)
    return np.clip(c.start @ np.concatenate([y, np.ones((1, y.shape[1]))]), -1.0, 1.0)


def step(c: Controller, s: Tensor, y: Tensor, window: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """One sample for a batch: y is (ny, batch), `window` the scaled R, (ny (preview + 1), batch).

    Returns the input in the plant's units, the scaled demand before its clip, and the next s.
    Without a context, as in the paper, net(context * z) is left out.
    """
    y = np.clip(to_unit(y, c.y_range), -1.0, 1.0)
    v = np.concatenate([s, y, window, np.ones((1, y.shape[1]))])
    demand = c.linear @ v
    if c.layers:
        z = np.clip(c.features @ v, -1.0, 1.0)
        demand = demand + mlp.forward(c.layers, c.activation, z)
        if c.context is not None:
            demand = demand - mlp.forward(c.layers, c.activation, c.context * z)
    u = np.clip(demand, -1.0, 1.0)
    s = np.clip(c.update @ np.concatenate([v, u]), -1.0, 1.0)
    return from_unit(u, c.u_range), demand, s


def steady_state(c: Controller, y: Array, u: Array) -> Array:
    """Where the filter state comes to rest while the input is u and y stays at its reference."""
    ns, y = len(c.update), to_unit(y, c.y_range)
    rest = np.vstack([np.tile(y, (c.preview + 2, 1)), np.ones_like(y[:1]), to_unit(u, c.u_range)])
    s = np.linalg.lstsq(np.eye(ns) - c.update[:, :ns], c.update[:, ns:] @ rest, rcond=1e-9)[0]
    return np.asarray(np.clip(s, -1.0, 1.0))
