"""Resolves name conflicts: all plugins share one namespace each for operators, passes and kernels."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace

from opweld.errors import PluginError
from opweld.plugins.discovery import Plugin

logger = logging.getLogger("opweld")


def resolve_name_conflicts(plugins: Sequence[Plugin]) -> list[Plugin]:
    """Returns `plugins` with each name conflict between a bundled and an outside plugin resolved for the latter.

    A bundled pass or kernel becomes PLUGIN.NAME. An operator cannot be renamed, so its plugin is excluded.
    """
    outside = [plugin for plugin in plugins if not plugin.is_bundled]
    operators = {item.name: plugin.name for plugin in outside for item in plugin.operators}
    passes = {item.name for plugin in outside for item in plugin.passes}
    kernels = {item.name for plugin in outside for item in plugin.kernels}
    bundled = [plugin for plugin in plugins if plugin.is_bundled]
    renamed = {
        item.name: f"{plugin.name}.{item.name}" for plugin in bundled for item in plugin.passes if item.name in passes
    }

    def rename_passes(names: Sequence[str]) -> list[str]:
        return [renamed.get(name, name) for name in names]

    result = outside
    for plugin in bundled:
        if conflict := next((item.name for item in plugin.operators if item.name in operators), None):
            logger.warning(
                "leaving out the plugin %r, since %r also defines %r", plugin.name, operators[conflict], conflict
            )
            continue
        renamed_passes = [
            replace(
                item,
                name=rename_passes([item.name])[0],
                after=rename_passes(item.after),
                before=rename_passes(item.before),
                needs=rename_passes(item.needs),
            )
            for item in (plugin.passes if renamed else ())
        ]
        renamed_kernels = [
            replace(item, name=f"{plugin.name}.{item.name}") if item.name in kernels else item
            for item in plugin.kernels
        ]
        result.append(replace(plugin, passes=renamed_passes or plugin.passes, kernels=renamed_kernels))
    return sorted(result, key=lambda plugin: plugin.name)


def find_duplicate_names(plugins: Sequence[Plugin]) -> Iterator[tuple[str, PluginError]]:
    """Yields the plugin's name and an error for each duplicate operator, pass or kernel name."""
    owners: dict[tuple[str, str], tuple[str, object]] = {}
    for plugin in plugins:
        for kind, components in (("operator", plugin.operators), ("pass", plugin.passes), ("kernel", plugin.kernels)):
            for component in components:
                owner, first = owners.setdefault((kind, component.name), (plugin.name, component))
                if owner != plugin.name:
                    problem = f"it claims the {kind} {component.name!r}, as does {owner!r}"
                    yield plugin.name, PluginError.from_plugin(plugin.name, problem)
                elif first is not component and kind != "kernel":  # one kernel may have a function per operator
                    yield (
                        plugin.name,
                        PluginError.from_plugin(plugin.name, f"it has the {kind} {component.name!r} twice"),
                    )
