"""The verdict on a controller: each piece of evidence beside the problem file's criterion."""

import textwrap
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import betaincinv

from tinydpc import dpc, models
from tinydpc.arrays import Array
from tinydpc.control import default, plants, recipe
from tinydpc.control.controller import Controller
from tinydpc.control.region import Region, survey
from tinydpc.export import fixed, twin
from tinydpc.verify import margins, poles, trials
from tinydpc.verify.margins import LoadStep, Margins
from tinydpc.verify.trials import Incident, Trials

CAVEAT = (
    "This is evidence from simulations of the model. It is not a proof, nor a test on hardware."
)
EXCUSED = (
    "a state passed a limit just after a load jumped or a hold ended. That is not counted, as far "
    "as docs/verification.md explains."
)


@dataclass(frozen=True)
class Check:
    name: str
    passed: bool
    found: str
    required: str


@dataclass(frozen=True)
class Verdict:
    checks: list[Check]
    trials: Trials
    margins: Margins
    poles: Array
    load_steps: list[LoadStep]

    @property
    def failed(self) -> list[str]:
        return [check.name for check in self.checks if not check.passed]

    @property
    def worst(self) -> Incident:
        """The run to look at: an unsettled one if that failed, and else the nearest to a limit."""
        unsettled = {"settling", "steady offset"} & set(self.failed)
        return self.trials.restless if unsettled or not self.trials.nearest else self.trials.nearest

    @property
    def report(self) -> str:
        """The one-screen verdict."""
        word, t = "FAILED" if self.failed else "PASSED", self.trials
        rows = [
            f"  {'ok' if c.passed else 'FAIL':4} {c.name:13} {c.found:66} {c.required}"
            for c in self.checks
        ]
        shown = [t.nearest, None if self.worst is t.nearest else self.worst]
        notes = [f"Worst run: {incident.text}." for incident in shown if incident]
        if t.excused.any():
            notes.append(f"In {t.excused.sum()} more run(s) {EXCUSED}")
        notes += [f"Load step: {step}." for step in self.load_steps]
        lines = [
            textwrap.fill(n, 100, initial_indent="  ", subsequent_indent="    ")
            for n in (*notes, CAVEAT)
        ]
        title = f"Verification {word}: the integer controller, on unseen plants and references"
        return "\n".join([title, *rows, *lines])


def lower_bound(successes: int, runs: int, confidence: float) -> float:
    """The exact (Clopper-Pearson) one-sided lower confidence bound on a binomial share."""
    return float(betaincinv(successes, runs - successes + 1, 1 - confidence)) if successes else 0.0


def examine(
    model: models.Model, c: Controller, seed: int, stream: int = dpc.VERIFICATION
) -> Verdict:
    criteria, region = model.problem.verify, plants.widened(model)
    t = trials.run(model, region, c, np.random.default_rng([seed, stream]))
    kept, runs = int(t.kept.sum()), len(t.kept)
    share = lower_bound(kept, runs, criteria.confidence)
    m, delay = margins.measure(model, region, c), margins.needed_delay(model)
    points = poles.of(model, region, c, margins.setpoints(model, region, 13))
    radius = np.hypot(*points.T).max() if len(points) else np.inf
    error = twin.sampled_error(c, fixed.quantise(c))

    def where(values: Array) -> str:
        return ", ".join(f"{r:.3g}" for r in m.setpoints[:, values.argmin()])

    checks = [
        Check(
            "limits kept",
            share >= criteria.limits_kept,
            f"{kept} of {runs} runs; at least {share:.1%} at {criteria.confidence:.0%} confidence"
            if t.nearest
            else "the problem declares no limits on its states",
            f">= {criteria.limits_kept:.1%}",
        ),
        Check(
            "settling",
            not (t.lost | t.moving).any(),
            f"{t.lost.sum()} run(s) ran away, and {t.moving.sum()} did not come to rest",
            "none",
        ),
        Check(
            "steady offset",
            bool(t.offset.max() <= criteria.offset),
            f"at most {t.offset.max():.3%} of the setpoints' span"
            if model.problem.regulated
            else "not asked of an output with no weight",
            f"<= {criteria.offset:.2%}",
        ),
        Check(
            "poles",
            bool(radius < 1),
            f"largest radius {radius:.4f}" if len(points) else "a setpoint has no equilibrium",
            "< 1",
        ),
        Check(
            "gain margin",
            bool(m.gain.min() >= criteria.gain_margin),
            f"a factor of {m.gain.min():g} up or down, at worst (setpoint {where(m.gain)})",
            f">= {criteria.gain_margin:g}",
        ),
        Check(
            "delay margin",
            bool(m.delay.min() >= delay),
            f"{m.delay.min():g} sample(s), at worst (setpoint {where(m.delay)})",
            f">= {delay}",
        ),
        Check(
            "integer error",
            error <= criteria.integer_error,
            f"{error:.3%} of the input's span",
            f"<= {criteria.integer_error:.2%}",
        ),
    ]
    if plants.heavy_load(model, region).any():
        holds = margins.holds_heavy_load(model, region, c)
        found = f"{'settles' if holds else 'does not settle'} under most of what the input can hold"
        checks.append(Check("heavy load", holds, found, "settles"))
    if model.cost and not model.problem.regulated:
        plain = _plain_cost(model, region, seed, stream)
        found = (
            f"{t.cost:.4g} a sample, beside {plain:.4g} for an LQ law that follows the reference"
        )
        checks.append(Check("own cost", t.cost <= plain, found, "no higher"))
    return Verdict(checks, t, m, points, margins.load_steps(model, region, c))


def shortfalls(model: models.Model, seed: int, c: Controller) -> tuple[list[str], list[str]]:
    """For `dpc.train`: the checks that fail on validation runs, and those that miss its aims.

    The aims leave room, so that verification's own runs pass too.
    """
    criteria, found = model.problem.verify, examine(model, c, seed, dpc.VALIDATION)
    aims = {
        "limits kept": np.mean(~found.trials.kept) <= recipe.AIM * (1 - criteria.limits_kept),
        "steady offset": found.trials.offset.max() <= criteria.offset / 2,
        # Pressing for a margin that an unstable plant cannot have would cost it its limits.
        "gain margin": found.margins.gain.min() >= recipe.BOOST * criteria.gain_margin - 1e-9
        or not plants.stable(survey(model)),
    }
    missed = [k.name for k in found.checks if not (k.passed and aims.get(k.name, True))]
    return found.failed, missed


def _plain_cost(model: models.Model, region: Region, seed: int, stream: int) -> float:
    """The plant file's cost on the same runs, under the law that training starts from."""
    design = default.build(model, region, np.random.default_rng(0))
    c = replace(design.controller(design.weights), layers=(), thresholds=())
    return trials.run(model, region, c, np.random.default_rng([seed, stream])).cost
