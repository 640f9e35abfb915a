"""The integer controller against the float one, which is its specification."""

from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest
from exported import CONTROLLERS, overrides, readings, run_twin
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.sample_controllers import sample
from tinydpc.autodiff import mlp
from tinydpc.control import controller
from tinydpc.control.controller import Guard
from tinydpc.errors import JobError
from tinydpc.export import fixed_mlp
from tinydpc.export.fixed import (
    BAD_INPUT,
    CLAMPED,
    REFERENCE_CLIPPED,
    WILD_READING,
    quantise,
    to_counts,
)
from tinydpc.export.twin import Twin, sampled_error

quick = settings(max_examples=25, derandomize=True, deadline=None)
UNIT = np.array([[-1.0, 1.0]])


def first_order(update, linear, **changes):
    """One state, no preview, ranges of ±1: the columns are s, y, r, 1 and, in `update`, u."""
    most = 2 * np.abs(linear).sum() + 1
    fields = {
        "start": np.zeros((2, 2)),
        "features": np.insert([[0, 0, 0, 1], np.divide(linear, most)], 1, 0, axis=1),
        "errors": 0,
        "gains": np.array([[0, most]]),
        "update": np.insert([update], 1, 0, axis=1),
        "slew": np.array([1e5]),
        **dict.fromkeys(["y_range", "r_range", "u_range"], UNIT),
    }
    return replace(sample(None, states=1, preview=0, paper=True), **fields | changes)


def follower(**changes):
    """u = y, with a gate on the prediction that y stays as it is."""
    gate = {"start": np.eye(2), "predict": np.ones((1, 1)), "gate": np.array([[0.1]])}
    return first_order([0, 1, 0, 0, 0], [0, 1, 0, 0], **gate | changes)


def follow(c, y, applied=None):
    """u and the status for the readings y, with r = 0."""
    u, status = run_twin(c, np.column_stack([y, np.zeros(len(y))]), applied)
    return u[:, 0].astype(float), status


@pytest.mark.parametrize("name", CONTROLLERS)
def test_sampled_error_is_below_a_five_hundredth_of_the_input_range(name):
    c = CONTROLLERS[name]
    assert sampled_error(c, quantise(c)) < 0.002


def test_a_network_ten_times_larger_is_as_accurate():
    c = sample((80, 64), steepness=2.0)
    assert sampled_error(c, quantise(c)) < 0.002


def test_only_a_steep_network_pays_for_long_weights():
    def largest(name):
        return max(abs(layer.weights).max() for layer in quantise(CONTROLLERS[name]).network.layers)

    assert largest("default") <= 4095 < largest("steep")


def test_sampled_error_finds_a_known_difference():
    c = first_order([0, 0, 0, 0, 0], [0, 0.5, 0, 0])
    shifted = first_order([0, 0, 0, 0, 0], [0, 0.5, 0, 0.1])
    assert sampled_error(shifted, quantise(c)) == pytest.approx(0.05, abs=1e-6)


def test_a_pole_at_0_999_follows_its_closed_form():
    c = first_order([0.999, 0.001, 0, 0, 0], [1, 0, 0, 0])
    u, _ = run_twin(c, np.tile([0.7, 0.0], (3000, 1)))
    np.testing.assert_allclose(u[:, 0], 0.7 * (1 - 0.999 ** np.arange(3000)), atol=1e-5)


def test_the_network_is_exactly_silent_near_the_target():
    c = sample(steepness=3.0)
    layers = tuple((w, 0 * b - 0.03 * (i == 0)) for i, (w, b) in enumerate(c.layers))
    network, _ = fixed_mlp.quantise(replace(c, layers=layers))
    z = np.random.default_rng(0).uniform(-1, 1, (len(c.features), 500))
    z[: c.errors] *= 0.02 / abs(layers[0][0]).sum(axis=1).max()
    z[-1] = 1
    assert not fixed_mlp.forward(network, z * 2**30).any()


