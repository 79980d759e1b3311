"""Matrix multiplications, and the recurrent layers built on them."""

import numpy as np

import opweld_native as native
from opweld import Kernel, Node, PostOp, Priority, Recipe, Value, kernel, require
from opweld_native import wide
from opweld_native.products import einsum
from opweld_native.recurrent import onednn_recurrent, packed_recurrent


@kernel("MatMul", dtypes=["float32"])
def onednn_matmul(node: Node) -> Recipe:
    return native.matmul(node.input(0), node.input(1))


@kernel("MatMul", dtypes=wide.MATMUL_TYPES)
def wide_matmul(node: Node) -> Recipe:
    return wide.wide_matmul(node.input(0), node.input(1))


@kernel("Gemm", dtypes=["float32"])
def onednn_gemm(node: Node) -> Recipe:
    alpha, beta, addend = node.attrs["alpha"], node.attrs["beta"], node.optional(2)
    post_ops = []
    if addend is not None and beta != 0:
        post_ops = [PostOp("add")]
        if beta != 1 and addend.constant is not None:
            addend = Value.of(np.asarray(addend.constant * np.float32(beta)))
        elif beta != 1:
            require(1e-6 < abs(beta) < 1e6, f"with a non-constant C, |beta| must be in (1e-6, 1e6); got {beta}")
            alpha, post_ops = alpha / beta, [*post_ops, PostOp("linear", beta)]
    rank = len(node.input(0).known_shape()) if node.attrs["transA"] else 0
    perms = [(*range(rank - 2), rank - 1, rank - 2) if rank > 1 else None, (1, 0) if node.attrs["transB"] else (0, 1)]
    operands = [addend] if addend is not None and post_ops else []
    return native.matmul(
        node.input(0), node.input(1), alpha=alpha, perms=[*perms, None], post_ops=post_ops, operands=operands
    )


@kernel("LinearAttention", dtypes=["float32"])
def linear_attention(node: Node) -> Recipe:
    native.require_float32(*node.inputs)
    require(not node.is_output_used(2), "output 2, the state after every token, must be unused")
    return native.standard(node)


KERNELS = [
    linear_attention,
    onednn_matmul,
    wide_matmul,
    onednn_gemm,
    Kernel("einsum", ("Einsum",), einsum, ("float32",)),
    Kernel("onednn_recurrent", ("LSTM", "GRU"), onednn_recurrent, ("float32",), priority=Priority.SPECIALIZED),
    Kernel("general_recurrent", ("LSTM", "GRU", "RNN"), packed_recurrent, ("float32",)),
]
