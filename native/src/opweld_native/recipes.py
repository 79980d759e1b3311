"""Recipes for the native kernels that plugins most often build on."""

from collections.abc import Sequence

import numpy as np

from opweld import Decline, Node, PostOp, Recipe, Value, require, require_cpu
from opweld_native import _native

# The element types that native code can store and copy; it computes on NUMBER_TYPES.
NUMBER_TYPES = ("float32", "float64", "int64", "int32", "int8", "uint8", "bool")
ELEMENT_TYPES = (*NUMBER_TYPES, "float16", "bfloat16", "int16", "uint16", "uint32", "uint64")


def require_float32(*values: Value | None) -> None:
    """Declines unless every value that is present is float32."""
    for value in values:
        if value is not None and value.dtype != "float32":
            raise Decline(f"an operand is not float32: {value.name!r} is {value.dtype}")


def require_onednn() -> None:
    """Declines in a build of opweld-native that has no oneDNN."""
    require(_native.onednn_version(), "this build of opweld has no oneDNN")


def matmul(
    a: Value,
    b: Value,
    *,
    alpha: float = 1.0,
    perms: Sequence[Sequence[int] | None] = (None, None, None),
    targets: Sequence[Value | None] = (None, None, None),
    broadcasts: bool = True,
    onednn: bool = True,
    post_ops: Sequence[PostOp] = (),
    operands: Sequence[Value] = (),
) -> Recipe:
    """A oneDNN matmul. `perms` and `targets` are for a, b and the result.

    An operand is reshaped to its target and then transposed; the result is transposed and then reshaped.
    `operands` are those of the binary post-ops. Without `broadcasts`, the batch dimensions must be equal or `b` a
    matrix, and no shape needs a set-up. Without `onednn`, or in a build that lacks it, opweld's own GEMM multiplies.
    """
    require_float32(a, b, *operands)
    attrs = dict(zip(("a_perm", "b_perm", "result_perm"), perms, strict=True))
    settings = {"alpha": alpha, "broadcasts": broadcasts, "packs": not onednn, "post_ops": post_ops}
    return Recipe("matmul", attrs | settings, [a, b, *targets, *operands])


def fc(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    row_axes: int | None = None,
    packs: bool = True,
    onednn: bool = True,
    bfloat16: bool = False,
    post_ops: Sequence[PostOp] = (),
    operands: Sequence[Value] = (),
) -> Recipe:
    """A oneDNN fully connected layer with [k, columns] weights, packed once if they are constant.

    The first `row_axes` axes of x are rows: by default all but the last. Without `onednn`, or in a build that lacks
    it, opweld's own GEMM reads the weights as they are. `bfloat16` rounds x and the weights, which must be packed.
    """
    require_float32(x, weights, bias, *operands)
    last_axis = len(x.known_shape()) - 1
    row_axes = last_axis if row_axes is None else row_axes
    matrix = weights.constant
    if packs and onednn and _native.onednn_version() and matrix is not None and matrix.size:
        require_cpu(not bfloat16 or _native.bfloat16_unit() != "none", "bfloat16 arithmetic", _native.instruction_set())
        attrs = {"row_axes": row_axes, "weights": matrix, "bfloat16": bfloat16, "post_ops": post_ops}
        return Recipe("onednn_fc", attrs, [x, bias, *operands])
    require(not bfloat16, f"bfloat16 requires constant, non-empty weights that oneDNN packs; got {weights.name!r}")
    flatten_target = None if row_axes == last_axis else Value.of(np.array([0] * row_axes + [-1]))
    if bias:
        post_ops, operands = [PostOp("add"), *post_ops], [bias, *operands]
    return matmul(x, weights, targets=(flatten_target, None, None), onednn=onednn, post_ops=post_ops, operands=operands)


def reorder(x: Value, format_tag: str) -> Recipe:
    """The same tensor in another oneDNN layout, such as "acdb" or "aBcd8b"."""
    require_onednn()
    return Recipe("reorder", {"format": format_tag}, [x])


def then_reshape(recipe: Recipe, target: Sequence[int] | None) -> Recipe:
    """Reshape another recipe's result, unless `target` is None."""
    return recipe if target is None else Recipe("then_reshape", {"kernel": recipe, "target": target}, recipe.inputs)


def onednn_reshape(node: Node) -> Recipe:
    """Reshape, Squeeze, Unsqueeze or Flatten that keeps a oneDNN layout where it can."""
    require_onednn()
    attrs = {"op": node.op, **node.attrs}
    return Recipe("onednn_reshape", attrs, may_ignore=attrs)
