"""Computes the mask margin: a key masked this far below another has zero softmax weight for any scores."""

import math

import numpy as np

from opweld import Array, Node, Value

UNBOUNDED_MARGIN = 1e30  # above any score, and below the magnitude of the lowest float32
NEGLIGIBLE_SCORE_GAP = 50.0  # exp(-50) is lost in rounding, even when summed over a million keys
MAX_SEARCH_DEPTH = 8
# The names of each norm's scale and bias.
NORM_PARAMETERS = {"LayerNormalization": ("Scale", "B"), "RMSNormalization": ("scale", None)}
NORM_PARAMETERS |= dict.fromkeys(["AddNorm", "EmbedNorm"], ("scale", "bias"))


def compute_mask_margin(attention: Node) -> float:
    """Older exports mask with -10000, which gives zero weight only if the scores are provably bounded."""
    mask = attention.optional("mask")
    if (
        _has_unbounded_fill(mask)
        if mask
        else any(abs(attention.attrs.get(x, 0)) >= UNBOUNDED_MARGIN for x in ("dropped", "fill"))
    ):
        return UNBOUNDED_MARGIN
    if softcap := attention.attrs.get("softcap"):
        return 2 * abs(float(softcap)) + NEGLIGIBLE_SCORE_GAP
    query_norms = _compute_norm_bounds(attention.input("q"))
    key_norms = None if query_norms is None else _compute_norm_bounds(attention.input("k"))
    if query_norms is None or key_norms is None or not len(key_norms) or len(query_norms) % len(key_norms):
        return UNBOUNDED_MARGIN
    max_score = float(
        (query_norms.reshape(len(key_norms), -1) * key_norms[:, None]).max() * abs(attention.attrs.get("scale", 1))
    )
    return 2.01 * max_score + NEGLIGIBLE_SCORE_GAP if max_score < UNBOUNDED_MARGIN else UNBOUNDED_MARGIN


def _has_unbounded_fill(value: Value, depth: int = 0) -> bool:
    if value.producer is None or depth == MAX_SEARCH_DEPTH:
        return isinstance(value.scalar, float) and abs(value.scalar) >= UNBOUNDED_MARGIN
    return any(_has_unbounded_fill(operand, depth + 1) for operand in value.producer.operands[:3])


def _compute_norm_bounds(x: Value) -> Array | None:
    """Per head, an upper bound on the L2 norm of a query or key that is an affine function of a normalized row."""
    transpose = x.made_by("Transpose")
    split = transpose and transpose.input(0).made_by("Reshape")
    if transpose is None or split is None or list(transpose.attrs["perm"]) != [0, 2, 1, 3]:
        return None
    *rows, head_count, head_size = split.output.known_shape()
    if (
        not isinstance(head_count, int)
        or not isinstance(head_size, int)
        or split.input(0).shape != (*rows, head_count * head_size)
    ):
        return None
    affine_map = _extract_affine_map(split.input(0))
    if affine_map is None or head_count * head_size == 0 or not all(np.isfinite(part).all() for part in affine_map):
        return None
    weights, offset = affine_map
    by_head = weights.reshape(-1, head_count, head_size).transpose(1, 2, 0)
    spectral_norms = np.sqrt(np.linalg.eigvalsh(by_head @ by_head.transpose(0, 2, 1))[:, -1].clip(0))
    return np.asarray(
        spectral_norms * math.sqrt(len(weights)) + np.linalg.norm(offset.reshape(head_count, head_size), axis=1)
    )


def _extract_affine_map(y: Value) -> tuple[Array, Array] | None:
    """(w, b) with y = u @ w + b, for a u whose mean square is at most 1."""
    columns = slice(None)
    if split := y.made_by("Split"):
        widths = [part.known_shape()[-1] if part.shape else None for part in split.outputs]
        sizes = [width for width in widths if isinstance(width, int)]
        if len(sizes) != len(widths) or split.attrs["axis"] not in (-1, (y.rank or 0) - 1):
            return None
        index = split.outputs.index(y)
        y, columns = split.input(0), slice(sum(sizes[:index]), sum(sizes[: index + 1]))
    fc = y.made_by("FC")
    norm = fc and fc.input("x").made_by(*NORM_PARAMETERS)
    if fc is None or norm is None or fc.input("x") is not norm.output or norm.output.rank != y.rank:
        return None
    post_ops, (scale_name, bias_name) = fc.attrs.get("post_ops", ()), NORM_PARAMETERS[norm.op]
    parameters = [
        fc.input("weights"),
        fc.optional("bias"),
        norm.input(scale_name),
        norm.optional(bias_name) if bias_name else None,
    ]
    if any(kind != "linear" or beta for kind, _, beta in post_ops) or norm.attrs["axis"] not in (-1, (y.rank or 0) - 1):
        return None
    if any(x and (x.constant is None or x.rank != (2 if x is parameters[0] else 1)) for x in parameters):
        return None
    if norm.attrs["epsilon"] <= 0:
        return None
    weights, bias, scale, shift = (x.known_constant() if x else np.zeros(1, np.float32) for x in parameters)
    factor = math.prod(post_op.alpha for post_op in post_ops)
    offset = np.broadcast_to(shift, len(weights)) @ weights + bias
    return (weights[:, columns] * scale[:, None] * factor).astype(np.float64), offset[columns] * factor
