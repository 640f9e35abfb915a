"""The `fast` kernel: straight-line C with the weights as constants. Same bits as `compact`.

templates/fast.c defines the macros written here, and explains Winograd's inner product.
"""

import numpy as np

from tinydpc.export.fixed import Map
from tinydpc.export.fixed_mlp import Integers, Layer

BLOCK = 8  # sums that a Cortex-M3 can hold in registers beside its operands
FEWEST_FOR_PAIRS = 3  # with fewer neurons, the sum of x0 x1 costs more than it saves


def map_function(name: str, linear: Map, result: str) -> str:
    """`unsigned name(v, out)`, leaving out the coefficients that are zero."""
    lines = ["unsigned status = 0;"]
    for i, row in enumerate(linear.coefficients):
        lines.append("int64_t sum = HALF;" if i == 0 else "sum = HALF;")
        lines += [f"TERM({row[j]}, {j});" for j in np.flatnonzero(row)]
        value = f"narrow(sum, {linear.limit[i, 0]}, &status) * {linear.gain[i, 0]}"
        lines.append(f"out[{i}] = ({result})({value});")
    if not linear.coefficients.any():
        lines.append("(void)v, (void)out;")
    signature = f"unsigned {name}(const int32_t *v, {result} *out)"
    return _function(signature, [*lines, "return status;"])


def layer_function(name: str, layer: Layer, hidden: bool) -> str:
    """`void name(in, out)`, a block of neurons at a time."""
    outputs, inputs = layer.weights.shape
    paired = inputs - inputs % 2 if outputs >= FEWEST_FOR_PAIRS else 0
    lines = ["uint32_t x0, x1, cross = 0;" if paired else "uint32_t x0;"]
    for block in np.array_split(np.arange(outputs), -(-outputs // BLOCK)):
        lines += ["", *_sums(layer, block, paired)]
        for i in block:
            if hidden:
                lines.append(f"SATURATE(sum{i}, {layer.shift[i, 0]});")
            lines.append(f"out[{i}] = {'activate' * hidden}((int32_t)sum{i});")
    result = "int16_t" if hidden else "int32_t"
    # `volatile` stops gcc from packing two results into one store, which is slower.
    return _function(f"void {name}(const int16_t *in, volatile {result} *out)", lines)


def _sums(layer: Layer, block: Integers, paired: int) -> list[str]:
    """Statements that leave weights x + bias in sum<i>, with the first `paired` inputs in pairs."""
    w = layer.weights
    bias = (layer.bias[:, 0] - (w[:, 0:paired:2] * w[:, 1:paired:2]).sum(axis=1)) % 2**32
    lines = [f"uint32_t sum{i} = {bias[i]}u;" for i in block]
    for j in range(0, paired, 2):
        lines.append(f"x0 = (uint32_t)in[{j}], x1 = (uint32_t)in[{j + 1}];")
        if block[0] == 0:
            lines.append("CROSS();")
        lines += [f"PAIR(sum{i}, {w[i, j]}, {w[i, j + 1]});" for i in block]
    for j in range(paired, w.shape[1]):
        lines.append(f"x0 = (uint32_t)in[{j}];")
        lines += [f"SINGLE(sum{i}, {w[i, j]});" for i in block]
    if paired:
        lines += [f"sum{i} -= cross;" for i in block]
    return lines


def _function(signature: str, lines: list[str]) -> str:
    body = "\n".join(f"    {line}".rstrip() for line in lines)
    return f"KERNEL {signature} {{\n{body}\n}}"
