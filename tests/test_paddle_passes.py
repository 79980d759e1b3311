"""For each row of the table in docs/vision.md, a graph that the Paddle pass fuses, and opweld's counterpart."""

import re
from pathlib import Path

import pytest
from oracle import run_onnxruntime

from opweld.testing import assert_equivalent

INPUTS = """float[2,4,5,7] x, float[2,4,5,7] r, float[2,4,7,3] z, float[2,4,3,5,7] cube, float[2,7,12] wide,
    float[2,4,1,7] flat, float[4,4,1,1] W, float[4,1,3,3] Each, float[6,4,1,1,1] Solid, float[6,1,1,1] Lift,
    float[4,1,1] Shift, float[4] C, float[7,3] M, float[3] B, int8[7,3] Bytes"""
CONSTANTS = """<float half = {0.5}, uint8 zero = {9}, int64[1] two = {2}, int64[4] split = {0,0,4,3},
    int64[3] merge = {0,0,-1}, int64[2] rows = {-1,7}, int64[4] back = {2,4,5,3}, int64[5] groups = {2,2,2,5,7},
    int64[4] image = {2,4,5,7}, float[4] variance = {1,2,3,4}>"""
NORM = "BatchNormalization(c, C, C, C, variance)"
WEIGHTS = "w = DequantizeLinear(Bytes, half)"

GRAPHS = {
    "delete_quant_dequant_linear_op_pass": f"""q = QuantizeLinear(x, half, zero) d = DequantizeLinear(q, half, zero)
        {WEIGHTS} y = MatMul(d, w)""",
    "delete_weight_dequant_linear_op_pass": f"{WEIGHTS} y = MatMul(x, w)",
    "depthwise_conv_onednn_pass": "y = Conv<group=4>(x, Each)",
    "squeeze_transpose_onednn_fuse_pass": "s = Squeeze(flat, two) t = Transpose<perm=[0,2,1]>(s) y = Unsqueeze(t, two)",
    "conv2d_bn_onednn_fuse_pass": f"c = Conv(x, W) y = {NORM}",
    "conv2d_bias_bn_onednn_fuse_pass": f"c = Conv(x, W, C) y = {NORM}",
    "conv2d_bias_fuse_pass": "c = Conv(x, W) y = Add(c, Shift)",
    "conv3d_bias_fuse_pass": "c = Conv(cube, Solid) y = Add(c, Lift)",
    "conv2d_transpose_bn_fuse_pass": f"c = ConvTranspose(x, W) y = {NORM}",
    "conv2d_transpose_bias_bn_fuse_pass": f"c = ConvTranspose(x, W, C) y = {NORM}",
    "conv2d_transpose_bias_fuse_pass": "c = ConvTranspose(x, W) y = Add(c, Shift)",
    "conv_elementwise_add_onednn_fuse_pass": "c = Conv(x, W) y = Add(r, c)",
    "conv_activation_onednn_fuse_pass": "c = Conv(x, W) y = HardSwish(c)",
    "conv_concat_activation_onednn_fuse_pass": "a = Conv(x, W) b = Conv(r, W) c = Concat<axis=1>(a, b) y = Relu(c)",
    "matmul_scale_fuse_pass": "m = MatMul(x, z) y = Mul(m, half)",
    "scale_matmul_fuse_pass": "s = Mul(x, half) y = MatMul(s, z)",
    "reshape_transpose_matmul_fuse_pass": "s = Reshape(wide, split) t = Transpose<perm=[0,2,1,3]>(s) y = MatMul(x, t)",
    "matmul_transpose_reshape_fuse_pass": "m = MatMul(x, z) t = Transpose<perm=[0,2,1,3]>(m) y = Reshape(t, merge)",
    "matmul_elementwise_add_fuse_pass": "m = MatMul(x, z) y = Add(m, B)",
    "matmul_activation_fuse_pass": "m = MatMul(x, z) y = Tanh(m)",
    "matmul_add_act_fuse_pass": "m = MatMul(x, M) a = Add(m, B) y = Relu(a)",
    "matmul_reshape_add_fuse_pass": "f = Reshape(x, rows) m = MatMul(f, M) s = Reshape(m, back) y = Add(s, B)",
    "fc_onednn_enable_pass": "y = MatMul(x, M)",
    "fc_activation_fuse_pass": "m = MatMul(x, M) y = Sigmoid(m)",
    "operator_scale_onednn_fuse_pass": "m = MatMul(x, M) y = Mul(m, half)",
    "operator_unsqueeze_onednn_fuse_pass": "m = MatMul(x, M) y = Unsqueeze(m, two)",
    "operator_reshape_onednn_fuse_pass": "m = MatMul(x, M) y = Reshape(m, merge)",
    "self_attention_fuse_pass": "k = Transpose<perm=[0,1,3,2]>(r) s = MatMul(x, k) p = Softmax(s) y = MatMul(p, r)",
    "batch_norm_act_fuse_pass": f"c = Identity(x) n = {NORM} y = Relu(n)",
    "softplus_activation_fuse_pass": "s = Softplus(x) y = Sigmoid(s)",
    "elementwise_act_onednn_fuse_pass": "s = Sub(x, r) y = Relu(s)",
    "shuffle_channel_detect_pass": "s = Reshape(x, groups) t = Transpose<perm=[0,2,1,3,4]>(s) y = Reshape(t, image)",
    "onednn_placement_pass": "y = Conv(x, W)",
}
VIEWS = {"Reshape", "Transpose", "QuantizeLinear"}

PAGE = (Path(__file__).parents[1] / "docs/vision.md").read_text(encoding="utf-8")
TABLE = {
    paddle_pass: counterpart
    for paddle_column, counterpart in re.findall(r"^\| (`.*`) \| [^`|]*`(\w+)`", PAGE, re.MULTILINE)
    for paddle_pass in re.findall(r"`(\w+)`", paddle_column)
}


@pytest.mark.parametrize("name", sorted({*TABLE, *GRAPHS}))
def test_counterpart_is_applied(name):
    report = assert_equivalent(f"({INPUTS}) => (float[] y) {CONSTANTS} {{ {GRAPHS[name]} }}", oracle=run_onnxruntime)
    assert TABLE[name] in [item.name for item in report.passes if item.applied] + [s.kernel for s in report.steps]
    assert all(step.native for step in report.steps)
    compute_steps = [step for step in report.steps if step.op not in VIEWS]
    assert len(compute_steps) <= (3 if "concat" in name else 1)
