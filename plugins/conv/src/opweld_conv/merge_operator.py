"""MergeMaps(*values) = post_ops(join(its sources) * scale + shift), where a source is an optionally resized feature map

`join` is "sum", "concat" along the channels, or "zip", which interleaves the channels of two feature maps.
"""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from opweld import Array, Builder, Context, Decline, Node, Operator, Priority, Recipe, Value, kernel, post_ops, require
from opweld_conv.operator import SLICE_END, get_bias, has_single_consumer
from opweld_native import merges

SPATIAL_AXES = [2, 3]


class Source(NamedTuple):
    map: Value
    target: Value | None = None  # the scales or sizes of the spatial axes
    resize: Mapping[str, Any] = {}
    # The geometry of a Conv whose partial sums `map` holds, as one group of channels per kernel position.
    window: Mapping[str, Any] = {}

    @property
    def channels(self) -> int:
        return get_channel_count(self.map) // math.prod(self.window.get("kernel_shape", ()))


def get_channel_count(x: Value) -> int:
    shape = x.known_shape()
    require(
        x.dtype == "float32" and len(shape) == 4,
        f"expected a float32 tensor of rank 4; got {x.dtype} of rank {len(shape)}",
    )
    if not isinstance(shape[1], int) or shape[1] == 0:
        raise Decline(f"expected a static, positive channel count; got {shape[1]}")
    return shape[1]


def make_resized_source(context: Context, value: Value) -> Source:
    """The Resize that produces `value`, as a source. Declines unless it changes only the height and width."""
    node = value.made_by("Resize")
    assert node
    x, attrs, scales, sizes = node.input("X"), node.attrs, node.optional("scales"), node.optional("sizes")
    get_channel_count(x)
    require(has_single_consumer(value), "the output of Resize has another consumer")
    is_cropping = attrs["coordinate_transformation_mode"] == "tf_crop_and_resize"
    is_supported = not is_cropping and not attrs["antialias"] and attrs["keep_aspect_ratio_policy"] == "stretch"
    require(is_supported, "the Resize must not use tf_crop_and_resize, antialias or keep_aspect_ratio_policy")
    context.require_ours(node, up_to=Priority.SPECIALIZED)
    axes = [axis % 4 for axis in attrs.get("axes") or range(4)]
    require(axes in (SPATIAL_AXES, [0, 1, *SPATIAL_AXES]), f"expected Resize axes [2, 3] or [0, 1, 2, 3]; got {axes}")
    require(
        bool(scales and scales.shape != (0,)) != bool(sizes), "the Resize must have exactly one of scales and sizes"
    )
    if sizes:
        target, preserves_leading_dims = sizes, (value.shape or ())[:2] == x.known_shape()[:2]
    else:
        assert scales
        target, preserves_leading_dims = (
            scales,
            set(scales.known_constant("the Resize's scales input").flat[:-2]) <= {1},
        )
    require(
        preserves_leading_dims and target.shape == (len(axes),),
        f"the Resize may change the batch or channel dimension: {x.shape} to {value.shape}",
    )
    if target.constant is not None:
        target = Value.of(target.constant[-2:])
    elif len(axes) > 2:
        target = context.op.Slice(target, [2], [4])
    return Source(x, target, attrs | {"axes": SPATIAL_AXES})


