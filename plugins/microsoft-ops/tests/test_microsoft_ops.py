"""Each operator against ONNX Runtime, which defines them."""

import numpy as np
import oracle
import pytest

import opweld
from opweld.testing import assert_fuses, parse


def assert_matches_oracle(inputs, outputs, nodes, ops=None, **settings):
    text = f"({inputs}) => ({outputs}) {{ {nodes} }}"
    report = assert_fuses(text, ops or {}, oracle=oracle.run_onnxruntime, near_misses=False, **settings)
    assert next(item.applied for item in report.passes if item.name == "microsoft_import")
    assert all(step.native for step in report.steps), str(report)


def draw_7_bit_weights(rng, shape):
    """ONNX Runtime saturates on larger weights where there is no VNNI."""
    return rng.integers(-64, 65, shape)


def draw_scales(rng, shape):
    return rng.uniform(0.001, 0.004, shape)


def draw_weights(rng, shape):
    return rng.normal(0, 0.3, shape)


def draw_padding_mask(rng, shape):
    return np.arange(shape[-1]) < rng.integers(1, shape[-1] + 1, (*shape[:-1], 1))


@pytest.mark.parametrize(
    "call", ["Gelu(x)", "BiasGelu(x, C)", "FastGelu(x)", "FastGelu(x, C)", "QuickGelu(x)", "QuickGelu<alpha = 1.0>(x)"]
)
def test_activations(call):
    assert_matches_oracle("float[B, T, 12] x, float[12] C", "float[] y", f"y = com.microsoft.{call}")


@pytest.mark.parametrize(
    ("a", "b", "attributes"),
    [
        ("B, M, 4", "B, 4, N", "alpha = 0.5"),
        ("B, 4, M", "N, 4", "transA = 1, transB = 1"),
        ("M, B, 3, 4", "N, B, 3, 4", "transBatchA = 1, transBatchB = 1, transB = 1"),
    ],
)
def test_fused_matmul(a, b, attributes):
    assert_matches_oracle(
        f"float[{a}] a, float[{b}] b", "float[] y", f"y = com.microsoft.FusedMatMul<{attributes}>(a, b)"
    )


def test_fused_gemm():
    call = 'FusedGemm<transB = 1, activation = "LeakyRelu", activation_alpha = 0.2>(x, W, C)'
    assert_matches_oracle(
        "float[M, 4] x, float[6, 4] W, float[6] C", "float[] y", f"y = com.microsoft.{call}", ["FC + leaky_relu"]
    )


@pytest.mark.parametrize(("activation", "parameters"), [("Clip", [0.0, 0.6]), ("HardSigmoid", [0.3, 0.4])])
def test_fused_conv(activation, parameters):
    assert_matches_oracle(
        "float[B, 3, 7, 9] x, float[4, 3, 3, 3] W, float[4] C, float[B, 4, 5, 7] z",
        "float[] y",
        f'y = com.microsoft.FusedConv<activation = "{activation}", activation_params = {parameters}>(x, W, C, z)',
    )


@pytest.mark.parametrize(
    "call",
    [
        "SkipLayerNormalization(x, skip, G, D, C)",
        "SkipLayerNormalization<epsilon = 0.1>(x, skip, G)",
        "SkipSimplifiedLayerNormalization(x, skip, G, C)",
    ],
)
def test_skip_norms(call):
    inputs = "float[B, T, 12] x, float[B, T, 12] skip, float[12] G, float[12] D, float[12] C"
    assert_matches_oracle(inputs, "float[] y", f"y = com.microsoft.{call}", {"AddNorm": 1})
    assert_matches_oracle(
        inputs, "float[] y, float[] total", f'y, "", "", total = com.microsoft.{call}', {"AddNorm": 1}
    )


def test_simplified_norm():
    text = "(float[B, T, 12] x, float[12] G) => (float[] y) { y = SimplifiedLayerNormalization<epsilon = 0.1>(x, G) }"
    assert_fuses(text, ["RMSNormalization"], oracle=oracle.run_onnxruntime, near_misses=False)


@pytest.mark.parametrize("optional_inputs", ["segments, W, P, S, G, D, mask", '"", W, P, "", G, D, mask, positions'])
def test_embed_norm(optional_inputs):
    assert_matches_oracle(
        """int32[B, T] ids, int32[B, T] segments, int32[B, T] mask, int32[B, T] positions, float[30, 12] W,
           float[20, 12] P, float[2, 12] S, float[12] G, float[12] D""",
        "float[] y, int32[] lengths",
        f"y, lengths = com.microsoft.EmbedLayerNormalization(ids, {optional_inputs})",
        {"EmbedNorm": 1},
        values={"ids": lambda rng, shape: rng.integers(0, 30, shape), "mask": draw_padding_mask},
    )


