"""The verdict, and what it keeps off a real board."""

import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest

from tinydpc import artifacts, commands, device, dpc, models, problem
from tinydpc.control.controller import Controller
from tinydpc.errors import InputError, JobError
from tinydpc.verify import poles, verdict


@given(st.integers(0, 600), st.integers(1, 50))
def test_the_confidence_bound_is_exact(kept, lost):
    expected = binomtest(kept, kept + lost, alternative="greater").proportion_ci(0.95).low
    assert verdict.lower_bound(kept, kept + lost, 0.95) == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize(("k", "gain", "delay"), [(0.5, 4.0, 2), (0.8, 2.5, 1), (1.5, 4 / 3, 0)])
def test_margins_match_the_closed_form(k, gain, delay):
    """x' = x + u under u = -k x has its pole at 1 - k, and bears a gain of 2 / k.

    With d samples of delay it is stable while k < 2 sin(pi / (4 d + 2)): 1, 0.618, 0.445.
    """
    unit = np.array([[-1.0, 1.0]])
    c = Controller(
        1.0,
        0,
        ("y",),
        ("u",),
        unit,
        unit,
        unit,
        np.zeros(1),
        start=np.zeros((0, 2)),
        features=np.zeros((0, 3)),
        linear=np.array([[-k, k, 0]]),
        update=np.zeros((0, 4)),
        layers=(),
        activation="relu",
        context=None,
    )
    loop = poles.examine(lambda x, u: x + u, lambda x: x, c, np.array([[0.2]]), np.zeros((1, 1)))
    assert loop.radius == pytest.approx(abs(1 - k))
    assert gain / 1.045 <= loop.gain_margin <= gain
    assert loop.delay_margin == delay


@pytest.fixture
def flashed(monkeypatch):
    """The ports that would have been written to."""
    ports = []
    monkeypatch.setattr(device, "flash", lambda image, port: ports.append(port))
    monkeypatch.setattr(device, "build_image", lambda c, folder: c / "dpc.c")
    return ports


def untrained(objective):
    """A random network, without the LQ gain that training starts from."""
    weights = objective.design.weights
    return objective.design.controller(
        weights | {"gain": 0 * weights["gain"], "w2": 10 * weights["w2"]}
    )


def unstable(objective):
    weights = objective.design.weights
    return objective.design.controller(weights | {"gain": -weights["gain"]})


def too_fast(objective):
    """The LQ gain alone is stable and offset-free, but knows nothing of the limit on the rate."""
    return replace(objective.first, layers=())


@pytest.mark.parametrize(
    ("make", "fails", "passes"),
    [
        (untrained, "steady offset", "integer error"),
        (unstable, "poles", "integer error"),
        (too_fast, "limits kept", "poles"),
    ],
)
def test_a_bad_policy_fails_and_stays_off_a_real_board(
    pendulum, flashed, capsys, make, fails, passes
):
    policy, fitted = (artifacts.load(pendulum / name) for name in ("policy.json", "model.json"))
    objective = dpc.Objective(models.build(problem.load(pendulum), fitted["parameters"]), 0)
    artifacts.save(pendulum / "policy.json", policy | {"controller": make(objective)})
    with pytest.raises(JobError, match="has not been verified"):
        commands.flash(pendulum, out=pendulum, port="/dev/ttyACM0")
    with pytest.raises(JobError, match=fails):
        commands.verify(pendulum, out=pendulum)
    checks = json.loads((pendulum / "verification.json").read_text())["checks"]
    assert {check["name"]: check["passed"] for check in checks}[passes]
    for command in (commands.flash, commands.experiment):
        with pytest.raises(JobError, match="failed verification"):
            command(pendulum, out=pendulum, port="auto")
    assert flashed == []
    commands.flash(pendulum, out=pendulum, port="sim")
    commands.export(pendulum, out=pendulum)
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
