"""The layout, the packaging and the manual."""

import ast
import importlib
import os
import re
import subprocess
import sys

import pytest

from tinydpc import ROOT

# A module imports only from its own layer and those before it. A folder stands for its files.
LAYERS = """
    errors arrays files progress newton autodiff problem logs models fit sysid control dpc
    export codegen aeroshield device run_experiment aeroshield.board verify
    plots artifacts commands cli __main__
""".split()  # noqa: SIM905
SOURCES = [*ROOT.glob("*.py"), *ROOT.glob("tinydpc/**/*.py")]
DOCS = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def dotted(path):
    name = ".".join(path.relative_to(ROOT).with_suffix("").parts)
    return name.removeprefix("tinydpc.").removesuffix(".__init__")


def layer(name):
    return max(i for i, entry in enumerate(LAYERS) if f"{name}.".startswith(f"{entry}."))


def imports(path):
    """What the file imports of the package, apart from the command line for a stage as a script."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("tinydpc"):
            names = (f"{node.module}.{each.name}".removeprefix("tinydpc.") for each in node.names)
            yield from (name for name in names if name not in ("ROOT", "cli.main_of"))


def test_imports_follow_the_order_of_layers():
    for path in SOURCES:
        for name in imports(path):
            assert layer(name) <= layer(dotted(path)), f"{path} imports {name}"


def test_the_front_door_stays_small():
    for name in ("dpc.py", "models.py", "run_experiment.py"):
        assert len((ROOT / name).read_text().splitlines()) <= 300, name
    assert len(list(ROOT.glob("tinydpc/*.py"))) <= 12


@pytest.mark.parametrize("page", DOCS, ids=lambda page: page.name)
def test_what_the_manual_points_to_exists(page):
    text, tests = page.read_text(), "".join(path.read_text() for path in ROOT.glob("tests/*.py"))
    for link in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / link).exists(), link
    for file in re.findall(r"`((?:tinydpc|tests|benchmarks|examples|firmware)/[\w./-]+)`", text):
        assert (ROOT / file).exists() or file == "firmware/controller.bin", file
    for test in re.findall(r"`(test_\w+_\w+)`", text):
        assert f"def {test}(" in tests, test


def test_each_function_that_the_mathematics_cites_exists():
    modules = {dotted(path).rpartition(".")[2]: dotted(path) for path in SOURCES}
    text = (ROOT / "docs/math.md").read_text()
    rows = "".join(re.findall(r"^\|.*`test_.*", text, re.M))
    cited = re.findall(r"`(\w+)\.(\w+)[.\w]*`", rows)
    assert len(cited) > 20
    for module, name in cited:
        assert hasattr(importlib.import_module(f"tinydpc.{modules[module]}"), name), name


@pytest.mark.parametrize(
    "name",
    """commands.init commands.identify commands.train commands.verify commands.export
    commands.flash commands.experiment commands.compare commands.serve commands.run
    errors.InputError errors.JobError problem.load logs.read_log logs.read_reference
    models.build dpc.train run_experiment.simulate run_experiment.make_rig""".split(),  # noqa: SIM905
)
def test_the_released_names_stay(name):
    module, _, function = name.partition(".")
    assert callable(getattr(importlib.import_module(f"tinydpc.{module}"), function))


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The environment of a user with a wheel, the three dependencies and no compiler."""
    home = tmp_path_factory.mktemp("installed")
    subprocess.run([sys.executable, "-m", "venv", home], check=True)
    subprocess.run([home / "bin/pip", "install", "--quiet", ROOT], check=True)
    return home, os.environ | {"PATH": str(home / "bin"), "PYTHONPATH": ""}


def test_an_install_adds_only_tinydpc(installed):
    (record,) = installed[0].glob("lib/*/site-packages/tinydpc-*.dist-info/RECORD")
    tops = {line.split("/")[0] for line in record.read_text().splitlines()}
    assert tops == {"..", "tinydpc", record.parent.name}  # ".." leads to the command
    assert not list(record.parents[1].glob("matplotlib*"))


def test_the_tutorial_and_the_api_examples_run_beside_a_user_s_models_py(installed, tmp_path):
    (tmp_path / "models.py").write_text(
        "raise SystemExit('the user\\'s own models.py was imported')"
    )
    pages = "".join((ROOT / "docs" / name).read_text() for name in ("tutorial.md", "commands.md"))
    blocks = re.findall(r"```(sh|python|toml)\n(.*?)```", pages, re.S)
    for language, code in blocks:
        if file := re.match(r"# (\S+\.(?:py|toml))\n", code):
            (tmp_path / file[1]).write_text(code)
        else:
            runner = {"sh": ["/bin/sh", "-ec"], "python": ["python", "-c"]}[language]
            subprocess.run([*runner, code], cwd=tmp_path, env=installed[1], check=True)
    assert len(blocks) >= 6 and list(tmp_path.glob("**/c/dpc.h"))
