"""Linear-quadratic regulators and Kalman filters, in discrete time."""

import numpy as np
from scipy.linalg import solve_discrete_are

from tinydpc.arrays import Array


def regulator(a: Array, b: Array, h: Array, d: Array) -> Array:
    """The K of u = K x that minimises the sum of |h x + d u|^2 along x' = a x + b u."""
    q, r, s = h.T @ h, d.T @ d, h.T @ d
    cost = solve_discrete_are(a, b, q + 1e-12 * np.diag(np.diag(q)), r, s=s)
    return -np.linalg.solve(r + b.T @ cost @ b, b.T @ cost @ a + s.T)


def kalman(a: Array, c: Array, process: Array, sensor: Array) -> Array:
    """The steady gain L of estimate = prior + L (y - c prior), given the two covariances."""
    prior = solve_discrete_are(a.T, c.T, process, sensor)
    return np.asarray(np.linalg.solve(c @ prior @ c.T + sensor, c @ prior).T)


def hidden_mode(a: Array, c: Array) -> Array | None:
    """A motion of x' = a x that never dies out and that c x does not show, if there is one.

    This is the Popov-Belevitch-Hautus test. On (a.T, b.T) it finds a motion that u cannot reach.
    """
    for pole in np.linalg.eigvals(a):
        if abs(pole) > 1 - 1e-9:
            _, sizes, directions = np.linalg.svd(np.vstack([a - pole * np.eye(len(a)), c]))
            if sizes[-1] <= 1e-9 * sizes[0]:
                return np.asarray(np.abs(directions[-1]))
    return None
