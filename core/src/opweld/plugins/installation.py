"""The installed packages that extend opweld, as their files on disk show them.

This is the part of `importlib.metadata` that a cache hit needs. Importing that takes longer than the rest of a hit.
"""

import functools
import importlib
import os
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

CACHEABLE_GROUP = "opweld.cacheable"  # functions that a cache entry may name

START_TIME_NS = time.time_ns()  # no module that imports opweld was fully imported before this
import_times_ns: dict[str, int] = {}  # by top-level module, for plugins that opweld imported


class UncacheableError(Exception):
    """A session cannot use the cache. The message says why."""


class Distribution(NamedTuple):
    metadata_directory: str
    entry_points: list[tuple[str, str, str]]  # the group, name and value of those in opweld's groups


def read_text(path: str) -> str:
    """Returns an empty string for a file that does not exist or cannot be read."""
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read().decode(errors="surrogateescape")
    except OSError:
        return ""


def normalize_name(name: str) -> str:
    return name.lower().replace("-", "_").replace(".", "_")


@functools.cache
def scan_distributions() -> dict[str, Distribution]:
    """By normalized name. Of a distribution that is on sys.path twice, the first copy is used."""
    distributions: dict[str, Distribution] = {}
    for directory in map(os.path.abspath, sys.path):
        try:
            names = os.listdir(directory)
        except OSError:
            continue
        for name in sorted(name for name in names if name.endswith((".dist-info", ".egg-info"))):
            path = f"{directory}/{name}"
            distributions.setdefault(
                normalize_name(name.rpartition(".")[0].partition("-")[0]),
                Distribution(path, _parse_entry_points(read_text(f"{path}/entry_points.txt"))),
            )
    return distributions


def _parse_entry_points(text: str) -> list[tuple[str, str, str]]:
    entry_points, group = [], ""
    for line in map(str.strip, text.splitlines() if "[opweld." in text else ()):
        if line.startswith("["):
            group = line.strip("[]")
        elif group.startswith("opweld.") and "=" in line and not line.startswith("#"):
            name, _, value = line.partition("=")
            entry_points.append((group, name.strip(), "".join(value.partition("[")[0].split())))
    return entry_points


def list_targets(group: str) -> list[str]:
    """The values of the entry points in `group`, such as "module:function", in the order of their names."""
    entry_points = sorted(entry for item in scan_distributions().values() for entry in item.entry_points)
    return [value for entry_group, _, value in entry_points if entry_group == group]


def get_top_level_module(target: str) -> str:
    return target.partition(":")[0].partition(".")[0]


def load_target(target: str) -> Any:
    module, _, attributes = target.partition(":")
    return functools.reduce(getattr, filter(None, attributes.split(".")), importlib.import_module(module))


def record_import_time(target: str) -> None:
    """Call before `target` is loaded, so that a later edit of its sources can be told from an earlier one."""
    if (module := get_top_level_module(target)) not in sys.modules:
        import_times_ns[module] = time.time_ns()


def find_cacheable_name(function: object) -> str | None:
    targets = (target for target in list_targets(CACHEABLE_GROUP) if target.partition(":")[0] in sys.modules)
    return next((target for target in targets if load_target(target) is function), None)


def load_cacheable_function(name: str) -> Callable[..., Any]:
    """Imports `name` only if an installed package publishes it, since it comes from a cache entry."""
    if name not in list_targets(CACHEABLE_GROUP):
        raise UncacheableError(f"expected a function in the entry-point group {CACHEABLE_GROUP}; got {name!r}")
    function: Callable[..., Any] = load_target(name)
    return function
