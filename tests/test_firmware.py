"""The real Due image under injected faults. All times are emulated."""

import math
import random
import shutil

import numpy as np
import pytest
import virtual_board as board
from virtual_board import COUNT, Bench, Cause, Pendulum

from tinydpc import device
from tinydpc.aeroshield import emulator, peripherals, protocol
from tinydpc.aeroshield.protocol import Kind, Phase
from tinydpc.errors import JobError

LEVEL = np.full(400, 0.4)
START = protocol.command(Kind.START_INPUT, number=1000)
FEED = protocol.command(Kind.FEED, values=[1.0] * 8)


def sets(part, name, value):
    return lambda bench: setattr(getattr(bench, part), name, value)


def assert_stays_off(bench, cause):
    """The pin is low, and neither a repeated START nor more values raise it or hide the cause."""
    assert bench.shield.duty == 0
    bench.shield.advance_to(bench.due.now)
    last_on = bench.rig.last_on
    report = bench.send_for(2.0, START + FEED)
    assert (report.phase, report.cause) == (Phase.STOPPED, cause)
    assert bench.rig.last_on == last_on


def refusal(bench, cause):
    with pytest.raises(JobError) as error:
        bench.record(LEVEL)
    assert str(error.value) == protocol.EXPLANATIONS[cause.name]
    assert_stays_off(bench, cause)


# ---- A run without faults ----


def test_the_pin_is_driven_low_before_anything_else_is_touched(monkeypatch):
    touched, find = [], peripherals.Chip.find
    monkeypatch.setattr(peripherals.Chip, "find", lambda *a: touched.append(a[1]) or find(*a))
    Bench().send_for(0.3)
    assert touched[:5] == [0x400E0610, 0x400E1234, 0x400E1210, 0x400E1200, 0x400E1260]


def test_the_motor_is_off_until_a_run_is_started():
    bench = Bench()
    bench.send_for(2.0, START + FEED)  # without a HELLO first
    bench.send_for(1.0, protocol.command(Kind.HELLO))
    assert bench.send_for(2.0, FEED).phase == Phase.IDLE
    assert bench.rig.first_on is None


def test_a_run_replays_bit_for_bit_and_reads_no_uninitialised_ram():
    reference = np.repeat([0.3, 0.1, 0.45], 20)
    bench = Bench(watch_ram=math.inf)
    recording = bench.record(reference)
    assert recording.stopped is None
    assert np.array_equal(recording.r, np.float32(reference))
    assert np.array_equal(recording.u, board.expected_inputs(reference, recording.y))
    assert_stays_off(bench, Cause.FINISHED)


def test_samples_are_10_ms_apart_and_the_last_input_lasts_one_period():
    bench = Bench()
    bench.record(LEVEL)
    assert np.diff(bench.rig.read_at[-401:]) == pytest.approx(0.01, abs=2e-5)
    assert bench.rig.last_on - bench.rig.read_at[-401] == pytest.approx(4.0, abs=1e-3)


@pytest.mark.parametrize("mounting", [0, 1, 2048, 3900, 4095])
def test_the_angle_is_right_wherever_the_sensor_wraps(mounting):
    bench = Bench()
    bench.shield.mounting = mounting
    recording = bench.record(np.repeat([1.2, 0.0], 100), mode="input")
    assert recording.y.min() < -0.05 and recording.y.max() > 0.4
    assert recording.y == pytest.approx(bench.rig.readings[-201:-1], abs=0.51 * COUNT)


def test_duty_is_the_vendors_square_law_in_8_bits():
    exact = 3.7 * np.sqrt(np.arange(256) / 255)
    volts = [*exact, *np.random.default_rng(0).uniform(0, 3.7, 200), 1.85, 0.231]
    volts += [-3.0, 5.0, 74.1, 1e30]  # unclipped, 74.1 V would wrap to a small count
    bench, duties = Bench(), []
    bench.at_sample[0] = sets("rig", "thrust", 0.0)

    def measure():
        duties.append(bench.shield.duty)
        return np.array(bench.rig.position + len(duties) % 2 * COUNT)  # so that it is not frozen

    bench.rig.measure = measure
    recording = bench.record(volts, mode="input")
    expected = np.floor(255 * (np.clip(volts, 0, 3.7) / 3.7) ** 2 + 1e-4) / 255
    surplus = np.array(duties[-len(volts) :]) - expected
    assert surplus.min() >= 0 and surplus.max() < 1.01 / 42000  # one count of the timer
    assert np.array_equal(recording.u, np.float32(volts))


