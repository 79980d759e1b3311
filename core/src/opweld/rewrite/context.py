"""The context of a pass: its only interface for querying kernels and changing the graph."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Protocol

from opweld.errors import Decline, ModelError, require
from opweld.ir.builder import Builder
from opweld.ir.graph import Array, Graph, Node, Value, sort_nodes
from opweld.ir.invariants import check_graph, check_replacement, check_standard_node
from opweld.ir.operators import schema_of
from opweld.options import SessionOptions
from opweld.rewrite.records import PassReport, Refusal, Rewrite
from opweld.rewrite.rounding import ROUNDING_SENSITIVE_REASON, RoundingAnalysis, is_power_of_two

REWRITES_PER_NODE = 20
BASE_REWRITE_LIMIT = 1000


class RewriteLimit(BaseException):
    """Stops all rewriting once the compiler's `max_rewrites` is reached. Passes must not catch it."""


class KernelChoice(Protocol):
    """The kernel that would run a node."""

    kernel: str
    plugin: str
    priority: int
    implementation: Any


class Host(Protocol):
    """The part of the compiler that a pass uses."""

    op: Builder
    options: SessionOptions
    rewrites: int
    max_rewrites: int | None

    def winner(self, node: Node) -> KernelChoice: ...

    def evaluate(self, node: Node) -> list[Array]: ...


