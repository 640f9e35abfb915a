"""A double of the Due's USB bridge and SAM-BA bootloader, on a pseudo-terminal."""

import binascii
import os
import select
import termios
import threading
import tty

import unicorn
from unicorn import arm_const
from virtual_board import Bench

FLASH, FLASH_SIZE, BANK, PAGE = 0x80000, 0x80000, 0x40000, 256
FLASH_CONTROLLERS = (0x400E0A00, 0x400E0C00)
# CPUID, the place where other chips have their ID, and CHIPID's CIDR and EXID.
FIXED_WORDS = {0xE000ED00: 0x412FC230, 0x400E0740: 0, 0x400E0940: 0x285E0A60, 0x400E0944: 0}
RESET_CONTROL = 0x400E1A00
RETURN = 0x100  # where a routine that bossac runs comes back to
BOOT_BIT_SECONDS = 0.1  # for which setting a GPNVM bit keeps the flash controller busy
SOH, EOT, ACK = b"\x01", b"\x04", b"\x06"


class Bootloader:
    """It answers only after the port has been at 1200 baud. `flash` holds what was programmed.

    A reset starts that program if the boot bit is set, and loses the bit if it is still being
    written. In each of the first `bad_writes` uploads one bit does not stick. A chip with a `kept`
    program goes on running it, whatever is uploaded.
    """

    def __init__(self, bad_writes=0, kept=None):
        self.flash = bytearray(b"\x55" * FLASH_SIZE)  # some earlier program
        self.bad_writes, self.kept, self.touches, self.gpnvm = bad_writes, kept, 0, 0b010
        self.program, self._listening, self._command = None, False, b""
        self._bits_under_way = 0
        self._latch, self._result = bytearray(b"\xff" * PAGE), 0
        self._looked = threading.Event()
        self._looked.set()
        self._cpu = unicorn.Uc(unicorn.UC_ARCH_ARM, unicorn.UC_MODE_THUMB)
        self._cpu.mem_map(0, 0x1000)
        self._cpu.mem_map(0x20000000, 0x10000)
        self._cpu.mmio_map(FLASH, FLASH_SIZE, self._read_flash, None, self._write_latch, None)
        self._ours, self._theirs = os.openpty()
        tty.setraw(self._theirs)
        self.port = os.ttyname(self._theirs)
        self._closing = False
        self._thread = threading.Thread(target=self._serve)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._closing = True
        self._thread.join()
        self.left_at_1200 = termios.tcgetattr(self._theirs)[4] == termios.B1200
        os.close(self._ours)
        os.close(self._theirs)

    # A pseudo-terminal has no DTR, and real time would make a test depend on the computer's load.
    # So both are sent down the line, as commands of our own, and arrive in their proper order.

    def raise_dtr(self):
        os.write(self._theirs, b"!#")

    def wait(self, seconds):
        if seconds >= BOOT_BIT_SECONDS:
            os.write(self._theirs, b".#")

    def notice_touch(self):
        """While the host waits to have the chip erased: let the double look at the baud rate."""
        self._looked.clear()
        self._looked.wait(10)

    def _reset(self):
        self._bits_under_way, self._listening = 0, False
        if self.gpnvm & 0b010 or self.kept:
            self.program = Bench(binary=self.kept or bytes(self.flash))

    def _finish_writing(self):
        self.gpnvm |= self._bits_under_way
        self._bits_under_way = 0

    def _read_flash(self, _cpu, offset, size, _data):
        return int.from_bytes(self.flash[offset : offset + size], "little")

    def _write_latch(self, _cpu, offset, size, value, _data):
        self._latch[offset % PAGE : offset % PAGE + size] = value.to_bytes(size, "little")

    def _take(self, count):
        data = b""
        while len(data) < count:
            if not self._looked.is_set() and termios.tcgetattr(self._theirs)[4] == termios.B1200:
                self.touches += 1
                self.flash[:], self.gpnvm = b"\xff" * FLASH_SIZE, 0
                self.program, self._listening, self._command = None, True, b""
                self._looked.set()
            if select.select([self._ours], [], [], 0.005)[0]:
                data += os.read(self._ours, count - len(data))
            elif self._closing:
                raise EOFError
        return data

    def _serve(self):
        try:
            while True:
                byte = self._take(1)
                if self.program:
                    self.program.write(byte)
                    if len(self.program.due.chip.incoming) >= 44:  # a command a period
                        os.write(self._ours, self.program.read(4096))
                elif self._listening and byte == b"#":
                    command, self._command = self._command, b""
                    self._obey(command.decode())
                else:
                    self._command += byte.strip(b"\x80")
        except EOFError:
            pass

    def _obey(self, command):
        letter, numbers = command[:1], [int(n, 16) for n in command[1:].split(",") if n]
        greetings = {"": b"\n\r>", "N": b"\n\r", "V": b"v1.1 Dec 15 2010 19:25:04\n\r"}
        if letter in greetings:
            os.write(self._ours, greetings[letter])
        elif letter == "!":
            self._reset()
        elif letter == ".":
            self._finish_writing()
        elif letter in "wo":
            os.write(self._ours, self._load(numbers[0], 4 if letter == "w" else 1))
        elif letter == "W":
            self._store(*numbers)
        elif letter == "S":
            self._cpu.mem_write(numbers[0], self._download()[: numbers[1]])
        elif letter == "R":
            self._upload(self._load(*numbers))
        elif letter == "G":
            stack, entry = (int.from_bytes(self._load(numbers[0] + i, 4), "little") for i in (0, 4))
            self._cpu.reg_write(arm_const.UC_ARM_REG_SP, stack)
            self._cpu.reg_write(arm_const.UC_ARM_REG_LR, RETURN | 1)
            self._cpu.emu_start(entry | 1, RETURN, count=10_000)

    def _load(self, address, count):
        if address in FIXED_WORDS:
            return FIXED_WORDS[address].to_bytes(4, "little")
        if address - 0x8 in FLASH_CONTROLLERS:  # FSR: ready, as if polled until it is
            self._finish_writing()
            return (1).to_bytes(4, "little")
        if address - 0xC in FLASH_CONTROLLERS:  # FRR
            return self._result.to_bytes(4, "little")
        if FLASH <= address < FLASH + FLASH_SIZE:
            return bytes(self.flash[address - FLASH :][:count])
        return bytes(self._cpu.mem_read(address, count))

    def _store(self, address, value):
        if address - 0x4 in FLASH_CONTROLLERS:  # FCR
            bank = FLASH_CONTROLLERS.index(address - 0x4) * BANK
            self._flash_command(bank, value & 0xFF, value >> 8 & 0xFFFF)
        elif address == RESET_CONTROL:
            self._reset()
        elif address not in FLASH_CONTROLLERS:  # FMR
            self._cpu.mem_write(address, value.to_bytes(4, "little"))

    def _flash_command(self, bank, code, argument):
        self._result = self.gpnvm if code == 0x0D else 0
        if code == 0x05:
            self.flash[bank : bank + BANK] = b"\xff" * BANK
        elif code == 0x0B:
            self._bits_under_way = 1 << argument
        elif code in (0x01, 0x03):
            start = bank + argument * PAGE
            self.flash[start : start + PAGE] = self._latch
            if start == 3 * PAGE and self.touches <= self.bad_writes:
                self.flash[start] ^= 1

    def _download(self):
        """XMODEM with CRC, receiving."""
        os.write(self._ours, b"C")
        data = b""
        while self._take(1) == SOH:
            data += self._take(132)[2:130]
            os.write(self._ours, ACK)
        os.write(self._ours, ACK)
        return data

    def _upload(self, data):
        """XMODEM with CRC, sending."""
        for number, start in enumerate(range(0, len(data), 128), 1):
            self._take(1)  # "C", then ACK
            block = data[start : start + 128].ljust(128, b"\0")
            crc = binascii.crc_hqx(block, 0).to_bytes(2, "big")
            os.write(self._ours, SOH + bytes([number % 256, ~number % 256]) + block + crc)
        self._take(1)
        os.write(self._ours, EOT)
        self._take(1)
