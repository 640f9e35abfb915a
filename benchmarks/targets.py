"""Build an exported folder for a microcontroller and run dpc_step on it, in emulation.

python -m benchmarks.targets build/c [m3 | avr]
"""

import argparse
import re
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from benchmarks.m3cycles import Machine
from tinydpc.arrays import Array

HARNESSES = Path(__file__).with_name("harness")
STRICT = ["-std=c99", "-Wall", "-Wextra", "-Werror"]
SECTIONS = ["-ffunction-sections", "-fdata-sections", "-Wl,--gc-sections"]
M3_GCC = ["arm-none-eabi-gcc", "-mcpu=cortex-m3", "-mthumb", "-O2", "-ffreestanding", "-nostdlib"]
AVR_GCC = ["avr-gcc", "-mmcu=atmega328p", "-Os"]


@dataclass(frozen=True)
class Run:
    """Steps after one reset. Sizes include the harness, its buffers and one dpc_state."""

    u: NDArray[np.float32]  # (steps, nu)
    status: list[int]
    cycles: int  # of the slowest step
    flash_bytes: int
    ram_bytes: int  # without the stack
    stack_bytes: int


def link_m3(elf: Path, entries: Sequence[str], *arguments: str | Path) -> Machine:
    """Compile for a Cortex-M3, keeping what the functions named in `entries` reach."""
    keep = [f"-Wl,-e,{entries[0]}", *(f"-Wl,-u,{name}" for name in entries)]
    layout = "-Wl,-Ttext=0x80000,-Tdata=0x20070000"
    sources = [*arguments, HARNESSES / "memory.c"]
    subprocess.run([*M3_GCC, *SECTIONS, layout, *keep, *sources, "-lgcc", "-o", elf], check=True)
    return Machine(elf)


def run_m3(folder: Path, readings: Array, flags: Sequence[str] = ()) -> Run:
    """Each row of `readings` is one step's y, then its r. Cycles are modelled; see m3cycles."""
    with tempfile.TemporaryDirectory() as scratch:
        sources = [HARNESSES / "m3.c", *sorted(folder.glob("*.c"))]
        elf = Path(scratch) / "m3.elf"
        machine = link_m3(elf, ["step", "reset"], *STRICT, *flags, f"-I{folder}", *sources)
    size = 4 * int(_macros(folder)["NU"])
    machine.call("reset")
    costs, u = [], []
    for row in readings.astype(np.float32):
        machine.write("readings", row.tobytes())
        costs.append(machine.call("step"))
        u.append(np.frombuffer(machine.read("u", size), dtype=np.float32))
    return Run(
        u=np.array(u),
        status=[cost.result for cost in costs],
        cycles=max(cost.cycles for cost in costs),
        flash_bytes=machine.flash_bytes,
        ram_bytes=machine.ram_bytes,
        stack_bytes=max(cost.stack_bytes for cost in costs),
    )


def run_avr(folder: Path, readings: Array) -> Run:
    """As `run_m3`, on an ATmega328P in simavr. The readings must fit its flash too."""
    words = readings.astype(np.float32).view(np.uint32)
    with tempfile.TemporaryDirectory() as scratch:
        elf = Path(scratch) / "avr.elf"
        (elf.parent / "readings.inc").write_text(",".join(map(hex, words.ravel())))
        sources = [HARNESSES / "avr.c", *sorted(folder.glob("*.c"))]
        options = [*STRICT, *SECTIONS, f"-I{folder}", f"-I{scratch}"]
        subprocess.run([*AVR_GCC, *options, *sources, "-o", elf], check=True)
        text, data, bss = map(int, _output("avr-size", elf).splitlines()[1].split()[:3])
        printed = _output("simavr", "-m", "atmega328p", "-f", "16000000", elf)
    numbers = [int(word, 16) for word in re.findall(r"<(\w{8})>", printed)]
    steps = np.array(numbers[:-1], dtype=np.uint32).reshape(len(readings), -1)
    return Run(
        u=steps[:, 2:].view(np.float32),
        status=steps[:, 0].tolist(),
        cycles=int(steps[:, 1].max()),
        flash_bytes=text + data - words.nbytes,
        ram_bytes=data + bss,
        stack_bytes=numbers[-1],
    )


def stress_readings(folder: Path, steps: int = 60) -> Array:
    """Readings that take the slow paths: from inside the ranges to far enough out to clamp."""
    macros = _macros(folder)
    low, high = (
        [macros[f"Y{i}_{end}"] for i in range(int(macros["NY"]))] for end in ("LOW", "HIGH")
    )
    spread = np.resize([3.0, 1.0, 0.5, 0.05], steps)[:, None, None]
    shape = (steps, int(macros["PREVIEW"]) + 2, len(low))
    share = 0.5 + spread * np.random.default_rng(0).uniform(-1, 1, shape)
    return np.asarray(low + share * np.subtract(high, low)).reshape(steps, -1)


def step_cost(folder: Path) -> Run:
    """Linked size and the slowest sampled dpc_step on a Cortex-M3, float conversions included."""
    return run_m3(folder, stress_readings(folder))


def _macros(folder: Path) -> dict[str, float]:
    found = re.findall(r"#define DPC_(\w+) \(?(-?\d[\d.e+-]*)", (folder / "dpc.h").read_text())
    return {name: float(value) for name, value in found}


def _output(*command: str | Path) -> str:
    done = subprocess.run(command, check=True, capture_output=True, text=True, timeout=120)
    return done.stdout + done.stderr


def main() -> None:
    parser = argparse.ArgumentParser(description="Size and slowest step of an exported controller.")
    parser.add_argument("folder", type=Path, help="holds dpc.h and dpc.c")
    parser.add_argument("target", nargs="?", choices=["m3", "avr"], default="m3")
    args = parser.parse_args()
    run_on = run_m3 if args.target == "m3" else run_avr
    run = run_on(args.folder, stress_readings(args.folder))
    print(
        f"{args.target}, emulated: {run.cycles} cycles, {run.flash_bytes} B of flash, "
        f"{run.ram_bytes} B of RAM and {run.stack_bytes} B of stack"
    )


if __name__ == "__main__":
    main()
