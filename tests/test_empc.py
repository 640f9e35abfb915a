"""The explicit MPC baseline against an online solver, and its C against both."""

import ctypes
import shutil
import subprocess

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import linprog, minimize

from benchmarks import empc, mpqp
from tinydpc.aeroshield import toolchain

A, B, X_OP, U_OP = MODEL = empc.paper_model()
QR, QU = np.diag([5, 0.5, 0.05]), 0.01
A_SUM = np.array([[*A[0], 0], [*A[1], 0], [1, 0, 1]])
B_SUM = np.append(B, 0)


def cost_to_go():
    """By value iteration, where the code under test solves the Riccati equation directly."""
    P = QR
    for _ in range(2000):
        gain = B_SUM @ P @ A_SUM / (QU + B_SUM @ P @ B_SUM)
        closed = A_SUM - np.outer(B_SUM, gain)
        P = QR + QU * np.outer(gain, gain) + closed.T @ P @ closed
    return P


P = cost_to_go()


def advance(x, u):
    return X_OP + A @ (x - X_OP) + B * (u - U_OP)


def online(p, horizon, state_limits):
    """The optimal inputs at p by simulation and SLSQP, or None if no input keeps the limits."""
    r = p[3]
    steady = U_OP + (r - X_OP[0]) / np.linalg.solve(np.eye(2) - A, B)[0]

    def simulate(inputs):
        """Residuals whose squares sum to the cost, then the margins to the state limits."""
        x, total, residuals, margins = p[:2], p[2], [], []
        for k, u in enumerate(inputs, 1):
            x, total = advance(x, u), total + x[0] - r
            root = np.linalg.cholesky(P if k == horizon else QR).T
            residuals += [*root @ [x[0] - r, x[1], total], np.sqrt(QU) * (u - steady)]
            margins += [x[0] + 1, 2.5 - x[0], x[1] + 8, 8 - x[1]] if state_limits else [1] * 4
        return np.array([residuals, margins])

    # Both are affine in the inputs, so differences give exact derivatives.
    e, m = free = simulate(np.zeros(horizon))
    E, M = np.stack([simulate(unit) - free for unit in np.eye(horizon)], axis=-1)
    feasible = linprog(np.zeros(horizon), A_ub=-M, b_ub=m, bounds=(0, 3.7))
    if not feasible.success:
        return None
    return minimize(
        lambda u: (E @ u) @ (E @ u / 2 + e),
        feasible.x,
        jac=lambda u: E.T @ (E @ u + e),
        method="SLSQP",
        bounds=[(0, 3.7)] * horizon,
        constraints={"type": "ineq", "fun": lambda u: M @ u + m, "jac": lambda u: M},
        options={"ftol": 1e-13, "maxiter": 500},
    ).x


def explicit(solution, p):
    q = np.append(p, 1)
    return next((r.law @ q for r in solution.regions if (r.facets @ q <= 1e-9).all()), None)


def random_parameters(count):
    """Spread over the box, and crowded towards its walls, where the state limits act."""
    rng = np.random.default_rng(0)
    share = np.vstack([rng.uniform(size=(count, 4)), rng.beta(0.3, 0.3, (count, 4))])
    return empc.BOX[:, 0] + share * np.ptp(empc.BOX, axis=1)


@pytest.fixture(scope="module", params=[3, 6])
def horizon(request):
    return request.param


@pytest.fixture(scope="module")
def solution(horizon):
    return empc.solve(*MODEL, horizon, seconds=np.inf)


class State(ctypes.Structure):
    _fields_ = [("angle", ctypes.c_float), ("sum", ctypes.c_float), ("started", ctypes.c_uint8)]


@pytest.fixture(scope="module")
def step(solution, tmp_path_factory):
    """The exported dpc_step, built for this machine, as (state, y, r) -> (u, status)."""
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    folder = tmp_path_factory.mktemp("empc")
    empc.export(solution, folder)
    flags = ["-std=c99", "-Wall", "-Wextra", "-Werror", "-pedantic", "-shared", "-fPIC"]
    subprocess.run(["cc", *flags, "dpc.c", "-o", "empc.so"], cwd=folder, check=True)
    library = ctypes.CDLL(str(folder / "empc.so"))

    def step(state, y, r):
        y, r, u = map(ctypes.c_float, (y, r, 0))
        status = library.dpc_step(*map(ctypes.byref, (state, y, r, u)))
        return u.value, status

    return step


def test_the_model_has_the_a_of_equation_6():
    assert_allclose(A, [[0.9964, 0.0099], [-0.7204, 0.9835]], atol=5e-4)


def test_projection_onto_a_square_has_nine_regions():
    identity = np.eye(2)
    program = mpqp.Program(
        H=identity,
        F=-np.eye(2, 3),
        G=np.vstack([identity, -identity]),
        S=np.tile([0.0, 0.0, 1.0], (4, 1)),
        box=np.array([[-3.0, 3.0]] * 2),
    )
    solution = empc.Solution(*mpqp.explore(program, np.inf))
    assert len(solution.regions) == 9
    for p in np.random.default_rng(0).uniform(-3, 3, (50, 2)):
        assert_allclose(explicit(solution, p), np.clip(p, -1, 1))


def test_the_explicit_law_is_the_online_optimum(solution, horizon):
    assert solution.complete
    for p in random_parameters(100):
        expected, found = online(p, horizon, state_limits=horizon == 3), explicit(solution, p)
        assert (found is None) == (expected is None)
        if expected is not None:
            assert_allclose(found, expected, atol=1e-4)


def test_running_out_of_time_keeps_what_was_found():
    partial = empc.solve(*MODEL, 12, seconds=-1)
    assert (len(partial.regions), partial.complete) == (1, False)


def test_the_c_computes_the_explicit_law(solution, step):
    for angle, rate, total, r in 0.9999 * random_parameters(200):
        expected = explicit(solution, [angle, rate, total, r])
        u, status = step(State(angle - 0.01 * rate, total, True), angle, r)
        assert 0 <= u <= np.float32(3.7)
        assert status == (4 if expected is None else 0)
        if expected is not None:
            assert u == pytest.approx(expected[0], abs=1e-3)


def test_the_c_tracks_steps_on_the_linear_model_with_no_offset(step):
    reference = np.repeat([0.55, 0.75, 0.35, 0.55], 500)
    state, x, errors = State(), X_OP, []
    for r in reference:
        errors.append(x[0] - r)
        # The extra 0.2 V is unknown to the controller: its integrator must remove it.
        x = advance(x, step(state, x[0], r)[0] + 0.2)
    assert np.sqrt(np.mean(np.square(errors))) < 0.06  # the paper's figure, on hardware
    assert np.abs(errors[499::500]).max() < 1e-4


def test_the_c_survives_bad_measurements_and_does_not_wind_up(step):
    state = State()
    assert step(state, np.nan, 0.5) == step(state, 0.5, np.inf) == (0, 1)
    assert step(state, 0.5, 0.5)[1] == 0
    for _ in range(1000):
        step(state, 0.5, 1.0)
    assert state.sum == pytest.approx(-empc.SUM_LIMIT - 0.5)


@pytest.mark.skipif(not shutil.which(toolchain.COMPILER), reason="needs the cross-compiler")
def test_the_c_links_into_the_firmware(solution, tmp_path):
    empc.export(solution, tmp_path / "c")
    image = toolchain.build_image(tmp_path / "c", tmp_path)
    assert solution.table_bytes < image.stat().st_size < 512 * 1024
