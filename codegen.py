"""Export a controller as freestanding C99: PREFIX.h and PREFIX.c. See docs/c-interface.md.

The step itself is tinydpc/export/templates/step.c. This module fills in its constants
and the functions that it calls: four linear maps and the network, in either kernel.
"""

import re
from collections.abc import Collection
from dataclasses import asdict, astuple, dataclass
from pathlib import Path
from string import Template

import numpy as np

from tinydpc.control.controller import Controller
from tinydpc.errors import InputError, JobError
from tinydpc.export import cost, fixed_mlp, kernel_compact, kernel_fast, twin
from tinydpc.export.fixed import Actuators, Fixed, Sensors, quantise
from tinydpc.files import write_together

TEMPLATES = Path(cost.__file__).with_name("templates")
KERNELS = {"fast": kernel_fast, "compact": kernel_compact}
BANNER = "/* Written by tinydpc export, which replaces this file when it runs again. */"
UNVERIFIED = "/* UNVERIFIED: this controller has not passed verification. Keep it off a plant. */"
ERROR_TARGET = 0.002  # of the input range


@dataclass(frozen=True)
class Report:
    """What was exported. Sizes and times are estimates from tinydpc/export/cost.py."""

    hash: int
    kernel: str
    weights: str
    board: str
    period: float  # seconds
    flash_bytes: int
    ram_bytes: int  # one state and any weights; the stack comes on top
    stack_bytes: int
    cycles: int
    seconds: float
    sampled_error: float  # share of the input range

    def __str__(self) -> str:
        board = cost.BOARDS[self.board]
        lines = [
            f"Controller {self.hash:08x}: {self.kernel} kernel, weights in {self.weights}",
            f"Estimated for the {board.title}, not measured:",
            f"  flash  {self.flash_bytes:,} B of {board.flash_bytes:,}",
            f"  RAM    {self.ram_bytes:,} B and {self.stack_bytes:,} B of stack, "
            f"of {board.ram_bytes:,}",
            f"  step   {self.cycles:,} cycles or {1e3 * self.seconds:.3g} ms, "
            f"{self.seconds / self.period:.1%} of the period",
            f"Sampled error against floating point: {self.sampled_error:.3%} of the input range",
        ]
        if self.sampled_error > ERROR_TARGET:
            lines.append(f"  That is above {ERROR_TARGET:.1%}; smaller weights would round better.")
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
    _check_choice("board", board, cost.BOARDS)
    _check_choice(f"kernel for the {board}", kernel, ["auto", *cost.BOARDS[board].kernels])
    _check_choice("place for the weights", weights, ["flash", "ram"])
    if not re.fullmatch(r"[a-z][a-z0-9_]{0,18}", prefix):  # C99 tells 31 characters apart
        raise InputError(
            f"the prefix {prefix!r} must be a lower-case letter, then up to 18 of a-z, 0-9 and _"
        )
    fixed = quantise(controller)
    kernel, needs = _fit(fixed, cost.BOARDS[board], kernel, weights)
    error = twin.sampled_error(controller, fixed)
    banner = f"{BANNER}\n{UNVERIFIED}" if unverified else BANNER
    files = {
        f"{prefix}.h": header(controller, fixed, prefix).replace(BANNER, banner),
        f"{prefix}.c": source(fixed, kernel, weights, prefix),
    }
    _write(Path(folder), files)
    return Report(
        hash=fixed.hash,
        kernel=kernel,
        weights=weights,
        board=board,
        period=controller.period,
        seconds=needs.cycles / cost.BOARDS[board].clock,
        sampled_error=error,
        **asdict(needs),
    )


def header(c: Controller, fixed: Fixed, prefix: str) -> str:
    """The text of PREFIX.h."""
    ns, ny, nu = fixed.sizes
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
        prefix=prefix,
        PREFIX=prefix.upper(),
        ny=ny,
        nu=nu,
        preview=fixed.preview,
        period_us=fixed.period_us,
        hash=f"0x{fixed.hash:08X}",
        signals="\n".join(signals),
        state_size=max(ns, 1),  # C has no empty arrays
    )


