"""The SAM3X8E's peripherals and the shield behind them, as far as the firmware uses them.

A wrong setting that a real chip would take in silence fails the run here, and so does a register
that is not modelled. Bits are written as numbers, apart from firmware/sam3x.h, so that a slip in
one shows against the other. Times are in seconds.
"""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import TYPE_CHECKING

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
UART_PINS, TWI_PINS = 0b11 << 8, 0b11 << 17  # on port A
MOTOR_PIN = 1 << 25  # on port C
FIRST_BYTE, NEXT_BYTE = 38, 9  # bits on the sensor's bus; two addresses and a register come first

PIO = dict(PER=0, PDR=4, OER=0x10, SODR=0x30, CODR=0x34, PDSR=0x3C, MDER=0x50, PUDR=0x60, ABSR=0x70)
DMA = dict(RPR=0x100, RCR=0x104, TPR=0x108, TCR=0x10C, RNPR=0x110, RNCR=0x114, PTCR=0x120)
# Each block's address and its registers' offsets. THR is left out, so the sensor cannot be written.
BLOCKS = {
    "MATRIX": (0x400E0400, dict(SCFG0=0x40, SCFG1=0x44)),
    "PMC": (0x400E0600, dict(PCER0=0x10, MOR=0x20, PLLAR=0x28, MCKR=0x30, SR=0x68, PCER1=0x100)),
    "EEFC": (0x400E0A00, dict(FMR0=0, FMR1=0x200)),
    "RSTC": (0x400E1A00, dict(CR=0, SR=4)),
    "WDT": (0x400E1A50, dict(CR=0, MR=4)),
    "DWT": (0xE0001000, dict(CTRL=0, CYCCNT=4)),
    "SYST": (0xE000E010, dict(CSR=0, RVR=4, CVR=8)),
    "SCB": (0xE000ED00, dict(VTOR=8, DEMCR=0xFC)),
    "PIOA": (0x400E0E00, PIO),
    "PIOC": (0x400E1200, PIO),
    "TC": (0x40088000, dict(CCR=0, CMR=4, RA=0x14, RC=0x1C)),
    "TWI": (0x4008C000, dict(CR=0, MMR=4, IADR=0x0C, CWGR=0x10, SR=0x20, RHR=0x30)),
    "ADC": (0x400C0000, dict(CR=0, MR=4, CHER=0x10, ISR=0x30, CDR4=0x60)),
    "UART": (0x400E0800, dict(CR=0, MR=4, BRGR=0x20, **DMA)),
}
REGISTERS = {b + at: (k, name) for k, (b, names) in BLOCKS.items() for name, at in names.items()}
IDS = {"UART": 8, "PIOA": 11, "PIOC": 13, "TWI": 22, "TC": 33, "ADC": 37}  # bits in PMC_PCSR
# Registers that set or clear bits of a status word. Any other keeps what was written.
SETS = {"PCER0": "PCSR0", "PCER1": "PCSR1", "PER": "PSR", "OER": "OSR", "SODR": "ODSR"}
SETS |= {"MDER": "MDSR", "PUDR": "PUSR"}
CLEARS = {"PDR": "PSR", "CODR": "ODSR"}


def rejection(what: str) -> JobError:
    return JobError(f"The emulated Due rejects this firmware: {what}.")


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise rejection(otherwise)


@dataclass
class Shield:
    """Outlives a reset of the Due, as the real one does."""

    rig: Rig  # the arm, which starts hanging still; its input is the RMS voltage
    mounting: int = 3900  # the reading of the hanging arm; the sensor wraps 0.3 rad above it
    potentiometer: float = 0.5  # 0 to 1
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
            return b"\x67"  # the magnet is there
        require(address == 0x0C, "the sensor is read outside STATUS and RAW ANGLE")
        self.advance_to(now)
        angle = self.rig.measure().item()
        if not math.isfinite(angle):
            raise JobError("The simulated rig diverged. Check the model's parameters.")
        counts = self.mounting + round(angle * FULL_TURN / math.tau)
        return (0xF000 | counts % FULL_TURN).to_bytes(2, "big")


