"""Explains why the rules of outside plugins did not fire.

This needs extra matching, so it covers only outside passes: a session without any does no work here.
"""

from collections.abc import Iterable, Sequence

from opweld.ir.graph import Node
from opweld.rewrite.matcher import Matcher, PartialMatcher
from opweld.rewrite.passes import Pass
from opweld.rewrite.records import PassReport, Refusal
from opweld.rewrite.rules import Rule


class RuleDiagnostics:
    """Tracks the matches of each rule of `passes`, from the loaded graph until its pass runs."""

    def __init__(self, passes: Iterable[Pass]) -> None:
        self.pending = {item.name: [*map(_RuleHistory, item.rules)] for item in passes if item.rules}

    def record_graph(self, nodes: Sequence[Node], cause: str = "") -> None:
        """`cause` describes the pass that has changed the graph since the last call."""
        for histories in self.pending.values():
            for history in histories:
                history.update_matches(nodes, cause)

    def record_pass(self, item: Pass, report: PassReport, nodes: Sequence[Node]) -> None:
        """Called after `item` has run. Adds the diagnoses of its rules to `report`."""
        for history in self.pending.pop(item.name, ()):
            report.declined += history.lost_matches.values()
            has_fired = any(rewrite.rule == history.rule.name for rewrite in report.rewrites)
            if not (has_fired or history.matches or history.lost_matches):
                _report_partial_match(history.rule, nodes, report)
        if report.applied:
            self.record_graph(nodes, f"pass {item.name!r} (plugin {report.plugin!r}, stage {item.stage})")


class _RuleHistory:
    """Matches are keyed by the name of their root, which a replacement inherits."""

    def __init__(self, rule: Rule) -> None:
        self.rule = rule
        self.matches: dict[str, Node] = {}
        self.lost_matches: dict[str, Refusal] = {}

    def update_matches(self, nodes: Sequence[Node], cause: str) -> None:
        rule = self.rule
        roots = [node for node in nodes if node.op in rule.root_ops]
        matches = {node.name: node for node in roots if any(Matcher().find_matches(rule.roots, node))}
        for name, node in self.matches.items():
            self.lost_matches[name] = Refusal(name, node.op, f"{rule.name}: {cause} rewrote the matching nodes first")
        self.lost_matches = {name: refusal for name, refusal in self.lost_matches.items() if name not in matches}
        self.matches = matches


def _report_partial_match(rule: Rule, nodes: Sequence[Node], report: PassReport) -> None:
    """Adds the best partial match to `report`, if it has at least half of the pattern's nodes."""
    matcher, best_root = PartialMatcher(), None
    for node in nodes:
        if node.op in rule.root_ops or any(value.producer and value.producer.op in rule.ops for value in node.operands):
            previous_score = matcher.best_score
            matcher.score_matches(rule.roots, node)
            best_root = node if matcher.best_score > previous_score else best_root
    failure, count = matcher.best_failure, matcher.max_matched_count
    if best_root is None or failure is None or 2 * count < rule.size:
        return
    end = failure.consumer or best_root
    reason = f"{rule.name}: the best partial match has {count} of {rule.size} nodes and ends at {end.name!r}: {failure}"
    # It supersedes the rule's shorter near miss at the same node.
    report.declined = [
        item for item in report.declined if item.node != best_root.name or not item.reason.startswith(f"{rule.name}: ")
    ]
    report.declined.append(Refusal(best_root.name, best_root.op, reason))
