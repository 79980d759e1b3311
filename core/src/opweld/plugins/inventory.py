"""Lists the installed plugins and pass sets, including plugins that fail to load."""

from dataclasses import dataclass, field, replace
from importlib.metadata import EntryPoint

from opweld.errors import PluginError
from opweld.options import SessionOptions
from opweld.plugins import discovery, pass_sets
from opweld.plugins.discovery import Plugin
from opweld.plugins.names import find_duplicate_names, resolve_name_conflicts
from opweld.plugins.selection import PassSetFilter, Selection, select


@dataclass
class PluginListing:
    """`state` is "on", "partial" (a pass is skipped), "off" (not in the set), "disabled" (not imported) or "broken"."""

    name: str
    package: str
    version: str
    summary: str
    state: str
    problem: str = ""
    operators: list[str] = field(default_factory=list)
    passes: dict[str, bool] = field(default_factory=dict)  # maps each name to whether it is enabled
    kernels: dict[str, bool] = field(default_factory=dict)
    stages: dict[str, str] = field(default_factory=dict)  # of each pass
    positions: dict[str, int] = field(default_factory=dict)  # of each pass that runs, among all that do


def list_plugins(options: SessionOptions) -> list[PluginListing]:
    """The state of each plugin in a session with `options`, once the broken plugins are disabled."""
    options = options.resolve_settings()
    name_filter, manager = PassSetFilter(options), discovery.Manager()
    listings, plugins = {}, {}
    for name, entries in discovery.list_entry_points(discovery.PLUGINS_GROUP).items():
        listing = listings[name] = _create_listing(entries)
        if name_filter.is_dropped(name):
            continue
        try:
            plugins[name] = manager.load(entries)
        except PluginError as error:
            listing.state, listing.problem = "broken", str(error)
    requested = [plugin for plugin in plugins.values() if name_filter.is_plugin_used(plugin)]
    for name, conflict in find_duplicate_names(resolve_name_conflicts(requested)):
        listings[name].state, listings[name].problem = "broken", str(conflict)
    broken_names = [name for name, listing in listings.items() if listing.state == "broken"]
    selection = select(replace(options, disabled_passes=[*options.disabled_passes, *broken_names]))
    for name, plugin in plugins.items():
        listing = listings[name]
        _fill_listing(listing, selection.plugins.get(name, plugin), selection)
        if listing.state == "off" and name_filter.is_plugin_used(plugin):
            listing.problem = "an outside plugin defines one of its operators"
    return list(listings.values())


def _fill_listing(listing: PluginListing, plugin: Plugin, selection: Selection) -> None:
    running = [(owner, item.name) for owner, item in selection.passes if item.name not in selection.unmet]
    listing.positions = {name: index for index, (owner, name) in enumerate(running) if owner == plugin.name}
    listing.stages = {item.name: item.stage for item in plugin.passes}
    listing.operators = [item.name for item in plugin.operators]
    listing.passes = {item.name: item.name in listing.positions for item in plugin.passes}
    kernel_names = {item.name for owner, item in selection.kernels if owner == plugin.name}
    listing.kernels = {item.name: item.name in kernel_names for item in plugin.kernels}
    if listing.state == "broken":
        return
    selected = [item.name for owner, item in selection.passes if owner == plugin.name]
    problems = selection.order_problems | selection.unmet
    listing.problem = "; ".join(f"pass {name!r}: {problems[name]}" for name in selected if name in problems)
    if plugin.name not in selection.plugins:
        listing.state = "off"
    else:
        listing.state = "on" if selection.unmet.keys().isdisjoint(selected) else "partial"


def list_pass_sets() -> list[str]:
    return list(dict.fromkeys([*pass_sets.BUILT_IN, *discovery.list_entry_points(pass_sets.PASS_SETS_GROUP)]))


def _create_listing(entries: list[EntryPoint]) -> PluginListing:
    entry = min(entries, key=discovery.is_bundled_entry)  # an outside package wins a name conflict
    if entry.dist is None:
        return PluginListing(entry.name, entry.value, "", "", "disabled")
    return PluginListing(
        entry.name, entry.dist.name, entry.dist.version, entry.dist.metadata.get("Summary", ""), "disabled"
    )
