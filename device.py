"""The link to the Arduino Due, real or emulated: flashing an image and running an experiment.

The board keeps the time and guards the motor. The host sends one command every period and
repeats it until the reports show its effect, so no single frame matters in either direction.
"""

import contextlib
import errno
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
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Literal, TypeAlias

import numpy as np
import serial
from serial.tools import list_ports

from tinydpc.aeroshield import protocol
from tinydpc.aeroshield.peripherals import Shield
from tinydpc.aeroshield.protocol import BAUD, CAUSES, PERIOD, Kind, Phase, Report
from tinydpc.aeroshield.toolchain import COMPILER, controller_hash
from tinydpc.aeroshield.toolchain import build_image as build_image
from tinydpc.arrays import Array
from tinydpc.control.rig import Rig
from tinydpc.errors import InputError, JobError
from tinydpc.logs.runs import Run

if TYPE_CHECKING:
    from tinydpc.aeroshield.emulator import EmulatedPort

Mode: TypeAlias = Literal["reference", "input", "potentiometer"]

# Waits are counted in exchanges, of one period each, so they hold in emulated time too.
HELLO_PATIENCE = 300  # opening the port resets the board
SILENCE_PATIENCE = 50
STOP_PATIENCE = 200
SELF_STOP = "The board stops the motor by itself within 250 ms."

FLASH_ATTEMPTS = 3
ERASE_SECONDS = 1.0  # the bridge takes 0.5 to 0.75 s to erase and reset the chip
BOOT_BIT_SECONDS = 0.2  # bossac may end while the chip is still writing that bit
BOSSAC_SECONDS = 300.0  # the whole flash takes about 2 minutes to write and read back

PROGRAMMING_PORT_IDS = ((0x2341, 0x003D), (0x2A03, 0x003D))


def find(port: str) -> str:
    """The device that `port` names. "auto" is the one Due that is plugged in."""
    if port != "auto":
        return port
    found = [p.device for p in list_ports.comports() if (p.vid, p.pid) in PROGRAMMING_PORT_IDS]
    if not found:
        raise InputError(
            "No Arduino Due was found. Plug in its programming port, the one nearer the power "
            "jack. A clone may have another USB ID: name its device with --port."
        )
    if len(found) > 1:
        raise InputError(f"Several Dues are plugged in: {', '.join(found)}. Name one with --port.")
    return found[0]


def connect(device: str, baud: int = BAUD) -> serial.Serial:
    """Open the port, which resets a Due. A read waits for one period."""
    try:
        return serial.Serial(device, baud, timeout=PERIOD, write_timeout=0.5, exclusive=True)
    except OSError as error:
        fault = f"does not open as a serial port ({error}). Check its name, or try --port auto."
        if error.errno == errno.ENOENT:
            fault = "does not exist. Plug in the Due's programming port, or try --port auto."
        elif error.errno == errno.EACCES:
            fault = "needs a permission. Join its group (on Debian: dialout), then log in again."
        elif error.errno in (errno.EBUSY, errno.EAGAIN):
            fault = "is in use. Close the serial monitor or the other run that holds it."
        raise InputError(f"The port {device} {fault}") from error


def flash(image: Path, port: str) -> None:
    """Erase the Due on `port` (a device, or "auto"), write `image`, and see that it starts."""
    if not image.is_file():
        raise InputError(f"The image {image} does not exist. Build it first.")
    device = find(port)
    command = [*_bossac(device), "-e", "-w", "-v", "-b", str(image.resolve())]
    for _ in range(FLASH_ATTEMPTS):
        try:
            _erase(device)
            subprocess.run(command, capture_output=True, timeout=BOSSAC_SECONDS, check=True)
            time.sleep(BOOT_BIT_SECONDS)
            with connect(device) as line:
                return _Link(line).greet(image)
        except (subprocess.CalledProcessError, subprocess.TimeoutExpired) as error:
            output = (error.stdout or b"") + (error.stderr or b"")
            fault = f"bossac did not finish: {output[-200:].decode(errors='replace').strip()}"
        except (JobError, OSError) as error:
            fault = str(error)
    raise JobError(
        f"Flashing {device} failed {FLASH_ATTEMPTS} times. {fault}\n"
        "Use the programming port, nearer the power jack. Hold ERASE for a second, press RESET, "
        "and try again; or put bossac 1.7.0, from the Arduino IDE, first on PATH."
    )


