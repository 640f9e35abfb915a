"""Load a user's plant.py and call its functions on arrays and on the tape alike."""

import ast
import inspect
import sys
import traceback
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tinydpc.arrays import Array, Tensor, from_unit
from tinydpc.autodiff.replay import Program
from tinydpc.autodiff.tape import Node
from tinydpc.errors import InputError
from tinydpc.problem import Problem
from tinydpc.problem.schema import nearest

ARGUMENTS = {"plant": "xup", "output": "xp", "actuator": "u", "cost": "xurp"}  # a letter each


class Parameters(dict[str, Any]):
    """The `p` of a plant function: p.mass or p["mass"]. A parameter hides a method of its name."""

    def __getattribute__(self, name: str) -> Any:
        is_method = name not in self and hasattr(dict, name)
        return super().__getattribute__(name) if is_method else self[name]

    def __getitem__(self, name: str) -> Any:
        if name not in self:
            raise InputError(f"the problem file has no parameter {name}; {nearest(name, self)}")
        value = super().__getitem__(name)
        return value.view(_Value)[()] if isinstance(value, np.ndarray) else value

    __setattr__ = dict.__setitem__


def source(path: str) -> str:
    """The file's code without its comments and layout."""
    try:
        return ast.unparse(ast.parse(Path(path).read_bytes()))
    except (OSError, SyntaxError, ValueError) as error:
        raise InputError(f"cannot read the plant file {path}: {error}") from None


def load(path: str) -> dict[str, Any]:
    """Run the file and return its names. The modules beside it are read afresh every time."""
    source(path)
    names: dict[str, Any] = {"__name__": "tinydpc_plant", "__file__": path}
    folder, imported = Path(path).parent, set(sys.modules)
    before = sys.path, sys.dont_write_bytecode  # bytecode can miss an edit within the same second
    sys.path, sys.dont_write_bytecode = [str(folder), *sys.path], True
    try:
        exec(compile(Path(path).read_bytes(), path, "exec"), names)
    except Exception as error:
        raise _explain(error, path) from None
    finally:
        sys.path, sys.dont_write_bytecode = before
        for name in sys.modules.keys() - imported:
            if (home := folder / name.partition(".")[0]).is_dir() or Path(f"{home}.py").exists():
                del sys.modules[name]
    for name in ["plant", *(name for name in ARGUMENTS if name in names)]:
        try:
            inspect.signature(names[name]).bind(*ARGUMENTS[name])
        except (KeyError, TypeError):
            raise InputError(f"{path} must define {name}({', '.join(ARGUMENTS[name])})") from None
    return names


def check(functions: dict[str, Any], problem: Problem, x: Array) -> None:
    """Refuse a function unless the tape, a batch and a single column agree near x, (nx, 1)."""
    rng, evaluate = np.random.default_rng(0), partial(_evaluate, functions, problem)
    near = {"x": x + 0.1 * np.maximum(abs(x), 0.1) * [0, 1], "u": problem.input_limits}
    near["r"] = np.array([y.setpoints or (0, 1) for y in problem.outputs.values()])
    points = {k: from_unit(rng.uniform(-1, 1, (len(span), 3)), span) for k, span in near.items()}
    taped = Program(evaluate, points, np.float64)({})
    for columns in (slice(None), slice(1)):
        for name, value in evaluate({k: v[:, columns] for k, v in points.items()}).items():
            if not np.allclose(value, taped[name][:, columns], 1e-6, 1e-12, equal_nan=True):
                raise InputError(
                    f"{problem.plant}: {name}() differs between arrays and the tape. Write a + b "
                    "for np.sum([a, b]) and a = a - b for a -= b, and keep nothing between calls."
                )


@np.errstate(all="ignore")
def fingerprint(problem: Problem) -> bytes:
    """What the plant file computes, whatever it imports or reads, for signals of 1e-4 to 1e6.

    The points are exact and the results are cut to float32, so other processors give the same.
    """
    rng, signals = np.random.RandomState(0), {}  # this generator's numbers will never change
    for name, of in {"x": problem.states, "u": problem.inputs, "r": problem.outputs}.items():
        shape = (len(of), 4096)  # type: ignore[arg-type]
        signals[name] = np.ldexp(rng.rand(*shape) - 0.5, rng.randint(-12, 22, shape))
    results = _evaluate(load(str(problem.plant)), problem, signals).values()
    return bytes(np.nan_to_num(np.vstack([*results]).astype("<f4") + 0))


