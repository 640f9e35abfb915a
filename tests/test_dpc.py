"""The closed loop, its loss and its training."""

from dataclasses import replace
from itertools import count

import numpy as np
import pytest

from tinydpc import ROOT, commands, dpc, models, problem
from tinydpc.arrays import leaves, to_unit
from tinydpc.autodiff import adamw, soap
from tinydpc.autodiff.replay import Program
from tinydpc.control import additions, controller, plants, references, scenarios
from tinydpc.control.additions import Emphasis
from tinydpc.control.scenarios import Trajectory

BRIEF = "train = { steps = 24, batch = 8, horizon = 20 }\n"


def small(path, **train):
    p = problem.load(ROOT / "examples" / path)
    model = models.for_control(models.virtual_rig(replace(p, train=replace(p.train, **train))))
    return dpc.Objective(replace(model, actuator=None), 0)  # rounding has no true derivative


def column(*values):
    """One signal of one rollout, (time, 1, 1)."""
    return np.array(values, float)[:, None, None]


@pytest.mark.parametrize(
    "path",
    ["aeropendulum", "tclab", "tanks", "servo", "room", "paper/linear-6.toml", "paper/ode-12.toml"],
)
def test_the_gradient_of_a_whole_rollout_matches_differences(path):
    objective, rng = small(path, horizon=15, batch=40), np.random.default_rng(0)
    weights = {k: w + 0.01 * rng.normal(size=w.shape) for k, w in objective.design.weights.items()}
    # A settled plant has no error at all, and |e| has no derivative there.
    start = objective.example.start
    x = start.x + 0.01 * objective.region.x_scale * rng.random(start.x.shape)
    case = replace(objective.example, start=replace(start, x=x))
    inputs = weights | leaves(case) | leaves(objective.plain)
    slopes = Program(objective.with_gradient, inputs, np.float64)({})

    def loss(name, change):  # in plain NumPy, with no tape
        return objective.value(inputs | {name: weights[name] + change})["loss"]

    for name, w in weights.items():
        direction = 1e-7 * rng.normal(size=w.shape)
        expected = (loss(name, direction) - loss(name, -direction)) / 2
        assert np.sum(slopes[name] * direction) == pytest.approx(expected, rel=1e-4, abs=1e-14)


def test_a_rollout_is_the_closed_loop_written_out(write_problem):
    """The lag with one sample of delay, under u = 0.5 (0.8 - y), by its exact recursion."""
    objective, pole = dpc.Objective(models.build(write_problem(BRIEF)), 0), np.exp(-0.1)
    model, region, c, zero = objective.model, objective.region, objective.first, np.zeros((1, 1))
    late = plants.given(region, {}, np.ones((1, 1)))
    start, signal = scenarios.at_rest(model, c, late, zero, zero, zero), np.zeros((33, 1, 1))
    case = scenarios.build(model, region, c, late, start, signal, signal, None)
    run = dpc.rollout(model, region, c, case, lambda c, m, y, r: (0.5 * (0.8 - y), y, m))
    x, u = [0.0], [0.0]
    for _ in range(20):
        u.append(0.5 * (0.8 - x[-1]))
        x.append(pole * x[-1] + (1 - pole) * u[-2])
    np.testing.assert_allclose([run.x.ravel(), run.u.ravel()], [x[1:], u[1:]], atol=1e-6)


def test_the_paper_s_policy_sees_a_difference_and_an_integrator():
    """With r = 0.8, the readings 0.9 and 1.0 leave a fifth of 0.1 + 0.2 in the integrator."""
    c = small("paper/ode-6.toml", batch=1).first
    window = np.tile(controller.scale_reference(c, np.array([[0.8]])), (7, 1))
    memory, differences = controller.first_memory(c, np.array([[0.9]])), []
    for y in np.array([[[0.9]], [[1.0]]]):
        v = np.vstack([memory.s, memory.q, to_unit(y, c.y_range), window, [1]])
        differences.append((c.features @ v)[1, 0])
        memory = controller.step(c, memory, y, window)[2]
    assert memory.s[1, 0] == pytest.approx(0.06)
    assert differences[0] == pytest.approx(0) and differences[1] > 0


