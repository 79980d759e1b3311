"""Recipes for weights of 2, 4 or 8 bits that are quantized in blocks, and are never dequantized as a whole."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from opweld import Array, PostOp, Recipe, Value, require
from opweld_native.recipes import require_float32


class Blocks(NamedTuple):
    """A `[depth, columns]` matrix of `(number - zero) * scale`, stored column by column.

    `numbers` is uint8 `[columns, bytes]`, padded to whole blocks, with the lower index in a byte's low bits.
    `scales` and `zeros` are `[columns, blocks]`. Without `zeros`, the zero point is the middle of the range. With
    `int8_rows`, a matmul may quantize its activations to int8, block by block.
    """

    numbers: Array
    scales: Array
    zeros: Array | None
    depth: int
    bits: int
    block_size: int
    int8_rows: bool = False


Layer = tuple[Blocks, Value | None]  # with a constant bias


def require_format(bits: int, block_size: int) -> None:
    """Declines unless the kernels support these sizes."""
    require(bits in (2, 4, 8), f"bits is {bits}; expected 2, 4 or 8")
    multiple = max(8, 32 // bits)
    require(
        block_size > 0 and block_size % multiple == 0,
        f"block_size is {block_size}; expected a positive multiple of {multiple}",
    )


def table(layers: Sequence[Layer], ids: Value | None = None, *, gated: bool = False) -> Recipe:
    """The columns at the indices `ids`, each as a row of float32. Without `ids`, the whole matrix.

    The layers are concatenated by column. A table and an `fc` of the same layers share their weights.
    """
    first = layers[0][0]
    require_format(first.bits, first.block_size)
    formats = {
        (blocks.depth, blocks.bits, blocks.block_size, blocks.int8_rows, blocks.zeros is None) for blocks, _ in layers
    }
    require(len(formats) == 1, f"the layers must share one quantization format; got {formats}")
    require_float32(*(bias for _, bias in layers))
    biases = [b.known_constant("the bias") if b else np.zeros(len(blocks.numbers), np.float32) for blocks, b in layers]
    attrs = {
        "parts": [[x for x in (blocks.numbers, blocks.scales, blocks.zeros) if x is not None] for blocks, _ in layers],
        "bias": (biases[0] if len(biases) == 1 else np.concatenate(biases)) if any(b for _, b in layers) else None,
        "groups": 2 if gated else 1,
    }
    settings = {name: getattr(first, name) for name in ("depth", "bits", "block_size", "int8_rows")}
    return Recipe("block_table", attrs | settings, [ids] if ids else [])


def fc(
    x: Value,
    layers: Sequence[Layer],
    *,
    row_axes: int,
    gate: Sequence[PostOp] | None = None,
    post_ops: Sequence[PostOp] = (),
    operands: Sequence[Value] = (),
) -> Recipe:
    """As `opweld_native.packed.fc`, for block-quantized weights."""
    require_float32(x, *operands)
    attrs = {"table": table(layers, gated=gate is not None), "widths": [len(blocks.numbers) for blocks, _ in layers]}
    return Recipe("block_fc", attrs | {"row_axes": row_axes, "gate": gate, "post_ops": post_ops}, [x, *operands])
