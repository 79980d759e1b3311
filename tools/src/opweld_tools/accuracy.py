"""The accuracy of an output row by row, over any number of requests. A row is a vector along the last axis."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from opweld import Array, SessionOptions
from opweld.tooling import Difference, compare_outputs
from opweld_tools import DEFAULT_TOP_K
from opweld_tools.masks import PaddingMasks

DEFAULT_PRECISION = SessionOptions().precision


def is_lossy(options: SessionOptions) -> bool:
    return options.precision != DEFAULT_PRECISION or options.skip_padding


@dataclass(frozen=True)
class Accuracy:
    """Sums over the rows of one output. It holds no values of a request."""

    row_count: int = 0
    masked_count: int = 0  # of ignored elements
    element_count: int = 0
    min_row_cosine: float | None = None  # None for integers and strings
    worst_row: Sequence[int] = ()  # its index in the output
    worst_request: str = ""
    top_1_sum: float = 0.0
    top_k_sum: float = 0.0
    top_k_row_count: int = 0  # the rows that have more than k elements

    @property
    def top_1_agreement(self) -> float | None:
        return self.top_1_sum / self.row_count if self.row_count else None

    @property
    def top_k_agreement(self) -> float | None:
        return self.top_k_sum / self.top_k_row_count if self.top_k_row_count else None

    @property
    def sort_key(self) -> float:
        """The least accurate output comes first."""
        return np.inf if self.min_row_cosine is None else self.min_row_cosine

    def merge_with(self, other: Accuracy) -> Accuracy:
        worst = min(self, other, key=lambda item: item.sort_key)
        summed = ("row_count", "masked_count", "element_count", "top_1_sum", "top_k_sum", "top_k_row_count")
        return replace(worst, **{name: getattr(self, name) + getattr(other, name) for name in summed})

    def to_dict(self) -> dict[str, Any]:
        names = ("min_row_cosine", "worst_row", "worst_request", "top_1_agreement", "top_k_agreement")
        return {name: getattr(self, name) for name in (*names, "row_count", "masked_count")}

    def format_cells(self) -> list[str]:
        """The cells under `format_headings`. Fractions are rounded down, so that only full agreement is 100%."""
        fractions = (self.top_1_agreement, self.top_k_agreement)
        return [
            "-" if self.min_row_cosine is None else f"{self.min_row_cosine:.7f}",
            *("-" if fraction is None else f"{int(fraction * 1000 + 1e-9) / 1000:.1%}" for fraction in fractions),
        ]


def format_headings(top_k: int) -> list[str]:
    return ["worst row's cosine", "top 1", f"top {top_k}"]


def format_masked_outputs(accuracies: Mapping[str, Accuracy]) -> list[str]:
    """Returns one line that says how much was ignored as padding, or no line."""
    masked = {name: item for name, item in accuracies.items() if item.masked_count}
    if not masked:
        return []
    (name, first), *others = masked.items()
    suffix = f", and in {len(others)} more output(s)" if others else ""
    return [f"Masked positions are ignored: {first.masked_count / first.element_count:.1%} of {name}{suffix}."]


def merge_accuracies(totals: dict[str, Accuracy], addends: Mapping[str, Accuracy]) -> None:
    for name, accuracy in addends.items():
        totals[name] = totals.get(name, Accuracy()).merge_with(accuracy)


@dataclass(frozen=True)
class AccuracyMeter:
    """Compares the outputs of one model, apart from the padding that `masks` mark."""

    masks: PaddingMasks | None = None
    top_k: int = DEFAULT_TOP_K

    def compare_request(
        self, feeds: Mapping[str, Any], names: Iterable[str], actual: Iterable[Any], expected: Iterable[Any]
    ) -> tuple[dict[str, Difference], dict[str, Accuracy]]:
        differences, accuracies = {}, {}
        for name, *pair in zip(names, actual, expected, strict=True):
            differences[name], accuracies[name] = self._compare_output(feeds, name, *stack_maps(*pair))
        return differences, accuracies

    def _compare_output(
        self, feeds: Mapping[str, Any], name: str, actual: Any, expected: Any
    ) -> tuple[Difference, Accuracy]:
        are_arrays = isinstance(actual, np.ndarray) and isinstance(expected, np.ndarray)
        if not are_arrays or (actual.shape, actual.dtype) != (expected.shape, expected.dtype) or not actual.size:
            return compare_outputs(actual, expected), Accuracy()
        padding = self.masks.find_padding(feeds, name, actual.shape) if self.masks else None
        is_valid = np.broadcast_to(True if padding is None else ~padding, actual.shape)
        difference = compare_outputs(actual[is_valid], expected[is_valid])
        valid_count = int(np.count_nonzero(is_valid))
        if difference.mismatch and actual.dtype.kind not in "OU":
            accuracy = Accuracy()
        elif "float" in actual.dtype.name:
            accuracy = _compare_rows(actual, expected, is_valid, self.top_k)
        else:  # labels
            accuracy = Accuracy(valid_count, top_1_sum=int(np.count_nonzero((actual == expected) & is_valid)))
        return difference, replace(accuracy, masked_count=actual.size - valid_count, element_count=actual.size)


def stack_maps(actual: Any, expected: Any) -> tuple[Any, Any]:
    """Converts a classifier's lists of dicts to matrices, which have rows and are much faster to compare."""
    if isinstance(actual, list) and isinstance(expected, list) and expected and isinstance(expected[0], dict):
        keys = expected[0].keys()
        if all(isinstance(row, dict) and row.keys() == keys for row in (*actual, *expected)):
            actual, expected = (
                np.array([[row[key] for key in keys] for row in rows], np.float32) for rows in (actual, expected)
            )
    return actual, expected


