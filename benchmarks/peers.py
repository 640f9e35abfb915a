"""The paper's training step in PyTorch, NeuroMANCER and JAX, on the arrays of `training.task`.

Each builder returns step(rate) -> the loss before that step, and validate() -> the held-out loss.
Arrays are (time, feature, batch) and each state is a vector of its own, which is the quickest
layout in all three libraries.

    python -m benchmarks.peers PEER TASK.npz      train from a cold start; print the last loss
"""

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from tinydpc.autodiff.adamw import BETA1, BETA2, EPSILON, cosine

Task = dict[str, Any]
Trainer = tuple[Callable[[float], float], Callable[[], float]]
HORIZON, PERIOD = 12, 0.01
HALF_RANGE = 1.85  # volts
BLOCK = 1000  # columns whose backward pass fits in the cache


@dataclass(frozen=True)
class Loop:
    """The controller and the plant, in the array library `xp` and its quickest spellings."""

    xp: Any
    t: Task
    clip: Callable[[Any, float, float], Any]
    activation: Callable[[Any], Any]
    affine: Callable[[Any, Any, Any], Any]  # (b, w, z) -> b + w @ z

    def control(self, weights: Any, angle: Any, s: Any, window: Any) -> tuple[Any, Any, Any]:
        """The input in volts, the scaled demand before its clip, and the next filter state."""
        t = self.t
        y = self.clip((angle - t["y_mid"]) / t["y_half"], -1.0, 1.0)
        both = self.clip(t["filter"] @ self.xp.concatenate([s, y[None], window]), -1.0, 1.0)
        z, s = t["zoom"] * both[: -len(s)], both[-len(s) :]
        for w, b in zip(weights[:-2:2], weights[1:-2:2], strict=True):
            z = self.activation(self.affine(b, w, z))
        demand = self.affine(weights[-1], weights[-2], z).squeeze(0)
        return HALF_RANGE * self.clip(demand, -1.0, 1.0) + HALF_RANGE, demand, s

    def advance(self, angle: Any, rate: Any, u: Any) -> list[Any]:
        """One period of the linear model, or of equation (5) by RK4."""
        if "a" in self.t:
            rows = zip(self.t["a"], self.t["b"], self.t["drift"], strict=True)
            return [a[0] * angle + a[1] * rate + b[0] * u + drift[0] for a, b, drift in rows]
        thrust, stiffness, damping = self.t["ode"]
        lift = thrust * u**2
        slopes = [(rate, lift - stiffness * self.xp.sin(angle) - damping * rate)]
        for h in (PERIOD / 2, PERIOD / 2, PERIOD):
            there, speed = angle + h * slopes[-1][0], rate + h * slopes[-1][1]
            slopes.append((speed, lift - stiffness * self.xp.sin(there) - damping * speed))
        return [
            x + PERIOD / 6 * (k1 + k4 + 2 * (k2 + k3))
            for x, k1, k2, k3, k4 in zip((angle, rate), *slopes, strict=True)
        ]

    def cost(self, x: Any, integral: Any, u: Any, demand: Any, du: Any, r: Any, last: Any) -> Any:
        """The terms of (2a), for one sample or for all at once. `last` is 1 at the last sample."""
        q_r, q_rate, q_i, q_u, states, inputs, smoothing, terminal = self.t["q"]
        limits = zip(x, self.t["low"], self.t["high"], strict=True)
        return (
            (q_r + terminal * last) * (x[0] - r) ** 2 + q_rate * x[1] ** 2 + q_i * integral**2
            + q_u * u**2
            + states * sum(abs(state - self.clip(state, low, high)) for state, low, high in limits)
            + inputs * HALF_RANGE * abs(demand - self.clip(demand, -1.0, 1.0))
            + smoothing * du**2
        )  # fmt: skip


