"""Record a function once, then run it as a flat list of NumPy calls into fixed buffers.

A buffer is handed on as soon as its last reader has run, which keeps the working set in the cache.
"""

import operator
from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from itertools import starmap
from typing import Any

import numpy as np
from numpy._core.umath import clip  # type: ignore[attr-defined]
from numpy.typing import DTypeLike, NDArray

from tinydpc.arrays import Scale, Tensor
from tinydpc.autodiff.tape import COMPARISONS, VIEWS, Node, Shape, Tape, unsupported

Buffer = NDArray[Any]
Buffers = dict[Node, Buffer]
Call = tuple[Any, ...]  # a function, then its arguments

CACHE_LINE = 64  # bytes; vector instructions are quickest on arrays that start on one
BLOCK = 1024  # columns; BLAS has a kernel for small products that is two or three times as quick
_NOT_IN_PLACE = {"matmul", "concatenate", "sum", "broadcast", "where"}


class Program:
    """`function` maps named arrays to named arrays; `inputs` gives their shapes and first values.

    Calling the program replaces the inputs that are given and keeps the others. The arrays it
    returns are its own buffers: the next call overwrites them.
    """

    def __init__(
        self,
        function: Callable[[dict[str, Tensor]], Mapping[str, Tensor]],
        inputs: Mapping[str, Scale],
        dtype: DTypeLike = np.float32,
    ) -> None:
        tape = Tape()
        sources = {name: tape.record("input", (), np.shape(x), name) for name, x in inputs.items()}
        results = {name: tape.lift(x) for name, x in function(dict[str, Any](sources)).items()}
        self._calls, buffers = _schedule(tape, {*sources.values(), *results.values()}, dtype)
        self._inputs = {name: buffers[node] for name, node in sources.items()}
        self._outputs = {name: buffers[node] for name, node in results.items()}
        self._loaded: dict[str, Scale] = {}  # a read-only array that is loaded cannot be stale
        tape.clear()  # the tape and its nodes refer to each other
        self(inputs)

    def __call__(self, inputs: Mapping[str, Scale]) -> dict[str, Buffer]:
        for name, value in inputs.items():
            if value is not self._loaded.get(name) or np.asarray(value).flags.writeable:
                self._inputs[name][...] = self._loaded[name] = value
        _run(self._calls)
        return self._outputs


@np.errstate(all="ignore")  # callers test what comes out
def _run(calls: list[Call]) -> None:
    deque(starmap(operator.call, calls), maxlen=0)  # a `for` loop, without the interpreter's cost


def _needed(tape: Tape, kept: set[Node]) -> list[Node]:
    """The nodes that `kept` depend on, in the order in which to compute them.

    That is tape order, but a comparison moves up to just after its arguments: the backward pass
    then keeps a small mask, where it would have kept the numbers.
    """
    needed, place = set(kept), dict[Node, int]()
    for node in reversed(tape.values()):
        if node in needed:
            needed.update(node.args)
    for index, node in enumerate(filter(needed.__contains__, tape.values())):
        place[node] = max(place[arg] for arg in node.args) if node.op in COMPARISONS else index
    return sorted(place, key=place.__getitem__)


def _schedule(tape: Tape, kept: set[Node], dtype: DTypeLike) -> tuple[list[Call], Buffers]:
    """The calls that compute the `kept` nodes, and a buffer for each node on the way."""
    nodes = _needed(tape, kept)
    owner: dict[Node, Node] = {}  # the node whose memory a node lives in
    expiry: dict[Node, int] = {}  # the first node that may overwrite that memory
    for index, node in enumerate(nodes):
        owner[node] = owner[node.args[0]] if node.op in VIEWS else node
        apart = node.op in _NOT_IN_PLACE or node.shape[-1:] == (1,)  # one column is slow in place
        for arg in node.args:
            expiry[owner[arg]] = index + apart
    expiry.update((owner[node], len(nodes)) for node in kept)

    calls: list[Call] = []
    buffers: Buffers = {}
    fixed: set[Node] = set()  # known before any input is, and so computed only now
    lent: dict[int, list[Buffer]] = defaultdict(list)  # by expiry
    free: dict[tuple[Shape, bool], list[Buffer]] = defaultdict(list)
    for index, node in enumerate(nodes):
        for buffer in lent.pop(index, ()):
            free[buffer.shape, buffer.dtype == bool].append(buffer)
        args, kind = [buffers[arg] for arg in node.args], bool if node.boolean else dtype
        if node.op == "input":
            out = _allocate(node.shape, kind)
        elif node.op == "rows":
            out = args[0][slice(*node.option)]
        elif node.op in VIEWS:
            out = args[0].T if node.op == "transpose" else args[0].reshape(node.shape)
        elif all(owner[arg] in fixed for arg in node.args):
            out = _allocate(node.shape, kind)
            fixed.add(node)
            _run(_calls(node, args, out))
        else:
            spare = free[node.shape, node.boolean]
            out = spare.pop() if spare else _allocate(node.shape, kind)
            lent[expiry[node]].append(out)
            calls += _calls(node, args, out)
        buffers[node] = out
    return calls, buffers


