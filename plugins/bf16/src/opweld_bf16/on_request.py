"""With precision="bf16":

FC  ->  FC with precision="bf16";  Conv  ->  BfloatConv;  Gather(table, ids)  ->  Cast(Gather(bfloat16 table, ids))
"""

import functools

import ml_dtypes
from onnx import TensorProto

from opweld import Context, Decline, Node, Value, post_ops, release_pages, require
from opweld_native.windows import window_of

MIN_WEIGHT_COUNT = 1024  # smaller layers would lose accuracy and gain no speed


def convert_to_bf16(context: Context) -> None:
    if context.options.precision != "bf16":
        return
    converter = _Bf16Converter(context)
    rewrites = {
        "FC": converter.convert_fc,
        "Conv": converter.convert_conv,
        "FusedConv": converter.convert_conv,
        "Gather": converter.convert_gather,
        "EmbedNorm": converter.convert_embed_norm,
    }
    for node in context.graph.nodes():
        try:
            if result := node.op in rewrites and rewrites[node.op](node):
                context.replace(node, result)
        except Decline as decline:
            context.decline(node, str(decline))


def _require_min_weight_count(weights: Value) -> None:
    size = weights.known_constant("the weight tensor").size
    require(size >= MIN_WEIGHT_COUNT, f"expected at least {MIN_WEIGHT_COUNT} weights; got {size}")


def _is_table(value: Value) -> bool:
    array = value.constant
    return array is not None and array.dtype == "float32" and array.ndim == 2 and array.size >= MIN_WEIGHT_COUNT


class _Bf16Converter:
    def __init__(self, context: Context) -> None:
        self._op = context.op
        self._tables: dict[Value, Value] = {}

    def convert_fc(self, node: Node) -> Value:
        _require_min_weight_count(node.input("weights"))
        require(node.output.dtype == "float32", f"expected element type float32; got {node.output.dtype}")
        return self._op.like(node, precision="bf16").output

    def convert_conv(self, node: Node) -> Value:
        _require_min_weight_count(node.input("W"))
        require(not node.attrs.get("transposed"), "expected transposed=0; got 1")
        inputs = [*map(node.optional, ("X", "W", "B")), *post_ops.operands(node)]
        result = self._op.BfloatConv(*inputs, **window_of(node.attrs), post_ops=node.attrs.get("post_ops"))
        result.shape = node.output.shape
        return result

    def convert_gather(self, node: Node) -> Value | None:
        is_lookup = _is_table(node.input(0)) and node.attrs["axis"] == 0
        return self._build_lookup(*node.operands) if is_lookup else None

    def convert_embed_norm(self, node: Node) -> Value | None:
        """EmbedNorm reads only float32 tables, so it is decomposed into lookups, additions and a normalization."""
        lookups = [*filter(None, node.inputs_from("lookups"))]
        pairs = list(zip(lookups[::2], lookups[1::2], strict=True))
        if not any(_is_table(table) for table, _ in pairs):
            return None
        op, terms = self._op, [*filter(None, [node.optional("addend")])]
        terms += [self._build_lookup(table, ids) if _is_table(table) else op.Gather(table, ids) for table, ids in pairs]
        norm = "LayerNormalization" if node.attrs["centers"] else "RMSNormalization"
        inputs = [functools.reduce(op.Add, terms), node.input("scale"), node.optional("bias")]
        return op.node(norm, inputs, {"epsilon": node.attrs["epsilon"]}).output

    def _build_lookup(self, table: Value, ids: Value) -> Value:
        if table not in self._tables:
            self._tables[table] = Value.of(table.known_constant().astype(ml_dtypes.bfloat16), table.name)
            release_pages(table.known_constant())
        return self._op.Cast(self._op.Gather(self._tables[table], ids), to=TensorProto.FLOAT)
