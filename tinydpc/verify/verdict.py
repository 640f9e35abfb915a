"""The verdict on a controller: each piece of evidence beside the problem file's criterion."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import betaincinv

from tinydpc.arrays import Array
from tinydpc.problem.settings import Verify
from tinydpc.verify.poles import MAX_DELAY, Loop

CAVEAT = (
    "This is evidence from simulations of the model. It is not a proof, nor a test on hardware."
)


@dataclass(frozen=True)
class Trials:
    """One entry for each simulated run. Errors are shares of the span of the setpoints."""

    kept: NDArray[np.bool_]  # stayed within the limits throughout
    offset: Array  # mean error once settled, of the runs whose last setpoint can be reached
    clamped: NDArray[np.bool_]  # raised the flag for leaving the trained range
    rmse: float


@dataclass(frozen=True)
class Check:
    name: str
    passed: bool
    found: str
    required: str


def lower_bound(successes: int, runs: int, confidence: float) -> float:
    """The exact (Clopper-Pearson) one-sided lower confidence bound on a binomial share."""
    return float(betaincinv(successes, runs - successes + 1, 1 - confidence)) if successes else 0.0


def checks(
    criteria: Verify, trials: Trials, loops: Sequence[Loop], integer_error: float, rmse: float
) -> list[Check]:
    kept, runs = int(trials.kept.sum()), len(trials.kept)
    share = lower_bound(kept, runs, criteria.confidence)
    offset = float(np.percentile(trials.offset, 99)) if trials.offset.size else np.inf
    radius = max(loop.radius for loop in loops)
    gain = min(loop.gain_margin for loop in loops)
    typical = np.median([loop.gain_margin for loop in loops])
    delay = min(loop.delay_margin for loop in loops)
    return [
        Check(
            "limits kept",
            share >= criteria.limits_kept,
            f"{kept} of {runs} runs; at least {share:.1%} at {criteria.confidence:.0%} confidence",
            f">= {criteria.limits_kept:.1%}",
        ),
        Check(
            "steady offset",
            offset <= criteria.offset,
            f"within {offset:.3%} of the setpoint span in 99% of runs",
            f"<= {criteria.offset:.2%}",
        ),
        Check(
            "poles",
            radius < 1,
            f"largest radius {radius:.4f} over {len(loops)} setpoints"
            if np.isfinite(radius)
            else "some setpoints have no closed-loop equilibrium",
            "< 1",
        ),
        Check(
            "gain margin",
            gain >= criteria.gain_margin,
            f"a factor of {gain:.2f} up or down at worst, and {typical:.2f} at the median",
            f">= {criteria.gain_margin:g}",
        ),
        Check(
            "delay margin",
            delay >= criteria.delay_margin,
            f"{delay} sample(s){' or more' * (delay >= MAX_DELAY)}",
            f">= {criteria.delay_margin}",
        ),
        Check(
            "integer error",
            integer_error <= criteria.integer_error,
            f"{integer_error:.3%} of the input span; RMSE {trials.rmse:.2%} (float {rmse:.2%})",
            f"<= {criteria.integer_error:.2%}",
        ),
    ]


def report(found: Sequence[Check], clamped: float) -> str:
    """The one-screen verdict."""
    rows = [
        f"  {'ok' if c.passed else 'FAIL':4} {c.name:13} {c.found:62} {c.required}" for c in found
    ]
    verdict = "PASSED" if all(check.passed for check in found) else "FAILED"
    return "\n".join(
        [
            f"Verification {verdict}: the integer controller, on unseen plants and references",
            *rows,
            f"  Signals were clamped to their trained range in {clamped:.1%} of the runs.",
            f"  {CAVEAT}",
        ]
    )
