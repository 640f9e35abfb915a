"""The link to the Arduino Due, real or emulated: flashing an image and running an experiment.

The board keeps the time and guards the motor. The host sends one command every period and
repeats it until the reports show its effect, so no single frame matters in either direction.
"""

import contextlib
import importlib.util
import os
import re
import secrets
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal, TypeAlias

import numpy as np
import serial
from numpy.typing import NDArray

from tinydpc.aeroshield import ports, protocol
from tinydpc.aeroshield.protocol import PERIOD, Cause, Kind, Phase, Report
from tinydpc.aeroshield.shield import Rig as Rig
from tinydpc.aeroshield.shield import Shield
from tinydpc.aeroshield.toolchain import COMPILER
from tinydpc.aeroshield.toolchain import build_image as build_image
from tinydpc.arrays import Array
from tinydpc.errors import InputError, JobError

if TYPE_CHECKING:
    from tinydpc.aeroshield.emulator import Due

Mode: TypeAlias = Literal["reference", "input", "potentiometer"]

# Waits are counted in exchanges, of one period each, so they hold in emulated time too.
HELLO_PATIENCE = 300  # opening the port resets the board
SILENCE_PATIENCE = 50
STOP_PATIENCE = 200
SELF_STOP = "The board stops the motor by itself within 250 ms."

FLASH_ATTEMPTS = 3
ERASE_SECONDS = 1.0  # the bridge takes 0.5 to 0.75 s to erase and reset the chip
BOSSAC_SECONDS = 300.0  # the whole flash takes about 2 minutes to write and read back


@dataclass(frozen=True)
class Recording:
    """One entry a sample, up to the last that was taken. A lost sample is NaN, with status 0.

    r and y are exactly the float32 values that dpc_step was given, and u the one it returned.
    In open loop r is NaN, and u is the voltage as asked for, before the duty is truncated to
    8 bits. That is also what the vendor's logs hold.
    """

    r: Array  # rad
    y: Array  # rad
    u: Array  # V
    status: NDArray[np.uint8]  # the flags of dpc_step
    cycles: Array  # of dpc_step; NaN where not measured. The emulator estimates 1 step in 100.
    stopped: str | None  # the cause and its cure, if the run ended early


# ---- Flashing ----


def flash(image: Path, port: str) -> None:
    """Erase the Due on `port` (a device, or "auto"), write `image`, verify it and start it."""
    if not image.is_file():
        raise InputError(f"The image {image} does not exist. Build it first.")
    device = ports.find(port)
    command = [*_bossac(device), "-e", "-w", "-v", "-b", str(image.resolve()), "-R"]
    for _ in range(FLASH_ATTEMPTS):
        _erase(device)
        succeeded, output = _call(command)
        if succeeded:
            return
    raise JobError(
        f"Flashing {device} failed {FLASH_ATTEMPTS} times. bossac said: {output[-200:].strip()}\n"
        "Use the programming port, nearer the power jack. Hold ERASE for a second, press RESET, "
        "and try again; or put bossac 1.7.0, from the Arduino IDE, first on PATH."
    )


def _bossac(device: str) -> list[str]:
    """The program and its port options, whose spelling changed in version 1.8."""
    bossac = shutil.which("bossac")
    if bossac is None:
        raise InputError("bossac is not on PATH. Install it (Debian and Ubuntu: bossa-cli).")
    version = re.search(r"Version v?(\d+)\.(\d+)", _call([bossac, "--help"])[1])
    if version and (int(version[1]), int(version[2])) < (1, 8):
        name = os.path.realpath(device) if device.startswith("/") else device
        return [bossac, f"--port={name.removeprefix('/dev/')}", "-U", "false"]
    return [bossac, f"--port={device}", "--usb-port=0"]


def _erase(device: str) -> None:
    """A change of DTR at 1200 baud makes the USB bridge erase the chip and start its bootloader."""
    with ports.connect(device, baud=1200) as line:
        with contextlib.suppress(OSError):  # a pseudo-terminal has no DTR
            line.dtr = False
        time.sleep(ERASE_SECONDS)
        line.baudrate = protocol.BAUD  # or the next open would erase again


def _call(command: list[str]) -> tuple[bool, str]:
    try:
        result = subprocess.run(command, capture_output=True, timeout=BOSSAC_SECONDS)
    except subprocess.TimeoutExpired:
        return False, f"nothing more for {BOSSAC_SECONDS:.0f} s"
    return result.returncode == 0, (result.stdout + result.stderr).decode(errors="replace")


# ---- Running ----


