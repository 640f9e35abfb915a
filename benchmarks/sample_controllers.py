"""Controllers of any shape with random weights, for measuring and testing the exported C."""

from collections.abc import Sequence

import numpy as np

from tinydpc.arrays import Array
from tinydpc.autodiff import mlp
from tinydpc.control.controller import Controller, Guard
from tinydpc.control.guards import FAR


def sample(
    hidden: Sequence[int] | None = (16, 12),
    activation: str = "relu",
    *,
    states: int = 5,
    channels: int = 1,
    preview: int = 12,
    queue: int = 1,
    slew: float = 1.0,
    paper: bool = False,
    y_range: tuple[float, float] = (-0.2, 1.7),
    steepness: float = 1.0,
    seed: int = 0,
) -> Controller:
    """By default about as large as the aeropendulum's; `hidden=None` gives a linear one.

    The errors are one for each state, then r[k + j] - r[k] for up to four j. The context is r[k],
    the last state and 1. There are as many inputs as outputs, one or two, and a guard for each.
    With `paper` the errors take in all of R and the context, and there is no threshold, guard or
    gate. `slew` is a share of the input range, and `steepness` multiplies the network's weights.
    """
    rng, n = np.random.default_rng(seed), channels
    sizes = [states, queue * n, n, n, n * preview, 1, n]
    s, q, y, now, ahead, one, u = np.split(np.eye(sum(sizes)), np.cumsum(sizes)[:-1])

    def mix(rows: int, *signals: Array) -> Array:
        stacked = np.vstack(signals)
        return np.asarray(rng.normal(size=(rows, len(stacked))) / len(stacked) ** 0.5 @ stacked)

    coming = 0.8 * (ahead - np.tile(now, (preview, 1)))
    errors = np.vstack([mix(states or 1, s, q, y, now, one), coming if paper else coming[-4 * n :]])
    context = np.vstack([now, np.vstack([y, s])[-n:], one])
    features = np.vstack([errors, context])
    nc = 1 if paper else len(context)
    z, e, c = np.eye(len(features)), *np.split(np.eye(len(features)), [-nc])
    layers = [] if hidden is None else mlp.initialise([len(e), *hidden, n], rng)
    thresholds = [mix(len(bias), c[:, -nc:]) for _, bias in layers[:-1]]
    guards = [
        Guard(own * mix(1, z), np.where(own, -1.5, -FAR), np.where(own, 1.0, FAR))
        for own in np.eye(n)[:, :, None]
    ]
    scales, margin = np.arange(1, n + 1)[:, None], 0.15 * np.diff(y_range)
    u_range = np.array([[0.0, 3.7], [-100.1, 0.3]])[:n]
    return Controller(
        period=0.01,
        preview=preview,
        queue=queue,
        outputs=tuple(f"y{i}" for i in range(n)),
        inputs=tuple(f"u{i}" for i in range(n)),
        y_range=scales * np.array(y_range),
        r_range=(y_range + margin * [1, -1]) * scales,
        u_range=u_range,
        u_safe=np.zeros(n),
        slew=slew * np.diff(u_range)[:, 0],
        start=mix(states + n, np.eye(n + 1)),
        predict=2.3 * np.eye(n, states),
        gate=np.full((n, 1), 2.0 if paper else 0.05),
        features=features[:, :-n],
        errors=len(e),
        gains=0.5 * mix(n * nc, e),
        layers=tuple((steepness * w, 0.2 * rng.normal(size=b.shape)) for w, b in layers),
        thresholds=() if paper else tuple(thresholds),
        activation=activation,
        guards=() if paper else tuple(guards),
        update=0.5 * mix(states, s, y) + 0.2 * mix(states, q[-n:], u),
    )
