"""What a log and the errors of a fit show: dead time, feedback, omissions and precision."""

import copy
from collections.abc import Iterable
from itertools import compress
from typing import Any

import numpy as np
from scipy.sparse.csgraph import connected_components
from scipy.special import chdtri

from tinydpc.arrays import Array
from tinydpc.fit.predictor import WILD, Point, Predictor
from tinydpc.fit.search import Found, bounds, descend, loss
from tinydpc.logs.records import filled, spread

BLOCKS = 20  # of time, taken as independent
CHANCE = 1e-4  # that a test finds what is not there
EXPLAINS = 4.0  # the least gain, for one output, in twice the log-likelihood


def past(signals: Array, lags: Iterable[int]) -> Array:
    """Row k holds signals[k - lag] for each lag; the first and last rows are held."""
    time = np.arange(len(signals))
    return np.hstack([signals[np.clip(time - lag, 0, time[-1])] for lag in lags])


def _rest(target: Array, regressors: Array) -> Array:
    """What least squares cannot explain."""
    regressors = np.c_[regressors / spread(regressors), np.ones(len(target))]
    return np.asarray(target - regressors @ np.linalg.lstsq(regressors, target, rcond=1e-8)[0])


def _tame(signals: Array) -> Array:
    """In spreads, within WILD of them, and 0 where missing."""
    return np.clip(np.nan_to_num(signals / spread(signals)), -WILD, WILD)


def _news(signals: Array) -> Array:
    """The part of each move that the earlier moves do not predict."""
    moves = _tame(np.diff(signals, axis=0, prepend=signals[:1]))
    return _rest(moves, past(moves, range(1, 11)))


def lags(predictor: Predictor) -> Array:
    """For each input, the samples after which its news show most in the outputs'."""
    size, rows = 2 * len(predictor.u), len(predictor.u) // 4
    u, y = (np.fft.rfft(_news(v), size, axis=0) for v in (predictor.u, filled(predictor.y)))
    correlation = np.fft.irfft(u.conj()[:, :, None] * y[:, None], axis=0)[1 : rows + 2]
    power = np.sum(correlation**2, axis=2)
    return np.asarray((power >= power.max(axis=0) / 2).argmax(axis=0), float)


def _share(target: Array, regressors: Array) -> Array:
    """The share of each target's variance that is explained; 0 if chance might explain as much."""
    share = 1 - np.var(_rest(target, regressors), axis=0) / (np.var(target, axis=0) + 1e-30)
    return np.where(len(target) * share > chdtri(regressors.shape[1], CHANCE), share, 0.0)


def open_loop(found: Found) -> bool:
    """Whether a simulation can follow the log without bias.

    The plant must be stable, with no unmeasured disturbance declared, and the inputs must not
    answer what the model could not foresee in the outputs.
    """
    errors, u = _tame(found.errors), found.predictor.u
    moves = _tame(np.diff(u, axis=0, prepend=u[:1]))
    known = past(moves, range(1, 11))
    share = _share(_rest(moves, known), _rest(past(errors, range(4)), known))
    return found.stable and not found.predictor.drifting and bool(share.max() < 0.02)


def unexplained(found: Found) -> Array:
    """For each output, the share of the errors that past inputs explain."""
    u = found.predictor.u
    ages = np.unique(np.geomspace(1, len(u) / 10, 15).astype(int))
    return _share(_tame(found.errors), past(u - u.mean(axis=0), ages))


def explained(found: Found) -> list[bool]:
    """For each output, whether it is predicted better than by the same model with constant inputs.

    All outputs together must gain more likelihood than chance would. One that another sensor
    foretells gains little from the input in one sample, so longer predictions count too.
    """
    log, blind, scale = found.predictor, copy.copy(found.predictor), found.point.spread
    blind.u = np.tile(log.u.mean(axis=0), (len(log.u), 1))
    noise = log.guess.noise if found.filtered else {}
    tries = (descend(blind, found.point.at(k), [*noise], found.filtered, 10) for k in (noise, {}))
    ratio = loss(min(tries, key=Found.rms).errors, scale) / (loss(found.errors, scale) + 1e-30)
    gain = np.isfinite(log.y).sum(axis=0) * np.log(ratio + 1e-30)
    ahead, blindly = (loss(log.y - each.simulate(found.point), scale) for each in (log, blind))
    together = gain.sum() > chdtri(len(log.model.problem.parameters) + 1, CHANCE)
    return [bool(together and each) for each in (gain > EXPLAINS) | (blindly > 1.02 * ahead)]


