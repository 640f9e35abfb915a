"""What may go onto the AeroShield, and what is refused before anything is built."""

import math
import re

import pytest

from tinydpc import ROOT, problem
from tinydpc.aeroshield import board
from tinydpc.errors import InputError

EXAMPLES = [path for path in sorted(ROOT.glob("examples/*/*.toml")) if path.stem != "common"]

REFUSED = {
    "period = 0.02": "a period of 0.01 s",
    "period = 0.005": "a period of 0.01 s",
    "inputs.brake = { limits = [0, 1] }": "one input",
    "outputs.speed = { state = 'rate' }": "one output",
    "disturbances.wind = { range = [0, 1], measured = true }": "no measured disturbance",
    "inputs.u.limits = [0, 100]": "inputs.u.limits.* 0 to 3.7 volts",
    "inputs.u.limits = [-3.7, 3.7]": "inputs.u.limits.* 0 to 3.7 volts",
    "outputs.y.setpoints = [5, 70]": "outputs.y.setpoints.* rad",
    "outputs.y.setpoints = [-0.3, 0.5]": "outputs.y.setpoints.* rad",
    "states.angle.limits = [-30, 85]": "states.angle.limits.* rad",
    "states.angle.limits = [-inf, 3]": "states.angle.limits.* rad",
    "inputs.u.slew = 2": "inputs.u.slew.*8-bit",
}
ACCEPTED = [
    "inputs.u.limits = [0.5, 3]",
    "inputs.u.slew = 25",
    "inputs.u.dead_time = 0.02",
    "states.angle.limits = [-inf, inf]",
    "disturbances.wind = { range = [0, 1] }",
]


def aeropendulum(folder, changes):
    (folder / "problem.toml").write_text(f"base = '{problem.DEFAULT}'\n{changes}\n")
    return problem.load(folder)


@pytest.mark.parametrize("changes", REFUSED)
def test_what_the_rig_cannot_do_is_refused_only_with_the_board(changes, tmp_path):
    with pytest.raises(InputError, match=REFUSED[changes]):
        board.check(aeropendulum(tmp_path, changes))
    assert board.check(aeropendulum(tmp_path, f"board = 'none'\n{changes}")) is None


def test_what_the_rig_can_do_and_every_example_are_accepted(tmp_path):
    problems = [*map(problem.load, EXAMPLES), *(aeropendulum(tmp_path, c) for c in ACCEPTED)]
    assert sum(p.board == "aeroshield" for p in problems) > 15
    for p in problems:
        board.check(p)


def test_the_limits_are_those_of_the_firmware():
    source = (ROOT / "firmware" / "arm.c").read_text()
    travel = re.findall(r"#define (?:LOWEST|HIGHEST) DEGREES\((-?\d+)\)", source)
    assert [math.radians(int(end)) for end in travel] == pytest.approx(board.TRAVEL, abs=5e-4)
    assert f"#define MAX_VOLTS {board.MAX_VOLTS}f" in source
    assert 3.7 * math.sqrt(1 / 255) / 0.01 == pytest.approx(board.LEAST_SLEW, abs=0.05)


def test_a_simulated_model_stays_off_a_real_board():
    with pytest.raises(InputError, match="simulated.*`tinydpc identify --port auto`"):
        board.check_model({"simulated": True}, "auto")
    board.check_model({"simulated": True}, "emulator")
    board.check_model({"simulated": True}, "sim")
    board.check_model({"simulated": False}, "auto")


def test_only_the_aeroshield_prefers_a_variable_in_radians(tmp_path):
    assert board.preferred_variables(problem.load()) == {"y": "yrad"}
    assert board.preferred_variables(aeropendulum(tmp_path, "board = 'none'")) == {}