def _convert(task: Task, array: Callable[[Any], Any]) -> tuple[Task, Task, Task, list[Any]]:
    """Constants, training data, validation data, and the weights w0, b0, w1, ..."""
    numbers = ("q", "ode", "a", "b", "drift", "low", "high")
    t = {
        k: v.tolist() if k in numbers or not v.ndim else array(v.astype(np.float32))
        for k, v in task.items()
    }
    train, held_out = (
        {k: t[f"{part}.{k}"] for k in ("x", "s", "windows", "r")}
        for part in ("train", "validation")
    )
    return t, train, held_out, [t[f"{kind}{i}"] for i in range(int(t["depth"])) for kind in "wb"]


def _torch(task: Task, build: Callable[[Loop, Any, Any], Callable[[Task], Any]]) -> Trainer:
    """build(loop, weights, cost) gives the loss as a function of the data."""
    import torch

    torch.set_num_threads(1)
    t, train, held_out, weights = _convert(task, torch.from_numpy)
    weights = [w.requires_grad_() for w in weights]
    optimiser = torch.optim.AdamW(
        weights, betas=(BETA1, BETA2), eps=EPSILON, weight_decay=t["decay"], fused=True
    )
    # The backward pass of hardtanh is one kernel, where that of clamp is four.
    activation = torch.nn.functional.relu6 if "a" in t else torch.sigmoid
    loop = Loop(torch, t, torch.nn.functional.hardtanh, activation, torch.addmm)
    last = torch.eye(HORIZON)[:, -1:]

    def cost(angle: Any, rate: Any, integral: Any, u: Any, demand: Any, r: Any) -> Any:
        """Each is (time, batch): eager code is quickest with the whole cost in a few calls."""
        du = torch.diff(u, dim=0, prepend=u[:1])
        return loop.cost((angle, rate), integral, u, demand, du, r, last).mean()

    loss = build(loop, weights, cost)

    def step(rate: float) -> float:
        optimiser.param_groups[0]["lr"] = rate
        optimiser.zero_grad()
        value = loss(train)
        value.backward()
        optimiser.step()
        return float(value.detach())

    return step, lambda: float(loss(held_out).detach())


def pytorch(task: Task) -> Trainer:
    """Eager, with the fused AdamW."""

    def loss(loop: Loop, weights: Any, cost: Any, data: Task) -> Any:
        (angle, rate), s, rows = data["x"], data["s"], []
        for window in data["windows"]:
            u, demand, s = loop.control(weights, angle, s, window)
            angle, rate = loop.advance(angle, rate, u)
            rows.append((angle, rate, s[1], u, demand))
        return cost(*map(loop.xp.stack, zip(*rows, strict=True)), data["r"][:, 0])

    return _torch(task, lambda *parts: partial(loss, *parts))


def neuromancer(task: Task) -> Trainer:
    """Its Node, System, PenaltyLoss and Problem, without the Trainer and its logging.

    A System wants (batch, time, feature), so the nodes take and return transposed views.
    """
    os.environ.setdefault("NUMBA_DISABLE_JIT", "1")  # or importing it compiles for half a minute
    from neuromancer.constraint import Loss
    from neuromancer.loss import PenaltyLoss
    from neuromancer.problem import Problem
    from neuromancer.system import Node, System

    def build(loop: Loop, weights: Any, cost: Any) -> Callable[[Task], Any]:
        def control(x: Any, s: Any, window: Any) -> tuple[Any, Any, Any]:
            u, demand, s = loop.control(weights, x[:, 0], s.T, window.T)
            return u[:, None], demand[:, None], s.T

        def plant(x: Any, u: Any) -> Any:
            angle, rate = x.unbind(1)
            return loop.xp.stack(loop.advance(angle, rate, u.squeeze(1)), 1)

        def total(x: Any, s: Any, u: Any, demand: Any, r: Any) -> Any:
            signals = x[:, 1:, 0], x[:, 1:, 1], s[:, 1:, 1], u[..., 0], demand[..., 0], r[..., 0]
            return cost(*(signal.T.contiguous() for signal in signals))

        nodes = [
            Node(control, ["x", "s", "windows"], ["u", "demand", "s"], name="policy"),
            Node(plant, ["x", "u"], ["x"], name="plant"),
        ]
        objective = Loss(["x", "s", "u", "demand", "r"], total, name="cost")
        problem = Problem(
            [System(nodes, nsteps=HORIZON, name="loop")], PenaltyLoss([objective], [])
        )

        def loss(data: Task) -> Any:
            data = data | {"x": data["x"][None], "s": data["s"][None]}
            batch_first = {name: array.permute(2, 0, 1) for name, array in data.items()}
            return problem(batch_first | {"name": "run"})["run_loss"]

        return loss

    return _torch(task, build)


