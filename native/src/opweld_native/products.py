"""Recipes for matmuls whose operands need not be constant."""

import re

from opweld import Node, Recipe, post_ops, require
from opweld_native.recipes import matmul, require_float32

ELLIPSIS = "*"


def einsum_terms(node: Node) -> list[str]:
    """The labels of each input and then of the result, one character per label. Declines a malformed equation."""
    equation = node.attrs["equation"].replace(" ", "")
    left, arrow, result = equation.replace("...", ELLIPSIS).partition("->")
    if not arrow:
        result = ELLIPSIS * (ELLIPSIS in left) + "".join(
            sorted(label for label in set(left) if label.isalpha() and left.count(label) == 1)
        )
    terms = [*left.split(","), result]
    is_well_formed = all(re.fullmatch(r"[A-Za-z]*(\*[A-Za-z]*)?", term) for term in terms) and ELLIPSIS not in equation
    is_result_valid = len(set(result)) == len(result) and set(result) <= {*left, ELLIPSIS}
    require(
        is_well_formed and is_result_valid and len(terms) == len(node.inputs) + 1,
        f"the equation {equation!r} is malformed",
    )
    return terms


def einsum(node: Node) -> Recipe:
    """ONNX's Einsum, as batched matmuls."""
    require_float32(*node.inputs)
    terms = [[-1 if label == ELLIPSIS else ord(label) for label in term] for term in einsum_terms(node)]
    return Recipe("einsum", {"terms": terms})


def fused_matmul(node: Node, *, broadcasts: bool = True) -> Recipe:
    """`matmul` from a MatMul, or from any node whose inputs and attributes are named as in `matmul`.

    Those are a_target, b_target and result_target; a_perm, b_perm and result_perm; alpha and post_ops.
    """
    return matmul(
        node.input(0),
        node.input(1),
        alpha=node.attrs.get("alpha", 1.0),
        perms=[node.attrs.get(name) for name in ("a_perm", "b_perm", "result_perm")],
        targets=[
            node.optional(name) if len(node.inputs) > 2 else None for name in ("a_target", "b_target", "result_target")
        ],
        broadcasts=broadcasts,
        post_ops=node.attrs.get("post_ops", ()),
        operands=post_ops.operands(node),
    )
