"""The observer at work in the default controller: its features, and the update of its state.

The filter state is the observer's prior, and the running mean of its disturbances (d, m).
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tinydpc import models
from tinydpc.arrays import Array, Tensor, to_unit
from tinydpc.control import design, recipe
from tinydpc.control.guards import Band
from tinydpc.control.observer import Observer
from tinydpc.control.region import Region

WHOLE = 2.02  # a step across a whole scaled range, and a little for rounding


class Block(NamedTuple):
    """Some features, as linear forms in the region's scales."""

    signal: Tensor
    span: Array | float  # beyond which they are clipped
    usual: Array | float = 1.0  # the size at which their weights are learned


class Features(NamedTuple):
    errors: dict[str, Block]  # all zero at rest on the target
    context: list[Block]  # where the plant runs, and how it differs from the model
    others: list[Block]  # ut, and the centre of each guard's band
    update: Tensor


class Estimator:
    """The scalings, which are fixed; `features` gives what depends on the trained weights."""

    def __init__(self, model: models.Model, region: Region, o: Observer) -> None:
        self.problem, self.o, self.settling = model.problem, o, region.settling
        self.shared = design.ranges(model.problem, region, recipe.Y_RANGE)
        nx, ny, limits = o.nx, len(region.y), model.problem.input_limits
        half = np.diff(self.shared["y_range"]) / 2
        self.zoom = half / np.vstack([region.y_scale, half[ny:]])  # from y's range to its scale
        self.u_mid = to_unit(region.u, limits)
        steady_y = self.zoom * to_unit(region.wide_y, self.shared["y_range"])
        steady = o.steady(to_unit(region.wide_u, limits) - self.u_mid, steady_y)
        self.stray = np.abs(steady).max(axis=1, keepdims=True)  # of the estimate, at rest
        self.stray[:nx] = np.maximum(self.stray[:nx], abs(region.rest - region.x) / region.x_scale)
        self.reach = 2 * self.stray + recipe.RUNAWAY  # so it is clipped only in a runaway
        self.parts = _parts(model.problem.controller.preview)

        gate = np.maximum(recipe.GATE, recipe.GATE_SIGMAS * region.noise / region.y_scale)
        self.shared |= {
            "queue": int(o.delays.max()) + 1,
            "start": self._start(),
            "predict": np.pad(o.c * self.reach.T / self.zoom, [(0, 0), (0, len(o.a) - nx)]),
            # A measured disturbance may really jump, so no reading of one is wild.
            "gate": np.vstack([gate / self.zoom[:ny], np.full((len(half) - ny, 1), 2.0)]),
        }

    def _start(self) -> Array:
        """After a reset, the plant is taken to be at rest where it is first seen, with no d."""
        o, ny, n = self.o, len(self.problem.outputs), len(self.zoom)
        y, one = self.zoom * np.eye(n, n + 1), np.eye(n + 1)[-1:]
        loads = np.vstack([0 * y[:ny], y[ny:]])
        x, u = np.split(o.target @ np.vstack([y[self.problem.tracked], loads]), [o.nx])
        x += np.linalg.pinv(o.c[:, : o.nx]) @ (y - o.c @ np.vstack([x, loads]))
        prior = np.vstack([x, loads]) / self.reach
        return np.vstack([prior, prior[o.nx :], u + self.u_mid * one])

    def features(self, gain: Tensor, shift: Tensor, bands: Sequence[Band]) -> Features:
        """With the observer's `gain`, and the target moved from the reference by `shift`."""
        problem, o, reach, nx, n = self.problem, self.o, self.reach, self.o.nx, len(self.o.a)
        ny, tracked = len(problem.outputs), problem.tracked
        s, q, y, window, one, u = design.signals(problem, 2 * n - nx, self.shared["queue"])
        prior, mean, y, window = (
            reach * s[:n],
            reach[nx:] * s[n:],
            self.zoom * y,
            self.zoom * window,
        )
        sent = [each - self.u_mid * one for each in (u, *q)]  # u[k], u[k-1], ...

        estimate, innovation = o.correct(prior, y, gain)
        x, d, m, r = estimate[:nx], estimate[nx : nx + ny], y[ny:], window[-1, tracked]
        target = o.target @ np.concatenate([r + shift @ one, d, m])
        xt, ut = target[:nx], target[nx:]
        error = o.beyond_delay(x - xt, np.concatenate([each - ut for each in sent[1:]]))
        change = np.concatenate([d, m]) - mean
        update = np.concatenate([o.advance(estimate, sent), mean + change / self.settling])

        forecast = [problem.disturbances[name].forecast for name in problem.measured]
        ahead, coming = (
            np.tensordot(self.parts, part, 1).reshape(-1, one.size)
            for part in (window[:-1, tracked] - r, (window[1:] - window[0])[:, ny:][:, forecast])
        )
        d_size, room = self.stray[nx : nx + ny] + recipe.LEAST_LOAD, 2 * recipe.HEADROOM
        errors = {
            "state": Block(error, 2 * self.stray[:nx] + recipe.HEADROOM),
            "input": Block(sent[1] - ut, room),
            "innovation": Block(innovation[:ny], WHOLE / 2, recipe.USUAL_INNOVATION),
            "load": Block(change[:ny], room * d_size, 2 * d_size),
            "measured": Block(np.concatenate([innovation[ny:], change[ny:]]), WHOLE),
            "preview": Block(ahead, WHOLE, 2.0),
            "forecast": Block(coming, WHOLE, 2.0),
        }
        context = [Block(r, WHOLE / 2), Block(mean[:ny], 2 * d_size, d_size)]
        context += [Block(m, WHOLE / 2), Block(one, 1.0)]

        # These are never clipped: each span is the most that the feature can be.
        most = np.abs(o.target[nx:]) @ np.vstack([np.full((len(r), 1), WHOLE), reach[nx:]]) + 1
        others = [Block(ut + self.u_mid * one, most)]
        seen = np.concatenate([error + xt, d, m, sent[1]])
        for band in bands:
            most = np.abs(band.centre) @ np.r_[reach[:, 0], np.full(len(u), WHOLE)] + 1
            others.append(Block(band.centre[None] @ seen + self.u_mid[band.input] * one, most))
        return Features(errors, context, others, update / np.vstack([reach, reach[nx:]]))


def _parts(preview: int) -> Array:
    """Rows that take the mean over each part of the preview."""
    count = min(preview, recipe.PREVIEW_PARTS)
    member = np.arange(preview) * count // max(preview, 1) == np.arange(count)[:, None]
    return np.asarray(member / member.sum(axis=1, keepdims=True))
