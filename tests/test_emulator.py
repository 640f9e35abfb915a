"""The emulator is strict: each slip that would break a real Due fails the run."""

import math
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import serial
import virtual_board as board
from virtual_board import Bench, Pendulum

from tinydpc import ROOT, device
from tinydpc.aeroshield import emulator, peripherals, protocol, toolchain
from tinydpc.aeroshield.protocol import Kind, Phase
from tinydpc.errors import JobError

SLIPS = {
    "no clock": ("due.c", " | BIT(ID_TWI0)", "", "TWI is used without its clock"),
    "UART pins": ("due.c", "PIO_PDR(PIOA) = PINS_UART;", "", "UART's pins are not routed"),
    "bus pins": ("due.c", "PIO_PDR(PIOA) = PIN_SDA | PIN_SCL;", "", "sensor's pins are not routed"),
    "motor pin": ("due.c", "PIO_ABSR(PIOC) |= PIN_MOTOR;", "", "wrong peripheral"),
    "wait states": ("due.c", "1_FMR = EEFC_FMR_FWS(4)", "1_FMR = EEFC_FMR_FWS(3)", "wait states"),
    "parity": ("due.c", "UART_MR = UART_MR_PAR_NO;", "", "parity"),
    "baud": ("due.c", "UART_DIVISOR 45", "UART_DIVISOR 46", "baud rate"),
    "PWM rate": ("due.c", "PWM_COUNTS 42000", "PWM_COUNTS 21000", "1 kHz"),
    "scaled angle": ("arm.c", "RAW_ANGLE 0x0C", "RAW_ANGLE 0x0E", "outside STATUS and RAW ANGLE"),
    "register": ("sam3x.h", "0x400E0820", "0x400E0828", "known at 0x400e0828"),
    "address": ("sam3x.h", "0x400E0820", "0x500E0820", "unknown address"),
    "unfed": ("loop.c", "board_feed_watchdog();", "", "watchdog restarted it"),
    "RAM": ("startup.c", "*to++ = 0;", "to++;", "uninitialised RAM"),
}
# Slips in keys, modes and order, which it takes strict_chip.py to find.
FINER_SLIPS = {
    "push-pull": ("due.c", "PIO_MDER(PIOA) = PIN_SDA | PIN_SCL;", "", "not open-drain"),
    "D7": ("due.c", "PIO_OER(PIOC) = PIN_MOTOR", "PIO_OER(PIOC) = BIT(23)", "D7"),
    "PLL": ("due.c", "wait_for_pmc(PMC_SR_LOCKA);", "", "has settled"),
    "late STOP": ("due.c", "i + 2 == count", "i + 1 == count", "angle sensor does not answer"),
    "WDRPROC": ("sam3x.h", "WDRSTEN BIT(13)", "WDRSTEN (3u << 13)", "reset the whole chip"),
    "DMA": ("due.c", "UART_TPR = (uintptr_t)outbox", "UART_TPR = 0x80000", "outside RAM"),
}


@pytest.mark.parametrize("slip", SLIPS | FINER_SLIPS)
def test_a_slip_in_the_firmware_fails_the_run(slip, tmp_path, monkeypatch):
    name, old, new, message = (SLIPS | FINER_SLIPS)[slip]
    source = shutil.copytree(toolchain.FIRMWARE, tmp_path / "firmware") / name
    assert source.read_text().count(old) == 1
    source.write_text(source.read_text().replace(old, new))
    monkeypatch.setattr(toolchain, "FIRMWARE", source.parent)
    image = device.build_image(None, tmp_path)
    port = device.emulate(image, Pendulum()) if slip in SLIPS else Bench(binary=image.read_bytes())
    with pytest.raises(JobError, match=message):
        device.record(port, image, np.ones(5), "input")


def test_the_plain_chip_runs_exactly_as_the_strict_one():
    reference, rigs = np.repeat([0.3, 0.1, 0.45], 50), (Pendulum(), Pendulum())
    ports = device.emulate(board.image(), rigs[0]), Bench(rigs[1])
    plain, strict = (device.record(port, board.image(), reference, "reference") for port in ports)
    assert plain.stopped is None and plain.cycles == strict.cycles
    assert np.array_equal(plain.u, strict.u) and rigs[0].read_at == rigs[1].read_at


@pytest.mark.parametrize("binary", [b"\0", b"\xff" * 4096, bytes(600_000)], ids=len)
def test_what_is_not_an_image_is_refused(binary):
    with pytest.raises(JobError, match="image is empty or larger|vector table"):
        Bench(binary=binary)


def test_cycles_are_estimated_from_the_instruction_count_for_some_steps():
    bench, sent = Bench(), []
    bench.to_host = lambda data: sent.append(data) or data
    slowest = bench.record(np.full(300, board.TAKE_10_000_INSTRUCTIONS)).cycles
    timed = np.array([r.cycles for r in protocol.parse(b"".join(sent))[0] if r.cycles])
    assert len(timed) == 300 // emulator.TIMED_EVERY and slowest == timed.max()
    assert timed / emulator.CYCLES_PER_INSTRUCTION == pytest.approx(10_100, abs=150)


def test_a_step_across_the_wrap_of_the_cycle_counter_is_timed_right(monkeypatch):
    readings, read = [], peripherals.Chip.read

    def just_before_the_wrap(chip, block, name):
        if name != "CYCCNT":
            return read(chip, block, name)
        readings.append(read(chip, block, name))
        step_began = readings[(len(readings) - 1) // 2 * 2]
        return (readings[-1] - step_began - 5000) % 2**32

    monkeypatch.setattr(peripherals.Chip, "read", just_before_the_wrap)
    cycles = Bench().record(np.full(100, board.TAKE_10_000_INSTRUCTIONS)).cycles
    assert cycles / emulator.CYCLES_PER_INSTRUCTION == pytest.approx(10_100, abs=150)


def test_a_rig_that_diverges_ends_the_run_and_keeps_its_samples():
    bench = Bench()
    bench.at_sample[20] = lambda b: setattr(b.rig, "sensor_error", math.nan)
    recording = bench.record(np.full(100, 0.4))
    assert "diverged" in recording.stopped and len(recording.y) == 21


def test_the_served_emulator_answers_on_its_terminal_until_ctrl_c():
    script = "import virtual_board as b; b.device.serve(b.image(), b.Pendulum())"
    command = [sys.executable, "-c", f"import sys; sys.path.insert(0, {str(ROOT)!r}); {script}"]
    options = {"cwd": Path(__file__).parent, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **options) as server:
        try:
            (path,) = (word for word in server.stdout.readline().split() if word.startswith("/dev"))
            answers = []
            with serial.Serial(path, 115200, timeout=30) as line:
                while not answers:
                    line.write(protocol.command(Kind.HELLO, 77))
                    reports, _ = protocol.parse(line.read(64))
                    assert reports
                    answers = [(r.sequence, r.hash) for r in reports if r.phase == Phase.IDLE]
            server.send_signal(signal.SIGINT)
            assert answers[0] == (77, board.HASH)
            assert server.wait(timeout=30) == 0
        finally:
            server.kill()
