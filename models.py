"""Plants: an ODE, a linear model, or either with learned terms; RK4; linearisation.

Signals are (feature, batch). A parameter is a number, or one value for each column of the batch.
A disturbance is read as a parameter is, and `Model.parameters` holds the middle of its range.
`Model`'s methods run unchanged on arrays and on the autodiff tape.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import expm

from tinydpc import newton
from tinydpc.arrays import Array, Scale, Tensor, from_unit, to_unit
from tinydpc.autodiff import mlp
from tinydpc.autodiff.replay import Program
from tinydpc.autodiff.tape import stop_gradient
from tinydpc.errors import InputError
from tinydpc.newton import Affine
from tinydpc.problem import Problem, userplant
from tinydpc.problem.settings import Network, State

Values = Mapping[str, Tensor]  # parameters by name; a learned term has NAME.line, NAME.w0, ...


def rk4(f: Callable[[Tensor], Tensor], x: Tensor, h: Scale) -> Tensor:
    """One classical Runge-Kutta step of length h for x' = f(x)."""
    k1 = f(x)
    k2 = f(x + h / 2 * k1)
    k3 = f(x + h / 2 * k2)
    k4 = f(x + h * k3)
    return cast(Tensor, x + h / 6 * (k1 + k4) + h / 3 * (k2 + k3))


def zero_order_hold(a: Array, b: Array, period: float) -> tuple[Array, Array]:
    """(A, B) of x[k+1] = A x[k] + B u[k] for x' = a x + b u with u held over each period."""
    nx, nu = b.shape
    both = expm(np.block([[a, b], [np.zeros((nu, nx + nu))]]) * period)
    return both[:nx, :nx], both[:nx, nx:]


@dataclass(frozen=True)
class Model:
    """x' = dynamics(x, u, p), or x[k+1] = dynamics(x[k], u[k], p) if discrete; y = output(x, p)."""

    problem: Problem
    parameters: dict[str, Array]
    dynamics: Callable[[Tensor, Tensor, Values], Tensor]
    output: Callable[[Tensor, Values], Tensor]
    discrete: bool
    substeps: int = 1
    actuator: Callable[[Tensor], Tensor] | None = None
    cost: Callable[[Tensor, Tensor, Tensor, Values], Tensor] | None = None
    dead_time: dict[str, float] = field(default_factory=dict)  # seconds, by input
    errors: dict[str, float] = field(default_factory=dict)  # the parameters' standard errors

    @property
    def delays(self) -> Array:
        """Each input's dead time in samples, (nu,). `step` takes the input after it."""
        seconds = [self.dead_time.get(name, 0.0) for name in self.problem.inputs]
        return np.array([round(each / self.problem.period, 6) for each in seconds])

    def actuate(self, u: Tensor) -> Tensor:
        """A command as the driver applies it, such as in 8 bits. Gradients pass through."""
        return u + stop_gradient(self.actuator(u) - u) if self.actuator else u

    def step(self, x: Tensor, u: Tensor, p: Values, seconds: Scale | None = None) -> Tensor:
        """The state one period (or `seconds`) later, with u held, before `bound` is applied."""
        if self.discrete:
            return self.dynamics(x, u, p)
        h = (self.problem.period if seconds is None else seconds) / self.substeps
        for _ in range(self.substeps):
            x = rk4(lambda x: self.dynamics(x, u, p), x, h)
        return x

    @property
    def bounds(self) -> Array:
        return np.array([state.bounds for state in self.problem.states.values()])

    def bound(self, x: Tensor) -> Tensor:
        """x within its end stops."""
        bounds = self.bounds
        return np.clip(x, bounds[:, :1], bounds[:, 1:]) if np.isfinite(bounds).any() else x

    def guess(self) -> Array:
        """A plausible state, (nx, 1), from what the problem file says of each one."""
        setpoints = {y.state: y.setpoints for y in self.problem.outputs.values()}
        rows = []
        for name, state in self.problem.states.items():
            span = setpoints.get(name) or state.range
            rows.append([np.mean(span) if span else np.clip(state.start or 0.0, *state.bounds)])
        return np.array(rows)

    def equilibrium(
        self, r: Array, p: Values, x: Array, u: Array
    ) -> tuple[Array, Array, NDArray[np.bool_]]:
        """The (x, u), near the given ones, that hold the tracked outputs at r; and which exist."""
        nx = len(x)

        def residual(z: Array) -> Array:
            x, u = z[:nx], z[nx:]
            drift = self.dynamics(x, u, p) - (x if self.discrete else 0.0)
            return np.concatenate([drift, self.output(x, p)[self.problem.tracked] - r])

        z, unit = np.concatenate([x, u]), self.problem.magnitudes
        z, found = newton.solve(residual, np.broadcast_to(z, (len(z), r.shape[1])), unit)
        limits = np.concatenate([self.bounds, self.problem.input_limits]) + 1e-9 * unit * [-1, 1]
        allowed = np.all((limits[:, :1] <= z) & (z <= limits[:, 1:]), axis=0)
        return z[:nx], z[nx:], found & allowed

    def operating_point(self, r: Array) -> tuple[Array, Array]:
        """An equilibrium (x, u) at the setpoint r, (tracked, 1), found with no better guess."""
        rng, tries = np.random.default_rng(0), 64
        spread = np.linspace(0, 1, tries) * rng.normal(size=(len(self.guess()), tries))
        x = self.bound(self.guess() + spread * np.maximum(np.abs(self.guess()), 1e-3 + spread**2))
        limits = self.problem.input_limits
        u = from_unit(np.linspace(0, 1, tries) * rng.uniform(-1, 1, (len(limits), tries)), limits)
        x, u, found = self.equilibrium(np.repeat(r, tries, axis=1), self.parameters, x, u)
        if not found.any():
            raise InputError(unreachable(self.problem, r[:, 0]))
        return x[:, [found.argmax()]], u[:, [found.argmax()]]

    def linearise(self, x: Array, u: Array, delta: Array | None = None) -> tuple[Array, ...]:
        """(A, B, C) at the period, for deviations from (x, u): equation (6).

        With `delta`, (nx + nu, 1), the slopes are secants over that distance either way.
        """
        nx, p = len(x), self.parameters

        def both(z: Array) -> Array:
            return np.concatenate([self.dynamics(z[:nx], z[nx:], p), self.output(z[:nx], p)])

        slopes = newton.jacobian(both, np.concatenate([x, u]), delta, self.problem.magnitudes)[0]
        a, b, c = slopes[:nx, :nx], slopes[:nx, nx:], slopes[nx:, :nx]
        return (a, b, c) if self.discrete else (*zero_order_hold(a, b, self.problem.period), c)

    def affine(self, x: Array, u: Array) -> Affine:
        """The step linearised at (x, u), to first order in the parameters and disturbances."""

        def matrix(p: dict[str, Array]) -> Array:
            abc = replace(self, parameters=p).linearise(x, u)
            return Affine.about(abc, x, u, self.step(x, u, p), self.output(x, p))

        return Affine.expand(matrix, self.parameters, self.problem.guesses)


