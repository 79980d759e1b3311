"""The values that attributes may have, where ONNX's schemas give them only in prose.

Engines read any other value in different ways, so it is refused.
"""

from collections.abc import Collection

_FLAGS = """align_corners allowzero antialias ceil_mode center_point_box count_include_pad detect_negative
    detect_positive exclude_outside exclusive fmod input_forget interleaved inverse is_causal keepdims largest layout
    new_axis noop_with_empty_axes onesided periodic reverse saturate select_last_index sorted storage_order
    time_axis batch_axis training_mode upper""".split()

# By attribute, or by operator and attribute.
_CHOICES: dict[str, Collection[int | str]] = {
    **dict.fromkeys(_FLAGS, (0, 1)),
    "approximate": ("none", "tanh"),
    "auto_pad": ("NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID", ""),
    "direction": ("forward", "reverse", "bidirectional"),
    "keep_aspect_ratio_policy": ("stretch", "not_larger", "not_smaller"),
    "nearest_mode": ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil"),
    "padding_mode": ("zeros", "border", "reflection"),
    "BitShift.direction": ("LEFT", "RIGHT"),
    "DepthToSpace.mode": ("DCR", "CRD"),
    "NegativeLogLikelihoodLoss.reduction": ("none", "sum", "mean"),
    "Pad.mode": ("constant", "reflect", "edge", "wrap"),
    "RoiAlign.mode": ("avg", "max"),
    "SoftmaxCrossEntropyLoss.reduction": ("none", "sum", "mean"),
}


def get_allowed_values(op: str, attribute: str) -> Collection[int | str] | None:
    return _CHOICES.get(f"{op}.{attribute}") or _CHOICES.get(attribute)
