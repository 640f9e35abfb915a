"""What the tests of the exported C share: controllers, awkward readings, and a host build."""

import ctypes
import json
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from benchmarks.sample_controllers import sample
from tinydpc.control.controller import Controller
from tinydpc.control.migration import from_format_1
from tinydpc.export.fixed import quantise
from tinydpc.export.twin import Twin

STRICT = ["-Wall", "-Wextra", "-Werror", "-Wpedantic", "-Wconversion", "-Wshadow"]
FORMAT_1 = Path(__file__).with_name("format1") / "policy.json"


def without_r(c, channel):
    """`c` with features that do not read one column of r."""
    features, ny = c.features.copy(), len(c.y_range)
    features[:, -1 - ny * (c.preview + 1) + channel : -1 : ny] = 0
    return replace(c, features=features)


def migrated(stored):
    """The Controller for the "controller" of a policy file in format 1."""
    fields = from_format_1(stored)
    layers = tuple((np.array(w), np.array(b)) for w, b in fields["layers"])
    tuples = {key: tuple(fields[key]) for key in ("outputs", "inputs", "thresholds", "guards")}
    arrays = {k: np.array(v) for k, v in fields.items() if isinstance(v, list) and k != "layers"}
    return Controller(**fields | arrays | tuples | {"layers": layers})


CONTROLLERS = {
    "default": sample(),
    "steep": sample(steepness=4.0),  # needs long weights
    "linear": sample(None, slew=0.1),
    "no hidden layer": sample((), preview=2),
    "no state": sample((5,), states=0, preview=0),
    "paper relu6": sample((17, 17, 17), "relu6", states=2, preview=3, paper=True, steepness=2),
    "paper sigmoid": sample((20, 20, 10), "sigmoid", states=2, paper=True, steepness=4),
    "2x2 tanh in kelvin": sample(
        (9, 5), "tanh", channels=2, preview=2, queue=3, slew=0.3, y_range=(293.15, 353.15)
    ),
    "micrometres": sample((4,), preview=1, y_range=(-3e-6, -1e-6)),
    "long preview": sample((6,), preview=100, paper=True),
    "long queue": sample((4,), states=2, preview=0, queue=500, slew=0.2),
    "no weights": sample((4, 3), preview=1, steepness=0.0),
    "unread r": without_r(sample((4,), channels=2, preview=1), 1),
    "format 1": migrated(json.loads(FORMAT_1.read_text())["controller"]),
}


def needs(*tools):
    missing = [tool for tool in tools if not shutil.which(tool)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {', '.join(missing)}")


def readings(c, steps, seed=0):
    """Rows of (y, r): small and large signals, some out of range, and a few that are no signal."""
    rng = np.random.default_rng(seed)
    low, high = c.y_range.T
    spread = rng.choice([0.01, 0.2, 0.5, 2.0], (steps, 1, 1))
    share = 0.5 + spread * rng.uniform(-1, 1, (steps, c.preview + 2, len(low)))
    rows = (low + share * (high - low)).reshape(steps, -1)
    odd = [np.nan, np.inf, -np.inf, 3e38, -1e9, 1e-42, -0.0, high[0] + 31 * (high[0] - low[0])]
    for k in range(0, steps, 5):
        rows[k, rng.integers(rows.shape[1])] = odd[k // 5 % len(odd)]
    rows[13::20, 0], rows[14::40, 0] = 1e30, -3e38  # absurd once, and twice running
    return rows


def overrides(c, steps, seed=0):
    """For each step, none to two values for dpc_applied; some are out of range or no number."""
    rng, (low, high) = np.random.default_rng(seed), c.u_range.T
    u = low + (high - low) * rng.uniform(-0.2, 1.2, (steps, 2, len(low)))
    odd = rng.choice([np.nan, np.inf, -np.inf, 3e38, -1e9, 1e-42], u.shape)
    u = np.where(rng.random(u.shape) < 0.2, odd, u).astype(np.float32)
    return [pair[:calls] for pair, calls in zip(u, rng.choice([0, 0, 1, 2], steps), strict=True)]


def run_twin(c, rows, applied=None):
    """u (steps, nu) as float32, and the status of each step. applied[k] comes before step k."""
    twin, ny, results = Twin(quantise(c)), len(c.y_range), []
    for k, row in enumerate(rows):
        for u in applied[k] if applied else []:
            twin.applied(np.reshape(u, (-1, 1)))
        results.append(twin.step(row[:ny, None], row[ny:, None]))
    u, status = zip(*results, strict=True)
    return np.hstack(u).T.astype(np.float32), np.hstack(status).tolist()


def assert_same_bits(first, second):
    np.testing.assert_array_equal(first.view(np.uint32), second.view(np.uint32))


class Host:
    """An exported folder, compiled for this machine."""

    def __init__(self, c, folder):
        path = folder / "host.so"
        command = ["cc", "-std=c99", "-O1", *STRICT, "-shared", "-fPIC", folder / "dpc.c"]
        subprocess.run([*command, "-o", path], check=True)
        self.library, self.ny, self.nu = ctypes.CDLL(str(path)), len(c.y_range), len(c.u_range)
        self.state = ctypes.create_string_buffer(b"\xa5" * 2**16)

    def run(self, rows, applied=None, counts=False):
        """As `run_twin`, after a reset."""
        suffix, dtype = ("_counts", np.int32) if counts else ("", np.float32)
        step, apply = (getattr(self.library, f"dpc_{f}{suffix}") for f in ("step", "applied"))
        self.library.dpc_reset(self.state)
        u, status = np.zeros((len(rows), self.nu), dtype), []
        for k, row in enumerate(rows.astype(dtype)):
            for value in applied[k] if applied else []:
                apply(self.state, np.array(value, dtype).ctypes)
            status.append(step(self.state, row.ctypes, row[self.ny :].ctypes, u[k].ctypes))
        return u, status