def test_the_loss_is_equation_2a():
    """Two samples of the paper's ODE policy with N = 12, summed by hand."""
    objective = small("paper/ode-12.toml", horizon=2, batch=1)
    x = np.array([[1.0, 3.5], [1.6, -1.0]])[..., None]
    u, integral = column(2.0, 3.7), np.array([[0, 0.1], [0, 0.2]])[..., None]
    run = Trajectory(x, x[:, :1], integral, u, column(9, 1.7), u / 1.85 - 1 + column(0, 0.2), None)
    case = replace(objective.example, r=column(1.2, 1.2))
    tracking = 10 * (0.2**2 + 0.4**2) + 0.1 * (3.5**2 + 1) + 6 * (0.1**2 + 0.2**2)
    effort, smoothing, terminal = 0.01 * (2**2 + 3.7**2), 10 * 1.7**2, 7 * 0.4**2
    penalties = (3.5 - 3) + (1.6 - 1.5) + 0.2 * 1.85
    expected = (tracking + effort + smoothing + terminal + penalties) / 2
    found = dpc.loss(objective.model, objective.region, run, case, objective.plain)
    assert found == pytest.approx(expected)


TERMS = "absolute smoothing settling state_limits input_limits release knee margin".split()  # noqa: SIM905
HELD = column(1, 0, 0)


@pytest.mark.parametrize(
    ("weights", "changes", "expected"),
    [
        # The errors are 0.5, -0.2 and 0.1, and the input's moves 0.1, 0.2 and 0.4 of its scale.
        ("", {}, 0.3 / 3),
        ("integrator = 9", {}, 0.3 / 3),  # this form has no integrator
        ("input = 2", {}, (0.3 + 2 * 3 * 0.5**2) / 3),
        ("terminal = 2", {}, (0.3 + 2 * 0.1**2) / 3),
        ("smoothing = 2", {}, (0.3 + 2 * 0.21) / 3),
        ("input_limits = 2", {}, (0.3 + 2 * 0.25) / 3),
        ("settling = 2", {"quiet": HELD[::-1, 0]}, (0.3 + 2 * 0.4**2) / 3),
        ("absolute = 2", {"steady": HELD[::-1, 0]}, (0.3 + 2 * (0.1 * 0.8 + 0.1)) / 3),
        # Held above the reference: -0.2 is past it, and 0.1 is short of it.
        ("release = 2", {"held": HELD}, (0.05 + 2 * (0.2 + 0.6 * 0.1)) / 3),
        ("state_limits = 2", {}, (0.3 + 2 * 0.1) / 3),
        ("state_limits = 2, margin = 0.1", {}, (0.3 + 2 * 0.15) / 3),
        ("knee = 0.05", {}, 0.05 * np.log(1 + 0.1 / 0.05)),
        # The penalty has a knee of its own, so a high cost does not mute it.
        ("knee = 0.05, state_limits = 30", {}, 0.05 * np.log(3) + 0.5 * np.log(1 + 1 / 0.5)),
        ("knee = 0.05", {"held": HELD}, 3 * 0.05 * np.log(1 + 1 / 3)),
        # A plant that is there for margin.
        (
            "knee = 0.05, state_limits = 30, settling = 2",
            {"judged": np.array([False]), "counts": 0.0, "quiet": HELD[::-1, 0]},
            0.05 * np.log(1 + (0.2 * 0.3 + 4 * 2 * 0.4**2) / 3 / 0.05),
        ),
    ],
)
def test_each_term_of_the_default_loss_matches_a_worked_value(
    write_problem, weights, changes, expected
):
    """On the lag, whose y has a scale of 1 and u one of 2, with x limited to 1.5."""
    zeros = [f"{name} = 0" for name in TERMS if f"{name} =" not in weights]
    table = ", ".join(filter(None, [weights, *zeros]))
    settings = (
        "states.x = { limits = [-9, 1.5], range = [-1, 1] }\ntrain = { horizon = 3, batch = 1 }"
    )
    objective = dpc.Objective(models.build(write_problem(f"{settings}\nloss = {{ {table} }}")), 0)
    x, u = column(1.6, 0.9, 1.2), column(1, 1, 1)
    run = Trajectory(x, x, 1 + x, u, column(0.2, 0.4, 0.8), column(1.25, 0, -1), None)
    plain = {"r": column(1.1, 1.1, 1.1), "low": -9.0, "high": 1.5, "counts": 1.0, "joined": 1.0}
    plain |= {"steady": 0.0, "quiet": 0.0, "judged": np.array([True])}
    start = replace(objective.example.start, reset=np.array([False]))
    case = replace(objective.example, start=start, **plain | changes)
    found = dpc.loss(objective.model, objective.region, run, case, objective.plain)
    assert found == pytest.approx(expected)


