"""Models outside the letter of ONNX, or at its edges, that ONNX Runtime runs."""

import numpy as np
import pytest
from oracle import run_onnxruntime

import opweld
from opweld.testing import assert_equivalent, parse

UNFUSED = opweld.SessionOptions(pass_set="none")
IN_PYTHON = opweld.SessionOptions(pass_set="none", disabled_passes=["standard-ops"])
EVERY_WAY = pytest.mark.parametrize("options", [opweld.SessionOptions(), UNFUSED, IN_PYTHON])


def parse_model(text, opset=18, ir=10):
    return f'<ir_version: {ir}, opset_import: ["": {opset}, "own": 1]> g {text}'


def make_function(text, opset=18):
    return f' <domain: "own", opset_import: ["": {opset}, "own": 1]> {text}'


def run_model(text, options=None, **feeds):
    return opweld.InferenceSession(parse(text).model, options).run(None, feeds)


@pytest.mark.parametrize("call", ["f(x)", "f<a=0.25>(x)", "outer(x)", "outer<b=0.75>(x)", "branching(x)"])
def test_a_functions_default_attribute(call):
    branches = """then_branch = t() => (float[] r) { r = LeakyRelu<alpha: float = @a>(p) },
        else_branch = e() => (float[] r) { r = own.f(p) }"""
    text = parse_model(f"(float[2] x) => (y) {{ y = own.{call} }}")
    text += make_function("f <a: float = 0.5> (p) => (q) { q = LeakyRelu<alpha: float = @a>(p) }")
    text += make_function("outer <b> (p) => (q) { q = own.f<a: float = @b>(p) }")
    text += make_function(
        f"branching <a: float = 0.125> (p) => (q) {{ c = Equal(p, p) d = ReduceMin(c) q = If<{branches}>(d) }}"
    )
    slope = {"f<a=0.25>(x)": 0.25, "outer<b=0.75>(x)": 0.75, "branching(x)": 0.125}.get(call, 0.5)
    assert run_model(text, x=np.float32([-1, 2]))[0].tolist() == [-slope, 2]


def test_function_uses_its_own_opset():
    nodes = "a = ReduceMean<axes=[2]>(p) b = Sub(p, a) q = Softmax(b)"
    x = np.random.default_rng(0).standard_normal((2, 3, 4), np.float32)
    (expected,) = run_onnxruntime(parse(f"(float[2,3,4] p) => (q) {{ {nodes} }}", opset=11).model, {"p": x})
    text = parse_model("(float[2,3,4] a) => (y) { q = own.f(a) y = Softmax(q) }") + make_function(
        f"f (p) => (q) {{ {nodes} }}", 11
    )
    np.testing.assert_allclose(
        run_model(text, a=x)[0], np.exp(expected) / np.exp(expected).sum(-1, keepdims=True), 1e-5
    )


def test_a_function_called_without_an_optional_input():
    text = parse_model("(float[3] x, float q) => (y) { a = own.f(x, , q) y = own.f(a) }")
    assert_equivalent(
        text + make_function("f (p, low, high) => (q) { q = Clip(p, low, high) }"), oracle=run_onnxruntime
    )


def test_double_underscore_attributes_are_ignored():
    assert_equivalent(
        '(float[3] x) => (y) { y = LeakyRelu<__note="kept", __rank=3, alpha=0.5>(x) }', oracle=run_onnxruntime
    )


@EVERY_WAY
@pytest.mark.parametrize(("counter", "condition"), [("[1]", "[1]"), ("", "[1]")])
def test_a_loops_counter_and_condition_have_their_declared_rank(counter, condition, options):
    body = f"""step(int64{counter} i, bool{condition} c) => (bool{condition} d, float[] row, bool[] seen)
        {{ d = Identity(c) row = Gather(x, i) seen = Not(c) }}"""
    text = f"(float[3,4] x, int64[1] n, bool[1] go) => (y, z, s) {{ y, z = Loop<body = {body}>(n, go) s = Shape(y) }}"
    assert_equivalent(text, opset=11, oracle=run_onnxruntime, values={"n": [3], "go": [True]}, options=options)


