"""Pass-set files, optimized files and outside plugins refer to these names, so a rename must be deliberate.

The name of a kernel or rule is by default the name of its function. After an intended change, regenerate the
snapshot with `python tests/test_public_names.py`.
"""

import json
from pathlib import Path

import opweld
from opweld.plugins import discovery
from opweld.plugins.selection import select

SNAPSHOT_PATH = Path(__file__).with_name("public_names.json")


def load_plugins():
    manager = discovery.Manager()
    return [manager.load(entries) for entries in discovery.list_entry_points(discovery.BUNDLED_GROUP).values()]


def list_rule_names(pass_):
    return [] if callable(pass_.body) else [rule.name for rule in pass_.body]


def collect_public_names():
    return {
        plugin.name: {
            "operators": sorted(operator.name for operator in plugin.operators),
            "passes": {pass_.name: list_rule_names(pass_) for pass_ in plugin.passes},
            "kernels": {kernel.name: kernel.priority for kernel in plugin.kernels},
        }
        for plugin in load_plugins()
    }


def list_default_pass_order():
    return [pass_.name for _, pass_ in select(opweld.SessionOptions()).passes]


def test_public_names_match_the_snapshot():
    assert collect_public_names() == json.loads(SNAPSHOT_PATH.read_text())["plugins"]


def test_default_pass_order_matches_the_snapshot():
    assert list_default_pass_order() == json.loads(SNAPSHOT_PATH.read_text())["pass_order"]


def test_every_ordering_constraint_resolves():
    plugins = load_plugins()
    passes = {pass_.name: pass_ for plugin in plugins for pass_ in plugin.passes}
    for pass_ in passes.values():
        assert {*pass_.before, *pass_.after} <= passes.keys(), pass_.name
        assert {*pass_.needs} <= {*passes, *(plugin.name for plugin in plugins)}, pass_.name


if __name__ == "__main__":
    snapshot = {"pass_order": list_default_pass_order(), "plugins": collect_public_names()}
    SNAPSHOT_PATH.write_text(json.dumps(snapshot, indent=1, sort_keys=True) + "\n")
