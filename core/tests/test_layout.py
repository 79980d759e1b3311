"""The core's subpackages import only from earlier ones, and only declared dependencies."""

import ast
import graphlib
import sys
from pathlib import Path

import opweld

ROOT = Path(opweld.__file__).parent
IMPORT_ORDER = ["errors", "config_entries", "options", "ir", "rewrite", "plugins", "formats", "session", "testing"]
LIBRARIES = {"numpy", "onnx", "packaging", "pluggy", "google", "ml_dtypes", "opweld"}  # onnx requires two of them
ADAPTER = "opweld.onnxscript_adapter"  # the only module that may import the optional onnxscript


def get_module_name(path):
    return ".".join(["opweld", *path.relative_to(ROOT).with_suffix("").parts]).removesuffix(".__init__")


MODULES = {get_module_name(path): path for path in ROOT.rglob("*.py")}


def list_imports(module):
    """Includes imports for type checking and imports inside functions."""
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in MODULES else node.module for name in names)


def test_subpackages_import_in_order():
    for module in MODULES:
        subpackage = module.partition(".")[2].partition(".")[0]
        for name in list_imports(module) if subpackage in IMPORT_ORDER else ():
            if name.split(".")[0] == "opweld":
                assert name != "opweld" and IMPORT_ORDER.index(name.split(".")[1]) <= IMPORT_ORDER.index(subpackage), (
                    f"{module}: {name}"
                )


def test_no_import_cycles():
    assert len([*graphlib.TopologicalSorter({name: {*list_imports(name)} for name in MODULES}).static_order()]) > 50


def test_the_core_needs_only_its_declared_libraries():
    used = {name.split(".")[0] for module in MODULES.keys() - {ADAPTER} for name in list_imports(module)}
    assert used - sys.stdlib_module_names <= LIBRARIES
    assert not any(ADAPTER in list_imports(module) for module in MODULES)


def test_the_core_names_no_plugin():
    installed = opweld.plugins.discovery.list_entry_points(opweld.plugins.discovery.PLUGINS_GROUP)
    names = installed.keys() - {"simplify", "text", "ml"}  # also a stage, and ordinary words
    for module, path in MODULES.items():
        literals = {node.value for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Constant)}
        assert not literals & {*names, "onednn"}, module
