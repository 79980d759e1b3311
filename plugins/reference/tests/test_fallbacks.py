"""Each operator that ONNX Runtime runs natively and opweld may leave to Python gives the same output in both."""

import onnx
import onnxruntime
import pytest
from oracle import run_onnxruntime

import opweld
from opweld.plugins.selection import select
from opweld.testing import assert_equivalent

REFERENCE_ONLY = opweld.SessionOptions(pass_set="none", disabled_passes=["standard-ops"])
IMAGE = "float[2,3,5,7] x"
QUANTIZED = "float s = {0.03}, float t = {0.0013}, uint8 z = {120}"
POOL_2X2 = "kernel_shape=[2,2], strides=[2,2]"
LABELS = "int64[4,3] x = {2,1,2, 0,5,0, 2,1,2, 0,4,9}"
OPSETS = {"BitCast": 26, "CumProd": 26, "GlobalLpPool": 21, "MaxRoiPool": 21, "RoiAlign": 21}
SEQUENCE = "s = SplitToSequence<axis=1>(x) e = SequenceAt(s, i) t = SequenceInsert(s, e, i)"

# Inputs, constants and nodes. The last node gives the outputs.
CASES = [
    ("float[2,2,3] x", "int64[4] s = {2,3,5,7}", "y = AffineGrid<align_corners=1>(x, s)"),
    ("float[2,4,3,8] q, float[2,2,5,8] k", "", "y, a, b, s = Attention<softcap=0.5>(q, k, k)"),
    ("float[2,4,3,8] q, float[2,2,5,8] k", "", "y, a, b, s = Attention<softcap=0.5, qk_matmul_output_mode=1>(q, k, k)"),
    ("uint8[3,5] x", "uint8[5] n = {0,1,3,7,2}", 'y = BitShift<direction="LEFT">(x, n)'),
    ("float[3] x", "", "y = BitCast<to=6>(x)"),
    *(
        ("", "int64 n = {9}", f"y = {kind}Window<periodic={periodic}>(n)")
        for kind in ("Blackman", "Hamming", "Hann")
        for periodic in (0, 1)
    ),
    (
        "",
        "int64 m = {5}, int64 n = {64}, int64 r = {8000}, float a = {20}, float b = {3800}",
        "y = MelWeightMatrix(m, n, r, a, b)",
    ),
    (IMAGE, "int64[2] s = {8,4}", "y = CenterCropPad<axes=[2,3]>(x, s)"),
    (
        "float[2,12,20] x",
        "int64[2] s = {8,7}, int64[2] b = {3,2}",
        "y = Col2Im<strides=[2,1], dilations=[1,2], pads=[1,0,0,0]>(x, s, b)",
    ),
    ("uint8[2,4,5,7] x, uint8[6,2,3,2] W", QUANTIZED, "y = ConvInteger<group=2, pads=[1,0,1,1]>(x, W, z, z)"),
    ("uint8[2,4,5,7] x, uint8[6,4,3,2] W", QUANTIZED, "y = QLinearConv<strides=[2,1]>(x, s, z, W, t, z, s, z)"),
    ("uint8[2,3,5] x, uint8[5,7] W", QUANTIZED, "y = QLinearMatMul(x, s, z, W, t, z, s, z)"),
    *(
        (
            "float[2,4,5,7] x, float[4,3,3,4] W, float[6] B",
            "",
            f"y = ConvTranspose<group=2, strides=[2,3], {attrs}>(x, W, B)",
        )
        for attrs in (
            "pads=[1,0,2,1], dilations=[2,1], output_padding=[1,0]",
            'auto_pad="SAME_LOWER"',
            "output_shape=[12,21]",
        )
    ),
    (IMAGE, "int64 a = {2}", "y = CumProd<exclusive=1, reverse=1>(x, a)"),
    ("float[2,6,1] x", "int64 n = {9}, int64 a = {1}", "y = DFT<onesided=1>(x, n, a)"),
    ("float[2,6,5,2] x", "int64 n = {4}, int64 a = {1}", "y = DFT<inverse=1>(x, n, a)"),
    ("float[2,50] x, float[12] w", "int64 h = {5}", "y = STFT(x, h, w)"),
    ("float[2,50,2] x", "int64 h = {5}, int64 n = {12}", "y = STFT<onesided=0>(x, h, , n)"),
    ("float[1,2,4,5] x, float[3,2,2,2] W, float[1,8,3,4] at", "", "y = DeformConv(x, W, at)"),
    ("float[2,4,4] x", "", "y = Det(x)"),
    (IMAGE, "", "y, m = Dropout(x)"),
    ("double[2,3,5] x, double[5,7] w", "", 'y = Einsum<equation="bik,kj->bji">(x, w)'),
    ("float[3,5] x", "", "y = EyeLike<k=-1>(x)"),
    *(
        ("double[1,2,5,7] x, double[1,3,4,2] g", "", f'y = GridSample<mode="{mode}", padding_mode="{padding}">(x, g)')
        for mode in ("linear", "nearest", "cubic")
        for padding in ("zeros", "border", "reflection")
    ),
    (IMAGE, "", "y = GlobalLpPool<p=3>(x)"),
    (IMAGE, "", "y = Hardmax<axis=1>(x)"),
    (IMAGE, "", "y = LpPool<kernel_shape=[2,3], strides=[2,3], ceil_mode=1>(x)"),
    (
        IMAGE,
        "float[2,5] r = {1, 2,1,11,7, 0, -3,4.9,20,5}",
        "y = MaxRoiPool<pooled_shape=[2,3], spatial_scale=0.5>(x, r)",
    ),
    (IMAGE, "", f"s = Shape(x) p, i = MaxPool<{POOL_2X2}>(x) y = MaxUnpool<{POOL_2X2}>(p, i, s)"),
    (IMAGE, "", "y = MeanVarianceNormalization<axes=[1,3]>(x)"),
    (
        "float[4,3] x",
        "int64[4] t = {0,2,1,2}, float[3] w = {1,2,3}",
        "y = NegativeLogLikelihoodLoss<ignore_index=1>(x, t, w)",
    ),
    ("float[4,3] x", "int64[4] t = {0,2,1,2}", 'y, p = SoftmaxCrossEntropyLoss<reduction="sum">(x, t)'),
    (IMAGE, "", "o = Optional(x) h = OptionalHasElement(o) e = OptionalGetElement(o) y = Where(h, e, x)"),
    ("uint8[1,2,5,7] x", "float[4] s = {1,1,2,2}", 'y = Resize<mode="linear">(x, , s)'),
    (IMAGE, "int64[3] n = {2,1,2}", "y = ReverseSequence(x, n)"),
    (
        IMAGE,
        "float[2,4] r = {0.5,1,4,3.5, 1,0,6,4}, int64[2] i = {1,0}",
        'y = RoiAlign<mode="max", output_height=2, output_width=3, sampling_ratio=2>(x, r, i)',
    ),
    (
        "float[2,3,5,8] x, float[9,2] c, int64[2,5] p",
        "",
        "y = RotaryEmbedding<interleaved=1, rotary_embedding_dim=4>(x, c, c, p)",
    ),
    (IMAGE, "int64 i = {-1}", f"{SEQUENCE} u = SequenceErase(t) y = ConcatFromSequence<axis=1, new_axis=1>(u)"),
    (IMAGE, "", "y = Shrink<bias=0.25>(x)"),
    ("float[2,3,5,7] x, float[2,3,2,7] u", "int64[2] i = {4,1}", 'y = TensorScatter<mode="circular">(x, u, i)'),
    *(
        ("", LABELS, f"y, i, j, c = Unique<sorted={ordered}{axis}>(x)")
        for ordered in (0, 1)
        for axis in ("", ", axis=0", ", axis=-1")
    ),
]


