"""The verdict, and what it keeps off a real board."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest

from tinydpc import ROOT, artifacts, commands, device, models, problem
from tinydpc.aeroshield import board
from tinydpc.control import default, plants, stability
from tinydpc.control.controller import Controller
from tinydpc.errors import InputError, JobError
from tinydpc.verify import margins, poles, trials, verdict

INTEGRATOR = "def plant(x, u, p): return [x[0] + u[0]]"


@given(st.integers(0, 600), st.integers(1, 50))
def test_the_confidence_bound_is_exact(kept, lost):
    expected = binomtest(kept, kept + lost, alternative="greater").proportion_ci(0.95).low
    assert verdict.lower_bound(kept, kept + lost, 0.95) == pytest.approx(expected, abs=1e-9)


def proportional(k):
    """u = k (r - y), for the lag's problem."""
    wide, none = np.array([[-9.0, 9.0]]), np.zeros((1, 0))
    return Controller(
        **{"period": 0.1, "preview": 0, "queue": 1, "outputs": ("y",), "inputs": ("u",)},
        **{"y_range": wide, "r_range": wide, "u_range": wide, "u_safe": np.zeros(1)},
        **{"slew": np.array([18.0]), "start": np.zeros((1, 2)), "predict": none},
        **{"gate": np.full((1, 1), 2.0), "features": np.array([[0, -0.5, 0.5, 0], [0, 0, 0, 1]])},
        **{"errors": 1, "gains": np.array([[2 * k, 0]]), "layers": (), "thresholds": ()},
        **{"activation": "relu", "guards": (), "update": np.zeros((0, 5))},
    )


@pytest.mark.parametrize(
    ("k", "gain", "delay"), [(0.4, 4, 3), (0.55, 3, 2), (0.9, 2, 1), (1.5, 1.25, 0)]
)
def test_poles_and_margins_match_the_closed_form(write_problem, k, gain, delay):
    """x' = x + u under u = -k x has its pole at 1 - k, and bears a gain of 2 / k.

    With d samples of delay it is stable while k < 2 sin(pi / (4 d + 2)): 1, 0.618, 0.445, 0.347.
    """
    model = models.build(write_problem("discrete = true", INTEGRATOR))
    region, c = plants.widened(model), proportional(k)
    assert np.hypot(*poles.of(model, region, c, np.array([[0.2]])).T).max() == pytest.approx(
        abs(1 - k)
    )
    found = margins.measure(model, region, c)
    assert (found.gain.min(), found.delay.min()) == (gain, delay)


@pytest.mark.parametrize(("k", "gain"), [(0.5, 1), (0.5, 0.2), (0.9, 3)])
def test_the_linear_loop_s_growth_matches_the_closed_form(write_problem, k, gain):
    model = models.build(write_problem("discrete = true", INTEGRATOR))
    region, c = plants.widened(model), proportional(k)
    matrix = stability.loop(model, region, c, stability.rests(model, region, c)[0], gain)
    assert stability.growth(matrix, 50) == pytest.approx(np.log(abs(1 - gain * k)), abs=1e-6)


def test_a_limit_cycle_behind_a_stable_rest_costs_the_margin(write_problem):
    """Near rest the input is weak, so the poles see a gain of 0.3 where large moves have 1.5."""
    plant = (
        "import numpy as np\ndef plant(x, u, p): return [x[0] + u[0] - 0.008 * np.tanh(100 * u[0])]"
    )
    model = models.build(write_problem("discrete = true", plant))
    region, c = plants.widened(model), proportional(1.5)
    assert np.hypot(*poles.of(model, region, c, np.array([[0.2]])).T).max() == pytest.approx(0.7)
    assert margins.measure(model, region, c).gain.min() == 1.25


def test_a_load_step_s_peak_and_recovery_match_the_closed_form(write_problem):
    """The load enters through a washout, so the error is its size, 1, times 0.5^k."""
    plant = "def plant(x, u, p): return [x[0] + u[0] + p.load - x[1], p.load + 0 * x[1]]"
    changes = "discrete = true\nstates.last = {}\ndisturbances.load.range = [-1, 1]"
    model = models.build(write_problem(changes, plant))
    (step,) = margins.load_steps(model, plants.widened(model), proportional(0.5))
    assert (step.name, step.size, step.peak, step.recovery) == (
        "load",
        1,
        pytest.approx(1, abs=1e-4),
        0.5,
    )


def test_only_what_no_input_could_prevent_is_excused(write_problem):
    """A load of 1 moves the lag by 1 - exp(-t), in 5 samples of dead time and 2 to react."""
    plant = "def plant(x, u, p): return [u[0] + p.load - x[0]]"
    model = models.build(
        write_problem("inputs.u.dead_time = 0.5\ndisturbances.load.range = [-1, 1]", plant)
    )
    region = plants.widened(model)
    found = plants.unavoidable(model, region, plants.given(region, {}, np.array([[5.0]])))
    assert found[0, 0, 0] == pytest.approx(1 - np.exp(-0.7), abs=1e-5)


@pytest.mark.parametrize(
    ("k", "lost", "moving"), [(0.5, False, False), (2.6, False, True), (-0.5, True, False)]
)
def test_runs_that_run_away_or_never_settle_are_found(write_problem, k, lost, moving):
    changes = (
        "discrete = true\n"
        "verify.runs = 20\ncontroller.preview = 0\nrobustness = { delay = 0, load = 0 }"
    )
    model = models.build(write_problem(changes, INTEGRATOR))
    found = trials.run(model, plants.widened(model), proportional(k), np.random.default_rng(0))
    assert (found.lost.all(), found.moving.all(), found.kept.all()) == (lost, moving, not lost)
    assert ("run away" in found.restless.text) == lost