@pytest.mark.parametrize("far", [64.0, 1e12])
def test_a_demand_of_hundreds_of_ranges_keeps_its_sign_and_its_fine_grain(far):
    """u = 800 y, kept below 300 r + 0.5 by a guard that has no lower edge."""
    features = np.eye(5)[[2, 3, 4]]
    guard = Guard(np.array([[0, 300.0, 0]]), np.array([[-far]]), np.array([[0.5]]))
    c = first_order([0] * 5, [0] * 4, features=features, errors=2, guards=(guard,))
    rows = np.array([[1, 0], [-1, 0], [1, -1], [1, 1], [2e-6, 0], [1, -0.002]])
    u, status = run_twin(replace(c, gains=np.array([[800.0, 0, 0]])), rows)
    np.testing.assert_allclose(u[:, 0], [0.5, -1, -1, 1, 0.0016, -0.1], atol=2e-4)
    assert not any(status)


@quick
@given(
    activation=st.sampled_from(list(mlp.ACTIVATIONS)),
    hidden=st.lists(st.integers(1, 40), max_size=3),
    steepness=st.sampled_from([0.0, 1e-6, 1.0, 30.0]),
    gain=st.sampled_from([1e-4, 1.0, 100.0]),
)
def test_no_input_can_overflow_a_sum(activation, hidden, steepness, gain):
    c = sample(hidden, activation, preview=3, steepness=steepness / (1 + len(hidden)))
    f = quantise(replace(c, features=gain * c.features, update=gain * c.update))
    reach, context = np.split(2**30 >> f.network.shifts, [c.errors])
    for layer in f.network.layers:
        assert abs(np.hstack([layer.weights, layer.thresholds])).max() <= 32767
        bound = abs(layer.weights) @ reach + abs(layer.bias) + abs(layer.thresholds) @ context
        assert bound.max() < 2**31
        reach = np.full(bound.shape, 32768)
    largest = [[2**31 if name == "n" else 2**30] for name, n in f.sizes.items() for _ in range(n)]
    sums = {}
    for name, m in f.maps.items():
        assert abs(m.coefficients).max() < 2**31
        sums[name] = (abs(m.coefficients).astype(object) @ largest >> 32) + abs(m.offset) + 1
        assert sums[name].max() < 2**31
    assert sums["law"].sum() < 2**30  # so the law never clips, and neither does the demand
    assert sums["law"].max() + abs(f.edges).max() < 2**31


def test_a_dead_neuron_stays_silent():
    layers = (
        (np.array([[1.0], [1.0]]), np.array([[0.0], [-50.0]])),
        (np.ones((1, 2)), np.zeros((1, 1))),
    )
    c = first_order([0] * 5, [0] * 4, features=np.eye(5)[[2, 4]], errors=1, layers=layers)
    u, _ = follow(replace(c, gains=0 * c.gains), y := [-1.0, 0.0, 0.5, 1.0])
    np.testing.assert_allclose(u, np.maximum(y, 0), atol=3e-4)


@quick
@given(value=st.floats(-100, 100, width=32), exponent=st.integers(-20, 22))
def test_counts_are_the_exact_product_rounded_towards_zero(value, exponent):
    expected = int(Fraction(value) * Fraction(2) ** exponent)
    assert to_counts(np.array([value]), np.array([exponent])) == expected


@quick
@given(low=st.floats(-1e3, 1e3), width=st.floats(1, 1e4))
def test_a_saturated_input_is_a_float32_just_inside_its_limits(low, width):
    c = first_order([0, 0, 0, 0, 0], [0, 5, 0, 0], u_range=np.array([[low, low + width]]))
    u, _ = Twin(quantise(c), 2).step(np.array([[-1.0, 1.0]]), np.zeros((1, 2)))
    assert (u == u.astype(np.float32)).all()
    assert low <= u[0, 0] <= low + 3e-4 * width
    assert low + width - 3e-4 * width <= u[0, 1] <= low + width


@pytest.mark.parametrize(
    ("y", "r", "expected"),
    [
        (0.2, 0.3, 0),  # the edge of r_range, which is no float32
        (0.2, 0.31, REFERENCE_CLIPPED),
        (-1.01, 0.0, CLAMPED),  # the measurement
        (0.9, 0.0, CLAMPED),  # the estimate
        (0.9, -5.0, CLAMPED | REFERENCE_CLIPPED),
        (np.nan, 0.0, BAD_INPUT),
        (0.0, -np.inf, BAD_INPUT),
        (62.0, 0.0, BAD_INPUT),
        (1e300, 5.0, BAD_INPUT),
    ],
)
def test_status_says_what_happened(y, r, expected):
    c = first_order([0, 0.8, 0, 0.5, 0], [0, 9, 1, 0], r_range=0.3 * UNIT)
    _, status = Twin(quantise(c)).step(np.array([[y]]), np.array([[r]]))
    assert status == expected


