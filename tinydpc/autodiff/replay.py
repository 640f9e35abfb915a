"""Record a function once, then run it as a flat list of NumPy calls into fixed buffers.

Nothing is allocated while it runs. A buffer is handed on as soon as its last reader has run,
which keeps the working set in the cache.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tinydpc.arrays import Tensor
from tinydpc.autodiff.tape import COMPARISONS, Node, Tape, unsupported

Buffer = NDArray[Any]
Call = Callable[[], object]

# These operations cost nothing: their result is another view of the argument's buffer.
_VIEWS: dict[str, Callable[[Buffer, Any], Buffer]] = {
    "row": lambda a, row: a[row, ...],
    "rows": lambda a, span: a[slice(*span)],
    "transpose": lambda a, _: a.T,
    "expand": np.expand_dims,
    "squeeze": np.squeeze,
    "stop": lambda a, _: a,
}
_NOT_IN_PLACE = {"matmul", "concatenate", "sum", "broadcast", "where"}


class Program:
    """`function` maps named arrays to named arrays; `inputs` gives their shapes and first values.

    Calling the program replaces the inputs that are given and keeps the others. The arrays it
    returns are its own buffers: the next call overwrites them.
    """

    def __init__(
        self,
        function: Callable[[dict[str, Tensor]], Mapping[str, Tensor]],
        inputs: Mapping[str, Tensor],
        dtype: DTypeLike = np.float32,
    ) -> None:
        tape = Tape()
        sources = {name: tape.record("input", (), np.shape(x), name) for name, x in inputs.items()}
        results = {name: tape.lift(x) for name, x in function(dict(sources)).items()}
        self._allocate = _Arena().allocate
        self._inputs = {name: self._allocate(x.shape, dtype) for name, x in sources.items()}
        self._calls: list[Call] = []
        self._loaded: dict[str, Tensor] = {}  # a read-only array that is loaded cannot be stale
        buffers = self._schedule(_needed(tape, list(results.values())), results, dtype)
        self._outputs = {name: buffers[id(node)] for name, node in results.items()}
        self._load(inputs)
        tape.nodes.clear()  # the tape and its nodes refer to each other

    def __call__(self, inputs: Mapping[str, Tensor]) -> dict[str, Buffer]:
        self._load(inputs)
        with np.errstate(all="ignore"):  # callers test what comes out
            for call in self._calls:
                call()
        return self._outputs

    def _load(self, inputs: Mapping[str, Tensor]) -> None:
        for name, value in inputs.items():
            if value is not self._loaded.get(name) or np.asarray(value).flags.writeable:
                self._inputs[name][...] = self._loaded[name] = value

    def _schedule(
        self, nodes: list[Node], results: Mapping[str, Node], dtype: DTypeLike
    ) -> dict[int, Buffer]:
        """Give every node a buffer and list the calls that fill them."""
        owner: dict[int, Node] = {}  # the node whose memory a node lives in
        last_reader: dict[int, Node | None] = {}
        for node in nodes:
            owner[id(node)] = owner[id(node.args[0])] if node.op in _VIEWS else node
            last_reader.update((id(owner[id(arg)]), node) for arg in node.args)
        last_reader.update((id(owner[id(node)]), None) for node in results.values())

        buffers: dict[int, Buffer] = {}
        fixed: set[int] = set()  # known before any input is, and so computed only now
        views: dict[tuple[Any, ...], Buffer] = {}  # shared, as fewer objects stay in the cache
        lent: set[int] = set()
        free: dict[tuple[Any, ...], list[Buffer]] = defaultdict(list)

        def release(args: tuple[Node, ...], reader: Node) -> None:
            for holder in (owner[id(arg)] for arg in args):
                if last_reader[id(holder)] is reader and id(holder) in lent:
                    lent.remove(id(holder))
                    free[holder.shape, holder.boolean].append(buffers[id(holder)])

        for node in nodes:
            args = [buffers[id(arg)] for arg in node.args]
            kind = bool if node.boolean else dtype
            if node.op == "input":
                out = self._inputs[node.option]
            elif node.op in _VIEWS:
                view = _VIEWS[node.op](args[0], node.option)
                out = views.setdefault((id(args[0]), node.op, node.option), view)
            elif all(id(owner[id(arg)]) in fixed for arg in node.args):
                out = self._allocate(node.shape, kind)
                fixed.add(id(node))
                for call in _calls(node, args, out):
                    call()
            else:
                if node.op not in _NOT_IN_PLACE and node.args[0].op not in _VIEWS:
                    release(node.args[:1], node)
                spare = free[node.shape, node.boolean]
                out = spare.pop() if spare else self._allocate(node.shape, kind)
                lent.add(id(node))
                self._calls += _calls(node, args, out)
                release(node.args, node)
            buffers[id(node)] = out
        return buffers


def _needed(tape: Tape, results: list[Node]) -> list[Node]:
    """The nodes that the results depend on, in the order in which to compute them.

    That is tape order, but a comparison moves up to just after its arguments: the backward pass
    then keeps a small mask, where it would have kept the numbers.
    """
    needed = set(map(id, results))
    for node in reversed(tape.nodes.values()):
        if id(node) in needed:
            needed.update(map(id, node.args))
    place: dict[int, int] = {}
    for index, node in enumerate(tape.nodes.values()):
        early = node.op in COMPARISONS
        place[id(node)] = max(place[id(arg)] for arg in node.args) if early else index
    return sorted((n for n in tape.nodes.values() if id(n) in needed), key=lambda n: place[id(n)])


class _Arena:
    """Buffers side by side, which the processor fetches ahead, each starting on a cache line."""

    BLOCK, LINE = 1 << 23, 64

    def __init__(self) -> None:
        self._free = np.empty(0, np.uint8)

    def allocate(self, shape: tuple[int, ...], dtype: DTypeLike) -> Buffer:
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        if size > len(self._free):
            block = np.empty(max(size, self.BLOCK) + self.LINE, np.uint8)
            self._free = block[-block.ctypes.data % self.LINE :]
        buffer = np.ndarray(shape, dtype, self._free)
        self._free = self._free[size + -size % self.LINE :]
        return buffer


def _calls(node: Node, args: list[Buffer], out: Buffer) -> list[Call]:
    """The NumPy calls that compute `node` into `out`, each in its quickest spelling."""
    match node.op:
        case "constant" | "mask":
            return [partial(out.__setitem__, ..., np.frombuffer(node.option).reshape(node.shape))]
        case "broadcast":
            return [partial(out.__setitem__, ..., args[0])]
        case "matmul":
            return [partial(args[0].dot, args[1], out)]
        case "concatenate":
            return [partial(np.concatenate, args, 0, out)]
        case "sum":
            return [partial(np.add.reduce, args[0], node.option, None, out, True)]
        case "maximum" | "minimum":
            return [partial(getattr(np, node.op), *args, out=out)]
        case "clip":
            return [partial(args[0].clip, *args[1:], out)]
        case "where":
            test, a, b = args
            return [partial(out.__setitem__, ..., b), partial(np.copyto, out, a, where=test)]
        case "sigmoid":  # 1 / (1 + exp(-z)) = (1 + tanh(z / 2)) / 2, which cannot overflow
            half = np.array(0.5, out.dtype)
            return [
                partial(np.multiply, args[0], half, out),
                partial(np.tanh, out, out),
                partial(np.multiply, out, half, out),
                partial(np.add, out, half, out),
            ]
    return [partial(getattr(np, node.op, None) or unsupported(node.op), *args, out)]
