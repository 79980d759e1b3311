"""Runs the rules of `onnxscript.rewriter` in a pass. This is the only module that imports onnxscript.

The rules match on a copy of the graph's structure in onnxscript's IR, which shares the weights. Each replacement is
then read like the nodes of a model file, and is validated like any other rewrite.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import onnx_ir as ir
from onnxscript.rewriter import pattern

from opweld.errors import Decline, ModelError, require
from opweld.formats.reader import read_nodes
from opweld.ir.graph import Graph, Node, Value
from opweld.ir.operators import OPSET, schema_of, split_domain
from opweld.ir.protos import node_proto
from opweld.rewrite.context import Context

OPAQUE_DOMAIN = "opweld"  # of fused nodes and nodes with bodies, which no rule may match


def adapt_rules(*rules: Any) -> Callable[[Context], None]:
    """The body of a `Pass` that applies `rules` until none fires. Each is a RewriteRule, a RewriteRuleSet or a list."""
    flat_rules = list(_flatten_rules(rules))

    def apply_rules(context: Context) -> None:
        while _rewrite_graph(flat_rules, context):
            pass

    return apply_rules


def _flatten_rules(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        if isinstance(item, pattern.RewriteRuleSet):
            yield from _flatten_rules(item.rules)
        elif isinstance(item, list | tuple):
            yield from _flatten_rules(item)
        elif not isinstance(item, pattern.RewriteRule):
            raise TypeError(f"expected a RewriteRule, a RewriteRuleSet or a list of them; got {item!r}")
        elif item.as_function:
            raise ValueError(f"rule {_get_rule_name(item)!r} has as_function=True; a pass cannot add model functions")
        else:
            yield item


def _get_rule_name(rule: Any) -> str:
    return str(rule.name or "onnxscript_rule")


class _GraphCopy:
    """`graph` in onnxscript's IR, with the mapping back to its nodes and values."""

    def __init__(self, graph: Graph) -> None:
        self.values: dict[ir.Value, Value] = {}
        self._copies: dict[Value, ir.Value] = {}
        self.nodes = {self._copy_node(node): node for node in graph.nodes()}
        self._original_inputs = {node: node.inputs for node in graph.nodes()}
        self.graph = ir.Graph(
            [self._copy_value(value) for value in graph.inputs],
            [self._copy_value(value) for value in graph.outputs],
            nodes=self.nodes,
            initializers=[self._copy_value(value) for value in graph.constants()],
            opset_imports={"": OPSET},
        )
        self.model = ir.Model(self.graph, ir_version=10)

    def is_current(self, copy: ir.Node) -> bool:
        """Whether no rewrite has removed the node or replaced one of its inputs."""
        node = self.nodes[copy]
        return node.attached and node.inputs == self._original_inputs[node]

    def _copy_value(self, value: Value) -> ir.Value:
        if value not in self._copies:
            copy = self._copies[value] = ir.Value(name=f"value{len(self._copies)}")
            self.values[copy] = value
            if value.dtype is not None:
                copy.dtype = ir.DataType.from_numpy(value.dtype)
            if value.shape is not None:
                copy.shape = ir.Shape([dim if isinstance(dim, int) else repr(dim) for dim in value.shape])
            if value.constant is not None:
                array = value.constant.view()
                array.flags.writeable = False
                copy.const_value = ir.Tensor(array, name=copy.name)
        return self._copies[value]

    def _copy_node(self, node: Node) -> ir.Node:
        (domain, op), attributes = (OPAQUE_DOMAIN, node.op), []
        if (schema_of(node.op) or "." in node.op) and not node.list_bodies():
            domain, op = split_domain(node.op)
            attributes = [ir.serde.deserialize_attribute(item) for item in node_proto(node, [], []).attribute]
        inputs = [None if value is None else self._copy_value(value) for value in node.inputs]
        return ir.Node(domain, op, inputs, attributes, outputs=[self._copy_value(value) for value in node.outputs])


class _RefusalTracer(pattern.MatchingTracer):
    """Turns the failure of a rule's condition or replacement function into a refusal."""

    def log(self, rule: Any, container: Any, node: Any, match_result: Any, status: Any) -> None:
        if status in (pattern.MatchStatus.CONDITION_FAILED, pattern.MatchStatus.REPLACEMENT_FAILED):
            raise Decline(match_result.reason or "its replacement function returned None")


def _rewrite_graph(rules: list[Any], context: Context) -> bool:
    """Tries each rule at each node once. Returns whether the graph has changed."""
    copy, tracer, has_changed = _GraphCopy(context.graph), _RefusalTracer(), False
    for rule in rules:
        if rule.graph_pre_visitor:
            rule.graph_pre_visitor()
    for (node_copy, node), rule in itertools.product(copy.nodes.items(), rules):
        if not copy.is_current(node_copy):
            continue
        try:
            replacement = _find_replacement(rule, copy, node_copy, tracer)
            if replacement is not None and all(map(copy.is_current, replacement.match.nodes)):
                has_changed |= _apply_replacement(replacement, copy, node, _get_rule_name(rule), context)
        except Decline as decline:
            context.decline(node, f"{_get_rule_name(rule)}: {decline}")
    for rule in rules:
        if rule.graph_post_visitor:
            rule.graph_post_visitor()
    return has_changed


def _find_replacement(rule: Any, copy: _GraphCopy, node: ir.Node, tracer: _RefusalTracer) -> Any:
    try:
        return rule.try_rewrite(copy.model, copy.graph, node, tracer=tracer)
    except Decline:
        raise
    except Exception as error:  # such as a rule that reads the rank of a value without a shape
        raise Decline(f"it raised {error!r}") from error


def _apply_replacement(replacement: Any, copy: _GraphCopy, at: Node, rule_name: str, context: Context) -> bool:
    scope = {str(value.name): original for value, original in copy.values.items()}
    new_values = [*replacement.new_initializers, *(value for node in replacement.new_nodes for value in node.outputs)]
    for index, value in enumerate(new_values):
        value.name = f"{at.name}/{index}"
    scope |= {value.name: Value.of(value.const_value.numpy()) for value in replacement.new_initializers}
    protos = [ir.serde.serialize_node(node) for node in replacement.new_nodes]
    for proto in protos:
        proto.name = at.name
    try:
        read_nodes(protos, scope, context.op)
    except ModelError as error:
        raise Decline(f"its replacement is not valid at opset {OPSET}: {error}") from error
    pairs = zip(replacement.match.outputs, replacement.new_outputs, strict=True)
    replacements = {copy.values[old]: scope[new.name] for old, new in pairs if copy.values[old] is not scope[new.name]}
    if not any(value.users or value.is_output for value in replacements):
        return False
    for old, new in replacements.items():
        require(
            old.rank is None or new.rank in (None, old.rank), f"its result has rank {new.rank}; expected {old.rank}"
        )
        if new.producer is not None and not new.producer.attached:
            new.name = old.name
    context.replace_independent_values(replacements, at, rule_name)
    return True
