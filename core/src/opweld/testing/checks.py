"""Runs a case with and without its fusions, and compares."""

import contextlib
import copy
import functools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypedDict

import onnx

from opweld.errors import ModelError, OpweldError, PluginError, RunError
from opweld.formats.source import Source
from opweld.ir.operators import Operator
from opweld.options import SessionOptions
from opweld.plugins.discovery import Plugin
from opweld.plugins.kernels import Kernel
from opweld.plugins.pass_sets import PassSet
from opweld.plugins.selection import select
from opweld.rewrite.passes import Pass
from opweld.session.report import Report
from opweld.testing.cases import DEFAULT_OPSET, Case, Feeds, Sizes, Values, parse
from opweld.testing.comparison import Difference, Expectation, Run, compare_outputs
from opweld.testing.contracts import find_definition_violation, find_rows_violation
from opweld.testing.near_misses import MAX_VALUE_EDITS, NearMiss, near_misses
from opweld.testing.runner import GraphRunner, Setup

TEST_PLUGIN_NAME = "under-test"  # the plugin that holds passes, kernels and operators given by themselves
BUNDLED_VALUE_EDITS = 2  # per kind; the bundled plugins have many tests of each rule
_INCONCLUSIVE_HINT = "Give other `values`, or `tolerance=0` if exactly this output is meant."

Oracle = Callable[[bytes, Feeds], Sequence[Any]]


class Settings(TypedDict, total=False):
    plugins: Sequence[Any]
    options: SessionOptions
    opset: int
    values: Values
    sizes: Sequence[Sizes]
    seed: int
    oracle: Oracle
    tolerance: float
    near_misses: bool


class Runner(GraphRunner):
    """A model, compiled. See `assert_fuses` for `plugins`."""

    def __init__(
        self, model: onnx.ModelProto, plugins: Sequence[Any] | None = None, options: SessionOptions | None = None
    ) -> None:
        self.setup = _create_setup(model, plugins, options)
        super().__init__(*self.setup.optimize_graph())


def _create_setup(
    model: onnx.ModelProto, plugins: Sequence[Any] | None, options: SessionOptions | None = None
) -> Setup:
    options = copy.copy(options or SessionOptions())
    extra = [] if plugins is None else _create_plugins([item for item in plugins if not isinstance(item, str)])
    if plugins is not None:
        base = "none" if options.pass_set == "default" else options.pass_set
        options.pass_set = PassSet(base, [item for item in plugins if isinstance(item, str)])  # type: ignore[assignment]
    return Setup(Source(model), options, select(options, extra))


def _compile_model(setup: Setup, model: onnx.ModelProto) -> GraphRunner:
    return GraphRunner(*replace(setup, source=Source(model)).optimize_graph())


def _create_plugins(items: Sequence[Any]) -> list[Plugin]:
    def filter_by_type(kind: type) -> list[Any]:
        return [item for item in items if isinstance(item, kind)]

    modules = [item for item in items if not isinstance(item, Plugin | Operator | Pass | Kernel)]
    names = [
        getattr(item, "__name__", type(item).__name__).removeprefix("opweld_").replace("_", "-") for item in modules
    ]
    test_plugin = Plugin(TEST_PLUGIN_NAME, filter_by_type(Operator), filter_by_type(Pass), filter_by_type(Kernel))
    return [*filter_by_type(Plugin), *map(Plugin.from_hooks, names, modules, strict=False), test_plugin]


