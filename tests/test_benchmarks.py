"""The textbook plants, and the tables of the benchmarks."""

import shutil
import sys

import numpy as np
import pytest
from scipy.signal import lfilter

from benchmarks import stages
from benchmarks.plants import PLANTS, heater
from benchmarks.plants.__main__ import Result, Row, main, tables
from benchmarks.plants.loop import Figure, Played


def test_the_heater_answers_a_step_as_a_lag_after_its_dead_time():
    water = heater.simulate(Played(np.full(200, 2.0)), np.zeros(200))[0]
    expected = 20 + 0.8 * 2 * (1 - np.exp(-np.maximum(np.arange(200) - 22, 0) / 60))
    assert water == pytest.approx(expected)


def test_the_heater_s_baseline_has_the_load_error_of_its_transfer_function():
    """Loads this small reach no limit, so the loop is linear. Polynomials are in 1 / z."""
    z, a, b = np.polynomial.Polynomial([0, 1]), np.exp(-1 / 60), np.exp(-1 / 4)
    plant, sensor = ((1 - a) * z, 1 - a * z), ((1 - b), 1 - b * z)
    pi = 62 / 40 * (1 - z + z / 62), 1 - z
    closed = plant[1] * sensor[1] * pi[1] + 0.8 * z**22 * plant[0] * sensor[0] * pi[0]
    error = lfilter((plant[0] * sensor[1] * pi[1]).coef, closed.coef, np.repeat([-7.0, 2], 500))
    assert heater.score(heater.Baseline())["load"] == pytest.approx(np.abs(error).mean(), rel=0.03)


def test_losses_are_marked_and_only_compared_figures_enter_the_mean():
    rows = [Row(Figure("a"), 1, 8), Row(Figure("b"), 2, 1), Row(Figure("c", 0.03), 0.01, 0)]
    figures, _, mean = tables({"servo": Result(rows, True, 1, 1)})
    assert figures.splitlines()[2:] == [
        "| servo | a | 1 | 8 | 0.12 | 8.8 |  |",
        "| servo | b | 2 | 1 | 2.00 | 1.1 | **loss**, **out of bounds** |",
        "| servo | c | 0.01 | 0 |  | 0.03 | **loss** |",
    ]
    assert mean.endswith("is 0.50.")


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_a_plant_goes_from_logs_to_a_table(tmp_path, monkeypatch, capsys):
    (example := tmp_path / "examples" / "heater").mkdir(parents=True)
    (example / "problem.toml").write_text(stages.HEATER + stages.LENIENT + stages.FEW_RUNS)
    monkeypatch.setattr("benchmarks.plants.__main__.ROOT", tmp_path)
    monkeypatch.setattr(sys, "argv", ["plants", str(tmp_path), "heater", "--steps", "1"])
    main()
    printed = capsys.readouterr().out
    assert "simulated" in printed and "training cut" in printed
    rows = [line.split(" | ") for line in printed.splitlines() if line.startswith("| heater")]
    ours = {row[1]: row[2] for row in rows}
    figures = PLANTS["heater"].figures
    assert float(ours[figures["slew"].label]) <= 2  # the C keeps it however it was trained
    assert float(ours[figures["tracking"].label]) < 10  # with the valve shut it would be 35 K
