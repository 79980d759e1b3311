"""Kernels that Numba compiles. Each function and signature costs a compilation, so tests share them."""

import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from oracle import run_onnxruntime

import opweld
import opweld_native as native
from opweld.testing import Runner, assert_fuses, parse
from opweld_native._numba_kernels import DTYPES

pytestmark = pytest.mark.no_rerun

GATHER = "(float[n,7] x, int64[m] indices) => (float[] y) { y = Gather(x, indices) }"
NEGATION = "(float[n,7] x) => (float[] y) { y = Neg(x) }"
X = np.arange(35, dtype=np.float32).reshape(5, 7)


def make_runner(graph, function, *args, **keywords):
    model = parse(graph).model
    op = model.graph.node[-1].op_type
    kernel = opweld.Kernel("jit", (op,), lambda node: native.from_numba(node, function, *args, **keywords), priority=99)
    options = opweld.SessionOptions()
    options.intra_op_num_threads = 2
    return Runner(model, [kernel], options)


def gather_rows(begin, end, x, indices, y):
    for row in range(begin, end):
        if indices[row] < 0:
            raise ValueError("indices must not be negative; got", indices[row])
        for column in range(x.shape[1]):
            y[row, column] = x[indices[row], column]


@pytest.fixture(scope="module")
def gather():
    runner = make_runner(GATHER, gather_rows, work_per_element=1e6)
    assert (runner.report.steps[-1].kernel, runner.report.steps[-1].native) == ("jit", True)
    return lambda indices: runner.run({"x": X, "indices": np.array(indices, np.int64)})[0]


def test_documented_plugin_matches_onnxruntime(install_plugin):
    page = (Path(__file__).parents[2] / "docs/native-kernels.md").read_text(encoding="utf-8")
    install_plugin("lp-norm", re.search(r"(?ms)^```python\n(.*?)^```", page)[1])
    for p in (1, 2):
        graph = f"(float[n,m,7] x) => (float[] y) {{ y = LpNormalization<p={p}>(x) }}"
        settings = {"plugins": ["lp-norm"], "sizes": [{"n": 2, "m": 3}, {"n": 301, "m": 97}], "near_misses": False}
        assert_fuses(graph, ["LpNormalization"], ["lp_normalization"], oracle=run_onnxruntime, **settings)


def test_concurrent_callers_get_their_own_outputs_and_errors(gather):
    def run_request(seed):
        indices = np.random.default_rng(seed).integers(0, 5, seed)
        np.testing.assert_array_equal(gather(indices), X[indices], strict=True)
        with pytest.raises(opweld.RunError, match=rf"kernel jit.*ValueError.*must not be negative.* -{seed + 1}\)"):
            gather([-seed - 1] * 100)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(run_request, range(40)))


def test_index_out_of_bounds_raises_run_error(gather):
    with pytest.raises(opweld.RunError, match=r"IndexError.*out of bounds"):
        gather([0, 1, 10**12])


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_kernel_runs_after_fork(gather):
    indices = np.arange(100) % 5
    gather(indices)
    if (pid := os.fork()) == 0:
        status = 1
        try:
            with pytest.raises(opweld.RunError, match="negative"):
                gather([-1] * 100)
            status = int(not np.array_equal(gather(indices), X[indices]))
        finally:
            os._exit(status)
    assert os.waitpid(pid, 0)[1] == 0


def test_all_dtypes_ranks_and_argument_kinds():
    def sample_elements(_begin, _end, f32, f64, flag, i8, i16, i32, i64, u8, u16, u32, u64, y, scale, is_on, table):
        y[0], y[1], y[2], y[3] = f32[()], f64[-1], flag[1, 0], i8[1, 2, 0]
        y[4], y[5], y[6], y[7] = i16[1, 0, 3, 2], i32[1, 2, 3, 0, 1], i64[-1], u8[-1]
        y[8], y[9], y[10], y[11] = u16[-1], u32[-1], u64[-1], scale * is_on * table[1, 0]

    shapes = [(), (3,), (2, 3), (2, 3, 4), (2, 3, 4, 5), (2, 3, 4, 5, 6), *[(3,)] * 5]
    rng = np.random.default_rng(0)
    arrays = [np.array(rng.integers(-99, 99, shape)).astype(dtype) for dtype, shape in zip(DTYPES, shapes, strict=True)]
    inputs = [opweld.Value.of(array, f"input{index}") for index, array in enumerate(arrays)]
    arguments = [np.float32(1.5), True, np.arange(6).reshape(3, 2).T]
    graph = "(double[12] x) => (double[12] y) { y = Neg(x) }"
    (y,) = make_runner(graph, sample_elements, arguments, inputs=inputs, parallel_axes=0).run({"x": np.zeros(12)})
    expected = np.empty(12)
    sample_elements(0, 1, *arrays, expected, *arguments)
    np.testing.assert_array_equal(y, expected)


