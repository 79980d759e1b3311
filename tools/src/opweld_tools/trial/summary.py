"""The table at the end of a trial."""

import math
import os
import re
from collections.abc import Sequence

from opweld_tools.accuracy import format_masked_outputs
from opweld_tools.routing.route import ONNXRUNTIME, OPWELD
from opweld_tools.trial.statistics import DEFAULT_PRECISION_ENGINE, SKIP_PADDING_ENGINE, ModelStatistics

HEADINGS = ("model", "requests", "onnxruntime", "opweld", "speed-up", "largest difference")
MAX_LISTED_OUTPUTS = 4
MIN_SIGNIFICANT_SPEEDUP = 1.1  # a smaller ratio of times is within the noise of a trial

_HUB_CACHE_PREFIX = re.compile(r".*/models--([^/]+?)--([^/]+)/snapshots/[^/]+/")


def format_model_name(statistics: ModelStatistics) -> str:
    return _HUB_CACHE_PREFIX.sub(r"\1/\2/", statistics.model).removeprefix(f"{os.getcwd()}/")


def format_row(statistics: ModelStatistics) -> Sequence[str]:
    ort_seconds, opweld_seconds = map(statistics.seconds.get, (ONNXRUNTIME, OPWELD))
    difference = f"{statistics.max_difference:.1e}" if math.isfinite(statistics.max_difference) else "not comparable"
    is_compared = {ONNXRUNTIME, OPWELD} <= {*statistics.seconds, *statistics.warmup_seconds}
    return [
        format_model_name(statistics),
        str(statistics.request_count),
        _format_duration(ort_seconds),
        _format_duration(opweld_seconds),
        f"{ort_seconds / opweld_seconds:.2f}x" if ort_seconds and opweld_seconds else "-",
        difference if is_compared else "-",
    ]


def format_accuracy_rows(statistics: ModelStatistics) -> list[Sequence[str]]:
    """Of a model with many outputs, such as a decoder's caches, shows the first ones and the worst of the others."""
    outputs = list(statistics.accuracy.items())
    remaining = sorted(outputs[MAX_LISTED_OUTPUTS:], key=lambda item: item[1].sort_key)
    if len(remaining) > 1:
        remaining = [(f"{name} (the worst of {len(remaining)} more)", item) for name, item in remaining[:1]]
    model = format_model_name(statistics)
    return [[model, name, *item.format_cells()] for name, item in outputs[:MAX_LISTED_OUTPUTS] + remaining]


def format_advice(statistics: ModelStatistics) -> list[str]:
    if statistics.refusal:
        return [f"It stays on ONNX Runtime: {statistics.refusal}."]
    lines = format_masked_outputs(statistics.accuracy)
    has_precision = DEFAULT_PRECISION_ENGINE in statistics.seconds | statistics.warmup_seconds
    if statistics.failure_count:
        lines.append(
            f"Do not switch: {statistics.failure_count} of its requests failed on opweld, "
            f"with {statistics.error_class}."
        )
    if statistics.mismatch_count and statistics.is_random:
        lines.append("It draws random numbers, so the outputs of two engines differ.")
    elif statistics.mismatch_count:
        extent = "in shape, NaN or infinity" if has_precision else "by more than float rounding"
        lines.append(
            f"The outputs of {statistics.mismatch_count} of its requests differ {extent}. "
            "Look into that before you switch: `opweld try --save-request FILE.npz` saves the worst request."
        )
    if statistics.warmup_seconds:
        times = (f"{_format_duration(seconds)} on {engine}" for engine, seconds in statistics.warmup_seconds.items())
        lines.append(f"The table's times omit {statistics.warmup_count} warm-up request(s): {', '.join(times)}.")
    ort_seconds, opweld_seconds, unpadded_seconds = map(
        statistics.seconds.get, (ONNXRUNTIME, OPWELD, SKIP_PADDING_ENGINE)
    )
    if not ort_seconds or not opweld_seconds:
        return lines
    if not statistics.failure_count and (statistics.is_random or not statistics.mismatch_count):
        lines.append(_format_recommendation(ort_seconds / opweld_seconds, has_precision))
    if default_seconds := statistics.seconds.get(DEFAULT_PRECISION_ENGINE):
        lines.append(
            f"{DEFAULT_PRECISION_ENGINE} takes {_format_duration(default_seconds)}, "
            f"so the precision alone gives a speed-up of {default_seconds / opweld_seconds:.2f}x."
        )
    if unpadded_seconds and opweld_seconds > unpadded_seconds * MIN_SIGNIFICANT_SPEEDUP:
        lines.append(
            f"With skip_padding it takes {_format_duration(unpadded_seconds)}, "
            f"a speed-up of {ort_seconds / unpadded_seconds:.2f}x. The outputs "
            "are then zero at padded positions, which is safe if the program ignores those."
        )
    return lines


def _format_recommendation(speed_up: float, has_precision: bool) -> str:
    if speed_up >= MIN_SIGNIFICANT_SPEEDUP and has_precision:
        return "opweld is faster. If the accuracy suffices, pass --switch, or the precision to replace_onnxruntime()."
    if speed_up >= MIN_SIGNIFICANT_SPEEDUP:
        return "opweld is faster. To switch, call opweld.replace_onnxruntime() first, or pass --switch."
    return "ONNX Runtime is faster." if speed_up * MIN_SIGNIFICANT_SPEEDUP <= 1 else "The engines are about as fast."


def _format_duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.{1 if seconds >= 0.01 else 3}f} ms"
