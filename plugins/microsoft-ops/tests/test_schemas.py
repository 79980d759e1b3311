"""Walks ONNX Runtime's schemas: each attribute, input, output and element type is implemented or refused by name."""

import functools
from typing import NamedTuple

import ml_dtypes
import numpy as np
import onnx
import oracle
import pytest
from onnx import helper, numpy_helper
from onnxruntime.capi import onnxruntime_pybind11_state as ort_state

import opweld
import opweld_microsoft_ops as plugin

pytestmark = [pytest.mark.no_rerun, pytest.mark.filterwarnings("ignore::opweld.SlowModelWarning")]

RNG = np.random.default_rng(0)
ORT_ERRORS = tuple(
    getattr(ort_state, name) for name in "Fail InvalidArgument InvalidGraph NotImplemented RuntimeException".split()
)
SCHEMAS = {
    f"{schema.domain}.{schema.name}".removeprefix("."): schema
    for schema in sorted(ort_state.get_all_operator_schema(), key=lambda schema: -schema.since_version)
}


class Sample(NamedTuple):
    """One node. Its first input is fed, and the others are initializers."""

    name: str
    inputs: list
    attrs: dict
    output_count: int

    @property
    def schema(self):
        return SCHEMAS.get(f"com.microsoft.{self.name}") or SCHEMAS[self.name]

    def with_attrs(self, **attrs):
        return self._replace(attrs=self.attrs | attrs)

    def with_input(self, index, array):
        inputs = [*self.inputs, *[None] * (index + 1 - len(self.inputs))]
        return self._replace(inputs=[*inputs[:index], array, *inputs[index + 1 :]])


def create_sample(name, *inputs, output_count=1, **attrs):
    return Sample(name, [None if x is None else np.asarray(x) for x in inputs], attrs, output_count)


def draw_floats(*shape):
    return RNG.standard_normal(shape, np.float32)


def draw_bytes(*shape):
    return RNG.integers(0, 256, shape, np.uint8)


def draw_quantized(*shape):
    return draw_bytes(*shape), np.float32(0.02137), np.uint8(121)


def create_model(sample, feed_all=False):
    """The serialized model and its feeds."""
    names = ["" if x is None else f"input{index}" for index, x in enumerate(sample.inputs)]
    arrays = {name: x for name, x in zip(names, sample.inputs, strict=True) if name}
    feeds = {name: x for name, x in arrays.items() if feed_all or name == "input0"}
    outputs = [f"output{index}" for index in range(sample.output_count)]
    graph = helper.make_graph(
        [helper.make_node(sample.name, names, outputs, domain=sample.schema.domain, **sample.attrs)],
        "sample",
        [helper.make_tensor_value_info(k, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape) for k, x in feeds.items()],
        [onnx.ValueInfoProto(name=name) for name in outputs],
        [numpy_helper.from_array(x, name) for name, x in arrays.items() if name not in feeds],
    )
    opsets = [helper.make_opsetid("", 21 if sample.schema.domain else 9), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString(), feeds


def load_session(sample, feed_all=False, **options):
    options = opweld.SessionOptions(intra_op_num_threads=1, **options)
    return opweld.InferenceSession(create_model(sample, feed_all)[0], options)


def assert_matches_oracle(sample, feed_all=False, max_integer_error=0, **options):
    model, feeds = create_model(sample, feed_all)
    outputs = load_session(sample, feed_all, **options).run(None, feeds)
    for actual, expected in zip(outputs, oracle.run_onnxruntime(model, feeds), strict=True):
        if expected.dtype.kind == "f":
            tolerance = (1e-2 if expected.dtype == np.float16 else 1e-4) * np.abs(expected).max(initial=0)
        else:
            tolerance = max_integer_error
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance, strict=True, err_msg=str(sample.attrs))


def is_accepted_by_oracle(sample):
    try:
        oracle.run_onnxruntime(*create_model(sample))
    except ORT_ERRORS:
        return False
    return True


