"""Runs one request after a chosen number of rewrites, or without one kernel."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from opweld.errors import UnsupportedError
from opweld.formats.source import Source
from opweld.ir.graph import Graph
from opweld.options import SessionOptions
from opweld.plugins.pass_sets import list_required_plugins
from opweld.plugins.selection import select
from opweld.rewrite.passes import STAGES
from opweld.rewrite.records import PassReport
from opweld.session.compiler import Compiler
from opweld.session.optimizing import LAST_STAGE
from opweld.session.signature import Signature
from opweld.session.step_report import StepReport
from opweld.testing.comparison import Difference, Expectation
from opweld.testing.contracts import ContractViolation, find_definition_violation, find_rows_violation
from opweld.testing.runner import GraphRunner, Setup
from opweld.testing.stepwise import STEP_TOLERANCE, compare_stepwise, list_computed_values


class RewriteExperiment:
    """Compiles with `options`, but in float32 and without skip_padding. A `rewrite_count` of None means all rewrites.

    The baseline uses the pass set `none`, plus the first `baseline_rewrite_count` rewrites if its operators need them.
    """

    step_tolerance = STEP_TOLERANCE

    def __init__(self, source: Source, signature: Signature, feeds: Mapping[str, Any], options: SessionOptions) -> None:
        self.feeds, named_dims_match = signature.convert_feeds(feeds)
        self._signature, self._options = signature, options
        self.required_plugins = list_required_plugins()
        exact = replace(options, precision="f32", skip_padding=False)
        overridden = frozenset(self.feeds.keys() - signature.inputs.keys())
        self._setup = Setup(source, exact, select(exact), overridden, named_dims_match)
        self.baseline_rewrite_count, self._compile_baseline, baseline = self._create_baseline()
        self.run_baseline = baseline.run
        self._baseline_steps = [replace(step, variant="") for step in baseline.report.steps]  # as before a build

    @functools.cached_property
    def passes(self) -> list[PassReport]:
        return self._setup.optimize_graph()[0].report.passes

    def accepts_feeds(self, feeds: Mapping[str, Any]) -> bool:
        """Whether the graphs that are compiled for `self.feeds` are valid for this request too."""
        converted, named_dims_match = self._signature.convert_feeds(feeds)
        return converted.keys() == self.feeds.keys() and named_dims_match == self._setup.trust_names

    @functools.cached_property
    def exact_runner(self) -> GraphRunner:
        return GraphRunner(*self._setup.optimize_graph())

    @functools.cached_property
    def lossy_runner(self) -> GraphRunner:
        """Has the precision and skip_padding of the options."""
        return GraphRunner(*self._replace_options(self._options).optimize_graph())

    def run(self, rewrite_count: int | None = None, without_kernel: str = "", skip_lowering: bool = False) -> list[Any]:
        """With `skip_lowering`, only the stages that `opweld.optimize` saves are applied."""
        if rewrite_count is None and not without_kernel and not skip_lowering:
            return self.exact_runner.run(self.feeds)
        stage = LAST_STAGE if skip_lowering else STAGES[-1]
        return GraphRunner(*self._setup.optimize_graph(stage, rewrite_count), without_kernel).run(self.feeds)

    def compare_steps(self, rewrite_count: int | None, without_kernel: str, skip_lowering: bool) -> list[Difference]:
        """Compares with the baseline at each value that both graphs compute; the outputs come first."""
        compiler, graph = self._setup.optimize_graph(LAST_STAGE if skip_lowering else STAGES[-1], rewrite_count)
        baseline_compiler, baseline = self._compile_baseline()
        expected = {(x.name, x.dtype, x.shape): x for x in list_computed_values(baseline) if x.name}
        pairs = {x: match for x in list_computed_values(graph) if (match := expected.get((x.name, x.dtype, x.shape)))}
        runners = (
            functools.partial(GraphRunner, compiler, without_kernel=without_kernel),
            functools.partial(GraphRunner, baseline_compiler),
        )
        return compare_stepwise((graph, baseline), runners, pairs, self.feeds)

    def list_steps(self, rewrite_count: int) -> list[StepReport]:
        if rewrite_count < self.baseline_rewrite_count:
            return self._baseline_steps
        compiler, graph = self._setup.optimize_graph(max_rewrites=rewrite_count)
        with contextlib.suppress(UnsupportedError):
            compiler.schedule(graph)
        return compiler.report.steps

    def check_rows(self, tolerance: float | None) -> ContractViolation | None:
        """Returns a violation if an operator's `rows` are not independent."""
        return find_rows_violation(self._setup, self.feeds, tolerance)

    def check_definitions(self, expected: Expectation) -> ContractViolation | None:
        """Returns a violation if an operator's `definition` does not give the expected outputs."""
        return find_definition_violation(self._setup, [expected])

    def _create_baseline(self) -> tuple[int, Callable[[], tuple[Compiler, Graph]], GraphRunner]:
        options = self._setup.options
        disabled = [name for name in options.disabled_passes if name in self.required_plugins]
        unoptimized = self._replace_options(replace(options, pass_set="none", disabled_passes=disabled)).optimize_graph
        try:
            return 0, unoptimized, GraphRunner(*unoptimized())
        except UnsupportedError:
            imported = functools.partial(self._setup.optimize_graph, STAGES[0])
            compiler, graph = imported()
            return compiler.rewrites, imported, GraphRunner(compiler, graph)

    def _replace_options(self, options: SessionOptions) -> Setup:
        return replace(self._setup, options=options, selection=select(options))
