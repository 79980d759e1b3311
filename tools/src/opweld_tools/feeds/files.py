"""Reads inputs from .npy, .npz, JSON, CSV and TensorProto files, and from ONNX's test_data_set directories."""

import contextlib
import csv
import itertools
import json
import os
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from opweld import InputError, NodeArg
from opweld.tooling import ModelSource
from opweld_tools.feeds.tables import convert_null, read_csv, stack_records

UNNAMED = None
Contents = dict[str | None, Any]


def read_feeds(files: Sequence[str], source: ModelSource) -> dict[str, Any]:
    """Each item is FILE or NAME=FILE. Arrays without a name fill the remaining inputs in the model's order."""
    return _combine_files(_read_items(files, source), source)


def iter_requests(
    paths: Sequence[Path], shared_files: Sequence[str], source: ModelSource
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields each request in `paths` with its name. `shared_files` add the same inputs to all."""
    shared = _read_items(shared_files, source)
    for path in itertools.chain.from_iterable(map(_list_request_files, paths)):
        for name, contents in _iter_file_requests(path, source):
            try:
                feeds = source.convert_feeds(_combine_files([(path, contents), *shared], source))
            except InputError as error:
                raise InputError(f"request {name}: {error}") from error
            yield name, feeds


def _list_request_files(path: Path) -> list[Path]:
    if not path.is_dir() or _is_test_data_set(path):
        return [path]
    files = [item for item in sorted(path.iterdir()) if not item.name.startswith(".")]
    files = [item for item in files if item.suffix.lower() in _READERS or _is_test_data_set(item)]
    if not files:
        raise InputError(f"expected {', '.join(_READERS)} files or test data sets in {str(path)!r}; found none")
    return files


def _is_test_data_set(path: Path) -> bool:
    return (path / "input_0.pb").is_file()


def _iter_file_requests(path: Path, source: ModelSource) -> Iterator[tuple[str, Contents]]:
    """Each line of a JSON Lines file is a request, so the lines may differ in shape."""
    if path.suffix.lower() != ".jsonl":
        yield str(path), _read_file(path, source)
        return
    with _convert_read_errors(path):
        for number, record in _parse_json_lines(path).items():
            if not isinstance(record, dict):
                yield f"{path}:{number}", {UNNAMED: record}
                continue
            declared = source.inputs | source.overridable
            names = [name for name in declared if name in record]
            contents: Contents = {name: convert_null(record[name], declared[name]) for name in names}
            yield f"{path}:{number}", contents or record


def _read_items(files: Sequence[str], source: ModelSource) -> list[tuple[Path, Contents]]:
    items = []
    for item in files:
        input_name, _, path = ("", "", item) if os.path.exists(item) or "=" not in item else item.partition("=")
        contents = _read_file(Path(path).expanduser(), source)
        if input_name:
            if len(contents) != 1 and input_name not in contents:
                raise InputError(f"{path!r} holds {len(contents)} arrays, and none is named {input_name!r}")
            contents = {input_name: contents[input_name] if input_name in contents else contents.popitem()[1]}
        items.append((Path(path), contents))
    return items


def _combine_files(items: Sequence[tuple[Path, Contents]], source: ModelSource) -> dict[str, Any]:
    feeds: dict[str, Any] = {}
    unnamed = []
    for path, contents in items:
        for name, array in contents.items():
            if name in feeds:
                raise InputError(f"input {name!r} is given twice; expected one --input for it")
            if name is UNNAMED:
                unnamed.append((path, array))
            else:
                feeds[name] = array
    declared = source.inputs | source.overridable
    feeds = _assign_unnamed(unnamed, feeds, source)
    return {
        name: _add_batch_axis(_cast_to_declared_type(name, value, declared[name].type), declared[name])
        if name in declared
        else value
        for name, value in feeds.items()
    }


def _add_batch_axis(value: Any, declared: NodeArg) -> Any:
    """Makes a batch of one sample whose shape fits the input's other axes."""
    if not declared.type.startswith("tensor") or not isinstance(value, np.ndarray | list | str):
        return value
    array = value if isinstance(value, np.ndarray) else np.array(value, object)
    if not array.ndim and len(declared.shape) == 2:  # one cell of a column
        array = array[None]
    pairs = zip(declared.shape, (1, *array.shape), strict=False)
    if len(declared.shape) == array.ndim + 1 and all(dim == size or not isinstance(dim, int) for dim, size in pairs):
        return array[None]
    return value


def _cast_to_declared_type(name: str, value: Any, declared: str) -> Any:
    """A file may hold another type, such as float64. Floats are rounded; any other change of value is an error."""
    kind = re.fullmatch(r"(seq|optional|tensor)\((.*)\)", declared)
    if kind is None or kind[2] in ("string", "?", "undefined") or (kind[1] == "optional" and value is None):
        return value
    if kind[1] != "tensor":
        is_sequence = kind[1] == "seq" and isinstance(value, list | np.ndarray)
        return (
            [_cast_to_declared_type(name, item, kind[2]) for item in value]
            if is_sequence
            else _cast_to_declared_type(name, value, kind[2])
        )
    dtype = onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.DataType.Value(kind[2].upper()))
    is_integer = dtype.kind in "iub" or "int" in dtype.name
    try:
        is_numeric = isinstance(value, np.ndarray) and value.dtype.kind not in "US"
        array = value if is_numeric else _parse_numbers(value, is_integer)
        if array.dtype.kind == "c" and dtype.kind != "c":
            raise ValueError(f"it holds {array.dtype}; expected real numbers")
        with np.errstate(all="ignore"):
            converted = array.astype(dtype, copy=False)
        changed = converted != array if is_integer else np.isinf(converted) != np.isinf(array)
        if changed.any():
            raise ValueError(f"it holds {array[changed].flat[0]}")
    except (ValueError, TypeError, OverflowError) as error:
        raise InputError(f"input {name!r} cannot become an array of {dtype}: {error}") from error
    return converted


