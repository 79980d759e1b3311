"""The function that runs ZipMap. It is published as cacheable, since most classifiers end in that operator."""

from typing import Any

from opweld import Array, RunError
from opweld_ml._kernels import make_score_dicts


def convert_scores(node_name: str, labels: list[Any], keys: list[Any], scores: Array) -> list[dict[Any, float]]:
    """`labels` has the label of each column of `scores`, and `keys` the same labels in the order of each dict."""
    if not labels:
        raise RunError(f"{node_name}: expected at least 1 label; got none")
    try:
        return make_score_dicts(dict.fromkeys(keys), tuple(labels), scores)
    except ValueError as error:
        raise RunError(f"{node_name}: {error}") from None
