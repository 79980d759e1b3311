"""Where onnx.reference needed correcting, against ONNX Runtime."""

import numpy as np
import pytest
from oracle import run_onnxruntime

import opweld
from opweld.testing import assert_equivalent, parse

REFERENCE_ONLY = opweld.SessionOptions(pass_set="none", disabled_passes=["standard-ops"])
GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def assert_matches_ort(text, **settings):
    report = assert_equivalent(text, options=REFERENCE_ONLY, oracle=run_onnxruntime, **settings)
    assert {step.kernel for step in report.steps} == {"reference"}


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(
    ("op", "attrs", "activations"),
    [
        ("RNN", "clip=0.7", ["Relu"]),
        ("RNN", "activation_alpha=[0.3,0.6], activation_beta=[0.2,0.4]", ["ScaledTanh"]),
        ("GRU", "clip=0.7", ["Sigmoid", "Tanh"]),
        (
            "GRU",
            "linear_before_reset=1, activation_alpha=[0.3,0.4], activation_beta=[0.5,0.6]",
            ["HardSigmoid", "Tanh"],
        ),
        ("LSTM", "clip=0.7", ["Sigmoid", "Tanh", "Tanh"]),
        ("LSTM", "input_forget=1, activation_alpha=[0.3,0.4]", ["Sigmoid", "Softsign", "LeakyRelu"]),
    ],
)
def test_recurrent_lengths_clip_and_activations(op, attrs, activations, direction):
    direction_count, rows = 1 + (direction == "bidirectional"), GATES[op] * 7
    if op == "RNN" and direction_count == 1:
        attrs = attrs.replace(",0.6", "").replace(",0.4", "")
    inputs = {
        "x": "5,3,6",
        "W": f"{direction_count},{rows},6",
        "R": f"{direction_count},{rows},7",
        "B": f"{direction_count},{2 * rows}",
    }
    inputs |= {"lengths": "3", "h": f"{direction_count},3,7"} | (
        {"c": f"{direction_count},3,7", "P": f"{direction_count},21"} if op == "LSTM" else {}
    )
    declared = ", ".join(
        f"{'int32' if name == 'lengths' else 'float'}[{shape}] {name}" for name, shape in inputs.items()
    )
    outputs, names = ["y", "last", "cell"][: 2 + (op == "LSTM")], str(activations * direction_count).replace("'", '"')
    text = f"""({declared}) => ({", ".join(f"float[] {name}" for name in outputs)}) {{ {", ".join(outputs)} =
        {op}<hidden_size=7, direction="{direction}", activations={names}, {attrs}>({", ".join(inputs)}) }}"""
    assert_matches_ort(text, values={"lengths": [2, 5, 0]})


@pytest.mark.parametrize(
    "text",
    [
        "(int64[4] x) => (float[] y) <int64[1] d = {3}, float[2] v = {0,1}> { y = OneHot(x, d, v) }",
        "(int64[1] n) => (float[] y) <int64[1] m = {6}> { a = Add(n, m) y = HannWindow(a) }",
        "(float[1,32,1] x, float[8] w) => (float[] y) <int64[1] step = {4}> { y = STFT(x, step, w) }",
    ],
)
def test_scalar_input_with_shape_1(text):
    assert_matches_ort(text)


@pytest.mark.parametrize(
    "window",
    [
        "kernel_shape=[5,4], pads=[2,1,2,3]",
        "kernel_shape=[3,2], strides=[2,3], pads=[1,0,1,1], ceil_mode=1",
        'kernel_shape=[2,4], strides=[1,2], auto_pad="SAME_LOWER"',
        'kernel_shape=[2,4], strides=[2,1], auto_pad="SAME_UPPER"',
        "kernel_shape=[2,3], dilations=[3,2], pads=[1,2,0,1]",
    ],
)
@pytest.mark.parametrize(
    "node",
    ["y, i = MaxPool<storage_order=1,", "y = AveragePool<", "y = AveragePool<count_include_pad=1,", "y = LpPool<"],
)
def test_pool_padding(node, window):
    assert_matches_ort(
        f"(float[2,3,6,17] x) => (float[] y{', int64[] i' * ('Max' in node)}) {{ {node} {window}>(x) }}", opset=22
    )


