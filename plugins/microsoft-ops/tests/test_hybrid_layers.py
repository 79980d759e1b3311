"""The recurrent layers of hybrid language models, and their gates, against ONNX Runtime."""

import pytest
from oracle import run_onnxruntime

import opweld
from opweld.testing import assert_equivalent, parse

SIZES = [{"n": 1, "t": 1}, {"n": 2, "t": 11}]


def sample_uniform(low, high):
    return lambda rng, shape: rng.uniform(low, high, shape)


def format_graph(inputs, call, outputs):
    return f"({inputs}) => ({outputs}) {{ {outputs} = com.microsoft.{call} }}"


def assert_matches_oracle(inputs, call, outputs="y", **settings):
    report = assert_equivalent(format_graph(inputs, call, outputs), oracle=run_onnxruntime, sizes=SIZES, **settings)
    assert all(step.native for step in report.steps), str(report)
    return {step.kernel for step in report.steps}


@pytest.mark.parametrize(
    ("shapes", "attrs", "operands"),
    [
        (("n,6,t", "n,6,3"), 'activation="silu"', "B, s"),
        (("n,6,t", "n,6,6"), "dilation=2", ", s"),
        (("n,6,t", "n,6,3"), "ndim=1", "B"),
        (("n,t,6", "n,3,6"), "channels_last=1", "B, s"),
    ],
)
def test_causal_convolution(shapes, attrs, operands):
    inputs = "float[{}] x, float[{}] s, float[6,1,4] W, float[6] B".format(*shapes)
    assert_matches_oracle(inputs, f"CausalConvWithState<{attrs}>(x, W, {operands})", "y, state")


@pytest.mark.parametrize(
    ("query_heads", "key_heads", "value_heads"), [(3, 3, 3), (6, 3, 3), (2, 2, 6), (3, 6, 6), (4, 2, 4)]
)
@pytest.mark.parametrize(
    ("rule", "operands", "decays"),
    [("linear", "", 1), ("gated", ", s, g", 5), ("delta", ", , , b", 1), ("gated_delta", ", s, g, b", 1)],
)
def test_linear_attention(query_heads, key_heads, value_heads, rule, operands, decays):
    inputs = f"""float[n,t,{query_heads * 5}] q, float[n,t,{key_heads * 5}] k, float[n,t,{value_heads * 75}] v,
        float[n,{value_heads},5,75] s, float[n,t,{value_heads * decays}] g, float[n,t,{value_heads}] b"""
    attrs = f'q_num_heads={query_heads}, kv_num_heads={value_heads}, update_rule="{rule}"'
    call = f"LinearAttention<{attrs}>(q, k, v{operands})"
    ranges = {"k": sample_uniform(-0.5, 0.5), "g": sample_uniform(-1, 0), "b": sample_uniform(0, 1)}
    assert "linear_attention" in assert_matches_oracle(inputs, call, "y, state", values=ranges)


@pytest.mark.parametrize(
    ("inputs", "call", "outputs"),
    [
        ("float[n,t,5] a, float[5] B, float[5] S, float[n,t,5] b", "LinearAttentionGate(a, B, S, b)", "y, z"),
        ("float[n,t,5] a, float[5] B, float[5] S", "LinearAttentionGate(a, B, S)", "y"),
        ("float[n,t,21] x, float[7] S, float[n,t,21] g", "GatedRMSNorm(x, S, g)", "y"),
        ("float[n,t,7] x, float[7] S, float[n,t,7] g", 'GatedRMSNorm<activation="sigmoid", epsilon=0.1>(x, S, g)', "y"),
        ("float[n,t,7] x, float[n,t,7] z, float[n,t,1] g", "GatedAdd(x, z, g)", "y"),
        ("float[n,t,7] x", "ScaledSiLU<alpha=0.25>(x)", "y"),
        ("float[n,t,7] x, float s", "ScaledSiLU(x, s)", "y"),
    ],
)
def test_gates(inputs, call, outputs):
    assert_matches_oracle(inputs, call, outputs)


@pytest.mark.parametrize(
    ("shape", "attrs"),
    [
        ("n,t,60", "num_heads=3"),
        ("n,3,t,20", "mrope_layout=1, interleaved=1"),
        ("n,t,72", "mrope_layout=1, num_heads=3, rotary_embedding_dim=20"),
    ],
)
def test_multimodal_rotary_embedding(shape, attrs):
    inputs = f"float[{shape}] x, int64[3,n,t] p, float[17,10] C, float[17,10] S"
    assert_matches_oracle(
        inputs, f"MRotaryEmbedding<mrope_section=[5,3,2], {attrs}>(x, p, C, S)", values={"p": sample_uniform(0, 17)}
    )


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        ("CausalConvWithState<state_window=2>(x, W)", "state_window"),
        ("CausalConvWithState<ndim=2>(x, W)", "ndim is 2"),
        ("CausalConvWithState<state_channels_last=1>(x, W)", "state_channels_last is 1"),
        ("LinearAttention<q_num_heads=3, kv_num_heads=2>(x, x, x)", "have 3, 3 and 2 heads"),
        ("LinearAttention<q_num_heads=3>(x, x, x)", "must be positive; got 3 and 0"),
        ("GatedAdd(x, x, x, W)", "gate_weight"),
        ("MRotaryEmbedding<mrope_section=[1,1,1]>(x, positions, W, W)", "mrope_section"),
    ],
)
def test_refusals(call, reason):
    with pytest.raises(opweld.UnsupportedError, match=reason):
        opweld.InferenceSession(
            parse(
                format_graph("float[n,6,12] x, float[6,1,4] W, int64[3,n,6] positions", call, "y")
            ).model.SerializeToString()
        )