def create_group_query(token_count=5, past_length=0, capacity=None, batch_size=2, bits=0, granularity=None, **attrs):
    total = past_length + token_count
    shape = (batch_size, 3, past_length if capacity is None else capacity, 16 if bits == 4 else 32)
    pasts = [draw_bytes(*shape).view(np.int8 if bits == 8 else np.uint8) if bits else draw_floats(*shape) for _ in "kv"]
    sample = create_sample(
        "GroupQueryAttention", *(draw_floats(batch_size, token_count, heads * 32) for heads in (6, 3, 3)), *pasts,
        np.full(batch_size, total - 1, np.int32), np.int32(total), draw_floats(40, 16), draw_floats(40, 16),
        output_count=3, num_heads=6, kv_num_heads=3, **attrs,
    )  # fmt: skip
    if not bits:
        return sample
    for index in 12, 13:
        scales = RNG.uniform(1, 2, (1, 3, 1, 32) if granularity == "PER_CHANNEL" else 1) * 2.0 ** (2 - bits)
        sample = sample.with_input(index, scales.astype(np.float32))
    return sample.with_attrs(kv_cache_bit_width=bits, k_quant_type=granularity, v_quant_type=granularity)


def create_delta_net(*token_axes, batch_size=2, offsets=None, decay_shape=(6,), **attrs):
    gate_parameters = [draw_floats(6), draw_floats(*decay_shape)] if "gate_activation" in attrs else []
    return create_sample(
        "GatedDeltaNet", *(draw_floats(*token_axes, *head) / 4 for head in ((3, 16), (3, 16), (6, 8))), offsets,
        -abs(draw_floats(*token_axes, *decay_shape)), abs(draw_floats(*token_axes, 6)) / 3,
        draw_floats(batch_size, 6, 8, 16), *gate_parameters, output_count=2, **attrs,
    )  # fmt: skip


