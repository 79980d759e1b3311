"""Regular expressions, in RE2's dialect: Tokenizer and RegexFullMatch."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from opweld import Array, Implementation, ModelError, Node, Operator, RunError, UnsupportedError, dims, kernel
from opweld_text import automaton, character_runs
from opweld_text.strings import describe_types

TOKENIZER = "com.microsoft.Tokenizer"
TOKENIZER_ATTRIBUTES = ["mark", "mincharnum", "pad_value", "separators", "tokenexp"]
START_MARK, END_MARK = "\x02", "\x03"


def _compile_pattern(node: Node, pattern: str) -> Any:
    """Compiles `pattern` for UTF-8 bytes, which RE2 matches by code point."""
    import re2  # type: ignore[import-untyped] # noqa: PLC0415 (few models need it)

    options = re2.Options()
    options.longest_match = options.never_capture = True
    options.log_errors = False
    try:
        return re2.compile(pattern.encode(), options)
    except (re2.error, UnicodeError) as error:
        raise ModelError(f"{node}: expected a pattern in RE2 syntax; got {pattern!r}: {error}") from None


def _encode_utf8(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def _decode_utf8(data: bytes) -> str:
    return data.decode(errors="surrogatepass")


def _find_next_character(data: bytes, position: int) -> int:
    position += 1
    while position < len(data) and data[position] & 0xC0 == 0x80:
        position += 1
    return position


def _find_matches(expression: Any, min_length: int, text: str) -> list[str]:
    tokens, data, position = [], _encode_utf8(text), 0
    while position < len(data) and (match := expression.search(data, position)):
        start, position = match.span()
        if len(token := _decode_utf8(data[start:position])) >= min_length:
            tokens.append(token)
        else:
            position = _find_next_character(data, start)
    return tokens


def _split_at_matches(expression: Any, text: str) -> Iterator[str]:
    data, position = _encode_utf8(text), 0
    while position < len(data) and (match := expression.search(data, position)):
        start, end = match.span()
        yield _decode_utf8(data[position:start])
        position = end if end > start else _find_next_character(data, start)
    yield _decode_utf8(data[position:])


def _make_matcher(node: Node) -> character_runs.Matcher:
    compile_pattern = functools.cache(functools.partial(_compile_pattern, node))
    return lambda pattern, text: compile_pattern(pattern).fullmatch(_encode_utf8(text)) is not None


class _Expression:
    """A pattern that runs as a DFA where it can, and otherwise on RE2."""

    def __init__(self, node: Node, pattern: str) -> None:
        self._compiled = _compile_pattern(node, pattern)
        self._scanner = automaton.make_scanner(pattern, _make_matcher(node))

    def find_matches(self, min_length: int, text: str) -> list[str]:
        tokens = self._scanner.find_matches(text, min_length) if self._scanner else None
        return _find_matches(self._compiled, min_length, text) if tokens is None else tokens

    def split_at_matches(self, min_length: int, texts: list[str]) -> list[str]:
        if self._scanner and (tokens := self._scanner.split_at_matches(texts, min_length)) is not None:
            return tokens
        return [part for text in texts for part in _split_at_matches(self._compiled, text) if len(part) >= min_length]

    def is_full_match(self, text: str) -> bool:
        is_match = self._scanner.is_full_match(text) if self._scanner else None
        return self._compiled.fullmatch(_encode_utf8(text)) is not None if is_match is None else is_match


def _split_at_separators(separators: list[_Expression], min_length: int, text: str) -> list[str]:
    tokens = [text]
    for separator in separators:
        tokens = separator.split_at_matches(min_length, tokens)
    return tokens


def make_splitter(node: Node) -> character_runs.Splitter:
    separators, pattern = node.attrs.get("separators"), node.attrs.get("tokenexp", "")
    min_length = node.attrs["mincharnum"]
    if separators == [""] or (not separators and pattern == "."):
        return list
    expressions, matcher = [_Expression(node, item) for item in separators or [pattern]], _make_matcher(node)
    if separators:
        return character_runs.make_separator_splitter(separators, min_length, matcher) or functools.partial(
            _split_at_separators, expressions, min_length
        )
    return character_runs.make_token_splitter(pattern, min_length, matcher) or functools.partial(
        expressions[0].find_matches, min_length
    )


def _infer_tokens(node: Node) -> None:
    x, attrs = node.input(0), node.attrs
    if x.dtype not in (None, "object") or x.rank not in (None, 1, 2):
        raise ValueError(f"the input must be a vector or a matrix of strings; got {x.dtype} of rank {x.rank}")
    if len(node.inputs) != 1 or len(node.outputs) != 1:
        raise ValueError(f"expected 1 input and 1 output; got {len(node.inputs)} and {len(node.outputs)}")
    texts = [attrs.get("pad_value"), attrs.get("tokenexp", ""), *attrs.get("separators", ())]
    if {*map(type, texts)} != {str} or type(attrs.get("mark")) is not int or attrs.get("mincharnum", 0) < 1:
        raise ValueError(
            f"expected an integer mark, mincharnum >= 1, and strings for pad_value and the patterns; got {attrs}"
        )
    separators, pattern = attrs.get("separators"), attrs.get("tokenexp")
    if bool(separators) == bool(pattern):
        raise ValueError(f"expected either separators or tokenexp; got {separators!r} and {pattern!r}")
    if (separators == [""] or pattern == ".") and attrs["mincharnum"] > 1:
        raise ValueError(f"mincharnum must be 1 when each character is a token; got {attrs['mincharnum']}")
    if unknown := sorted(attrs.keys() - {*TOKENIZER_ATTRIBUTES}):
        raise UnsupportedError(f"{node} has the unknown attributes {unknown}; expected {TOKENIZER_ATTRIBUTES}")
    node.output.dtype, node.output.shape = np.dtype(object), x.shape and (*x.shape, dims.make_unknown())


@kernel(TOKENIZER)
def tokenizer(node: Node) -> Implementation:
    split, has_marks, padding, node_name = make_splitter(node), node.attrs["mark"], [node.attrs["pad_value"]], str(node)

    def split_array(x: Array) -> Array:
        try:
            rows = list(map(split, x.ravel().tolist()))
        except TypeError, AttributeError:
            raise RunError(f"{node_name}: each input element must be a str; got {describe_types(x)}") from None
        if has_marks and any(rows):
            rows = [[START_MARK, *row, END_MARK] for row in rows]
        max_token_count, tokens = max(map(len, rows), default=0), []
        for row in rows:
            tokens += row
            tokens += padding * (max_token_count - len(row))
        return np.fromiter(tokens, object, len(tokens)).reshape(*x.shape, max_token_count)

    return split_array


@kernel("RegexFullMatch")
def regex_full_match(node: Node) -> Implementation:
    match = _Expression(node, node.attrs.get("pattern", "")).is_full_match
    node_name = str(node)

    def match_array(x: Array) -> Array:
        try:
            return np.fromiter(map(match, x.flat), bool, x.size).reshape(x.shape)
        except TypeError, AttributeError:
            raise RunError(f"{node_name}: each input element must be a str; got {describe_types(x)}") from None

    return match_array


OPERATORS = [Operator(TOKENIZER, infer=_infer_tokens)]
KERNELS = [regex_full_match, tokenizer]
