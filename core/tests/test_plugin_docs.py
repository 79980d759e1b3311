"""Runs the code in the pages for plugin authors."""

import re
from pathlib import Path

import pytest

import opweld.testing
from opweld.plugins.pass_sets import PASS_SETS_GROUP
from opweld.plugins.selection import select

DOCS = Path(__file__).parents[2] / "docs"


def read_code_blocks(page, language):
    return re.findall(
        rf"^```{language}\n(.*?)^```", (DOCS / page).read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE
    )


def run_tests(source):
    namespace = {}
    exec(source, namespace)
    tests = [function for name, function in namespace.items() if name.startswith("test_")]
    assert tests
    for test in tests:
        test()
    return namespace


@pytest.mark.parametrize("is_native", [False, True])
def test_the_tutorial(install_plugin, is_native, tmp_path, monkeypatch):
    example, plugin, tests, native_kernel = read_code_blocks("tutorial.md", "python")
    install_plugin("scores", plugin + native_kernel * is_native)
    run_tests(tests)
    monkeypatch.chdir(tmp_path)
    exec(example, {})
    (step,) = opweld.InferenceSession("example.onnx").explain().steps
    assert (step.plugin, step.native) == ("scores", is_native)


def test_the_second_tutorial(install_plugin):
    _, plugin, tests = read_code_blocks("tutorial-real-model.md", "python")
    install_plugin("turn", plugin)
    run_tests(tests)


def test_a_rule_without_an_operator_of_its_own(install_plugin):
    *_, plugin, tests = read_code_blocks("plugin-api.md", "python")
    install_plugin("my-rms", plugin)
    run_tests(tests)


@pytest.mark.parametrize("index", [0, 1], ids=["several roots", "onnxscript"])
def test_the_self_contained_examples_of_the_api(index):
    run_tests(read_code_blocks("plugin-api.md", "python")[index])


def test_the_fusion_in_the_readme(install_plugin):
    install_plugin("lora", read_code_blocks("../README.md", "python")[0])
    text = """(float[n,8] x, float[8,6] W, float[8,2] A, float[2,6] B) => (float[] y)
        { base = MatMul(x, W) low = MatMul(x, A) update = MatMul(low, B) y = Add(base, update) }"""
    opweld.testing.assert_fuses(text, ["FC"])


def test_links_resolve():
    for page in (*DOCS.glob("*.md"), *DOCS.parent.glob("*.md"), *DOCS.parent.glob("plugins/*/README.md")):
        for path, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text(encoding="utf-8")):
            target = page.parent / path if path else page
            assert target.exists(), f"{page}: {path}"
            if anchor:
                titles = re.findall(r"(?m)^#+ (.*)", target.read_text(encoding="utf-8"))
                slugs = [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
                assert anchor in slugs, f"{page}: {path}#{anchor}"


def test_the_pass_sets(install_plugin, tmp_path):
    (tmp_path / "set.toml").write_text(read_code_blocks("pass-sets.md", "toml")[0])
    install_plugin("serving", *read_code_blocks("pass-sets.md", "python"), PASS_SETS_GROUP, "SERVING")
    for name in (tmp_path / "set.toml", "serving"):
        passes = [item.name for _, item in select(opweld.SessionOptions(pass_set=name)).passes]
        assert passes.index("fc_reshape") < passes.index("elementwise_chains")
