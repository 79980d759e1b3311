"""Feature pyramids, consecutive convolutions with no activation, and conversions between images and tokens."""

from random_graphs import arithmetic, movement
from random_graphs.builder import multiply_dims, to_dim
from random_graphs.images import add_epilogue, add_per_channel_op, add_same_conv

WIDTHS = (16, 8, 17, 24, 33, 3)


def add_small_image(g, static=False):
    spatial_dims = [g.draw_dim(5, min_size=g.choose_mostly(2, 1), static=static).map_sizes(max, 1) for _ in range(2)]
    return g.add_input([g.draw_dim(2), g.choose(WIDTHS), *spatial_dims])


def add_upsample(g, x, factor):
    shape = [*x.shape[:2], *(size.map_sizes(lambda n: n * factor) for size in x.shape[2:])]
    attrs = {
        "mode": g.choose(["nearest", "linear"]),
        "coordinate_transformation_mode": g.choose(["asymmetric", "half_pixel"]),
        "nearest_mode": g.choose(["floor", None]),
    }
    scales = g.add_constant([1, 1, factor, factor], "float32")
    return g.add_op("Resize", x, g.add_constant([], "float32"), scales, shape=shape, **attrs)


def concat_channels(g, parts):
    channels = to_dim(sum(part.shape[1][0] for part in parts))
    return g.add_op("Concat", *parts, axis=g.draw_axis(4, 1), shape=[parts[0].shape[0], channels, *parts[0].shape[2:]])


def add_conv(g, x, channels=None, side=None):
    return add_same_conv(g, x, channels or g.choose(WIDTHS), side or g.choose([1, 3, 1, 3, 5]))


def add_feature_map(g, like, factor, channels=None):
    """Adds a feature map with `factor` times the height and width of `like`."""
    spatial_dims = [size.map_sizes(lambda n: n * factor) for size in like.shape[2:]]
    x = g.add_input([like.shape[0], channels or g.choose(WIDTHS), *spatial_dims])
    return add_conv(g, x, channels, 1) if g.draw_bool(60) else x


def add_decoder(g):
    top, factor = add_small_image(g), g.choose([2, 4])
    parts = [add_upsample(g, top, factor)]
    parts += [add_upsample(g, add_feature_map(g, top, 2), 2)] if factor == 4 and g.draw_bool(60) else []
    parts += [add_feature_map(g, top, factor) for _ in range(g.choose([1, 0, 2]))]
    x = concat_channels(g, [parts[index] for index in g.draw_permutation(len(parts))]) if len(parts) > 1 else parts[0]
    y = add_epilogue(g, add_conv(g, x)) if g.draw_bool(85) else x
    return add_conv(g, y, side=1) if y.rank == 4 and y.shape[1].static and g.draw_bool(40) else y


def add_pyramid(g):
    y = top = add_small_image(g)
    channels = top.shape[1][0]
    for factor in [2, 4][: g.choose([1, 2])]:
        y = g.add_binary("Add", add_feature_map(g, top, factor, channels), add_upsample(g, y, 2))
    return add_conv(g, arithmetic.add_activation(g, y)) if g.draw_bool(50) else arithmetic.add_post_ops(g, y)


def add_dense_block(g):
    x = add_small_image(g)
    has_activation = g.choose([False, True])
    for _ in range(g.choose([2, 3])):
        x = concat_channels(g, [x, add_conv(g, g.add_op("Relu", add_per_channel_op(g, x)) if has_activation else x)])
    return x


def add_channel_shuffle(g):
    x = add_small_image(g)
    batch, half, *spatial_dims = x.shape
    concatenated = concat_channels(g, [x, add_conv(g, x, half[0])])
    shuffled = movement.add_transpose(
        g, movement.add_reshape(g, concatenated, [batch, 2, half, *spatial_dims]), [0, 2, 1, 3, 4]
    )
    return add_conv(g, movement.add_reshape(g, shuffled, concatenated.shape))


def add_consecutive_convs(g):
    return add_epilogue(g, add_conv(g, add_conv(g, add_small_image(g), g.choose([64, 33])), g.choose([3, 16]), 1))


