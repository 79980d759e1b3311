"""The C interface. The kernels are ctypes callbacks, so that the tests need no compiler."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from ctypes import (
    CFUNCTYPE,
    POINTER,
    Structure,
    c_char_p,
    c_float,
    c_int,
    c_int32,
    c_int64,
    c_size_t,
    c_uint32,
    c_uint64,
    c_void_p,
)

import numpy as np
import pytest
from oracle import run_onnxruntime

import opweld
import opweld_native as native
from opweld.testing import Runner, assert_fuses, parse

FLOAT32, FLOAT64 = 1, 11
Body = CFUNCTYPE(None, c_void_p, c_int64, c_int64)
Task = CFUNCTYPE(None, c_void_p, c_int64, c_int32)


class Tensor(Structure):
    _fields_ = (
        ("dtype", c_int32),
        ("rank", c_int32),
        ("dims", POINTER(c_int64)),
        ("size", c_int64),
        ("data", c_void_p),
    )


class PostOp(Structure):
    _fields_ = (
        ("kind", c_char_p),
        ("alpha", c_float),
        ("beta", c_float),
        ("operand", c_void_p),
        ("row_stride", c_int64),
        ("column_stride", c_int64),
    )


class GemmArgs(Structure):
    _fields_ = (
        ("rows", c_int64),
        ("a", c_void_p),
        ("a_stride", c_int64),
        ("c", c_void_p),
        ("c_stride", c_int64),
        ("post_ops", POINTER(PostOp)),
        ("post_op_count", c_int32),
    )


class Call(Structure):
    _fields_ = (
        ("input_count", c_int32),
        ("output_count", c_int32),
        ("inputs", POINTER(Tensor)),
        ("new_output", CFUNCTYPE(c_void_p, c_void_p, c_int32, c_int32, c_int32, POINTER(c_int64))),
        ("scratch", CFUNCTYPE(c_void_p, c_void_p, c_size_t)),
        ("parallel_for", CFUNCTYPE(c_int, c_void_p, c_int64, c_int64, Body, c_void_p)),
        ("fail", CFUNCTYPE(c_int, c_void_p, c_char_p)),
        ("strides", POINTER(POINTER(c_int64))),
        ("instruction_set", c_int32),
        ("thread_count", c_int32),
        ("parallel_tasks", CFUNCTYPE(c_int, c_void_p, c_int64, c_int64, Task, c_void_p)),
        ("onednn_engine", c_void_p),
        ("onednn_stream", c_void_p),
        ("onednn_threads", c_int32),
        ("pack_matrix", CFUNCTYPE(c_void_p, c_void_p, c_int64, c_int64, c_void_p, c_int64, c_int64, c_void_p)),
        ("multiply", CFUNCTYPE(c_int, c_void_p, c_void_p, POINTER(GemmArgs))),
        ("get_channels_last_input", CFUNCTYPE(c_void_p, c_void_p, c_int32)),
        ("new_channels_last_output", CFUNCTYPE(c_void_p, c_void_p, c_int32, c_int32, c_int32, POINTER(c_int64))),
    )


Run = CFUNCTYPE(c_int, c_void_p, POINTER(Call))


class Kernel(Structure):
    _fields_ = (
        ("abi_version", c_uint32),
        ("state", c_void_p),
        ("run", Run),
        ("strided_inputs", c_uint64),
        ("onednn_major", c_int32),
    )


new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, c_char_p, c_void_p)(("PyCapsule_New", ctypes.pythonapi))
get_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))
MODEL = parse("(float[3,n] x) => (float[n,3] y) { t = Transpose(x)  y = Neg(t) }").model
X = np.arange(15, dtype=np.float32).reshape(3, 5)


def run_capsule_kernel(function, version=1, name=b"opweld_kernel", x=X, extensions=(1, 99), model=MODEL):
    """The default `extensions` are invalid values, which the host must not read for version 1."""
    kernel = Kernel(version, None, Run(lambda _, call: function(call.contents)), *extensions)
    capsule = new_capsule(ctypes.addressof(kernel), name, None)
    runner = Runner(model, [opweld.Kernel("outside", ("Neg",), lambda _: native.from_capsule(capsule), priority=99)])
    assert runner.report.steps[-1].native
    return runner.run({"x": x})[0]


def allocate_output(call, dims, dtype=FLOAT32, index=0):
    return call.new_output(ctypes.addressof(call), index, dtype, len(dims), (c_int64 * len(dims))(*dims))


def view_float32(address, count):
    return np.frombuffer((ctypes.c_float * count).from_address(address or 0), np.float32)


def negate_input(call):
    x, handle = call.inputs[0], ctypes.addressof(call)
    y, scratch = allocate_output(call, x.dims[: x.rank]), call.scratch(handle, 4 * x.size)
    if not y or not scratch or scratch % 64:
        return 1

    def negate_range(_, begin, end):
        view_float32(scratch, x.size)[begin:end] = -view_float32(x.data, x.size)[begin:end]

    status = call.parallel_for(handle, x.size, 10**9, Body(negate_range), None)
    ctypes.memmove(y, scratch, 4 * x.size)
    return status


@pytest.mark.parametrize("x", [X, X[:, :0]])
def test_inputs_are_dense_and_host_provides_scratch_and_threads(x):
    np.testing.assert_array_equal(run_capsule_kernel(negate_input, x=x), -x.T, strict=True)


def test_version_2_has_strides_tasks_and_the_instruction_set():
    def negate_by_rows(call):
        x = call.inputs[0]
        observed.update(
            strides=call.strides[0][:2], data=x.data, isa=("baseline", "avx2", "avx512")[call.instruction_set]
        )
        y = view_float32(allocate_output(call, x.dims[:2]), x.size).reshape(5, 3)

        def negate_row(_, row, thread):
            y[row] = -view_float32(x.data, x.size)[row::5] if 0 <= thread < call.thread_count else 0

        return call.parallel_tasks(ctypes.addressof(call), 5, 10**9, Task(negate_row), None)

    observed = {}
    np.testing.assert_array_equal(run_capsule_kernel(negate_by_rows, version=2, extensions=(1, 0)), -X.T)
    assert observed == {"strides": [1, 5], "data": X.ctypes.data, "isa": native.instruction_set()}


def test_other_onednn_major_version_is_refused():
    with pytest.raises(opweld.PluginError, match="built for oneDNN 99"):
        run_capsule_kernel(negate_input, version=2)


def test_capsule_is_created_lazily_for_the_chosen_kernel():
    def make_kernels(priority):
        return [opweld.Kernel("outside", ("Neg",), lambda _: native.from_capsule(lambda: 1 / 0), priority=priority)]

    np.testing.assert_array_equal(Runner(MODEL, make_kernels(-5000)).run({"x": X})[0], -X.T)
    with pytest.raises(opweld.PluginError, match="failed to make its capsule: ZeroDivisionError"):
        Runner(MODEL, make_kernels(99))


def test_newer_abi_version_error_names_plugin():
    with pytest.raises(opweld.PluginError, match=r"plugin 'under-test'.*version 4 of.*has version 3.*--disable"):
        run_capsule_kernel(negate_input, version=4)


def test_wrong_capsule_name_is_refused():
    with pytest.raises(opweld.PluginError, match="not named opweld_kernel"):
        run_capsule_kernel(negate_input, name=b"other")


@pytest.mark.parametrize(
    ("outputs", "message"),
    [
        ([], "made no output 0"),
        ([((5, 3), FLOAT64)], "the dtype float64; expected float32"),
        ([((5, 3), 99)], "unknown dtype 99"),
        ([((15,),)], "expected rank 2"),
        ([((5, 4),)], "expected size 3 on axis 1"),
        ([((4, 3),)], "expected size 5 on axis 0"),
        ([((5, -3),)], "expected sizes of 0 or more"),
        ([((1,) * 13,)], "rank 13"),
        ([((5, 3), FLOAT32, 1)], "index 1; expected an index below 1"),
        ([((5, 3),), ((5, 3),)], "twice"),
    ],
)
def test_invalid_output_raises_plugin_error_even_if_kernel_continues(outputs, message):
    def ignore_failures(call):
        for output in outputs:
            allocate_output(call, *output)
        return 0

    with pytest.raises(opweld.PluginError, match=f"plugin 'under-test'.*{message}.*--disable"):
        run_capsule_kernel(ignore_failures)


def test_failure_status_maps_to_error_type():
    with pytest.raises(opweld.RunError, match=r"kernel outside, plugin under-test.*no such token"):
        run_capsule_kernel(lambda call: call.fail(ctypes.addressof(call), b"no such token"))
    with pytest.raises(opweld.RunError, match="memory"):
        run_capsule_kernel(lambda call: int(not call.scratch(ctypes.addressof(call), 2**60)))
    with pytest.raises(opweld.PluginError, match="failed without a message"):
        run_capsule_kernel(lambda call: 1)


def run_version_3(function):
    """Calls `function(call, handle)`, and returns zeros as the kernel's output."""

    def run_kernel(call):
        view_float32(allocate_output(call, (5, 3)), 15)[:] = 0
        return function(call, ctypes.addressof(call))

    return run_capsule_kernel(run_kernel, version=3, extensions=(0, 0))


