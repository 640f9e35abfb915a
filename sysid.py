"""System identification: excitation signals, grey-box and neural fits, validation.

Both fits use multiple shooting. The records are cut into segments, each with an initial state of
its own, and the segments are simulated side by side as one batch. A short segment cannot drift
far from the data, so a poor first guess or an unstable plant does not derail the fit.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse
from scipy.optimize import least_squares

from tinydpc import models
from tinydpc.arrays import Array, Tensor
from tinydpc.autodiff import adamw, rules
from tinydpc.autodiff.replay import Program
from tinydpc.errors import JobError
from tinydpc.fit import uncertainty
from tinydpc.logs import records
from tinydpc.logs.records import Record, Segments
from tinydpc.problem.settings import UNBOUNDED, Parameter, Problem
from tinydpc.progress import Progress

SEGMENT = 50  # samples; also how many may be used to choose a validation run's initial state
PLACES = 32  # in the records, at which the model's stability is examined
STABLE = -1e-6  # with a growth below this, a free-running simulation can follow a record
HELD_OUT = 0.25  # the share of the last record that validates when no other is given


def aprbs(samples: int, span: Array, dwell: int, rng: np.random.Generator) -> Array:
    """Amplitude-modulated pseudo-random steps, (samples, signals), within the rows of `span`.

    Each level lasts from half of `dwell` to three times it.
    """
    columns = []
    for low, high in span:
        lengths = rng.integers(max(dwell // 2, 1), 3 * dwell + 1, samples // max(dwell // 2, 1) + 1)
        columns.append(np.repeat(rng.uniform(low, high, len(lengths)), lengths)[:samples])
    return np.column_stack(columns)


@dataclass(frozen=True)
class Fit:
    model: models.Model
    errors: dict[str, float | None]  # standard errors; None where the data cannot tell
    notes: list[str]


def fit(model: models.Model, data: Sequence[Record]) -> Fit:
    """Fit every parameter that is not `fixed`, and any learned terms, to all records at once."""
    data = [part for record in data for part in records.unbroken(record)]
    names = [name for name, entry in model.problem.parameters.items() if not entry.fixed]
    if model.problem.networks:
        return Fit(_learn(model, names, records.cut(data, model.problem.identify.rollout)), {}, [])
    if not names:
        return Fit(model, {}, [])
    # Very short segments come first, since they forgive the worst guesses. They also leave the
    # parameters much freedom, so at first these are drawn towards their guesses.
    length = _segment_length(_growth(model, data)) // 5
    short, segments = records.cut(data, length), records.cut(data, 5 * length)
    x, x_scale = _first_states(model, short)
    model, x, _ = _shoot(model, names, short, x, x_scale, continuity=3.0, caution=0.5)
    model = models.build(model.problem, model.parameters)  # the substeps may have changed
    x_scale = np.maximum(x_scale, x.std(axis=1, keepdims=True))
    x = x[:, np.isin(short.starts, segments.starts)]
    # Tight joints make the segments one free-running simulation, which suits only a stable model.
    joints = (3.0, 10.0, 100.0) if _growth(model, data) < STABLE else (3.0, 3.0, 3.0)
    for continuity, caution in zip(joints, (0.5, 0.1, 0.01), strict=True):
        model, x, result = _shoot(model, names, segments, x, x_scale, continuity, caution)
    rows = -len(names)  # leave the guesses out of the evidence
    return Fit(model, *uncertainty.standard_errors(names, result.jac[:rows], result.fun[:rows]))


def _bounds(entry: Parameter) -> tuple[float, float]:
    """Unless it is given bounds, a parameter keeps the sign of its first guess."""
    by_sign = {1.0: (0.0, np.inf), 0.0: UNBOUNDED, -1.0: (-np.inf, 0.0)}
    return entry.bounds or by_sign[np.sign(entry.value)]


def _shoot(
    model: models.Model,
    names: list[str],
    segments: Segments,
    x: Array,
    x_scale: Array,
    continuity: float = 0.0,
    caution: float = 0.0,
) -> tuple[models.Model, Array, Any]:
    """Least squares over the named parameters and the segments' initial states x, (nx, count).

    Each segment has three kinds of residual: its output errors, its end's distance from the next
    segment's start, and a faint pull of its start towards x, for states that the data never show.
    Last come the parameters' relative distances from their first guesses, times `caution`.
    """
    (nx, count), n = x.shape, len(names)
    entries = [model.problem.parameters[name] for name in names]
    scale = np.r_[[abs(entry.value) or 1.0 for entry in entries], np.tile(x_scale[:, 0], count)]
    joint = continuity * np.isin(np.arange(count), segments.linked) / x_scale

    def residuals(z: Array, nudges: Array) -> Tensor:
        """(copies, count, rows), with z's parameters and states moved by each row of `nudges`."""
        copies, start = len(nudges), z[n:].reshape(count, nx).T
        varied = dict(zip(names, np.repeat(z[:n] + nudges[:, :n], count, axis=0).T, strict=True))
        moved = np.tile(start, copies) + np.repeat(nudges[:, n:], count, axis=0).T
        states, y = models.simulate(model, model.bound(moved), np.tile(segments.u, copies), varied)
        error = np.tile(segments.weight, copies) * (y - np.tile(segments.y, copies))
        gap = np.tile(joint, copies) * (states[-1] - np.tile(np.roll(start, -1, axis=1), copies))
        pull = 1e-3 * (moved - np.tile(x, copies)) / x_scale
        rows = np.vstack([error.reshape(-1, copies * count), gap, pull])
        return np.clip(np.nan_to_num(rows, nan=1e6), -1e6, 1e6).T.reshape(copies, count, -1)

    def jacobian(z: Array) -> Any:
        """One batch gives it all, since a start moves only its own segment and one joint."""
        step = 1e-7 * scale[: n + nx]
        at, *nudged = residuals(z, np.vstack([0 * step, np.diag(step)]))
        slopes = (np.array(nudged) - at).transpose(1, 2, 0) / step
        height, every = slopes.shape[1], np.arange(count)
        own = sparse.bsr_array((slopes[:, :, n:], every, np.arange(count + 1)))
        rows = every[:, None] * height + height - 2 * nx + np.arange(nx)
        columns = np.roll(np.arange(count * nx), -nx)
        following = sparse.coo_array((-joint.T.ravel(), (rows.ravel(), columns)), shape=own.shape)
        shared = sparse.csr_array(slopes[:, :, :n].reshape(count * height, n))
        prior = sparse.csr_array((caution / scale[:n], (range(n), range(n))), shape=(n, len(z)))
        whole = sparse.vstack([sparse.hstack([shared, own.tocsr() + following]), prior], "csr")
        return whole if len(z) > 1 else whole.toarray()  # scipy's sparse solver needs two unknowns

    def all_residuals(z: Array) -> Array:
        drift = (z[:n] - [entry.value for entry in entries]) / scale[:n]
        return np.append(residuals(z, np.zeros((1, n + nx))), caution * drift)

    low, high = np.array([*map(_bounds, entries), *[UNBOUNDED] * x.size]).T
    z = np.r_[[model.parameters[name] for name in names], x.T.ravel()]
    result = least_squares(
        all_residuals,
        np.clip(z, low + 1e-6 * scale, high - 1e-6 * scale),
        jacobian,
        bounds=(low, high),
        x_scale="jac",
        ftol=1e-5,
        max_nfev=60,
        tr_options={"maxiter": 400} if len(z) > 1 else {},
    )
    values = model.parameters | dict(zip(names, map(np.array, result.x[:n]), strict=True))
    return replace(model, parameters=values), model.bound(result.x[n:].reshape(count, nx).T), result


