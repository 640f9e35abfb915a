"""The `compact` kernel: loops over tables. The one to audit, and the one for 8-bit parts."""

import textwrap

import numpy as np

from tinydpc.export.fixed import Map
from tinydpc.export.fixed_mlp import Integers, Layer

MAP = """\
{tables}

static unsigned {name}(const int32_t *v, {result} *out) {{
    unsigned status = 0;
    for (int i = 0, first = 0; i < {rows}; i++) {{
        int terms = READ16({name}_terms[i]);
        int64_t sum = row(&{name}_coefficients[first], &{name}_columns[first], terms, v);
        first += terms;
        int32_t value = narrow(sum, READ32({name}_limits[i]), &status);
        out[i] = ({result})(value * READ32({name}_gains[i]));
    }}
    return status;
}}"""

LAYER = """\
{tables}

static void {name}(const int16_t *in, {result} *out) {{
    for (int i = 0; i < {outputs}; i++) {{
        const int16_t *weights = &{name}_weights[i * {inputs}];
        int32_t sum = neuron(READ32({name}_biases[i]), weights, in, {inputs});
        out[i] = {value};
    }}
}}"""


def table(kind: str, name: str, values: Integers) -> str:
    """A C array of the values, row after row. C has no empty arrays, so those get one zero."""
    numbers = ", ".join(map(str, values.ravel())) or "0"
    body = textwrap.fill(numbers, 100, initial_indent="    ", subsequent_indent="    ")
    return f"TABLE({kind}) {name}[] = {{\n{body}\n}};"


def map_function(name: str, linear: Map, result: str) -> str:
    """`unsigned name(v, out)`."""
    rows, columns = np.nonzero(linear.coefficients)
    tables = [
        table("int32_t", f"{name}_coefficients", linear.coefficients[rows, columns]),
        table("int16_t", f"{name}_columns", columns),
        table("int16_t", f"{name}_terms", np.count_nonzero(linear.coefficients, axis=1)),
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
        value=f"activate(saturate(sum >> READ16({name}_shifts[i])))" if hidden else "sum",
    )