def jax(task: Task, tuned: bool = False) -> Trainer:
    """A lax.scan that sums the cost as it goes, and the whole step, with AdamW, under one jit.

    `tuned` adds what an expert would: a cheaper derivative of clip, and a batch taken in blocks.
    """
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_multi_thread_eigen=false")
    import jax

    jnp = jax.numpy
    t, train, held_out, weights = _convert(task, jnp.asarray)
    clip, relu6 = jnp.clip, jax.nn.relu6
    if tuned:
        clip = jax.custom_jvp(lambda x, low, high: jnp.clip(x, low, high))
        clip.defjvps(
            lambda dx, y, x, low, high: jnp.where((low < y) & (y < high), dx, 0), None, None
        )
        relu6 = partial(clip, low=0.0, high=6.0)
    loop = Loop(jnp, t, clip, relu6 if "a" in t else jax.nn.sigmoid, lambda b, w, z: w @ z + b)

    def loss(weights: list[Any], data: Task) -> Any:
        def sample(carry: Any, inputs: Any) -> Any:
            (x, s, before, total), (k, window, r) = carry, inputs
            u, demand, s = loop.control(weights, x[0], s, window)
            x, du = loop.advance(x[0], x[1], u), (k > 0) * (u - before)
            return (x, s, u, total + loop.cost(x, s[1], u, demand, du, r, k == HORIZON - 1)), None

        zero = jnp.zeros_like(data["x"][0])
        inputs = jnp.arange(HORIZON), data["windows"], data["r"][:, 0]
        (*_, total), _ = jax.lax.scan(sample, (list(data["x"]), data["s"], zero, zero), inputs)
        return total.mean() / HORIZON

    batch = train["x"].shape[1]
    count = batch // BLOCK if tuned and batch % BLOCK == 0 else 1
    blocks = {name: jnp.stack(jnp.split(array, count, axis=-1)) for name, array in train.items()}

    def update(state: Any, rate: float, blocks: Task) -> Any:
        weights, m, v, k = state
        each = jax.lax.map(partial(jax.value_and_grad(loss), weights), blocks)
        value, g = jax.tree.map(lambda array: array.mean(axis=0), each)
        m = jax.tree.map(lambda m, g: BETA1 * m + (1 - BETA1) * g, m, g)
        v = jax.tree.map(lambda v, g: BETA2 * v + (1 - BETA2) * g**2, v, g)

        def moved(w: Any, m: Any, v: Any) -> Any:
            m_hat, v_hat = m / (1 - BETA1**k), v / (1 - BETA2**k)
            return w - rate * (m_hat / (jnp.sqrt(v_hat) + EPSILON) + t["decay"] * w)

        return (jax.tree.map(moved, weights, m, v), m, v, k + 1), value

    compiled, score = jax.jit(update, donate_argnums=0), jax.jit(loss)
    state = (weights, [0 * w for w in weights], [0 * w for w in weights], jnp.float32(1))

    def step(rate: float) -> float:
        nonlocal state
        state, value = compiled(state, rate, blocks)
        return float(value)

    return step, lambda: float(score(state[0], held_out))


PEERS: dict[str, Callable[[Task], Trainer]] = {
    "neuromancer": neuromancer,
    "pytorch": pytorch,
    "jax": jax,
    "jax_tuned": partial(jax, tuned=True),
}

if __name__ == "__main__":
    arrays = dict(np.load(sys.argv[2]))
    step, validate = PEERS[sys.argv[1]](arrays)
    for k in range(arrays["steps"]):
        step(float(arrays["rate"]) * cosine(k, int(arrays["steps"])))
    print(validate())
