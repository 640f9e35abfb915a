"""Fitting a plant with learned terms, such as the paper's (7), by Adam on RK4 rollouts."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tinydpc import models
from tinydpc.arrays import Tensor
from tinydpc.autodiff import adamw, rules
from tinydpc.autodiff.replay import Program
from tinydpc.errors import JobError
from tinydpc.fit import evidence
from tinydpc.fit.predictor import Predictor
from tinydpc.fit.search import Found, bounds, descend
from tinydpc.logs.records import Record
from tinydpc.progress import Progress

ROUNDS = ((0.2, 0.25), (0.3, 1.0), (0.5, 1.0))  # shares of Adam's steps and of the rollout
PACE, STATE_PACE = 3, 10  # how much faster than a weight a parameter and a first state may move


def fit(model: models.Model, data: Sequence[Record], names: list[str]) -> Found:
    """Before each round of Adam, the filter estimates the state from which each rollout starts."""
    settings = model.problem.identify
    predictor = Predictor(model, data, settings.rollout)
    found = descend(predictor, predictor.guess, [], True, steps=3)
    for steps, samples in ROUNDS:
        length, count = math.ceil(samples * settings.rollout), math.ceil(steps * settings.steps)
        predictor.model = _adam(found, names, length + 1, count)
        point = found.point.at({name: float(predictor.model.parameters[name]) for name in names})
        found = descend(predictor, point, list(point.noise), True, steps=3)
    return descend(predictor, found.point, names, not evidence.open_loop(found), steps=8)


def _adam(found: Found, names: list[str], samples: int, steps: int) -> models.Model:
    """Minimise the mean square error of the rollouts over weights, parameters and starts."""
    model, log, starts = found.model, found.predictor, found.point.starts.T
    problem, rows, nx = model.problem, log.rows[:samples], log.nx
    y = log.y[rows].swapaxes(1, 2)
    weight = (np.isfinite(y) & log.inside[:samples, None]) / log.guess.spread[:, None]
    networks = {name: w for name, w in model.parameters.items() if "." in name}
    weights = networks | dict.fromkeys(names, np.zeros(())) | {"x.shift": 0 * starts[:nx]}

    def parameters(w: dict[str, Tensor]) -> dict[str, Tensor]:
        """Physical parameters move in proportion to their guesses."""
        p = model.parameters | {name: w[name] for name in networks}
        for name in names:
            entry = problem.parameters[name]
            p[name] = np.clip(p[name] + PACE * (abs(entry.value) or 1) * w[name], *bounds(entry))
        return p

    def loss_and_gradient(v: dict[str, Tensor]) -> dict[str, Tensor]:
        p = parameters(v) | dict(zip(log.drifting, starts[nx:], strict=False))
        x, outputs = model.bound(starts[:nx] + STATE_PACE * log.scale[:nx, None] * v["x.shift"]), []
        for u, d in zip(log.inputs(found.point.copies)[0], log.d[rows], strict=False):
            p |= dict(zip(problem.measured, d.T, strict=True))
            outputs.append(model.output(x, p))
            x = model.bound(model.step(x, u[:, 0], p))
        loss = np.mean((weight * (np.stack(outputs) - np.nan_to_num(y))) ** 2)
        gradients = rules.gradient(loss, [v[name] for name in weights])
        return {"loss": loss} | dict(zip(weights, gradients, strict=True))

    program, progress = Program(loss_and_gradient, weights), Progress("fit", steps)
    optimiser = adamw.AdamW(weights, decay=0.0, clip=1.0)
    for step in range(steps):
        out = program(optimiser.weights)
        if not optimiser.step(out, problem.identify.rate * adamw.cosine(step, steps)):
            raise JobError("the fit diverged; lower identify.rate or shorten identify.rollout")
        progress.show(step + 1, f"loss {out['loss']:.4g}")
    progress.close()
    fitted = {name: np.array(value) for name, value in parameters(optimiser.weights).items()}
    return replace(model, parameters=fitted)
