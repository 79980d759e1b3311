"""Measures the error between actual and expected outputs."""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

TOLERANCE = 1e-4
_LOW_PRECISION_TOLERANCES = {"float16": 4e-3, "bfloat16": 3e-2}
_EPSILON = float(np.finfo(np.float32).eps)
PERTURBATION, PERTURBED_RUN_COUNT, NOISE_MARGIN = 4 * _EPSILON, 2, 8

Run = Callable[[dict[str, Any]], Sequence[Any]]


@dataclass(frozen=True)
class Difference:
    """How one output differs from the expected one."""

    WITHIN_NOISE_REASON: ClassVar[str] = "it differs, but rounding alone moves it as far"

    max_error: float = 0.0
    scale: float = 0.0  # the largest finite magnitude expected
    cosine: float = 1.0
    dtype: str = ""
    mismatch: str = ""  # what differs besides finite numbers
    spread: float | None = None  # from the least to the greatest number expected, if there are several, all finite
    size: int = 0
    noise: float = 0.0  # how far rounding alone may move the output

    def exceeds(self, tolerance: float | None = None) -> bool:
        """Whether the output is wrong. `tolerance` is relative to `scale`. By default, integers must be equal."""
        relative_tolerance = self.resolve_tolerance(tolerance)
        allowed_noise = self.noise if self.scale else relative_tolerance
        return bool(self.mismatch) or self.max_error > max(relative_tolerance * self.scale, allowed_noise)

    def clear_noise(self) -> Difference:
        """A copy with no allowance for rounding noise."""
        return replace(self, noise=0.0)

    def describe_inconclusive(self, tolerance: float | None = None) -> str:
        """Why an output that is not wrong would not have shown a fault either. Empty if it would have."""
        relative_tolerance = self.resolve_tolerance(tolerance)
        if not relative_tolerance or not self.size or self.exceeds(tolerance):
            return ""
        if not self.scale:
            return "it holds no finite number but 0"
        if self.max_error > relative_tolerance * self.scale:
            return self.WITHIN_NOISE_REASON
        return (
            "all its values are the same"
            if self.spread is not None and self.spread <= relative_tolerance * self.scale
            else ""
        )

    def resolve_tolerance(self, tolerance: float | None) -> float:
        """The tolerance, or the default one for the output's type."""
        if tolerance is not None:
            return tolerance
        return _LOW_PRECISION_TOLERANCES.get(self.dtype, TOLERANCE) if "float" in self.dtype else 0.0

    def __str__(self) -> str:
        return self.mismatch or f"max error {self.max_error:.3g} on values up to {self.scale:.3g}"


class Expectation:
    """The right outputs of one request, from `run`.

    The allowance for rounding noise is capped, or a discontinuous output could mask any error. It is not capped for a
    model that `quantizes` its activations.
    """

    def __init__(
        self, run: Run, feeds: Mapping[str, Any], tolerance: float | None = None, quantizes: bool = False
    ) -> None:
        self._run, self.feeds, self.tolerance, self.quantizes = run, feeds, tolerance, quantizes
        self.outputs = run(dict(feeds))

    def compare(self, outputs: Sequence[Any], other_scales: Sequence[float] = ()) -> list[Difference]:
        """`other_scales` are the first outputs' in other requests: here they may be small by chance."""
        differences = [compare_outputs(*pair) for pair in zip(outputs, self.outputs, strict=True)]
        if not any(item.exceeds(self.tolerance) for item in differences):
            return differences
        rows = itertools.zip_longest(self._sensitivities, other_scales, fillvalue=0.0)
        noises = (NOISE_MARGIN * max(sensitivity, scale * _EPSILON) for sensitivity, scale in rows)
        return [
            replace(item, noise=noise if self.quantizes else min(noise, item.resolve_tolerance(self.tolerance)))
            for item, noise in zip(differences, noises, strict=True)
        ]

    @functools.cached_property
    def _sensitivities(self) -> list[float]:
        """The maximum change of each output when the inputs are perturbed by a few ULPs."""
        rng = np.random.default_rng(0)
        runs = [
            self._run({name: _perturb_input(x, rng) for name, x in self.feeds.items()})
            for _ in range(PERTURBED_RUN_COUNT)
        ]
        deviations = (
            [compare_outputs(run[index], expected) for run in runs] for index, expected in enumerate(self.outputs)
        )
        return [max((item.max_error for item in items if not item.mismatch), default=0.0) for items in deviations]


def _perturb_input(value: Any, rng: np.random.Generator) -> Any:
    """Integer values are not perturbed, since they may be masks or counts."""
    if not isinstance(value, np.ndarray) or value.dtype not in (np.float32, np.float64):
        return value
    factors = 1 + PERTURBATION * rng.uniform(-1, 1, value.shape)
    return np.where(value == np.round(value), value, value * factors).astype(value.dtype)


def compare_outputs(actual: Any, expected: Any) -> Difference:
    """Compare two tensors, or two sequences or maps of them."""
    if isinstance(actual, dict) and isinstance(expected, dict) and actual.keys() == expected.keys():
        return compare_outputs(np.array([actual[key] for key in expected]), np.array(list(expected.values())))
    if isinstance(actual, list) and isinstance(expected, list):
        if len(actual) != len(expected):
            return create_mismatch(f"{len(actual)} items; expected {len(expected)}")
        return get_worst_difference([compare_outputs(*pair) for pair in zip(actual, expected, strict=True)])
    actual, expected = np.asarray(actual), np.asarray(expected)
    if actual.dtype != expected.dtype or actual.shape != expected.shape:
        return create_mismatch(f"{actual.dtype}{list(actual.shape)}; expected {expected.dtype}{list(expected.shape)}")
    if actual.dtype.kind in "OUSc":
        return Difference() if np.array_equal(actual, expected) else create_mismatch("other elements")
    a, b = actual.astype(np.float64).ravel(), expected.astype(np.float64).ravel()
    finite = np.isfinite(a) & np.isfinite(b)
    if not np.array_equal(a[~finite], b[~finite], equal_nan=True):
        return create_mismatch("NaN or infinity at other indices")
    a, b = a[finite], b[finite]
    error, scale = float(np.abs(a - b).max(initial=0)), float(np.abs(b).max(initial=0))
    if actual.dtype.kind in "iu" and not np.array_equal(actual, expected):
        error = max(error, 1.0)  # float64 does not tell large integers apart
    spread = float(b.max()) - float(b.min()) if b.size > 1 and finite.all() else None
    a, b = (x / (np.abs(x).max(initial=0) or 1) for x in (a, b))
    norms = math.sqrt(np.square(a).sum() * np.square(b).sum())
    cosine = float((a * b).sum() / norms) if norms else float(error == 0)
    return Difference(error, scale, cosine, actual.dtype.name, spread=spread, size=actual.size)


def get_worst_difference(differences: Sequence[Difference]) -> Difference:
    """The one with the largest error for its scale; among equals, the one that would show a fault best."""

    def get_sort_key(item: Difference) -> tuple[float, float]:
        return item.max_error / (item.scale or 1), item.spread or 0

    return max(differences, key=get_sort_key, default=Difference())


def create_mismatch(description: str) -> Difference:
    """A difference that no tolerance covers."""
    return Difference(math.inf, cosine=0.0, mismatch=description)
