"""`opweld.optimize`."""

import dataclasses
import os
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import onnx

from opweld.errors import Decline, UnsupportedError
from opweld.formats import saved
from opweld.formats.ort_format import check_output_name
from opweld.formats.saved import attributes, opset, storage
from opweld.formats.saved.definitions import build_function, decompose_swish
from opweld.formats.source import ModelLike, Source
from opweld.formats.tensors import read_initializers
from opweld.formats.validation import diagnose_invalid_model
from opweld.ir import types
from opweld.ir.builder import Builder
from opweld.ir.graph import Array, Graph, Node, Value
from opweld.ir.protos import Writer, make_unique_name
from opweld.options import SessionOptions
from opweld.plugins import discovery
from opweld.session.compiler import Compiler
from opweld.session.declarations import read_signature
from opweld.session.loading import load_graph, open_source
from opweld.session.report import Report
from opweld.session.variants import Variant

LAST_STAGE = "combine"  # later passes choose for one machine, or follow the session's options
FUSION_STAGES = ("fuse", "combine")
IR_WITH_OVERRIDABLE_INITIALIZERS = 4
IR_WITH_OVERLOADS = 10


def optimize(
    model: ModelLike,
    output: str | os.PathLike[str],
    options: SessionOptions | None = None,
    *,
    external_data: bool = False,
) -> Report:
    """Save the model with its fusions, as valid ONNX. Weights past 2 GB, or with `external_data`, go beside it."""
    options = dataclasses.replace((options or SessionOptions()).resolve_settings(), skip_padding=False, precision="f32")
    options.check()
    check_output_name(output)
    source = open_source(model, options)
    with source.reading():
        return _save_model(source, output, options, external_data)


class _Candidate(NamedTuple):
    """A rewritten model that is ready to be written."""

    compiler: Compiler
    graph: Graph
    proto: onnx.ModelProto
    weights: dict[str, Array]


def _save_model(source: Source, output: str | os.PathLike[str], options: SessionOptions, external_data: bool) -> Report:
    session_graph, session_report = _compile_as_session(source, options)
    compiler, graph, proto, weights = _select_candidate(source, options, session_graph, session_report)
    for declared, value in zip(proto.graph.output, session_graph.outputs, strict=True):
        # ONNX requires a rank, which an output that depends on a scalar input has only for a scalar feed.
        if value.dtype is not None and value.rank is not None and not declared.type.tensor_type.HasField("shape"):
            element_type = onnx.helper.np_dtype_to_tensor_dtype(value.dtype)
            declared.type.CopyFrom(onnx.helper.make_tensor_type_proto(element_type, [None] * value.rank))
    storage.check_target(output, source.files)
    if data_file_name := options.output_data_file_name:
        storage.check_data_file_name(data_file_name, output, source.files)
    storage.write_model(proto, weights, output, external_data, source.check_unchanged, data_file_name)
    compiler.report.steps = [compiler.describe(node) for node in graph.nodes()]
    return compiler.report


def _select_candidate(
    source: Source, options: SessionOptions, session_graph: Graph, session_report: Report
) -> _Candidate:
    """The most fused file that loads with the same operators as its source.

    The file may assume nothing about requests, and a fusion made without a session's assumptions can preclude a
    better one at load. Such passes are left to the load.
    """
    expected_operators = Counter(_list_operators(session_graph))

    def matches_source_operators(candidate: _Candidate) -> bool:
        graph, _ = _compile_as_session(_open_candidate(candidate), options)
        return Counter(_list_operators(graph)) <= expected_operators

    candidate = _build_candidate(source, options, LAST_STAGE)
    if matches_source_operators(candidate):
        return candidate
    expected_counts = {item.name: item.applied for item in session_report.passes}
    counts = {item.name: item.applied for item in candidate.compiler.report.passes}
    deferred_passes = [
        item.name
        for _, item in candidate.compiler.selection.passes
        if item.stage in FUSION_STAGES and counts.get(item.name) != expected_counts.get(item.name)
    ]
    reduced_options = dataclasses.replace(options, disabled_passes=[*options.disabled_passes, *deferred_passes])
    for last_stage in LAST_STAGE, "simplify":
        if matches_source_operators(candidate := _build_candidate(source, reduced_options, last_stage)):
            return candidate
    return _build_candidate(source, options, "import")


