"""opweld-tools depends on the core only through the public names and `opweld.tooling`."""

import ast
from pathlib import Path

import opweld
import opweld_tools
from opweld import tooling

SUPPORTED_NAMES = {f"{module.__name__}.{name}" for module in (opweld, tooling) for name in module.__all__}
SUPPORTED_NAMES |= {"opweld", "opweld.replace_onnxruntime"}


def iter_dotted_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
            yield f"{node.value.id}.{node.attr}"


def test_tools_use_exactly_the_supported_interface():
    paths = Path(opweld_tools.__file__).parent.rglob("*.py")
    names = {name for path in paths for name in iter_dotted_names(ast.parse(path.read_text()))}
    assert {name for name in names if name.split(".")[0] == "opweld"} - SUPPORTED_NAMES == set()
    assert {f"opweld.tooling.{name}" for name in tooling.__all__} - names == set()
