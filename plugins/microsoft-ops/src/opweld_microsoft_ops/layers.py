"""Activations, and matmuls and convolutions with an activation, a scale or transposes fused in."""

from opweld import Builder, Node, Value, require
from opweld_microsoft_ops.mapping import add_optional, declare_operator, get_standard_attributes, ignore_attributes

# The parameters of each activation, in order.
ACTIVATIONS = {
    "Relu": (),
    "Tanh": (),
    "Sigmoid": (),
    "Softplus": (),
    "Softsign": (),
    "HardSwish": (),
    "Elu": ("alpha",),
    "LeakyRelu": ("alpha",),
    "ThresholdedRelu": ("alpha",),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
}


def _import_gelu(op: Builder, node: Node) -> Value:
    approximate = "tanh" if node.op.endswith("FastGelu") else "none"
    return op.Gelu(add_optional(op, node.input(0), node.optional(1)), approximate=approximate)


def _import_quick_gelu(op: Builder, node: Node) -> Value:
    x, alpha = node.input(0), node.attrs.get("alpha", 1.702)
    return op.Mul(x, op.Sigmoid(x if alpha == 1 else op.Mul(x, alpha)))


def _import_fused_matmul(op: Builder, node: Node) -> Value:
    def transpose_operand(index: int, side: str) -> Value:
        x, transposes, transposes_batch = (
            node.input(index),
            node.attrs.get(f"trans{side}"),
            node.attrs.get(f"transBatch{side}"),
        )
        if not (transposes or transposes_batch) or x.rank == 1:
            return x
        perm = list(range(len(x.known_shape())))
        if transposes_batch:
            perm = [*perm[1:-1], 0, perm[-1]]
        return op.Transpose(x, perm=[*perm[:-2], perm[-1], perm[-2]] if transposes else perm)

    output, alpha = op.MatMul(transpose_operand(0, "A"), transpose_operand(1, "B")), node.attrs.get("alpha", 1.0)
    return output if alpha == 1 else op.Mul(output, alpha)


def _apply_activation(op: Builder, x: Value, node: Node) -> Value:
    name, parameters = node.attrs.get("activation"), node.attrs.get("activation_params", ())
    ignore_attributes(node, "activation_alpha", "activation_beta", "activation_gamma")  # unless ACTIVATIONS lists them
    if not name:
        return x
    if name == "Clip":
        return op.Clip(x, *parameters)
    require(name in ACTIVATIONS, f"activation is {name!r}; expected Clip, {', '.join(ACTIVATIONS)}")
    attrs = {key: node.attrs.get(f"activation_{key}") for key in ACTIVATIONS[name]}
    return op.node(name, [x], attrs | dict(zip(attrs, parameters, strict=False))).output


def _import_fused_layer(op: Builder, node: Node) -> Value:
    name = node.op.rpartition("Fused")[2]
    output = op.node(name, node.inputs[:3], get_standard_attributes(node, name)).output
    return _apply_activation(op, add_optional(op, output, node.optional(3)), node)


OPERATORS = [
    *(declare_operator(name, _import_gelu) for name in ("Gelu", "BiasGelu", "FastGelu")),
    declare_operator("QuickGelu", _import_quick_gelu),
    *(declare_operator(name, _import_fused_matmul) for name in ("FusedMatMul", "TransposeMatMul")),
    *(declare_operator(name, _import_fused_layer) for name in ("FusedGemm", "FusedConv")),
]
