"""Relu(MatMul(x, w) + b), with or without the Relu;  MatMul(x, constant);  Gemm  ->  FC"""

import numpy as np

from opweld import Builder, Node, PostOp, Value, dims, require, rule


def _build_fc(
    op: Builder, x: Value, w: Value, bias: Value | None = None, *epilogue: tuple[PostOp, Value | None]
) -> Value:
    require(x.known_shape(), "expected an input of rank 1 or more; got a scalar")
    post_ops = tuple(post_op for post_op, _ in epilogue)
    operands = [operand for _, operand in epilogue if operand is not None]
    return op.FC(x, w, bias, *operands, in_num_col_dims=len(x.known_shape()) - 1, post_ops=post_ops)


def _convert_to_bias(op: Builder, addend: Value, columns: dims.Dim) -> Value | None:
    """The addend as a vector, if it is [N] or [1, N]."""
    shape = addend.shape
    if not shape or shape[-1] != columns or any(dim != 1 for dim in shape[:-1]):
        return None
    if len(shape) == 1:
        return addend
    return op.Reshape(addend, [-1]) if addend.constant is None else Value.of(addend.constant.reshape(-1))


@rule(lambda op, x, w, addend: (x @ w).named("product") + addend)
def _matmul_add(op: Builder, x: Value, w: Value, addend: Value, product: Value) -> Value | None:
    if w.rank != 2:
        return None
    require(
        dims.fits(addend.shape, product.shape),
        f"an addend of shape {addend.shape} may broadcast the matmul output {product.shape}",
    )
    bias = _convert_to_bias(op, addend, w.known_shape()[1])
    return None if bias is None else _build_fc(op, x, w, bias)


@rule(lambda op, x, w: x @ w)
def _matmul(op: Builder, x: Value, w: Value) -> Value | None:
    if w.constant is None:
        return None
    require(w.rank == 2, f"expected weights of rank 2; got {w.rank}")
    return _build_fc(op, x, w)


def _transpose_matrix(op: Builder, matrix: Value) -> Value:
    return op.Transpose(matrix, perm=[1, 0]) if matrix.constant is None else Value.of(matrix.constant.T)


@rule(lambda op, x, w, addend: op.Gemm(x, w, addend))
def _gemm(op: Builder, node: Node, x: Value, w: Value, addend: Value | None) -> Value:
    require(x.rank == w.rank == 2, f"expected Gemm inputs of rank 2; got {x.rank} and {w.rank}")
    require(x.dtype == "float32", f"expected element type float32; got {x.dtype}")
    alpha, beta = node.attrs["alpha"], node.attrs["beta"]
    x = _transpose_matrix(op, x) if node.attrs["transA"] else x
    w = _transpose_matrix(op, w) if node.attrs["transB"] else w
    epilogue: list[tuple[PostOp, Value | None]] = [] if alpha == 1 else [(PostOp("linear", alpha), None)]
    if addend is None or beta == 0:
        return _build_fc(op, x, w, None, *epilogue)
    if beta != 1:
        scaled = None if addend.constant is None else np.asarray(addend.constant * np.float32(beta))
        addend = op.Mul(addend, beta) if scaled is None else Value.of(scaled)
    if not epilogue and (bias := _convert_to_bias(op, addend, w.known_shape()[1])):
        return _build_fc(op, x, w, bias)
    return _build_fc(op, x, w, None, *epilogue, (PostOp("add"), addend))


@rule(lambda op: op.Relu(op.FC(..., post_ops=()).named("fc")))
def _relu(op: Builder, fc: Value) -> Value:
    assert fc.producer
    return op.like(fc.producer, post_ops=(PostOp("relu"),)).output


RULES = [_matmul_add, _matmul, _gemm, _relu]
