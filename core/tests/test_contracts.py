"""What operators, patterns, kernels, recipes and plugins declare, and what happens when a declaration is violated."""

import numpy as np
import pytest

import opweld
import opweld_native as native
from opweld import Operator, OptionError, Pass, PluginError, Recipe, SessionOptions, kernel, rule
from opweld.plugins import discovery
from opweld.plugins.selection import select
from opweld.testing import Runner, assert_fuses, parse

RELU = "(float[n,3] x) => (float[] y) { y = Relu(x) }"
DENSE = "(float[n,40] x, float[40,48] W) => (float[] y) { m = MatMul(x, W) y = Relu(m) }"
SOFTMAX = "(float[n,3,5] x) => (float[] y) { y = Softmax<axis=1>(x) }"


def compile_graph(text, *plugins, **options):
    return Runner(parse(text).model, list(plugins) or None, SessionOptions(**options)).report


def list_kernel_names(text, *plugins, **options):
    return [step.kernel for step in compile_graph(text, *plugins, **options).steps]


def list_refusal_reasons(report):
    return [refusal.reason for item in report.passes if item.plugin == "under-test" for refusal in item.declined]


def make_fc_pass(**arguments):
    @rule(lambda op, x, w: op.Relu(x @ w))
    def dense(op, x, w):
        return op.FC(x, **{"weights": w, "in_num_col_dims": 1} | arguments)

    return Pass("dense", [dense])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"postops": (opweld.PostOp("relu"),)}, "unknown attribute 'postops'; did you mean 'post_ops'"),
        ({"activation": "relu"}, "unknown attribute 'activation'"),
        ({"in_num_col_dims": None}, "lacks its attribute 'in_num_col_dims'"),
        ({"weights": None}, "lacks its input 'weights'"),
    ],
)
def test_the_builder_checks_a_fused_operator(arguments, message):
    with pytest.raises(PluginError, match=message):
        compile_graph(DENSE, "fc-enable", make_fc_pass(**arguments))


def test_inputs_are_accessible_by_name():
    assert_fuses(
        DENSE, ["FC + relu"], plugins=["fc-enable", make_fc_pass(post_ops=(opweld.PostOp("relu"),))], near_misses=False
    )
    op, x = opweld.Builder({}), opweld.Value.of(np.ones((1, 2, 3), np.float32))
    conv = op.Conv(x, W=np.ones((4, 2, 1), np.float32)).producer
    assert (conv.input("X"), conv.optional("B")) == (x, None)
    assert op.like(conv, B=np.ones(4, np.float32)).input(2).shape == (4,)
    with pytest.raises(TypeError, match="did you mean 'axis'"):
        op.Softmax(x, axes=1)


def test_a_kernel_declines_an_attribute_that_it_does_not_handle():
    limited = kernel("FC", priority=1000, attributes=["in_num_col_dims", "onednn"], name="limited")(
        lambda node: np.matmul
    )
    assert list_kernel_names(DENSE.replace("Relu", "Identity"), "fc-enable", limited) == ["limited"]
    (step,) = compile_graph(DENSE, "fc-enable", limited).steps
    assert step.declined["limited"] == "it does not handle the attribute 'post_ops'"


@pytest.mark.parametrize(("arguments", "expected"), [({}, "declared"), ({"marked": 1}, "extended")])
def test_wildcard_stands_for_the_attributes_of_another_plugins_schema(arguments, expected):
    declared = kernel("FC", priority=1001, attributes=["*"], name="declared")(lambda node: np.matmul)
    extended = kernel("FC", priority=1000, attributes=["*", "marked"], name="extended")(lambda node: np.matmul)
    fc_pass = make_fc_pass(post_ops=(opweld.PostOp("relu"),), **arguments)
    assert list_kernel_names(DENSE, "fc-enable", fc_pass, declared, extended) == [expected]


def test_kernel_without_attribute_list_may_add_an_attribute_that_other_kernels_then_decline():
    @kernel("FC", priority=-1)
    def flagged(node):
        opweld.require(node.attrs.get("marked"), "")
        return lambda x, w: np.maximum(x @ w, 0)

    report = assert_fuses(
        DENSE,
        ["FC"],
        plugins=["fc-enable", make_fc_pass(marked=1, post_ops=(opweld.PostOp("relu"),)), flagged],
        near_misses=False,
    )
    assert report.steps[0].kernel == "flagged"


