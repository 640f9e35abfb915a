"""How well a least-squares fit pins its parameters down."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.sparse.csgraph import connected_components
from scipy.sparse.linalg import splu

from tinydpc.arrays import Array

BLOCKS = 20


def standard_errors(
    names: Sequence[str], jacobian: Any, residual: Array
) -> tuple[dict[str, float | None], list[str]]:
    """Each parameter's standard error, and a sentence for each group that cannot be told apart.

    The sparse `jacobian` has the parameters' columns first and the initial states' after them.
    Residuals of a simulation are far from independent, so the usual formula would promise too
    much. The sandwich H^-1 (sum of g g') H^-1 over long blocks of time allows for that.
    """
    direct, states = jacobian[:, : len(names)].toarray(), jacobian[:, len(names) :]
    # Keep the part of each parameter's effect that no choice of initial states could imitate.
    normal = (states.T @ states).tocsc()
    normal.setdiag(normal.diagonal() * (1 + 1e-12) + 1e-30)
    effect = direct - states @ splu(normal).solve(states.T @ direct)
    size = np.linalg.norm(direct, axis=0) + 1e-300
    size = np.maximum(np.linalg.norm(effect, axis=0), 1e-4 * size)
    left, strength, directions = np.linalg.svd(effect / size, full_matrices=False)
    seen = strength > 1e-3

    inverse = (directions[seen].T / strength[seen]) @ left[:, seen].T / size[:, None]
    shifts = [part.sum(axis=1) for part in np.array_split(inverse * residual, BLOCKS, axis=1)]
    errors = np.sqrt(np.sum(np.square(shifts), axis=0) * BLOCKS / (BLOCKS - 1))

    tied = np.abs(directions[~seen].T @ directions[~seen]) > 1e-5
    groups, notes = connected_components(tied)[1], []
    for group in np.unique(groups[tied.diagonal()]):
        *first, last = (name for name, g in zip(names, groups, strict=True) if g == group)
        notes.append(
            f"{', '.join(first)} and {last} cannot be told apart: only a combination of them shows "
            "in the data. The model is as good either way; mark those that you know as `fixed`."
            if first
            else f"{last} has no effect on the data, so its value is only a guess."
        )
    found = zip(names, errors, tied.diagonal(), strict=True)
    return {name: None if unknown else float(error) for name, error, unknown in found}, notes