def unreachable(problem: Problem, r: Array) -> str:
    names = [name for name, y in problem.outputs.items() if y.setpoints]
    setpoint = ", ".join(f"{name} = {value:g}" for name, value in zip(names, r, strict=True))
    return (
        f"the setpoint {setpoint} is unreachable: the model has no equilibrium there with its "
        "inputs within their limits; narrow `setpoints`, or check the limits and their units"
    )


def build(problem: Problem, parameters: Mapping[str, Any] | None = None, seed: int = 0) -> Model:
    """The problem's plant as it is written, with its guesses where no `parameters` are given."""
    values, rng = problem.guesses, np.random.default_rng(seed)
    for name, net in problem.networks.items():
        layers = mlp.initialise([len(net.inputs), *net.hidden, len(net.outputs)], rng)
        layers[-1] = (0.1 * layers[-1][0], layers[-1][1])
        # A term of one argument starts as the straight line that rises across its two ranges.
        line = np.full((len(net.outputs), len(net.inputs)), float(len(net.inputs) == 1))
        values |= mlp.named(layers, f"{name}.") | {f"{name}.line": line}
    values |= {name: np.array(value, float) for name, value in (parameters or {}).items()}
    if linear := problem.linear:
        a, b, c = map(np.array, (linear.a, linear.b, linear.c))
        x0, u0 = np.resize(linear.x0, (len(a), 1)), np.resize(linear.u0, (b.shape[1], 1))
        plant = Affine(Affine.about((a, b, c), x0, u0, x0 * problem.discrete, c @ x0))
        model = Model(problem, values, plant.dynamics, plant.output, problem.discrete)
    elif problem.plant:
        model = _from_file(problem, values)
    else:
        raise InputError("the problem has no equations, so identify needs a log: give --data")
    dead_time = {name: entry.dead_time.value for name, entry in problem.inputs.items()}
    return replace(model, substeps=problem.substeps or substeps(model), dead_time=dead_time)


def restore(problem: Problem, fitted: Mapping[str, Any]) -> Model:
    """The model that `fitted`, the content of a model.json, describes."""
    errors = {name: e for name, e in fitted.get("standard_errors", {}).items() if e is not None}
    if linear := fitted.get("linear"):  # the problem has no equations
        matrix = np.array(linear["matrix"])
        states = {f"x{i + 1}": State() for i in range(len(matrix) - len(problem.outputs))}
        problem, p = replace(problem, states=states, discrete=True), problem.guesses
        plant = Affine(matrix, {name: np.array(m) for name, m in linear["slopes"].items()}, p)
        model = Model(problem, p, plant.dynamics, plant.output, discrete=True)
    else:
        model = build(problem, fitted["parameters"])
    return replace(model, dead_time=fitted.get("dead_time", {}), errors=errors)


def virtual_rig(problem: Problem) -> Model:
    """The plant with each parameter's `rig` value: the truth that virtual ports record from."""
    known = {name: entry.rig for name, entry in problem.parameters.items() if entry.rig is not None}
    return build(problem, known)