class Context:
    def __init__(
        self, compiler: Host, graph: Graph, report: PassReport, config: Mapping[str, Any], is_body: bool
    ) -> None:
        self.graph = graph
        self.is_body = is_body  # of an If or Loop, whose outputs are not the model's
        self.op = compiler.op
        self.options = compiler.options
        self.config = config
        self._compiler = compiler
        self._report = report
        self._remaining_rewrites = REWRITES_PER_NODE * len(graph.nodes()) + BASE_REWRITE_LIMIT
        self._declined: dict[Node, str] = {}
        self._shared_values: dict[Hashable, Value] = {}
        self._rounding = RoundingAnalysis(is_body)

    def replace(self, node: Node, results: Value | Sequence[Value], rule: str = "") -> None:
        """Replace a node's outputs. Declines, changing nothing, if no kernel accepts a new fused node."""
        if not isinstance(results, Value | list | tuple):
            raise TypeError(f"the replacement for {node} is {results!r}, not a value or a list of values")
        results = [results] if isinstance(results, Value) else results
        if any(node.is_output_used(index) for index in range(len(results), len(node.outputs))):
            raise Decline(
                f"another output of {node.op} is used; the replacement has {len(results)} of {len(node.outputs)}"
            )
        self.replace_values(dict(zip(node.outputs, results, strict=False)), node, rule)

    def replace_values(self, replacements: Mapping[Value, Value], at: Node, rule: str = "") -> None:
        """Replace several values as one rewrite, which is reported at the node `at`."""
        new_nodes = sort_nodes(list(replacements.values()), only_new=True)
        for node in new_nodes:
            node.name = node.name or at.name
            if node.schema is None:
                self.op.declare(node)
            if schema_of(node.op):
                check_standard_node(node)
            elif not (self._is_importable(at) and self._is_importable(node)):
                self.winner(node)
        for old, new in replacements.items():
            check_replacement(old, new, at)
        self._record_rewrite(Rewrite(rule or self._report.name, at.name, at.op))
        new_values = {value for node in new_nodes for value in node.outputs}
        for old, new in replacements.items():
            if new in new_values:  # the consumers' shapes were inferred from the old symbols
                new.name, new.dtype = new.name or old.name, new.dtype or old.dtype
                new.shape = new.shape if old.shape is None else old.shape
                new.items = new.items or old.items
        self.graph.replace(replacements)

    def replace_independent_values(self, replacements: Mapping[Value, Value], at: Node, rule: str = "") -> None:
        """`replace_values`, but declines if one of several new values depends on an old one, as in a cycle."""
        for node in sort_nodes(list(replacements.values())) if len(replacements) > 1 else ():
            if not replacements.keys().isdisjoint(node.inputs):
                raise Decline(f"the replacement depends on one of the roots that it replaces, through {node.op}")
        self.replace_values(replacements, at, rule)

    def once(self, make: Callable[..., Value], *arguments: Hashable) -> Value:
        """`make(op, *arguments)`, built on the first call only, so that all layers share one value."""
        key = make, *arguments
        if key not in self._shared_values:
            self._shared_values[key] = make(self.op, *arguments)
        return self._shared_values[key]

    def decline(self, node: Node, reason: str) -> None:
        """Record a near miss."""
        self._declined.setdefault(node, reason)

    def winner(self, node: Node) -> KernelChoice:
        """The kernel that would run this node. Declines if none would."""
        return self._compiler.winner(node)

    def require_ours(self, node: Node, up_to: int | None = None) -> KernelChoice:
        """Declines unless the node's kernel is this plugin's, or has a priority of at most `up_to`.

        A pass calls this before it merges nodes into its own operator, so that the highest priority still wins.
        """
        winner = self.winner(node)
        if winner.plugin != self._report.plugin and (up_to is None or winner.priority > up_to):
            raise Decline(f"the kernel {winner.kernel!r} of the plugin {winner.plugin!r} runs it")
        return winner

    def require_free_rounding(self, value: Value, factors: float | Array | None = None) -> None:
        """Declines if a consumer is sensitive to the rounding of `value`, unless all `factors` are powers of two."""
        require(
            (factors is not None and is_power_of_two(factors)) or not self.is_rounding_sensitive(value),
            ROUNDING_SENSITIVE_REASON,
        )

    def require_no_decision(self, value: Value) -> None:
        """Declines if `value` reaches a comparison, a rounding or an integer cast. For rewrites of inexact results."""
        require(not self._rounding.reaches_discontinuity(value), ROUNDING_SENSITIVE_REASON)

    def is_rounding_sensitive(self, value: Value) -> bool:
        return self._rounding.is_sensitive(value)

    def accepts(self, node: Node) -> bool:
        """Whether some kernel would run this node."""
        try:
            self.winner(node)
        except Decline:
            return False
        return True

    def evaluate(self, node: Node) -> list[Array]:
        """The outputs of a node whose inputs are all constant. Declines if it cannot run."""
        return self._compiler.evaluate(node)

    def record_refusal(self, reason: str) -> None:
        """Record why part of the pass cannot apply to any node."""
        if (refusal := Refusal("", "the graph", reason)) not in self._report.declined:
            self._report.declined.append(refusal)

    def finish(self, is_trusted: bool = False) -> None:
        """Validate the graph, and report the near misses whose nodes are still in it.

        A pass that `is_trusted` changes nodes only through this context, so without rewrites the graph is still valid.
        """
        try:
            if self._report.rewrites or not is_trusted:
                check_graph(self.graph)
        except (ModelError, ValueError) as error:
            raise ValueError(f"it left an invalid graph: {error}") from error
        refusals = (Refusal(node.name, node.op, reason) for node, reason in self._declined.items() if node.attached)
        self._report.declined.extend(refusals)

    def _is_importable(self, node: Node) -> bool:
        """Whether `node` is of another domain and has a definition, so that a later pass can decompose it."""
        return "." in node.op and self.op.is_fused(node.op)

    def _record_rewrite(self, rewrite: Rewrite) -> None:
        if self._compiler.rewrites == self._compiler.max_rewrites:
            raise RewriteLimit
        self._remaining_rewrites -= 1
        if self._remaining_rewrites < 0:
            raise RuntimeError(f"it never stops rewriting (last: rule {rewrite.rule!r} at {rewrite.node!r})")
        self._compiler.rewrites += 1
        self._report.rewrites.append(rewrite)
