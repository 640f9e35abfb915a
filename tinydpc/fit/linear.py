"""A linear model for a problem with no equations: a subspace estimate, for the fit to refine."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np
from scipy.linalg import fractional_matrix_power

from tinydpc import models
from tinydpc.arrays import Tensor
from tinydpc.fit import evidence
from tinydpc.logs.records import Record, filled, smoothed, spread
from tinydpc.problem.settings import Parameter, Problem, State

HORIZON = 20  # samples of the past and of the future that define the state


def guess(problem: Problem, data: Sequence[Record], order: int) -> models.Model:
    """x[k+1] = (A + L C) x + B u + E d + f and y = C x + y0, with parameters that move L, B, E, f.

    The states are the directions in which the past best predicts the future (N4SID), each of
    unit variance. With A and C fixed, L can still place every pole.
    """
    y, u, d = (np.vstack([getattr(one, kind) for one in data]) for kind in "yud")
    ny, usual = y.shape[1], smoothed(y)
    y = np.where(abs(y - usual) < 10 * spread(np.diff(filled(y), axis=0)), y, usual)
    signals = np.hstack([y, u, d])
    mean, size = signals.mean(axis=0), spread(signals - signals.mean(axis=0))
    signals, horizon = (signals - mean) / size, min(HORIZON, len(y) // (6 * len(mean)) + 1)
    before, inputs = evidence.past(signals, range(1, horizon + 1)), signals[:, ny:]
    known = np.hstack([before, evidence.past(inputs, range(0, -horizon, -1))])[horizon:-horizon]
    future = evidence.past(signals[:, :ny], range(0, -horizon, -1))[horizon:-horizon]
    fit = np.linalg.lstsq(known, future, rcond=1e-8)[0][: before.shape[1]]
    x = np.linalg.svd(before[horizon:] @ fit, full_matrices=False)[0][:, :order] * len(y) ** 0.5
    order = x.shape[1]
    c = np.linalg.lstsq(x, signals[horizon:, :ny], rcond=None)[0].T
    top = np.linalg.lstsq(np.c_[x, inputs[horizon:]][:-1], x[1:], rcond=None)[0].T

    names = [[f"m{i}_{j}" for j in range(len(mean) + 1)] for i in range(order)]

    def dynamics(x: Tensor, u: Tensor, p: models.Values) -> Tensor:
        given = [u[i] for i in range(u.shape[0])] + [p[k] + 0 * u[0] for k in problem.measured]
        v = (np.stack(given) - mean[ny:, None]) / size[ny:, None]
        terms = np.concatenate([c @ x, v, np.ones_like(x[:1])])
        moved = [sum(p[name] * terms[j] for j, name in enumerate(row)) for row in names]
        return cast(Tensor, top @ np.concatenate([x, v]) + np.stack(moved))

    def output(x: Tensor, p: models.Values) -> Tensor:
        return cast(Tensor, (size[:ny, None] * c) @ x + mean[:ny, None])

    states = {f"x{i + 1}": State() for i in range(order)}
    moves = {name: Parameter(0.0) for row in names for name in row}
    outputs = {name: replace(entry, state=None) for name, entry in problem.outputs.items()}
    own = replace(problem, states=states, outputs=outputs, parameters=moves, networks={})
    measured = {name: problem.disturbances[name] for name in problem.measured}
    own = replace(own, disturbances=measured, linearise_at=())
    late = {name: entry.dead_time.value for name, entry in problem.inputs.items()}
    return models.Model(own, own.guesses, dynamics, output, discrete=True, dead_time=late)


def document(model: models.Model, period: float) -> dict[str, Any]:
    """The `linear` entry of model.json for a fitted model, at the controller's period."""
    problem, nx = model.problem, len(model.problem.states)
    u = problem.input_limits.mean(axis=1, keepdims=True)
    plain = replace(model, problem=replace(problem, parameters={}))
    plant = plain.affine(np.zeros((nx, 1)), u)
    matrix, slopes = plant.matrix, plant.slopes
    whole = np.hstack([matrix, *(slope[:, -1:] for slope in slopes.values())])
    square = np.vstack([whole[:nx], np.eye(whole.shape[1])[nx:]])
    # A pole on the negative axis has no fractional power; its real part dies away as quickly.
    whole[:nx] = fractional_matrix_power(square, period / problem.period).real[:nx]
    matrix, effects = np.hsplit(whole, [matrix.shape[1]])
    last = np.eye(matrix.shape[1])[-1]
    slopes = {name: np.outer(effect, last) for name, effect in zip(slopes, effects.T, strict=True)}
    return {"matrix": matrix, "slopes": slopes}
