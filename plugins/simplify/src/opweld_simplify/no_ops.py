"""A cast, a reshape or other move, a Pad, a Resize, a Dropout or arithmetic that changes nothing  ->  its input"""

import onnx

from opweld import Builder, Node, Value, dims, rule


@rule(lambda op, x: op(["Reshape", "Squeeze", "Unsqueeze", "Flatten", "Expand", "Tile", "Concat"], x, ...))
def _same_shape(node: Node, x: Value) -> Value | None:
    alone = node.op != "Concat" or len(node.inputs) == 1
    return x if alone and x.shape is not None and x.shape == node.output.shape else None


@rule(lambda op, x, starts, ends, axes, steps: op.Slice(x, starts, ends, axes, steps))
def _whole_slice(node: Node, x: Value, steps: Value | None) -> Value | None:
    forward = steps is None or set(steps.ints or [0]) == {1}
    return x if forward and x.shape is not None and x.shape == node.output.shape else None


@rule(lambda op, x, pads: op.Pad(x, pads, ...))
def _no_padding(node: Node, x: Value, pads: Value) -> Value | None:
    return x if set(pads.ints or [1]) == {0} and x.shape is not None and x.shape == node.output.shape else None


@rule(lambda op, x: op.Resize(x, ...))
def _same_size(node: Node, x: Value) -> Value | None:
    """Scales may move the samples and still round to the same size."""
    scales = node.optional("scales")
    unscaled = scales is None or (scales.constant is not None and (scales.constant == 1).all())
    centred = not node.attrs["coordinate_transformation_mode"].startswith("tf_")
    exact = unscaled and centred and node.attrs["keep_aspect_ratio_policy"] == "stretch"
    return x if exact and x.shape is not None and x.shape == node.output.shape else None


@rule(lambda op, x: op.Cast(x))
def _same_type(node: Node, x: Value) -> Value | None:
    return x if x.dtype is not None and x.dtype == node.output.dtype else None


@rule(lambda op, x, like: op.CastLike(x, like))
def _cast_like(op: Builder, node: Node, x: Value, like: Value) -> Value | None:
    if like.dtype is None:
        return None
    return op.Cast(x, to=onnx.helper.np_dtype_to_tensor_dtype(like.dtype), **node.attrs)


@rule(lambda op, x: op.Transpose(x))
def _transposes(op: Builder, node: Node, x: Value) -> Value | None:
    perm, inner = node.attrs.get("perm"), x.made_by("Transpose")
    if perm is None or node.output.shape is None:
        return None
    if inner is not None and x.shape is not None:
        return op.Transpose(inner.input(0), perm=[inner.attrs["perm"][axis] for axis in perm])
    return x if list(perm) == sorted(perm) else None


@rule(lambda op, x, ratio, training: op.Dropout(x, ratio, training))
def _dropout(x: Value, training: Value | None) -> Value | None:
    return x if training is None or training.scalar == 0 else None


@rule(lambda op, x, c: op(["Add", "Sub", "Mul", "Div", "And", "Or"], x, c))
def _neutral_operand(node: Node, x: Value, c: Value) -> Value | None:
    neutral = 0 if node.op in ("Add", "Sub", "Or") else 1
    return x if c.scalar == neutral and dims.fits(c.shape, x.shape) else None


RULES = [
    _same_shape,
    _whole_slice,
    _no_padding,
    _same_size,
    _same_type,
    _cast_like,
    _transposes,
    _dropout,
    _neutral_operand,
]