def test_an_input_that_is_not_a_number_turns_the_motor_off_and_its_flag_arrives():
    bench = Bench()
    recording = bench.record([0.4] * 20 + [board.RETURN_NAN] * 20)
    assert recording.status.tolist() == [0] * 20 + [1] * 20
    assert bench.due.now - bench.rig.last_on > 0.2


def test_one_wild_reading_is_left_to_the_controller_and_its_flag_arrives():
    bench = Bench()
    bench.at_sample[99] = sets("rig", "sensor_error", 0.3)
    bench.at_sample[100] = sets("rig", "sensor_error", 0.0)
    recording = bench.record([0.4] * 100 + [board.FLAG_WILD] + [0.4] * 20)
    assert recording.stopped is None
    assert recording.y[100] - recording.y[[99, 101]].mean() == pytest.approx(0.3, abs=0.01)
    assert recording.status.tolist() == [0] * 100 + [8] + [0] * 20


def test_both_banks_of_ram_keep_their_last_master():
    bench = Bench()
    bench.send_for(0.3)
    assert [bench.due.chip.reg["MATRIX"][name] >> 16 for name in ("SCFG0", "SCFG1")] == [1, 1]


def test_the_potentiometer_sets_the_reference_through_the_preview():
    bench = Bench()
    bench.shield.potentiometer = 0.0
    bench.at_sample[10] = sets("shield", "potentiometer", 1.0)
    bench.at_sample[37] = sets("shield", "potentiometer", 0.5)  # too late to count
    recording = bench.record(np.full(40, 9.0), mode="potentiometer", span=(0.25, 0.5))
    assert recording.r.tolist() == [0.25] * 14 + [0.5] * 26
    assert np.array_equal(recording.u, board.expected_inputs(recording.r, recording.y))


# ---- Faults in mid-run ----


def cut_the_cable(bench):
    bench.to_board = lambda _: b""


def babble(bench):
    bench.to_board = lambda data: data[:-1] + bytes([data[-1] ^ 1])


def press_reset(bench):
    bench.due.reset(emulator.RESET_PIN, hold=0.1)


@pytest.mark.parametrize(
    "inject, cause, earliest, latest",
    [
        (cut_the_cable, Cause.HOST_SILENT, 0.23, 0.25),
        (babble, Cause.HOST_SILENT, 0.23, 0.25),
        (press_reset, Cause.RESET, -1e-9, 1e-9),
    ],
)
def test_a_silent_host_or_a_reset_stops_the_motor_in_time(inject, cause, earliest, latest):
    bench = Bench()
    bench.at_sample[50] = inject
    recording = bench.record(LEVEL)
    assert recording.stopped == protocol.EXPLANATIONS[cause.name]
    assert len(recording.y) > 50 and np.isfinite(recording.y).all()
    assert earliest <= bench.rig.last_on - bench.injected_at <= latest
    assert_stays_off(bench, cause)


@pytest.mark.parametrize(
    "inject, cause, latest",
    [
        (sets("shield", "has_sensor", False), Cause.NO_SENSOR, 0.010),
        (sets("shield", "sda_held", math.inf), Cause.NO_SENSOR, 0.014),
        (sets("shield", "has_magnet", False), Cause.NO_MAGNET, 0.011),
        (sets("rig", "sensor_error", 0.5), Cause.JUMP, 0.011),
        (sets("rig", "sensor_error", -0.5), Cause.JUMP, 0.011),
    ],
    ids=["no answer", "stuck bus", "no magnet", "jump up", "jump down"],
)
def test_a_sensor_fault_stops_the_motor_at_the_next_sample(inject, cause, latest):
    bench = Bench()
    bench.at_sample[50] = inject
    recording = bench.record(LEVEL)
    assert recording.stopped == protocol.EXPLANATIONS[cause.name]
    assert len(recording.y) == 51 and np.isfinite(recording.y).all()
    # At worst the fault came straight after the last good reading.
    last_good = max(time for time in bench.rig.read_at if time < bench.injected_at)
    assert 0 < bench.rig.last_on - last_good <= latest
    bench.shield.has_sensor, bench.shield.has_magnet, bench.shield.sda_held = True, True, 0
    assert_stays_off(bench, cause)


