"""StringNormalizer: drops the strings that are stop words, and changes the case of the rest."""

from collections.abc import Callable

import numpy as np

from opweld import Array, Implementation, ModelError, Node, RunError, kernel
from opweld_text.strings import describe_types

CASE_CONVERTERS: dict[str, Callable[[str], str]] = {"LOWER": str.lower, "UPPER": str.upper, "NONE": str}
TURKISH_CASE_MAPS = {"LOWER": {"I": "\N{LATIN SMALL LETTER DOTLESS I}"}, "UPPER": {"i": "İ"}}


def _make_case_converter(action: str, locale: str) -> Callable[[str], str]:
    """Maps characters one to one, like the C library. Python's methods map ß to SS, and a sigma by its context."""
    convert, is_ascii_only = CASE_CONVERTERS[action], locale in ("C", "POSIX")
    overrides = TURKISH_CASE_MAPS.get(action, {}) if locale.startswith(("tr_", "az_")) else {}

    def convert_character(character: str) -> str:
        converted = (
            character if is_ascii_only and not character.isascii() else overrides.get(character) or convert(character)
        )
        return converted[0] if len(converted) == 1 or action == "LOWER" else character

    def convert_text(text: str) -> str:
        converted = convert(text)
        is_one_to_one = len(converted) == len(text) and "Σ" not in text and not overrides and not is_ascii_only
        return converted if is_one_to_one else "".join(map(convert_character, text))

    return convert_text


def make_normalizer(node: Node) -> Callable[[list[str]], list[str]]:
    action, locale = node.attrs["case_change_action"], node.attrs.get("locale", "")
    if action not in CASE_CONVERTERS:
        raise ModelError(f"{node}: case_change_action must be one of {', '.join(CASE_CONVERTERS)}; got {action!r}")
    convert = _make_case_converter(action, locale)
    fold_case = _make_case_converter("NONE" if node.attrs["is_case_sensitive"] else "LOWER", locale)
    stop_words = frozenset(map(fold_case, node.attrs.get("stopwords", ())))

    def normalize_texts(texts: list[str]) -> list[str]:
        retained = [text for text in texts if fold_case(text) not in stop_words] if stop_words else texts
        return [*map(convert, retained)] or [""]

    return normalize_texts


@kernel("StringNormalizer")
def string_normalizer(node: Node) -> Implementation:
    normalize, node_name = make_normalizer(node), str(node)

    def normalize_array(x: Array) -> Array:
        if x.shape[:-1] not in ((), (1,)) or not x.ndim:
            raise RunError(f"{node_name}: the input must have shape [n] or [1, n]; got {list(x.shape)}")
        try:
            texts = normalize(x.ravel().tolist())
        except TypeError, AttributeError:
            raise RunError(f"{node_name}: each input element must be a str; got {describe_types(x)}") from None
        return np.array(texts if x.ndim == 1 else [texts], object)

    return normalize_array
