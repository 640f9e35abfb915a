"""The log of one experiment."""

from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from tinydpc.arrays import Array


@dataclass(frozen=True)
class Run:
    """One row a sample, in the plant's units; NaN where a value was lost or is not known."""

    r: Array  # (time, tracked outputs)
    y: Array
    u: Array
    x: Array
    status: NDArray[Any]  # the flags of dpc_step
    cycles: float | None = None  # of the slowest step on a board
    stopped: str | None = None  # why it ended early
