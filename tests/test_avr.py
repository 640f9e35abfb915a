"""The exported C on an ATmega328P in simavr, where int has 16 bits."""

import subprocess

import pytest
from exported import CONTROLLERS, assert_same_bits, needs, readings, run_twin

from tinydpc import ROOT, codegen

targets = pytest.importorskip("benchmarks.targets", exc_type=ImportError)

# The part of the Arduino core that the example sketch uses.
ARDUINO = """
enum { OUTPUT = 1, LED_BUILTIN = 13, A0, A1 };
inline void pinMode(int, int) {}
inline void digitalWrite(int, int) {}
inline void analogWrite(int, int) {}
inline int analogRead(int) { return 0; }
inline unsigned long micros() { return 0; }
void setup(), loop();
int main() { setup(), loop(); }
"""


@needs("avr-gcc", "simavr")
@pytest.mark.parametrize(
    ("name", "kernel", "weights"),
    [
        ("steep", "compact", "flash"),
        ("paper sigmoid", "compact", "flash"),
        ("micrometres", "compact", "ram"),
        ("2x2 tanh in kelvin", "fast", "flash"),
    ],
)
def test_avr_matches_the_twin_bit_for_bit(name, kernel, weights, tmp_path):
    c = CONTROLLERS[name]
    codegen.export(c, tmp_path, kernel=kernel, weights=weights)
    rows = readings(c, 40)
    run, (u, status) = targets.run_avr(tmp_path, rows), run_twin(c, rows)
    assert_same_bits(run.u, u)
    assert run.status == status


@needs("avr-gcc", "simavr")
def test_a_controller_of_the_default_size_takes_under_10_ms_and_1_kb(tmp_path):
    report = codegen.export(CONTROLLERS["default"], tmp_path, board="uno")
    run = targets.run_avr(tmp_path, targets.stress_readings(tmp_path, 20))
    assert run.cycles / 16e6 < 0.010
    assert run.ram_bytes + run.stack_bytes < 1000
    assert 0.95 < report.cycles / run.cycles < 1.4
    assert run.stack_bytes <= report.stack_bytes


@needs("avr-gcc", "avr-g++")
def test_the_example_sketch_links_without_a_warning(tmp_path):
    codegen.export(CONTROLLERS["default"], tmp_path, board="uno")
    (tmp_path / "sketch.cpp").write_text(ARDUINO + (ROOT / "examples/uno/uno.ino").read_text())
    options = ["-mmcu=atmega328p", "-Os", "-Wall", "-Wextra"]
    for command in (["avr-gcc", "-c", "dpc.c"], ["avr-g++", "-std=gnu++11", "sketch.cpp", "dpc.o"]):
        done = subprocess.run([*command, *options], cwd=tmp_path, capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, "")
