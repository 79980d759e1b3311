"""Attribute variables, list constants, later outputs, several roots, and the diagnosis of a rule that does not fire."""

import numpy as np
import pytest

from opweld import Pass, SessionOptions, rule
from opweld.testing import Runner, assert_declines, assert_equivalent, assert_fuses, parse


def make_pass(formula, function, **arguments):
    return Pass("outside", [rule(formula)(function)], **arguments)


def list_reasons(text, *plugins):
    report = Runner(parse(text).model, plugins).report
    return [refusal.reason for item in report.passes if item.name == "outside" for refusal in item.declined]


def count_rewrites(text, formula):
    """The rule replaces the match with an operator that no pattern here has."""
    report = Runner(parse(text).model, [make_pass(formula, lambda op, x: op.Cos(x))]).report
    return sum(item.applied for item in report.passes)


SOFTMAXES = "(float[n,3,5] x) => (float[] y) { a = Softmax<axis=1>(x)  y = LogSoftmax<axis=1>(a) }"


def test_attribute_variable_is_passed_to_the_rule():
    log_softmax = make_pass(
        lambda op, x, axis: op.Log(op.Softmax(x, axis=axis)), lambda op, x, axis: op.LogSoftmax(x, axis=axis)
    )
    assert_fuses(SOFTMAXES.replace("LogSoftmax<axis=1>", "Log"), ["LogSoftmax"], plugins=[log_softmax])


def test_repeated_attribute_variable_requires_equal_values():
    def formula(op, x, axis):
        return op.LogSoftmax(op.Softmax(x, axis=axis), axis=axis)

    assert count_rewrites(SOFTMAXES, formula) == 1
    reasons = list_reasons(SOFTMAXES.replace("1>(x)", "2>(x)"), make_pass(formula, lambda x: x))
    assert reasons == ["<lambda>: Softmax has axis=2; expected axis=1"]


@pytest.mark.parametrize(
    ("body", "formula", "expected"),
    [
        ("y = LeakyRelu<alpha=0.1>(x)", lambda op, x: op.LeakyRelu(x, alpha=0.1), 1),
        ("y = LeakyRelu<alpha=0.1001>(x)", lambda op, x: op.LeakyRelu(x, alpha=0.1), 0),
        ("y = Transpose<perm=[0,1]>(x)", lambda op, x, last: op.Transpose(x, perm=(0, last)), 1),
        ("y = Transpose<perm=[1,0]>(x)", lambda op, x, last: op.Transpose(x, perm=(0, last)), 0),
        ("y = Mul(c, x)", lambda op, x: x * [0.1, 2, 4], 1),
        ("y = Mul(c, x)", lambda op, x: np.array([0.1, 2, 4]) * x, 1),
        ("y = Mul(c, x)", lambda op, x: x / [10, 0.5, 0.25], 1),
        ("y = Mul(c, x)", lambda op, x: x * [0.1, 2, 5], 0),
        ("y = Mul(c, x)", lambda op, x: x * [[0.1, 2, 4]], 0),
        ("y = Tile(x, ones)", lambda op, x: op.Tile(x, [1, 1]), 1),
        ("y = Tile(x, ones)", lambda op, x: op.Tile(x, [1]), 0),
    ],
)
def test_constants_and_attributes_match_by_value(body, formula, expected):
    text = f"(float[2,3] x) => (float[] y) <float[3] c = {{0.1, 2, 4}}, int64[2] ones = {{1, 1}}> {{ {body} }}"
    assert count_rewrites(text, formula) == expected


SPLIT = "(float[n,6] x) => (float[] y) { a, b = Split<axis=1>(x)  y = Sub(a, b) }"


def subtract_halves(op, x):
    first, second = op.Split(x, axis=1).outputs(2)
    return first - second


def test_outputs_of_one_node_match_by_index():
    weights = np.concatenate([np.eye(3), -np.eye(3)]).astype(np.float32)
    plugins = [make_pass(subtract_halves, lambda op, x: op.MatMul(x, weights))]
    assert_fuses(SPLIT, ["MatMul"], plugins=plugins, near_misses=False)
    assert_declines(SPLIT.replace("(a, b)", "(b, a)"), "is output 1 of Split; expected output 0", plugins=plugins)
    assert_declines(SPLIT.replace("[] y", "[] y, float[] b"), "is a graph output", plugins=plugins)
    two_splits = SPLIT.replace("y = Sub(a, b)", "c, d = Split<axis=1>(x)  y = Sub(a, d)")
    assert_declines(two_splits, "a different node of that type", plugins=plugins)


def test_second_output_can_be_the_root():
    plugins = [make_pass(lambda op, x: op.TopK(x, [1]).output(1), lambda op, x: op.ArgMax(x, axis=-1))]
    text = "(float[n,5] x) => (int64[] i) <int64[1] k = {1}> { v, i = TopK(x, k) }"
    assert_fuses(text, ["ArgMax"], plugins=plugins, near_misses=False)
    assert_declines(text.replace("[] i", "[] i, float[] v"), "output 0 of TopK is used", plugins=plugins)


