"""Compares the optimized run of a model with an unoptimized one, and finds what causes a difference."""

import bisect
import functools
import importlib
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx

from opweld import ModelError, OptionError, OpweldError, RunError, SessionOptions
from opweld.tooling import (
    ContractViolation,
    Difference,
    Expectation,
    ModelLike,
    ModelSource,
    PassReport,
    Rewrite,
    compare_outputs,
    format_unknown_name,
)
from opweld_tools import DEFAULT_TOP_K
from opweld_tools.accuracy import Accuracy, AccuracyMeter, is_lossy
from opweld_tools.masks import PaddingMasks

UNOPTIMIZED, ONNXRUNTIME = "unoptimized", "onnxruntime"

# In a model that quantizes floats, a last-bit difference moves a value by one quantization level, and propagates.
_ROUNDING_OPS = frozenset(["QuantizeLinear", "DynamicQuantizeLinear", "DynamicQuantizeMatMul", "QAttention"])
_INT8_ACCURACY_LEVEL = 4  # as MatMulNBits's accuracy_level
QUANTIZED_TOLERANCE = 0.1

Differences = dict[str, Difference]  # by output


@dataclass(frozen=True)
class Cause:
    """The first rewrite after which the outputs differ. `kernel` is set where they agree again without that kernel.

    Alternatively, `claim` is a contract that one of the plugin's operators violates.
    """

    plugin: str
    pass_name: str | None = None
    rewrite: Rewrite | None = None
    kernel: str | None = None
    claim: ContractViolation | None = None

    def __str__(self) -> str:
        if self.claim:
            return f"plugin {self.plugin!r}: {self.claim}"
        rewrite = self.rewrite
        location = rewrite and f"pass {self.pass_name!r}, rule {rewrite.rule!r}, at {rewrite.op} node {rewrite.node!r}"
        if self.kernel is None:
            return f"plugin {self.plugin!r}" + (f", {location}" if location else "")
        return f"plugin {self.plugin!r}, kernel {self.kernel!r}" + (
            f", first used after {location}" if location else ""
        )


@dataclass(frozen=True)
class VerificationResult:
    """`outputs` is for the exact optimizations; `loss` is with the requested precision and skip_padding, if any.

    `accuracy` describes the rows of the run that has all the options. It and `loss` ignore masked positions.
    `inconclusive` maps each output that could hide a fault to the reason. If it has any, `agrees` is false.
    """

    agrees: bool
    outputs: Differences
    loss: Differences | None = None
    culprit: Cause | None = None
    inconclusive: dict[str, str] = field(default_factory=dict)
    accuracy: dict[str, Accuracy] = field(default_factory=dict)

    @property
    def has_failed(self) -> bool:
        return not self.agrees and not self.inconclusive


