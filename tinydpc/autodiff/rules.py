"""Reverse-mode differentiation: one table of derivatives and one loop.

The rules are NumPy code run on nodes, so the backward pass is recorded on the same tape as the
forward pass. Applied to a closed-loop rollout, this is backpropagation through time.
"""

from bisect import bisect
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import chain, pairwise

import numpy as np

from tinydpc.autodiff.tape import Node, Operand, reshape, unsupported

# For y = op(a, b, ...) and g = dL/dy, the rule at position i gives dL/d(argument i).
# None stands for a derivative of zero.
RULES: dict[str, tuple[Callable[..., Operand] | None, ...]] = {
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
    **dict.fromkeys(["radians", "deg2rad"], (lambda g, y, a: np.radians(g),)),
    **dict.fromkeys(["degrees", "rad2deg"], (lambda g, y, a: np.degrees(g),)),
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
    "broadcast": (lambda g, y, a: np.sum(g, y.option, keepdims=True),),
    "transpose": (lambda g, y, a: g.T,),
    "reshape": (lambda g, y, a: reshape(g, a.shape),),
    **dict.fromkeys(["sign", "floor", "ceil", "rint", "stop"], (None,)),
}


def gradient(loss: Operand, wrt: Sequence[Operand]) -> list[Operand]:
    """dL/dw for each w in `wrt`: the chain rule (3), from the last node back to the first."""
    tape, path = loss.tape, dict.fromkeys(wrt)  # the nodes that move with `wrt`, in tape order
    for node in tape.values():
        if not node.boolean and not path.keys().isdisjoint(node.args):
            path[node] = None
    grads: dict[Node, Operand] = {loss: tape.lift(np.ones(loss.shape))}
    row_grads: dict[Node, dict[tuple[int, int], Node]] = defaultdict(dict)

    def accumulate(node: Node, g: Operand) -> None:
        grads[node] = grads[node] + g if node in grads else g

    for y in reversed(path):
        if y in row_grads:
            accumulate(y, _assemble(row_grads[y], y.shape))
        if y not in grads or not y.args:
            continue
        g = grads[y]
        if y.op == "rows":
            row_grads[y.args[0]][y.option] = g
        elif y.op == "concatenate":
            for part, (start, stop) in zip(y.args, pairwise(y.option), strict=True):
                accumulate(part, g[start:stop])
        else:
            for arg, rule in zip(y.args, RULES.get(y.op) or unsupported(y.op), strict=True):
                if rule and arg in path:
                    accumulate(arg, rule(g, y, *y.args))
    return [tape.lift(grads.get(w, np.zeros(w.shape))) for w in wrt]


def _assemble(slices: dict[tuple[int, int], Node], shape: tuple[int, ...]) -> Operand:
    """An array's gradient from those of its slices [start:stop]. Where they overlap, they add."""
    edges = sorted({0, shape[0], *chain(*slices)})
    blocks = {low: np.zeros((high - low, *shape[1:])) for low, high in pairwise(edges)}
    for (start, stop), g in slices.items():
        for low, high in pairwise(edges[bisect(edges, start) - 1 : bisect(edges, stop)]):
            blocks[low] = blocks[low] + g[low - start : high - start]
    return np.concatenate(list(blocks.values()))
