"""Reshapes, transposes, slices and the shape arithmetic with which exporters compute their targets."""

import numpy as np

from random_graphs.builder import ONE, broadcast_shapes, multiply_dims, to_dim

END = 2**63 - 1


def add_unsqueeze(g, x, axes):
    shape, rank = list(x.shape), x.rank + len(axes)
    for axis in sorted(axis % rank for axis in axes):
        shape.insert(axis, ONE)
    return g.add_op_with_axes("Unsqueeze", x, axes, shape)


def add_size(g, size):
    """Returns a scalar equal to `size`: a constant, or read from the shape of a value."""
    candidates = [(x, axis) for x in g.tensors for axis, each in enumerate(x.shape) if each == size]
    if not candidates or (size.static and not g.draw_bool(20)):
        return g.add_ints(size[0]) if size.static else add_size_from_new_input(g, size)
    x, axis = g.choose(candidates[::-1])
    return g.add_op(
        "Gather", g.add_op("Shape", x, shape=[x.rank], dtype="int64"), g.add_ints(g.draw_axis(x.rank, axis)), shape=[]
    )


def add_size_from_new_input(g, size):
    return g.add_op("Size", g.add_input([size]), shape=[], dtype="int64")


def add_computed_shape(g, groups):
    """Each of `groups` is a list of dimensions to multiply, or an int that is used as it is."""
    items = []
    for group in groups:
        if isinstance(group, int):
            items.append(g.add_ints([group]))
            continue
        item, *factors = (add_size(g, size) for size in group or [ONE])
        for factor in factors:
            item = g.add_binary("Mul", item, factor)
        items.append(add_unsqueeze(g, item, [0]))
    return g.add_op("Concat", *items, shape=[len(items)], axis=0) if items else g.add_ints([])


def add_reshape(g, x, shape, groups=None):
    shape = list(map(to_dim, shape))
    target = [
        0
        if x.shape[axis : axis + 1] == [size] and (not size.static or g.draw_bool(30))
        else size[0]
        if size.static
        else -1
        for axis, size in enumerate(shape)
    ]
    if shape and -1 not in target and g.draw_bool(40):
        target[g.draw_index(len(target))] = -1
    if target.count(-1) <= 1 and not g.draw_bool(40):
        return g.add_op("Reshape", x, g.add_ints(target), shape=shape)
    groups = list(groups or ([size] for size in shape))
    has_inferred_dim = groups and g.draw_bool(30)
    if has_inferred_dim:
        groups[g.draw_index(len(groups))] = -1
    allowzero = 1 if g.opset >= 14 and not has_inferred_dim and g.draw_bool(40) else None
    return g.add_op("Reshape", x, add_computed_shape(g, groups), shape=shape, allowzero=allowzero)


def add_transpose(g, x=None, perm=None):
    x = x or g.choose_source((2, 3, 4, 5, 1))
    perm = perm or g.draw_permutation(x.rank)
    is_default = perm == list(range(x.rank))[::-1] and g.draw_bool(50)
    return g.add_op("Transpose", x, shape=[x.shape[axis] for axis in perm], perm=None if is_default else perm)


