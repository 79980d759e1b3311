"""The file that holds one entry of the cache of compiled sessions. Only the code that wrote an entry ever reads it.

    header (checksum of the rest, manifest size) | manifest in JSON | arrays, each aligned | padding

An array that lies in one of the model's own buffers is stored as a reference to it.
"""

import json
import mmap
import struct
from collections.abc import Buffer, Sequence
from typing import Any, BinaryIO

import numpy as np

from opweld.ir.graph import Array, DType
from opweld.plugins.executors import Executor
from opweld.plugins.installation import UncacheableError

CHECKSUM_BYTES = 64
HEADER = struct.Struct(f"<{CHECKSUM_BYTES}sQ")
ALIGNMENT = 64
ARRAY_KEY, STRINGS_KEY = "$array", "$strings"
OWN_BUFFER = -1


def parse_dtype(name: str) -> DType:
    if name not in np.sctypeDict:
        import ml_dtypes  # noqa: F401, PLC0415 - registers bfloat16 and the smaller types; comes with onnx
    return np.dtype(name)


def _align(offset: int) -> int:
    return offset + -offset % ALIGNMENT


class EntryWriter:
    """Raises UncacheableError unless `contents` has only numbers, strings, None, lists, tuples, dicts and arrays."""

    def __init__(self, key: str, contents: Any, model_buffers: Sequence[Buffer]) -> None:
        self._model_buffers = [np.frombuffer(buffer, np.uint8) for buffer in model_buffers]
        self._arrays: dict[int, tuple[int, Array]] = {}  # by id, each with its offset
        self._array_bytes = 0
        self._manifest = f"{key}\n{json.dumps(self._encode(contents), separators=(',', ':'))}".encode()
        self._array_start = _align(HEADER.size + len(self._manifest))
        self.byte_count = self._array_start + self._array_bytes + ALIGNMENT  # a vector load may pass an array's end

    def write_entry(self, file: BinaryIO, executor: Executor, thread_count: int) -> None:
        """`file` is empty, and open for reading and writing."""
        file.write(HEADER.pack(b"", len(self._manifest)) + self._manifest)
        for offset, array in self._arrays.values():
            file.seek(self._array_start + offset)
            file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        file.truncate(self.byte_count)
        file.flush()
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ, trackfd=False)
        file.seek(0)
        file.write(_compute_checksum(mapping, executor, thread_count))
        file.flush()

    def _encode(self, item: Any) -> Any:
        if isinstance(item, str | int | float | None):
            return item
        if isinstance(item, list | tuple):
            return [*map(self._encode, item)]
        if isinstance(item, np.ndarray):
            return self._encode_array(item)
        if isinstance(item, np.generic):
            return self._encode(item.item())
        if isinstance(item, dict) and all(isinstance(key, str) and not key.startswith("$") for key in item):
            return {key: self._encode(value) for key, value in item.items()}
        raise UncacheableError(f"expected a number, a string, a list, a dict or an array; got a {type(item).__name__}")

    def _encode_array(self, array: Array) -> Any:
        if array.dtype.kind == "O" and all(isinstance(item, str) for item in array.flat):
            return {STRINGS_KEY: [array.shape, array.ravel().tolist()]}
        if array.dtype.kind in "OSTU" or array.dtype.names or not array.dtype.isnative:
            raise UncacheableError(f"expected an array of numbers or of str objects; got one of {array.dtype}")
        for index, buffer in enumerate(self._model_buffers):
            if array.size and 0 <= (offset := array.ctypes.data - buffer.ctypes.data) < buffer.size:
                return {ARRAY_KEY: [index, offset, array.dtype.name, array.shape, array.strides]}
        if id(array) not in self._arrays:
            self._arrays[id(array)] = self._array_bytes, array
            self._array_bytes += _align(array.nbytes)
        return {ARRAY_KEY: [OWN_BUFFER, self._arrays[id(array)][0], array.dtype.name, array.shape, None]}


def read_entry(file: BinaryIO, key: str, model_buffers: Sequence[Buffer], executor: Executor, thread_count: int) -> Any:
    """The contents, whose arrays are read-only views. Raises ValueError unless the entry is intact and has `key`."""
    mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ, trackfd=False)
    if len(mapping) < HEADER.size or _compute_checksum(mapping, executor, thread_count) != mapping[:CHECKSUM_BYTES]:
        raise ValueError("its checksum does not match its contents")
    manifest_end = HEADER.size + HEADER.unpack_from(mapping)[1]
    stored_key, _, manifest = mapping[HEADER.size : manifest_end].decode().partition("\n")
    if stored_key != key:
        raise ValueError(f"expected the key {key}; got {stored_key}")
    buffers = [*model_buffers, memoryview(mapping)[_align(manifest_end) : -ALIGNMENT]]
    byte_arrays = [np.frombuffer(buffer, np.uint8) for buffer in buffers]

    def decode_array(item: dict[str, Any]) -> Any:
        if STRINGS_KEY in item:
            shape, strings = item[STRINGS_KEY]
            return np.array([*map(str, strings)], object).reshape(shape)
        if ARRAY_KEY not in item:
            return item
        index, offset, dtype_name, shape, strides = item[ARRAY_KEY]
        if (dtype := parse_dtype(dtype_name)).hasobject or offset < 0:
            raise ValueError(f"expected an array of numbers at an offset >= 0; got {dtype} at {offset}")
        return np.ndarray(shape, dtype, byte_arrays[index], offset, strides)  # checks the bounds

    return json.loads(manifest, object_hook=decode_array)


def _compute_checksum(mapping: mmap.mmap, executor: Executor, thread_count: int) -> bytes:
    data = memoryview(mapping)
    executor.guard_mapping(data)  # in case the file is truncated meanwhile; the guard ends with `data`
    return executor.compute_checksum(data[CHECKSUM_BYTES:], thread_count).encode()