def _compile_as_session(source: Source, options: SessionOptions) -> tuple[Graph, Report]:
    compiler = Compiler(options)
    graph = load_graph(source, compiler)
    with diagnose_invalid_model(source.proto):
        compiler.optimize(graph)
    return graph, compiler.report


def _list_operators(graph: Graph) -> Iterator[Hashable]:
    for node in graph.nodes():
        yield node.op, *(item.kind for item in node.attrs.get("post_ops", ()))
        for body in node.list_bodies():
            yield from _list_operators(body)


def _open_candidate(candidate: _Candidate) -> Source:
    """The candidate as a load would see it, without a copy of its weights."""
    source = Source(candidate.proto, SessionOptions(initializers=candidate.weights))
    for name, array in candidate.weights.items():
        element_type = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        source.proto.graph.initializer.add(name=name, data_type=element_type, dims=array.shape)
    return source


def _build_candidate(source: Source, options: SessionOptions, last_stage: str) -> _Candidate:
    properties = saved.read_metadata(source.proto) | {saved.FORMAT_KEY: str(saved.FORMAT)}
    compiler = Compiler(options)
    graph = _load_for_any_request(source, compiler, properties)
    with diagnose_invalid_model(source.proto):
        compiler.optimize(graph, last_stage)
    properties[saved.PLUGINS_KEY] = _list_plugin_versions(compiler.report, properties.get(saved.PLUGINS_KEY, ""))
    decompose_swish(compiler.op, graph)
    writer = _FileWriter(compiler.op)
    proto = _build_model(source.proto, writer.write_graph(graph), writer)
    onnx.helper.set_model_props(proto, properties)
    weights = dict(writer.weights.values())
    if overridable := _get_overridable_names(source):
        defaults = read_initializers(source.proto.graph, source, is_main_graph=True)
        weights |= {name: defaults[name] for name in overridable}
    return _Candidate(compiler, graph, proto, weights)


def _get_overridable_names(source: Source) -> list[str]:
    """Before IR version 4 every initializer had to be listed as an input, and none was meant to be overridden."""
    if source.proto.ir_version < IR_WITH_OVERRIDABLE_INITIALIZERS:
        return []
    return list(read_signature(source.proto.graph).overridable)


def _load_for_any_request(source: Source, compiler: Compiler, properties: dict[str, str]) -> Graph:
    """The graph without assumptions about requests, except those that a source in format 1 has stored."""
    variant = Variant(
        frozenset(_get_overridable_names(source)),
        named_dims_match=saved.EQUAL_DIMENSIONS_KEY in properties,
        nonzero_sizes=saved.NOT_EMPTY_KEY in properties,
    )
    source_properties = saved.read_metadata(source.proto)
    scalar_types = []
    if saved.FORMAT_KEY not in source_properties or saved.ANY_SCALAR_SHAPE_KEY in source_properties:
        tensor_types = (declared.type.tensor_type for declared in source.proto.graph.input)
        scalar_types = [item for item in tensor_types if item.HasField("shape") and not item.shape.dim]
    for tensor_type in scalar_types:  # a request may give any shape to an input that is declared as a scalar
        tensor_type.ClearField("shape")
        properties[saved.ANY_SCALAR_SHAPE_KEY] = "1"
    graph = load_graph(source, compiler, variant)
    for tensor_type in scalar_types:
        tensor_type.shape.SetInParent()
    return graph


def _list_plugin_versions(report: Report, previous_plugins: str) -> str:
    installed = discovery.list_entry_points(discovery.PLUGINS_GROUP)
    packages = [installed[item.plugin][0].dist for item in report.passes if item.applied]
    return " ".join(sorted({*previous_plugins.split(), *(f"{item.name}=={item.version}" for item in packages if item)}))


def _get_view_key(array: Array) -> object:
    """Equal for views with the same address, element type, shape and strides."""
    return array.ctypes.data, array.dtype, array.shape, array.strides


