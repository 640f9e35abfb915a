"""A multi-parametric quadratic program, solved by walking from region to region.

With the parameter p in a box, and q = (p, 1):

    minimise  z' H z / 2 + (F q)' z    subject to    G z <= S q

Wherever one set of constraints is active, the KKT conditions are linear in q. So z = K q there,
and that region is a polytope. Across each facet one constraint joins or leaves the set.
"""

import time
from collections import deque
from dataclasses import dataclass

import numpy as np
from scipy.optimize import linprog
from scipy.spatial import HalfspaceIntersection

from tinydpc.arrays import Array

THINNEST = 1e-7  # a region with no room for a ball of this radius counts as empty


@dataclass(frozen=True)
class Program:
    H: Array  # (nz, nz), positive definite
    F: Array  # (nz, np + 1)
    G: Array  # (constraints, nz)
    S: Array  # (constraints, np + 1)
    box: Array  # (np, 2): rows of (low, high)


@dataclass(frozen=True)
class Region:
    """z = law q wherever facets q <= 0. The walls of the box are not among the facets."""

    facets: Array  # (count, np + 1), with unit normals
    law: Array  # (nz, np + 1)


def explore(program: Program, seconds: float) -> tuple[list[Region], bool]:
    """The regions, breadth first from the unconstrained one, and whether they are all there."""
    deadline = time.monotonic() + seconds
    regions = []
    waiting: deque[frozenset[int]] = deque([frozenset()])
    seen = set(waiting)
    while waiting:
        active = waiting.popleft()
        law, rows = _optimality(program, sorted(active))
        borders = _facets(rows, program.box)
        if borders is not None:
            facets = rows[borders] / np.linalg.norm(rows[borders, :-1], axis=1, keepdims=True)
            regions.append(Region(facets, law))
            for neighbour in _neighbours(program, active, borders):
                if neighbour not in seen:
                    seen.add(neighbour)
                    waiting.append(neighbour)
        if time.monotonic() > deadline:
            break
    return regions, not waiting


def _optimality(program: Program, active: list[int]) -> tuple[Array, Array]:
    """The law for an active set, and for each constraint a row with row q <= 0 where it holds.

    An inactive constraint must be satisfied; an active one must have a multiplier >= 0.
    """
    G = program.G[active]
    kkt = np.block([[program.H, G.T], [G, np.zeros((len(G), len(G)))]])
    solution = np.linalg.solve(kkt, np.vstack([-program.F, program.S[active]]))
    law, multipliers = np.split(solution, [len(program.H)])
    rows = program.G @ law - program.S
    rows[active] = -multipliers
    return law, rows


def _facets(rows: Array, box: Array) -> list[int] | None:
    """Which rows bound {p in the box: rows q <= 0}, or None if that set has no interior."""
    size = len(box)
    norms = np.linalg.norm(rows[:, :-1], axis=1)
    varies = norms > 1e-9
    if (rows[~varies, -1] > 1e-9).any():
        return None
    walls = np.block([[-np.eye(size), box[:, :1]], [np.eye(size), -box[:, 1:]]])
    planes = np.vstack([rows[varies] / norms[varies, None], walls])

    # The largest ball inside: maximise its radius, with its centre that far from every plane.
    ball = linprog(
        c=[0] * size + [-1],
        A_ub=np.column_stack([planes[:, :-1], np.ones(len(planes))]),
        b_ub=-planes[:, -1],
        bounds=(None, None),
    )
    centre = ball.x[:-1]
    if (planes @ np.append(centre, 1)).max() > -THINNEST:
        return None
    # Qhull lists the planes that meet at each vertex. The others are redundant.
    touching = {i for vertex in HalfspaceIntersection(planes, centre).dual_facets for i in vertex}
    return [int(row) for i, row in enumerate(np.flatnonzero(varies)) if i in touching]


def _neighbours(
    program: Program, active: frozenset[int], borders: list[int]
) -> list[frozenset[int]]:
    """The active sets that may lie across a region's facets."""

    def independent(constraints: frozenset[int]) -> bool:
        return bool(np.linalg.matrix_rank(program.G[sorted(constraints)]) == len(constraints))

    found = []
    for border in borders:
        toggled = active ^ {border}
        if border in active or independent(toggled):
            found.append(toggled)
        else:
            # The new constraint depends on the others, so it takes the place of one of them.
            found += filter(independent, (toggled - {old} for old in sorted(active)))
    return found
