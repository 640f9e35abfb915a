"""Controllers of format 1 against the law that they were stored for, written out here."""

import json
from dataclasses import fields

import numpy as np
import pytest
from exported import FORMAT_1, migrated

from tinydpc.autodiff import mlp
from tinydpc.control import controller
from tinydpc.control.migration import from_format_1
from tinydpc.export.fixed import quantise
from tinydpc.export.twin import Twin, sampled_error

STORED = json.loads(FORMAT_1.read_text())["controller"]


def stored(form, hidden=(20, 20, 16), activation="relu", seed=0):
    """Random matrices of a released form, with 3 states, 2 outputs, 2 inputs and a preview of 1.

    The first four features are multiples of y - r, and the last two, the context, are r.
    """
    rng, v = np.random.default_rng(seed), np.eye(10)
    features = np.vstack([rng.normal(size=(4, 2)) @ (v[3:5] - v[5:7]), 0.9 * v[5:7]])
    layers = [] if form == "lqi" else mlp.initialise([6, *hidden, 2], rng)
    return STORED | {
        "preview": 1,
        "outputs": ["a", "b"],
        "inputs": ["c", "d"],
        "y_range": [[-3, 3], [10, 20]],
        "r_range": [[-1, 2], [12, 18]],
        "u_range": [[-2, 2], [-7, 7]],
        "u_safe": [0, 1],
        "start": rng.normal(size=(3, 3)).tolist(),
        "features": [] if form == "lqi" else features.tolist(),
        "linear": (rng.normal(size=(2, 10)) * (form != "paper")).tolist(),
        "update": rng.normal(0, 0.2, (3, 12)).tolist(),
        "layers": [[w.tolist(), rng.normal(0, 0.3, b.shape).tolist()] for w, b in layers],
        "activation": activation,
        "context": [[0.0]] * 4 + [[1.0]] * 2 if form == "observer" else None,
    }


def released(old, rows):
    """u = clip(linear v + net(z) - net(context * z)) and s' = clip(update (v, u))."""
    (y_low, y_high), (u_low, u_high) = np.transpose(old["y_range"]), np.transpose(old["u_range"])

    def net(x):
        for i, (weights, bias) in enumerate(old["layers"]):
            x = np.dot(weights, mlp.ACTIVATIONS[old["activation"]](x) if i else x) + np.ravel(bias)
        return x

    s = None
    for y, *r in rows.reshape(len(rows), -1, len(y_low)):
        signals = np.vstack([y.clip(y_low, y_high), np.clip(r, *np.transpose(old["r_range"]))])
        signals = 2 * (signals - y_low) / (y_high - y_low) - 1
        s = np.dot(old["start"], [*signals[0], 1]).clip(-1, 1) if s is None else s
        v = np.r_[s, signals.ravel(), 1]
        u = np.dot(old["linear"], v)
        if old["layers"]:
            z = np.dot(old["features"], v).clip(-1, 1)
            u += net(z) - (net(np.ravel(old["context"]) * z) if old["context"] else 0)
        s = np.dot(old["update"], np.r_[v, u.clip(-1, 1)]).clip(-1, 1)
        yield u_low + (u.clip(-1, 1) + 1) / 2 * (u_high - u_low)


@pytest.mark.parametrize(
    "old", [STORED, stored("observer"), stored("observer", ()), stored("paper"), stored("lqi")]
)
def test_a_migrated_controller_controls_as_it_did(old):
    c, rng = migrated(old), np.random.default_rng(1)
    share = 0.5 + rng.normal(size=(60, c.preview + 2, len(c.outputs))) * rng.random((60, 1, 1)) ** 3
    rows = c.y_range[:, 0] + share * np.diff(c.y_range)[:, 0]
    memory = controller.first_memory(c, rows[0, 0, :, None])
    for row, expected in zip(rows[..., None], released(old, rows), strict=True):
        window = controller.scale_reference(c, row[1:]).reshape(-1, 1)
        u, _, memory = controller.step(c, memory, row[0], window)
        np.testing.assert_allclose(u[:, 0], expected, atol=1e-9)
    assert sampled_error(c, quantise(c)) < 0.002


def test_the_result_has_every_field_and_can_be_stored():
    new = from_format_1(STORED)
    assert set(new) == {field.name for field in fields(controller.Controller)}
    assert json.loads(json.dumps(new)) == new


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("activation", mlp.ACTIVATIONS)
def test_the_two_evaluations_cancel_exactly_at_the_target(activation, seed):
    old = stored("observer", activation=activation, seed=seed) | {"linear": [[0] * 10] * 2}
    twin = Twin(quantise(migrated(old)), 200)
    r = np.linspace([-1, 12], [2, 18], 200).T
    assert not twin.step(r, np.vstack([r, r]))[0].any()
    assert not twin.part["n"].any()
    assert twin.step(r + 0.5, np.vstack([r, r]))[0].any()


def test_the_stored_run_repeats_in_integers():
    """The rig is x' = (1.5 u - x) / 0.7, so y differs by its response to the difference in u."""
    _, r, y, u, _ = np.loadtxt(FORMAT_1.with_name("run.csv"), delimiter=",", skiprows=1).T
    twin, r = Twin(quantise(migrated(STORED))), np.pad(r, (0, 2), "edge")
    difference, pole = np.zeros((1, 1)), np.exp(-0.1 / 0.7)
    for k in range(len(y)):
        again, status = twin.step(y[k] + difference, r[k : k + 3, None])
        difference = pole * difference + 1.5 * (1 - pole) * (again - u[k])
        assert abs(difference) < 1e-4
        assert status == 0
