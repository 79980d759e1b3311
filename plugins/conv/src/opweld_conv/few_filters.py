"""Conv with a few filters  ->  the sum, over the window's columns, of shift(Conv with a window one column wide)

The last layer of a network that outputs an image or a mask has one to four filters, which use few SIMD lanes.
One group of filters per kernel column fills more lanes.
"""

import numpy as np

from opweld import Builder, Context, Node, Value, post_ops, require, rule
from opweld_conv.merge_operator import Source, build_merge, get_channel_count, get_explicit_window, make_bias_affine
from opweld_conv.operator import CONVOLUTIONS, is_transposed
from opweld_native.costs import CHANNEL_BLOCK, SHIFT_ADD_COST, estimate_convolution_cost

_IDENTITY_RESIZE = {
    "mode": "nearest",
    "coordinate_transformation_mode": "asymmetric",
    "nearest_mode": "floor",
    "keep_aspect_ratio_policy": "stretch",
    "axes": [2, 3],
}


@rule(lambda op: op(CONVOLUTIONS, ...))
def _by_column(op: Builder, node: Node, context: Context) -> Value | None:
    x, weights = node.input("X"), node.input("W").constant
    if weights is None or weights.ndim != 4 or not weights.size or is_transposed(node):
        return None
    filters, channels, height, width = weights.shape
    if filters > CHANNEL_BLOCK // 2 or width == 1 or node.attrs.get("group", 1) != 1:
        return None
    window = get_explicit_window(node, [height, width])
    require(
        get_channel_count(x) == channels, f"expected weights for {get_channel_count(x)} input channels; got {channels}"
    )
    # No Winograd discount applies: its input transform costs the same for any filter count.
    unfused_cost = estimate_convolution_cost(channels * width, filters, [height])
    cost = estimate_convolution_cost(channels, width * filters, [height]) + SHIFT_ADD_COST * width
    require(
        cost < 0.8 * unfused_cost, f"not profitable: expected a cost below {0.8 * unfused_cost:.0f}; got {cost:.0f}"
    )
    context.require_ours(node)
    (top, left, bottom, right), (dilation_height, dilation_width) = window["pads"], window["dilations"]
    column_weights = np.ascontiguousarray(weights.transpose(3, 0, 1, 2).reshape(-1, channels, height, 1))
    columns = op.Conv(x, column_weights, pads=[top, 0, bottom, 0], dilations=[dilation_height, 1])
    row_window = {"kernel_shape": [1, width], "pads": [0, left, 0, right], "dilations": [1, dilation_width]}
    source = Source(columns, Value.of(np.ones(2, np.float32)), _IDENTITY_RESIZE, row_window)
    fused_ops, affine = node.attrs.get("post_ops", ()), make_bias_affine(node, filters)
    return build_merge(op, [source], "sum", post_ops.operands(node), affine=affine, post_ops=fused_ops)


RULES = [_by_column]
