"""Poles and margins of the closed loop, linearised at one equilibrium."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tinydpc import newton
from tinydpc.arrays import Array
from tinydpc.control import controller
from tinydpc.control.controller import Controller

MAX_GAIN, MAX_DELAY = 10.0, 20  # margins are searched this far


@dataclass(frozen=True)
class Loop:
    setpoint: Array
    radius: float  # the largest |pole|; infinite if there is no equilibrium
    gain_margin: float  # the factor, up or down, on any one input, that keeps the loop stable
    delay_margin: int  # whole samples of extra delay on all inputs
    poles: Array  # (count, 2): real and imaginary parts


def examine(
    step: Callable[[Array, Array], Array],
    output: Callable[[Array], Array],
    c: Controller,
    x: Array,
    u: Array,
) -> Loop:
    """The loop of `c` and the plant x' = step(x, u), with the setpoint that (x, u) holds."""
    nx, r = len(x), output(x)
    window = np.tile(controller.scale_reference(c, r), (c.preview + 1, 1))

    def loop(state: Array, applied: Array | None = None) -> tuple[Array, Array]:
        """The next (x, s), and the command. `applied` cuts the loop at the plant's input."""
        command, _, s = controller.step(c, state[nx:], output(state[:nx]), window)
        return np.vstack([step(state[:nx], command if applied is None else applied), s]), command

    s = controller.steady_state(c, r, u)
    state, found = newton.solve(lambda state: loop(state)[0] - state, np.vstack([x, s]))
    if not found[0]:
        return Loop(r[:, 0], np.inf, 0.0, 0, np.zeros((0, 2)))

    n, nu = len(state), len(u)
    point = np.vstack([state, loop(state)[1]])
    cut = newton.jacobian(lambda z: np.vstack(loop(z[:n], z[n:])), point)[0]
    # The next state is a state + b applied, and the command is k state.
    a, b, k = cut[:n, :n], cut[:n, n:], cut[n:, :n]

    def with_gain(factor: float, which: int) -> Array:
        return np.asarray(a + b * np.where(np.arange(nu) == which, factor, 1.0) @ k)

    def with_delay(samples: int) -> Array:
        """The state gains a queue of commands, newest first."""
        closed = np.eye(n + samples * nu, k=-nu)
        closed[: n + nu] = 0
        closed[:n, :n], closed[:n, -nu:], closed[n : n + nu, :n] = a, b, k
        return closed

    poles = np.linalg.eigvals(a + b @ k)
    gain, delay = 0.0, 0
    for factor in np.geomspace(1, MAX_GAIN, 60):
        if not all(_stable(with_gain(f, i)) for f in (factor, 1 / factor) for i in range(nu)):
            break
        gain = float(factor)
    while gain and delay < MAX_DELAY and _stable(with_delay(delay + 1)):
        delay += 1
    points = np.column_stack([poles.real, poles.imag])
    return Loop(r[:, 0], np.abs(poles).max(), gain, delay, points)


def _stable(a: Array) -> bool:
    return bool(np.abs(np.linalg.eigvals(a)).max() < 1)
