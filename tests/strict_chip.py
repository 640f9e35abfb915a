"""The emulated chip, made to check the keys, modes and order of the firmware's register accesses.

Its sensor bus follows the TWI's protocol step by step, and the sensor can be made to fail.
"""

import math
from dataclasses import dataclass

from tinydpc.aeroshield.emulator import RAM, RAM_SIZE, Due
from tinydpc.aeroshield.peripherals import (
    FIRST_BYTE,
    MCK,
    NEXT_BYTE,
    TWI_PINS,
    Chip,
    Shield,
    require,
)

SDA, SCL, POTENTIOMETER_PIN = 1 << 17, 1 << 18, 1 << 22  # on port A
MOTOR_SUPPLY = 1 << 23  # on port C


@dataclass
class FaultyShield(Shield):
    """Change a field to inject a fault."""

    has_magnet: bool = True
    has_sensor: bool = True
    sda_held: float = 0  # clock pulses that the sensor needs before it lets go of SDA

    def sensor_bytes(self, address, now):
        if address == 0x0B and not self.has_magnet:
            return b"\x57"
        return super().sensor_bytes(address, now)


class StrictChip(Chip):
    settling = watchdog_set = ra_changed = False
    master = busy = False  # of the TWI; _start sets the rest of a transfer's state

    def __init__(self, core, reset_type):
        super().__init__(core, reset_type)
        self.ready = math.inf  # when the byte under way, or the NACK, arrives

    def read(self, block, name):
        match block, name:
            case "TWI", "SR" | "RHR":
                return self._read_twi(name)
            case "PMC", "SR":
                self.settling = False
            case "DWT", "CYCCNT":
                running = self.reg["SCB"]["DEMCR"] >> 24 & self.reg["DWT"]["CTRL"] & 1
                require(running, "the cycle counter is off")
            case "PIOA", "PDSR":
                return ~self._low() & 0xFFFFFFFF
        return super().read(block, name)

    def write(self, block, name, value):
        self._check(block, name, value)
        was_low = self._low()
        super().write(block, name, value)
        require(self.mck <= MCK, "the core is overclocked")
        require(not self._outputs("PIOC") & MOTOR_SUPPLY, "D7, the motor's supply, is driven")
        pushed = self._outputs("PIOA") & ~self.reg["PIOA"]["MDSR"]
        require(not pushed & TWI_PINS, "a line of the sensor's bus is not open-drain")
        if was_low & ~self._low() & SCL:
            self.shield.sda_held = max(self.shield.sda_held - 1, 0)
        if (block, name) == ("TWI", "CR"):
            self._command_twi(value)

    def _check(self, block, name, value):
        """What must hold before this write."""
        reg = self.reg[block]
        if block in ("MATRIX", "PMC", "EEFC"):
            require(not self.settling, "a clock is changed before the last change has settled")
            self.settling = name in ("MOR", "PLLAR", "MCKR")
        match block, name:
            case "PMC", "MOR":
                require(value >> 16 & 0xFF == 0x37, "CKGR_MOR lacks its key")
            case "PMC", "PLLAR":
                require(value >> 29 & 1, "CKGR_PLLAR lacks bit 29")
            case "PMC", "MCKR":
                change = value ^ reg[name]
                require(not (change & 0x3 and change & 0x70), "source and prescaler move at once")
            case "RSTC", _:
                whole = name == "CR" and value & 0xFF000005 == 0xA5000005
                require(whole, "a reset lacks its key or spares peripherals")
            case "WDT", "MR":
                require(not self.watchdog_set, "WDT_MR takes one write only")
                require(value & 0xF000 == 0x2000, "the watchdog would not reset the whole chip")
                require(value >> 16 & 0xFFF >= value & 0xFFF, "an early feed would be an error")
                self.watchdog_set = True
            case "WDT", "CR":
                require(value == 0xA5000001, "the watchdog's key is wrong")
            case "SYST", "CSR":
                require(value == 0b101, "SysTick is modelled only as polled, on the core's clock")
            case "TC", "RA":
                require(not self.ra_changed, "a running count can miss a changed RA")
                self.ra_changed = True
            case "TC", "CCR":
                require(value == 0b101, "the timer is modelled only as started by software")
                require(reg["CMR"] == 0x46C400, "the timer's waveform is not PWM")
                require(reg["RA"] not in (0, reg["RC"]), "two timer events coincide")
                self.ra_changed = False
            case "ADC", "CR" if value & 0x2:  # START
                clock = self.mck / (2 * (reg["MR"] >> 8 & 0xFF) + 2)
                require(1e6 <= clock <= 20e6, "the ADC's clock is outside 1 to 20 MHz")
                unloaded = self.reg["PIOA"]["PUSR"] & POTENTIOMETER_PIN
                require(unloaded, "a pull-up loads the potentiometer")

    def move_bytes(self):
        reg = self.reg["UART"]
        for pointer, count in (("TPR", "TCR"), ("RPR", "RCR"), ("RNPR", "RNCR")):
            within = RAM <= reg[pointer] <= RAM + RAM_SIZE - reg[count]
            require(within or not reg[count], "DMA reaches outside RAM")
        super().move_bytes()

    def _outputs(self, port):
        """The pins that the port itself drives."""
        return self.reg[port]["PSR"] & self.reg[port]["OSR"]

    def _low(self):
        held = SDA if self.shield.sda_held else 0
        return self._outputs("PIOA") & ~self.reg["PIOA"]["ODSR"] | held

    def _command_twi(self, value):
        if value & 0x80:  # SWRST
            self.reg["TWI"].clear()
            self.master, self.busy, self.ready = False, False, math.inf
        elif value & 0x01:  # START
            self._start(single=bool(value & 0x02))
        elif value & 0x02:  # STOP
            require(self.core.now >= self.ready, "STOP must come while a byte waits in RHR")
            self.stopping = True
        else:
            self.master = value & 0x0C == 0x04  # MSEN without MSDIS

    def _start(self, single):
        mode, bit = self.reg["TWI"]["MMR"], self.twi_bit()
        require(self.master and not self.busy, "the TWI is started while it is off or busy")
        require(mode & 0xFFFF == 0x1100, "the TWI is modelled only reading a register")
        require(bit >= 1 / 400e3, "the sensor's bus is faster than 400 kHz")
        self.busy, self.stopping, self.last = True, single, single
        self.nack = not self.shield.has_sensor or mode >> 16 != 0x36
        bits = 10 if self.nack else FIRST_BYTE
        self.ready = math.inf if self.shield.sda_held else self.core.now + bits * bit

    def _read_twi(self, name):
        reg = self.reg["TWI"]
        if name == "SR" and self.core.skips_polls and self.core.now < self.ready < math.inf:
            self.core.now = self.ready
        arrived = self.core.now >= self.ready
        if name == "SR" and arrived and self.nack:
            self.busy, self.ready = False, math.inf
            return 0x101  # NACK, TXCOMP
        if name == "SR":
            return arrived << 1 | (not self.busy)  # RXRDY, TXCOMP
        if arrived:
            require(self.reading, "the sensor is read past the end of a register")
            reg[name], self.reading = self.reading[0], self.reading[1:]
            self.busy, self.last = not self.last, self.stopping
            self.ready = self.core.now + NEXT_BYTE * self.twi_bit() if self.busy else math.inf
        return reg[name]


class StrictDue(Due):
    CHIP = StrictChip
    skips_polls = True  # whether time jumps ahead while the firmware polls the sensor's bus
