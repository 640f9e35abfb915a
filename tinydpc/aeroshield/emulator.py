"""A virtual Arduino Due: the real image in Unicorn, with its own time, behind a serial port.

Unicorn does not count cycles, but it can stop after so many instructions. Time therefore moves
by a fixed amount for each full slice of instructions, and jumps ahead while the firmware waits.
Slices are coarse, which is enough to see a missed deadline or a hang. In one period out of
TIMED_EVERY they are fine, and the cycle counter runs.
"""

import contextlib
import math
import os
import struct
import time
from collections.abc import Callable
from typing import Any

import serial
import unicorn
from unicorn import arm_const

from tinydpc.aeroshield.peripherals import BYTE_RATE, MCK, Chip, Shield, rejection, require
from tinydpc.aeroshield.protocol import BAUD, PERIOD

FLASH, FLASH_SIZE = 0x00080000, 512 * 1024
RAM, RAM_SIZE = 0x20070000, 96 * 1024
BUSES = ((0x40000000, 0x100000), (0xE0000000, 0x10000))
RESET_WATCHDOG, RESET_SOFTWARE, RESET_PIN = 2, 3, 4  # RSTTYP
HARD_FAULT = 3  # its place in the vector table
BAD_ACCESSES = (
    unicorn.UC_ERR_READ_UNMAPPED,
    unicorn.UC_ERR_WRITE_UNMAPPED,
    unicorn.UC_ERR_WRITE_PROT,
)

CYCLES_PER_INSTRUCTION = 2.0  # of both exported kernels by ARM's timings, without wait states
COARSE_SLICE, FINE_SLICE = 20_000, 40  # instructions
TIMED_EVERY = 100
RESET_ON_OPEN = 0.205  # seconds for which the USB bridge holds the chip in reset


