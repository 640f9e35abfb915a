"""What the tests of the exported C share: controllers, awkward readings, and a host build."""

import ctypes
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.sample_controllers import sample
from tinydpc.export.fixed import quantise
from tinydpc.export.twin import Twin

STRICT = ["-Wall", "-Wextra", "-Werror", "-Wpedantic", "-Wconversion", "-Wshadow"]
CONTROLLERS = {
    "default": sample(),
    "steep": sample(steepness=3.0),  # needs long weights
    "linear": sample(None),
    "no hidden layer": sample((), preview=2),
    "no state": sample((5,), states=0, preview=0),
    "paper relu6": sample((17, 17, 17), "relu6", states=2, preview=3, context=False, steepness=2),
    "paper sigmoid": sample((20, 20, 10), "sigmoid", states=2, context=False, steepness=4),
    "2x2 tanh in kelvin": sample((9, 5), "tanh", channels=2, preview=2, y_range=(293.15, 353.15)),
    "micrometres": sample((4,), preview=1, y_range=(-3e-6, -1e-6)),
    "long preview": sample((6,), preview=100),
    "empty context": replace(sample((4,), preview=1), context=np.zeros((8, 1))),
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
    return rows


def run_twin(c, rows):
    """u (steps, nu) as float32, and the status of each step."""
    twin, ny = Twin(quantise(c)), len(c.y_range)
    u, status = zip(*(twin.step(row[:ny, None], row[ny:, None]) for row in rows), strict=True)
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
        self.state = ctypes.create_string_buffer(b"\xa5" * 4 * (len(c.update) + 2))

    def run(self, rows, entry="dpc_step", dtype=np.float32):
        """As `run_twin`, after a reset."""
        self.library.dpc_reset(self.state)
        u, step = np.zeros((len(rows), self.nu), dtype), getattr(self.library, entry)
        status = [
            step(self.state, row.ctypes, row[self.ny :].ctypes, out.ctypes)
            for row, out in zip(rows.astype(dtype), u, strict=True)
        ]
        return u, status
