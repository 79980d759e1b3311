from pathlib import Path

import numpy as np
import pytest
from oracle import run_onnxruntime

import opweld
from opweld import testing

DENSE = """(float[batch,seq,8] x, float[8,6] W, float[6] B) => (float[] y)
    { m = MatMul(x, W) a = Add(m, B) y = Relu(a) }"""
TWO_NEGS = "(float[n,4] x) => (float[] y) { a = Neg(x) b = Neg(a) y = Relu(b) }"


def make_single_rule_pass(formula, function):
    return [opweld.Pass("only", [opweld.Rule(formula, function)])]


def cancel_negations(x):
    return x


CANCEL = make_single_rule_pass(lambda op, x: op.Neg(op.Neg(x)), cancel_negations)


def test_first_party_fusion_against_onnx_runtime():
    report = testing.assert_fuses(
        DENSE, {"MatMul": 0, "Relu": 0}, ["onednn_fc"], plugins=["fc-enable"], oracle=run_onnxruntime
    )
    assert report.steps[0].post_ops == ["relu"]


def test_uninstalled_pass():
    testing.assert_fuses(TWO_NEGS, ["Relu"], ["float_map"], plugins=CANCEL)


@pytest.mark.parametrize(
    ("ops", "kernels", "message"),
    [
        (["Neg", "Relu"], [], r"got \['Relu'\]"),
        ({"Relu": 2}, [], "expected"),
        (["Relu + tanh"], [], "expected"),
        (["Relu"], ["reference"], "no step runs on"),
    ],
)
def test_unexpected_steps_fail(ops, kernels, message):
    with pytest.raises(AssertionError, match=message):
        testing.assert_fuses(TWO_NEGS, ops, kernels, plugins=CANCEL)


def test_wrong_outputs_fail():
    wrong = make_single_rule_pass(lambda op, x: op.Neg(op.Neg(x)), lambda op, x: op.Abs(x))
    with pytest.raises(AssertionError, match="output 'y' is wrong"):
        testing.assert_fuses(TWO_NEGS, ["Abs", "Relu"], plugins=wrong)


def test_custom_oracle_defines_expected_outputs():
    with pytest.raises(AssertionError, match="output 'y' is wrong"):
        testing.assert_equivalent(TWO_NEGS, oracle=lambda model, feeds: [feeds["x"]])


def test_near_miss_finds_a_rule_that_ignores_operand_order():
    def rewrite_unchecked(op, node):
        variable, constant = sorted(node.inputs, key=lambda value: value.constant is not None)
        return op.Add(variable, -constant.constant)

    text = "(float[n,4] x, float[4] C) => (float[] y) { y = Sub(x, C) }"
    plugins = make_single_rule_pass(lambda op, a, b: a - b, rewrite_unchecked)
    testing.assert_fuses(text, ["Add"], plugins=plugins, near_misses=False)
    with pytest.raises(AssertionError, match=r"near miss, where the operands of the Sub .* are swapped"):
        testing.assert_fuses(text, ["Add"], plugins=plugins)


def test_every_kind_of_near_miss_is_generated_and_valid():
    valid = []
    for description, miss in testing.near_misses(testing.parse(DENSE)):
        try:
            testing.Runner(miss.model, []).run(miss.requests[0])
        except opweld.OpweldError:
            continue
        valid.append(description)
    for kind in ("is an output too", "another consumer", "swapped", "has the shape", "float64", "are empty"):
        assert any(kind in description for description in valid), kind


def test_assert_declines_matches_the_reason():
    text = "(float[n,4] x) => (float[] y, float[] a) { a = Neg(x) y = Neg(a) }"
    testing.assert_declines(text, "is a graph output", by="only", plugins=CANCEL)
    with pytest.raises(AssertionError, match="to decline with 'another consumer'"):
        testing.assert_declines(text, "another consumer", plugins=CANCEL)


def test_parse_generates_requests():
    case = testing.parse(DENSE, values={"B": np.arange(6)})
    assert [feeds["x"].shape for feeds in case.requests] == [(2, 5, 8), (1, 1, 8), (3, 19, 8)]
    assert [item.name for item in case.model.graph.initializer] == ["W", "B"]
    (feeds,) = testing.parse(DENSE, sizes=[{"seq": 4}], values={"x": lambda rng, shape: np.ones(shape)}).requests
    np.testing.assert_array_equal(feeds["x"], np.ones((2, 4, 8), np.float32), strict=True)


def make_operator_plugin(definition=lambda op, node: op.Neg(node.input(0)), function=np.negative, rows=None, op="Neg"):
    """A plugin that replaces `op` with the fused operator Custom."""
    return [
        opweld.Operator("Custom", definition, opweld.like_first_input, rows),
        opweld.kernel("Custom", name="custom", dtypes=["float32"])(lambda node: function),
        *make_single_rule_pass(lambda build, x: getattr(build, op)(x), lambda op, x: op.Custom(x)),
    ]


NEG = "(float[n,4] x) => (float[] y) { y = Neg(x) }"
SMALL_VALUES = {"x": lambda rng, shape: rng.standard_normal(shape) * 1e-9}


def test_zeros_do_not_pass_for_small_outputs():
    testing.assert_fuses(NEG, ["Custom"], plugins=make_operator_plugin(), values=SMALL_VALUES)
    with pytest.raises(AssertionError, match="output 'y' is wrong"):
        testing.assert_fuses(NEG, ["Custom"], plugins=make_operator_plugin(function=np.zeros_like), values=SMALL_VALUES)


