"""The emulated AeroShield: what lies between the Due's pins and a simulated rig."""

import math
from dataclasses import dataclass
from typing import Protocol

from tinydpc.arrays import Array
from tinydpc.errors import JobError

MAX_VOLTS = 3.7
FULL_TURN = 4096


class Rig(Protocol):
    """The simulated arm. It starts hanging still, at an angle of zero."""

    def advance(self, volts: float, seconds: float, /) -> None:
        """Let time pass at this RMS voltage, 3.7 sqrt(duty)."""

    def measure(self) -> Array:
        """The angle that the sensor sees now, (1, 1), in rad, before it is quantised."""


@dataclass
class Shield:
    """Outlives a reset of the Due, as the real one does. Change a field to inject a fault."""

    rig: Rig
    mounting: int = 3900  # the reading of the hanging arm; the sensor wraps 0.3 rad above it
    potentiometer: float = 0.5  # 0 to 1
    has_magnet: bool = True
    has_sensor: bool = True
    sda_held: float = 0  # clock pulses that the sensor needs before it lets go of SDA
    duty: float = 0.0  # of the motor pin, 0 to 1
    time: float = 0.0  # how far the rig has been advanced, in seconds

    def advance_to(self, now: float) -> None:
        if now > self.time:
            self.rig.advance(MAX_VOLTS * math.sqrt(self.duty), now - self.time)
            self.time = now

    def drive(self, duty: float, now: float) -> None:
        if duty != self.duty:
            self.advance_to(now)
            self.duty = duty

    def sensor_bytes(self, address: int, now: float) -> bytes:
        """The AS5600's STATUS or RAW ANGLE register. Bits without a meaning are set."""
        if address == 0x0B:
            return bytes([0x67 if self.has_magnet else 0x57])
        if address != 0x0C:
            return b""
        self.advance_to(now)
        angle = self.rig.measure().item()
        if not math.isfinite(angle):
            raise JobError("The simulated rig diverged. Check the model's parameters.")
        counts = self.mounting + round(angle * FULL_TURN / math.tau)
        return (0xF000 | counts % FULL_TURN).to_bytes(2, "big")
