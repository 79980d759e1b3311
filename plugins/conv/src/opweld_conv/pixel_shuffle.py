"""DepthToSpace(Conv(x)) in the mode CRD  ->  DepthToSpace(Conv(x) with its filters reordered) in the mode DCR

In CRD mode (PyTorch's PixelShuffle), an output pixel's channels are strided in the input. In DCR mode they are
contiguous, and are copied as one block.
"""

import numpy as np

from opweld import Builder, Node, Value, post_ops, require, rule
from opweld_conv.operator import CONVOLUTIONS, get_bias, is_transposed


@rule(lambda op: op.DepthToSpace(op(CONVOLUTIONS, ...).named("conv_output"), mode="CRD"))
def _reordered(op: Builder, node: Node, conv_output: Value) -> Value:
    conv, block_area = conv_output.producer, node.attrs["blocksize"] ** 2
    assert conv
    require(
        conv.attrs.get("group", 1) == 1 and not is_transposed(conv),
        f"expected a Conv with group=1, not transposed; got group={conv.attrs.get('group', 1)}",
    )
    require(not post_ops.operands(conv), "the convolution has a binary post-op, whose operand cannot be reordered")
    weights = conv.input("W").known_constant("the weight tensor")
    require(
        weights.ndim == 4 and block_area and len(weights) % block_area == 0,
        f"expected rank-4 weights with a multiple of {block_area} filters; got {weights.shape}",
    )
    bias = get_bias(conv, len(weights))
    order = np.arange(len(weights)).reshape(len(weights) // block_area, block_area).T.ravel()
    layer = op.like(conv, [conv.input("X"), weights[order], None if bias is None else bias[order]])
    return op.like(node, [layer.output], mode="DCR").output


RULES = [_reordered]
