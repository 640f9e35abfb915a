"""Finding isolated wild samples, such as a serial line leaves when it drops a character."""

import numpy as np
from numpy.typing import NDArray

from tinydpc.arrays import Array

NEARBY = 10  # samples on either side


def find_wild(x: Array) -> NDArray[np.intp]:
    """Indices of single samples far from both neighbours, in a signal that then goes on as before.

    Far is well beyond the noise, the signal's resolution, and a twentieth of its range.
    """
    steps = np.abs(np.diff(x))
    if len(x) < NEARBY or not steps.any():
        return np.empty(0, np.intp)
    # A running median of three removes single samples and keeps steps.
    tame = np.median([x[:-2], x[1:-1], x[2:]], axis=0)
    tame = np.pad(tame, 1, "edge")
    span = np.ptp(tame)
    noise = np.percentile(_bend(x), 75)
    # The resolution also protects a signal of two or three levels, whose pulses are all real.
    floor = max(0.05 * span, 2.5 * steps[steps > 0].min())
    excess = np.abs(x - tame) - floor

    wild = []
    for k in np.flatnonzero(excess[1:-1] > 8 * noise) + 1:
        nearby = tame[max(k - NEARBY, 0) : k + NEARBY + 1]
        stands_out = excess[k] > 8 * np.percentile(_bend(nearby), 75)
        # A controller's kick at a change of setpoint does not return to where it started.
        drift = max(np.median(np.abs(np.diff(nearby))), noise)
        returns = abs(x[k + 1] - x[k - 1]) <= 0.02 * span + 4 * drift
        if stands_out and returns:
            wild.append(k)
    # An end has one neighbour, so it could be a real step: only an absurd value counts there.
    ends = [k for k in (0, len(x) - 1) if 0 < 10 * span < excess[k]]
    return np.array(sorted(wild + ends), np.intp)


def _bend(x: Array) -> Array:
    """Each inner sample's distance from the line through its neighbours."""
    return np.asarray(np.abs(np.diff(x, 2)) / 2)
