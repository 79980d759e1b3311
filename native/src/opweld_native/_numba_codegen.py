# mypy: allow-untyped-calls, allow-untyped-decorators
"""Compiles a Python function to the `EntryPoint` of cpp/python/numba_kernel.cpp.

The entry point builds arrays from their descriptors, calls the function, and returns its exception. Numba's own `cfunc`
wrapper would print the exception and continue.
"""

import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numba
from llvmlite import ir  # type: ignore[import-untyped]
from numba.core import cgutils, types
from numba.extending import intrinsic

from opweld_native._numba_kernels import CompileError, TensorType

_INT64_POINTER = types.CPointer(types.int64)
_ENTRY_SIGNATURE = types.voidptr(_INT64_POINTER, types.int64, types.int64, _INT64_POINTER)

# Nodes and sessions share the machine code, which Numba never frees.
_entry_points: dict[tuple[Any, ...], Any] = {}


class Signature(NamedTuple):
    inputs: tuple[TensorType | None, ...]
    outputs: tuple[TensorType, ...]
    arguments: tuple[TensorType, ...]


def compile_body(function: Callable[..., Any], signature: Signature, options: Mapping[str, Any]) -> Any:
    """The cfunc that calls `function(begin, end, *inputs, *outputs, *arguments)`."""
    inputs, outputs, arguments = _to_numba_types(signature)
    return _compile_entry_point(function, (*inputs, *outputs, *arguments), None, options)


def compile_shape_function(function: Callable[..., Any], signature: Signature, options: Mapping[str, Any]) -> Any:
    """The cfunc that writes the sizes in `function(*inputs, *arguments)` to its `results`."""
    inputs, _, arguments = _to_numba_types(signature)
    return _compile_entry_point(function, (*inputs, *arguments), tuple(rank for _, rank in signature.outputs), options)


def _to_numba_types(signature: Signature) -> tuple[list[Any], list[Any], list[Any]]:
    def make_array_type(item: TensorType, *, readonly: bool = True) -> Any:
        return types.Array(numba.from_dtype(item[0]), item[1], "C", readonly=readonly)

    return (
        [make_array_type(item) if item else types.none for item in signature.inputs],
        [make_array_type(item, readonly=False) for item in signature.outputs],
        [make_array_type(item) if item[1] else numba.from_dtype(item[0]) for item in signature.arguments],
    )


def _compile_entry_point(
    function: Callable[..., Any],
    operand_types: tuple[Any, ...],
    output_ranks: tuple[int, ...] | None,
    options: Mapping[str, Any],
) -> Any:
    """`output_ranks` is given for a shape function, which takes no range."""
    key = (function, operand_types, output_ranks, repr(options))
    if key not in _entry_points:
        range_types = (types.int64, types.int64) if output_ranks is None else ()
        compiled = _compile_function(function, (*range_types, *operand_types), options)
        _check_return_type(function, compiled.signature.return_type, output_ranks)

        @intrinsic
        def call_function(_typing_context: Any, _descriptors: Any, _begin: Any, _end: Any, _results: Any) -> Any:
            def generate_code(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
                descriptors, begin, end, results = args
                fields = (builder.load(cgutils.gep(builder, descriptors, index)) for index in itertools.count())
                operands = [_load_operand(context, builder, item, fields) for item in operand_types]
                context.add_linking_libs([compiled.library])
                status, returned = context.call_internal_no_propagate(
                    builder, compiled.fndesc, compiled.signature, [begin, end, *operands] if range_types else operands
                )
                if not range_types:
                    _store_shapes(context, builder, compiled.signature.return_type, returned, results)
                return _fetch_exception(context, builder, status)

            return _ENTRY_SIGNATURE, generate_code

        def enter_kernel(descriptors: Any, begin: int, end: int, results: Any) -> Any:
            return call_function(descriptors, begin, end, results)  # type: ignore[call-arg]

        _entry_points[key] = numba.cfunc(_ENTRY_SIGNATURE)(enter_kernel)
    return _entry_points[key]


def _compile_function(
    function: Callable[..., Any], parameter_types: tuple[Any, ...], options: Mapping[str, Any]
) -> Any:
    if not inspect.isfunction(function):
        raise CompileError(f"expected a plain Python function, with Numba's options in jit_options; got {function!r}")
    try:
        dispatcher = numba.njit(**options)(function)
        dispatcher.compile(parameter_types)
    except Exception as error:
        call = f"{function.__qualname__}({', '.join(map(str, parameter_types))})"
        raise CompileError(f"Numba cannot compile {call}: {str(error).strip()}") from error
    return dispatcher.overloads[parameter_types]


def _check_return_type(function: Callable[..., Any], return_type: Any, output_ranks: tuple[int, ...] | None) -> None:
    def is_shape(shape: Any, rank: int) -> bool:
        is_tuple = isinstance(shape, types.BaseTuple) and len(shape) == rank
        return is_tuple and all(isinstance(size, types.Integer) for size in shape)

    if output_ranks is None:
        is_valid, expected = return_type == types.none, "write its outputs and return None"
    else:
        is_tuple = isinstance(return_type, types.BaseTuple) and len(return_type) == len(output_ranks)
        is_valid = is_tuple and all(map(is_shape, return_type, output_ranks, strict=True))
        expected = f"return a tuple with one shape for each output, of ranks {list(output_ranks)}"
    if not is_valid:
        raise CompileError(f"{function.__qualname__} must {expected}; it returns {return_type}")


def _load_operand(context: Any, builder: Any, operand_type: Any, fields: Iterator[Any]) -> Any:
    """Generates the value of one parameter from the next descriptor in `fields`."""
    if operand_type == types.none:
        return context.get_dummy_value()
    is_array = isinstance(operand_type, types.Array)
    element_type = context.get_data_type(operand_type.dtype if is_array else operand_type)
    data = builder.inttoptr(next(fields), element_type.as_pointer())
    if not is_array:
        return context.unpack_value(builder, operand_type, data)
    shape = list(itertools.islice(fields, operand_type.ndim))
    item_size = context.get_constant(types.intp, context.get_abi_sizeof(element_type))
    *strides, _ = itertools.accumulate(reversed(shape), builder.mul, initial=item_size)
    array = context.make_array(operand_type)(context, builder)
    context.populate_array(array, data=data, shape=shape, strides=strides[::-1], itemsize=item_size, meminfo=None)
    return array._getvalue()


def _store_shapes(context: Any, builder: Any, shapes_type: Any, shapes: Any, results: Any) -> None:
    offsets = itertools.count()
    for index, shape_type in enumerate(shapes_type):
        for axis, size_type in enumerate(shape_type):
            size = context.cast(builder, builder.extract_value(shapes, [index, axis]), size_type, types.int64)
            builder.store(size, cgutils.gep(builder, results, next(offsets)))


def _fetch_exception(context: Any, builder: Any, status: Any) -> Any:
    """Generates null, or the exception object of a failed call. Only a failure takes the GIL."""
    exception = cgutils.alloca_once_value(builder, cgutils.voidptr_t(None))
    with builder.if_then(status.is_error, likely=False):
        python = context.get_python_api(builder)
        gil_state = python.gil_ensure()
        context.call_conv.raise_error(builder, python, status)
        fetch_type = ir.FunctionType(cgutils.voidptr_t, [])
        fetch = cgutils.get_or_insert_function(builder.module, fetch_type, "PyErr_GetRaisedException")
        builder.store(builder.call(fetch, []), exception)
        python.gil_release(gil_state)
    return builder.load(exception)
