"""The closed loop, its loss and its training."""

from dataclasses import replace
from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import linalg

from tinydpc import ROOT, dpc, models, problem, run_experiment
from tinydpc.autodiff import adamw
from tinydpc.autodiff.replay import Program
from tinydpc.control import controller, references, shape
from tinydpc.control.rig import Rig

BRIEF = "train = { steps = 24, batch = 8 }"


def small(path, **train):
    p = problem.load(ROOT / "examples" / path)
    model = models.for_control(models.virtual_rig(replace(p, train=replace(p.train, **train))))
    return dpc.Objective(replace(model, actuator=None), 0)  # rounding has no true derivative


@pytest.mark.parametrize(
    "path", ["aeropendulum", "tclab", "tanks", "paper/linear-6.toml", "paper/ode-12.toml"]
)
def test_the_gradient_of_a_whole_rollout_matches_differences(path):
    objective, rng = small(path, horizon=25, batch=40), np.random.default_rng(0)
    weights = {k: w + 0.01 * rng.normal(size=w.shape) for k, w in objective.design.weights.items()}
    scenario = objective.data(dpc.TRAINING).draw()
    # A settled plant has no error at all, and |e| has no derivative there.
    scenario["x"] = scenario["x"] + 0.01 * objective.region.x_scale * rng.random(
        scenario["x"].shape
    )
    slopes = Program(objective.with_gradient, weights | scenario, np.float64)({})

    def loss(name, change):  # in plain NumPy, with no tape
        w, design = weights | {name: weights[name] + change}, objective.design
        exact = {k: np.asarray(v, float) for k, v in scenario.items()}
        return objective.value(design.controller(w), exact)["loss"] + design.penalty(w)

    for name, w in weights.items():
        direction = 1e-7 * rng.normal(size=w.shape)
        expected = (loss(name, direction) - loss(name, -direction)) / 2
        assert np.sum(slopes[name] * direction) == pytest.approx(expected, rel=1e-4, abs=1e-14)


def test_the_loss_is_equation_2a():
    """Two samples of the paper's ODE policy with N = 12, summed by hand."""
    objective = small("paper/ode-12.toml", horizon=2, batch=1)
    x = np.array([[1.0, 3.5], [1.6, -1.0]])[..., None]
    u, integral = np.array([2.0, 3.7])[:, None, None], np.array([[0, 0.1], [0, 0.2]])[..., None]
    run = dpc.Trajectory(
        x,
        x[:, :1],
        integral,
        u,
        np.array([9, 1.7])[:, None, None],
        u / 1.85 - 1 + [[[0]], [[0.2]]],
        {},
    )
    scenario = objective.data(dpc.TRAINING).draw() | {"r": np.full((2, 1, 1), 1.2)}
    tracking = 10 * (0.2**2 + 0.4**2) + 0.1 * (3.5**2 + 1) + 6 * (0.1**2 + 0.2**2)
    effort, smoothing, terminal = 0.01 * (2**2 + 3.7**2), 10 * 1.7**2, 7 * 0.4**2
    penalties = (3.5 - 3) + (1.6 - 1.5) + 0.2 * 1.85
    expected = (tracking + effort + smoothing + terminal + penalties) / 2
    assert dpc.loss(objective.model, objective.region, run, scenario) == pytest.approx(expected)


def test_a_user_s_cost_is_added(write_problem):
    def loss(cost):
        plant = f"def plant(x, u, p): return [u[0] - x[0]]\ndef cost(x, u, r, p): return {cost}"
        objective = dpc.Objective(models.build(write_problem("loss.knee = 0", plant)), 0)
        scenario = objective.data(dpc.TRAINING).draw()
        return Program(objective.with_gradient, objective.design.weights | scenario)({})[
            "loss"
        ], scenario

    (without, scenario), (added, _) = loss("0 * x[0]"), loss("p.gain ** 0 * r[0] ** 2")
    assert added - without == pytest.approx(np.mean(scenario["r"] ** 2), rel=1e-4)


def test_the_observer_s_gain_is_kalman_s(write_problem):
    from tinydpc.control import lq

    p = np.eye(2)
    a, c, q, r = np.array([[0.9, 1], [0, 1]]), np.array([[1.0, 0]]), np.diag([0.1, 0.2]), np.eye(1)
    for _ in range(500):  # the filter's own recursion
        gain = p @ c.T @ linalg.inv(c @ p @ c.T + r)
        p = a @ (p - gain @ c @ p) @ a.T + q
    np.testing.assert_allclose(lq.kalman(a, c, q, r), gain)


