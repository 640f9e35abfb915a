"""System identification: the excitation, the fit, its validation and the model's verdict.

A fit minimises the errors of `fit.predictor`, a Kalman filter whose noise levels are fitted with
the parameters and dead times. docs/identification.md has the equations and the reasons.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tinydpc import models
from tinydpc.arrays import Array
from tinydpc.errors import InputError, JobError
from tinydpc.fit import evidence, learned, linear
from tinydpc.fit.predictor import Point, Predictor
from tinydpc.fit.search import Found, descend
from tinydpc.logs import records
from tinydpc.logs.records import Record
from tinydpc.problem.settings import Parameter, Problem

OPENING = 50  # samples that may choose a simulation's first state; also the longest prediction
HELD_OUT = 0.25  # the share of the last record that validates when no other is given
WORTHWHILE = 0.98  # a dead time or another state must shrink the errors to this share
CONTRADICTED = 0.7  # a sign is wrong if the opposite one shrinks the errors to this share
UNSTABLE = 10  # e-foldings within the log, beyond which a plant cannot have been left alone
MAX_ORDER = 8


def aprbs(samples: int, span: Array, dwell: int, rng: np.random.Generator) -> Array:
    """Amplitude-modulated pseudo-random steps, (samples, signals), within the rows of `span`.

    Each level lasts from half of `dwell` to three times it.
    """
    columns = []
    for low, high in span:
        lengths = rng.integers(max(dwell // 2, 1), 3 * dwell + 1, samples // max(dwell // 2, 1) + 1)
        columns.append(np.repeat(rng.uniform(low, high, len(lengths)), lengths)[:samples])
    return np.column_stack(columns)


def fit(model: models.Model, data: Sequence[Record]) -> Found:
    """Fit the parameters and dead times that are not `fixed`, and any learned terms."""
    problem, (data, _) = model.problem, _caught(model, data)
    names = [name for name, entry in problem.parameters.items() if not entry.fixed]
    late = {
        f"dead_time.{k}": u.dead_time.value
        for k, u in problem.inputs.items()
        if not u.dead_time.fixed
    }
    if problem.networks:
        if late:  # a network would imitate a dead time, so a linear model finds it first
            model = replace(model, dead_time=black_box(problem, data).dead_time)
        return learned.fit(model, data, names)
    predictor = Predictor(model, data)
    guess, free = predictor.guess, [*names, *late, *predictor.guess.noise]
    # The loss has minima at false dead times and at too high a noise, so try more than one start.
    lags = dict(zip(problem.inputs, problem.period * evidence.lags(predictor), strict=True))
    starts = [guess, guess.at({name: lags[name.partition(".")[2]] for name in late})]
    starts = [descend(predictor, each, [*names, *guess.noise], True).point for each in starts]
    found = _preferred(*(descend(predictor, each, free, True) for each in starts))
    quiet = {k: 0.01 * v for k, v in list(found.point.noise.items())[: -len(problem.outputs) - 1]}
    quieter = descend(predictor, found.point.at(quiet), [*names, *late], True)
    found = min(found, descend(predictor, quieter.point, free, True), key=Found.rms)
    afresh = descend(predictor, guess, [], True).point.at(found.point.noise)
    found = _simulated(found, [*names, *late], [afresh])
    for name in (name for name in late if not late[name]):  # undeclared: it must earn its place
        starts = [found.point, afresh.at({k: found.point.values[k] for k in late})]
        starts = [each.at({name: 0.0}) for each in starts]
        without = _best(predictor, starts, [k for k in found.free if k != name], found.filtered)
        found = _preferred(without, found)
    return found


def _preferred(plain: Found, other: Found) -> Found:
    """The plain fit, unless the other's errors are smaller by more than a trifle or by chance."""
    return (
        other if other.rms() < min(WORTHWHILE, 1 - 8 / len(other.errors)) * plain.rms() else plain
    )


def _best(predictor: Predictor, starts: list[Point], free: list[str], filtered: bool) -> Found:
    return min((descend(predictor, each, free, filtered) for each in starts), key=Found.rms)


def _simulated(found: Found, free: list[str], others: list[Point]) -> Found:
    """The fit with the filter's gain at zero, if that is safe and clearly simulates better.

    Real equations only approximate, and simulation error puts their accuracy at the low
    frequencies that control needs. Feedback or a large disturbance would bias it.
    """
    predictor = found.predictor
    if not evidence.open_loop(found):
        return found
    before = descend(predictor, found.point, [], False)
    after = _best(predictor, [before.point, *others], free, False)
    better = np.any(np.nanstd(after.errors, axis=0) < 0.95 * np.nanstd(before.errors, axis=0))
    drift = np.nanstd(
        [np.nanmean(part, axis=0) for part in np.array_split(after.errors, 10)], axis=0
    )
    calm = drift < np.maximum(0.5 * np.nanstd(after.errors, axis=0), 0.1 * predictor.guess.spread)
    return after if better and calm.all() else found


