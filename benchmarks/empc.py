"""Explicit MPC for the paper's linear problem (section 3.3), as a baseline for size and time.

    python -m benchmarks.empc [HORIZON]... [--seconds LIMIT]

With x = (angle, rate, sum of angle - r), and e and v the distances of x and u from the steady
state that holds the angle at r:

    minimise    sum over k < N of  e[k]' Qr e[k] + Qu v[k]^2,  plus  e[N]' P e[N]
    subject to  limits on u[0..N-1] and, if asked, on the angle and the rate at 1..N

The parameter is p = (angle, rate, sum, r). As with the paper's explicit MPC, whose bytes per
region fit four parameters, there is no preview: it would add N dimensions to every region.

P solves the Riccati equation. The paper states no terminal cost, but with P = Qr a horizon of
30 ms sees little besides the rate, and the angle hardly follows r.
"""

import argparse
import time
import zlib
from dataclasses import dataclass
from pathlib import Path
from string import Template

import numpy as np
from numpy.typing import ArrayLike
from scipy.linalg import solve_discrete_are

from benchmarks.mpqp import Program, Region, explore
from tinydpc import ROOT, models, problem
from tinydpc.arrays import Array
from tinydpc.files import write_atomically

TEMPLATES = Path(__file__).parent / "templates"

PERIOD = 0.01  # s
QR = np.diag([5.0, 0.5, 0.05])
QU = 0.01
INPUT_LIMITS = (0.0, 3.7)  # V
STATE_LIMITS = np.array([[-1.0, 2.5], [-8.0, 8.0]])  # rad, rad/s
SUM_LIMIT = 10.0  # rad samples; a step of 0.4 rad takes the sum to about 4
BOX = np.vstack([STATE_LIMITS, [-SUM_LIMIT, SUM_LIMIT], STATE_LIMITS[0]])
OVERLAP = 1e-5  # regions grow by this much in C, so that rounding opens no cracks between them


@dataclass(frozen=True)
class Solution:
    regions: list[Region]  # each law gives u[0..N-1] in volts
    complete: bool  # False if time ran out first

    @property
    def table_bytes(self) -> int:
        """The size of the exported tables: five floats a facet and a law, and a count a region."""
        return sum(20 * (len(region.facets) + 1) + 1 for region in self.regions)


def solve(
    A: ArrayLike,
    B: ArrayLike,
    x_op: ArrayLike,
    u_op: ArrayLike,
    horizon: int,
    seconds: float = 60.0,
    *,
    state_limits: bool | None = None,
    riccati: bool = True,
) -> Solution:
    """The explicit law for x' - x_op = A (x - x_op) + B (u - u_op), sampled every 10 ms.

    As in the paper, the state limits are by default kept only below a horizon of 6.
    """
    model = np.reshape(A, (2, 2)), np.ravel(B), np.ravel(x_op), float(np.ravel(u_op)[0])
    limited = horizon < 6 if state_limits is None else state_limits
    return Solution(*explore(_condense(*model, horizon, limited, riccati), seconds))


def export(solution: Solution, folder: Path) -> None:
    """Write dpc.h and dpc.c, with the interface of an exported neural controller."""
    regions = solution.regions
    facets = np.vstack([region.facets for region in regions]) - [0, 0, 0, 0, OVERLAP]
    source = Template((TEMPLATES / "empc.c").read_text()).substitute(
        regions=len(regions),
        counts="\n".join(f"    {len(region.facets)}," for region in regions),
        facets=_c_rows(facets),
        laws=_c_rows(np.array([region.law[0] for region in regions])),
        box=_c_rows(BOX),
        u_low=_c_float(INPUT_LIMITS[0]),
        u_high=_c_float(INPUT_LIMITS[1]),
    )
    header = Template((TEMPLATES / "empc.h").read_text())
    write_atomically(folder / "dpc.c", source)
    write_atomically(folder / "dpc.h", header.substitute(hash=f"{zlib.crc32(source.encode()):#x}"))


def linear_model(model: models.Model) -> tuple[Array, Array, Array, float]:
    """A, B, x_op and u_op of a problem that has `linearise_at`."""
    x, u = model.operating_point(np.array([model.problem.linearise_at]))
    a, b, _ = model.linearise(x, u)
    return a, b[:, 0], x[:, 0], u.item()


def paper_model() -> tuple[Array, Array, Array, float]:
    """Equation (5) with Table 1, at pi/6, with a zero-order hold."""
    return linear_model(models.build(problem.load(ROOT / "examples" / "paper" / "linear.toml")))


def _condense(
    A: Array, B: Array, x_op: Array, u_op: float, horizon: int, state_limits: bool, riccati: bool
) -> Program:
    """Eliminate the states. Each quantity below is a row of coefficients of (u[0..N-1], p, 1)."""
    *inputs, angle, rate, total, r, one = np.eye(horizon + 5)

    # The steady state has no rate, and its input follows from (I - A) x = B u.
    volts_per_radian = np.linalg.lstsq(B[:, None], (np.eye(2) - A)[:, 0], rcond=None)[0][0]
    u_target = u_op * one + volts_per_radian * (r - x_op[0] * one)
    target = np.outer([1, 0, 0], r)
    A_sum = np.block([[A, np.zeros((2, 1))], [np.array([1, 0, 1])]])
    B_sum = np.append(B, 0)[:, None]
    P = solve_discrete_are(A_sum, B_sum, QR, QU) if riccati else QR

    e = np.array([angle, rate, total]) - target
    cost = np.zeros((horizon + 5, horizon + 5))
    limits = []  # each is <= 0
    for u in inputs:
        v = u - u_target
        cost += e.T @ QR @ e + QU * np.outer(v, v)
        limits += [INPUT_LIMITS[0] * one - u, u - INPUT_LIMITS[1] * one]
        e = A_sum @ e + B_sum * v
        if state_limits:
            for x, (low, high) in zip((e + target)[:2], STATE_LIMITS, strict=True):
                limits += [low * one - x, x - high * one]
    cost += e.T @ P @ e

    H, F = np.hsplit(cost[:horizon], [horizon])
    G, minus_S = np.hsplit(np.array(limits), [horizon])
    return Program(H, F, G, -minus_S, BOX)


def _c_float(value: float) -> str:
    return f"{value:.8e}f"  # nine digits identify a float


def _c_rows(matrix: Array) -> str:
    return "\n".join(f"    {{{', '.join(map(_c_float, row))}}}," for row in matrix)


def main() -> None:
    parser = argparse.ArgumentParser(description="Solve the paper's explicit MPC and count it.")
    parser.add_argument("horizons", nargs="*", type=int, default=[3, 6, 12])
    parser.add_argument("--seconds", type=float, default=60.0, help="time limit for each horizon")
    args = parser.parse_args()
    print("horizon  state limits  regions  table bytes  seconds  complete")
    for horizon in args.horizons:
        for limited in (False, True):
            start = time.monotonic()
            solution = solve(*paper_model(), horizon, args.seconds, state_limits=limited)
            print(
                f"{horizon:7}  {limited!s:>12}  {len(solution.regions):7}  "
                f"{solution.table_bytes:11}  {time.monotonic() - start:7.1f}  {solution.complete}"
            )


if __name__ == "__main__":
    main()
