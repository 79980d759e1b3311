"""f(constant, ...)  ->  constant

So does a part of a shape that is the same in every request, and an If whose condition is.
"""

import math

import numpy as np

from opweld import Array, Context, Decline, Node, Value, dims, require, schema_of
from opweld_simplify import bodies

RANDOM = frozenset(
    "Bernoulli Dropout Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike".split()
)
RESHAPES = ("Reshape", "Squeeze", "Unsqueeze", "Flatten")
WEIGHT_FOLD_FACTOR = 4
LIMITS = {"max_elements": 1 << 20, "max_total_elements": 1 << 25}


def fold_constants(context: Context) -> None:
    # The budget lets each weight be folded several times, and bounds the growth of a small file.
    stored = sum(value.known_constant().size for value in context.graph.constants())
    budget = context.config["max_total_elements"] + WEIGHT_FOLD_FACTOR * stored
    pending, refined = context.graph.nodes()[::-1], set[Value]()
    while pending:
        node = pending.pop()
        if not node.attached:
            continue
        try:
            if node.op == "If" and node.input(0).scalar is not None:
                copies, results = bodies.inline_branch(context.op, node)
                context.replace(node, results, "constant_condition")
                pending += reversed(copies)
                refined.update(results)
                continue
            _refine_outputs(context, node, refined)
            arrays = _fold_without_kernel(node)
            if arrays is None and _is_foldable(node):
                size = _count_output_elements(node, context.config["max_elements"])
                require(size <= budget, f"the result has {size} elements; max_total_elements leaves {budget}")
                budget -= size
                arrays = context.evaluate(node)
            if arrays:
                results = [Value.of(array) for array in arrays]
                context.replace(node, results)
                pairs = zip(node.outputs, results, strict=False)
                refined.update(new for old, new in pairs if old.items is None or old in refined)
        except Decline as decline:
            context.decline(node, str(decline))


def _refine_outputs(context: Context, node: Node, refined: set[Value]) -> None:
    """Infer the node's outputs again if it touches a value in `refined`, and add those that change."""
    before = [(value.shape, value.items) for value in node.outputs]
    if node.list_bodies():
        bodies.propagate_shapes(context.op, node)
    elif not refined.isdisjoint(node.operands) or not refined.isdisjoint(node.outputs):
        context.op.infer(node)
    pairs = zip(node.outputs, before, strict=True)
    refined.update(value for value, known in pairs if (value.shape, value.items) != known)


def _fold_without_kernel(node: Node) -> list[Array] | None:
    output = node.output
    shape = dims.static(output.shape)
    if output.items is not None and shape is not None and (known := dims.static(output.items)) is not None:
        return [np.array(known, output.dtype).reshape(shape)]
    if not _is_foldable(node):
        return None
    # Views cost nothing, however large the weights are.
    if shape is not None and node.op == "Transpose":
        return [node.input(0).known_constant().transpose(node.attrs["perm"])]
    if shape is not None and node.op in RESHAPES and math.prod(shape) == node.input(0).known_constant().size:
        return [node.input(0).known_constant().reshape(shape)]
    return None


def _count_output_elements(node: Node, max_elements: int) -> int:
    limit = max(max_elements, sum(value.known_constant().size for value in set(node.operands)))
    shapes = [dims.static(result.shape) for result in node.outputs]
    require(None not in shapes, "an output shape is not static; folding requires static shapes")
    size = sum(abs(math.prod(shape or ())) for shape in shapes)
    require(size <= limit, f"the result has {size} elements, more than the limit of {limit}")
    return size


def _is_foldable(node: Node) -> bool:
    # Folding DequantizeLinear would make a quantized model four times as large, and hide it from integer kernels.
    return (
        all(value.constant is not None for value in node.operands)
        and schema_of(node.op) is not None
        and node.op not in RANDOM
        and node.op != "DequantizeLinear"
        and not node.list_bodies()
        and all(value.dtype is not None for value in node.outputs)
    )
