"""Operators on strings, for text pipelines. They are Python kernels, since string tensors hold Python objects."""

import opweld
from opweld_text import bag_of_words, ngrams, normalizer, regex, strings


@opweld.hookimpl
def opweld_operators() -> list[opweld.Operator]:
    return [bag_of_words.OPERATOR, *regex.OPERATORS]


@opweld.hookimpl
def opweld_passes() -> list[opweld.Pass]:
    return [opweld.Pass("bag_of_words", [bag_of_words.bag_of_words], "lower")]


@opweld.hookimpl
def opweld_kernels() -> list[opweld.Kernel]:
    return [
        bag_of_words.word_counter,
        *regex.KERNELS,
        ngrams.tf_idf_vectorizer,
        normalizer.string_normalizer,
        *strings.KERNELS,
    ]