def source(fixed: Fixed, kernel: str, weights: str, prefix: str) -> str:
    """The text of PREFIX.c."""
    map_function = KERNELS[kernel].map_function
    parts = [
        _fill(f"{kernel}.c"),
        map_function("start", fixed.start, "int32_t"),
        map_function("demand", fixed.demand, "int32_t"),
        map_function("update", fixed.update, "int32_t"),
    ]
    if fixed.network:
        parts.append(map_function("features", fixed.features, "int16_t"))
        parts += _network(fixed, fixed.network, kernel)
    return _fill(
        "step.c",
        prefix=prefix,
        PREFIX=prefix.upper(),
        weights_in_ram=int(weights == "ram"),
        ns=fixed.sizes[0],
        nz=len(fixed.features.limit),
        sensors=_initialisers(fixed.sensors),
        actuators=_initialisers(fixed.actuators),
        kernel="\n\n".join(part.strip() for part in parts),
    )


def _network(fixed: Fixed, network: fixed_mlp.Network, kernel: str) -> list[str]:
    """The activation, a function for each layer, and `network(z, n)`, which chains them."""
    layer_function = KERNELS[kernel].layer_function
    *hidden, _ = network.layers
    names = [f"layer{i}" for i in range(len(network.layers))]
    buffers = [f"h{i}" for i in range(len(hidden))]
    parts = []
    if hidden:
        table = kernel_compact.table("int16_t", "tanh_table", fixed_mlp.TANH_TABLE)
        parts.append(_fill("tanh.c" if network.smooth else "rectifier.c", table=table))
    for i, layer in enumerate(network.layers):
        parts.append(layer_function(names[i], layer, hidden=i < len(hidden)))

    def chain(first: str, features: str, result: str) -> list[str]:
        calls = zip([first, *names[1:]], [features, *buffers], [*buffers, result], strict=True)
        return [f"{name}({before}, {after});" for name, before, after in calls]

    lines = [f"int16_t h{i}[{len(layer.bias)}];" for i, layer in enumerate(hidden)]
    lines += chain("layer0", "z", "n")
    if fixed.context is not None:
        kept, layer = fixed.context_layer()
        parts.append(layer_function("layer0_context", layer, hidden=bool(hidden)))
        lines += [
            "/* The same at the target, where all features but these are zero. */",
            f"const int16_t context[] = {{{', '.join(f'z[{j}]' for j in kept)}}};",
            "int32_t at_target[NU];",
            *chain("layer0_context", "context", "at_target"),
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


def _check_choice(option: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise InputError(f"{value!r} is not a {option}; choose from {', '.join(choices)}")


def _fit(fixed: Fixed, board: cost.Board, kernel: str, weights: str) -> tuple[str, cost.Needs]:
    """The first kernel on offer that fits the board, and what it needs."""
    reasons = []
    for candidate in board.kernels if kernel == "auto" else [kernel]:
        needs = cost.estimate(fixed, board.kernels[candidate], weights)
        lacking = cost.shortfalls(needs, board, fixed.period_us / 1e6)
        if not lacking:
            return candidate, needs
        reasons.append(f"the {candidate} kernel needs about {' and '.join(lacking)}")
    raise JobError(
        f"the controller does not fit the {board.title}: {'; '.join(reasons)}. "
        "Try a smaller network, a shorter preview, a longer period or another board."
    )


def _write(folder: Path, files: dict[str, str]) -> None:
    """Replace what an earlier export wrote, which the banner tells from the user's own files."""
    earlier = [
        path
        for path in folder.glob("*.[ch]")
        if path.is_file() and path.read_bytes().startswith(BANNER.encode())
    ]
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
