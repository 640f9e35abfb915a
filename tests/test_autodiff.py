"""Gradients against central differences of plain NumPy, in float64."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit

from tinydpc.autodiff import mlp, rules
from tinydpc.autodiff.adamw import AdamW
from tinydpc.autodiff.replay import BLOCK, Program
from tinydpc.autodiff.tape import stop_gradient
from tinydpc.errors import InputError

UNARY = "positive negative square sqrt exp log log10 log1p sin cos tan arcsin arccos arctan sinh"
UNARY += " cosh tanh radians deg2rad degrees rad2deg absolute sign floor ceil rint"
BINARY = "add subtract multiply divide power arctan2 hypot maximum minimum"
PRIMITIVES = {
    **{name: lambda a, b, name=name: getattr(np, name)(a) for name in UNARY.split()},
    **{name: getattr(np, name) for name in BINARY.split()},
    "sigmoid": lambda a, b: expit(a),
    "matmul": lambda a, b: a @ b.T,
    "transpose": lambda a, b: a.T @ a,
    "clip": lambda a, b: np.clip(a, b - 0.1, b + 0.1),
    "where": lambda a, b: np.where((a > b) & (a < 0.8), a * a, b),
    "sum": lambda a, b: np.sum(a, axis=0) * np.sum(b) + np.mean(a, axis=1)[0],
    "broadcast": lambda a, b: a * b[0] + np.sum(b, axis=1, keepdims=True),
    "expand": lambda a, b: np.stack([a, b * b, a]),
    "reshape": lambda a, b: np.stack([a[1]]) * b[2],
    "rows": lambda a, b: np.concatenate([a, np.ones((1, 4)), np.stack([b[2], a[-1], b[2]])]),
    "slices": lambda a, b: a[1:] * a[:-1] + b[1:2] + b[:][0],
    "overlapping slices": lambda a, b: np.concatenate([a[:2], a[1:] * a[1], a[1:1], b[1:2]]),
    "slices of a join": lambda a, b: np.concatenate([a, b])[2:4] * np.concatenate([b, a])[3:5],
    "masks": lambda a, b: np.where((a > b)[1], a, b * b) + np.stack([a > b, b])[0] * b,
    "numbers": lambda a, b: np.minimum(a, 0.5) * np.maximum(0.4, b) * np.full((2, 1, 1), 3.0),
    "neutral": lambda a, b: (a * 1 + 0 - np.zeros(4)) / 1 + np.zeros((3, 3)) @ b + (0 - b) + 1 / a,
}


def differences(f, arrays):
    slopes = {name: np.zeros_like(array) for name, array in arrays.items()}
    for name, array in arrays.items():
        for index in np.ndindex(array.shape):
            step = np.zeros_like(array)
            step[index] = 1e-6
            up, down = f(arrays | {name: array + step}), f(arrays | {name: array - step})
            slopes[name][index] = (up - down) / 2e-6
    return slopes


def assert_matches_numpy(f, arrays):
    def with_gradient(v):
        loss = f(v)
        slopes = rules.gradient(loss, list(v.values()))
        return {"loss": loss} | dict(zip(v, slopes, strict=True))

    program = Program(with_gradient, {name: 0.9 * a for name, a in arrays.items()}, np.float64)
    program({})  # a replay must not depend on what the buffers held before
    out = program(arrays)
    assert out["loss"] == pytest.approx(f(arrays), rel=1e-12, abs=1e-12)
    for name, slope in differences(f, arrays).items():
        np.testing.assert_allclose(out[name], slope, rtol=1e-5, atol=1e-6)


def two_arrays(seed):
    return dict(zip("ab", np.random.default_rng(seed).uniform(0.1, 0.9, (2, 3, 4)), strict=True))


@pytest.mark.parametrize("name", PRIMITIVES)
def test_each_primitive_matches_differences(name):
    assert_matches_numpy(lambda v: np.sum(np.sin(PRIMITIVES[name](v["a"], v["b"]))), two_arrays(0))


def test_every_rule_is_tested():
    assert set(rules.RULES) - set(PRIMITIVES) == {"stop"}


def test_stop_gradient_passes_the_value_only():
    def f(v):
        return {"slope": rules.gradient(v["x"] * stop_gradient(v["x"]), [v["x"]])[0]}

    assert Program(f, {"x": 3.0})({})["slope"] == 3


STEPS = [
    lambda a, b: a + b,
    lambda a, b: np.tanh(a * b),
    lambda a, b: expit(a) - b[1],
    lambda a, b: np.stack([a[2], b[0], a[2]]),
    lambda a, b: np.sin(a @ b.T) @ a / 3,
    lambda a, b: np.clip(a, -0.37, 0.61) + np.maximum(b, 0.23),
    lambda a, b: np.where(a > 0.43, b, -a),
    lambda a, b: np.concatenate([a[1:], b[:1]]) * np.sum(b, axis=0) / 3,
    lambda a, b: (a[:1].T @ b[1:2]).T[1:] - a,
]


@given(st.lists(st.tuples(st.sampled_from(STEPS), st.integers(0), st.integers(0)), max_size=12))
def test_random_graphs_survive_the_reuse_of_buffers(steps):
    def f(v):
        values = list(v.values())
        for step, i, j in steps:
            values.append(step(values[i % len(values)], values[j % len(values)]))
        return np.sum(values[-1] * values[len(values) // 2])

    assert_matches_numpy(f, two_arrays(1))


@pytest.mark.parametrize("activation", mlp.ACTIVATIONS)
def test_network_gradients_match_differences(activation):
    rng = np.random.default_rng(2)
    z, weights = 8 * rng.normal(size=(3, 5)), mlp.named(mlp.initialise([3, 6, 4, 2], rng))
    weights = {name: w + 0.1 for name, w in weights.items()}
    assert_matches_numpy(lambda v: np.sum(mlp.forward(mlp.layers_of(v), activation, z)), weights)


@pytest.mark.parametrize("inner", [1, 3])
@pytest.mark.parametrize("batch", [BLOCK, BLOCK + 1, 2 * BLOCK + 500])
def test_a_long_batch_gives_the_same_products(inner, batch):
    """For L = sum(c * (w z)), dL/dw = c z' and dL/dz = w' c."""
    rng = np.random.default_rng(3)
    w, z, c = (rng.normal(size=shape) for shape in [(4, inner), (inner, batch), (4, batch)])

    def f(v):
        y = v["w"] @ v["z"]
        dw, dz = rules.gradient(np.sum(c * y), [v["w"], v["z"]])
        return {"y": y, "dw": dw, "dz": dz}

    out = Program(f, {"w": w, "z": z}, np.float64)({})
    for name, expected in {"y": w @ z, "dw": c @ z.T, "dz": w.T @ c}.items():
        np.testing.assert_allclose(out[name], expected, atol=1e-10)


@pytest.mark.parametrize("limit", [np.maximum, np.minimum, lambda x, b: np.clip(x, b, 3.0)])
@pytest.mark.parametrize("bound", [0.5, -np.inf, np.inf, np.nan, np.arange(5.0)])
def test_limits_treat_nan_and_infinity_as_numpy_does(limit, bound):
    x = np.array([np.nan, -np.inf, 0.0, 2.0, np.inf])
    out = Program(lambda v: {"y": limit(v["x"], bound)}, {"x": x})({})
    np.testing.assert_array_equal(out["y"], limit(x, bound))


def test_an_input_changed_in_place_is_read_again():
    x = np.ones(2)
    program = Program(lambda v: {"y": 2 * v["x"]}, {"x": x})
    x += 1
    assert program({"x": x})["y"].tolist() == [4, 4]


def test_a_function_with_no_rule_is_named():
    with pytest.raises(InputError, match="np.cbrt cannot be differentiated"):
        Program(lambda v: {"y": rules.gradient(np.cbrt(v["x"]), [v["x"]])[0]}, {"x": 1.0})


def test_adamw_matches_a_worked_example():
    """From 1, with gradients 0.5 then -1, a rate of 0.1 and a decay of 0.01.

    Step 1: m^ = 0.5, v^ = 0.25, so w = 1 - 0.1 (1 + 0.01) = 0.899.
    Step 2: m^ = -0.055 / 0.19 = -0.289474, v^ = 0.012475 / 0.0199 = 0.626884,
    so w = 0.899 - 0.1 (-0.365608 + 0.00899) = 0.934662.
    """
    optimiser = AdamW({"w": np.ones(1)}, decay=0.01)
    for gradient, expected in ((0.5, 0.899), (-1.0, 0.934662)):
        assert optimiser.step({"w": np.array([gradient])}, 0.1)
        assert optimiser.weights["w"][0] == pytest.approx(expected, abs=1e-6)
    assert not optimiser.step({"w": np.array([np.nan])}, 0.1)
    assert optimiser.weights["w"][0] == pytest.approx(0.934662, abs=1e-6)
