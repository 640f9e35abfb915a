"""The board's half of the commands: what may go onto the Due, and its runs as results."""

import contextlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tinydpc import codegen, device, models, newton, run_experiment
from tinydpc.aeroshield.protocol import MAX_VOLTS, PERIOD
from tinydpc.arrays import Array
from tinydpc.control.controller import Controller
from tinydpc.control.region import survey
from tinydpc.control.rig import Rig
from tinydpc.errors import InputError
from tinydpc.logs.runs import Run
from tinydpc.problem import Problem

TRAVEL = (-1.047, 2.618)  # rad: -60 and 150 degrees, LOWEST and HIGHEST in firmware/arm.c
LEAST_SLEW = 23.2  # V/s: from off to a duty of 1/255 is 0.232 V, within one period
VIRTUAL = {
    "sim": "sim (simulated in Python)",
    "emulator": "emulator (the Due image in Unicorn, with a simulated rig)",
}


def check(p: Problem) -> None:
    """Refuse a problem that names the board and asks what the rig or the firmware cannot do."""
    if p.board == "none":
        return
    if (len(p.inputs), len(p.outputs), p.period) != (1, 1, PERIOD) or p.measured:
        raise InputError(
            "an AeroShield has one input, one output, no measured disturbance, a period of 0.01 s"
        )
    ((u_name, u),), ((y_name, y),) = p.inputs.items(), p.outputs.items()
    angles = [limit for limit in p.states[y.state].limits if np.isfinite(limit)] if y.state else []
    for key, values, (low, high), meaning in (
        (f"inputs.{u_name}.limits", u.limits, (0, MAX_VOLTS), "volts, the motor's range"),
        (f"outputs.{y_name}.setpoints", p.setpoints[0], (0, TRAVEL[1]), "rad above hanging"),
        (f"states.{y.state}.limits", angles, TRAVEL, "rad, past which the firmware stops a run"),
    ):
        if not all(low <= value <= high for value in values):
            raise InputError(f"{key}: on the AeroShield, stay within {low} to {high} {meaning}")
    if u.slew is not None and u.slew < LEAST_SLEW:
        raise InputError(
            f"inputs.{u_name}.slew: the AeroShield's 8-bit driver moves in steps of up to "
            f"{LEAST_SLEW} V/s, so it cannot keep a lower slew; use loss.smoothing instead"
        )


def check_model(fitted: Mapping[str, Any], port: str) -> None:
    """Keep a controller off a real board if its model, a model.json, describes a simulation."""
    if port not in VIRTUAL and fitted["simulated"]:
        raise InputError(
            "the model describes a simulated rig, so its controller stays off a real board. Record "
            f"the real rig with `tinydpc identify --port {port}`, or give its logs with --data."
        )


def preferred_variables(p: Problem) -> dict[str, str]:
    """The vendor's MATLAB logs hold the angle twice: `y` from the sensor, and `yrad` in radians."""
    return {name: f"{name}rad" for name in p.outputs} if p.board != "none" else {}


def choose_port(p: Problem, port: str | None) -> str:
    """Hardware is used only when it is named."""
    if port is None:
        return "emulator" if p.board != "none" and device.can_emulate() else "sim"
    if port.lower() in (*VIRTUAL, "auto"):
        port = port.lower()
    if port != "sim" and p.board == "none":
        raise InputError(
            f"port {port} needs the AeroShield firmware, and the problem has no `board`. Use "
            "--port sim, and build the exported C into your own firmware."
        )
    return port


def image(p: Problem, out: Path | str, c: Controller) -> Path:
    """The firmware has an export of its own, as the user's may have another prefix or target."""
    folder = Path(out) / "firmware"
    codegen.export(c, folder / "c", kernel=p.export.kernel, weights=p.export.weights)
    return device.build_image(folder / "c", folder)


def flash(p: Problem, out: Path | str, c: Controller, port: str) -> Path:
    """Build the controller's image, and write it to the board if the port is a real one."""
    return _put(image(p, out, c), port)


def recorder(out: Path, port: str) -> Path:
    """The image that records open-loop experiments, built and put on the port."""
    return _put(device.build_image(None, out / "recorder"), port)


def _put(image: Path, port: str) -> Path:
    if port not in VIRTUAL:
        device.flash(image, port)
    return image


def excite(model: models.Model, port: str, image: Path, seed: int) -> Run:
    """One identification experiment. On the emulator, `model` is the rig."""
    u = run_experiment.excitation(model.problem, survey(model), np.random.default_rng(seed))
    rig = run_experiment.make_rig(model, seed)
    return run(model, port, image, u[:, 0], "input", rig)


def follow(
    model: models.Model, c: Controller, r: Array, knob: bool, rig: Rig, port: str, out: Path
) -> Run:
    """A closed-loop run along r, or for as long with the potentiometer as the reference."""
    mode: device.Mode = "potentiometer" if knob else "reference"
    return run(model, port, image(model.problem, out, c), r[:, 0], mode, rig)


def run(
    model: models.Model, port: str, image: Path, samples: Array, mode: device.Mode, rig: Rig
) -> Run:
    """A run of the firmware, real or emulated; see `device.record`."""
    line = device.emulate(image, rig) if port == "emulator" else device.connect(device.find(port))
    try:
        got = device.record(line, image, samples, mode, model.problem.setpoints[0])
    finally:
        with contextlib.suppress(OSError):  # an unplugged port may not even close
            line.close()
    return replace(got, x=_states_seen(model, got.y))


def _states_seen(model: models.Model, y: Array) -> Array:
    """The states that a board's log shows: the measured one, and the one that is its rate."""
    problem = model.problem
    x = np.full((len(y), len(problem.states)), np.nan)
    if state := next(iter(problem.outputs.values())).state:
        row, u = list(problem.states).index(state), problem.input_limits.mean(axis=1)[:, None]
        slopes = newton.jacobian(lambda x: model.dynamics(x, u, model.parameters), model.guess())
        x[:, row] = y[:, 0]
        if not model.discrete and np.allclose(np.sort(slopes[0, row]), np.eye(x.shape[1])[-1]):
            # Over four samples, so that the sensor's steps are not mistaken for speed.
            x[2:-2, slopes[0, row].argmax()] = (y[4:, 0] - y[:-4, 0]) / (4 * problem.period)
    return x
