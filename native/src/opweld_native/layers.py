"""Recipes for the layers of convolutional networks, on opweld's own channels-last kernels.

Their weights must be constant, and are packed once. `attrs` are those of ONNX's Conv, and may hold `post_ops`, whose
second operands are the `operands`.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from opweld import PostOp, Recipe, Value, require
from opweld_native.packed import Layer, constants_of
from opweld_native.recipes import require_float32
from opweld_native.windows import window_of

Attributes = Mapping[str, Any]


def _make_convolution_recipe(
    family: str, x: Value, layer: Layer, attrs: Attributes, operands: Sequence[Value], **settings: Any
) -> Recipe:
    require_float32(x, *operands)
    constants = constants_of(*layer)
    require(layer[0].known_constant().size, f"the weights are empty: their shape is {layer[0].shape}")
    window = window_of(attrs)
    return Recipe(family, window | constants | settings | {"post_ops": attrs.get("post_ops")}, [x, *operands], window)


def direct_convolution(
    x: Value, layer: Layer, attrs: Attributes, operands: Sequence[Value] = (), *, paired: bool = False
) -> Recipe:
    """A convolution in one or two dimensions, as an indirect GEMM. `paired` selects the paired GEMM.

    If `attrs` has `precision="int16"`, the operands are quantized to 16-bit integers.
    """
    methods = {"paired": paired or None, "int16": attrs.get("precision") == "int16" or None}
    return _make_convolution_recipe("direct_convolution", x, layer, attrs, operands, **methods)


def depthwise_convolution(x: Value, layer: Layer, attrs: Attributes, operands: Sequence[Value] = ()) -> Recipe:
    """A convolution with one filter per channel."""
    return _make_convolution_recipe("depthwise_convolution", x, layer, attrs, operands)


def winograd_convolution(
    x: Value, layer: Layer, attrs: Attributes, operands: Sequence[Value] = (), *, tile: int, large_from: int
) -> Recipe:
    """A 3x3 convolution of stride 1. Its weights are transformed for tiles of 2x2 or 4x4 outputs.

    A request uses 4x4 tiles if it has at least `large_from` of them.
    """
    return _make_convolution_recipe("winograd_convolution", x, layer, attrs, operands, tile=tile, large_from=large_from)


def bfloat_convolution(x: Value, layer: Layer, attrs: Attributes, operands: Sequence[Value] = ()) -> Recipe:
    """A convolution with x and the weights rounded to bfloat16. It needs a CPU that has a `bfloat16_unit`."""
    return _make_convolution_recipe("bfloat_convolution", x, layer, attrs, operands)


def squeeze_excite(
    x: Value, squeeze: Layer, excite: Layer, squeeze_post_ops: Sequence[PostOp], excite_post_ops: Sequence[PostOp]
) -> Recipe:
    """x times a gate, which two pointwise convolutions compute from the means of its channels."""
    require_float32(x)
    attrs: dict[str, Any] = {"squeeze_post_ops": squeeze_post_ops, "excite_post_ops": excite_post_ops}
    for name, layer in (("squeeze", squeeze), ("excite", excite)):
        attrs |= {f"{name}_{key}": array for key, array in constants_of(*layer).items()}
        require(layer[0].known_constant().size, f"the {name} weights are empty: their shape is {layer[0].shape}")
    return Recipe("squeeze_excite", attrs, [x])


def chain(layers: Sequence[Recipe], operands: Sequence[Sequence[int]]) -> Recipe:
    """A sequence of direct, depthwise, squeeze-excite and merge layers, whose intermediate rows stay in cache.

    The first reads the node's first input. A layer's `operands` index the node's inputs, then the layers' results.
    """
    return Recipe("layer_chain", {"layers": layers, "operands": operands})
