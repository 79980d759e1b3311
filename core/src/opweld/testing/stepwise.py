"""Compares two graphs step by step, for models whose later layers magnify the rounding of earlier ones.

The graph under test runs whole. Each step of the other starts from the values that the first one had there.
"""

from collections.abc import Callable, Mapping
from typing import Any

from opweld.ir.graph import Graph, Value
from opweld.testing.comparison import Difference, Expectation
from opweld.testing.runner import GraphRunner

# Of a value's largest magnitude: what rounding activations to 8 bits does to one layer.
STEP_TOLERANCE = 0.05


def compare_stepwise(
    graphs: tuple[Graph, Graph],
    runners: tuple[Callable[[Graph], GraphRunner], Callable[[Graph], GraphRunner]],
    pairs: Mapping[Value, Value],
    feeds: Mapping[str, Any],
) -> list[Difference]:
    """How the outputs differ, and after them the `pairs` of values at which the steps end. Changes both graphs."""
    tested, reference = graphs
    actual_values, reference_values = [*tested.outputs, *pairs], [*reference.outputs, *pairs.values()]
    names = [f"step {number}" for number in range(len(actual_values))]
    actual = runners[0](Graph(tested.inputs, actual_values, names)).run(feeds)
    boundaries = set(pairs.values())
    placeholders = {
        x: Value(name, x.dtype, x.shape) for name, x in zip(names, reference_values, strict=True) if x in boundaries
    }
    reference.replace(placeholders)
    runner = runners[1](Graph([*reference.inputs, *placeholders.values()], reference_values, names))
    boundary_feeds = {
        name: array for name, array, x in zip(names, actual, reference_values, strict=True) if x in boundaries
    }
    return Expectation(runner.run, {**feeds, **boundary_feeds}, STEP_TOLERANCE, quantizes=True).compare(actual)


def list_computed_values(graph: Graph) -> list[Value]:
    """The tensors that depend on an input, and that something reads."""
    varying = dict.fromkeys(graph.inputs)
    for node in graph.nodes():
        if not varying.keys().isdisjoint(node.operands):
            varying.update(dict.fromkeys(node.outputs))
    return [x for x in varying if x.producer and x.dtype is not None and (x.users or x.is_output)]
