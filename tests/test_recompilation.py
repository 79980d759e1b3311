"""Requests that break the first program's assumptions: shared weights, logging, and files that have gone."""

import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from oracle import run_onnxruntime

import opweld
from opweld_native import _native

CONCAT = """(float[length, 160] x, float[length, 160] memory) => (y, row) {
    joined = Concat<axis=0>(x, memory)  hidden = MatMul(joined, W)  scaled = Mul(V, V)  y = MatMul(hidden, scaled)
    index = ArgMax<axis=1>(y)  row = Gather(W, index) }"""
MERGED = """(float[batch, 3, 4] x, float[batch, past, 4] cache, bool[1] use_cache) => (y) {
    y = If(use_cache) <
        then_branch = with_cache () => (a) { s = Shape(cache)  t = Gather(s, order)  a = Reshape(cache, t) },
        else_branch = first_step () => (b) { b = Neg(x) }> }"""


def generate_floats(*shape):
    return np.random.default_rng(shape).normal(0, 0.1, shape).astype(np.float32)


UNEQUAL_FEEDS = {"x": generate_floats(2, 160), "memory": generate_floats(5, 160)}


def make_model(text=CONCAT):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 20]> g {text}')
    constants = {"W": generate_floats(160, 144), "V": generate_floats(144, 130)}
    for name, array in (constants if text == CONCAT else {"order": np.array([0, 2, 1])}).items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


def save_model(directory, external):
    directory.mkdir(exist_ok=True)
    onnx.save(make_model(), directory / "model.onnx", save_as_external_data=external, location="weights")
    return directory / "model.onnx"


def assert_matches_oracle(session, feeds=UNEQUAL_FEEDS, text=CONCAT):
    for actual, expected in zip(session.run(None, feeds), run_onnxruntime(make_model(text), feeds), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-6, strict=True)


@pytest.mark.parametrize("from_bytes", [False, True])
def test_a_recompile_is_logged_once_and_copies_no_weights(tmp_path, monkeypatch, caplog, from_bytes):
    path = save_model(tmp_path, external=False)
    session = opweld.InferenceSession(path.read_bytes() if from_bytes else path)
    copied_sizes, build_kernel, build_constant = [], _native.Kernel, _native.Constant

    def record_kernel(family, attrs, *arguments):
        copied_sizes.extend(attr.size for attr in attrs.values() if isinstance(attr, np.ndarray))
        return build_kernel(family, attrs, *arguments)

    def record_constant(array, threads):
        if array.shape != (144, 130):  # the operand of the folded Mul is copied temporarily
            copied_sizes.append(array.size)
        return build_constant(array, threads)

    monkeypatch.setattr(_native, "Kernel", record_kernel)
    monkeypatch.setattr(_native, "Constant", record_constant)
    for _ in range(2):
        assert_matches_oracle(session)
    assert max(copied_sizes, default=0) < 100
    (record,) = caplog.records
    assert "recompiling" in record.message and "same name" in record.message


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("replaced", [False, True])
def test_a_session_recompiles_and_pickles_without_its_files(tmp_path, external, replaced):
    session = opweld.InferenceSession(save_model(tmp_path / "model", external))
    names = os.listdir(tmp_path / "model")
    shutil.rmtree(tmp_path / "model")
    if replaced:
        (tmp_path / "model").mkdir()
        for name in names:
            (tmp_path / "model" / name).write_bytes(bytes(200_000))
    assert_matches_oracle(pickle.loads(pickle.dumps(session)))
    assert_matches_oracle(session)


@pytest.mark.parametrize("deleted", [False, True])
@pytest.mark.parametrize("truncated", [False, True])
def test_weights_modified_in_place_are_never_used(tmp_path, deleted, truncated):
    path = save_model(tmp_path, external=True)
    os.utime(tmp_path / "weights", (0, 0))
    session = opweld.InferenceSession(path)
    with (tmp_path / "weights").open("wb" if truncated else "r+b") as file:
        file.seek(100_001)
        file.write(b"new")
    if deleted:
        (tmp_path / "weights").unlink()
    for operation in lambda: session.run(None, UNEQUAL_FEEDS), lambda: pickle.dumps(session):
        with pytest.raises(opweld.ModelError, match="weights has changed in place"):
            operation()


def test_a_session_holds_no_file_descriptor(tmp_path):
    session = opweld.InferenceSession(save_model(tmp_path, external=True))
    assert_matches_oracle(session)
    assert not [link for link in Path("/proc/self/fd").iterdir() if link.resolve().is_relative_to(tmp_path)]


@pytest.mark.parametrize(
    ("batch_size", "cache_shape", "use_cache", "recompile_count"),
    [
        (2, (2, 0, 4), False, 0),
        (2, (1, 1, 4), False, 0),
        (2, (0, 0, 4), False, 0),
        (2, (2, 5, 4), True, 0),
        (2, (1, 5, 4), True, 0),
        (0, (0, 0, 4), True, 1),
    ],
)
def test_only_the_selected_branch_causes_a_recompile(batch_size, cache_shape, use_cache, recompile_count, caplog):
    feeds = {"x": generate_floats(batch_size, 3, 4), "cache": generate_floats(*cache_shape)}
    session = opweld.InferenceSession(make_model(MERGED))
    assert_matches_oracle(session, feeds | {"use_cache": np.array([use_cache])}, MERGED)
    assert len(caplog.records) == recompile_count
