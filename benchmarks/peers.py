"""The paper's training step in PyTorch, NeuroMANCER and JAX, on the arrays of `training.task`.

Each builder returns step(rate) -> the loss before that step, and validate() -> the held-out loss.
Arrays are (batch, time, feature), the layout these libraries are made for.

    python -m benchmarks.peers PEER TASK.npz      train from a cold start; print the last loss
"""

import os
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from tinydpc.autodiff.adamw import BETA1, BETA2, cosine

Task = dict[str, Any]
Trainer = tuple[Callable[[float], float], Callable[[], float]]
HORIZON = 12


class Loop:
    """The controller and the plant, in the array library `xp`."""

    def __init__(self, xp: Any, task: Task) -> None:
        self.xp, self.t = xp, task

    def sense(self, x: Any, s: Any, window: Any) -> tuple[Any, Any]:
        """The features, and the next filter state."""
        xp, t = self.xp, self.t
        y = xp.clip((x[:, :1] - t["y_mid"]) / t["y_half"], -1, 1)
        both = xp.clip(xp.concatenate([s, y, window], 1) @ t["filter"], -1, 1)
        return both[:, :-2], both[:, -2:]

    def volts(self, demand: Any) -> Any:
        return 1.85 * self.xp.clip(demand, -1, 1) + 1.85

    def slope(self, x: Any, u: Any) -> Any:
        thrust, stiffness, damping = self.t["ode"]
        acceleration = thrust * u**2 - stiffness * self.xp.sin(x[:, :1]) - damping * x[:, 1:]
        return self.xp.concatenate([x[:, 1:], acceleration], 1)

    def advance(self, x: Any, u: Any) -> Any:
        if "a" in self.t:
            return x @ self.t["a"] + u @ self.t["b"] + self.t["drift"]
        k1 = self.slope(x, u)
        k2 = self.slope(x + 0.005 * k1, u)
        k3 = self.slope(x + 0.005 * k2, u)
        k4 = self.slope(x + 0.01 * k3, u)
        return x + 0.01 / 6 * (k1 + 2 * k2 + 2 * k3 + k4)

    def cost(self, x: Any, s: Any, u: Any, demand: Any, r: Any) -> Any:
        xp, t = self.xp, self.t
        angle, rate, integral, effort, states, inputs, smoothing, terminal = t["q"]
        error = (x[..., :1] - r) ** 2
        stage = angle * error + rate * x[..., 1:] ** 2 + integral * s[..., 1:] ** 2 + effort * u**2
        stage = stage + inputs * 1.85 * xp.abs(demand - xp.clip(demand, -1, 1))
        total = stage.sum() + states * xp.abs(x - xp.clip(x, t["low"], t["high"])).sum()
        total = (
            total + smoothing * ((u[:, 1:] - u[:, :-1]) ** 2).sum() + terminal * error[:, -1].sum()
        )
        return total / (HORIZON * len(x))

    def loss(self, network: Callable[[Any], Any], data: Task) -> Any:
        x, s, rows = data["x"], data["s"], []
        for k in range(HORIZON):
            z, s = self.sense(x, s, data["windows"][:, k])
            demand = network(z)
            u = self.volts(demand)
            x = self.advance(x, u)
            rows.append((x, s, u, demand))
        xs, ss, us, demands = (self.xp.stack(column, 1) for column in zip(*rows, strict=True))
        return self.cost(xs, ss, us, demands, data["r"])


def _convert(task: Task, array: Callable[[Any], Any]) -> tuple[Task, Task, Task, list[Any]]:
    """Constants, training data, validation data, and the weights w0, b0, w1, ..."""
    t = {
        k: v.tolist() if k in ("q", "ode") or not v.ndim else array(v.astype(np.float32))
        for k, v in task.items()
    }
    train, held_out = (
        {k: t[f"{part}.{k}"] for k in ("x", "s", "windows", "r")}
        for part in ("train", "validation")
    )
    return t, train, held_out, [t[f"{kind}{i}"] for i in range(int(t["depth"])) for kind in "wb"]


