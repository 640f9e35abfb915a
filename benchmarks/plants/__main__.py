"""Take textbook plants from logs to C with default settings, and score the C beside a baseline.

Prints Markdown tables, and writes them to OUT/plants.md. Each plant gets a new folder in OUT, so
that no earlier result shortens its time. It needs a C compiler, `cc`. The exit status is 1 if a
plant gets no verified controller, or if a figure is out of bounds.
"""

import argparse
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean

import numpy as np

from benchmarks.measuring import CLI, CommandFailed, markdown, timed
from benchmarks.plants import PLANTS
from benchmarks.plants.exported import Exported
from benchmarks.plants.loop import Figure, write_log
from tinydpc import ROOT, artifacts
from tinydpc.files import write_atomically

WORST_RATIO = 1.1  # to the baseline's, for a figure with no bound of its own
SIMULATED = (
    "Everything here is simulated: each plant is a fuller simulation than the equations that "
    "tinydpc is given, and it makes the logs and scores the exported C. Less is better."
)


@dataclass(frozen=True)
class Row:
    figure: Figure
    ours: float
    baseline: float

    @property
    def bound(self) -> float:
        return WORST_RATIO * self.baseline if self.figure.bound is None else self.figure.bound

    @property
    def within(self) -> bool:
        return bool(self.ours <= self.bound)

    def cells(self) -> list[str]:
        """A loss is one that shows in the three digits that are printed."""
        ours, baseline = f"{self.ours:.3g}", f"{self.baseline:.3g}"
        ratio = f"{self.ours / self.baseline:.2f}" if self.baseline > 1e-12 else ""
        marks = ["**loss**"] if float(ours) > float(baseline) else []
        marks += [] if self.within else ["**out of bounds**"]
        return [self.figure.label, ours, baseline, ratio, f"{self.bound:.4g}", ", ".join(marks)]


@dataclass(frozen=True)
class Result:
    rows: list[Row]
    verified: bool
    seconds: float
    cpu_seconds: float


def measure(name: str, folder: Path, seed: int, steps: int | None) -> Result:
    """A controller that fails its verdict is scored too, and the table says that it failed."""
    truth, file, out = PLANTS[name], folder / "problem.toml", folder / "build"
    brief = f"train.steps = {steps}\n" if steps else ""
    file.write_text(f"base = '{ROOT / 'examples' / name / 'problem.toml'}'\n{brief}")
    logs = [
        f"--{use}={write_log(folder / f'{use}.csv', truth.record(np.random.default_rng(i)))}"
        for i, use in enumerate(("data", "validate"))
    ]
    stages = (["identify", *logs], ["train", f"--seed={seed}"], ["export", "--unverified"])
    costs = [timed([*CLI, *stage, file, f"--out={out}"], folder / "output.txt") for stage in stages]
    verified = artifacts.load(out / "verification.json")["passed"]
    ours = truth.score(Exported(out / "c"))
    baseline = truth.score(truth.baseline())
    rows = [Row(figure, ours[key], baseline[key]) for key, figure in truth.figures.items()]
    return Result(rows, verified, sum(c.seconds for c in costs), sum(c.cpu_seconds for c in costs))


def tables(results: dict[str, Result]) -> list[str]:
    rows = [(name, row) for name, result in results.items() for row in result.rows]
    times = [
        [name, PLANTS[name].baseline_name, "passed" if result.verified else "**failed**"]
        + [f"{result.seconds:.0f}", f"{result.cpu_seconds:.0f}"]
        for name, result in results.items()
    ]
    header = ["Plant", "Figure", "Ours", "Baseline", "Ratio", "Bound", "Note"]
    parts = [
        markdown(header, [[name, *row.cells()] for name, row in rows]),
        markdown(["Plant", "Baseline", "Verification", "Logs to C, s", "CPU time, s"], times),
    ]
    if ratios := [row.ours / row.baseline for _, row in rows if row.figure.bound is None]:
        mean = geometric_mean(ratios)
        parts.append(
            f"The geometric mean of the {len(ratios)} ratios of mean errors is {mean:.2f}."
        )
    return parts


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.plants", description=__doc__)
    parser.add_argument("out", type=Path, metavar="OUT")
    parser.add_argument("plants", nargs="*", metavar="PLANT", help=f"of {', '.join(PLANTS)}")
    parser.add_argument("--seed", type=int, default=0, help="for training; the logs stay the same")
    parser.add_argument("--steps", type=int, help="cut training short, to try the command")
    args = parser.parse_intermixed_args()
    for name in set(args.plants) - set(PLANTS):
        parser.error(f"there is no plant {name}; choose from {', '.join(PLANTS)}")
    if args.seed < 0 or (args.steps is not None and args.steps < 1):
        parser.error("--seed must be 0 or more, and --steps 1 or more")

    args.out.mkdir(parents=True, exist_ok=True)
    results, failures = {}, []
    for name in args.plants or PLANTS:
        folder = Path(tempfile.mkdtemp(prefix=f"{name}-", dir=args.out)).resolve()
        print(f"Working on {name} in {folder}", file=sys.stderr)
        try:
            results[name] = measure(name, folder, args.seed, args.steps)
        except CommandFailed as error:
            failures.append(f"**No controller for {name}**, so it counts in no figure: {error}")
    settings = f"**training cut to {args.steps} steps**" if args.steps else "default settings"
    parts = [f"{SIMULATED} This is seed {args.seed}, with {settings}.", *tables(results), *failures]
    print(text := "\n\n".join(parts))
    write_atomically(args.out / "plants.md", text + "\n")
    sound = all(r.verified and all(row.within for row in r.rows) for r in results.values())
    return 0 if sound and not failures else 1


if __name__ == "__main__":
    sys.exit(main())