def test_a_clamped_feature_is_flagged_and_a_saturated_input_is_not():
    c = first_order([0, 0, 0, 0, 1], [0, 9, 0, 0])
    c = replace(c, features=np.array([[0, 0, 0, 0, 1], [0, 0, 2.0, 0, 0]]))
    assert follow(c, [0.5, 0.51])[1] == [0, CLAMPED]


@quick
@given(low=st.floats(-1e3, 1e3), width=st.floats(0.8, 1e3))
def test_a_reading_or_setpoint_at_an_end_of_its_range_raises_no_flag(low, width):
    """The state and the features are y and r themselves, so they too are at their ends."""
    span = np.array([[low, low + width]])
    c = first_order([0, 1, 0, 0, 0], [0] * 4, y_range=span, r_range=span)
    c = replace(c, features=np.eye(5)[[2, 3, 4]], errors=2, gains=np.zeros((1, 3)))
    assert run_twin(c, span[0, [[0, 0], [0, 1], [1, 0], [1, 1]]])[1] == [0] * 4


def test_a_column_of_r_that_nothing_reads_is_ignored():
    c = CONTROLLERS["unread r"]
    rows = readings(c, 60)
    odd, plain = rows.copy(), rows.copy()
    odd[:, 3::2], plain[:, 3::2] = np.resize([np.nan, 1e30, -5.0], (60, 2)), 1.0
    np.testing.assert_equal(run_twin(c, odd), run_twin(c, plain))


@pytest.mark.parametrize("wrong", [0.5, -0.9, 7.0, -1e4, 3.4e38])
def test_one_wrong_reading_of_any_size_is_skipped(wrong):
    u, status = follow(follower(), [0.2, 0.2, wrong, 0.21])
    np.testing.assert_allclose(u, [0.2, 0.2, 0.2, 0.21], atol=1e-6)
    assert status == [0, 0, WILD_READING, 0]


@pytest.mark.parametrize(
    ("y", "expected"),
    [
        ([0, 0, 0.5, 0.5], [0, 0, WILD_READING, 0]),  # a real jump is believed a sample late
        ([0, 0.09, 1e9, 0.09, -1e9], [0, 0, WILD_READING, 0, WILD_READING]),
        ([0, 1e9, 1e9, 1e9, 0], [0, WILD_READING, BAD_INPUT, BAD_INPUT, 0]),
        ([0, np.nan, np.inf, 0], [0, BAD_INPUT, BAD_INPUT, 0]),
        ([1e9, 0.9], [BAD_INPUT, 0]),  # nothing is predicted before the start
    ],
)
def test_which_readings_are_wild_and_which_are_bad(y, expected):
    assert follow(follower(), y)[1] == expected


def test_the_slew_holds_on_the_way_to_the_safe_input_and_back():
    c = follower(gate=np.array([[2.0]]), slew=np.array([0.25]), start=np.array([[1.0, 0]] * 2))
    u, _ = follow(c, [0.6, *[np.nan] * 4, 0.6, 0.6, 0.6])
    np.testing.assert_allclose(u, [0.6, 0.35, 0.1, 0, 0, 0.25, 0.5, 0.6], atol=1e-6)


@quick
@given(slew=st.floats(1e-4, 0.9), seed=st.integers(0, 1000))
def test_the_slew_is_kept_exactly_also_from_what_was_applied(slew, seed):
    c = sample(None, preview=0, slew=slew)
    applied, last = overrides(c, 40, seed), np.nan
    for told, (u,) in zip(applied, run_twin(c, readings(c, 40, seed), applied)[0], strict=True):
        last = float([last, *told[np.isfinite(told)]][-1])
        assert 0 <= float(u) <= 3.7
        if -c.slew[0] < last < 3.7 + c.slew[0]:  # from further out, the limits come first
            assert abs(float(u) - last) <= c.slew[0]
        last = u