def create_samples():
    node, f, u, q = create_sample, draw_floats, draw_bytes, draw_quantized
    scale, zero = np.float32(0.07193), np.uint8(116)
    ids, mask = RNG.integers(0, 7, (2, 5), np.int32), np.int32([[1, 1, 1, 0, 0], [1, 1, 1, 1, 0]])
    positions = RNG.integers(0, 9, (3, 2, 5))
    return [
        *(node(name, f(2, 3, 5, 7)) for name in ("Affine", "Gelu", "QuickGelu", "Scale", "ScaledSiLU")),
        *(node(name, f(2, 3, 5), f(5)) for name in ("BiasGelu", "FastGelu", "SimplifiedLayerNormalization")),
        *(node(name, f(2, 3), alpha=0.5, beta=2.0) for name in ("ParametricSoftplus", "ScaledTanh")),
        *(node(name, f(4, 4, 4), f(4, 4, 4)) for name in ("FusedMatMul", "TransposeMatMul")),  # valid for any transpose
        *(node(name, *q(2, 3, 5), *q(3, 5), scale, zero) for name in ("QLinearAdd", "QLinearMul")),
        *(node(name, *q(2, 3, 5), scale, zero) for name in ("QLinearLeakyRelu", "QLinearSigmoid")),
        node("Attention", f(2, 5, 12), f(12, 48), f(48), mask, num_heads=2),
        node("BranchwiseRMSNorm", f(2, 3, 8), f(8)),
        node("CDist", f(3, 5), f(7, 5), metric="euclidean"),
        node("CausalConvWithState", f(2, 6, 6), f(6, 1, 4), f(6), output_count=2),
        node("Crop", f(2, 3, 5, 7), border=[1, 2, 1, 0]),
        node("CropAndResize", f(2, 3, 6, 7), f(4, 4) / 3 + 0.5, np.int32([1, 0, 0, 1]), np.int32([5, 8])),
        node("DequantizeLinear", *q(2, 3, 5)),
        node(
            "DynamicQuantizeLSTM", f(1, 2, 5), u(1, 5, 12), u(1, 3, 12), *[None] * 5, *[[scale / 9], [zero]] * 2,
            output_count=3, hidden_size=3,
        ),
        node("DynamicQuantizeMatMul", f(3, 5), *q(5, 7), f(7)),
        node("DynamicSlice", f(3, 5), [1, 0], [3, 4]),
        node("EmbedLayerNormalization", ids, ids, f(7, 8), f(9, 8), f(7, 8), f(8), f(8), mask, output_count=3),
        node("EngramGate", f(2, 5, 3, 8), f(2, 5, 3, 8), f(2, 5, 8), f(3, 8), f(3, 8), f(3, 8), output_count=2),
        node("ExpandDims", f(3, 5), np.int32(1)),
        node("FusedConv", f(2, 3, 8, 9), f(4, 3, 2, 3), f(4), activation="LeakyRelu", activation_params=[0.2]),
        node("FusedGemm", f(4, 4), f(4, 4), f(4), activation="Relu"),
        node("GatedAdd", f(3, 5), f(3, 5), f(3, 1)),
        create_delta_net(2, 5),
        node("GatedRMSNorm", f(2, 3, 8), f(4), f(2, 3, 8)),
        node("GatherBlockQuantized", u(7, 32), [[1, -2, 7]], f(7, 2), block_size=32),
        node("GatherND", f(3, 5), [[2], [0]]),
        node("GridSample", f(2, 3, 5, 7), f(2, 4, 6, 2)),
        create_group_query(),
        node("HyperConnectionPostMix", f(2, 3, 8), f(2, 8), f(2, 3), f(2, 3, 3)),
        node("HyperConnectionPreMix", f(2, 3, 8), f(2, 3)),
        node("ImageScaler", f(1, 2, 5, 7), bias=[1.0, 2.0]),
        node("Inverse", f(2, 3, 3) + 4 * np.eye(3, dtype=np.float32)),
        node(
            "LinearAttention", f(2, 5, 12), f(2, 5, 12) / 3, f(2, 5, 18), None, -abs(f(2, 5, 3)), f(2, 5, 3),
            output_count=2, q_num_heads=3, kv_num_heads=3,
        ),
        node("LinearAttentionGate", f(2, 5, 3), f(3), f(3), f(2, 5, 3), output_count=2),
        node("MRotaryEmbedding", f(2, 3, 5, 16), positions, f(9, 8), f(9, 8), mrope_section=[4, 2, 2]),
        node("MatMulBnb4", f(3, 32), u(512), f(64), K=32, N=32, block_size=16, quant_type=1),
        node("MatMulInteger16", *(RNG.integers(-9000, 9000, shape, np.int16) for shape in ((3, 5), (5, 7)))),
        node("MatMulIntegerToFloat", u(3, 5), u(5, 7), [scale], [scale], [zero], [zero], f(7)),
        node("MatMulNBits", f(2, 80), u(7, 3, 16), f(7, 3), u(7, 2), None, f(7), K=80, N=7, block_size=32),
        node("MoE", f(6, 8), f(6, 4), f(4, 12, 8), f(4, 12), f(4, 8, 12), k=2),
        node("MultiHeadAttention", f(2, 5, 12), f(2, 5, 12), f(2, 5, 12), f(36), mask, num_heads=3),
        node("NhwcMaxPool", u(2, 8, 9, 3), kernel_shape=[3, 3], strides=[2, 2]),
        node("Pad", f(3, 5), [1, 0, 2, 1]),
        node("QAttention", u(2, 5, 12), u(12, 48), f(48), scale / 9, scale, mask, zero, zero, num_heads=2),
        node(
            "QEmbedLayerNormalization", ids, ids, u(7, 8), u(9, 8), u(7, 8), u(8), u(8), mask, *[scale] * 5,
            *[zero] * 5, output_count=2,
        ),
        node("QGemm", *q(4, 4), *q(4, 4)),
        node("QLinearAveragePool", *q(2, 5, 8, 9), scale, zero, kernel_shape=[3, 3]),
        node("QLinearConcat", scale, zero, *q(2, 3), *q(2, 3), axis=0),
        node("QLinearConv", *q(2, 3, 8, 3), *q(4, 3, 2, 2), scale, zero),
        node("QLinearGlobalAveragePool", *q(2, 3, 5, 7), scale, zero),
        node("QLinearSoftmax", *q(2, 3, 5), np.float32(1 / 256), np.uint8(0), opset=13),
        node("QLinearWhere", f(3, 5) > 0, *q(3, 5), *q(3, 5), scale, zero),
        node("QMoE", f(6, 64), f(6, 4), u(4, 96, 32), f(4, 96, 2), None, u(4, 64, 48), f(4, 64, 3), k=2, block_size=32),
        node("QuantizeLinear", f(2, 3, 5), scale, zero),
        node("Range", np.int32(2), np.int32(9)),
        node("RotaryEmbedding", f(2, 3, 5, 16), ids.astype(np.int64), f(9, 8), f(9, 8)),
        node("SkipLayerNormalization", f(2, 3, 5), f(2, 3, 5), f(5), f(5), f(5)),
        node("SkipSimplifiedLayerNormalization", f(2, 3, 5), f(2, 3, 5), f(5), f(5)),
        node("Trilu", f(3, 5)),
        node("UnfoldTensor", f(4, 7, 9), size=3),
        node("Unique", np.float32([3, 1, 3, 2]), output_count=3),
    ]  # fmt: skip


