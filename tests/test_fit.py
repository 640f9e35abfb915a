"""Logs that mislead a simple fit, each made by scipy from a known plant."""

import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from scipy import linalg, signal

from tinydpc import models, sysid
from tinydpc.errors import InputError
from tinydpc.fit import evidence, predictor
from tinydpc.logs import records
from tinydpc.logs.records import Record

MOTOR = "def plant(x, u, p): return [x[1], (p.gain * u[0] - x[1]) / p.lag]"
TWO_LAGS = "def plant(x, u, p): return [(x[1] - x[0]) / p.lag, (p.gain * u[0] - x[1]) / p.first]"
NO_EQUATIONS = "period = 0.1\ninputs.u.limits = [-2, 2]\noutputs.y.setpoints = [-1, 1]"


def steps(rng, samples=600, low=-1.0):
    return np.repeat(rng.uniform(low, 1, samples // 15), 15)


def respond(u, bottom=(0.7, 1), late=0, period=0.1):
    """The exact response of 1.5 / bottom(s) to u, `late` samples later."""
    b, a, _ = signal.cont2discrete(([1.5], bottom), period)
    return signal.lfilter(np.r_[np.zeros(late), b[0]], a, u)


def log(rng, y, u, noise=0.01, **more):
    return Record("log", (y + noise * rng.normal(size=len(y)))[:, None], u[:, None], **more)


def lag_log(seed=0, **options):
    rng = np.random.default_rng(seed)
    u = steps(rng)
    return log(rng, respond(u, **options), u)


def identify(problem, record):
    """Validated on the same record, which spares the second fit."""
    return sysid.identify(problem, [record], record)


def assert_true_plant(model, rel=0.02, gain=1.5):
    found = [model.parameters["gain"], model.parameters["lag"]]
    np.testing.assert_allclose(found, [gain, 0.7], rtol=rel)


@settings(max_examples=20)
@given(st.integers(0, 1000))
def test_the_filter_s_gain_matches_scipy_s_riccati_solution(seed):
    rng = np.random.default_rng(seed)
    a, c, q = 0.6 * rng.normal(size=(3, 3)), rng.normal(size=(2, 3)), rng.uniform(0.1, 2, 3)
    p = linalg.solve_discrete_are(a.T, c.T, np.diag(q**2), np.eye(2))
    expected = p @ c.T @ np.linalg.inv(np.eye(2) + c @ p @ c.T)
    np.testing.assert_allclose(predictor.kalman(a[None], c[None], q[None])[0], expected, atol=1e-6)


def test_joined_segments_are_one_simulation(write_problem):
    rng = np.random.default_rng(0)
    u = steps(rng)
    model = models.build(write_problem("substeps = 4"), {"gain": 1.5, "lag": 0.7})
    joined = predictor.Predictor(model, [log(rng, respond(u), u, noise=0)])
    start = replace(joined.guess, starts=0 * joined.guess.starts)  # right only at the first sample
    errors, _ = joined.linearise(start, np.zeros(len(start.values)), filtered=False)
    np.testing.assert_allclose(errors[:, 0, 0], 0, atol=1e-6)


def test_a_drifting_load_under_feedback_does_not_bias_the_fit(write_problem):
    rng, pole, x, integral, rows = np.random.default_rng(0), np.exp(-0.1 / 0.7), 0.0, 0.0, []
    loads = signal.lfilter([0.03], [1, -0.995], rng.normal(size=1500))
    for reference, load in zip(np.repeat(rng.uniform(-0.5, 0.5, 30), 50), loads, strict=True):
        y = x + 0.003 * rng.normal()
        integral += 0.2 * (reference - y)
        rows.append((y, u := np.clip(1.5 * (reference - y) + integral, -2, 2)))
        x = pole * x + 1.5 * (1 - pole) * (u + load)
    p = write_problem()
    found = identify(p, records.of(p, "log", np.array(rows)))
    assert_true_plant(found.model, rel=0.08)
    assert abs(found.model.parameters["gain"] - 1.5) < 3 * found.errors["gain"]
    assert found.verdict["method"] == "prediction error"


@pytest.mark.parametrize("load", ["drifting", "constant"])
def test_an_undeclared_load_in_open_loop_is_not_taken_for_gain(write_problem, load):
    rng = np.random.default_rng(0)
    u = steps(rng, low=0)
    added = np.cumsum(0.005 * rng.normal(size=600)) if load == "drifting" else 0.5
    assert_true_plant(identify(write_problem(), log(rng, respond(u + added), u)).model, rel=0.03)


def test_declared_disturbances_are_read_from_the_log_or_estimated(write_problem):
    changes = """disturbances.wind = { range = [-1, 1], measured = true }
    disturbances.load.range = [0, 2]"""
    plant = "def plant(x, u, p): return [(p.gain * (u[0] + p.wind) + p.load - x[0]) / p.lag]"
    rng = np.random.default_rng(0)
    u, wind, load = steps(rng), np.sin(np.arange(600) / 9), np.linspace(0.1, 0.4, 600)
    record = log(rng, respond(u + wind + load), u, d=wind[:, None])
    record.d[77] = 9999
    found = identify(write_problem(changes, plant), record)
    assert_true_plant(found.model)
    assert list(found.document()["parameters"]) == ["gain", "lag"]


@settings(max_examples=4, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(late=st.integers(1, 40), seed=st.integers(0, 99))
def test_dead_time_is_found_undeclared(write_problem, late, seed):
    model = sysid.fit(models.build(write_problem()), [lag_log(seed, late=late)]).model
    assert model.dead_time["u"] == pytest.approx(0.1 * late, abs=0.01)
    assert_true_plant(model)


def test_dead_time_may_be_a_fraction_of_the_period(write_problem):
    rng = np.random.default_rng(0)
    u = steps(rng)
    y = respond(np.repeat(u, 10), late=24, period=0.01)[::10]
    found = identify(write_problem(), log(rng, y, u))
    assert found.document()["dead_time"]["u"] == pytest.approx(0.24, abs=0.005)


def test_dead_time_is_not_invented_and_a_fixed_one_stays(write_problem):
    assert identify(write_problem(), lag_log()).model.dead_time == {"u": 0}
    p = write_problem("inputs.u.dead_time = { value = 0.2, fixed = true }")
    found = identify(p, lag_log(late=5))
    assert found.model.dead_time == {"u": 0.2}
    assert found.verdict["left_to_inputs"]["y"] > 0.1 and "leaves something out" in str(found)


def test_an_integrating_plant_may_wander_far_from_its_setpoints(write_problem):
    rng = np.random.default_rng(0)
    u = steps(rng, low=0)
    found = identify(write_problem("states.v = {}", MOTOR), log(rng, respond(u, (0.7, 1, 0)), u))
    assert_true_plant(found.model)
    assert "not stable" in found.held_out.method


def test_an_unstable_plant_may_start_on_its_stop(write_problem):
    rng, pole, x, rows = np.random.default_rng(0), np.exp(0.1 / 0.7), 0.0, [(1.5, -0.5)] * 40
    for shake in 0.4 * steps(rng):
        rows.append((y := x + 0.003 * rng.normal(), u := shake - 2 * y))
        x = pole * x + 1.5 * (pole - 1) * u
    p = write_problem(plant="def plant(x, u, p): return [(p.gain * u[0] + x[0]) / p.lag]")
    assert_true_plant(identify(p, records.of(p, "log", np.array(rows))).model)


def test_wild_samples_spoil_neither_the_fit_nor_its_score(write_problem):
    record = lag_log()
    record.y[[0, 90, 200, 201, 202, 333], 0] = [1e6, -50, 99, 99, 99, np.nan]
    record.u[[50, 410], 0] = [800, 0]
    found = identify(write_problem(), record)
    assert_true_plant(found.model)
    assert found.held_out.fit[0] > 95 and "without 5 wild" in found.held_out.method


def test_an_output_may_be_sampled_less_often_than_the_input(write_problem):
    record = lag_log()
    record.y[np.arange(600) % 5 > 0] = np.nan
    assert_true_plant(identify(write_problem(), record).model)


def test_the_fit_does_not_depend_on_units(write_problem):
    record = lag_log(late=3)
    tiny = write_problem("outputs.y.setpoints = [-1e-9, 1e-9]\nparameters.gain.value = 1e-9")
    model = identify(tiny, replace(record, y=1e-9 * record.y)).model
    assert_true_plant(model, gain=1.5e-9)
    assert model.dead_time["u"] == pytest.approx(0.3, abs=0.01)


@pytest.mark.parametrize("period", [0.025, 0.3])
def test_an_ode_is_fitted_at_the_log_s_period(write_problem, period):
    record = replace(lag_log(late=2, period=period), period=period)
    found = identify(write_problem(), record)
    assert_true_plant(found.model)
    assert found.model.dead_time["u"] == pytest.approx(2 * period, rel=0.05)
    assert (found.model.problem.period, found.held_out.period) == (0.1, period)
    with pytest.raises(InputError, match="a discrete plant needs its own"):
        identify(write_problem("discrete = true"), record)


def test_an_output_that_ignores_the_input_is_refused(write_problem):
    rng = np.random.default_rng(0)
    record = log(rng, np.cumsum(0.02 * rng.normal(size=600)), steps(rng))
    with pytest.raises(sysid.Refused, match="the input does not explain the output y") as refusal:
        identify(write_problem(), record)
    assert "gain" in str(refusal.value.result)
    assert refusal.value.result.verdict["input_explains"] == {"y": False}


def test_an_output_that_another_sensor_foretells_is_still_explained(write_problem):
    changes = """states.flow = {}\noutputs.flow = {}\nparameters.lag.value = 10"""
    plant = "def plant(x, u, p): return [(p.gain * x[1] - x[0]) / p.lag, (u[0] - x[1]) / 0.7]"
    rng, p = np.random.default_rng(0), write_problem(changes, plant)
    u = steps(rng)
    y = np.c_[respond(u, np.convolve([20, 1], [0.7, 1])), respond(u) / 1.5]
    record = Record("log", y + [0.005, 0.001] * rng.normal(size=y.shape), u[:, None])
    assert identify(p, record).model.parameters["lag"] == pytest.approx(20, rel=0.03)


@pytest.mark.parametrize("guesses", [(0.3, 2.5), (2.5, 0.3)])
def test_two_lags_in_series_keep_the_order_of_their_guesses(write_problem, guesses):
    rng = np.random.default_rng(0)
    u = steps(rng)
    record = log(rng, respond(u, np.convolve([0.4, 1], [1.6, 1]), late=5), u)
    changes = "states.v = {{}}\nparameters.lag.value = {}\nparameters.first = {}".format(*guesses)
    p = write_problem(changes, TWO_LAGS)
    values = sysid.fit(models.build(p), [record]).point.values
    expected = (0.4, 1.6) if guesses[0] < guesses[1] else (1.6, 0.4)
    assert (values["lag"], values["first"]) == pytest.approx(expected, rel=0.05)

    swapped = models.build(p, {"gain": 1.5, "lag": expected[1], "first": expected[0]})
    start = sysid.fit(replace(swapped, dead_time={"u": 0.5}), [record])
    found = sysid._nearest(
        start, [start.point.at(dict(zip(("lag", "first"), guesses, strict=True)))]
    )
    assert found.point.values["lag"] == pytest.approx(expected[0], rel=0.05)
    assert found.rival.values["lag"] == pytest.approx(expected[1], rel=0.05)
    assert any("The log fits as well with lag = " in note for note in evidence.verdict(found)[2])


def test_a_disturbance_in_other_units_is_shown_beside_its_range(write_problem):
    p = write_problem("disturbances.wind = { range = [1, 2], measured = true }")
    with pytest.raises(InputError, match=r"wind runs from 90 to 90, outside its range \[1.0, 2.0]"):
        identify(p, replace(lag_log(), d=np.full((600, 1), 90.0)))


def test_a_guess_of_the_wrong_sign_is_named(write_problem):
    with pytest.raises(sysid.Refused, match=r"the sign of gain is wrong: the log fits 1\.(5|49)"):
        identify(write_problem("parameters.gain.value = -1"), lag_log())


def test_a_parameter_at_its_bound_is_named(write_problem):
    found = identify(write_problem("parameters.gain.bounds = [0, 1.4]"), lag_log())
    assert found.verdict["at_bound"] == ["gain"] and "gain ran to its bound" in str(found)


def test_an_angle_that_wraps_is_named(write_problem):
    rng = np.random.default_rng(0)
    u = steps(rng, low=0)
    record = log(rng, respond(u, (0.7, 1, 0)) % (2 * np.pi), u)
    with pytest.raises(InputError, match="an angle that wraps"):
        identify(write_problem("states.v = {}", MOTOR), record)


def test_given_matrices_are_said_not_to_be_fitted(write_problem):
    p = write_problem("states.x = {}\nlinear = { A = -1.43, B = 2.14, C = 1 }", base=NO_EQUATIONS)
    assert "none of them was fitted" in str(identify(p, lag_log()))


def test_with_no_equations_order_and_dead_time_are_chosen(write_problem):
    """The log is twice as fast as the controller, and has an offset and a measured disturbance."""
    p = write_problem("disturbances.wind = { range = [0, 2], measured = true }", base=NO_EQUATIONS)
    rng, bottom = np.random.default_rng(0), (0.04, 0.05, 1)
    u, wind = steps(rng), np.roll(steps(rng), 7)
    y = 0.3 + respond(u, bottom, late=8, period=0.05) + respond(0.2 * wind, bottom, period=0.05)
    found = identify(p, log(rng, y, u, d=1 + wind[:, None], period=0.05))
    saved = json.dumps(found.document(), default=np.ndarray.tolist)
    model = models.restore(p, json.loads(saved))
    assert list(model.problem.states) == ["x1", "x2"]
    assert model.dead_time["u"] == pytest.approx(0.4, abs=0.05)  # a zero can mimic one sample

    x, rest = model.operating_point(np.array([[0.3]]))
    assert rest.item() == pytest.approx(0, abs=0.01)
    poles = np.linalg.eigvals(model.linearise(x, rest)[0])
    np.testing.assert_allclose(np.sort(poles), np.sort(np.exp(0.1 * np.roots(bottom))), atol=0.003)
    _, y = models.simulate(model, x, np.ones((200, 1, 1)), {"wind": np.array([2.0])})
    assert y[-1].item() == pytest.approx(0.3 + 1.5 + 0.3, rel=0.01)
    with pytest.raises(InputError, match="identify needs a log"):
        models.build(p)