@np.errstate(all="ignore")
def _evaluate(functions: dict[str, Any], problem: Problem, v: dict[str, Tensor]) -> dict[str, Any]:
    """Each function at the signals x, u and r. Free parameters avoid 0, which would hide terms."""
    p: dict[str, Any] = {name: d.range[1] or d.range[0] for name, d in problem.disturbances.items()}
    p |= {name: np.array(e.value or 0.1 * (not e.fixed)) for name, e in problem.parameters.items()}
    for name, net in problem.networks.items():  # a sum stands in for each learned term
        p[name] = partial(lambda n, *z: [sum(z)] * n if n > 1 else sum(z), len(net.outputs))
    nx, nu, ny = (v[letter].shape[0] for letter in "xur")
    results = {}
    for name, rows in {"plant": nx, "output": ny, "actuator": nu, "cost": 1}.items():
        if name in functions:
            signals = [v[letter] for letter in ARGUMENTS[name] if letter != "p"]
            rest = [Parameters(p)] if "p" in ARGUMENTS[name] else []
            results[name] = call(functions[name], rows, signals, *rest)
    return results


def call(function: Callable[..., Any], rows: int, signals: Sequence[Tensor], *rest: Any) -> Tensor:
    """function(*signals, *rest) as a (rows, ...) array; each signal is (feature, ...)."""
    try:
        result = function(*map(_split, signals), *rest)
        shape = signals[0].shape[1:]
        if not (isinstance(result, list | tuple) or getattr(result, "dtype", None) == "O"):
            result = _split(result) if len(getattr(result, "shape", ())) > len(shape) else [result]
        if len(result) != rows:
            raise InputError(f"it returned {len(result)} value(s) where {rows} are needed")
        if all(type(value) is _Value and value.shape == shape for value in result):
            return np.array(list(result))  # the usual case on arrays, in a fraction of the time
        return np.stack([np.broadcast_to(value, shape) for value in result])
    except Exception as error:
        raise _explain(error, function.__code__.co_filename, function.__name__) from None


class _Value(np.ndarray[Any, Any]):
    """An array that acts as a node does: `a -= b` makes a new one, and leaves the old one alone."""

    def _not_in_place(self, other: Any) -> Any:
        return NotImplemented

    __iadd__ = __isub__ = __imul__ = __itruediv__ = __ipow__ = __iand__ = __ior__ = _not_in_place
    __getattr__: Any = Node.__getattr__


class _Rows(np.ndarray[Any, Any]):
    """A signal's rows in an array of objects, which slices, unpacks and sums like any vector.

    NumPy would compare objects in Python, so element-wise functions get the signal back instead.
    """

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **options: Any) -> Any:
        by_matrix = getattr(args[0], "ndim", 0) == 2 and args[0].dtype != object
        if method == "__call__" and (ufunc is not np.matmul or by_matrix):
            return _split(ufunc(*map(_joined, args)))
        plain = [np.asarray(arg) if isinstance(arg, _Rows) else arg for arg in args]
        result = getattr(ufunc, method)(*plain, **options)
        return result.view(_Rows) if type(result) is np.ndarray else result

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        if function is np.where:
            return _split(function(*map(_joined, args)))
        return super().__array_function__(function, types, args, options)


def _joined(value: Any) -> Any:
    return np.stack(list(value)) if isinstance(value, _Rows) else value


def _split(signal: Tensor) -> Tensor:
    signal = signal if isinstance(signal, Node) else signal.view(_Value)
    return np.fromiter((signal[i] for i in range(signal.shape[0])), object).view(_Rows)


def _explain(error: BaseException, path: str, function: str = "") -> InputError:
    lines = [f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == path]
    place = f"line {lines[-1]}" if lines else f"{function}()"
    if isinstance(error.__cause__, InputError):  # NumPy wraps what a node raises on assignment
        error = error.__cause__
    kind = "" if isinstance(error, InputError) else f"{type(error).__name__}: "
    hint = "; apply a list of constants to x one entry at a time" * ("broadcast" in str(error))
    return InputError(f"{path}, {place}: {kind}{error}{hint}")