SAMPLES = {sample.name: sample for sample in create_samples()}
for_each_sample = pytest.mark.parametrize("sample", SAMPLES.values(), ids=list(SAMPLES))

# Values to try besides the schema's default: by the name of the attribute, or else by its type.
VALUES_BY_NAME = {
    "accuracy_level": [1],  # level 4 rounds the activations
    "activation": ["silu", "sigmoid", "Tanh"],
    "activation_params": [[0.4]],
    "activation_type": ["gelu", "silu", "identity"],
    "activations": [["Tanh", "Sigmoid", "Sigmoid"]],
    "auto_pad": ["SAME_UPPER", "SAME_LOWER"],
    "beta_activation": ["sigmoid"],
    "bias": [[3.0, 0.5]],
    "border": [[0, 1, 2, 1]],
    "direction": ["reverse"],
    "gate_activation": ["softplus"],
    "k_quant_type": ["PER_TENSOR"],
    "metric": ["sqeuclidean"],
    "mode": ["nearest", "bicubic", "edge", "reflect"],
    "mrope_section": [[2, 3, 3]],
    "padding_mode": ["border", "reflection"],
    "pads": [[1, 0, 1, 1]],
    "qkv_hidden_sizes": [[12, 12, 24]],
    "quant_type": [0, "fp4"],
    "update_rule": ["linear", "gated", "delta"],
    "v_quant_type": ["PER_TENSOR"],
}
TYPE_AGNOSTIC = "DynamicSlice ExpandDims GatherND Pad Trilu UnfoldTensor Unique".split()  # they only move elements
VALUES_BY_TYPE = {"INT": [1, 2], "FLOAT": [0.625], "INTS": [[2, 3]], "FLOATS": [[0.5]]}


def get_default_value(attribute):
    proto = onnx.AttributeProto.FromString(attribute._default_value)
    return helper.get_attribute_value(proto) if proto.type else None


def test_every_imported_operator_has_a_sample():
    imported = {operator.name for operator in (*plugin.OPERATORS, *plugin.experts.OPERATORS, plugin.tensors.INVERSE)}
    assert {name.rpartition(".")[2] for name in imported} == SAMPLES.keys()


@for_each_sample
@pytest.mark.parametrize("pass_set", ["default", "onednn", "none"])
def test_explicit_defaults_load_in_every_pass_set(sample, pass_set):
    defaults = {name: get_default_value(attribute) for name, attribute in sample.schema.attributes.items()}
    explicit = sample._replace(attrs={k: v for k, v in defaults.items() if v is not None} | sample.attrs)
    assert_matches_oracle(explicit if is_accepted_by_oracle(explicit) else sample, pass_set=pass_set)
    load_session(explicit, pass_set=pass_set)


@for_each_sample
def test_each_attribute_is_implemented_or_refused_by_name(sample):
    for name, attribute in sample.schema.attributes.items():
        for value in VALUES_BY_NAME.get(name) or VALUES_BY_TYPE[attribute.type.name]:
            variant = sample.with_attrs(**{name: value})
            if is_accepted_by_oracle(variant):
                try:
                    assert_matches_oracle(variant, max_integer_error=1)
                except opweld.UnsupportedError as error:
                    assert name in str(error)


@for_each_sample
def test_an_unknown_attribute_is_refused_unless_the_oracle_accepts_it(sample):
    variant = sample.with_attrs(future_option=1)
    if sample.name == "SimplifiedLayerNormalization":
        assert_matches_oracle(variant)
    else:
        with pytest.raises(opweld.UnsupportedError, match="future_option"):
            load_session(variant)