def run(
    port: str,
    image: Path,
    samples: Array,
    *,
    mode: Mode,
    controller_hash: int | None,
    rig: Rig | None = None,
    span: tuple[float, float] = (0.0, 1.0),
) -> Recording:
    """Run one experiment on `port`: a device, "auto", or "emulator" with `image` and `rig`.

    `samples` has one entry a period: references in rad, or volts in "input" mode. In
    "potentiometer" mode only its length counts, and the knob covers `span`, in rad. A board whose
    controller is not `controller_hash` is refused; in "input" mode None accepts any.

    Raises InputError or JobError up to the first sample. After it, returns what it has.
    """
    with np.errstate(over="ignore"):
        usable = np.isfinite(np.append(samples, span).astype(np.float32)).all()
    if np.ndim(samples) != 1 or len(samples) == 0 or not usable:
        raise InputError("An experiment needs a list of one or more samples, all finite numbers.")
    line: serial.SerialBase
    if port == "emulator":
        due = _emulate(image, rig)
        from tinydpc.aeroshield.emulator import EmulatedPort

        line = EmulatedPort(due)
    else:
        line = ports.connect(ports.find(port))
    try:
        return record(line, samples, mode=mode, controller_hash=controller_hash, span=span)
    finally:
        with contextlib.suppress(OSError):  # an unplugged port may not even close
            line.close()


def record(
    line: serial.SerialBase,
    samples: Array,
    *,
    mode: Mode,
    controller_hash: int | None,
    span: tuple[float, float] = (0.0, 1.0),
) -> Recording:
    """`run`, on a port that is already open and whose reads wait for one period."""
    link, progress = _Link(line), _Progress(len(samples), mode)
    start = protocol.command(Kind[f"START_{mode.upper()}"], number=len(samples), values=span)
    stopped = None
    with _caught_signals() as caught:
        try:
            board_hash = _greet(link, caught)
            any_will_do = mode == "input" and controller_hash is None
            if board_hash != controller_hash and not any_will_do:
                held = f"controller {board_hash:08x}" if board_hash else "the recording image"
                raise JobError(f"The board holds {held}, not the current controller. Flash it.")
            _follow(link, progress, start, samples, caught)
        except JobError as error:
            stopped = str(error)
        except OSError as error:
            stopped = f"The port failed ({error}). Check the USB cable. {SELF_STOP}"
        finally:
            _stop(link, progress)
            _show("")
    if stopped and progress.taken == 0:
        raise JobError(stopped)
    r, y, u, status, cycles = progress.table[: progress.taken].T.copy()
    return Recording(r, y, u, np.nan_to_num(status).astype(np.uint8), cycles, stopped)


class _Link:
    """Frames over a serial port."""

    def __init__(self, line: serial.SerialBase) -> None:
        self.line = line
        self.tail = b""
        self.silence = 0  # exchanges since the last report

    def exchange(self, command: bytes) -> list[Report]:
        """Send one command, and listen for one period."""
        self.line.write(command)
        reports, self.tail = protocol.parse(self.tail + self.line.read(4096))
        self.silence = 0 if reports else self.silence + 1
        return reports


class _Progress:
    """What the host knows of a run, from reports that may come twice, late or not at all."""

    def __init__(self, length: int, mode: Mode) -> None:
        self.closed_loop = mode != "input"
        self.table = np.full((length, 5), np.nan)  # r, y, u, status, cycles
        self.taken = 0  # samples that the board has taken
        self.wanted = 0  # the first value that the board lacks
        self.missing: deque[int] = deque()
        self.phase: int = Phase.IDLE
        self.cause: int = Cause.NONE

    def note(self, report: Report) -> None:
        if report.phase > self.phase:
            self.phase, self.cause = report.phase, report.cause
        if report.phase == Phase.IDLE or report.cause in protocol.RESTARTS:
            return
        self.wanted = max(self.wanted, protocol.unwrap(report.wanted, self.wanted))
        k = min(protocol.unwrap(report.sequence, self.taken), len(self.table))
        self.missing.extend(range(self.taken, k))
        self.taken = max(self.taken, k)
        if report.phase == Phase.RUNNING and 0 <= k < len(self.table):
            r = report.r if self.closed_loop else np.nan
            self.table[k] = r, report.y, report.u, report.status, report.cycles or np.nan
            self.taken = max(self.taken, k + 1)

    def next_missing(self) -> int:
        """A sample to ask for again. They take turns, as long as the board remembers them."""
        while self.missing:
            k = self.missing.popleft()
            if np.isnan(self.table[k, 1]) and self.taken - k <= protocol.HISTORY:
                self.missing.append(k)
                return k
        return protocol.NO_SAMPLE

    def describe(self) -> str:
        if self.phase != Phase.RUNNING:
            return f"{Phase(self.phase).name.lower()}: keep clear of the arm and the propeller"
        r, y, u = self.table[self.taken - 1, :3]
        clock = f"{self.taken * PERIOD:.1f} of {len(self.table) * PERIOD:.1f} s"
        reference = f"r {r:6.3f} rad" if self.closed_loop else "open loop"
        return f"{clock}   {reference}   y {y:6.3f} rad   u {u:5.2f} V   Ctrl-C stops"


