"""activation(FC(x, w1, b1)) * FC(x, w2, b2)  ->  GatedFC(x, w1, b1, w2, b2)
activation(a) * b, where a, b = Split(FC(x, w))   ->  the same, with the halves of w

The two matmuls are computed panel by panel, so neither factor is materialized.
"""

from opweld import Builder, Context, Decline, Node, Operator, Value, post_ops, require
from opweld_native.packed import layers
from opweld_packed_gemm.kernels import can_merge, get_shared_attrs, require_same_plugin


def _build_definition(op: Builder, node: Node) -> Value:
    x, row_axes, (gate, other) = node.input("x"), node.attrs["in_num_col_dims"], layers(node)
    activated = op.FC(x, *gate, in_num_col_dims=row_axes, post_ops=node.attrs["gate"])
    return post_ops.spell_out(op, op.Mul(activated, op.FC(x, *other, in_num_col_dims=row_axes)), node)


GATED_FC = Operator(
    "GatedFC",
    _build_definition,
    inputs=["x", "gate_weights", "gate_bias?", "weights", "bias?"],
    attributes=["gate", "in_num_col_dims", "post_ops?", "precision?"],
)


def fuse_gates(context: Context) -> None:
    for node in context.graph.nodes():
        try:
            if can_merge(node) and (operands := post_ops.operands(node)):
                _fuse_fc_pair(context, node, operands[0].producer)
            elif node.op == "Mul" and node.attached:
                _fuse_split_fc(context, node, *sorted(node.operands, key=lambda value: bool(value.made_by("Split"))))
        except Decline as decline:
            context.decline(node, str(decline))


def _fuse_fc_pair(context: Context, outer: Node, inner: Node | None) -> None:
    if not inner or not can_merge(inner) or inner.input("x") is not outer.input("x") or post_ops.operands(inner):
        return
    outer_ops, inner_ops = outer.attrs["post_ops"], inner.attrs.get("post_ops", ())
    mul_index = next(index for index, post_op in enumerate(outer_ops) if post_op.kind in post_ops.BINARY)
    if outer_ops[mul_index].kind != "mul":
        return
    factor, other_operands = inner.output, post_ops.operands(outer)[1:]
    require(
        len(factor.users) == 1 and not factor.is_output and factor not in other_operands,
        "a factor of the Mul has another consumer",
    )
    require(not (mul_index and inner_ops), "expected an activation on at most one factor; both factors have one")
    shapes = inner.input("weights").shape, outer.input("weights").shape
    require(shapes[0] == shapes[1], f"gated FC requires weights of equal shape; got {shapes[0]} and {shapes[1]}")
    shared_attrs, inner_attrs = get_shared_attrs(outer), get_shared_attrs(inner)
    require(shared_attrs == inner_attrs, f"gated FC requires equal attributes; got {shared_attrs} and {inner_attrs}")
    gate, other = (outer, inner) if mul_index else (inner, outer)
    inputs = [outer.input("x"), *layers(gate)[0], *layers(other)[0], *other_operands]
    attrs = shared_attrs | {"gate": outer_ops[:mul_index] or inner_ops}
    fused = context.op.node("GatedFC", inputs, attrs | {"post_ops": outer_ops[mul_index + 1 :]})
    require_same_plugin(context, [outer, inner], fused)
    context.replace(outer, fused.output)


def _fuse_split_fc(context: Context, mul_node: Node, activated: Value, other: Value) -> None:
    split, activation = other.made_by("Split"), activated.producer
    fc = split.input(0).producer if split and len(split.outputs) == 2 else None
    if not (split and fc and can_merge(fc) and activation and activation.op in post_ops.OPERATORS):
        return
    gate = split.outputs[other is split.outputs[0]]
    match = post_ops.recognize(activation, gate, context) if gate in activation.operands else None
    if match is None or match[1] is not None:
        return
    *rows, width = fc.output.known_shape()
    size = width // 2 if isinstance(width, int) else 0
    is_even_split = size and gate.shape == other.shape == (*rows, size)
    require(is_even_split, f"expected a Split into equal halves of the last axis; got {gate.shape} and {other.shape}")
    require(not fc.attrs.get("post_ops"), "the FC before the Split must have no post-ops")
    is_unshared = all(len(value.users) == 1 and not value.is_output for value in (fc.output, gate, activated, other))
    require(is_unshared, "a factor of the Mul has another consumer")
    starts = [split.outputs.index(half) * size for half in (gate, other)]
    layer_inputs = [
        value and _slice_columns(context.op, value, start, start + size) for start in starts for value in layers(fc)[0]
    ]
    attrs = get_shared_attrs(fc) | {"gate": (match[0],), "post_ops": ()}
    fused = context.op.node("GatedFC", [fc.input("x"), *layer_inputs], attrs, name=fc.name)
    require_same_plugin(context, [fc], fused)
    context.replace(mul_node, fused.output)


def _slice_columns(op: Builder, value: Value, start: int, end: int) -> Value:
    return op.Slice(value, [start], [end], [-1]) if value.constant is None else Value.of(value.constant[..., start:end])
