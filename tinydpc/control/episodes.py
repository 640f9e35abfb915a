"""The default source of scenarios: endless runs on random plants, cut into rollouts."""

from dataclasses import dataclass, replace

import numpy as np

from tinydpc import models
from tinydpc.arrays import Array, Tensor, from_unit, leaves, refill
from tinydpc.control import plants, recipe, references, scenarios
from tinydpc.control.controller import Controller
from tinydpc.control.plants import Plants
from tinydpc.control.region import Region
from tinydpc.control.scenarios import Scenario, State


@dataclass(frozen=True)
class _Columns:
    """What each column of `Episodes` carries from one rollout to the next."""

    plants: Plants
    state: State
    r: Array  # the scaled setpoints that are already in the preview
    loads: Array  # scaled, from a while ago to the end of the preview
    load_size: Array  # half the range of each load
    excursion: Array  # (nx, loads, batch): see `plants.unavoidable`
    hold: Array  # samples until the plant is let go
    announced: Tensor
    judged: Tensor  # whether its limits count


class Episodes:
    """Each rollout goes on from the last, and the gradient is cut there.

    So the observer meets true steady states and long holds, which one short rollout never reaches.
    In training, a column often goes on with another plant, which has settled or is just starting,
    and some plants are there for margin. Otherwise every column is one run from a reset.
    """

    rollouts = 6  # that make up a validation or test score

    def __init__(
        self,
        model: models.Model,
        region: Region,
        c: Controller,
        batch: int,
        rng: np.random.Generator,
        training: bool = True,
    ) -> None:
        self.model, self.region, self.c, self.rng, self.training = model, region, c, rng, training
        self.length, self.batch = scenarios.horizon(model, region), batch
        spans = plants.loads(model, region)
        self.load_middle = spans.mean(axis=1, keepdims=True)
        # The samples for which a load's jump is felt.
        self.recent = 2 * plants.longest_wait(model, region) + region.settling // 2
        pool = self._pool(max(recipe.POOL, batch) if training else batch, np.diff(spans) / 2)
        self.pool = leaves(pool)
        self.now = refill(pool, {name: a[..., :batch].copy() for name, a in self.pool.items()})

    def _pool(self, count: int, load_size: Array) -> _Columns:
        model, region, rng, problem = self.model, self.region, self.rng, self.model.problem
        shares = np.array([recipe.OVERDELAYED, recipe.BOOSTED, recipe.BURDENED]) * self.training
        heavy = plants.heavy_load(model, region)
        shares[2] *= heavy.any()
        late, boosted, burdened, judged = rng.multinomial(1, [*shares, 0], count).T > 0
        rigs = plants.draw(model, region, late, rng)
        shape, aim = rigs.offset.shape, recipe.BOOST * problem.verify.gain_margin
        raised = recipe.RAISED if plants.stable(region) else 0.5
        factor = np.where(rng.random(shape) < raised, aim * recipe.BEYOND, 1 / aim)
        rigs = replace(rigs, boost=boosted * (factor ** rng.uniform(recipe.MILDEST, 1, shape) - 1))
        load_size = np.tile(load_size, count)
        load_size[-len(region.u) :, burdened] = heavy

        r = references.levels((len(problem.tracked), count), rng)
        unit = rng.uniform(-1, 1, load_size.shape)
        load = self.load_middle + load_size * unit
        x, u, found = plants.settle(model, region, rigs, from_unit(r, problem.setpoints), load)
        reset = (rng.random(count) < (recipe.RESET if self.training else 1)) | ~found
        cold = reset & ((rng.random(count) < recipe.COLD) | ~found)
        x = np.where(cold, region.rest, x)
        u = np.where(cold, scenarios.first_input(model, region), u)
        ahead = self.c.preview + 1
        return _Columns(
            plants=rigs,
            state=replace(scenarios.at_rest(model, self.c, rigs, x, u, load), reset=reset),
            r=np.tile(r, (ahead, 1, 1)),
            # To a controller that has just been reset, its loads have just jumped.
            loads=np.array([unit * ~reset] * self.recent + [unit] * ahead),
            load_size=load_size,
            excursion=plants.unavoidable(model, region, rigs),
            hold=np.zeros(count),
            announced=rng.random(count) >= problem.robustness.unannounced,
            judged=judged,
        )

    def draw(self, still: bool = False) -> Scenario:
        """The next rollout. If it is `still`, nothing new happens in it."""
        problem, now, length = self.model.problem, self.now, self.length
        # Just after a reset the observer knows nothing of the plant, and must not set the pace.
        waits = now.state.reset | still
        r = np.where(waits, now.r[-1], references.continuation(now.r[-1], length, self.rng))
        r = np.concatenate([now.r, r])
        now.r[:] = r[length:]
        loads, jumped = self._loads(waits)
        given = now.plants, now.state, from_unit(r, problem.setpoints), loads, self.rng
        scenario = scenarios.build(self.model, self.region, self.c, *given, now.announced)

        held, k = self._holds(still), np.arange(length)[:, None] / length
        level = np.all(r == r[-1], axis=1)
        calm = level.all(axis=0) & ~held[0] & ~now.state.reset
        steady = calm | level[length // 2 :].all(axis=0) & ~held[-1] & (k >= recipe.SETTLED)
        self._misread(scenario.noise, calm & (not still))
        # A load may carry a state past its limit by as much as no input could prevent. A release
        # may do the same to a speed: the plant was pushed, and is suddenly free.
        excused = np.einsum("xlb,klb->kxb", now.excursion, jumped)
        kinds = np.array([[state.held] for state in problem.states.values()])
        return replace(
            scenario,
            low=scenario.low + np.minimum(excused, 0),
            high=scenario.high + np.maximum(excused, 0),
            counts=np.where((kinds == "zero") & held[0] | ~now.judged, recipe.UNJUDGED, 1.0),
            held=held[:, None] if np.any(kinds != "free") else None,
            judged=now.judged,
            joined=(k > 0) | ~now.state.reset,
            steady=steady,
            quiet=steady & (k >= recipe.CALM) & ~jumped.any(axis=1),
        )

    def _loads(self, waits: Tensor) -> tuple[Array, Array]:
        """The loads to the end of the next preview, and by how much each has lately changed."""
        problem, now, length, rng = self.model.problem, self.now, self.length, self.rng
        unit = references.jumps(now.loads[-1], length, rng)
        if forecast := [i for i, d in enumerate(problem.disturbances.values()) if d.forecast]:
            unit[:, forecast] = references.continuation(now.loads[-1, forecast], length, rng)
        unit = np.concatenate([now.loads, np.where(waits, now.loads[-1], unit)])
        now.loads[:] = unit[length:]
        loads = self.load_middle + now.load_size * unit[self.recent :]
        if problem.robustness.load != 0:
            on_inputs = loads[:, len(problem.disturbances) :]
            on_inputs += recipe.GUSTS * self.region.u_scale * rng.normal(size=on_inputs.shape)
        return loads, now.load_size * (unit[self.recent :][:length] - unit[:length])

    def _misread(self, noise: Array, calm: Tensor) -> None:
        """Give some calm plants one wrong reading that is too small for the gate to catch."""
        wrong = np.flatnonzero(calm & (self.rng.random(self.batch) < recipe.WRONG))
        when = self.rng.integers(self.length, size=len(wrong))
        which = self.rng.integers(len(self.region.y), size=len(wrong))
        gate = recipe.GATE * self.region.y_scale[which, 0]
        noise[when, which, wrong] += gate * self.rng.uniform(-1, 1, len(wrong))

    def loads(self) -> Array:
        """Where the loads stand, without their noise."""
        return np.asarray(self.load_middle + self.now.load_size * self.now.loads[-1])

    def _holds(self, still: bool) -> Tensor:
        """Where the plant is held, (time, batch). A hold lasts up to two rollouts and a bit."""
        problem, rng, hold = self.model.problem, self.rng, self.now.hold
        holdable = any(state.held != "free" for state in problem.states.values())
        grabs = (hold <= 0) & (rng.random(self.batch) < problem.robustness.held * holdable)
        rollouts = rng.integers(0, 3, self.batch) + rng.uniform(*recipe.RELEASE, self.batch)
        release = np.where(grabs & (not still), rollouts * self.length, hold)
        hold[:] = release - self.length
        return np.arange(self.length)[:, None] < release

    def advance(self, end: State) -> None:
        """Go on from where a rollout ended. In training, a column that ran away is replaced."""
        for array, new in zip(leaves(self.now.state).values(), leaves(end).values(), strict=True):
            array[:] = new
        if self.training:
            lost = scenarios.ran_away(self.region, self.now.state.x, 0.5).any(axis=0)
            moving_on = (self.rng.random(self.batch) < recipe.REPLACED) & (self.now.hold <= 0)
            replaced = np.flatnonzero(moving_on | lost)
            fresh = self.rng.integers(len(self.pool[".hold"]), size=len(replaced))
            for name, array in leaves(self.now).items():
                array[..., replaced] = self.pool[name][..., fresh]
