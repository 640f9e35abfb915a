"""The default design: an observer, a gain-scheduled linear law, a network and guards.

    u = ut + (K + c1 K1 + c2 K2 + ...) e + net(e, c)

`features` has the errors e and the context c. No neuron has a positive bias, so the network is
silent near the target, and the law is linear there. K starts as an LQ gain, so even an unstable
plant is held from the first rollout. The form "lqi" is this law with K alone.
"""

from collections.abc import Mapping

import numpy as np

from tinydpc import models
from tinydpc.arrays import Array, Tensor
from tinydpc.autodiff import mlp
from tinydpc.control import guards, lq, observer, recipe
from tinydpc.control.controller import Controller
from tinydpc.control.design import Design
from tinydpc.control.features import Block, Estimator
from tinydpc.control.region import Region
from tinydpc.problem import Problem

RECTIFIERS = ("relu", "relu6")


def build(model: models.Model, region: Region, rng: np.random.Generator) -> Design:
    problem, o = model.problem, observer.design(model, region)
    estimator, neural, nu = (
        Estimator(model, region, o),
        problem.controller.form != "lqi",
        len(region.u),
    )
    bands = guards.bands(model, region, o) if neural else []
    # An output with no weight need not rest on its reference, so its target may be shifted.
    free = ~np.isin(problem.tracked, problem.regulated)[:, None]
    errors, context, others, _ = estimator.features(o.kalman, 0.0 * free, bands)

    # Each feature in its usual size, as a linear form of z.
    blocks = [*errors.values(), *context, *others]
    spans, usual = (
        np.concatenate([np.resize(b[i], len(b.signal)) for b in blocks]) for i in (1, 2)
    )
    ne, nc = _count(*errors.values()), _count(*context)
    e, c, ut, centres = np.split(np.diag(spans / usual), np.cumsum([ne, nc, nu]))
    kind = np.repeat(list(errors), [len(block.signal) for block in errors.values()])
    present = np.vstack([e[~np.isin(kind, ["preview", "forecast"])], c[:-1]])

    first_gain = np.zeros((nu, ne))
    first_gain[:, np.isin(kind, ["state", "input", "preview"])] = _lq_gain(
        problem, o, estimator.parts
    )
    first_gain *= usual[:ne]
    layers = mlp.initialise([ne, *problem.controller.hidden, nu], rng) if neural else []
    weights: dict[str, Tensor] = {
        "observer": 0 * o.kalman,  # logarithms of factors on the Kalman gain
        "factors": 0 * first_gain,  # the same for K, which may have to grow thirtyfold
        "gain": 0 * first_gain,
        "schedule": np.zeros((nu * (nc - 1), ne)),
        "shift": 0.0 * free,
        "bands": np.zeros((len(bands), len(present))),
        "edges": np.zeros((len(bands), 2)),
    }
    for i, (matrix, _) in enumerate(layers[:-1]):
        thresholds = recipe.THRESHOLD * (rng.normal(size=(len(matrix), nc)) - np.eye(nc)[-1])
        weights |= {f"w{i}": matrix, f"threshold{i}": thresholds}
    weights |= {f"w{len(layers) - 1}": recipe.LAST_LAYER * layers[-1][0]} if layers else {}

    filtered = np.arange(len(o.a))[:, None] < o.nx + len(region.y)  # m is simply read

    def controller(w: Mapping[str, Tensor]) -> Controller:
        shift = recipe.FINE * free * w["shift"]
        now = estimator.features(o.kalman * np.exp(filtered * w["observer"]), shift, bands)
        signals = [block.signal for block in (*now.errors.values(), *now.context, *now.others)]
        of_v = np.eye(now.update.shape[1])[:, :-nu]  # no feature depends on u

        linear = ut + (first_gain * np.exp(w["factors"]) + w["gain"]) @ e
        scheduled = w["schedule"] @ (neural * e)
        gains = [(scheduled[j * (nc - 1) :][: nc - 1], linear[j : j + 1]) for j in range(nu)]
        matrices = [w[f"w{i}"] if i else w["w0"] @ e[:, :ne] for i in range(len(layers))]
        thresholds = [w[f"threshold{i}"] @ c[:, ne : ne + nc] for i in range(len(layers) - 1)]
        return Controller(
            **estimator.shared,
            features=np.concatenate(signals) @ of_v / spans[:, None],
            errors=ne,
            gains=np.concatenate([rows for pair in gains for rows in pair]),
            layers=_zero_at_rest(matrices, problem.controller.activation),
            thresholds=tuple(thresholds) if problem.controller.activation in RECTIFIERS else (),
            guards=tuple(
                band.guard(nu, centres[i : i + 1], w["bands"][i : i + 1] @ present, w["edges"][i])
                for i, band in enumerate(bands)
            ),
            update=now.update,
        )

    return Design({name: w for name, w in weights.items() if w.size}, controller)


def _zero_at_rest(matrices: list[Tensor], activation: str) -> tuple[mlp.Layer, ...]:
    """Layers with these weights, and the biases that make the network zero where the errors are.

    A rectifier stays zero nearby. A smooth activation cannot, and has no thresholds.
    """
    at_zero = float(mlp.ACTIVATIONS[activation](np.zeros(())))
    silence = recipe.SILENCE * (activation in RECTIFIERS and len(matrices) > 1)
    first = [(w, np.full((w.shape[0], 1), -silence)) for w in matrices[:1]]
    later = [
        (w, w @ np.full((w.shape[1], 1), -at_zero) if at_zero else np.zeros((w.shape[0], 1)))
        for w in matrices[1:]
    ]
    return (*first, *later)


def _count(*blocks: Block) -> int:
    return sum(len(block.signal) for block in blocks)


def _lq_gain(problem: Problem, o: observer.Observer, parts: Array) -> Array:
    """The LQ gain on x - xt, u[k-1] - ut and the parts of the preview.

    It minimises |y - r|^2 + |u - ut|^2 + |u - u[k-1]|^2, in the region's scales, with the
    reference held beyond the preview. The preview within the dead time comes too late to use.
    """
    nx, nu, nr, preview = o.nx, o.b.shape[1], len(problem.tracked), problem.controller.preview
    sizes = [nx, nu, nr * preview, nu]
    x, previous, ahead, u = np.split(np.eye(sum(sizes)), np.cumsum(sizes)[:-1])
    ahead_and_end, late = np.vstack([ahead, np.zeros((nr, sum(sizes)))]), o.delays % 1
    error = o.c[problem.tracked, :nx] @ x - ahead_and_end[:nr]
    x_next = o.a[:nx, :nx] @ x + o.b[:nx] * late @ previous + o.b[:nx] * (1 - late) @ u
    motion = np.vstack([x_next, u, ahead_and_end[nr:]])
    cost = np.vstack([error, u, u - previous, 0.01 * x])  # a little on x keeps the problem regular
    gain = lq.regulator(motion[:, :-nu], motion[:, -nu:], cost[:, :-nu], cost[:, -nu:])
    in_parts = np.eye(preview, k=int(o.delays.max())) @ np.sign(parts.T)
    return np.hstack([gain[:, : nx + nu], gain[:, nx + nu :] @ np.kron(in_parts, np.eye(nr))])
