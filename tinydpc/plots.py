"""PNG plots. Without matplotlib each function does nothing."""

import importlib.util
import io
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from pathlib import Path
from typing import Any, Concatenate, ParamSpec

import numpy as np

from tinydpc.arrays import Array
from tinydpc.files import write_atomically
from tinydpc.logs.runs import Run
from tinydpc.problem import Problem
from tinydpc.verify.verdict import Verdict

P = ParamSpec("P")
MAX_POINTS = 20_000  # along a curve; more are thinned out


def plot(draw: Callable[Concatenate[Any, P], None]) -> Callable[Concatenate[Path, str, P], None]:
    """Turn draw(figure, ...) into save(path, title, ...)."""

    @wraps(draw)
    def save(path: Path, title: str, /, *args: P.args, **options: P.kwargs) -> None:
        if not importlib.util.find_spec("matplotlib"):
            return
        from matplotlib.figure import Figure

        figure, png = Figure(figsize=(10, 6)), io.BytesIO()
        figure.subplots_adjust(left=0.08, right=0.98, top=0.88, bottom=0.09, wspace=0.25)
        figure.suptitle(title, parse_math=False, wrap=True)
        draw(figure, *args, **options)
        for axes in figure.axes:
            axes.grid(alpha=0.3)
        figure.savefig(png, format="png", dpi=100)
        write_atomically(path, png.getvalue())

    return save


def _curve(
    axes: Any, period: float, values: Array, *style: str, began: float = 0.0, **options: Any
) -> None:
    stride = len(values) // MAX_POINTS + 1
    axes.plot(
        began + period * np.arange(len(values))[::stride], values[::stride], *style, lw=1, **options
    )


@plot
def fit(figure: Any, problem: Problem, measured: Array, simulated: Mapping[str, Array]) -> None:
    panels = figure.subplots(len(problem.outputs), sharex=True, squeeze=False)[:, 0]
    for i, (axes, name) in enumerate(zip(panels, problem.outputs, strict=True)):
        _curve(axes, problem.period, measured[:, i], "k", label="measured")
        for label, y in simulated.items():
            _curve(axes, problem.period, y[:, i], label=label)
        axes.set_ylabel(name)
    panels[0].legend(loc="upper right")
    panels[-1].set_xlabel("time, s")


@plot
def training(figure: Any, history: Sequence[Sequence[float]]) -> None:
    axes, (step, trained, held_out) = figure.subplots(), np.array(history).T
    axes.semilogy(step, trained, label="training")
    axes.semilogy(step, held_out, "o-", label="validation")
    axes.set(xlabel="step", ylabel="loss")
    axes.legend()


def _signals(figure: Any, problem: Problem, named: Mapping[str, Run], began: float = 0.0) -> None:
    """Outputs with their references, then limited states and inputs, with limits dashed."""
    shown = {y.state for y in problem.outputs.values()}
    limits = {name: state.limits for name, state in problem.states.items()}
    signals = [
        (name, "y", i, limits.get(y.state or "", ()))
        for i, (name, y) in enumerate(problem.outputs.items())
    ]
    signals += [
        (name, "x", i, span)
        for i, (name, span) in enumerate(limits.items())
        if name not in shown and np.isfinite(span).any()
    ]
    signals += [(name, "u", i, u.limits) for i, (name, u) in enumerate(problem.inputs.items())]
    panels = figure.subplots(len(signals), sharex=True)
    for i, reference in zip(problem.tracked, next(iter(named.values())).r.T, strict=True):
        _curve(panels[i], problem.period, reference, "k", began=began, label="reference")
    for axes, (name, kind, i, span) in zip(panels, signals, strict=True):
        for label, run in named.items():
            _curve(axes, problem.period, getattr(run, kind)[:, i], began=began, label=label)
        for limit in filter(np.isfinite, span):
            axes.axhline(limit, color="k", ls="--", lw=0.8)
        axes.set_ylabel(name)
    panels[0].legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=5, frameon=False)
    panels[-1].set_xlabel("time, s")


runs = plot(_signals)


@plot
def verdict(figure: Any, problem: Problem, found: Verdict) -> None:
    """The worst run, beside the poles and the margins."""
    left, right = figure.subfigures(1, 2, width_ratios=[2, 1])
    _signals(left, problem, {"worst run": found.worst.run}, found.worst.began)
    poles, gains, delays = right.subplots(3)
    circle = np.exp(2j * np.pi * np.linspace(0, 1, 200))
    poles.plot(circle.real, circle.imag, "k--", lw=0.8)
    poles.plot(*found.poles.T, "x", ms=4)
    poles.set(ylabel="closed-loop poles", aspect="equal")
    gains.plot(found.margins.setpoints[0], found.margins.gain, "o")
    gains.set(ylabel="gain margin", ylim=(0, None))
    delays.plot(found.margins.setpoints[0], found.margins.delay, "o")
    delays.set(xlabel="setpoint", ylabel="delay margin, samples", ylim=(0, None))
    figure.subplots_adjust(left=0.16)
