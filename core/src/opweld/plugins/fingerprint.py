"""Identifies the code that compiles a model: opweld, the installed plugins and what they require."""

import importlib.util
import os
import re
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from opweld.plugins import installation
from opweld.plugins.installation import Distribution, UncacheableError, read_text

CORE_DISTRIBUTION, CORE_MODULE = "opweld_core", "opweld"
PACKAGE_DIRECTORIES = ("/site-packages/", "/dist-packages/")


def describe_installation() -> list[Any]:
    """Raises UncacheableError if this process runs code that has since been edited or replaced."""
    distributions = installation.scan_distributions()
    description: list[Any] = [sys.version]
    for name, distribution in sorted(distributions.items()):
        modules = {installation.get_top_level_module(value) for *_, value in distribution.entry_points}
        if name == CORE_DISTRIBUTION:
            modules.add(CORE_MODULE)
        if modules:
            required = (distributions[item] for item in _list_requirements(distribution) if item in distributions)
            versions = [os.path.basename(item.metadata_directory) for item in required]
            description += [versions, _describe_distribution(distribution, modules)]
    if CORE_DISTRIBUTION not in distributions:
        raise UncacheableError("opweld-core is not installed in a directory on sys.path")
    return description


def describe_local_modules() -> dict[str, str]:
    """By path, the imported modules that belong to no installed package. An outside plugin may use any of them."""
    standard_library = os.path.dirname(os.__file__) + "/"
    targets = (value for item in installation.scan_distributions().values() for *_, value in item.entry_points)
    excluded = {*map(installation.get_top_level_module, targets), CORE_MODULE, "__main__", "__mp_main__"}
    modules = (module for name, module in sys.modules.copy().items() if name.partition(".")[0] not in excluded)
    paths = {getattr(module, "__dict__", {}).get("__file__") for module in modules}
    return {
        path: describe_file(path, installation.START_TIME_NS)
        for path in paths
        if isinstance(path, str)
        and not path.startswith(standard_library)
        and not any(directory in path for directory in PACKAGE_DIRECTORIES)
        and os.path.isfile(path)
    }


def describe_file(path: str, import_time_ns: int | None = None, install_time_ns: int | None = None) -> str:
    """Changes with every write, since no program can set a file's ctime.

    The hash of a file that is not newer than `install_time_ns` is in its RECORD, so its times may differ, as they do in
    each container of an image.
    """
    status = os.stat(path)
    if import_time_ns is not None and status.st_ctime_ns > import_time_ns:
        raise UncacheableError(f"{path} has changed since this process imported it")
    is_as_installed = install_time_ns is not None and status.st_mtime_ns <= install_time_ns
    return f"{status.st_size}" if is_as_installed else f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _list_requirements(distribution: Distribution) -> list[str]:
    names = re.findall(r"\nRequires-Dist: *([\w.-]+)", read_text(f"{distribution.metadata_directory}/METADATA"))
    return [*map(installation.normalize_name, names)]


def _describe_distribution(distribution: Distribution, modules: Iterable[str]) -> list[Any]:
    directory = distribution.metadata_directory
    record = read_text(f"{directory}/RECORD")
    is_editable = not record or '"editable"' in read_text(f"{directory}/direct_url.json")
    install_time_ns = None if is_editable else os.stat(f"{directory}/RECORD").st_mtime_ns
    sources = [_describe_module(module, install_time_ns) for module in sorted(modules)]
    return [os.path.basename(directory), distribution.entry_points, record, sources]


def _describe_module(name: str, install_time_ns: int | None) -> list[tuple[str, str]]:
    """The files of the top-level module `name`, which is located but not imported."""
    if (spec := importlib.util.find_spec(name)) is None:
        return []
    is_imported = name in sys.modules
    import_time_ns = installation.import_times_ns.get(name, installation.START_TIME_NS) if is_imported else None
    directories = sorted(spec.submodule_search_locations or ())
    paths = [path for directory in directories for path in _list_files(directory)] if directories else [spec.origin]
    return [
        (path.rpartition("/")[2], describe_file(path, import_time_ns, install_time_ns))
        for path in sorted(filter(None, paths))
    ]


def _list_files(directory: str) -> Iterator[str]:
    for entry in os.scandir(directory):
        if not entry.name.startswith((".", "__pycache__")):
            if entry.is_dir():
                yield from _list_files(entry.path)
            elif entry.is_file():
                yield entry.path