def _caught(model: models.Model, data: Sequence[Record]) -> tuple[Sequence[Record], float]:
    """The records, and the plant's growth along them.

    An unstable plant may lie on an end stop until its regulator has caught it, so each record's
    first tenth is then left out.
    """
    predictor = Predictor(model, data)
    growth = predictor.growth(descend(predictor, predictor.guess, [], True, steps=3).point)
    if growth > UNSTABLE / len(predictor.u):
        data = [record.part(len(record.u) // 10, len(record.u)) for record in data]
    return data, growth


def black_box(problem: Problem, data: Sequence[Record]) -> models.Model:
    """The linear model whose order predicts the last quarter best, after a fit to the rest."""
    first, tail = _split(data)
    best, least = None, np.inf
    for order in range(1, MAX_ORDER + 1):
        found = fit(linear.guess(problem, first, order), first)
        predicted = score(found.model, [tail], False)
        rmse = np.exp(np.log(predicted.rmse).mean())
        if best is None or rmse < 0.9 * least:
            best, least = found.model, rmse
        elif order >= len(best.problem.states) + 2:
            break
    assert best
    return best


@dataclass(frozen=True)
class Score:
    measured: Array  # (time, ny); NaN where a sample is missing or wild
    simulated: Array
    method: str
    period: float  # seconds between rows

    @property
    def rmse(self) -> Array:
        """Over the measured samples. A simulation that diverged counts as 1e30 away."""
        error = np.clip(np.nan_to_num(self.simulated - self.measured, nan=1e30), -1e30, 1e30)
        return np.asarray(np.sqrt(np.mean(error**2, axis=0, where=~np.isnan(self.measured))))

    @property
    def fit(self) -> Array:
        """100 (1 - |y - simulated| / |y - mean y|), in per cent, for each output."""
        return np.asarray(100 * (1 - self.rmse / (np.nanstd(self.measured, axis=0) + 1e-30)))


def score(
    model: models.Model, data: Sequence[Record], simulate: bool = True, known: int = OPENING
) -> Score:
    """Simulate each record from the state that its first `known` samples show; or predict it.

    A prediction starts from a filter's estimate, and ends before an error can grow fivefold.
    """
    data = [part for record in data for part in records.unbroken(model.problem, record)]
    data, growth = _caught(model, data)
    length = int(np.clip(np.log(5) / max(growth, 1e-9), 2, OPENING))
    predictor = Predictor(model, data, length)
    tracked = descend(
        predictor, predictor.guess, [] if simulate else [*predictor.guess.noise], True, 15
    )
    method = f"predictions of up to {length} samples from a filter's estimates"
    method += ", as the log has disturbances" if tracked.stable else ", as the model is not stable"
    point = tracked.point
    if simulate:
        opening = Predictor(model, [record.part(0, known) for record in data], length)
        opening.scale = predictor.scale
        point = replace(point, starts=point.starts[predictor.rows[0] - predictor.origin < known])
        starts = descend(opening, point, [], filtered=False).point.starts
        point = replace(point, starts=starts[opening.rows[0] == opening.origin])
        predictor = Predictor(model, data, max(len(record.u) for record in data))
        method = "free-running simulation"
    y, wild = predictor.simulate(point), evidence.wild(tracked)
    method += f", without {wild.sum()} wild samples" * bool(wild.any())
    return Score(np.where(wild, np.nan, predictor.y), y, method, model.problem.period)


@dataclass(frozen=True)
class Identified:
    model: models.Model
    errors: dict[str, float | None]  # standard errors; None where the data cannot tell
    notes: list[str]
    own: Score  # on the records that were fitted
    held_out: Score
    verdict: dict[str, Any]
    linear: dict[str, Any] | None  # the matrices of a model with no equations

    def document(self) -> dict[str, Any]:
        """The entries of model.json."""
        disturbances, values = self.model.problem.disturbances, self.model.parameters
        return {
            "parameters": {name: values[name] for name in values if name not in disturbances},
            "dead_time": self.model.dead_time,
            "linear": self.linear,
            "standard_errors": self.errors,
            "notes": self.notes,
            "verdict": self.verdict,
            "identification_fit": self.own.fit,
            "identification_rmse": self.own.rmse,
            "validation_fit": self.held_out.fit,
            "validation_rmse": self.held_out.rmse,
            "validation_method": self.held_out.method,
        }

    def __str__(self) -> str:
        problem, lines = self.model.problem, []
        rows = {
            k: (float(self.model.parameters[k]), p.fixed) for k, p in problem.parameters.items()
        }
        for name, u in problem.inputs.items():
            rows[f"dead_time.{name}"] = (self.model.dead_time[name], u.dead_time.fixed)
        for name, (value, fixed) in rows.items():
            error = self.errors.get(name)
            remark = "fixed" if fixed else "" if error is None else f"+/- {error:.2g}"
            lines.append(f"{name:{max(12, *map(len, rows))}} {value:<11.5g} {remark}".rstrip())
        for i, name in enumerate(problem.outputs):
            own, held_out = (
                f"{s.fit[i]:.1f} % (RMSE {s.rmse[i]:.3g})" for s in (self.own, self.held_out)
            )
            lines.append(f"Fit of {name}: {held_out} on validation, {own} on identification")
        lines += [f"Fitted by {self.verdict['method']}. Validated by {self.held_out.method}."]
        return "\n".join(f"  {line}" for line in lines + self.notes)


class Refused(JobError):
    """A model that would mislead. `result` holds what was found, to be printed and plotted."""

    def __init__(self, reason: str, result: Identified) -> None:
        super().__init__(reason)
        self.result = result


def identify(
    problem: Problem, data: Sequence[Record], held_out: Record | None = None
) -> Identified:
    """Fit and validate, and refuse a model that would mislead.

    With no record to hold out, another fit leaves out the last quarter of the last record and is
    scored on it. The model that is returned has seen everything.
    """
    records.check(problem, data)
    records.check(problem, [held_out] if held_out else data, moving=False)
    every = [*data, held_out] if held_out else data
    logged = records.at_period(problem, every)
    data = [part for record in data for part in records.unbroken(problem, record)]
    equations = problem.plant or problem.linear
    guess = models.build(logged) if equations else black_box(logged, data)
    found = fit(guess, data)
    odd = records.out_of_scale(problem, every)
    if odd and found.stable:  # but a plant that integrates may wander anywhere
        raise InputError(odd)

    simulate = found.stable and not found.predictor.drifting
    own = score(found.model, data, simulate, len(found.errors))
    if simulate and found.filtered and own.fit.min() < problem.identify.min_fit:
        own = score(found.model, data, simulate := False)
    if held_out:
        validation = score(models.for_control(found.model), [held_out], simulate)
    else:
        first, tail = _split(data)
        early, rows = fit(guess, first), len(tail.u)
        whole = score(
            models.for_control(early.model),
            data[-1:],
            simulate,
            len(first[-1].u),
        )
        method = f"{whole.method}, on the log's last quarter, after a fit without it"
        validation = Score(whole.measured[-rows:], whole.simulated[-rows:], method, whole.period)

    verdict, errors, notes = evidence.verdict(found)
    matrices = None if equations else linear.document(found.model, problem.period)
    if matrices:
        notes.append(
            f"With no equations given, a linear model of order {found.predictor.nx} was fitted."
        )
    elif problem.linear:
        notes.append("The matrices of [linear] were taken as given; none of them was fitted.")
    values = {k: v for k, v in found.model.parameters.items() if k not in problem.disturbances}
    fitted = {"parameters": values, "linear": matrices, "standard_errors": errors}
    model = models.restore(problem, fitted | {"dead_time": found.model.dead_time})
    result = Identified(model, errors, notes, own, validation, verdict, matrices)
    # A linearisation is poor on purpose, and a quarter of a log may hardly move.
    scores = {"identification": own}
    scores |= {"validation": validation} if held_out and not problem.linearise_at else {}
    if reason := _wrong_sign(found, verdict["at_bound"]) or _fault(problem, verdict, scores):
        cause = odd or records.suspicion(data)
        for name in verdict["at_bound"]:
            cause = f"{name} ran to its bound: check the sign of {name}, or its `bounds`. {cause}"
        raise Refused(f"{reason}. {cause}", result)
    return result


def _split(data: Sequence[Record]) -> tuple[list[Record], Record]:
    *others, last = data
    split = round((1 - HELD_OUT) * len(last.u))
    return [*others, last.part(0, split)], last.part(split, len(last.u))


def _wrong_sign(found: Found, at_bound: list[str]) -> str:
    """A sentence on a parameter that fits far better with the other sign, if there is one."""
    problem = found.model.problem
    for name in at_bound:
        if not problem.parameters[name].bounds and not problem.networks:
            flipped = problem.parameters | {name: Parameter(-problem.parameters[name].value)}
            other = fit(models.build(replace(problem, parameters=flipped)), found.predictor.data)
            if other.filtered != found.filtered:
                other = descend(other.predictor, other.point, found.free, found.filtered)
            if np.any(other.point.spread < CONTRADICTED * found.point.spread):
                return f"the sign of {name} is wrong: the log fits {other.point.values[name]:.4g}"
    return ""


def _fault(problem: Problem, verdict: dict[str, Any], scores: dict[str, Score]) -> str:
    for i, (name, output) in enumerate(problem.outputs.items()):
        if output.setpoints and not verdict["input_explains"][name]:
            return f"the input does not explain the output {name}: it is predicted as well without"
        for where, each in scores.items():
            if not each.fit[i] >= problem.identify.min_fit:
                return (
                    f"the model fits {name} in the {where} data to {max(each.fit[i], -999):.0f} %, "
                    f"too poor to train on (identify.min_fit is {problem.identify.min_fit:g})"
                )
    return ""


if __name__ == "__main__":
    from tinydpc.cli import main_of

    main_of("identify")
