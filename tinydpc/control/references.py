"""Random references of the kinds that users send, and random loads, each scaled to [-1, 1]."""

import numpy as np

from tinydpc.arrays import Array
from tinydpc.control import recipe

KINDS = {
    "step": 0.55,
    "small step": 0.08,
    "two steps": 0.03,
    "ramp": 0.1,
    "wave": 0.1,
    "flat": 0.14,
}


def levels(shape: tuple[int, ...], rng: np.random.Generator) -> Array:
    """They crowd towards the ends of the range, where limits and stability are hardest to keep."""
    return 2 * rng.beta(recipe.ENDS, recipe.ENDS, shape) - 1


def continuation(last: Array, length: int, rng: np.random.Generator) -> Array:
    """The next `length` samples, (length, outputs, batch), of references that stand at `last`.

    Steps come early, so that the whole response to each is seen within the same rollout.
    """
    batch = last.shape[1]
    kind = rng.choice(list(KINDS), batch, p=list(KINDS.values()))
    t = np.arange(1, length + 1)[:, None, None] / length
    first, second = levels((2, *last.shape), rng)
    first = np.where(kind == "small step", np.clip(last + 0.15 * first, -1, 1), first)
    first = np.where(np.isin(kind, ["wave", "flat"]), last, first)
    duration = np.where(kind == "ramp", 10 ** rng.uniform(-0.7, 0.4, batch), 1e-9)
    progress = np.clip((t - rng.uniform(0, 0.08, batch)) / duration, 0, 1)
    r = last + (first - last) * progress
    r = np.where((kind == "two steps") & (t > rng.uniform(0.1, 0.5, batch)), second, r)
    turns, phase = 10 ** rng.uniform(-0.7, 0.2, batch), rng.uniform(0, 2 * np.pi, last.shape)
    wave = np.sin(2 * np.pi * turns * t + phase) - np.sin(phase)
    size = (kind == "wave") * np.minimum(0.8, 0.3 / turns) * second
    return np.asarray(np.clip(r + size * wave, -1, 1))


def jumps(last: Array, length: int, rng: np.random.Generator) -> Array:
    """The next samples of loads that stand at `last`: some jump, to anywhere in their range."""
    when = np.where(rng.random(last.shape) < recipe.JUMP, rng.uniform(0, 0.5, last.shape), 1)
    level = np.clip(rng.uniform(-1.1, 1.1, last.shape), -1, 1)  # the very ends are met too
    return np.where(np.arange(length)[:, None, None] < when * length, last, level)