def _greet(link: _Link, caught: list[str]) -> int:
    """Bring the board to IDLE and return its controller's hash."""
    token = secrets.randbits(16)  # tells the answer from old reports still on their way
    for _ in range(HELLO_PATIENCE):
        _raise_if(caught)
        for report in link.exchange(protocol.command(Kind.HELLO, token)):
            if report.phase == Phase.IDLE and report.sequence == token:
                return report.hash
    raise JobError(
        "The board does not answer. Flash it first, and use its programming port, the one "
        "nearer the power jack. If it was just flashed, press RESET."
    )


def _follow(
    link: _Link, progress: _Progress, start: bytes, samples: Array, caught: list[str]
) -> None:
    """Start the run and feed it until it ends. Raises JobError if it ends early."""
    padded = np.pad(samples, (0, protocol.COMMAND_VALUES), mode="edge")
    exchanges = 0
    while progress.phase != Phase.STOPPED:
        _raise_if(caught)
        unstarted = progress.phase == Phase.IDLE and exchanges > HELLO_PATIENCE
        if link.silence >= SILENCE_PATIENCE or unstarted:
            raise JobError(f"The board stopped answering. Check its cable and power. {SELF_STOP}")
        if progress.phase == Phase.IDLE:
            command = start
        else:
            first = min(progress.wanted, len(samples))  # beyond the end, the last level is held
            values = padded[first : first + protocol.COMMAND_VALUES].tolist()
            command = protocol.command(Kind.FEED, progress.wanted, progress.next_missing(), values)
        for report in link.exchange(command):
            if report.phase == Phase.IDLE and progress.phase != Phase.IDLE:
                raise JobError(protocol.EXPLANATIONS[Cause.HOST_STOP])
            progress.note(report)
        exchanges += 1
        if exchanges % 10 == 0:
            _show(progress.describe())
    if progress.cause != Cause.FINISHED:
        raise JobError(protocol.EXPLANATIONS[progress.cause])


def _stop(link: _Link, progress: _Progress) -> None:
    """Stop the motor if the line still works, and fetch the samples that are still missing."""
    with contextlib.suppress(OSError, JobError):
        for _ in range(STOP_PATIENCE):
            reports = link.exchange(protocol.command(Kind.STOP, number=progress.next_missing()))
            if progress.phase == Phase.IDLE and reports:
                return  # no run of ours was seen to start, so these reports are not its samples
            for report in reports:
                progress.note(report)
            done = progress.phase == Phase.STOPPED and not progress.missing
            if done or link.silence >= SILENCE_PATIENCE:
                return


@contextlib.contextmanager
def _caught_signals() -> Iterator[list[str]]:
    """Collect the names of signals that would end the process, so that the run can end in order."""
    caught: list[str] = []
    with contextlib.ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():  # no other may set handlers
            for number in signal.Signals:
                fatal = number.name in ("SIGINT", "SIGTERM", "SIGHUP")
                if fatal and signal.getsignal(number) not in (signal.SIG_IGN, None):
                    old = signal.signal(number, lambda n, _: caught.append(signal.Signals(n).name))
                    restore.callback(signal.signal, number, old)
        yield caught


def _raise_if(caught: list[str]) -> None:
    if caught:
        raise JobError(f"Interrupted by {'Ctrl-C' if caught[0] == 'SIGINT' else caught[0]}.")


def _show(status: str) -> None:
    """Rewrite the status line, if there is a terminal to show it."""
    with contextlib.suppress(OSError):  # a closed terminal must not cost the recording
        if sys.stderr.isatty():
            print(f"\r{status}\x1b[K", end="", file=sys.stderr, flush=True)


# ---- The emulator ----


def can_emulate() -> bool:
    """Whether the image can be built and run on this computer."""
    return bool(shutil.which(COMPILER) and importlib.util.find_spec("unicorn"))


def serve(image: Path, rig: Rig) -> None:
    """Run the emulator in real time on a pseudo-terminal, whose path is printed, until Ctrl-C."""
    due = _emulate(image, rig)
    from tinydpc.aeroshield import emulator

    with _caught_signals() as caught:
        emulator.serve(due, until=lambda: bool(caught))


def _emulate(image: Path, rig: Rig | None) -> "Due":
    if rig is None:
        raise ValueError("the emulator needs a rig")
    try:
        from tinydpc.aeroshield.emulator import Due
    except ImportError as error:
        message = "The emulator needs Unicorn: pip install unicorn. Or use --port sim."
        raise InputError(message) from error
    return Due(image.read_bytes(), Shield(rig))


if __name__ == "__main__":
    from tinydpc.cli import main_of

    main_of("flash")
