"""Selects a session's passes and kernels, and imports only the plugins that provide them."""

import difflib
import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from opweld.errors import Decline, OptionError, OpweldError, PluginError, format_unknown_name, suggest_name
from opweld.ir.builder import Extensions
from opweld.ir.graph import Node
from opweld.ir.operators import Operator, Rows, get_standard_schema
from opweld.options import SessionOptions
from opweld.plugins import discovery, ordering, pass_sets
from opweld.plugins.discovery import Plugin
from opweld.plugins.kernels import Kernel
from opweld.plugins.names import find_duplicate_names, resolve_name_conflicts
from opweld.plugins.pass_sets import EVERYTHING, PassSet
from opweld.rewrite.passes import Pass

MISSPELLING_SIMILARITY = 0.8
DECLARED_ATTRIBUTES = "*"
DISABLE_VARIABLE = "OPWELD_DISABLE"
DEFAULT_PRECISION = SessionOptions().precision

logger = logging.getLogger("opweld")


@dataclass(frozen=True)
class Selection:
    """Passes (in order) and kernels, each with the name of its plugin."""

    operators: dict[str, Operator]
    operator_owners: dict[str, str]
    passes: list[tuple[str, Pass]]
    kernels: list[tuple[str, Kernel]]
    config: dict[str, dict[str, Any]]
    unmet: dict[str, str]  # the passes that cannot run, each with the reason
    extensions: Extensions
    plugins: dict[str, Plugin]  # the enabled ones
    order_problems: dict[str, str]  # by outside pass, what is wrong with its `after` or `before`


class PassSetFilter:
    """Which plugins, passes and kernels the options enable. It uses only names, and so imports no plugin."""

    def __init__(self, options: SessionOptions, extra_names: Sequence[str] = ()) -> None:
        self.sets = [
            *pass_sets.resolve_chain(options.pass_set),
            PassSet(add=extra_names),
            PassSet(drop=options.disabled_passes),
        ]
        self.environment_names = os.environ.get(DISABLE_VARIABLE, "").replace(",", " ").split()

    def is_enabled(self, *names: str) -> bool:
        """The last set that lists one of `names` decides. Within a set, earlier `names` take precedence."""
        if self.environment_names and any(name in names for name in self.environment_names):
            return False
        for item in reversed(self.sets):
            for name in (*names, EVERYTHING):
                if name in item.drop or name in item.add:
                    return name not in item.drop
        return False

    def is_plugin_used(self, plugin: Plugin) -> bool:
        return self.is_enabled(plugin.name) or any(
            self.is_enabled(part.name, plugin.name) for part in _list_components(plugin)
        )

    def is_dropped(self, plugin: str) -> bool:
        """Whether `plugin` is explicitly disabled, and so must not be imported."""
        is_listed = plugin in self.environment_names or any(plugin in item.drop for item in self.sets)
        return is_listed and not self.is_enabled(plugin)

    def enable_by_default(self, names: Sequence[str]) -> None:
        """Enable `names`, unless a pass set drops them."""
        self.sets.insert(0, PassSet(add=names))


class _Loader:
    """Imports plugins on demand."""

    def __init__(self, name_filter: PassSetFilter, extra: Sequence[Plugin]) -> None:
        self._filter, self._manager = name_filter, discovery.Manager()
        self.available = discovery.list_entry_points(discovery.PLUGINS_GROUP)
        self.loaded = {plugin.name: plugin for plugin in extra}
        self.failures: dict[str, PluginError] = {}  # of plugins that the set may not need

    def load_enabled(self) -> None:
        for name in self.available:
            if name not in self.loaded and self._filter.is_enabled(name):
                self.loaded[name] = self._manager.load(self.available[name])

    def load_remaining(self) -> None:
        for name in self.available.keys() - self.loaded.keys() - self.failures.keys():
            try:
                self.loaded |= {} if self._filter.is_dropped(name) else {name: self._manager.load(self.available[name])}
            except PluginError as error:
                self.failures[name] = error

    def list_names(self) -> set[str]:
        parts = ((plugin.name, part.name) for plugin in self.loaded.values() for part in _list_components(plugin))
        return {*self.available, *self.loaded, *(name for pair in parts for name in (pair[1], ".".join(pair)))}