def _bossac(device: str) -> list[str]:
    """The program, with the options that changed in version 1.8.

    Since then -R resets the chip before its boot bit is written, which leaves it in the bootloader.
    """
    bossac = shutil.which("bossac")
    if bossac is None:
        raise InputError("bossac is not on PATH. Install it (Debian and Ubuntu: bossa-cli).")
    usage = subprocess.run([bossac, "--help"], capture_output=True).stdout
    if re.search(rb"Version v?1\.[0-7]\b", usage):
        name = os.path.realpath(device) if device.startswith("/") else device
        return [bossac, f"--port={name.removeprefix('/dev/')}", "-U", "false", "-R"]
    return [bossac, f"--port={device}", "--usb-port=0"]


def _erase(device: str) -> None:
    """A change of DTR at 1200 baud makes the USB bridge erase the chip and start its bootloader."""
    with connect(device, baud=1200) as line:
        with contextlib.suppress(OSError):  # a pseudo-terminal has no DTR
            line.dtr = False
        time.sleep(ERASE_SECONDS)
        line.baudrate = BAUD  # or the next open would erase again


def record(
    line: serial.SerialBase, image: Path, samples: Array, mode: Mode, span: Sequence[float] = (0, 1)
) -> Run:
    """Run one experiment on a board that must hold the controller of `image`.

    `samples` has one entry a period: references in rad, or volts in "input" mode. In
    "potentiometer" mode only its length counts, and the knob covers `span`, in rad.

    Raises InputError or JobError up to the first sample. After it, returns what it has. r, y and u
    are exactly the float32 values of dpc_step, before the duty is truncated to 8 bits.
    """
    with np.errstate(over="ignore"):
        usable = np.isfinite(np.append(samples, span).astype(np.float32)).all()
    if np.ndim(samples) != 1 or len(samples) == 0 or not usable:
        raise InputError("An experiment needs a list of one or more samples, all finite numbers.")
    if mode != "input" and not controller_hash(image):
        raise InputError("The recording image has no controller, so it cannot close the loop.")
    stopped = None
    with _caught_signals() as caught:
        run = _Experiment(link := _Link(line, caught), samples, mode)
        try:
            link.greet(image)
            run.follow(span)
        except JobError as error:
            stopped = str(error)
        except OSError as error:
            stopped = f"The port failed ({error}). Check the USB cable. {SELF_STOP}"
        finally:
            run.stop()
            _show("")
    if stopped and run.taken == 0:
        raise JobError(stopped)
    r, y, u, status = np.hsplit(run.table[: run.taken], 4)
    flags = np.nan_to_num(status[:, 0]).astype(np.uint8)
    return Run(r, y, u, np.empty((run.taken, 0)), flags, run.cycles or None, stopped)


class _Link:
    """Frames over a serial port. `caught` holds the names of signals that have arrived."""

    def __init__(self, line: serial.SerialBase, caught: Sequence[str] = ()) -> None:
        self.line, self.caught = line, caught
        self.tail = b""
        self.silence = 0  # exchanges since the last report

    def exchange(self, command: bytes) -> list[Report]:
        """Send one command, and listen for one period."""
        self.line.write(command)
        reports, self.tail = protocol.parse(self.tail + self.line.read(4096))
        self.silence = 0 if reports else self.silence + 1
        return reports

    def check_signals(self) -> None:
        if self.caught:
            raise JobError(f"Interrupted by {self.caught[0].replace('SIGINT', 'Ctrl-C')}.")

    def greet(self, image: Path) -> None:
        """Bring the board to IDLE. Raises JobError unless it holds the image's controller."""
        token = secrets.randbits(16)  # tells the answer from old reports still on their way
        for _ in range(HELLO_PATIENCE):
            self.check_signals()
            for report in self.exchange(protocol.command(Kind.HELLO, token)):
                if report.phase == Phase.IDLE and report.sequence == token:
                    if report.hash == controller_hash(image):
                        return
                    held = f"controller {report.hash:08x}" if report.hash else "the recording image"
                    raise JobError(f"The board holds {held}, not {image.name}. Flash it.")
        raise JobError(
            "The board does not answer. Flash it first, and use its programming port, the one "
            "nearer the power jack. If it was just flashed, press RESET."
        )