def test_the_filter_and_the_queue_follow_what_was_applied():
    """s' = u / 2 and the law is u = s + u[k-2] / 4."""
    c = first_order([0] * 5, [0] * 4, queue=2)
    features = np.array([[0, 0, 0, 0, 0, 1], [1, 0, 0.25, 0, 0, 0]])
    c = replace(c, features=features, update=np.array([[0, 0, 0, 0, 0, 0, 0.5]]))
    applied = [[0.9], [-0.3, 0.8], [], [np.nan], [5.0], [0.4, np.inf]]
    u, _ = follow(c, np.zeros(6), applied)
    had = np.array([0, 0, 0.8, 0.4, 0.4, 1, 0.4])  # what the plant had, from u[-2] on
    expected = had[1:] / 2 + had[:-1] / 4
    np.testing.assert_allclose(u, expected, atol=1e-6)


def test_applying_what_the_step_returned_changes_nothing():
    c = CONTROLLERS["2x2 tanh in kelvin"]
    u, status = run_twin(c, rows := readings(c, 60))
    np.testing.assert_equal(run_twin(c, rows, [[], *u[:-1, None]]), (u, status))


def test_a_run_follows_the_float_controller_through_its_queue():
    c = replace(sample((8,), queue=7, slew=0.2), gate=np.array([[2.0]]))
    rows = np.random.default_rng(0).uniform(0.2, 1.3, (40, 14))
    memory = controller.first_memory(c, rows[:1, :1])
    for row, u in zip(rows[:, :, None], run_twin(c, rows)[0], strict=True):
        window = controller.scale_reference(c, row[1:])
        expected, _, memory = controller.step(c, memory, row[:1], window)
        assert u == pytest.approx(expected[0], abs=0.002)


def test_bad_samples_give_the_safe_input_and_leave_no_trace():
    c = replace(CONTROLLERS["default"], u_safe=np.array([1.25]))
    rows = readings(c, 100)
    u, status = run_twin(c, rows)
    bad = np.array(status) == BAD_INPUT
    assert bad[~np.isfinite(rows).all(axis=1)].all()
    assert bad[0]
    assert (u[bad] == 1.25).all()
    np.testing.assert_array_equal(u[~bad], run_twin(c, rows[~bad])[0])


def test_lanes_are_independent_and_reset_one_by_one():
    c = CONTROLLERS["default"]
    rows = np.stack([readings(c, 20, seed) for seed in range(2)], axis=2)
    twin, u = Twin(quantise(c), 2), []
    for k, row in enumerate(rows):
        twin.reset(np.array([False, k == 12]))
        u.append(twin.step(row[:1], row[1:])[0][0])
    np.testing.assert_array_equal(np.array(u)[:, :1], run_twin(c, rows[:, :, 0])[0])
    np.testing.assert_array_equal(np.array(u)[12:, 1:], run_twin(c, rows[12:, :, 1])[0])


def test_the_hash_follows_behaviour_and_not_names():
    c = CONTROLLERS["default"]
    changes = [
        {"period": 0.02},
        {"u_safe": np.ones(1)},
        {"r_range": 0.9 * c.r_range},
        {"start": 0.9 * c.start},
        {"activation": "tanh"},
        {"thresholds": ()},
        {"guards": ()},
        {"gate": 2 * c.gate},
        {"slew": c.slew / 2},
    ]
    hashes = {quantise(replace(c, **change)).hash for change in [{}, *changes]}
    assert len(hashes) == 1 + len(changes)
    assert quantise(replace(c, outputs=("angle",))).hash == quantise(c).hash


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"start": np.full((6, 2), np.nan)}, "NaN"),
        ({"update": np.full((5, 22), 1e6)}, "update gains are too large"),
        ({"gains": np.full((3, 12), 1e6)}, "linear and network gains are too large"),
        ({"slew": np.array([1e-9])}, "cannot resolve the slew of u0"),
        ({"queue": 10_000}, "at most 8192"),
        ({"u_range": np.array([[1e6, 1e6 + 1]])}, "cannot resolve the range of u0"),
        ({"u_range": np.array([[0, np.inf]])}, "cannot resolve the range of u0"),
        ({"layers": sample(steepness=1e6).layers, "activation": "tanh"}, "weights are too large"),
    ],
)
def test_what_cannot_be_represented_is_refused(change, message):
    with pytest.raises(JobError, match=message):
        quantise(replace(CONTROLLERS["default"], **change))
