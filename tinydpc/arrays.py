"""The array types. Signals are (feature, batch); records over time are (time, feature)."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[np.float64]
# A NumPy array or a node of the autodiff tape: the same code runs on both.
Tensor: TypeAlias = Any


def to_unit(value: Tensor, span: Array) -> Tensor:
    """Map each row of `value` from its (low, high) in `span` to [-1, 1]."""
    low, high = span[:, :1], span[:, 1:]
    return (value - (high + low) / 2) * (2 / (high - low))


def from_unit(value: Tensor, span: Array) -> Tensor:
    """The inverse of `to_unit`."""
    low, high = span[:, :1], span[:, 1:]
    return value * ((high - low) / 2) + (high + low) / 2