def test_a_user_s_cost_is_added(write_problem):
    def loss(cost):
        plant = f"def plant(x, u, p): return [u[0] - x[0]]\ndef cost(x, u, r, p): return {cost}"
        objective = dpc.Objective(models.build(write_problem(f"{BRIEF}loss.knee = 0", plant)), 0)
        return objective.program({})["loss"], objective.example

    (without, case), (added, _) = loss("0 * x[0]"), loss("p.gain ** 0 * r[0] ** 2")
    assert added - without == pytest.approx(np.mean(case.r**2 * case.judged), rel=1e-4)


def test_a_multiplier_rises_while_its_limit_is_broken_and_else_falls(write_problem):
    objective = dpc.Objective(models.build(write_problem(BRIEF + "states.x.limits = [-2, 2]")), 0)
    found = []
    for x in (3.0, 0.0):
        more = Emphasis.none(1)
        more.follow(objective.model, np.full((20, 1, 8), x), objective.example)
        found.append(more.limits.item())
    assert found[0] > 1 > found[1]


def test_references_start_where_the_last_ended_and_stay_in_range():
    last = np.random.default_rng(0).uniform(-1, 1, (1, 2000))
    r = references.continuation(last, 100, np.random.default_rng(1))[:, 0]
    moves = np.count_nonzero(np.diff(r, axis=0, prepend=last), axis=0)
    assert np.abs(r).max() <= 1 and np.median(np.abs(r[0] - last)) < 0.01
    assert {0, 1, 2, 100} <= set(moves)  # flat, one step, two steps, a smooth curve


def test_loads_jump_anywhere_in_their_range_also_during_a_move():
    objective = small("servo", batch=2000)
    load, r = objective.example.loads[:, 0], objective.example.r[:, 0]
    assert (load.min(), load.max()) == pytest.approx((-0.06, 0.06))
    jumps, steps = (np.abs(np.diff(a, axis=0)) for a in (load, r))
    assert np.any(
        (jumps.max(axis=0) > 0.1) & (steps.max(axis=0) > 3) & (jumps.argmax(0) > steps.argmax(0))
    )


def test_the_fit_s_errors_widen_the_spreads(write_problem):
    model = replace(models.build(write_problem()), errors={"gain": 0.2, "lag": 0.001})
    spreads = plants.spreads(model, plants.widened(model))
    assert spreads == {
        "gain": pytest.approx((1 / 1.4, 1.4)),
        "lag": pytest.approx((1 / 1.15, 1.15)),
    }