@for_each_sample
def test_an_unknown_input_output_or_element_type_is_refused(sample):
    if sample.name not in ("Inverse", "QLinearConcat"):
        with pytest.raises(opweld.UnsupportedError, match="input 25"):
            load_session(sample.with_input(25, draw_floats(1)))
    with pytest.raises(opweld.UnsupportedError, match="output"):
        load_session(sample._replace(output_count=len(sample.schema.outputs) + 1))
    for index, array in enumerate(sample.inputs):
        if array is not None and not (sample.name in TYPE_AGNOSTIC and index != 1):
            with pytest.raises(opweld.UnsupportedError, match="complex64"):
                load_session(sample.with_input(index, array.astype(np.complex64)))


@for_each_sample
def test_float16_loads_without_optimization(sample):
    is_half = [x is not None and x.dtype == np.float32 for x in sample.inputs]
    variant = sample._replace(
        inputs=[x.astype(np.float16) if half else x for x, half in zip(sample.inputs, is_half, strict=True)]
    )
    if any(is_half) and is_accepted_by_oracle(variant):
        assert_matches_oracle(variant, graph_optimization_level=opweld.GraphOptimizationLevel.ORT_DISABLE_ALL)
        assert_matches_oracle(variant)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("granularity", ["PER_TENSOR", "PER_CHANNEL"])
@pytest.mark.parametrize(
    "sizes",
    [{}, {"token_count": 1, "past_length": 7}, {"token_count": 4, "past_length": 7, "capacity": 20, "batch_size": 1}],
)
def test_quantized_cache(bits, granularity, sizes):
    assert_matches_oracle(create_group_query(bits=bits, granularity=granularity, **sizes), feed_all=True)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("attrs", [{"do_rotary": 1}, {"local_window_size": 6, "sliding_window_cache": 1}])
def test_quantized_cache_in_a_shared_buffer(bits, attrs):
    sample = create_group_query(
        1, 13 if "local_window_size" in attrs else 7, 9, bits=bits, granularity="PER_CHANNEL", **attrs
    )
    (model, feeds), session = create_model(sample, True), load_session(sample, True)
    expected, binding = oracle.run_onnxruntime(model, feeds), session.io_binding()
    values = {name: opweld.OrtValue.ortvalue_from_numpy(x.copy()) for name, x in feeds.items()}
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    binding.bind_output("output0")
    binding.bind_ortvalue_output("output1", values["input3"])
    binding.bind_ortvalue_output("output2", values["input4"])
    session.run_with_iobinding(binding)
    np.testing.assert_allclose(binding.get_outputs()[0].numpy(), expected[0], atol=1e-4)
    length = 6 if "local_window_size" in attrs else 8
    for name, cache in ("input3", expected[1]), ("input4", expected[2]):
        np.testing.assert_array_equal(values[name].numpy()[:, :, :length], cache[:, :, :length], strict=True)


@pytest.mark.parametrize(
    "attrs", [{}, {"softcap": 3.0}, {"causal": 0}, {"smooth_softmax": 1}, {"local_window_size": 2}]
)
@pytest.mark.parametrize(("token_count", "past_length"), [(5, 0), (1, 0), (1, 4)])
def test_row_masked_by_the_lowest_float(attrs, token_count, past_length):
    bias = draw_floats(2, 1, token_count, token_count + past_length)
    bias[0] = bias[1, ..., :2] = np.finfo(np.float32).min
    assert_matches_oracle(create_group_query(token_count, past_length, **attrs).with_input(10, bias), feed_all=True)


@pytest.mark.parametrize("stage", [1, 2])
@pytest.mark.parametrize("attrs", [{}, {"softcap": 3.0, "smooth_softmax": 1, "local_window_size": 3}])
def test_scores_as_an_output(stage, attrs):
    sample = create_group_query(qk_output=stage, **attrs).with_input(10, draw_floats(2, 1, 5, 5))
    assert_matches_oracle(sample._replace(output_count=4), feed_all=True)


def test_bias_with_a_windowed_cache():
    sample = create_group_query(1, 13, 6, local_window_size=6, sliding_window_cache=1)
    assert_matches_oracle(sample.with_input(10, draw_floats(1, 6, 1, 14)), feed_all=True)


