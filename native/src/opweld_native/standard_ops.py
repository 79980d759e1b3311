"""Recipes for ONNX's own operators, from the node alone."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opweld import REDUCTIONS, Kernel, Node, Priority, Recipe, Value, require

_OPERATORS_BY_FAMILY = {
    "arg_extreme": "ArgMax ArgMin",
    "batch_norm": "BatchNormalization",
    "block_shuffle": "DepthToSpace SpaceToDepth",
    "cast": "Cast CastLike",
    "compress": "Compress",
    "concat": "Concat",
    "constant_of_shape": "ConstantOfShape",
    "cumulative_sum": "CumSum",
    "dequantize": "DequantizeLinear",
    "dynamic_quantize": "DynamicQuantizeLinear",
    "expand": "Expand",
    "gather": "Gather",
    "gather_elements": "GatherElements",
    "gather_nd": "GatherND",
    "global_average_pool": "GlobalAveragePool",
    "grid_sample": "GridSample",
    "group_norm": "GroupNormalization InstanceNormalization",
    "if": "If",
    "im2col_convolution": "Conv",
    "integer_matmul": "MatMulInteger",
    "linear_attention": "LinearAttention",
    "lp_normalization": "LpNormalization",
    "max_unpool": "MaxUnpool",
    "multinomial": "Multinomial",
    "non_max_suppression": "NonMaxSuppression",
    "non_zero": "NonZero",
    "normalization": "LayerNormalization RMSNormalization",
    "one_hot": "OneHot",
    "overlap_add": "Col2Im",
    "pad": "Pad",
    "pool": "AveragePool MaxPool",
    "quantize": "QuantizeLinear",
    "random": "RandomNormal RandomNormalLike RandomUniform RandomUniformLike",
    "range": "Range",
    "reduce": " ".join(REDUCTIONS),
    "reshape": "Flatten Reshape Squeeze Unsqueeze",
    "resize": "Resize",
    "roi_align": "RoiAlign",
    "scalar_op": """Abs Add And BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Clip Div Equal Greater GreaterOrEqual IsInf
        IsNaN Less LessOrEqual Max Min Mod Mul Neg Not Or Pow Sign Sub Xor""",
    "scatter_elements": "ScatterElements",
    "scatter_nd": "ScatterND",
    "sequence": """ConcatFromSequence SequenceAt SequenceConstruct SequenceEmpty SequenceErase SequenceInsert
        SequenceLength SplitToSequence""",
    "shape": "Shape",
    "size": "Size",
    "slice": "Slice",
    "softmax": "LogSoftmax Softmax",
    "split": "Split",
    "tile": "Tile",
    "top_k": "TopK",
    "transpose": "Transpose",
    "trilu": "Trilu",
    "unique": "Unique",
    "where": "Where",
}
_FAMILY_BY_OPERATOR = {op: family for family, ops in _OPERATORS_BY_FAMILY.items() for op in ops.split()}

# The settings of a kernel family that are not attributes of the node.
_SETTINGS: dict[str, Callable[[Node], dict[str, Any]]] = {
    "cast": lambda node: {"to": str(node.output.dtype)},
    "multinomial": lambda node: {"to": str(node.output.dtype)},
    "normalization": lambda node: {"centers": node.op == "LayerNormalization"},
    "pool": lambda node: {"indexes": node.is_output_used(1)},
    "quantize": lambda node: {"to": str(node.output.dtype)},
}


def standard(node: Node) -> Recipe:
    """The unfused kernel for one of ONNX's operators. The caller checks the element types; see `standard-ops`."""
    require(node.op in _FAMILY_BY_OPERATOR, f"no native kernel computes {node.op}")
    family = _FAMILY_BY_OPERATOR[node.op]
    attrs = {"op": node.op, **node.attrs}
    settings = _SETTINGS[family](node) if family in _SETTINGS else {}
    return Recipe(family, attrs | settings, node.inputs[:1] if node.op == "CastLike" else None, may_ignore=attrs)


def standard_kernel(ops: Sequence[str], dtypes: Sequence[str], priority: int = Priority.DEFAULT) -> Kernel:
    """A kernel that runs `standard` for every node of `ops` whose element type is in `dtypes`."""
    return Kernel(_FAMILY_BY_OPERATOR[ops[0]], tuple(ops), standard, tuple(dtypes), priority)


def global_max_pool(x: Value) -> Recipe:
    """The maximum of each channel of a float32 [batch, channels, spatial...] tensor."""
    axes = Value.of(np.arange(2, len(x.known_shape()), dtype=np.int64))
    return Recipe("reduce", {"op": "ReduceMax", "noop_with_empty_axes": 1}, [x, axes])


def dimensions(items: Sequence[Sequence[Sequence[int]]], scalar: bool = False) -> Recipe:
    """An int64 vector, or a scalar, of sums of products of the sizes of the node's inputs.

    Each item is a sum of terms. A term is a coefficient, followed by the input and the axis of each factor.
    """
    return Recipe("dimensions", {"items": items, "scalar": scalar})
