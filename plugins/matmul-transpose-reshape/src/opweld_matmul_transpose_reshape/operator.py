"""FusedMatMul(a, b, a_target, b_target, result_target, *operands)
= post_ops(Reshape(Transpose(alpha * Transpose(Reshape(a)) @ Transpose(Reshape(b)))))
"""

from opweld import Builder, Node, Operator, Priority, Recipe, Value, kernel, post_ops, require
from opweld_native.products import fused_matmul

PERMS = ("a_perm", "b_perm", "result_perm")
FIRST_TARGET = 2
FIXED_INPUT_COUNT = 5
RESULT = 2  # after the operands 0 and 1


def _decompose_fused_matmul(op: Builder, node: Node) -> Value:
    def apply_transpose(x: Value, side: int) -> Value:
        return op.Transpose(x, perm=node.attrs[PERMS[side]]) if PERMS[side] in node.attrs else x

    def apply_reshape(x: Value, side: int) -> Value:
        target = node.optional(FIRST_TARGET + side)
        return op.Reshape(x, target) if target else x

    result = op.MatMul(*(apply_transpose(apply_reshape(node.input(side), side), side) for side in (0, 1)))
    if "alpha" in node.attrs:
        result = op.Mul(result, node.attrs["alpha"])
    return post_ops.spell_out(op, apply_reshape(apply_transpose(result, RESULT), RESULT), node)


FUSED_MATMUL = Operator(
    "FusedMatMul",
    _decompose_fused_matmul,
    inputs=["a", "b", "a_target?", "b_target?", "result_target?"],
    attributes=[f"{name}?" for name in (*PERMS, "alpha", "post_ops", "simple")],
)


@kernel("FusedMatMul", dtypes=["float32"], priority=Priority.SPECIALIZED)
def simple_matmul(node: Node) -> Recipe:
    require(node.attrs.get("simple"), "the attribute simple is not set, so the batch dimensions may broadcast")
    return fused_matmul(node, broadcasts=False)


@kernel("FusedMatMul", dtypes=["float32"])
def strided_matmul(node: Node) -> Recipe:
    return fused_matmul(node)
