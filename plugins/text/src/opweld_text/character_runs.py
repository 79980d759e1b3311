r"""A fast path for common token patterns, such as `\b\w\w+\b`, and separators of one character.

Their tokens are runs of one character class. A lookup table, computed with RE2, is faster than the general DFA.
"""

import functools
import re
from collections.abc import Callable, Sequence

Splitter = Callable[[str], list[str]]
Matcher = Callable[[str, str], bool]  # (pattern, text) -> whether the pattern matches the whole text

# Matches one character, and either all non-ASCII characters or none.
_CLASS = r"""(?:\\[dswDSW.?!*+(){}|$^\[\]-]|\[\^?(?:\\[dswDSW.-]|[ -Z^-~])+\]|[\w\s!"#%&',./:;<=>@~-])"""
_TOKEN = re.compile(
    rf"(?P<before>\\b)?(?P<first>{_CLASS})?(?P<rest>{_CLASS})(?P<count>[+*]|\{{[1-9],\}})(?P<after>\\b)?", re.ASCII
)
_SEPARATOR = re.compile(rf"{_CLASS}\+?", re.ASCII)
_CHARACTERS = [*map(chr, range(129))]  # the last represents all non-ASCII characters


def make_token_splitter(pattern: str, min_length: int, matcher: Matcher) -> Splitter | None:
    if not (match := _TOKEN.fullmatch(pattern)):
        return None
    min_repeats = int(match["count"].strip("{,}").replace("+", "1").replace("*", "0")) + bool(match["first"])
    first, rest = ([matcher(part or match["rest"], c) for c in _CHARACTERS] for part in match.group("first", "rest"))
    return _make_run_finder(first, rest, max(min_repeats, min_length), bool(match["before"]), bool(match["after"]))


def make_separator_splitter(separators: Sequence[str], min_length: int, matcher: Matcher) -> Splitter | None:
    if not all(map(_SEPARATOR.fullmatch, separators)):
        return None
    in_token = [not any(matcher(separator, c) for separator in separators) for c in _CHARACTERS]
    return _make_run_finder(in_token, in_token, min_length, boundary_before=False, boundary_after=False)


def _make_run_finder(
    first: list[bool], rest: list[bool], min_length: int, boundary_before: bool, boundary_after: bool
) -> Splitter:
    from opweld_text._tokens import find_runs  # noqa: PLC0415 (few models need it)

    is_word = [c.isascii() and (c.isalnum() or c == "_") for c in _CHARACTERS]
    table = bytes(a | b << 1 | c << 2 for a, b, c in zip(first, rest, is_word, strict=True))
    return functools.partial(find_runs, table, min_length, boundary_before, boundary_after)
