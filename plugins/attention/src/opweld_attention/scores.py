"""Parses the nodes between q @ k and the Softmax."""

import itertools
from dataclasses import dataclass, field

from opweld import Builder, Decline, Node, Value, dims, require

MAX_CHAIN_LENGTH = 12

Term = tuple[Value, Node]  # a mask, and the node that applies it


@dataclass
class Scores:
    """where(keep, softcap(q @ k * scale) + biases, dropped) + mask"""

    scale: float = 1.0
    softcap: float = 0.0
    biases: list[Term] = field(default_factory=list)
    keep: Term | None = None
    dropped: float | None = None
    mask: Term | None = None


def match_scale(value: Value) -> tuple[Value, float] | None:
    """(x, c) if `value` is x times the scalar constant c."""
    node = value.made_by("Mul", "Div")
    if node is None:
        return None
    for x, c in [node.operands, node.operands[::-1]] if node.op == "Mul" else [node.operands]:
        if c.scalar and 1e-30 < abs(c.scalar) < 1e30 and dims.fits(c.shape, x.shape):
            return x, c.scalar if node.op == "Mul" else 1 / c.scalar
    return None


def find_score_chain(value: Value, max_length: int = MAX_CHAIN_LENGTH) -> list[Node] | None:
    """The nodes from a MatMul with a non-constant second operand to `value`."""
    node = value.producer
    if node is None or max_length == 0:
        return None
    if node.op == "MatMul":
        return [node] if node.input(1).constant is None else None
    input_indices = {"Add": (0, 1), "Mul": (0, 1), "Max": (0, 1), "Where": (1, 2)}.get(node.op, (0,))
    if node.op in ("Add", "Sub", "Mul", "Div", "Where", "Tanh", "Reshape", "Max", "Clip", "Cast"):
        for operand in dict.fromkeys(map(node.input, input_indices)):
            if chain := find_score_chain(operand, max_length - 1 if operand is node.input(0) else max_length // 2):
                return [*chain, node]
    return None


def parse_scores(op: Builder, chain: list[Node]) -> Scores:
    scores, node_pairs = Scores(), itertools.pairwise(chain)
    for previous, node in node_pairs:
        x = previous.output
        require(node.inputs.count(x) == 1, f"{node.op} must read the scores once; got {node.inputs.count(x)} uses")
        if node.op == "Reshape":
            continue
        if (factor := match_scale(node.output)) and factor[0] is x:
            require(
                not scores.keep and not scores.softcap,
                f"expected the scale before Where and softcap; got {node.op} after them",
            )
            scores.scale *= factor[1]
            scores.biases = [(op.Mul(bias, float(factor[1])), add) for bias, add in scores.biases]
        elif node.op == "Tanh":
            softcap = next((match_scale(successor.output) for _, successor in node_pairs), None)
            require(
                not (scores.biases or scores.keep or scores.softcap),
                "expected one softcap, before any mask; got a later Tanh",
            )
            if softcap is None:
                raise Decline("expected a scalar Mul or Div after the Tanh of the scores; got none")
            scores.scale, scores.softcap = scores.scale * softcap[1], softcap[1]
        elif node.op == "Add":
            _parse_add(scores, (node.input(node.input(0) is x), node))
        elif node.op == "Where":
            _parse_where(op, scores, node, x)
        else:
            raise Decline(f"expected a scale, mask or softcap between MatMul and Softmax; got {node.op}")
    if scores.biases and not scores.keep:
        scores.mask = scores.biases.pop()
    return scores


def _parse_add(scores: Scores, addend: Term) -> None:
    if scores.keep:
        require(not scores.mask, "expected at most one Add after the Where on the scores; got two")
        scores.mask = addend
    else:
        scores.biases.append(addend)


def _parse_where(op: Builder, scores: Scores, where: Node, x: Value) -> None:
    is_true_branch = where.input(1) is x
    fill = where.input(1 + is_true_branch)
    require(not scores.keep, "expected at most one Where on the scores; got two")
    require(
        fill.scalar is not None and dims.fits(fill.shape, x.shape),
        f"the fill value of Where must be a scalar constant; got a tensor of shape {fill.shape}",
    )
    scores.keep = (where.input(0) if is_true_branch else op.Not(where.input(0))), where
    scores.dropped = fill.scalar
