"""The array types. Signals are (feature, batch); records over time are (time, feature)."""

from collections.abc import Mapping
from dataclasses import is_dataclass
from typing import Any, TypeAlias, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[np.float64]
# An array, or a node of the autodiff tape. A node answers the same operators and NumPy functions,
# so the same code runs on both, and the type checker sees an array.
Tensor: TypeAlias = NDArray[Any]
Scale: TypeAlias = Tensor | float
T = TypeVar("T")


def to_unit(value: Tensor, span: Array) -> Tensor:
    """Map each row of `value` from its (low, high) in `span` to [-1, 1]."""
    low, high = span[:, :1], span[:, 1:]
    return (value - (high + low) / 2) * (2 / (high - low))


def from_unit(value: Tensor, span: Array) -> Tensor:
    """The inverse of `to_unit`."""
    low, high = span[:, :1], span[:, 1:]
    return value * ((high - low) / 2) + (high + low) / 2


def leaves(tree: Any, path: str = "") -> dict[str, Tensor]:
    """The arrays in nested dataclasses and dictionaries, each under a dotted name."""
    if not (isinstance(tree, dict) or is_dataclass(tree)):
        return {path: tree} if hasattr(tree, "shape") else {}
    parts = (tree if isinstance(tree, dict) else vars(tree)).items()
    return {k: v for name, part in parts for k, v in leaves(part, f"{path}.{name}").items()}


def refill(tree: T, arrays: Mapping[str, Tensor], path: str = "") -> T:
    """`tree` with other arrays as its `leaves`."""
    if not (isinstance(tree, dict) or is_dataclass(tree)):
        return cast(T, arrays.get(path, tree))
    parts = (tree if isinstance(tree, dict) else vars(tree)).items()
    kind: Any = type(tree)
    return cast(T, kind(**{name: refill(part, arrays, f"{path}.{name}") for name, part in parts}))


def total(weight: Scale, term: Tensor) -> Tensor:
    """The weighted sum of (time, feature, batch) over its features. No weight costs no time."""
    return np.sum(weight * term, axis=1) if np.any(weight) else np.zeros(())
