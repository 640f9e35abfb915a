"""Finding and opening the serial port of a real board, with a cure for each way that fails."""

import errno

import serial
from serial.tools import list_ports

from tinydpc.aeroshield.protocol import BAUD, PERIOD
from tinydpc.errors import InputError

PROGRAMMING_PORT_IDS = ((0x2341, 0x003D), (0x2A03, 0x003D))

_BUSY = "is in use. Close the serial monitor or the other run that holds it."
_PROBLEMS: dict[int | None, str] = {
    errno.ENOENT: "does not exist. Plug in the Due's programming port, or try --port auto.",
    errno.EACCES: "may not be opened by this user. Join the group that owns it "
    "(on Debian: sudo usermod -aG dialout $USER), then log in again.",
    errno.EBUSY: _BUSY,
    errno.EAGAIN: _BUSY,  # another program holds the lock
}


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
        other = f"does not open as a serial port ({error}). Check its name, or try --port auto."
        raise InputError(f"The port {device} {_PROBLEMS.get(error.errno, other)}") from error
