"""The guard against a frozen sensor, in the real Due image. All times are emulated."""

import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.io import loadmat
from virtual_board import COUNT, Bench, Cause, Pendulum

from tinydpc.aeroshield import protocol


def volts(duty):
    """The middle of the voltages that give this 8-bit duty."""
    return 3.7 * np.sqrt((np.asarray(duty) + 0.5) / 255)


def duties(u):
    return np.floor(255 * (u / 3.7) ** 2 + 1e-4)


def holds(offsets=lambda _: 0):
    """From now on the sensor gives its last reading, plus offsets(sample) counts."""

    def inject(bench):
        last, rig = round(bench.rig.readings[-1] / COUNT), bench.rig
        rig.measure = lambda: np.array(
            COUNT * (last + offsets(round((rig.time - bench.injected_at) / 0.01)))
        )

    return inject


def run_frozen(samples, at, mode="input"):
    """Returns the run, and the sample during which the motor pin went low for good."""
    bench = Bench()
    bench.at_sample[at] = holds()
    run = bench.record(samples, mode)
    assert run.stopped == protocol.EXPLANATIONS["FROZEN"]
    assert bench.send_for(1.0).cause == Cause.FROZEN and bench.shield.duty == 0
    return run, at + 1 + (bench.rig.last_on - bench.injected_at) / 0.01


@pytest.mark.parametrize("before, after", [(30, 34), (30, 26), (0, 20)])
def test_a_step_with_no_response_stops_the_motor_within_half_a_second(before, after):
    _, off = run_frozen(volts([before] * 200 + [after] * 200), at=100)
    assert 200 < off <= 250


def test_a_surge_with_no_response_is_cut_before_the_arm_goes_over_the_top():
    bench = Bench()
    bench.at_sample[300] = holds()
    run = bench.record(volts([25] * 400 + [90] * 100), "input")
    assert run.stopped == protocol.EXPLANATIONS["FROZEN"]
    assert 1.0 < bench.rig.last_on - bench.injected_at <= 1.25
    for _ in range(100):
        bench.send_for(0.01)
        assert bench.rig.position < np.radians(150)


def test_an_input_that_creeps_and_chatters_is_caught():
    mean = 30 + np.arange(600) / 100
    _, off = run_frozen(volts(np.floor(mean) + np.resize([-2, 2, 0], 600)), at=50)
    assert 400 < off <= 450  # the mean has gone from 30 to 34 at sample 400


def test_a_pulse_with_no_response_is_caught_after_it_has_ended():
    _, off = run_frozen(volts([30] * 200 + [60] * 10 + [30] * 200), at=100)
    assert 210 < off <= 250


def test_a_closed_loop_that_winds_up_slowly_is_caught():
    run, off = run_frozen(np.full(3000, 0.5), at=100, mode="reference")
    moved = abs(duties(run.u[100:]) - duties(run.u[100]))
    assert np.abs(np.diff(run.u)).max() < 0.002
    assert off <= 100 + np.flatnonzero(moved >= 4)[0] + 50


def test_a_sensor_that_freezes_at_full_throttle_is_caught_though_the_input_stays():
    bench = Bench()
    bench.at_sample[0] = holds(lambda k: min(k, 100) % 2)  # a hand, and then no change at all
    assert bench.record(np.full(300, 3.7), "input").stopped == protocol.EXPLANATIONS["FROZEN"]
    assert 1.0 < bench.rig.last_on - bench.injected_at <= 1.5


def test_a_new_run_can_follow_a_frozen_one():
    bench = Bench()
    bench.at_sample[0] = holds()
    assert bench.record(np.full(100, 1.2), "input").stopped
    del bench.rig.measure
    assert bench.record(np.full(100, 1.2), "input").stopped is None


# ---- No false stops ----


def test_a_still_reading_is_no_fault_while_the_duty_only_chatters():
    bench = Bench()
    bench.at_sample[100] = holds()
    chatter = np.resize([-6, 6], 400), np.random.default_rng(0).integers(-1, 2, 400)
    assert bench.record(volts(30 + np.concatenate(chatter)), "input").stopped is None


def test_an_arm_may_hang_still_below_a_wide_dead_band():
    rig = Pendulum()
    rig.advance = lambda u, seconds: Pendulum.advance(rig, u * (u > 1.1), seconds)
    run = Bench(rig).record(np.linspace(0, 1.3, 600), "input")
    assert run.stopped is None
    assert np.ptp(run.y[100:500]) == 0 and run.y[-1] > 0.2


@settings(max_examples=5)
@given(st.integers(0, 999), st.sampled_from([1, 2]), st.sampled_from([3, 10, 19]))
def test_a_trembling_hand_may_hold_the_arm_whatever_the_input(seed, counts, slowest):
    rng, bench, tremor = random.Random(seed), Bench(), [0]
    while len(tremor) < 600:
        place = rng.choice([c for c in range(counts + 1) if c != tremor[-1]])
        tremor += [place] * rng.randint(1, slowest)
    bench.at_sample[50] = holds(tremor.__getitem__)
    u = np.concatenate([np.full(50, 1.2), np.linspace(1.2, 3.7, 100), np.repeat([3.7, 0, 2], 100)])
    assert bench.record(u, "input").stopped is None


def test_a_steadier_hand_may_hold_the_arm_while_the_input_rises_slowly():
    bench = Bench()
    bench.at_sample[0] = holds(lambda k: k // 35 % 2)
    assert bench.record(volts(np.linspace(20, 255, 800)), "input").stopped is None


REAL_LOGS = {
    "ident_data.txt": ",",
    "val_data.txt": ",",
    "LQ_mega.txt": ",",
    "EMPC_due.txt": None,
    "Identification_Data.mat": ("yrad", "u"),
    "Validation_Data.mat": ("yradval", "uval"),
}


@pytest.mark.parametrize("name", REAL_LOGS)
def test_a_real_log_replays_without_a_stop(real_data, name):
    path, layout = real_data / "aeroshield" / name, REAL_LOGS[name]
    if path.suffix == ".mat":
        y, u = (loadmat(path)[variable].ravel() for variable in layout)
    else:
        y, u = np.loadtxt(path, delimiter=layout, skiprows=1).T[-2:]
    bench, readings = Bench(), iter([*y[1:], y[-1]])
    bench.at_sample[0] = lambda b: setattr(b.rig, "measure", lambda: np.array(next(readings)))
    run = bench.record(u, "input")
    assert run.stopped is None
    assert run.y[1:] == pytest.approx(y[1:], abs=0.51 * COUNT)