def _compare_rows(actual: Array, expected: Array, is_valid: Array, top_k: int) -> Accuracy:
    shape = list(actual.shape) or [1]
    while len(shape) > 1 and shape[-1] == 1:  # a column of scores is ranked as one row
        shape.pop()
    is_valid = is_valid.reshape(-1, shape[-1])
    (row_indices,) = np.nonzero(is_valid.any(axis=1))
    if not row_indices.size:
        return Accuracy()
    is_valid = is_valid[row_indices]
    actual, expected = (x.reshape(-1, shape[-1])[row_indices].astype(np.float64) for x in (actual, expected))
    cosines = _compute_cosines(actual, expected, is_valid & np.isfinite(expected))
    actual, expected = (np.where(is_valid & ~np.isnan(x), x, -np.inf) for x in (actual, expected))
    is_long = is_valid.sum(axis=1) > top_k
    return Accuracy(
        row_count=len(cosines),
        min_row_cosine=float(cosines.min()),
        worst_row=[int(index) for index in np.unravel_index(row_indices[cosines.argmin()], shape[:-1])],
        top_1_sum=_sum_agreement(actual, expected, 1),
        top_k_sum=_sum_agreement(actual[is_long], expected[is_long], top_k) if is_long.any() else 0.0,
        top_k_row_count=int(is_long.sum()),
    )


def _compute_cosines(actual: Array, expected: Array, is_valid: Array) -> Array:
    """The cosine of two rows of zeros is 1, and that of zeros and another row is 0."""

    def normalize_rows(rows: Array) -> Array:
        rows = np.where(is_valid, rows, 0)
        rows /= np.abs(rows).max(axis=1, keepdims=True).clip(np.finfo(rows.dtype).tiny)  # squares must not overflow
        rows /= np.linalg.norm(rows, axis=1, keepdims=True).clip(np.finfo(rows.dtype).tiny)
        return rows

    actual, expected = normalize_rows(actual), normalize_rows(expected)
    return np.where((actual == expected).all(axis=1), 1.0, np.einsum("ij,ij->i", actual, expected).clip(-1, 1))


def _sum_agreement(actual: Array, expected: Array, k: int) -> float:
    """Sums, over the rows, the fraction of the actual top k that is in the expected top k or ties with it."""
    actual_indices = np.argpartition(actual, -k, axis=1)[:, -k:]
    thresholds = np.partition(expected, -k, axis=1)[:, -k, None]
    return int(np.count_nonzero(np.take_along_axis(expected, actual_indices, axis=1) >= thresholds)) / k
