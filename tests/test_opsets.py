"""Operators whose meaning or form changed between opsets, on both sides of each change."""

import numpy as np
import onnx
import pytest
from oracle import run_onnxruntime

import opweld
from opweld.testing import assert_equivalent, parse

REDUCTIONS = "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare".split()
IMAGE = "float[2,3,5,7] x"


def make_graph(node, inputs=IMAGE, constants="", outputs="float[] y"):
    return f"({inputs}) => ({outputs}) {f'<{constants}>' if constants else ''} {{ {node} }}"


def make_resize(attrs, scales):
    return make_graph(f"y = Resize<{attrs}>(x, s)", constants=f"float[4] s = {{1,1,{scales}}}")


def make_resize_11(attrs, scales="2,1.5"):
    return make_graph(f"y = Resize<{attrs}>(x, r, s)", constants=f"float[0] r = {{}}, float[4] s = {{1,1,{scales}}}")


def make_batch_norm(attrs, shape):
    inputs = ", ".join([IMAGE, *(f"float[{shape}] {name}" for name in "sbmv")])
    return make_graph(f"a = Abs(v) y = BatchNormalization{attrs}(x, s, b, m, a)", inputs)


def make_recurrent(op, gates):
    inputs = f"float[5,2,3] x, float[1,{gates * 4},3] W, float[1,{gates * 4},4] R"
    return make_graph(f"y = {op}<hidden_size=4>(x, W, R)", inputs)


ROIS = "float[2,4] r = {0.5,1,4,3.5, 1,0,6,4}, int64[2] i = {1,0}"
SCATTERED = "int64[2,2] i = {0,2,1,0}"
SCAN = """(float[3] s, float[4,3] x) => (float[] y, float[] z) { y, z = Scan<num_scan_inputs=1,
    body = step(float[3] a, float[3] b) => (float[3] c, float[3] d) { c = Add(a, b) d = Neg(c) }>(s, x) }"""
BRANCHES = """(float[2,3,5] x) => (float[] y) <bool c = {1}> { y = If<
    then_branch = a() => (float[] t) { t = Softmax(x) }, else_branch = b() => (float[] e) { e = Neg(x) }>(c) }"""

