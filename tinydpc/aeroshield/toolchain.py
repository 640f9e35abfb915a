"""Compiling firmware/ and an exported controller into an image for the Arduino Due."""

import hashlib
import shutil
import subprocess
import tempfile
from pathlib import Path

from tinydpc import ROOT
from tinydpc.errors import InputError, JobError
from tinydpc.files import write_atomically

COMPILER = "arm-none-eabi-gcc"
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
    compiler = shutil.which(COMPILER)
    if compiler is None:
        raise InputError(
            f"{COMPILER} is not on PATH. Install it (Debian and Ubuntu: the package "
            "gcc-arm-none-eabi), or use --port sim, which needs no compiler."
        )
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
        _call(compiler, *FLAGS, *paths, *sources, "-lgcc")
        objcopy = _call(compiler, "-print-prog-name=objcopy").strip()
        _call(objcopy, "-O", "binary", linked, raw)
        write_atomically(elf, linked.read_bytes())
        write_atomically(image, raw.read_bytes())
    write_atomically(stamp, _digest([*inputs, image]))
    return image


def _digest(paths: list[Path]) -> str:
    contents = [(path.name, path.read_bytes()) for path in paths]
    return hashlib.sha256(repr((FLAGS, contents)).encode()).hexdigest()


def _call(*command: str | Path) -> str:
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if result.returncode != 0:
        raise JobError(f"The image for the Due does not build:\n{result.stderr.strip()}")
    return result.stdout
