"""The default controller's form: what holds before any training."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import linalg

from tinydpc import ROOT, models, problem, run_experiment
from tinydpc.control import controller, default, guards, lq, observer, plants
from tinydpc.control.rig import Rig
from tinydpc.errors import InputError
from tinydpc.export.fixed import WILD_READING

LOADED = "def plant(x, u, p): return [(p.gain * u[0] + p.load - x[0]) / p.lag]"


def untrained(model, seed=0, shaken=0.0):
    rng = np.random.default_rng(seed)
    design = default.build(model, plants.widened(model), rng)
    return design.controller(
        {k: w + shaken * rng.normal(size=w.shape) for k, w in design.weights.items()}
    )


def example(name):
    return replace(models.virtual_rig(problem.load(ROOT / "examples" / name)), actuator=None)


def run(model, c, r, loads=0.0):
    """From the operating point, with no noise. `loads` is (time, disturbances + inputs)."""
    region = plants.widened(model)
    some = plants.given(region, {}, model.delays[:, None])
    loads = (loads + np.zeros((len(r), len(model.problem.disturbances) + 1)))[:, :, None]
    whole = run_experiment.follow(
        model, region, c, some, (region.x, region.u), r[:, None, None], loads
    )
    return run_experiment.column(whole, 0)


def test_the_steady_gain_is_that_of_kalman_s_recursion():
    p = np.eye(2)
    a, c, q, r = np.array([[0.9, 1], [0, 1]]), np.array([[1.0, 0]]), np.diag([0.1, 0.2]), np.eye(1)
    for _ in range(500):
        gain = p @ c.T @ linalg.inv(c @ p @ c.T + r)
        p = a @ (p - gain @ c @ p) @ a.T + q
    np.testing.assert_allclose(lq.kalman(a, c, q, r), gain)


@pytest.mark.parametrize("delay", [0, 2, 2.25])
def test_the_observer_finds_the_load_and_predicts_beyond_the_dead_time(write_problem, delay):
    """The truth is the lag's exact recursion. Both u and d count in twos, the input's scale."""
    changes = (
        f"inputs.u.dead_time = {delay / 10}\n"
        "disturbances.load.range = [-1, 1]\nstates.x.range = [-1, 1]"
    )
    model = models.build(write_problem(changes, LOADED))
    o, pole, whole = observer.design(model, plants.widened(model)), np.exp(-0.1), int(delay)
    u, x, prior = np.random.default_rng(0).uniform(-1, 1, 305), [0.0] * 4, np.zeros((2, 1))
    for k in range(3, 303):
        felt = (1 - delay % 1) * u[k - whole] + delay % 1 * u[k - whole - 1]
        x.append(pole * x[-1] + (1 - pole) * (2 * felt + 0.3))
    for k in range(3, 300):
        estimate, _ = o.correct(prior, np.array([[x[k]]]), o.kalman)
        prior = o.advance(estimate, u[k - 3 : k + 1][::-1, None, None])
    np.testing.assert_allclose(estimate[:, 0], [x[299], 0.3 / 2], atol=1e-4)
    xt, ut = o.target @ [0.5, 0.3 / 2]
    assert (xt, 2 * ut) == pytest.approx((0.5, 0.2), abs=1e-4)
    ahead = o.beyond_delay(estimate[:1] - xt, u[298 - whole : 299][::-1, None] - ut)
    assert ahead.item() + xt == pytest.approx(x[299 + whole], abs=1e-4)


@settings(max_examples=5)
@given(st.floats(0.8, 1.3), st.floats(0.3, 1.2), st.integers(0, 9))
def test_any_stable_loop_is_offset_free_on_a_wrong_plant(factor, setpoint, seed):
    """The network is untrained and the thrust is wrong, so only the controller's form can do it."""
    model = example("aeropendulum")
    truth = replace(model, parameters=model.parameters | {"thrust": np.array(27.75 * factor)})
    rig = Rig(truth, np.zeros((3, 1)), np.zeros((1, 1)), 0)
    found = run_experiment.simulate(rig, untrained(model, seed), np.full((700, 1), setpoint))
    assert found.y[-1, 0] == pytest.approx(setpoint, abs=3e-4)


@pytest.mark.parametrize("activation", ["relu6", "tanh", "sigmoid"])
def test_no_activation_leaves_an_offset(write_problem, activation):
    model = models.build(write_problem(f"controller.activation = '{activation}'"))
    found = run(model, untrained(model, shaken=0.03), np.full(300, 0.7), 0.2)
    assert found.y[-1, 0] == pytest.approx(0.7, abs=1e-3)


@settings(max_examples=10)
@given(st.integers(0, 99), st.floats(0.1, 1.3))
def test_the_network_is_silent_near_any_target_whatever_its_weights(seed, setpoint):
    model = example("aeropendulum")
    c, r = untrained(model, seed, shaken=0.3), np.array([[setpoint]])
    memory = controller.steady_memory(c, r, model.operating_point(r)[1])
    window = np.tile(controller.scale_reference(c, r), (13, 1))

    def neural(error):
        both = (
            controller.step(k, replace(memory, innovation=r), r + error, window)[1]
            for k in (c, replace(c, layers=()))
        )
        return np.subtract(*both).item()

    assert neural(1e-4) == neural(-1e-4) == 0 and (neural(0.3) or neural(-0.3))