def join_matmuls(op, x, a, b):
    product = op.MatMul(x, op.Concat(a, b, axis=1))
    return op.node("Split", [product, [a.shape[1], b.shape[1]]], {"axis": 1}, outputs=2).outputs


JOIN = [make_pass(lambda op, x, a, b: (x @ a, x @ b), join_matmuls)]


def test_several_roots_are_replaced_in_one_rewrite():
    text = """(float[n,4] x, float[4,3] A, float[4,5] B, float[4,2] C) => (float[] p, float[] q, float[] r)
        { p = MatMul(x, A)  q = MatMul(x, B)  r = MatMul(x, C) }"""
    assert_fuses(text, {"MatMul": 1, "Split": 2}, plugins=JOIN, near_misses=False)


def test_roots_that_depend_on_each_other_are_declined():
    text = "(float[4,4] x, float[4,3] A) => (float[] q) { p = MatMul(x, A)  r = Relu(p)  q = MatMul(x, r) }"
    assert_declines(text, "depends on one of the roots", plugins=JOIN)


def test_root_may_be_an_input_of_another_root():
    def formula(op, x, y):
        total = x + y
        return total, op.Neg(total)

    plugins = [make_pass(formula, lambda op, x, y: [op.Sum(x, y), op.Sub(op.Neg(x), y)])]
    text = "(float[n,3] x, float[n,3] y) => (float[] s, float[] z) { s = Add(x, y)  z = Neg(s) }"
    assert_fuses(text, {"Sum": 1, "Sub": 1, "Add": 0}, plugins=plugins)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        (lambda op, x, y: (op.Sin(x), op.Cos(y)), "root 1 shares no variable"),
        (lambda op, x: op.Softmax(x, axis=x), "both an input and an attribute"),
        (lambda op, x: op.Softmax(x, axis=op.Sin(x)), "expected a variable"),
        (lambda op, x: op.Sin(x.output(1)), "requires an operator's pattern"),
        (lambda op, x: op.Add(x, "one"), "expected a pattern, a number or a list"),
        (lambda op, x: None, "expected a pattern or a tuple"),
    ],
)
def test_invalid_pattern_raises_at_definition(formula, message):
    with pytest.raises(TypeError, match=message):
        rule(formula)(lambda: None)


CHAIN = "(float[n,3] x) => (float[] y) <float c = {2}> { a = Sin(x)  b = Mul(c, a)  y = Exp(b) }"


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("Sin", "Cos", "2 of 3 nodes and ends at 'b': an input of Mul is Cos; expected Sin"),
        ("Mul", "Add", "2 of 3 nodes and ends at 'y': an input of Exp is Add; expected Mul"),
        ("Exp", "Abs", "2 of 3 nodes and ends at 'y': the root is Abs; expected Exp"),
        ("{2}", "{3}", "3 of 3 nodes and ends at 'b': an input of Mul is the constant 3.0; expected 2"),
    ],
)
def test_best_partial_match_is_reported(old, new, expected):
    outside = make_pass(lambda op, x: op.Exp(op.Sin(x) * 2.0), lambda x: x)
    assert list_reasons(CHAIN.replace(old, new), outside) == [f"<lambda>: the best partial match has {expected}"]


def test_distant_pattern_reports_nothing_and_explain_has_no_passes_heading():
    outside = make_pass(lambda op, x: op.Exp(op.Cos(op.Abs(x))), lambda x: x)
    assert "Passes" not in str(assert_equivalent(CHAIN, plugins=[outside]))


def test_pass_that_rewrote_the_nodes_first_is_named():
    text = "(float[n,4] x, float[4,3] W) => (float[] y) { m = MatMul(x, W)  y = Relu(m) }"
    outside = make_pass(lambda op, x, w: op.Relu(x @ w), lambda: None, stage="lower")
    assert list_reasons(text, "fc-enable", outside) == [
        "<lambda>: pass 'fc_fuse' (plugin 'fc-enable', stage combine) rewrote the matching nodes first"
    ]


def test_rewrite_that_preserves_the_match_is_not_reported():
    text = "(float[n,3] x) => (float[] y) <float c = {8}> { s = Sin(x)  y = Div(s, c) }"
    assert list_reasons(text, "simplify", make_pass(lambda op, x: op.Sin(x) / 8.0, lambda: None)) == []


@pytest.mark.parametrize("stage", ["simplify", "fuse", "combine"])
def test_outside_pass_precedes_the_bundled_passes_of_its_stage(install_plugin, stage):
    source = f"""
        @rule(lambda op, x: op.Sin(x))
        def sine(): pass
        @hookimpl
        def opweld_passes(): return [Pass("zz", [sine], {stage!r})]
        """
    install_plugin("late-name", source)
    passes = Runner(parse(CHAIN).model, options=SessionOptions()).setup.selection.passes
    assert next(item.name for _, item in passes if item.stage == stage) == "zz"


def test_outside_pass_on_a_bundled_operator_keeps_its_order_by_name():
    text = "(float[n,4] x, float[4,3] W) => (float[] y) { y = MatMul(x, W) }"
    visited = []
    outside = make_pass(lambda op: op.FC(...), lambda node: visited.append(node.op), stage="combine")
    Runner(parse(text).model, ["fc-enable", outside])
    assert visited == ["FC"]
