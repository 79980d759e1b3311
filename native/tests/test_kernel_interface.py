"""Compiles kernels against the released headers and the current one, and the example of docs/native-kernels.md."""

import ctypes
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest
from oracle import run_onnxruntime

import opweld
import opweld_native as native
from opweld.testing import Runner, assert_fuses, parse

HEADERS = Path(__file__).with_name("released_headers")
PAGE = Path(__file__).parents[2] / "docs/native-kernels.md"


@pytest.mark.no_rerun
@pytest.mark.parametrize("version", [1, 2, 3])
def test_kernel_built_against_header_version_runs(version, tmp_path):
    include_directory = native.get_include() if version == 3 else HEADERS / f"v{version}"
    library = tmp_path / "negate.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-I", include_directory, HEADERS / "negate.c", "-o", library], check=True)
    abi_version = ctypes.c_uint32.in_dll(ctypes.CDLL(library), "exported_kernel")
    assert abi_version.value == version
    prototype = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)
    capsule = prototype(("PyCapsule_New", ctypes.pythonapi))(ctypes.addressof(abi_version), b"opweld_kernel", None)
    model = parse("(float[3,n] x) => (float[n,3] y) { t = Transpose(x)  y = Neg(t) }").model
    runner = Runner(model, [opweld.Kernel("outside", ("Neg",), lambda _: native.from_capsule(capsule), priority=99)])
    x = np.arange(15, dtype=np.float32).reshape(3, 5)
    np.testing.assert_array_equal(runner.run({"x": x})[0], -x.T)
    with pytest.raises(opweld.RunError, match="x must not be empty"):
        runner.run({"x": x[:, :0]})


@pytest.mark.install
def test_documented_gemm_kernel_matches_onnxruntime(tmp_path, monkeypatch):
    section = PAGE.read_text(encoding="utf-8").partition("\n## The packed GEMM")[2]
    cpp_source, python_source = re.findall(r"(?ms)^```\w+\n(.*?)^```", section)
    (tmp_path / "kernel.cpp").write_text(cpp_source)
    includes = subprocess.check_output([sys.executable, "-m", "pybind11", "--includes"], text=True).split()
    flags = ["-std=c++17", "-shared", "-fPIC", "-fvisibility=hidden", *includes, "-I", native.get_include()]
    library = tmp_path / f"_pointwise{sysconfig.get_config_var('EXT_SUFFIX')}"
    subprocess.run(["c++", *flags, tmp_path / "kernel.cpp", "-o", library], check=True)
    monkeypatch.syspath_prepend(tmp_path)
    namespace = {}
    exec(python_source, namespace)

    rule = opweld.rule(lambda op, x, w, b: op.Relu(op.Conv(x, w, b)))(lambda op, x, w, b: op.PointwiseRelu(x, w, b))
    plugins = [
        opweld.Operator("PointwiseRelu", lambda op, node: op.Relu(op.Conv(*node.inputs)), inputs=["x", "w", "b"]),
        opweld.Pass("pointwise_relu", [rule]),
        opweld.Kernel("pointwise", ("PointwiseRelu",), lambda node: namespace["make_pointwise_recipe"](*node.inputs)),
    ]
    graph = """(float[n,5,h,w] x, float[19,5,1,1] W, float[19] B, float[6,19,1,1] V, float[6] C) => (float[] y)
        { a = Conv(x, W, B)  b = Relu(a)  c = Conv(b, V, C)  y = Relu(c) }"""
    sizes = [{"n": 2, "h": 3, "w": 7}, {"n": 1, "h": 1, "w": 1}, {"n": 3, "h": 61, "w": 67}]
    assert_fuses(
        graph,
        ["PointwiseRelu"] * 2,
        ["pointwise"],
        plugins=plugins,
        oracle=run_onnxruntime,
        sizes=sizes,
        near_misses=False,
    )
