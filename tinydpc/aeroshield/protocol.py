"""The host's end of the frames in firmware/protocol.h, and what each cause of a stop means."""

import struct
import zlib
from collections.abc import Iterable
from enum import IntEnum
from typing import NamedTuple

BAUD = 115200
PERIOD = 0.01  # seconds
MAX_VOLTS = 3.7  # at full duty
COMMAND_SYNC = 0xC5
REPORT_SYNC = 0xD5
COMMAND_VALUES = 8
HISTORY = 256  # samples that the board can send again
NO_SAMPLE = 0xFFFFFFFF  # asks for none again

_COMMAND = struct.Struct(f"<BBHI{COMMAND_VALUES}f")
_REPORT = struct.Struct("<BBBBHHIfffI")
_CRC = struct.Struct("<I")
REPORT_SIZE = _REPORT.size + _CRC.size


class Kind(IntEnum):
    HELLO = 0
    START_REFERENCE = 1
    START_INPUT = 2
    START_POTENTIOMETER = 3
    FEED = 4
    STOP = 5


class Phase(IntEnum):
    IDLE = 0
    ZEROING = 1
    CHECKING = 2
    SETTLING = 3
    RUNNING = 4
    STOPPED = 5


# Each cause of a stop, in the order of cause_t, with what the user is told.
EXPLANATIONS = {
    "NONE": "",
    "FINISHED": "",
    "HOST_STOP": "The board was told to stop. Check that no other program uses its port.",
    "HOST_SILENT": "The board heard nothing from this computer for 250 ms. "
    "Check the USB cable, and keep the computer awake and lightly loaded.",
    "STARVED": "The board ran out of reference: too few commands reach it intact. "
    "Try a shorter USB cable, away from the motor's leads.",
    "LATE": "A control step missed its 10 ms deadline. Export a smaller network.",
    "NO_SENSOR": "The angle sensor does not answer, or its bus is stuck. "
    "Seat the shield and the sensor's cable, then switch all power off and on.",
    "NO_MAGNET": "The angle sensor finds no magnet. Fix it on the shaft, close to the chip.",
    "JUMP": "The angle jumped by more than 22 degrees in one sample. "
    "Check the magnet, the sensor's cable, and that the sensor's DIR pin does not float.",
    "ANGLE_LIMIT": "The arm left its range of -60 to 150 degrees. "
    "Ask for a lower reference or voltage, or identify and train again for this rig.",
    "SWINGING": "The arm did not come to rest in 20 s. Steady it, let it hang, and try again.",
    "REVERSED": "The angle fell when the motor pushed. If the propeller blows the wrong way, "
    "swap the motor's leads; else check the sensor's DIR pin, or SENSOR_SIGN in firmware/arm.c.",
    "NO_THRUST": "The arm did not move at 1.5 V. "
    "Plug in the 12 V adapter, and check that the arm and the propeller turn freely.",
    "RESET": "The board was reset. Check its power, and that no other program opens its port.",
    "CPU_FAULT": "The board's processor faulted and restarted. Export and flash again.",
    "HANG": "The firmware hung and the watchdog restarted it. Export and flash again.",
    "FROZEN": "The angle stayed exactly the same while the motor's input moved far. Check "
    "that the arm is free, the magnet turns with it, and the sensor and the motor have power.",
}
CAUSES = list(EXPLANATIONS)
RESTARTS = ("RESET", "CPU_FAULT", "HANG")  # after these the board remembers nothing of the run


class Report(NamedTuple):
    """The fields of report_t between its sync byte and its checksum."""

    phase: int
    cause: int
    status: int
    sequence: int
    wanted: int
    hash: int
    r: float
    y: float
    u: float
    cycles: int


def command(
    kind: Kind, sequence: int = 0, number: int = NO_SAMPLE, values: Iterable[float] = ()
) -> bytes:
    """One command_t. Values that are not given are zero."""
    padded = [*values, *[0.0] * COMMAND_VALUES][:COMMAND_VALUES]
    body = _COMMAND.pack(COMMAND_SYNC, kind, sequence % 2**16, number, *padded)
    return body + _CRC.pack(zlib.crc32(body))


def parse(stream: bytes) -> tuple[list[Report], bytes]:
    """The intact reports in `stream`, and its tail, which may be the beginning of another."""
    reports: list[Report] = []
    start = 0
    while (start := stream.find(REPORT_SYNC, start)) >= 0:
        if start + REPORT_SIZE > len(stream):
            return reports, stream[start:]
        body = stream[start : start + _REPORT.size]
        if _CRC.unpack_from(stream, start + _REPORT.size)[0] == zlib.crc32(body):
            reports.append(Report(*_REPORT.unpack(body)[1:]))
            start += REPORT_SIZE
        else:
            start += 1
    return reports, b""


def unwrap(sequence: int, near: int) -> int:
    """The number closest to `near` whose low 16 bits are `sequence`."""
    return near + (sequence - near + 2**15) % 2**16 - 2**15
