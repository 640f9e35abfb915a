"""The observer, and the steady-state target that makes the default controller offset-free.

All is in deviations from the operating point, divided by the region's scales. The estimate has
the state x, one constant disturbance d for each output, and the measured disturbances m:

    x[k+1] = A x + B u[k - dead time] + Bd d + Bm m        y = C x + Cd d + Cm m

At rest the estimate of d stops moving only where the estimated output equals the measured one.
The target (xt, ut) is this model's equilibrium with the tracked outputs at r. So a controller
that applies ut whenever the estimate is at xt has an equilibrium at y = r, whatever the plant is.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tinydpc import models
from tinydpc.arrays import Array, Tensor
from tinydpc.control import lq, plants, recipe
from tinydpc.control.region import Region
from tinydpc.errors import InputError


@dataclass(frozen=True)
class Observer:
    """The model of the estimate (x, d, m), which is read as (y, m)."""

    nx: int
    a: Array
    b: Array
    c: Array
    delays: Array  # of each input, in samples
    target: Array  # (xt, ut) = target (r, d, m)
    kalman: Array  # the steady gain

    def correct(self, prior: Tensor, y: Tensor, gain: Tensor) -> tuple[Tensor, Tensor]:
        """The estimate and the innovation."""
        innovation = y - self.c @ prior
        return prior + gain @ innovation, innovation

    def advance(self, estimate: Tensor, inputs: Sequence[Tensor]) -> Tensor:
        """The next prior, given u[k], u[k-1], ..."""
        felt = (self.b * share(self.delays - j) @ u for j, u in enumerate(inputs))
        return sum(felt, self.a @ estimate)

    def beyond_delay(self, error: Tensor, sent: Array) -> Tensor:
        """x - xt when the next input takes effect, given u[k-1] - ut, u[k-2] - ut, ... as rows."""
        a, b, steps = self.a[: self.nx, : self.nx], self.b[: self.nx], int(self.delays.max())
        ages, response = np.arange(1, steps + 2), np.zeros((self.nx, sent.shape[0]))
        for k in range(steps):
            response = a @ response + np.hstack([b * share(self.delays - k - j) for j in ages])
        ahead: Tensor = np.linalg.matrix_power(a, steps) @ error + response @ sent
        return ahead

    def steady(self, u: Array, y: Array) -> Array:
        """Where the estimate comes to rest under a constant u and y."""
        left = np.vstack([np.eye(len(self.a)) - self.a, self.c])
        return np.asarray(np.linalg.lstsq(left, np.vstack([self.b @ u, y]), rcond=None)[0])


def share(late: Array) -> Array:
    """How much of a command is felt in a sample that lies `late` samples from its dead time."""
    return np.asarray(np.maximum(1 - np.abs(late), 0))


def design(model: models.Model, region: Region) -> Observer:
    problem = model.problem
    a = region.a * region.x_scale.T / region.x_scale
    b = region.b * region.u_scale.T / region.x_scale
    c = region.c * region.x_scale.T / region.y_scale
    e = region.e / np.vstack([region.x_scale, region.y_scale])
    (nx, nu), ny, tracked, nm = b.shape, len(c), problem.tracked, len(problem.measured)
    if (mode := lq.hidden_mode(a, c)) is not None:
        raise InputError(
            f"the plant is unobservable: {list(problem.states)[mode.argmax()]} can drift or grow "
            "without any output showing it; measure it, or leave it out of the model"
        )
    measured = np.array([d.measured for d in problem.disturbances.values()], bool)
    marked = [state.disturbed for state in problem.states.values()]
    entry = _disturbances(a, b, c, e[:, ~measured], marked)
    rest = lq.rest(a, b, c[tracked])

    def target(entry: Array) -> Array:
        return np.asarray(rest @ np.vstack([entry[:nx], -entry[nx:][tracked]]))

    size = np.abs(target(entry)).max(axis=0)  # a disturbance of 1 moves the target by 1
    entry = np.hstack([entry / np.where(size > 1e-9, size, 1.0), e[:, measured]])
    a = np.block([[a, entry[:nx]], [np.zeros((ny + nm, nx)), np.eye(ny + nm)]])
    c = np.block([[c, entry[nx:]], [np.zeros((nm, nx + ny)), np.eye(nm)]])

    n = nx + ny  # m is read without noise, so only x and d need a filter
    drift = np.repeat([recipe.STATE_NOISE, recipe.LOAD_NOISE], [nx, ny])
    drift /= region.settling + model.delays.max()
    mistimed = recipe.TIMING * plants.delay_errors(model).max() / region.settling
    sensor = np.maximum(region.noise / region.y_scale, max(recipe.LEAST_NOISE, mistimed))[:, 0]
    gain = lq.kalman(a[:n, :n], c[:ny, :n], np.diag(drift**2), np.diag(sensor**2))
    return Observer(
        nx=nx,
        a=a,
        b=np.vstack([b, np.zeros((ny + nm, nu))]),
        c=c,
        delays=model.delays,
        target=np.hstack([rest[:, nx:], target(entry)]),
        kalman=np.block([[gain, -gain @ c[:ny, n:]], [np.zeros((nm, ny)), np.eye(nm)]]),
    )


def _disturbances(a: Array, b: Array, c: Array, declared: Array, marked: list[bool]) -> Array:
    """Bd above Cd: the first ny places whose constant disturbances the outputs can tell apart.

    The declared ones come first, then the states marked `disturbed`, the inputs, the outputs and
    the other states.
    """
    nx, ny = len(a), len(c)
    on_states = np.vstack([(np.eye(nx) + a) / 2, np.zeros((ny, nx))])  # acting over one period
    on_inputs = np.vstack([b, np.zeros((ny, b.shape[1]))])
    on_outputs = np.eye(nx + ny)[:, nx:]
    chosen = np.vstack([a - np.eye(nx), c])
    for place in np.hstack([declared, on_states[:, marked], on_inputs, on_outputs, on_states]).T:
        wider = np.column_stack([chosen, place])
        normalised = wider / (np.abs(wider).max(axis=0) + 1e-300)
        if np.linalg.matrix_rank(normalised, 1e-7) > chosen.shape[1]:
            chosen = wider
    return chosen[:, nx:]
