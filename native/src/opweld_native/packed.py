"""Recipes on opweld's own GEMM: weights are packed once, and no shape needs any set-up."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from opweld import Array, Node, PostOp, Recipe, Value
from opweld import post_ops as post_op_lists
from opweld_native.recipes import require_float32, then_reshape

Layer = tuple[Value, Value | None]  # [k, columns] weights, and a bias
Storage = Literal["paired", "bfloat16", "int16", "int16_weights"] | None


def layers(node: Node) -> list[Layer]:
    """The (weights, bias) pairs that the node's schema declares, in order, as `fc` takes them.

    A pair is two inputs named PREFIXweights and PREFIXbias. A variadic input `*layers` holds one pair per output.
    """
    if node.schema is None:
        raise TypeError(f"expected an operator that declares its inputs; got {node.op}")
    if node.schema.rest == "layers":
        first = node.get_input_index("layers")
        return [
            (node.input(index), node.optional(index + 1)) for index in range(first, first + 2 * len(node.outputs), 2)
        ]
    prefixes = [name.removesuffix("weights") for name in node.schema.inputs if name.endswith("weights")]
    return [(node.input(f"{prefix}weights"), node.optional(f"{prefix}bias")) for prefix in prefixes]


def constants_of(weights: Value, bias: Value | None) -> dict[str, Array | None]:
    """A layer's float32 weights and bias as a recipe's attributes. Declines unless they are constant."""
    require_float32(weights, bias)
    matrix = weights.known_constant("the weights' tensor")
    return {"weights": matrix, "bias": bias.known_constant("the bias") if bias else None}


def fc(
    x: Value,
    layers: Sequence[Layer],
    *,
    row_axes: int | None = None,
    storage: Storage = None,
    gate: Sequence[PostOp] | None = None,
    post_ops: Sequence[PostOp] = (),
    operands: Sequence[Value] = (),
) -> Recipe:
    """`post_ops(x @ weights + bias)` for constant weights, with one output per layer.

    The first `row_axes` axes of x are rows: by default all but the last. With a `gate`, two layers give the one
    output `post_ops(gate(first) * second)`. `storage` selects the paired GEMM, rounds the weights to bfloat16, or
    quantizes both operands or only the weights to int16.
    """
    require_float32(x, *operands)
    constants = [constants_of(*layer) for layer in layers]
    weights = [matrix.known_constant() for matrix, _ in layers]
    biases = [
        np.zeros(matrix.shape[1:], np.float32) if arrays["bias"] is None else arrays["bias"]
        for matrix, arrays in zip(weights, constants, strict=True)
    ]
    row_axes = len(x.known_shape()) - 1 if row_axes is None else row_axes
    attrs = {"weights": weights, "bias": np.concatenate(biases), "row_axes": row_axes, "storage": storage}
    return Recipe("packed_fc", attrs | {"gate": gate, "post_ops": post_ops}, [x, *operands])


def make_fc_recipe(node: Node, storage: Storage = None) -> Recipe:
    """The recipe of `fc` for an FC, JoinedFC or GatedFC node, with all of its attributes."""
    recipe = fc(
        node.input("x"),
        layers(node),
        row_axes=node.attrs["in_num_col_dims"],
        storage=storage,
        gate=node.attrs.get("gate"),
        post_ops=node.attrs.get("post_ops", ()),
        operands=post_op_lists.operands(node),
    )
    return then_reshape(recipe, node.attrs.get("reshape"))


def bfloat_fc(
    x: Value,
    layer: Layer,
    *,
    row_axes: int,
    post_ops: Sequence[PostOp] = (),
    operands: Sequence[Value] = (),
) -> Recipe:
    """As `fc`, with both x and the weights rounded to bfloat16. It needs a CPU that has a `bfloat16_unit`."""
    require_float32(x, *operands)
    attrs = {**constants_of(*layer), "row_axes": row_axes, "post_ops": post_ops}
    return Recipe("bfloat_fc", attrs, [x, *operands])


def frames_times(signal: Value, step: Value, basis: Array) -> Recipe:
    """Each frame of a real signal times a [length, 2 * bins] basis, laid out as the result of ONNX's STFT."""
    matmul = Recipe("packed_fc", {"row_axes": 2, "weights": [basis]})
    return Recipe("stft", {"kernel": matmul, "length": len(basis)}, [signal, step])