def test_operator_without_schema_accepts_any_inputs_and_attributes():
    unchecked = Operator("Free", lambda op, node: op.Relu(node.input(0)))
    rewrite = Pass("free", [rule(lambda op, x: op.Relu(x))(lambda op, x: op.Free(x, x, anything=[1]))])
    implementation = kernel("Free", name="free")(lambda node: lambda x, _: np.maximum(x, 0))
    assert_fuses(RELU, ["Free"], plugins=[unchecked, rewrite, implementation])


def test_unknown_recipe_key_is_an_error():
    @kernel("MatMul", priority=1000)
    def misspelled_key(node):
        recipe = native.matmul(*node.inputs)
        return Recipe(recipe.family, {**recipe.attrs, "postops": [opweld.PostOp("relu")]}, recipe.inputs)

    with pytest.raises(PluginError, match="does not read the recipe's key 'postops'"):
        compile_graph(DENSE, misspelled_key)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        (lambda op, x: op.Rellu(x), "unknown operator 'Rellu'; did you mean 'Relu'"),
        (lambda op, x: op.Relu(op.Matmul(x, ...)), "did you mean 'MatMul'"),
        (lambda op, x: op(["Relu", "LayerNorm"], x), "did you mean 'LayerNormalization'"),
        (lambda op, x: op.Softmax(x, axes=1), "unknown attribute 'axes'; did you mean 'axis'"),
        (lambda op, x: op.ReduceMean(x, axes=[1]), "'axes' is an input of ReduceMean"),
        (lambda op, x: op.FC(x, ..., postops=()), "did you mean 'post_ops'"),
    ],
)
def test_a_misspelt_pattern_is_an_error(formula, message):
    with pytest.raises(PluginError, match=message):
        compile_graph(RELU, "fc-enable", Pass("misspelled", [rule(formula)(lambda: None)]))


@pytest.mark.parametrize("name", ["FC", "FusedAttention", "FusedMatMul", "FusedConv", "AddNorm", "QuantizedFC"])
def test_pattern_may_name_operator_of_disabled_plugin(name):
    report = compile_graph(RELU, Pass("other", [rule(lambda op: op(name, ...))(lambda: None)]))
    assert list_refusal_reasons(report) == [f"<lambda>: no enabled plugin defines the operator {name!r}"]


def test_a_mismatched_attribute_is_a_near_miss():
    report = compile_graph(SOFTMAX, Pass("last", [rule(lambda op, x: op.Softmax(x, axis=-1))(lambda x: x)]))
    assert list_refusal_reasons(report) == ["<lambda>: Softmax has axis=1; expected axis=-1"]


THREE_CONSUMERS = """(float[n,128] x, float[128,128] A, float[128,128] B, float[128,128] C) => (float[] y, float[] c)
    { a = MatMul(x, A) b = MatMul(x, B) c = MatMul(x, C) r = Relu(a) y = Mul(r, b) }"""
LAYERS = """(float[1,64,16,16] x, float[64,64,3,3] A, float[128,64,1,1] B) => (float[] y)
    { a = Conv<pads=[1,1,1,1]>(x, A) y = Conv(a, B) }"""


def make_outside_kernel(*ops):
    return kernel(*ops, priority=1000, name="outside")(lambda node: np.copy)


@pytest.mark.parametrize(
    ("text", "op", "count"),
    [
        (THREE_CONSUMERS, "FC", 3),
        (LAYERS, "Conv", 2),
        ("(float[n,3] x) => (float[] y) { a = Sin(x) b = Sin(a) y = Sin(b) }", "Sin", 3),
    ],
)
def test_highest_priority_kernel_is_not_displaced_by_merging_passes(text, op, count):
    assert list_kernel_names(text, "*", make_outside_kernel(op)) == ["outside"] * count


def test_a_chain_runs_no_disabled_kernel():
    assert list_kernel_names(LAYERS, disabled_passes=["winograd"]) == ["layer_chain"]
    assert not {"layer_chain", "direct_convolution"} & {
        *list_kernel_names(LAYERS, disabled_passes=["winograd", "direct_convolution"])
    }


