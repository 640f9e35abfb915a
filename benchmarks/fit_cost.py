"""Fit the prices in tinydpc/export/cost.py to compiled code, and print them to be pasted there.

python -m benchmarks.fit_cost
"""

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from scipy.optimize import linprog

from benchmarks import targets
from benchmarks.sample_controllers import sample
from tinydpc import codegen
from tinydpc.arrays import Array
from tinydpc.control.controller import Controller
from tinydpc.export import cost
from tinydpc.export.fixed import quantise

TARGETS: dict[str, tuple[str, Callable[[Path, Array], targets.Run]]] = {
    "M3_FAST": ("fast", targets.run_m3),
    "M3_COMPACT": ("compact", targets.run_m3),
    "AVR_COMPACT": ("compact", targets.run_avr),
}
# Lower bounds on the prices. The tables alone take this much, which matters in a large network.
FREE = cost.Work(0, 0, 0, 0, 0, 0, 0, 0, 0)
TABLE_BYTES = FREE._replace(rows=10, terms=6, neurons=6, weights=2)


def random_controller(seed: int) -> Controller:
    rng = np.random.default_rng(seed)
    return sample(
        hidden=rng.integers(6, 33, rng.integers(1, 5)).tolist() if seed % 8 else None,
        activation=("relu", "relu6", "tanh")[seed % 3],
        states=int(rng.integers(1, 9)),
        channels=int(rng.choice([1, 1, 2])),
        preview=int(rng.choice([0, 3, 6, 12, 30])),
        context=bool(rng.integers(2)),
        steepness=rng.choice([1, 4]),
        seed=seed,
    )


def fit(work: Sequence[cost.Work], measured: Sequence[int], least: cost.Work) -> str:
    """The prices with the least mean excess of those that underestimate no sample."""
    relative = np.array(work) / np.array(measured)[:, None]
    bounds = [(price, None) for price in least]
    prices = linprog(relative.sum(axis=0), -relative, -np.ones(len(work)), bounds=bounds).x
    excess = relative @ prices - 1
    numbers = ", ".join(f"{np.ceil(10 * price) / 10:g}" for price in prices)
    return f"Work({numbers}),  # up to {excess.max():.0%} over"


def main() -> None:
    controllers = [random_controller(seed) for seed in range(48)]
    for name, (kernel, run) in TARGETS.items():
        executed, stored, cycles, flash, frames = [], [], [], [], []
        for controller in controllers:
            with tempfile.TemporaryDirectory() as scratch:
                folder = Path(scratch)
                codegen.export(controller, folder, kernel=kernel)
                result = run(folder, targets.stress_readings(folder, 8))
            fixed = quantise(controller)
            table, arrays = cost.array_bytes(fixed)
            executed.append(cost.work(fixed)[0])
            stored.append(cost.work(fixed)[1])
            cycles.append(result.cycles)
            flash.append(result.flash_bytes - table)
            frames.append(result.stack_bytes - arrays)
        print(f"{name} = Prices(")
        print(f"    cycles={fit(executed, cycles, FREE)}")
        print(f"    flash_bytes={fit(stored, flash, TABLE_BYTES)}")
        print(f"    frame_bytes={max(frames)},\n)")


if __name__ == "__main__":
    main()
