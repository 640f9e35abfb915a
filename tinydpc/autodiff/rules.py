"""Reverse-mode differentiation: one table of derivatives and one loop.

The rules are NumPy code run on nodes, so the backward pass is recorded on the same tape as the
forward pass. Applied to a closed-loop rollout, this is backpropagation through time.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from tinydpc.arrays import Tensor
from tinydpc.autodiff.tape import Node, unsupported

# For y = op(a, b, ...) and g = dL/dy, the rule at position i gives dL/d(argument i).
# None stands for a derivative of zero.
RULES: dict[str, tuple[Callable[..., Tensor] | None, ...]] = {
    "add": (lambda g, y, a, b: g, lambda g, y, a, b: g),
    "subtract": (lambda g, y, a, b: g, lambda g, y, a, b: -g),
    "multiply": (lambda g, y, a, b: g * b, lambda g, y, a, b: g * a),
    "divide": (lambda g, y, a, b: g / b, lambda g, y, a, b: -(g / b) * y),
    "power": (
        lambda g, y, a, b: g * b * a ** (b - 1),
        lambda g, y, a, b: g * y * np.log(np.where(a > 0, a, 1.0)),
    ),
    "matmul": (lambda g, y, a, b: g @ b.T, lambda g, y, a, b: a.T @ g),
    "positive": (lambda g, y, a: g,),
    "negative": (lambda g, y, a: -g,),
    "square": (lambda g, y, a: g * (a + a),),
    # The slope at 0 is infinite; an empty tank must not turn the whole gradient into NaN.
    "sqrt": (lambda g, y, a: g / np.maximum(y + y, 1e-12),),
    "exp": (lambda g, y, a: g * y,),
    "log": (lambda g, y, a: g / a,),
    "log10": (lambda g, y, a: g / (a * np.log(10)),),
    "log1p": (lambda g, y, a: g / (1 + a),),
    "sin": (lambda g, y, a: g * np.cos(a),),
    "cos": (lambda g, y, a: -g * np.sin(a),),
    "tan": (lambda g, y, a: g * (1 + y**2),),
    "arcsin": (lambda g, y, a: g / np.sqrt(1 - a**2),),
    "arccos": (lambda g, y, a: -g / np.sqrt(1 - a**2),),
    "arctan": (lambda g, y, a: g / (1 + a**2),),
    "arctan2": (
        lambda g, y, a, b: g * b / (a**2 + b**2),
        lambda g, y, a, b: -g * a / (a**2 + b**2),
    ),
    "hypot": (lambda g, y, a, b: g * a / y, lambda g, y, a, b: g * b / y),
    "sinh": (lambda g, y, a: g * np.cosh(a),),
    "cosh": (lambda g, y, a: g * np.sinh(a),),
    "tanh": (lambda g, y, a: g * (1 - y**2),),
    "sigmoid": (lambda g, y, a: g * (y - y**2),),
    "radians": (lambda g, y, a: np.radians(g),),
    "deg2rad": (lambda g, y, a: np.radians(g),),
    "degrees": (lambda g, y, a: np.degrees(g),),
    "rad2deg": (lambda g, y, a: np.degrees(g),),
    "absolute": (lambda g, y, a: g * np.sign(a),),
    "maximum": (lambda g, y, a, b: g * (y > b), lambda g, y, a, b: g * (y == b)),
    "minimum": (lambda g, y, a, b: g * (y < b), lambda g, y, a, b: g * (y == b)),
    "clip": (
        lambda g, y, a, low, high: g * (y == a),
        lambda g, y, a, low, high: g * (y > a),
        lambda g, y, a, low, high: g * (y < a),
    ),
    "where": (
        None,
        lambda g, y, test, a, b: np.where(test, g, 0.0),
        lambda g, y, test, a, b: np.where(test, 0.0, g),
    ),
    "sum": (lambda g, y, a: np.broadcast_to(g, a.shape),),
    "broadcast": (lambda g, y, a: _unbroadcast(g, a.shape),),
    "rows": (lambda g, y, a: _padded(g, y.option[0], a.shape[0] - y.option[1]),),
    "transpose": (lambda g, y, a: g.T,),
    "expand": (lambda g, y, a: np.squeeze(g, y.option),),
    "squeeze": (lambda g, y, a: np.expand_dims(g, y.option),),
    **dict.fromkeys(["sign", "floor", "ceil", "rint", "stop"], (None,)),
}


def gradient(loss: Node, wrt: Sequence[Node]) -> list[Node]:
    """dL/dw for each w in `wrt`: the chain rule (3), from the last node back to the first."""
    tape = loss.tape
    path = _downstream(wrt, list(tape.nodes.values()))
    grads: dict[int, Tensor] = {id(loss): tape.lift(np.ones(loss.shape))}
    row_grads: dict[int, dict[int, Node]] = defaultdict(dict)

    def accumulate(node: Node, g: Tensor) -> None:
        grads[id(node)] = grads[id(node)] + g if id(node) in grads else g

    for y in reversed(path.values()):
        if rows := row_grads.pop(id(y), None):  # the rows of y were used one by one
            zero = np.zeros(y.shape[1:])
            accumulate(y, np.stack([rows.get(i, zero) for i in range(y.shape[0])]))
        if id(y) not in grads or not y.args:
            continue
        g = grads[id(y)]
        if y.op == "row":
            row_grads[id(y.args[0])][y.option] = g
        elif y.op == "concatenate":
            start = 0
            for part in y.args:
                accumulate(part, g[start : start + part.shape[0]])
                start += part.shape[0]
        else:
            for arg, rule in zip(y.args, RULES.get(y.op) or unsupported(y.op), strict=True):
                if rule and id(arg) in path:
                    accumulate(arg, rule(g, y, *y.args))
    return [tape.lift(grads.get(id(w), np.zeros(w.shape))) for w in wrt]


def _downstream(sources: Sequence[Node], nodes: list[Node]) -> dict[int, Node]:
    """The nodes whose value moves with `sources`, in tape order."""
    found = {id(source): source for source in sources}
    for node in nodes:
        if not node.boolean and any(id(arg) in found for arg in node.args):
            found[id(node)] = node
    return found


def _unbroadcast(g: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Sum g over the axes along which an array of `shape` was repeated."""
    added = len(g.shape) - len(shape)
    repeated = tuple(i for i, size in enumerate((1,) * added + shape) if size == 1)
    return np.squeeze(np.sum(g, repeated, keepdims=True), tuple(range(added)))


def _padded(g: Tensor, above: int, below: int) -> Tensor:
    """g between rows of zeros."""
    return np.concatenate([np.zeros((above, *g.shape[1:])), g, np.zeros((below, *g.shape[1:]))])
