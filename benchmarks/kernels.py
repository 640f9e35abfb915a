"""The paper's four networks on a modelled Cortex-M3: both kernels, beside emlearn and CMSIS-NN.

    python -m benchmarks.kernels [FOLDER]

Every figure in cycles is for the network alone, unless its name says `step`. emlearn is compiled
and run on the same counter, if it is installed. CMSIS-NN has no source package, so its figures
are a stated baseline from the same cycle model, and are not measured by this program.
"""

import json
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import targets
from benchmarks.m3cycles import Machine
from benchmarks.sample_controllers import sample
from tinydpc import codegen
from tinydpc.arrays import Array, Tensor
from tinydpc.autodiff import mlp, rules
from tinydpc.autodiff.adamw import AdamW, cosine
from tinydpc.autodiff.replay import Program
from tinydpc.control.controller import Controller
from tinydpc.export import fixed_mlp
from tinydpc.export.fixed import quantise
from tinydpc.export.twin import sampled_error

NETWORKS = [
    ((7, 17, 17, 17, 1), "relu6"),
    ((10, 20, 20, 20, 1), "relu6"),
    ((16, 20, 20, 20, 20, 1), "relu6"),
    ((16, 20, 20, 10, 1), "sigmoid"),
]
CMSIS_NN_S8_CYCLES_STATED = [8700, 11200, 16100, 10300]
# All that emlearn's headers need of a C library, which the bare-metal compiler does not have.
LIBC = {
    "math.h": '#define INFINITY __builtin_inff()\n#define NAN __builtin_nanf("")\n'
    "float expf(float), tanhf(float), logf(float), fabsf(float);\n",
    "stdio.h": "",
    "stdlib.h": "",
}


def paper_controller(sizes: tuple[int, ...], activation: str) -> Controller:
    """Random weights, and as in the paper no linear law, thresholds, guards or gate."""
    c = sample(sizes[1:-1], activation, states=2, preview=sizes[0] - 4, paper=True)
    return replace(c, gains=0 * c.gains)


def trained(c: Controller, steps: int = 2000) -> Controller:
    """Fit a steep, saturating law, so that the weights grow as those of a policy do."""
    rng = np.random.default_rng(0)
    z = rng.uniform(-1, 1, (c.errors, 512)) * np.geomspace(0.03, 1, 512)
    law = np.clip(rng.normal(0, 4, (1, len(z))) @ z + 8 * z[:1] * abs(z[1:2]), -1, 1)
    start = {f"{i}{j}": p for i, layer in enumerate(c.layers) for j, p in enumerate(layer)}

    def layers(w: dict[str, Tensor]) -> tuple[mlp.Layer, ...]:
        return tuple((w[f"{i}0"], w[f"{i}1"]) for i in range(len(c.layers)))

    def gradients(w: dict[str, Tensor]) -> dict[str, Tensor]:
        loss = np.sum((np.tanh(mlp.forward(layers(w), c.activation, z)) - law) ** 2)
        return dict(zip(w, rules.gradient(loss, list(w.values())), strict=True))

    program, optimiser = Program(gradients, start), AdamW(start, decay=0.0)
    for step in range(steps):
        optimiser.step(program(optimiser.weights), 1e-2 * cosine(step, steps))
    return replace(c, layers=layers(optimiser.weights))


def _infer(machine: Machine, inputs: Tensor, result: type) -> tuple[Array, int]:
    """The output for each column of `inputs`, and the cycles of the slowest."""
    outputs, cycles = [], []
    for column in inputs.T:
        machine.write("inputs", column.tobytes())
        cycles.append(machine.call("infer").cycles)
        outputs.append(np.frombuffer(machine.read("output", 4), dtype=result)[0])
    return np.array([outputs]), max(cycles)


def network_cycles(c: Controller, kernel: str, z: Array, folder: Path) -> int:
    """Export to `folder`, and check the compiled network against its Python twin."""
    codegen.export(c, folder, kernel=kernel)
    network = quantise(c).network
    assert network is not None
    harness = targets.HARNESSES / "network.c"
    machine = targets.link_m3(folder / "network.elf", ["infer"], f"-I{folder}", harness)
    counts = (z * fixed_mlp.FULL).astype(np.int64) >> network.shifts
    outputs, cycles = _infer(machine, counts.astype(np.int16), np.int32)
    np.testing.assert_array_equal(outputs, fixed_mlp.forward(network, counts * 2.0**network.shifts))
    return cycles


def emlearn_cycles(c: Controller, z: Array, folder: Path) -> int | None:
    """None without emlearn. It has no ReLU6, so it is given, and checked on, the cheaper ReLU."""
    try:
        import emlearn.net
    except ImportError:
        return None
    ours, theirs = ("sigmoid", "logistic") if c.activation == "sigmoid" else ("relu", "relu")
    code = emlearn.net.c_generate_net_loadable(
        [theirs] * (len(c.layers) - 1) + ["identity"],
        [weights.T for weights, _ in c.layers],
        [bias[:, 0] for _, bias in c.layers],
        prefix="peer",
    )
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in {"peer.h": code, **LIBC}.items():
        (folder / name).write_text(text)
    options = [f"-I{folder}", f"-I{emlearn.includedir}", f"-DINPUTS={len(z)}"]
    harness = targets.HARNESSES / "emlearn.c"
    machine = targets.link_m3(folder / "network.elf", ["infer"], *options, harness)
    outputs, cycles = _infer(machine, z.astype(np.float32), np.float32)
    np.testing.assert_allclose(outputs, mlp.forward(c.layers, ours, z), atol=2e-3)
    return cycles


def _measure_one(sizes: tuple[int, ...], activation: str, folder: Path) -> dict[str, Any]:
    untrained = paper_controller(sizes, activation)
    c = trained(untrained)
    z = np.random.default_rng(1).uniform(-1, 1, (sizes[0], 8))
    fast = network_cycles(c, "fast", z, folder / "fast")
    compact = network_cycles(c, "compact", z, folder / "compact")
    peer = emlearn_cycles(c, z, folder / "emlearn")
    step = targets.step_cost(folder / "fast")
    return {
        "kernel_networks": f"{'-'.join(map(str, sizes))} {activation}",
        "kernel_cycles": fast,
        "kernel_step_cycles": step.cycles,
        "kernel_flash_bytes": step.flash_bytes,
        "compact_cycles": compact,
        "compact_flash_bytes": targets.step_cost(folder / "compact").flash_bytes,
        "emlearn_cycles": peer,
        "speedup_vs_emlearn": peer and round(peer / fast, 1),
        "sampled_error_random": sampled_error(untrained, quantise(untrained)),
        "sampled_error_trained": sampled_error(c, quantise(c)),
    }


def measure(folder: Path) -> dict[str, list[Any]]:
    """Each key has one entry a network. Builds go under `folder`."""
    rows = [_measure_one(*network, folder / f"network{i}") for i, network in enumerate(NETWORKS)]
    columns = {key: [row[key] for row in rows] for key in rows[0]}
    return {**columns, "cmsis_nn_s8_cycles_stated_not_measured": CMSIS_NN_S8_CYCLES_STATED}


if __name__ == "__main__":
    for key, values in measure(Path(sys.argv[1] if sys.argv[1:] else "build/bench")).items():
        print(f"{key:40} {json.dumps(values)}")
