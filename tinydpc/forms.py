"""The matrices of each kind of controller, as functions of the weights that are trained.

Every signal here is a linear form: a block of rows that yields the signal when it multiplies
v = (s, y, R, 1). So the algebra reads like the control law, and its results are the matrices.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from tinydpc import lq, mlp, observer
from tinydpc.arrays import Array, Tensor
from tinydpc.controller import Controller, to_unit
from tinydpc.problem import Problem
from tinydpc.region import Region

MEMORY = 3
OS = 1.0
HEADROOM = 3.0  # how many scales an estimate may stray beyond its equilibria before it is clamped


@dataclass(frozen=True)
class Design:
    weights: dict[str, Array]  # where training starts
    controller: Callable[[Mapping[str, Tensor]], Controller]


def design(problem: Problem, region: Region, rng: np.random.Generator) -> Design:
    if problem.controller.form == "paper":
        return _paper(problem, region, rng)
    return (
        lqi(problem, region) if problem.controller.form == "lqi" else _default(problem, region, rng)
    )


def _blank(problem: Problem, region: Region) -> Controller:
    """The ranges, which every form shares."""
    reach = np.abs(np.hstack([region.steady_y, region.rest_y]) - region.y).max(
        axis=1, keepdims=True
    )
    y_range = region.y + (reach + 2 * region.y_scale) * [-1, 1]
    r_range = y_range.copy()
    r_range[problem.tracked] = problem.setpoints
    return Controller(
        period=problem.period,
        preview=problem.controller.preview,
        outputs=tuple(problem.outputs),
        inputs=tuple(problem.inputs),
        y_range=y_range,
        r_range=r_range,
        u_range=problem.input_limits,
        u_safe=problem.safe_input,
        start=None,
        features=None,
        linear=None,
        update=None,
        layers=(),
        activation=problem.controller.activation,
        context=None,
    )


def _signals(c: Controller, ns: int) -> tuple[Array, Array, Array, Array]:
    """s, y, R and 1 as linear forms. R is (preview + 1, ny, nv)."""
    ny = len(c.outputs)
    s, y, window, one = np.split(np.eye(ns + ny * (c.preview + 2) + 1), [ns, ns + ny, -1])
    return s, y, window.reshape(c.preview + 1, ny, -1), one


@dataclass(frozen=True)
class _Estimates:
    """The observer at work, in the region's scales."""

    controller: Controller  # with `start` and `update`
    errors: Tensor  # (x - xt, r[k + j] - r[k + preview] for each j, u[k-1] - ut)
    innovation: Tensor
    context: Tensor  # (r[k + preview], d)
    feed_forward: Tensor  # ut, in the controller's scale
    tracking_error: Array  # y - r[k]
    reach: Array  # the range of each estimate in (x, d)


