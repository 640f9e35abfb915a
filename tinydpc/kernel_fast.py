"""The `fast` kernel: straight-line C with the weights as constants. Same bits as `compact`.

Layers use Winograd's inner product, which needs one multiplication for two weights:

    w0 x0 + w1 x1 = (x0 + w1) (x1 + w0) - x0 x1 - w0 w1

The sum of x0 x1 is the same for every neuron, and the sum of w0 w1 goes into the bias. The terms
may wrap around, but their total fits int32, so in uint32 the result is exact.
"""

import numpy as np

from tinydpc.fixed import Map
from tinydpc.fixed_mlp import Integers, Layer

BLOCK = 8  # sums that a Cortex-M3 can hold in registers beside its operands
FEWEST_FOR_PAIRS = 4  # with fewer neurons, the sum of x0 x1 costs more than it saves

PRELUDE = """\
/* The weights are part of the instructions, so to have them in RAM the code must run there. */
#if WEIGHTS_IN_RAM && defined(__GNUC__) && defined(__arm__)
#define KERNEL OUTLINE __attribute__((section(".ramfunc")))
#else
#define KERNEL OUTLINE
#endif

/* w0 x0 + w1 x1, plus x0 x1 + w0 w1: `cross` and the bias take those off again.
 * Unsigned, so that any wrap-around cancels. `volatile` keeps the loads, and so the sums, in order. */
#define PAIR(w0, w1) ((x0 + (uint32_t)(w1)) * (x1 + (uint32_t)(w0)))
#define SINGLE(w0) (x0 * (uint32_t)(w0))
#define TERM(coefficient, column) ((int64_t)(coefficient) * v[column])"""


def map_function(name: str, linear: Map, result: str) -> str:
    """`unsigned name(v, out)`, leaving out the coefficients that are zero."""
    lines = ["unsigned status = 0;"]
    for i, row in enumerate(linear.coefficients):
        lines.append("int64_t sum = HALF;" if i == 0 else "sum = HALF;")
        lines += [f"sum += TERM({row[j]}, {j});" for j in np.flatnonzero(row)]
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
    blocks = np.array_split(np.arange(outputs), -(-outputs // BLOCK))
    lines = ["uint32_t x0, x1, cross = 0;" if paired else "uint32_t x0;"]
    for j in range(0, paired, 2):
        lines.append(f"cross += (uint32_t)((int32_t)in[{j}] * in[{j + 1}]);")
    for block in blocks:
        lines += ["", *_sums(layer, block, paired)]
        for i in block:
            total = f"(int32_t)sum{i}"
            value = f"activate({total} >> {layer.shift[i, 0]})" if hidden else total
            lines.append(f"out[{i}] = {value};")
    result = "int16_t" if hidden else "int32_t"
    return _function(f"void {name}(const volatile int16_t *in, volatile {result} *out)", lines)


def _sums(layer: Layer, block: Integers, paired: int) -> list[str]:
    """Statements that leave weights x + bias in sum<i>, taking the first `paired` inputs in pairs."""
    w = layer.weights
    bias = (layer.bias[:, 0] - (w[:, 0:paired:2] * w[:, 1:paired:2]).sum(axis=1)) % 2**32
    lines = [f"uint32_t sum{i} = {bias[i]}u{' - cross' if paired else ''};" for i in block]
    for j in range(0, paired, 2):
        lines.append(f"x0 = (uint32_t)in[{j}], x1 = (uint32_t)in[{j + 1}];")
        lines += [f"sum{i} += PAIR({w[i, j]}, {w[i, j + 1]});" for i in block]
    for j in range(paired, w.shape[1]):
        lines.append(f"x0 = (uint32_t)in[{j}];")
        lines += [f"sum{i} += SINGLE({w[i, j]});" for i in block]
    return lines


def _function(signature: str, lines: list[str]) -> str:
    body = "\n".join(f"    {line}".rstrip() for line in lines)
    return f"KERNEL {signature} {{\n{body}\n}}"
