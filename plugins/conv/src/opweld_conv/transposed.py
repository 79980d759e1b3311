"""ConvTranspose(x) of stride s  ->  crop(DepthToSpace(Conv(x) with s * s times the filters and a smaller window))
pointwise Conv(DepthToSpace(x)) with few filters  ->  DepthToSpace(pointwise Conv(x) on each block of channels)

Each of the s * s phases of the result is an ordinary convolution, which multiplies no inserted zeros.
Any other ConvTranspose runs as a GEMM and an overlap-add (col2im).
"""

import numpy as np

from opweld import Array, Builder, Context, Node, Priority, Recipe, Value, dims, kernel, post_ops, require, rule
from opweld_conv.operator import CONVOLUTIONS, SLICE_END, is_pointwise, is_transposed
from opweld_native import costs, patches


def _build_phase_convolution(op: Builder, node: Node, x: Value, weights: Array, phases: int, **window: object) -> Value:
    bias = node.optional(2)
    tiled_bias = bias and np.tile(bias.known_constant("the bias"), phases)
    fused_ops = () if post_ops.operands(node) else node.attrs.get("post_ops", ())
    return op.FusedConv(x, weights, tiled_bias, **window, post_ops=fused_ops)


def _interleave_phases(op: Builder, phases: Value, stride: int) -> Value:
    if stride == 1:
        return phases
    if phases.rank == 4:
        return op.DepthToSpace(phases, blocksize=stride)
    # In 1D, channels-last phases are already interleaved, so these operators are views.
    channels, length = dims.floor_divide(phases.known_shape()[1], stride), op.Shape(phases, start=2)
    target = op.Concat(op.Shape(phases, end=1), op.Mul(length, stride), [channels], axis=0)
    return op.Transpose(op.Reshape(op.Transpose(phases, perm=[0, 2, 1]), target, allowzero=1), perm=[0, 2, 1])


@rule(lambda op: op(["ConvTranspose", "FusedConv"], ...))
def _subpixel(op: Builder, node: Node, context: Context) -> Value | None:
    if not is_transposed(node):
        return None
    attrs, weights = node.attrs, node.input(1).known_constant("the weight tensor")
    require(
        weights.ndim in (3, 4) and weights.dtype == np.float32,
        f"expected float32 weights of rank 3 or 4; got {weights.dtype} of rank {weights.ndim}",
    )
    group, dilations = attrs["group"], attrs.get("dilations", ())
    require(group == 1 and set(dilations) <= {1}, f"expected group and dilations of 1; got {group} and {dilations}")
    require(
        attrs["auto_pad"] == "NOTSET" and "output_shape" not in attrs,
        f"expected explicit pads; got auto_pad={attrs['auto_pad']}, output_shape={attrs.get('output_shape')}",
    )
    channels, filters, *window = weights.shape
    rank = len(window)
    strides, pads = attrs.get("strides", [1] * rank), attrs.get("pads", [0] * 2 * rank)
    output_padding = attrs.get("output_padding", [0] * rank)
    require(
        len(strides) == len(output_padding) == len(pads) / 2 == rank and min(*pads, *output_padding) >= 0,
        f"strides {strides}, pads {pads} or output_padding {output_padding} are invalid for {rank} spatial axes",
    )
    stride = strides[0]
    require(strides[-1] == stride and stride > 0, f"expected equal, positive strides; got {strides}")
    # Zero-padding the kernel would propagate an infinity or NaN to outputs that do not depend on it.
    require(
        not any(size % stride for size in window),
        f"expected kernel sizes divisible by the stride {stride}; got {window}",
    )

    context.require_ours(node, up_to=Priority.DEFAULT)

    taps = [size // stride for size in window]
    tap_axes = range(2, 2 + 2 * rank, 2)
    phases = np.flip(
        weights.reshape(channels, filters, *(n for count in taps for n in (count, stride))), tuple(tap_axes)
    )
    phase_weights = phases.transpose(*(axis + 1 for axis in tap_axes), 1, 0, *tap_axes).reshape(-1, channels, *taps)

    # Pads of taps - 1 give the uncropped output. Each multiple of the stride in a crop reduces a pad instead.
    crops = [*pads[:rank], *(pads[rank + i] - output_padding[i] for i in range(rank))]
    blocks = [min(crop // stride, count - 1) for crop, count in zip(crops, taps * 2, strict=True)]
    conv_pads = [count - 1 - block for block, count in zip(blocks, taps * 2, strict=True)]
    crops = [crop - block * stride for crop, block in zip(crops, blocks, strict=True)]
    result = _interleave_phases(
        op,
        _build_phase_convolution(op, node, node.input(0), phase_weights, stride**rank, group=1, pads=conv_pads),
        stride,
    )
    if any(crops):
        result = op.Slice(result, crops[:rank], [-crop or SLICE_END for crop in crops[rank:]], [2, 3][:rank])
    result.shape = node.output.shape
    # Post-op operands have the output's layout, so binary post-ops run after the interleaving.
    return post_ops.spell_out(op, result, node) if post_ops.operands(node) else result


@rule(lambda op, x: op(CONVOLUTIONS, op.DepthToSpace(x, mode="DCR").named("upsampled"), ...))
def _before_spreading(op: Builder, node: Node, x: Value, upsampled: Value) -> Value | None:
    assert upsampled.producer
    phases, weights = upsampled.producer.attrs["blocksize"] ** 2, node.input(1).constant
    if weights is None or weights.dtype != np.float32 or len(weights) * phases > costs.CHANNEL_BLOCK:
        return None
    if not is_pointwise(node) or post_ops.operands(node):
        return None
    blocks = np.tile(weights, (phases, 1, 1, 1))
    return op.like(upsampled.producer, [_build_phase_convolution(op, node, x, blocks, phases, group=phases)]).output


@kernel("FusedConv", dtypes=["float32"], priority=Priority.PACKED)
def fused_transposed_convolution(node: Node) -> Recipe:
    require(is_transposed(node), "")
    x, weights, bias = node.input("X"), node.input("W"), node.optional("B")
    fused_ops, operands = node.attrs.get("post_ops", ()), post_ops.operands(node)
    return patches.transposed_convolution(x, weights, bias, node.attrs, post_ops=fused_ops, operands=operands)


RULES = [_subpixel, _before_spreading]
