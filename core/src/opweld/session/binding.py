"""OrtValue and IOBinding. On the CPU they wrap NumPy arrays, with ONNX Runtime's rules for sharing and copying."""

import copy
import ctypes
import itertools
import math
from collections.abc import Sequence
from numbers import Integral
from typing import Any, Protocol

import numpy as np

from opweld.errors import InputError, OptionError
from opweld.ir.graph import Array, DType
from opweld.options import RunOptions

_PYBUF_WRITE = 0x200
_PACKED_BITS = {"int2": 2, "uint2": 2, "int4": 4, "uint4": 4, "float4_e2m1fn": 4}  # NumPy has a byte for each
_create_memoryview = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)


class OrtValue:
    def __init__(self, array: Any) -> None:
        self._array = array  # or a list for a sequence, or None

    @classmethod
    def ortvalue_from_numpy(
        cls, array: Array, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        """Shares the memory of a C-contiguous array, and copies any other, as ONNX Runtime does."""
        _require_cpu(device_type)
        return cls(np.asarray(array, order="C"))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Array, onnx_element_type: int) -> OrtValue:
        """Reinterprets the bytes of `data`. Types of under 8 bits are unpacked into a copy."""
        dtype, data = _get_dtype(onnx_element_type), np.asarray(data, order="C")
        if dtype.kind == "O" or data.dtype.kind == "O" or data.itemsize != dtype.itemsize:
            raise InputError(f"data has element type {data.dtype}; expected numbers of the same size as {dtype}")
        if dtype.name not in _PACKED_BITS:
            return cls(data.view(dtype))
        packed = data.tobytes()[: (data.size * _count_bits(dtype) + 7) // 8]
        import onnx  # noqa: PLC0415 - a cache hit must not import onnx

        tensor = onnx.TensorProto(data_type=onnx_element_type, dims=data.shape, raw_data=packed)
        return cls(np.array(onnx.numpy_helper.to_array(tensor)))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        return cls.ortvalue_from_numpy(np.zeros(shape, _get_dtype(element_type)), device_type)

    @classmethod
    def from_dlpack(cls, data: Any) -> OrtValue:
        return cls(np.from_dlpack(data))

    def __dlpack__(self, **settings: Any) -> Any:
        return self._array.__dlpack__(**settings)

    def __dlpack_device__(self) -> Any:
        return self._array.__dlpack_device__()

    def data_ptr(self) -> int:
        return int(self._array.ctypes.data)

    def tensor_size_in_bytes(self) -> int:
        return (int(self._array.size) * _count_bits(self._array.dtype) + 7) // 8

    def has_value(self) -> bool:
        return self._array is not None

    def numpy(self) -> Any:
        return self._array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self._array, dtype, copy=copy)

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def element_type(self) -> int:
        tensor = self._array[0] if self.is_tensor_sequence() else self._array
        import onnx  # noqa: PLC0415 - a cache hit must not import onnx

        return onnx.helper.np_dtype_to_tensor_dtype(tensor.dtype)

    def data_type(self) -> str:
        from opweld.ir import types  # noqa: PLC0415 - a cache hit must not import onnx

        tensor_type = f"tensor({types.get_element_type_name(self.element_type())})"
        return f"seq({tensor_type})" if self.is_tensor_sequence() else tensor_type

    def device_name(self) -> str:
        return "cpu"

    def is_tensor(self) -> bool:
        return isinstance(self._array, np.ndarray)

    def is_sparse_tensor(self) -> bool:
        return False

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._array, list)

    def update_inplace(self, data: Array | OrtValue) -> None:
        source = np.asarray(data)
        _copy_to_buffer(
            source.reshape(self.shape()) if source.size == self._array.size else source, self._array, "data"
        )


class _Session(Protocol):
    def _run(
        self, names: list[str], feeds: dict[str, Any], options: RunOptions | None, overwritten: dict[str, str], /
    ) -> list[Any]: ...