def test_a_step_that_nearly_fills_its_period_is_no_fault_and_cuts_no_frame():
    bench, sent = Bench(), []
    bench.to_host = lambda data: sent.append(data) or data
    recording = bench.record([0.4, 0.4, 0.4, 0.4, board.TAKE_8_MS] * 5)
    assert recording.stopped is None and np.isfinite(recording.y).all()
    reports, tail = protocol.parse(b"".join(sent))
    assert 32 * len(reports) + len(tail) == sum(map(len, sent))


@pytest.mark.parametrize(
    "trick, cause, latest",
    [
        (board.TRAP, Cause.CPU_FAULT, 0.001),
        (board.TAKE_12_MS, Cause.LATE, 0.013),
        (board.HANG, Cause.HANG, 0.05),
    ],
)
def test_a_step_that_faults_or_overruns_stops_the_motor_in_time(trick, cause, latest):
    bench = Bench()
    recording = bench.record([0.4] * 50 + [trick] + [0.4] * 50)
    assert recording.stopped == protocol.EXPLANATIONS[cause.name]
    assert np.isfinite(recording.y[:50]).all() and len(recording.y) <= 51
    assert (
        0 < bench.rig.last_on - bench.rig.read_at[-1] <= latest
    )  # since the fatal step's measurement
    assert_stays_off(bench, cause)


def test_the_fault_handler_stops_the_motor_without_relying_on_the_reset(monkeypatch):
    duties, write = [], peripherals.Chip.write

    def spy(chip, block, name, value):
        duties.extend([chip.shield.duty] * ((block, name) == ("RSTC", "CR")))
        write(chip, block, name, value)

    monkeypatch.setattr(peripherals.Chip, "write", spy)
    Bench().record([0.4] * 20 + [board.TRAP] + [0.4] * 20)
    assert duties == [0]


def test_a_reference_that_runs_out_stops_the_motor_at_the_first_sample_without_preview():
    bench = Bench()
    feeds = [protocol.command(Kind.FEED, first, values=[0.4] * 8) for first in (0, 8)]
    bench.send_for(0.5, protocol.command(Kind.HELLO))
    bench.send_for(0.1, protocol.command(Kind.START_REFERENCE, number=1000))
    assert bench.send_for(8.0, b"".join(feeds)).sequence == 16 - 3
    assert 0 < bench.rig.last_on - bench.rig.read_at[-1] < 0.001
    assert_stays_off(bench, Cause.STARVED)


@pytest.mark.parametrize("rate, limit", [(3.0, 150), (-3.0, -60)])
def test_an_angle_past_its_limit_stops_the_motor_at_that_sample(rate, limit):
    bench = Bench()

    def push(_):
        bench.rig.measure = lambda: np.array(rate * (bench.rig.time - bench.injected_at))

    bench.at_sample[0] = push
    recording = bench.record(np.full(300, 1.0), mode="input")
    crossed = bench.injected_at + math.radians(limit) / rate
    assert recording.stopped == protocol.EXPLANATIONS["ANGLE_LIMIT"]
    assert 0 <= bench.rig.last_on - crossed <= 0.011
    assert_stays_off(bench, Cause.ANGLE_LIMIT)


@pytest.mark.parametrize("kind, phase", [(Kind.STOP, Phase.STOPPED), (Kind.HELLO, Phase.IDLE)])
def test_a_stop_or_a_new_host_stops_the_motor_within_two_periods(kind, phase):
    bench = Bench()
    bench.at_sample[50] = lambda b: setattr(b, "to_board", lambda _: protocol.command(kind))
    assert bench.record(LEVEL).stopped == protocol.EXPLANATIONS["HOST_STOP"]
    assert bench.rig.last_on - bench.injected_at < 0.02
    assert (bench.report.phase, bench.shield.duty) == (phase, 0)


