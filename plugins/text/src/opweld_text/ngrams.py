"""TfIdfVectorizer: counts each row's n-grams."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any

from opweld import Array, Implementation, ModelError, Node, RunError, kernel

MAX_COLUMNS = 1 << 24

Counter = Callable[[Iterable[list[Any]], int], Array]  # (tokens of each row, row count) -> counts


def make_counter(node: Node, has_string_tokens: bool = True) -> Counter:
    from opweld_text._tokens import NGramCounter  # noqa: PLC0415 (few models need it)

    attrs, mode = node.attrs, node.attrs["mode"]
    pool_name, unused_name = ("pool_strings", "pool_int64s")[:: 1 if has_string_tokens else -1]
    if len(attrs.get(unused_name, ())):
        raise ModelError(f"{node}: the input's element type requires {pool_name}; got {unused_name}")
    pool, columns = list(attrs.get(pool_name, ())), list(attrs["ngram_indexes"])
    min_length, max_length = attrs["min_gram_length"], attrs["max_gram_length"]
    if not 0 < min_length <= max_length or attrs["max_skip_count"] < 0:
        requirement = "0 < min_gram_length <= max_gram_length and max_skip_count >= 0"
        raise ModelError(f"{node}: expected {requirement}; got {min_length}, {max_length}, {attrs['max_skip_count']}")
    for column in min(columns, default=-1), max(columns, default=-1):
        if not 0 <= column < MAX_COLUMNS:
            raise ModelError(f"{node}: ngram_indexes must be in the range [0, {MAX_COLUMNS}); got {column}")
    weights = list(attrs.get("weights", ()) if mode != "TF" else ()) or [1.0] * len(columns)
    if mode not in ("TF", "IDF", "TFIDF") or len(weights) != len(columns):
        raise ModelError(
            f"{node}: expected mode TF, IDF or TFIDF and {len(columns)} weights; got {mode!r} and {len(weights)}"
        )
    trie, ngram_index = NGramCounter(max(columns) + 1, attrs["max_skip_count"], mode != "IDF"), 0
    for length, (start, end) in enumerate(itertools.pairwise([*attrs["ngram_counts"], len(pool)]), 1):
        count, remainder = divmod(end - start, length)
        if remainder or not 0 <= start <= end <= len(pool) or ngram_index + count > len(columns):
            raise ModelError(
                f"{node}: ngram_counts must divide the {len(pool)} pool entries into at most {len(columns)} n-grams, "
                f"1 per entry of ngram_indexes; got {list(attrs['ngram_counts'])}"
            )
        for index, first in enumerate(
            range(start, end, length) if min_length <= length <= max_length else (), ngram_index
        ):
            trie.add_ngram(pool[first : first + length], columns[index], weights[index])
        ngram_index += count
    return trie.count_ngrams


@kernel("TfIdfVectorizer")
def tf_idf_vectorizer(node: Node) -> Implementation:
    dtype = node.input(0).dtype
    count, node_name = (
        make_counter(node, "pool_strings" in node.attrs if dtype is None else dtype.kind == "O"),
        str(node),
    )

    def count_ngrams(x: Array) -> Any:
        if x.ndim > 2:
            raise RunError(f"{node_name}: the input must be a vector or a matrix; got shape {list(x.shape)}")
        return count(x.tolist(), len(x)) if x.ndim == 2 else count([x.ravel().tolist()], 1)[0]

    return count_ngrams
