"""MoE(x, router, ...), QMoE(...)  ->  x's rows sorted by expert, a feed-forward layer for each expert, a weighted sum

An expert that no token is routed to gets no rows, so its weights are not read.
"""

import math
from collections.abc import Callable

import numpy as np

from opweld import Array, Builder, Decline, Node, Value, require
from opweld_microsoft_ops.blocks import unpack_bits
from opweld_microsoft_ops.mapping import add_optional, declare_operator, ignore_attributes

# For each operator and layer, the input indices of the weights, bias, scales and zero points.
INPUT_INDICES: dict[str, list[tuple[int, ...]]] = {
    "MoE": [(2, 3), (4, 5), (6, 7)],
    "QMoE": [(2, 4, 3, 11), (5, 7, 6, 12), (8, 10, 9, 13)],
}
ROUTER_WEIGHTS = 14
ALL_COLUMNS = slice(None)

ExpertMatMul = Callable[[Value, int, slice], Value]  # (rows, expert index, output columns) -> output


def _get_layer_constants(node: Node, layer: int) -> list[Array | None]:
    inputs = map(node.optional, INPUT_INDICES[node.op.rpartition(".")[2]][layer])
    return [x.known_constant(f"the expert parameter {x.name!r}") if x else None for x in inputs]


def _get_weights(node: Node, layer: int) -> Array:
    weights = _get_layer_constants(node, layer)[0]
    if weights is None or weights.ndim != 3:
        shape = None if weights is None else weights.shape
        raise Decline(f"fc{layer + 1}_experts_weights has shape {shape}; expected [experts, outputs, inputs]")
    return weights


def _get_bits(node: Node, layer: int) -> int:
    bits: int = node.attrs.get(f"fc{layer + 1}_expert_weight_bits", node.attrs.get("expert_weight_bits", 4))
    require(bits in (2, 4, 8), f"the fc{layer + 1} weights have {bits} bits; expected 2, 4 or 8")
    return bits


def _get_hidden_size(node: Node) -> int:
    shape = node.input(0).shape
    if shape and isinstance(shape[-1], int):
        return shape[-1]
    per_output = (x for x in _get_layer_constants(node, 1)[1:3] if x is not None and x.ndim > 1)  # the bias, the scales
    return int(next(per_output, _get_weights(node, 1)).shape[1])


def _restore_shape(node: Node, layer: int, input_size: int) -> Array:
    """The weights as [experts, outputs, inputs]. Legacy files declare [experts, inputs, outputs] for the same bytes."""
    weights = _get_weights(node, layer)
    if not node.op.endswith("QMoE") and weights.shape[1] == input_size > 0:  # quantized ones have no defined layout
        return weights.reshape(len(weights), -1, input_size)
    return weights


