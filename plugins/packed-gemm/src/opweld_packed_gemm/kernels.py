"""FC kernels. Each operator's inputs are x, then weights and a bias per layer, then the post-ops' operands."""

import opweld_native as native
from opweld import Context, Node, Priority, Recipe, Value, kernel
from opweld_native import packed, processor
from opweld_native.packed import layers

OPERATORS = ("FC", "JoinedFC", "GatedFC")


def can_merge(node: Node) -> bool:
    """Whether the node is an FC with constant weights and no attribute that a merged operator would drop."""
    if node.op != "FC" or not node.attached or "reshape" in node.attrs:
        return False
    if not node.schema or node.attrs.keys() - node.schema.attributes - {"precision"}:
        return False
    return all(value is None or _is_constant_expression(value) for value in layers(node)[0])


def get_shared_attrs(fc: Node) -> dict[str, object]:
    """The attributes in which FC nodes must agree in order to merge, and which the merged node gets."""
    return {name: fc.attrs[name] for name in ("in_num_col_dims", "precision") if name in fc.attrs}


def _is_constant_expression(value: Value) -> bool:
    """Whether `value` is a constant, or is computed directly from constants, as quantized weights are."""
    sources = value.producer.operands if value.producer else [value]
    return all(source.constant is not None for source in sources)


def require_same_plugin(context: Context, fc_nodes: list[Node], merged: Node) -> None:
    """Declines if merging would override the kernel that another plugin provides for one of `fc_nodes`."""
    for fc in fc_nodes:
        if not (context.accepts(merged) and context.winner(merged).plugin == context.winner(fc).plugin):
            context.require_ours(fc)


@kernel(*OPERATORS, dtypes=["float32"], attributes=["*"], priority=Priority.PACKED)
def packed_fc(node: Node) -> Recipe:
    processor.require_own_gemm_pays()
    return packed.make_fc_recipe(node)


@kernel(*OPERATORS, dtypes=["float32"], attributes=["*"], priority=Priority.PACKED_SPECIALIZED)
def paired_fc(node: Node) -> Recipe:
    recipe = packed.make_fc_recipe(node, "paired")
    shapes = [matrix.known_constant().shape for matrix, _ in layers(node)]
    native.require_pairing_pays(shapes[0][0], sum(columns for _, columns in shapes))
    return recipe
