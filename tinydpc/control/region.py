"""Where the plant will run: the scales and the linear model that every default is derived from."""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import block_diag

from tinydpc import models
from tinydpc.arrays import Array, Tensor, from_unit
from tinydpc.control import lq
from tinydpc.errors import InputError
from tinydpc.problem import Problem

RK4_LIMIT = 2.78  # the |eigenvalue| x step beyond which RK4 makes a decaying motion grow


@dataclass(frozen=True)
class Region:
    """Vectors are columns, in the plant's units."""

    x: Array  # the equilibrium in the middle of the setpoints
    u: Array
    y: Array
    a: Array  # a linear model of deviations from it, at the sampling period
    b: Array
    c: Array
    e: Array  # how x[k+1], and below it y, move with each disturbance, for half its range
    x_scale: Array  # how far each state strays from x in ordinary running
    y_scale: Array  # half the span of the setpoints
    u_scale: Array  # half the span of the input limits
    noise: Array  # standard deviation of each sensor
    rest: Array  # the state that a run starts from
    rest_y: Array
    steady_x: Array  # equilibria across the setpoints, one in each column
    steady_u: Array
    steady_y: Array
    wide_u: Array  # equilibria too, of random plants as well once `plants.widened` has added them
    wide_y: Array  # the readings: the outputs, then the measured disturbances
    settling: int  # samples that a moderate controller needs for a step


def readings(model: models.Model, x: Tensor, p: models.Values) -> Tensor:
    """The outputs, then the measured disturbances: the y of a controller."""
    y, shape = model.output(x, p), (1, x.shape[1])
    measured = [np.broadcast_to(p[name], shape) for name in model.problem.measured]
    return np.concatenate([y, *measured]) if measured else y


def rest(model: models.Model, x: Array) -> Array:
    """x with each state that the problem gives a `start` set to it."""
    starts = np.array([[state.start] for state in model.problem.states.values()], float)
    return np.where(np.isnan(starts), x, starts)


def survey(model: models.Model) -> Region:
    """Find the operating point, the scale of every signal and the plant's time scale."""
    problem, p = model.problem, model.parameters
    middle = problem.setpoints.mean(axis=1, keepdims=True)
    x, u = model.operating_point(middle)
    _check_stiffness(model, x, u)
    corners = np.sign(np.random.default_rng(0).normal(size=(len(middle), 32)))
    r = from_unit(corners, problem.setpoints)
    steady_x, steady_u, found = model.equilibrium(r, p, x, u)
    if not found.all():
        raise InputError(models.unreachable(problem, r[:, found.argmin()]))
    for (name, state), values in zip(problem.states.items(), steady_x, strict=True):
        if values.min() < state.limits[0] or values.max() > state.limits[1]:
            raise InputError(f"some setpoints are unreachable with {name} within its limits")

    u_scale, r_scale = np.diff(problem.input_limits) / 2, np.diff(problem.setpoints) / 2
    a, b, c = model.linearise(x, u)
    unit = problem.magnitudes[: len(x)]
    scaled = a * unit.T / unit, b * u_scale.T / unit, c[problem.tracked] * unit.T / r_scale
    peak, settling = _excursions(problem, *scaled, (steady_x - x) / unit)
    x_scale = np.maximum(unit * peak, 1e-6 * (unit + np.abs(x)))
    for i, state in enumerate(problem.states.values()):
        if state.range:
            x_scale[i] = (state.range[1] - state.range[0]) / 2
    y_scale = np.abs(c) @ x_scale
    y_scale[problem.tracked] = r_scale
    a, b, c = secants(model, x, u, x_scale, u_scale)
    noise = np.array([[y.noise] for y in problem.outputs.values()], float)
    start = rest(model, x)
    return Region(
        x=x,
        u=u,
        y=model.output(x, p),
        a=a,
        b=b,
        c=c,
        e=_disturbance_slopes(model, x, u),
        x_scale=x_scale,
        y_scale=y_scale,
        u_scale=u_scale,
        noise=np.where(np.isnan(noise), 1e-3 * y_scale, noise),
        rest=start,
        rest_y=model.output(start, p),
        steady_x=steady_x,
        steady_u=steady_u,
        steady_y=model.output(steady_x, p),
        wide_u=steady_u,
        wide_y=readings(model, steady_x, p),
        settling=settling,
    )


@np.errstate(all="ignore")
def secants(
    model: models.Model, x: Array, u: Array, x_scale: Array, u_scale: Array
) -> tuple[Array, Array, Array]:
    """(A, B, C) that see through what matters only near rest, such as dry friction's middle."""
    wide = model.linearise(x, u, np.vstack([0.2 * x_scale, 0.01 * u_scale]))
    a, b, c = wide if np.isfinite(wide[0]).all() else model.linearise(x, u)
    return a, b, c


def _check_stiffness(model: models.Model, x: Array, u: Array) -> None:
    speed, row = models.fastest(model, x, u)
    if speed > RK4_LIMIT * model.substeps:
        name = list(model.problem.states)[row]
        raise InputError(
            f"{name} is too quick to integrate: a period is {speed:,.0f} of its time constants. "
            f"If the plant jumps there, as with np.sign({name}), write np.tanh({name} / width) "
            "with a width near 1 % of its range. Otherwise replace that state by its steady "
            "value, or raise `substeps`."
        )


def _disturbance_slopes(model: models.Model, x: Array, u: Array) -> Array:
    columns = [np.zeros((len(x) + len(model.problem.outputs), 0))]
    for name, d in model.problem.disturbances.items():
        ends = (model.parameters | {name: np.array(end)} for end in d.range)
        low, high = (np.vstack([model.step(x, u, p), model.output(x, p)]) for p in ends)
        columns.append((high - low) / 2)
    return np.hstack(columns)


def _excursions(problem: Problem, a: Array, b: Array, c: Array, x: Array) -> tuple[Array, int]:
    """How far each state strays, and for how many samples, while an LQ regulator brings x to 0.

    All is scaled, so that a half span of output costs as much as a half span of input.
    """
    if (mode := lq.hidden_mode(a.T, b.T)) is not None:
        raise InputError(
            "the plant cannot be controlled about rest: near its equilibrium, no input moves "
            f"{list(problem.states)[mode.argmax()]}, which does not return by itself"
        )
    nx, nu = b.shape
    cost = block_diag(np.vstack([c, 1e-6 * np.eye(nx) / (1 + np.abs(x).max())]), np.eye(nu))
    closed = a + b @ lq.regulator(a, b, cost[:, :nx], cost[:, nx:])
    peak, settling = np.abs(x).max(axis=1, keepdims=True), 1
    for k in range(1, 20_000):
        x = closed @ x
        peak = np.maximum(peak, np.abs(x).max(axis=1, keepdims=True))
        settling = k if np.abs(c @ x).max() > 0.05 else settling
        if k > 2 * settling + 10:
            break
    return peak, max(settling, 5)
