"""Identification, on records made by scipy from known parameters and on real logs."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import signal

from tinydpc import ROOT, commands, models, problem, run_experiment, sysid
from tinydpc.errors import InputError, JobError
from tinydpc.fit import evidence
from tinydpc.logs.records import Record


def lag_record(seed, samples=600, noise=0.01, x0=0.0):
    """The exact response of 1.5 / (0.7 s + 1), sampled every 0.1 s."""
    rng, pole = np.random.default_rng(seed), np.exp(-0.1 / 0.7)
    u = np.repeat(rng.uniform(-1, 1, samples // 10), 10)
    y = signal.lfilter([0, 1.5 * (1 - pole)], [1, -pole], u) + x0 * pole ** np.arange(samples)
    return Record(f"log{seed}", (y + noise * rng.normal(size=samples))[:, None], u[:, None])


@settings(max_examples=30)
@given(st.integers(1, 500), st.integers(1, 40), st.integers(0, 99))
def test_aprbs_keeps_its_range_and_dwell(samples, dwell, seed):
    u = sysid.aprbs(samples, np.array([[1.1, 2.3]]), dwell, np.random.default_rng(seed))[:, 0]
    lengths = np.diff(np.flatnonzero(np.diff(u)), prepend=-1)
    assert len(u) == samples and np.all((u >= 1.1) & (u <= 2.3))
    assert np.all((dwell // 2 <= lengths) & (lengths <= 3 * dwell))


def test_several_records_with_gaps_give_the_true_parameters(write_problem):
    first, second = lag_record(0, x0=1.0), lag_record(1, x0=-1.0)
    first.y[100:103] = first.u[101:103] = second.y[200:260] = second.u[200:260] = np.nan
    found = sysid.identify(write_problem(), [first, second], lag_record(2, x0=0.5))
    assert found.model.parameters["gain"] == pytest.approx(1.5, rel=0.005)
    assert found.model.parameters["lag"] == pytest.approx(0.7, rel=0.01)
    assert found.held_out.rmse[0] == pytest.approx(0.01, rel=0.1)  # the noise and nothing else


def test_standard_errors_match_the_scatter_of_repeated_fits(write_problem):
    fits = [
        sysid.fit(models.build(write_problem()), [lag_record(i, noise=0.05)]) for i in range(16)
    ]
    scatter = np.std([fit.model.parameters["lag"] for fit in fits], ddof=1)
    assert np.mean([evidence.standard_errors(fit)[0]["lag"] for fit in fits]) == pytest.approx(
        scatter, rel=0.45
    )


def test_parameters_that_cannot_be_told_apart_are_named(write_problem):
    plant = "def plant(x, u, p): return [(p.gain * p.twin * u[0] - x[0]) / p.lag]"
    p = write_problem("parameters.twin = 2\nparameters.idle = 1", plant)
    found = sysid.identify(p, [lag_record(0)], lag_record(1))
    assert [name for name, error in found.errors.items() if error is None] == [
        "gain",
        "twin",
        "idle",
    ]
    assert "gain and twin cannot be told apart" in found.notes[0]
    assert "idle has no effect" in found.notes[1]


def test_one_record_is_validated_on_its_last_quarter(write_problem):
    record = lag_record(0)
    held_out = sysid.identify(write_problem(), [record]).held_out
    np.testing.assert_array_equal(held_out.measured, record.y[450:])
    assert held_out.fit[0] > 95


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda y, u: (y, 0 * u), InputError, "u is constant"),
        (lambda y, u: (57.3 * y, u), InputError, "degrees"),
        (lambda y, u: (y, 100 * u), InputError, "outside its limits"),
        (lambda y, u: (u, y), JobError, "look swapped"),
        (lambda y, u: (y[:9], u[:9]), InputError, "9 samples"),
    ],
)
def test_a_useless_record_is_refused_with_its_cause(write_problem, spoil, error, message):
    record = lag_record(0)
    with pytest.raises(error, match=message):
        sysid.identify(write_problem(), [Record("log", *spoil(record.y, record.u))])


@pytest.mark.parametrize("discrete", [False, True])
def test_a_neural_model_needs_no_equations(write_problem, discrete):
    changes = f"""discrete = {str(discrete).lower()}
    identify = {{ steps = 500, rollout = 20, rate = 0.02 }}
    networks.f = {{ inputs = [[-2, 2], [-2, 2]], outputs = [[-2, 2]], hidden = 8 }}"""
    p = write_problem(changes, "def plant(x, u, p): return [p.f(*x, *u)]")
    assert sysid.identify(p, [lag_record(0)], lag_record(1)).held_out.fit[0] > 90


def test_an_unstable_plant_is_identified_in_closed_loop():
    p = problem.load(ROOT / "examples" / "maglev")
    run = run_experiment.excite(models.virtual_rig(p), 0)
    found = sysid.identify(p, [Record("log", run.y[:1500], run.u[:1500])])
    for name in ("force", "core", "lag"):
        assert found.model.parameters[name] == pytest.approx(p.parameters[name].rig, rel=0.02)
    assert "not stable" in found.held_out.method


def test_a_reactor_is_seen_to_be_unstable_where_its_unmeasured_state_lies(write_problem):
    """With no reactant, which is the first guess at that state, it would be stable."""
    plant = """import numpy as np
