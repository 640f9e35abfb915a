"""The `compact` kernel: loops over tables. The one to audit, and the one for 8-bit parts."""

import textwrap

import numpy as np

from tinydpc.fixed import Map
from tinydpc.fixed_mlp import Integers, Layer

PRELUDE = ""

MAP = """\
{tables}

OUTLINE unsigned {name}(const int32_t *v, {result} *out) {{
    unsigned status = 0;
    for (int i = 0, term = 0; i < {rows}; i++) {{
        int64_t sum = HALF;
        for (int end = READ16({name}_ends[i]); term < end; term++)
            sum += (int64_t)READ32({name}_coefficients[term]) * v[READ16({name}_columns[term])];
        int32_t value = narrow(sum, READ32({name}_limits[i]), &status);
        out[i] = ({result})(value * READ32({name}_gains[i]));
    }}
    return status;
}}"""

LAYER = """\
{tables}

OUTLINE void {name}(const int16_t *in, {result} *out) {{
    const int16_t *weight = {name}_weights;
    for (int i = 0; i < {outputs}; i++) {{
        int32_t sum = READ32({name}_biases[i]);
        for (int j = 0; j < {inputs}; j++, weight++) sum += (int32_t)READ16(*weight) * in[j];
        out[i] = {value};
    }}
}}"""


def table(kind: str, name: str, values: Integers) -> str:
    """A C array of the values, row after row. C has no empty arrays, so those get one zero."""
    numbers = ", ".join(map(str, values.ravel())) or "0"
    body = textwrap.fill(numbers, 100, initial_indent="    ", subsequent_indent="    ")
    return f"TABLE({kind}) {name}[] = {{\n{body}\n}};"


def map_function(name: str, linear: Map, result: str) -> str:
    """`unsigned name(v, out)`. Only the coefficients that are not zero are stored."""
    rows, columns = np.nonzero(linear.coefficients)
    tables = [
        table("int32_t", f"{name}_coefficients", linear.coefficients[rows, columns]),
        table("int16_t", f"{name}_columns", columns),
        table("int16_t", f"{name}_ends", np.count_nonzero(linear.coefficients, axis=1).cumsum()),
        table("int32_t", f"{name}_limits", linear.limit),
        table("int32_t", f"{name}_gains", linear.gain),
    ]
    return MAP.format(tables="\n".join(tables), name=name, result=result, rows=len(linear.limit))


def layer_function(name: str, layer: Layer, hidden: bool) -> str:
    """`void name(in, out)`."""
    tables = [
        table("int16_t", f"{name}_weights", layer.weights),
        table("int32_t", f"{name}_biases", layer.bias),
    ]
    if hidden:
        tables.append(table("int16_t", f"{name}_shifts", layer.shift))
    return LAYER.format(
        tables="\n".join(tables),
        name=name,
        result="int16_t" if hidden else "int32_t",
        outputs=layer.weights.shape[0],
        inputs=layer.weights.shape[1],
        value=f"activate(sum >> READ16({name}_shifts[i]))" if hidden else "sum",
    )