def add_random_reshape(g, x=None):
    """Merges, splits, inserts or removes axes."""
    x = x or g.choose_source((3, 2, 4, 1, 5))
    axis, unit_axes = g.draw_index(x.rank), [axis for axis, size in enumerate(x.shape) if size == ONE]
    before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    match g.draw_index(6):
        case 0 if after:
            groups = [*([each] for each in before), [size, after[0]], *([each] for each in after[1:])]
            return add_reshape(g, x, list(map(multiply_dims, groups)), groups)
        case 1 if x.rank < 6:
            factor = g.choose([n for n in (2, 3, 4, 1) if all(each % n == 0 for each in size)])
            return add_reshape(
                g, x, [*before, *[size.map_sizes(lambda each: each // factor), factor][:: g.choose([1, -1])], *after]
            )
        case 2 if x.rank < 6:
            return add_unsqueeze(g, x, [g.draw_axis(x.rank + 1)])
        case 3 if unit_axes:
            squeezed = unit_axes[g.draw_index(len(unit_axes)) :]
            shape = [each for index, each in enumerate(x.shape) if index not in squeezed]
            return g.add_op_with_axes("Squeeze", x, [g.draw_axis(x.rank, index) for index in squeezed], shape)
        case 4:
            return g.add_op(
                "Flatten",
                x,
                shape=[multiply_dims(before), multiply_dims([size, *after])],
                axis=g.draw_axis(x.rank, axis),
            )
    return add_reshape(g, x, [x.shape[index] for index in g.draw_permutation(x.rank)])


def add_layout_chain(g):
    x = g.choose_source((3, 2, 4))
    for _ in range(2 + g.draw_index(3)):
        x = g.choose([add_random_reshape, add_random_reshape, add_transpose])(g, x) if x.rank else x
    return x


def add_slice(g, x, axis, start, end, step=1):
    shape = list(x.shape)
    shape[axis] = shape[axis].map_sizes(lambda size: len(range(size)[start:end:step]))
    steps = None if step == 1 and g.draw_bool(50) else g.add_ints([step])
    return g.add_op(
        "Slice", x, g.add_ints([start]), g.add_ints([end]), g.add_ints([g.draw_axis(x.rank, axis)]), steps, shape=shape
    )


def add_selection(g, x=None, axis=None):
    """Adds a Slice or a Gather of part of an axis, such as the first or the last token."""
    x = x or g.choose_source((3, 2, 4, 1))
    axis = g.draw_index(x.rank) if axis is None else axis
    if g.draw_bool(40):
        return add_slice(
            g, x, axis, *g.choose([(0, 1), (-1, END), (0, END), (1, END), (0, -1), (0, 2), (0, END, 2), (-1, -END, -1)])
        )
    indices = np.array(g.choose([0, -1, [0], [-1, 0], [[0], [-1]], min(min(x.shape[axis]) - 1, 1)]))
    shape = [*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]]
    return g.add_op(
        "Gather",
        x,
        g.add_constant(indices, g.choose_mostly("int64", "int32")),
        shape=shape,
        axis=g.draw_axis(x.rank, axis),
    )


def add_concat(g, x=None, axis=None):
    x = x or g.choose_source((2, 3, 4, 1))
    axis = g.draw_index(x.rank) if axis is None else axis
    other = (
        x
        if g.draw_bool(30)
        else g.add_weights([g.draw_dim(5) if index == axis else size for index, size in enumerate(x.shape)])
    )
    shape = [
        size.map_sizes(int.__add__, other.shape[index]) if index == axis else size for index, size in enumerate(x.shape)
    ]
    return g.add_op("Concat", *[x, other][:: g.choose([1, -1])], shape=shape, axis=g.draw_axis(x.rank, axis))


def add_split(g, x=None, axis=None, sizes=None):
    x = x or g.choose_source((2, 3, 4, 1), static=[-1])
    axis = x.rank - 1 if axis is None else axis
    first = g.draw_index(x.shape[axis][0] + 1)
    sizes = sizes or [first, x.shape[axis][0] - first]
    shapes = [[*x.shape[:axis], size, *x.shape[axis + 1 :]] for size in sizes]
    inputs, attrs = ([x, g.add_ints(sizes)], {}) if g.opset >= 13 else ([x], {"split": sizes})
    return g.add_node("Split", inputs, shapes, [x.dtype] * len(sizes), axis=g.draw_axis(x.rank, axis), **attrs)


def add_expand(g, x=None, shape=None):
    x = x or g.choose_source()
    shape = g.draw_broadcast_shape(x.shape) if shape is None else shape
    return g.add_op(
        "Expand", x, add_computed_shape(g, [[size] for size in shape]), shape=broadcast_shapes(x.shape, shape)
    )


def add_range(g, size):
    """0, 1, ... size - 1."""
    return g.add_op("Range", g.add_ints(0), add_size(g, size), g.add_ints(1), shape=[size])


def add_size_arithmetic(g):
    x = g.choose_source((2, 3, 1))
    size = add_size(g, g.choose(x.shape))
    for _ in range(g.draw_index(4)):
        op = g.choose(["Add", "Sub", "Mul", "Div", "Mod", "Min", "Max"][: 7 if g.opset >= 13 else 5])
        other = (
            g.add_ints(g.choose([2, 1, 3, -2]))
            if op in ("Div", "Mod") or g.draw_bool(50)
            else add_size(g, g.choose(x.shape))
        )
        size = g.add_op(op, size, other)
    return g.add_binary("Mul", x, g.add_cast(size, x.dtype))


def add_computed_slice(g):
    """Slices a table to a value's length, as for position embeddings."""
    x = g.choose_source((2, 3))
    length = x.shape[-2]
    table = g.add_weights([g.choose([max(length) + 2, max(length)]), x.shape[-1]])
    end = add_unsqueeze(g, add_size(g, length), [0])
    return g.add_binary("Add", x, g.add_op("Slice", table, g.add_ints([0]), end, g.add_ints([0]), shape=x.shape[-2:]))


MOTIFS = [
    add_layout_chain,
    add_random_reshape,
    add_transpose,
    add_selection,
    add_selection,
    add_concat,
    add_split,
    add_expand,
    add_size_arithmetic,
    add_computed_slice,
]