class _Experiment:
    """The host's side of a run, known from reports that may come twice, late or not at all."""

    def __init__(self, link: _Link, samples: Array, mode: Mode) -> None:
        self.link, self.samples, self.mode = link, samples, mode
        self.table = np.full((len(samples), 4), np.nan)  # r, y, u, status
        self.taken = 0  # samples that the board has taken
        self.wanted = 0  # the first value that the board lacks
        self.cycles = 0  # of the slowest step that was timed
        self.missing: deque[int] = deque()
        self.phase: int = Phase.IDLE
        self.cause = "NONE"

    def follow(self, span: Sequence[float]) -> None:
        """Start the run and feed it until it ends. Raises JobError if it ends early."""
        kind, exchanges = Kind[f"START_{self.mode.upper()}"], 0
        command = protocol.command(kind, number=len(self.samples), values=span)
        while self.phase != Phase.STOPPED:
            self.link.check_signals()
            unstarted = self.phase == Phase.IDLE and exchanges > HELLO_PATIENCE
            if self.link.silence >= SILENCE_PATIENCE or unstarted:
                raise JobError(f"The board stopped answering. Check cable and power. {SELF_STOP}")
            if self.phase != Phase.IDLE:  # beyond the end, the last level is held
                coming = self.wanted + np.arange(protocol.COMMAND_VALUES)
                values = self.samples.take(coming, mode="clip").tolist()
                command = protocol.command(Kind.FEED, self.wanted, self._next_missing(), values)
            for report in self.link.exchange(command):
                if report.phase == Phase.IDLE and self.phase != Phase.IDLE:
                    raise JobError(protocol.EXPLANATIONS["HOST_STOP"])
                self._note(report)
            exchanges += 1
            if exchanges % 10 == 0:
                _show(self._describe())
        if self.cause != "FINISHED":
            raise JobError(protocol.EXPLANATIONS[self.cause])

    def stop(self) -> None:
        """Stop the motor if the line still works, and fetch the samples that are still missing."""
        with contextlib.suppress(OSError, JobError):
            for _ in range(STOP_PATIENCE):
                reports = self.link.exchange(protocol.command(Kind.STOP, 0, self._next_missing()))
                if self.phase == Phase.IDLE and reports:
                    return  # no run of ours was seen to start, so these are not its samples
                for report in reports:
                    self._note(report)
                done = self.phase == Phase.STOPPED and not self.missing
                if done or self.link.silence >= SILENCE_PATIENCE:
                    return

    def _note(self, report: Report) -> None:
        if report.phase > self.phase:
            self.phase, self.cause = report.phase, CAUSES[report.cause]
        if report.phase == Phase.IDLE or CAUSES[report.cause] in protocol.RESTARTS:
            return
        self.wanted = max(self.wanted, protocol.unwrap(report.wanted, self.wanted))
        k = min(protocol.unwrap(report.sequence, self.taken), len(self.table))
        self.missing.extend(range(self.taken, k))
        self.taken = max(self.taken, k)
        if report.phase == Phase.RUNNING and 0 <= k < len(self.table):
            r = report.r if self.mode != "input" else np.nan
            self.table[k] = r, report.y, report.u, report.status
            self.cycles = max(self.cycles, report.cycles)
            self.taken = max(self.taken, k + 1)

    def _next_missing(self) -> int:
        """A sample to ask for again. They take turns, as long as the board remembers them."""
        while self.missing:
            k = self.missing.popleft()
            if np.isnan(self.table[k, 1]) and self.taken - k <= protocol.HISTORY:
                self.missing.append(k)
                return k
        return protocol.NO_SAMPLE

    def _describe(self) -> str:
        if self.phase != Phase.RUNNING:
            return f"{Phase(self.phase).name.lower()}: keep clear of the arm and the propeller"
        r, y, u = self.table[self.taken - 1, :3]
        clock = f"{self.taken * PERIOD:.1f} of {len(self.table) * PERIOD:.1f} s"
        reference = f"r {r:6.3f} rad" if self.mode != "input" else "open loop"
        return f"{clock}   {reference}   y {y:6.3f} rad   u {u:5.2f} V   Ctrl-C stops"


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


def _show(status: str) -> None:
    """Rewrite the status line, if there is a terminal to show it."""
    with contextlib.suppress(OSError):  # a closed terminal must not cost the recording
        if sys.stderr.isatty():
            print(f"\r{status}\x1b[K", end="", file=sys.stderr, flush=True)


def can_emulate() -> bool:
    """Whether the image can be built and run on this computer."""
    return bool(shutil.which(COMPILER) and importlib.util.find_spec("unicorn"))


def serve(image: Path, rig: Rig) -> None:
    """Run the emulator in real time on a pseudo-terminal, whose path is printed, until Ctrl-C."""
    with _caught_signals() as caught:
        emulate(image, rig).serve(until=lambda: bool(caught))


def emulate(image: Path, rig: Rig) -> "EmulatedPort":
    """A port to an emulated Due that runs `image`, with `rig` behind its shield."""
    if not importlib.util.find_spec("unicorn"):
        raise InputError("The emulator needs Unicorn: pip install unicorn. Or use --port sim.")
    from tinydpc.aeroshield.emulator import Due, EmulatedPort

    return EmulatedPort(Due(image.read_bytes(), Shield(rig)))


if __name__ == "__main__":
    from tinydpc.cli import main_of

    main_of("flash")
