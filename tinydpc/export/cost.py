"""What an exported controller needs of a board, estimated without a compiler.

Each estimate is linear in the work: so much a multiplication, a neuron, a reading and so on.
`python -m benchmarks.fit_cost` fits the prices to compiled code, so that none of its controllers
is underestimated. They are fitted together, so a single price means little.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tinydpc.export.fixed import Fixed
from tinydpc.export.fixed_mlp import SHORT_WEIGHT, TANH_TABLE, Layer


class Work(NamedTuple):
    """How many of each thing a step has, or the price of one of them."""

    base: float
    readings: float  # values of y and r
    rows: float  # of the linear maps
    terms: float  # their coefficients that are not zero
    layers: float
    neurons: float
    smooth_neurons: float  # those that also go through the tanh table
    weights: float
    long_weights: float  # those among them that do not fit inside an instruction


@dataclass(frozen=True)
class Prices:
    """Of one kernel on one processor."""

    cycles: Work
    flash_bytes: Work
    frame_bytes: int  # stack beyond the arrays


@dataclass(frozen=True)
class Board:
    title: str
    clock: float  # Hz
    flash_bytes: int
    ram_bytes: int
    duty: float  # the share of the period that the estimated step may take
    kernels: dict[str, Prices]  # the quickest first


@dataclass(frozen=True)
class Needs:
    flash_bytes: int
    ram_bytes: int
    stack_bytes: int
    cycles: int


M3_FAST = Prices(
    cycles=Work(290.5, 36.9, 16.4, 8, 54.2, 0, 10.1, 2.8, 0.3),  # up to 11% over
    flash_bytes=Work(855.9, 0, 43.4, 11.8, 0, 23.2, 30.4, 6.9, 2.3),  # up to 12% over
    frame_bytes=146,
)
M3_COMPACT = Prices(
    cycles=Work(188.8, 36.5, 28.3, 18.5, 66.9, 19.7, 9.2, 10.6, 0),  # up to 5% over
    flash_bytes=Work(1000, 0, 17.7, 6.7, 69.3, 8, 0, 2, 0),  # up to 19% over
    frame_bytes=156,
)
AVR_COMPACT = Prices(
    cycles=Work(2677.7, 279.3, 126.1, 336.9, 1219.9, 54.9, 218.1, 46.6, 0),  # up to 11% over
    flash_bytes=Work(3319.7, 0, 31, 6.7, 120.6, 30.8, 0, 2, 0),  # up to 30% over
    frame_bytes=127,
)

BOARDS = {
    # Half the period, because the cycle model leaves out the wait states of the Due's flash.
    "due": Board(
        "Arduino Due", 84e6, 524_288, 98_304, 0.5, {"fast": M3_FAST, "compact": M3_COMPACT}
    ),
    # Winograd's 32-bit products gain nothing on 8 bits. The bootloader takes 512 B of flash.
    "uno": Board("Arduino Uno", 16e6, 32_256, 2_048, 0.9, {"compact": AVR_COMPACT}),
}


def work(fixed: Fixed) -> tuple[Work, Work]:
    """What the slowest step executes, and what the program stores."""
    maps = [fixed.start, fixed.features, fixed.demand, fixed.update]
    smooth = fixed.network is not None and fixed.network.smooth
    first = list(fixed.network.layers) if fixed.network else []
    second = [] if fixed.context is None else [fixed.context_layer()[1], *first[1:]]

    def count(layers: list[Layer]) -> Work:
        neurons = sum(len(layer.bias) for layer in layers)
        return Work(
            base=1,
            readings=fixed.sizes[1] * (fixed.preview + 2),
            rows=sum(len(linear.limit) for linear in maps),
            terms=sum(int(np.count_nonzero(linear.coefficients)) for linear in maps),
            layers=len(layers),
            neurons=neurons,
            smooth_neurons=neurons * smooth,
            weights=sum(layer.weights.size for layer in layers),
            long_weights=sum(int(np.sum(abs(layer.weights) > SHORT_WEIGHT)) for layer in layers),
        )

    return count(first + second), count(first + second[:1])


def array_bytes(fixed: Fixed) -> tuple[int, int]:
    """The sizes that need no fit: the tanh table, and v, z and the hidden layers on the stack."""
    layers = fixed.network.layers if fixed.network else ()
    table = 2 * TANH_TABLE.size if fixed.network and fixed.network.smooth else 0
    signals = sum(layer.weights.shape[1] for layer in layers)
    return table, 4 * fixed.update.coefficients.shape[1] + 2 * signals


def estimate(fixed: Fixed, prices: Prices, weights: str) -> Needs:
    """For PREFIX_step, built with gcc -O2 (Cortex-M3) or -Os (AVR)."""
    executed, stored = work(fixed)
    table, arrays = array_bytes(fixed)
    # With the weights in RAM, all that grows with the controller is copied there at start-up.
    kernel_bytes = table + np.dot(stored[2:], prices.flash_bytes[2:])
    state_bytes = 4 * (fixed.sizes[0] + 1)
    return Needs(
        flash_bytes=round(table + np.dot(stored, prices.flash_bytes)),
        ram_bytes=state_bytes + (round(kernel_bytes) if weights == "ram" else 0),
        stack_bytes=arrays + prices.frame_bytes,
        cycles=round(np.dot(executed, prices.cycles)),
    )


def shortfalls(needs: Needs, board: Board, period: float) -> list[str]:
    """Each need that the board cannot meet, in words."""
    budgets = [
        ("B of flash", needs.flash_bytes, board.flash_bytes),
        ("B of RAM", needs.ram_bytes + needs.stack_bytes, board.ram_bytes),
        ("cycles a step", needs.cycles, int(board.duty * period * board.clock)),
    ]
    return [f"{need:,} {what} (it has {have:,})" for what, need, have in budgets if need > have]
