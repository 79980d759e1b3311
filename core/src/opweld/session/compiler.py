"""Takes a model through the passes and the choice of kernels, to a program."""

import contextlib
import itertools
import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

from opweld.errors import Decline, OpweldError, PluginError, RunError, UnsupportedError
from opweld.ir.builder import Builder
from opweld.ir.graph import Array, Graph, Node, Value, sort_nodes
from opweld.ir.invariants import check_replacement
from opweld.options import SessionOptions
from opweld.plugins.executors import Program, find_executor
from opweld.plugins.kernels import KernelRegistry, Schedule, Step
from opweld.plugins.selection import Selection, select
from opweld.rewrite.context import Context, RewriteLimit
from opweld.rewrite.diagnostics import RuleDiagnostics
from opweld.rewrite.passes import STAGES, Pass
from opweld.rewrite.records import PassReport, Refusal
from opweld.session.report import Report
from opweld.session.resources import resolve_thread_count
from opweld.session.step_report import StepReport
from opweld.session.subnormals import mark_flushing_steps

MAX_DEFINITION_DEPTH = 32  # fused operators that are defined by other fused operators

logger = logging.getLogger("opweld")


class Compiler:
    """Compiles one graph.

    `selection` is that of the options, if it is already computed.
    `after_pass(pass_, graph)` is called after each pass. After `max_rewrites` rewrites the rest are left out.
    """

    def __init__(
        self,
        options: SessionOptions,
        selection: Selection | None = None,
        after_pass: Callable[[Pass, Graph], None] | None = None,
        max_rewrites: int | None = None,
    ) -> None:
        self.options = options
        self.selection = selection or select(options)
        self.kernels = KernelRegistry(self.selection.kernels)
        self.op = Builder(self.selection.operators, self.selection.extensions)
        self.executor = find_executor()
        if self.executor:
            self.executor.update_resource_limits()
        self.threads = resolve_thread_count(options)  # the executor knows what OpenMP did to this thread's affinity
        self.report = Report()
        self.after_pass = after_pass
        self.max_rewrites = max_rewrites
        self.rewrites = 0

    def optimize(self, graph: Graph, last_stage: str = STAGES[-1]) -> None:
        self.report.nodes_before = len(graph.nodes())
        selection = self.selection
        passes = [pair for pair in selection.passes if STAGES.index(pair[1].stage) <= STAGES.index(last_stage)]
        diagnostics = RuleDiagnostics(
            item
            for plugin, item in passes
            if not selection.plugins[plugin].is_bundled and item.name not in selection.unmet
        )
        if diagnostics.pending:
            diagnostics.record_graph(_list_all_nodes(graph))
        with contextlib.suppress(RewriteLimit):
            for plugin, item in passes:
                report = self._run_pass(plugin, item, graph)
                if item.name in diagnostics.pending or (diagnostics.pending and report.applied):
                    diagnostics.record_pass(item, report, _list_all_nodes(graph))

    def schedule(self, graph: Graph) -> Schedule:
        """Choose a kernel for each node."""
        schedule = self._schedule_graph(graph)
        mark_flushing_steps(schedule, self.selection.operators)
        self.report.steps = [_describe_step(step) for step in _walk_steps(schedule)]
        return schedule

    def describe(self, node: Node) -> StepReport:
        """The step that a node would become, even if no kernel accepts it."""
        try:
            return _describe_step(self.kernels.choose(node))
        except Decline as decline:
            return StepReport(node.name, node.op, "", "", False, [], {"every kernel": str(decline)})

    def winner(self, node: Node) -> Step:
        return self.kernels.choose(node)

    def evaluate(self, node: Node) -> list[Array]:
        if self.executor is None:
            raise Decline("no executor is installed")
        schedule = Schedule([], node.outputs, [self.kernels.choose(node)])
        try:
            return self.executor(schedule, self.threads).run([])
        except RunError as error:
            raise Decline(str(error)) from error

    def compile(self, graph: Graph) -> Program:
        self.optimize(graph)
        return self.build(graph)

    def build(self, graph: Graph) -> Program:
        """The program for a graph as it is."""
        return self.build_program(self.schedule(graph))

    def build_program(self, schedule: Schedule, *, is_exportable: bool = False) -> Program:
        if self.executor is None:
            raise OpweldError("running a model needs the package opweld-native")
        program = self.executor(schedule, self.threads, is_exportable=is_exportable)
        self.report.steps = [_describe_step(step) for step in _walk_steps(schedule)]  # now with their variants
        return program

    def _run_pass(self, plugin: str, item: Pass, graph: Graph) -> PassReport:
        report = PassReport(item.name, plugin)
        self.report.passes.append(report)
        if item.name in self.selection.unmet:
            report.declined.append(Refusal("", "the graph", self.selection.unmet[item.name]))
            return report
        if problem := self.selection.order_problems.get(item.name):
            report.declined.append(Refusal("", "the graph", problem))
        start = time.perf_counter()
        try:
            for part in _walk_graphs(graph):
                context = Context(self, part, report, self.selection.config[item.name], is_body=part is not graph)
                try:
                    item.run(context)
                except Decline as decline:  # the whole pass declines, as when its kernel is disabled
                    report.declined.append(Refusal("", "the graph", str(decline)))
                context.finish(is_trusted=self.selection.plugins[plugin].is_bundled)
        except PluginError:
            raise
        except OpweldError as error:  # the model may be at fault
            raise type(error)(f"{error} (in pass {item.name!r}; --disable {plugin} leaves it out)") from error
        except (Exception, SystemExit) as error:
            raise PluginError.from_plugin(plugin, f"pass {item.name!r} failed: {error!r}") from error
        report.seconds = time.perf_counter() - start
        logger.debug("pass %s: %d applied, %d declined", item.name, report.applied, len(report.declined))
        if self.after_pass:
            self.after_pass(item, graph)
        return report

    def _schedule_graph(self, graph: Graph, decompose: bool = False) -> Schedule:
        """With `decompose`, leave only ONNX's own operators, as a kernel that interprets a body needs."""
        steps: dict[Node, Step] = {}
        for depth in itertools.count():
            pending = [node for node in graph.nodes() if node not in steps]
            if not pending:
                break
            refusals: dict[Node, Decline] = {}
            for node in pending:
                try:
                    if decompose and self.op.is_fused(node.op):
                        raise Decline(f"{node.op} is in a body that runs in Python")
                    step = steps[node] = self._choose_kernel(node)
                except Decline as decline:
                    refusals[node] = decline
                    continue
                step.bodies = {
                    body: self._schedule_graph(body, decompose or not step.native) for body in node.list_bodies()
                }
                logger.debug("%s runs on %s", node, step.kernel)
            self._check_missing_operators(refusals)
            for node, refusal in refusals.items():
                for consumer in (consumer for value in node.outputs for consumer in value.users):
                    steps.pop(consumer, None)  # its recipe names the values that are about to be replaced
                self._expand_definition(graph, node, refusal, depth)
        return Schedule(
            graph.inputs, graph.outputs, _remove_dead_steps([steps[node] for node in graph.nodes()], graph.outputs)
        )

    def _choose_kernel(self, node: Node) -> Step:
        try:
            return self.kernels.choose(node)
        except Decline:
            if not node.list_bodies():
                raise
        for body in node.list_bodies():  # a kernel that interprets them may take them without fused operators
            self._schedule_graph(body, decompose=True)
        return self.kernels.choose(node)

    def _check_missing_operators(self, refusals: Mapping[Node, Decline]) -> None:
        """Name every operator that has neither a kernel nor a definition, not just the first."""
        missing: dict[str, str] = {}
        for node, refusal in refusals.items():
            if not self.op.is_fused(node.op):
                missing.setdefault(node.op, f"cannot run {node}: {refusal}")
        if missing:
            raise UnsupportedError("; ".join(missing.values()))

    def _expand_definition(self, graph: Graph, node: Node, refusal: Decline, depth: int) -> None:
        """Replace a node that no kernel accepts with its definition."""
        try:
            results = self.op.expand(node)
            if depth > MAX_DEFINITION_DEPTH:
                raise RecursionError(f"its expansion exceeds the depth of {MAX_DEFINITION_DEPTH}")
            replacements = dict(zip(node.outputs, results[: len(node.outputs)], strict=True))
            for old, new in replacements.items():
                check_replacement(old, new, node)
        except Decline:
            raise UnsupportedError(f"cannot run {node}: {refusal}") from None
        except OpweldError:
            raise
        except Exception as error:
            owner = self.selection.operator_owners[node.op]
            raise PluginError.from_plugin(owner, f"the definition of {node.op} failed: {error!r}") from error
        for part in sort_nodes(results, only_new=True):
            part.name = part.name or node.name
        graph.replace(replacements)