@pytest.mark.parametrize("shape", [(1, 70, 45), (37, 600, 131), (5, 0, 3), (0, 4, 3), (5, 4, 0), (9, 4, 1)], ids=str)
@pytest.mark.parametrize("packs_per_request", [False, True])
@pytest.mark.parametrize("uses_tasks", [False, True])
def test_gemm_with_post_ops_matches_numpy(shape, packs_per_request, uses_tasks):
    row_count, k, column_count = shape
    shapes = (row_count, k + 3), (column_count, k), column_count, (row_count, column_count), column_count, row_count
    rng = np.random.default_rng(0)
    a, transposed, bias, addend, column_scales, row_offsets = (rng.standard_normal(item, np.float32) for item in shapes)
    c = np.full((row_count, column_count + 2), 7, np.float32)
    capsule = native.pack_matrix(transposed.T, bias)

    def run_gemm(call, handle):
        def multiply_rows(first, count):
            post_ops = (PostOp * 5)(
                PostOp(b"add", 0, 0, addend[first:].ctypes.data, column_count, 1),
                PostOp(b"clip", -9, 20),
                PostOp(b"mul", 0, 0, column_scales.ctypes.data, 0, 1),
                PostOp(b"add", 0, 0, row_offsets[first:].ctypes.data, 1, 0),
                PostOp(b"leaky_relu", 0.25),
            )
            args = GemmArgs(count, a[first:].ctypes.data, k + 3, c[first:].ctypes.data, column_count + 2, post_ops, 5)
            return call.multiply(handle, matrix, args)

        matrix = (
            call.pack_matrix(handle, k, column_count, transposed.ctypes.data, 1, k, bias.ctypes.data)
            if packs_per_request
            else get_pointer(capsule, b"opweld_packed_matrix")
        )
        if not uses_tasks:
            return multiply_rows(0, row_count)
        task = Task(lambda _, index, _thread: multiply_rows(8 * index, min(8, row_count - 8 * index)))
        return call.parallel_tasks(handle, (row_count + 7) // 8, 10**9, task, None)

    run_version_3(run_gemm)
    expected = np.clip(a[:, :k].astype(float) @ transposed.T + bias + addend, -9, 20)
    expected = expected * column_scales + row_offsets[:, None]
    np.testing.assert_allclose(c[:, :column_count], np.maximum(expected, expected / 4), atol=3e-4)
    assert (c[:, column_count:] == 7).all()


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"rows": -1}, "rows -1; expected 0 or more"),
        ({"c_stride": 4}, "c_stride 4; expected at least the matrix's 5 columns"),
        ({"a": None}, "a null a"),
        ({"post_ops": None}, "null post_ops and post_op_count 1"),
        ({"post_ops": (PostOp * 1)(PostOp(b"rleu"))}, "unknown post-op 'rleu'"),
        ({"post_ops": (PostOp * 1)(PostOp(b"add"))}, "null operand for the post-op 'add'"),
        ({"post_ops": (PostOp * 1)(PostOp(b"add", 0, 0, X.ctypes.data, 0, 2))}, "column_stride 2.*expected 0 or 1"),
    ],
)
def test_invalid_gemm_in_parallel_task_raises_plugin_error(fields, message):
    def run_gemm(call, handle):
        matrix = call.pack_matrix(handle, 3, 5, X.ctypes.data, 5, 1, None)
        args = GemmArgs(1, X.ctypes.data, 3, call.scratch(handle, 20), 5, (PostOp * 1)(PostOp(b"relu")), 1)
        for name, value in fields.items():
            setattr(args, name, value)
        statuses.append(
            call.parallel_tasks(handle, 4, 10**9, Task(lambda *_: call.multiply(handle, matrix, args)), None)
        )
        return 0

    statuses = []
    with pytest.raises(opweld.PluginError, match=message):
        run_version_3(run_gemm)
    assert statuses == [1]


