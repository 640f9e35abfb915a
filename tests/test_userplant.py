"""The plant file: one physics on arrays and on the tape, and the files beside it."""

import sys

import numpy as np
import pytest

from tinydpc import models
from tinydpc.errors import InputError
from tinydpc.problem import userplant

HEAD = "import numpy as np\ndef plant(x, u, p):\n    "
TWO_INPUTS = "discrete = true\ninputs.v.limits = [-2, 2]\nparameters.gain.value = 3\n"


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("v = u[0]; v -= 0.2; return [v + u[0]]", lambda x, u, v: 2 * u - 0.2),
        ("g = p.gain; g *= 2; return [g * u[0] + p.gain]", lambda x, u, v: 6 * u + 3),
        ("p.gain *= 2; return [p.gain * u[0]]", lambda x, u, v: 6 * u),
        ("return [np.sum(u) - x[0]]", lambda x, u, v: u + v - x),
        ("return [u @ u]", lambda x, u, v: u**2 + v**2),
        ("a = 2 * x[0]; b = a; b += 1; return [a * b]", lambda x, u, v: 2 * x * (2 * x + 1)),
        ("u[1] = u[0]; x *= 2; return [x[0] + u[1]]", lambda x, u, v: 2 * x + u),
        ("return [np.sin(np.concatenate([x, u]))[2]]", lambda x, u, v: np.sin(v)),
        ("return np.array([[2.0, -1.0]]) @ u", lambda x, u, v: 2 * u - v),
    ],
)
@pytest.mark.parametrize("varied", [{}, {"gain": np.full(4, 3.0)}])
def test_arrays_and_the_tape_agree_and_nothing_is_changed(write_problem, body, expected, varied):
    model = models.build(write_problem(TWO_INPUTS, HEAD + body))
    signals = np.random.default_rng(0).normal(size=(3, 4))
    x, u = signals[:1].copy(), signals[1:].copy()
    on_arrays = model.step(x, u, model.parameters | varied)
    on_tape = models.simulate(model, x, u[None], varied)[0][1]
    np.testing.assert_allclose([on_arrays[0], on_tape[0]], [expected(*signals)] * 2)
    np.testing.assert_array_equal(np.vstack([x, u]), signals)
    assert np.all((model.parameters | varied)["gain"] == 3)


@pytest.mark.parametrize(
    "body",
    [
        "return [np.sum([x[0], u[0]])]",
        "return [x[0] + np.sum(u[0])]",
        "a = np.where(x[0] > 9, 0, x[0]); b = a; b += 1; return [a]",
        "return [x[0] + np.random.default_rng().normal()]",
        "return [x[0]]\ndef cost(x, u, r, p): return np.sum([x[0], r[0]])",
    ],
)
def test_a_plant_with_two_physics_is_refused(write_problem, body):
    p = write_problem(plant=HEAD + body)
    with pytest.raises(InputError, match="differs between arrays and the tape"):
        userplant.check(userplant.load(p.plant), p, np.zeros((1, 1)))


@pytest.mark.parametrize("name", ["values", "pop", "keys", "items", "copy"])
def test_a_parameter_may_have_the_name_of_a_method(write_problem, name):
    model = models.build(write_problem(f"parameters.{name} = 4", f"{HEAD}return [p.{name} * u[0]]"))
    assert model.dynamics(np.zeros((1, 1)), np.full((1, 1), 0.5), model.parameters) == 2


@pytest.mark.parametrize(
    ("plant", "wanted"),
    [
        (HEAD + "return x\ndef output(x, u, p): return x", r"output\(x, p\)"),
        (HEAD + "return x\ndef actuator(u, p): return u", r"actuator\(u\)"),
        ("def plant(t, x, u, p): return x", r"plant\(x, u, p\)"),
        ("", r"plant\(x, u, p\)"),
    ],
)
def test_wrong_arguments_are_told_the_right_ones(write_problem, plant, wanted):
    with pytest.raises(InputError, match=f"must define {wanted}"):
        models.build(write_problem(plant=plant))


def test_each_plant_imports_its_own_neighbour_afresh(tmp_path):
    path = list(sys.path)
    for folder, gain in (("a", 1), ("b", 2), ("a", 3)):
        (plant := tmp_path / folder / "plant.py").parent.mkdir(exist_ok=True)
        plant.write_text("from motor import GAIN\ndef plant(x, u, p): return x")
        plant.with_name("motor.py").write_text(f"GAIN = {gain}")
        assert userplant.load(str(plant))["GAIN"] == gain
    assert sys.path == path and "motor" not in sys.modules


def test_the_fingerprint_that_stored_models_hold_never_changes(write_problem):
    rng = np.random.RandomState(0)
    x, u = (np.ldexp(rng.rand(4096) - 0.5, rng.randint(-12, 22, 4096)) for _ in "xu")
    assert userplant.fingerprint(write_problem()) == (u - x).astype("<f4").tobytes()
