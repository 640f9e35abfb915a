"""No command loses a user's work, or goes on with something stale."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from scipy.signal import lfilter

from tinydpc import ROOT, artifacts, commands, dpc, files, problem
from tinydpc.aeroshield import board
from tinydpc.cli import main
from tinydpc.errors import InputError, JobError

TINY = """identify.samples = 300\ntrain = { steps = 2, horizon = 8, batch = 8 }\nverify.runs = 10
controller = { hidden = [3], preview = 1 }\nexperiment = { levels = [0.5, -0.5], hold = 10 }\n"""


def measured(gain):
    """The exact response of the lag, with a time constant of 1 s, to random steps."""
    u, pole = np.repeat(np.random.default_rng(0).uniform(-0.4, 0.4, 15), 20), np.exp(-0.1)
    return {"y": lfilter([0, gain * (1 - pole)], [1, -pole], u), "u": u}


def write_log(path, *gains):
    table = np.vstack([np.column_stack([*measured(gain).values()]) for gain in gains])
    np.savetxt(path, table, delimiter=",", header="y,u", comments="")
    return path


def gain_of(model):
    return round(model["parameters"]["gain"], 2)


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in Path(folder).rglob("*") if p.is_file()}


@pytest.fixture
def project(write_problem, tmp_path, monkeypatch):
    """The current folder holds the lag and a log of it. Plots are stubs, to save time."""
    write_problem(TINY)
    write_log(tmp_path / "log.csv", 2)
    monkeypatch.chdir(tmp_path)
    for name in ("fit", "training", "verdict", "runs"):
        stub = lambda path, *args: files.write_atomically(path, repr(args))  # noqa: E731
        monkeypatch.setattr(commands.plots, name, stub)
    return tmp_path


@pytest.fixture
def verdict(monkeypatch):
    """Its entry `passed` decides every verification, however brief the training was."""
    forced, save = {"passed": True}, artifacts.save
    monkeypatch.setattr(
        artifacts, "save", lambda to, d: save(to, d | forced if "checks" in d else d)
    )
    return forced


@pytest.fixture
def verified(project, verdict):
    commands.identify(data="log.csv")
    commands.train()
    commands.export()
    return project / "build"


def test_a_model_of_real_logs_stays_until_a_port_is_named(project):
    assert gain_of(commands.identify(data="log.csv")) == 2  # of the problem in this folder
    assert gain_of(commands.identify()) == 2
    assert gain_of(commands.identify(port="sim", keep=True)) == 2
    assert gain_of(commands.identify(port="sim")) == 1.5
    commands.restore("build/history/0001")
    assert gain_of(commands.identify()) == 2
    assert gain_of(artifacts.load(project / "build/history/0002/model.json")) == 1.5


def test_a_model_outlives_its_log(project, write_problem):
    commands.identify(data="log.csv")
    (project / "log.csv").unlink()
    assert gain_of(commands.identify()) == 2
    write_problem(TINY + "parameters.lag.value = 2")
    with pytest.raises(InputError, match="gone or has changed"):
        commands.identify()


def test_a_copied_project_reads_its_own_log(project, tmp_path_factory, monkeypatch):
    commands.identify(data=project / "log.csv")
    monkeypatch.chdir(shutil.copytree(project, tmp_path_factory.mktemp("elsewhere") / "copy"))
    write_log(project / "log.csv", 3)
    assert gain_of(commands.identify(keep=True)) == 2
    write_log("log.csv", 4)
    assert gain_of(commands.identify(keep=True)) == 4


def test_a_later_experiment_does_not_become_the_model_s_log(verified, write_problem):
    write_log(verified / "run.csv", 3)
    first = commands.identify(data=verified / "run.csv")
    commands.train()
    commands.experiment(rig="virtual")
    assert commands.identify(keep=True) == first
    write_problem(TINY + "parameters.lag.value = 2")
    again = commands.identify()
    assert (gain_of(again), again["simulated"]) == (3, False)


def test_our_own_simulation_is_known_as_one_and_kept_for_a_later_fit(project, write_problem):
    assert commands.identify(out="trial")["simulated"]
    first = commands.identify(data="trial/identification.csv")
    assert first["simulated"]
    commands.identify(out="trial", seed=1)
    again = commands.identify(write_problem(TINY + "parameters.lag.value = 2"))
    assert again["simulated"] and again["logs"]["hashes"] == first["logs"]["hashes"]
    assert not commands.identify(data="log.csv")["simulated"]


def test_a_real_board_s_run_is_not_taken_for_a_simulation(project):
    files.claim(project / "build")
    for name in ("run.csv", "recordings/run-0001.csv"):
        files.write_atomically(project / "build" / name, (project / "log.csv").read_bytes())
    assert not commands.identify(data="build/run.csv")["simulated"]


def test_a_controller_of_a_simulation_stays_off_a_real_board(project, verdict, monkeypatch):
    monkeypatch.setattr(board, "choose_port", lambda p, port: port or "sim")
    monkeypatch.setattr(board, "flash", lambda *_: pytest.fail("it was flashed"))
    commands.run()
    with pytest.raises(InputError, match="simulated"):
        commands.flash(port=str(project / "port"))


def test_rows_choose_a_part_of_the_log_and_are_remembered(project, write_problem):
    write_log("log.csv", 2, 3)
    assert (
        gain_of(commands.identify(write_problem(TINY + "identify.rows = ':300'"), "log.csv")) == 2
    )
    assert main(["identify", "--data", "log.csv", "--rows", "301:"]) == 0
    assert gain_of(commands.identify(write_problem(TINY))) == 3


def test_arrays_serve_as_logs(project, capsys):
    assert gain_of(commands.identify(data=measured(3), validate=measured(3))) == 3
    table = np.column_stack([*measured(4).values()])
    for data in (table, [table.copy()]):
        assert gain_of(commands.identify(data=data, columns={"y": "1", "u": "2"})) == 4
    assert capsys.readouterr().out.count("up to date") == 1
    assert gain_of(commands.identify()) == 4


def test_a_problem_without_equations_goes_from_a_log_to_a_run(project, write_problem, verdict):
    base = "period = 0.1\ninputs.u.limits = [-2, 2]\noutputs.y.setpoints = [-1, 1]"
    write_problem(TINY, base=base)
    with pytest.raises(InputError, match="give --data"):
        commands.identify()
    assert commands.run(data="log.csv")["samples"] == 200
    assert (project / "build/c/dpc.c").exists()
    model = artifacts.load(project / "build/model.json")
    model["linear"]["matrix"] = [row[1:] for row in model["linear"]["matrix"]]
    artifacts.save(project / "build/model.json", model)
    with pytest.raises(InputError, match="model.json is damaged"):
        commands.train()


def test_a_refused_fit_is_shown_and_spoils_nothing(project, capsys):
    commands.identify(data="log.csv")
    before = contents("build")
    with pytest.raises(JobError):
        commands.identify(data="log.csv", columns={"y": "u", "u": "y"})
    assert "Refused" in capsys.readouterr().out
    after = contents("build")
    assert {str(name) for name in after if after[name] != before.get(name)} == {
        "refused.png",
        files.LEDGER,
    }


@pytest.mark.parametrize("ending", ["interrupted", "failed"])
def test_a_verified_policy_stays_beside_one_that_is_not(verified, verdict, monkeypatch, ending):
    before, train = contents(verified), dpc.train
    del before[Path(files.LEDGER)]
    verdict["passed"] = False
    if ending == "interrupted":
        monkeypatch.setattr(dpc, "train", lambda *args: replace(train(*args), ended=ending))
    assert main(["train", "--seed", "1"]) == 1
    assert main(["export"]) == 0
    assert before.items() <= contents(verified).items()
    assert artifacts.load(verified / "candidate/policy.json")["seed"] == 1
    assert main(["experiment", "--out", "build/candidate"]) == 0


def test_a_replaced_policy_can_be_restored_with_its_verdict(verified):
    first = contents(verified / "c")
    commands.train(seed=1)
    commands.export()
    assert contents(verified / "c") != first and not contents(verified / "candidate")
    assert main(["restore", "build/history/0001"]) == main(["export"]) == 0
    assert contents(verified / "c") == first
    assert artifacts.load(verified / "history/0002/policy.json")["seed"] == 1


def test_a_policy_goes_into_the_history_with_its_own_model(verified):
    commands.identify(port="sim")
    commands.restore(verified / "history/0001")
    commands.train(seed=1)  # a new policy, for a model that the history has already
    commands.export()
    wanted = contents(verified / "c")
    commands.identify(port="sim")
    commands.train()
    commands.restore(max(verified.glob("history/*")))
    commands.export()
    assert contents(verified / "c") == wanted


def test_ctrl_c_stops_compare_and_its_half_tuned_lqi_is_not_used(verified, monkeypatch):
    train = dpc.train
    with monkeypatch.context() as patch:
        patch.setattr(dpc, "train", lambda *args: replace(train(*args), ended="interrupted"))
        assert main(["compare"]) == 1
    monkeypatch.setattr(commands.plots, "runs", lambda *_: None)
    commands.compare()
    assert artifacts.load(verified / "lqi/policy.json")["ended"] == "finished"
    monkeypatch.setattr(dpc, "train", lambda *_: pytest.fail("it was tuned again"))
    commands.compare()


def test_make_clean_leaves_a_project_that_init_wrote_inside_out(project):
    files.claim(project)
    commands.init("oven")
    files.clean(".")
    assert set(map(str, contents("oven"))) == {"plant.py", "problem.toml"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("train.batch = 8000\ninputs.u.dead_time.fixed = true", "train.batch .* horizon of 962"),
        ("verify.runs = 100000", "verify.runs is too large"),
    ],
)
def test_what_would_not_fit_in_memory_is_refused_before_training(
    project, write_problem, monkeypatch, change, message
):
    write_problem(change)
    model = commands.identify(data="log.csv")
    artifacts.save(project / "build/model.json", model | {"dead_time": {"u": 40.0}})
    monkeypatch.setattr(dpc, "train", lambda *_: pytest.fail("training began"))
    with pytest.raises(InputError, match=message):
        commands.train()


def test_a_failed_controller_never_replaces_good_c_unasked(
    verified, verdict, write_problem, capsys
):
    good, verdict["passed"] = contents(verified / "c"), False
    write_problem(TINY + "loss.input = 0.1")
    assert [main([command]) for command in ("run", "export", "flash", "experiment")] == [1, 1, 0, 0]
    assert capsys.readouterr().out.count("This controller failed verification") == 2
    assert contents(verified / "c") == good and b"UNVERIFIED" not in good[Path("dpc.h")]
    assert "UNVERIFIED" in (verified / "unverified/c/dpc.h").read_text()
    assert main(["export", "--unverified"]) == 0
    assert "UNVERIFIED" in (verified / "c/dpc.h").read_text()
    write_problem(TINY)
    assert main(["export"]) == 0 and contents(verified / "c") == good


def test_a_header_and_source_that_were_edited_are_kept_as_a_pair(verified):
    for path in verified.glob("c/dpc.*"):
        path.write_text(path.read_text() + "/* mine */")
    edited = contents(verified / "c")
    commands.export()
    assert contents(verified / "history/0001") == edited


def test_a_recording_does_not_replace_the_user_s_log(project):
    mine = write_log(project / "validation.csv", 2).read_bytes()
    with pytest.raises(InputError, match="would replace your validation.csv"):
        commands.identify(out=".")
    assert (project / "validation.csv").read_bytes() == mine


def test_make_clean_deletes_only_what_we_wrote_and_can_make_again(verified):
    out = verified.rename(verified.with_name("it's out"))
    files.write_atomically(out / "recordings/run-0001.csv", "from the rig")
    files.write_atomically(out / "run.csv", "ours")
    for name in ("notes.txt", "run.csv", "c/main.c"):
        (out / name).write_text("mine")
    before = contents(out)
    command = ["make", "clean", f"OUT={out}", f"PYTHON={sys.executable}"]
    subprocess.run(command, cwd=ROOT, check=True)
    left = {"notes.txt", "run.csv", "c/main.c", "recordings/run-0001.csv"}
    kept = {f"history/0001/{name}" for name in files.RESULTS}
    assert set(map(str, contents(out))) == left | kept | {files.LEDGER}
    assert all((out / name).read_bytes() == before[Path(name)] for name in left)
    commands.restore(out / "history/0001", out=out)
    commands.export(out=out)
    assert (out / "c/dpc.c").read_bytes() == before[Path("c/dpc.c")]


def test_a_full_disk_leaves_the_old_header_beside_the_old_source(verified, monkeypatch):
    commands.train(seed=1)
    before, write = contents(verified / "c"), Path.write_bytes

    def until_full(path, data):
        if "dpc.c" in path.name:
            raise OSError(28, "No space left on device")
        return write(path, data)

    monkeypatch.setattr(Path, "write_bytes", until_full)
    assert main(["export"]) == 2
    assert contents(verified / "c") == before


def test_an_out_that_cannot_be_written_is_found_before_the_work(verified, monkeypatch):
    def read_only(dir):  # the tests may run as root, whom no permission stops
        raise PermissionError(13, "Permission denied", str(dir))

    monkeypatch.setattr(files.tempfile, "TemporaryFile", read_only)
    monkeypatch.setattr(dpc, "train", lambda *_: pytest.fail("training began"))
    monkeypatch.setattr(commands.sysid, "identify", lambda *_: pytest.fail("the fit began"))
    assert main(["train", "--seed", "1"]) == main(["identify", "--port", "sim"]) == 2


@pytest.mark.parametrize("stored_format", [1, 2])
@pytest.mark.parametrize(("name", "text"), [("motor.py", "FACTOR = {}"), ("table.txt", "{}")])
def test_an_edit_to_what_the_plant_reads_makes_the_model_stale(
    project, write_problem, name, text, stored_format
):
    (project / "motor.py").write_text("FACTOR = 1")
    (project / "table.txt").write_text("1")
    plant = """import pathlib, numpy as np, motor