@settings(max_examples=10)
@given(st.floats(-1e6, 1e6), st.floats(0, 1e3))
def test_input_limits_hold_by_construction(y, size):
    c = untrained(example("starter"))
    c, y = replace(c, layers=tuple((size * w, b) for w, b in c.layers)), np.array([[y]])
    u, _, _ = controller.step(c, controller.first_memory(c, y), y, np.zeros((13, 1)))
    assert -12 <= u.item() <= 12


def test_the_slew_is_kept_by_construction(write_problem):
    model = models.build(write_problem("inputs.u.slew = 0.5"))
    found = run(model, untrained(model), np.repeat([1.0, -1.0], 200))
    assert np.abs(np.diff(found.u[:, 0])).max() == pytest.approx(0.05, rel=1e-4)
    assert found.y[-1, 0] == pytest.approx(-1, abs=0.01)


@pytest.mark.parametrize("error", [0.3, -5, 1e20])
def test_one_wrong_reading_is_skipped_and_flagged(write_problem, error):
    c = untrained(models.build(write_problem()))
    shipped, y = run_experiment.Shipped(c, 1), np.zeros((1, 1))
    u = [shipped(c, None, y + error * (k == 5), np.zeros((13, 1)))[0].item() for k in range(9)]
    assert np.abs(u).max() < 1e-4
    assert [status.item() for _, status in shipped.seen] == [
        WILD_READING * (k == 5) for k in range(9)
    ]


def test_a_long_dead_time_is_controlled_as_if_it_were_absent(write_problem):
    """After a step, the inputs are those of the plant without it, and the output follows late."""
    found = []
    for seconds in (0, 8):
        model = models.build(
            write_problem(
                f"inputs.u.dead_time = {seconds}\ncontroller = {{ preview = 0, form = 'lqi' }}"
            )
        )
        found.append(run(model, untrained(model), np.repeat([0.0, 0.5], [5, 195])))
    np.testing.assert_allclose(found[1].u, found[0].u, atol=1e-3)
    np.testing.assert_allclose(found[1].y[80:], found[0].y[:-80], atol=1e-3)


def test_a_measured_disturbance_is_answered_before_it_shows(write_problem):
    peaks = []
    for measured in ("false", "true"):
        changes = (
            f"disturbances.load = {{ range = [-1, 1], measured = {measured} }}\n"
            "controller.form = 'lqi'"
        )
        model = models.build(write_problem(changes, LOADED))
        loads = np.outer(np.arange(100) >= 20, [0.8, 0])
        peaks.append(np.abs(run(model, untrained(model), np.zeros(100), loads).y[:, 0]).max())
    assert peaks[1] < 0.5 * peaks[0]


def test_a_guard_keeps_the_servo_s_current_before_any_training():
    model = example("servo")
    c, r = untrained(model), np.repeat([3.0, -3.0], 300)
    current = [np.abs(run(model, k, r).x[:, 2]).max() for k in (c, replace(c, guards=()))]
    assert 2.5 < current[0] < 3 < current[1]


def test_a_state_that_the_input_moves_through_another_has_no_guard():
    model = example("aeropendulum")
    region = plants.widened(model)
    assert guards.bands(model, region, observer.design(model, region)) == []


def test_the_controller_does_not_depend_on_the_output_s_unit(write_problem):
    plant, found = "def plant(x, u, p): return [x[1], (p.gain * u[0] - x[1]) / p.lag]", []
    for unit in (1, 1e-9):
        changes = f"outputs.y = {{ setpoints = [{-unit}, {unit}], noise = {0.002 * unit} }}\n"
        model = models.build(
            write_problem(f"{changes}states.v = {{}}\nparameters.gain.value = {unit}", plant)
        )
        found.append(run(model, untrained(model), np.full(60, 0.7 * unit)).u)
    np.testing.assert_allclose(*found, atol=2e-3)


def test_a_unicycle_is_told_that_it_cannot_be_controlled_about_rest(write_problem):
    plant = (
        "import numpy as np\n"
        "def plant(x, u, p): return [u[0] * np.cos(x[2]), u[0] * np.sin(x[2]), u[1]]"
    )
    changes = "states.side = {}\nstates.heading = {}\ninputs.turn.limits = [-1, 1]"
    with pytest.raises(InputError, match="cannot be controlled about rest.*side"):
        plants.widened(models.build(write_problem(changes, plant)))


def test_a_recording_whose_regulator_loses_the_plant_says_so(write_problem):
    plant = "def plant(x, u, p): return [20 * x[0] + 11 * u[0]]"
    model = models.build(write_problem("inputs.u.dead_time = 0.3\nidentify.samples = 300", plant))
    assert "own regulator" in run_experiment.excite(model, 0).stopped


def test_an_emulated_rig_has_its_dead_time(write_problem):
    rig = Rig(
        models.build(write_problem("inputs.u.dead_time = 0.25")),
        np.zeros((1, 1)),
        np.zeros((1, 1)),
        0,
    )
    for _ in range(10):
        rig.advance(1.0, 0.07)
    assert rig.measure().item() == pytest.approx(1 - np.exp(-0.45), abs=1e-6)
