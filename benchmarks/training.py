"""Training speed beside NeuroMANCER, PyTorch and JAX, on the paper's two N = 12 problems.

Ours is the product's own step: `dpc.Objective` on the tape, then AdamW. All get the same samples,
first weights and recipe, in float32 on one core.
"""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from threadpoolctl import threadpool_info

from benchmarks import peers
from tinydpc import ROOT, dpc, models, problem
from tinydpc.autodiff.adamw import AdamW
from tinydpc.autodiff.replay import Program
from tinydpc.control import forms

PROBLEMS = {"linear": "linear-12", "rk4": "ode-12"}
COLD_STEPS = 300


def model_for(name: str, batch: int) -> models.Model:
    p = problem.load(ROOT / "examples" / "paper" / f"{PROBLEMS[name]}.toml")
    train = replace(p.train, batch=batch, steps=COLD_STEPS)
    loss = replace(p.loss, riccati=False)
    return models.for_control(models.build(replace(p, train=train, loss=loss)))


def task(objective: dpc.Objective) -> peers.Task:
    """The problem as plain arrays, for the peers."""
    model, c, region = objective.model, objective.first, objective.region
    p, q, values = model.problem, model.problem.loss, model.parameters
    nv = c.features.shape[1] - 1
    integral = q.integrator * p.controller.integrator_limit**2
    tracking = [p.outputs["y"].weight, p.states["rate"].weight, integral]
    arrays = objective.design.weights | {
        "depth": len(c.layers),
        "zoom": forms.HEADROOM,
        "filter": np.vstack([c.features[:, :nv], c.update[:, :nv]]).T,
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
        arrays |= {"a": region.a.T, "b": region.b.T, "drift": drift.T}
    else:
        length, mass = values["l"], values["m"]
        thrust, damping = values["K"] / (mass * length), values["c"] / (mass * length**2)
        arrays["ode"] = [thrust, values["g"] / length, damping]
    for part, stream in (("train", dpc.TRAINING), ("validation", dpc.VALIDATION)):
        data = objective.data(stream).draw()
        arrays |= {
            f"{part}.{key}": np.moveaxis(data[key], -1, 0) for key in ("x", "s", "windows", "r")
        }
    return {key: np.array(value, order="C") for key, value in arrays.items()}


def ours(objective: dpc.Objective) -> Callable[[float], float]:
    data, weights = objective.data(dpc.TRAINING), objective.design.weights
    program = Program(objective.with_gradient, weights | data.draw())
    optimiser = AdamW(weights, objective.model.problem.train.decay)

    def step(rate: float) -> float:
        out = program(optimiser.weights | data.draw())
        optimiser.step(out, rate)
        return float(out["loss"])

    return step


def step_times(name: str, batch: int) -> dict[str, float]:
    """Median milliseconds a step, taking turns in rounds of ten steps."""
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
    for _ in range(15):
        for who, step in steps.items():
            step(1e-4)  # fills the cache again, after the others' turns
            began = time.perf_counter()
            for _ in range(10):
                step(1e-4)
            times[who].append(100 * (time.perf_counter() - began))
    return {who: round(float(np.median(each)), 2) for who, each in times.items()}


def cold_starts(name: str, folder: Path) -> dict[str, float]:
    """Seconds from launching Python to the validation loss that the recipe reaches."""
    np.savez(folder / "task.npz", **task(dpc.Objective(model_for(name, 3000), 0)))
    commands = {"tinydpc": ["benchmarks.training", name]}
    commands |= {peer: ["benchmarks.peers", peer, str(folder / "task.npz")] for peer in peers.PEERS}
    seconds, losses = {}, {}
    for who, command in commands.items():
        began = time.perf_counter()
        printed = subprocess.check_output([sys.executable, "-m", *command], text=True)
        seconds[who] = round(time.perf_counter() - began, 1)
        losses[who] = float(printed.split()[-1])
        np.testing.assert_allclose(losses[who], losses["tinydpc"], rtol=0.01, err_msg=who)
    return seconds | {"validation_loss": losses["tinydpc"]}


def measure(folder: Path) -> dict[str, Any]:
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(cores)})  # one core each, whatever threads a library starts
    blas = [pool["architecture"] for pool in threadpool_info() if "architecture" in pool]
    results: dict[str, Any] = {"openblas_kernel": blas[0] if blas else None}
    for batch in (3000, 256):
        ms = results[f"step_ms_{batch}"] = {name: step_times(name, batch) for name in PROBLEMS}
        worst = min(each["neuromancer"] / each["tinydpc"] for each in ms.values())
        results[f"speedup_vs_neuromancer_{batch}"] = round(worst, 2)
    results["cold_start_seconds"] = {name: cold_starts(name, folder) for name in PROBLEMS}
    os.sched_setaffinity(0, cores)
    return results


if __name__ == "__main__":
    print(dpc.train(model_for(sys.argv[1], 3000)).history[-1][2])
