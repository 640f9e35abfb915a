"""The real Due image on a small pendulum, behind a cable that tests can tamper with."""

import functools
import math
import tempfile
from array import array
from dataclasses import replace
from enum import IntEnum
from pathlib import Path

import numpy as np
import pytest

from tinydpc import device
from tinydpc.aeroshield import protocol

if not device.can_emulate():
    pytest.skip("arm-none-eabi-gcc or unicorn is not installed", allow_module_level=True)

from strict_chip import FaultyShield, StrictDue  # noqa: E402

from tinydpc.aeroshield.emulator import EmulatedPort  # noqa: E402

CONTROLLER = Path(__file__).parent / "board" / "controller"
HASH = 0x1234ABCD
Cause = IntEnum("Cause", protocol.CAUSES, start=0)
COUNT = 2 * math.pi / 4096  # rad

# References at which the test controller misbehaves.
TRAP, HANG, TAKE_12_MS, TAKE_10_000_INSTRUCTIONS, RETURN_NAN, TAKE_8_MS = range(-1, -7, -1)
FLAG_WILD = -7

_scratch = tempfile.TemporaryDirectory()


@functools.cache
def image(controller=CONTROLLER):
    return device.build_image(controller, Path(_scratch.name))


def expected_inputs(r, y):
    """The test controller's law in float32, for references that are not negative."""
    r, y = np.float32(r), np.float32(y)
    ahead = np.pad(r, (0, 3), mode="edge")[3:]
    return np.float32(0.75) + ahead + np.cumsum(r - y, dtype=np.float32) / np.float32(512)


class Pendulum:
    """An AeroShield with its rotor's lag. It notes when the motor pin is high, and each reading."""

    def __init__(self, angle=0.0, thrust=27.75, damping=0.382, friction=0.384, sign=1):
        self.position, self.rate, self.rotor = angle, 0.0, 0.0
        self.thrust, self.damping, self.friction, self.sign = thrust, damping, friction, sign
        self.sensor_error = 0.0
        self.readings, self.read_at = array("d"), array("d")
        self.time, self.first_on, self.last_on, self.most_volts = 0.0, None, None, 0.0

    def advance(self, volts, seconds):
        if volts > 0:
            self.first_on = self.time if self.first_on is None else self.first_on
            self.last_on = self.time + seconds
            self.most_volts = max(self.most_volts, volts)
        self.time += seconds
        steps = math.ceil(seconds / 0.005)
        for h in [seconds / steps] * steps:
            self.rotor = max(self.rotor + h * 4.672 * (volts**2 - 0.233 - self.rotor**2), 0.0)
            drag = self.damping * self.rate + self.friction * math.tanh(self.rate / 0.05)
            self.rate += h * (self.thrust * self.rotor**2 - 87.54 * math.sin(self.position) - drag)
            self.position += h * self.rate

    def measure(self):
        self.readings.append(self.sign * self.position + self.sensor_error)
        self.read_at.append(self.time)
        return np.array([[self.readings[-1]]])


class Bench(EmulatedPort):
    """`to_board` and `to_host` filter the bytes. `at_sample[k]` is called when k is reported."""

    def __init__(self, rig=None, binary=None, **options):
        self.rig = rig or Pendulum()
        self.shield = FaultyShield(self.rig)
        super().__init__(StrictDue(binary or image().read_bytes(), self.shield, **options))
        self.to_board = self.to_host = lambda data: data
        self.at_sample, self.injected_at = {}, None
        self._give_up = math.inf
        self.report, self._tail = None, b""  # the board's last report, before any tampering

    def write(self, data):
        return super().write(self.to_board(data))

    def read(self, size=1):
        assert self.due.now < self._give_up, "the run does not end"
        data = super().read(size)
        reports, self._tail = protocol.parse(self._tail + data)
        for self.report in reports:
            if (
                self.report.phase == protocol.Phase.RUNNING
                and self.report.sequence in self.at_sample
            ):
                self.injected_at = self.due.now
                self.at_sample.pop(self.report.sequence)(self)
        return self.to_host(data)

    def record(self, samples, mode="reference", controller=CONTROLLER, **options):
        """The run, with r, y and u as vectors."""
        samples = np.asarray(samples, float)
        self._give_up = self.due.now + 60 + len(samples) / 100
        run = device.record(self, image(controller), samples, mode, **options)
        return replace(run, r=run.r[:, 0], y=run.y[:, 0], u=run.u[:, 0])

    def send_for(self, seconds, command=b""):
        """Repeat a command every period, past any filter. Returns the board's last report."""
        self.to_board = self.to_host = lambda data: data
        for _ in range(round(seconds / 0.01)):
            self.write(command)
            self.read(4096)
        self.shield.advance_to(self.due.now)
        return self.report
