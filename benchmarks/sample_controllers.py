"""Controllers of any shape with random weights, for measuring and testing the exported C."""

from collections.abc import Sequence

import numpy as np

from tinydpc.autodiff import mlp
from tinydpc.control.controller import Controller


def sample(
    hidden: Sequence[int] | None = (24, 12),
    activation: str = "relu",
    *,
    states: int = 5,
    channels: int = 1,
    preview: int = 12,
    context: bool = True,
    y_range: tuple[float, float] = (-0.2, 1.7),
    steepness: float = 1.0,
    seed: int = 0,
) -> Controller:
    """By default as large and as sparse as the aeropendulum's; `hidden=None` gives a linear one.

    The features are one for each state, r[k + j] - r[k], and two for each channel: r[k] and the
    last state, which are the context. There are as many inputs as outputs, one or two.
    `steepness` multiplies every weight of the network.
    """
    rng = np.random.default_rng(seed)
    n, nv = channels, states + channels * (preview + 2) + 1
    v = np.eye(nv)
    now, ahead = v[states + n : states + 2 * n], v[states + 2 * n : -1]
    present = np.vstack([v[: states + 2 * n], v[-1:]])  # s, y, r[k] and 1

    def mix(rows: int, columns: int) -> np.ndarray:
        return np.asarray(rng.normal(size=(rows, columns)) / np.sqrt(columns))

    errors = mix(states, len(present)) @ present
    last = v[max(states - 1, 0)][None].repeat(n, axis=0)
    features = np.vstack([errors, 0.8 * (ahead - np.tile(now, (preview, 1))), now, last])
    update = np.hstack([0.5 * mix(states, states + n) @ v[: states + n], 0.2 * mix(states, n)])
    layers = [] if hidden is None else mlp.initialise([len(features), *hidden, n], rng)
    at_target = np.repeat([[0.0], [1.0]], [len(features) - 2 * n, 2 * n], axis=0)
    low, high = y_range
    margin = 0.15 * (high - low)
    return Controller(
        period=0.01,
        preview=preview,
        outputs=tuple(f"y{i}" for i in range(n)),
        inputs=tuple(f"u{i}" for i in range(n)),
        y_range=np.array([y_range]) * np.arange(1, n + 1)[:, None],
        r_range=np.array([[low + margin, high - margin]]) * np.arange(1, n + 1)[:, None],
        u_range=np.array([[0.0, 3.7], [-100.1, 0.3]])[:n],
        u_safe=np.zeros(n),
        start=mix(states, n + 1),
        features=features,
        linear=0.5 * mix(n, nv),
        update=update,
        layers=tuple((steepness * w, 0.2 * rng.normal(size=b.shape)) for w, b in layers),
        activation=activation,
        context=at_target if context else None,
    )