def test_a_plant_that_could_run_away_must_hold_a_heavy_load(write_problem):
    """Proportional control rests 2.4 away from its setpoint under a load of 1.2."""
    model = models.build(
        write_problem("discrete = true\nverify.runs = 20\ncontroller.preview = 0", INTEGRATOR)
    )
    assert plants.heavy_load(model, plants.widened(model)).item() == pytest.approx(0.6 * 2)
    assert "heavy load" in verdict.examine(model, proportional(0.5), 0).failed


def test_an_output_with_no_weight_is_judged_by_its_cost(tmp_path):
    (tmp_path / "problem.toml").write_text(
        f"base = '{ROOT / 'examples/room/problem.toml'}'\n"
        "train.steps = 120\nverify.runs = 200\nidentify.samples = 1500"
    )
    commands.identify(tmp_path, out=tmp_path)
    commands.train(tmp_path, out=tmp_path)
    checks = {c["name"]: c for c in commands.verify(tmp_path, out=tmp_path)["checks"]}
    assert checks["own cost"]["passed"] and "not asked" in checks["steady offset"]["found"]


@pytest.fixture
def flashed(monkeypatch):
    """The ports that would have been written to."""
    ports = []
    monkeypatch.setattr(device, "flash", lambda image, port: ports.append(port))
    monkeypatch.setattr(device, "build_image", lambda c, folder: c / "dpc.c")
    monkeypatch.setattr(board, "check_model", lambda *_: None)  # the fixture is of a simulation
    return ports


def slack(c):
    return replace(c, gains=0 * c.gains)


def unstable(c):
    return replace(c, gains=c.gains * np.where(np.arange(c.gains.shape[1]) < c.errors, -1, 1))


def too_fast(c):
    """The LQ gain alone is stable and offset-free, but knows nothing of the limit on the rate."""
    return replace(c, layers=(), thresholds=())


@pytest.mark.parametrize(
    ("spoil", "fails", "passes"),
    [
        (slack, "steady offset", "integer error"),
        (unstable, "poles", "integer error"),
        (too_fast, "limits kept", "poles"),
    ],
)
def test_a_bad_policy_fails_and_stays_off_a_real_board(
    pendulum, flashed, capsys, spoil, fails, passes
):
    with (pendulum / "problem.toml").open("a") as file:
        file.write("verify.runs = 200")
    policy, fitted = (artifacts.load(pendulum / name) for name in ("policy.json", "model.json"))
    model = models.restore(problem.load(pendulum), fitted)
    design = default.build(model, plants.widened(model), np.random.default_rng(0))
    artifacts.save(
        pendulum / "policy.json", policy | {"controller": spoil(design.controller(design.weights))}
    )
    with pytest.raises(JobError, match="has not been verified"):
        commands.flash(pendulum, out=pendulum, port="/dev/ttyACM0")
    with pytest.raises(JobError, match=fails):
        commands.verify(pendulum, out=pendulum)
    found = json.loads((pendulum / "verification.json").read_text())
    assert {check["name"]: check["passed"] for check in found["checks"]}[passes]
    if spoil is too_fast:  # which limit, by how much, when, and on what plant
        report = " ".join(found["report"].split())
        assert re.search(
            r"(rate was \S+, \S+ past its limit of 3|angle was \S+, \S+ past its limit of 1.5),",
            report,
        )
        assert "s into a run, on a plant with" in report and "thrust x" in report
    for command in (commands.flash, commands.experiment):
        with pytest.raises(JobError, match="failed verification"):
            command(pendulum, out=pendulum, port="auto")
    assert flashed == []
    commands.flash(pendulum, out=pendulum, port="sim")
    commands.export(pendulum, out=pendulum, unverified=True)
    assert capsys.readouterr().out.count("This controller failed verification") == 2


def test_a_trained_policy_passes_and_is_flashed(pendulum, flashed, capsys):
    assert commands.verify(pendulum, out=pendulum)["passed"]
    assert "not a proof" in capsys.readouterr().out
    commands.flash(pendulum, out=pendulum, port="/dev/ttyACM0")
    assert flashed == ["/dev/ttyACM0"]


def test_new_criteria_need_a_new_verdict(pendulum, flashed):
    with (pendulum / "problem.toml").open("a") as file:
        file.write("verify.delay_margin = 15")
    with pytest.raises(JobError, match="has not been verified"):
        commands.flash(pendulum, out=pendulum, port="auto")


@pytest.mark.parametrize("port", ["sim", "emulator", "auto"])
@pytest.mark.parametrize(
    "change", ["states.rate.limits = [-8, 2]", "parameters.thrust.value = 9", "model"]
)
def test_a_stale_controller_is_refused_everywhere(pendulum, flashed, port, change):
    if change == "model":
        fitted = artifacts.load(pendulum / "model.json")
        fitted["parameters"]["thrust"] *= 1.1
        artifacts.save(pendulum / "model.json", fitted)
    else:
        with (pendulum / "problem.toml").open("a") as file:
            file.write(change)
    with pytest.raises(InputError, match="stale"):
        commands.flash(pendulum, out=pendulum, port=port)
    assert flashed == []
