"""The tape: NumPy code that is run on `Node`s is written down instead of computed.

A node is one array operation. Broadcasting is made an operation of its own, so the arguments of
an element-wise operation have one shape. `autodiff` extends a tape with its backward
pass, and `replay` runs it.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from scipy.special import expit

from tinydpc.arrays import Tensor
from tinydpc.errors import InputError

Shape = tuple[int, ...]

COMPARISONS = {"less", "less_equal", "greater", "greater_equal", "equal", "not_equal"}
LOGIC = {"bitwise_and", "bitwise_or", "invert", "logical_and", "logical_or", "logical_not"}
NEUTRAL = {"add": 0.0, "subtract": 0.0, "multiply": 1.0, "divide": 1.0}


class Tape:
    """Nodes in the order in which they were recorded, which is an order to compute them in."""

    def __init__(self) -> None:
        self.nodes: dict[Hashable, Node] = {}

    def record(self, op: str, args: tuple[Node, ...], shape: Shape, option: Any = None) -> Node:
        """Add an operation, or find the same one recorded before."""
        key = (op, option, shape, *map(id, args))
        if key not in self.nodes:
            self.nodes[key] = Node(self, op, args, shape, option)
        return self.nodes[key]

    def lift(self, value: Tensor) -> Node:
        """A node for `value`; a number or an array becomes a constant."""
        if isinstance(value, Node):
            return value
        array = np.asarray(value)
        if array.dtype == object:  # what np.array([...]) makes of nodes
            return _stack(list(array))
        op = "mask" if array.dtype == bool else "constant"
        return self.record(op, (), array.shape, array.astype(float).tobytes())


class Node(NDArrayOperatorsMixin):
    """The array that `op` will make of `args`. `option` is an axis, an index or a name."""

    def __init__(self, tape: Tape, op: str, args: tuple[Node, ...], shape: Shape, option: Any):
        self.tape, self.op, self.args, self.shape, self.option = tape, op, args, shape, option
        self.boolean = op in COMPARISONS or op in LOGIC or op == "mask"

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Tensor, **_: Any) -> Node:
        if method != "__call__":
            unsupported(f"{ufunc.__name__}.{method}")
        if ufunc is np.matmul:
            a, b = map(self.tape.lift, args)
            if len(a.shape) != 2 or len(b.shape) != 2 or a.shape[1] != b.shape[0]:
                raise ValueError(f"cannot multiply matrices of shapes {a.shape} and {b.shape}")
            if _is_constant(a, 0.0):
                return self.tape.lift(np.zeros((a.shape[0], b.shape[1])))
            return self.tape.record("matmul", (a, b), (a.shape[0], b.shape[1]))
        if ufunc is np.power and isinstance(args[1], int | float) and args[1] == 2:
            return _elementwise("square", args[0])
        return _elementwise("sigmoid" if ufunc is expit else ufunc.__name__, *args)

    def __array_function__(self, function: Any, _: Any, args: Any, options: Any) -> Node:
        if function not in _FUNCTIONS:
            unsupported(function.__name__)
        return _FUNCTIONS[function](*args, **options)

    def __getitem__(self, index: int | slice) -> Node:
        """One row, or a run of neighbouring rows."""
        rows = range(self.shape[0])[index]
        if isinstance(rows, int):
            return self.tape.record("row", (self,), self.shape[1:], rows)
        if rows.step != 1:
            unsupported("ndarray[::step]")
        span = (rows.start, rows.start + len(rows))
        shape = (len(rows), *self.shape[1:])
        return self if shape == self.shape else self.tape.record("rows", (self,), shape, span)

    @property
    def T(self) -> Node:
        return self.tape.record("transpose", (self,), self.shape[::-1])

    def __getattr__(self, name: str) -> Callable[..., Any]:
        """NumPy computes np.sin of an array of objects by calling each one's .sin()."""
        ufunc = getattr(np, name, None)
        if not isinstance(ufunc, np.ufunc):
            raise AttributeError(name)
        return lambda *others: ufunc(self, *others)

    def __bool__(self) -> NoReturn:
        raise InputError(
            "a signal holds many values at once, so `if`, `and`, min() and max() cannot test it; "
            "write np.where(condition, a, b), np.minimum, np.maximum or np.clip"
        )

    def __float__(self) -> NoReturn:
        raise InputError(
            "a signal holds many values at once, so math.sin, float() and assignment into an "
            "array cannot take it; write np.sin (np.sqrt, np.exp, ...) and return a list"
        )


