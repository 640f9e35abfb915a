"""The `fast` kernel: straight-line C, whose macros templates/fast.c defines and explains."""

import numpy as np

from tinydpc.export.fixed import Map
from tinydpc.export.fixed_mlp import CONTEXT_ONE, Integers, Layer
from tinydpc.export.kernel_compact import function, table

BLOCK = 8  # sums that a Cortex-M3 can hold in registers beside its operands
FEWEST_FOR_PAIRS = 3  # with fewer neurons, the sum of x0 x1 costs more than it saves
LONGEST_RUN = 16  # more terms in a row, as a long queue has, go to a loop over a table


def map_function(name: str, m: Map) -> str:
    """`int name(v)`, which tells whether it clipped a row."""
    lines, tables = ["uint32_t clipped = 0;", "int64_t sum;"], []
    for i, row in enumerate(m.coefficients):
        short = [j for run in m.runs(i) if len(run) <= LONGEST_RUN for j in run]
        lines.append(f"FIRST({row[short[0]]}, {short[0]});" if short else "sum = 0;")
        lines += [f"TERM({row[j]}, {j});" for j in short[1:]]
        for run in (run for run in m.runs(i) if len(run) > LONGEST_RUN):
            tables.append(table("int32_t", label := f"{name}_{i}_{run[0]}", row[run]))
            lines.append(f"sum = dot(sum, {label}, &v[{run[0]}], {len(run)});")
        lines.append(f"STORE({m.first + i}, {m.offset[i, 0]}, {m.shift[i, 0]});")
    lines = [*lines, "return clipped != 0;"] if len(m.shift) else ["(void)v;", "return 0;"]
    return function(f"KERNEL int {name}(int32_t *v)", lines, *tables)


def layer_function(name: str, layer: Layer) -> str:
    """`void name(in, context, out)`, a block of neurons at a time."""
    outputs, hidden, crossed = len(layer.bias), bool(layer.shift.any()), np.flatnonzero([])
    lines = ["uint32_t cross = 0;", "(void)in, (void)context, (void)cross;"]
    for block in np.array_split(np.arange(outputs), -(-outputs // BLOCK)):
        read = np.flatnonzero(layer.weights[block].any(axis=0))
        paired = read[: len(read) // 2 * 2 * (outputs >= FEWEST_FOR_PAIRS)]
        lines += _sums(layer, block, read, paired, not np.array_equal(paired, crossed))
        crossed = paired
        for i in block:
            lines += [f"SATURATE(sum{i}, sum{i}, {layer.shift[i, 0]}, 16);"] * hidden
            lines.append(f"out[{i}] = {'activate' * hidden}((int32_t)sum{i});")
    # `volatile` stops gcc from packing two results into one store, which is slower.
    out = f"volatile {'int16_t' if hidden else 'int32_t'} *out"
    return function(f"KERNEL void {name}(const int16_t *in, const int16_t *context, {out})", lines)


def _sums(layer: Layer, block: Integers, read: Integers, paired: Integers, new: bool) -> list[str]:
    """Statements that leave neuron i's sum in sum<i>. `cross` is kept unless the pairs are new."""
    w, pairs, lines = layer.weights, paired.reshape(-1, 2), ["cross = 0;"] * new
    bias = (layer.bias[:, 0] - w[:, pairs].prod(axis=2).sum(axis=1)) % 2**32
    for i, t in zip(block, layer.thresholds[block], strict=True):
        lines.append(f"uint32_t sum{i} = {t[-1:].sum() * CONTEXT_ONE % 2**32}u;")  # c ends in 1
        lines += [f"SINGLE(sum{i}, context[{j}], {t[j]});" for j in np.flatnonzero(t[:-1])]
        lines.append(f"sum{i} = AT_MOST_ZERO(sum{i}) + {bias[i]}u;")
    for j, k in pairs:
        terms = ["CROSS();"] * new + [f"PAIR(sum{i}, {w[i, j]}, {w[i, k]});" for i in block]
        lines += [f"{{ uint32_t x0 = (uint32_t)in[{j}], x1 = (uint32_t)in[{k}];", *terms, "}"]
    lines += [f"SINGLE(sum{i}, in[{j}], {w[i, j]});" for j in read[len(paired) :] for i in block]
    return lines + [f"sum{i} -= cross;" for i in block if len(paired)]
