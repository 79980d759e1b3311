"""Compares the outputs of one request on both engines."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from opweld import SessionOptions
from opweld.tooling import ModelSource, compare_outputs
from opweld_tools.accuracy import DEFAULT_PRECISION, AccuracyMeter, is_lossy, stack_maps
from opweld_tools.masks import PaddingMasks
from opweld_tools.trial.statistics import ModelStatistics


@dataclass(frozen=True)
class ObservedRequest:
    """The values of one request. `outputs` are ONNX Runtime's, and may end in buffers that have no name."""

    feeds: Mapping[str, Any]
    output_names: Sequence[str]
    outputs: Sequence[Any]


class OutputComparer:
    """With a precision or skip_padding, it ignores masked positions, and measures the accuracy of rows."""

    def __init__(self, model: str | bytes, options: SessionOptions, top_k: int) -> None:
        self._allows_rounding = options.precision != DEFAULT_PRECISION
        self._meter = AccuracyMeter(PaddingMasks(ModelSource(model, options)), top_k) if is_lossy(options) else None

    def compare_request(self, request: ObservedRequest, actual: Sequence[Any], statistics: ModelStatistics) -> None:
        """Sets the fields of `statistics`, which describes one request."""
        with np.errstate(all="ignore"):
            if self._meter:
                count = len(request.output_names)
                by_name, statistics.accuracy = self._meter.compare_request(
                    request.feeds, request.output_names, actual[:count], request.outputs[:count]
                )
                differences = list(by_name.values())
            else:
                pairs = zip(actual, request.outputs, strict=True)
                differences = [compare_outputs(*stack_maps(*pair)) for pair in pairs]
        statistics.max_difference = max((item.max_error for item in differences), default=0.0)
        statistics.mismatch_count = int(
            any(item.mismatch if self._allows_rounding else item.exceeds() for item in differences)
        )