def select(options: SessionOptions, extra: Sequence[Plugin] = ()) -> Selection:
    """`extra` plugins need not be installed, and are part of any pass set."""
    options.check()
    name_filter = PassSetFilter(options, [plugin.name for plugin in extra])
    loader, is_enabled = _Loader(name_filter, extra), name_filter.is_enabled
    loader.load_enabled()
    unresolved = _check_names(name_filter, loader)
    if options.precision != DEFAULT_PRECISION:
        _enable_precision(options.precision, name_filter, loader)
    loaded_plugins = [loader.loaded[name] for name in sorted(loader.loaded)]
    enabled_plugins = resolve_name_conflicts(
        [plugin for plugin in loaded_plugins if name_filter.is_plugin_used(plugin)]
    )
    for _, conflict in find_duplicate_names(enabled_plugins):
        raise conflict

    passes = [
        (plugin.name, item)
        for plugin in enabled_plugins
        for item in plugin.passes
        if is_enabled(item.name, plugin.name)
    ]
    outside_names = {item.name for plugin in enabled_plugins if not plugin.is_bundled for item in plugin.passes}
    passes, unorderable = ordering.remove_impossible_constraints(passes, outside_names)
    order_problems = (
        _check_constraints([item for _, item in passes if item.name in outside_names], loader) | unorderable
    )
    for plugin_name, item in passes:
        if problem := order_problems.get(item.name):
            action = "skipping" if item.name in unorderable else "ignoring a constraint of"
            logger.warning("plugin %r: %s the pass %r: %s", plugin_name, action, item.name, problem)
    enabled_names = {plugin.name for plugin in enabled_plugins}
    enabled_names |= {item.name for _, item in passes} - unorderable.keys()
    unmet = unorderable | {
        item.name: reason for _, item in passes if (reason := _describe_missing_dependency(item, enabled_names, loader))
    }
    if options.precision != DEFAULT_PRECISION:
        _check_precision(options.precision, [item for _, item in passes], unmet, loader)
    definitions = {item.name: (plugin, item) for plugin in enabled_plugins for item in plugin.operators}
    kernels = [
        (plugin.name, _resolve_attributes(item, plugin, definitions))
        for plugin in enabled_plugins
        for item in plugin.kernels
    ]
    return Selection(
        {name: _wrap_rows_errors(item, plugin.name) for name, (plugin, item) in definitions.items()},
        {name: plugin.name for name, (plugin, _) in definitions.items()},
        ordering.sort_passes(
            passes, [item.order for item in name_filter.sets], ordering.list_preferred_passes(enabled_plugins)
        ),
        [(plugin, item) for plugin, item in kernels if is_enabled(item.name, plugin)],
        _merge_config(loaded_plugins, enabled_plugins, name_filter.sets, unresolved),
        unmet,
        _collect_extension_attributes([item for _, item in kernels]),
        {plugin.name: plugin for plugin in enabled_plugins},
        order_problems,
    )


def _check_constraints(passes: Sequence[Pass], loader: _Loader) -> dict[str, str]:
    """By pass, the invalid names in its `after` and `before`."""
    known = {item.name for plugin in loader.loaded.values() for item in plugin.passes}
    unresolved = [item for item in passes if not known.issuperset([*item.after, *item.before])]
    if unresolved:  # a pass of a plugin that is not in the set?
        loader.load_remaining()
    problems = {item.name: "; ".join(ordering.describe_invalid_constraints(item, loader.loaded)) for item in unresolved}
    return {name: problem for name, problem in problems.items() if problem}


def _check_names(name_filter: PassSetFilter, loader: _Loader) -> list[str]:
    """Raises OptionError for an unknown name. Returns the names that may belong to disabled plugins."""
    named = (name for item in name_filter.sets for name in (*item.add, *item.drop, *item.order, *item.config))
    listed_names = dict.fromkeys(name for name in named if name != EVERYTHING)
    if loader.available.keys() >= {*listed_names, *name_filter.environment_names}:
        return []
    if not loader.list_names().issuperset([*listed_names, *name_filter.environment_names]):
        loader.load_remaining()  # it may be a pass of a plugin that is otherwise not in the set
    known, dropped = loader.list_names(), set(filter(name_filter.is_dropped, loader.available))
    for name in name_filter.environment_names:
        if name not in known:  # not an error, since one environment may serve several installations
            logger.warning("ignoring %r in %s: no pass, kernel or plugin has that name", name, DISABLE_VARIABLE)
    unresolved = [name for name in listed_names if name not in known]
    for name in unresolved:
        if loader.failures:
            raise loader.failures[min(loader.failures)]
        # It may be part of a disabled plugin, which must not be imported to find out.
        if not dropped or difflib.get_close_matches(name, known - dropped, cutoff=MISSPELLING_SIMILARITY):
            if suggestion := suggest_name(name, known):
                raise OptionError(f"unknown pass, kernel or plugin {name!r}; did you mean {suggestion!r}?")
            raise OptionError(f"unknown pass, kernel or plugin {name!r}; {discovery.format_install_hint(name)}")
        logger.warning("ignoring %r, which none of the enabled plugins has", name)
    return unresolved