def add_output_conv(g):
    return add_epilogue(g, add_conv(g, add_conv(g, add_small_image(g), 40, 1), g.choose([3, 1, 4]), g.choose([3, 5])))


def add_group_norm(g):
    x, groups = add_conv(g, add_small_image(g), 24), g.choose([4, 3])
    grouped = movement.add_reshape(g, x, [x.shape[0], groups, multiply_dims([to_dim(24 // groups), *x.shape[2:]])])
    y = g.add_op("InstanceNormalization", grouped, g.add_weights([groups]), g.add_weights([groups]))
    return movement.add_reshape(g, y, x.shape)


def add_pixel_shuffle(g):
    x = add_conv(g, add_small_image(g), 20)
    x = g.add_op("Relu", x) if g.draw_bool(50) else x
    shape = [x.shape[0], 5, *(size.map_sizes(lambda n: 2 * n) for size in x.shape[2:])]
    return g.add_op("DepthToSpace", x, shape=shape, blocksize=2, mode=g.choose_mostly("CRD", "DCR"))


def add_patch_unfold(g):
    batch, width = g.draw_dim(2), g.draw_dim(4).map_sizes(max, 1)
    x = add_conv(g, g.add_input([batch, 3, 4, width.map_sizes(lambda n: 2 * n)]))
    rows = multiply_dims([batch, x.shape[1], to_dim(2)])
    pairs = movement.add_transpose(g, movement.add_reshape(g, x, [rows, 2, width, 2]), [0, 2, 1, 3])
    return movement.add_transpose(
        g, movement.add_reshape(g, pairs, [*x.shape[:2], multiply_dims([to_dim(2), width]), 4]), [0, 3, 2, 1]
    )


def add_dense(g, x, columns):
    w = g.add_weights([x.shape[2], columns], g.make_initializer(x.shape[2][0]))
    y = g.add_op("MatMul", x, w, shape=[*x.shape[:2], columns])
    return g.add_binary("Add", y, g.add_weights([columns])) if g.draw_bool(70) else y


def flatten_to_tokens(g, x):
    return movement.add_transpose(g, movement.add_reshape(g, x, [*x.shape[:2], multiply_dims(x.shape[2:])]), [0, 2, 1])


def add_token_mixer(g):
    x, width = add_small_image(g), g.choose([32, 17])
    tokens = flatten_to_tokens(g, x)
    flat = movement.add_transpose(g, add_dense(g, tokens, width), [0, 2, 1])
    y = movement.add_reshape(g, flat, [x.shape[0], width, *x.shape[2:]])
    y = add_same_conv(g, y, width, 3, width) if g.draw_bool(70) else add_conv(g, y, side=1)
    return g.add_binary(
        "Add", add_dense(g, arithmetic.add_activation(g, flatten_to_tokens(g, y)), x.shape[1][0]), tokens
    )


def add_shifted_windows(g):
    batch, channels, side = g.draw_dim(2), g.choose([16, 24, 3]), g.choose([2, 3])
    y = g.add_input([batch, 2 * side, 3 * side, channels])
    for axis in [1, 2, 0][: g.choose([2, 1, 3 if batch == to_dim(2) else 2])]:
        parts = movement.add_slice(g, y, axis, 1, 99), movement.add_slice(g, y, axis, 0, 1)
        y = g.add_op("Concat", *parts, axis=axis, shape=y.shape)
    y = movement.add_transpose(g, movement.add_reshape(g, y, [batch, 2, side, 3, side, channels]), [0, 1, 3, 2, 4, 5])
    return movement.add_reshape(g, y, [batch.map_sizes(lambda n: 6 * n), side * side, channels])


MOTIFS = [
    *[add_decoder] * 3,
    add_pyramid,
    add_dense_block,
    add_channel_shuffle,
    add_consecutive_convs,
    add_output_conv,
    add_group_norm,
    add_pixel_shuffle,
    add_patch_unfold,
    add_token_mixer,
    add_shifted_windows,
]