def _allocate(shape: tuple[int, ...], dtype: DTypeLike) -> Buffer:
    memory = np.empty(np.empty(shape, dtype).nbytes + CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % CACHE_LINE)


def _calls(node: Node, args: list[Buffer], out: Buffer) -> list[Call]:
    """The NumPy calls that compute `node` into `out`, each in its quickest spelling."""
    match node.op:
        case "constant" | "mask":
            return [_copy(np.frombuffer(node.option).reshape(node.shape), out)]
        case "broadcast":
            return [_copy(args[0], out)]
        case "concatenate":
            return [_copy(a, out[i : i + len(a)]) for a, i in zip(args, node.option, strict=False)]
        case "matmul":
            return _product(args[0], args[1], out)
        case "sum" if out.ndim == 2 and node.option == (0,):  # a third of the cost of a reduction
            return _product(np.ones((1, len(args[0])), out.dtype), args[0], out)
        case "sum":
            return [(np.add.reduce, args[0], node.option, None, out, True)]
        case "maximum" | "minimum" if any(a.ndim == 0 for a in args):  # these are slow on a number
            bound, a = sorted(args, key=np.ndim)
            low, high = (bound, np.inf) if node.op == "maximum" else (-np.inf, bound)
            return [(clip, a, np.asarray(low, out.dtype), np.asarray(high, out.dtype), out)]
        case "maximum" | "minimum":  # NumPy wants their `out` by name
            return [(lambda ufunc: ufunc(*args, out=out), getattr(np, node.op))]
        case "clip":  # the ufunc itself, at a third of the cost of np.clip
            return [(clip, *args, out)]
        case "where":
            return [_copy(args[2], out), (np.putmask, out, args[0], args[1])]
        case "sigmoid":  # 1 / (1 + exp(-z)) = (1 + tanh(z / 2)) / 2, which cannot overflow
            half = np.array(0.5, out.dtype)
            tanh = [(np.multiply, args[0], half, out), (np.tanh, out, out)]
            return [*tanh, (np.multiply, out, half, out), (np.add, out, half, out)]
    return [(getattr(np, node.op, None) or unsupported(node.op), *args, out)]


def _copy(a: Buffer, out: Buffer) -> Call:
    """out[...] = a, as plain bytes where the two are laid out alike."""
    if a.size and (a.shape, a.dtype) == (out.shape, out.dtype) and a.flags.c_contiguous:
        return operator.setitem, out.data.cast("B"), slice(None), a.data.cast("B")
    return operator.setitem, out, ..., a


def _product(a: Buffer, b: Buffer, out: Buffer) -> list[Call]:
    """out = a @ b. A long batch, be it the columns of b or of a, is taken in blocks."""
    blocks = [slice(start, start + BLOCK) for start in range(0, max(b.shape), BLOCK)]
    if len(blocks) < 2 or 1 in (*a.shape, *b.shape):
        return [(np.ndarray.dot, a, b, out)]
    if b.shape[1] > b.shape[0]:
        return [(np.matmul, a, b[:, block], out[:, block]) for block in blocks]
    terms = _allocate((len(blocks), *out.shape), out.dtype)
    calls = [(np.matmul, a[:, block], b[block], terms[i]) for i, block in enumerate(blocks)]
    return [*calls, (np.add.reduce, terms, 0, None, out)]
