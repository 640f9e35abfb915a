"""The matrices of each kind of controller, as functions of the weights that are trained.

Every signal here is a linear form: a block of rows that yields the signal when it multiplies
v = (s, y, R, 1). So the algebra reads like the control law, and its results are the matrices.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from tinydpc.arrays import Array, Tensor, to_unit
from tinydpc.autodiff import mlp
from tinydpc.control import lq, observer, shape
from tinydpc.control.controller import Controller
from tinydpc.control.region import Region
from tinydpc.problem import Problem

HEADROOM = 3.0  # how many scales an estimate may stray beyond its equilibria before it is clamped


@dataclass(frozen=True)
class Design:
    weights: dict[str, Array]  # where training starts
    controller: Callable[[Mapping[str, Tensor]], Controller]
    penalty: Callable[[Mapping[str, Tensor]], Tensor] = lambda w: 0.0  # on the law's own shape


def design(problem: Problem, region: Region, rng: np.random.Generator) -> Design:
    match problem.controller.form:
        case "paper":
            return _paper(problem, region, rng)
        case "lqi":
            return lqi(problem, region)
    return _default(problem, region, rng)


def _blank(problem: Problem, region: Region) -> Controller:
    """The ranges, which every form shares."""
    distances = np.abs(np.hstack([region.steady_y, region.rest_y]) - region.y)
    y_range = region.y + (distances.max(axis=1, keepdims=True) + 2 * region.y_scale) * [-1, 1]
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
    """The observer at work, in the region's scales. The target is for r[k + preview]."""

    controller: Controller  # with `start` and `update`
    errors: Tensor  # x - xt; r[k + j] - r[k + preview] for each j; u[k-1] - ut
    surprises: Tensor  # the innovation; d - its running mean. Like `errors`, zero at rest.
    context: Tensor  # r[k + preview]; the running mean of d, which tells how the plant differs
    feed_forward: Tensor  # ut, in the controller's scale
    tracking_error: Array  # y - r[k]
    reach: Array  # the range of each estimate in (x, d)


