"""The commands, as a user meets them."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from exported import Host, assert_same_bits, needs, run_twin

from tinydpc import ROOT, artifacts, commands, problem, run_experiment
from tinydpc.aeroshield import board
from tinydpc.cli import main
from tinydpc.errors import JobError
from tinydpc.logs.runs import Run

QUICK = "train.steps = 40\nverify.runs = 60\nidentify.samples = 400\n"


def read_run(path):
    return np.genfromtxt(path, delimiter=",", names=True)


@needs("arm-none-eabi-gcc", "cc")
@pytest.mark.parametrize(
    "export", ["", "export = { kernel = 'compact', weights = 'ram' }", "export.weights = 'ram'"]
)
def test_twin_host_and_emulated_due_agree_bit_for_bit(pendulum, export):
    with (pendulum / "problem.toml").open("a") as file:
        file.write(export)
    commands.flash(pendulum, out=pendulum)
    metrics = commands.experiment(pendulum, out=pendulum)
    assert (metrics["port"], metrics["samples"], metrics["lost"]) == ("emulator", 1800, 0)
    assert metrics["rmse"] < 0.075  # steps come 2.5 times as often as in the default experiment
    run, c = (
        read_run(pendulum / "run.csv"),
        artifacts.controller_of(artifacts.load(pendulum / "policy.json")),
    )
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(run["r"], (0, 12), "edge"), 13)
    rows = np.column_stack([run["y"], windows])
    assert_same_bits(run_twin(c, rows)[0][:, 0], run["u"].astype(np.float32))
    assert_same_bits(Host(c, pendulum / "c").run(rows)[0][:, 0], run["u"].astype(np.float32))


@needs("arm-none-eabi-gcc")
def test_experiments_recorded_on_the_emulated_due_reveal_the_rig(pendulum):
    found = commands.identify(pendulum, out=pendulum)
    assert found["recorded"]["port"] == "emulator"
    for name in ("stiffness", "thrust", "rotor_rate"):
        assert found["parameters"][name] == pytest.approx(
            problem.load().parameters[name].rig, rel=0.02
        )


def test_a_run_is_scored_from_its_log_and_can_be_identified_from(pendulum):
    (pendulum / "r.csv").write_text("Time (s);Reference\n0;0,5\n3;0,9\n5;0,4\n8;0,4\n")
    metrics = commands.experiment(pendulum, out=pendulum, port="sim", reference=pendulum / "r.csv")
    run = read_run(pendulum / "run.csv")
    assert run["r"][[0, 299, 300, 800]].tolist() == [0.5, 0.5, 0.9, 0.4]
    assert metrics["rmse"] == pytest.approx(np.sqrt(np.mean((run["y"] - run["r"])[250:] ** 2)))
    found = commands.identify(pendulum, pendulum / "run.csv", out=pendulum / "again")
    assert found["parameters"]["stiffness"] == pytest.approx(87.54, rel=0.02)


def test_a_real_board_s_recordings_are_never_overwritten(pendulum, monkeypatch):
    def follow(*_):
        y = np.array([[0.1], [np.nan], [len(list(pendulum.glob("recordings/*")))]])
        x, status = np.full((3, 3), np.nan), np.zeros(3, np.uint8)
        return Run(y, y, y, x, status, None, "The cable came out.")

    monkeypatch.setattr(board, "follow", follow)
    monkeypatch.setattr(board, "check_model", lambda *_: None)
    for _ in range(2):
        with pytest.raises(JobError, match="cable came out"):
            commands.experiment(pendulum, out=pendulum, port="/dev/ttyACM0")
    commands.experiment(pendulum, out=pendulum, port="sim")
    kept = [path.read_text().splitlines()[2:] for path in sorted(pendulum.glob("recordings/*"))]
    assert kept == [["0.01,,,,0", "0.02,0,0,0,0"], ["0.01,,,,0", "0.02,1,1,1,0"]]


def test_stages_rerun_only_when_their_inputs_change(write_problem, tmp_path, capsys):
    def stale(changes="", *options):
        write_problem(QUICK + changes)
        assert main(["run", str(tmp_path), "--out", str(tmp_path), *options]) == 0
        said = capsys.readouterr().out
        return [name for name in ("model", "policy") if f"{name}.json is up to date" not in said]

    assert stale("", "--seed", "3") == ["model", "policy"]
    assert stale("# a remark") == stale("experiment.hold = 2") == []
    assert stale("loss.input = 0.001") == ["policy"]
    assert stale("parameters.lag.value = 2") == ["model", "policy"]


def test_keep_fits_again_to_the_same_log_and_a_failure_loses_nothing(write_problem, tmp_path):
    commands.identify(write_problem(QUICK), out=tmp_path / "source")
    log = tmp_path / "source" / "identification.csv"
    first = commands.identify(tmp_path, log, out=tmp_path)
    assert commands.identify(tmp_path, keep=True, out=tmp_path) == first
    again = commands.identify(
        write_problem(QUICK + "parameters.lag.value = 2"), keep=True, out=tmp_path
    )
    assert again["logs"] == first["logs"] and again["plant"] != first["plant"]
    with pytest.raises(JobError, match="swapped"):
        commands.identify(tmp_path, log, columns={"y": "u", "u": "y"}, out=tmp_path)
    assert artifacts.load(tmp_path / "model.json") == again


def test_compare_finds_the_floor_lowest_and_its_lqi_can_be_exported(write_problem, tmp_path):
    commands.run(write_problem(QUICK), out=tmp_path)
    for row in commands.compare(tmp_path, out=tmp_path).values():
        assert row["optimal"]["rmse"] < min(row["DPC"]["rmse"], row["LQI"]["rmse"])
        assert row["LQI"]["rmse"] < 2 * row["optimal"]["rmse"]
    assert commands.experiment(tmp_path, out=tmp_path / "lqi")["violations"] == 0
    commands.export(tmp_path, out=tmp_path / "lqi", unverified=True)
    assert [("layer0" in (tmp_path / c).read_text()) for c in ("c/dpc.c", "lqi/c/dpc.c")] == [1, 0]


def test_an_integrating_plant_with_an_output_that_is_only_measured(write_problem, tmp_path):
    changes = "states.v.start = 0\noutputs.speed = { state = 'v' }\nverify.gain_margin = 1.1"
    write_problem(
        QUICK + changes, "def plant(x, u, p): return [x[1], (p.gain * u[0] - x[1]) / p.lag]"
    )
    commands.run(tmp_path, out=tmp_path)
    run = read_run(tmp_path / "run.csv")
    assert run.dtype.names == ("time", "r", "y", "speed", "u", "status")
    assert np.mean((run["y"] - run["r"])[-20:]) == pytest.approx(0, abs=0.01)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train"], "run `tinydpc identify` first"),
        (["identify", "--data", "absent.csv"], "absent.csv"),
        (["identify", "absent.toml"], "cannot read absent.toml"),
        (["identify", "--validate", "x.csv"], "give --data"),
        (["init", "new", "--example", "tank"], "did you mean tanks"),
        (["flash", str(ROOT / "examples/tanks"), "--port", "emulator"], "Use --port sim"),
    ],
)
def test_bad_input_exits_with_2_and_a_cure(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    assert main(arguments) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("damage", ["", "[1]", '{"format_version": 1}', '{"format_version": 99}'])
@pytest.mark.parametrize("name", ["model.json", "policy.json"])
def test_a_damaged_or_newer_file_is_named(pendulum, capsys, name, damage):
    (pendulum / name).write_text(damage)
    assert main(["export", str(pendulum), "--out", str(pendulum)]) == 2
    assert name in capsys.readouterr().err


def test_the_help_and_the_manual_list_every_example(capsys):
    with pytest.raises(SystemExit):
        main(["init", "--help"])
    said, manual = capsys.readouterr().out, (ROOT / "docs/commands.md").read_text()
    for name in {path.name for path in ROOT.glob("examples/*")} - {"paper", "uno"}:
        assert name in said and f"`{name}`" in manual


def test_init_never_overwrites(tmp_path):
    (tmp_path / "plant.py").write_text("mine")
    assert main(["init", str(tmp_path)]) == 2
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_files_of_format_1_still_open_and_give_the_same_run(tmp_path):
    stored = Path(shutil.copytree(Path(__file__).with_name("format1"), tmp_path / "stored"))
    before = read_run(stored / "run.csv")
    commands.experiment(stored, out=stored, reference=stored / "run.csv")
    np.testing.assert_allclose(read_run(stored / "run.csv")["y"], before["y"], atol=1e-4)
    assert json.loads((stored / "policy.json").read_text())["format_version"] == 1


@pytest.mark.parametrize("stage", ["sysid", "dpc", "codegen", "device", "run_experiment"])
def test_each_stage_runs_as_a_script(stage):
    done = subprocess.run(
        [sys.executable, ROOT / f"{stage}.py", "--help"], capture_output=True, text=True
    )
    assert done.stdout.startswith("usage: tinydpc")


def test_make_passes_text_as_text_and_ignores_a_port_in_the_environment(monkeypatch):
    monkeypatch.setenv("PORT", "/dev/ttyACM0")
    goals = ["identify", "train", "flash", "experiment", "DATA=it's;$(x).csv", "SEED=2"]
    plan = subprocess.check_output(["make", "-n", *goals], cwd=ROOT, text=True)
    calls = [line.split("-m tinydpc ")[1] for line in plan.splitlines() if "-m tinydpc " in line]
    assert [call.split()[0] for call in calls] == goals[:4]
    assert "--data='it'\\''s;$(x).csv'" in calls[0] and "--port" not in plan


def planned(*arguments):
    """The lines that make would run, from nothing installed, and its warnings."""
    command = ["make", "-n", "VENV=absent", *arguments]
    done = subprocess.run(command, cwd=ROOT, text=True, capture_output=True, check=True)
    return done.stdout, done.stderr


def test_make_installs_only_what_the_goal_needs():
    job, simulated, lint = planned()[0], planned("PORT=sim")[0], planned("lint")[0]
    assert "[emulator]" in job and "get-compiler" in job and "[dev]" not in job
    assert "[emulator]" not in simulated and "get-compiler" not in simulated
    assert "[dev]" in lint and "get-compiler" not in lint


def test_make_uses_a_variable_or_says_that_it_does_not(tmp_path, monkeypatch):
    (tmp_path / "policy.json").touch()
    plan, warnings = planned("flash", "DATA=new.csv", "ROWS=5:", f"OUT={tmp_path}")
    assert re.findall(r"-m tinydpc (\w+)", plan) == ["identify", "train", "flash"]
    assert "--data='new.csv'" in plan and "--rows='5:'" in plan and not warnings
    plan, _ = planned("DATA=new.csv", "PORT=sim", "SEED=2")
    assert re.findall(r"tinydpc (\w+).*--port", plan) == ["flash", "experiment"]
    assert re.findall(r"tinydpc (\w+).*--seed", plan) == ["train", "experiment"]
    assert "--seed" in planned("verify", "SEED=2", f"OUT={tmp_path}")[0]  # which then says so
    monkeypatch.setenv("DATA", "log.csv")
    warnings = planned("identify", "REFERENCE=r.csv", "DAAT=x")[1]
    assert sorted(re.findall(r": (\w+) .*not used", warnings)) == ["DAAT", "DATA", "REFERENCE"]


def test_the_default_experiment_is_nine_steps_of_five_seconds():
    r = run_experiment.steps(problem.load(), None)[:, 0]
    assert len(r) == 4500 and r[::500].tolist() == [0.8, 1.0, 0.35, 1.2, 1.0, 0.35, 0.8, 1.2, 0.5]
