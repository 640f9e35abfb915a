"""The integer controller against the float one, which is its specification."""

from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest
from exported import CONTROLLERS, readings, run_twin
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.sample_controllers import sample
from tinydpc.autodiff import mlp
from tinydpc.errors import JobError
from tinydpc.export import fixed_mlp
from tinydpc.export.fixed import BAD_INPUT, CLAMPED, REFERENCE_CLIPPED, quantise, to_counts
from tinydpc.export.twin import Twin, sampled_error

quick = settings(max_examples=25, derandomize=True, deadline=None)
UNIT = np.array([[-1.0, 1.0]])


def first_order(update, linear, **changes):
    """One state, no preview, ranges of ±1: the columns are s, y, r, 1 and, in `update`, u."""
    c = sample(None, states=1, preview=0)
    matrices = {
        "start": np.zeros((1, 2)),
        "update": np.array([update]),
        "linear": np.array([linear]),
    }
    return replace(c, **{"y_range": UNIT, "r_range": UNIT, "u_range": UNIT, **matrices, **changes})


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
    shifted = replace(c, linear=c.linear + [0, 0, 0, 0.1])
    assert sampled_error(shifted, quantise(c)) == pytest.approx(0.05, abs=1e-6)


def test_a_pole_at_0_999_follows_its_closed_form():
    c = first_order([0.999, 0.001, 0, 0, 0], [1, 0, 0, 0])
    u, _ = run_twin(c, np.tile([0.7, 0.0], (3000, 1)))
    np.testing.assert_allclose(u[:, 0], 0.7 * (1 - 0.999 ** np.arange(3000)), atol=1e-5)


@pytest.mark.parametrize("activation", mlp.ACTIVATIONS)
def test_the_network_adds_exactly_nothing_at_the_target(activation):
    c = sample(activation=activation, steepness=3.0)
    features = c.features.copy()
    features[:5] = 0.0
    features[:5, 5], features[:5, 6] = 7.3, -7.3  # y - r[k]
    c = replace(c, features=features, linear=0 * c.linear, u_range=UNIT)
    rows = np.linspace(0.1, 1.4, 50)[:, None].repeat(c.preview + 2, axis=1)
    assert not run_twin(c, rows)[0].any()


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
    reach = f.network.limits
    for layer in f.network.layers:
        assert abs(layer.weights).max() <= 32767
        bound = abs(layer.weights) @ reach + abs(layer.bias)
        assert bound.max() < 2**31
        reach = np.full(bound.shape, 32768)
    assert 2 * bound.max() < 2**31  # net(z) - net(context * z)
    for linear in (f.start, f.features, f.demand, f.update):
        size = abs(linear.coefficients).astype(object)
        assert size.max() < 2**31
        assert (size[:, :-1].sum(axis=1) * 2**30 + size[:, -1] * 2**31 + 2**31).max() < 2**63
        assert (linear.limit * linear.gain).max() <= 2**30


def test_a_dead_neuron_stays_silent():
    layers = [
        (np.array([[1.0], [1.0]]), np.array([[0.0], [-50.0]])),
        (np.ones((1, 2)), np.zeros((1, 1))),
    ]
    network = fixed_mlp.quantise(layers, "relu")
    z = np.array([[-1.0, 0.0, 0.5, 1.0]])
    n = fixed_mlp.forward(network, (z * network.limits).astype(np.int64)) * network.unit
    np.testing.assert_allclose(n, np.maximum(z, 0), atol=3e-4)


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
    c = first_order([0, 0.8, 0, 0.5, 0], [0, 9, 0, 0], r_range=0.3 * UNIT)
    _, status = Twin(quantise(c)).step(np.array([[y]]), np.array([[r]]))
    assert status == expected


def test_a_clamped_feature_is_flagged_and_a_saturated_input_is_not():
    c = first_order([0, 0, 0, 0, 1], [0, 9, 0, 0], features=np.array([[0, 2.0, 0, 0]]))
    c = replace(c, layers=((np.zeros((1, 1)), np.zeros((1, 1))),), context=None)
    assert run_twin(c, np.array([[0.5, 0.0], [0.51, 0.0]]))[1] == [0, CLAMPED]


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
        {"context": None},
    ]
    hashes = {quantise(replace(c, **change)).hash for change in [{}, *changes]}
    assert len(hashes) == 1 + len(changes)
    assert quantise(replace(c, outputs=("angle",))).hash == quantise(c).hash


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"start": np.full((5, 2), np.nan)}, "NaN"),
        ({"update": np.full((5, 21), 1e6)}, "update gains are too large"),
        ({"u_range": np.array([[1e6, 1e6 + 1]])}, "cannot resolve the range of u0"),
        ({"u_range": np.array([[0, np.inf]])}, "cannot resolve the range of u0"),
        ({"layers": sample(steepness=1e6).layers, "activation": "tanh"}, "weights are too large"),
    ],
)
def test_what_cannot_be_represented_is_refused(change, message):
    with pytest.raises(JobError, match=message):
        quantise(replace(CONTROLLERS["default"], **change))