class IOBinding:
    def __init__(self, session: _Session) -> None:
        self._session = session
        self._inputs: dict[str, Any] = {}
        self._outputs: dict[str, OrtValue] = {}
        self._preallocated: set[str] = set()  # the outputs whose buffers the caller provided
        self._aliased_outputs: dict[str, str] | None = None  # cached until a binding changes

    def bind_cpu_input(self, name: str, arr_on_cpu: Array) -> None:
        """Each run reads a C-contiguous array anew. Any other value is copied now, as in ONNX Runtime."""
        value = arr_on_cpu.numpy() if isinstance(arr_on_cpu, OrtValue) else arr_on_cpu
        self._aliased_outputs = None
        # The view keeps the bound shape if the caller reshapes the array in place.
        self._inputs[name] = (
            np.asarray(value, order="C").view() if isinstance(value, np.ndarray) else copy.deepcopy(value)
        )

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self.bind_cpu_input(name, ortvalue.numpy())

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        """The caller keeps the memory at `buffer_ptr` alive for as long as it is bound."""
        _require_cpu(device_type)
        self.bind_cpu_input(name, wrap_pointer(buffer_ptr, element_type, shape))

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Without `buffer_ptr`, the next run allocates the output, and later runs overwrite that buffer."""
        _require_cpu(device_type)
        if buffer_ptr is None:
            self.bind_ortvalue_output(name, OrtValue(None))
        elif element_type is None or shape is None:
            raise OptionError(
                f"output {name!r} is bound to a raw pointer, which requires element_type and shape; "
                f"got element_type={element_type}, shape={shape}"
            )
        else:
            self.bind_ortvalue_output(name, OrtValue(wrap_pointer(buffer_ptr, element_type, shape)))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._outputs[name] = ortvalue
        self._aliased_outputs = None
        (self._preallocated.add if ortvalue.is_tensor() else self._preallocated.discard)(name)

    def run(self, run_options: RunOptions | None) -> None:
        if not self._outputs:
            raise InputError("no output is bound; call bind_output")
        if self._aliased_outputs is None:
            self._aliased_outputs = self._find_aliased_outputs()
        results = self._session._run(list(self._outputs), self._inputs, run_options, self._aliased_outputs)
        for name, result in zip(list(self._outputs), results, strict=True):
            buffer, is_tensor = self._outputs[name].numpy(), isinstance(result, np.ndarray)
            if name in self._preallocated or (is_tensor and getattr(buffer, "shape", None) == result.shape):
                _copy_to_buffer(np.asarray(result), buffer, f"output {name!r}")
            else:
                self._outputs[name] = OrtValue(np.require(result, requirements=["C", "W"]) if is_tensor else result)
                self._aliased_outputs = None

    def _find_aliased_outputs(self) -> dict[str, str]:
        """Maps each output that is bound to an input's buffer to that input."""
        buffers = {name: key for name, array in self._inputs.items() if (key := _get_buffer_key(array))}
        owners = {key: name for name, key in buffers.items()}
        outputs = {name: _get_buffer_key(value.numpy()) for name, value in self._outputs.items()}
        # Writing to one of two overlapping inputs would corrupt the other before its consumers run.
        if any(second[0] < first[1] for first, second in itertools.pairwise(sorted(buffers.values()))):
            ranges = [key[:2] for key in buffers.values()]
            owners = {
                key: name
                for key, name in owners.items()
                if sum(start < key[1] and key[0] < end for start, end in ranges) == 1
            }
        return {
            name: owners[key]
            for name, key in outputs.items()
            if key in owners and self._inputs[owners[key]].flags.carray
        }

    def get_outputs(self) -> list[OrtValue]:
        return list(self._outputs.values())

    get_outputs_as_ortvaluevector = get_outputs

    def copy_outputs_to_cpu(self) -> list[Array]:
        return [copy.deepcopy(value.numpy()) for value in self._outputs.values()]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()
        self._aliased_outputs = None

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()
        self._preallocated.clear()
        self._aliased_outputs = None

    def synchronize_inputs(self) -> None:
        """Runs on the CPU are synchronous."""

    synchronize_outputs = synchronize_inputs


def wrap_pointer(address: int, element_type: Any, shape: Sequence[int]) -> Array:
    """Returns an array over the memory at `address`, without a copy."""
    dtype, sizes = _get_dtype(element_type), [int(size) for size in shape]
    if dtype.kind in "OSTU" or dtype.name in _PACKED_BITS or min(sizes, default=0) < 0 or (address <= 0 and all(sizes)):
        raise InputError(
            "a raw pointer requires a numeric element_type of 8 bits or more, a non-negative shape and a positive "
            f"buffer_ptr; got {dtype}, {sizes} and the address {address}"
        )
    if not all(sizes):
        return np.empty(sizes, dtype)
    # A ctypes array would leave a new class behind for each size.
    memory = _create_memoryview(int(address), math.prod(sizes) * dtype.itemsize, _PYBUF_WRITE)
    return np.ndarray(sizes, dtype, memory)


def _get_dtype(element_type: Any) -> DType:
    """`element_type` is a NumPy type or an `onnx.TensorProto.DataType`."""
    if not isinstance(element_type, Integral):
        dtype: DType = np.dtype(element_type)
        return dtype
    from opweld.ir import types  # noqa: PLC0415 - a cache hit must not import onnx

    return types.to_numpy_dtype(int(element_type))


def _count_bits(dtype: DType) -> int:
    return _PACKED_BITS.get(dtype.name, 8 * dtype.itemsize)


def _copy_to_buffer(source: Array, buffer: Array, label: str) -> None:
    if source is buffer:
        return
    if source.shape != buffer.shape or source.dtype != buffer.dtype:
        raise InputError(
            f"{label} is {source.dtype}{list(source.shape)}, but its buffer is {buffer.dtype}{list(buffer.shape)}"
        )
    if not buffer.flags.writeable:
        raise InputError(f"{label} requires a writable buffer; got a read-only array")
    buffer[...] = source  # NumPy skips this where the two are the same memory


def _get_buffer_key(array: object) -> tuple[int, int, tuple[int, ...], int] | None:
    """Returns the start and end address, shape and type number of a non-empty, contiguous array."""
    if type(array) is not np.ndarray or not array.flags.c_contiguous or not array.size:
        return None
    address = array.ctypes.data
    return address, address + array.nbytes, array.shape, array.dtype.num


def _require_cpu(device_type: str) -> None:
    if str(device_type).lower() != "cpu":
        raise OptionError(f"device_type is {device_type!r}; opweld runs on the CPU, so expected 'cpu'")
