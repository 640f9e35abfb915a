"""Plants that differ from the model, in their parameters, gain, delay and loads."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from tinydpc import models
from tinydpc.arrays import Array, Scale, Tensor, from_unit
from tinydpc.control import recipe
from tinydpc.control.region import Region, readings, survey
from tinydpc.errors import InputError

MAX_DELAY = 500  # samples of dead time


@dataclass(frozen=True)
class Plants:
    """One plant in each column. It feels the sum over j of lag[j] u[k - taps[j]], plus `offset`."""

    parameters: dict[str, Tensor]  # those that differ from the model's
    taps: tuple[int, ...]
    lag: Tensor  # (taps, nu, batch)
    offset: Tensor  # (nu, batch): so that a wrong gain turns about the operating point
    boost: Tensor | None = (
        None  # (nu, batch): the input's moves about its mean count 1 + boost times
    )


def given(region: Region, parameters: dict[str, Array], delay: Array, gain: Scale = 1.0) -> Plants:
    """`delay` is in samples, (nu, batch). A fraction is shared between two neighbouring taps."""
    taps = np.union1d(np.floor(delay), np.ceil(delay))
    lag = gain * np.maximum(1 - np.abs(taps[:, None, None] - delay), 0)
    offset = (1 - lag.sum(axis=0)) * region.u
    return Plants(parameters, tuple(map(int, taps)), lag, offset)


def delays(rigs: Plants) -> Array:
    """Of each input of each plant, in samples, (nu, batch)."""
    return np.asarray(np.tensordot(rigs.taps, rigs.lag, 1) / rigs.lag.sum(axis=0))


def felt(
    rigs: Plants, driven: Sequence[Tensor], mean: Tensor, settling: int
) -> tuple[Tensor, Tensor]:
    """What the plants feel of u[k], u[k-1], ...; and the next value of its slow mean."""
    u = sum((rigs.lag[j] * driven[tap] for j, tap in enumerate(rigs.taps)), rigs.offset)
    if rigs.boost is None:
        return u, mean
    return u + rigs.boost * (u - mean), mean + (u - mean) * (recipe.MEAN_RATE / settling)


def hold(model: models.Model, held: Tensor, x: Tensor, moved: Tensor) -> Tensor:
    """The next state, if a hand or a jam holds the plants where `held` is 1."""
    kinds = np.array([[state.held] for state in model.problem.states.values()])
    return np.where(held * (kinds != "free") > 0, (kinds == "frozen") * x, moved)


def loads(model: models.Model, region: Region) -> Array:
    """The range of each disturbance, and then of a load on each input."""
    problem = model.problem
    default = recipe.LOAD if _undeclared(model) else recipe.SPARE_LOAD
    share = default if problem.robustness.load is None else problem.robustness.load
    declared = [d.range for d in problem.disturbances.values()]
    return np.vstack([*declared, share * region.u_scale * [-1, 1]])


def _undeclared(model: models.Model) -> bool:
    return all(d.measured for d in model.problem.disturbances.values())


def heavy_load(model: models.Model, region: Region) -> Array:
    """On each input, most of what it can hold beside the setpoints, (nu, 1).

    It is zero unless the plant could run away under a load of which the problem says nothing.
    """
    limits, steady = model.problem.input_limits, region.steady_u
    spare = np.minimum(steady - limits[:, :1], limits[:, 1:] - steady).min(axis=1, keepdims=True)
    exposed = _undeclared(model) and not stable(region) and model.problem.robustness.load != 0
    return np.asarray(recipe.HEAVY * spare * exposed)


def stable(region: Region) -> bool:
    return bool(np.abs(np.linalg.eigvals(region.a)).max() < 1 - 1e-6)


def values(model: models.Model, plants: Plants, load: Tensor) -> dict[str, Tensor]:
    """The plant function's p, under loads in the order of `loads`."""
    disturbances = {name: load[i] for i, name in enumerate(model.problem.disturbances)}
    return model.parameters | plants.parameters | disturbances


def spreads(model: models.Model, region: Region) -> dict[str, tuple[float, float]]:
    """The factors by which each parameter varies, widened to cover the fit's errors.

    The default shrinks for a parameter that would move a steady input, or a state with limits, by
    over a tenth of its scale: 15 % is modest for a mass, but not for a temperature in kelvin.
    """
    problem, found = model.problem, {}
    limited = np.isfinite(problem.state_limits).any(axis=1)
    for name, entry in problem.parameters.items():
        if entry.spread:
            low, high = entry.spread
        elif name in model.parameters and not entry.fixed and problem.robustness.spread:
            nudged = model.parameters | {name: model.parameters[name] * 1.001}
            x, u, _ = model.equilibrium(region.y[problem.tracked], nudged, region.x, region.u)
            moved = [(u - region.u) / region.u_scale, ((x - region.x) / region.x_scale)[limited]]
            sensitivity = np.abs(np.vstack(moved)).max() / 0.001
            high = 1 + min(problem.robustness.spread, recipe.SHIFT / (sensitivity + 1e-9))
            low = 1 / high
        else:
            continue
        doubt = recipe.SIGMAS * model.errors.get(name, 0) / (abs(model.parameters[name]) + 1e-300)
        least = min(1 + float(doubt), recipe.WIDEST)
        found[name] = (min(low, 1 / least), max(high, least))
    return found


