"""Elementwise(*inputs) = the last of `steps`, each a standard operator over inputs and earlier steps."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import opweld_native as native
from opweld import Builder, Node, Operator, Recipe, Value, kernel


class Step(NamedTuple):
    op: str
    operands: tuple[int | None, ...]  # indices into the inputs followed by the step results
    attrs: dict[str, Any]


def describe_steps(members: Sequence[Node]) -> tuple[list[Value], tuple[Step, ...]]:
    """The inputs and the `steps` attribute for `members`, which are in topological order."""
    results = [node.output for node in members]
    inputs = list(dict.fromkeys(value for node in members for value in node.operands if value not in results))
    indices: dict[Value | None, int] = {value: index for index, value in enumerate([*inputs, *results])}
    steps = [Step(node.op, tuple(map(indices.get, node.inputs)), node.attrs) for node in members]
    return inputs, tuple(steps)


def build_elementwise(op: Builder, members: Sequence[Node]) -> Value:
    inputs, steps = describe_steps(members)
    return op.Elementwise(*inputs, steps=steps)


def expand_steps(op: Builder, node: Node, known_results: Sequence[Value] = ()) -> list[Node]:
    """A node for each step, except for the first steps, whose results are `known_results`."""
    values, members = [*node.operands, *known_results], list[Node]()
    for name, operands, attrs in node.attrs["steps"][len(known_results) :]:
        members.append(op.node(name, [None if index is None else values[index] for index in operands], attrs))
        values.append(members[-1].output)
    return members


ELEMENTWISE = Operator(
    "Elementwise", lambda op, node: expand_steps(op, node)[-1].output, inputs=["*values"], attributes=["steps"]
)


@kernel("Elementwise")
def elementwise_program(node: Node) -> Recipe:
    program = native.ElementwiseProgram()
    for member in expand_steps(Builder({}), node):
        program.add(member)
    return program.recipe()