def _remove_dead_steps(steps: Sequence[Step], outputs: Sequence[Value]) -> list[Step]:
    """Removes the steps whose outputs no kernel consumes, such as the dequantization of prepacked weights."""
    live_values: set[Value | None] = set(outputs)
    live_steps = []
    for step in reversed(steps):
        if not live_values.isdisjoint(step.node.outputs):
            live_values.update(step.inputs)
            live_steps.append(step)
    return live_steps[::-1]


def _walk_graphs(graph: Graph) -> Iterator[Graph]:
    yield graph
    for node in () if graph.seen_ops.isdisjoint(("If", "Loop")) else graph.nodes():
        if node.op in ("If", "Loop"):
            for body in node.list_bodies():
                yield from _walk_graphs(body)


def _list_all_nodes(graph: Graph) -> list[Node]:
    return [node for part in _walk_graphs(graph) for node in part.nodes()]


def _walk_steps(schedule: Schedule) -> Iterator[Step]:
    for step in schedule.steps:
        yield step
        for body in step.bodies.values() if step.native else ():
            yield from _walk_steps(body)


def _describe_step(step: Step) -> StepReport:
    post_ops = [item.kind for item in step.node.attrs.get("post_ops", ())]
    return StepReport(
        step.node.name, step.node.op, step.kernel, step.plugin, step.native, post_ops, dict(step.declined), step.variant
    )
