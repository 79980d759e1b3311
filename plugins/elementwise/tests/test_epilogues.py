import numpy as np
import onnx
import pytest
from oracle import run_onnxruntime

import opweld
from opweld import testing
from opweld_native import processor

PLUGINS = ["elementwise", "conv", "fc-enable", "packed-gemm"]
# Each maps `c` to `y`. A has one element per channel, and r has the shape of `c`.
PROGRAMS = {
    "prelu": "y = PRelu(c, A)",
    "snake": "m = Mul(c, A) s = Sin(m) q = Mul(s, s) d = Mul(q, A) y = Add(c, d)",
    "residual_prelu": "a = Add(c, r) y = PRelu(a, A)",
    "prelu_residual": "p = PRelu(c, A) y = Add(r, p)",
    "reversed_operands": "a = Sub(r, c) e = Elu(a) y = Max(A, e)",
    "two_operands": "a = Mul(r, A) e = Sin(r) m = Min(a, c) y = Sub(m, e)",
    "where": "g = Greater(r, A) e = Erf(c) y = Where(g, e, c)",
}
# The inputs, the layer and its kernel.
LAYERS = {
    "dense": (
        "float[n,5,h,w] x, float[19,5,3,3] W, float[19] B, float[19,1,1] A, float[n,19,h,w] r",
        "Conv<pads=[1,1,1,1]>(x, W, B)",
    ),
    "depthwise": (
        "float[n,19,h,w] x, float[19,1,3,3] W, float[19] B, float[19,1,1] A, float[n,19,h,w] r",
        "Conv<pads=[1,1,1,1], group=19>(x, W, B)",
    ),
    "pointwise": ("float[n,5,h,w] x, float[43,5,1,1] W, float[43,1,1] A, float[n,43,h,w] r", "Conv(x, W)"),
    "fc": ("float[n,h,w,700] x, float[700,43] W, float[43] A, float[n,h,w,43] r", "MatMul(x, W)"),
}
SIZES = [{"n": 2, "h": 7, "w": 11}, {"n": 1, "h": 1, "w": 1}]
SETTINGS = {"plugins": PLUGINS, "oracle": run_onnxruntime, "sizes": SIZES, "near_misses": False}


def skip_where_onednn_multiplies(text):
    if "MatMul" in text:
        try:
            processor.require_own_gemm_pays()
        except opweld.Decline as refusal:
            pytest.skip(str(refusal))


def make_graph(layer, program, outputs="float[] y"):
    inputs, call = LAYERS[layer]
    return f"({inputs}) => ({outputs}) {{ c = {call} {program} }}"


@pytest.mark.parametrize("program", PROGRAMS)
@pytest.mark.parametrize("layer", LAYERS)
def test_program_becomes_epilogue(layer, program):
    text = make_graph(layer, PROGRAMS[program])
    skip_where_onednn_multiplies(text)
    testing.assert_fuses(text, ["FusedEpilogue"], ["layer_with_epilogue"], **SETTINGS)


def test_near_misses():
    settings = SETTINGS | {"near_misses": True}
    testing.assert_fuses(make_graph("dense", PROGRAMS["prelu"]), ["FusedEpilogue"], **settings)


@pytest.mark.parametrize("program", ["prelu", "snake", "prelu_residual"])
def test_winograd_epilogue(program):
    text = f"""(float[n,64,h,w] x, float[72,64,3,3] W, float[72,1,1] A, float[n,72,h,w] r) => (float[] y)
        {{ c = Conv<pads=[1,1,1,1]>(x, W) {PROGRAMS[program]} }}"""
    settings = SETTINGS | {"plugins": [*PLUGINS, "winograd"], "sizes": [{"n": 2, "h": 23, "w": 30}]}
    report = testing.assert_fuses(text, ["FusedEpilogue"], ["layer_with_epilogue"], **settings)
    assert [item.applied for item in report.passes if item.name == "winograd"] == [1]


def test_epilogues_join_conv_chain():
    text = f"""(float[n,5,h,w] x, float[19,5,1,1] V, float[19,1,3,3] W, float[19,1,1] A) => (float[] y)
        {{ a = Conv(x, V) r = PRelu(a, A) b = Conv<pads=[1,1,1,1], group=19>(r, W) c = Max(b, r)
           {PROGRAMS["snake"]} }}"""
    testing.assert_fuses(text, ["ConvChain"], ["layer_chain"], **SETTINGS)


@pytest.mark.parametrize("shape", ["n,19,1,1", "n,1,h,w", "h,1", "1"])
def test_operand_broadcasts(shape):
    text = f"""(float[n,5,h,w] x, float[19,5,1,1] W, float[{shape}] g) => (float[] y)
        {{ c = Conv(x, W) p = PRelu(c, g) m = Min(g, c) y = Sub(p, m) }}"""
    testing.assert_fuses(text, ["FusedEpilogue"], **SETTINGS)


@pytest.mark.parametrize("seed", range(12))
def test_random_programs(seed):
    generator = np.random.default_rng(seed)
    layer = list(LAYERS)[seed % len(LAYERS)]
    names, statements = ["c", "r", "t0"], ["t0 = Sin(c)"]
    for index in range(1, generator.integers(3, 12)):
        arguments = generator.permutation([names[-1], generator.choice([*names, "A"])])
        op = generator.choice(["Add", "Sub", "Mul", "Max", "Min", "Tanh", "Cos"])
        statements.append(f"t{index} = {op}({names[-1] if op in ('Tanh', 'Cos') else ', '.join(arguments)})")
        names.append(f"t{index}")
    text = make_graph(layer, f"{' '.join(statements)} y = Add({names[-1]}, c)")
    skip_where_onednn_multiplies(text)
    testing.assert_fuses(text, ["FusedEpilogue"], **SETTINGS, seed=seed)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (make_graph("dense", "y = PRelu(c, A)", "float[] y, float[] c"), "the layer's result is a graph output"),
        (make_graph("dense", "y = PRelu(c, A) z = Softmax(c)", "float[] y, float[] z"), "consumer outside the chain"),
        (
            "(float[h,w,5] x, float[5,19] W, float[n,h,w,19] r) => (float[] y) { c = MatMul(x, W) y = Max(c, r) }",
            "may enlarge the layer's result",
        ),
        (
            "(float[n,5,h,w] x, float[19,5,1,1] v, float[19,1,1] A) => (float[] y) { c = Conv(x, v) y = PRelu(c, A) }",
            "takes no epilogue",
        ),
    ],
)
def test_refusals(text, reason):
    skip_where_onednn_multiplies(text)
    testing.assert_declines(text, reason, **SETTINGS)


def test_outside_kernel_receives_no_epilogue():
    received_post_ops = set()

    @opweld.kernel("FC", attributes=["*"], priority=1000)
    def outside_fc(node):
        received_post_ops.update(item.kind for item in node.attrs.get("post_ops", ()))
        return lambda x, weights, *_: x @ weights

    settings = SETTINGS | {"plugins": [*PLUGINS, outside_fc]}
    testing.assert_fuses(make_graph("fc", "y = PRelu(c, A)"), ["FC", "PRelu"], ["outside_fc"], **settings)
    assert not received_post_ops


def test_optimized_file_stores_no_epilogue(tmp_path):
    opweld.optimize(testing.parse(make_graph("fc", "y = PRelu(c, A)")).model, tmp_path / "model.onnx")
    assert [node.op_type for node in onnx.load(tmp_path / "model.onnx").graph.node] == ["FC", "PRelu"]
