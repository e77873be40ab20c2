"""Imports point one way, and `core` is pure."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
LEVELS = {"core": 0, "activities": 1, "workflows": 1, "client": 2, "worker": 2, "cli": 3, "testing": 3}
IMPURE = {"temporalio", "os", "pathlib", "socket", "subprocess", "httpx", "asyncio", "logging", "time", "random"}


def imports(path):
    """Each import, as (the layer of ours or None, the module's first name)."""
    depth = len(path.relative_to(ROOT).parts)
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from ((None, each.name.split(".")[0]) for each in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level in (0, depth):
            name = (node.module or node.names[0].name).split(".")[0]
            yield (name if node.level else None), name


@pytest.mark.parametrize("layer", LEVELS)
def test_imports_point_one_way(layer):
    files = [*ROOT.glob(f"{layer}/**/*.py"), *ROOT.glob(f"{layer}.py")]
    assert files
    for path in files:
        for ours, name in imports(path):
            assert name != "retinue", f"{path} must import its own package by a relative name"
            sideways = (layer, ours) == ("workflows", "activities")
            assert ours is None or LEVELS[ours] < LEVELS[layer] or sideways, f"{path} imports {ours}"
            assert layer != "core" or name not in IMPURE, f"{path} imports {name}"


@pytest.mark.parametrize(
    ("module", "heavy"),
    [
        ("retinue.cli.main", ["temporalio", "pydantic"]),
        ("retinue.core", ["temporalio", "jinja2", "ruamel"]),
        ("retinue.client", ["pydantic_ai", "numpy", "jinja2", "httpx"]),
        ("retinue.worker", ["pydantic_ai", "onnxruntime", "mcp", "a2a"]),
    ],
)
def test_heavy_libraries_load_only_when_needed(module, heavy):
    code = f"import sys, {module}; print([name for name in {heavy} if name in sys.modules])"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "[]\n"
