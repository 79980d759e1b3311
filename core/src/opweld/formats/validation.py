"""Checks a file's nodes against ONNX's schemas, so that passes and kernels meet only well-formed ones."""

import contextlib
import copy
import functools
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

import onnx
import onnx.shape_inference

from opweld.errors import ModelError, PluginError, UnsupportedError
from opweld.formats.choices import get_allowed_values
from opweld.formats.opsets import MIN_OPSET, RawNode
from opweld.ir.graph import DType
from opweld.ir.types import get_element_type_name

LAYER_NORM_OPSET = 17


class _Signature(NamedTuple):
    inputs: range
    outputs: range
    optional_inputs: frozenset[int]
    attribute_types: dict[str, int]
    required_attributes: list[str]
    choices: dict[str, Collection[int | str] | None]


@contextlib.contextmanager
def diagnose_invalid_model(model: onnx.ModelProto) -> Iterator[None]:
    """Plugins assume consistent shapes. Strict shape inference is slow, so it runs only after a PluginError."""
    try:
        yield
    except PluginError as failure:
        stripped = copy.copy(model)
        stripped.graph.ClearField("value_info")  # exporters often declare wrong shapes
        for output in stripped.graph.output:
            output.ClearField("type")
        try:
            onnx.shape_inference.infer_shapes(stripped, strict_mode=True, data_prop=True)
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError) as error:
            raise ModelError(f"the model is not valid: {str(error).splitlines()[0]}") from failure
        raise


def list_attributes(node: onnx.NodeProto, opset: int) -> list[onnx.AttributeProto]:
    """Without those named `__*`, which ONNX leaves to tools for their notes.

    Before ONNX had LayerNormalization, ONNX Runtime defined it with a schema that ignores unknown attributes.
    """
    attributes = [attr for attr in node.attribute[:] if attr.name[:2] != "__"]
    if node.op_type == "LayerNormalization" and node.domain in ("", "ai.onnx") and opset < LAYER_NORM_OPSET:
        return [attr for attr in attributes if attr.name in ("axis", "epsilon", "stash_type")]
    return attributes


def check_names(
    nodes: Iterable[onnx.NodeProto],
    inputs: Iterable[onnx.ValueInfoProto] = (),
    initializers: Iterable[onnx.TensorProto] = (),
) -> None:
    counts = Counter(item.name for item in inputs)
    counts.update({item.name for item in initializers} - counts.keys())
    counts.update([name for node in nodes for name in node.output[:] if name])
    for name, count in counts.most_common(1):
        if count > 1:
            raise ModelError(f"the graph defines the value {name!r} more than once")


def check_node(raw_node: RawNode, attributes: Iterable[onnx.AttributeProto], opset: int) -> None:
    """For a node of the default domain."""
    op, inputs, outputs = raw_node.op, raw_node.inputs, raw_node.outputs
    label = f"{op} node {raw_node.name!r}"
    signature = _get_signature(op, opset) if isinstance(op, str) else None
    if signature is None:
        raise UnsupportedError(f"{label}: ONNX has no such operator")
    if opset < MIN_OPSET and _has_changed_since(op, opset):
        raise UnsupportedError(f"{label} is of opset {opset}; the oldest supported is {MIN_OPSET}")
    if len(inputs) not in signature.inputs or outputs not in signature.outputs:
        raise ModelError(
            f"{label} cannot have {len(inputs)} inputs and {outputs} outputs; expected "
            f"{signature.inputs[0]} to {signature.inputs[-1]} inputs and 1 to {signature.outputs[-1]} outputs"
        )
    for index, value in enumerate(inputs):
        if value is None and index not in signature.optional_inputs:
            raise ModelError(f"{label} lacks its input number {index}")
    for key in signature.required_attributes:
        if key not in raw_node.attrs:
            raise ModelError(f"{label} lacks its attribute {key!r}")
    for attribute in attributes:
        if (key := attribute.name) not in signature.attribute_types:
            raise ModelError(f"{label} cannot have the attribute {key!r} in opset {opset}")
        if attribute.type != signature.attribute_types[key]:
            expected = onnx.AttributeProto.AttributeType.Name(signature.attribute_types[key])
            raise ModelError(f"{label}: the attribute {key!r} must be of type {expected}")
        if (choices := signature.choices[key]) and raw_node.attrs[key] not in choices:
            raise ModelError(f"{label}: the attribute {key!r} is {raw_node.attrs[key]!r}, not one of {list(choices)}")
    if problem := _find_type_error(op, opset, tuple([value and value.dtype for value in inputs])):
        raise ModelError(f"{label}: {problem}")


@functools.lru_cache(maxsize=1024)
def _find_type_error(op: str, opset: int, dtypes: tuple[DType | None, ...]) -> str | None:
    """Exporters use element types before the opset that allows them, so those of the newest count too."""
    schema, newest = _get_schema(op, opset), onnx.defs.get_schema(op)
    newest_types = {item.name: item.types for item in newest.inputs}
    bound: dict[str, DType] = {}
    for index, dtype in enumerate(dtypes):
        if dtype is None:
            continue
        formal = schema.inputs[min(index, len(schema.inputs) - 1)]
        text = f"tensor({get_element_type_name(onnx.helper.np_dtype_to_tensor_dtype(dtype))})"
        if text not in formal.types and text not in newest_types.get(formal.name, ()):
            return f"its input {formal.name!r} cannot have the element type {dtype}"
        if formal.is_homogeneous and bound.setdefault(formal.type_str, dtype) != dtype:
            return f"its inputs must have one element type, not {bound[formal.type_str]} and {dtype}"
    return None


def _get_schema(op: str, opset: int) -> onnx.defs.OpSchema:
    # Exporters put some operators into opsets older than the one that introduced them.
    return onnx.defs.get_schema(op, opset) if onnx.defs.has(op, opset) else onnx.defs.get_schema(op)


@functools.lru_cache(maxsize=1024)
def _get_signature(op: str, opset: int) -> _Signature | None:
    if not onnx.defs.has(op):
        return None
    schema = _get_schema(op, opset)
    optional = onnx.defs.OpSchema.FormalParameterOption.Optional
    return _Signature(
        range(schema.min_input, schema.max_input + 1),
        range(1, schema.max_output + 1),
        frozenset(index for index, item in enumerate(schema.inputs) if item.option == optional),
        {name: attr.type.value for name, attr in schema.attributes.items()},  # type: ignore[attr-defined]
        [name for name, attr in schema.attributes.items() if attr.required],
        {name: get_allowed_values(op, name) for name in schema.attributes},
    )


def _has_changed_since(op: str, opset: int) -> bool:
    return not onnx.defs.has(op, MIN_OPSET) or onnx.defs.get_schema(op, MIN_OPSET).since_version > opset