class Chip:
    """The peripherals from one reset to the next. `reg[block][name]` is a register."""

    def __init__(self, core: "Due", reset_type: int) -> None:
        self.core, self.shield = core, core.shield
        self.reg = {block: defaultdict[str, int](int) for block in BLOCKS}
        self.reg["PMC"].update(MOR=0x8, MCKR=0x1)
        self.reg["PIOA"]["PSR"] = self.reg["PIOC"]["PSR"] = self.reg["PIOA"]["PDSR"] = 0xFFFFFFFF
        self.reg["WDT"]["MR"], self.reg["RSTC"]["SR"] = 0x3FFF2FFF, reset_type << 8
        self.mck, self.fed_at = 4e6, core.now
        self.tick, self.polled = math.inf, False  # when SysTick next ends a period
        self.pwm = 0.0  # the mean of the timer's waveform
        self.reading, self.ready = b"", 0.0  # the sensor's bytes, and when the next one arrives
        self.incoming, self.outgoing = bytearray(), bytearray()  # still on the line; at the host
        self.slots = int(core.now * BYTE_RATE)  # bytes that the line could have carried
        self._drive_motor()

    def find(self, address: int, size: int) -> tuple[str, str]:
        """The block and the register at this address, if it may be used now."""
        if size != 4 or address not in REGISTERS:
            raise rejection(f"no register of {size} bytes is known at {address:#010x}")
        block, name = REGISTERS[address]
        clocks = self.reg["PMC"]["PCSR1"] << 32 | self.reg["PMC"]["PCSR0"]
        require(block not in IDS or clocks >> IDS[block] & 1, f"{block} is used without its clock")
        return block, name

    def read(self, block: str, name: str) -> int:
        reg = self.reg[block]
        match block, name:
            case "UART", _:
                self.move_bytes()
            case "TWI", "SR":  # the firmware polls it, so time jumps to the byte's arrival
                self.core.now = max(self.core.now, self.ready)
                return 0b11  # RXRDY, TXCOMP
            case "TWI", "RHR" if self.reading:
                reg[name], self.reading = self.reading[0], self.reading[1:]
                self.ready = self.core.now + NEXT_BYTE * self.twi_bit() * len(self.reading)
            case "SYST", "CSR":
                return reg[name] | self._period_ended() << 16
            case "DWT", "CYCCNT" if self.core.timing:  # or it stands still, rather than be coarse
                reg[name] = round(self.core.now * MCK) % 2**32
            case "PMC", "SR":  # MOSCXTS, LOCKA, MCKRDY, MOSCSELS
                return reg["MOR"] & 1 | (reg["PLLAR"] != 0) << 1 | 1 << 3 | 1 << 16
        return reg[name]

    def write(self, block: str, name: str, value: int) -> None:
        reg, now = self.reg[block], self.core.now
        if block == "UART":
            self.move_bytes()
        if name in SETS:
            reg[SETS[name]] |= value
        elif name in CLEARS:
            reg[CLEARS[name]] &= ~value
        else:
            reg[name] = value
        match block, name:
            case "PMC" | "EEFC", _:
                self._set_clock()
            case "PIOC", _:
                self._drive_motor()
            case "TC", "CCR":
                require(self.mck / 2 == 1000 * reg["RC"], "the PWM is not at 1 kHz")
                self.pwm = min(reg["RA"] / reg["RC"], 1.0)
                self._drive_motor()
            case "TWI", "CR" if value & 0x1:  # START
                require(self._routes(TWI_PINS), "the sensor's pins are not routed")
                self.reading = self.shield.sensor_bytes(reg["IADR"], now)
                self.ready = now + FIRST_BYTE * self.twi_bit()
            case "ADC", "CR" if value & 0x2:  # START
                reg.update(ISR=reg["CHER"], CDR4=round(self.shield.potentiometer * (FULL_TURN - 1)))
            case "SYST", "CSR":
                self.tick = now + self._period()
            case "WDT", _:
                self.fed_at = now
            case "RSTC", "CR":  # the core waits for the reset that it asks for
                self.core.sleep_until(math.inf)

    def watchdog_due(self) -> float:
        """When the watchdog will reset the chip, unless it is fed."""
        return self.fed_at + (self.reg["WDT"]["MR"] & 0xFFF) * 128 / SLOW_CLOCK

    def twi_bit(self) -> float:
        low, high, shift = self.reg["TWI"]["CWGR"].to_bytes(4, "little")[:3]
        return (((low + high) << shift) + 8) / self.mck

    def move_bytes(self) -> None:
        """Let the UART's DMA channels send and receive the bytes whose time has come."""
        count, reg = int(self.core.now * BYTE_RATE) - self.slots, self.reg["UART"]
        arrived, self.slots = bytes(self.incoming[:count]), self.slots + count
        del self.incoming[:count]
        if not count or reg["CR"] & 0x50 != 0x50 or reg["PTCR"] != 0x101:  # both ways enabled
            return
        require(self._routes(UART_PINS), "the UART's pins are not routed")
        require(reg["MR"] == 0x800, "the UART's parity is not 'none'")
        baud = self.mck / 16 / max(reg["BRGR"], 1)
        require(abs(baud / BRIDGE_BAUD - 1) < 0.02, "the baud rate is over 2 % off the bridge's")
        if sent := min(count, reg["TCR"]):
            self.outgoing += self.core.cpu.mem_read(reg["TPR"], sent)
            reg.update(TPR=reg["TPR"] + sent, TCR=reg["TCR"] - sent)
        while arrived and (reg["RCR"] or reg["RNCR"]):
            part, arrived = arrived[: reg["RCR"]], arrived[reg["RCR"] :]
            self.core.cpu.mem_write(reg["RPR"], part)
            reg.update(RPR=reg["RPR"] + len(part), RCR=reg["RCR"] - len(part))
            if reg["RCR"] == 0 and reg["RNCR"]:
                reg.update(RPR=reg["RNPR"], RCR=reg["RNCR"], RNCR=0)

    def _set_clock(self) -> None:
        reg = self.reg["PMC"]
        main = 12e6 if reg["MOR"] & 0x01000001 == 0x01000001 else 4e6
        pll = main * ((reg["PLLAR"] >> 16 & 0x7FF) + 1) / max(reg["PLLAR"] & 0xFF, 1)
        self.mck = (SLOW_CLOCK, main, pll, math.inf)[reg["MCKR"] & 3] / 2 ** (reg["MCKR"] >> 4 & 7)
        waits = min(self.reg["EEFC"][bank] >> 8 & 0xF for bank in ("FMR0", "FMR1"))
        require(self.mck <= 19.5e6 * (waits + 1), "the flash has too few wait states")

    def _period(self) -> float:
        return (self.reg["SYST"]["RVR"] % 2**24 + 1) / self.mck

    def _period_ended(self) -> bool:
        """SysTick's COUNTFLAG. A second look in one period shows that the firmware is waiting."""
        if ended := self.core.now >= self.tick:
            self.tick += self._period() * (1 + (self.core.now - self.tick) // self._period())
        elif self.polled:
            self.core.sleep_until(self.tick)
        self.polled = not ended
        return ended

    def _routes(self, pins: int) -> bool:
        """Whether all these pins of port A belong to peripheral A."""
        return not (self.reg["PIOA"]["PSR"] | self.reg["PIOA"]["ABSR"]) & pins

    def _drive_motor(self) -> None:
        port, duty = self.reg["PIOC"], self.pwm
        if port["PSR"] & MOTOR_PIN:  # if it is not an output, the shield pulls it down
            duty = float(bool(port["OSR"] & port["ODSR"] & MOTOR_PIN))
        else:
            require(port["ABSR"] & MOTOR_PIN, "the motor pin is routed to the wrong peripheral")
        self.shield.drive(duty, self.core.now)
