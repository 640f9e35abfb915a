"""The exported step in NumPy, bit for bit, for a batch. Read it beside templates/step.c."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from tinydpc.arrays import Array, from_unit, to_unit
from tinydpc.control import controller
from tinydpc.export import fixed, fixed_mlp
from tinydpc.export.fixed import NOT_A_NUMBER, Fixed, Map, to_counts
from tinydpc.export.fixed_mlp import FULL, Integers

Mask = NDArray[np.bool_]
GATE_ROUNDING = 1e-5  # an innovation this near the gate may fairly be taken for either side of it


class Twin:
    """`batch` independent copies of the integer controller, with the fields of dpc_state."""

    def __init__(self, f: Fixed, batch: int = 1) -> None:
        self.fixed = f
        self.v = np.zeros((sum(f.sizes.values()), batch))  # integers; float64 multiplies faster
        parts = np.split(self.v, np.cumsum(list(f.sizes.values()))[:-1])
        self.part = dict(zip(f.sizes, parts, strict=True))
        self.innovation = np.zeros((f.sizes["y"], batch), dtype=np.int64)
        self.last = np.full((f.sizes["u"], batch), NOT_A_NUMBER, dtype=np.int64)
        self.started, self.stepped, self.skipped = np.zeros((3, batch), dtype=np.bool_)

    def reset(self, lanes: Mask | None = None) -> None:
        """dpc_reset, for all lanes or for those in the mask."""
        which = slice(None) if lanes is None else lanes
        self.started[which], self.stepped[which], self.last[:, which] = False, False, NOT_A_NUMBER

    def step(self, y: Array, r: Array) -> tuple[Array, Integers]:
        """dpc_step: y (ny, batch) and r (ny (preview + 1), batch) give u (nu, batch) and status.

        All are in the plant's units. u holds float32 values, widened to float64.
        """
        f, v, p, a = self.fixed, self.part, self.fixed.sensors, self.fixed.actuators
        raw_y = to_counts(y, p.exponent)
        raw_r = np.where(p.has_r, to_counts(r.reshape(-1, *y.shape), p.exponent), p.r_low)
        absurd = abs(raw_y - p.centre) > p.sane
        may_skip = (p.gate > 0) & (raw_y != NOT_A_NUMBER) & self.started & ~self.skipped
        bad = (absurd & ~may_skip).any(axis=0) | (abs(raw_r - p.centre) > p.sane).any(axis=(0, 1))
        kept = self.v[:, bad]

        sane_y, sane_r = raw_y.clip(p.y_low, p.y_high), raw_r.clip(p.r_low, p.r_high)
        v["y"][:] = (sane_y - p.centre) * p.gain
        v["r"][:] = ((sane_r - p.centre) * p.gain).reshape(r.shape)
        if (fresh := ~self.started & ~bad).any():
            self._apply(f.maps["start"], fresh)
            held = (a.centre + (v["u"].astype(np.int64) >> a.shift)).clip(a.low, a.high)
            self.last = np.where(fresh & (self.last == NOT_A_NUMBER), held, self.last)
            v["u"][:, fresh] = (held[:, fresh] - a.centre) << a.shift
            v["q"][:, fresh] = np.tile(v["u"][:, fresh], (len(v["q"]) // len(held), 1))
            self.innovation[:, fresh] = FULL
        v["s"][:], v["q"][:] = v["next"], np.vstack([v["u"], v["q"][: -f.sizes["u"]]])

        self._apply(f.maps["predict"])
        size = abs(v["y"] - v["p"]).astype(np.int64)
        wild = (p.gate > 0) & (absurd | ((size - p.gate) // controller.GROWTH > self.innovation))
        np.copyto(v["y"], v["p"], where=wild)
        np.copyto(self.innovation, size, where=~bad)
        clamped = ((sane_y != raw_y) & ~wild).any(axis=0)
        clamped |= self._apply(f.maps["features"]).any(axis=0)

        wanted = np.where(bad, a.safe, self._demand())
        move = np.where((a.move > 0) & (self.last != NOT_A_NUMBER), a.move, 8 * FULL)  # or no limit
        self.last = wanted.clip(self.last - move, self.last + move).clip(a.low, a.high)
        v["u"][:] = (self.last - a.centre) << a.shift
        clamped |= self._apply(f.maps["update"]).any(axis=0)

        self.v[:, bad], self.stepped, self.started = kept, ~bad, self.started | ~bad
        self.skipped = np.where(bad, self.skipped, absurd.any(axis=0))
        status = fixed.REFERENCE_CLIPPED * (sane_r != raw_r).any(axis=(0, 1))
        status += fixed.CLAMPED * clamped + fixed.WILD_READING * wild.any(axis=0)
        return self.last / 2.0**a.exponent, np.where(bad, fixed.BAD_INPUT, status)

    def applied(self, u: Array) -> None:
        """dpc_applied: u (nu, batch) reached the plant. NaN leaves an entry as it was."""
        a, counts = self.fixed.actuators, to_counts(u, self.fixed.actuators.exponent)
        self.last = np.where(counts == NOT_A_NUMBER, self.last, counts)
        scaled = (self.last.clip(a.low, a.high) - a.centre) << a.shift
        np.copyto(self.part["u"], scaled, where=self.stepped)
        self._apply(self.fixed.maps["update"], self.stepped)

    def _demand(self) -> Integers:
        """The input that the law and the guards ask for, in counts."""
        f, v, a = self.fixed, self.part, self.fixed.actuators
        if f.network:
            v["n"][:] = fixed_mlp.forward(f.network, v["z"][: len(f.network.shifts)])
        self._apply(f.maps["law"])
        g, centres = (v[k].astype(np.int64).reshape(-1, *v["u"].shape) for k in ("g", "centres"))
        context = v["z"][f.errors : f.errors + len(g) - 1, None].astype(np.int64)
        demand = g[-1] + (g[:-1] * context >> 30).sum(axis=0)
        for centre, (low, high) in zip(centres, f.edges, strict=True):
            demand = demand.clip(centre + low, centre + high)
        demand = demand.clip(-FULL >> a.wide, FULL >> a.wide) << a.wide
        return np.asarray(a.centre + (demand >> a.shift))

    def _apply(self, m: Map, lanes: Mask | bool = True) -> Mask:
        """Write the rows of the map into v, and return where they were clipped."""
        high, low = np.vsplit((m.halves @ self.v[m.columns]).astype(np.int64), 2)
        value = (((high << 11) + low) >> 32) + m.offset
        clipped = value.clip(-FULL >> m.shift, (FULL >> m.shift) - 1)
        np.copyto(self.v[m.first : m.first + len(value)], clipped << m.shift, where=lanes)
        return np.asarray((clipped != value) & lanes)


def sampled_error(c: controller.Controller, f: Fixed) -> float:
    """The largest |u - the float controller's u| found, as a share of the input range.

    Both take each step from the same memory, so this is the error of one step and not a bound.
    Every lane follows a reference step, with noise from none to the whole range of y and r.
    """
    lanes, steps, rng = 512, 24, np.random.default_rng(0)
    before, after = from_unit(rng.uniform(-1, 1, (2, len(c.y_range), lanes)), c.r_range)
    time = np.arange(steps + c.preview)[:, None, None]
    path = np.where(time < rng.integers(0, 2 * len(time), lanes), before, after)
    noise = np.diff(c.y_range) / 2 * np.geomspace(1e-4, 1, lanes)
    y = (path + noise * rng.uniform(-1, 1, path.shape)).astype(np.float32).astype(np.float64)
    path += noise * rng.uniform(-1, 1, path.shape) * (np.arange(lanes) % 2)
    path = path.astype(np.float32).astype(np.float64)

    twin, memory, worst = Twin(f, lanes), controller.first_memory(c, y[0]), 0.0
    y_one = (f.sensors.y_high - f.sensors.y_low) / 2 * f.sensors.gain
    sides = [replace(c, gate=c.gate + e * (c.gate < 2)) for e in (-GATE_ROUNDING, GATE_ROUNDING)]
    for k in range(steps):
        r = path[k : k + c.preview + 1]
        window = controller.scale_reference(c, r).reshape(-1, lanes)
        u, _ = twin.step(y[k], r.reshape(-1, lanes))
        errors = [abs(u - controller.step(side, memory, y[k], window)[0]) for side in sides]
        worst = max(worst, float((np.minimum(*errors) / np.diff(c.u_range)).max()))
        q = np.vstack([to_unit(u, c.u_range), memory.q[: -len(u)]])
        memory = controller.Memory(twin.part["next"] / fixed.ONE, q, twin.innovation / y_one)
    return worst
