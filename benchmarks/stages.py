"""Wall time and peak memory of each stage through make, the CLI and Python, at two sizes."""

import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np

from tinydpc import ROOT, models, problem, run_experiment

CLI = [sys.executable, "-m", "tinydpc"]
SHORT = "[train]\nsteps = 100\n"  # a step costs the same however many follow
# The stage, and the problem file's changes at the usual size and at ten times it.
CASES = {
    "log length": ("identify", "", ""),
    "horizon": ("train", SHORT + "horizon = 60", SHORT + "horizon = 600"),
    "batch": ("train", SHORT + "batch = 96", SHORT + "batch = 960"),
    "weights": ("train", SHORT, SHORT + "[controller]\nhidden = [80, 70]"),
    "weights, verify": ("verify", SHORT, SHORT + "[controller]\nhidden = [80, 70]"),
    "weights, export": ("export", SHORT, SHORT + "[controller]\nhidden = [80, 70]"),
    "weights, flash": ("flash", SHORT, SHORT + "[controller]\nhidden = [80, 70]"),
    "experiment length": ("experiment", SHORT, SHORT + "[experiment]\nhold = 50"),
}
OUTPUTS = {"identify": "model.json", "train": "policy.json", "verify": "verification.json"}
# A child's peak memory starts from its parent's, so a small process must stand in between.
METER = """
import resource, subprocess, sys, time
began = time.perf_counter()
status = subprocess.call(sys.argv[1:])
print(time.perf_counter() - began, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
sys.exit(status)
"""


def timed(command: list[Any]) -> dict[str, float]:
    """A brief training may fail its verdict, which takes no less time, so that is not an error."""
    meter = [sys.executable, "-c", METER, *command]
    done = subprocess.run(meter, capture_output=True, text=True, cwd=ROOT)
    if done.returncode and "verification failed" not in done.stderr:
        raise RuntimeError(f"{command}: {done.stderr}")
    seconds, kilobytes = map(float, done.stdout.split()[-2:])
    return {"seconds": round(seconds, 2), "megabytes": round(kilobytes / 1024)}


def _log(path: Path, samples: int) -> Path:
    path.with_suffix(".toml").write_text(
        f"base = '{problem.DEFAULT}'\n[identify]\nsamples = {samples}"
    )
    rig = models.virtual_rig(problem.load(path.with_suffix(".toml")))
    run = run_experiment.excite(rig, samples)
    np.savetxt(path, np.hstack([run.y, run.u]), "%.5f", ",", header="y,u", comments="")
    return path


def _case(
    folder: Path, stage: str, changes: str, log: Path, validation: Path, model: Path
) -> dict[str, Any]:
    file, out = folder / "problem.toml", folder / "out"
    shutil.rmtree(folder, ignore_errors=True)
    out.mkdir(parents=True)
    file.write_text(f"base = '{problem.DEFAULT}'\n{changes}\n")
    shutil.copy(model, out)
    if stage not in ("identify", "train"):
        timed([*CLI, "train", file, "--out", out])
    logs = {"data": str(log), "validate": str(validation)} if stage == "identify" else {}
    call = f"commands.{stage}({str(file)!r}, out={str(out)!r}, **{logs})"
    variables = [f"{key.upper()}={value}" for key, value in logs.items()]
    interfaces: dict[str, list[Any]] = {
        "make": ["make", stage, f"PROBLEM={file}", f"OUT={out}", *variables],
        "cli": [*CLI, stage, file, "--out", out, *(f"--{k}={v}" for k, v in logs.items())],
        "python": [sys.executable, "-c", f"from tinydpc import commands; {call}"],
    }
    times = {}
    for name, command in interfaces.items():
        (out / OUTPUTS.get(stage, "run.csv")).unlink(missing_ok=True)
        if stage == "train":
            (out / "verification.json").unlink(missing_ok=True)
        if stage == "flash":
            shutil.rmtree(out / "firmware", ignore_errors=True)
        times[name] = timed(command)
    return times


def measure(folder: Path) -> dict[str, Any]:
    folder = folder.resolve()
    shutil.rmtree(folder / "default", ignore_errors=True)
    results: dict[str, Any] = {
        "help": timed([*CLI, "--help"]),
        "default_run": timed([*CLI, "run", "--out", folder / "default"]),
        "default_experiment": timed([*CLI, "experiment", "--out", folder / "default"]),
    }
    sizes = [[_log(folder / f"log{n + i}.csv", n + i) for i in (0, 1)] for n in (5000, 50_000)]
    model = folder / "default" / "model.json"
    results["stages"] = {
        name: {
            size: _case(folder / "case", stage, change, log, validation, model)
            for size, change, (log, validation) in zip(
                ("usual", "tenfold"), changes, sizes, strict=True
            )
        }
        for name, (stage, *changes) in CASES.items()
    }
    return results
