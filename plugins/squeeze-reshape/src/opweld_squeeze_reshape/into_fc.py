"""FC(reshape(x))           ->  FC(x), where the reshape only flattens the columns (N,C,1,1 to N,C)
reshape(FC(reshape(x)))  ->  FC(x), where the reshapes only flatten the rows and restore them
"""

from opweld import Builder, Node, Value, dims, post_ops, rule
from opweld_squeeze_reshape.chains import RESHAPES


def _fold_into_fc(op: Builder, fc: Node, x: Value, result: dims.Shape | None) -> Value | None:
    """The FC applied to x itself, if that gives the shape `result`."""
    if x.shape is None or not result or "reshape" in fc.attrs:
        return None
    row_axis_count, (k, column_count) = len(result) - 1, fc.input("weights").known_shape()
    if (
        x.shape[:row_axis_count] != result[:-1]
        or dims.multiply_dims(x.shape[row_axis_count:]) != k
        or result[-1] != column_count
    ):
        return None
    if result != fc.output.shape and not all(dims.fits(item.shape, (column_count,)) for item in post_ops.operands(fc)):
        return None
    return op.like(fc, x=x, in_num_col_dims=row_axis_count).output


@rule(lambda op, x: op.FC(op(RESHAPES, x, ...).shared(), ...))
def _before(op: Builder, node: Node, x: Value) -> Value | None:
    return _fold_into_fc(op, node, x, node.output.shape)


@rule(lambda op, x: op(RESHAPES, op.FC(op(RESHAPES, x, ...).shared(), ...).named("fc"), ...))
def _around(op: Builder, node: Node, x: Value, fc: Value) -> Value | None:
    assert fc.producer
    if folded := _fold_into_fc(op, fc.producer, x, node.output.shape):
        return folded
    # The input may come from another shape, such as heads that were merged and flattened in one step.
    result = node.output.shape
    if not result or fc.rank == len(result):
        return None
    target = dims.reshape_target(x.shape, (*result[:-1], fc.producer.input("weights").known_shape()[0]))
    return None if target is None else _fold_into_fc(op, fc.producer, op.Reshape(x, target), result)


RULES = [_before, _around]
