"""What the benchmarks share: the cost of a command, and a table to print it in."""

import subprocess
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from tinydpc import ROOT

CLI = [sys.executable, "-m", "tinydpc"]
# A child's peak memory starts from its parent's, so a small process must stand in between.
METER = """
import resource, subprocess, sys, time
began = time.perf_counter()
status = subprocess.call(sys.argv[1:])
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(time.perf_counter() - began, used.ru_utime + used.ru_stime, used.ru_maxrss / 1024)
sys.exit(status)
"""


class CommandFailed(Exception):
    pass


@dataclass(frozen=True)
class Cost:
    seconds: float
    cpu_seconds: float
    megabytes: float


def timed(command: Sequence[str | Path], transcript: Path) -> Cost:
    """Run a command in the project's folder, and add what it prints to `transcript`.

    A failed verdict is a result and takes no less time, so it is not an error here.
    """
    meter = [sys.executable, "-c", METER, *command]
    done = subprocess.run(meter, capture_output=True, text=True, cwd=ROOT)
    printed, _, figures = done.stdout.rstrip().rpartition("\n")
    with transcript.open("a") as stream:
        stream.write(f"$ {' '.join(map(str, command))}\n{printed}\n{done.stderr}\n")
    if done.returncode and "verification failed" not in done.stderr:
        raise CommandFailed(done.stderr.strip())
    return Cost(*map(float, figures.split()))


def markdown_row(cells: Iterable[object]) -> str:
    """None is an empty cell."""
    return f"| {' | '.join('' if cell is None else str(cell) for cell in cells)} |"


def markdown(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    return "\n".join(map(markdown_row, [header, ["---"] * len(header), *rows]))
