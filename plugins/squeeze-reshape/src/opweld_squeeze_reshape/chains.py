"""reshape(reshape(x))             ->  Reshape(x), or x
reshape(Transpose(reshape(x)))  ->  Transpose(x), where the reshapes only regroup axes that stay adjacent
Transpose of axes of size 1     ->  part of the reshape next to it

A reshape is any of Reshape, Squeeze, Unsqueeze and Flatten.
"""

from opweld import Builder, Node, Value, dims, require, rule

RESHAPES = ("Reshape", "Squeeze", "Unsqueeze", "Flatten")


def reshape_like(op: Builder, x: Value, result: Value) -> Value:
    if x.shape is not None and x.shape == result.shape:
        return x
    target = dims.reshape_target(x.shape, result.shape)
    require(target is not None, f"no constant target reshapes {x.shape} to {result.shape}")
    return op.Reshape(x, target)


@rule(lambda op, x: op(RESHAPES, op(RESHAPES, x, ...).shared(), ...))
def _two_reshapes(op: Builder, node: Node, x: Value) -> Value:
    return reshape_like(op, x, node.output)


def _is_unit_axis_transpose(transpose: Node) -> bool:
    shape = transpose.input(0).shape
    permuted = [axis for axis in transpose.attrs.get("perm", ()) if shape is not None and shape[axis] != 1]
    return transpose.output.shape is not None and permuted == sorted(permuted)


@rule(lambda op, x: op.one_of(op(RESHAPES, op.Transpose(x).named("t"), ...), op.Transpose(op(RESHAPES, x, ...))))
def _idle_transpose(op: Builder, node: Node, x: Value, t: Value | None) -> Value | None:
    transpose = node if t is None else t.producer
    return reshape_like(op, x, node.output) if transpose and _is_unit_axis_transpose(transpose) else None


def _group_axes(coarse: dims.Shape, fine: dims.Shape) -> list[list[int]] | None:
    """For each axis of `coarse`, the axes of `fine` that merge into it. Axes of size 1 are omitted."""
    axes, groups = iter([axis for axis, dim in enumerate(fine) if dim != 1]), []
    for dim in coarse:
        group: list[int] = []
        while dims.multiply_dims(fine[axis] for axis in group) != dim:
            if (axis := next(axes, None)) is None:
                return None
            group.append(axis)
        groups.append(group)
    return groups if next(axes, None) is None else None


@rule(lambda op, x: op(RESHAPES, op.Transpose(op(RESHAPES, x, ...).named("inner")).named("permuted"), ...))
def _around_transpose(op: Builder, node: Node, x: Value, inner: Value, permuted: Value) -> Value | None:
    if x.shape is None or inner.shape is None or permuted.shape is None or permuted.producer is None:
        return None
    groups = _group_axes(inner.shape, x.shape)
    if groups is None:
        return None
    non_unit_axes = iter(axis for index in permuted.producer.attrs["perm"] for axis in groups[index])
    unit_axes = iter(axis for axis, dim in enumerate(x.shape) if dim == 1)
    result = node.output.shape
    if result is None or len(result) != len(x.shape) or result.count(1) != x.shape.count(1):
        return None
    perm = [next(unit_axes if dim == 1 else non_unit_axes) for dim in result]
    return op.Transpose(x, perm=perm) if tuple(x.shape[axis] for axis in perm) == result else None


RULES = [_two_reshapes, _idle_transpose, _around_transpose]
