"""The layout, the packaging and the manual."""

import ast
import os
import re
import subprocess
import sys

import pytest

from tinydpc import ROOT

STAGES = ["models", "sysid", "dpc", "codegen", "device", "run_experiment"]  # as data flows
DOCS = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            yield from getattr(node, "module", "").split(".")
            yield from (part for name in node.names for part in name.name.split("."))


def test_imports_run_one_way():
    for path in ROOT.glob("tinydpc/*.py"):
        if path.stem not in ("cli", "commands"):
            assert not set(imports(path)) & set(STAGES), path
    for i, stage in enumerate(STAGES):
        assert not set(imports(ROOT / f"{stage}.py")) & set(STAGES[i + 1 :]), stage


@pytest.mark.parametrize("page", DOCS, ids=lambda page: page.name)
def test_what_the_manual_points_to_exists(page):
    text, tests = page.read_text(), "".join(path.read_text() for path in ROOT.glob("tests/*.py"))
    for link in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / link).exists(), link
    for test in re.findall(r"`(test_\w+_\w+)`", text):
        assert f"def {test}(" in tests, test
    for module, name in re.findall(
        r"`(\w+)\.(?!py`|json`|csv`|toml`|[ch]`)(\w+)`", text * (page.name == "math.md")
    ):
        paths = [
            path
            for path in (ROOT / f"{module}.py", ROOT / "tinydpc" / f"{module}.py")
            if path.exists()
        ]
        assert not paths or re.search(
            rf"(def|class) {name}\b|^{name}\b", paths[0].read_text(), re.M
        ), name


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
