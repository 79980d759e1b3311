"""The reshape kernel, and the passes that merge reshapes."""

import functools

import numpy as np
import pytest
from oracle import run_onnxruntime

import opweld
import opweld_native as native
from opweld import SessionOptions, testing

ONEDNN = {"options": SessionOptions(pass_set="onednn"), "oracle": run_onnxruntime}
assert_fuses = functools.partial(testing.assert_fuses, **ONEDNN)

NODES = {
    "Reshape(t, target)": lambda x: x.reshape(len(x), 4, -1),
    "Squeeze(t, two)": lambda x: x.squeeze(2),
    "Unsqueeze(t, two)": lambda x: x[:, :, None],
    "Flatten<axis=2>(t)": lambda x: x.reshape(-1, 5),
}
CONSTANTS = "<int64[3] target = {0,4,-1}, int64[1] two = {2}>"


@pytest.mark.parametrize("node", NODES)
@pytest.mark.parametrize("dtype", ["float", "bfloat16", "float16", "int32", "uint8"])
@pytest.mark.parametrize("perm", [[0, 1, 2, 3], [0, 3, 2, 1]])
@pytest.mark.onednn
def test_dense_and_strided_inputs_of_each_type(node, dtype, perm):
    shape = ",".join(["B", "12", "1", "5"][axis] for axis in perm)
    text = f"({dtype}[{shape}] x) => ({dtype}[] y) {CONSTANTS} {{ t = Transpose<perm={perm}>(x) y = {node} }}"
    testing.assert_fuses(
        text,
        {node.split("(")[0].split("<")[0]: 1},
        ["onednn_reshape"],
        plugins=["squeeze-reshape"],
        options=SessionOptions(disabled_passes=["merge_reshapes"]),
        oracle=lambda _, feeds: [NODES[node](feeds["x"].transpose(perm))],
        tolerance=0,
        near_misses=False,
    )


@pytest.mark.parametrize("node", NODES)
@pytest.mark.parametrize("layout", ["acdb", "aBcd8b", "aBcd16b"])
@pytest.mark.onednn
def test_blocked_inputs(node, layout):
    reorder = opweld.Kernel("reorder", ("Abs",), lambda node: native.reorder(node.input(0), layout), priority=50)
    testing.assert_fuses(
        f"(float[B,12,1,5] x) => (float[] y) {CONSTANTS} {{ t = Abs(x) y = {node} }}",
        {"Abs": 1},
        ["reorder", "onednn_reshape"],
        plugins=["squeeze-reshape", reorder],
        values={"x": lambda rng, shape: rng.random(shape)},
        oracle=lambda _, feeds: [NODES[node](feeds["x"])],
        tolerance=0,
        near_misses=False,
    )


@pytest.mark.parametrize(
    ("shape", "nodes", "expected_steps"),
    [
        ("B,12,1,5", "a = Squeeze(x, two) b = Flatten(a) y = Reshape(b, target)", ["Reshape"]),
        ("B,12,5", "a = Unsqueeze(x, two) b = Squeeze(a, two) y = Abs(b)", ["Abs"]),
        ("B,12,1,5", "a = Transpose<perm=[0,2,1,3]>(x) y = Flatten(a)", ["Reshape"]),
        ("B,12,5", "a = Unsqueeze(x, two) b = Transpose<perm=[0,3,2,1]>(a) y = Squeeze(b, two)", ["Transpose"]),
    ],
)
def test_chains(shape, nodes, expected_steps):
    assert_fuses(f"(float[{shape}] x) => (float[] y) {CONSTANTS} {{ {nodes} }}", expected_steps)


@pytest.mark.parametrize("shape", ["N,12,1,1", "N,2,3,2"])
@pytest.mark.onednn
def test_flatten_folds_into_fc(shape):
    text = f"(float[{shape}] x, float[5,12] W) => (float[] y) {{ f = Flatten(x) y = Gemm<transB=1>(f, W) }}"
    assert_fuses(text, ["FC"], ["onednn_fc"])


@pytest.mark.onednn
def test_reshapes_around_fc_are_removed():
    text = """(float[B,T,12] x, float[12,5] W) => (float[] y) <int64[2] flat = {-1,12}, int64[1] five = {5}> {
        f = Reshape(x, flat) g = Gemm(f, W) rows = Shape<end=2>(x) s = Concat<axis=0>(rows, five) y = Reshape(g, s) }"""
    assert_fuses(text, ["FC"], ["onednn_fc"])


def test_dynamic_target_is_declined():
    text = "(float[B,12,5] x, int64[2] s) => (float[] y) { a = Flatten(x) y = Reshape(a, s) }"
    testing.assert_declines(text, "no constant target", "merge_reshapes", values={"s": np.array([-1, 4])}, **ONEDNN)