@pytest.mark.parametrize(
    "create",
    [
        functools.partial(create_delta_net, 10),
        functools.partial(create_delta_net, 11, batch_size=4, offsets=np.int32([0, 3, 3, 10, 11])),
        functools.partial(create_delta_net, 2, 5, gate_activation="softplus", beta_activation="sigmoid", qk_l2_norm=1),
        functools.partial(create_delta_net, 2, 5, gate_activation="kda", gate_lower_bound=-2.0, decay_shape=(6, 16)),
        lambda: (
            create_delta_net(2, 5).with_input(0, draw_floats(2, 5, 144) / 4).with_input(1, None).with_input(2, None)
        ),
        lambda: create_delta_net(2, 5, update_rule="delta").with_input(4, None).with_input(6, None),
        lambda: create_delta_net(2, 5, update_rule="gated").with_input(5, None)._replace(output_count=3),
    ],
)
def test_gated_delta_net(create):
    assert_matches_oracle(create(), feed_all=True)


@pytest.mark.parametrize(
    "sample",
    [
        SAMPLES["MatMulNBits"],
        SAMPLES["MatMulNBits"].with_input(3, draw_floats(7, 3)),
        SAMPLES["MatMulNBits"].with_input(3, None).with_input(4, RNG.integers(0, 3, 80, np.int32)),
        SAMPLES["MatMulNBits"].with_attrs(bits=8).with_input(1, draw_bytes(7, 3, 32)).with_input(3, None),
        SAMPLES["MatMulNBits"].with_attrs(bits=2).with_input(1, draw_bytes(7, 3, 8)).with_input(3, draw_bytes(7, 1)),
        SAMPLES["MatMulBnb4"],
        SAMPLES["GatherBlockQuantized"],
    ],
)
@pytest.mark.parametrize("feed_all", [False, True])
def test_quantized_weights_as_graph_inputs(sample, feed_all):
    assert_matches_oracle(sample, feed_all)


@pytest.mark.parametrize(
    "dtype", ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float4_e2m1fn"]
)
@pytest.mark.parametrize(
    ("scale_shape", "attrs"),
    [
        ((7, 3, 3), {"block_size": 16, "quantize_axis": 2}),
        ((1, 1, 1), {"block_size": 0, "quantize_axis": -1}),
        ((1, 3, 1), {"block_size": 16, "quantize_axis": 0, "gather_axis": 1}),
        ((7, 1, 3), {"block_size": 16, "quantize_axis": 2, "gather_axis": 2}),
    ],
)
def test_float_tables(dtype, scale_shape, attrs):
    table = (draw_floats(7, 3, 40) * 2).astype(getattr(ml_dtypes, dtype))
    sample = create_sample(
        "GatherBlockQuantized", table, [[2, -1, 40], [0, -41, 33]], draw_floats(*scale_shape), **attrs
    )
    model = onnx.load_from_string(create_model(sample)[0])
    model.graph.ClearField("input")
    model.graph.initializer.append(numpy_helper.from_array(table, "input0"))
    (actual,) = opweld.InferenceSession(model.SerializeToString()).run(None, {})
    np.testing.assert_allclose(actual, oracle.run_onnxruntime(model, {})[0], rtol=1e-6, strict=True)


@pytest.mark.parametrize(
    "sample",
    [
        SAMPLES["MoE"].with_input(2, draw_floats(4, 8, 12)).with_input(4, draw_floats(4, 12, 8)),
        create_sample(
            "MoE", draw_floats(6, 8), draw_floats(6, 4), draw_floats(4, 8, 16), None, draw_floats(4, 8, 8),
            activation_type="swiglu", swiglu_fusion=1,
        ),
    ],
)  # fmt: skip
def test_legacy_expert_shapes(sample):
    assert_matches_oracle(sample)


def test_legacy_quantized_expert_shapes_are_refused():
    legacy = create_sample(
        "QMoE", draw_floats(6, 64), draw_floats(6, 4), draw_bytes(4, 64, 48), draw_floats(4, 96), None,
        draw_bytes(4, 96, 32), draw_floats(4, 64), k=2,
    )  # fmt: skip
    with pytest.raises(opweld.UnsupportedError, match="experts, outputs, inputs"):
        load_session(legacy)


def test_prepacked_experts_are_refused():
    with pytest.raises(opweld.UnsupportedError, match="weights_prepacked is 1"):
        load_session(SAMPLES["QMoE"].with_attrs(weights_prepacked=1))