def _estimate(
    problem: Problem, region: Region, model: observer.Observer, gain: Tensor, extra: int = 0
) -> _Estimates:
    """s is the prior of (x, d), the running mean of d, u[k-1], and the caller's `extra` states."""
    c, tracked = _blank(problem, region), problem.tracked
    (n, nu), nx, ny = model.b.shape, len(region.x), len(region.y)
    steady_u, steady_y = region.steady_u - region.u, region.steady_y - region.y
    steady = model.steady(steady_u / region.u_scale, steady_y / region.y_scale)
    stray = np.abs(steady).max(axis=1, keepdims=True)
    reach = np.vstack([stray[:nx] + HEADROOM, 2 * stray[nx:] + 0.5])
    zoom, u_mid = np.diff(c.y_range) / 2 / region.y_scale, to_unit(region.u, c.u_range)
    s, y, window, one = _signals(c, n + ny + nu + extra)
    y, window = zoom * y, (zoom * window)[:, tracked]
    prior, d_mean, previous = reach * s[:n], reach[nx:] * s[n : n + ny], s[n + ny : n + ny + nu]

    innovation = y - model.c @ prior
    estimate = prior + gain @ innovation
    x, d = np.eye(n)[:nx] @ estimate, np.eye(n)[nx:] @ estimate
    demands = np.concatenate([window[-1], d])
    x_target, u_target = model.target[:nx] @ demands, u_mid * one + model.target[nx:] @ demands
    ahead = (window[:-1] - window[-1]).reshape(-1, one.size)

    v, u = np.split(np.eye(one.size + nu), [one.size])  # `update` multiplies (v, u)
    next_prior = model.a @ estimate @ v + model.b @ (u - u_mid * one @ v)
    next_mean = (d_mean + (d - d_mean) / region.settling) @ v
    update = np.concatenate([next_prior / reach, next_mean / reach[nx:], u])

    # After a reset, the plant is taken to be at rest where it is first seen.
    seen, unit = np.split(np.eye(ny + 1), [ny])  # `start` multiplies (y, 1)
    x_rest, u_rest = np.split(model.target[:, : len(tracked)] @ (zoom * seen)[tracked], [nx])
    x_rest += np.linalg.pinv(model.c[:, :nx]) @ (zoom * seen - model.c[:, :nx] @ x_rest)
    start = np.vstack([x_rest / reach[:nx], 0 * seen, 0 * seen, u_rest + u_mid * unit])
    return _Estimates(
        controller=replace(c, start=start, update=update),
        errors=np.concatenate([x - x_target, ahead, previous - u_target]),
        surprises=np.concatenate([innovation, d - d_mean]),
        context=np.concatenate([window[-1], d_mean]),
        feed_forward=u_target,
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
    sizes = [nx, nr * problem.controller.preview, nu, nr * (integral > 0), nu]
    x, ahead, previous, total, u = np.split(np.eye(sum(sizes)), np.cumsum(sizes)[:-1])
    ahead_and_end = np.vstack([ahead, np.zeros((nr, sum(sizes)))])
    error = model.c[problem.tracked, :nx] @ x - ahead_and_end[:nr]
    x_next = model.a[:nx, :nx] @ x + model.b[:nx] @ u
    motion = np.vstack([x_next, ahead_and_end[nr:], u, total + error[: len(total)]])
    cost = np.vstack([error, effort * u, moves * (u - previous), states * x, integral * total])
    return lq.regulator(motion[:, :-nu], motion[:, -nu:], cost[:, :-nu], cost[:, -nu:])


def _default(problem: Problem, region: Region, rng: np.random.Generator) -> Design:
    """u = ut + K errors + net(errors, surprises, context) - net(0, 0, context).

    K starts as an LQ gain, so even an unstable plant is held from the first rollout. The
    observer's gain is trained too, as factors on the Kalman gain.
    """
    model = observer.design(problem, region)
    (nx, nu), nr, ny = region.b.shape, len(problem.tracked), len(region.y)
    kalman = model.gain()
    x_reach, d_reach = np.split(_estimate(problem, region, model, kalman).reach[:, 0], [nx])
    # Each block of features: how many there are, their range, and their usual size.
    blocks: list[tuple[int, Tensor, Tensor]] = [
        (nx, x_reach + 1, 1.0),  # x - xt
        (nr * problem.controller.preview, 2.02, 2.0),  # a step across all setpoints is 2
        (nu, 4.0, 1.0),  # u[k-1] - ut
        (ny, 1.0, 0.2),  # the innovation
        (ny, 2 * d_reach, d_reach),  # d - its mean
        (nr, 1.01, 1.0),  # r
        (ny, 1.01 * d_reach, d_reach / 2),  # the mean of d
    ]
    spans = np.concatenate([np.resize(span, count) for count, span, _ in blocks])
    usual = np.concatenate([np.resize(size, count) for count, _, size in blocks])
    is_context = np.arange(len(spans))[:, None] >= len(spans) - nr - ny
    layers = mlp.initialise([len(spans), *problem.controller.hidden, nu], rng)
    layers[-1] = (0.1 * layers[-1][0], layers[-1][1])
    gain = _preview_gain(problem, model, effort=1.0, moves=1.0, states=np.full((nx, 1), 0.01))
    probes = shape.draw(model, nr * problem.controller.preview, spans[:, None], usual[:, None], rng)

    def network(w: Mapping[str, Tensor]) -> tuple[mlp.Layer, ...]:
        (first, bias), *later = mlp.layers_of(w)
        return (first * (spans / usual), bias), *later  # it learns on usual sizes

    def controller(w: Mapping[str, Tensor]) -> Controller:
        e = _estimate(problem, region, model, kalman * np.exp(w["observer"]))
        return replace(
            e.controller,
            features=np.concatenate([e.errors, e.surprises, e.context]) / spans[:, None],
            linear=e.feed_forward + w["gain"] @ e.errors,
            layers=network(w),
            context=is_context.astype(float),
        )

    def penalty(w: Mapping[str, Tensor]) -> Tensor:
        net = partial(mlp.forward, network(w), problem.controller.activation)
        return problem.loss.shape * shape.penalty(probes, net, w["gain"], gain)

    return Design({"observer": 0 * kalman, "gain": gain, **mlp.named(layers)}, controller, penalty)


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
