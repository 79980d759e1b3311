"""Writes a new plugin's package from the files in templates/."""

import importlib.metadata
import importlib.resources
import re
import string
from pathlib import Path

from opweld import OptionError, OpweldError

TEMPLATES = Path(__file__).with_name("templates")
HEADER = "opweld_kernel.h"
RESERVED_NAMES = ("core", "native", "cli")
SETUPTOOLS = 'requires = ["setuptools>=69", "pybind11>=2.12"]\nbuild-backend = "setuptools.build_meta"'
HATCHLING = 'requires = ["hatchling"]\nbuild-backend = "hatchling.build"'

_L2_NORMALIZATION_GRAPH = """\
(float[batch, rows, 7] x) => (float[batch, rows, 7] y) <int64[1] axes = {-1}> {
    squares = Mul(x, x)
    total = ReduceSum(squares, axes)
    norm = Sqrt(total)
    y = Div(x, norm)
}"""

_FIELDS = {
    "python": {
        "summary": "soft capping as one step",
        "build_system": HATCHLING,
        "graph": """\
(float[batch, rows, 7] x) => (float[batch, rows, 7] y) <float inner = {0.5}, float outer = {30}> {
    scaled = Mul(x, inner)
    saturated = Tanh(scaled)
    y = Mul(saturated, outer)
}""",
    },
    "numba": {
        "summary": "L2 normalization as one step, on a Numba kernel",
        "build_system": HATCHLING,
        "graph": _L2_NORMALIZATION_GRAPH,
        "native_extras": "[numba]",
    },
    "native": {
        "summary": "L2 normalization as one step, on a C++ kernel",
        "build_system": SETUPTOOLS,
        "graph": _L2_NORMALIZATION_GRAPH,
    },
    "onednn": {
        "summary": "a channel shuffle as one step, on a oneDNN primitive",
        "build_system": SETUPTOOLS,
        "graph": """\
(float[batch, 12, 5, 7] x) => (float[batch, 12, 5, 7] y)
<int64[5] grouped_shape = {0, 3, 4, 5, 7}, int64[4] output_shape = {0, 12, 5, 7}> {
    split = Reshape(x, grouped_shape)
    transposed = Transpose<perm = [0, 2, 1, 3, 4]>(split)
    y = Reshape(transposed, output_shape)
}""",
    },
}


def write_package(directory: Path, kind: str) -> str:
    """Returns the plugin's name, which is the directory's without any "opweld-"."""
    name = re.sub("^opweld[-_]", "", directory.resolve().name)
    _check_name(name)
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise OptionError(f"{str(directory)!r} exists already; expected a new or empty directory")
    for path, text in _render_templates(name, kind).items():
        (directory / path).parent.mkdir(parents=True, exist_ok=True)
        (directory / path).write_text(text, encoding="utf-8")
    return name


def _to_snake_case(name: str) -> str:
    return name.lower().replace("-", "_")


def _check_name(name: str) -> None:
    if not re.fullmatch("[A-Za-z][A-Za-z0-9]*([-_][A-Za-z0-9]+)*", name):
        raise OptionError(f"{name!r} cannot name a plugin: start with a letter, and join words with - or _")
    if _to_snake_case(name) in map(
        _to_snake_case, [*RESERVED_NAMES, *importlib.metadata.entry_points(group="opweld.plugins").names]
    ):
        raise OptionError(f"the name {name!r} is taken: a package with it would replace an installed one")


def _get_version_bounds() -> str:
    """From the installed opweld up to the next release that may be incompatible: a minor one before 1.0."""
    version = importlib.metadata.version("opweld-core").partition("+")[0]
    major, minor = map(int, re.findall(r"\d+", version)[:2])
    return f">={version},<{major + 1}" if major else f">={version},<0.{minor + 1}"


def _render_templates(name: str, kind: str) -> dict[str, str]:
    snake = _to_snake_case(name)
    module = f"opweld_{snake}"
    names = {"name": name, "snake": snake, "module": module, "package": module.replace("_", "-")}
    requirements = {"version_bounds": _get_version_bounds(), "native_extras": ""}
    fields = requirements | _FIELDS[kind] | names | {"camel": snake.title().replace("_", "")}
    files = {}
    for root in (TEMPLATES / "common", TEMPLATES / kind):
        for template in root.rglob("*.tmpl"):
            path = str(template.relative_to(root)).removesuffix(".tmpl").replace("MODULE", module)
            files[path] = string.Template(template.read_text(encoding="utf-8")).substitute(fields)
    if kind == "native":
        try:
            files[f"cpp/{HEADER}"] = (importlib.resources.files("opweld_native") / "include" / HEADER).read_text(
                "utf-8"
            )
        except ModuleNotFoundError as error:
            raise OpweldError("--native needs the package opweld-native") from error
    return files
