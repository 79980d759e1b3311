"""The order of passes, the matcher, and what a pass may do."""

import itertools

import numpy as np
import pytest

import opweld
from opweld import Operator, OptionError, Pass, kernel, rule
from opweld.rewrite.passes import order_passes
from opweld.testing import Runner, assert_declines, assert_equivalent, assert_fuses, parse


def make_pass(name, stage="fuse", **order):
    return f"plugin-{name}", Pass(name, [], stage, **order)


def get_order(passes, chains=()):
    return "".join(item.name for _, item in order_passes(passes, chains))


def test_order_is_by_stage_constraint_and_name_for_any_install_order():
    passes = [
        make_pass("a", "finish"),
        make_pass("b", after=["d", "absent"]),
        make_pass("c"),
        make_pass("d"),
        make_pass("e", "simplify"),
    ]
    assert {get_order(each) for each in itertools.permutations(passes)} == {"ecdba"}


def test_before_and_pass_set_order():
    assert get_order([make_pass("a"), make_pass("b", before=["a"])]) == "ba"
    assert get_order([make_pass("a"), make_pass("b"), make_pass("c")], [["c", "dropped", "a"]]) == "bca"


def test_phases_order_passes_within_a_stage_and_leave_other_passes_unconstrained():
    phased = [make_pass("b", "finish", phase="chain"), make_pass("d", "finish", phase="merge")]
    assert get_order([*phased, make_pass("a", "finish"), make_pass("c", "finish"), make_pass("e", "finish")]) == "acdbe"
    assert get_order([*phased, make_pass("z", "finish", before=["d"])]) == "zdb"
    assert get_order([*phased, make_pass("a", "finish", after=["d"], before=["b"])]) == "dab"


def test_explicit_constraints_override_phases():
    phased = [make_pass("a", "finish", phase="merge"), make_pass("b", "finish", phase="chain")]
    assert get_order(phased, [["b", "a"]]) == "ba"
    assert get_order([*phased, make_pass("c", "finish", after=["b"], before=["a"])]) == "bca"


def test_a_cycle_names_its_passes_and_plugins():
    with pytest.raises(OptionError, match=r"cycle.*plugin-[ab].*plugin-[ab]") as error:
        get_order([make_pass("a", after=["b"]), make_pass("b", after=["a"]), make_pass("c")])
    assert "plugin-a" in str(error.value) and "plugin-b" in str(error.value) and "plugin-c" not in str(error.value)


def test_constraint_that_contradicts_stage_order_is_an_error():
    with pytest.raises(OptionError, match=r"'b'.*cannot run before 'a'"):
        get_order([make_pass("a", "simplify", after=["b"]), make_pass("b")])


def test_invalid_declaration_raises_immediately():
    with pytest.raises(ValueError, match="did you mean 'fuse'"):
        Pass("a", [], "fuze")
    with pytest.raises(ValueError, match="unknown phase 'chain' of stage 'lower'"):
        Pass("a", [], "lower", phase="chain")
    with pytest.raises(TypeError, match="lists of names"):
        Pass("a", [], after="b")
    with pytest.raises(TypeError, match="did you mean 'weights'"):
        rule(lambda op, x, weights: x @ weights)(lambda op, x, weigths: x)
    with pytest.raises(TypeError, match="no operator"):
        rule(lambda op, x: x)(lambda x: x)


@rule(lambda op, x, y: op.Abs(x) + y)
def small(op, x, y):
    return op.Small(x, y)


@rule(lambda op, x, y: op.Exp(op.Abs(-x) * 2.0) + y)
def large(op, x, y):
    return op.Large(x, y)


@kernel("Small", "Large", dtypes=["float32"])
def numpy_kernel(node):
    return (lambda x, y: abs(x) + y) if node.op == "Small" else (lambda x, y: np.exp(abs(x) * 2) + y)


TOY = [
    Pass("toy", [small, large]),
    numpy_kernel,
    Operator("Small", lambda op, node: op.Add(op.Abs(node.input(0)), node.input(1))),
]
LARGE = """(float[n,3] x, float[n,3] y) => (float[] z) <float two = {2}>
    { n = Neg(x)  a = Abs(n)  m = Mul(two, a)  e = Exp(m)  b = Abs(y)  z = Add(b, e) }"""


