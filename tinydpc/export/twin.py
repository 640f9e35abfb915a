"""The exported step in NumPy, bit for bit, for a batch. Read it beside templates/step.c."""

import numpy as np
from numpy.typing import NDArray

from tinydpc.arrays import Array, from_unit
from tinydpc.control import controller
from tinydpc.control.controller import Controller
from tinydpc.export import fixed_mlp
from tinydpc.export.fixed import BAD_INPUT, CLAMPED, ONE, REFERENCE_CLIPPED, Fixed, Map, to_counts
from tinydpc.export.fixed_mlp import Integers

Mask = NDArray[np.bool_]


class Twin:
    """`batch` independent copies of the integer controller."""

    def __init__(self, fixed: Fixed, batch: int = 1) -> None:
        self.fixed = fixed
        self.state = np.zeros((fixed.sizes[0], batch), dtype=np.int64)  # s, with 1.0 as ONE
        self.started = np.zeros(batch, dtype=np.bool_)

    def reset(self, lanes: Mask | None = None) -> None:
        """dpc_reset, for all lanes or for those in the mask."""
        self.started[slice(None) if lanes is None else lanes] = False

    def step(self, y: Array, r: Array) -> tuple[Array, Integers]:
        """dpc_step: y (ny, batch) and r (ny (preview + 1), batch) give u (nu, batch) and status.

        All are in the plant's units. u holds float32 values, widened to float64.
        """
        f, sensors, actuators = self.fixed, self.fixed.sensors, self.fixed.actuators
        ns, ny, nu = f.sizes
        batch = len(self.started)

        counts = to_counts(np.concatenate([y, r]).reshape(-1, ny, batch), sensors.exponent)
        bad = ((counts < sensors.sane_low) | (counts > sensors.sane_high)).any(axis=(0, 1))
        y_counts, clamped = _clip(counts[0], sensors.y_low, sensors.y_high)
        r_counts, clipped = _clip(counts[1:], sensors.r_low, sensors.r_high)
        readings = (np.concatenate([y_counts[None], r_counts]) - sensors.centre) * sensors.gain

        v = np.zeros((f.update.coefficients.shape[1], batch), dtype=np.int64)
        s, u, n = v[:ns], v[-2 * nu : -nu], v[-nu:]
        s[:] = self.state
        v[ns : -2 * nu - 1] = readings.reshape(-1, batch)
        v[-2 * nu - 1] = ONE
        if not self.started.all():
            first, first_clamped = _apply(f.start, v)
            s[:] = np.where(self.started, s, first)
            clamped |= first_clamped & ~self.started
        if f.network:
            z, z_clamped = _apply(f.features, v)
            clamped |= z_clamped
            n[:] = fixed_mlp.forward(f.network, z)
            if f.context is not None:
                n -= fixed_mlp.forward(f.network, f.context * z)
        u[:], _ = _apply(f.demand, v)
        following, s_clamped = _apply(f.update, v)

        self.state = np.where(bad, self.state, following)
        self.started |= ~bad
        u_counts = actuators.low + (((actuators.high - actuators.low) * (u + ONE) + ONE) >> 31)
        status = REFERENCE_CLIPPED * clipped.any(axis=0) + CLAMPED * (clamped | s_clamped)
        u_counts = np.where(bad, actuators.safe, u_counts)
        return u_counts / 2.0**actuators.exponent, np.where(bad, BAD_INPUT, status)


def _clip(value: Integers, low: Integers, high: Integers) -> tuple[Integers, Mask]:
    """The clipped value (..., rows, batch), and whether any of its rows changed."""
    clipped = np.minimum(np.maximum(value, low), high)
    return clipped, np.asarray((clipped != value).any(axis=-2))


def _apply(linear: Map, v: Integers) -> tuple[Integers, Mask]:
    value, clamped = _clip((linear.coefficients @ v + 2**31) >> 32, -linear.limit, linear.limit)
    return value * linear.gain, clamped


def sampled_error(c: Controller, fixed: Fixed) -> float:
    """The largest |u - the float controller's u| found, as a share of the input range.

    Both take each step from the same state, so this is the error of one step and not a bound.
    Every lane follows a reference step, with noise from none to the whole range of y and r.
    """
    lanes, steps, ny = 512, 24, len(c.y_range)
    rng = np.random.default_rng(0)
    before, after = from_unit(rng.uniform(-1, 1, (2, ny, lanes)), c.r_range)
    time = np.arange(steps + c.preview)[:, None, None]
    path = np.where(time < rng.integers(0, 2 * len(time), lanes), before, after)
    noise = np.diff(c.y_range) / 2 * np.geomspace(1e-4, 1, lanes)
    y = (path + noise * rng.uniform(-1, 1, path.shape)).astype(np.float32).astype(np.float64)
    path += noise * rng.uniform(-1, 1, path.shape) * (np.arange(lanes) % 2)
    path = path.astype(np.float32).astype(np.float64)

    twin, worst = Twin(fixed, lanes), 0.0
    for k in range(steps):
        r = path[k : k + c.preview + 1]
        s = twin.state / ONE if k else controller.first_state(c, y[k])
        window = controller.scale_reference(c, r).reshape(-1, lanes)
        expected, _, _ = controller.step(c, s, y[k], window)
        u, _ = twin.step(y[k], r.reshape(-1, lanes))
        worst = max(worst, float((abs(u - expected) / np.diff(c.u_range)).max()))
    return worst
