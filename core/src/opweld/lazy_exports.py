"""Imports a package's public names on first use. Its module `_api` imports them all, and lists them in `__all__`."""

import importlib
import importlib.util
import sys
from typing import Any


def load_export(package: str, name: str, module: str | None = None) -> Any:
    """The public name or submodule `name` of `package`. `module` defines it, and is faster to import than `_api`."""
    if module is None and name.isidentifier() and (name == "__all__" or not name.startswith("__")):
        if importlib.util.find_spec(f"{package}.{name}"):
            return importlib.import_module(f"{package}.{name}")
        if name in ("__all__", *importlib.import_module(f"{package}._api").__all__):
            module = "_api"
    if module is None:
        raise AttributeError(f"module {package!r} has no attribute {name!r}")
    export = getattr(importlib.import_module(f"{package}.{module}"), name)
    setattr(sys.modules[package], name, export)
    return export


def list_exports(package: str) -> list[str]:
    return sorted({*load_export(package, "__all__"), *vars(sys.modules[package])})
