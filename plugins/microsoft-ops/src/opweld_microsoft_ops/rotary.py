"""ONNX Runtime's rotary embeddings  ->  ONNX's RotaryEmbedding"""

import numpy as np

from opweld import Builder, Decline, Node, Value, dims, require
from opweld_microsoft_ops.group_query import apply_rotary
from opweld_microsoft_ops.mapping import declare_operator


def _get_rotary_attributes(node: Node) -> dict[str, int]:
    shape, attrs = node.input(0).known_shape(), node.attrs
    require(len(shape) in (3, 4), f"the input has rank {len(shape)}; expected 3 or 4")
    rotary_attrs = {
        name: attrs[name] for name in ("interleaved", "rotary_embedding_dim", "num_heads") if attrs.get(name)
    }
    if len(shape) == 3 and "num_heads" not in rotary_attrs:
        head_count = dims.divide_exactly(shape[2], 2 * node.input(2).known_shape()[-1])
        if not isinstance(head_count, int):
            raise Decline(f"num_heads is missing, and cannot be inferred from the hidden size {shape[2]}")
        rotary_attrs["num_heads"] = head_count
    return rotary_attrs


def _import_rotary_embedding(op: Builder, node: Node) -> Value:
    (x, positions, cos, sin), rotary_attrs = map(node.input, range(4)), _get_rotary_attributes(node)
    if positions.rank in (0, 1):  # the first token's position
        positions = op.Add(op.Reshape(positions, [1, 1]), op.Range(0, op.Gather(op.Shape(x), -2), 1))
    return apply_rotary(op, x, cos, sin, positions, **rotary_attrs)


def _import_multimodal_embedding(op: Builder, node: Node) -> Value:
    """Positions are (temporal, height, width). `mrope_section` assigns each rotary pair to one of the three."""
    (x, positions, cos, sin), sections = map(node.input, range(4)), node.attrs.get("mrope_section", ())
    is_valid = len(sections) == 3 and min(sections) >= 0 and cos.rank == 2 and sum(sections) == cos.known_shape()[1]
    require(is_valid, f"mrope_section is {sections}; expected 3 sizes that sum to the width of cos_cache {cos.shape}")
    pairs, sources = np.arange(sum(sections)), np.repeat(np.arange(3), sections)
    if node.attrs.get("mrope_layout"):
        sources = np.where(pairs // 3 < np.take(sections, pairs % 3), pairs % 3, 0)
    pair_positions = op.Gather(op.Transpose(positions, perm=[1, 2, 0]), sources, axis=2)
    offsets = op.Add(op.Mul(pair_positions, len(pairs)), pairs)
    cos, sin = (op.Gather(op.Reshape(table, [-1]), offsets) for table in (cos, sin))
    if (scale := node.attrs.get("scale", 1.0)) != 1:
        cos, sin = op.Mul(cos, scale), op.Mul(sin, scale)
    return apply_rotary(op, x, cos, sin, None, **_get_rotary_attributes(node))


OPERATORS = [
    declare_operator("MRotaryEmbedding", _import_multimodal_embedding),
    declare_operator("RotaryEmbedding", _import_rotary_embedding),
]
