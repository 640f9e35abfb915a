"""What an exported controller needs of a board, estimated without a compiler."""

from dataclasses import dataclass

import numpy as np

from tinydpc.errors import JobError
from tinydpc.export.fixed import Fixed
from tinydpc.export.fixed_mlp import TANH_TABLE
from tinydpc.export.kernel_fast import LONGEST_RUN

# (cycles, bytes of flash) for one of each, from the instructions that gcc makes of it. The columns
# are `fast` and `compact` on a Cortex-M3 with -O2, and `compact` on an AVR with -Os.
PRICES = {
    "step": [(150, 700), (300, 800), (3000, 3300)],  # all that does not grow
    "channel": [(80, 250), (100, 400), (1000, 750)],  # an entry of y or u
    "reference": [(42, 0), (42, 0), (300, 0)],  # an entry of r: a float to unpack and check
    "queued": [(14, 0), (14, 0), (80, 0)],  # a past input, filled in at the start and moved on
    "row": [(8, 24), (100, 32), (800, 32)],  # of a map: saturate, compare, store; and its runs
    "term": [(9, 14), (20, 4), (330, 4)],  # movw, movt, ldr, smlal
    "looped": [(14, 4), (14, 4), (330, 4)],  # a term in a long run: ldr, ldr, smlal, cmp, bne
    "neuron": [(8, 24), (60, 14), (300, 14)],  # bias, saturate, store
    "tanh": [(12, 32), (12, 0), (220, 0)],  # look up and interpolate
    "weight": [(3, 8), (11, 2), (47, 2)],  # half of: add, add, mla and one more for a long weight
}
FRAME_BYTES = 224  # of stack, beside the network's signals


@dataclass(frozen=True)
class Board:
    title: str
    clock: float  # Hz
    kernels: dict[str, int]  # each one's column of PRICES, the quickest first
    flash_bytes: float = np.inf
    ram_bytes: float = np.inf
    duty: float = np.inf  # the share of the period that the estimated step may take


BOARDS = {
    "any": Board("Cortex-M3", 84e6, {"fast": 0, "compact": 1}),
    # Half the period, because the prices leave out the wait states of the Due's flash.
    "due": Board("Arduino Due", 84e6, {"fast": 0, "compact": 1}, 524_288, 98_304, 0.5),
    # Winograd's 32-bit products gain nothing on 8 bits. The bootloader takes 512 B of flash.
    "uno": Board("Arduino Uno", 16e6, {"compact": 2}, 32_256, 2_048, 0.9),
}


@dataclass(frozen=True, kw_only=True)
class Needs:
    flash_bytes: int
    ram_bytes: int  # one state and any weights; the stack comes on top
    stack_bytes: int
    cycles: int  # of the slowest step


def estimate(f: Fixed, column: int, weights: str) -> Needs:
    """Count what the step has, and price it from one column of PRICES."""
    layers, smooth = (f.network.layers, f.network.smooth) if f.network else ((), False)
    runs = [len(run) for m in f.maps.values() for i in range(len(m.shift)) for run in m.runs(i)]
    counts = {
        "step": 1,
        "channel": (channels := f.sizes["y"] + f.sizes["u"]),
        "reference": f.sizes["r"] * f.sensors.has_r.mean(),
        "queued": f.sizes["q"],
        "row": sum(np.count_nonzero(m.coefficients.any(axis=1)) for m in f.maps.values()),
        "term": sum(run for run in runs if run <= LONGEST_RUN),
        "looped": sum(run for run in runs if run > LONGEST_RUN),
        "neuron": (neurons := sum(len(layer.bias) for layer in layers)),
        "tanh": neurons * smooth,
        "weight": sum(np.count_nonzero(np.hstack([k.weights, k.thresholds])) for k in layers),
    }
    cycles, flash = np.dot(list(counts.values()), [PRICES[name][column] for name in counts])
    flash += 2 * TANH_TABLE.size * smooth
    copied = (flash - PRICES["step"][column][1]) * (weights == "ram")  # all that grows
    ram = round(copied) + 4 * (sum(f.sizes.values()) + channels + 1)
    stack = FRAME_BYTES + 2 * (neurons + f.sizes["z"])
    return Needs(flash_bytes=round(flash), ram_bytes=ram, stack_bytes=stack, cycles=round(cycles))


def fit(f: Fixed, board: Board, kernel: str, weights: str) -> tuple[str, Needs]:
    """The kernel, or with "auto" the first that fits the board, and what it needs."""
    reasons = []
    for candidate in board.kernels if kernel == "auto" else [kernel]:
        needs = estimate(f, board.kernels[candidate], weights)
        budgets = [
            ("B of flash", needs.flash_bytes, board.flash_bytes),
            ("B of RAM", needs.ram_bytes + needs.stack_bytes, board.ram_bytes),
            ("cycles a step", needs.cycles, board.duty * f.period * board.clock),
        ]
        lacks = [f"{n:,} {what} (it has {have:,.0f})" for what, n, have in budgets if n > have]
        if not lacks:
            return candidate, needs
        reasons.append(f"the {candidate} kernel needs about {' and '.join(lacks)}")
    raise JobError(
        f"the controller does not fit the {board.title}: {'; '.join(reasons)}. "
        'Try a smaller network, a shorter preview, a longer period, or the target "any".'
    )
