import re

import numpy as np
import pytest
from oracle import run_onnxruntime

import opweld
from opweld import testing
from opweld_native import elementwise

SETTINGS = {"plugins": ["elementwise"], "oracle": run_onnxruntime, "near_misses": False, "opset": 18}
PROGRAMS = {
    "l2": "q = ReduceL2(x, axes) c = Max(q, epsilon) y = Div(x, c)",
    "decomposed_l2": "a = Abs(x) p = Mul(a, a) s = ReduceSum(p, axes) e = Add(s, epsilon) q = Sqrt(e) y = Div(x, q)",
    "l1": "a = Abs(x) s = ReduceSum(a, axes) y = Div(x, s)",
    "norm": """m = ReduceMean(x, axes) c = Sub(x, m) p = Mul(c, c) v = ReduceMean(p, axes) e = Add(v, epsilon)
        q = Sqrt(e) d = Div(c, q) s = Mul(d, G) y = Add(s, x)""",
    "softmax_one": """m = ReduceMax(x, axes) c = Sub(x, m) e = Exp(c) s = ReduceSum(e, axes) t = Add(s, one)
        y = Div(e, t)""",
    "reduced_result": "p = Mul(x, G) low = ReduceMin(p, axes) s = ReduceL1(x, axes) y = Sub(s, low)",
}


def make_graph(program, axes, shape="n,19,h,w", outputs="float[] y"):
    constants = f"int64[{len(axes)}] axes = {{{str(axes)[1:-1]}}}, float epsilon = {{0.01}}, float one = {{1}}"
    return f"(float[{shape}] x, float[19,1,1] G) => ({outputs}) <{constants}> {{ {program} }}"


@pytest.mark.parametrize("axes", [[-1], [2, 3], [1], [0, 2]], ids=str)
@pytest.mark.parametrize("program", PROGRAMS)
def test_reductions_run_as_one_step(program, axes):
    sizes = [{"n": 2, "h": 7, "w": 75}, {"n": 3, "h": 1, "w": 5}]
    text = make_graph(PROGRAMS[program], axes)
    testing.assert_fuses(text, ["Elementwise"], ["elementwise_program"], **SETTINGS, sizes=sizes)


def test_near_misses():
    testing.assert_fuses(make_graph(PROGRAMS["l2"], [1]), ["Elementwise"], **SETTINGS | {"near_misses": True})


@pytest.mark.parametrize("seed", range(12))
def test_random_axes_and_layouts(seed):
    generator = np.random.default_rng(seed)
    order = generator.permutation(4)
    axes = sorted(generator.choice(4, generator.integers(1, 3), replace=False).tolist())
    shape = ",".join(np.array(["n", "19", "h", "w"])[np.argsort(order)])
    program = f"x = Transpose<perm={order.tolist()}>(source) {list(PROGRAMS.values())[seed % len(PROGRAMS)]}"
    text = make_graph(program, axes, shape).replace("] x,", "] source,")
    sizes = [dict(zip("nhw", generator.choice([2, 3, 17, 40], 3, replace=False).tolist(), strict=True))]
    testing.assert_fuses(text, {"Elementwise": 1}, **SETTINGS, sizes=sizes)


def test_global_response_normalization():
    text = """(float[n,h,w,43] x, float[43] G, float[43] B) => (float[] y)
        <int64[2] pixels = {1, 2}, int64[1] channels = {-1}, float epsilon = {1e-6}>
        { g = ReduceL2(x, pixels) m = ReduceMean(g, channels) e = Add(m, epsilon) k = Div(g, e)
          s = Mul(x, k) t = Mul(G, s) b = Add(t, B) y = Add(b, x) }"""
    testing.assert_fuses(text, ["Elementwise"], **SETTINGS, sizes=[{"n": 2, "h": 7, "w": 11}])


@pytest.mark.parametrize("axes", [[-1], [1]], ids=str)
def test_result_is_independent_of_thread_count(axes):
    model = testing.parse(make_graph(PROGRAMS["norm"], axes), opset=18).model.SerializeToString()
    feeds = {"x": np.random.default_rng(0).standard_normal((3, 19, 401, 7), np.float32)}
    results = [
        opweld.InferenceSession(model, opweld.SessionOptions(intra_op_num_threads=count)).run(None, feeds)
        for count in (1, 2)
    ]
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize(
    ("program", "reason"),
    [
        ("s = ReduceSum<keepdims=0>(x, axes) y = Tanh(s)", "requires keepdims=1"),
        ("s = ReduceSum(x) y = Tanh(s)", "requires explicit axes"),
        ("p = Mul(x, x) s = ReduceSum(p, axes) y = Floor(s)", "last bit"),
    ],
)
def test_refusals(program, reason):
    testing.assert_declines(make_graph(program, [-1]), reason, **SETTINGS)


def test_definition_kernel():
    operator = opweld.Operator(
        "UnitRows", lambda op, node: op.Div(node.input(0), op.ReduceL2(node.input(0), [-1])), inputs=["x"]
    )

    @opweld.rule(lambda op, x: op.LpNormalization(x, axis=-1, p=2))
    def fuse_unit_rows(op, x):
        return op.UnitRows(x)

    plugins = [
        operator,
        opweld.Pass("unit_rows", [fuse_unit_rows]),
        elementwise.make_definition_kernel(operator, "unit"),
    ]
    text = "(float[n,3,w] x) => (float[] y) { e = Exp(x) y = LpNormalization(e) }"
    testing.assert_fuses(text, ["Exp", "UnitRows"], ["unit"], **SETTINGS | {"plugins": plugins})


@pytest.mark.parametrize(
    ("instructions", "message"),
    [
        ([], "at least 1 input and 1 instruction"),
        (["add"], "(function, alpha, beta, x, y)"),
        ([("Add", 0, 0, 0, 1)], "one of the functions abs"),
        ([("clip", None, 0, 0, 0)], "numbers as alpha and beta"),
        ([("add", 0, 0, 0, 2)], "integers from 0 to 1"),
        ([("reduce_sum", 0, 0, 0, 0)], "a list of axes"),
        ([("add", 0, 0, 0, 0, [1])], "a list of axes"),
    ],
)
def test_invalid_instructions(instructions, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        elementwise.program([opweld.Value.of(np.ones(3, np.float32))] * 2, instructions)
