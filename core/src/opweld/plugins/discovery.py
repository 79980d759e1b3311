"""Finds installed plugins, and calls their hooks."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from importlib.metadata import EntryPoint, PackageNotFoundError, entry_points, version
from types import FunctionType, MethodType, ModuleType
from typing import Any

import pluggy

from opweld.errors import PluginError
from opweld.ir.operators import Operator
from opweld.plugins import hooks, installation
from opweld.plugins.kernels import Kernel
from opweld.rewrite.passes import Pass

PLUGINS_GROUP = "opweld.plugins"
IN_EVERY_SET_GROUP = "opweld.in_every_set"  # plugins without which some models cannot run
BUNDLED_GROUP = "opweld.bundled"  # marks the packages that are released with opweld


@dataclass(frozen=True)
class Plugin:
    name: str
    operators: list[Operator]
    passes: list[Pass]
    kernels: list[Kernel]
    is_bundled: bool = False  # it is bundled with opweld, so an outside plugin wins a name conflict

    @classmethod
    def from_hooks(cls, name: str, implementation: object) -> Plugin:
        """Read a module, or any other object, that has hook implementations."""
        modules = [entry.module for entry in list_entry_points(BUNDLED_GROUP).get(name, ())]
        return Manager().register(name, implementation, is_bundled=getattr(implementation, "__name__", None) in modules)


class Manager:
    """The plugins of one session. Each is imported when it is first needed, so a disabled one never is."""

    def load(self, entries: list[EntryPoint]) -> Plugin:
        entry = select_entry_point(entries)
        is_bundled = is_bundled_entry(entry)
        if not is_bundled and (conflict := _describe_version_conflict(entry)):
            raise PluginError.from_plugin(entry.name, conflict)
        installation.record_import_time(entry.value)
        try:
            return self.register(entry.name, entry.load(), is_bundled=is_bundled)
        except (Exception, SystemExit) as error:
            raise PluginError.from_plugin(entry.name, f"it failed to load: {error!r}") from error

    def register(self, name: str, implementation: object, *, is_bundled: bool = False) -> Plugin:
        if isinstance(implementation, ModuleType):
            members = vars(implementation).values()
            routines = tuple(member for member in members if isinstance(member, FunctionType | MethodType))
            relay = _register_module_hooks(name, implementation, routines)
        else:
            relay = _register_hooks(name, implementation)
        return Plugin(
            name,
            _flatten_results(relay.opweld_operators(), Operator),
            _flatten_results(relay.opweld_passes(), Pass),
            _flatten_results(relay.opweld_kernels(), Kernel),
            is_bundled,
        )


class _HookFinder(pluggy.PluginManager):
    def parse_hookimpl_opts(self, plugin: object, name: str) -> pluggy.HookimplOpts | None:
        """Skips non-callables: inspecting every attribute would dominate the load time of a small model."""
        if isinstance(plugin, ModuleType) and not callable(vars(plugin).get(name)):
            return None
        return super().parse_hookimpl_opts(plugin, name)


def _register_hooks(name: str, implementation: object) -> pluggy.HookRelay:
    finder = _HookFinder("opweld")
    finder.add_hookspecs(hooks)
    finder.register(implementation, name)
    finder.check_pending()
    if not finder.get_hookcallers(implementation):
        raise TypeError("it has no function that is marked with @opweld.hookimpl")
    return finder.hook


@functools.lru_cache(maxsize=256)
def _register_module_hooks(name: str, module: ModuleType, _routines: tuple[object, ...]) -> pluggy.HookRelay:
    """`_routines` is part of the cache key, so a module that was reloaded or patched is inspected again."""
    return _register_hooks(name, module)


def _describe_version_conflict(entry: EntryPoint) -> str | None:
    """Describes a requirement of the entry point's package that excludes the installed version of opweld."""
    if entry.dist is None:
        return None
    for text in entry.dist.requires or ():
        if not text.lower().startswith("opweld"):
            continue
        from packaging.requirements import InvalidRequirement, Requirement  # noqa: PLC0415 - slow to import

        try:
            requirement = Requirement(text)
            # The package `opweld` only bundles others, and has the version of the core.
            installed = version("opweld-core" if requirement.name.lower() == "opweld" else requirement.name)
        except InvalidRequirement, PackageNotFoundError:
            continue
        is_active = requirement.marker is None or requirement.marker.evaluate({"extra": ""})
        if is_active and not requirement.specifier.contains(installed, prereleases=True):
            return (
                f"{entry.dist.name} {entry.dist.version} requires {requirement.name}{requirement.specifier}, "
                f"but {requirement.name} {installed} is installed"
            )
    return None


def _flatten_results(results: Iterable[Iterable[Any]], expected_type: type) -> list[Any]:
    items = [item for result in results for item in result]
    for item in items:
        if not isinstance(item, expected_type):
            raise TypeError(f"a hook returned {item!r}; expected an opweld.{expected_type.__name__}")
    return items


@functools.cache
def _scan_entry_points() -> dict[str, list[EntryPoint]]:
    """The entry points of each of opweld's groups. Of a package that is on sys.path twice, the first copy is used."""
    groups: dict[str, list[EntryPoint]] = {}
    entries = (entry for entry in entry_points() if entry.group.startswith("opweld."))
    for entry in sorted(entries, key=lambda item: (item.name, item.value)):
        groups.setdefault(entry.group, []).append(entry)
    return groups


def clear_entry_point_cache() -> None:
    """Clear the cache of entry points, as after `pip install` in a running process."""
    _scan_entry_points.cache_clear()
    installation.scan_distributions.cache_clear()


def list_entry_points(group: str) -> dict[str, list[EntryPoint]]:
    """A group's entry points by name. A name has several if several packages register it."""
    by_name: dict[str, list[EntryPoint]] = {}
    for entry in _scan_entry_points().get(group, ()):
        by_name.setdefault(entry.name, []).append(entry)
    return by_name


def get_package_name(entry: EntryPoint) -> str:
    return entry.dist.name if entry.dist else entry.value


def select_entry_point(entries: list[EntryPoint]) -> EntryPoint:
    if len(entries) > 1:  # an outside package wins a name conflict with a bundled one
        entries = [entry for entry in entries if not is_bundled_entry(entry)] or entries
    if len(entries) > 1:
        owners = " and ".join(repr(get_package_name(entry)) for entry in entries)
        raise PluginError(f"the packages {owners} both claim the name {entries[0].name!r}; uninstall one")
    return entries[0]


def is_bundled_entry(entry: EntryPoint) -> bool:
    return any(marker.dist is entry.dist for marker in _scan_entry_points().get(BUNDLED_GROUP, ()))


def format_install_hint(plugin: str) -> str:
    return f"if it is a plugin, install its package, which by convention is opweld-{plugin}"
