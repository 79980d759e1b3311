"""Finds where a NaN in a masked row affects an output: the unfused graph multiplies the row by 0, and 0 * NaN = NaN."""

from collections.abc import Collection, Sequence

from opweld import Node, Value
from opweld_live_rows.row_axes import ATTENTION
from opweld_live_rows.selectors import get_output_factors
from opweld_native.attention import MASK_TENSOR_NAMES

MAX_SAFE_MAGNITUDE = 1e9  # the product of three such values is finite in float32
# These can produce NaN or infinity from inputs within MAX_SAFE_MAGNITUDE.
NAN_PRODUCING_OPS = frozenset(
    "Acos Acosh Asin Atanh Cosh Exp Log LpNormalization Mod Reciprocal ReduceLogSum Sinh Sqrt".split()
)
# These can map NaN to a number, as can any operator with a non-float output.
NAN_ABSORBING_OPS = frozenset("Clip Hardmax Max MaxPool Min ReduceMax ReduceMin Sign ThresholdedRelu TopK".split())
ANY_NAN = 1  # FusedAttention's zero_rows


def find_float_sources(
    data_dependent: Collection[Value], packable: Sequence[Node], packed: Collection[Node]
) -> list[Value]:
    """The float32 sources of `packed` nodes. If one exceeds MAX_SAFE_MAGNITUDE, no masked row is dropped."""
    consumed: dict[Value, None] = {}
    for node in reversed(packable):
        if node in packed or not consumed.keys().isdisjoint(node.outputs):
            masks = [node.optional(name) for name in MASK_TENSOR_NAMES] if node.op == ATTENTION else []
            consumed |= {value: None for value in node.operands if value not in masks}
    computed = {value for node in packable for value in node.outputs}
    return [
        value for value in consumed if value in data_dependent and value not in computed and value.dtype == "float32"
    ]


def find_nan_absorption(packable: Sequence[Node]) -> str | None:
    """Returns a refusal reason if a NaN produced in a masked row could change a finite output."""
    nan_origins: dict[Value, str] = {}  # value that may contain NaN -> the operator that produces the NaN
    masked_nan_origins: dict[Value, str] = {}  # likewise, where the NaN comes from a masked row
    packable_values = {value for node in packable for value in node.outputs}
    for node in packable:
        origin = next((nan_origins[x] for x in node.operands if x in nan_origins), None)
        masked_origin = next((masked_nan_origins[x] for x in node.operands if x in masked_nan_origins), None)
        if node.op == ATTENTION or any(
            x not in packable_values and x.constant is None for x in get_output_factors(node)
        ):
            masked_origin = masked_origin or origin
        if masked_origin and _can_absorb_nan(node):
            return f"{masked_origin} may produce NaN in a masked row, which {node.op} would map to a number"
        if node.op not in ("Shape", "Size"):
            origin = origin or (node.op if _can_produce_nan(node) else None)
            nan_origins |= dict.fromkeys(node.outputs, origin) if origin else {}
            masked_nan_origins |= dict.fromkeys(node.outputs, masked_origin) if masked_origin else {}
    return None


def _can_produce_nan(node: Node) -> bool:
    if node.op == "Div":
        return node.input(1).constant is None or not node.input(1).known_constant().all()
    if node.op == "Pow":
        return node.input(1).scalar not in (2, 3)
    has_sqrt = any(post_op.kind == "sqrt" for post_op in node.attrs.get("post_ops", ()))
    return node.op in NAN_PRODUCING_OPS or has_sqrt or node.attrs.get("epsilon", 1) <= 0


def _can_absorb_nan(node: Node) -> bool:
    if (
        node.op in NAN_ABSORBING_OPS
        or node.list_bodies()
        or (node.op == ATTENTION and node.attrs.get("zero_rows") == ANY_NAN)
    ):
        return True
    return node.op not in ("Shape", "Size") and any(x.dtype is None or x.dtype.kind in "iub" for x in node.outputs)
