"""The wheel: what is in it, what it depends on, and that it works away from the checkout."""

import ast
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from support import environment

ROOT = Path(__file__).parent.parent
SHIPPED = {"activities", "cli", "client", "core", "examples", "testing", "workflows", "worker.py", "py.typed"}


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, input="", **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def uv(*arguments, cwd):
    return run(sys.executable, "-m", "uv", *arguments, "--python", sys.executable, cwd=cwd)


@pytest.fixture(scope="module")
def files():
    """What git tracks or would add."""
    names = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split("\0")
    return [Path(name) for name in names if (ROOT / name).is_file()]


@pytest.fixture(scope="module")
def wheel(files, tmp_path_factory):
    """Built from a copy, with what a developer's checkout gathers."""
    copy = tmp_path_factory.mktemp("checkout")
    for file in files:
        (copy / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(ROOT / file, copy / file)
    for stray in ("keys/steward", "examples/expenses/keys/controller", "examples/expenses/payments.db", "notes.md"):
        (copy / stray).parent.mkdir(exist_ok=True)
        (copy / stray).touch()
    uv("build", "--wheel", cwd=copy)
    [built] = copy.glob("dist/*.whl")
    return built


def test_the_wheel_has_every_source_and_example_file_and_no_other(wheel, files):
    with zipfile.ZipFile(wheel) as opened:
        inside = {name for name in opened.namelist() if ".dist-info/" not in name}
    assert inside == {f"retinue/{file}" for file in files if file.parts[0] in SHIPPED}


def test_the_demo_runs_from_the_wheel_with_no_extras(wheel, tmp_path):
    uv("venv", "env", cwd=tmp_path)
    install = ["pip", "install", "--python", "env", "--constraint", ROOT / "constraints.txt", wheel]
    run(sys.executable, "-m", "uv", *install, cwd=tmp_path)
    env = environment(RETINUE_HOME=tmp_path / "home", PYTHONPATH="")
    assert "Record 42 is deleted." in run(tmp_path / "env/bin/retinue", "demo", cwd=tmp_path, env=env)


def test_every_import_is_a_declared_dependency(files):
    def normal(name):
        return re.sub(r"[-_.]+", "-", re.match(r"[\w.-]+", name)[0]).lower()

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    declared = {normal(each) for each in project["dependencies"] + project["optional-dependencies"]["otel"]}
    owners, undeclared = packages_distributions(), {}
    for file in files:
        if file.suffix != ".py" or file.parts[0] not in SHIPPED:
            continue
        # Only a test run imports these files.
        for_tests = file == Path("testing/fixtures.py") or file.name.startswith("test_")
        allowed = declared | ({"pytest", "pytest-asyncio"} if for_tests else set())
        for node in ast.walk(ast.parse((ROOT / file).read_text())):
            modules = [each.name for each in node.names] if isinstance(node, ast.Import) else []
            modules += [node.module] if isinstance(node, ast.ImportFrom) and not node.level else []
            for name in {each.partition(".")[0] for each in modules} - sys.stdlib_module_names - {"retinue"}:
                if not allowed & set(map(normal, owners.get(name, []))):
                    undeclared[name] = str(file)
    assert not undeclared