def test_invalid_packing_and_input_index_are_rejected():
    with pytest.raises(ValueError, match=r"weights must be a float32 matrix; got float64\[3, 5\]"):
        native.pack_matrix(X.astype(float))
    with pytest.raises(ValueError, match=r"bias must be float32\[5\]; got float32\[3\]"):
        native.pack_matrix(X, X[:, 0])
    with pytest.raises(opweld.PluginError, match="null weights"):
        run_version_3(lambda call, handle: int(not call.pack_matrix(handle, 3, 5, None, 5, 1, None)))
    with pytest.raises(opweld.PluginError, match="get_channels_last_input with index 1"):
        run_version_3(lambda call, handle: int(not call.get_channels_last_input(handle, 1)))


@pytest.mark.parametrize("is_channels_last", [False, True])
def test_channels_last_input_is_copied_only_from_another_layout(is_channels_last):
    def negate_pixels(call):
        handle, tensor = ctypes.addressof(call), call.inputs[0]
        addresses.append(call.get_channels_last_input(handle, 0))
        output = call.new_channels_last_output(handle, 0, FLOAT32, tensor.rank, tensor.dims)
        view_float32(output, tensor.size)[:] = -view_float32(addresses[0], tensor.size)
        return 0

    addresses = []
    x = np.arange(120, dtype=np.float32).reshape(2, 4, 5, 3).transpose(0, 3, 1, 2)
    x = x if is_channels_last else x.copy()
    model = parse("(float[2,3,4,5] x) => (float[] y) { y = Neg(x) }").model
    y = run_capsule_kernel(negate_pixels, version=3, x=x, extensions=(1, 0), model=model)
    np.testing.assert_array_equal(y, -x)
    assert (addresses == [x.ctypes.data]) == is_channels_last


@pytest.mark.parametrize("attrs", ["size=3, alpha=0.5", "size=5, alpha=2.0, beta=0.4, bias=2.0", "size=11"])
def test_lrn_matches_onnxruntime(attrs):
    graph = f"(float[n,7,h,w] x) => (float[] y) {{ y = LRN<{attrs}>(x) }}"
    sizes = [{"n": 2, "h": 3, "w": 5}, {"n": 3, "h": 61, "w": 67}]
    assert_fuses(graph, ["LRN"], ["local_response_norm"], oracle=run_onnxruntime, sizes=sizes, near_misses=False)


def test_lrn_with_an_even_window_from_several_threads():
    x = np.random.default_rng(0).standard_normal((2, 5, 301), np.float32)
    sums = np.stack([np.square(x[:, max(0, c - 1) : c + 3]).sum(1) for c in range(5)], 1)
    runner = Runner(parse("(float[n,5,w] x) => (float[] y) { y = LRN<size=4, alpha=1.0>(x) }").model)
    with ThreadPoolExecutor(4) as pool:
        for (y,) in pool.map(runner.run, [{"x": x}] * 16):
            np.testing.assert_allclose(y, x / (1 + sums / 4) ** 0.75, rtol=1e-5)
