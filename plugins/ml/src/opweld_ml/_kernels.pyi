from typing import Any

from opweld import Array

def make_label_encoder(keys: Array, values: Array, item_bytes: int, dtype: int, /) -> object: ...
def make_one_hot_encoder(keys: Array, columns: Array, category_count: int, allows_unknown: bool, /) -> object: ...
def make_svm(
    kernel_type: int,
    gamma: float,
    coef0: float,
    degree: float,
    vectors: Array,
    class_starts: Array,
    coefficients: Array,
    rho: Array,
    prob_a: Array,
    prob_b: Array,
    labels: Array,
    is_one_class: bool,
    /,
) -> object: ...
def find_strings(indices: dict[str, int], strings: Array, /) -> Array: ...
def encode_one_hot(indices: dict[str, int], category_count: int, allows_unknown: bool, strings: Array, /) -> Array: ...
def make_score_dicts(
    template: dict[Any, None], labels: tuple[Any, ...], scores: Array, /
) -> list[dict[Any, float]]: ...

class ColumnFinder:
    def __init__(self, lookups: list[Any], /) -> None: ...
    def find_strings(self, inputs: tuple[Array, ...], /) -> tuple[Array, ...]: ...
