"""The `compact` kernel: tables for the loops in templates/compact.c, which gives their layout."""

import textwrap

import numpy as np
from numpy.typing import ArrayLike

from tinydpc.export.fixed import Map
from tinydpc.export.fixed_mlp import Integers, Layer


def table(kind: str, name: str, values: ArrayLike) -> str:
    """A C array of the values, row after row. C has no empty arrays, so those get one zero."""
    numbers = ", ".join(map(str, np.ravel(values))) or "0"
    body = textwrap.fill(numbers, 100, initial_indent="    ", subsequent_indent="    ")
    return f"TABLE({kind}) {name}[] = {{\n{body}\n}};"


def function(signature: str, lines: list[str], *tables: str) -> str:
    return "\n".join([*tables, f"{signature} {{", *(f"    {line}" for line in lines), "}"])


def map_function(name: str, m: Map) -> str:
    """`int name(v)`, which tells whether it clipped a row."""
    values = []
    for i, row in enumerate(m.coefficients):
        values += [m.offset[i, 0], m.shift[i, 0], len(runs := m.runs(i))]
        values += [value for run in runs for value in (run[0], len(run), *row[run])]
    call = f"return map({m.first}, {len(m.shift)}, {name}_table, v);"
    rows = table("int32_t", f"{name}_table", values)
    return function(f"INLINE int {name}(int32_t *v)", [call], rows)


def layer_function(name: str, layer: Layer) -> str:
    """`void name(in, context, out)`."""
    values = []
    for i, thresholds in enumerate(layer.thresholds):
        values += [layer.shift[i, 0], *_trimmed(layer.weights[i])]
        values += _trimmed(thresholds) if thresholds.size else []
    return function(
        f"INLINE void {name}(const int16_t *in, const int16_t *context, void *out)",
        [f"layer({len(layer.bias)}, {name}_biases, {name}_table, in, context, out);"],
        table("int32_t", f"{name}_biases", layer.bias),
        table("int16_t", f"{name}_table", values),
    )


def _trimmed(weights: Integers) -> list[int]:
    """Where the weights start and how many they are without zeros at either end, then those."""
    return [int((weights != 0).argmax()), len(kept := np.trim_zeros(weights)), *kept]
