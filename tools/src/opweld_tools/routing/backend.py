"""Replaces the C++ session and binding that ONNX Runtime's Python classes wrap."""

# mypy: disable-error-code="import-untyped, import-not-found"

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnxruntime.capi import onnxruntime_pybind11_state as native

import opweld
from opweld.tooling import submit_request, wrap_pointer
from opweld_tools.routing import options
from opweld_tools.routing.errors import convert_error
from opweld_tools.routing.probing import create_empty_value

_NUMERIC_TYPES = {
    f"tensor({name})" for name in "bool double float float16 int8 int16 int32 int64 uint8 uint16 uint32 uint64".split()
}


class SessionProxy:
    """The base of the classes that replace a session's `_sess`."""

    def run(self, output_names: Sequence[str] | None, feeds: Mapping[str, Any], run_options: Any) -> list[Any]:
        raise NotImplementedError

    def create_binding(self) -> Any:
        raise NotImplementedError

    def is_batching_requests(self) -> bool:
        return False

    def run_async(
        self, names: Sequence[str], feeds: Mapping[str, Any], callback: Any, user_data: object, run_options: Any
    ) -> None:
        submit_request(
            functools.partial(self.run, names, dict(feeds), run_options),
            callback,
            user_data,
            self.is_batching_requests,
        )


class UnroutedSession(onnxruntime.InferenceSession):  # type: ignore[misc]
    _create_inference_session = onnxruntime.InferenceSession._create_inference_session  # before any route's patch


class Backend(SessionProxy):
    """An opweld session. The first call of a method that only ONNX Runtime has loads the model there too."""

    def __init__(self, session: opweld.InferenceSession, model: str | bytes, ort_options: Any) -> None:
        self.session, self._model = session, model
        self.session_options = options.RoutedOptions(ort_options, session.get_session_options())
        self.inputs_meta, self.outputs_meta = session.get_inputs(), session.get_outputs()
        self.overridable_initializers = session.get_overridable_initializers()
        # A LoRA adapter overrides initializers, and its rank is a symbolic dimension of them.
        self._accepts_adapters = any(not isinstance(dim, int) for x in self.overridable_initializers for dim in x.shape)
        self._has_extended_types = any(item.type not in _NUMERIC_TYPES for item in self.inputs_meta)
        self.model_meta = session.get_modelmeta()
        self.get_profiling_start_time_ns = session.get_profiling_start_time_ns()
        self.end_profiling = session.end_profiling
        self.get_providers, self.get_provider_options = session.get_providers, session.get_provider_options

    def is_batching_requests(self) -> bool:
        return self.session._is_batching_requests()

    def list_compiled_variants(self) -> list[object]:
        """The result changes when a request makes the session compile the model again."""
        return list(self.session._programs)

    def run(self, output_names: Sequence[str] | None, feeds: Mapping[str, Any], run_options: Any) -> list[Any]:
        if run_options is not None:
            if options.has_adapters(run_options, self._accepts_adapters):
                return list(self._ort_session.run(output_names, feeds, run_options))
            run_options = options.convert_run_options(run_options)
        try:
            if self._has_extended_types:  # OrtValue.numpy() fails for bfloat16 and float8
                feeds = {
                    name: get_array_view(x._ortvalue) if isinstance(x, onnxruntime.OrtValue) else x
                    for name, x in feeds.items()
                }
            return self.session._run(output_names, feeds, run_options)
        except opweld.OpweldError as error:
            raise convert_error(error) from None

    def run_with_ort_values(self, feeds: Mapping[str, Any], output_names: Sequence[str], run_options: Any) -> Any:
        if any(item.type not in _NUMERIC_TYPES for item in (*self.inputs_meta, *self.outputs_meta)):
            return self._ort_session._sess.run_with_ort_values(feeds, output_names, run_options)
        return _to_ort_values(
            self.run(output_names, {name: get_array_view(value) for name, value in feeds.items()}, run_options)
        )

    def create_binding(self) -> Binding:
        return Binding(self.session)

    def run_with_iobinding(self, binding: Binding, run_options: Any) -> None:
        try:
            if options.has_adapters(run_options, self._accepts_adapters):
                raise opweld.OptionError("run_with_iobinding requires run_options without LoRA adapters; use run")
            binding.opweld_binding.run(None if run_options is None else options.convert_run_options(run_options))
        except opweld.OpweldError as error:
            raise convert_error(error) from None

    def is_webgpu_graph_capture_enabled(self) -> bool:
        return False

    @functools.cached_property
    def _ort_session(self) -> Any:
        return UnroutedSession(self._model, self.session_options, opweld.get_available_providers())

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(native.InferenceSession, name):
            raise AttributeError(name)
        return getattr(self._ort_session._sess, name)