@pytest.mark.parametrize(("value", "reason"), [(0, "no finite number but 0"), (3, "are the same")])
def test_an_output_that_would_hide_a_fault_is_inconclusive(value, reason):
    with pytest.warns(UserWarning, match=f"inconclusive: output 'y' .* {reason}"):
        testing.assert_fuses(NEG, ["Custom"], plugins=make_operator_plugin(), values={"x": np.full((3, 4), value)})


def test_an_output_of_rounding_errors_does_not_pass():
    text = "(float[9,4] x) => (float[] y) { a = Neg(x) e = Exp(x) l = Log(e) y = Add(a, l) }"
    plugins = make_operator_plugin(function=lambda x: -np.nextafter(x, np.float32(9)))
    with pytest.raises(AssertionError, match=r"inconclusive: .* rounding alone"):
        testing.assert_fuses(text, {"Custom": 1}, plugins=plugins)


@pytest.mark.parametrize("definition", [lambda op, node: op.Abs(node.input(0)), lambda op, node: 1 / 0])
def test_a_wrong_definition_fails(definition):
    with pytest.raises(AssertionError, match="'under-test': the `definition` of operator 'Custom' is wrong"):
        testing.assert_fuses(NEG, ["Custom"], plugins=make_operator_plugin(definition))


def test_wrong_rows_fail():
    def check_rows(rows):
        def compute_softmax(x):
            return np.exp(x) / np.exp(x).sum(-1, keepdims=True)

        plugins = make_operator_plugin(lambda op, node: op.Softmax(node.input(0)), compute_softmax, rows, "Softmax")
        testing.assert_fuses(NEG.replace("Neg", "Softmax"), ["Custom"], plugins=plugins, near_misses=False)

    check_rows(lambda node: opweld.Rows(1))
    for wrong in (lambda node: opweld.Rows(2), lambda node: opweld.Rows(1, (0,)), lambda node: 1):
        with pytest.raises(AssertionError, match="the `rows` of operator 'Custom' is wrong"):
            check_rows(wrong)


def test_a_near_miss_that_the_oracle_cannot_run_is_not_dropped(capsys):
    def run_oracle(model, feeds):
        if feeds["x"].shape != (3, 4) or feeds["x"].dtype != np.float32:
            raise NotImplementedError
        return [-feeds["x"]]

    def import_negation(context):
        for node in context.graph.nodes():
            if node.op == "custom.Neg":
                context.replace(node, context.op.Neg(node.input(0)))

    def rewrite_unchecked(context):
        assert context.graph.inputs[0].dtype == np.float32
        import_negation(context)

    text = "(float[3,4] x) => (float[] y) { y = custom.Neg(x) }"
    with pytest.warns(UserWarning, match="float32 is float64 is not checked, as the oracle raises NotImplemented"):
        testing.assert_fuses(
            text, ["Neg"], plugins=[opweld.Pass("rename", import_negation, "import")], oracle=run_oracle
        )
    assert "'x' has the shape [1, 4] is not checked" in capsys.readouterr().out
    with pytest.raises(AssertionError, match=r"float32 is float64: .* pass 'rename' failed"):
        testing.assert_fuses(
            text, ["Neg"], plugins=[opweld.Pass("rename", rewrite_unchecked, "import")], oracle=run_oracle
        )


def test_the_example_in_the_docs():
    page = (Path(__file__).parents[2] / "docs/plugin-testing.md").read_text(encoding="utf-8")
    example = {}
    exec(page.split("```python")[1].split("```")[0], example)
    example["test_it_fuses"]()
    example["test_a_product_that_is_an_output_keeps_its_add"]()


@pytest.mark.parametrize(
    ("body", "formula", "function", "message"),
    [
        (
            "y = Pow(x, two)",
            lambda op, x, e: x**e,
            lambda op, x, e: op.Mul(x, x) if e.rank == 0 else None,
            "the constant 'two' is 3",
        ),
        (
            "c = Constant<value_float=1.0>() y = Div(x, c)",
            lambda op, x, c: x / c,
            lambda x, c: x if c.constant is not None else None,
            "the constant 'c' is 2",
        ),
        (
            "y = Softmax(x)",
            lambda op, x: op.Softmax(x),
            lambda op, x: op.Exp(op.LogSoftmax(x)),
            "Softmax that produces 'y' has axis=",
        ),
        (
            "y = LeakyRelu<alpha=0.0>(x)",
            lambda op, x: op.LeakyRelu(x),
            lambda op, x: op.Relu(x),
            "has alpha=1.0",
        ),
        (
            "y = ReduceMax(x, last)",
            lambda op, x, axes: op.ReduceMax(x, axes),
            lambda op, x, node: op.Neg(op.ReduceMin(op.Neg(x), [-1], **node.attrs)),
            "the constant 'last' is",
        ),
    ],
)
def test_near_miss_finds_a_rule_that_ignores_a_value(body, formula, function, message):
    text = f"(float[n,4] x) => (float[] y) <float two = {{2}}, int64[1] last = {{-1}}> {{ {body} }}"
    plugins = make_single_rule_pass(formula, function)
    testing.assert_equivalent(text, plugins=plugins, opset=18)
    with pytest.raises(AssertionError, match=f"near miss, where .*{message}"):
        testing.assert_equivalent(text, plugins=plugins, opset=18, near_misses=True)
