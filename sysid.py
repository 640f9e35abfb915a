"""System identification: the excitation, the fit, its validation and the model's verdict.

A fit minimises the errors of `fit.predictor`, a Kalman filter whose noise levels are fitted with
the parameters and dead times. docs/identification.md has the equations and the reasons.
"""

import copy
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
WORTHWHILE = 0.98  # a dead time or a standing load must shrink the errors to this share
ANOTHER_STATE = 0.95  # and a higher order, those on the last quarter to this
TIED = 0.99  # of two fits, the one further from the guesses must shrink the errors to this share
CONTRADICTED = 0.7  # a sign is wrong if the opposite one shrinks the errors to this share
UNSTABLE = 10  # e-foldings within the log, beyond which a plant cannot have been left alone
FAR = 30  # spreads of the errors, beyond which a lone sample is wild
DISTURBED = 70  # per cent: a simulation that fits worse shows the disturbance, not the model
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
    problem, data = model.problem, _usable(model, data)[0]
    names = [name for name, entry in problem.parameters.items() if not entry.fixed]
    delays = {f"dead_time.{name}": entry.dead_time for name, entry in problem.inputs.items()}
    late = [name for name, entry in delays.items() if not entry.fixed]
    if problem.networks:
        if late:  # a network would imitate a dead time, so a linear model finds it first
            model = replace(model, dead_time=black_box(problem, data).dead_time)
        return learned.fit(model, data, names)
    predictor = Predictor(model, data)
    guess, free = predictor.guess, [*names, *late, *predictor.guess.noise]
    # The loss has false minima, so start again from the dead times that a correlation suggests,
    # with a load from the first sample on, and with less noise on the states.
    lags = dict(zip(delays, problem.period * evidence.lags(predictor), strict=True))
    starts = [guess, guess.at({name: lags[name] for name in late})]
    starts = [descend(predictor, each, [*names, *guess.noise], True).point for each in starts]
    guessed, suggested = (descend(predictor, each, free, True) for each in starts)
    found = _preferred(guessed, suggested, share=1.0)
    loaded = copy.copy(predictor)
    loaded.preloaded = True
    found = _preferred(found, descend(loaded, found.point, free, True))
    predictor, levels = found.predictor, list(found.point.noise.items())
    quiet = found.point.at({name: level / 100 for name, level in levels[: -len(guess.spread) - 1]})
    quiet = descend(predictor, quiet, [*names, *late], True).point
    found = min(found, descend(predictor, quiet, free, True), key=Found.rms)

    afresh = descend(predictor, guess, [], True).point.at(found.point.noise)
    found = _simulated(found, [*names, *late], [afresh])
    for name in (name for name in late if not delays[name].value):  # it must earn its place
        starts = [found.point, afresh.at({k: found.point.values[k] for k in late})]
        starts = [each.at({name: 0.0}) for each in starts]
        without = _best(predictor, starts, [k for k in found.free if k != name], found.filtered)
        found = _preferred(without, found)
    return _nearest(found, [afresh, guessed.point, suggested.point]) if problem.plant else found


def _nearest(found: Found, starts: list[Point]) -> Found:
    """Of distinct fits that are equally good, such as two lags swapped, that nearest the guesses.

    It keeps the other as its `rival`. The starts are tried with the dead times that were found.
    """
    entries = found.predictor.model.problem.parameters
    late = {k: v for k, v in found.point.values.items() if k.startswith("dead_time.")}

    def distance(each: Found) -> float:
        pairs = [(each.point.values[name], entry.value) for name, entry in entries.items()]
        return sum(abs(a - b) / (abs(a) + abs(b)) for a, b in pairs if b)

    for start in (each for each in starts if evidence.differing(found, each)):
        other = descend(found.predictor, start.at(late), found.free, found.filtered)
        if evidence.differing(found, other.point) and _preferred(other, found, TIED) is other:
            near, far = sorted([found, other], key=distance)
            tied = _preferred(found, other, TIED) is found
            return replace(near, rival=far.point) if tied else other
    return found


def _preferred(plain: Found, other: Found, share: float = WORTHWHILE) -> Found:
    """The plain fit, unless the other shrinks the errors to `share`, and by more than chance."""
    chance = 1 - 8 / len(other.errors)  # a chi-square of 16
    return other if other.rms() < min(share, chance) * plain.rms() else plain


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
    drift = np.nanstd([np.nanmean(e, axis=0) for e in np.array_split(after.errors, 10)], axis=0)
    calm = drift < np.maximum(0.5 * np.nanstd(after.errors, axis=0), 0.1 * predictor.guess.spread)
    return after if better and calm.all() else found


def _usable(model: models.Model, data: Sequence[Record]) -> tuple[list[Record], float, int]:
    """The records as a model can follow them, its growth along them, and the count of wild samples.

    A wild sample is far both from a filter's prediction and from its neighbours. An unstable plant
    may lie on an end stop until its regulator has caught it, so its first tenth is left out.
    """
    log = Predictor(model, records.unbroken(model.problem, data))
    tracked = descend(log, log.guess, [], True, steps=3)
    distance = np.minimum(abs(tracked.errors), abs(log.y - records.smoothed(log.y)))
    wild, growth = distance > FAR * tracked.point.spread, log.growth(tracked.point)
    skip, parts = 0.1 * (growth * len(log.y) > UNSTABLE), []
    for record, y in zip(log.data, np.split(np.where(wild, np.nan, log.y), log.ends), strict=False):
        parts.append(replace(record, y=y).part(round(skip * len(y)), len(y)))
    return parts, growth, int(wild.sum())


