"""Export a controller as freestanding C99: PREFIX.h and PREFIX.c. See docs/c-interface.md.

The step itself is tinydpc/export/templates/step.c. This module fills in its constants
and the functions that it calls: five linear maps and the network, in either kernel.
"""

import re
from dataclasses import asdict, astuple, dataclass
from pathlib import Path
from string import Template

import numpy as np

from tinydpc.control.controller import GROWTH, Controller
from tinydpc.errors import InputError
from tinydpc.export import cost, fixed_mlp, kernel_compact, kernel_fast, twin
from tinydpc.export.fixed import Fixed, quantise
from tinydpc.files import write_together

TEMPLATES = Path(cost.__file__).with_name("templates")
KERNELS = {"fast": kernel_fast, "compact": kernel_compact}
BANNER = "/* Written by tinydpc export, which replaces this file when it runs again. */"
UNVERIFIED = "/* UNVERIFIED: this controller has not passed verification. Keep it off a plant. */"


@dataclass(frozen=True)
class Report(cost.Needs):
    """What was exported, beside what it needs."""

    hash: int
    kernel: str
    weights: str
    board: str
    period: float  # seconds
    seconds: float  # of a step, at the board's clock
    sampled_error: float  # share of the input range

    def __str__(self) -> str:
        time = f"or {1e3 * self.seconds:.3g} ms, {self.seconds / self.period:.1%} of the period"
        if self.board == "any":
            time = f"so the period needs a clock of {self.cycles / self.period:,.0f} Hz or more"
        lines = [
            f"Controller {self.hash:08x}: {self.kernel} kernel, weights in {self.weights}",
            f"Estimated for the {cost.BOARDS[self.board].title}, not measured:",
            f"  flash  {self.flash_bytes:,} B",
            f"  RAM    {self.ram_bytes:,} B and {self.stack_bytes:,} B of stack",
            f"  step   {self.cycles:,} cycles, {time}",
            f"Sampled error against floating point: {self.sampled_error:.3%} of the input range",
        ]
        return "\n".join(lines)


def export(
    controller: Controller,
    folder: Path,
    *,
    kernel: str = "auto",
    weights: str = "flash",
    board: str = "due",
    prefix: str = "dpc",
    unverified: bool = False,
) -> Report:
    """Write the controller to `folder`. "auto" takes the quickest kernel that fits the board.

    With `unverified`, the header says that the controller has not passed verification.
    Raises InputError for a wrong option, and JobError for a controller that does not fit.
    """
    kernels = ["auto", *cost.BOARDS.get(board, cost.BOARDS["any"]).kernels]
    for option, value, choices in (
        ("board", board, list(cost.BOARDS)),
        (f"kernel for the {board}", kernel, kernels),
        ("place for the weights", weights, ["flash", "ram"]),
    ):
        if value not in choices:
            raise InputError(f"{value!r} is not a {option}; choose from {', '.join(choices)}")
    if not re.fullmatch(r"[a-z][a-z0-9_]{0,18}", prefix):  # C99 tells 31 characters apart
        raise InputError(f"the prefix {prefix!r} must be one of a-z, then up to 18 of a-z, 0-9, _")
    fixed = quantise(controller)
    kernel, needs = cost.fit(fixed, cost.BOARDS[board], kernel, weights)
    error = twin.sampled_error(controller, fixed)
    banner = f"{BANNER}\n{UNVERIFIED}" if unverified else BANNER
    files = {
        f"{prefix}.h": header(controller, fixed, prefix).replace(BANNER, banner),
        f"{prefix}.c": source(fixed, kernel, weights, prefix),
    }
    _write(Path(folder), files)
    seconds = needs.cycles / cost.BOARDS[board].clock
    return Report(fixed.hash, kernel, weights, board, fixed.period, seconds, error, **asdict(needs))


