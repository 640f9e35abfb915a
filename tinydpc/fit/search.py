"""Levenberg-Marquardt steps on a robust loss of a predictor's errors."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import lsq_linear

from tinydpc import models
from tinydpc.arrays import Array
from tinydpc.fit.predictor import WILD, Point, Predictor
from tinydpc.logs.records import spread
from tinydpc.problem.settings import UNBOUNDED, Parameter

STEPS = 50
SETTLED = 1e-4  # the share of the loss that a step must still gain
EXACT = 1e-5  # of an output's spread: errors below this are rounding


def bounds(entry: Parameter) -> tuple[float, float]:
    """Unless it is given bounds, a parameter keeps the sign of its first guess."""
    by_sign = {1.0: (0.0, np.inf), 0.0: UNBOUNDED, -1.0: (-np.inf, 0.0)}
    return entry.bounds or by_sign[np.sign(entry.value)]


def loss(errors: Array, scale: Array) -> Array:
    """Cauchy's loss for each output: the mean of (errors / scale)^2, but for wild errors."""
    return np.asarray(WILD**2 * np.nanmean(np.log1p((errors / (WILD * scale)) ** 2), axis=0))


@dataclass(frozen=True)
class Found:
    predictor: Predictor
    point: Point
    free: Sequence[str]
    filtered: bool
    errors: Array  # (row, ny); NaN where the log has no sample
    table: Array  # the weighted errors, then their slopes in each free value
    sizes: Array  # the units of those slopes
    rival: Point | None = None  # other parameters that fit as well

    @property
    def model(self) -> models.Model:
        return self.predictor.fitted(self.point)

    @property
    def stable(self) -> bool:
        """Whether a simulation forgets its first state within the records."""
        return self.predictor.growth(self.point) < -0.1 / len(self.errors)

    def rms(self) -> float:
        """The robust size of the errors, as a geometric mean over the outputs."""
        scale = self.point.spread
        return float(np.exp(np.log(scale * np.sqrt(loss(self.errors, scale) + 1e-9)).mean()))


@np.errstate(all="ignore")
def descend(
    predictor: Predictor, point: Point, free: Sequence[str], filtered: bool, steps: int = STEPS
) -> Found:
    """Minimise the loss over the `free` values and each record's first state."""
    problem, guess = predictor.model.problem, predictor.guess
    free = [name for name in point.values if name in free]
    # Noise levels and dead times are positive parameters; their values here only set `least`.
    entries = {name: Parameter(1e-3 * value) for name, value in guess.values.items()}
    entries |= {f"dead_time.{name}": Parameter(30 * problem.period) for name in problem.inputs}
    entries |= problem.parameters
    low, high = np.array([bounds(entries[name]) for name in free]).reshape(-1, 2).T
    least = np.array([0.1 * abs(entries[name].value) or 1.0 for name in free])
    missing, n = np.isnan(predictor.y), len(predictor.scale)
    edges = predictor.ends[:-1] * missing.shape[1]

    def expand(point: Point) -> tuple[Array, Array, Array, Array]:
        """The free values, their sizes, and the errors and starts to first order in them."""
        values = np.array([point.values[name] for name in free])
        sizes = dict(zip(free, np.maximum(np.abs(values), least), strict=True))
        every = np.array([sizes.get(name, 0.0) for name in point.values])
        errors, starts = predictor.linearise(point, every, filtered)
        errors = np.clip(np.nan_to_num(errors, nan=1e100), -1e100, 1e100)
        errors[missing] = np.nan
        return values, every[every > 0], errors, np.nan_to_num(starts)

    if not filtered:
        point = replace(point, starts=point.starts.copy())
        point.starts[:, predictor.loads] = 0.0
    predictor.model = replace(predictor.model, substeps=predictor.fitted(point).substeps)
    values, sizes, errors, starts = expand(point)
    damping, settled = 0.1, False
    for count in range(steps + 1):
        e = errors[..., 0]
        # A simulation's errors count as in the fit percentage.
        share = np.maximum(spread(e) / guess.spread, EXACT)
        point = replace(point, spread=guess.spread * (share if filtered else share.max()))
        weight = 1 / np.hypot(point.spread, e / WILD)
        table = np.nan_to_num(weight[..., None] * errors).reshape(e.size, -1)
        done = settled or count == steps
        table, firsts = _eliminate(np.split(table, edges), n, 0.0 if done else damping)
        if done:
            break
        # No value moves more than most of the way to its bound, where a plant may divide by zero.
        box = np.clip(0.8 * (np.array([low, high]) - values) / sizes, -3.0, 3.0)
        step = _step(table, damping, box + [[-1e-12], [1e-12]])
        whole = np.array([np.r_[1.0, step, first @ np.r_[1.0, step]] for first in firsts])
        moved = dict(zip(free, np.clip(values + sizes * step, low, high).tolist(), strict=True))
        shift = np.einsum("snm,sm->sn", starts, whole[predictor.owner])
        trial = Point(point.values | moved, point.starts + shift, point.spread)
        tried, before = expand(trial), loss(e, point.spread).sum()
        gain = 1 - loss(tried[2][..., 0], point.spread).sum() / before
        settled = bool(abs(gain) < SETTLED or damping > 1e3 or before < 1e-4)
        if gain > 0:
            point, (values, sizes, errors, starts), damping = trial, tried, damping / 8
        elif not settled:  # the gaps may have flattered this point, so close them and look again
            point = replace(point, starts=point.starts + starts[..., 0])
            (values, sizes, errors, starts), damping = expand(point), max(20 * damping, 1e-4)
    predictor.progress.close()
    point = replace(point, starts=point.starts + starts[..., 0])
    return Found(predictor, point, free, filtered, e, table, sizes)


def _eliminate(tables: list[Array], n: int, damping: float) -> tuple[Array, list[Array]]:
    """Solve for each record's first state, its last n columns, in terms of the other columns."""
    rests, firsts = list[Array](), list[Array]()
    for table in tables:
        rest, own = table[:, :-n], table[:, -n:]
        normal = own.T @ own
        ridge = np.diag((damping + 1e-10) * normal.diagonal() + 0.01)
        firsts.append(-np.asarray(np.linalg.solve(normal + ridge, own.T @ rest)))
        rests += [rest + own @ firsts[-1], np.sqrt(ridge) @ firsts[-1]]
    return np.vstack(rests), firsts


def _step(table: Array, damping: float, box: Array) -> Array:
    """The damped Gauss-Newton step within the box. The 1 holds what the log does not show."""
    if not box.size:
        return np.zeros(0)
    r = np.asarray(np.linalg.qr(table, mode="r"))
    ridge = np.diag(np.sqrt(damping * np.sum(r[:, 1:] ** 2, axis=0) + 1))
    wanted = np.r_[-r[:, 0], np.zeros(len(ridge))]
    return np.asarray(lsq_linear(np.vstack([r[:, 1:], ridge]), wanted, box, "bvls").x)
