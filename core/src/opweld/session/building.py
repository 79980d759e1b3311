"""Compiles the programs of a session."""

import json
import random
from collections.abc import Mapping, Sequence

import onnx

from opweld.errors import InputError, ModelError
from opweld.formats import saved
from opweld.formats.source import Source
from opweld.formats.validation import diagnose_invalid_model
from opweld.ir.branches import find_unused_inputs
from opweld.ir.graph import Graph
from opweld.options import SessionOptions
from opweld.plugins.executors import Executor
from opweld.plugins.kernels import Schedule
from opweld.session import declarations
from opweld.session.compiled import CompiledModel
from opweld.session.compiler import Compiler
from opweld.session.loading import load_graph, open_source
from opweld.session.origin import Origin
from opweld.session.random_nodes import seed_nodes
from opweld.session.signature import ScalarFeedShapes
from opweld.session.slow_steps import describe_slow_steps
from opweld.session.timed import StepName, TimedProgram
from opweld.session.variants import SizeCheck, UnusedInputs, Variant


class ProgramBuilder:
    """Compiles one program. The programs of one session have the same `executor`, and so share their weights."""

    def __init__(self, origin: Origin, options: SessionOptions, executor: Executor | None, seed: int | None) -> None:
        self.compiler = Compiler(options.resolve_settings())
        self.compiler.executor = executor
        self._source = open_source(origin.model, options, origin.files)
        self._seed = seed

    def compile_model(self, *, is_exportable: bool = False) -> CompiledModel:
        """Compiles the default program, whose graph also determines the output shapes."""
        source, report = self._source, self.compiler.report
        signature = declarations.read_signature(source.proto.graph)
        with source.reading(), diagnose_invalid_model(source.proto):
            graph = load_graph(source, self.compiler)
            declarations.infer_outputs(signature, graph.outputs)
            # The graph of a file with stored assumptions no longer shows which inputs they concern.
            stored_keys = {saved.EQUAL_DIMENSIONS_KEY, saved.NOT_EMPTY_KEY} & saved.read_metadata(source.proto).keys()
            unused_before = {} if stored_keys else find_unused_inputs(graph)
            program = self._compile_graph(graph, is_exportable=is_exportable)
        # A pass may read a size from another input that declares the same dimension name.
        unused_after = find_unused_inputs(graph)
        branches = [(*key, sorted(indices & unused_after.get(key, set()))) for key, indices in unused_before.items()]
        metadata = declarations.read_model_metadata(source.proto)
        return CompiledModel(
            program, signature, metadata, UnusedInputs(branches), describe_slow_steps(report), lambda: report
        )

    def compile_variant(self, variant: Variant, scalar_shapes: ScalarFeedShapes) -> TimedProgram:
        source = self._source
        _set_input_shapes(source.proto, dict(scalar_shapes))
        with source.reading(), diagnose_invalid_model(source.proto):
            return self._compile_graph(load_graph(source, self.compiler, variant))

    def _compile_graph(self, graph: Graph, *, is_exportable: bool = False) -> TimedProgram:
        compiler = self.compiler
        if self._seed is not None:
            seed_nodes(graph, random.Random(self._seed))
        compiler.optimize(graph)
        schedule = compiler.schedule(graph)
        program = build_timed_program(compiler, schedule, is_exportable=is_exportable)
        inputs = [(value.name, [*map(repr, value.shape or ())]) for value in graph.inputs]
        program.size_check = SizeCheck(compiler.op.assumptions, inputs, _read_nonempty_axes(self._source)) or None
        # Kernels have their own copies of the weights, and a graph's reference cycles delay garbage collection.
        python_operands = {value for step in schedule.steps if not step.native for value in step.node.operands}
        for value in [value for value in graph.constants() if value.rank and value not in python_operands]:
            value.constant = None
        program.trim_memory_after_load()
        return program


def build_timed_program(compiler: Compiler, schedule: Schedule, *, is_exportable: bool = False) -> TimedProgram:
    program = compiler.build_program(schedule, is_exportable=is_exportable)
    return TimedProgram(
        program,
        [value.name for value in schedule.inputs],
        [*map(StepName.from_step, schedule.steps)],
        enable_batching=compiler.options.enable_batching,
    )


def _read_nonempty_axes(source: Source) -> set[tuple[str, int]]:
    text = saved.read_metadata(source.proto).get(saved.NOT_EMPTY_KEY, "[]")
    try:
        return {(name, axis) for name, axis in json.loads(text)}
    except (ValueError, TypeError) as error:
        raise ModelError(f"the metadata {saved.NOT_EMPTY_KEY!r} are damaged: {error}") from None


def _set_input_shapes(model: onnx.ModelProto, shapes: Mapping[str, Sequence[int | None]]) -> None:
    for declared in model.graph.input:
        if shape := shapes.get(declared.name):
            if (
                None in shape
                and saved.FORMAT_KEY in saved.read_metadata(model)
                and saved.ANY_SCALAR_SHAPE_KEY not in saved.read_metadata(model)
            ):
                raise InputError(f"input {declared.name!r} must be one number: this file was optimized for that")
            declared.type.CopyFrom(onnx.helper.make_tensor_type_proto(declared.type.tensor_type.elem_type, shape))
