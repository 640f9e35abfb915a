"""Opens the controllers of policy files in format 1, whose law was

u = clip(linear v + net(z) - net(context * z)),   z = clip(features v),   v = (s, y, R, 1)
"""

from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np
from scipy.linalg import block_diag

from tinydpc.problem import Problem

# The defaults of format 1 that have since changed.
DEFAULTS = {"hidden": (20, 16), "state_limits": 20.0, "margin": 0.016, "batch": 96, "load": 0.02}


def recipes_of_format_1(p: Problem) -> Iterator[tuple[dict[str, Any], ...]]:
    """The four tables of the recipe as format 1 hashed them, without the keys at its defaults.

    A key at today's default may have been written out or not, so each way is given.
    """
    ways = []
    for table in (p.controller, p.loss, p.train, p.robustness):
        today, choices = vars(type(table)()), []
        for key, value in vars(table).items():
            written = {key: value} if value != DEFAULTS.get(key, today[key]) else {}
            choices.append([written, {}] if written and value == today[key] else [written])
        ways.append([{k: v for part in way for k, v in part.items()} for way in product(*choices)])
    return product(*ways)


def from_format_1(stored: dict[str, Any]) -> dict[str, Any]:
    """The stored "controller" of format 1, as the fields of a Controller in lists and numbers."""
    linear, ny, ns = np.array(stored["linear"]), len(stored["outputs"]), len(stored["update"])
    nu, nv = linear.shape
    layers = [(np.array(weights), np.array(bias)) for weights, bias in stored["layers"]]
    errors = np.reshape(stored["features"] if layers else [], (-1, nv))
    if layers and stored["context"] is not None:
        # Two evaluations side by side. The second reads features of zero in place of the errors,
        # with the same weights, so that both round alike and still cancel exactly in integers.
        context, (w, b) = np.array(stored["context"]).T, layers[0]
        errors = np.vstack([errors, 0 * errors])
        first = np.block([[w, 0 * w], [w * context, w * (1 - context)]]), np.vstack([b, b])
        layers = [first, *((block_diag(w, w), np.vstack([b, b])) for w, b in layers[1:])]
        layers[-1] = (layers[-1][0][:nu] - layers[-1][0][nu:], np.zeros((nu, 1)))

    # `linear v` is a feature, divided by the most that it can be, and the gains multiply it again.
    most = np.maximum(1.01 * abs(linear).sum(axis=1, keepdims=True), 1)
    features = np.vstack([errors, np.eye(nv)[-1:], linear / most])
    update = np.reshape(stored["update"], (ns, nv + nu))
    fields = {
        "slew": np.diff(stored["u_range"])[:, 0],
        "start": np.vstack([np.reshape(stored["start"], (ns, ny + 1)), np.zeros((nu, ny + 1))]),
        "predict": np.zeros((ny, ns)),
        "gate": np.full((ny, 1), 2.0),
        "features": np.insert(features, [ns] * nu, 0, axis=1),  # nothing reads the queue
        "gains": most * np.eye(len(features))[-nu:],
        "update": np.insert(update, [ns] * nu, 0, axis=1),
    }
    kept = {key: value for key, value in stored.items() if key not in ("linear", "context")}
    kept |= {"queue": 1, "errors": len(errors), "thresholds": [], "guards": []}
    kept |= {"layers": [[weights.tolist(), bias.tolist()] for weights, bias in layers]}
    return kept | {key: value.tolist() for key, value in fields.items()}
