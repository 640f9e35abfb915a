"""Training speed beside NeuroMANCER, PyTorch and JAX, on the paper's two N = 12 problems.

Ours is the product's own step: `dpc.Objective` on the tape, then AdamW. All get the same samples,
first weights and recipe, in float32 on one core, and are timed by the CPU time that they use.

    python -m benchmarks.training steps       milliseconds a step
    python -m benchmarks.training cold        seconds from launching Python to a trained policy
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from threadpoolctl import threadpool_info, threadpool_limits

from benchmarks import peers
from tinydpc import ROOT, dpc, models, problem
from tinydpc.autodiff.adamw import AdamW
from tinydpc.control import paper

PROBLEMS = {"linear": "linear-12", "rk4": "ode-12"}
BATCHES = (3000, 256)
ROUNDS, STEPS_A_ROUND = 9, 5
COLD_STEPS = 300

Table = dict[str, dict[str, float]]  # by problem, then by library


def model_for(name: str, batch: int) -> models.Model:
    p = problem.load(ROOT / "examples" / "paper" / f"{PROBLEMS[name]}.toml")
    train = replace(p.train, batch=batch, steps=COLD_STEPS)
    loss = replace(p.loss, riccati=False)
    return models.for_control(models.build(replace(p, train=train, loss=loss)))


def task(objective: dpc.Objective) -> peers.Task:
    """The problem as plain arrays, for the peers."""
    model, c, region = objective.model, objective.first, objective.region
    p, q, values = model.problem, model.problem.loss, model.parameters
    # The columns of (s, y, R): the paper's law reads neither the queue nor the constant.
    read = np.delete(np.arange(c.features.shape[1] - 1), len(c.update))
    integral = q.integrator * p.controller.integrator_limit**2
    tracking = [p.outputs["y"].weight, p.states["rate"].weight, integral]
    arrays = objective.design.weights | {
        "depth": len(c.layers),
        "zoom": paper.ZOOM,
        "filter": np.vstack([c.features[:-1, read], c.update[:, read]]),
        "y_mid": c.y_range.mean(),
        "y_half": np.ptp(c.y_range) / 2,
        "low": p.state_limits[:, 0],
        "high": p.state_limits[:, 1],
        "q": [*tracking, q.input, q.state_limits, q.input_limits, q.smoothing, q.terminal],
        "decay": p.train.decay,
        "rate": p.train.rate,
        "steps": COLD_STEPS,
    }
    if model.discrete:
        drift = region.x - region.a @ region.x - region.b @ region.u
        arrays |= {"a": region.a, "b": region.b, "drift": drift}
    else:
        length, mass = values["l"], values["m"]
        thrust, damping = values["K"] / (mass * length), values["c"] / (mass * length**2)
        arrays["ode"] = [thrust, values["g"] / length, damping]
    for part, stream in (("train", dpc.TRAINING), ("validation", dpc.VALIDATION)):
        data = objective.data(stream).draw()
        signals = {
            "x": data.start.x,
            "s": data.start.memory.s,
            "windows": data.windows,
            "r": data.r,
        }
        arrays |= {f"{part}.{key}": value for key, value in signals.items()}
    return {key: np.array(value, order="C") for key, value in arrays.items()}


def ours(objective: dpc.Objective) -> Callable[[float], float]:
    data, weights = objective.data(dpc.TRAINING), objective.design.weights
    optimiser = AdamW(weights, objective.model.problem.train.decay)

    def step(rate: float) -> float:
        out = objective.next(optimiser.weights, data, objective.plain)
        optimiser.step(out, rate)
        return float(out["loss"])

    return step


def step_times(name: str, batch: int) -> dict[str, float]:
    """Median milliseconds a step, taking turns in short rounds."""
    objective = dpc.Objective(model_for(name, batch), 0)
    arrays = task(objective)
    steps = {"tinydpc": ours(objective)} | {
        peer: build(arrays)[0] for peer, build in peers.PEERS.items()
    }
    # Equal losses over several steps mean equal gradients and equal optimisers too.
    losses = {who: [step(1e-3) for _ in range(5)] for who, step in steps.items()}
    for who in peers.PEERS:
        np.testing.assert_allclose(losses[who], losses["tinydpc"], rtol=5e-4, err_msg=who)
    times: dict[str, list[float]] = {who: [] for who in steps}
    for _ in range(ROUNDS):
        for who, step in steps.items():
            step(1e-4)  # fills the cache again, after the others' turns
            began = time.process_time()
            for _ in range(STEPS_A_ROUND):
                step(1e-4)
            times[who].append(1000 * (time.process_time() - began) / STEPS_A_ROUND)
    return {who: round(float(np.median(each)), 2) for who, each in times.items()}


def cold_starts(name: str, folder: Path) -> dict[str, float]:
    """CPU seconds from launching Python to the validation loss that the recipe reaches."""
    np.savez(folder / "task.npz", **task(dpc.Objective(model_for(name, 3000), 0)))
    commands = {"tinydpc": ["benchmarks.training", "train", name]}
    commands |= {peer: ["benchmarks.peers", peer, str(folder / "task.npz")] for peer in peers.PEERS}
    seconds, losses = {}, {}
    for who, command in commands.items():
        began = _children_seconds()
        printed = subprocess.check_output([sys.executable, "-m", *command], text=True)
        seconds[who] = round(_children_seconds() - began, 1)
        losses[who] = float(printed.split()[-1])
        np.testing.assert_allclose(losses[who], losses["tinydpc"], rtol=0.01, err_msg=who)
    return seconds


def _children_seconds() -> float:
    return os.times().children_user + os.times().children_system


@contextmanager
def _one_core() -> Iterator[None]:
    """One core each, whatever threads a library starts."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(cores)})
    try:
        with threadpool_limits(1):
            yield
    finally:
        os.sched_setaffinity(0, cores)