def get_explicit_window(conv: Node, kernel_shape: list[int]) -> dict[str, Any]:
    """The geometry of a 2D convolution, with `auto_pad` resolved. Declines unless it equals a sum of shifted maps."""
    attrs = conv.attrs
    group, strides = attrs.get("group", 1), attrs.get("strides", ())
    require(group == 1 and set(strides) <= {1}, f"expected group and strides of 1; got {group} and {strides}")
    # The padding is no longer multiplied by the weights, so 0 * inf would not give NaN.
    require(np.isfinite(conv.input("W").known_constant()).all(), "the weights are not finite")
    dilations, padding = attrs.get("dilations") or [1, 1], attrs.get("auto_pad", "NOTSET")
    require(len(dilations) == 2 and min(dilations) > 0, f"expected 2 positive dilations; got {dilations}")
    spans = [(size - 1) * dilation for size, dilation in zip(kernel_shape, dilations, strict=True)]
    total_pads = spans if padding.startswith("SAME") else [0, 0]
    begin_pads = [(total + (padding == "SAME_LOWER")) // 2 for total in total_pads]
    auto_pads = [*begin_pads, *(total - first for total, first in zip(total_pads, begin_pads, strict=True))]
    pads = (padding == "NOTSET" and attrs.get("pads")) or auto_pads
    require(len(pads) == 4 and min(pads) >= 0, f"expected 4 non-negative pads; got {pads}")
    # With larger pads the convolution accepts an empty image, which a pointwise convolution rejects.
    require(
        all(sum(pads[axis::2]) <= spans[axis] for axis in (0, 1)),
        f"expected total padding of at most {spans} per axis; got pads {pads}",
    )
    return {"kernel_shape": kernel_shape, "pads": pads, "dilations": dilations}


def make_bias_affine(conv: Node, filter_count: int) -> tuple[Array, Array] | None:
    """A convolution's bias as the `affine` attribute of MergeMaps."""
    bias = get_bias(conv, filter_count)
    return None if bias is None else (np.ones_like(bias), bias)


def build_merge(
    op: Builder, sources: Sequence[Source], join: str, operands: Sequence[Value] = (), **attrs: Any
) -> Value:
    """The attribute `main` is the index of the source that a chain may stream row by row."""
    inputs = [value for source in sources for value in (source.map, source.target) if value]
    source_attrs = tuple((source.resize, source.window) for source in sources)
    return op.MergeMaps(*inputs, *operands, sources=source_attrs, join=join, **attrs)


def get_sources(node: Node) -> list[Source]:
    values = iter(node.operands)
    return [
        Source(next(values), next(values) if settings[0] else None, *settings) for settings in node.attrs["sources"]
    ]


def _build_shifted_sum(op: Builder, x: Value, source: Source) -> Value:
    kernel_shape, pads, dilations = (source.window[name] for name in ("kernel_shape", "pads", "dilations"))
    padded, terms = op.Pad(x, [0, 0, *pads[:2], 0, 0, *pads[2:]]), []
    for group, position in enumerate(itertools.product(*map(range, kernel_shape))):
        starts = [index * dilation for index, dilation in zip(position, dilations, strict=True)]
        ends = [
            (index + 1 - size) * dilation or SLICE_END
            for index, size, dilation in zip(position, kernel_shape, dilations, strict=True)
        ]
        first = group * source.channels
        terms.append(op.Slice(padded, [first, *starts], [first + source.channels, *ends], [1, *SPATIAL_AXES]))
    return op.Sum(*terms)


def _decompose_source(op: Builder, source: Source) -> Value:
    if source.target is None:
        return source.map
    input_name = "scales" if source.target.dtype == "float32" else "sizes"
    resized = op.Resize(source.map, **{input_name: source.target}, **source.resize)
    return _build_shifted_sum(op, resized, source) if source.window else resized


def _build_definition(op: Builder, node: Node) -> Value:
    parts, join = [_decompose_source(op, source) for source in get_sources(node)], node.attrs["join"]
    result = functools.reduce(op.Add, parts) if join == "sum" else op.Concat(*parts, axis=1)
    if join == "zip":
        result = op.Gather(result, np.arange(2 * get_channel_count(parts[0])).reshape(2, -1).T.ravel(), axis=1)
    if "affine" in node.attrs:
        scale, shift = (vector.reshape(-1, 1, 1) for vector in node.attrs["affine"])
        result = op.Add(op.Mul(result, scale), shift)
    return post_ops.spell_out(op, result, node)


MERGE_MAPS = Operator(
    "MergeMaps",
    _build_definition,
    inputs=["*values"],
    attributes=["sources", "join", "main?", "broadcasts?", "affine?", "post_ops?"],
)


@kernel("MergeMaps", dtypes=["float32"], priority=Priority.PACKED)
def merge_maps(node: Node) -> Recipe:
    attrs, map_sources, first = node.attrs, [], 0
    for source in get_sources(node):
        settings = {**source.resize, **source.window}
        map_sources.append(merges.MapSource(source.map, first, source.channels, source.target, settings))
        first += 0 if attrs["join"] == "sum" else source.channels
    map_sources.insert(0, map_sources.pop(attrs.get("main", 0)))
    return merges.merge_maps(
        map_sources,
        zips=attrs["join"] == "zip",
        broadcasts=bool(attrs.get("broadcasts")),
        affine=attrs.get("affine"),
        post_ops=attrs.get("post_ops", ()),
        operands=post_ops.operands(node),
    )
