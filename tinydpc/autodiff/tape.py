"""The tape: NumPy code that is run on `Node`s is written down instead of computed.

A node is one array operation. Broadcasting is made an operation of its own, so the arguments of
an element-wise operation are plain numbers or have one shape. `rules` extends a tape with its
backward pass, and `replay` runs it.
"""

from __future__ import annotations

from bisect import bisect
from collections.abc import Callable, Hashable, Sequence
from itertools import accumulate
from typing import Any, NoReturn, cast

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from scipy.special import expit

from tinydpc.arrays import Tensor
from tinydpc.errors import InputError

Operand = Any  # a node, an array or a number
Shape = tuple[int, ...]

COMPARISONS = {"less", "less_equal", "greater", "greater_equal", "equal", "not_equal"}
LOGIC = {"bitwise_and", "bitwise_or", "invert", "logical_and", "logical_or", "logical_not"}
BOOLEAN = {*COMPARISONS, *LOGIC, "mask"}
VIEWS = {"rows", "reshape", "transpose", "stop"}  # these show their argument's memory
NEUTRAL = {"add": 0.0, "subtract": 0.0, "multiply": 1.0, "divide": 1.0}


class Tape(dict[Hashable, "Node"]):
    """Nodes in the order in which they were recorded, which is an order to compute them in."""

    def record(self, op: str, args: tuple[Node, ...], shape: Shape, option: Any = None) -> Node:
        """Add an operation, or find the same one recorded before."""
        key = (op, option, shape, *map(id, args))
        if (node := self.get(key)) is None:
            node = self[key] = Node(self, op, args, shape, option)
        return node

    def lift(self, value: Operand) -> Node:
        """A node for `value`; a number or an array becomes a constant."""
        if isinstance(value, Node):
            return value
        array = np.asarray(value)
        if array.dtype == object:  # what np.array([...]) makes of nodes
            return _stack(list(array))
        op = "mask" if array.dtype == bool else "constant"
        return self.record(op, (), array.shape, array.astype(float).tobytes())


class Node(NDArrayOperatorsMixin):
    """The array that `op` will make of `args`. `option` holds axes, rows, a name or bytes."""

    __hash__ = object.__hash__  # nodes are dictionary keys, although == compares their values

    def __init__(self, tape: Tape, op: str, args: tuple[Node, ...], shape: Shape, option: Any):
        self.tape, self.op, self.args, self.shape, self.option = tape, op, args, shape, option
        self.boolean: bool = args[0].boolean if op in VIEWS else op in BOOLEAN
        uniform = op == "constant" and option and option == option[:8] * (len(option) // 8)
        self.number = float(np.frombuffer(option)[0]) if uniform else None  # if all are the same

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Operand, **_: Any) -> Node:
        if method != "__call__":
            unsupported(f"{ufunc.__name__}.{method}")
        if ufunc is np.matmul:
            a, b = map(self.tape.lift, args)
            if len(a.shape) != 2 or len(b.shape) != 2 or a.shape[1] != b.shape[0]:
                raise ValueError(f"cannot multiply matrices of shapes {a.shape} and {b.shape}")
            if a.number == 0:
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
            return reshape(self[rows : rows + 1], self.shape[1:])
        if rows.step != 1:
            unsupported("ndarray[::step]")
        start, stop = span = rows.start, rows.start + len(rows)
        if self.op == "concatenate" and rows:  # rows within one part are read from that part
            i = bisect(self.option, start) - 1
            if stop <= self.option[i + 1]:
                return self.args[i][start - self.option[i] : stop - self.option[i]]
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
    node: Operand = x
    return cast(Tensor, node.tape.record("stop", (node,), x.shape)) if isinstance(node, Node) else x


def _lift_all(values: Sequence[Operand]) -> list[Node]:
    tape = next(value.tape for value in values if isinstance(value, Node))
    return [tape.lift(value) for value in values]


def _broadcast(x: Node, shape: Shape) -> Node:
    """x as numbers of the given shape; a comparison's result becomes 0 or 1."""
    if x.shape == shape and not x.boolean:
        return x
    np.broadcast_to(np.empty(x.shape), shape)  # raises now what replaying would raise later
    x = reshape(x, (1,) * (len(shape) - len(x.shape)) + x.shape)
    repeated = tuple(i for i, size in enumerate(x.shape) if size != shape[i])
    return x.tape.record("broadcast", (x,), shape, repeated) if repeated or x.boolean else x


def _elementwise(op: str, *values: Operand) -> Node:
    args = _lift_all(values)
    tape, shapes = args[0].tape, {arg.shape for arg in args} - {()}
    shape = shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes)
    if op in NEUTRAL:  # x + 0 and x * 1 need no work
        for x, other in (args, args[::-1]) if op in ("add", "multiply") else (args,):
            if other.number == NEUTRAL[op]:
                return _broadcast(x, shape)
    if op not in LOGIC:
        args = [_broadcast(a, shape) if a.number is None else tape.lift(a.number) for a in args]
    return tape.record(op, tuple(args), shape)


def _clip(x: Operand, lo: Operand, hi: Operand) -> Node:
    return _elementwise("clip", x, -np.inf if lo is None else lo, np.inf if hi is None else hi)


def _where(condition: Operand, a: Operand, b: Operand) -> Node:
    test, *choices = _lift_all([condition, a, b])
    shape = np.broadcast_shapes(test.shape, *(choice.shape for choice in choices))
    if not test.boolean or test.shape != shape:
        test = _broadcast(test, shape) != 0
    return test.tape.record("where", (test, *(_broadcast(c, shape) for c in choices)), shape)


def _sum(x: Node, axis: int | Shape | None = None, keepdims: bool = False) -> Node:
    every = range(len(x.shape))
    axes = tuple(every) if axis is None else tuple(every[i] for i in np.atleast_1d(axis))
    shape = tuple(1 if i in axes else size for i, size in enumerate(x.shape))
    total = x.tape.record("sum", (_broadcast(x, x.shape),), shape, axes)
    return total if keepdims else reshape(total, tuple(x.shape[i] for i in every if i not in axes))


def _mean(x: Node, axis: int | Shape | None = None) -> Node:
    total = _sum(x, axis)
    return _elementwise("multiply", total, np.prod(total.shape) / np.prod(x.shape))


def reshape(x: Node, shape: Shape) -> Node:
    """x with axes of length 1 added or dropped."""
    x = x.args[0] if x.op == "reshape" else x
    return x if x.shape == shape else x.tape.record("reshape", (x,), shape)


def _concatenate(values: Sequence[Operand]) -> Node:
    parts = tuple(_broadcast(part, part.shape) for part in _lift_all(values))
    if len({part.shape[1:] for part in parts}) > 1:
        raise ValueError(f"cannot join arrays of shapes {[part.shape for part in parts]}")
    edges = tuple(accumulate((part.shape[0] for part in parts), initial=0))
    return parts[0].tape.record("concatenate", parts, (edges[-1], *parts[0].shape[1:]), edges)


def _stack(values: Sequence[Operand]) -> Node:
    return _concatenate([reshape(part, (1, *part.shape)) for part in _lift_all(values)])


_FUNCTIONS: dict[Any, Callable[..., Node]] = {
    np.broadcast_to: _broadcast,
    np.clip: _clip,
    np.concatenate: _concatenate,
    np.mean: _mean,
    np.ones_like: lambda x: x.tape.lift(np.ones(x.shape)),
    np.round: lambda x: _elementwise("rint", x),
    np.stack: _stack,
    np.sum: _sum,
    np.where: _where,
    np.zeros_like: lambda x: x.tape.lift(np.zeros(x.shape)),
}