# ---- Before the loop closes ----


def test_zeroing_refuses_an_arm_that_keeps_swinging():
    bench = Bench(Pendulum(angle=0.02, damping=0, friction=0))
    refusal(bench, Cause.SWINGING)
    assert bench.rig.first_on is None
    assert bench.due.now - 2.0 == pytest.approx(20.2, abs=0.2)


def test_zeroing_waits_for_a_dropped_arm_and_the_loop_closes_at_rest():
    bench, rng = Bench(Pendulum(angle=1.2)), random.Random(0)
    bench.rig.measure = lambda: np.array(bench.rig.position + rng.gauss(0, 1e-3))
    recording = bench.record(np.zeros(100), mode="input")
    assert bench.rig.first_on > 10.0
    assert abs(recording.y.mean()) < COUNT and recording.y.std() < 2e-3


def test_the_check_is_gentle():
    bench = Bench()
    bench.record(np.zeros(10), mode="input")
    assert bench.rig.most_volts < 1.0 and 0.04 < max(bench.rig.readings) < 0.1


def test_a_reversed_sensor_is_found_before_the_arm_has_moved_far():
    bench = Bench(Pendulum(sign=-1))
    refusal(bench, Cause.REVERSED)
    assert bench.rig.most_volts < 1.0 and bench.rig.last_on - bench.rig.first_on < 1.5


def test_a_motor_without_supply_is_found_in_3_s():
    bench = Bench(Pendulum(thrust=0))
    refusal(bench, Cause.NO_THRUST)
    assert bench.rig.most_volts <= 1.5 and bench.rig.last_on - bench.rig.first_on < 3.0


def test_a_host_that_falls_silent_during_the_check_stops_the_motor():
    bench = Bench(Pendulum(thrust=0))
    bench.send_for(0.5, protocol.command(Kind.HELLO))
    bench.send_for(2.0, START)
    last_heard = bench.due.now
    bench.send_for(1.0)
    assert 0.2 < bench.rig.last_on - last_heard <= 0.25
    assert_stays_off(bench, Cause.HOST_SILENT)


@pytest.mark.parametrize(
    "name, value, cause",
    [
        ("has_sensor", False, Cause.NO_SENSOR),
        ("sda_held", math.inf, Cause.NO_SENSOR),
        ("has_magnet", False, Cause.NO_MAGNET),
    ],
)
def test_without_a_working_sensor_the_motor_never_starts(name, value, cause):
    bench = Bench()
    setattr(bench.shield, name, value)
    refusal(bench, cause)
    assert bench.rig.first_on is None


def test_a_sensor_left_in_mid_byte_by_a_reset_is_freed():
    bench = Bench()
    bench.shield.sda_held = 9
    assert bench.record(LEVEL[:10]).stopped is None


def test_the_bus_time_out_outlasts_a_healthy_sensor():
    bench = Bench()
    bench.at_sample[5] = sets("due", "skips_polls", False)
    assert bench.record(LEVEL[:10]).stopped is None


def test_a_new_run_can_follow_a_fault_without_a_reset():
    bench = Bench()
    assert bench.record([0.4] * 20 + [board.TAKE_12_MS, 0.4]).stopped
    recording = bench.record(LEVEL[:50])
    assert recording.stopped is None
    assert np.array_equal(recording.u, board.expected_inputs(LEVEL[:50], recording.y))


@pytest.mark.parametrize(
    "old, new, message",
    [
        ("DPC_NY 1", "DPC_NY 2", "one output and one input"),
        ("DPC_NU 1", "DPC_NU 2", "one output and one input"),
        ("US 10000", "US 25000", "every 10 ms"),
        ("PREVIEW 3", "PREVIEW 128", "shorter than 128"),
    ],
)
def test_a_controller_for_another_rig_does_not_build(tmp_path, old, new, message):
    header = shutil.copytree(board.CONTROLLER, tmp_path / "c") / "dpc.h"
    header.write_text(header.read_text().replace(old, new))
    with pytest.raises(JobError, match=message):
        device.build_image(header.parent, tmp_path)