CASES = [
    *(
        (make_graph(f"y = {op}{axis}(x)", inputs), [7, 11, 13])
        for op in ("Softmax", "LogSoftmax", "Hardmax")
        for axis, inputs in [("", IMAGE), ("<axis=0>", IMAGE), ("<axis=2>", "float[n,3,m,7] x"), ("<axis=3>", IMAGE)]
    ),
    (make_graph("y = Softmax<axis=-2>(x)"), [11, 13]),
    (BRANCHES, [11, 13]),
    *((make_graph(f"a = Abs(x) y = Reduce{kind}<axes=[1,3], keepdims=0>(a)"), [7, 12]) for kind in REDUCTIONS),
    *((make_graph(f"a = Abs(x) y = Reduce{kind}(a)", "float[2,3] x"), [11, 13, 18]) for kind in REDUCTIONS),
    (make_graph("y = ReduceMean<axes=[-1]>(x)"), [13, 17]),
    (make_graph("y = ReduceSum(x, a)", constants="int64[1] a = {-1}"), [13, 18]),
    (make_graph("y = ArgMax<axis=2>(x)", outputs="int64[] y"), [7, 12]),
    (make_graph("y = Squeeze<axes=[2,0]>(x)", "float[1,3,1,1] x"), [7, 12]),
    (make_graph("y = Squeeze(x)", "float[1,3,1,1] x"), [7, 13]),
    (make_graph("y = Unsqueeze<axes=[5,0]>(x)"), [7, 12]),
    (make_graph("y = Clip<min=-0.5, max=0.25>(x)"), [7, 10]),
    (make_graph("y = Clip<max=0.25>(x)"), [7, 10]),
    (make_graph("y = Clip<min=0.25>(x)"), [7, 10]),
    (make_graph("y = Clip(x)"), [7, 11, 13]),
    (make_graph("y = Dropout<ratio=0.25>(x)"), [7, 11]),
    (make_graph("y = Dropout(x)"), [7, 12]),
    *((make_graph(f"y = Pad<pads=[0,0,1,2,0,0,3,1], {attr}>(x)"), [7, 10]) for attr in ("value=1.5", 'mode="reflect"')),
    (make_graph("y = Pad<pads=[0,0,1,-2,0,1,0,1]>(x)"), [7, 10]),
    (make_graph("y = Pad<pads=[1,2], value=0.1>(x)", "double[3] x", outputs="double[] y"), [10]),
    (make_graph("y = Slice<starts=[1,-4], ends=[1000,-1], axes=[1,3]>(x)"), [7, 9]),
    (make_graph("y = Slice<starts=[1,1], ends=[2,3]>(x)"), [7, 9]),
    (make_graph("y, z = Split<axis=3, split=[2,5]>(x)", outputs="float[] y, float[] z"), [7, 12]),
    (make_graph("y, z = Split(x)", outputs="float[] y, float[] z"), [7, 13, 17]),
    (make_graph("y, z = TopK<k=3, axis=2>(x)", outputs="float[] y, int64[] z"), [7, 9]),
    *(
        (make_graph(f'y = Upsample<mode="{mode}", scales=[1.0,1.0,2.0,2.5]>(x)'), [7, 8])
        for mode in ("nearest", "linear")
    ),
    *((make_resize(f'mode="{mode}"', "3,1.5").replace("Resize", "Upsample"), [9]) for mode in ("nearest", "linear")),
    *(
        (make_resize(f'mode="{mode}"', by), [10])
        for mode in ("nearest", "linear")
        for by in ("2,1.5", "0.6,0.7", "0.6,1.7")
    ),
    (make_graph("y = Resize(x, s)", f"{IMAGE}, float[4] s"), [10]),
    (make_resize_11('mode="linear"'), [11, 12]),
    *(
        (make_resize_11(f'coordinate_transformation_mode="tf_half_pixel_for_nn", nearest_mode="{rounding}"', by), [11])
        for rounding in ("floor", "round_prefer_floor")
        for by in ("2,1.5", "0.6,0.7")
    ),
    (make_graph("y = Resize(x, e, e, s)", constants="float[0] e = {}, int64[4] s = {2,3,8,4}"), [11, 12, 13, 18]),
    (make_graph("y = Scatter<axis=1>(x, i, u)", "float[2,3] x, float[2,2] u", SCATTERED), [9, 10]),
    (make_graph("y = ScatterElements<axis=1>(x, i, u)", "float[2,3] x, float[2,2] u", SCATTERED), [11, 16]),
    (make_batch_norm("", "3"), [7, 9, 14]),
    (make_batch_norm("<spatial=0, epsilon=0.01>", "3,5,7"), [7, 8]),
    (make_graph("y = GroupNormalization<num_groups=2>(x, s, b)", "float[2,6,5] x, float[6] s, float[6] b"), [21]),
    (make_graph("y = MeanVarianceNormalization(x)"), [9, 13]),
    *((make_graph(f"y = DFT{axis}(x)", "float[2,4,6,1] x"), [17, 19]) for axis in ("", "<axis=2>")),
    (make_graph("y = DFT(x)", "float[2,4,6,1] x"), [20]),
    *(
        (make_graph(f"y = GridSample{mode}(x, g)", f"{IMAGE}, float[2,4,6,2] g"), [16, 19])
        for mode in ("", '<mode="bilinear">', '<mode="bicubic">', '<mode="nearest">')
    ),
    (make_graph("y = RoiAlign<output_height=2, output_width=3>(x, r, i)", constants=ROIS), [10, 16]),
    (make_graph("w = HammingWindow(n) y = Add(x, w)", constants="int64 n = {7}"), [17]),
    (make_graph("y = DepthToSpace<blocksize=2>(x)", "float[2,12,3,5] x"), [7, 11]),
    (make_graph("y = SpaceToDepth<blocksize=2>(x)", "float[2,3,4,6] x"), [7, 13]),
    *(
        (make_graph(f"y = {op}<kernel_shape=[2,3], strides=[2,2]>(x)"), [7, 19])
        for op in ("MaxPool", "AveragePool", "LpPool")
    ),
    (make_graph("y = Gemm<transB=1, beta=0.5>(x, W, C)", "float[2,3] x, float[5,3] W, float[5] C"), [7, 11]),
    (make_graph("y = Reshape(x, s)", constants="int64[3] s = {0,-1,5}"), [7, 14]),
    (make_graph("y = PRelu(x, S)", f"{IMAGE}, float[3,1,1] S"), [7, 9]),
    *((make_recurrent(op, gates), [7, 14]) for op, gates in [("RNN", 1), ("GRU", 3), ("LSTM", 4)]),
    (
        make_graph(
            "q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z)", IMAGE, "float s = {0.02}, uint8 z = {99}"
        ),
        [10],
    ),
    (SCAN, [9, 11, 16]),
]


