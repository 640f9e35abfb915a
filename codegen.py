"""Export a controller as freestanding C99: PREFIX.h and PREFIX.c. See docs/c-interface.md.

The step itself is written out in tinydpc/templates/step.c. This module fills in its constants
and the functions that it calls: four linear maps and the network, in either kernel.
"""

import re
from dataclasses import astuple, dataclass
from pathlib import Path
from string import Template

import numpy as np

from tinydpc import cost, fixed_mlp, kernel_compact, kernel_fast, twin
from tinydpc.controller import Controller
from tinydpc.errors import InputError, JobError
from tinydpc.files import write_atomically
from tinydpc.fixed import Actuators, Fixed, Sensors, quantise

TEMPLATES = Path(cost.__file__).with_name("templates")
KERNELS = {"fast": kernel_fast, "compact": kernel_compact}
BANNER = "/* Written by tinydpc export, which replaces this file when it runs again. */"


@dataclass(frozen=True)
class Report:
    hash: int
    kernel: str
    flash_bytes: int
    ram_bytes: int
    stack_bytes: int
    cycles: int
    seconds: float
    sampled_error: float


def export(
    controller: Controller,
    folder: Path,
    *,
    kernel: str = "auto",
    weights: str = "flash",
    board: str = "due",
    prefix: str = "dpc",
) -> Report:
    fixed = quantise(controller)
    kernel = cost.BOARDS[board].kernels[0] if kernel == "auto" else kernel
    files = {
        f"{prefix}.h": header(controller, fixed, prefix),
        f"{prefix}.c": source(fixed, kernel, weights, prefix),
    }
    for name, text in files.items():
        write_atomically(Path(folder) / name, text)
    flash, ram, stack, cycles = cost.estimate(fixed, board, kernel, weights)
    error = twin.sampled_error(controller, fixed)
    return Report(fixed.hash, kernel, flash, ram, stack, cycles, cycles / 84e6, error)


def header(c: Controller, fixed: Fixed, prefix: str) -> str:
    """The text of PREFIX.h."""
    ns, ny, nu = fixed.sizes
    signals = []
    for letter, names, spans, exponents in (
        ("Y", c.outputs, c.y_range, fixed.sensors.exponent),
        ("U", c.inputs, c.u_range, fixed.actuators.exponent),
    ):
        for i, (name, (low, high)) in enumerate(zip(names, spans, strict=True)):
            # Only characters that cannot end a comment, splice a line or form a trigraph.
            label = re.sub(r"[^A-Za-z0-9 _.,()\[\]%+-]", "_", name)
            macro = f"{prefix.upper()}_{letter}{i}_EXPONENT ({exponents[i, 0]})"
            signals.append(f"#define {macro} /* {label}: {low:g} to {high:g} */")
    return _fill(
        "api.h",
        prefix=prefix,
        PREFIX=prefix.upper(),
        ny=ny,
        nu=nu,
        preview=fixed.preview,
        period_us=fixed.period_us,
        hash=f"0x{fixed.hash:08X}",
        signals="\n".join(signals),
        state_size=max(ns, 1),
    )


def source(fixed: Fixed, kernel: str, weights: str, prefix: str) -> str:
    """The text of PREFIX.c."""
    emit = KERNELS[kernel]
    parts = [emit.PRELUDE]
    for name, linear in (
        ("start", fixed.start),
        ("demand", fixed.demand),
        ("update", fixed.update),
    ):
        parts.append(emit.map_function(name, linear, "int32_t"))
    call = ""
    if fixed.network:
        parts.append(emit.map_function("features", fixed.features, "int16_t"))
        parts += _network(fixed, fixed.network, kernel)
        call = NETWORK_CALL.format(nz=len(fixed.features.limit))
    return _fill(
        "step.c",
        prefix=prefix,
        PREFIX=prefix.upper(),
        weights_in_ram=int(weights == "ram"),
        ns=fixed.sizes[0],
        sensors=_initialisers(fixed.sensors),
        actuators=_initialisers(fixed.actuators),
        kernel="\n\n".join(parts).strip(),
        network_call=call,
    )


NETWORK_CALL = """
    int16_t z[{nz}];
    status |= features(v, z);
    network(z, &v[N]);"""


def _network(fixed: Fixed, network: fixed_mlp.Network, kernel: str) -> list[str]:
    """The activation, a function for each layer, and `network(z, n)`, which chains them."""
    *hidden, _ = network.layers
    parts = []
    if hidden and network.smooth:
        table = kernel_compact.table("int16_t", "tanh_table", fixed_mlp.TANH_TABLE)
        parts.append(_fill("tanh.c", table=table).strip())
    elif hidden:
        parts.append(_fill("rectifier.c").strip())
    names = [f"layer{i}" for i in range(len(network.layers))]
    for i, layer in enumerate(network.layers):
        parts.append(KERNELS[kernel].layer_function(names[i], layer, i < len(hidden)))

    buffers = [f"h{i}" for i in range(len(hidden))]
    lines = [f"int16_t h{i}[{len(layer.bias)}];" for i, layer in enumerate(hidden)]
    lines += map("{}({}, {});".format, names, ["z", *buffers], [*buffers, "n"])
    if fixed.context is not None:
        kept, layer = fixed.context_layer()
        names[0] = "layer0_context"
        parts.append(KERNELS[kernel].layer_function(names[0], layer, bool(hidden)))
        lines += [
            "/* The same at the target, where only these features are not zero. */",
            f"const int16_t context[] = {{{', '.join(f'z[{j}]' for j in kept)}}};",
            "int32_t at_target[NU];",
            *map("{}({}, {});".format, names, ["context", *buffers], [*buffers, "at_target"]),
            "for (int i = 0; i < NU; i++) n[i] -= at_target[i];",
        ]
    body = "\n    ".join(lines)
    return [*parts, f"static void network(const int16_t *z, int32_t *n) {{\n    {body}\n}}"]


def _initialisers(channels: Sensors | Actuators) -> str:
    """One C struct a channel, with the fields in the order of the dataclass."""
    rows = np.hstack(astuple(channels))
    return "\n".join(f"    {{{', '.join(map(str, row))}}}," for row in rows)


def _fill(template: str, **values: object) -> str:
    return Template((TEMPLATES / template).read_text()).substitute(values, banner=BANNER)