class Due:
    """The processor and its memory. `now` is the emulated time in seconds.

    Until `watch_ram` seconds have passed, reading a byte of RAM that was never written fails
    the run. That check is slow; afterwards such a byte merely holds garbage.
    """

    CHIP = Chip

    def __init__(self, image: bytes, shield: Shield, watch_ram: float = 0.3) -> None:
        require(8 <= len(image) <= FLASH_SIZE, "the image is empty or larger than the flash")
        self.shield = shield
        self.now = 0.0
        self.timing = False
        self.cpu = unicorn.Uc(unicorn.UC_ARCH_ARM, unicorn.UC_MODE_THUMB)
        self.cpu.ctl_set_cpu_model(arm_const.UC_CPU_ARM_CORTEX_M3)
        self.cpu.mem_map(FLASH, FLASH_SIZE, unicorn.UC_PROT_READ | unicorn.UC_PROT_EXEC)
        self.cpu.mem_write(FLASH, image.ljust(FLASH_SIZE, b"\xff"))
        self.cpu.mem_map(RAM, RAM_SIZE)  # executable, for a network that is kept in RAM
        for base, size in BUSES:
            self.cpu.mmio_map(base, size, self._on_bus, base, self._on_bus, base)
        accesses = unicorn.UC_HOOK_MEM_READ | unicorn.UC_HOOK_MEM_WRITE
        self._watch = self.cpu.hook_add(accesses, self._on_ram, begin=RAM, end=RAM + RAM_SIZE)
        self._watch_until = watch_ram
        self._periods = 0
        self._failure: Exception | None = None  # final, since it strikes in mid-instruction
        self.reset(RESET_PIN)

    def reset(self, reset_type: int, hold: float = 0.0) -> None:
        """Reset the whole chip, and start it `hold` seconds from now."""
        self.chip = self.CHIP(self, reset_type)
        self.cpu.mem_write(RAM, b"\xa5" * RAM_SIZE)
        self._written = bytearray(RAM_SIZE)
        stack, self._pc = struct.unpack("<II", self.cpu.mem_read(FLASH, 8))
        require(RAM < stack <= RAM + RAM_SIZE and self._pc & 1, "the vector table is not valid")
        self.cpu.reg_write(arm_const.UC_ARM_REG_SP, stack)
        self._asleep_until = self.now + hold

    def run(self, seconds: float) -> None:
        """Let this much time pass, or a little more if the firmware is busy at its end."""
        end = self.now + seconds
        while self.now < end and not self._failure:
            asked, due = self.chip.reg["RSTC"]["CR"], self.chip.watchdog_due()
            if asked or self.now >= due:
                self.reset(RESET_SOFTWARE if asked else RESET_WATCHDOG)
            elif self.now < self._asleep_until:
                self.now = min(self._asleep_until, due, end)
            else:
                self._execute()
        if self._failure:
            raise self._failure
        self.chip.move_bytes()
        if self.now > self._watch_until:
            self.cpu.hook_del(self._watch)
            self._watch_until = math.inf

    def _execute(self) -> None:
        count = FINE_SLICE if self.timing else COARSE_SLICE
        try:
            self.cpu.emu_start(self._pc | 1, 0, count=count)
        except unicorn.UcError as error:
            if error.errno in BAD_ACCESSES:
                place = self.cpu.reg_read(arm_const.UC_ARM_REG_PC)
                self._fail(rejection(f"the code at {place:#x} uses an unknown address"))
            # Address 0, where VTOR points after a reset, mirrors the flash.
            table = self.chip.reg["SCB"]["VTOR"] or FLASH
            (self._pc,) = struct.unpack("<I", self.cpu.mem_read(table + 4 * HARD_FAULT, 4))
            self.now += 12 / MCK  # entering an exception
            return
        self._pc = self.cpu.reg_read(arm_const.UC_ARM_REG_PC)
        if self.now >= self._asleep_until:
            self.now += count * CYCLES_PER_INSTRUCTION / self.chip.mck
        else:
            self._periods += 1
            self.timing = self._periods % TIMED_EVERY == 0

    def sleep_until(self, time: float) -> None:
        self._asleep_until = time
        self.cpu.emu_stop()

    def _fail(self, error: Exception) -> None:
        """Keep an exception for `run` to raise, since it cannot pass through Unicorn."""
        self._failure = self._failure or error
        self.cpu.emu_stop()

    def _on_bus(self, _cpu: Any, offset: int, size: int, *rest: int) -> int:
        """`rest` is the bus's base for a read, and the value and the base for a write."""
        try:
            block, name = self.chip.find(rest[-1] + offset, size)
            if len(rest) == 1:
                return self.chip.read(block, name)
            self.chip.write(block, name, rest[0])
        except Exception as error:
            self._fail(error)
        return 0

    def _on_ram(self, _cpu: Any, access: int, address: int, size: int, *_: Any) -> None:
        place = slice(address - RAM, address - RAM + size)
        if access == unicorn.UC_MEM_WRITE:
            self._written[place] = b"\1" * size
        elif not any(self._written[place]):
            self._fail(rejection(f"uninitialised RAM is read at {address:#010x}"))


class EmulatedPort(serial.SerialBase):
    """A pyserial port to a Due whose time passes only while the host waits in `read`.

    A run is therefore repeatable, and as fast as the computer allows.
    """

    def __init__(self, due: Due) -> None:
        super().__init__(baudrate=BAUD, timeout=PERIOD)
        self.due = due
        due.reset(RESET_PIN, hold=RESET_ON_OPEN)

    def write(self, data: Any) -> int:
        self.due.chip.incoming += data
        return len(data)

    def read(self, size: int = 1) -> bytes:
        self.due.run(PERIOD)
        waiting = self.due.chip.outgoing
        data = bytes(waiting[:size])
        del waiting[:size]
        return data

    def serve(self, until: Callable[[], bool]) -> None:
        """Run in real time, behind a pseudo-terminal whose path is printed."""
        import tty  # not on Windows, where the rest of this file works

        ours, theirs = os.openpty()
        with os.fdopen(ours), os.fdopen(theirs):
            tty.setraw(theirs)
            os.set_blocking(ours, False)
            print(f"The emulated Due is on {os.ttyname(theirs)} until Ctrl-C.", flush=True)
            deadline = time.monotonic()
            while not until():
                with contextlib.suppress(BlockingIOError):
                    self.write(os.read(ours, int(PERIOD * BYTE_RATE)))
                with contextlib.suppress(BlockingIOError):  # with nobody reading, output is lost
                    os.write(ours, self.read(4096))
                # Time lost to a busy computer is not made up: the host would seem silent in it.
                deadline = max(deadline + PERIOD, time.monotonic())
                time.sleep(max(deadline - time.monotonic(), 0.0))
