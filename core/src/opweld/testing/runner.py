"""A model compiled for an experiment: with plugins that are not installed, or with only the first rewrites."""

import contextlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from opweld.errors import Decline
from opweld.formats.reader import read_graph
from opweld.formats.source import Source
from opweld.ir.graph import Graph, Node
from opweld.options import SessionOptions
from opweld.plugins.kernels import KernelRegistry, Step
from opweld.plugins.pass_sets import list_required_plugins
from opweld.plugins.selection import Selection
from opweld.rewrite.passes import STAGES
from opweld.session.compiler import Compiler


@dataclass(frozen=True)
class Setup:
    """A model, and all that decides how it is compiled."""

    source: Source
    options: SessionOptions
    selection: Selection  # of the options; it takes longer to find than a small model takes to compile
    overridden: frozenset[str] = frozenset()
    trust_names: bool = True

    def optimize_graph(self, last_stage: str = STAGES[-1], max_rewrites: int | None = None) -> tuple[Compiler, Graph]:
        compiler = Compiler(self.options, self.selection, max_rewrites=max_rewrites)
        graph = read_graph(self.source, compiler.op, overridden=self.overridden, trust_names=self.trust_names)
        compiler.optimize(graph, last_stage)
        return compiler, graph


class GraphRunner:
    """Runs an optimized graph.

    `without_kernel` runs no step, and the operators `by_definition` get no kernel if they have a definition.
    """

    def __init__(
        self, compiler: Compiler, graph: Graph, without_kernel: str = "", by_definition: Collection[str] = ()
    ) -> None:
        self._names = [value.name for value in graph.inputs]
        if without_kernel or by_definition:
            compiler.kernels = _FilteredRegistry(compiler, without_kernel, by_definition)
        self._program = compiler.build(graph)
        self.report = compiler.report

    def run(self, feeds: Mapping[str, Any]) -> list[Any]:
        return self._program.run([feeds[name] for name in self._names])


class _FilteredRegistry(KernelRegistry):
    def __init__(self, compiler: Compiler, kernel: str, operators: Collection[str]) -> None:
        super().__init__(item for item in compiler.selection.kernels if item[1].name != kernel)
        self._op, self._operators = compiler.op, operators
        required_plugins = list_required_plugins()
        self._required_kernels = KernelRegistry(
            item for item in compiler.selection.kernels if item[0] in required_plugins
        )

    def choose(self, node: Node) -> Step:
        if node.op in self._operators and self._is_defined(node):
            raise Decline("its definition is being checked")
        if self._operators and node.op not in self._op.operators:
            with contextlib.suppress(Decline):  # another plugin's wrong kernel must not count against a definition
                return self._required_kernels.choose(node)
        return super().choose(node)

    def _is_defined(self, node: Node) -> bool:
        try:
            self._op.expand(node)
        except Exception as error:  # the compiler meets any but a refusal again, and names the plugin
            return not isinstance(error, Decline)
        return True
