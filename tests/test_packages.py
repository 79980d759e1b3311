"""What the packages declare, and what a plugin of this project may use."""

import ast
import importlib
import inspect
import json
import re
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

import opweld
import opweld_native

ROOT = Path(__file__).parents[1]
PROJECT_FILES = sorted([*ROOT.glob("*/pyproject.toml"), *ROOT.glob("plugins/*/pyproject.toml")])
PROJECTS = {file.parent: tomllib.loads(file.read_text())["project"] for file in PROJECT_FILES}
RECIPE_MODULES = {file.stem for file in Path(opweld_native.__file__).parent.glob("[a-z]*.py")} - {
    "executor",
    "footprint",
    "guards",
    "objects",
    "planner",
}


def list_requirements(first_party):
    requirements = [Requirement(text) for project in PROJECTS.values() for text in project["dependencies"]]
    return [item for item in requirements if item.name.startswith("opweld") == first_party]


def test_the_packages_have_one_version_and_pin_each_other():
    root_project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert {project["version"] for project in [root_project, *PROJECTS.values()]} == {opweld.__version__}
    assert {str(item.specifier) for item in list_requirements(first_party=True)} == {f"=={opweld.__version__}"}
    assert all((directory / "LICENSE").read_text() == (ROOT / "LICENSE").read_text() for directory in PROJECTS)


def test_the_lowest_versions_are_those_that_are_tested():
    tested = dict(re.findall(r"(?m)^([\w-]+)==(.+)$", (ROOT / "tests/lowest.txt").read_text()))
    for item in list_requirements(first_party=False):
        (lowest,) = (bound.version for bound in item.specifier if bound.operator == ">=")
        assert Version(lowest) == Version(tested[item.name]), item


@pytest.mark.parametrize("directory", sorted(ROOT.glob("plugins/*/src")), ids=lambda directory: directory.parent.name)
def test_a_plugin_uses_only_public_names(directory):
    (package,) = (path.parent.name for path in directory.glob("*/__init__.py"))
    allowed = {"opweld", "opweld_native", *(f"opweld_native.{name}" for name in RECIPE_MODULES)}
    for path in directory.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Call):
                assert ast.unparse(node.func) not in ("Recipe", "opweld.Recipe"), f"{path} builds a raw recipe"
            names = [alias.name for alias in getattr(node, "names", ()) if isinstance(alias, ast.alias)]
            for module in [node.module] if isinstance(node, ast.ImportFrom) else names:
                if module.startswith("opweld") and module.split(".")[0] != package:
                    assert module in allowed and not any(name.startswith("_") for name in names), f"{path}: {module}"
                    assert module != "opweld" or {*names} <= {"opweld", *opweld.__all__}, path


@pytest.mark.parametrize("name", sorted(RECIPE_MODULES))
def test_every_recipe_is_documented(name):
    module, page = importlib.import_module(f"opweld_native.{name}"), (ROOT / "docs/recipes.md").read_text()
    for item in vars(module).values():
        if inspect.isfunction(item) and item.__module__ == module.__name__ and item.__name__[0] != "_":
            assert item.__doc__, item
            assert re.search(rf"`(\w+\.)?{item.__name__}[(`]", page), item


@pytest.mark.parametrize("package", [opweld, opweld_native])
def test_every_exported_name_is_documented(package):
    manual = "".join(page.read_text() for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")])
    assert [name for name in package.__all__ if not re.search(rf"[`.]{name}\b", manual)] == []


def test_every_fused_operator_is_documented():
    plugins = json.loads((ROOT / "tests/public_names.json").read_text())["plugins"]
    operators = {name for plugin in plugins.values() for name in plugin["operators"] if "." not in name}
    assert operators <= set(re.findall(r"`(\w+)[(`]", (ROOT / "docs/fused-operators.md").read_text()))
