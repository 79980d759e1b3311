"""Runs the rules that onnxscript ships, and compares the outputs with those of the unfused graph."""

import pytest
from onnxscript.rewriter import pattern
from onnxscript.rewriter.rules import common
from onnxscript.rewriter.rules.fusion import _layer_norm, _rms_normalization

from opweld import Pass
from opweld.onnxscript_adapter import adapt_rules
from opweld.testing import assert_declines, assert_equivalent, assert_fuses

pytestmark = pytest.mark.no_rerun

HEADER = """(float[2,3] x, float[3,3] s, float[1,3,5,7] image, float[4,3,1,1] W, float[3,4,1,1] T, float[3,4] M,
    float[4] B, uint8[1,3,5,7] bytes, uint8[4,3,1,1] Q, float[n] v, float[2,3,3] batch) => (y)
    <float zero = {0}, float one = {1}, float three = {3}, float six = {6}, float[4] positive = {1, 2, 3, 4},
     float[4] zeros = {0, 0, 0, 0}, int64[1] i0 = {0}, int64[1] i1 = {1}, int64[1] i2 = {2}, int64[1] i9 = {9},
     int64[1] last = {-1}, int64[2] s23 = {2, 3}, int64[2] s32 = {3, 2}, int64[3] s233 = {2, 3, 3},
     int64[8] pads = {0, 0, 1, 2, 0, 0, 2, 1}, int64[2,1] rows = {0, 1}, int64[2] s63 = {6, 3}, uint8 q0 = {0},
     int32[4] int_zeros = {0, 0, 0, 0}, int64[3] s133 = {1, 3, 3}, int64 first = {0}, int64 step = {1}>"""
NORM = "y = BatchNormalization(a, B, B, B, positive)"
BODIES = {
    "add_0_rule": "y = Add(x, zero)",
    "sub_0_rule": "y = Sub(x, zero)",
    "mul_by_1_rule": "y = Mul(x, one)",
    "div_by_1_rule": "y = Div(x, one)",
    "affine_conv_fusion_rule": "a = Mul(image, three) b = Add(a, six) y = Conv<pads=[0,0,0,0]>(b, W, B)",
    "conv_affine_fusion_rule": "a = Conv(image, W, B) b = Mul(a, three) y = Add(b, six)",
    "cast_cast_rule": "a = Cast<to=1>(bytes) y = Cast<to=10>(a)",
    "no_op_cast_rule": "y = Cast<to=1>(x)",
    "cast_constant_of_shape_rule": "a = ConstantOfShape<value=float[1]{2}>(s23) b = Cast<to=7>(a) y = Pow(x, b)",
    "cast_constant_of_shape_without_value_rule": "a = ConstantOfShape(s23) b = Cast<to=1>(a) y = Add(x, b)",
    "collapse_slice_rule": "y = Slice(x, i0, i9, i1, i1)",
    "collapse_slice2_rule": "y = Slice(x, i0, i9, i1, i1)",
    "expand_before_binary_op_rules": "a = Expand(one, s23) y = Add(a, x)",
    "flatten_to_reshape_rule": "y = Flatten<axis=2>(image)",
    "fuse_batchnorm_into_conv_rule": f"a = Conv(image, W) {NORM}",
    "fuse_batchnorm_into_conv_transpose_rule": f"a = ConvTranspose(image, T) {NORM}",
    "fuse_batchnorm_into_gemm_rule": f"a = Gemm(x, M) {NORM}",
    "fuse_hardswish_rules": "a = Add(x, three) b = Clip(a, zero, six) c = Mul(b, x) y = Div(c, six)",
    "fuse_pad_into_conv_rule": "a = Pad(image, pads) y = Conv(a, W)",
    "fuse_pad_into_conv_integer_rule": "a = Pad(bytes, pads) y = ConvInteger(a, Q)",
    "normalize_pad_format_conv_rule": 'y = Conv<auto_pad="VALID">(image, W)',
    "normalize_pad_format_conv_integer_rule": 'y = ConvInteger<auto_pad="VALID">(bytes, Q)',
    "min_min_rule": "a = Min(x, one) y = Min(a, zero)",
    "max_max_rule": "a = Max(x, one) y = Max(a, zero)",
    "min_max_rule": "a = Min(x, one) y = Max(a, zero)",
    "max_min_rule": "a = Max(x, zero) y = Min(a, one)",
    "gemm_to_matmul_add_rule": "a = Reshape(batch, s63) b = Gemm(a, s, one) y = Reshape(b, s233)",
    "matmul_add_to_gemm_rule": "a = MatMul(x, M) y = Add(a, B)",
    "transpose_a_matmul_add_to_gemm_rule": "t = Transpose<perm=[1,0]>(s) a = MatMul(t, M) y = Add(a, B)",
    "transpose_b_matmul_add_to_gemm_rule": "t = Transpose<perm=[1,0]>(s) a = MatMul(x, t) y = Add(a, x)",
    "transpose_ab_matmul_add_to_gemm_rule": "t = Transpose<perm=[1,0]>(M) u = Transpose<perm=[1,0]>(x) "
    "a = MatMul(t, u) y = Add(a, one)",
    "materialize_reshape_shape_rule": "a = Shape(x) y = Reshape(x, a)",
    "no_op_expand_rule": "y = Expand(x, s23)",
    "no_op_static_scatter_nd_rule": "a = Sin(x) y = ScatterND(x, rows, a)",
    "no_op_dynamic_scatter_nd_rule": "a = Shape<start=0>(x) b = Gather<axis=0>(a, first) c = Range(first, b, step) "
    'd = Unsqueeze(c, last) e = Sin(x) y = ScatterND<reduction="none">(x, d, e)',
    "no_op_transpose_rule": "y = Transpose<perm=[0,1]>(x)",
    "transpose_transpose_rule": "a = Transpose<perm=[0,2,3,1]>(image) y = Transpose<perm=[1,0,2,3]>(a)",
    "one_reshape_matmul_reshape_rule": "a = Reshape(batch, s63) b = MatMul(a, s) y = Reshape(b, s233)",
    "two_reshapes_matmul_reshape_rule": "a = Reshape(batch, s233) c = Reshape(s, s133) b = MatMul(a, c) "
    "y = Reshape(b, s233)",
    "remove_optional_bias_from_conv_rule": "y = Conv(image, W, zeros)",
    "remove_optional_bias_from_conv_transpose_rule": "y = ConvTranspose(image, T, zeros)",
    "remove_optional_bias_from_gemm_rule": "y = Gemm(x, M, zeros)",
    "remove_optional_bias_from_qlinear_conv_rule": "k = Constant<value_float=999.0>() "
    "y = QLinearConv(bytes, one, q0, Q, one, q0, k, q0, int_zeros)",
    "reshape_reshape_rule": "a = Reshape(x, last) y = Reshape(a, s32)",
    "slice_split_rule": "i4 = Constant<value_ints=[4]>() a = Slice(M, i0, i2, last) b = Slice(M, i2, i4, last) "
    "y = Sub(b, a)",
    "squeeze_reshape_1d_rule": "a = Squeeze(v) y = Reshape(a, last)",
    "successive_clip_relu_rule": "a = Relu(x) y = Clip(a, zero, one)",
    "successive_clip_rule": "a = Clip(x, zero, six) y = Clip(a, zero, one)",
    "successive_relu_clip_rule": "a = Clip(x, zero, one) y = Relu(a)",
    "successive_relu_rule": "a = Relu(x) y = Relu(a)",
    "unsqueeze_unsqueeze_rule": "a = Unsqueeze(x, i0) y = Unsqueeze(a, i2)",
}


