"""Reshape(Transpose(Reshape(x))) and longer chains, after or before a convolution  ->  Rearrange(x, *targets)

A Reshape that merges the channels of a channels-last image with another axis has to copy it. Rearrange tracks the
sizes and strides of each axis's factors through all steps at run time, and copies only the result.
"""

import opweld_native as native
from opweld import Builder, Context, Decline, Node, Operator, Priority, Recipe, Value, kernel, require
from opweld_native.rearranging import rearrange
from opweld_rearrange.layouts import CHANNELS_LAST_OPS, has_convolution_consumer


def _decompose_rearrange(op: Builder, node: Node) -> Value:
    x, targets = node.input("x"), iter(node.inputs_from("targets"))
    for step in node.attrs["steps"]:
        x = op.Reshape(x, next(targets), allowzero=step) if isinstance(step, int) else op.Transpose(x, perm=step)
    return x


REARRANGE = Operator(
    "Rearrange", _decompose_rearrange, inputs=["x", "*targets"], attributes=["steps", "for_convolution"]
)


@kernel("Rearrange", dtypes=native.ELEMENT_TYPES)
def deferred_moves(node: Node) -> Recipe:
    return rearrange(
        node.input("x"), node.attrs["steps"], node.operands[1:], for_convolution=node.attrs["for_convolution"]
    )


def _is_step(node: Node) -> bool:
    return node.op == "Reshape" or (node.op == "Transpose" and bool(node.attrs.get("perm")))


def _collect_chain(last: Node) -> list[Node]:
    chain = [last]
    while (x := chain[0].input(0)).producer and _is_step(x.producer) and len(x.users) == 1 and not x.is_output:
        chain.insert(0, x.producer)
    return chain


def _fuse_chain(context: Context, chain: list[Node]) -> Value | None:
    x, y = chain[0].input(0), chain[-1].output
    targets = [node.input(1) for node in chain if node.op == "Reshape"]
    if not 1 < len(targets) < len(chain) or not (x.made_by(*CHANNELS_LAST_OPS) or has_convolution_consumer(y)):
        return None
    input_shape, first_shape = x.shape or (), chain[0].output.shape or ()
    splits_channels = len(first_shape) > len(input_shape) > 2 and (
        first_shape[0],
        *first_shape[2 - len(input_shape) :],
    ) == (input_shape[0], *input_shape[2:])
    require(
        not splits_channels,
        f"the first Reshape splits only the channels, which is faster unfused: {input_shape} to {first_shape}",
    )
    for node in chain:
        context.require_ours(node, up_to=Priority.LIBRARY)
    steps = [int(node.attrs["allowzero"]) if node.op == "Reshape" else list(node.attrs["perm"]) for node in chain]
    return context.op.Rearrange(x, *targets, steps=tuple(steps), for_convolution=has_convolution_consumer(y))


def defer_moves(context: Context) -> None:
    seen: set[Node] = set()
    for last in reversed(context.graph.nodes()):
        if _is_step(last) and last not in seen:
            seen.update(chain := _collect_chain(last))
            try:
                if result := _fuse_chain(context, chain):
                    context.replace(last, result)
            except Decline as decline:
                context.decline(last, str(decline))
