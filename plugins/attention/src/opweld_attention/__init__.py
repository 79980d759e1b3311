"""Attention as one operator."""

import opweld
from opweld_attention import cache, decomposed, masks, one_query, operator, standard


@opweld.hookimpl
def opweld_operators() -> list[opweld.Operator]:
    return [operator.FUSED_ATTENTION, cache.CACHED_ATTENTION]


@opweld.hookimpl
def opweld_passes() -> list[opweld.Pass]:
    return [
        opweld.Pass("attention_fuse", decomposed.fuse_attention),
        opweld.Pass("attention_operator", standard.RULES),
        opweld.Pass("attention_masks", masks.compact_masks, after=["attention_fuse", "attention_operator"]),
        opweld.Pass("attention_cache", cache.fuse_cache_updates, "finish"),
        opweld.Pass("attention_one_query", one_query.reassociate_projections, "finish", phase="reassociate"),
    ]


@opweld.hookimpl
def opweld_kernels() -> list[opweld.Kernel]:
    return [operator.blocked_attention, cache.cached_attention]
