"""Fuses tokenization and counting, which avoids the padded intermediate array of tokens.

TfIdfVectorizer(Flatten(Tokenizer(StringNormalizer(x))))  ->  BagOfWords(x)
"""

from opweld import (
    Array,
    Builder,
    Implementation,
    Node,
    Operator,
    Pattern,
    PatternBuilder,
    RunError,
    Value,
    kernel,
    require,
    rule,
)
from opweld_text.ngrams import make_counter
from opweld_text.normalizer import make_normalizer
from opweld_text.regex import TOKENIZER, make_splitter
from opweld_text.strings import describe_types


def _get_fused_nodes(node: Node) -> list[Node]:
    """Returns the nodes that a BagOfWords replaces, without their inputs."""
    return [Node(op, [], attrs, name=node.name) for op, attrs in node.attrs["parts"]]


def _decompose_bag_of_words(op: Builder, node: Node) -> Value:
    x = node.input("texts")
    for part in _get_fused_nodes(node):
        x = op.node(part.op, [x], part.attrs).output
    return x


def _make_pattern(op: PatternBuilder, x: Pattern) -> Pattern:
    tokens = op([TOKENIZER], op.one_of(op.StringNormalizer(x).named("normalized"), x)).named("tokens")
    return op.TfIdfVectorizer(op.one_of(op.Flatten(tokens, axis=1), tokens))


@rule(_make_pattern)
def bag_of_words(op: Builder, node: Node, x: Value, normalized: Value | None, tokens: Value) -> Value:
    require(x.rank == 1, f"the input must have rank 1; got {x.rank}")
    *_, tokenizer = producers = [value.producer for value in (normalized, tokens) if value and value.producer]
    require(not tokenizer.attrs["mark"], "Tokenizer's mark must be 0; got 1")
    padding, pool = tokenizer.attrs["pad_value"], node.attrs.get("pool_strings", ())
    require(padding not in pool, f"pad_value must not be in pool_strings; got {padding!r}")
    return op.BagOfWords(x, parts=[(part.op, part.attrs) for part in (*producers, node)])


@kernel("BagOfWords")
def word_counter(node: Node) -> Implementation:
    *normalizers, tokenizer, vectorizer = _get_fused_nodes(node)
    normalize = make_normalizer(*normalizers) if normalizers else list
    split, count, node_name = make_splitter(tokenizer), make_counter(vectorizer), str(node)

    def count_words(x: Array) -> Array:
        try:
            texts = normalize(x.tolist())
            return count(map(split, texts), len(texts))
        except TypeError, AttributeError:
            raise RunError(f"{node_name}: each input element must be a str; got {describe_types(x)}") from None

    return count_words


OPERATOR = Operator("BagOfWords", _decompose_bag_of_words, inputs=["texts"], attributes=["parts"])
