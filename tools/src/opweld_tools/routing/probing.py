"""Recovers state that ONNX Runtime has no getter for, by loading tiny models in it."""

# mypy: disable-error-code="import-untyped, import-not-found"

import contextlib
import ctypes
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnxruntime.capi import onnxruntime_pybind11_state as native

from opweld import UnsupportedError

_HEADER = '<ir_version: 8, opset_import: ["": 17]> probe '
_RANDOM_MODEL = onnx.parser.parse_model(_HEADER + "() => (float[1] y) { y = RandomUniform<shape = [1]>() }")


def infer_free_dimensions(ort_options: Any, graph: onnx.GraphProto) -> dict[str, int]:
    """Returns the dimension overrides of options whose method calls were not recorded.

    Raises UnsupportedError if they hold anything else that changes the outputs of `graph`.
    """
    if getattr(ort_options, "has_providers", bool)():
        raise UnsupportedError("its options use add_provider")
    if library := _find_custom_op_library():
        raise UnsupportedError(f"its options may use register_custom_ops_library, as {library} is loaded")
    _check_initializers(_clone_options(ort_options), graph)
    declared = [item for item in graph.input if item.type.HasField("tensor_type")]
    model = onnx.parser.parse_model(
        _HEADER + "(float[1] unused) => (float[1] unused_copy) { unused_copy = Neg(unused) }"
    )
    model.graph.input.extend(onnx.helper.make_value_info(f"x{i}", item.type) for i, item in enumerate(declared))
    try:
        probed_inputs = _create_session(model, _clone_options(ort_options)).inputs_meta[1:]
    except Exception as error:  # ONNX Runtime's errors have no common base class
        raise UnsupportedError(f"its options hold a setting that only ONNX Runtime can read: {error}") from error
    sizes = {}
    for item, probed in zip(declared, probed_inputs, strict=True):
        for dim, size in zip(item.type.tensor_type.shape.dim, probed.shape, strict=True):
            if isinstance(size, int) and size != dim.dim_value:
                if dim.denotation:
                    raise UnsupportedError("its options use add_free_dimension_override_by_denotation")
                sizes[dim.dim_param] = size
    return sizes


def infer_seed() -> int:
    """Returns a function of ONNX Runtime's global seed."""
    return int(_create_session(_RANDOM_MODEL).run(["y"], {}, None)[0].view(np.uint32)[0])


def create_empty_value() -> Any:
    """Returns a vector with one OrtValue that has no value, which only a binding can create."""
    binding = native.SessionIOBinding(_create_session(_RANDOM_MODEL))
    binding.bind_output("y", native.OrtDevice(native.OrtDevice.cpu(), native.OrtDevice.default_memory(), 0))
    return binding.get_outputs()


def _create_session(model: onnx.ModelProto, ort_options: Any = None) -> Any:
    ort_options = ort_options or onnxruntime.SessionOptions()
    ort_options.intra_op_num_threads = ort_options.inter_op_num_threads = 1
    ort_options.log_severity_level = 4
    session = native.InferenceSession(ort_options, model.SerializeToString(), False, False)
    session.initialize_session(["CPUExecutionProvider"], [{}], set())
    return session


def _clone_options(ort_options: Any) -> Any:
    """A session returns a full copy of its options."""
    enable_profiling, ort_options.enable_profiling = ort_options.enable_profiling, False  # avoids a stray trace file
    try:
        return native.InferenceSession(ort_options, _RANDOM_MODEL.SerializeToString(), False, False).session_options
    except Exception as error:
        raise UnsupportedError(f"its options hold a setting that only ONNX Runtime can read: {error}") from error
    finally:
        ort_options.enable_profiling = enable_profiling


def _check_initializers(clone: Any, graph: onnx.GraphProto) -> None:
    """Adding a name to options fails exactly if they hold that name already."""
    tensors, data = list(_iter_initializers(graph)), np.zeros(1, np.uint8)
    value = onnxruntime.OrtValue.ortvalue_from_numpy(data)
    files = {entry.value for tensor in tensors for entry in tensor.external_data if entry.key == "location"}
    calls: list[tuple[Any, ...]] = [("add_initializer", name, value) for name in {tensor.name for tensor in tensors}]
    calls += [("add_external_initializers_from_files_in_memory", [file], [data], [1]) for file in files]
    for method, *arguments in calls:
        try:
            getattr(clone, method, lambda *_: None)(*arguments)  # older releases lack the second method
        except RuntimeError as error:
            raise UnsupportedError(f"its options use {method} for {arguments[0]!r}") from error


def _iter_initializers(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    yield from (*graph.initializer, *(item.values for item in graph.sparse_initializer))
    for node in graph.node:
        if node.op_type == "Constant":  # ONNX Runtime loads it as an initializer
            yield onnx.TensorProto(name=node.output[0], external_data=node.attribute[0].t.external_data)
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _iter_initializers(attribute.g)


def _find_custom_op_library() -> str | None:
    """Returns the path of a loaded shared library that exports ONNX Runtime's entry point for custom operators."""
    for path in {
        line.split(maxsplit=5)[-1]
        for line in os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines()
        if " r-xp " in line
    }:
        with contextlib.suppress(OSError):
            if hasattr(ctypes.CDLL(path, os.RTLD_NOLOAD), "RegisterCustomOps"):
                return path
    return None