@pytest.mark.parametrize("pass_set", ["default", "onednn", "none"])
def test_a_precision_works_under_every_set(pass_set):
    large_layer = DENSE.replace("40", "128").replace("48", "70")
    assert "rotated_fc" in [
        step.kernel for step in compile_graph(large_layer, precision="int8", pass_set=pass_set).steps
    ]


@pytest.mark.parametrize(
    ("disabled", "message"),
    [("fc-enable", "needs 'fc-enable', which is off"), ("fc_fuse", "'fc_fuse'"), ("int8", "opweld-int8")],
)
def test_unavailable_precision_is_an_error(disabled, message):
    with pytest.raises(OptionError, match=message):
        compile_graph(DENSE, precision="int8", disabled_passes=[disabled])


def test_unknown_precision_lists_the_installed_ones():
    with pytest.raises(
        OptionError, match=r"unknown precision 'fp8'; expected one of \['f32', 'bf16', 'int16', 'int8'\]"
    ):
        select(SessionOptions(precision="fp8"))


def test_outside_plugin_provides_a_precision(install_plugin, run_opweld, tmp_path):
    install_plugin(
        "fp8",
        """
        @rule(lambda op, x: op.Relu(x))
        def quantize(op, x, context): return op.Abs(x) if context.options.precision == "fp8" else None
        @hookimpl
        def opweld_passes(): return [Pass("to_fp8", [quantize], "lower", precision="fp8", phase="precision")]
        """,
    )
    model_path = tmp_path / "relu.onnx"
    model_path.write_bytes(parse(RELU).model.SerializeToString())
    session = opweld.InferenceSession(model_path, SessionOptions(precision="fp8", pass_set="none"))
    assert [step.op for step in session.explain().steps] == ["Abs"]
    status, output = run_opweld("explain", model_path, "--precision", "fp8")
    assert status == 0 and "to_fp8 [fp8]: 1 applied" in output


def test_cpu_refusal_is_recognizable_in_the_report():
    def decline_pass(context):
        context.record_refusal("another reason")
        opweld.require_cpu(False, "AMX", "avx2")

    reasons = list_refusal_reasons(compile_graph(RELU, Pass("tiles", decline_pass)))
    assert {reason: opweld.is_cpu_refusal(reason) for reason in reasons} == {
        "another reason": False,
        "requires a CPU with AMX; got avx2": True,
    }


def test_pass_with_missing_dependency_is_skipped():
    report = compile_graph(RELU, Pass("dependent", lambda context: 1 / 0, needs=["not-installed"]))
    assert "opweld-not-installed" in list_refusal_reasons(report)[0]


def test_a_set_that_names_a_missing_plugin_names_its_package():
    with pytest.raises(OptionError, match=r"install .*opweld-not-installed"):
        select(SessionOptions(pass_set=opweld.PassSet(add=["not-installed"])))


def test_outside_plugin_wins_name_conflicts(install_plugin, caplog):
    install_plugin(
        "older",
        """
        @kernel("Relu", priority=1000)
        def packed_fc(node): return np.abs
        @hookimpl
        def opweld_kernels(): return [packed_fc]
        @hookimpl
        def opweld_passes(): return [Pass("fc_fuse", [], "finish")]
        @hookimpl
        def opweld_operators(): return [opweld.Operator("WinogradConv")]
        """,
    )
    install_plugin(
        "attention", "@hookimpl\ndef opweld_passes(): return [Pass('outside_pass', [])]", package="older-attention"
    )
    passes = {item.name: plugin for plugin, item in select(SessionOptions()).passes}
    assert (passes["fc_fuse"], passes["fc-enable.fc_fuse"], passes["outside_pass"]) == (
        "older",
        "fc-enable",
        "attention",
    )
    assert "winograd" not in passes and "leaving out the plugin 'winograd'" in caplog.text
    assert [step.op for step in compile_graph(DENSE).steps] == ["FC"]
    assert list_kernel_names(RELU) == ["packed_fc"]


def test_every_first_party_plugin_is_marked_as_bundled():
    plugins = discovery.list_entry_points(discovery.PLUGINS_GROUP)
    assert plugins.keys() == discovery.list_entry_points(discovery.BUNDLED_GROUP).keys()