def test_larger_pattern_has_priority_and_operands_match_in_either_order():
    assert_fuses(LARGE, ["Abs", "Large"], plugins=TOY)


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("float[] z", "float[] z, float[] m", "the result of Mul is a graph output"),
        ("b = Abs(y)", "b = Sin(a)", "the result of Abs has another consumer (Sin)"),
        ("Neg(x)", "Sin(x)", "an input of Abs is Sin; expected Neg"),
        ("float", "double", "no kernel supports Large (numpy_kernel: the element type is float64"),
    ],
)
def test_near_miss_reports_its_reason(old, new, reason):
    assert_declines(LARGE.replace(old, new), reason, by="toy", plugins=[Pass("toy", [large]), numpy_kernel])


def test_a_literal_must_not_add_axes():
    assert_fuses(LARGE.replace("float two", "float[1,1,1] two"), {"Large": 0}, plugins=TOY, near_misses=False)


def test_passes_run_on_bodies_with_is_body_set():
    is_body_flags = []
    graph = """(float[3] x, bool c) => (float[3] z) { z = If(c) <
        then_branch = yes () => (float[3] t) { a = Abs(x)  t = Add(a, x) },
        else_branch = no () => (float[3] e) { e = Neg(x) }> }"""
    report = assert_equivalent(
        graph, plugins=[*TOY, Pass("observe", lambda context: is_body_flags.append(context.is_body))]
    )
    assert is_body_flags == [False, True, True] * max(len(is_body_flags) // 3, 1)  # once per compilation
    assert {item.name: item.applied for item in report.passes if item.plugin == "under-test"} == {
        "observe": 0,
        "toy": 1,
    }


def test_a_function_over_the_graph_is_a_pass():
    def drop_double_negation(context):
        for node in context.graph.nodes():
            if node.op == "Neg" and (inner := node.input(0).made_by("Neg")):
                context.replace(node, inner.input(0))

    graph = "(float[n] x) => (float[n] y) { a = Neg(x)  b = Neg(a)  y = Sin(b) }"
    assert_fuses(graph, ["Sin"], plugins=[Pass("double_negation", drop_double_negation)])


def test_highest_priority_accepting_kernel_wins_and_refusals_are_reported():
    def decline_node(node):
        raise opweld.Decline("unsupported")

    kernels = [
        opweld.Kernel("declining", ("Neg",), decline_node, priority=9),
        opweld.Kernel("accepting", ("Neg",), lambda _: lambda x: -x, priority=5),
    ]
    (step,) = Runner(parse("(float[n] x) => (float[n] y) { y = Neg(x) }").model, kernels).report.steps
    assert (step.kernel, step.native, step.declined) == ("accepting", False, {"declining": "unsupported"})


def test_fused_node_without_kernel_expands_to_its_definition():
    def add_attribute(context):
        for node in context.graph.nodes():
            node.attrs["unsupported"] = True

    @kernel("Small")
    def conditional_kernel(node):
        opweld.require("unsupported" not in node.attrs, "unsupported")
        return lambda x, y: None

    graph = "(float[n] x, float[n] y) => (float[] w) { a = Abs(x)  z = Add(a, y)  w = Sin(z) }"
    parts = [Pass("toy", [small]), Pass("add_attribute", add_attribute, "finish"), TOY[2], conditional_kernel]
    assert_fuses(graph, ["Abs", "Add", "Sin"], plugins=parts, near_misses=False)


def test_function_pass_declines_if_its_result_has_no_kernel():
    def replace_node(context):
        (node,) = context.graph.nodes()
        context.replace(node, context.op.Undefined(node.input(0)))

    assert_declines(
        "(float[n] x) => (float[n] y) { y = Neg(x) }", "no kernel supports Undefined", plugins=[Pass("p", replace_node)]
    )


@pytest.mark.parametrize("others", [[], ["simplify"]])
def test_a_division_by_a_number_matches_with_and_without_simplify(others):
    sine_rule = rule(lambda op, x: op.Sin(x / 30.0))(lambda op, x: op.Cos(op.Sub(op.Div(x, 30.0), np.pi / 2)))
    graph = "(float[n] x) => (float[n] y) <float c = {30}> { d = Div(x, c)  y = Sin(d) }"
    assert_fuses(graph, ["Div", "Sub", "Cos"], plugins=[Pass("p", [sine_rule]), *others])


def test_a_rule_may_be_annotated_with_types_that_only_checkers_import():
    @opweld.rule(lambda op, x: op.Neg(op.Neg(x)))
    def double_negation(op: NotImported, x: NotImported):  # noqa: F821
        return op.Abs(x)

    model = parse("(float[n] x) => (float[n] y) { a = Neg(x) y = Neg(a) }").model
    assert [step.op for step in Runner(model, [opweld.Pass("double_negation", [double_negation])]).report.steps] == [
        "Abs"
    ]