def _parse_numbers(value: Any, is_integer: bool) -> Any:
    """Converts item by item, since NumPy promotes a list of integers and floats to float64."""

    def parse_number(index: tuple[int, ...], item: Any) -> int | float:
        if isinstance(item, list):
            raise ValueError("its nested lists differ in length; expected a rectangular array")
        try:
            exact = Decimal(item)  # also from text: JSON has no NaN, and some writers quote 64-bit integers
        except ArithmeticError, TypeError:
            raise ValueError(f"it holds {item!r} at index {list(index)}; expected a number") from None
        if is_integer and not (exact.is_finite() and exact == exact.to_integral_value() and -(2**63) <= exact < 2**64):
            raise ValueError(f"it holds {item}")
        return int(exact) if is_integer else float(exact)

    items = np.array(value, object)
    numbers = [parse_number(index, item) for index, item in np.ndenumerate(items)]
    dtype = np.float64 if not is_integer else np.int64 if max(numbers, default=0) < 2**63 else np.uint64
    return np.array(numbers, dtype).reshape(items.shape)


def _assign_unnamed(unnamed: list[tuple[Path, Any]], feeds: dict[str, Any], source: ModelSource) -> dict[str, Any]:
    """A file named after an input is that input, whatever its position."""
    for path, array in sorted(unnamed, key=lambda item: item[0].stem not in source.inputs):
        unassigned = [name for name in source.inputs if name not in feeds]
        if not unassigned or path.stem in feeds:
            raise InputError(f"no input is left for {str(path)!r}; the model takes {list(source.inputs)}")
        feeds[path.stem if path.stem in unassigned else unassigned[0]] = array
    return feeds


def _read_file(path: Path, source: ModelSource) -> Contents:
    if path.is_dir():
        return _read_test_data_set(path, source)
    reader = _READERS.get(path.suffix.lower())
    if reader is None:
        raise InputError(f"unsupported input file {str(path)!r}; expected a directory or one of {', '.join(_READERS)}")
    with _convert_read_errors(path):
        return reader(path, source.inputs)


