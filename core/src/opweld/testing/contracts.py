"""Checks the contracts of fused operators, `definition` and `rows`, which an ordinary run does not exercise."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from opweld.errors import Decline, OpweldError
from opweld.ir.graph import Array, Graph, Node
from opweld.ir.operators import Rows
from opweld.rewrite.passes import STAGES
from opweld.session.compiler import Compiler
from opweld.session.optimizing import LAST_STAGE
from opweld.testing.comparison import Expectation, compare_outputs
from opweld.testing.runner import GraphRunner, Setup
from opweld.testing.stepwise import STEP_TOLERANCE, compare_stepwise, list_computed_values


@dataclass(frozen=True)
class ContractViolation:
    plugin: str
    operator: str
    part: str  # "definition" or "rows"
    evidence: str

    def __str__(self) -> str:
        return f"the `{self.part}` of operator {self.operator!r} is wrong: {self.evidence}"


def find_definition_violation(setup: Setup, expectations: Collection[Expectation]) -> ContractViolation | None:
    """Runs the definitions in place of the kernels: as a saved file has them, and as they are after all passes."""
    for stage in (LAST_STAGE, STAGES[-1]):
        compiler, graph = setup.optimize_graph(stage)
        owners = compiler.selection.operator_owners
        if any(node.op in owners for node in _walk_nodes(graph)) and (
            evidence := _find_output_mismatch(setup, stage, owners, expectations)
        ):
            # A definition may use other fused operators, which then fail only together with it.
            candidates = {node.op: None for node in _walk_nodes(graph) if node.op in owners}
            decomposed: list[str] = []
            for name in [*candidates, *sorted(owners.keys() - candidates.keys())]:
                decomposed.append(name)
                if _find_output_mismatch(setup, stage, decomposed, expectations):
                    return ContractViolation(owners[name], name, "definition", evidence)
    return None


def _find_output_mismatch(
    setup: Setup, stage: str, operators: Collection[str], expectations: Collection[Expectation]
) -> str:
    compiler, graph = setup.optimize_graph(stage)
    try:
        runner = GraphRunner(compiler, graph, by_definition=operators)
        for expectation in expectations:
            for name, result in zip(
                graph.output_names, expectation.compare(runner.run(expectation.feeds)), strict=True
            ):
                # Quantization noise can mask any error, so a quantized model is compared step by step.
                effective = result.clear_noise() if expectation.quantizes else result
                # A tolerance below the default applies to the kernel only, not to the unfused operators.
                if effective.exceeds(expectation.tolerance) and effective.exceeds():
                    if expectation.quantizes and _matches_stepwise(setup, stage, operators, expectation.feeds):
                        break
                    return f"in place of the kernel, it gives output {name!r} with {result}"
    except OpweldError as error:
        return str(error)
    return ""


def _matches_stepwise(setup: Setup, stage: str, operators: Collection[str], feeds: Mapping[str, Any]) -> bool:
    """Gives each definition the operands that its kernel had.

    A kernel may round them to integers, which an outlier makes coarse. So most nodes of each kind must agree, not all.
    """
    (compiler, graph), (second_compiler, copy) = setup.optimize_graph(stage), setup.optimize_graph(stage)
    fused = compiler.selection.operator_owners
    pairs = {
        x: y for x, y in zip(list_computed_values(graph), list_computed_values(copy), strict=True) if x.made_by(*fused)
    }
    runners = partial(GraphRunner, compiler), partial(GraphRunner, second_compiler, by_definition=operators)
    kinds = [*graph.output_names, *(_get_node_key(x.producer) for x in pairs if x.producer)]
    votes = Counter[str]()
    for kind, result in zip(kinds, compare_stepwise((graph, copy), runners, pairs, feeds), strict=True):
        votes[kind] += -1 if result.exceeds(STEP_TOLERANCE) else 1
    return min(votes.values()) > 0


def _get_node_key(node: Node) -> str:
    settings = [item for item in node.attrs.items() if isinstance(item[1], int | str)]
    post_ops = [item.kind for item in node.attrs.get("post_ops", ())]
    return repr((node.op, settings, post_ops, [x.shape for x in node.operands]))


def _walk_nodes(graph: Graph) -> Iterator[Node]:
    for node in graph.nodes():
        yield node
        for body in node.list_bodies():
            yield from _walk_nodes(body)


def find_rows_violation(setup: Setup, feeds: Mapping[str, Any], tolerance: float | None) -> ContractViolation | None:
    """Runs one node of each kind on a reversed subset of its rows, which must match those of the full output."""
    compiler, graph = setup.optimize_graph(LAST_STAGE)
    owners = compiler.selection.operator_owners
    kinds: dict[object, tuple[Node, Rows]] = {}
    for node in graph.nodes():
        try:
            rows = _get_declared_rows(compiler, node)
        except Exception as error:
            return ContractViolation(owners[node.op], node.op, "rows", f"it raises {error!r}")
        if rows:
            settings = [item for item in node.attrs.items() if isinstance(item[1], int | str)]
            kinds.setdefault(repr((node.op, rows, settings, [x.rank for x in node.operands])), (node, rows))
    if not kinds:
        return None
    observed = list({x: None for node, _ in kinds.values() for x in (*node.operands, *node.outputs)})
    observed = [value for value in observed if value.constant is None]
    runner = GraphRunner(compiler, Graph(graph.inputs, observed, [value.name for value in observed]))
    arrays = dict(zip(observed, runner.run(feeds), strict=True))
    for node, rows in kinds.values():
        inputs = [value and arrays.get(value, value.constant) for value in node.inputs]
        outputs = [arrays[value] for value in node.outputs]
        for axis, size in enumerate(outputs[0].shape[: rows.leading]):
            if size > 1 and (evidence := _find_row_mismatch(compiler, node, rows, axis, inputs, outputs, tolerance)):
                evidence = f"on some of the rows along axis {axis}, node {node.name!r} gives {evidence}"
                return ContractViolation(owners[node.op], node.op, "rows", evidence)
    return None


def _get_declared_rows(compiler: Compiler, node: Node) -> Rows | None:
    operator = compiler.op.operators.get(node.op)
    if operator is None or operator.rows is None or any(x.shape is None for x in (*node.operands, *node.outputs)):
        return None
    rows = operator.rows(node)
    if rows and not isinstance(rows, Rows):
        raise TypeError(f"{rows!r} is no opweld.Rows")
    return rows


def _find_row_mismatch(
    compiler: Compiler,
    node: Node,
    rows: Rows,
    axis: int,
    inputs: list[Any],
    outputs: list[Array],
    tolerance: float | None,
) -> str:
    row_indices = np.arange(outputs[0].shape[axis])[:0:-1]

    def select_rows(position: int, array: Array | None) -> Array | None:
        if array is None or position in map(node.get_input_index, rows.parameters):
            return array
        rank = rows.leading if position in map(node.get_input_index, rows.indices) else outputs[0].ndim
        own_axis = axis - max(rank - array.ndim, 0)
        return array.take(row_indices, own_axis) if own_axis >= 0 and array.shape[own_axis] > 1 else array

    try:
        results = compiler.evaluate(compiler.op.like(node, [select_rows(*item) for item in enumerate(inputs)]))
        result = [
            compare_outputs(actual, expected.take(row_indices, axis))
            for actual, expected in zip(results, outputs, strict=True)
        ]
    except Decline as decline:  # no kernel supports these operands, or the one that did has failed
        return f"an error: {decline}" if decline.__cause__ else ""
    except (OpweldError, IndexError) as error:
        return f"an error: {error}"
    return next((str(item) for item in result if item.exceeds(tolerance) and item.exceeds()), "")