def _enable_precision(precision: str, name_filter: PassSetFilter, loader: _Loader) -> None:
    def list_providers() -> list[tuple[str, Pass]]:
        passes = ((plugin.name, item) for plugin in loader.loaded.values() for item in plugin.passes)
        return [(plugin, item) for plugin, item in passes if item.precision == precision]

    if not list_providers():
        loader.load_remaining()
    enabled_providers = [
        (plugin, item) for plugin, item in list_providers() if name_filter.is_enabled(item.name, plugin)
    ]
    for plugin, item in enabled_providers or list_providers():
        name_filter.enable_by_default([*item.needs] if enabled_providers else [plugin, *item.needs])
    loader.load_enabled()


def _describe_missing_dependency(item: Pass, enabled_names: set[str], loader: _Loader) -> str | None:
    for name in item.needs:
        if name not in enabled_names:
            return f"it needs {name!r}, which is " + (
                "off" if name in loader.list_names() else f"missing; {discovery.format_install_hint(name)}"
            )
    return None


def _check_precision(precision: str, passes: Sequence[Pass], unmet: Mapping[str, str], loader: _Loader) -> None:
    providers = [item.name for item in passes if item.precision == precision]
    if not providers:
        provided = {item.precision for plugin in loader.loaded.values() for item in plugin.passes if item.precision}
        if precision in provided:
            raise OptionError(f"every pass that provides the precision {precision!r} is disabled; enable one")
        raise OptionError(
            f"unknown precision {precision!r}; expected one of {[DEFAULT_PRECISION, *sorted(provided)]}, "
            f"or enable or install the plugin opweld-{precision}"
        )
    if unmet.keys() >= set(providers):
        raise OptionError(
            f"the pass {providers[0]!r} cannot provide the precision {precision!r}: {unmet[providers[0]]}"
        )


def _wrap_rows_errors(operator: Operator, plugin: str) -> Operator:
    """Attributes an exception in `operator.rows` to `plugin`, and not to the plugin whose pass calls it."""

    def call_rows(node: Node) -> Rows | None:
        try:
            return operator.rows(node) if operator.rows else None
        except Decline, OpweldError:
            raise
        except Exception as error:
            raise PluginError.from_plugin(plugin, f"`rows` of {operator.name} failed on {node}: {error!r}") from error

    return replace(operator, rows=call_rows) if operator.rows else operator


def _collect_extension_attributes(kernels: Sequence[Kernel]) -> Extensions:
    attributes_by_op: dict[str, set[str] | None] = {}
    for item in kernels:
        for op in item.ops:
            known = attributes_by_op.get(op, set())
            attributes_by_op[op] = None if known is None or item.attributes is None else known.union(item.attributes)
    return attributes_by_op


def _resolve_attributes(kernel: Kernel, owner: Plugin, definitions: Mapping[str, tuple[Plugin, Operator]]) -> Kernel:
    """Expands "*" in `kernel.attributes`, which is the default for a kernel of its own plugin's operators."""
    defined = [definitions[op] for op in kernel.ops if op in definitions]
    is_default = kernel.attributes is None and any(plugin is owner and item.schema for plugin, item in defined)
    names = (DECLARED_ATTRIBUTES,) if is_default else kernel.attributes or ()
    if DECLARED_ATTRIBUTES not in names:
        return kernel
    # An outside operator that has taken a bundled one's name is not the one that a bundled kernel implements.
    schemas = [item.schema for plugin, item in defined if item.schema and (plugin.is_bundled or not owner.is_bundled)]
    schemas += filter(None, map(get_standard_schema, kernel.ops))
    expanded = set(names).union(*(schema.attributes for schema in schemas))
    return replace(kernel, attributes=tuple(expanded - {DECLARED_ATTRIBUTES}))


def _list_components(plugin: Plugin) -> list[Pass | Kernel]:
    return [*plugin.passes, *plugin.kernels]


def _merge_config(
    loaded: Sequence[Plugin], enabled_plugins: Sequence[Plugin], sets: Sequence[PassSet], unresolved: Sequence[str]
) -> dict[str, dict[str, Any]]:
    config = {item.name: dict(item.config) for plugin in (*loaded, *enabled_plugins) for item in plugin.passes}
    for pass_set in sets:
        for name in (*pass_set.order, *pass_set.config):
            if name not in config and name not in unresolved:
                raise OptionError(format_unknown_name("pass", name, config))
        for name, settings in pass_set.config.items():
            for key, value in settings.items() if name in config else ():
                if key not in config[name]:
                    raise OptionError(format_unknown_name(f"setting of {name}:", key, config[name]))
                expected_type = type(config[name][key])
                if type(value) is not expected_type and (expected_type, type(value)) != (float, int):
                    raise OptionError(f"the setting {key!r} of {name} must be {expected_type.__name__}, not {value!r}")
                config[name][key] = value
    return config