def test_squeezing_an_empty_list_of_axes():
    assert_matches_ort("(float[1,3,1] x, int64[0] a) => (float[] y) { y = Squeeze(x, a) }")


def test_quantize_saturates_beyond_int32():
    text = "(float[5] x) => (int8[] y) <float s = {0.5}, int8 z = {3}> { y = QuantizeLinear(x, s, z) }"
    session = opweld.InferenceSession(parse(text).model, REFERENCE_ONLY)
    assert session.run(None, {"x": [np.inf, 1e12, 1, -1e12, -np.inf]})[0].tolist() == [127, 127, 5, -128, -128]


def test_dynamic_quantize_of_empty_input():
    text = "(float[0,3] x) => (uint8[] y, float[] s, uint8[] z) { y, s, z = DynamicQuantizeLinear(x) }"
    assert_matches_ort(text)


@pytest.mark.parametrize(("image", "window"), [("9", "2"), ("5,7", "2,3"), ("5,4,6", "2,2,3")])
def test_qlinear_conv_with_per_channel_scales(image, window):
    assert_matches_ort(f"""(uint8[2,3,{image}] x, uint8[4,3,{window}] W, int32[4] B) => (uint8[] y)
        <float s = {{0.02}}, uint8 z = {{121}}, float[4] scales = {{0.001,0.002,0.003,0.004}}>
        {{ y = QLinearConv(x, s, z, W, scales, z, s, z, B) }}""")


@pytest.mark.parametrize(
    ("call", "plugin"), [("ai.onnx.ml.Scaler<offset=[1.0], scale=[2.0]>(x)", "ml"), ("Cast<to=8>(x)", "text")]
)
def test_refusal_names_the_required_plugin(call, plugin):
    options = opweld.SessionOptions(disabled_passes=[plugin])
    with pytest.raises(opweld.UnsupportedError, match=f"needs the plugin {plugin}"):
        opweld.InferenceSession(parse(f"(float[2,1] x) => (y) {{ y = {call} }}").model, options)


def test_a_missing_operator_is_refused_at_load():
    with pytest.raises(opweld.UnsupportedError, match=r"Multinomial node 'y'.*does not implement Multinomial"):
        opweld.InferenceSession(parse("(float[2,3] x) => (int32[] y) { y = Multinomial(x) }").model, REFERENCE_ONLY)


def test_a_failure_names_the_node():
    session = opweld.InferenceSession(parse("(float[n,m] x) => (float[] y) { y = Det(x) }").model)
    with pytest.raises(opweld.RunError, match=r"Det node 'y'.*square"):
        session.run(None, {"x": np.ones((2, 3), np.float32)})


@pytest.mark.filterwarnings("ignore::opweld.SlowModelWarning")
@pytest.mark.parametrize(
    ("cache_shape", "position_shape", "message"),
    [
        ((9, 4), (3, 2, 5), r"position_ids must have shape \[batch_size, sequence_length\]; got \[3, 2, 5\]"),
        ((9, 1, 4), (2, 5), r"cos_cache must have rank 2 with position_ids; got \[9, 1, 4\]"),
    ],
)
def test_rotary_embedding_names_the_input_of_the_wrong_rank(cache_shape, position_shape, message):
    inputs = f"float[2,3,5,8] x, float{list(cache_shape)} c, int64{list(position_shape)} p"
    case = parse(
        f"({inputs}) => (y) {{ y = RotaryEmbedding(x, c, c, p) }}", opset=23, values={"p": np.zeros(position_shape)}
    )
    with pytest.raises(opweld.RunError, match=message):
        opweld.InferenceSession(case.model).run(None, case.requests[0])
