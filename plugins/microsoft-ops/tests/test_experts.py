"""Mixtures of experts, against ONNX Runtime."""

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper
from oracle import run_onnxruntime

import opweld

EXPERT_COUNT, HIDDEN_SIZE, INTERMEDIATE_SIZE = 5, 64, 96
SWIGLU = {"activation_type": "swiglu", "swiglu_fusion": 1}
CLAMPED = SWIGLU | {"activation_alpha": 1.702, "activation_beta": 1.0, "swiglu_limit": 0.7}


def build_model(op, constants, input_names=("x", "router"), **attrs):
    names = [name if value is not None else "" for name, value in constants.items()]
    node = helper.make_node(op, [*input_names[:2], *names, *input_names[2:]], ["y"], domain="com.microsoft", **attrs)
    shapes = {"x": ["n", "t", HIDDEN_SIZE]}
    graph = helper.make_graph(
        [node],
        "experts",
        [
            helper.make_tensor_value_info(name, TensorProto.FLOAT, shapes.get(name, ["rows", EXPERT_COUNT]))
            for name in input_names
        ],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(value, name) for name, value in constants.items() if value is not None],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()


def draw_normal(rng, *shape):
    return rng.normal(0, 0.2, shape).astype(np.float32)


def get_layer_shapes(attrs):
    return [
        (EXPERT_COUNT, INTERMEDIATE_SIZE * (1 + ("swiglu_fusion" in attrs)), HIDDEN_SIZE),
        (EXPERT_COUNT, HIDDEN_SIZE, INTERMEDIATE_SIZE),
    ]


def build_moe(has_bias=True, **attrs):
    rng, constants = np.random.default_rng(0), {}
    for layer, shape in enumerate(get_layer_shapes(attrs)):
        constants |= {
            f"w{layer}": draw_normal(rng, *shape),
            f"b{layer}": draw_normal(rng, *shape[:2]) if has_bias else None,
        }
    return build_model("MoE", constants, **attrs)


def build_qmoe(bits=4, block=32, has_zeros=False, input_names=("x", "router"), **attrs):
    rng, constants, zeros = np.random.default_rng(0), {}, {}
    for layer, (experts, outputs, input_size) in enumerate(get_layer_shapes(attrs)):
        scales = draw_normal(rng, experts, outputs, *([input_size // block] if block else [])) * 2.0 ** (1 - bits)
        zero_points = rng.integers(0, 256, (*scales.shape[:-1], -(-scales.shape[-1] * bits // 8)), np.uint8)
        constants[f"w{layer}"] = rng.integers(0, 256, (experts, outputs, input_size * bits // 8), np.uint8)
        constants |= {f"s{layer}": scales, f"b{layer}": draw_normal(rng, experts, outputs)}
        zeros[f"z{layer}"] = zero_points if has_zeros else None
    constants |= dict.fromkeys(["w2", "s2", "b2"]) | zeros | {"z2": None}
    return build_model(
        "QMoE", constants, input_names, expert_weight_bits=bits, **attrs, **({"block_size": block} if block else {})
    )


def assert_matches_oracle(model, tolerance=1e-4, **options):
    session, rng = opweld.InferenceSession(model, opweld.SessionOptions(**options)), np.random.default_rng(1)
    for batch, tokens in (1, 1), (2, 7), (3, 41):
        feeds = {item.name: draw_normal(rng, batch * tokens, EXPERT_COUNT) * 5 for item in session.get_inputs()}
        feeds["x"] = draw_normal(rng, batch, tokens, HIDDEN_SIZE) * 5
        if "mix" in feeds:
            feeds["mix"] = np.abs(feeds["mix"])
        (actual,), (expected,) = session.run(None, feeds), run_onnxruntime(model, feeds)
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max(), strict=True)
    assert all(step.native for step in session.explain().steps), str(session.explain())
    return [step.op for step in session.explain().steps], {step.kernel for step in session.explain().steps}


@pytest.mark.parametrize("attrs", [{"activation_type": name} for name in ("relu", "gelu", "silu", "identity")])
@pytest.mark.parametrize("routing", [{"k": 1}, {"k": 3}, {"k": 2, "normalize_routing_weights": 1}])
def test_activations_and_routing(attrs, routing):
    assert_matches_oracle(build_moe(**attrs, **routing))


@pytest.mark.parametrize("attrs", [SWIGLU, CLAMPED])
@pytest.mark.parametrize("has_bias", [False, True])
def test_gated_experts(attrs, has_bias):
    assert_matches_oracle(build_moe(has_bias, k=2, **attrs))


@pytest.mark.parametrize(("bits", "block"), [(4, 32), (4, 16), (4, 0), (8, 0), (2, 32)])
@pytest.mark.parametrize("has_zeros", [False, True])
def test_quantized_experts(bits, block, has_zeros):
    assert_matches_oracle(build_qmoe(bits, block, has_zeros, k=2, **CLAMPED))


def test_quantized_experts_stay_packed_and_take_two_steps_each():
    ops, kernels = assert_matches_oracle(model := build_qmoe(k=2, normalize_routing_weights=1, **SWIGLU))
    assert ops.count("GatedFC") == ops.count("FC") == EXPERT_COUNT
    assert "block_fc" in kernels
    assert "BlockWeights" not in ops
    assert "block_fc" not in assert_matches_oracle(model, disabled_passes=["block-quant"])[1]


@pytest.mark.parametrize("normalizes", [0, 1])
def test_separate_router_weights(normalizes):
    assert_matches_oracle(
        build_qmoe(input_names=("x", "router", "mix"), k=3, normalize_routing_weights=normalizes, **SWIGLU)
    )


def test_nan_does_not_propagate_across_tokens():
    session, rng = opweld.InferenceSession(build_moe(k=2, **SWIGLU)), np.random.default_rng(2)
    feeds = {"x": draw_normal(rng, 1, 9, HIDDEN_SIZE), "router": draw_normal(rng, 9, EXPERT_COUNT)}
    (baseline,) = session.run(None, feeds)
    feeds["x"][0, 4] = feeds["router"][4] = np.nan
    (with_nan,) = session.run(None, feeds)
    assert np.isnan(with_nan[0, 4]).all()
    np.testing.assert_allclose(np.delete(with_nan, 4, 1), np.delete(baseline, 4, 1), rtol=0, atol=1e-6)
    assert session.run(None, {"x": feeds["x"][:, :0], "router": feeds["router"][:0]})[0].shape == (1, 0, HIDDEN_SIZE)


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (build_moe(k=EXPERT_COUNT + 1), "k is 6; expected 1 to 5"),
        (build_moe(use_sparse_mixer=1), "use_sparse_mixer"),
        (build_moe(activation_type="relu2"), "activation_type is 'relu2'"),
        (build_moe(activation_type="swiglu", swiglu_fusion=2), "requires swiglu_fusion 1 .* got 2"),
        (build_moe(swiglu_fusion=1), r"fc2_experts_weights has shape \(5, 64, 96\); expected .*\[5, \*, 192\]"),
        (build_qmoe(quant_type="fp4"), "quant_type is 'fp4'; expected 'int'"),
        (build_qmoe(fc2_expert_weight_bits=3), "3 bits"),
    ],
    ids=lambda item: item if isinstance(item, str) else "",
)
def test_refusals(model, reason):
    with pytest.raises(opweld.UnsupportedError, match=reason):
        opweld.InferenceSession(model)
