"""Problems and the default recipe's controller, which several test files share."""

import os
import shutil
from pathlib import Path

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import pytest  # noqa: E402
from hypothesis import settings  # noqa: E402

from tinydpc import (
    commands,  # noqa: E402
    problem,  # noqa: E402
)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# x' = (gain u - x) / lag, which has closed forms for everything.
LAG_PLANT = "def plant(x, u, p):\n    return [(p.gain * u[0] - x[0]) / p.lag]\n"
LAG = """
plant = "plant.py"
period = 0.1
states.x = {}
inputs.u = { limits = [-2, 2] }
outputs.y = { state = "x", setpoints = [-1, 1], noise = 0.002 }
parameters.gain = { value = 1, rig = 1.5 }
parameters.lag = { value = 1, rig = 0.7 }
"""


@pytest.fixture
def write_problem(tmp_path):
    """A function that writes the first-order lag, with changes laid over it, and loads it."""

    def write(changes="", plant=LAG_PLANT, base=LAG):
        (tmp_path / "plant.py").write_text(plant)
        (tmp_path / "base.toml").write_text(base)
        (tmp_path / "problem.toml").write_text(f'base = "base.toml"\n{changes}')
        return problem.load(tmp_path)

    return write


@pytest.fixture
def real_data():
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the measurements from real rigs are not part of the project")
    return folder


@pytest.fixture(scope="session")
def _pendulum(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pendulum")
    changes = "identify.samples = 1500\nexperiment.hold = 2"
    (folder / "problem.toml").write_text(f"base = '{problem.DEFAULT}'\n{changes}\n")
    commands.identify(folder, out=folder, port="sim")
    commands.train(folder, out=folder)
    return folder


@pytest.fixture
def pendulum(_pendulum, tmp_path):
    """A folder with the aeropendulum's problem, model and policy. It is both PROBLEM and OUT."""
    return Path(shutil.copytree(_pendulum, tmp_path / "pendulum"))
