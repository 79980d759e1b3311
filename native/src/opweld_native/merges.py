"""Recipes that merge feature maps."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from opweld import Array, PostOp, Recipe, Value
from opweld_native.recipes import require_float32


class MapSource(NamedTuple):
    """A float32 [batch, channels, height, width] tensor for `channels` result channels, starting at index `first`.

    With a `target` it is resized first. That holds the scales or sizes of its two spatial axes, and `attrs` those of
    ONNX's Resize, without cropping or antialiasing. `attrs` may also hold the window of a Conv, up to 16 rows high.
    The map then has `channels` for each tap of the window, and each group is shifted by its tap's offset.
    """

    map: Value
    first: int
    channels: int
    target: Value | None
    attrs: Mapping[str, Any]


def merge_maps(
    sources: Sequence[MapSource],
    *,
    zips: bool = False,
    broadcasts: bool = False,
    affine: tuple[Array, Array] | None = None,
    post_ops: Sequence[PostOp] = (),
    operands: Sequence[Value] = (),
) -> Recipe:
    """The sources, resized and merged in one pass into a channels-last tensor.

    In a chain, the first is the previous layer's result.
    Sources that go to the same channels are added, and all but one of those must be resized. With `broadcasts`, a
    height or width of 1 is broadcast. With `zips`, two unresized sources' channels are interleaved. `affine` is a scale
    and a shift per channel, which come before the post-ops.
    """
    require_float32(*(source.map for source in sources), *operands)
    source_attrs = [[("first", first), ("channels", count), *attrs.items()] for _, first, count, _, attrs in sources]
    scale, shift = affine or (None, None)
    attrs = {"sources": source_attrs, "zips": zips, "broadcasts": broadcasts, "scale": scale, "shift": shift}
    inputs = [value for source in sources for value in (source.map, source.target) if value]
    return Recipe("merge_maps", attrs | {"post_ops": post_ops}, [*inputs, *operands])


def append_channels(maps: Sequence[Value], capacity: int, *, extends_input: bool) -> Recipe:
    """The concatenated channels of `maps`, as a slice of a channels-last buffer with `capacity` channels.

    `extends_input` states that the first map is the result of this recipe with an equal `capacity`. Its buffer is then
    reused, unless a later step still reads it.
    """
    return Recipe("append_channels", {"capacity": capacity, "extends_input": extends_input}, maps)