def unsupported(name: str) -> NoReturn:
    raise InputError(
        f"np.{name} cannot be differentiated here; write it with arithmetic and the functions "
        "listed in docs/problem.md, such as np.where, np.clip, np.exp and np.tanh"
    )


def stop_gradient(x: Tensor) -> Tensor:
    """x itself, but a constant to the backward pass."""
    return x.tape.record("stop", (x,), x.shape) if isinstance(x, Node) else x


def _lift_all(values: Sequence[Tensor]) -> list[Node]:
    tape = next(value.tape for value in values if isinstance(value, Node))
    return [tape.lift(value) for value in values]


def _broadcast(x: Node, shape: Shape) -> Node:
    """x as numbers of the given shape; a comparison's result becomes 0 or 1."""
    if x.shape == shape and not x.boolean:
        return x
    np.broadcast_to(np.empty(x.shape), shape)  # raises now what replaying would raise later
    return x.tape.record("broadcast", (x,), shape)


def _is_constant(x: Node, value: float) -> bool:
    return x.op == "constant" and bool(np.all(np.frombuffer(x.option) == value))


def _elementwise(op: str, *values: Tensor) -> Node:
    args = _lift_all(values)
    shapes = {arg.shape for arg in args} - {()}
    shape = shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes)
    if op in NEUTRAL:  # x + 0 and x * 1 need no work
        for x, other in (args, args[::-1]) if op in ("add", "multiply") else (args,):
            if _is_constant(other, NEUTRAL[op]):
                return _broadcast(x, shape)
    if op not in LOGIC:
        # A plain number can stay one, except where NumPy has no quick loop for that.
        quick = op not in ("maximum", "minimum")
        args = [
            a if quick and a.op == "constant" and not a.shape else _broadcast(a, shape)
            for a in args
        ]
    return args[0].tape.record(op, tuple(args), shape)


def _clip(x: Tensor, low: Tensor, high: Tensor) -> Node:
    low, high = -np.inf if low is None else low, np.inf if high is None else high
    return _elementwise("clip", x, low, high)


def _where(condition: Tensor, a: Tensor, b: Tensor) -> Node:
    test, *choices = _lift_all([condition, a, b])
    shape = np.broadcast_shapes(test.shape, *(choice.shape for choice in choices))
    args = (test if test.boolean else test != 0, *(_broadcast(c, shape) for c in choices))
    return test.tape.record("where", args, shape)


def _sum(x: Node, axis: int | Shape | None = None, keepdims: bool = False) -> Node:
    every = range(len(x.shape))
    axes = tuple(every) if axis is None else tuple(every[i] for i in np.atleast_1d(axis))
    shape = tuple(1 if i in axes else size for i, size in enumerate(x.shape))
    total = x.tape.record("sum", (_broadcast(x, x.shape),), shape, axes)
    return total if keepdims else _squeeze(total, axes)


def _mean(x: Node, axis: int | Shape | None = None) -> Node:
    total = _sum(x, axis)
    return _elementwise("multiply", total, np.prod(total.shape) / np.prod(x.shape))


def _squeeze(x: Node, axis: Shape) -> Node:
    shape = tuple(size for i, size in enumerate(x.shape) if i not in axis)
    return x.tape.record("squeeze", (x,), shape, axis)


def _expand(x: Node, axis: Shape) -> Node:
    sizes = iter(x.shape)
    shape = tuple(1 if i in axis else next(sizes) for i in range(len(x.shape) + len(axis)))
    return x.tape.record("expand", (x,), shape, axis)


def _concatenate(values: Sequence[Tensor]) -> Node:
    parts = _lift_all(values)
    shape = (sum(part.shape[0] for part in parts), *parts[0].shape[1:])
    return parts[0].tape.record("concatenate", tuple(parts), shape)


def _stack(values: Sequence[Tensor]) -> Node:
    return _concatenate([_expand(part, (0,)) for part in _lift_all(values)])


_FUNCTIONS: dict[Any, Callable[..., Node]] = {
    np.broadcast_to: _broadcast,
    np.clip: _clip,
    np.concatenate: _concatenate,
    np.expand_dims: _expand,
    np.mean: _mean,
    np.ones_like: lambda x: x.tape.lift(np.ones(x.shape)),
    np.round: lambda x: _elementwise("rint", x),
    np.squeeze: _squeeze,
    np.stack: _stack,
    np.sum: _sum,
    np.where: _where,
    np.zeros_like: lambda x: x.tape.lift(np.zeros(x.shape)),
}
