"""Named selections of passes and kernels."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from opweld.errors import OptionError, PluginError, format_unknown_name
from opweld.plugins import discovery

PASS_SETS_GROUP = "opweld.pass_sets"
FORMAT_VERSION = 1
EVERYTHING = "*"
BUILT_IN = ("none", "default")


@dataclass(frozen=True)
class PassSet:
    """`add` and `drop` name plugins, passes or kernels. `order` lists passes that must run in that order."""

    extends: str | os.PathLike[str] | None = "none"
    add: Sequence[str] = ()
    drop: Sequence[str] = ()
    order: Sequence[str] = ()
    config: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if any(isinstance(names, str) for names in (self.add, self.drop, self.order)):
            raise TypeError("`add`, `drop` and `order` must be lists of names; got a string")


def list_required_plugins() -> list[str]:
    return list(discovery.list_entry_points(discovery.IN_EVERY_SET_GROUP))


def resolve_chain(name: str | os.PathLike[str] | PassSet) -> list[PassSet]:
    """The set and those that it extends, base first."""
    if isinstance(name, PassSet):
        return [name] if name.extends is None else [*resolve_chain(name.extends), name]
    chain: dict[str, PassSet] = {}
    current: str | None = os.fspath(name)
    directory = Path()
    while current is not None:
        if current.lower().endswith(".toml"):
            current = os.path.realpath(directory / current)
            directory = Path(current).parent
        if current in chain:
            raise OptionError("pass sets extend each other in a cycle: " + " extends ".join([*chain, current]))
        chain[current] = _read_file(current) if Path(current).is_absolute() else _load_published_set(current)
        base = chain[current].extends
        current = None if base is None else os.fspath(base)
    return list(chain.values())[::-1]


def _load_published_set(name: str) -> PassSet:
    published = discovery.list_entry_points(PASS_SETS_GROUP)
    if name in BUILT_IN:
        for entry in published.get(name, ()):
            raise PluginError(f"{discovery.get_package_name(entry)!r} claims the pass set {name!r}, which is built in")
        return PassSet(None, list_required_plugins()) if name == "none" else PassSet(add=(EVERYTHING,))
    if name not in published:
        raise OptionError(
            format_unknown_name("pass set", name, [*BUILT_IN, *published])
            + " (other sets come with the packages that publish them)"
        )
    entry = discovery.select_entry_point(published[name])
    try:
        pass_set = entry.load()
    except (Exception, SystemExit) as error:
        raise PluginError(f"pass set {name!r} ({entry.value}) failed to load: {error!r}") from error
    if not isinstance(pass_set, PassSet):
        raise PluginError(f"pass set {name!r} ({entry.value}) is no opweld.PassSet")
    return pass_set


def _read_file(path: str) -> PassSet:
    import tomllib  # noqa: PLC0415 - slow to import

    try:
        table = tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise OptionError(f"cannot read the pass set {path!r}: {error}") from error
    if (version := table.pop("format", FORMAT_VERSION)) != FORMAT_VERSION:
        raise OptionError(f"{path}: format {version!r} is not known; this opweld reads format {FORMAT_VERSION}")
    keys = [item.name for item in fields(PassSet)]
    for key, value in table.items():
        if key not in keys:
            raise OptionError(f"{path}: {format_unknown_name('key', key, keys)}")
        if key == "extends":
            expected, is_valid = "a name", isinstance(value, str)
        elif key == "config":
            expected, is_valid = (
                "a table per pass",
                isinstance(value, dict) and all(type(v) is dict for v in value.values()),
            )
        else:
            expected, is_valid = "a list of names", isinstance(value, list) and all(type(v) is str for v in value)
        if not is_valid:
            raise OptionError(f"{path}: {key!r} must be {expected}; got {value!r}")
    return PassSet(**table)