def header(c: Controller, fixed: Fixed, prefix: str) -> str:
    """The text of PREFIX.h."""
    signals = []
    for letter, names, spans, exponents in (
        ("Y", c.outputs, c.y_range, fixed.sensors.exponent),
        ("U", c.inputs, c.u_range, fixed.actuators.exponent),
    ):
        for i, name in enumerate(names):
            # Only characters that cannot end a comment, splice a line or form a trigraph.
            label = re.sub(r"[^A-Za-z0-9 _.,()\[\]%+-]", "_", name)
            define = f"#define {prefix.upper()}_{letter}{i}"
            signals += [
                f"/* {letter.lower()}[{i}]: {label} */",
                f"{define}_LOW ({float(spans[i, 0])}f)",
                f"{define}_HIGH ({float(spans[i, 1])}f)",
                f"{define}_EXPONENT ({exponents[i, 0]})",
            ]
    return _fill(
        "api.h",
        prefix,
        ny=len(c.outputs),
        nu=len(c.inputs),
        preview=c.preview,
        period=fixed.period,
        period_us=round(fixed.period * 1e6),
        hash=f"0x{fixed.hash:08X}",
        signals="\n".join(signals),
        slots=sum(fixed.sizes.values()),
    )


def source(fixed: Fixed, kernel: str, weights: str, prefix: str) -> str:
    """The text of PREFIX.c."""
    network, table = fixed.network, kernel_compact.table
    functions = [KERNELS[kernel].map_function(*named) for named in fixed.maps.items()]
    tables = [table("int32_t", "edges", fixed.edges)] if fixed.edges.size else []
    if network:
        functions += _network(network, kernel)
        tables.append(table("int16_t", "feature_shifts", network.shifts))
        tables += [table("int16_t", "tanh_table", fixed_mlp.TANH_TABLE)] * network.smooth
    sensors, actuators = (
        "\n".join(f"    {{{', '.join(map(str, row))}}}," for row in np.hstack(astuple(channels)))
        for channels in (fixed.sensors, fixed.actuators)
    )
    slots = zip([*fixed.sizes, "nv"], np.cumsum([0, *fixed.sizes.values()]), strict=True)
    return _fill(
        "step.c",
        prefix,
        weights_in_ram=int(weights == "ram"),
        errors=fixed.errors,
        contexts=len(network.shifts) - fixed.errors if network else 0,
        network=int(network is not None),
        smooth=int(network is not None and network.smooth),
        guards=len(fixed.edges),
        growth=GROWTH,
        slots=", ".join(f"{name.upper()} = {first}" for name, first in slots),
        sensors=sensors,
        actuators=actuators,
        tables="\n".join(tables),
        kernel="\n\n".join([_fill(f"{kernel}.c", prefix).strip(), *functions]),
    )


def _network(network: fixed_mlp.Network, kernel: str) -> list[str]:
    """A function for each layer, and `network(x, n)`, which chains them."""
    layers = list(enumerate(network.layers))
    signals = ["x", *(f"h{i}" for i, _ in layers[:-1]), "n"]
    lines = [f"int16_t h{i}[{len(layer.bias)}];" for i, layer in layers[:-1]]
    lines += [f"layer{i}({signals[i]}, x + ERRORS, {signals[i + 1]});" for i, _ in layers]
    chain = kernel_compact.function("static void network(const int16_t *x, int32_t *n)", lines)
    return [*(KERNELS[kernel].layer_function(f"layer{i}", layer) for i, layer in layers), chain]


def _fill(template: str, prefix: str, **values: object) -> str:
    text = Template((TEMPLATES / template).read_text())
    return text.substitute(values, banner=BANNER, prefix=prefix, PREFIX=prefix.upper())


def _write(folder: Path, files: dict[str, str]) -> None:
    """Replace what an earlier export wrote, which the banner tells from the user's own files."""
    sources = [path for path in folder.glob("*.[ch]") if path.is_file()]
    earlier = [path for path in sources if path.read_bytes().startswith(BANNER.encode())]
    for path in (folder / name for name in files):
        if path.exists() and path not in earlier:
            raise InputError(f"{path} was not written by tinydpc; move it or use another prefix")
    write_together({folder / name: text for name, text in files.items()})
    for path in earlier:
        if path.name not in files:
            path.unlink()


if __name__ == "__main__":
    from tinydpc.cli import main_of

    main_of("export")