def for_control(model: Model) -> Model:
    """The model that training uses: itself, or its linearisation if the problem asks for one."""
    if not model.problem.linearise_at:
        return model
    x, u = model.operating_point(np.array(model.problem.linearise_at)[:, None])
    plant = model.affine(x, u)
    return replace(
        model, dynamics=plant.dynamics, output=plant.output, discrete=True, actuator=None
    )


def _from_file(problem: Problem, values: dict[str, Array]) -> Model:
    functions = userplant.load(str(problem.plant))
    nx, nu, ny = len(problem.states), len(problem.inputs), len(problem.outputs)

    def call(name: str, rows: int, *args: Any) -> Tensor:
        *signals, p = args
        terms = {key: partial(_learned, key, net, p) for key, net in problem.networks.items()}
        return userplant.call(functions[name], rows, signals, userplant.Parameters(p, **terms))

    def actuator(u: Tensor) -> Tensor:
        return userplant.call(functions["actuator"], nu, [u])

    measured = [y.state for y in problem.outputs.values()]
    if "output" not in functions and None in measured:
        raise InputError(f"give each output a `state`, or define output(x, p) in {problem.plant}")
    selection = np.array([[name == state for name in problem.states] for state in measured], float)
    model = Model(
        problem,
        values,
        dynamics=partial(call, "plant", nx),
        output=partial(call, "output", ny) if "output" in functions else lambda x, p: selection @ x,
        discrete=problem.discrete,
        actuator=actuator if "actuator" in functions else None,
        cost=partial(call, "cost", 1) if "cost" in functions else None,
    )
    stepper(model, 1)  # recording is what finds an `if` or a math.sin, and says what to write
    userplant.check(functions, problem, model.guess())
    return model


def _learned(name: str, net: Network, p: Values, *args: Tensor) -> Tensor | list[Tensor]:
    """A learned term, such as f_u and f_x in (7b), scaled by the ranges in the problem file.

    A linear path runs beside the network, so that the term goes on beyond the range of the log.
    """
    if len(args) != len(net.inputs):
        raise InputError(f"networks.{name} lists {len(net.inputs)} input(s), not {len(args)}")
    z = to_unit(np.stack(args), np.array(net.inputs))
    out = p[f"{name}.line"] @ z + mlp.forward(mlp.layers_of(p, f"{name}."), net.activation, z)
    out = from_unit(out, np.array(net.outputs))
    return out[0] if len(net.outputs) == 1 else [out[i] for i in range(len(net.outputs))]


@np.errstate(all="ignore")
def fastest(model: Model, x: Array, u: Array) -> tuple[float, int]:
    """|eigenvalue| x period of the quickest motion at (x, u), and the state that it belongs to."""
    a = newton.jacobian(lambda x: model.dynamics(x, u, model.parameters), x)[0]
    a = np.where(np.isfinite(a), a, 0.0) * model.problem.period * (not model.discrete)
    return np.abs(np.linalg.eigvals(a)).max(), int(np.abs(a * a.T).sum(axis=1).argmax())


def substeps(model: Model) -> int:
    """Enough RK4 steps a period that |eigenvalue| x step stays under 1 at a plausible state."""
    u = model.problem.input_limits.mean(axis=1, keepdims=True)
    return min(max(math.ceil(fastest(model, model.guess(), u)[0]), 1), 20)


def stepper(model: Model, batch: int, varied: Sequence[str] = ()) -> Program:
    """One step on the tape. Each `varied` parameter is an input, with a value for each column."""

    def advance(v: dict[str, Tensor]) -> dict[str, Tensor]:
        p = model.parameters | {name: v[f"p.{name}"] for name in varied}
        x = model.bound(model.step(v["x"], v["u"], p, v["seconds"]))
        return {"x": x, "y": model.output(x, p)}

    problem = model.problem
    inputs = {"x": np.zeros((len(problem.states), batch)), "seconds": np.array(problem.period)}
    inputs |= {"u": np.zeros((len(problem.inputs), batch))}
    inputs |= {f"p.{name}": np.zeros(batch) for name in varied}
    return Program(advance, inputs, np.float64)


@np.errstate(all="ignore")
def simulate(model: Model, x: Array, u: Array, varied: Values | None = None) -> tuple[Array, Array]:
    """x[0..N] and y[0..N-1], each (time, feature, batch), under the commands u[0..N-1]."""
    varied = varied or {}
    advance = stepper(model, x.shape[1], list(varied))
    advance({f"p.{name}": value for name, value in varied.items()})
    applied = model.actuate(u.swapaxes(0, 1)).swapaxes(0, 1)
    states = np.empty((len(u) + 1, *x.shape))
    outputs = np.empty((len(u) + 1, len(model.problem.outputs), x.shape[1]))
    states[0], outputs[0] = x, model.output(x, {**model.parameters, **varied})
    for k in range(len(u)):
        now = advance({"x": states[k], "u": applied[k]})
        states[k + 1], outputs[k + 1] = now["x"], now["y"]
    return states, outputs[:-1]
