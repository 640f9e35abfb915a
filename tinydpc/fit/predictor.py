"""The plant with a steady Kalman filter around it, run over records.

    e = y - output(x)                  the prediction error, or innovation
    (x, d, w) += K e
    x <- step(x, u(t - dead time), d) + B w,    w <- exp(-decay) w

d holds the declared disturbances that are not measured, each a random walk. If there are none, a
load w on each input stands in. K follows from the levels of noise on x, d, w and y. With K = 0
this is a simulation.

A loop over every sample would be slow, so the records are cut into segments that run side by
side, and the gap from one's end to the next one's start is closed to first order. As the fit
converges the gaps vanish: this is multiple shooting, condensed.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count

import numpy as np

from tinydpc import models, newton
from tinydpc.arrays import Array
from tinydpc.errors import JobError
from tinydpc.logs.records import Record, filled, smoothed, spread
from tinydpc.progress import Progress

SEGMENT = 32  # samples
PLACES = 32  # in the records, at which the plant is linearised
NUDGE = 1e-7  # for finite differences, as a share of an unknown's size
WILD = 7.0  # spreads, beyond which an error loses its weight
PASSES = 250  # over the records, in a usual fit
DOUBLINGS = 14  # the Riccati equation runs for 2^14 samples


@dataclass(frozen=True)
class Point:
    """All that a fit adjusts."""

    values: dict[str, float]  # parameters, dead_time.INPUT in seconds, and noise.*
    # noise.0, noise.1, ... are the standard deviations of the noise on x, d, w and y, in that order
    starts: Array  # (segment, n): x, d, w, and the inputs before the record less its first ones
    spread: Array  # (ny,), of the prediction errors

    @property
    def copies(self) -> dict[str, Array]:
        return {name: np.array([value]) for name, value in self.values.items()}

    @property
    def noise(self) -> dict[str, float]:
        return {k: v for k, v in self.values.items() if k.startswith("noise.")}

    def at(self, changes: dict[str, float]) -> "Point":
        return replace(self, values=self.values | changes)


class Predictor:
    preloaded = False  # whether a load may be there from the start, where it hides every offset

    def __init__(self, model: models.Model, data: Sequence[Record], length: int = SEGMENT) -> None:
        problem = model.problem
        self.model, self.data = model, data
        self.drifting = [name for name in problem.disturbances if name not in problem.measured]
        self.nx, self.nu = len(problem.states), len(problem.inputs)
        self.loads = slice(self.nx + len(self.drifting), -self.nu)
        self.y, u, self.d = (np.vstack([getattr(one, kind) for one in data]) for kind in "yud")
        self.u = model.actuate(u.T).T
        self.ends = ends = np.cumsum([len(one.u) for one in data])
        cuts = [np.arange(a, b, length) for a, b in zip([0, *ends], ends, strict=False)]
        self.owner = np.repeat(np.arange(len(data)), list(map(len, cuts)))  # each segment's record
        self.origin = np.r_[0, ends][self.owner]  # and that record's first row
        rows = np.concatenate(cuts) + np.arange(length)[:, None]
        self.rows, self.inside = np.minimum(rows, ends[self.owner] - 1), rows < ends[self.owner]
        self.guess, self.scale = self._first_guess()
        self.progress, self.passes = Progress("fit", PASSES), count(1)

    def _first_guess(self) -> tuple[Point, Array]:
        """A start from the log and a brief simulation, which also shows each state's size.

        The noise on the states starts high, since a filter that trusts the log forgives poor
        guesses at the parameters.
        """
        model, problem, rows = self.model, self.model.problem, self.rows[:10]
        x = np.repeat(model.guess(), len(self.owner), axis=1)
        for output, y in zip(problem.outputs.values(), smoothed(self.y).T, strict=True):
            if output.state:
                x[list(problem.states).index(output.state)] = y[rows[0]]
        states, _ = models.simulate(model, model.bound(x), self.u[rows].swapaxes(1, 2))
        if not np.isfinite(states).all():
            raise JobError(
                "the model diverges with its first guesses, or gives NaN. Check the parameters' "
                "values and signs, the units, any square root or division in the plant function, "
                "and any state that is far quicker than the period."
            )
        moves = spread(np.hstack(list(np.diff(states, axis=0))).T)
        spans = [np.ptp(problem.disturbances[name].range) for name in self.drifting]
        inputs = np.ptp(problem.input_limits, axis=1) / 4
        spans = np.r_[spans or inputs]
        middle = np.median(x, axis=1)
        size = spread(np.hstack(list(states)).T - middle) + 1e-3 * np.abs(middle)
        levels = np.r_[moves, 0.1 * spans, spread(np.diff(filled(self.y), axis=0)) / 3]
        values = {name: float(model.parameters[name]) for name in problem.parameters}
        values |= {f"dead_time.{name}": model.dead_time.get(name, 0.0) for name in problem.inputs}
        values |= {f"noise.{i}": level for i, level in enumerate(levels)} | {"noise.decay": 0.003}
        rest = np.zeros(len(spans) + self.nu)
        rest[: len(self.drifting)] = [model.parameters[name] for name in self.drifting]
        starts = np.hstack([x.T, np.tile(rest, (x.shape[1], 1))])
        errors = spread(self.y - np.nanmedian(self.y, axis=0))
        return Point(values, starts, errors), np.r_[size, spans, inputs]

    def growth(self, point: Point) -> float:
        """The log of the factor by which the slowest motion grows in a sample.

        It is the upper quartile along the records: a reactor is stable only at some states.
        """
        slopes = self.slopes(point.copies, point.starts)[0, :, : self.nx, : self.nx]
        radii = np.abs(np.linalg.eigvals(slopes)).max(axis=1)
        return float(np.log(np.percentile(radii, 75) + 1e-12))

    def fitted(self, point: Point) -> models.Model:
        problem, values = self.model.problem, point.values
        found = {name: np.array(values[name]) for name in problem.parameters}
        late = {name: values[f"dead_time.{name}"] for name in problem.inputs}
        model = replace(self.model, parameters=self.model.parameters | found, dead_time=late)
        return replace(model, substeps=problem.substeps or models.substeps(model))

    def inputs(self, values: dict[str, Array]) -> tuple[Array, Array]:
        """The inputs after their dead times, and the share of each from before its record.

        Both are (sample, nu, copy, segment), where each of `values` has an entry for each copy.
        """
        problem, time = self.model.problem, np.arange(len(self.u))
        late = np.array([values[f"dead_time.{name}"] for name in problem.inputs]) / problem.period
        sent = self.rows[:, None, None] - late[:, :, None]
        within = np.maximum(sent, self.origin)
        u = [np.interp(within[:, i], time, self.u[:, i]) for i in range(self.nu)]
        return np.stack(u, axis=1), np.minimum(within - sent, 1.0)

    @np.errstate(all="ignore")
    def slopes(self, values: dict[str, Array], starts: Array) -> Array:
        """d(x[k+1], y) / d(x, d, u) along the records, (copy, place, rows, columns)."""
        model, nx, copies = self.model, self.nx, len(values["noise.0"])
        at = np.unique(np.linspace(0, len(starts) - 1, PLACES).astype(int))
        p = model.parameters | {name: np.repeat(v, len(at)) for name, v in values.items()}
        measured = np.tile(self.d[self.rows[0, at]].T, copies)
        p |= dict(zip(model.problem.measured, measured, strict=True))

        def both(z: Array) -> Array:
            x, q = model.bound(z[:nx]), p | dict(zip(self.drifting, z[nx:], strict=False))
            return np.concatenate([model.step(x, z[-self.nu :], q), model.output(x, q)])

        z = np.hstack([starts[at, : self.loads.start], self.u[self.rows[0, at]]]).T
        width = 0.01 * np.delete(self.scale, self.loads)[:, None]
        found = newton.jacobian(both, np.tile(z, copies), width)
        return np.where(np.isfinite(found), found, 0.0).reshape(copies, len(at), -1, len(z))

    def _filter(self, values: dict[str, Array], starts: Array) -> tuple[Array, Array]:
        """K and B, each (copy, n, columns), for the plant's mean slopes along the records."""
        slopes, nx, n = self.slopes(values, starts).mean(axis=1), self.nx, len(self.scale) - self.nu
        a = np.tile(np.eye(n), (len(slopes), 1, 1))
        a[:, self.loads.start :] *= np.exp(-values["noise.decay"])[:, None, None]
        a[:, :nx], c = slopes[:, :nx, :n], slopes[:, nx:, :n].copy()
        c[:, :, self.loads.start :] = 0.0
        levels = np.array([values[f"noise.{i}"] for i in range(n + c.shape[1])]).T
        scale, noise = self.scale[:n], levels[:, n:, None]
        gain = kalman(a * scale / scale[:, None], c * scale / noise, levels[:, :n] / scale)
        return scale[:, None] * gain / noise.swapaxes(1, 2), a[:, :nx, self.loads.start :]

    @np.errstate(all="ignore")
    def run(self, point: Point, nudges: Array, filtered: bool) -> tuple[Array, Array]:
        """Predictions, (sample, ny, copy, segment), and each segment's end, (n, copy, segment).

        Each row of `nudges` makes a copy of the point, with its values and then its starts moved.
        """
        model, nx, measured = self.model, self.nx, self.model.problem.measured
        moved = zip(point.values.items(), nudges.T, strict=False)
        values = {name: value + nudge for (name, value), nudge in moved}
        z = point.starts.T[:, None] + nudges.T[len(values) :, :, None]
        shape, gate = z.shape[1:], (WILD * point.spread[:, None, None]) ** 2
        (gain, b), (u, early) = self._filter(values, point.starts), self.inputs(values)
        u += early * z[-self.nu :]
        p = {name: np.repeat(values[name], shape[1]) for name in model.problem.parameters}
        advance = models.stepper(model, z[0].size, [*p, *model.problem.disturbances])
        advance({f"p.{name}": value for name, value in p.items()})
        flat, decay = z.reshape(len(z), -1), np.exp(-values["noise.decay"])[:, None]
        predicted, last = np.empty((len(u), len(gate), *shape)), np.zeros(())
        for k, rows in enumerate(self.rows):
            d = dict(zip(self.drifting, flat[nx:], strict=False))
            d |= {name: np.tile(self.d[rows, i], shape[0]) for i, name in enumerate(measured)}
            y = model.output(model.bound(flat[:nx]), model.parameters | p | d)
            predicted[k] = y.reshape(-1, *shape)
            if filtered:  # one wild sample is ignored, but an error that lasts is believed
                y = self.y[rows].T[:, None]
                e = np.where(np.isnan(y), 0.0, y - predicted[k])
                believed, last = e / (1 + np.square(e * e / (gate + 4 * last))), e * e
                z[: -self.nu] += (gain @ believed.swapaxes(0, 1)).swapaxes(0, 1)
            now = {"x": model.bound(flat[:nx]), "u": u[k].reshape(self.nu, -1)}
            flat[:nx] = advance(now | {f"p.{name}": value for name, value in d.items()})["x"]
            z[:nx] += (b @ z[self.loads].swapaxes(0, 1)).swapaxes(0, 1)
            z[self.loads] *= decay
        return predicted, z

    def simulate(self, point: Point) -> Array:
        """The outputs, (row, ny), with each segment running freely from its start."""
        y, _ = self.run(point, np.zeros((1, len(point.values) + len(self.scale))), filtered=False)
        return np.asarray(y[:, :, 0].transpose(2, 0, 1)[self.inside.T])

    @np.errstate(all="ignore")
    def linearise(self, point: Point, sizes: Array, filtered: bool) -> tuple[Array, Array]:
        """The errors, (row, ny, m), and the starts' changes, (segment, n, m), to first order.

        Their last axis multiplies (1, a step in the values, a step in the record's first start),
        with steps in units of `sizes` and `scale`. A value of size 0 is not free and is left out.
        """
        self.progress.show(min(next(self.passes), PASSES - 1), f"errors of {point.spread[0]:.3g}")
        n, sizes = len(self.scale), np.r_[sizes, self.scale]
        nudges = np.vstack([0 * sizes, NUDGE * np.diag(sizes)[sizes > 0]])
        predicted, ends = self.run(point, nudges, filtered)
        errors, ends = -predicted.transpose(3, 0, 1, 2), ends.transpose(2, 0, 1)
        for table in (errors, ends):
            table[..., 1:] = (table[..., 1:] - table[..., :1]) / NUDGE
        errors[..., 0] += self.y[self.rows.T]
        ends[:-1, :, 0] -= point.starts[1:]
        carried, ends[..., -n:] = ends[..., -n:] / self.scale, 0.0
        starts = np.zeros(ends.shape)
        starts[..., -n:] = np.diag(self.scale)
        starts[:, self.loads] *= self.preloaded and filtered
        for i in np.flatnonzero(np.diff(self.owner) == 0):
            starts[i + 1] = ends[i] + carried[i] @ starts[i]
        carried, errors[..., -n:] = errors[..., -n:] / self.scale, 0.0
        errors += (carried.reshape(len(starts), -1, n) @ starts).reshape(errors.shape)
        return errors[self.inside.T], starts


def kalman(a: Array, c: Array, q: Array) -> Array:
    """The steady gains of x' = a x + diag(q) noise, y = c x + noise, for a stack of plants.

    Each doubling takes the Riccati equation twice as far.
    """
    eye, ct = np.eye(a.shape[1]), c.swapaxes(1, 2)
    g, p = ct @ c, eye * q[:, None] ** 2
    try:
        for _ in range(DOUBLINGS):
            w, at = np.linalg.inv(eye + p @ g), a.swapaxes(1, 2)
            a, g, p = a @ w @ a, g + at @ g @ w @ a, p + a @ w @ p @ at
        return np.asarray(p @ ct @ np.linalg.inv(np.eye(c.shape[1]) + c @ p @ ct))
    except np.linalg.LinAlgError:  # a trial step went far astray, and the search will reject it
        return 0 * ct