def test_soap_is_adam_in_the_gradient_s_own_axes():
    """A steady gradient of rank one has one entry there, which Adam scales to 1."""
    gradient = np.outer([3.0, -4.0], [1.0, 2.0, 2.0])
    optimiser = soap.Soap({"w": np.zeros((2, 3))}, 0.0, np.inf)
    for rate in [0.0] * 1000 + [1.0]:
        optimiser.step({"w": gradient}, rate)
    np.testing.assert_allclose(optimiser.weights["w"], -gradient / 15, atol=1e-3)


def test_training_repeats_for_a_seed_and_lowers_the_loss(write_problem):
    model = models.build(write_problem(BRIEF))
    first, again, other = (dpc.train(model, seed) for seed in (1, 1, 2))
    np.testing.assert_array_equal(first.controller.layers[0][0], again.controller.layers[0][0])
    assert first.test_loss == again.test_loss != other.test_loss
    assert first.history[-1][2] < first.history[0][2]


def test_the_three_data_sets_differ():
    objective = small("paper/ode-6.toml")
    sets = [objective.data(k).draw().start.x for k in (dpc.TRAINING, dpc.VALIDATION, dpc.TEST)]
    assert len(np.unique(np.hstack(sets)[0])) == 9000


def spoil(monkeypatch, when, error=None):
    """Make the weights NaN at the optimiser's steps for which `when` holds."""
    calls, step = count(), adamw.AdamW.step

    def spoiled(self, gradients, rate):
        if when(next(calls)):
            self.theta[:] = np.nan
            if error:
                raise error
        return step(self, gradients, rate)

    monkeypatch.setattr(adamw.AdamW, "step", spoiled)


def test_a_blow_up_is_rolled_back_and_goes_on_at_a_lower_rate(write_problem, monkeypatch, capsys):
    spoil(monkeypatch, lambda call: call == 9)
    result = dpc.train(models.build(write_problem(BRIEF)))
    assert "is rolled back. Its rate is now 0.0075" in capsys.readouterr().out
    assert result.ended == "finished" and result.history[-1][0] == 24
    assert result.history[-1][2] < result.history[2][2] < result.history[0][2]


@pytest.mark.parametrize(
    ("ending", "error"), [("interrupted", KeyboardInterrupt), ("diverged", None)]
)
def test_the_best_checkpoint_survives(write_problem, monkeypatch, ending, error):
    model = models.build(write_problem(BRIEF))
    whole = dpc.train(model)
    spoil(monkeypatch, lambda call: call >= 9, error)
    cut_short = dpc.train(model)
    assert cut_short.ended == ending and cut_short.history == whole.history[:3]
    assert np.isfinite(cut_short.test_loss) and np.isfinite(cut_short.controller.layers[0][0]).all()


def test_the_round_with_the_fewest_shortfalls_is_kept(write_problem, monkeypatch):
    seen, stressed, found = [], [], iter([3, 1, 2, 2])

    def shortfalls(c):
        seen.append(c)
        return ["poles"] * next(found), ["gain margin"]

    monkeypatch.setattr(additions.Emphasis, "stress", lambda _, missed: stressed.append(missed))
    result = dpc.train(models.build(write_problem(BRIEF)), 0, shortfalls)
    assert stressed == [["gain margin"]] * 2  # and between them a round from new weights
    kept = [np.array_equal(result.controller.gains, c.gains) for c in seen]
    assert kept == [False, True, False, False]


def test_the_default_recipe_tracks_well_and_passes(pendulum):
    """The fixture is trained with no change to the recipe. The steps are those of the example."""
    with (pendulum / "problem.toml").open("r+") as file:
        text = file.read().replace("experiment.hold = 2", "")
        file.seek(0)
        file.truncate(file.write(text))
    verdict = commands.verify(pendulum, out=pendulum)
    metrics = commands.experiment(pendulum, out=pendulum, port="sim")
    assert verdict["passed"] and metrics["samples"] == 4500
    assert metrics["rmse"] <= 0.042 and metrics["violations"] == 0
