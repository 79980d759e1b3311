"""Recipes for LSTM, GRU and RNN."""

import numpy as np

from opweld import Array, Node, PostOp, Recipe, require
from opweld_native.recipes import require_float32, require_onednn

_DEFAULT_ACTIVATIONS = {"LSTM": ["sigmoid", "tanh", "tanh"], "GRU": ["sigmoid", "tanh"], "RNN": ["tanh"]}
_ONEDNN_GATES = {"LSTM": [0, 2, 3, 1], "GRU": [0, 1, 2]}  # ONNX's LSTM has the output gate second, and oneDNN's last
_PARAMETERLESS_ACTIVATIONS = ("relu", "tanh", "sigmoid", "softsign", "softplus")
_LENGTHS_INDEX, _PEEPHOLES_INDEX = 4, 7


def _count_directions(node: Node) -> int:
    direction = node.attrs["direction"]
    require(
        direction in ("forward", "reverse", "bidirectional"),
        f"direction must be forward, reverse or bidirectional; got {direction!r}",
    )
    require_float32(*node.inputs[:_LENGTHS_INDEX], *node.inputs[_LENGTHS_INDEX + 1 :])
    return 2 if direction == "bidirectional" else 1


def _get_activation_names(node: Node) -> list[str]:
    defaults = _DEFAULT_ACTIVATIONS[node.op] * _count_directions(node)
    names = [name.lower() for name in node.attrs.get("activations") or defaults]
    require(len(names) >= len(defaults), f"expected {len(defaults)} activations; got {len(names)}")
    return names[: len(defaults)]


def _convert_activations(node: Node) -> list[list[PostOp]]:
    alphas, betas = (iter(node.attrs.get(f"activation_{name}", ())) for name in ("alpha", "beta"))
    clip = [PostOp("clip", -node.attrs["clip"], node.attrs["clip"])] if "clip" in node.attrs else []
    result = []
    for index, name in enumerate(_get_activation_names(node)):
        match name:
            case "affine":
                post_ops = [PostOp("linear", next(alphas, 1.0), next(betas, 0.0))]
            case "leakyrelu":
                post_ops = [PostOp("leaky_relu", next(alphas, 0.01))]
            case "scaledtanh":
                post_ops = [PostOp("linear", next(betas, 1.0)), PostOp("tanh"), PostOp("linear", next(alphas, 1.0))]
            case "hardsigmoid":
                post_ops = [PostOp("hard_sigmoid", next(alphas, 0.2), next(betas, 0.5))]
            case "elu":
                post_ops = [PostOp("elu", next(alphas, 1.0), 1.0)]
            case _:
                require(
                    name in _PARAMETERLESS_ACTIVATIONS, f"the activation is {name}, which has no native implementation"
                )
                post_ops = [PostOp(name)]
        is_gate = node.op != "LSTM" or index % 3 < 2
        result.append(clip + post_ops if is_gate else post_ops)
    return result


def packed_recurrent(node: Node, *, quantizes_state: bool = False) -> Recipe:
    """An LSTM, GRU or RNN on opweld's own GEMM, with any of ONNX's options.

    With `quantizes_state`, an LSTM rounds its state at each time step as DynamicQuantizeLinear does.
    """
    attrs = {**node.attrs, "op": node.op, "activations": _convert_activations(node), "quantizes_state": quantizes_state}
    x, w, r = (node.input(index) for index in range(3))
    if w.constant is None or r.constant is None:
        return Recipe("packed_recurrent", attrs, may_ignore=node.attrs)
    attrs |= {"weights": w.constant, "recurrent_weights": r.constant}
    return Recipe("packed_recurrent", attrs, [x, None, None, *node.inputs[3:]], node.attrs)


def onednn_recurrent(node: Node) -> Recipe:
    """An LSTM or GRU as oneDNN's primitive. Declines the options that it lacks."""
    require_onednn()
    direction_count, gate_order = _count_directions(node), _ONEDNN_GATES[node.op]
    activations, defaults = _get_activation_names(node), _DEFAULT_ACTIVATIONS[node.op] * direction_count
    require(activations == defaults, f"activations must be the defaults {defaults}; got {activations}")
    require(not node.optional(_LENGTHS_INDEX), "oneDNN does not support the input sequence_lens")
    require(not node.optional(_PEEPHOLES_INDEX), "oneDNN does not support peepholes (the input P)")
    require("clip" not in node.attrs, f"oneDNN does not support a clip; got clip {node.attrs.get('clip')}")
    require(not node.attrs.get("input_forget"), "oneDNN does not support coupled gates; input_forget must be 0")
    w, r = (node.input(index).known_constant("a weight") for index in (1, 2))
    require(w.ndim == r.ndim == 3 and w.size, f"W and R must be non-empty and of rank 3; got {w.shape} and {r.shape}")
    hidden_size = r.shape[2]
    leading_shape = (direction_count, len(gate_order) * hidden_size)
    bias_shape = (direction_count, 2 * leading_shape[1])
    b = node.input(3).known_constant("the bias") if node.optional(3) else np.zeros(bias_shape, np.float32)
    require(
        w.shape[:2] == r.shape[:2] == leading_shape,
        f"the shapes of W and R must start with {leading_shape}; got {w.shape} and {r.shape}",
    )
    require(b.shape == bias_shape, f"B must have shape {bias_shape}; got {b.shape}")

    def reorder_weights(weights: Array) -> Array:
        return weights.reshape(1, direction_count, len(gate_order), hidden_size, -1)[:, :, gate_order].transpose(
            0, 1, 4, 2, 3
        )

    input_bias, state_bias = b.reshape(1, direction_count, 2, len(gate_order), hidden_size)[
        ..., gate_order, :
    ].transpose(2, 0, 1, 3, 4)
    bias = input_bias + state_bias
    if node.attrs.get("linear_before_reset"):
        bias = np.concatenate([bias[:, :, :2], input_bias[:, :, 2:], state_bias[:, :, 2:]], axis=2)
    attrs = {
        **node.attrs,
        "op": node.op,
        "weights": reorder_weights(w),
        "recurrent_weights": reorder_weights(r),
        "bias": bias,
    }
    return Recipe(
        "onednn_recurrent", attrs, [node.input(0), None, None, None, *node.inputs[_LENGTHS_INDEX:]], node.attrs
    )