@contextlib.contextmanager
def _convert_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except csv.Error as error:
        raise InputError(f"cannot read {str(path)!r} as CSV: {error}") from error
    except (OSError, EOFError, ValueError, TypeError, RecursionError, DecodeError, zipfile.BadZipFile, zlib.error) as e:
        raise InputError(f"cannot read {str(path)!r}: {e}") from e


def _read_test_data_set(directory: Path, source: ModelSource) -> Contents:
    contents: Contents = {}
    count = len(list(directory.glob("input_*.pb")))
    if not 0 < count <= len(source.inputs) + len(source.overridable):
        raise InputError(f"{str(directory)!r} has {count} input_N.pb files; the model takes {list(source.inputs)}")
    for index, positional_name in enumerate([*source.inputs, *source.overridable][:count]):
        name, array = _read_file(directory / f"input_{index}.pb", source).popitem()
        contents[name if name in source.inputs or name in source.overridable else positional_name] = array
    return contents


def _read_numpy(path: Path, inputs: Mapping[str, NodeArg]) -> Contents:
    with path.open("rb") as file:
        loaded = np.load(file, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return {UNNAMED: loaded}
        if loaded.files == ["arr_0"]:
            return {UNNAMED: loaded["arr_0"]}
        # np.savez names its positional arguments arr_0, arr_1, ...
        unassigned = [name for name in inputs if name not in loaded.files]
        positional = {f"arr_{index}": name for index, name in enumerate(unassigned) if f"arr_{index}" not in inputs}
        return {positional.get(name, name): array for name, array in loaded.items()}


def _read_json(path: Path, inputs: Mapping[str, NodeArg]) -> Contents:
    loaded = _parse_json(path.read_bytes())
    if isinstance(loaded, list) and loaded and isinstance(loaded[0], dict) and inputs.keys() & loaded[0].keys():
        return stack_records(loaded, inputs)
    return loaded if isinstance(loaded, dict) else {UNNAMED: loaded}


def _read_json_lines(path: Path, inputs: Mapping[str, NodeArg]) -> Contents:
    return stack_records(list(_parse_json_lines(path).values()), inputs)


def _parse_json_lines(path: Path) -> dict[int, Any]:
    """Returns the records by line number."""
    records: dict[int, Any] = {}
    for number, line in enumerate(path.read_text(encoding="utf-8-sig").split("\n"), 1):
        try:
            records |= {number: _parse_json(line)} if line.strip() else {}
        except ValueError as error:
            raise ValueError(f"in line {number}: {error}") from error
    return records


def _parse_json(text: str | bytes) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_build_unique_dict, parse_float=_parse_float)
    except json.JSONDecodeError as error:
        context = repr(error.doc[error.pos : error.pos + 20]) if error.pos < len(error.doc) else "the end of the file"
        raise ValueError(f"invalid JSON, at {context}: {error}") from error


def _parse_float(text: str) -> float | int:
    """Keeps the digits of an integer that is written with a decimal point, such as 9007199254740993.0."""
    number = float(text)
    return int(Decimal(text)) if 2**53 <= abs(number) <= 2**64 else number


def _build_unique_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(dict(pairs)) < len(pairs):
        raise ValueError(f"it gives one name twice; expected unique keys, got {[key for key, _ in pairs]}")
    return dict(pairs)


def _read_tensor_proto(path: Path, _inputs: Mapping[str, NodeArg]) -> Contents:
    tensor = onnx.TensorProto.FromString(path.read_bytes())
    if tensor.data_location == tensor.EXTERNAL:
        raise ValueError(f"the tensor {tensor.name!r} has external data; expected inline data")
    return {tensor.name or UNNAMED: onnx.numpy_helper.to_array(tensor)}


_READERS: dict[str, Callable[[Path, Mapping[str, NodeArg]], Contents]] = {
    ".npy": _read_numpy,
    ".npz": _read_numpy,
    ".json": _read_json,
    ".jsonl": _read_json_lines,
    ".csv": read_csv,
    ".tsv": read_csv,
    ".pb": _read_tensor_proto,
}