def make_passes(*rules):
    return [Pass("adapted", adapt_rules(*rules), "import")]


@pytest.mark.parametrize("name", BODIES)
def test_common_rule_fires_and_preserves_the_outputs(name):
    rules = getattr(common, name)
    plugins = make_passes(rules() if callable(rules) else rules)
    report = assert_equivalent(f"{HEADER} {{ {BODIES[name]} }}", plugins=plugins, opset=18, sizes=[{"n": 5}])
    assert next(item for item in report.passes if item.name == "adapted").applied, report


@pytest.mark.parametrize(
    ("rules", "body", "op"),
    [
        (
            _layer_norm.layer_normalization_ruleset,
            "m = ReduceMean(x, last) d = Sub(x, m) q = Mul(d, d) v = ReduceMean(q, last) e = Add(v, epsilon) "
            "r = Sqrt(e) u = Div(d, r) t = Mul(u, Scale) y = Add(t, Bias)",
            "LayerNormalization",
        ),
        (
            _rms_normalization.rms_normalization_ruleset,
            "q = Pow(x, two) v = ReduceMean(q, last) e = Add(v, epsilon) r = Sqrt(e) i = Reciprocal(r) "
            "u = Mul(x, i) y = Mul(u, Scale)",
            "RMSNormalization",
        ),
    ],
)
def test_normalization_rules_fuse(rules, body, op):
    text = f"""(float[n,5] x, float[5] Scale, float[5] Bias) => (float[] y)
        <int64[1] last = {{-1}}, float epsilon = {{0.01}}, float two = {{2}}> {{ {body} }}"""
    assert_fuses(text, [op], plugins=make_passes(rules), opset=18, near_misses=False)


def test_overlapping_matches_and_near_misses_are_correct():
    text = "(float[n,3] x) => (float[] y) { a = Relu(x) b = Relu(a) c = Relu(b) d = Relu(c) y = Relu(d) }"
    assert_fuses(text, ["Relu"], plugins=make_passes(common.successive_relu_rule))


@pytest.mark.parametrize(
    ("replacement", "condition", "reason"),
    [
        (lambda op, x: x, lambda context, x: pattern.MatchResult().fail("x is too small"), "toy: x is too small"),
        (lambda op, x: x, lambda context, x: 1 / 0, "raised ZeroDivisionError"),
        (lambda op, x: op.ReduceMean(x, axes=[0]), None, "not valid at opset"),
        (lambda op, x: op.Custom(x, _domain="vendor"), None, "no kernel supports vendor.Custom"),
    ],
)
def test_refusal_has_its_reason(replacement, condition, reason):
    rule = pattern.RewriteRule(lambda op, x: op.Sin(x), replacement, condition, name="toy")
    assert_declines("(float[n,3] x) => (float[] y) { y = Sin(x) }", reason, plugins=make_passes(rule))


def test_unsupported_rule_is_rejected_at_definition():
    with pytest.raises(ValueError, match="as_function=True"):
        adapt_rules(pattern.RewriteRule(lambda op, x: op.Sin(x), lambda op, x: op.Cos(x), as_function=True))
    with pytest.raises(TypeError, match="expected a RewriteRule"):
        adapt_rules(print)