def black_box(problem: Problem, data: Sequence[Record]) -> models.Model:
    """The linear model whose order predicts the last quarter best, after a fit to the rest."""
    best, least = None, np.inf
    for order in range(min(len(problem.outputs), MAX_ORDER), MAX_ORDER + 1):
        start = linear.guess(problem, _split(data)[0], order)
        model, predicted = _last_quarter(start, data, simulate=False)
        rmse = np.exp(np.log(predicted.rmse + 1e-6 * np.nanstd(predicted.measured)).mean())
        if best is None or rmse < ANOTHER_STATE * least:
            best, least = model, rmse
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
    data, growth, wild = _usable(model, data)
    length = int(np.clip(np.log(5) / max(growth, 1e-9), 2, OPENING))
    predictor = Predictor(model, data, length)
    noise = [] if simulate else [*predictor.guess.noise]
    tracked = descend(predictor, predictor.guess, noise, filtered=True, steps=15)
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
    method += f", without {wild} wild sample(s)" * bool(wild)
    return Score(predictor.y, predictor.simulate(point), method, model.problem.period)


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
        values = self.model.parameters
        rows = {name: (float(values[name]), p.fixed) for name, p in problem.parameters.items()}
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
    data = records.unbroken(problem, data)
    equations = problem.plant or problem.linear
    guess = models.build(logged) if equations else black_box(logged, data)
    found = fit(guess, data)
    odd = records.out_of_scale(problem, every)
    if odd and found.stable:  # but a plant that integrates may wander anywhere
        raise InputError(odd)

    simulate = not found.filtered or (found.stable and not found.predictor.drifting)
    own = score(found.model, data, simulate, len(found.errors))
    if simulate and found.filtered and own.fit.min() < DISTURBED:
        own = score(found.model, data, simulate := False)
    if held_out:
        validation = score(models.for_control(found.model), [held_out], simulate)
    else:
        validation = _last_quarter(guess, data, simulate)[1]

    verdict, errors, notes = evidence.verdict(found)
    matrices = None if equations else linear.document(found.model, problem.period)
    if matrices:
        notes.append(f"With no equations, a linear model of order {found.predictor.nx} was fitted.")
    elif problem.linear:
        notes.append("The matrices of [linear] were taken as given; none of them was fitted.")
    values = {k: v for k, v in found.model.parameters.items() if k not in problem.disturbances}
    fitted = {"parameters": values, "linear": matrices, "standard_errors": errors}
    model = models.restore(problem, fitted | {"dead_time": found.model.dead_time})
    result = Identified(model, errors, notes, own, validation, verdict, matrices)
    # A linearisation is poor on purpose, and a quarter of a log may hardly move.
    scores = {"identification": own}
    scores |= {"validation": validation} if held_out and not problem.linearise_at else {}
    if reason := _wrong_sign(found, verdict["at_bound"] + verdict["below_error"]):
        raise Refused(reason, result)
    if reason := _fault(problem, verdict, scores):
        causes = [note for note in notes if "ran to its bound" in note]
        raise Refused(" ".join([reason, *causes, odd or records.suspicion(data)]), result)
    return result


def _split(data: Sequence[Record]) -> tuple[list[Record], Record]:
    """The records less the end of the last log's longest stretch, and that whole stretch."""
    last = max(reversed(data), key=lambda record: (record.name == data[-1].name, len(record.u)))
    first = last.part(0, round((1 - HELD_OUT) * len(last.u)))
    return [*(record for record in data if record is not last), first], last


def _last_quarter(
    guess: models.Model, data: Sequence[Record], simulate: bool
) -> tuple[models.Model, Score]:
    """A fit that has not seen the end of the log, and its score there."""
    seen, last = _split(data)
    model, known = fit(guess, seen).model, len(seen[-1].u)
    whole, tail = score(models.for_control(model), [last], simulate, known), known - len(last.u)
    method = f"{whole.method}, on the log's last quarter, after a fit without it"
    return model, Score(whole.measured[tail:], whole.simulated[tail:], method, whole.period)


def _wrong_sign(found: Found, doubtful: list[str]) -> str:
    """A sentence on a parameter that fits far better with the other sign, if there is one."""
    problem = found.model.problem
    for name in doubtful:
        entry = problem.parameters[name]
        if entry.value and not entry.bounds and not problem.networks:
            flipped = problem.parameters | {name: Parameter(-entry.value)}
            other = fit(models.build(replace(problem, parameters=flipped)), found.predictor.data)
            if other.filtered != found.filtered:
                other = descend(other.predictor, other.point, found.free, found.filtered)
            value, error = other.point.values[name], evidence.standard_errors(other)[0][name]
            better = np.any(other.point.spread < CONTRADICTED * found.point.spread)
            if better and abs(value) > 3 * (error or 0.0):
                return f"the sign of {name} is wrong: the log fits {value:.4g}"
    return ""


def _fault(problem: Problem, verdict: dict[str, Any], scores: dict[str, Score]) -> str:
    for i, (name, output) in enumerate(problem.outputs.items()):
        if output.setpoints and not verdict["input_explains"][name]:
            return f"the input does not explain the output {name}: it is predicted as well without."
        for where, each in scores.items():
            if not each.fit[i] >= problem.identify.min_fit:
                return (
                    f"the model fits {name} in the {where} data to {max(each.fit[i], -999):.0f} %, "
                    f"too poor to train on (identify.min_fit is {problem.identify.min_fit:g})."
                )
    return ""


if __name__ == "__main__":
    from tinydpc.cli import main_of

    main_of("identify")
