"""Invalid ordering constraints, version bounds and OPWELD_DISABLE, in a session and in `opweld plugins`."""

import json
import re
import sys

import pytest

import opweld
from opweld import Pass, SessionOptions
from opweld.plugins.selection import select
from opweld.testing import assert_equivalent, parse

GRAPH = "(float[n,3] x) => (float[n,3] y) { y = Sin(x) }"


def make_source(*passes):
    return f"@hookimpl\ndef opweld_passes(): return [{', '.join(passes)}]"


def create_session():
    return opweld.InferenceSession(parse(GRAPH).model.SerializeToString())


@pytest.fixture
def get_listing(run_opweld):
    def get_plugin_listing(name, *arguments):
        status, text = run_opweld("plugins", "--json", *arguments)
        assert status == 0
        result = json.JSONDecoder().raw_decode(text)[0]
        return next(item for item in result["plugins"] if item["name"] == name) | {"order": result["order"]}

    return get_plugin_listing


@pytest.mark.parametrize(
    ("constraint", "message"),
    [
        ({"before": ["rms_nrom"]}, "`before` names the unknown pass 'rms_nrom'; did you mean 'rms_norm'"),
        ({"after": ["normalization"]}, "`after` names the plugin 'normalization'; .*'rms_norm'"),
        ({"before": ["float_map"]}, "names the kernel 'float_map'"),
    ],
)
def test_invalid_name_fails_a_test_and_warns_in_a_session(install_plugin, get_listing, caplog, constraint, message):
    with pytest.raises(AssertionError, match=message):
        assert_equivalent(GRAPH, plugins=[Pass("toy", [], **constraint)])
    install_plugin("toy", make_source(f"Pass('toy', [], **{constraint})"))
    caplog.clear()
    assert re.search(message, str(create_session().explain())) and re.search(message, caplog.text)
    listing = get_listing("toy")
    assert listing["state"] == "on" and re.search(message, listing["problem"])


def test_pass_of_an_absent_plugin_is_a_valid_name(caplog):
    assert_equivalent(GRAPH, plugins=[Pass("toy", [], before=["rms_norm", "vendor_gate_fusion"])])
    assert not caplog.text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [("after=['fc_fuse']", "its stage is later"), ("'combine', after=['fc_enable'], before=['fc_fuse']", "cycle")],
)
def test_unorderable_pass_is_skipped_with_the_reason(install_plugin, get_listing, caplog, arguments, message):
    install_plugin("toy", make_source(f"Pass('impossible', lambda context: 1 / 0, {arguments})", "Pass('valid', [])"))
    assert message in str(create_session().explain()) and message in caplog.text
    listing = get_listing("toy")
    assert (listing["state"], listing["passes"]) == ("partial", {"impossible": False, "valid": True})
    assert message in listing["problem"]


def test_listing_has_the_order_and_state_of_a_session(get_listing, run_opweld):
    listing = get_listing("int8", "--pass-set", "none", "--precision", "int8")
    passes = select(SessionOptions(pass_set="none", precision="int8")).passes
    assert listing["state"] == "on"
    assert [(stage, name) for stage, names in listing["order"].items() for name in names] == [
        (item.stage, item.name) for _, item in passes
    ]
    assert re.search(r"combine +fc_fuse, ", run_opweld("plugins", "--pass-set", "onednn")[1])


@pytest.mark.parametrize(
    ("requirement", "is_compatible"),
    [
        ("opweld-core<0.1", False),
        ("opweld>=99", False),
        ("opweld-native[numba]>=99", False),
        ("opweld-core>=0.1,<99", True),
        ("opweld-core>=99; extra == 'next'", True),
    ],
)
def test_version_bounds_are_checked_before_import(install_plugin, get_listing, tmp_path, requirement, is_compatible):
    module = install_plugin("toy", make_source())
    with next(tmp_path.glob("*/*.dist-info/METADATA")).open("a") as file:
        file.write(f"Requires-Dist: {requirement}\n")
    assert get_listing("toy")["state"] == ("on" if is_compatible else "broken")
    assert (module in sys.modules) == is_compatible
    if not is_compatible:
        with pytest.raises(
            opweld.PluginError, match=rf"1\.2 requires opweld.*(99|0\.1), but .* {opweld.__version__} is"
        ):
            create_session()


def test_environment_variable_disables_plugins_and_passes(install_plugin, get_listing, monkeypatch, caplog):
    install_plugin("faulty", "import no_such_module")
    monkeypatch.setenv("OPWELD_DISABLE", "faulty, fc_enable,uninstalled")
    names = {item.name for item in create_session().explain().passes}
    assert "fc_fuse" in names and "fc_enable" not in names
    assert "'uninstalled' in OPWELD_DISABLE" in caplog.text
    assert get_listing("faulty")["state"] == "disabled"
