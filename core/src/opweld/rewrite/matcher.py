"""Matches patterns against the graph."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from opweld.ir.graph import Array, Node, Value
from opweld.rewrite.patterns import Pattern

COMMUTATIVE = frozenset(["Add", "Mul", "And", "Or", "Xor", "Equal"])
LITERAL_TOLERANCE = 1e-6  # a constant such as sqrt(2), as exporters round it
MAX_PRINTED_ELEMENTS = 8


class Failure(NamedTuple):
    """`value`, an input of `consumer`, does not match `pattern`."""

    pattern: Pattern
    value: Value | None
    consumer: Node | None

    def __str__(self) -> str:
        pattern, value = self.pattern, self.value
        if value is None and self.consumer is None:
            return f"no node matches the root {' or '.join(sorted(pattern.root_ops))}"
        actual = _describe_value(value)
        if pattern.output_index is not None:
            expected = f"output {pattern.output_index} of {' or '.join(sorted(pattern.root_ops))}"
        elif pattern.ops:
            expected = " or ".join(pattern.ops)
            if value is not None and (node := value.made_by(*pattern.ops)) and node.output is value:
                if pattern.more_inputs or len(node.inputs) <= len(pattern.inputs):
                    actual = "a different node of that type"
                else:
                    actual, expected = f"{actual} with {len(node.inputs)} inputs", f"at most {len(pattern.inputs)}"
        elif pattern.literal is None:
            expected = f"the same `{pattern.name}` as elsewhere"
        else:
            expected = (
                str(pattern.literal.tolist()) if isinstance(pattern.literal, np.ndarray) else f"{pattern.literal:g}"
            )
        return f"{f'an input of {self.consumer.op}' if self.consumer else 'the root'} is {actual}; expected {expected}"


@dataclass(slots=True)
class Match:
    values: dict[str, Any]  # by variable name: a Value, an attribute's value, or None
    nodes: dict[Pattern, Node]
    inner: tuple[Node, ...]  # the nodes that must be dead after the rewrite
    mismatch: str = ""  # an attribute that differs, in a match that is otherwise complete
    failure: Failure | None = None  # only in a partial match


class Matcher:
    """Enumerates the matches of a pattern at a node, and records the failure with the most matched nodes."""

    def __init__(self) -> None:
        self.max_matched_count = 0
        self.best_failure: Failure | None = None

    def find_matches(self, roots: Sequence[Pattern], node: Node) -> Iterator[tuple[Match, tuple[Value, ...]]]:
        """Yields each match whose first root is an output of `node`, with the value of each root."""
        for value in node.outputs if roots[0].choices or roots[0].output_index else node.outputs[:1]:
            for match in self._match_value(roots[0], value, None, Match({}, {}, ()), False):
                yield from self._match_roots(roots[1:], match, (value,))

    def _match_roots(
        self, roots: Sequence[Pattern], match: Match, values: tuple[Value, ...]
    ) -> Iterator[tuple[Match, tuple[Value, ...]]]:
        if not roots:
            yield match, values
            return
        candidates = [value for value in _list_root_candidates(roots[0], match) if value not in values]
        if not candidates:
            for partial in self._handle_failure(roots[0], None, None, match):
                yield partial, values
        for value in candidates:
            for partial in self._match_value(roots[0], value, None, match, False):
                yield from self._match_roots(roots[1:], partial, (*values, value))

    def _match_value(
        self, pattern: Pattern, value: Value | None, consumer: Node | None, match: Match, shared: bool
    ) -> Iterator[Match]:
        if pattern.name is not None:
            if match.values.get(pattern.name, value) is not value:
                yield from self._handle_failure(pattern, value, consumer, match)
                return
            match = Match(
                {**match.values, pattern.name: value}, match.nodes, match.inner, match.mismatch, match.failure
            )
        shared = shared or pattern.may_be_shared
        node = value.producer if value is not None else None
        if pattern.choices:
            for choice in pattern.choices:
                yield from self._match_value(choice, value, consumer, match, shared)
        elif pattern.ops:
            if node is None or node.outputs[0] is not value or not _is_compatible_node(pattern, node, match):
                yield from self._handle_failure(pattern, value, consumer, match)
            elif pattern in match.nodes:
                yield match
            else:
                inner = match.inner if shared or consumer is None else (*match.inner, node)
                match = Match(match.values, {**match.nodes, pattern: node}, inner, match.mismatch, match.failure)
                if pattern.attrs:
                    _bind_attributes(pattern, node, match)
                inputs = _pad_inputs(pattern, node)
                yield from self._match_inputs(pattern.inputs, inputs, node, match, shared)
                if node.op in COMMUTATIVE and inputs[0] is not inputs[1]:
                    yield from self._match_inputs(pattern.inputs, inputs[::-1], node, match, shared)
        elif pattern.output_index is not None:
            if node is not None and node.outputs.index(value) == pattern.output_index:
                yield from self._match_value(pattern.inputs[0], node.output, consumer, match, shared)
            else:
                yield from self._handle_failure(pattern, value, consumer, match)
        elif pattern.literal is None or _is_literal(value, pattern.literal, consumer):
            yield match
        else:
            yield from self._handle_failure(pattern, value, consumer, match)

    def _match_inputs(
        self, patterns: Sequence[Pattern], values: Sequence[Value | None], node: Node, match: Match, shared: bool
    ) -> Iterator[Match]:
        if not patterns:
            yield match
            return
        for partial in self._match_value(patterns[0], values[0], node, match, shared):
            yield from self._match_inputs(patterns[1:], values[1:], node, partial, shared)

    def _handle_failure(
        self, pattern: Pattern, value: Value | None, consumer: Node | None, match: Match
    ) -> Iterable[Match]:
        """Returns the matches with which the search continues."""
        if len(match.nodes) > self.max_matched_count:
            self.max_matched_count, self.best_failure = len(match.nodes), Failure(pattern, value, consumer)
        return ()


class PartialMatcher(Matcher):
    """Continues after the first failure, so that the nodes on both sides of it count towards a partial match."""

    def __init__(self) -> None:
        super().__init__()
        self.best_score = 0, False, False

    def score_matches(self, roots: Sequence[Pattern], node: Node) -> None:
        for match, _ in self.find_matches(roots, node):
            if match.failure:
                self._record_match(match, match.failure, is_only_failure=True)

    def _handle_failure(
        self, pattern: Pattern, value: Value | None, consumer: Node | None, match: Match
    ) -> Iterator[Match]:
        if match.failure:
            self._record_match(match, match.failure, is_only_failure=False)
            return
        match = replace(match, failure=Failure(pattern, value, consumer))
        yield match
        if pattern.ops and value is not None and (node := value.producer):
            inputs = _pad_inputs(pattern, node)
            for order in (inputs, inputs[::-1]) if node.op in COMMUTATIVE else (inputs,):
                yield from self._match_inputs(pattern.inputs, order, node, match, False)

    def _record_match(self, match: Match, failure: Failure, is_only_failure: bool) -> None:
        # Of the two orders of a commutative node, prefer the one that compares a constant with a constant.
        is_constant = failure.value is not None and failure.value.constant is not None
        score = len(set(match.nodes.values())), is_only_failure, is_constant == (failure.pattern.literal is not None)
        if score > self.best_score:
            self.best_score, self.max_matched_count, self.best_failure = score, score[0], failure


def _list_root_candidates(root: Pattern, match: Match) -> list[Value]:
    """The outputs that can match `root`. It shares a variable or a node with `match`, so they lie downstream."""
    nodes = dict.fromkeys(match.nodes.values())
    values = [value for name, value in match.values.items() if name in root.names and isinstance(value, Value)]
    values += [value for node in nodes for value in node.outputs]
    nodes |= {value.producer: None for value in values if value.producer}
    patterns = root.collect_node_patterns()
    ops = {op for pattern in patterns for op in pattern.ops}
    for _ in patterns:
        consumers = {consumer: None for value in values for consumer in value.users if consumer.op in ops}
        values = [value for consumer in consumers for value in consumer.outputs]
        nodes |= consumers
    root_ops = root.root_ops
    return [value for node in nodes if node.op in root_ops for value in node.outputs]


def _pad_inputs(pattern: Pattern, node: Node) -> tuple[Value | None, ...]:
    return node.inputs + (None,) * (len(pattern.inputs) - len(node.inputs))


def _is_compatible_node(pattern: Pattern, node: Node, match: Match) -> bool:
    return (
        node.op in pattern.ops
        and (pattern.more_inputs or len(node.inputs) <= len(pattern.inputs))
        and match.nodes.get(pattern, node) is node
    )


def _bind_attributes(pattern: Pattern, node: Node, match: Match) -> None:
    """Adds the attribute variables to `match.values`, and sets `match.mismatch` if an attribute differs."""
    match.values = values = dict(match.values)
    for key, expected in pattern.attrs.items():
        actual = node.attrs.get(key)
        if not _match_attribute(expected, actual, values) and not match.mismatch:
            description = f"no {key}" if actual is None else f"{key}={actual!r}"
            match.mismatch = f"{node.op} has {description}; expected {key}={_format_attribute(expected, values)}"


def _match_attribute(expected: Any, actual: Any, values: dict[str, Any], tolerance: float = LITERAL_TOLERANCE) -> bool:
    if isinstance(expected, Pattern):
        bound = values.setdefault(str(expected.name), actual)
        return bound is actual or _match_attribute(bound, actual, values, tolerance=0.0)
    if isinstance(expected, np.ndarray) or isinstance(actual, np.ndarray):
        return np.array_equal(expected, actual)
    if isinstance(expected, list | tuple) and isinstance(actual, list | tuple):
        pairs = zip(expected, actual, strict=False)
        return len(expected) == len(actual) and all(_match_attribute(*pair, values, tolerance) for pair in pairs)
    if isinstance(expected, float) and isinstance(actual, float):  # a file stores 0.1 as a float32
        return math.isclose(expected, actual, rel_tol=tolerance)
    return bool(expected == actual)


def _format_attribute(expected: Any, values: dict[str, Any]) -> str:
    if isinstance(expected, Pattern):
        return repr(values[expected.name]) if expected.name in values else str(expected.name)
    if isinstance(expected, list | tuple):
        return f"[{', '.join(_format_attribute(item, values) for item in expected)}]"
    return repr(expected)


def _is_literal(value: Value | None, literal: float | Array, consumer: Node | None) -> bool:
    if value is None or (constant := value.constant) is None:
        return False
    if isinstance(literal, np.ndarray):
        if constant.shape != literal.shape or constant.dtype.kind not in "biuf":
            return False
        if constant.dtype.kind != "f":
            return np.array_equal(constant, literal)
        return np.allclose(constant.astype(np.float64), literal, rtol=LITERAL_TOLERANCE, atol=0)
    if not isinstance(scalar := value.scalar, int | float):
        return False
    # A one-element tensor of higher rank than the other operands would change the result's shape.
    other_ranks = [other.rank or 0 for other in consumer.operands if other is not value] if consumer else []
    return math.isclose(scalar, literal, rel_tol=LITERAL_TOLERANCE) and (value.rank or 0) <= max(other_ranks, default=0)


def _describe_value(value: Value | None) -> str:
    if value is None:
        return "omitted"
    if (node := value.producer) is not None:
        return node.op if node.output is value else f"output {node.outputs.index(value)} of {node.op}"
    if value.constant is None:
        return "a graph input"
    return "a constant" if value.constant.size > MAX_PRINTED_ELEMENTS else f"the constant {value.constant.tolist()}"
