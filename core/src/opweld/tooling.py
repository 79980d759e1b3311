"""The supported interface between the core and opweld-tools, which imports only this module and the public names.

- `ModelSource` opens a model: its signature, its unoptimized graph, and the validation of feeds.
- `Compilation` takes it through the compiler one stage at a time, to explain or profile it.
- `ModelSource.create_experiment` runs it after any number of rewrites, to find the one that changes its outputs.

The other names in `__all__` are the types that these return, and utilities that must behave as they do in a session.
"""

import os
from collections.abc import Callable, Mapping
from typing import Any

from opweld.errors import UnsupportedError, format_unknown_name
from opweld.formats.atomic import open_atomically
from opweld.formats.reader import read_graph
from opweld.formats.saved.storage import check_target
from opweld.formats.source import ModelLike
from opweld.ir.builder import Builder
from opweld.ir.graph import Graph, Node, sort_nodes
from opweld.ir.text import format_graph
from opweld.options import SessionOptions
from opweld.plugins.inventory import list_pass_sets, list_plugins
from opweld.plugins.selection import select
from opweld.rewrite.passes import Pass
from opweld.rewrite.records import PassReport, Rewrite
from opweld.session.async_requests import submit_request
from opweld.session.binding import wrap_pointer
from opweld.session.building import build_timed_program
from opweld.session.compiler import Compiler
from opweld.session.declarations import read_signature
from opweld.session.loading import load_graph, open_source
from opweld.session.random_nodes import has_random_operators
from opweld.session.resources import resolve_thread_count as get_thread_count
from opweld.session.seeding import use_default_seed
from opweld.session.slow_steps import describe_slow_steps
from opweld.session.step_report import StepReport
from opweld.session.timed import StepName, TimedProgram
from opweld.session.trace import create_chrome_trace
from opweld.session.variants import Variant
from opweld.testing.comparison import Difference, Expectation, compare_outputs, get_worst_difference
from opweld.testing.contracts import ContractViolation
from opweld.testing.experiment import RewriteExperiment

__all__ = [
    "Compilation",
    "ContractViolation",
    "Difference",
    "Expectation",
    "ModelLike",
    "ModelSource",
    "PassReport",
    "Rewrite",
    "StepName",
    "StepReport",
    "check_options",
    "compare_outputs",
    "create_chrome_trace",
    "describe_slow_steps",
    "format_unknown_name",
    "get_thread_count",
    "get_worst_difference",
    "has_random_operators",
    "list_pass_sets",
    "list_plugins",
    "open_atomically",
    "sort_nodes",
    "submit_request",
    "use_default_seed",
    "wrap_pointer",
]


class ModelSource:
    """A parsed model, with the weights and dimensions that `options` supply, and its NodeArgs."""

    def __init__(self, model: ModelLike, options: SessionOptions | None = None) -> None:
        self._source = open_source(model, options or SessionOptions())
        self.path, self.proto = self._source.path, self._source.proto
        self._signature = read_signature(self.proto.graph)
        self.inputs = {name: item.arg for name, item in self._signature.inputs.items()}
        self.overridable = {name: item.arg for name, item in self._signature.overridable.items()}
        self.outputs = self._signature.outputs

    def convert_feeds(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """Validates and converts `feeds` as `InferenceSession.run` does."""
        return self._signature.convert_feeds(feeds)[0]

    def read_graph(self) -> Graph:
        """Loads plugins only if an operator requires them, since the user may have disabled a broken one."""
        try:
            return read_graph(self._source, Builder({}))
        except UnsupportedError:
            return read_graph(self._source, Builder(select(SessionOptions()).operators))

    def check_output_path(self, path: str | os.PathLike[str]) -> None:
        """Raises OptionError if writing to `path` would overwrite the model or its weights."""
        check_target(path, self._source.files)

    def create_experiment(self, feeds: Mapping[str, Any], options: SessionOptions) -> RewriteExperiment:
        return RewriteExperiment(self._source, self._signature, feeds, options)


class Compilation:
    """A model in the compiler. Call `run_passes`, and then `describe_steps` or `build_program`.

    With `feeds`, the graph makes only the shape assumptions that this request satisfies.
    """

    def __init__(
        self, model: ModelLike, options: SessionOptions | None, feeds: Mapping[str, Any] | None = None
    ) -> None:
        self._compiler = compiler = Compiler((options or SessionOptions()).resolve_settings())
        self.source = source = ModelSource(model, compiler.options)
        self.feeds, variant = dict[str, Any](), Variant()
        if feeds is not None:
            self.feeds, named_dims_match = source._signature.convert_feeds(feeds)
            variant = Variant.of(source._signature, self.feeds, named_dims_match)
        self.graph = load_graph(source._source, compiler, variant)
        self.builder, self.report, self.thread_count = compiler.op, compiler.report, compiler.threads
        self.pass_names = [item.name for _, item in compiler.selection.passes]

    def run_passes(self, after_pass: Callable[[Pass, Graph], None] | None = None) -> None:
        """Runs every pass on `graph`, and calls `after_pass` after each."""
        self._compiler.after_pass = after_pass
        self._compiler.optimize(self.graph)

    def describe_node(self, node: Node) -> StepReport:
        """Returns the step that `node` would become, even if no kernel accepts it."""
        return self._compiler.describe(node)

    def describe_steps(self) -> None:
        """Fills `report.steps`. A node that no kernel accepts becomes a step without a kernel, not an error."""
        compiler = self._compiler
        try:
            (compiler.build if compiler.executor else compiler.schedule)(self.graph)  # a built kernel has its variant
        except UnsupportedError:
            self.report.steps = [compiler.describe(node) for node in self.graph.nodes()]

    def build_program(self) -> TimedProgram:
        """Sets `schedule`, and returns a program with `run`, `run_timed` and `run_profiled`."""
        self.schedule = self._compiler.schedule(self.graph)
        return build_timed_program(self._compiler, self.schedule)

    def format_graph(self) -> str:
        return format_graph(self.graph)


def check_options(options: SessionOptions) -> None:
    """Raises OptionError for an unknown pass, plugin, pass set or precision."""
    select(options, ())
