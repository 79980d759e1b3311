"""Recipes for attention, rotary embeddings, and the cache of keys and values."""

from typing import NamedTuple

from opweld import Recipe, Value
from opweld_native.recipes import require_float32

MASK_TENSOR_NAMES = ("mask", "limit", "bias", "keep", "start")  # the fields of `Masks`, in the kernel's input order


class Masks(NamedTuple):
    """`where(keep, scores + bias, dropped) + where(start <= key <= limit, mask, fill)`

    The tensors broadcast against `[batch, heads, queries, keys]`. `start` and `limit` are int64, one for each query.
    """

    mask: Value | None = None
    limit: Value | None = None
    bias: Value | None = None
    keep: Value | None = None
    start: Value | None = None
    fill: float | None = None
    dropped: float | None = None

    @property
    def tensors(self) -> list[Value | None]:
        return [getattr(self, name) for name in MASK_TENSOR_NAMES]


class Cache(NamedTuple):
    """Past keys and values. `held` and `length` are as for `update_cache`.

    With `held`, bounds and a fill of -inf, the cache and the new rows may be float16, bfloat16, int8, or uint8 with two
    (int4 + 8) in each byte. Integers require float32 scales that broadcast to `[heads, 1, size]`.

    A sliding window evicts `shifts_before` tokens of each sequence before the append, and `shifts_after` after the
    attention, which leaves `capacity` tokens. `held` and the masks refer to the cache between those two.
    """

    keys: Value
    values: Value
    held: Value | None = None
    length: Value | None = None
    key_scales: Value | None = None
    value_scales: Value | None = None
    shifts_before: Value | None = None
    shifts_after: Value | None = None
    capacity: Value | None = None


def attention(
    q: Value,
    k: Value,
    v: Value,
    masks: Masks,
    *,
    scale: float = 1.0,
    softcap: float = 0.0,
    zero_rows: int = 0,
    rows: tuple[Value | None, Value | None] = (None, None),
    cache: Cache | None = None,
    sinks: Value | None = None,
    score_stage: int = 0,
) -> Recipe:
    """`softmax(masks(softcap(q @ k.T * scale))) @ v`, on `[batch, heads, tokens, size]`. k and v may have fewer heads.

    `zero_rows` gives zeros in place of NaN: with 1 for any query, and with 2 for a fully masked one. `rows` are the
    sets of rows that the queries and the keys are packed to. With a `cache`, k and v are appended to it first, and the
    new cache is the second and third output. If it has `held` and the fill is -inf, out-of-range keys are never read,
    and a cache that is overwritten gets no zeros. `sinks`, one for each head, are the logits of an additional key whose
    value is zero.

    Where out-of-range keys are never read, `mask` may end after the largest limit, and `score_stage` requests a fourth
    output of `length` columns: the scores before (1) or after (2) the softmax, with zeros for out-of-range keys.
    """
    require_float32(q, masks.mask, masks.bias, sinks, *(() if cache and cache.held else (k, v)))
    attrs = {"scale": scale, "softcap": softcap, "zero_rows": zero_rows, "fill": masks.fill, "dropped": masks.dropped}
    attrs["score_stage"] = score_stage
    return Recipe("attention", attrs, [q, k, v, *masks.tensors, *rows, *(cache or [None] * len(Cache._fields)), sinks])


def update_cache(past: Value, new: Value, held: Value | None = None, length: Value | None = None) -> Recipe:
    """For each sequence, the first `held` tokens of `past`, then those of `new`, then zeros.

    The result has `length` tokens, or as many as `past` if that is longer. Both are int64; without them this is a
    Concat. Where the result may overwrite `past`, the past tokens are not copied.
    """
    return Recipe("update_cache", {}, [past, new, held, length])


def shift_cache(cache: Value, shifts: Value, length: Value) -> Recipe:
    """`length` tokens of each sequence, from its shift on, and zeros where the cache ends before that."""
    return Recipe("shift_cache", {}, [cache, shifts, length])


def token_bounds(last_indices: Value, query_count: Value, new_key_count: Value, *, causal: bool) -> Recipe:
    """Where a step's tokens lie in a cache, from each sequence's last index (int32) and two int64 scalars.

    The outputs are the queries' positions `[batch, queries]`, `held` for `update_cache`, and `limit` for `Masks`.
    A sequence that is shorter than `query_count` is padded on the right.
    """
    return Recipe("token_bounds", {"causal": causal}, [last_indices, query_count, new_key_count])


def rotate(x: Value, cos: Value, sin: Value, *, pairs: int, interleaved: bool, per_pair: bool) -> Recipe:
    """Rotates each pair (a, b) at the start of x's last axis into `(a * cos - b * sin, b * cos + a * sin)`.

    A pair is two adjacent elements if `interleaved`, and else `pairs` apart. The tables have an entry for each rotated
    element, or `per_pair`, and broadcast against x's other axes, of which there are at most three.
    """
    require_float32(x, cos, sin)
    return Recipe("rotate", {"pairs": pairs, "interleaved": interleaved, "per_pair": per_pair}, [x, cos, sin])
