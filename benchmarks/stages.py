"""Time each stage through make, the CLI and Python, at its usual size and at ten times it.

The plant is the heater, or for experiments the aeropendulum. Prints a Markdown table.
What the commands print is in OUT/stages.txt.
"""

import argparse
import shutil
import sys
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.measuring import CLI, CommandFailed, Cost, markdown, markdown_row, timed
from benchmarks.plants import heater
from benchmarks.plants.loop import write_log
from tinydpc import ROOT, artifacts

INTERFACES = ("make", "cli", "python")
STEPS = 2  # a step costs the same however many follow
AERO, HEATER = (
    f"base = '{ROOT / 'examples' / name / 'problem.toml'}'\n" for name in ("aeropendulum", "heater")
)
NO_EQUATIONS = """period = 1
inputs.valve = { limits = [0, 100], slew = 2 }
outputs.temperature = { setpoints = [40, 70] }
"""
DELAYED = HEATER + "inputs.valve.dead_time = {{ value = {}, fixed = true }}\n"
# A brief training cannot meet the usual criteria, and further rounds would follow, in a number that
# differs from case to case. So the law stays near its start, and every check runs but is lax.
LENIENT = """train.rate = 1e-6
verify.limits_kept = 0
verify.offset = 10
verify.gain_margin = 0.75
verify.delay_margin = 0
"""


@dataclass(frozen=True)
class Size:
    """Lines of a problem file, apart by the first stage that depends on them."""

    label: str
    plant: str = DELAYED.format(20)
    training: str = ""
    later: str = ""
    samples: int = 0  # in each of two logs of the simulated heater, for `identify`


@dataclass(frozen=True)
class Case:
    stage: str
    sizes: list[Size]  # the usual one, and ten times it
    port: str = ""


def _logs(plant: str) -> list[Size]:
    return [Size(f"two logs of {n:,} samples", plant, samples=n) for n in (3000, 30_000)]


def _training(key: str, *values: object) -> list[Size]:
    return [Size(f"{key} = {value}", training=f"{key} = {value}\n") for value in values]


DEAD_TIMES = [Size(f"{n} samples of dead time", DELAYED.format(n)) for n in (20, 200)]
WEIGHTS = _training("controller.hidden", [20, 12], [64, 48])
# A little under the default, since ten times that would pass the limit on memory.
RUNS = [Size(f"{n:,} runs", later=f"verify.runs = {n}\n") for n in (1500, 15_000)]
HOLDS = [Size(f"nine levels of {n} s", AERO, later=f"experiment.hold = {n}\n") for n in (5, 50)]
CASES = {
    "identify-length": Case("identify", _logs(HEATER)),
    "identify-no-equations": Case("identify", _logs(NO_EQUATIONS)),
    "train-dead-time": Case("train", DEAD_TIMES),
    "train-batch": Case("train", _training("train.batch", 256, 2560)),
    "train-horizon": Case("train", _training("train.horizon", 60, 600)),
    "train-weights": Case("train", WEIGHTS),
    "verify-runs": Case("verify", RUNS),
    "verify-dead-time": Case("verify", DEAD_TIMES),
    "export-weights": Case("export", WEIGHTS),
    "export-dead-time": Case("export", DEAD_TIMES),
    "experiment-sim": Case("experiment", HOLDS, "sim"),
    "experiment-emulator": Case("experiment", HOLDS, "emulator"),
}
FEW_RUNS = "verify.runs = 10\n"  # wherever verification is not what is being timed
# As with the CLI, a failed verdict ends in its message.
PYTHON = """import sys
from tinydpc import commands, errors
try:
    commands.{stage}({file!r}, **{options!r})
except errors.JobError as error:
    sys.exit(str(error))
"""


def command(interface: str, stage: str, file: Path, options: dict[str, str]) -> list[str | Path]:
    if interface == "make":
        return ["make", stage, f"PROBLEM={file}", *(f"{k.upper()}={v}" for k, v in options.items())]
    flags = {"unverified": True} if stage == "export" else {}
    if interface == "cli":
        given = [f"--{key}={value}" for key, value in options.items()]
        return [*CLI, stage, file, *given, *(f"--{flag}" for flag in flags)]
    call = PYTHON.format(stage=stage, file=str(file), options=options | flags)
    return [sys.executable, "-c", call]