def _torch(task: Task, wrap: Callable[[Any, Loop, Any], Callable[[Task], Any]]) -> Trainer:
    import torch

    torch.set_num_threads(1)
    t, train, held_out, weights = _convert(task, torch.from_numpy)
    modules = []
    for w, b in zip(weights[::2], weights[1::2], strict=True):
        layer = torch.nn.Linear(*w.shape[::-1])
        layer.weight.data, layer.bias.data = w.clone(), b[:, 0].clone()
        modules += [layer, torch.nn.ReLU6() if "a" in t else torch.nn.Sigmoid()]
    network = torch.nn.Sequential(*modules[:-1])
    optimiser = torch.optim.AdamW(
        network.parameters(), betas=(BETA1, BETA2), weight_decay=t["decay"]
    )
    loss = wrap(torch, Loop(torch, t), lambda z: network(t["zoom"] * z))

    def step(rate: float) -> float:
        optimiser.param_groups[0]["lr"] = rate
        optimiser.zero_grad()
        value = loss(train)
        value.backward()
        optimiser.step()
        return float(value.detach())

    return step, lambda: float(loss(held_out).detach())


def pytorch(task: Task) -> Trainer:
    return _torch(task, lambda torch, loop, network: lambda data: loop.loss(network, data))


def neuromancer(task: Task) -> Trainer:
    """Its Node, System, RK4, PenaltyLoss and Problem, without the Trainer and its logging."""
    os.environ.setdefault("NUMBA_DISABLE_JIT", "1")  # or importing it compiles for half a minute
    from neuromancer.constraint import Loss
    from neuromancer.dynamics.integrators import RK4
    from neuromancer.loss import PenaltyLoss
    from neuromancer.problem import Problem
    from neuromancer.system import Node, System

    def wrap(torch: Any, loop: Loop, network: Any) -> Callable[[Task], Any]:
        def control(x: Any, s: Any, window: Any) -> tuple[Any, Any, Any]:
            z, s = loop.sense(x, s, window)
            demand = network(z)
            return loop.volts(demand), demand, s

        def cost(x: Any, s: Any, *rest: Any) -> Any:
            return loop.cost(x[:, 1:], s[:, 1:], *rest)

        ode = type(
            "Ode", (), {"__call__": staticmethod(loop.slope), "in_features": 3, "out_features": 2}
        )
        plant = loop.advance if "a" in loop.t else RK4(ode(), h=0.01)
        nodes = [
            Node(control, ["x", "s", "windows"], ["u", "demand", "s"], name="policy"),
            Node(plant, ["x", "u"], ["x"], name="plant"),
        ]
        objective = Loss(["x", "s", "u", "demand", "r"], cost, name="cost")
        problem = Problem(
            [System(nodes, nsteps=HORIZON, name="loop")], PenaltyLoss([objective], [])
        )
        return lambda d: problem(d | {"x": d["x"][:, None], "s": d["s"][:, None], "name": "run"})[
            "run_loss"
        ]

    return _torch(task, wrap)


def jax(task: Task) -> Trainer:
    """The whole step, AdamW included, under one jit."""
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_multi_thread_eigen=false")
    import jax

    jnp = jax.numpy
    t, train, held_out, weights = _convert(task, jnp.asarray)
    activation, loop = jax.nn.relu6 if "a" in t else jax.nn.sigmoid, Loop(jnp, t)

    def loss(weights: list[Any], data: Task) -> Any:
        def network(z: Any) -> Any:
            z = t["zoom"] * z.T
            for w, b in zip(weights[:-2:2], weights[1:-2:2], strict=True):
                z = activation(w @ z + b)
            return (weights[-2] @ z + weights[-1]).T

        return loop.loss(network, data)

    def update(state: Any, rate: float, data: Task) -> Any:
        weights, m, v, k = state
        value, g = jax.value_and_grad(loss)(weights, data)
        m = jax.tree.map(lambda m, g: BETA1 * m + (1 - BETA1) * g, m, g)
        v = jax.tree.map(lambda v, g: BETA2 * v + (1 - BETA2) * g**2, v, g)

        def moved(w: Any, m: Any, v: Any) -> Any:
            return w - rate * (
                m / (1 - BETA1**k) / (jnp.sqrt(v / (1 - BETA2**k)) + 1e-8) + t["decay"] * w
            )

        return (jax.tree.map(moved, weights, m, v), m, v, k + 1), value

    zeros, compiled, score = [0 * w for w in weights], jax.jit(update), jax.jit(loss)
    state = (weights, zeros, zeros, jnp.float32(1))

    def step(rate: float) -> float:
        nonlocal state
        state, value = compiled(state, rate, train)
        return float(value)

    return step, lambda: float(score(state[0], held_out))


PEERS = {"neuromancer": neuromancer, "pytorch": pytorch, "jax": jax}

if __name__ == "__main__":
    arrays = dict(np.load(sys.argv[2]))
    step, validate = PEERS[sys.argv[1]](arrays)
    for k in range(arrays["steps"]):
        step(float(arrays["rate"]) * cosine(k, int(arrays["steps"])))
    print(validate())
