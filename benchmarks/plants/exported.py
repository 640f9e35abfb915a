"""The exported C as a law, built for this machine."""

import ctypes
import subprocess
from pathlib import Path

import numpy as np

from benchmarks.plants.loop import Law
from tinydpc.arrays import Array

SIZES = b'#include "dpc.h"\nconst int preview = DPC_PREVIEW, state_bytes = sizeof(dpc_state);\n'


class Exported(Law):
    def __init__(self, folder: Path) -> None:
        path, sources = folder.resolve().with_name("host.so"), [*folder.glob("*.c"), "-xc", "-"]
        compiler = ["cc", "-O2", "-shared", "-fPIC", f"-I{folder}"]
        subprocess.run([*compiler, *map(str, sources), "-o", path], input=SIZES, check=True)
        self.library = ctypes.CDLL(str(path))
        self.preview = ctypes.c_int.in_dll(self.library, "preview").value
        self.state = (ctypes.c_char * ctypes.c_int.in_dll(self.library, "state_bytes").value)()

    def reset(self) -> None:
        self.library.dpc_reset(self.state)

    def step(self, y: Array, r: Array) -> float:
        y32, r32 = (np.ascontiguousarray(a, np.float32) for a in (y, r[: self.preview + 1]))
        u = ctypes.c_float()
        self.library.dpc_step(self.state, y32.ctypes, r32.ctypes, ctypes.byref(u))
        return u.value

    def applied(self, u: float) -> None:
        self.library.dpc_applied(self.state, ctypes.byref(ctypes.c_float(u)))
