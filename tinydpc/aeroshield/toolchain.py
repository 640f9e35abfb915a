"""Compiling firmware/ and an exported controller into an image for the Arduino Due."""

import hashlib
import shutil
import subprocess
import tempfile
from pathlib import Path

from tinydpc import ROOT
from tinydpc.errors import InputError, JobError
from tinydpc.files import write_atomically

COMPILER, OBJCOPY = "arm-none-eabi-gcc", "arm-none-eabi-objcopy"
FIRMWARE = ROOT / "firmware"
FLAGS = (
    *("-mcpu=cortex-m3", "-mthumb", "-mfloat-abi=soft", "-std=c11", "-O2"),
    *("-Wall", "-Wextra", "-Werror"),
    *("-ffreestanding", "-nostdlib", "-ffunction-sections", "-Wl,--gc-sections"),
    "-fno-tree-loop-distribute-patterns",  # or memset's own loop becomes a call to memset
    # A Cortex-M3 gains little from scheduling, which takes quadratic time on a large layer.
    *("-fno-schedule-insns", "-fno-schedule-insns2"),
)


def build_image(controller_folder: Path | None, folder: Path) -> Path:
    """Compile into `folder`, unless it is up to date, and return the raw image.

    Without a controller the image can only record open-loop experiments. The ELF file, for a
    debugger, lies beside it.
    """
    controller = controller_folder or FIRMWARE / "recording"
    if not (controller / "dpc.h").is_file():
        raise InputError(f"{controller} holds no dpc.h. Export the controller first.")

    image = folder / ("controller.bin" if controller_folder else "recording.bin")
    elf, stamp = image.with_suffix(".elf"), image.with_suffix(".sha256")
    inputs = [*sorted(FIRMWARE.glob("*.*")), *sorted(controller.glob("*.[ch]"))]
    if image.is_file() and stamp.is_file() and stamp.read_text() == _digest([*inputs, image]):
        return image

    sources = [path for path in inputs if path.suffix == ".c"]
    with tempfile.TemporaryDirectory() as scratch:
        linked, raw = Path(scratch, elf.name), Path(scratch, image.name)
        paths = ("-I", controller, "-T", FIRMWARE / "due.ld", "-o", linked)
        _call(COMPILER, *FLAGS, *paths, *sources, "-lgcc")
        _call(OBJCOPY, "-O", "binary", linked, raw)
        write_atomically(elf, linked.read_bytes())
        write_atomically(image, raw.read_bytes())
    write_atomically(stamp, _digest([*inputs, image]))
    return image


def controller_hash(image: Path) -> int:
    """The image's DPC_HASH, which startup.c puts after the vector table. A recorder has 0."""
    return int.from_bytes(image.read_bytes()[64:68], "little")


def _digest(paths: list[Path]) -> str:
    contents = [(path.name, path.read_bytes()) for path in paths]
    return hashlib.sha256(repr((FLAGS, contents)).encode()).hexdigest()


def _call(*command: str | Path) -> None:
    if not shutil.which(command[0]):
        raise InputError(
            f"{command[0]} is not on PATH. Install it (Debian and Ubuntu: the package "
            "gcc-arm-none-eabi), or use --port sim, which needs no compiler."
        )
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if "stdint.h: No such file" in result.stderr:
        raise InputError(f"{COMPILER} has no stdint.h. Install picolibc-arm-none-eabi.")
    if result.returncode != 0:
        raise JobError(f"The image for the Due does not build:\n{result.stderr.strip()}")