class _FileWriter(Writer):
    """Gathers one function for each kind of fused node, and one copy of each constant, also from bodies."""

    def __init__(self, op: Builder) -> None:
        self._op = op
        self._overloads: Counter[str] = Counter()
        self._value_infos: dict[str, Value] = {}
        self.functions: dict[bytes, onnx.FunctionProto] = {}
        self.weights: dict[object, tuple[str, Array]] = {}

    def write_constant(self, array: Array, name: str, graph: onnx.GraphProto) -> str:
        if (
            array.ndim == 2 and _get_view_key(array) not in self.weights and _get_view_key(array.T) in self.weights
        ):  # tied weights
            graph.node.append(
                onnx.helper.make_node("Transpose", [self.weights[_get_view_key(array.T)][0]], [name], perm=[1, 0])
            )
            return name
        return self.weights.setdefault(_get_view_key(array), (name, array))[0]

    def write_graph(self, graph: Graph, captured: Sequence[str] = (), prefix: str = "") -> onnx.GraphProto:
        outer, self._value_infos = self._value_infos, {}
        proto = super().write_graph(graph, captured, prefix)
        for declared in proto.output:
            self._value_infos.pop(declared.name, None)
        proto.value_info.extend(
            onnx.helper.make_value_info(name, types.type_proto(value)) for name, value in self._value_infos.items()
        )
        self._value_infos = outer
        for declared in (*proto.input, *proto.output, *proto.value_info):
            for dim in declared.type.tensor_type.shape.dim:
                if "?" in dim.dim_param:
                    dim.Clear()
        used_names: set[str] = set()
        for node in proto.node:
            node.name = make_unique_name(node.name or node.op_type, used_names)
        return proto

    def write_node(self, node: Node, inputs: Sequence[str], outputs: Sequence[str]) -> onnx.NodeProto:
        self._value_infos |= {name: value for name, value in zip(outputs, node.outputs, strict=True) if value.dtype}
        if not self._op.is_fused(node.op):
            proto = super().write_node(node, inputs, outputs)
            for declared in proto.attribute[0].g.input[:2] if node.op == "Loop" else ():
                declared.type.tensor_type.shape.SetInParent()  # ONNX Runtime needs the counter's and condition's rank
            return proto
        try:
            function = build_function(self._op, node)
        except Decline as decline:
            raise UnsupportedError(f"cannot save {node}: {decline}; disable the pass that made it") from None
        call = onnx.helper.make_node(node.op, inputs, outputs, node.name, domain=saved.DOMAIN)
        try:
            call.attribute.extend([attributes.encode_attribute(name, value) for name, value in node.attrs.items()])
        except TypeError:  # it will load as its definition, and be fused anew
            call.op_type = function.name = f"{node.op}Definition"
        function.attribute.extend(item.name for item in call.attribute)
        known = self.functions.setdefault(function.SerializeToString(), function)
        if known is function:
            self._overloads[function.name] += 1
            function.overload = str(self._overloads[function.name])
        call.overload = known.overload
        return call


def _build_model(original: onnx.ModelProto, graph: onnx.GraphProto, writer: _FileWriter) -> onnx.ModelProto:
    graph.name, graph.doc_string = original.graph.name or graph.name, original.graph.doc_string
    declared = {item.name: item for item in (*original.graph.output, *original.graph.input)}
    for item in (*graph.input, *graph.output):
        kind = declared[item.name].type
        if kind.WhichOneof("value") and (kind.tensor_type.HasField("shape") or not kind.HasField("tensor_type")):
            item.CopyFrom(declared[item.name])

    functions = list(writer.functions.values())
    nodes = [*graph.node, *(node for function in functions for node in function.node)]
    imports = [*(entry for function in original.functions for entry in function.opset_import), *original.opset_import]
    versions = {"" if entry.domain == "ai.onnx" else entry.domain: entry.version for entry in imports}
    opsets = {node.domain: versions.get(node.domain, 1) for node in opset.walk_nodes(nodes)}
    opsets[""] = opset.find_min_opset(nodes, versions.get("", 0))
    opset.drop_later_defaults(nodes, opsets)
    entries = {domain: onnx.helper.make_opsetid(domain, version) for domain, version in sorted(opsets.items())}
    for function in functions:
        domains = sorted({node.domain for node in opset.walk_nodes(function.node)})
        function.opset_import.extend(entries[domain] for domain in domains)

    ir_version = max(IR_WITH_OVERLOADS, original.ir_version, onnx.helper.find_min_ir_version_for([entries[""]]))
    model = onnx.ModelProto(ir_version=ir_version, graph=graph, functions=functions, opset_import=entries.values())
    for name in ("producer_name", "producer_version", "domain", "model_version", "doc_string"):
        if original.HasField(name):
            setattr(model, name, getattr(original, name))
    return model