class Verifier:
    """One model and one request. `tolerance` is a fraction of each output's largest magnitude.

    The expected outputs come from opweld without its optimizations, or with `against="onnxruntime"` from that library.
    """

    def __init__(
        self,
        model: ModelLike,
        feeds: Mapping[str, Any],
        options: SessionOptions | None = None,
        tolerance: float | None = None,
        against: str = UNOPTIMIZED,
        top_k: int = DEFAULT_TOP_K,
        ignores_masked: bool = True,
    ) -> None:
        if against not in (UNOPTIMIZED, ONNXRUNTIME):
            raise OptionError(format_unknown_name("reference", against, [UNOPTIMIZED, ONNXRUNTIME]))
        if top_k < 1:
            raise OptionError(f"top_k must be at least 1; got {top_k}")
        source = ModelSource(model, options)
        self._options = options or SessionOptions()
        self._options.check()
        self._output_names = [item.name for item in source.outputs]
        self._experiment = experiment = source.create_experiment(feeds, self._options)
        is_quantized = tolerance is None and any(map(_has_quantized_activations, source.proto.graph.node))
        self._tolerance = QUANTIZED_TOLERANCE if is_quantized else tolerance
        self._is_stepwise = is_quantized and against == UNOPTIMIZED
        run = experiment.run_baseline if against == UNOPTIMIZED else _create_onnxruntime_runner(source, model)
        self._run_reference = run
        self._meter = AccuracyMeter(PaddingMasks(source) if ignores_masked else None, top_k)
        self._expected = Expectation(run, experiment.feeds, self._tolerance, is_quantized)
        repeated = map(compare_outputs, run(experiment.feeds), self._expected.outputs, strict=True)
        if self._has_mismatch(dict(zip(self._output_names, repeated, strict=True))):
            raise ModelError("two unoptimized runs give different outputs, so the model cannot be verified")

    def verdict(self) -> VerificationResult:
        outputs = self._measure_differences()
        if self._has_mismatch(outputs):
            return VerificationResult(False, outputs, culprit=self._find_cause())
        if claim := self._rows_violation or self._experiment.check_definitions(self._expected):
            return VerificationResult(False, outputs, culprit=Cause(claim.plugin, claim=claim))
        feeds = self._experiment.feeds
        return self._create_result(feeds, outputs, self._experiment.exact_runner.run(feeds), self._expected.outputs)

    def check_request(self, feeds: Mapping[str, Any]) -> VerificationResult | None:
        """Checks another request without compiling. Returns None if that request requires a Verifier of its own."""
        if not self._experiment.accepts_feeds(feeds):
            return None
        expected = self._run_reference(dict(feeds))
        try:
            actual = self._experiment.exact_runner.run(feeds)
        except OpweldError:
            return None
        outputs = dict(zip(self._output_names, map(compare_outputs, actual, expected, strict=True), strict=True))
        return None if self._has_mismatch(outputs) else self._create_result(feeds, outputs, actual, expected)

    def _create_result(
        self, feeds: Mapping[str, Any], outputs: Differences, actual: Sequence[Any], expected: Sequence[Any]
    ) -> VerificationResult:
        if lossy := is_lossy(self._options):
            actual = self._experiment.lossy_runner.run(feeds)
        loss, accuracy = self._meter.compare_request(feeds, self._output_names, actual, expected)
        inconclusive = self.find_inconclusive(outputs)
        return VerificationResult(not inconclusive, outputs, loss if lossy else None, None, inconclusive, accuracy)

    def verify_each_pass(self) -> Iterator[tuple[PassReport, Differences, Cause | None]]:
        """For each pass that rewrote something: the outputs after it, and the cause if they differ."""
        passes = self._experiment.passes
        for item, rewrite_count in zip(passes, itertools.accumulate(item.applied for item in passes), strict=True):
            if item.applied and rewrite_count >= self._experiment.baseline_rewrite_count:
                outputs = self._measure_differences(rewrite_count)
                yield item, outputs, self._find_cause(rewrite_count) if self._has_mismatch(outputs) else None

    def find_inconclusive(self, outputs: Differences) -> dict[str, str]:
        """Maps each output that could hide a fault to the reason."""
        return {
            name: reason for name, item in outputs.items() if (reason := item.describe_inconclusive(self._tolerance))
        }

    def get_name_to_disable(self, cause: Cause) -> str:
        """A plugin that every pass set requires cannot be disabled as a whole, so its kernel is named."""
        return cause.kernel if cause.kernel and cause.plugin in self._experiment.required_plugins else cause.plugin

    @functools.cached_property
    def _rows_violation(self) -> ContractViolation | None:
        return self._experiment.check_rows(self._tolerance)

    def _has_mismatch(self, outputs: Differences) -> bool:
        return any(item.exceeds(self._tolerance) for item in outputs.values())

    def _compare_outputs(self, outputs: list[Any]) -> Differences:
        return dict(zip(self._output_names, self._expected.compare(outputs), strict=True))

    def _measure_differences(
        self, rewrite_count: int | None = None, without_kernel: str = "", skip_lowering: bool = False
    ) -> Differences:
        """Returns the differences after `rewrite_count` rewrites, by default after all."""
        try:
            outputs = self._compare_outputs(self._experiment.run(rewrite_count, without_kernel, skip_lowering))
        except OpweldError as error:
            return dict.fromkeys(self._output_names, Difference(math.inf, cosine=0.0, mismatch=str(error)))
        if not self._is_stepwise or not any(x.clear_noise().exceeds(self._tolerance) for x in outputs.values()):
            return outputs
        steps = self._experiment.compare_steps(rewrite_count, without_kernel, skip_lowering)
        if not any(item.clear_noise().exceeds(self._experiment.step_tolerance) for item in steps):
            return dict(zip(self._output_names, steps, strict=False))
        if any(item.exceeds(self._tolerance) for item in steps):
            return {name: item.clear_noise() for name, item in outputs.items()}
        return outputs

    def _find_cause(self, last: int | None = None) -> Cause | None:
        """Bisects the rewrites. The outputs must differ after the `last` rewrite, by default after all."""
        # Lowering passes rely on each operator's `rows`, so a wrong `rows` is the cause.
        if not self._has_mismatch(self._measure_differences(last, skip_lowering=True)) and (
            claim := self._rows_violation
        ):
            return Cause(claim.plugin, claim=claim)
        rewrites = [(item, rewrite) for item in self._experiment.passes for rewrite in item.rewrites]
        first = self._experiment.baseline_rewrite_count
        rewrite_count = bisect.bisect_left(
            range(len(rewrites)),
            True,
            first,
            last,
            key=lambda rewrite_count: self._has_mismatch(self._measure_differences(rewrite_count)),
        )
        item, rewrite = rewrites[rewrite_count - 1] if rewrite_count > first else (None, None)
        before, after = self._experiment.list_steps(rewrite_count - 1), self._experiment.list_steps(rewrite_count)
        # A rewrite may also change a step's attributes alone, and so leave its report as it was.
        changed = [step for step in after if step not in before]
        candidates = changed if item and changed else [*changed, *after]
        for kernel, plugin in {step.kernel: step.plugin for step in candidates}.items():
            if not self._has_mismatch(self._measure_differences(rewrite_count, kernel)):
                return Cause(plugin, item.name if item else None, rewrite, kernel)
        if item:
            return Cause(item.plugin, item.name, rewrite)
        return Cause(changed[0].plugin) if changed else None  # several kernels are wrong, or one that has no fallback


def _has_quantized_activations(node: onnx.NodeProto) -> bool:
    levels = (attr.i for attr in node.attribute if attr.name == "accuracy_level")
    return node.op_type in _ROUNDING_OPS or _INT8_ACCURACY_LEVEL in levels


def _create_onnxruntime_runner(source: ModelSource, model: ModelLike) -> Callable[[dict[str, Any]], Any]:
    """Disables ONNX Runtime's optimizations, which change some outputs."""
    try:
        library = importlib.import_module(ONNXRUNTIME)
    except ModuleNotFoundError:
        raise OptionError("onnxruntime is not installed; run `pip install onnxruntime`") from None
    options = library.SessionOptions()
    options.graph_optimization_level = library.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4  # its errors are raised too
    data = model.SerializeToString() if isinstance(model, onnx.ModelProto) else source.path or model

    @functools.cache
    def get_session() -> Any:
        return library.InferenceSession(data, options, providers=["CPUExecutionProvider"])

    def run_session(feeds: dict[str, Any]) -> Any:
        try:
            return get_session().run(None, {name: value for name, value in feeds.items() if value is not None})
        except Exception as error:  # its errors have no common base class
            raise RunError(f"onnxruntime cannot run the model: {str(error).strip()}") from error

    return run_session