@pytest.mark.parametrize(("text", "opset"), [(text, opset) for text, opsets in CASES for opset in opsets])
def test_matches_onnx_runtime(text, opset):
    values = {"s": np.float32([1, 1, 0.6, 1.7])} if "float[4] s)" in text else {}
    assert_equivalent(text, opset=opset, oracle=run_onnxruntime, values=values)


def run_model(text, opset, **feeds):
    return opweld.InferenceSession(parse(text, opset=opset).model).run(None, feeds)


def test_group_normalization_had_a_scale_for_each_group():
    text = make_graph("y = GroupNormalization<num_groups=2>(x, s, b)", "float[1,4,1] x, float[2] s, float[2] b")
    (y,) = run_model(text, 18, x=[[[0], [20], [50], [10]]], s=[2, 3], b=[10, 20])
    np.testing.assert_allclose(y.ravel(), [8, 12, 23, 17], rtol=1e-6)


@pytest.mark.parametrize(("opset", "last_row"), [(9, [0, 0, 0]), (11, [0, 0, 1])])
def test_one_hot_did_not_count_from_the_end(opset, last_row):
    text = make_graph("y = OneHot(x, d, v)", "int64[2] x", "int64 d = {3}, float[2] v = {0,1}")
    assert run_model(text, opset, x=[1, -1])[0].tolist() == [[0, 1, 0], last_row]


@pytest.mark.parametrize(("opset", "dtype"), [(7, np.float32), (10, bool)])
def test_the_mask_of_dropout_had_the_type_of_the_data(opset, dtype):
    _, mask = run_model(make_graph("y, m = Dropout(x)", "float[2] x", outputs="float[] y, float[] m"), opset, x=[3, 4])
    assert (mask.dtype, mask.tolist()) == (dtype, [1, 1])


@pytest.mark.parametrize(("opset", "saturated"), [(23, np.nan), (24, 240)])
def test_infinity_did_not_saturate_to_a_float8_without_it(opset, saturated):
    text = make_graph(f"e = Cast<to={onnx.TensorProto.FLOAT8E4M3FNUZ}>(x) y = Cast<to=1>(e)", "float[3] x")
    np.testing.assert_array_equal(run_model(text, opset, x=[np.inf, 1e9, 2])[0], [saturated, 240, 2])


def test_an_older_opset_is_refused_only_where_the_operator_changed():
    assert run_model(make_graph("y = Relu(x)", "float[2] x"), 6, x=[-1, 2])[0].tolist() == [0, 2]
    with pytest.raises(opweld.UnsupportedError, match=r"Add node 'y' is of opset 6"):
        run_model(make_graph("y = Add(x, x)"), 6)


def test_a_newer_opset_is_refused():
    with pytest.raises(opweld.UnsupportedError, match=f"opset {opweld.OPSET + 1}"):
        run_model(make_graph("y = Relu(x)"), opweld.OPSET + 1)


@pytest.mark.parametrize("nodes", ["y = Clip(x, low)", "y = Clip(x, , low)", "y = Clip(x)", "y = Gelu(x)"])
def test_infinities_at_the_ends_of_activations(nodes):
    case = parse(f"(float[3] x, float low) => (float[] y) {{ {nodes} }}", opset=20, values={"x": [-np.inf, 0, np.inf]})
    (y,) = opweld.InferenceSession(case.model.SerializeToString()).run(None, case.requests[0])
    np.testing.assert_array_equal(y, run_onnxruntime(case.model, case.requests[0])[0])