def test_omitted_input_is_none_and_ranges_cover_elements():
    def clip_elements(begin, end, x, low, high, y):
        for index in range(begin, end):
            y.flat[index] = min(x.flat[index] if low is None else max(x.flat[index], low[()]), high[()])

    graph = "(int32[n,7] x, int32 high) => (int32[] y) { y = Clip(x, , high) }"
    runner = make_runner(graph, clip_elements, parallel_axes=None, work_per_element=1e6)
    x = X.astype(np.int32)[::-1]
    (y,) = runner.run({"x": x, "high": np.array(9, np.int32)})
    np.testing.assert_array_equal(y, np.minimum(x, 9), strict=True)


def test_channels_last_with_shape_function_and_two_outputs():
    def split_width(begin, end, x, left, right):
        for image in range(begin, end):
            for row, column, channel in np.ndindex(left.shape[1:]):
                left[image, row, column, channel] = x[image, row, column, channel]
                right[image, row, column, channel] = x[image, row, left.shape[2] + column, channel]

    def get_shapes(x):
        if x.shape[2] % 2:
            raise ValueError("the width must be even")
        shape = (x.shape[0], x.shape[1], x.shape[2] // 2, 3)
        return shape, shape

    graph = "(float[n,3,h,w] x) => (float[] y, float[] z) { y, z = Split<axis=3>(x) }"
    runner = make_runner(graph, split_width, parallel_axes=1, shape_function=get_shapes, channels_last=True)
    assert runner.report.steps[-1].kernel == "jit"
    x = np.arange(240, dtype=np.float32).reshape(2, 3, 4, 10)
    np.testing.assert_array_equal(runner.run({"x": x}), np.split(x, 2, axis=3))
    with pytest.raises(opweld.RunError, match="the width must be even"):
        runner.run({"x": x[..., :9]})


@pytest.mark.parametrize(
    ("graph", "reason"),
    [
        (NEGATION.replace("float", "float16"), "to be float32, float64, an integer type or bool; got float16"),
        ("(float[n,7] x) => (int64[] y) { y = NonZero(x) }", "without a shape_function, each size of output 'y'"),
    ],
)
def test_unsupported_node_is_declined_without_compiling(graph, reason):
    assert reason in make_runner(graph, None).report.steps[-1].declined["jit"]


def write_input(_begin, _end, x, _y):
    x[0, 0] = 1


@pytest.mark.parametrize(
    ("function", "keywords", "message"),
    [
        (lambda _begin, _end, x, y: open(x), {}, r"cannot compile .*array\(float32, 2.*\n(.|\n)*'open'"),
        (write_input, {}, r"cannot compile write_input(.|\n)*setitem"),
        (lambda x, y: None, {}, "cannot compile .*4 argument types given, but function takes 2"),
        (lambda _begin, _end, x, y: 1, {}, "must write its outputs and return None"),
        (
            lambda _begin, _end, x, y: None,
            {"shape_function": lambda x: x.shape},
            r"one shape for each output, of ranks \[2\]",
        ),
        (print, {}, "expected a plain Python function"),
        (write_input, {"arguments": ["linear"]}, r"arguments\[0\] must be a number.*got str"),
        (write_input, {"jit_options": {"parallel": True}}, "must not set 'parallel'"),
        (write_input, {"work_per_element": 0}, "work_per_element must be positive and finite; got 0"),
    ],
)
def test_invalid_function_or_option_raises_plugin_error(function, keywords, message):
    with pytest.raises(opweld.PluginError, match=f"plugin 'under-test'.*{message}"):
        make_runner(NEGATION, function, **keywords)


def test_missing_numba_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "numba", None)
    monkeypatch.delitem(sys.modules, "opweld_native._numba_codegen", raising=False)
    monkeypatch.delattr(native, "_numba_codegen", raising=False)
    with pytest.raises(opweld.PluginError, match=r"requires Numba: pip install 'opweld-native\[numba\]'"):
        make_runner(GATHER, gather_rows)
