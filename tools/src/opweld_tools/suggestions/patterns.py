"""Writes a sequence of steps as the source code of a pattern, and finds where among the passes it matches."""

import itertools
from collections import Counter
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from opweld import Graph, Node, Pass, Value, schema_of
from opweld.tooling import Compilation

FIRST_STAGE, EARLIER_STAGES = "fuse", ("import", "simplify")
MAX_PATTERN_NODES = 16
MAX_LISTED_INPUTS = 3  # a node with more inputs ends in `...`
MAX_ATTRIBUTE_LENGTH = 8
WEIGHTED_OPS = ("Conv", "ConvTranspose")  # their attributes differ from layer to layer


@dataclass(frozen=True)
class PatternSource:
    """A pattern, and the arguments of a `Pass` in which it matches."""

    code: str
    stage: str
    after: tuple[str, ...]
    before: tuple[str, ...]


class _Snapshot:
    """The edges of a graph after `last_pass`. A rewrite changes only the `inputs` of an existing node."""

    def __init__(self, graph: Graph, last_pass: Pass | None) -> None:
        self.last_pass = last_pass
        self.inputs = {node: node.inputs for node in graph.nodes()}
        self.producers = {_get_value_key(node.output): node for node in graph.nodes()}
        self.use_counts = Counter(itertools.chain(graph.outputs, *self.inputs.values()))

    def find_subgraph(self, steps: Sequence[Node]) -> list[Node] | None:
        """Returns the nodes that compute the result of `steps` from their operands, with the root first."""
        boundary = {_get_value_key(value) for node in steps for value in node.operands if value.producer not in steps}
        root = self.producers.get(_get_value_key(steps[-1].output))
        nodes = [root] if root else []
        for node in nodes:
            for value in filter(None, self.inputs[node]):
                if value.producer and value.producer not in nodes and _get_value_key(value) not in boundary:
                    nodes.append(value.producer)
            if len(nodes) > MAX_PATTERN_NODES:
                return None
        return nodes if len(nodes) > 1 else None

    def format_pattern(self, nodes: Sequence[Node]) -> str | None:
        """Returns a lambda whose root is `nodes[0]`, or None if a node is not in this snapshot."""
        if not all(node in self.inputs for node in nodes):
            return None
        inner_values = {node.output: node for node in nodes[1:]}
        inner_uses = Counter(value for node in nodes for value in self.inputs[node])
        names: dict[Value | None, str] = {}
        variables: list[str] = []

        def format_value(value: Value | None) -> str:
            if value in names:
                return names[value]
            if value is None or value.constant is not None:
                variables.append(f"{'omitted' if value is None else 'c'}{len(variables)}")
                return variables[-1]
            if value not in inner_values:
                variables.append(names.setdefault(value, f"x{len(variables)}"))
                return variables[-1]
            code = format_node(inner_values[value]) + ".shared()" * (self.use_counts[value] > inner_uses[value])
            return f"({names.setdefault(value, f't{len(names)}')} := {code})" if inner_uses[value] > 1 else code

        def format_node(node: Node) -> str:
            inputs = self.inputs[node]
            count = len(inputs)
            if count > MAX_LISTED_INPUTS:
                count = 1 + max((index for index, value in enumerate(inputs) if value in inner_values), default=0)
            arguments = [*map(format_value, inputs[:count]), *["..."] * (count < len(inputs))]
            arguments += _format_attributes(node)
            if node.op.isascii() and node.op.isidentifier():
                return f"op.{node.op}({', '.join(arguments)})"
            return f"op({', '.join([ascii(node.op), *arguments])})"

        body = format_node(nodes[0])
        return f"lambda {', '.join(['op', *variables])}: {body}"


class GraphHistory:
    """The graph at the start of the stage `fuse`, and after each later pass that changed it."""

    def __init__(self, compilation: Compilation) -> None:
        self._compilation = compilation
        self._snapshots = [_Snapshot(compilation.graph, None)]

    def record_pass(self, item: Pass, graph: Graph) -> None:
        if not self._compilation.report.passes[-1].applied:
            return
        if item.stage in EARLIER_STAGES:
            self._snapshots = [_Snapshot(graph, None)]
        else:
            self._snapshots.append(_Snapshot(graph, item))

    def find_pattern(self, steps: Sequence[Node]) -> PatternSource | None:
        """Prefers the latest graph in which no node of the pattern is a container of other nodes."""
        fallback = None
        for index in reversed(range(len(self._snapshots))):
            if nodes := self._snapshots[index].find_subgraph(steps):
                if not self._has_container(nodes):
                    return self._locate_pattern(nodes, index)
                fallback = fallback or (nodes, index)
        return self._locate_pattern(*fallback) if fallback else None

    def _has_container(self, nodes: Collection[Node]) -> bool:
        """A fused operator without named inputs, such as a chain, says nothing about what it computes."""
        is_fused = self._compilation.builder.is_fused
        return any(is_fused(node.op) and node.schema and not node.schema.inputs for node in nodes)

    def _locate_pattern(self, nodes: Sequence[Node], last_index: int) -> PatternSource | None:
        """Selects the earliest stage from which the pattern matches up to the snapshot `last_index`."""
        code, first_index = self._snapshots[last_index].format_pattern(nodes), last_index
        while first_index and self._snapshots[first_index - 1].format_pattern(nodes) == code:
            first_index -= 1
        producer = self._snapshots[first_index].last_pass
        stage = producer.stage if producer else FIRST_STAGE
        consumers = (snapshot.last_pass for snapshot in self._snapshots[last_index + 1 :])
        before = tuple(item.name for item in itertools.islice(consumers, 1) if item and item.stage == stage)
        return PatternSource(code, stage, (producer.name,) if producer else (), before) if code else None


def _get_value_key(value: Value) -> Hashable:
    """A replacement inherits the name of the value that it replaces."""
    return value.name or value


def _format_attributes(node: Node) -> list[str]:
    """Lists the integer and string attributes of a standard operator that have no default, or differ from it."""
    schema = schema_of(node.op)
    if schema is None or node.op in WEIGHTED_OPS or "." in node.op:
        return []

    def is_listed(name: str, value: Any) -> bool:
        if isinstance(value, list | tuple):
            return len(value) <= MAX_ATTRIBUTE_LENGTH and all(type(item) is int for item in value)
        default = schema.attributes[name].default_value
        if type(value) is str:
            return ascii(value) != ascii(default.s.decode())
        return type(value) is int and (not default.type or value != default.i)

    attributes = ((name, node.attrs.get(name)) for name in sorted(schema.attributes))
    return [f"{name}={value!a}" for name, value in attributes if is_listed(name, value)]
