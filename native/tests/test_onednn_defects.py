"""Problems that a oneDNN release computes incorrectly take a workaround, on every CPU."""

import subprocess
from pathlib import Path

import numpy as np
import pytest
from oracle import run_onnxruntime
from resource_limits import run_python

import opweld
import opweld_native
from opweld.testing import parse

pytestmark = pytest.mark.onednn

# A C++ call with {} for the version, the versions that have its defect, and versions that do not.
DECISIONS = [
    ("has_matmul_defect({}, {{2, 2048, true, false}})", ["3.2.0"], ["3.2.1", "3.14.0"]),
    ("has_matmul_defect({}, {{2, 2047, true, false}})", [], ["3.2.0"]),
    ("has_matmul_defect({}, {{1, 4096, true, false}})", [], ["3.2.0"]),
    ("has_matmul_defect({}, {{2, 20000, false, true}})", ["3.4.0", "3.13.4", "3.14.0"], ["3.2.0", "3.13.5", "3.14.1"]),
    ("has_matmul_defect({}, {{6, 64, false, false}})", ["3.3.0", "3.13.5"], ["3.2.0", "3.14.0"]),
    ("has_convolution_defect({}, {{true, 1, 16, {{}}, {{16, 32, 4, 2}}, {{}}}})", ["3.2.0", "3.3.6"], ["3.4.0"]),
    ("has_convolution_defect({}, {{false, 1, 20, {{}}, {{}}, {{8, 4, 2, 2}}}})", ["3.3.2"], ["3.3.3"]),
    ("has_convolution_defect({}, {{false, 1, 8, {{}}, {{}}, {{9, 4, 2, 2}}}})", ["3.5.3"], ["3.6.0"]),
    ("has_convolution_defect({}, {{false, 1, 8, {{}}, {{}}, {{9, 9, 5, 1, 1, 2}}}})", ["3.6.1"], ["3.6.2"]),
    ("has_convolution_defect({}, {{false, 1, 8, {{}}, {{}}, {{9, 11, 1, 1, 1, 1}}}})", ["3.13.2"], ["3.13.3"]),
    ("has_convolution_defect({}, {{false, 1, 8, {{}}, {{}}, {{3, 1, 3, 2}}}})", ["3.13.3"], ["3.2.0", "3.13.4"]),
    ("has_convolution_defect({}, {{false, 8, 8, {{}}, {{}}, {{9, 7, 3}}}})", ["3.3.4"], ["3.2.0", "3.3.5"]),
    ("has_convolution_defect({}, {{false, 1, 8, {{}}, {{}}, {{9, 9, 3, 1, 1, 1}}}})", [], ["3.2.0"]),
    ("has_lbr_gru_defect({}, 5)", ["3.4.0", "3.8.2"], ["3.2.0", "3.9.0"]),
]
GRAM_MATRICES = [
    "(float[2,4096,24] x, float[2,4096,40] z) => (y) { t = Transpose<perm=[0,2,1]>(x) y = MatMul(t, z) }",
    "(float[3,1,2048,7] x, float[1,2,2048,5] z) => (y) { t = Transpose<perm=[0,1,3,2]>(x) y = MatMul(t, z) }",
    '(float[2,2500,24] x, float[2,2500,9] z) => (y) { y = Einsum<equation="bki,bkj->bij">(x, z) }',
]
CONVOLUTIONS = [
    ("Conv<strides=[1,1,2]>", "2,20,3,4,8", "7,20,1,3,2", 7),
    ("Conv<strides=[1,1,4]>", "1,8,1,1,1027", "32,8,1,1,4", 32),
    ("Conv<pads=[0,0,6,0,0,6]>", "1,32,2,3,40", "64,32,1,1,13", 64),
    ("Conv<strides=[1,2,2], pads=[0,63,63,0,63,63]>", "3,64,1,1,1", "1,64,1,125,1", 1),
    ("Conv<pads=[2,2,2,2,2,2], group=6>", "2,6,3,7,9", "6,1,5,5,5", 6),
    ("ConvTranspose<strides=[1,2,1], pads=[0,1,0,0,1,0]>", "1,16,1,16,5", "16,128,1,64,1", 128),
    ("ConvTranspose<strides=[2,2,2]>", "2,17,3,4,5", "17,9,2,2,2", 9),
    ("ConvTranspose<strides=[2,3,2], group=2, output_padding=[1,2,1]>", "2,6,3,4,5", "6,7,3,2,4", 14),
    ("ConvTranspose<strides=[2,2,2], dilations=[1,2,3], pads=[1,0,4,0,2,1], group=8>", "1,8,3,4,5", "8,1,3,2,3", 8),
]


def test_each_defect_applies_to_its_versions_only(tmp_path):
    expected = {
        call.format("{" + version.replace(".", ", ") + "}"): str(int(version in affected))
        for call, affected, unaffected in DECISIONS
        for version in affected + unaffected
    }
    statements = "".join(f'std::printf("%d ", {call});\n' for call in expected)
    source = f'#include <cstdio>\n#include "defects.h"\nusing namespace opweld::onednn;\nint main() {{ {statements} }}'
    include_directory, program = Path(__file__).parents[1] / "cpp" / "onednn", tmp_path / "decisions"
    command = ["c++", "-std=c++17", "-I", include_directory, "-o", program, "-x", "c++", "-"]
    subprocess.run(command, input=source, text=True, check=True)
    assert dict(zip(expected, subprocess.check_output(program, text=True).split(), strict=True)) == expected


def assert_matches_onnxruntime(text, pass_set, disabled_passes=()):
    case = parse(text)
    session = opweld.InferenceSession(case.model, opweld.SessionOptions(4, pass_set, disabled_passes=disabled_passes))
    (expected,) = run_onnxruntime(case.model, case.requests[0])
    np.testing.assert_allclose(session.run(None, case.requests[0])[0], expected, atol=2e-5 * abs(expected).max())


def run_matmuls():
    for text in GRAM_MATRICES:
        assert_matches_onnxruntime(text, "none")


def run_convolutions():
    for op, input_shape, weight_shape, filter_count in CONVOLUTIONS:
        for weights in ("W", "w"):  # constant, and fed with the request
            inputs = f"float[{input_shape}] x, float[{weight_shape}] {weights}, float[{filter_count}] B"
            # oneDNN takes a ConvTranspose only with a fused activation, and if opweld's own kernel is disabled.
            text = f"({inputs}) => (y) {{ c = {op}(x, {weights}, B) y = LeakyRelu<alpha=0.5>(c) }}"
            assert_matches_onnxruntime(text, "default", ["fused_transposed_convolution", "conv_transpose_subpixel"])


@pytest.mark.parametrize(
    ("function", "workaround", "defective"),
    [(run_matmuls, ",exec,cpu,gemm_api,", ",exec,cpu,matmul,"), (run_convolutions, ",backward_data,", ",br")],
)
def test_workarounds_run_and_match_onnxruntime(function, workaround, defective, monkeypatch):
    monkeypatch.setenv("ONEDNN_VERBOSE", "1")
    log = run_python("-c", f"import runpy; runpy.run_path({__file__!r})[{function.__name__!r}]()")
    if opweld_native.onednn_version() == (3, 2, 0):  # the bundled version, which has all these defects
        assert workaround in log
        assert defective not in log
