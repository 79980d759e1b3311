"""DequantizeLinear(QuantizeLinear(x)) in 16 bits  ->  x, if x comes from an equal DequantizeLinear"""

from opweld import Builder, Node, Value
from opweld_decompose.formulas import make_rule

INT16_TYPES = ("int16", "uint16")
MOVEMENT_OPS = ("Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Slice", "Split", "Gather", "Expand")


def _read_parameters(node: Node) -> tuple[float, float] | None:
    """The constant per-tensor scale and zero point, if no float32 result can overflow or be subnormal."""
    scale, zero = node.input(1).scalar, node.optional(2)
    offset = zero.scalar if zero else 0.0
    is_float32 = node.input(1).dtype == "float32" and node.attrs.get("precision", 0) in (0, 1)
    return (scale, offset) if is_float32 and scale and 1e-30 < scale < 1e30 and offset is not None else None


def _remove_repeated_pair(op: Builder, node: Node, x: Value) -> Value | None:
    """A pair is the identity on the output of an equal DequantizeLinear, also after data movement."""
    if not x.producer or x.producer.op != "QuantizeLinear" or not (parameters := _read_parameters(node)):
        return None
    unquantized = x.producer.input(0)
    source = unquantized.producer
    while source and source.op in MOVEMENT_OPS:
        source = source.input(0).producer
    if not source or source.op != "DequantizeLinear" or source.input(0).dtype != x.dtype:
        return None
    is_equal = parameters == _read_parameters(x.producer) == _read_parameters(source)
    return unquantized if is_equal and unquantized.dtype == node.output.dtype == "float32" else None


RULES = [make_rule({"DequantizeLinear": _remove_repeated_pair}, INT16_TYPES)]
