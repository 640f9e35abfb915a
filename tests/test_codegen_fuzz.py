"""The exported step under the address and undefined-behaviour sanitizers; see fuzz_step.c.

The long run, which takes one controller after another until its time is up:

    TINYDPC_FUZZ_SECONDS=600 python -m pytest -s tests/test_codegen_fuzz.py
"""

import itertools
import os
import subprocess
import time
from pathlib import Path

import numpy as np
from exported import CONTROLLERS, needs

from tinydpc import codegen

SECONDS = float(os.environ.get("TINYDPC_FUZZ_SECONDS", 0))
STEPS = 1_000_000 if SECONDS else 20_000


def build(c, folder):
    for kernel in codegen.KERNELS:
        codegen.export(c, folder / kernel, kernel=kernel, prefix=kernel)
    arrays = {
        "y_range[][2]": c.y_range,
        "u_range[][2]": c.u_range,
        "u_safe[]": c.u_safe,
        "slew[]": c.slew,
    }
    lines = [
        f"double {name} = {{{', '.join(map(str, np.ravel(x)))}}};" for name, x in arrays.items()
    ]
    (folder / "ranges.h").write_text("\n".join(lines))
    sources = [Path(__file__).with_name("fuzz_step.c"), *folder.glob("*/*.c")]
    sanitize = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    subprocess.run(["cc", *sanitize, f"-I{folder}", *sources, "-o", folder / "fuzz"], check=True)
    return folder / "fuzz"


@needs("cc")
def test_hostile_input_never_breaks_a_limit_or_the_slew(tmp_path):
    every = [name for name in CONTROLLERS if name != "unread r"]  # which rightly ignores a NaN
    names = every if SECONDS else ["steep", "2x2 tanh in kelvin"]
    programs = [build(CONTROLLERS[name], tmp_path / name) for name in names]
    deadline = time.monotonic() + SECONDS
    for seed, program in enumerate(itertools.cycle(programs)):
        done = subprocess.run([program, str(seed), str(STEPS)], capture_output=True, text=True)
        assert done.returncode == 0, f"{program} {seed} {STEPS}\n{done.stderr}"
        if seed >= len(programs) - 1 and time.monotonic() > deadline:
            break
    print(f"{(seed + 1) * STEPS:,} steps on {len(programs)} controllers")