def _blas_kernel() -> str | None:
    return next(
        (pool["architecture"] for pool in threadpool_info() if "architecture" in pool), None
    )


@_one_core()
def step_table() -> Table:
    return {f"{name}, batch {n}": step_times(name, n) for n in BATCHES for name in PROBLEMS}


@_one_core()
def cold_table(folder: Path) -> Table:
    return {f"{name}, cold start": cold_starts(name, folder) for name in PROBLEMS}


def ahead_of_us(times: dict[str, float]) -> list[str]:
    return [who for who in peers.PEERS if times[who] < times["tinydpc"]]


def show(unit: str, table: Table) -> None:
    columns = ["tinydpc", *peers.PEERS]
    print(f"{unit:20}", *(f"{who:>11}" for who in columns), " quicker than tinydpc")
    for row, times in table.items():
        quicker = ", ".join(ahead_of_us(times)) or "none"
        print(f"{row:20}", *(f"{times[who]:11.2f}" for who in columns), "", quicker)
    print(f"NumPy's OpenBLAS kernel: {_blas_kernel()}")


def measure(folder: Path) -> dict[str, Any]:
    steps, cold = step_table(), cold_table(folder)
    return {
        "openblas_kernel": _blas_kernel(),
        "step_ms": steps,
        "cold_start_seconds": cold,
        "quicker_than_tinydpc": {row: ahead_of_us(times) for row, times in (steps | cold).items()},
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("job", choices=["steps", "cold", "train"], help="`cold` launches `train`")
    parser.add_argument("problem", choices=list(PROBLEMS), nargs="?", default="linear")
    options = parser.parse_args()
    if options.job == "steps":
        show("ms a step", step_table())
    elif options.job == "cold":
        with tempfile.TemporaryDirectory() as folder:
            show("seconds", cold_table(Path(folder)))
    else:
        print(dpc.train(model_for(options.problem, 3000)).history[-1][2])