@pytest.mark.parametrize(
    "node",
    [
        """Loop<body = step(int64 i, bool c, float[2] a, float[2] k = {1, 10}) => (bool d, float[2] b)
            { d = Identity(c) b = Add(a, k) }>(n, go, x)""",
        """If<then_branch = t(float[2] k = {1, 10}) => (float[2] b) { b = Add(x, k) },
            else_branch = e() => (float[2] c) { c = Neg(x) }>(go)""",
    ],
)
def test_a_body_lists_its_initializers_as_inputs(node):
    text = parse_model(f"(float[2] x, int64 n, bool go) => (float[2] y) {{ y = {node} }}", 8, 3)
    assert_equivalent(text, oracle=run_onnxruntime, values={"n": 3, "go": True})


@EVERY_WAY
@pytest.mark.parametrize(("end", "dtype"), [(2**63 - 1, "int64"), (2**31 - 1, "int64"), (2**31 - 1, "int32")])
@pytest.mark.parametrize("source", ["float[5] x", "float[n] x", "float[5] X", "int64[5] X"])
def test_a_backward_slice_to_the_largest_int_ends_at_the_first_element(source, end, dtype, options):
    name, data = source[-1], np.arange(5)
    constants = f"{dtype}[1] back = {{-1}}, {dtype}[1] end = {{{end}}}, {dtype}[1] step = {{-2}}"
    case = parse(
        f"({source}) => (y, s) <{constants}> {{ y = Slice({name}, back, end, back, step) s = Shape(y) }}",
        values={name: data},
    )
    y, shape = opweld.InferenceSession(case.model, options).run(None, case.requests[0])
    assert (y.tolist(), shape.tolist()) == ([4, 2, 0], [3])


@EVERY_WAY
@pytest.mark.parametrize(
    ("a", "b", "axis"), [((0, 0), (2, 4), 0), ((2, 4), (0, 7), 0), ((3, 0), (2, 4), 1), ((0, 3), (0, 4), 0)]
)
def test_concat_skips_an_empty_input_of_other_sizes(a, b, axis, options):
    text = f"(float[n,k] a, float[m,j] b) => (y, s) <int64 i = {{{1 - axis}}}> {{ y = Concat<axis={axis}>(a, b) "
    sizes = [dict(zip("nkmj", a + b, strict=True))]
    assert_equivalent(text + "t = Shape(y) s = Gather(t, i) }", oracle=run_onnxruntime, sizes=sizes, options=options)


@EVERY_WAY
@pytest.mark.parametrize("op", ["MaxPool<", "AveragePool<", "AveragePool<count_include_pad=1,"])
@pytest.mark.parametrize("ceil_mode", [0, 1])
@pytest.mark.parametrize(
    ("shape", "stride", "pad"), [("1,2,2,6", 3, 0), ("1,9,h,6", 3, 0), ("1,9,2,6", 2, 0), ("2,2,1,6", 2, 1)]
)
def test_a_pools_window_may_be_larger_than_its_input(op, ceil_mode, shape, stride, pad, options):
    node = f"{op} kernel_shape=[4,2], strides=[{stride},2], pads=[{pad},0,{pad},0], ceil_mode={ceil_mode}>(x)"
    model = parse(f"(float[{shape}] x) => (y, s) {{ y = {node} s = Shape(y) }}", opset=11)
    (expected, _), feeds = run_onnxruntime(model.model, model.requests[0]), model.requests[0]
    y, inferred = opweld.InferenceSession(model.model, options).run(None, feeds)
    np.testing.assert_allclose(y, expected, atol=1e-6, strict=True)
    assert tuple(inferred) == y.shape
