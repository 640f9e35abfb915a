"""The floor for any controller: optimal trajectories, given the true plant and its exact state."""

from collections.abc import Callable

import numpy as np
from scipy.optimize import minimize

from tinydpc.arrays import Array, Tensor, from_unit, to_unit
from tinydpc.autodiff import rules
from tinydpc.autodiff.replay import Program
from tinydpc.control.region import Region
from tinydpc.problem import Problem


def trajectories(
    problem: Problem,
    region: Region,
    step: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]],
    x: Array,
    guess: Array,
    r: Array,
) -> tuple[Array, Array, Array]:
    """The u[0..N-1], x[1..N] and y[1..N] that follow r[1..N] best from x, for a batch.

    `step(x, u)` gives the next state and output. L-BFGS-B keeps the input limits exactly, from
    the first `guess`, and a penalty that is tightened in stages keeps the state limits.
    """
    limits = problem.state_limits + 1e-3 * region.x_scale * [1, -1]  # a penalty gives a little
    tracked = np.isin(np.arange(len(region.y)), problem.tracked)

    def cost_and_gradient(v: dict[str, Tensor]) -> dict[str, Tensor]:
        u, state, rows = from_unit(v["u"], problem.input_limits), x, []
        for k in range(len(r)):
            state, y = step(state, u[k])
            rows.append((state, y))
        xs, ys = (np.stack(column) for column in zip(*rows, strict=True))
        error = tracked[:, None] * (ys - r) / region.y_scale
        outside = (xs - np.clip(xs, limits[:, :1], limits[:, 1:])) / region.x_scale
        cost = np.sum(error**2) + v["penalty"] * np.sum(outside**2)
        return {"cost": cost, "slope": rules.gradient(cost, [v["u"]])[0], "x": xs, "y": ys}

    u = np.clip(to_unit(guess, problem.input_limits), -1, 1)
    program = Program(cost_and_gradient, {"u": u, "penalty": 1.0}, np.float64)

    def objective(flat: Array, penalty: float) -> tuple[float, Array]:
        out = program({"u": flat.reshape(guess.shape), "penalty": penalty})
        return float(out["cost"]), out["slope"].flatten()

    for penalty in (10.0, 300.0, 10_000.0):
        bounds, options = [(-1, 1)] * u.size, {"maxiter": 250}
        u = minimize(
            objective, u.ravel(), (penalty,), "L-BFGS-B", True, bounds=bounds, options=options
        ).x
    out = program({"u": u.reshape(guess.shape)})
    return from_unit(u.reshape(guess.shape), problem.input_limits), out["x"], out["y"]
