"""Strict models of the shield and the SAM3X8E's peripherals, as far as the firmware uses them.

Whatever a real chip would get wrong in silence fails the run here, and so does whatever is not
modelled. Bits are written as numbers, apart from firmware/sam3x.h, so that a slip in one
shows against the other. Times are in seconds.
"""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from tinydpc.aeroshield.protocol import BAUD, MAX_VOLTS
from tinydpc.control.rig import Rig
from tinydpc.errors import JobError

if TYPE_CHECKING:
    from tinydpc.aeroshield.emulator import Due

FULL_TURN = 4096  # counts of the angle sensor, and of the potentiometer
MCK = 84e6
SLOW_CLOCK = 32768.0
BYTE_RATE = BAUD / 10
BRIDGE_BAUD = 2e6 / round(2e6 / BAUD)  # the nearest that the USB bridge can make
URXD, UTXD, TWD0, TWCK0, AD4 = (1 << pin for pin in (8, 9, 17, 18, 22))  # on port A
MOTOR_SUPPLY, TIOA6 = 1 << 23, 1 << 25  # on port C


def rejection(what: str) -> JobError:
    return JobError(f"The emulated Due rejects this firmware: {what}.")


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise rejection(otherwise)


@dataclass
class Shield:
    """Outlives a reset of the Due, as the real one does. Change a field to inject a fault."""

    rig: Rig  # the arm, which starts hanging still; its input is the RMS voltage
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


class Peripheral:
    """A block of registers. Unless a subclass says otherwise, each keeps what was written."""

    ID: ClassVar[int | None] = None  # its bit in the clock controller, if it needs one
    BASE: ClassVar[int]
    OFFSETS: ClassVar[dict[str, int]]
    AFTER_RESET: ClassVar[dict[str, int]] = {}  # the other registers start at zero
    SETS: ClassVar[dict[str, str]] = {}  # registers that set bits of a status word
    CLEARS: ClassVar[dict[str, str]] = {}

    def __init__(self, chip: "Chip") -> None:
        self.chip, self.core, self.shield = chip, chip.core, chip.shield
        self.reg = defaultdict(int, self.AFTER_RESET)

    def read(self, name: str) -> int:
        return self.reg[name]

    def write(self, name: str, value: int) -> None:
        if name in self.SETS:
            self.reg[self.SETS[name]] |= value
        elif name in self.CLEARS:
            self.reg[self.CLEARS[name]] &= ~value
        else:
            self.reg[name] = value


class Clocks(Peripheral):
    """The power management controller, with the wait states of the flash and of the bus matrix."""

    BASE = 0x400E0400
    OFFSETS = {"SCFG0": 0x40, "SCFG1": 0x44, "PCER0": 0x210, "MOR": 0x220, "PLLAR": 0x228}
    OFFSETS |= {"MCKR": 0x230, "SR": 0x268, "PCER1": 0x300, "EEFC0_FMR": 0x600, "EEFC1_FMR": 0x800}
    AFTER_RESET = {"MOR": 0x8, "MCKR": 0x1}
    SETS = {"PCER0": "PCSR0", "PCER1": "PCSR1"}  # one bit for each peripheral ID
    mck, settling = 4e6, False

    def read(self, name: str) -> int:
        if name != "SR":
            return self.reg[name]
        self.settling = False
        crystal, locked = self.reg["MOR"] & 1, self.reg["PLLAR"] != 0
        return crystal | locked << 1 | 1 << 3 | 1 << 16

    def write(self, name: str, value: int) -> None:
        require(not self.settling, "a clock is changed before the last change has settled")
        require(name != "MOR" or value >> 16 & 0xFF == 0x37, "CKGR_MOR lacks its key")
        require(name != "PLLAR" or value >> 29 & 1, "CKGR_PLLAR lacks bit 29")
        if name == "MCKR":
            change = value ^ self.reg[name]
            require(not (change & 0x3 and change & 0x70), "clock source and prescaler move at once")
        super().write(name, value)
        self.settling = name in ("MOR", "PLLAR", "MCKR")

        main = 12e6 if self.reg["MOR"] & 0x01000001 == 0x01000001 else 4e6
        pll = main * ((self.reg["PLLAR"] >> 16 & 0x7FF) + 1) / max(self.reg["PLLAR"] & 0xFF, 1)
        source = (SLOW_CLOCK, main, pll, math.inf)[self.reg["MCKR"] & 3]
        self.mck = source / 2 ** (self.reg["MCKR"] >> 4 & 7)
        require(self.mck <= MCK, "the core is overclocked")
        waits = min(self.reg[bank] >> 8 & 0xF for bank in ("EEFC0_FMR", "EEFC1_FMR"))
        require(self.mck <= 19.5e6 * (waits + 1), "the flash has too few wait states")