@pytest.mark.parametrize(("inputs", "constants", "nodes"), CASES, ids=[nodes[:60] for *_, nodes in CASES])
def test_matches_onnx_runtime(inputs, constants, nodes):
    graph = onnx.parser.parse_graph(f"g ({inputs}) => () <{constants}> {{ {nodes} }}")
    if not onnx.defs.has((last := graph.node[-1]).op_type):
        pytest.skip("the installed onnx lacks the operator")
    text = f"({inputs}) => ({', '.join(last.output)}) <{constants}> {{ {nodes} }}"
    assert_equivalent(text, options=REFERENCE_ONLY, oracle=run_onnxruntime, opset=OPSETS.get(last.op_type, 24))


def test_every_operator_of_onnx_runtime_has_a_kernel_or_a_case_here():
    definitions = onnxruntime.capi.onnxruntime_pybind11_state.get_all_opkernel_def()
    ort_ops = {item.op_name for item in definitions if not item.domain and onnx.defs.has(item.op_name)}
    selection = select(opweld.SessionOptions(pass_set="none"), ())
    native = {op for _, kernel in selection.kernels for op in kernel.ops}
    checked = {
        node.op_type for *_, nodes in CASES for node in onnx.parser.parse_graph(f"g () => () {{ {nodes} }}").node
    }
    rewritten_on_import = {"Identity", "Scatter", "Upsample"}
    text_ops = {"RegexFullMatch", "StringConcat", "StringNormalizer", "StringSplit", "TfIdfVectorizer"}
    quantization_ops = {"DequantizeLinear", "DynamicQuantizeLinear", "MatMulInteger", "QuantizeLinear"}
    assert ort_ops - native - checked - rewritten_on_import - text_ops - quantization_ops == set()
