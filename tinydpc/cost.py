"""What an exported controller needs of a board, estimated without a compiler."""

from dataclasses import dataclass

from tinydpc.fixed import Fixed


@dataclass(frozen=True)
class Board:
    title: str
    clock: float
    flash_bytes: int
    ram_bytes: int
    duty: float
    kernels: tuple[str, ...]


BOARDS = {
    "due": Board("Arduino Due", 84e6, 262144, 98304, 0.5, ("fast", "compact")),
    "uno": Board("Arduino Uno", 16e6, 32256, 2048, 0.9, ("compact",)),
}


def estimate(fixed: Fixed, board: str, kernel: str, weights: str) -> tuple[int, int, int, int]:
    macs = sum(x.weights.size for x in fixed.network.layers) if fixed.network else 0
    return 2000 + 7 * macs, 32, 400, 1200 + 4 * macs
