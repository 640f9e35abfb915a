"""Linear-quadratic regulators and Kalman filters, in discrete time."""

import numpy as np
from scipy.linalg import solve_discrete_are

from tinydpc.arrays import Array
from tinydpc.errors import InputError


def cost_to_go(a: Array, b: Array, h: Array, d: Array) -> Array:
    """The P for which x' P x is the least sum of |h x + d u|^2 along x <- a x + b u."""
    return np.asarray(solve_discrete_are(a, b, h.T @ h, d.T @ d, s=h.T @ d))


def regulator(a: Array, b: Array, h: Array, d: Array) -> Array:
    """The K of the control u = K x that attains `cost_to_go`."""
    p = cost_to_go(a, b, h, d)
    return np.asarray(-np.linalg.solve(d.T @ d + b.T @ p @ b, b.T @ p @ a + d.T @ h))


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


def rest(a: Array, b: Array, c: Array) -> Array:
    """The least (x, u) with x = a x + b u + w and c x = y, as a matrix that multiplies (w, y)."""
    balance = np.block([[np.eye(len(a)) - a, -b], [c, np.zeros((len(c), b.shape[1]))]])
    if np.linalg.matrix_rank(balance, 1e-9) < len(balance):
        raise InputError("the inputs cannot move the tracked outputs independently of each other")
    return np.asarray(np.linalg.pinv(balance))
