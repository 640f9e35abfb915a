"""The array types. Signals are (feature, batch); records over time are (time, feature)."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[np.float64]
# A NumPy array or a node of the autodiff tape: the same code runs on both.
Tensor: TypeAlias = Any