k = motor.FACTOR * np.loadtxt(pathlib.Path(__file__).with_name("table.txt"))
def plant(x, u, p): return [(k * p.gain * u[0] - x[0]) / p.lag]"""
    write_problem(TINY, plant)
    model = commands.identify(data="log.csv")
    if stored_format == 1:
        del model["equations"], model["simulated"], model["logs"]["out"], model["logs"]["rows"]
        (project / "build/model.json").write_text(json.dumps(model | {"format_version": 1}))
    before = (project / "build/model.json").read_bytes()
    commands.identify()
    assert (project / "build/model.json").read_bytes() == before
    (project / name).write_text(text.format(2))
    with pytest.raises(InputError, match="stale"):
        commands.train()
    assert gain_of(commands.identify()) == 1


@pytest.mark.parametrize(
    "change",
    ["inputs.u.dead_time = 0.2", "disturbances.d.range = [0, 1]", "identify.rows = '5:'"],
)
def test_the_plant_s_hash_covers_what_a_fit_depends_on(write_problem, change):
    assert artifacts.plant_digest(write_problem()) != artifacts.plant_digest(write_problem(change))


def test_the_hashes_of_format_1_stay_valid(tmp_path, capsys):
    stored = shutil.copytree(Path(__file__).with_name("format1"), tmp_path / "stored")
    p, before = problem.load(stored), contents(stored)
    assert commands.identify(p, out=stored)["simulated"]
    policy, model = (artifacts.load(stored / name) for name in ("policy.json", "model.json"))
    assert policy["trained_from"] == artifacts.trained_from(p, model)
    assert "model.json is up to date" in capsys.readouterr().out
    assert before.items() <= contents(stored).items()


@pytest.fixture
def released(project):
    """The current folder holds a problem of format 1, with its results in `build`."""
    stored = Path(__file__).with_name("format1")
    shutil.copytree(stored, project / "build")
    shutil.copy(stored / "problem.toml", project / "base.toml")
    (project / "problem.toml").write_text('base = "base.toml"\n')
    return project / "build"


@pytest.mark.parametrize(
    ("change", "code"),  # the hashes are those that release 0.1.0 gives
    [
        ("train.batch = 96", "6f8afb3dfb4f9da2"),
        ("train.batch = 256", "f5838cb0ab1a02c5"),
        ("loss.shape = 0.01", "6f8afb3dfb4f9da2"),
        ("loss.shape = 0.5", "f754f5509b65471c"),
        ("robustness.load = 0.02", "6f8afb3dfb4f9da2"),
        ("loss = { state_limits = 20, margin = 0.01 }", "a27394a6231fddf5"),
        ("loss = { state_limits = 50, margin = 0.016 }", "9f66b2328c235bc1"),
        ("controller.hidden = [20, 16]", "66974f2cf9efbc7f"),
        ("controller.hidden = [20, 12]", "0060cb70aac74232"),
    ],
)
def test_a_problem_of_format_1_may_spell_out_an_old_or_a_new_default(released, change, code):
    path, toml = released / "policy.json", released.with_name("problem.toml")
    path.write_text(path.read_text().replace("6f8afb3dfb4f9da2", code))
    toml.write_text(f"{toml.read_text()}{change}\n")
    commands.export(unverified=True)
    toml.write_text(f"{toml.read_text()}train.rate = 0.5\n")
    with pytest.raises(InputError, match="stale: the problem has changed"):
        commands.export(unverified=True)


def test_train_keeps_a_policy_of_format_1_that_passes(released, verdict, monkeypatch, capsys):
    before = (released / "policy.json").read_bytes()
    monkeypatch.setattr(dpc, "train", lambda *_: pytest.fail("it was trained again"))
    assert main(["train"]) == main(["export"]) == 0
    assert (released / "policy.json").read_bytes() == before
    assert capsys.readouterr().out.count("Verification ") == 1


@pytest.mark.parametrize("passes", [True, False])
def test_train_replaces_a_policy_of_format_1_that_fails_by_one_that_passes(
    released, verdict, monkeypatch, passes
):
    before, train, verdict["passed"] = (released / "policy.json").read_bytes(), dpc.train, False

    def briefly(model, seed, _):
        verdict["passed"] = passes
        return train(model, seed)

    monkeypatch.setattr(dpc, "train", briefly)
    assert main(["train"]) == (0 if passes else 1)
    old, new = (
        (released / "history/0001", released) if passes else (released, released / "candidate")
    )
    assert (old / "policy.json").read_bytes() == before
    assert "migrated" not in artifacts.load(new / "policy.json")
    monkeypatch.setattr(dpc, "train", lambda *_: pytest.fail("it was trained once more"))
    assert main(["train"]) == (0 if passes else 1)


def test_an_option_without_effect_is_reported(verified, capsys):
    assert (
        main(["verify", "--seed", "3"]) == main(["identify", "--data=log.csv", "--port=sim"]) == 0
    )
    said = capsys.readouterr().err
    assert "--seed 3 has no effect" in said and "--port sim has no effect" in said
    assert gain_of(commands.identify(columns={"u": "u * 2"}, keep=True)) == 1


def entries(value, path=()):
    """The path of every entry of a document, and of the first item of every list."""
    inner = value.items() if isinstance(value, dict) else enumerate(value[:1])
    for key, item in inner:
        yield (*path, key)
        if isinstance(item, dict | list):
            yield from entries(item, (*path, key))


@pytest.mark.parametrize("name", ["model.json", "policy.json", "verification.json"])
def test_no_edit_of_a_stored_file_gives_a_raw_error(verified, name):
    text, rng = (verified / name).read_text(), np.random.default_rng(0)
    for *parents, key in entries(json.loads(text)):
        for damage in rng.choice(np.array(["delete", "text", None, [[1], 2], {}], object), 2):
            table = document = json.loads(text)
            for parent in parents:
                table = table[parent]
            table.pop(key) if damage == "delete" else table.__setitem__(key, damage)
            (verified / name).write_text(json.dumps(document))
            command = ["identify"] if "logs" in (*parents, key) else ["export"]
            assert main(command) in (0, 1, 2)


@pytest.mark.parametrize(
    ("name", "table", "key", "value"),
    [
        ("model.json", "parameters", "gain", "2,0"),
        ("model.json", "parameters", "gain", float("nan")),
        ("model.json", "standard_errors", "gain", "small"),
        ("model.json", "dead_time", "u", -0.3),
        ("policy.json", "controller", "update", [[0.5]]),
        ("policy.json", "controller", "activation", "elu"),
        ("policy.json", "controller", "u_safe", [None]),
    ],
)
def test_a_faulty_edit_is_refused_by_the_file_s_name(verified, name, table, key, value):
    document = json.loads((verified / name).read_text())
    document[table][key] = value
    (verified / name).write_text(json.dumps(document))
    with pytest.raises(InputError, match=f"{name} is damaged"):
        commands.experiment()
