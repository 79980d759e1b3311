"""Writes a model and its weights."""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

import onnx

from opweld.errors import OptionError
from opweld.formats.atomic import open_atomically
from opweld.ir.graph import Array
from opweld.ir.mapped import release_pages

MAX_MESSAGE_BYTES = 2**31 - 2**26  # protobuf's limit, less room for names
MIN_EXTERNAL_BYTES = 1024
ALIGNMENT = 4096


def check_target(output: str | os.PathLike[str], sources: Iterable[Path]) -> None:
    for path in sources:
        if os.path.exists(output) and path.samefile(output):
            raise OptionError(f"{os.fspath(output)!r} holds the model or its weights; choose another name")


def check_data_file_name(data_file_name: str, output: str | os.PathLike[str], sources: Iterable[Path]) -> None:
    model_path = Path(os.path.realpath(output))
    data_path = Path(os.path.realpath(model_path.parent / data_file_name))
    if Path(data_file_name).is_absolute() or data_path == model_path or model_path.parent not in data_path.parents:
        raise OptionError(
            f"the external data file name is {data_file_name!r}, expected a relative path inside "
            f"{os.fspath(model_path.parent)!r} other than {model_path.name!r}"
        )
    check_target(data_path, sources)


def write_model(
    model: onnx.ModelProto,
    weights: Mapping[str, Array],
    output: str | os.PathLike[str],
    external: bool,
    check: Callable[[], None],
    data_file_name: str = "",
) -> None:
    """Calls `check` after all weights have been read. If it raises, `output` is not replaced."""
    external = (
        external
        or bool(data_file_name)
        or model.ByteSize() + sum(array.nbytes for array in weights.values()) > MAX_MESSAGE_BYTES
    )
    external_weights = {}
    for name, array in weights.items():
        if external and array.nbytes >= MIN_EXTERNAL_BYTES and array.dtype.kind != "O":
            external_weights[name] = array
        else:
            model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
            release_pages(array)
    with open_atomically(output) as file:
        if external_weights:
            _write_external(model.graph, external_weights, Path(os.path.realpath(output)), data_file_name)
        file.write(model.SerializeToString())
        check()


def _write_external(graph: onnx.GraphProto, weights: Mapping[str, Array], output: Path, data_file_name: str) -> None:
    location = data_file_name or f"{output.name}.{_compute_digest(weights)[:16]}.data"
    with open_atomically(output.parent / location) as file:
        for tensor, data in _serialize_tensors(weights):
            file.write(bytes(-file.tell() % ALIGNMENT))
            tensor.data_location = tensor.EXTERNAL
            for key, value in {"location": location, "offset": file.tell(), "length": len(data)}.items():
                tensor.external_data.add(key=key, value=str(value))
            file.write(data)
            graph.initializer.append(tensor)


def _compute_digest(weights: Mapping[str, Array]) -> str:
    """A data file is named after its contents, so the model that is being replaced keeps its own weights to the end."""
    digest = hashlib.sha256()
    for _, data in _serialize_tensors(weights):
        digest.update(len(data).to_bytes(8) + hashlib.sha256(data).digest())
    return digest.hexdigest()


def _serialize_tensors(weights: Mapping[str, Array]) -> Iterator[tuple[onnx.TensorProto, bytes]]:
    for name, array in weights.items():
        element_type = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        # Types of less than a byte are packed in ONNX and not in NumPy.
        data = array.tobytes() if array.dtype.kind in "fiub" else onnx.numpy_helper.from_array(array).raw_data
        yield onnx.TensorProto(name=name, data_type=element_type, dims=array.shape), data
        release_pages(array)
