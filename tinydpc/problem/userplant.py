"""Load a user's plant.py and call its functions on arrays and on the tape alike."""

import ast
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tinydpc.arrays import Tensor
from tinydpc.autodiff.tape import Node
from tinydpc.errors import InputError
from tinydpc.problem.schema import nearest


class Parameters(dict[str, Any]):
    """The `p` of a plant function: p.mass or p["mass"]."""

    def __missing__(self, name: str) -> Any:
        raise InputError(f"the problem file has no parameter {name}; {nearest(name, self)}")

    def __getattr__(self, name: str) -> Any:
        return self[name]


def source(path: str) -> str:
    """The file's code without its comments and layout."""
    try:
        return ast.unparse(ast.parse(Path(path).read_bytes()))
    except (OSError, SyntaxError, ValueError) as error:
        raise InputError(f"cannot read the plant file {path}: {error}") from None


def load(path: str) -> dict[str, Any]:
    """Run the file and return its names. It is never imported, so its name cannot clash."""
    source(path)
    names: dict[str, Any] = {"__name__": "tinydpc_plant", "__file__": path}
    try:
        exec(compile(Path(path).read_bytes(), path, "exec"), names)
    except Exception as error:
        raise _explain(error, path) from None
    if not callable(names.get("plant")):
        raise InputError(f"{path} must define plant(x, u, p)")
    return names


def call(function: Callable[..., Any], rows: int, signals: Sequence[Tensor], *rest: Any) -> Tensor:
    """function(*signals, *rest) as a (rows, ...) array; each signal is (feature, ...)."""
    try:
        result = function(*map(_split, signals), *rest)
        shape = signals[0].shape[1:]
        several = _is_sequence(result) or len(getattr(result, "shape", ())) > len(shape)
        values = list(_split(result)) if several else [result]
        if len(values) != rows:
            raise InputError(f"it returned {len(values)} value(s) where {rows} are needed")
        return np.stack([np.broadcast_to(value, shape) for value in values])
    except Exception as error:
        raise _explain(error, function.__code__.co_filename, function.__name__) from None


def _is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple) or getattr(value, "dtype", None) == np.dtype(object)


class _Rows(np.ndarray[Any, Any]):
    """A node's rows in an array of objects, which slices, unpacks and multiplies like any other.

    NumPy would compare objects in Python, so element-wise functions get the node back instead.
    """

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **options: Any) -> Any:
        if method == "__call__" and ufunc is not np.matmul:
            return _split(ufunc(*map(_joined, args)))
        plain = [np.asarray(arg) if isinstance(arg, _Rows) else arg for arg in args]
        result = getattr(ufunc, method)(*plain, **options)
        return result.view(_Rows) if isinstance(result, np.ndarray) else result

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        if function is np.where:
            return _split(function(*map(_joined, args)))
        return super().__array_function__(function, types, args, options)


def _joined(value: Any) -> Any:
    return np.stack(list(value)) if isinstance(value, _Rows) else value


def _split(signal: Tensor) -> Tensor:
    if not isinstance(signal, Node):
        return signal
    return np.array([signal[i] for i in range(signal.shape[0])], object).view(_Rows)


def _explain(error: BaseException, path: str, function: str = "") -> InputError:
    lines = [f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == path]
    place = f"line {lines[-1]}" if lines else f"{function}()"
    if isinstance(error.__cause__, InputError):  # NumPy wraps what a node raises on assignment
        error = error.__cause__
    kind = "" if isinstance(error, InputError) else f"{type(error).__name__}: "
    hint = "; apply a list of constants to x one entry at a time" * ("broadcast" in str(error))
    return InputError(f"{path}, {place}: {kind}{error}{hint}")