@settings(max_examples=8)
@given(st.floats(0.8, 1.3), st.floats(0.3, 1.2), st.integers(0, 9))
def test_any_stable_loop_is_offset_free_on_a_wrong_plant(factor, setpoint, seed):
    """The network is untrained and the thrust is wrong, so only the controller's form can do it."""
    model = replace(models.virtual_rig(problem.load()), actuator=None)
    c = dpc.Objective(model, seed).first
    truth = replace(model, parameters=model.parameters | {"thrust": np.array(27.75 * factor)})
    rig = Rig(truth, np.zeros((3, 1)), np.zeros((1, 1)), 0)
    run = run_experiment.simulate(rig, c, np.full((700, 1), setpoint))
    assert run.y[-1, 0] == pytest.approx(setpoint, abs=3e-4)


@settings(max_examples=20)
@given(st.floats(-1e6, 1e6), st.floats(0, 1e3))
def test_input_limits_hold_by_construction(y, size):
    c = small("starter").first
    c = replace(c, layers=tuple((size * w, b) for w, b in c.layers))
    u, _, _ = controller.step(c, np.ones((len(c.update), 1)), np.array([[y]]), np.zeros((13, 1)))
    assert -12 <= u.item() <= 12


def test_references_start_where_the_last_ended_and_stay_in_range():
    last = np.random.default_rng(0).uniform(-1, 1, (1, 2000))
    r = references.continuation(last, 100, np.random.default_rng(1))[:, 0]
    moves = np.count_nonzero(np.diff(r, axis=0, prepend=last), axis=0)
    assert np.abs(r).max() <= 1 and np.median(np.abs(r[0] - last)) < 0.01
    assert {0, 1, 2, 100} <= set(moves)  # flat, one step, two steps, a smooth curve


def test_training_repeats_for_a_seed_and_lowers_the_loss(write_problem):
    model = models.build(write_problem(BRIEF))
    first, again, other = (dpc.train(model, seed) for seed in (1, 1, 2))
    np.testing.assert_array_equal(first.controller.layers[0][0], again.controller.layers[0][0])
    assert first.test_loss == again.test_loss != other.test_loss
    assert first.history[-1][2] < first.history[0][2]


def test_the_three_data_sets_differ():
    objective = small("paper/ode-6.toml")
    sets = [
        objective.data(stream).draw()["x"] for stream in (dpc.TRAINING, dpc.VALIDATION, dpc.TEST)
    ]
    assert len(np.unique(np.hstack(sets)[0])) == 9000


@pytest.mark.parametrize("ending", ["interrupted", "diverged"])
def test_the_best_checkpoint_survives(write_problem, monkeypatch, ending):
    model, calls, step = (
        models.build(write_problem(BRIEF.replace("24", "48"))),
        count(),
        adamw.AdamW.step,
    )
    whole = dpc.train(model)

    def spoiled(self, gradients, rate):
        if next(calls) == 9:
            self.theta[:] = np.nan
            if ending == "interrupted":
                raise KeyboardInterrupt
        return step(self, gradients, rate)

    monkeypatch.setattr(adamw.AdamW, "step", spoiled)
    cut_short = dpc.train(model)
    assert cut_short.ended == ending and cut_short.history[:3] == whole.history[:3]
    assert np.isfinite(cut_short.test_loss) and np.isfinite(cut_short.controller.layers[0][0]).all()


@pytest.mark.parametrize(
    ("gain", "net", "expected"),
    [
        ([-1, 0], lambda z: 0 * z[:1], 0),  # the LQ law itself
        ([0, 1], lambda z: 0 * z[:1], 0.5),  # it repeats its last input, and so rests anywhere
        ([0, 1], lambda z: -z[:1] - z[1:2] + 3 * z[-1:], 0),  # the network restores the LQ law
        # A kink in the innovation bends by 2 |n|, and the mean of |n| / size is sqrt(2 / pi).
        ([-1, 0], lambda z: np.abs(z[2:3]), 0.2 * 2 * np.sqrt(2 / np.pi)),
    ],
)
def test_the_shape_penalty_matches_worked_examples(gain, net, expected):
    lag = SimpleNamespace(a=np.diag([0.9, 1]), b=np.array([[0.1], [0]]), c=np.ones((1, 2)))
    probes = shape.draw(lag, 0, np.ones((6, 1)), np.ones((6, 1)), np.random.default_rng(0))
    found = shape.penalty(probes, net, np.array([gain]), np.array([[-1, 0]]))
    assert found == pytest.approx(expected, rel=0.06, abs=1e-9)