def _convert_errors(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call_method(*arguments: Any) -> Any:
        try:
            return method(*arguments)
        except opweld.OpweldError as error:
            raise convert_error(error) from None

    return call_method


class Binding:
    def __init__(self, session: opweld.InferenceSession) -> None:
        self.opweld_binding = session.io_binding()

    @_convert_errors
    def bind_input(self, name: str, array_or_device: Any, *buffer_arguments: Any) -> None:
        if buffer_arguments:
            self.opweld_binding.bind_input(name, _get_device_name(array_or_device), 0, *buffer_arguments)
        else:
            self.opweld_binding.bind_cpu_input(name, array_or_device)

    @_convert_errors
    def bind_output(self, name: str, device: Any, *buffer_arguments: Any) -> None:
        self.opweld_binding.bind_output(name, _get_device_name(device), 0, *buffer_arguments)

    @_convert_errors
    def bind_ortvalue_input(self, name: str, value: Any) -> None:
        self.opweld_binding.bind_cpu_input(name, get_array_view(value))

    @_convert_errors
    def bind_ortvalue_output(self, name: str, value: Any) -> None:
        self.opweld_binding.bind_ortvalue_output(name, opweld.OrtValue(get_array_view(value)))

    @_convert_errors
    def get_outputs(self) -> Any:
        return _to_ort_values([value.numpy() for value in self.opweld_binding.get_outputs()])

    def get_bound_inputs(self) -> Mapping[str, Any]:
        return self.opweld_binding._inputs

    def list_bound_outputs(self) -> list[str]:
        return list(self.opweld_binding._outputs)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "opweld_binding"), name)


def _get_device_name(device: Any) -> str:
    return "cpu" if device.device_type() == native.OrtDevice.cpu() else "another device"


class _ValueBuffer:
    """Exposes the memory of an ONNX Runtime OrtValue. An array over it keeps the OrtValue alive."""

    def __init__(self, value: Any) -> None:
        self._value = value
        array = wrap_pointer(value.data_ptr(), value.element_type(), value.shape())
        self.__array_interface__ = array.view(f"V{array.itemsize}").__array_interface__


def get_array_view(value: Any) -> Any:
    """Returns an array over the memory of an OrtValue, whose own `numpy()` copies in some releases."""
    if not value.is_tensor() or value.data_type() == "tensor(string)":
        return value.numpy()
    dtype = onnx.helper.tensor_dtype_to_np_dtype(value.element_type())
    if not all(value.shape()):
        return np.empty(value.shape(), dtype)
    if value.device_name().lower() != "cpu":
        raise opweld.OptionError(f"the OrtValue is on the device {value.device_name()!r}; expected 'cpu'")
    return np.asarray(_ValueBuffer(value)).view(dtype)


def _to_ort_values(arrays: Sequence[Any]) -> Any:
    """DLPack transfers ownership of the memory, which `ortvalue_from_numpy` does not."""
    values = native.OrtValueVector()
    for array in arrays:
        if array is None:
            values.push_back(create_empty_value()[0])
            continue
        if not isinstance(array, np.ndarray) or array.dtype.kind not in "biuf":
            actual = getattr(array, "dtype", type(array))
            raise opweld.InputError(f"get_outputs requires NumPy numeric types; got {actual}; use copy_outputs_to_cpu")
        if hasattr(onnxruntime.OrtValue, "from_dlpack"):
            value = onnxruntime.OrtValue.from_dlpack(np.require(array, requirements=["C", "W"]))
        else:  # an older release
            value = onnxruntime.OrtValue.ortvalue_from_shape_and_type(array.shape, array.dtype.type)
            get_array_view(value._ortvalue)[...] = array
        values.push_back(value._ortvalue)
    return values
