"""The linear observer and the steady-state target that make the default controller offset-free.

All in deviations from the operating point, divided by the region's scales. With one constant
disturbance d for each output:

    x[k+1] = A x + B u + Bd d        y = C x + Cd d

At rest the estimate of d stops moving only where the estimated output equals the measured one.
The target (xt, ut) is this model's equilibrium with the tracked outputs at r. So a controller
that applies ut whenever the estimate is at xt has an equilibrium at y = r, whatever the plant is.
"""

from dataclasses import dataclass

import numpy as np

from tinydpc.arrays import Array
from tinydpc.control import lq
from tinydpc.control.region import Region
from tinydpc.errors import InputError
from tinydpc.problem import Problem


@dataclass(frozen=True)
class Observer:
    """The model of (x, d) together."""

    a: Array
    b: Array
    c: Array
    target: Array  # (xt, ut) = target (r, d)
    sensor: Array  # covariance of the noise on y
    settling: int

    def gain(self, trust: float = 1.0, drift: float = 1.0) -> Array:
        """The Kalman gain. `trust` scales the noise assumed on x, and `drift` that on d."""
        ny, nx = len(self.c), len(self.a) - len(self.c)
        spread = np.r_[np.full(nx, 0.02 * trust), np.full(ny, 0.1 * drift)] / self.settling
        return lq.kalman(self.a, self.c, np.diag(spread**2), self.sensor)

    def steady(self, u: Array, y: Array) -> Array:
        """Where the estimate of (x, d) comes to rest under a constant u and y."""
        left = np.vstack([np.eye(len(self.a)) - self.a, self.c])
        return np.asarray(np.linalg.lstsq(left, np.vstack([self.b @ u, y]), rcond=None)[0])


def design(problem: Problem, region: Region) -> Observer:
    a = region.a * region.x_scale.T / region.x_scale
    b = region.b * region.u_scale.T / region.x_scale
    c = region.c * region.x_scale.T / region.y_scale
    (nx, nu), ny, tracked = b.shape, len(c), problem.tracked
    if (mode := lq.hidden_mode(a, c)) is not None:
        raise InputError(
            f"the plant is unobservable: {list(problem.states)[mode.argmax()]} can drift or grow "
            "without any output showing it; measure it, or leave it out of the model"
        )
    entry = _disturbances(problem, a, b, c)
    balance = np.block([[np.eye(nx) - a, -b], [c[tracked], np.zeros((len(tracked), nu))]])
    if np.linalg.matrix_rank(balance, 1e-9) < len(balance):
        raise InputError("the inputs cannot move the tracked outputs independently of each other")
    by_r = np.vstack([np.zeros((nx, len(tracked))), np.eye(len(tracked))])
    by_d = np.vstack([entry[:nx], -entry[nx:][tracked]])
    target = np.linalg.pinv(balance) @ np.hstack([by_r, by_d])
    # A disturbance of 1 is one that moves the target by 1.
    size = np.abs(target[:, -ny:]).max(axis=0)
    size = np.where(size > 1e-9, size, 1.0)
    entry, target[:, -ny:] = entry / size, target[:, -ny:] / size
    return Observer(
        a=np.block([[a, entry[:nx]], [np.zeros((ny, nx)), np.eye(ny)]]),
        b=np.vstack([b, np.zeros((ny, nu))]),
        c=np.hstack([c, entry[nx:]]),
        target=target,
        sensor=np.diag(np.maximum(region.noise / region.y_scale, 1e-3)[:, 0] ** 2),
        settling=region.settling,
    )


def _disturbances(problem: Problem, a: Array, b: Array, c: Array) -> Array:
    """Bd above Cd: the first ny places whose constant disturbances the outputs can tell apart.

    States marked `disturbed` come first, then the inputs, the outputs and the other states.
    """
    nx, ny = len(a), len(c)
    on_states = np.vstack([(np.eye(nx) + a) / 2, np.zeros((ny, nx))])  # acting over one period
    on_inputs = np.vstack([b, np.zeros((ny, b.shape[1]))])
    on_outputs = np.eye(nx + ny)[:, nx:]
    marked = [state.disturbed for state in problem.states.values()]
    chosen = np.vstack([a - np.eye(nx), c])
    for place in np.hstack([on_states[:, marked], on_inputs, on_outputs, on_states]).T:
        wider = np.column_stack([chosen, place])
        normalised = wider / (np.abs(wider).max(axis=0) + 1e-300)
        if np.linalg.matrix_rank(normalised, 1e-7) > chosen.shape[1]:
            chosen = wider
    return chosen[:, nx:]
