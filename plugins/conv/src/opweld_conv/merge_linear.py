"""pointwise Conv(Conv(x))  ->  Conv(x) with the product of the weights, if the estimated cost is lower

An output's error is proportional to abs(x) @ abs(first @ second). That is at most abs(x) @ abs(first) @ abs(second),
which bounds the first layer's error after it propagates through the second.

Two layers turn an infinite input into NaN, because the second sums infinities of both signs. One layer would output a
signed infinity, which a Relu could turn into 0. The merged layer's first two post-ops therefore map infinity to NaN.
"""

import numpy as np

from opweld import Array, Builder, Context, Node, PostOp, Value, has_round_numbers, post_ops, require, rule
from opweld_conv.operator import (
    CONVOLUTIONS,
    get_bias,
    has_single_consumer,
    is_pointwise,
    is_transposed,
    require_post_op_limit,
)
from opweld_native.costs import ACTIVATION_COST, MEMORY_COST, estimate_convolution_cost

FLOAT32_EPSILON = 2.0**-23
INFINITY_TO_NAN = (PostOp("swish", 0.0), PostOp("linear", 2.0))  # y * sigmoid(0 * y) * 2


def _make_augmented_matrix(conv: Node) -> Array:
    """One row per filter, with the bias as the last column."""
    weights = conv.input("W").known_constant()
    bias = get_bias(conv, len(weights))
    shift = np.zeros(len(weights)) if bias is None else bias
    require(not has_round_numbers(weights), "the weights are exactly representable values, whose sums must stay exact")
    return np.column_stack([weights.reshape(len(weights), -1), shift]).astype(np.float64)


@rule(lambda op: op(CONVOLUTIONS, op(CONVOLUTIONS, ...).named("hidden").shared(), ...))
def _two_layers(op: Builder, node: Node, hidden: Value, context: Context) -> Value | None:
    first = hidden.producer
    assert first
    first_weights, second_weights = first.input("W").constant, node.input("W").constant
    if (
        first.attrs.get("post_ops", ()) not in ((), INFINITY_TO_NAN)
        or first.attrs.get("group", 1) != 1
        or is_transposed(first)
    ):
        return None
    if first_weights is None or second_weights is None or not is_pointwise(node) or not has_single_consumer(hidden):
        return None
    require(
        first_weights.dtype == second_weights.dtype == np.float32,
        f"expected float32 weights; got {first_weights.dtype} and {second_weights.dtype}",
    )
    shape_error = f"weight shapes {first_weights.shape} and {second_weights.shape} are empty or incompatible"
    require(first_weights.ndim == second_weights.ndim > 2 and first_weights.size and second_weights.size, shape_error)
    (hidden_channels, channels, *kernel_shape), filters = first_weights.shape, len(second_weights)
    require(second_weights.shape[1] == hidden_channels, shape_error)
    unfused_cost = (
        estimate_convolution_cost(channels, hidden_channels, kernel_shape)
        + estimate_convolution_cost(hidden_channels, filters)
        + MEMORY_COST / 4 * hidden_channels
    )
    cost = estimate_convolution_cost(channels, filters, kernel_shape) + ACTIVATION_COST * filters
    require(
        cost < 0.9 * unfused_cost, f"not profitable: expected a cost below {0.9 * unfused_cost:.0f}; got {cost:.0f}"
    )
    fused_ops = (*INFINITY_TO_NAN, *node.attrs.get("post_ops", ()))
    require_post_op_limit(fused_ops)
    context.require_ours(first)
    context.require_ours(node)
    context.require_no_decision(node.output)
    first_matrix, second_matrix = _make_augmented_matrix(first), _make_augmented_matrix(node)
    sign_agreement = abs(np.sign(second_matrix[:, :-1]) @ np.sign(first_matrix[:, :-1]))
    require((sign_agreement < hidden_channels).all(), "an infinite input would keep its sign through both layers")
    with np.errstate(all="ignore"):
        product, bound = (
            a[:, :-1] @ b for a, b in ((second_matrix, first_matrix), (abs(second_matrix), abs(first_matrix)))
        )
        product[:, -1] += second_matrix[:, -1]
        bound[:, -1] += abs(second_matrix[:, -1])
        rounded = product.astype(np.float32)
        require(
            (abs(rounded - product) <= FLOAT32_EPSILON * bound).all(),
            "the merged weights overflow or underflow float32",
        )
    inputs = [first.input("X"), rounded[:, :-1].reshape(filters, channels, *kernel_shape).copy(), rounded[:, -1].copy()]
    return op.FusedConv(*inputs, *post_ops.operands(node), **first.attrs | {"post_ops": fused_ops})


RULES = [_two_layers]