def standard_errors(found: Found) -> tuple[dict[str, float | None], list[list[str]]]:
    """Each value's standard error, and the groups of values that cannot be told apart.

    The errors of a real fit are not independent, so the usual formula would promise too much.
    The sandwich H^-1 (sum of g g') H^-1 over long blocks of time allows for that.
    """
    noise = np.array([name.startswith("noise.") for name in found.free], bool)
    names, slopes = np.array(found.free, str)[~noise].tolist(), found.table[:, 1:]
    effect = _rest(slopes[:, ~noise], slopes[:, noise]) if noise.any() else slopes
    size = np.maximum(np.linalg.norm(effect, axis=0), 1.0)
    left, strength, directions = np.linalg.svd(effect / size, full_matrices=False)
    seen = strength > 1e-4
    inverse = (directions[seen].T / strength[seen]) @ left[:, seen].T / size[:, None]
    blocks = np.array_split(inverse * found.table[:, 0], BLOCKS, axis=1)
    variance = sum(block.sum(axis=1) ** 2 for block in blocks) * BLOCKS / (BLOCKS - 1)
    errors = found.sizes[~noise] * np.sqrt(np.maximum(variance, np.sum(inverse**2, axis=1)))
    tied = np.abs(directions[~seen].T @ directions[~seen]) > 1e-4
    labels = connected_components(tied)[1]
    groups = [list(compress(names, labels == k)) for k in np.unique(labels[tied.diagonal()])]
    told = zip(names, errors.tolist(), tied.diagonal(), strict=True)
    return {name: None if unknown else error for name, error, unknown in told}, groups


def differing(found: Found, other: Point) -> dict[str, float]:
    """The other point's parameters that are over 5 standard errors and 10 % from the fit's."""
    errors, own = standard_errors(found)[0], found.point.values
    return {
        name: other.values[name]
        for name in found.predictor.model.problem.parameters
        if abs(other.values[name] - own[name])
        > max(5 * (errors.get(name) or np.inf), 0.1 * abs(own[name]))
    }


def verdict(found: Found) -> tuple[dict[str, Any], dict[str, float | None], list[str]]:
    """The verdict's entries in model.json, the standard errors, and sentences on both."""
    problem, values = found.model.problem, found.point.values
    own = problem.parameters if problem.plant else {}
    errors, groups = standard_errors(found)
    errors = {k: e for k, e in errors.items() if k in own or k.startswith("dead_time.")}
    notes = [
        f"{', '.join(first)} and {last} cannot be told apart: only a combination of them shows "
        "in the data. The model is as good either way; mark those that you know as `fixed`."
        if first
        else f"{last} has no effect on the data, so its value is only a guess."
        for *first, last in groups
        if {*first, last} <= errors.keys()
    ]
    if found.rival:
        other = ", ".join(f"{k} = {v:.4g}" for k, v in differing(found, found.rival).items())
        notes.append(
            f"The log fits as well with {other}. The fit nearer your guesses was kept, but states "
            "that are not measured may differ; give `bounds` to settle it."
        )
    free = {name: entry for name, entry in own.items() if name in errors}
    room = {k: np.abs(np.subtract(bounds(free[k]), values[k])).min() for k in free}
    near = {k: 0.03 * min(errors[k] or np.inf, abs(free[k].value) or 1) for k in free}
    at_bound = [k for k in free if room[k] < near[k]]
    vague = [k for k in free if abs(values[k]) < (errors[k] or 0) and k not in at_bound]
    notes += [f"{k} ran to its bound: check the sign of {k}, or its `bounds`." for k in at_bound]
    notes += [f"{name} is smaller than its standard error." for name in vague]
    left = dict(zip(problem.outputs, unexplained(found).tolist(), strict=True))
    notes += [
        f"The model leaves something out: past inputs explain {share:.0%} of its errors in {name}."
        for name, share in left.items()
        if share >= 0.1
    ]
    entries = {
        "method": "prediction error" if found.filtered else "simulation error",
        "input_explains": dict(zip(problem.outputs, explained(found), strict=True)),
        "left_to_inputs": left,
        "at_bound": at_bound,
        "below_error": vague,
    }
    return entries, errors, notes
