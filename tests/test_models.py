"""Plants, integration and linearisation, against closed forms and scipy."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import signal
from scipy.integrate import solve_ivp

from tinydpc import ROOT, models, problem
from tinydpc.control import observer, plants
from tinydpc.errors import InputError

TWO_STATES = "states.z = {}"


def test_rk4_is_of_fourth_order():
    def error(steps):  # x' = -x^2 from 1 gives 1 / (1 + t)
        x = 1.0
        for _ in range(steps):
            x = models.rk4(lambda x: -(x**2), x, 1 / steps)
        return abs(x - 0.5)

    assert np.log2(error(20) / error(40)) == pytest.approx(4, abs=0.1)


@given(st.integers(0, 1000), st.floats(0.001, 1))
def test_zero_order_hold_matches_scipy(seed, period):
    a, b = np.hsplit(np.random.default_rng(seed).normal(size=(3, 5)), [3])
    expected = signal.cont2discrete((a, b, np.eye(3), np.zeros((3, 2))), period)
    np.testing.assert_allclose(
        np.hstack(models.zero_order_hold(a, b, period)), np.hstack(expected[:2]), atol=1e-10
    )


def test_table_1_linearises_to_equation_6():
    model = models.build(problem.load(ROOT / "examples/paper/linear.toml"))
    a, b, c = model.linearise(*model.operating_point(np.array([[np.pi / 6]])))
    np.testing.assert_allclose(a, [[0.9964, 0.0099], [-0.7204, 0.9835]], atol=5e-4)
    np.testing.assert_allclose(b[:, 0], [0.0023, 0.4645], atol=1e-4)  # not as printed; see the docs
    np.testing.assert_allclose(c, [[1, 0]], atol=1e-9)


def test_a_linearisation_keeps_its_cost_parameters_and_disturbances(write_problem):
    changes = "linearise_at = 0.5\ndisturbances.load.range = [-1, 1]\ninputs.u.dead_time = 0.3"
    plant = """def plant(x, u, p): return [(p.gain * u[0] + p.load - x[0]) / p.lag]