def check_fusion(text: str | onnx.ModelProto, settings: Settings, check_report: Callable[[Report], None]) -> Report:
    """Compile, let `check_report` look at the report, and then compare the numbers."""
    __tracebackhide__ = True
    if unknown := settings.keys() - Settings.__optional_keys__:
        raise TypeError(f"unknown arguments {sorted(unknown)}; choose from {sorted(Settings.__optional_keys__)}")
    case = parse(
        text,
        opset=settings.get("opset", DEFAULT_OPSET),
        values=settings.get("values"),
        sizes=settings.get("sizes"),
        seed=settings.get("seed", 0),
    )
    fused = Runner(case.model, settings.get("plugins"), settings.get("options"))
    for name, problem in fused.setup.selection.order_problems.items():
        raise AssertionError(f"pass {name!r}: {problem}")
    check_report(fused.report)
    unfused = _create_setup(case.model, [])
    reference = _create_reference(case.model, settings.get("oracle"), unfused)
    expectations = [Expectation(reference, feeds, settings.get("tolerance")) for feeds in case.requests]
    by_output = zip(*(item.outputs for item in expectations), strict=True)
    scales = [max(compare_outputs(output, output).scale for output in outputs) for outputs in by_output]
    result = [_assert_outputs_match(case, fused, item, scales) for item in expectations]
    for declared, differences in zip(case.model.graph.output, zip(*result, strict=True), strict=True):
        reasons = [item.describe_inconclusive(settings.get("tolerance")) for item in differences if item.size]
        if reasons and all(reasons):
            problem = (
                f"inconclusive: output {declared.name!r} would hide a fault, as {reasons[0]}. {_INCONCLUSIVE_HINT}"
            )
            if Difference.WITHIN_NOISE_REASON in reasons:  # a test may expect zeros or a constant output
                raise AssertionError(problem)
            warnings.warn(problem, stacklevel=3)
    if any(item.applied for item in fused.report.passes):
        _check_contracts(fused.setup, expectations)
    if settings.get("near_misses", True):
        plugins = fused.setup.selection.plugins.values()
        is_bundled = all(plugin.is_bundled for plugin in plugins if plugin.passes or plugin.kernels)
        for description, miss in near_misses(case, BUNDLED_VALUE_EDITS if is_bundled else MAX_VALUE_EDITS):
            try:
                _check_near_miss(description, miss, fused.setup, unfused, settings, scales)
            except (AssertionError, OpweldError) as error:
                graph = onnx.printer.to_text(_strip_weights(miss.model.graph))
                raise AssertionError(f"near miss, where {description}: {error}\n\n{graph}") from error
    return fused.report


def _create_reference(model: onnx.ModelProto, oracle: Oracle | None, unfused: Setup) -> Run:
    return functools.partial(oracle, model.SerializeToString()) if oracle else _compile_model(unfused, model).run


def _check_contracts(setup: Setup, expectations: Sequence[Expectation]) -> None:
    __tracebackhide__ = True
    largest = max(expectations, key=lambda item: sum(array.size for array in item.feeds.values()))
    if violation := find_rows_violation(setup, largest.feeds, largest.tolerance) or find_definition_violation(
        setup, expectations
    ):
        raise AssertionError(f"plugin {violation.plugin!r}: {violation}")


def _check_near_miss(
    description: str, miss: NearMiss, fused: Setup, unfused: Setup, settings: Settings, scales: Sequence[float]
) -> None:
    try:
        typed = onnx.shape_inference.infer_shapes(miss.model, check_type=True, strict_mode=True)
    except onnx.shape_inference.InferenceError:
        return  # the change made the graph invalid
    oracle = settings.get("oracle") if any(node.domain for node in miss.model.graph.node) else None
    compiled = functools.partial(_compile_model, fused, miss.model)
    try:
        reference = _create_reference(typed if oracle else miss.model, oracle, unfused)
        expectation = Expectation(reference, miss.requests[0], settings.get("tolerance"))
    except Exception as error:  # an oracle's errors share no base
        with contextlib.suppress(ModelError, RunError):
            compiled()  # a plugin must still decline, and not raise
        source = "the oracle" if oracle else "the unfused graph"
        note = f"the near miss where {description} is not checked, as {source} raises {error!r}"
        if miss.must_run or isinstance(error, PluginError):
            warnings.warn(note, stacklevel=4)
        else:
            print(note)  # usually, the changed shapes do not fit each other
    else:
        _assert_outputs_match(miss, compiled(), expectation, scales)


def _assert_outputs_match(
    case: Case, fused: GraphRunner, expectation: Expectation, scales: Sequence[float]
) -> list[Difference]:
    __tracebackhide__ = True
    differences = expectation.compare(fused.run(expectation.feeds), scales)
    for declared, result in zip(case.model.graph.output, differences, strict=True):
        if result.exceeds(expectation.tolerance):
            shapes = {name: list(array.shape) for name, array in expectation.feeds.items()}
            raise AssertionError(f"output {declared.name!r} is wrong for inputs {shapes}: {result}\n\n{fused.report}")
    return differences


def _strip_weights(graph: onnx.GraphProto) -> onnx.GraphProto:
    weights = [onnx.helper.make_tensor_value_info(item.name, item.data_type, item.dims) for item in graph.initializer]
    return onnx.helper.make_graph(graph.node, graph.name, [*graph.input, *weights], graph.output)
