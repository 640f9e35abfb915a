"""Jacobians and roots of functions of (n, batch) arrays, one problem in each column."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from tinydpc.arrays import Array

Function = Callable[[Array], Array]


def jacobian(f: Function, z: Array, delta: Array | None = None) -> Array:
    """Central differences, (batch, rows of f, n). A wide `delta`, (n, 1), gives secant slopes."""
    steps = np.broadcast_to(1e-6 * (1e-2 + np.abs(z)) if delta is None else delta, z.shape)
    columns = []
    for unit, step in zip(np.eye(len(z))[:, :, None], steps, strict=True):
        columns.append((f(z + unit * step) - f(z - unit * step)) / (2 * step))
    return np.transpose(columns, (2, 1, 0))


@np.errstate(all="ignore")
def solve(f: Function, z: Array) -> tuple[Array, NDArray[np.bool_]]:
    """Damped Newton steps towards f(z) = 0. Returns z and which columns got there.

    Where there are more unknowns than equations, each step is the shortest.
    """
    for _ in range(60):
        size = 1e-2 + np.abs(z)
        slope = np.nan_to_num(jacobian(f, z), posinf=0, neginf=0) * size.T[:, None, :]
        weight = 1 / (np.linalg.norm(slope, axis=2).T + 1e-100)  # makes the equations comparable
        residual = weight * f(z)
        error = np.linalg.norm(residual, axis=0)
        if not np.any(error > 1e-11):
            break
        inverse = np.linalg.pinv(weight.T[:, :, None] * slope, rcond=1e-9)
        step = size * np.einsum("bij,jb->ib", inverse, residual)
        for _ in range(12):
            worse = ~(np.linalg.norm(weight * f(z - step), axis=0) < error) & (error > 1e-11)
            if not worse.any():
                break
            step = np.where(worse, step / 3, step)
        z = np.where(worse, z, z - step)
        if np.all(worse | (error <= 1e-11)):
            break
    return z, error < 1e-7
