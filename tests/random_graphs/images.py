"""Convolutions with their fusable neighbours, pooling, Resize and the blocks of vision models."""

from random_graphs import arithmetic, movement
from random_graphs.builder import ONE, multiply_dims, to_dim

CHANNELS = (3, 8, 16, 1, 4, 17, 32, 64)


def choose_image(g, ranks=(4, 4, 4, 3, 5)):
    def draw_shape(rank):
        max_size = {3: 33, 4: 17, 5: 5}[rank]
        return [
            g.draw_dim(2),
            g.choose(CHANNELS),
            *(g.draw_dim(max_size, min_size=g.choose_mostly(3, 1)) for _ in range(rank - 2)),
        ]

    x = g.choose_source(ranks, [1], draw_shape)
    if 0 in multiply_dims(x.shape[2:]):  # an empty image has no valid window
        x = g.add_input([*x.shape[:2], *(size.map_sizes(max, 1) for size in x.shape[2:])])
    return x


def draw_window(g, x, kernel=None, dilates=True):
    """Returns the attributes of a sliding window, and the output's spatial sizes."""
    spatial_rank = x.rank - 2
    kernel_size = kernel or g.choose([3, 1, 2, 5])
    kernel = [g.choose_mostly(kernel_size, 1, 3, percent=10 * (not kernel)) for _ in range(spatial_rank)]
    stride = g.choose([1, 1, 2])
    strides = [g.choose_mostly(stride, 1, 3) for _ in range(spatial_rank)]
    if g.draw_bool(12):
        attrs = {"kernel_shape": kernel, "strides": strides, "auto_pad": g.choose(["SAME_UPPER", "SAME_LOWER"])}
        return attrs, [size.map_sizes(lambda n, s=s: -(-n // s)) for size, s in zip(x.shape[2:], strides, strict=True)]
    dilations = [g.choose_mostly(1, 2, percent=10 * dilates) for _ in range(spatial_rank)]
    extents = [(k - 1) * d + 1 for k, d in zip(kernel, dilations, strict=True)]
    pads = [r // 2 for r in extents * 2]
    if all(min(size) >= r for size, r in zip(x.shape[2:], extents, strict=True)):
        padded = not g.draw_bool(25)
        pads = [g.choose_mostly(default * padded, 0, k - 1) for default, k in zip(pads, kernel * 2, strict=True)]
    sizes = [
        size.map_sizes(
            lambda n, axis=axis: max(
                (n + pads[axis] + pads[axis + spatial_rank] - extents[axis]) // strides[axis] + 1, 0
            )
        )
        for axis, size in enumerate(x.shape[2:])
    ]
    return {
        "kernel_shape": kernel,
        "strides": strides,
        "pads": pads,
        "dilations": dilations if dilates else None,
    }, sizes


def draw_conv_geometry(g, x, channels=None, kernel=None):
    """Returns the weights' shape, the attributes and the output's shape."""
    inputs = x.shape[1][0]
    group = 1 if channels else g.choose([1, 1, max(inputs, 1), 2 - inputs % 2])
    channels = channels or (
        g.choose(CHANNELS) if group == 1 else group * g.choose_mostly(1, 2, 8 if group == 2 else 1, percent=25)
    )
    attrs, sizes = draw_window(g, x, kernel)
    return [channels, inputs // group, *attrs["kernel_shape"]], attrs | {"group": group}, [x.shape[0], channels, *sizes]


def add_conv(g, x, channels=None, kernel=None):
    weights, attrs, shape = draw_conv_geometry(g, x, channels, kernel)
    w, bias = (
        g.add_weights(weights, g.make_initializer(weights[1] * weights[2] ** 2)),
        g.add_weights(weights[:1]) if g.draw_bool(60) else None,
    )
    return g.add_op("Conv", x, w, bias, shape=shape, **attrs)


def add_same_conv(g, x, channels, kernel_size=3, group=1):
    """Preserves the spatial size, so that the output can be added to `x`."""
    spatial_rank, inputs = x.rank - 2, x.shape[1][0] // group
    w = g.add_weights(
        [channels, inputs, *[kernel_size] * spatial_rank], g.make_initializer(inputs * kernel_size**spatial_rank)
    )
    shape = [x.shape[0], channels, *x.shape[2:]]
    return g.add_op(
        "Conv",
        x,
        w,
        g.choose_mostly(g.add_weights([channels]), None, percent=30),
        shape=shape,
        pads=[kernel_size // 2] * 2 * spatial_rank,
        group=group,
    )


def add_per_channel_op(g, x):
    channels = x.shape[1]
    if g.draw_bool(50):
        parameters = [g.add_weights([channels]) for _ in range(3)] + [g.add_weights([channels], g.draw_positive)]
        return g.add_op("BatchNormalization", x, *parameters, epsilon=g.choose_mostly(None, 0.1))
    shape = g.choose([[channels, *[ONE] * (x.rank - 2)], [ONE, channels, *[ONE] * (x.rank - 2)], [ONE]])
    op = g.choose(["Add", "Mul", "Sub", "Div", "PRelu"])
    return g.add_op(op, x, g.add_weights(shape, g.draw_positive if op == "Div" else None))


def add_pad(g, x):
    spatial_rank = x.rank - 2
    before, after = (
        [0, g.choose_mostly(0, 1, percent=5), *(g.choose([1, 0, 2, -g.draw_bool(20)]) for _ in range(spatial_rank))]
        for _ in range(2)
    )
    shape = [
        size.map_sizes(lambda n, padding=a + b: max(n + padding, 0))
        for size, a, b in zip(x.shape, before, after, strict=True)
    ]
    value = g.add_constant(g.choose_mostly(0, 1.5)) if g.draw_bool(30) else None
    mode = g.choose_mostly("constant", "edge", "reflect", percent=15 * (min(before + after) >= 0))
    return g.add_op("Pad", x, g.add_ints(before + after), value, shape=shape, mode=mode)


def add_epilogue(g, y):
    for _ in range(g.choose([0, 1, 1, 2, 3])):
        y = add_per_channel_op(g, y)
    return arithmetic.add_post_ops(g, y)


def add_conv_layer(g):
    x = choose_image(g)
    if g.draw_bool(30):
        x = g.choose([add_pad, add_per_channel_op])(g, x)
    return add_epilogue(g, add_conv(g, x))


def add_conv_transpose(g):
    x = choose_image(g, (4, 4, 3))
    spatial_rank, kernel_size, stride, channels = (
        x.rank - 2,
        g.choose([2, 3, 4, 1]),
        g.choose([2, 1, 3]),
        g.choose(CHANNELS),
    )
    group = g.choose_mostly(1, max(x.shape[1][0], 1))
    padding, output_padding = g.choose_mostly(0, (kernel_size - 1) // 2, percent=40), g.choose_mostly(0, stride - 1)
    channels = channels if group == 1 else 1
    sizes = [
        size.map_sizes(lambda n: max((n - 1) * stride + kernel_size - 2 * padding + output_padding, 0))
        for size in x.shape[2:]
    ]
    w, bias = (
        g.add_weights([x.shape[1], channels, *[kernel_size] * spatial_rank], g.make_initializer(x.shape[1][0])),
        g.add_weights([channels * group]),
    )
    attrs = {
        "strides": [stride] * spatial_rank,
        "pads": [padding] * 2 * spatial_rank,
        "output_padding": [output_padding] * spatial_rank,
        "group": group,
    }
    return add_epilogue(
        g,
        g.add_op(
            "ConvTranspose", x, w, g.choose_mostly(bias, None), shape=[x.shape[0], channels * group, *sizes], **attrs
        ),
    )


def add_residual_block(g):
    x = choose_image(g, (4,))
    channels = max(x.shape[1][0], 1)
    inner = arithmetic.add_activation(
        g, add_per_channel_op(g, add_same_conv(g, x, g.choose(CHANNELS), g.choose([3, 1])))
    )
    if g.draw_bool(40):
        inner = arithmetic.add_post_op(
            g, add_same_conv(g, inner, inner.shape[1][0], g.choose([3, 5]), inner.shape[1][0])
        )
    if inner.rank != 4 or not inner.shape[1].static:
        return inner
    y = add_same_conv(g, inner, channels, g.choose([3, 1]))
    return arithmetic.add_activation(
        g, g.add_binary("Add", y, add_same_conv(g, x, channels, 1) if g.draw_bool(30) else x)
    )


def add_global_pool(g, x):
    if g.draw_bool(30):
        return g.add_reduce("ReduceMean", x, list(range(2, x.rank)))
    return g.add_op(
        g.choose_mostly("GlobalAveragePool", "GlobalMaxPool"), x, shape=[*x.shape[:2], *[ONE] * (x.rank - 2)]
    )


def add_squeeze_and_excite(g):
    x = choose_image(g, (4,))
    x = add_conv(g, x) if g.draw_bool(50) else x
    squeezed = g.add_op("Relu", add_same_conv(g, add_global_pool(g, x), g.choose([4, 1, 17]), 1))
    y = g.add_binary(
        "Mul", x, g.add_op(g.choose(["HardSigmoid", "Sigmoid"]), add_same_conv(g, squeezed, max(x.shape[1][0], 1), 1))
    )
    y = g.add_binary("Add", y, x) if g.draw_bool(25) else y
    return add_conv(g, y, g.choose(CHANNELS), 1) if g.draw_bool(50) else y


def add_pool(g):
    x = choose_image(g)
    x = add_pad(g, x) if g.draw_bool(15) else add_conv(g, x) if g.draw_bool(40) else x
    if g.draw_bool(25):
        return movement.add_random_reshape(g, add_global_pool(g, x))
    is_max = g.draw_bool(50)
    attrs, sizes = draw_window(g, x, dilates=is_max)
    attrs |= {} if is_max else {"count_include_pad": g.draw_index(2)}
    y = g.add_op("MaxPool" if is_max else "AveragePool", x, shape=[*x.shape[:2], *sizes], **attrs)
    if g.draw_bool(20) and "pads" in attrs:  # its shape is not inferred here, so it must have no consumer
        g.add_op("MaxPool" if is_max else "AveragePool", x, ceil_mode=1, **attrs)
        g.outputs.append(g.tensors.pop())
        g.last = y
    return y


def add_resize(g):
    x = choose_image(g, (4,))
    x = add_conv(g, x) if g.draw_bool(40) else x
    factor = g.choose([2, 4, 1, 0.5, 1.5])
    shape = [*x.shape[:2], *(size.map_sizes(lambda n: int(n * factor)) for size in x.shape[2:])]
    mode = g.choose(["nearest", "linear"])
    attrs = {
        "mode": mode,
        "coordinate_transformation_mode": g.choose(["asymmetric", "half_pixel", "pytorch_half_pixel"]),
        "nearest_mode": g.choose(["floor", None]),
    }
    y = g.add_op(
        "Resize",
        x,
        g.add_constant([], "float32"),
        g.add_constant([1, 1, factor, factor], "float32"),
        shape=shape,
        **attrs,
    )
    y = (
        g.add_binary("Add", y, g.add_input(shape))
        if g.draw_bool(40)
        else movement.add_concat(g, y, 1)
        if g.draw_bool(50)
        else y
    )
    return add_conv(g, y) if y.shape[1].static and g.draw_bool(40) else y


def add_channel_norm(g):
    x = add_conv(g, choose_image(g))
    if g.draw_bool(50) and min(multiply_dims(x.shape[2:])) > 1:  # the oracle loses precision where the variance is 0
        return g.add_op("InstanceNormalization", x, g.add_weights(x.shape[1:2]), g.add_weights(x.shape[1:2]))
    channels_last = movement.add_transpose(g, x, [0, *range(2, x.rank), 1])
    return (
        arithmetic.add_norm(g, channels_last)
        if g.draw_bool(50)
        else movement.add_reshape(g, channels_last, [*channels_last.shape[:-1], to_dim(1), channels_last.shape[-1]])
    )


MOTIFS = [
    *[add_conv_layer] * 4,
    add_conv_transpose,
    add_residual_block,
    add_squeeze_and_excite,
    add_pool,
    add_pool,
    add_resize,
    add_channel_norm,
]