def _create_layer(op: Builder, node: Node, layer: int, input_size: int) -> tuple[ExpertMatMul, int]:
    """Returns a function that builds one expert's matmul, and the layer's output size."""
    weights, (_, bias, *parameters) = _restore_shape(node, layer, input_size), _get_layer_constants(node, layer)
    bits = _get_bits(node, layer) if parameters else 0
    row_size = input_size * bits / 8 if parameters else input_size
    expert_count, name = len(_get_weights(node, 0)), f"fc{layer + 1}_experts"
    require(
        weights.shape[::2] == (expert_count, row_size),
        f"{name}_weights has shape {weights.shape}; "
        f"expected [experts, outputs, inputs] = [{expert_count}, *, {row_size:g}]",
    )
    if bias is not None:
        require(bias.shape == weights.shape[:2], f"{name}_bias has shape {bias.shape}; expected {weights.shape[:2]}")
    if parameters:
        scales, zeros = _unpack_block_parameters(weights, *parameters, bits=bits)
        block_size, block_count = node.attrs.get("block_size", 0), scales.shape[2]
        require(
            input_size % block_count == 0, f"the scales have {block_count} blocks; expected a divisor of {input_size}"
        )
        require(
            block_size <= 0 or block_count in (1, input_size / block_size),
            f"block_size is {block_size}, but the scales have {block_count} blocks for {input_size} inputs",
        )

    def build_matmul(rows: Value, expert: int, columns: slice) -> Value:
        expert_weights, expert_bias = (
            weights[expert, columns],
            None if bias is None else Value.of(bias[expert, columns]),
        )
        if not parameters:
            return add_optional(op, op.MatMul(rows, expert_weights.T), expert_bias)
        attrs = {"K": input_size, "N": len(expert_weights), "bits": bits, "block_size": input_size // scales.shape[2]}
        attrs["accuracy_level"] = node.attrs.get("accuracy_level", 0)
        zero_points = None if zeros is None else zeros[expert, columns]
        return op.node(
            "com.microsoft.MatMulNBits",
            [rows, expert_weights, scales[expert, columns], zero_points, None, expert_bias],
            attrs,
        ).output

    return build_matmul, weights.shape[1]


def _unpack_block_parameters(
    weights: Array, scales: Array | None, zeros: Array | None, *, bits: int
) -> tuple[Array, Array | None]:
    """The scales and unpacked zero points, as [experts, outputs, blocks]. Per-channel parameters have one block."""
    if scales is None or scales.ndim > 3 or scales.shape[:2] != weights.shape[:2] or not scales.size:
        found = None if scales is None else scales.shape
        raise Decline(f"the scales have shape {found}; expected {weights.shape[:2]} and an optional block axis")
    if zeros is not None:
        count = scales.shape[-1]
        packed_shape = (*scales.shape[:-1], -(-count * bits // 8))
        require(
            zeros.dtype == np.uint8 and zeros.shape == packed_shape,
            f"the zero points are {zeros.dtype}{list(zeros.shape)}; expected uint8{list(packed_shape)}",
        )
        zeros = unpack_bits(zeros.reshape(-1, zeros.shape[-1]), bits)[:, :count].astype(scales.dtype)
    shape = (*scales.shape[:2], -1)
    return scales.reshape(shape), None if zeros is None else zeros.reshape(shape)


def _apply_activation(op: Builder, node: Node, x: Value) -> Value:
    ignore_attributes(node, "activation_alpha", "activation_beta", "swiglu_fusion", "swiglu_limit")
    match activation := node.attrs.get("activation_type", "relu"):
        case "relu":
            return op.Relu(x)
        case "gelu":
            return op.Gelu(x, approximate="tanh")
        case "silu":
            return op.Swish(x)
    require(
        activation == "identity", f"activation_type is {activation!r}; expected relu, gelu, silu, swiglu or identity"
    )
    return x


def _apply_swiglu(op: Builder, node: Node, gate: Value, linear: Value) -> Value:
    limit, beta = node.attrs.get("swiglu_limit", math.inf), node.attrs.get("activation_beta", 0.0)
    if limit < math.inf:
        gate, linear = op.Clip(gate, -math.inf, limit), op.Clip(linear, -limit, limit)
    activated = op.Swish(gate, alpha=node.attrs.get("activation_alpha", 1.0))
    return op.Mul(activated, op.Add(linear, beta) if beta else linear)


def _create_feed_forward(op: Builder, node: Node, hidden_size: int) -> Callable[[Value, int], Value]:
    fc1, fc1_size = _create_layer(op, node, 0, hidden_size)
    is_gated, fusion = node.attrs.get("activation_type") == "swiglu", node.attrs.get("swiglu_fusion", 0)
    if node.op.endswith("QMoE") and not is_gated:
        require(not fusion, f"swiglu_fusion is {fusion}; expected 0 unless activation_type is 'swiglu'")
    require(
        all(x is None for x in _get_layer_constants(node, 2)),
        "the fc3 inputs are not supported; expected only fc1 and fc2",
    )
    require(
        not is_gated or (fusion == 1 and fc1_size % 2 == 0),
        f"swiglu requires swiglu_fusion 1 (interleaved) and an even fc1 output size; got {fusion} and {fc1_size}",
    )
    fc2, output_size = _create_layer(op, node, 1, fc1_size // 2 if is_gated else fc1_size)
    require(output_size == hidden_size, f"fc2 has {output_size} outputs; expected the hidden size {hidden_size}")

    def build_expert(rows: Value, expert: int) -> Value:
        if is_gated:
            intermediate = _apply_swiglu(op, node, *(fc1(rows, expert, slice(start, None, 2)) for start in (0, 1)))
        else:
            intermediate = _apply_activation(op, node, fc1(rows, expert, ALL_COLUMNS))
        return fc2(intermediate, expert, ALL_COLUMNS)

    return build_expert


def _route_tokens(op: Builder, node: Node) -> tuple[Value, Value]:
    """Each token's experts and their weights, as [tokens, k]."""
    logits, normalizes = node.input(1), node.attrs.get("normalize_routing_weights")
    top_logits, expert_indices = op.node("TopK", [logits, [node.attrs.get("k", 1)]], outputs=2).outputs
    if router_weights := node.optional(ROUTER_WEIGHTS):
        weights = op.GatherElements(router_weights, expert_indices, axis=1)
        total = op.ReduceSum(weights, [1])
        return expert_indices, op.Where(op.Equal(total, 0.0), total, op.Div(weights, total)) if normalizes else weights
    if normalizes or node.op.endswith("QMoE"):  # as in ONNX Runtime
        return expert_indices, op.Softmax(top_logits)
    return expert_indices, op.GatherElements(op.Softmax(logits), expert_indices, axis=1)


def _import_moe(op: Builder, node: Node) -> Value:
    x, expert_count, k = node.input(0), len(_get_weights(node, 0)), node.attrs.get("k", 1)
    require(0 < k <= expert_count, f"k is {k}; expected 1 to {expert_count}, the expert count")
    for name in "use_sparse_mixer", "swiglu_limit_after_activation":
        require(not node.attrs.get(name), f"{name} is {node.attrs.get(name)}; expected 0")
    quant_type = node.attrs.get("quant_type", "int")
    require(quant_type == "int", f"quant_type is {quant_type!r}; expected 'int'")
    layout = node.attrs.get("weights_prepacked", -1)
    require(layout in (-1, 0), f"weights_prepacked is {layout}, the layout of another device; expected -1 or 0")
    hidden_size = _get_hidden_size(node)
    feed_forward, (expert_indices, weights) = _create_feed_forward(op, node, hidden_size), _route_tokens(op, node)
    assignments = op.Reshape(expert_indices, [-1])
    _, order = op.node("TopK", [assignments, op.Shape(assignments)], {"largest": 0}, 2).outputs
    ones = op.Expand([1], op.Shape(assignments))
    counts = op.ScatterElements(np.zeros(expert_count, np.int64), assignments, ones, reduction="add")
    rows = op.Reshape(x, op.Concat(op.Shape(expert_indices, end=1), [hidden_size], axis=0), allowzero=1)
    expert_rows = op.node("Split", [op.Gather(rows, op.Div(order, k)), counts], outputs=expert_count).outputs
    results = op.Concat(*map(feed_forward, expert_rows, range(expert_count), strict=True), axis=0)
    inverse_order = op.ScatterElements(order, order, op.Range(0, op.Size(order), 1))
    weighted = op.Mul(op.Gather(results, op.Reshape(inverse_order, [-1, k])), op.Unsqueeze(weights, [2]))
    return op.Reshape(op.ReduceSum(weighted, [1], keepdims=0), op.Shape(x), allowzero=1)


def _infer_moe(node: Node) -> None:
    node.output.dtype, node.output.shape = node.input(0).dtype, node.input(0).shape


OPERATORS = [declare_operator(name, _import_moe, _infer_moe) for name in INPUT_INDICES]
