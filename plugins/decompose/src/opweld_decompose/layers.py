"""A composite operator of language models  ->  its primitive operators, before the fusion passes run"""

from opweld import Builder, Node, Value, dims, require
from opweld_decompose.formulas import Formula, make_rule


def _decompose_causal_conv(op: Builder, node: Node, x: Value) -> list[Value]:
    weights, past, activation = node.input("weight"), node.optional("past_state"), node.attrs["activation"]
    shape, dilation = list(dims.static(weights.shape) or ()), node.attrs["dilation"]
    require(
        len(shape) == x.rank == 3 and min(*shape, dilation) > 0,
        f"expected a rank-3 input, static rank-3 weights and dilation > 0; got {x.shape}, {weights.shape}, {dilation}",
    )
    require(activation in ("none", "silu", "swish"), f"activation must be none, silu or swish; got {activation!r}")
    channels, past_length = shape[0], (shape[2] - 1) * dilation
    with_past = op.Concat(past, x, axis=2) if past else op.Pad(x, [0, 0, past_length, 0, 0, 0])
    length = op.Shape(x, start=2)
    # Pads by one element, since Conv rejects an input that is shorter than its kernel.
    padded = op.Conv(with_past, weights, node.optional("bias"), group=channels, dilations=[dilation], pads=[0, 1])
    y = op.Slice(padded if activation == "none" else op.Swish(padded), [0], length, [2])
    y.shape = x.shape
    return [y, op.Slice(with_past, length, op.Add(length, past_length), [2])]


def _decompose_tensor_scatter(op: Builder, node: Node, cache: Value) -> Value:
    update, starts, rank = node.input("update"), node.optional("write_indices"), len(cache.known_shape())
    axis = node.attrs["axis"]
    require(-rank < axis < rank and axis, f"axis must be in ({-rank}, {rank}) and not 0; got {axis}")
    axis %= rank
    offsets = op.Reshape(op.Range(0, op.Gather(op.Shape(update), axis), 1), [-1, *[1] * (rank - 1 - axis)])
    indices = op.Add(offsets, op.Reshape(starts, [-1, *[1] * (rank - 1)])) if starts else offsets
    if node.attrs["mode"] == "circular":
        indices = op.Mod(indices, op.Gather(op.Shape(cache), axis))
    return op.ScatterElements(cache, op.Expand(indices, op.Shape(update)), update, axis=axis)


_FORMULAS: dict[str, Formula] = {
    "CausalConvWithState": _decompose_causal_conv,
    "GeGLU": lambda op, node, x: op.Mul(op.Gelu(x, approximate=node.attrs["approximate"]), node.input(1)),
    "SwiGLU": lambda op, node, x: op.Mul(op.Swish(x, alpha=node.attrs["alpha"]), node.input(1)),
    "TensorScatter": _decompose_tensor_scatter,
}

RULES = [make_rule(_FORMULAS, ["float32"])]