def _estimate(
    problem: Problem, region: Region, model: observer.Observer, gain: Tensor, extra: int = 0
) -> _Estimates:
    """s is the prior of (x, d), the previous input, and `extra` states left to the caller."""
    c, tracked = _blank(problem, region), problem.tracked
    (n, nu), nx, ny = model.b.shape, len(region.x), len(region.y)
    steady = model.steady(
        (region.steady_u - region.u) / region.u_scale, (region.steady_y - region.y) / region.y_scale
    )
    stray = np.abs(steady).max(axis=1, keepdims=True)
    reach = np.vstack([stray[:nx] + HEADROOM, 2 * stray[nx:] + 0.2])
    zoom = np.diff(c.y_range) / 2 / region.y_scale
    u_mid = to_unit(region.u, c.u_range)
    s, y, window, one = _signals(c, n + MEMORY * nu + extra)
    y, window = zoom * y, (zoom * window)[:, tracked]
    prior, past = reach * s[:n], s[n : n + MEMORY * nu].reshape(MEMORY, nu, -1)

    innovation = y - model.c @ prior
    estimate = prior + gain @ innovation
    context = np.concatenate([window[-1], np.eye(n)[nx:] @ estimate])
    x_target, u_target = model.target[:nx] @ context, model.target[nx:] @ context
    ahead = (window[:-1] - window[-1]).reshape(-1, one.size)
    feed_forward = u_mid * one + u_target
    errors = np.concatenate(
        [np.eye(n)[:nx] @ estimate - x_target, ahead, *(u - feed_forward for u in past)]
    )

    # `update` multiplies (v, u). After a reset the plant is taken to be at rest where it is seen.
    v, u = np.split(np.eye(one.size + nu), [one.size])
    predicted = model.a @ estimate @ v + model.b @ (u - u_mid * one @ v)
    seen, unit = np.split(np.eye(ny + 1), [ny])
    at_rest = model.target[:, : len(tracked)] @ (zoom * seen)[tracked]
    x = at_rest[:nx] + np.linalg.pinv(model.c[:, :nx]) @ (
        zoom * seen - model.c[:, :nx] @ at_rest[:nx]
    )
    start = np.vstack([x / reach[:nx], 0 * seen, *[at_rest[nx:] + u_mid * unit] * MEMORY])
    return _Estimates(
        controller=replace(
            c, start=start, update=np.concatenate([predicted / reach, u, *(past[:-1] @ v)])
        ),
        errors=errors,
        innovation=innovation,
        context=context,
        feed_forward=feed_forward,
        tracking_error=y[tracked] - window[0],
        reach=reach,
    )


def _preview_gain(
    problem: Problem,
    model: observer.Observer,
    effort: float,
    moves: float,
    states: Array,
    integral: float = 0.0,
) -> Array:
    """The LQ gain on `_Estimates.errors`, and on the sum of y - r too if `integral` is not 0.

    It minimises |y - r|^2 + |effort (u - ut)|^2 + |moves (u - u[k-1])|^2 + |states (x - xt)|^2
    + |integral sum|^2, with the reference held beyond the preview.
    """
    nx, nu, nr = len(states), model.b.shape[1], len(problem.tracked)
    sizes = [nx, nr * problem.controller.preview, MEMORY * nu, nr * (integral > 0), nu]
    x, ahead, previous, total, u = np.split(np.eye(sum(sizes)), np.cumsum(sizes)[:-1])
    ahead_and_end = np.vstack([ahead, np.zeros((nr, sum(sizes)))])
    error = model.c[problem.tracked, :nx] @ x - ahead_and_end[:nr]
    x_next = model.a[:nx, :nx] @ x + model.b[:nx] @ u
    motion = np.vstack([x_next, ahead_and_end[nr:], u, previous[:-nu], total + error[: len(total)]])
    cost = np.vstack([error, effort * u, moves * (u - previous[:nu]), states * x, integral * total])
    return lq.regulator(motion[:, :-nu], motion[:, -nu:], cost[:, :-nu], cost[:, -nu:])


def _default(problem: Problem, region: Region, rng: np.random.Generator) -> Design:
    """u = ut + K errors + net(errors, context) - net(0, context); K starts as an LQ gain."""
    model = observer.design(problem, region)
    (nx, nu), nr, ny = region.b.shape, len(problem.tracked), len(region.y)
    kalman = model.gain()
    first_gain = _preview_gain(problem, model, 1.0, 1.0, np.full((nx, 1), 0.01))
    reach = _estimate(problem, region, model, kalman).reach[:, 0]
    # The features' ranges; a little over 2 lets a full-span step through unclamped.
    blocks = [
        reach[:nx] + 1,
        [2.02] * (nr * problem.controller.preview),
        [4.0] * (MEMORY * nu),
        [1.0] * ny,
    ]
    spans = np.concatenate([*blocks, [1.01] * nr, 1.5 * reach[nx:]])[:, None]
    is_context = np.arange(len(spans))[:, None] >= len(spans) - nr - ny
    # The first layer starts out seeing each feature at its usual size, not its widest.
    usual = np.r_[np.ones(nx), np.full(nr * problem.controller.preview, 2.0), np.ones(MEMORY * nu)]
    usual = np.r_[usual, np.full(ny, 0.2), np.ones(nr), reach[nx:] / 2]
    layers = mlp.initialise([len(spans), *problem.controller.hidden, nu], rng)
    layers[-1] = (0.1 * layers[-1][0], layers[-1][1])

    def controller(w: Mapping[str, Tensor]) -> Controller:
        e = _estimate(problem, region, model, kalman * np.exp(OS * w["observer"]))
        (first, bias), *later = mlp.layers_of(w)
        return replace(
            e.controller,
            features=np.concatenate([e.errors, e.innovation, e.context]) / spans,
            linear=e.feed_forward + w["gain"] @ e.errors,
            layers=((first * (spans.T / usual), bias), *later),
            context=is_context.astype(float),
        )

    return Design({"observer": 0 * kalman, "gain": first_gain, **mlp.named(layers)}, controller)