def delay_errors(model: models.Model) -> Array:
    """Whole samples by which each input's dead time may be wrong either way, (nu, 1)."""
    problem, errors = model.problem, []
    for (name, u), delay in zip(problem.inputs.items(), model.delays, strict=True):
        if delay > MAX_DELAY:
            raise InputError(f"{name} has over {MAX_DELAY} samples of dead time; lengthen `period`")
        doubt = recipe.SIGMAS * model.errors.get(f"dead_time.{name}", 0) / problem.period
        spread = problem.robustness.spread * delay * (not u.dead_time.fixed)
        errors.append([min(round(max(spread, doubt)), delay // 1)])
    return np.array(errors)


def draw(model: models.Model, region: Region, late: Tensor, rng: np.random.Generator) -> Plants:
    """Random plants, one for each entry of `late`. Those that it marks have too much delay."""
    settings, count, parameters = model.problem.robustness, len(late), {}
    for name, (low, high) in spreads(model, region).items():
        factor = low * (high / low) ** rng.beta(recipe.ENDS, recipe.ENDS, count)
        parameters[name] = model.parameters[name] * factor ** (rng.random(count) < recipe.VARIED)
    error, longer = delay_errors(model), rng.integers(0, max(settings.delay, 1), count) + 1
    slow, quick = rng.random((2, count)) < recipe.DELAYED
    extra = np.where(slow, error + np.minimum(longer, settings.delay), -error * quick)
    extra = np.where(late, np.round(1.5 * error) + settings.delay + 1, extra)
    gain = 1 + settings.gain * rng.uniform(-1, 1, extra.shape)
    return given(region, parameters, model.delays[:, None] + extra, gain)


def settle(
    model: models.Model, region: Region, plants: Plants, r: Array, load: Array, spare: float = 0.0
) -> tuple[Array, Array, NDArray[np.bool_]]:
    """Each plant's equilibrium at r: the state, the command that holds it, and if it exists.

    It must keep the limits, with a `spare` share of their distance from the operating point.
    """
    problem, p = model.problem, values(model, plants, load)
    x, felt, found = model.equilibrium(r, p, region.x, region.u)
    u = (felt - plants.offset - load[-len(felt) :]) / plants.lag.sum(axis=0)
    limits = np.vstack([problem.state_limits, problem.input_limits])
    middle = np.vstack([region.x, region.u])
    stretched = middle + (np.vstack([x, u]) - middle) / (1 - spare)
    found &= np.all((limits[:, :1] <= stretched) & (stretched <= limits[:, 1:]), axis=0)
    return np.where(found, x, region.x), np.where(found, u, region.u), found


def widened(model: models.Model) -> Region:
    """The model's region, with the steady inputs and readings of random plants added to its own.

    A state that the setpoints hardly move gets its scale from what the loads and spreads do to it.
    """
    region, rng, count = survey(model), np.random.default_rng(0), 512
    plants = draw(model, region, np.zeros(count), rng)
    r, load = (
        from_unit(np.clip(rng.normal(size=(len(spans), count)), -1, 1), spans)
        for spans in (model.problem.setpoints, loads(model, region))
    )
    x, u, found = settle(model, region, plants, r, load)
    y = readings(model, x, values(model, plants, load))
    moves = (x - region.x) / 2, region.e[: len(x)]
    return replace(
        region,
        x_scale=np.abs(np.hstack([region.x_scale, *moves])).max(axis=1, keepdims=True),
        wide_u=np.hstack([region.wide_u, u[:, found]]),
        wide_y=np.hstack([region.wide_y, y[:, found]]),
    )


def longest_wait(model: models.Model, region: Region) -> int:
    """Samples from a load's jump until the input has answered it, on the latest plant."""
    delays = model.delays + delay_errors(model)[:, 0] + model.problem.robustness.delay
    return int(np.ceil(delays.max() + _slewing(model, region))) + recipe.REACTION


def _slewing(model: models.Model, region: Region) -> float:
    """Half of the samples in which the slew lets the inputs cross their steady values."""
    slew = (
        np.array([u.slew or np.inf for u in model.problem.inputs.values()]) * model.problem.period
    )
    return float(np.max(np.ptp(region.wide_u, axis=1) / slew / 2))


def unavoidable(model: models.Model, region: Region, rigs: Plants) -> Array:
    """How far a unit jump of a load moves a state before the input answers, (nx, loads, batch).

    That takes each plant's own delay, the slew and the time to see the jump, which is shorter for a
    measured one. It comes from the linear model alone, and does not depend on the controller.
    """
    nx, nd = len(region.x), region.e.shape[1]
    delay = delays(rigs).max(axis=0)
    seen = [d.measured for d in model.problem.disturbances.values()] + [False] * len(region.u)
    waits = (
        np.ceil(delay + _slewing(model, region) - 1e-9) + recipe.REACTION - np.array(seen)[:, None]
    )
    push = np.hstack([region.e[:nx] / (np.diff(loads(model, region)[:nd]).T / 2), region.b])
    x, peak = 0 * push, np.zeros((nx, *waits.shape))
    for k in range(int(waits.max())):
        x = region.a @ x + push
        peak = np.where((k < waits) & (np.abs(x[..., None]) > np.abs(peak)), x[..., None], peak)
    return peak


def room(model: models.Model, region: Region) -> Array:
    """The distance of each state's two limits from the nearest equilibrium; 0 if there is none."""
    nearest = np.column_stack([region.steady_x.min(axis=1), region.steady_x.max(axis=1)])
    return np.asarray(np.nan_to_num(np.abs(model.problem.state_limits - nearest), posinf=0))


def clearance(model: models.Model, region: Region) -> Array:
    """The distance from the operating point to each state's nearer limit, (nx, 1).

    A limit that the state rests on, such as a speed of zero, counts as a tenth of its scale away.
    """
    nearer = np.abs(model.problem.state_limits - region.x).min(axis=1, keepdims=True)
    return np.asarray(np.maximum(nearer, 0.1 * region.x_scale))