class Resets(Peripheral):
    """The reset controller and the watchdog."""

    BASE = 0x400E1A00
    OFFSETS = {"RSTC_CR": 0x00, "RSTC_SR": 0x04, "WDT_CR": 0x50, "WDT_MR": 0x54}
    AFTER_RESET = {"WDT_MR": 0x3FFF2FFF}
    locked, fed_at = False, 0.0

    def due(self) -> float:
        """When the watchdog will reset the chip, unless it is fed."""
        return self.fed_at + (self.reg["WDT_MR"] & 0xFFF) * 128 / SLOW_CLOCK

    def write(self, name: str, value: int) -> None:
        if name == "RSTC_CR":
            require(value & 0xFF000005 == 0xA5000005, "a reset lacks its key or spares peripherals")
            self.core.sleep_until(math.inf)
        elif name == "WDT_MR":
            require(not self.locked, "WDT_MR takes one write only")
            require(value & 0xF000 == 0x2000, "the watchdog would not reset the whole chip")
            require(value >> 16 & 0xFFF >= value & 0xFFF, "an early feed would be an error")
            self.locked = True
        else:
            require(name == "WDT_CR" and value == 0xA5000001, "the watchdog's key is wrong")
        self.reg[name], self.fed_at = value, self.core.now


class CoreTimers(Peripheral):
    """SysTick and the cycle counter, with the vector table's address."""

    BASE = 0xE0000000
    OFFSETS = {"DWT_CTRL": 0x1000, "CYCCNT": 0x1004, "CSR": 0xE010, "RVR": 0xE014, "CVR": 0xE018}
    OFFSETS |= {"VTOR": 0xED08, "DEMCR": 0xEDFC}
    tick, period, polled = math.inf, math.inf, False

    def read(self, name: str) -> int:
        now = self.core.now
        if name == "CYCCNT":
            require(self.reg["DEMCR"] >> 24 & self.reg["DWT_CTRL"] & 1, "the cycle counter is off")
            if self.core.timing:  # otherwise it stands still, rather than give a coarse figure
                self.reg[name] = round(now * MCK) % 2**32
        elif name == "CSR" and now >= self.tick:
            self.tick += self.period * (1 + (now - self.tick) // self.period)
            self.polled = False
            return self.reg[name] | 1 << 16
        elif name == "CSR":
            if self.polled:  # a second look in one period: the firmware is waiting
                self.core.sleep_until(self.tick)
            self.polled = True
        return self.reg[name]

    def write(self, name: str, value: int) -> None:
        self.reg[name] = value
        if name == "CSR":
            require(value == 0b101, "SysTick is modelled only as polled, on the core's clock")
            self.period = (self.reg["RVR"] % 2**24 + 1) / self.chip.clocks.mck
            self.tick = self.core.now + self.period


class Port(Peripheral):
    """A parallel port. Most of its registers set or clear bits of one status word."""

    OFFSETS = {"PER": 0x00, "PDR": 0x04, "OER": 0x10, "SODR": 0x30, "CODR": 0x34, "PDSR": 0x3C}
    OFFSETS |= {"MDER": 0x50, "PUDR": 0x60, "ABSR": 0x70}
    SETS = {"PER": "PSR", "OER": "OSR", "SODR": "ODSR", "MDER": "MDSR", "PUDR": "PUSR"}
    CLEARS = {"PDR": "PSR", "CODR": "ODSR"}
    AFTER_RESET = {"PSR": 0xFFFFFFFF}

    def outputs(self) -> int:
        """The pins that the port itself drives."""
        return self.reg["PSR"] & self.reg["OSR"]


class PortA(Port):
    ID, BASE = 11, 0x400E0E00

    def routes(self, pins: int) -> bool:
        """Whether all these pins belong to peripheral A."""
        return not (self.reg["PSR"] | self.reg["ABSR"]) & pins

    def _low(self) -> int:
        return self.outputs() & ~self.reg["ODSR"] | (TWD0 if self.shield.sda_held else 0)

    def read(self, name: str) -> int:
        return ~self._low() & 0xFFFFFFFF if name == "PDSR" else self.reg[name]

    def write(self, name: str, value: int) -> None:
        was_low = self._low()
        super().write(name, value)
        pushed = self.outputs() & ~self.reg["MDSR"]
        require(not pushed & (TWD0 | TWCK0), "a line of the sensor's bus is not open-drain")
        if was_low & ~self._low() & TWCK0:
            self.shield.sda_held = max(self.shield.sda_held - 1, 0)


class PortC(Port):
    ID, BASE = 13, 0x400E1200

    def write(self, name: str, value: int) -> None:
        super().write(name, value)
        require(not self.outputs() & MOTOR_SUPPLY, "D7, the motor supply's enable, is driven")
        self.update_motor()

    def update_motor(self) -> None:
        if self.reg["PSR"] & TIOA6:  # if it is not an output, the shield pulls it down
            duty = float(bool(self.outputs() & self.reg["ODSR"] & TIOA6))
        else:
            require(self.reg["ABSR"] & TIOA6, "the motor pin is routed to the wrong peripheral")
            duty = self.chip.timer.duty
        self.shield.drive(duty, self.core.now)


class Timer(Peripheral):
    """TC6, as the mean of its 1 kHz waveform."""

    ID, BASE = 33, 0x40088000
    OFFSETS = {"CCR": 0x00, "CMR": 0x04, "RA": 0x14, "RC": 0x1C}
    duty, restarted = 0.0, True

    def write(self, name: str, value: int) -> None:
        self.reg[name] = value
        if name == "RA":
            require(self.restarted, "RA is changed under a running count, which can miss it")
            self.restarted = False
        if name == "CCR":
            require(value == 0b101, "the timer is modelled only as started by software")
            require(self.reg["CMR"] == 0x46C400, "the timer's waveform is not PWM")
            require(self.chip.clocks.mck / 2 == 1000 * self.reg["RC"], "the PWM is not at 1 kHz")
            require(self.reg["RA"] not in (0, self.reg["RC"]), "two timer events coincide")
            self.duty, self.restarted = min(self.reg["RA"] / self.reg["RC"], 1.0), True
            self.chip.port_c.update_motor()


class Twi(Peripheral):
    """TWI0 as a master that reads. THR is left out, so any write to the sensor fails the run."""

    ID, BASE = 22, 0x4008C000
    OFFSETS = {"CR": 0x00, "MMR": 0x04, "IADR": 0x0C, "CWGR": 0x10, "SR": 0x20, "RHR": 0x30}
    master = busy = False  # _start sets the rest of a transfer's state
    ready = math.inf  # when the byte under way, or the NACK, arrives

    def _start(self, single: bool) -> None:
        require(self.master and not self.busy, "the TWI is started while it is off or busy")
        require(self.chip.port_a.routes(TWD0 | TWCK0), "the sensor's pins are not routed")
        require(self.reg["MMR"] & 0xFFFF == 0x1100, "the TWI is modelled only reading a register")
        low, high, shift = self.reg["CWGR"].to_bytes(4, "little")[:3]
        self.bit = (((low + high) << shift) + 8) / self.chip.clocks.mck
        require(self.bit >= 1 / 400e3, "the sensor's bus is faster than 400 kHz")
        self.busy, self.stopping, self.last = True, single, single
        self.nack = not self.shield.has_sensor or self.reg["MMR"] >> 16 != 0x36
        bits = 10 if self.nack else 38  # address, register, address again, and the first byte
        self.ready = math.inf if self.shield.sda_held else self.core.now + bits * self.bit
        self.data = self.shield.sensor_bytes(self.reg["IADR"], self.core.now)

    def write(self, name: str, value: int) -> None:
        if name != "CR":
            self.reg[name] = value
        elif value & 0x80:  # SWRST
            self.reg.clear()
            self.master, self.busy, self.ready = False, False, math.inf
        elif value & 0x01:  # START
            self._start(single=bool(value & 0x02))
        elif value & 0x02:  # STOP
            require(self.core.now >= self.ready, "STOP must come while a byte waits in RHR")
            self.stopping = True
        else:
            self.master = value & 0x0C == 0x04  # MSEN without MSDIS

    def read(self, name: str) -> int:
        if name == "SR" and self.core.skips_polls and self.core.now < self.ready < math.inf:
            self.core.now = self.ready
        arrived = self.core.now >= self.ready
        if name == "SR" and arrived and self.nack:
            self.busy, self.ready = False, math.inf
            return 0x101  # NACK, TXCOMP
        if name == "SR":
            return arrived << 1 | (not self.busy)  # RXRDY, TXCOMP
        if name == "RHR" and arrived:
            require(self.data, "the sensor is read outside STATUS and RAW ANGLE")
            self.reg[name], self.data = self.data[0], self.data[1:]
            self.busy, self.last = not self.last, self.stopping
            self.ready = self.core.now + 9 * self.bit if self.busy else math.inf
        return self.reg[name]


class Adc(Peripheral):
    ID, BASE = 37, 0x400C0000
    OFFSETS = {"CR": 0x00, "MR": 0x04, "CHER": 0x10, "ISR": 0x30, "CDR4": 0x60}

    def write(self, name: str, value: int) -> None:
        self.reg[name] = value
        if name == "CR" and value & 0x2:  # START
            clock = self.chip.clocks.mck / (2 * (self.reg["MR"] >> 8 & 0xFF) + 2)
            require(1e6 <= clock <= 20e6, "the ADC's clock is outside 1 to 20 MHz")
            require(self.chip.port_a.reg["PUSR"] & AD4, "a pull-up loads the potentiometer")
            self.reg["ISR"] = self.reg["CHER"]
            self.reg["CDR4"] = round(self.shield.potentiometer * (FULL_TURN - 1))


class Uart(Peripheral):
    """The UART with its DMA channels. Bytes take their time on the line."""

    ID, BASE = 8, 0x400E0800
    OFFSETS = {"CR": 0x00, "MR": 0x04, "BRGR": 0x20, "RPR": 0x100, "RCR": 0x104, "TPR": 0x108}
    OFFSETS |= {"TCR": 0x10C, "RNPR": 0x110, "RNCR": 0x114, "PTCR": 0x120}

    def __init__(self, chip: "Chip") -> None:
        super().__init__(chip)
        self.incoming = bytearray()  # still on the line
        self.outgoing = bytearray()  # at the host
        self.slots = int(self.core.now * BYTE_RATE)  # bytes that the line could have carried

    def _working(self) -> bool:
        if self.reg["CR"] & 0x50 != 0x50 or self.reg["PTCR"] != 0x101:  # RXEN, TXEN; RXTEN, TXTEN
            return False
        require(self.chip.port_a.routes(URXD | UTXD), "the UART's pins are not routed")
        require(self.reg["MR"] == 0x800, "the UART's parity is not 'none'")
        baud = self.chip.clocks.mck / 16 / max(self.reg["BRGR"], 1)
        require(abs(baud / BRIDGE_BAUD - 1) < 0.02, "the baud rate is over 2 % off the bridge's")
        return True

    def update(self) -> None:
        """Move the bytes whose time has come."""
        count, reg = int(self.core.now * BYTE_RATE) - self.slots, self.reg
        if count == 0:
            return
        self.slots += count
        arrived = bytes(self.incoming[:count])
        del self.incoming[:count]
        if not self._working():
            return
        if sent := min(count, reg["TCR"]):
            self.outgoing += self.core.load(reg["TPR"], sent)
            reg["TPR"] += sent
            reg["TCR"] -= sent
        while arrived and (reg["RCR"] or reg["RNCR"]):
            part, arrived = arrived[: reg["RCR"]], arrived[reg["RCR"] :]
            self.core.store(reg["RPR"], part)
            reg["RPR"] += len(part)
            reg["RCR"] -= len(part)
            if reg["RCR"] == 0 and reg["RNCR"]:
                reg.update(RPR=reg["RNPR"], RCR=reg["RNCR"], RNCR=0)

    def read(self, name: str) -> int:
        self.update()
        return self.reg[name]

    def write(self, name: str, value: int) -> None:
        self.update()
        self.reg[name] = value


class Chip:
    """All the peripherals as a reset leaves them, and the bus that reaches them."""

    def __init__(self, core: "Due", shield: Shield, reset_type: int) -> None:
        self.core, self.shield = core, shield
        self.clocks, self.resets, self.timers = Clocks(self), Resets(self), CoreTimers(self)
        self.port_a, self.port_c, self.timer = PortA(self), PortC(self), Timer(self)
        self.twi, self.adc, self.uart = Twi(self), Adc(self), Uart(self)
        blocks = [block for block in vars(self).values() if isinstance(block, Peripheral)]
        self._registers = {b.BASE + at: (b, name) for b in blocks for name, at in b.OFFSETS.items()}
        self.resets.reg["RSTC_SR"], self.resets.fed_at = reset_type << 8, core.now
        self.port_c.update_motor()

    def find(self, address: int, size: int) -> tuple[Peripheral, str]:
        """The register at this address, if it may be used now."""
        if size != 4 or address not in self._registers:
            raise rejection(f"no register of {size} bytes is known at {address:#010x}")
        block, name = self._registers[address]
        if block.ID and not self.clocks.reg[f"PCSR{block.ID // 32}"] >> block.ID % 32 & 1:
            raise rejection(f"{type(block).__name__} is used without its clock")
        return block, name
