"""Pass sets, and how they and the options select passes and kernels."""

import sys

import pytest

from opweld import OptionError, PluginError, SessionOptions
from opweld.plugins.pass_sets import PASS_SETS_GROUP
from opweld.plugins.selection import select

TOY = """
@kernel("Neg")
def toy_kernel(node): return np.negative
@hookimpl
def opweld_kernels(): return [toy_kernel]
@hookimpl
def opweld_passes(): return [Pass("toy_a", [], config={"limit": 3, "fraction": 0.5}), Pass("toy_b", [])]
"""


def select_set(pass_set="default", disabled=()):
    return select(SessionOptions(pass_set=pass_set, disabled_passes=list(disabled)))


def get_plugin_names(selection):
    return {plugin for plugin, _ in [*selection.passes, *selection.kernels]}


def list_toy_components(selection):
    return [item.name for plugin, item in [*selection.passes, *selection.kernels] if plugin == "toy"]


@pytest.fixture
def write_toml(install_plugin, tmp_path):
    install_plugin("toy", TOY)

    def write_file(text, name="set.toml", encoding="utf-8"):
        (tmp_path / name).write_text(text, encoding=encoding)
        return tmp_path / name

    return write_file


def test_the_built_in_sets(install_plugin):
    module = install_plugin("toy", TOY)
    required = {"reference", "standard-ops", "ml", "text", "microsoft-ops", "block-quant"}
    assert get_plugin_names(select_set("none")) == required
    onednn_plugins = {"simplify", "matmul-transpose-reshape", "fc-enable", "squeeze-reshape"}
    assert get_plugin_names(select_set("onednn")) == required | onednn_plugins
    assert module not in sys.modules
    assert list_toy_components(select_set()) == ["toy_a", "toy_b", "toy_kernel"]


@pytest.mark.parametrize(
    ("name", "expected"), [("toy", []), ("toy_a", ["toy_b", "toy_kernel"]), ("toy_kernel", ["toy_a", "toy_b"])]
)
def test_disabling_a_plugin_a_pass_or_a_kernel(install_plugin, name, expected):
    install_plugin("toy", TOY)
    assert list_toy_components(select_set(disabled=[name])) == expected


def test_a_published_set_extends_another(install_plugin):
    install_plugin("toy", TOY)
    install_plugin(
        "base", "SET = PassSet('onednn', add=['toy'], config={'toy_a': {'limit': 7}})", PASS_SETS_GROUP, "SET"
    )
    install_plugin(
        "custom", "SET = PassSet('base', drop=['fc-enable'], order=['toy_b', 'toy_a'])", PASS_SETS_GROUP, "SET"
    )
    selection = select_set("custom")
    assert list_toy_components(selection) == ["toy_b", "toy_a", "toy_kernel"]
    assert "fc-enable" not in get_plugin_names(selection) and "simplify" in get_plugin_names(selection)
    assert selection.config["toy_a"] == {"limit": 7, "fraction": 0.5}


def test_file_adds_one_pass_and_extends_a_relative_path(write_toml):
    write_toml('add = ["toy_a"]\r\n[config.toy_a]\r\nfraction = 1', "base.toml", "utf-8-sig")
    selection = select_set(write_toml('extends = "base.toml"'))
    assert list_toy_components(selection) == ["toy_a"]
    assert selection.config["toy_a"]["fraction"] == 1


def test_later_set_overrides_earlier_set(write_toml):
    write_toml('extends = "default"\ndrop = ["toy"]', "base.toml")
    path = write_toml('extends = "base.toml"\nadd = ["toy"]\ndrop = ["toy_b"]')
    assert list_toy_components(select_set(path)) == ["toy_a", "toy_kernel"]
    assert list_toy_components(select_set(path, ["toy"])) == []


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('extends = "onedn"', "did you mean 'onednn'"),
        ('add = ["toy_kernal"]', "did you mean 'toy_kernel'"),
        ('drop = ["fc_enabel"]', "did you mean 'fc_enable'"),
        ('order = ["toy_a", "toy_bb"]', "did you mean 'toy_b'"),
        ('order = ["toy_a", "simplify"]', "unknown pass 'simplify'"),
        ('ad = ["toy"]', "did you mean 'add'"),
        ('add = "toy"', "must be a list of names"),
        ("[config.toy_a]\nlimt = 1", "did you mean 'limit'"),
        ('[config.toy_a]\nlimit = "1"', "must be int"),
        ('extends = "set.toml"', "cycle"),
        ('extends = "absent.toml"', "cannot read the pass set"),
        ("add = [", "cannot read the pass set"),
        ("format = 2", "format 2 is not known"),
        ('extends = "default"\norder = ["fc_enable", "fc_fuse"]', "cycle.*fc_enable"),
    ],
)
def test_invalid_file_error_names_the_cause(write_toml, text, message):
    with pytest.raises(OptionError, match=message):
        select_set(write_toml(text))


def test_misspelt_option_suggests_the_nearest_name():
    with pytest.raises(OptionError, match="did you mean 'default'"):
        select_set("defualt")
    with pytest.raises(OptionError, match="did you mean 'fc-enable'"):
        select_set(disabled=["fc-enabel"])


def test_two_plugins_with_one_pass_are_both_named_and_either_can_be_disabled(install_plugin):
    install_plugin("toy", TOY)
    install_plugin("copy", TOY)
    with pytest.raises(PluginError, match=r"'toy'.*'toy_a'.*'copy'"):
        select_set()
    assert "copy" in get_plugin_names(select_set(disabled=["toy"]))
    assert "toy" in get_plugin_names(select_set(disabled=["copy"]))


def test_two_packages_with_one_name_are_both_named(install_plugin):
    install_plugin("toy", TOY, package="first")
    install_plugin("toy", TOY, package="second")
    with pytest.raises(PluginError, match="'fake_first' and 'fake_second'"):
        select_set()


@pytest.mark.parametrize(
    ("name", "source", "message"),
    [
        ("custom", "raise OSError('no')", "failed to load"),
        ("custom", "SET = 3", "is no opweld.PassSet"),
        ("custom", "SET = PassSet(add='toy')", "lists of names"),
        ("default", "SET = PassSet()", "'fake_default'.*built in"),
    ],
)
def test_broken_published_set_raises_plugin_error(install_plugin, name, source, message):
    install_plugin(name, source, PASS_SETS_GROUP, "SET")
    with pytest.raises(PluginError, match=message):
        select_set(name)


def test_broken_plugin_outside_the_set_is_ignored(install_plugin, write_toml):
    install_plugin("broken", "raise ImportError('no')")
    assert list_toy_components(select_set(write_toml('add = ["toy_a"]'))) == ["toy_a"]
    with pytest.raises(PluginError, match="'broken'"):
        select_set(write_toml('add = ["broken_plugin_pass"]'))


def test_components_of_disabled_plugin_are_ignored_but_misspelling_is_an_error(write_toml, caplog):
    path = write_toml('extends = "default"\norder = ["toy_b", "toy_a"]\n[config.toy_a]\nlimit = 1')
    assert list_toy_components(select_set(path, ["toy", "toy_kernel"])) == []
    assert "'toy_kernel'" in caplog.text
    with pytest.raises(OptionError, match="did you mean 'fc_fuse'"):
        select_set(disabled=["toy", "fc_fuze"])