def cost(x, u, r, p): return p.gain * u[0]"""
    model = models.for_control(models.build(write_problem(changes, plant)))
    x, u, pole = np.array([[0.2, 0.2]]), np.array([[1.0, 1.0]]), np.exp(-0.1)
    varied = {"gain": np.array([1.0, 1.3]), "load": np.array([0.4, 0.0])}
    states, _ = models.simulate(model, x, u[None], varied)
    expected = 0.2 * pole + (1 - pole) * np.array([1.4, 1.3])
    np.testing.assert_allclose(states[1, 0], expected, rtol=1e-5)
    assert model.cost(x, u, x, model.parameters | varied).tolist() == [[1.0, 1.3]]
    assert model.discrete and model.delays.tolist() == [3]


def test_the_pendulum_follows_scipy_s_integrator():
    def slope(_, x):  # 1.5 V is 41 / 255 of full duty
        swing = 27.75 * x[2] ** 2 - 87.54 * np.sin(x[0]) - 0.382 * x[1] - 0.384 * np.tanh(20 * x[1])
        return [x[1], swing, 4.672 * (41 / 255 * 3.7**2 - 0.233 - x[2] ** 2)]

    states, _ = models.simulate(
        models.virtual_rig(problem.load()), np.zeros((3, 1)), np.full((100, 1, 1), 1.5)
    )
    expected = solve_ivp(slope, (0, 1), np.zeros(3), rtol=1e-10, atol=1e-12).y[:, -1]
    np.testing.assert_allclose(states[-1, :, 0], expected, atol=1e-3)


def test_a_stiff_plant_gets_enough_substeps(write_problem):
    model = models.build(write_problem("parameters.lag.value = 0.012"))
    states, _ = models.simulate(model, np.zeros((1, 1)), np.ones((1, 1, 1)))
    assert states[1].item() == pytest.approx(1 - np.exp(-0.1 / 0.012), abs=1e-3)


@pytest.mark.parametrize(
    "body",
    [
        "[u[0] - x[0], 1 - 2 * x[1]]",
        "np.array([u[0] - x[0], 1 - 2 * x[1]])",
        "(u[0] - p['gain'] * x[0], 1 - np.sum(x[1:], axis=0) - x[-1])",
        "np.diag([-1, -2]) @ x + np.array([u[0], 1 + 0 * u[0]])",
        "np.stack([u[0], np.ones_like(u[0]) - x[1]]) - np.log(np.exp(x))",
        "np.array([u[0], 1 - x[1]]) - np.where(x < 9, np.maximum(np.clip(x, -9, 9), -8), 0)",
        "[u[0] - (x[0] * np.exp(0 * x))[1], 1 - (np.array([[1], [2]]) * x)[1:][0]]",
    ],
)
def test_ordinary_numpy_spellings_give_one_plant(write_problem, body):
    model = models.build(
        write_problem(TWO_STATES, f"import numpy as np\ndef plant(x, u, p): return {body}")
    )
    states, _ = models.simulate(model, np.zeros((2, 3)), np.ones((10, 1, 3)))
    np.testing.assert_allclose(states[-1, :, 0], [1 - np.exp(-1), (1 - np.exp(-2)) / 2], atol=1e-5)
    assert model.operating_point(np.array([[0.3]]))[1].item() == pytest.approx(0.3)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return [u[0] if x[0] > 0 else 0]", r"line 3: .*np\.where"),
        ("return [max(x[0], 0)]", "np.maximum"),
        ("return [math.sin(x[0])]", r"line 3: .*write np\.sin"),
        ("dx = np.zeros(1); dx[0] = u[0]; return dx", "return a list"),
        ("return [p.gian]", "did you mean gain"),
        ("return [x[0], u[0]]", r"2 value\(s\) where 1"),
        ("return [np.interp(x[0], [0, 1], [0, 1])]", "np.interp cannot"),
        ("return x / np.array([1, 2])", "one entry at a time"),
        ("return [nothing]", "NameError"),
        ("return [", "cannot read"),
    ],
)
def test_a_faulty_plant_is_told_what_to_write(write_problem, body, message):
    with pytest.raises(InputError, match=message):
        models.build(
            write_problem(plant=f"import math, numpy as np\ndef plant(x, u, p):\n    {body}")
        )


def test_a_linear_model_can_be_given_as_matrices(write_problem):
    base = """period = 1\ndiscrete = true\nstates.x = {}\ninputs.u.limits = [0, 9]
    outputs.y.setpoints = [20, 22]\nlinear = { A = 0.5, B = 2, C = 2, x0 = 10, u0 = 3 }"""
    _, y = models.simulate(
        models.build(write_problem(base=base)), np.array([[10.0]]), np.full((3, 1, 1), 4.0)
    )
    assert y.ravel().tolist() == [20, 24, 26]


@pytest.mark.parametrize(
    ("changes", "slopes", "message"),
    [
        ("outputs.y.setpoints = [-1, 3]", "u[0] - x[0]", "y = 3 is unreachable"),
        ("states.x.limits = [0, 5]", "u[0] - x[0]", "unreachable with x within"),
        (TWO_STATES, "u[0] - x[0], x[1] + u[0]", "unobservable: z|controlled about rest"),
        (TWO_STATES, "u[0] - x[0] + x[1], x[1]", "controlled about rest.* z"),
        (TWO_STATES, "x[1], u[0] - x[1] - np.sign(x[1])", r"z is too quick.*np\.tanh\(z"),
        (TWO_STATES, "x[1] - x[0], 1e4 * (u[0] - x[1])", "z is too quick.* 1,000 of its time"),
    ],
)
def test_a_hopeless_problem_says_why(write_problem, changes, slopes, message):
    p = write_problem(changes, f"import numpy as np\ndef plant(x, u, p): return [{slopes}]")
    with pytest.raises(InputError, match=message):
        observer.design(models.build(p), plants.widened(models.build(p)))