def test_quantized_embed_norm():
    assert_matches_oracle(
        """int32[B, T] ids, int32[B, T] mask, uint8[30, 12] W, uint8[20, 12] P, uint8[2, 12] S, uint8[12] G,
           uint8[12] D, float U, float V, uint8 Y, uint8 Z""",
        "float[] y, int32[] lengths",
        """y, lengths = com.microsoft.QEmbedLayerNormalization(
               ids, ids, W, P, S, G, D, mask, U, V, U, V, U, Y, Z, Z, Y, Z)""",
        values={"U": 0.01, "V": 0.02, "mask": draw_padding_mask},
    )


MASKS = {
    "int32[B] mask": lambda rng, shape: rng.integers(1, 6, shape),
    "int32[B, 5] mask": draw_padding_mask,
    "int32[B, 5, 5] mask": draw_padding_mask,
    "int32[E] mask": [5, 3, 4, 0, 0, 0],
}


@pytest.mark.parametrize("causal", [0, 1])
@pytest.mark.parametrize("mask", MASKS)
def test_attention(mask, causal):
    assert_matches_oracle(
        f"float[B, 5, 10] x, float[10, 42] W, float[42] C, {mask}, float[1, 2, 5, 5] bias",
        "float[] y",
        f"""y = com.microsoft.Attention<num_heads = 2, unidirectional = {causal}, qkv_hidden_sizes = [12, 12, 18]>(
                x, W, C, mask, "", bias)""",
        {"FusedAttention": 1},
        values={"mask": MASKS[mask], "W": draw_weights},
        sizes=[{"B": 3}],
    )


@pytest.mark.parametrize("mask", [[5, 4, 1, 2], [5, 3]])
def test_attention_with_end_and_optional_start_indices(mask):
    assert_matches_oracle(
        "float[B, 5, 10] x, float[10, 36] W, float[36] C, int32[E] mask",
        "float[] y",
        "y = com.microsoft.Attention<num_heads = 3, scale = 0.3>(x, W, C, mask)",
        values={"mask": mask, "W": draw_weights},
        sizes=[{"B": 2}],
    )


def test_attention_with_a_past():
    assert_matches_oracle(
        "float[B, T, 12] x, float[12, 36] W, float[36] C, float[2, B, 3, P, 4] past",
        "float[] y, float[] present",
        'y, present = com.microsoft.Attention<num_heads = 3, unidirectional = 1>(x, W, C, "", past)',
        {"CachedAttention": 1},
        values={"W": draw_weights},
    )


@pytest.mark.parametrize("scale_shape", ["", "[36]"])
def test_quantized_attention(scale_shape):
    assert_matches_oracle(
        f"uint8[B, T, 12] x, int8[12, 36] W, float[36] C, float s, float{scale_shape} S, int32[B, T] mask,"
        f"uint8 z, int8{scale_shape} Z",
        "float[] y",
        "y = com.microsoft.QAttention<num_heads = 3>(x, W, C, s, S, mask, z, Z)",
        {"QuantizedFC": 3, "FusedAttention": 1},
        values={
            "W": draw_7_bit_weights,
            "Z": draw_7_bit_weights,
            "S": draw_scales,
            "s": 0.02,
            "mask": draw_padding_mask,
        },
    )


@pytest.mark.parametrize(
    ("keys", "values", "optional_inputs"),
    [("B, S, 12", "B, S, 18", ", C, mask, bias"), ("B, 3, S, 4", "B, 3, S, 4", ', "", mask')],
)
def test_multi_head_attention(keys, values, optional_inputs):
    assert_matches_oracle(
        f"float[B, T, 12] q, float[{keys}] k, float[{values}] v, float[42] C, int32[B, S] mask, float[B, 1, T, S] bias",
        "float[] y",
        f"y = com.microsoft.MultiHeadAttention<num_heads = 3>(q, k, v{optional_inputs})",
        {"FusedAttention": 1},
        values={"mask": draw_padding_mask},
    )


def test_multi_head_attention_with_a_past():
    assert_matches_oracle(
        "float[B, T, 12] q, float[B, T, 12] k, float[B, T, 12] v, float[B, 3, P, 4] pk, float[B, 3, P, 4] pv",
        "float[] y, float[] nk, float[] nv",
        'y, nk, nv = com.microsoft.MultiHeadAttention<num_heads = 3, unidirectional = 1>(q, k, v, "", "", "", pk, pv)',
    )


@pytest.mark.parametrize(
    ("x", "call", "ops"),
    [
        ("float", "DynamicQuantizeMatMul(x, W, S, Z, C)", ["DynamicQuantizeLinear", "QuantizedFC"]),
        ("uint8", "MatMulIntegerToFloat(x, W, s, S, z, Z, C)", ["QuantizedFC"]),
    ],
)
def test_integer_matmul_to_float(x, call, ops):
    assert_matches_oracle(
        f"{x}[B, T, 21] x, int8[21, 18] W, float[18] S, int8[18] Z, float[18] C, float s, uint8 z",
        "float[] y",
        f"y = com.microsoft.{call}",
        ops,
        values={"W": draw_7_bit_weights, "Z": draw_7_bit_weights, "S": draw_scales},
    )


