"""Rules, and how a pass applies them."""

import functools
from collections.abc import Callable, Sequence, Set
from typing import Any

from opweld.errors import Decline, format_unknown_name, suggest_name
from opweld.ir.graph import Node, Value, sort_nodes
from opweld.ir.operators import list_standard_operators, schema_of
from opweld.rewrite.context import Context
from opweld.rewrite.matcher import Match, Matcher
from opweld.rewrite.patterns import Formula, build_roots, get_parameter_names, list_attribute_variables

Replacement = Value | Sequence[Value] | None

MAX_ITERATIONS = 1000  # over the whole graph; real passes take under ten
MIN_NEAR_MISS_NODES = 4  # nodes that must match before a mismatch is reported
MAX_SHAPE_CONSUMER_DEPTH = 8  # Shape, Gather, Unsqueeze, Concat and some arithmetic


class Rule:
    """A pattern, and a function that builds the replacement for the root's outputs.

    The function's parameters select its arguments: `op` (a Builder), `node` (the root), `context`, and any of
    the pattern's variables and named values. It raises `Decline` for a near miss, and returns None where
    the rule does not apply. For a pattern with several roots it returns one value per root.
    """

    def __init__(self, formula: Formula, function: Callable[..., Replacement]) -> None:
        self.name = function.__name__.lstrip("_")
        self.roots = roots = build_roots(formula)
        self.size = len({item for root in roots for item in root.find_largest_alternative()})
        self._min_near_miss_nodes = max(MIN_NEAR_MISS_NODES, self.size * 2 // 3)
        self.root_ops = roots[0].root_ops
        self._node_patterns = {item for root in roots for item in root.collect_node_patterns()}
        self.ops = frozenset(op for item in self._node_patterns for op in item.ops)
        self._function = function
        self._parameters = get_parameter_names(function)
        value_names = {name for root in roots for name in root.names}
        available = {"op", "node", "context", *value_names, *get_parameter_names(formula)}
        for name in self._parameters:
            if name not in available:
                raise TypeError(f"rule {self.name!r}: {format_unknown_name('parameter', name, available)}")
        if not all(root.root_ops for root in roots):
            raise TypeError(f"rule {self.name!r}: its pattern has no operator; expected one at its root")
        for name in list_attribute_variables([list(item.attrs.values()) for item in self._node_patterns]):
            if name in value_names:
                raise TypeError(f"rule {self.name!r}: {name!r} is both an input and an attribute; expected 2 variables")
        for index, root in enumerate(roots[1:], 1):
            if not any(
                root.names & other.names or root.collect_node_patterns() & other.collect_node_patterns()
                for other in roots[:index]
            ):
                raise TypeError(f"rule {self.name!r}: root {index} shares no variable or node with an earlier root")

    def check_names(self, context: Context) -> None:
        """Raises TypeError for a misspelt operator or attribute, which would otherwise just never match."""
        op = context.op
        for node_pattern in self._node_patterns:
            unknown = [name for name in node_pattern.ops if name not in op.operators and not schema_of(name)]
            for name in unknown:
                if "." not in name and (
                    suggestion := _suggest_standard_operator(name) or suggest_name(name, op.operators)
                ):
                    raise TypeError(f"rule {self.name!r}: unknown operator {name!r}; did you mean {suggestion!r}?")
                if len(unknown) == len(node_pattern.ops) and "." not in name:
                    context.record_refusal(f"{self.name}: no enabled plugin defines the operator {name!r}")
            for key in () if unknown else node_pattern.attrs:
                if all(schema and key not in schema.attributes for schema in map(op.schema, node_pattern.ops)):
                    op.check_attributes(node_pattern.ops[0], [key])

    def can_match(self, ops: Set[str]) -> bool:
        """Whether a graph of `ops` may contain a match, or a near miss that would be reported."""
        if self.root_ops.isdisjoint(ops):
            return False
        present_count = sum(not ops.isdisjoint(item.ops) for item in self._node_patterns)
        return present_count >= self._min_near_miss_nodes or all(root.can_match(ops) for root in self.roots)

    def try_rewrite(self, root: Node, context: Context, reasons: dict[Node, str]) -> bool:
        matcher, reason, mismatch = Matcher(), None, None
        for match, root_values in matcher.find_matches(self.roots, root):
            if match.mismatch:
                mismatch = mismatch or f"{self.name}: {match.mismatch}"
                continue
            available: dict[str, Any] = {**match.values, "op": context.op, "node": root, "context": context}
            try:
                result = self._function(**{name: available.get(name) for name in self._parameters})
                if result is not None:
                    results = [result] if isinstance(result, Value) else list(result)
                    if root_values == (root.output,) and self.roots[0].output_index is None:
                        _check_consumers(match, root_values, results)
                        context.replace(root, results, self.name)
                        return True
                    if self._replace_roots(match, root_values, results, root, context):
                        return True
            except Decline as decline:
                reason = reason or str(decline)
        reason = reason or mismatch
        if reason is None and matcher.max_matched_count >= self._min_near_miss_nodes:
            reason = f"{self.name}: {matcher.best_failure}"
        if reason:
            reasons.setdefault(root, reason)
        return False

    def _replace_roots(
        self, match: Match, roots: Sequence[Value], results: Sequence[Value], at: Node, context: Context
    ) -> bool:
        """Replaces each of `roots` with its result. Returns False if that would change no used value."""
        if len(results) != len(roots):
            raise TypeError(f"rule {self.name!r} returned {len(results)} values; expected {len(roots)}, one per root")
        replacements = {old: new for old, new in zip(roots, results, strict=True) if old is not new}
        if not any(value.users or value.is_output for value in replacements):
            return False
        _check_consumers(match, roots, results)
        for node in filter(None, (value.producer for value in replacements)):
            for index, value in enumerate(node.outputs):
                if value not in roots and node.is_output_used(index):
                    raise Decline(f"output {index} of {node.op} is used, but is not a root of the pattern")
        context.replace_independent_values(replacements, at, self.name)
        return True


def rule(formula: Formula) -> Callable[[Callable[..., Replacement]], Rule]:
    """Decorate a function to make a `Rule`: `@rule(lambda op, x: op.Relu(op.Relu(x)))`."""
    return lambda function: Rule(formula, function)


def apply_rules(rules: Sequence[Rule], context: Context) -> None:
    """Rewrite until no rule fires. Larger patterns go first, so that small ones do not consume their nodes."""
    for item in rules:
        item.check_names(context)
    ordered = sorted(rules, key=lambda item: -item.size)
    latest_reasons: dict[Node, str] = {}  # one iteration's reason may no longer hold in the next
    for _ in range(MAX_ITERATIONS):
        last_rewrite, reasons = None, dict[Node, str]()
        nodes = context.graph.nodes()
        for item in ordered:
            for node in nodes if item.can_match(context.graph.seen_ops) else ():
                if node.op in item.root_ops and node.attached and item.try_rewrite(node, context, reasons):
                    last_rewrite = f"rule {item.name!r} at {node.name!r}"
        latest_reasons |= reasons
        if last_rewrite is None:
            for node, reason in latest_reasons.items():
                context.decline(node, reason)
            return
    raise RuntimeError(f"it never stops rewriting (last: {last_rewrite})")


@functools.lru_cache(maxsize=256)
def _suggest_standard_operator(name: str) -> str | None:
    return suggest_name(name, list_standard_operators())


def _check_consumers(match: Match, roots: Sequence[Value], results: Sequence[Value]) -> None:
    """Decline a match whose intermediate values would still have to be computed."""
    if not match.inner:
        return
    removed = {*(value.producer for value in roots), *match.inner}
    retained = {value for node in sort_nodes(results, only_new=True) for value in node.operands}.union(results)

    def is_dead_after_rewrite(node: Node, depth: int) -> bool:
        # Such as the Shape that only computes the target of a Reshape within the match.
        return node in removed or (
            depth > 0
            and not any(value.is_output or value in retained for value in node.outputs)
            and all(is_dead_after_rewrite(user, depth - 1) for value in node.outputs for user in value.users)
        )

    for node in match.inner:
        for value in node.outputs:
            if value in roots:
                continue
            if value.is_output:
                raise Decline(f"the result of {node.op} is a graph output")
            for user in value.users:
                if not is_dead_after_rewrite(user, MAX_SHAPE_CONSUMER_DEPTH if user.op == "Shape" else 0):
                    raise Decline(f"the result of {node.op} has another consumer ({user.op})")
