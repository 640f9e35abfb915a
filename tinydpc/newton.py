"""Jacobians, affine approximations and roots of functions of (n, batch) arrays."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from tinydpc.arrays import Array, Scale, Tensor

Function = Callable[[Array], Array]


def jacobian(f: Function, z: Array, delta: Array | None = None, unit: Scale = 1.0) -> Array:
    """Central differences, (batch, rows of f, n). A wide `delta`, (n, 1), gives secant slopes.

    Otherwise the steps are in proportion to z, or to `unit` where z is near zero.
    """
    steps = np.broadcast_to(1e-6 * (1e-2 * unit + np.abs(z)) if delta is None else delta, z.shape)
    columns = []
    for unit, step in zip(np.eye(len(z))[:, :, None], steps, strict=True):
        columns.append((f(z + unit * step) - f(z - unit * step)) / (2 * step))
    return np.transpose(columns, (2, 1, 0))


@dataclass(frozen=True)
class Affine:
    """(f, y) = (matrix + sum of slopes[name] (p[name] - nominal[name])) (x, u, 1)."""

    matrix: Array  # (nx + ny, nx + nu + 1); y does not depend on u
    slopes: Mapping[str, Array] = field(default_factory=dict)
    nominal: Mapping[str, Array] = field(default_factory=dict)

    @staticmethod
    def about(abc: tuple[Array, ...], x: Array, u: Array, f: Array, y: Array) -> Array:
        """The matrix with the slopes (a, b, c) that takes (x, u) to (f, y)."""
        a, b, c = abc
        return np.block([[a, b, f - a @ x - b @ u], [c, np.zeros((len(c), len(u))), y - c @ x]])

    @staticmethod
    def expand(
        matrix: Callable[[dict[str, Array]], Array], p: dict[str, Array], names: Iterable[str]
    ) -> "Affine":
        """matrix(p), to first order in the named entries of p."""
        slopes = {}
        for name in names:
            h = 1e-3 * (abs(p[name]) or 1.0)
            up, down = (matrix(p | {name: p[name] + step}) for step in (h, -h))
            slopes[name] = (up - down) / (2 * h)
        return Affine(matrix(p), slopes, p)

    def dynamics(self, x: Tensor, u: Tensor, p: Mapping[str, Tensor]) -> Tensor:
        nx = x.shape[0]
        return self._sum(slice(nx), p, lambda m: m[:, :nx] @ x + m[:, nx:-1] @ u + m[:, -1:])

    def output(self, x: Tensor, p: Mapping[str, Tensor]) -> Tensor:
        nx = x.shape[0]
        return self._sum(slice(nx, None), p, lambda m: m[:, :nx] @ x + m[:, -1:])

    def _sum(self, rows: slice, p: Mapping[str, Tensor], apply: Function) -> Tensor:
        total = apply(self.matrix[rows])
        for name, slope in self.slopes.items():
            if p[name] is not self.nominal[name] and slope[rows].any():
                total = total + (p[name] - self.nominal[name]) * apply(slope[rows])
        return total


@np.errstate(all="ignore")
def solve(f: Function, z: Array, unit: Scale = 1.0) -> tuple[Array, NDArray[np.bool_]]:
    """Damped Newton steps towards f(z) = 0. Returns z and which columns got there.

    Where there are more unknowns than equations, each step is the shortest.
    """
    for _ in range(60):
        size = 1e-2 * unit + np.abs(z)
        slope = np.nan_to_num(jacobian(f, z, None, unit), posinf=0, neginf=0) * size.T[:, None, :]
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
