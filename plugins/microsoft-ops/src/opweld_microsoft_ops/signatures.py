"""The element types that each operator's inputs may have, and the attributes that cannot change a CPU result."""

from collections.abc import Collection

from opweld import Node

FLOAT = ("float32", "float16", "bfloat16", "float64")
_FLOAT8 = ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz")
_TYPE_GROUPS: dict[str, tuple[str, ...] | None] = {
    "any": None,
    "bool": ("bool",),
    "byte": ("int8", "uint8"),
    "cache": (*FLOAT, "int8", "uint8"),
    "float": FLOAT,
    "index": ("int32", "int64"),
    "int16": ("int16", "uint16"),
    "int32": ("int32",),
    "number": (*FLOAT, "int16", "int32", "int64"),
    "quantized": ("int4", "uint4", "int8", "uint8", "int16", "uint16", "int32"),
    "table": ("uint8", "int4", "uint4", "float4_e2m1fn", *_FLOAT8),
    "uint8": ("uint8",),
    "zero_point": (*FLOAT, "uint8"),
}

_QUANTIZED = "byte float byte "  # a tensor, its scale and its zero point
_REQUANTIZED = "float byte"
_EXPERT_LAYER = "uint8 float float "

# By operator names, the type group of each input.
_INPUTS = {
    "Affine Crop Gelu ImageScaler ParametricSoftplus QuickGelu Scale ScaledTanh": "float",
    "BiasGelu BranchwiseRMSNorm CDist FastGelu FusedMatMul GridSample HyperConnectionPreMix": "float " * 2,
    "ScaledSiLU SimplifiedLayerNormalization TransposeMatMul": "float " * 2,
    "FusedGemm GatedRMSNorm": "float " * 3,
    "CausalConvWithState FusedConv GatedAdd HyperConnectionPostMix LinearAttentionGate": "float " * 4,
    "SkipSimplifiedLayerNormalization": "float " * 4,
    "SkipLayerNormalization": "float " * 5,
    "EngramGate LinearAttention": "float " * 6,
    "MoE": "float " * 8,
    "Attention": "float float float index float float index",
    "MultiHeadAttention": "float float float float index float float float index index",
    "GroupQueryAttention": "float float float cache cache index index float float index " + "float " * 6 + "index",
    "QAttention": "byte byte float float float index byte byte float",
    "MRotaryEmbedding RotaryEmbedding": "float index float float",
    "GatedDeltaNet": "float float float index float float float float float index index",
    "EmbedLayerNormalization": "index index " + "float " * 5 + "index index",
    "QEmbedLayerNormalization": "index index " + "byte " * 5 + "index " + "float " * 5 + "byte " * 5,
    "GatherBlockQuantized": "table index float table",
    "MatMulBnb4": "float uint8 float",
    "MatMulNBits": "float uint8 float zero_point index float",
    "QMoE": "float float " + _EXPERT_LAYER * 3 + "uint8 uint8 uint8 float",
    "DequantizeLinear": "quantized float quantized",
    "QuantizeLinear": "float float quantized",
    "DynamicQuantizeLSTM": "float byte byte float index float float float float byte float byte",
    "DynamicQuantizeMatMul": "float byte float byte float",
    "MatMulInteger16": "int16 int16",
    "MatMulIntegerToFloat": "byte byte float float byte byte float",
    "NhwcMaxPool": "byte",
    "QGemm": _QUANTIZED * 2 + "int32 " + _REQUANTIZED,
    "QLinearAdd QLinearMul": _QUANTIZED * 2 + _REQUANTIZED,
    "QLinearAveragePool QLinearGlobalAveragePool": _QUANTIZED + _REQUANTIZED,
    "QLinearLeakyRelu QLinearSigmoid QLinearSoftmax": _QUANTIZED + _REQUANTIZED,
    "QLinearConcat": _REQUANTIZED,
    "QLinearConv": _QUANTIZED * 2 + _REQUANTIZED + " int32",
    "QLinearWhere": "bool " + _QUANTIZED * 2 + _REQUANTIZED,
    "CropAndResize": "float float index index",
    "DynamicSlice": "any index index index",
    "ExpandDims GatherND Trilu": "any index",
    "Pad": "any index any",
    "Range": "number number number",
    "UnfoldTensor Unique": "any",
}
_INPUTS_BY_OPERATOR = {name: groups.split() for names, groups in _INPUTS.items() for name in names.split()}

_IGNORED_ATTRIBUTES = {
    "EmbedLayerNormalization": ("mask_index_type",),  # only tells shape inference whether there is a second output
    "GatedDeltaNet": ("chunk_size",),  # a tuning hint
    "LinearAttention": ("chunk_size",),
    "MatMulBnb4": ("training_mode",),  # the backward pass recomputes the weights
    "MatMulNBits": ("accuracy_level",),  # a minimum, and dequantized weights exceed every level
    "MRotaryEmbedding": ("is_packed_batching",),  # only skips a check of the sequence length
    "RotaryEmbedding": ("is_packed_batching", "scale"),  # the tables hold the scale already
    "QMoE": ("fc3_expert_weight_bits",),  # a third layer is refused
}

# ONNX Runtime reads other values than 0 and 1 as false for some operators, and as true for others.
FLAGS = frozenset(
    """causal ceil_mode do_rotary interleaved mrope_layout normalize_routing_weights past_present_share_buffer
    qk_l2_norm rotary_interleaved sliding_window_cache unidirectional""".split()
)


def get_input_types(name: str, node: Node) -> list[tuple[str, ...] | None]:
    groups = _INPUTS_BY_OPERATOR[name]
    if name == "QLinearConcat":  # variadic
        groups = groups + _QUANTIZED.split() * (len(node.inputs) // 3)
    return [_TYPE_GROUPS[group] for group in groups]


def get_ignored_attributes(name: str, node: Node) -> Collection[str]:
    if name == "SimplifiedLayerNormalization":  # its schema allows unknown attributes, and the kernel reads none
        return node.attrs.keys()
    return _IGNORED_ATTRIBUTES.get(name, ())
