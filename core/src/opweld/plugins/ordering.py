"""Orders the passes of outside plugins relative to the bundled ones, and validates their constraints."""

import functools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from opweld.errors import suggest_name
from opweld.plugins.discovery import Plugin
from opweld.rewrite.passes import OrderError, Pass, order_passes

# The plugin, and the name, stage, phase, `after` and `before` of a pass.
type PassConstraints = tuple[str, str, str, str | None, tuple[str, ...], tuple[str, ...]]


def sort_passes(
    passes: Sequence[tuple[str, Pass]], chains: Iterable[Sequence[str]] = (), preferred: Collection[str] = ()
) -> list[tuple[str, Pass]]:
    """`order_passes`, memoized on the fields that determine the order."""
    by_name = {item.name: (plugin, item) for plugin, item in passes}
    constraints = tuple(
        (plugin, item.name, item.stage, item.phase, tuple(item.after), tuple(item.before)) for plugin, item in passes
    )
    return [by_name[name] for name in _sort_pass_names(constraints, tuple(map(tuple, chains)), frozenset(preferred))]


@functools.lru_cache(maxsize=64)
def _sort_pass_names(
    constraints: tuple[PassConstraints, ...], chains: tuple[tuple[str, ...], ...], preferred: frozenset[str]
) -> tuple[str, ...]:
    passes = [
        (plugin, Pass(name, (), stage, after, before, phase=phase))
        for plugin, name, stage, phase, after, before in constraints
    ]
    return tuple(item.name for _, item in order_passes(passes, chains, preferred))


def list_preferred_passes(plugins: Sequence[Plugin]) -> set[str]:
    """The outside passes that precede the bundled passes of their stage, so that a new one cannot take their patterns.

    A pass that may consume what a bundled pass produces is ordered by name instead.
    """
    fused_ops = {
        item.name for plugin in plugins if plugin.is_bundled for item in plugin.operators if "." not in item.name
    }

    def is_preferred(item: Pass) -> bool:
        if callable(item.body):
            return item.stage == "fuse"
        return all(rule.ops.isdisjoint(fused_ops) for rule in item.rules)

    return {item.name for plugin in plugins if not plugin.is_bundled for item in plugin.passes if is_preferred(item)}


def remove_impossible_constraints(
    passes: list[tuple[str, Pass]], outside_names: Collection[str]
) -> tuple[list[tuple[str, Pass]], dict[str, str]]:
    """Clears `after` and `before` of each outside pass that cannot be ordered. Also returns the reason for each."""
    reasons: dict[str, str] = {}
    while constrained := [item for _, item in passes if item.name in outside_names and (item.after or item.before)]:
        try:
            sort_passes(passes)
            break
        except OrderError as error:
            causes = [
                item for item in constrained if item.name in error.names and error.names & {*item.after, *item.before}
            ]
            if not causes:
                raise
            reasons[causes[0].name] = f"its `after` or `before` cannot be satisfied: {error}"
            passes = [
                (plugin, replace(item, after=(), before=()) if item is causes[0] else item) for plugin, item in passes
            ]
    return passes, reasons


def describe_invalid_constraints(item: Pass, plugins: Mapping[str, Plugin]) -> Iterator[str]:
    """Describes each name in `after` and `before` that is a plugin's, a kernel's, or a misspelling of a pass's.

    Any other unknown name may belong to a plugin that is not installed.
    """
    pass_names = {other.name for plugin in plugins.values() for other in plugin.passes}
    for argument, names in (("after", item.after), ("before", item.before)):
        for name in (name for name in names if name not in pass_names):
            if name in plugins:
                own_passes = [other.name for other in plugins[name].passes]
                yield f"`{argument}` names the plugin {name!r}; expected a pass, and that plugin has {own_passes}"
            elif suggestion := suggest_name(name, pass_names - {item.name}):
                yield f"`{argument}` names the unknown pass {name!r}; did you mean {suggestion!r}?"
            elif any(kernel.name == name for plugin in plugins.values() for kernel in plugin.kernels):
                yield f"`{argument}` names the kernel {name!r}; expected a pass"