def _first_states(model: models.Model, segments: Segments) -> tuple[Array, Array]:
    """A first guess at each segment's initial state, and the scale of each state.

    A measured state is read off the data. Any other is its mean over a short simulation.
    """
    problem = model.problem
    x = np.repeat(model.guess(), segments.u.shape[2], axis=1)
    measured = np.zeros(x.shape, bool)
    for i, output in enumerate(problem.outputs.values()):
        if output.state:
            row, known = list(problem.states).index(output.state), segments.weight[:, i] > 0
            first = segments.y[known.argmax(axis=0), i, np.arange(x.shape[1])]
            measured[row] = known.any(axis=0)
            x[row] = np.where(measured[row], first, x[row])
    states, _ = models.simulate(model, model.bound(x), segments.u[:10])
    if not np.all(np.abs(states) < 1e12):
        raise JobError(
            "the model diverges with its first guesses, or gives NaN. Check the parameters' values "
            "and signs, the units, any square root or division in the plant function, and any "
            "state that is far quicker than the period."
        )
    scale = np.maximum(states.std(axis=(0, 2)), 1e-6 * (1 + np.abs(states).mean(axis=(0, 2))))
    return np.where(measured, x, states.mean(axis=0)), scale[:, None]


def _initial_states(model: models.Model, segments: Segments, samples: int) -> tuple[Array, Array]:
    """The states that explain each segment's first samples best, and the scale of each state."""
    x, x_scale = _first_states(model, segments.opening(samples))
    for length in (max(samples // 5, 4), samples):
        x = _shoot(model, [], segments.opening(length), x, x_scale)[1]
    return x, x_scale


@np.errstate(all="ignore")
def _growth(model: models.Model, data: Sequence[Record]) -> float:
    """The log of the factor by which the slowest motion grows in a sample, along the data.

    It is the upper quartile over places in the records, each with its state estimated, since a
    plant such as a reactor is stable at some states and not at others.
    """
    stride = max(sum(len(record.u) for record in data) // PLACES, 1)
    parts = [one.part(k, k + 15) for one in data for k in range(0, len(one.u), stride)]
    places = records.cut(parts, 15)
    x, _ = _initial_states(model, places, 15)
    slopes = [model.linearise(x[:, [i]], places.u[0][:, [i]])[0] for i in range(len(parts))]
    radii = np.abs(np.linalg.eigvals(np.nan_to_num(slopes))).max(axis=1)
    return float(np.log(np.percentile(radii, 75)))


def _segment_length(growth: float) -> int:
    """Short enough that an error grows no more than about tenfold along a segment."""
    return int(np.clip(2.3 / max(growth, 1e-9), 15, SEGMENT))


def _learn(model: models.Model, names: list[str], segments: Segments) -> models.Model:
    """Fit a plant with learned terms, such as (7).

    Adam runs in three rounds, the first on short rollouts. After each, least squares joins the
    segments, which ties down the states that are not measured.
    """
    x, x_scale = _initial_states(model, segments, 8)
    steps, length = model.problem.identify.steps, len(segments.u)
    for share, samples in ((0.2, length // 4 + 1), (0.3, length), (0.5, length)):
        rollouts = segments.opening(samples)
        model, x = _descend(model, names, rollouts, x, x_scale, round(share * steps) or 1)
        model, x, _ = _shoot(model, names, segments, x, x_scale, continuity=1.0, caution=0.5)
    return model


def _descend(
    model: models.Model, names: list[str], segments: Segments, x: Array, x_scale: Array, steps: int
) -> tuple[models.Model, Array]:
    """Adam on the mean square error of RK4 rollouts, over weights, parameters and starts x."""
    networks = {name: w for name, w in model.parameters.items() if "." in name}
    weights = networks | dict.fromkeys(names, np.zeros(())) | {"x.shift": np.zeros(x.shape)}

    def parameters(w: dict[str, Tensor]) -> dict[str, Tensor]:
        """Physical parameters move in proportion to their guesses, and faster than weights do."""
        p = model.parameters | {name: w[name] for name in networks}
        for name in names:
            entry = model.problem.parameters[name]
            moved = p[name] + 3 * (abs(entry.value) or 1.0) * w[name]
            p[name] = np.clip(moved, *_bounds(entry))
        return p

    def loss_and_gradient(v: dict[str, Tensor]) -> dict[str, Tensor]:
        p, state, outputs = parameters(v), model.bound(x + x_scale * v["x.shift"]), []
        for u in segments.u:
            outputs.append(model.output(state, p))
            state = model.bound(model.step(state, model.actuate(u), p))
        loss = np.mean((segments.weight * (np.stack(outputs) - segments.y)) ** 2)
        gradients = rules.gradient(loss, [v[name] for name in weights])
        return {"loss": loss} | dict(zip(weights, gradients, strict=True))

    program, rate = Program(loss_and_gradient, weights), model.problem.identify.rate
    optimiser, progress = adamw.AdamW(weights, decay=0.0, clip=1.0), Progress("fit", steps)
    for step in range(steps):
        out = program(optimiser.weights)
        if not optimiser.step(out, rate * adamw.cosine(step, steps)):
            raise JobError("the fit diverged; lower identify.rate or shorten identify.rollout")
        progress.show(step + 1, f"loss {out['loss']:.4g}")
    progress.close()
    learned = {name: np.array(value) for name, value in parameters(optimiser.weights).items()}
    return replace(model, parameters=learned), x + x_scale * optimiser.weights["x.shift"]


@dataclass(frozen=True)
class Score:
    measured: Array  # (time, ny)
    simulated: Array
    method: str
    period: float  # seconds between rows

    @property
    def rmse(self) -> Array:
        """Over the measured samples. A simulation that diverged counts as 1e9 away."""
        error = np.clip(np.nan_to_num(self.simulated - self.measured, nan=1e9), -1e9, 1e9)
        return np.asarray(np.sqrt(np.mean(error**2, axis=0, where=~np.isnan(self.measured))))

    @property
    def fit(self) -> Array:
        """100 (1 - |y - simulated| / |y - mean y|), in per cent, for each output."""
        return np.asarray(100 * (1 - self.rmse / (np.nanstd(self.measured, axis=0) + 1e-12)))


def score(model: models.Model, data: Sequence[Record]) -> Score:
    """Simulate the records, choosing only the initial states, from the first 50 samples at most.

    An unstable or integrating model cannot follow a whole record, so it is restarted regularly.
    """
    data = [part for record in data for part in records.unbroken(record)]
    length, method = max(len(record.u) for record in data), "free-running simulation"
    if not (growth := _growth(model, data)) < STABLE:
        length = 2 * _segment_length(growth)
        method = f"simulations of {length} samples, as the model is not stable"
    segments = records.cut(data, length)
    x, _ = _initial_states(model, segments, min(SEGMENT, length // 2))
    _, y = models.simulate(model, x, segments.u)
    measured = np.where(segments.weight > 0, segments.y, np.nan)
    measured, y = (np.moveaxis(a, 2, 0).reshape(-1, a.shape[1]) for a in (measured, y))
    return Score(measured, y, method, model.problem.period)


@dataclass(frozen=True)
class Identified(Fit):
    own: Score  # on the records that were fitted
    held_out: Score

    def document(self) -> dict[str, Any]:
        """The entries of model.json."""
        return {
            "parameters": {
                name: value
                for name, value in self.model.parameters.items()
                if name not in self.model.problem.disturbances
            },
            "dead_time": self.model.dead_time,
            "standard_errors": self.errors,
            "notes": self.notes,
            "identification_fit": self.own.fit,
            "identification_rmse": self.own.rmse,
            "validation_fit": self.held_out.fit,
            "validation_rmse": self.held_out.rmse,
            "validation_method": self.held_out.method,
        }

    def __str__(self) -> str:
        lines = []
        for name, entry in self.model.problem.parameters.items():
            error = self.errors.get(name)
            remark = "fixed" if entry.fixed else "" if error is None else f"+/- {error:.2g}"
            lines.append(f"{name:12} {self.model.parameters[name]:<11.5g} {remark}".rstrip())
        for i, name in enumerate(self.model.problem.outputs):
            own, held_out = (
                f"{s.fit[i]:.1f} % (RMSE {s.rmse[i]:.3g})" for s in (self.own, self.held_out)
            )
            lines.append(f"Fit of {name}: {held_out} on validation, {own} on identification")
        lines += [f"Validated by {self.held_out.method}.", *self.notes]
        return "\n".join(f"  {line}" for line in lines)


class Refused(JobError):
    """A model that would mislead. `result` holds what was found, to be printed and plotted."""

    def __init__(self, reason: str, result: Identified) -> None:
        super().__init__(reason)
        self.result = result


def _last_quarter(guess: models.Model, data: Sequence[Record]) -> Score:
    """The score on the end of the last record, of a fit that has not seen it."""
    *others, last = data
    split = round((1 - HELD_OUT) * len(last.u))
    whole = score(models.for_control(fit(guess, [*others, last.part(0, split)]).model), [last])
    end = np.flatnonzero(np.isfinite(whole.measured[:, 0]))[-1] + 1  # padding follows
    tail = slice(end - (len(last.u) - split), None)
    method = f"{whole.method}, on the log's last quarter, after a fit without it"
    return Score(whole.measured[tail], whole.simulated[tail], method, whole.period)


def identify(
    problem: Problem, data: Sequence[Record], held_out: Record | None = None
) -> Identified:
    """Fit and validate, and refuse a model that is too poor to train on.

    With no record to hold out, a first fit leaves out the last quarter of the last record and is
    scored on it. The model that is returned has then seen everything.
    """
    records.check(problem, data)
    if held_out:
        records.check(problem, [held_out], moving=False)
    guess = models.build(problem)
    found = fit(guess, data)
    own = score(found.model, data)
    if held_out:
        validation = score(models.for_control(found.model), [held_out])
    else:
        validation = _last_quarter(guess, data)
    # A linearisation is poor on purpose, and a quarter of a log may hardly move.
    judged = validation if held_out and not problem.linearise_at else own
    worst = min(own.fit.min(), judged.fit.min())
    result = Identified(found.model, found.errors, found.notes, own, validation)
    if not worst >= problem.identify.min_fit:
        where = "validation" if worst < own.fit.min() else "identification"
        raise Refused(
            f"the model fits the {where} data to {max(worst, -999):.0f} %, too poor to train on "
            f"(identify.min_fit is {problem.identify.min_fit:g}). {records.suspicion(data)}",
            result,
        )
    return result


if __name__ == "__main__":
    from tinydpc.cli import main_of

    main_of("identify")
