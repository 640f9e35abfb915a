"""A design gives the controller's matrices as a function of the weights that are trained.

In a design every signal is a linear form: a block of rows that yields the signal when it multiplies
(v, u) = (s, q, y, R, 1, u). So the algebra reads like the control law, and gives its matrices.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tinydpc.arrays import Array, Tensor
from tinydpc.control.controller import Controller
from tinydpc.control.region import Region
from tinydpc.problem import Problem


@dataclass(frozen=True)
class Design:
    weights: dict[str, Array]  # where training starts
    controller: Callable[[Mapping[str, Tensor]], Controller]


class Signals(NamedTuple):
    s: Array
    q: Array  # (queue, nu, ...)
    y: Array
    window: Array  # (preview + 1, ny, ...)
    one: Array
    u: Array


def signals(problem: Problem, states: int, queue: int) -> Signals:
    """The parts of (v, u), each as the rows of an identity matrix."""
    nu, ny = len(problem.inputs), len(problem.outputs) + len(problem.measured)
    sizes = [states, queue * nu, ny, ny * (problem.controller.preview + 1), 1, nu]
    s, q, y, window, one, u = np.split(np.eye(sum(sizes)), np.cumsum(sizes)[:-1])
    return Signals(s, q.reshape(queue, nu, -1), y, window.reshape(-1, ny, one.size), one, u)


def ranges(problem: Problem, region: Region, beyond: float) -> dict[str, Any]:
    """The fields that all designs share. An output's range goes `beyond` scales past its rests."""
    ny, limits = len(region.y), problem.input_limits
    distances = np.abs(np.hstack([region.wide_y[:ny], region.rest_y]) - region.y)
    half = distances.max(axis=1, keepdims=True) + beyond * region.y_scale
    measured = [problem.disturbances[name].range for name in problem.measured]
    y_range = np.vstack([region.y + half * [-1, 1], *measured])
    r_range = y_range.copy()
    r_range[problem.tracked] = problem.setpoints
    slew = np.array([u.slew or np.inf for u in problem.inputs.values()]) * problem.period
    return {
        "period": problem.period,
        "preview": problem.controller.preview,
        "outputs": (*problem.outputs, *problem.measured),
        "inputs": tuple(problem.inputs),
        "y_range": y_range,
        "r_range": r_range,
        "u_range": limits,
        "u_safe": problem.safe_input,
        "slew": np.minimum(slew, np.diff(limits)[:, 0]),
        "activation": problem.controller.activation,
    }