def plant(x, u, p):
    rate = p.k * np.exp(8750 * (1 / 350 - 1 / x[1])) * x[0]
    return [1 - x[0] - rate, 350 - x[1] + p.heat * rate + 2.09 * (u[0] - x[1])]"""
    base = """plant = "plant.py"\nperiod = 0.02\nidentify.samples = 1000
    states = { reactant = { bounds = [0, 1] }, kelvin = {} }
    inputs.coolant.limits = [270, 330]\noutputs.kelvin.setpoints = [335, 360]
    parameters = { k = { value = 0.8, rig = 1 }, heat = { value = 180, rig = 209 } }"""
    p = write_problem(plant=plant, base=base)
    run = run_experiment.excite(models.virtual_rig(p), 0)
    found = sysid.identify(p, [Record("log", run.y, run.u)])
    assert found.model.parameters["heat"] == pytest.approx(209, rel=0.01)
    assert "not stable" in found.held_out.method and found.held_out.fit[0] > 90


@pytest.mark.parametrize(
    ("example", "data", "validate", "least"),
    [
        ("aeropendulum", "ident_data.txt", "val_data.txt", 86),
        ("aeropendulum", "Identification_Data.mat", "Validation_Data.mat", 90),
        ("paper/ode.toml", "Identification_Data.mat", "Validation_Data.mat", 79),
    ],
)
def test_real_aeroshield_logs_validate(real_data, tmp_path, example, data, validate, least):
    logs = [real_data / "aeroshield" / name for name in (data, validate)]
    model = commands.identify(ROOT / "examples" / example, *logs, out=tmp_path)
    assert model["validation_fit"][0] >= least


def test_real_logs_of_other_rigs_fit(real_data, tmp_path):
    tclab = commands.identify(ROOT / "examples/tclab", real_data / "other/tclab.txt", out=tmp_path)
    assert np.sqrt(np.mean(np.square(tclab["identification_rmse"]))) <= 0.65
    log = real_data / "other/cascaded_tanks.csv"
    columns = {
        "columns": {"y": "yEst", "u": "uEst"},
        "validate_columns": {"y": "yVal", "u": "uVal"},
    }
    tanks = commands.identify(ROOT / "examples/tanks", log, log, out=tmp_path, **columns)
    assert tanks["validation_rmse"][0] <= 0.36


def test_the_headerless_floatshield_log_yields_a_model(real_data, write_problem, tmp_path):
    """The ball hovers high in its tube, so a first-order lag about that height will do."""
    changes = """period = 0.025\ninputs.u.limits = [0, 100]\noutputs.y.setpoints = [230, 260]
    parameters = { gain = 5, hover = 240 }"""
    plant = "def plant(x, u, p): return [(p.hover + p.gain * (u[0] - 39) - x[0]) / p.lag]"
    log = real_data / "other/floatshield_aprbs.txt"
    model = commands.identify(write_problem(changes, plant), log, out=tmp_path)
    assert model["identification_fit"][0] > 45
    assert model["parameters"]["hover"] == pytest.approx(
        np.loadtxt(log, max_rows=4000)[400:, 0].mean(), abs=2
    )