def lqi(problem: Problem, region: Region) -> Design:
    """LQ control with preview, an integrator and back-calculation anti-windup.

    Its weights are the logarithms of its tuning factors.
    """
    model = observer.design(problem, region)
    nr, memory = len(problem.tracked), 2.0 * region.settling

    def controller(w: Mapping[str, Tensor]) -> Controller:
        effort, moves, integral, unwinding, trust, drift, *states = np.exp(w["tuning"])
        weights = 0.05 * np.array(states)[:, None]
        k = _preview_gain(problem, model, effort, moves, weights, 0.3 * integral / region.settling)
        e = _estimate(problem, region, model, model.gain(trust, drift), extra=nr)
        c, nv = e.controller, e.errors.shape[1]
        total = np.eye(nv)[len(c.update) : len(c.update) + nr]  # the sum of y - r, over `memory`
        linear = e.feed_forward + k @ np.vstack([e.errors, memory * total])
        v, u = np.split(np.eye(c.update.shape[1]), [nv])
        excess = np.linalg.pinv(memory * k[:, -nr:]) @ (linear @ v - u)
        summed = (total + e.tracking_error / memory) @ v - min(0.05 * unwinding, 1.0) * excess
        start = np.vstack([c.start, np.zeros((nr, c.start.shape[1]))])
        update = np.vstack([c.update, summed])
        return replace(c, start=start, features=np.zeros((0, nv)), linear=linear, update=update)

    return Design({"tuning": np.zeros(6 + len(region.x))}, controller)


def _paper(problem: Problem, region: Region, rng: np.random.Generator) -> Design:
    """u = net(y, first difference of y, integrator, R). s is y[k-1] and the integrator."""
    c, settings = _blank(problem, region), problem.controller
    ny, nu, tracked = len(c.outputs), len(c.inputs), problem.tracked
    s, y, window, one = _signals(c, ny + len(tracked))
    half_range = np.diff(c.y_range) / 2
    gain = (settings.integrator_gain or problem.period) / settings.integrator_limit
    integrator = s[ny:] + gain * (half_range * (y - window[0]))[tracked]
    fastest = HEADROOM * np.abs(region.c @ (region.a - np.eye(len(region.a)))) @ region.x_scale
    difference = half_range * (y - s[:ny]) / fastest
    features = np.vstack([y, difference, s[ny:], *window[:, tracked]])
    update = np.pad(np.vstack([y, integrator]), [(0, 0), (0, nu)])
    start = np.eye(len(s), ny + 1) * (np.arange(ny + 1) < ny)
    c = replace(c, start=start, features=features, linear=0 * one.repeat(nu, 0), update=update)
    layers = mlp.initialise([len(features), *settings.hidden, nu], rng)
    layers[-1] = (0.1 * layers[-1][0], to_unit(region.u, c.u_range))

    def controller(w: Mapping[str, Tensor]) -> Controller:
        (first, bias), *later = mlp.layers_of(w)
        return replace(c, layers=((HEADROOM * first, bias), *later))

    return Design(mlp.named(layers), controller)