class Bench:
    """Runs each command on its own copy of what it needs, so that none finds its work done."""

    def __init__(self, scratch: Path, transcript: Path, steps: int) -> None:
        self.scratch, self.transcript, self.steps = scratch, transcript, steps
        self.done: dict[tuple[str, str], Path] = {}  # by stage and settings, an OUT to start from

    def run(self, stage: str, size: Size, interface: str, port: str = "") -> Cost:
        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        file, out = folder / "problem.toml", folder / "out"
        runs = "" if stage == "verify" else FEW_RUNS
        brief = f"train.steps = {self.steps}\n{LENIENT}{runs}"
        file.write_text(size.plant + size.training + size.later + brief)
        options = {"out": str(out)} | ({"port": port} if port else {})
        for seed, use in enumerate(("data", "validate") if size.samples else ()):
            log = heater.record(np.random.default_rng(seed), size.samples)
            options[use] = str(write_log(folder / f"{use}.csv", log))
        if stage != "identify":
            shutil.copytree(self.after("identify" if stage == "train" else "train", size), out)
        if stage == "verify":
            (out / "verification.json").unlink()
        cost = timed(command(interface, stage, file, options), self.transcript)
        if not size.samples:
            self.done[self._key(stage, size)] = out
        return cost

    def after(self, stage: str, size: Size) -> Path:
        """An OUT in which `identify` or `train` has run, for this case or for an earlier one."""
        if (key := self._key(stage, size)) not in self.done:
            self.run(stage, replace(size, later=""), "cli", "sim" if stage == "identify" else "")
        return self.done[key]

    @staticmethod
    def _key(stage: str, size: Size) -> tuple[str, str]:
        return stage, size.plant + ("" if stage == "identify" else size.training)

    def measure(self, case: Case, size: Size, interfaces: Sequence[str]) -> dict[str, Any]:
        label = size.label
        if case.stage == "export" and "make" in interfaces and len(interfaces) > 1:
            verdict = artifacts.load(self.after("train", size) / "verification.json")
            if not verdict["passed"]:  # make has no --unverified
                interfaces = [name for name in interfaces if name != "make"]
                label += ", unverified and so not through make"
        costs = {name: asdict(self.run(case.stage, size, name, case.port)) for name in interfaces}
        if case.stage == "train":  # further rounds add to the steps that were asked for
            history = artifacts.load(self.after("train", size) / "policy.json")["history"]
            label += f", {history[-1][0]} steps"
        return {"size": label, "costs": costs}


def measure(
    folder: Path,
    cases: Iterable[str] = CASES,
    interfaces: Sequence[str] = INTERFACES,
    steps: int = STEPS,
) -> dict[str, Any]:
    """For each case, the costs at its two sizes. The controllers are of no use, and are deleted."""
    transcript, results = folder / "stages.txt", {}
    transcript.write_text("")
    print(
        f"Seconds are through {' / '.join(interfaces)}, each in a new process, and MB is the "
        "highest peak. CPU is the mean of their processor seconds, and the ratio is of those. "
        "Training is cut short and verified on 10 runs, so its fixed costs weigh more than usual.\n"
    )
    header = ["Case", "Usual", "s", "CPU", "MB", "Tenfold", "s", "CPU", "MB", "Ratio"]
    print(markdown(header, []), flush=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        bench = Bench(Path(scratch).resolve(), transcript, steps)
        for name in cases:
            results[name] = [bench.measure(CASES[name], s, interfaces) for s in CASES[name].sizes]
            print(markdown_row([name, *_cells(results[name])]), flush=True)
    return {"stages": results}


def _cells(sizes: list[dict[str, Any]]) -> list[str]:
    cells, cpu = [], []
    for size in sizes:
        costs = size["costs"].values()
        seconds = " / ".join(f"{cost['seconds']:.1f}" for cost in costs)
        cpu.append(np.mean([cost["cpu_seconds"] for cost in costs]))
        peak = max(cost["megabytes"] for cost in costs)
        cells += [size["size"], seconds, f"{cpu[-1]:.1f}", f"{peak:.0f}"]
    return [*cells, f"{cpu[1] / cpu[0]:.1f}"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.stages", description=__doc__)
    parser.add_argument("out", type=Path, metavar="OUT")
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}")
    parser.add_argument("--through", choices=INTERFACES, action="append", help="default: all")
    parser.add_argument("--steps", type=int, default=STEPS, help=f"of training (default: {STEPS})")
    args = parser.parse_intermixed_args()
    for name in set(args.cases) - set(CASES):
        parser.error(f"there is no case {name}; choose from {', '.join(CASES)}")
    args.out.mkdir(parents=True, exist_ok=True)
    try:
        measure(args.out, args.cases or CASES, args.through or INTERFACES, args.steps)
    except CommandFailed as error:
        parser.exit(1, f"{error}\n")


if __name__ == "__main__":
    main()