@pytest.mark.parametrize("size", [[3, 5], [1, 1], [11, 2]])
def test_crop_and_resize_rounds_ties_up(size):
    regions = np.float32([[0, 0, 1, 1], [1, 0.5, 0, 0.25], [np.nan, 0, 1, 1], [0.1, -0.25, 0.9, 1.25]])
    assert_matches_oracle(
        SAMPLES["CropAndResize"].with_attrs(mode="nearest").with_input(1, regions).with_input(3, np.int32(size))
    )


@pytest.mark.parametrize("zero_point", [np.uint8(120), np.uint8(121)])
@pytest.mark.parametrize(
    "name",
    ["QLinearAveragePool", "QLinearGlobalAveragePool", "QLinearLeakyRelu", "QLinearConcat", "QLinearAdd", "QLinearMul"],
)
def test_quantized_ties(name, zero_point):
    x, y = ((draw_bytes(2, 24, 2, 4) // 8 + 100, np.float32(0.5), zero_point) for _ in range(2))
    result = np.float32(1), zero_point
    samples = {
        "QLinearAveragePool": create_sample(name, *x, *result, kernel_shape=[2, 2]),
        "QLinearGlobalAveragePool": create_sample(name, *x, *result),
        "QLinearLeakyRelu": create_sample(name, *x, *result, alpha=0.5),
        "QLinearConcat": create_sample(name, *result, *x, *y, axis=1),
    }
    assert_matches_oracle(samples.get(name) or create_sample(name, *x, *y, *result))


@pytest.mark.parametrize(
    "sample",
    [
        create_sample("BranchwiseRMSNorm", draw_floats(2, 24), draw_floats(24), num_branches=3),
        create_sample("HyperConnectionPreMix", draw_floats(2, 24), draw_floats(2, 24), num_branches=3),
        create_sample("HyperConnectionPreMix", draw_floats(2, 24), draw_floats(2, 3, 1), num_branches=3),
        create_sample(
            "HyperConnectionPostMix", draw_floats(2, 24), draw_floats(2, 8), draw_floats(2, 3, 8), num_branches=3
        ),
    ],
)
def test_flattened_branches(sample):
    assert_matches_oracle(sample, feed_all=True)


@pytest.mark.parametrize(
    ("operator", "advice"),
    [
        ("com.microsoft.BeamSearch", "encoder and decoder files"),
        ("com.microsoft.Sampling", "encoder and decoder files"),
        ("com.microsoft.nchwc.ReorderInput", "original .onnx file"),
    ],
)
def test_refusal_says_which_file_to_use(operator, advice):
    header = f'<ir_version: 10, opset_import: ["": 21, "{operator.rpartition(".")[0]}": 1]>'
    model = onnx.parser.parse_model(f"{header} g (float[2] x) => (y) {{ y = {operator}(x) }}")
    with pytest.raises(opweld.UnsupportedError, match=advice):
        opweld.InferenceSession(model.SerializeToString())


@pytest.mark.parametrize(
    "sample",
    [
        *(create_group_query(1, 7, bits=bits, granularity="PER_CHANNEL", do_rotary=1) for bits in (4, 8)),
        create_delta_net(11, batch_size=3, offsets=np.int32([0, 3, 10, 11]), qk_l2_norm=1),
        *(SAMPLES[name] for name in ("CropAndResize", "GatherBlockQuantized", "MatMulBnb4", "MatMulNBits")),
    ],
    ids=lambda sample: sample.name,
)
def test_an_optimized_file_runs_natively(sample, tmp_path):
    (model, feeds), path = create_model(sample, feed_all=True), tmp_path / "optimized.onnx"
    opweld.optimize(model, path)
    session = opweld.InferenceSession(path)
    assert [step.op for step in session.explain().steps if not step.native] == []
    for actual, expected in zip(session.run(None, feeds), oracle.run_onnxruntime(model, feeds), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4, strict=True)


@pytest.mark.parametrize("token_axes", [(), (0,), (2, 3, 5)])
def test_packed_weights_without_fc_accept_any_rank(token_axes):
    assert_matches_oracle(SAMPLES["MatMulNBits"].with_input(0, draw_floats(*token_axes, 80)), pass_set="none")
