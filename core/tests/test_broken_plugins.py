"""Every plugin failure raises an error that names the plugin and says how to disable it."""

import json
import sys

import numpy as np
import pytest

import opweld
from opweld.testing import parse

MODEL = parse("(float[n,3] x) => (float[n,3] y) { a = Sin(x)  y = Softmax(a) }").model.SerializeToString()
X = np.arange(6, dtype=np.float32).reshape(2, 3)


def make_hook_source(kind, item):
    return f"@hookimpl\ndef opweld_{kind}(): return [{item}]\n"


def make_pass_source(body):
    return f"def body(context):\n    sin, last = context.graph.nodes()\n    {body}\n" + make_hook_source(
        "passes", "Pass('p', body)"
    )


def make_rule_source(result):
    return f"@rule(lambda op, x: op.Sin(x))\ndef r(op, x): return {result}\n" + make_hook_source(
        "passes", "Pass('p', [r])"
    )


def make_kernel_source(result, op="Sin"):
    return f"@kernel({op!r}, priority=99)\ndef k(node): return {result}\n" + make_hook_source("kernels", "k")


def make_definition_source(result):
    """The kernel accepts the node only once, so the fusion applies and the definition then runs."""
    return (
        make_rule_source("op.Custom(x)")
        + "calls = iter([True])\n"
        + make_kernel_source("opweld.require(next(calls, False), 'already called') or np.sin", "Custom")
        + make_hook_source(
            "operators", f"opweld.Operator('Custom', lambda op, node: {result}, opweld.like_first_input)"
        )
    )


FAULTS = {
    "import": ("import no_such_module", "failed to load.*no_such_module"),
    "syntax": ("def (", "failed to load.*SyntaxError"),
    "exit": ("raise SystemExit(3)", "failed to load"),
    "no hooks": ("def opweld_passes(): return []", "no function that is marked"),
    "misspelt hook": ("@hookimpl\ndef opweld_pases(): return []", "opweld_pases"),
    "hook raises": ("@hookimpl\ndef opweld_passes(): 1 / 0", "ZeroDivisionError"),
    "hook's result": ("@hookimpl\ndef opweld_passes(): return [print]", "expected an opweld.Pass"),
    "one name twice": ("@hookimpl\ndef opweld_passes(): return [Pass('p', []), Pass('p', [])]", "'p' twice"),
    "pass raises": (make_pass_source("1 / 0"), "pass 'p' failed: ZeroDivisionError"),
    "pass exits": (make_pass_source("raise SystemExit"), "pass 'p' failed"),
    "cycle": (make_pass_source("sin.inputs = (last.output,)"), "invalid graph"),
    "changed in place": (make_pass_source("last.inputs = sin.inputs"), "changed in place"),
    "lost output": (make_pass_source("context.graph.outputs.clear()"), "invalid graph"),
    "cycle by replacing": (make_pass_source("context.replace(sin, last.output)"), "cycle"),
    "infinite loop": (
        make_pass_source("while True: context.replace(context.graph.nodes()[-1], context.op.like(last).output)"),
        "never stops",
    ),
    "undefined value": (make_rule_source("op.Tan(opweld.Value('undefined'))"), "no earlier node produces"),
    "too few inputs": (make_rule_source("op.Add(x)"), "Add with 1 inputs"),
    "another type": (make_rule_source("op.Cast(x, to=7)"), "replaces.*float32.*int64"),
    "another shape": (make_rule_source("op.Concat(x, x, axis=1)"), "replaces"),
    "no value": (make_rule_source("3"), "pass 'p' failed"),
    "infinite rewriting": (make_rule_source("op.Sin(x)"), "never stops rewriting.*'r'"),
    "unbounded growth": (make_rule_source("op.Sin(op.Sin(x))"), "never stops rewriting"),
    "prepare raises": (make_kernel_source("1 / 0"), "kernel 'k' failed"),
    "no implementation": (make_kernel_source("None"), "not a recipe or a function"),
    "no such family": (make_kernel_source("opweld.Recipe('unknown')"), "no kernel family 'unknown'"),
    "kernel raises": (make_kernel_source("lambda x: 1 / 0"), "kernel 'k' on Sin.*ZeroDivisionError"),
    "kernel's type": (make_kernel_source("lambda x: x.astype(float)"), r"gave float64\[2, 3\], not float32\[2, 3\]"),
    "kernel's fixed size": (make_kernel_source("lambda x: x[:, :2]"), r"gave float32\[2, 2\]"),
    "kernel's symbolic size": (make_kernel_source("lambda x: x[:1]"), r"gave float32\[1, 3\], not float32\[2, 3\]"),
    "kernel returns None": (make_kernel_source("lambda x: None"), "gave NoneType"),
    "kernel writes its input": (make_kernel_source("lambda x: np.sin(x, out=x)"), "read-only"),
    "definition raises": (make_definition_source("1 / 0"), "definition of Custom failed"),
    "recursive definition": (make_definition_source("op.Custom(node.input(0))"), "exceeds the depth"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_error_names_the_plugin_and_disabling_it_recovers(install_plugin, fault):
    source, message = FAULTS[fault]
    install_plugin("faulty", source)
    with pytest.raises(opweld.PluginError, match=f"(?s)^plugin 'faulty': .*{message}.*--disable faulty"):
        opweld.InferenceSession(MODEL).run(None, {"x": X})
    (y,) = opweld.InferenceSession(MODEL, opweld.SessionOptions(disabled_passes=["faulty"])).run(None, {"x": X})
    np.testing.assert_allclose(y, np.exp(np.sin(X)) / np.exp(np.sin(X)).sum(1, keepdims=True), rtol=1e-5)


def test_a_disabled_plugin_is_not_imported_and_still_listed(install_plugin, run_opweld):
    module = install_plugin("toy", make_kernel_source("np.sin"))
    opweld.InferenceSession(MODEL, opweld.SessionOptions(disabled_passes=["toy", "fc_fuse"]))
    status, text = run_opweld("plugins", "--disable", "toy")
    assert status == 0 and "toy 1.2 [disabled]" in text
    assert module not in sys.modules


def test_broken_plugin_does_not_prevent_listing_the_others(install_plugin, run_opweld):
    install_plugin("faulty", "import no_such_module")
    install_plugin("toy", make_rule_source("None") + make_kernel_source("np.sin"))
    install_plugin("toy-copy", make_kernel_source("np.sin"))
    status, text = run_opweld("plugins", "--json", "--disable", "p")
    plugins_by_name = {item["name"]: item for item in json.loads(text)["plugins"]}
    assert status == 0
    assert [plugins_by_name[name]["state"] for name in ("faulty", "toy", "toy-copy", "simplify")] == [
        "broken",
        "on",
        "broken",
        "on",
    ]
    assert (
        "no_such_module" in plugins_by_name["faulty"]["problem"]
        and "as does 'toy'" in plugins_by_name["toy-copy"]["problem"]
    )
    assert (plugins_by_name["toy"]["version"], plugins_by_name["toy"]["passes"], plugins_by_name["toy"]["kernels"]) == (
        "1.2",
        {"p": False},
        {"k": True},
    )
    assert f"simplify {opweld.__version__} [off]" in run_opweld("plugins", "--pass-set", "none")[1]


def test_opweld_error_keeps_its_class_and_names_the_pass(install_plugin):
    install_plugin("faulty", make_pass_source("sin.input(5)"))
    with pytest.raises(opweld.ModelError, match=r"lacks its input number 5.*pass 'p'.*--disable faulty"):
        opweld.InferenceSession(MODEL)