@pytest.mark.parametrize(("result", "optional_inputs"), [("float", ""), ("uint8", ", YS, XZ")])
def test_quantized_gemm(result, optional_inputs):
    assert_matches_oracle(
        "uint8[M, 21] x, float XS, uint8 XZ, int8[18, 21] W, float[18] S, int8[18] Z, int32[18] C, float YS",
        f"{result}[] y",
        f"y = com.microsoft.QGemm<transB = 1, alpha = 0.5>(x, XS, XZ, W, S, Z, C{optional_inputs})",
        ["QuantizedFC"],
        values={
            "W": draw_7_bit_weights,
            "Z": draw_7_bit_weights,
            "C": draw_7_bit_weights,
            "S": draw_scales,
            "XS": 0.03,
            "YS": 0.02,
            "XZ": 119,
        },
    )


@pytest.mark.parametrize(
    "call",
    [
        "QLinearAdd(a, S, Z, b, U, Y, V, Z)",
        "QLinearMul(a, S, Z, b, U, Y, V, Z)",
        "QLinearSigmoid(a, S, Z, U, Y)",
        "QLinearLeakyRelu<alpha = 0.3>(a, S, Z, V, Y)",
        "QLinearSoftmax<axis = 2, opset = 11>(a, S, Z, U, Y)",
        "QLinearSoftmax<axis = 2, opset = 13>(a, S, Z, U, Y)",
        "QLinearAveragePool<kernel_shape = [2, 3]>(a, S, Z, V, Y)",
        "QLinearGlobalAveragePool(a, S, Z, V, Y)",
        "QLinearConcat<axis = 1>(V, Y, a, S, Z, b, U, Y)",
        "QLinearWhere(c, a, S, Z, b, U, Y, V, Z)",
    ],
)
def test_qlinear_operators(call):
    inputs = "bool[3, 4, 5, 6] c, uint8[3, 4, 5, 6] a, uint8[3, 4, 5, 6] b, float S, float U, float V, uint8 Y, uint8 Z"
    values = {"S": 0.0313, "U": 1 / 256, "V": 0.0377, "Y": 0, "Z": 110}
    case = parse(f"({inputs}) => (uint8[] y) {{ y = com.microsoft.{call} }}", values=values)
    (actual,) = opweld.InferenceSession(case.model.SerializeToString()).run(None, case.requests[0])
    # ONNX Runtime has its own approximations, which round some ties differently.
    np.testing.assert_allclose(actual.astype(int), oracle.run_onnxruntime(case.model, case.requests[0])[0], atol=1)


def test_quantize_and_dequantize():
    nodes = "q = com.microsoft.QuantizeLinear(x, S, Z) y = com.microsoft.DequantizeLinear(q, S, Z)"
    assert_matches_oracle("float[B, 7] x, float S, uint8 Z", "float[] y", nodes, values={"S": 0.02})


@pytest.mark.parametrize(
    ("bits", "zeros", "optional_inputs"),
    [(4, "uint8[1]", ""), (4, "uint8[10, 2]", ', Z, "", C'), (4, "float[10, 3]", ", Z"), (8, "uint8[10, 3]", ", Z")],
)
def test_block_quantized_weights(bits, zeros, optional_inputs):
    assert_matches_oracle(
        f"float[B, T, 40] x, uint8[10, 3, {2 * bits}] W, float[10, 3] S, {zeros} Z, float[10] C",
        "float[] y",
        f"y = com.microsoft.MatMulNBits<K = 40, N = 10, bits = {bits}, block_size = 16>(x, W, S{optional_inputs})",
        ["FC"],
        options=opweld.SessionOptions(disabled_passes=["block-quant"]),  # which would keep the weights packed
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("Attention<num_heads = 5>(x, W)", "num_heads is 5; expected a divisor of the hidden size 12"),
        ("MultiHeadAttention<num_heads = 3>(x)", "expected query, key and value, separate or packed; got 1"),
        ("MatMulNBits<K = 12, N = 36, block_size = 16>(x, Q, W)", "B has 3 elements; K, N and block_size require 288"),
        ("MatMulNBits<K = 12, N = 36, block_size = 16, bits = 3>(x, Q, W)", "bits is 3; expected 2, 4 or 8"),
        ('FusedGemm<activation = "Magic">(W, W)', "activation is 'Magic'; expected Clip, Relu"),
    ],
)
def test_refusal_names_the_parameter(call, message):
    case = parse(f"(float[B, T, 12] x, float[12, 36] W, uint8[3] Q) => (float[] y) {{ y = com.microsoft.{call} }}")
    with pytest.raises(opweld.UnsupportedError, match=message):
        opweld.InferenceSession(case.model.SerializeToString())
