"""MiniLM from the hub, against ONNX Runtime."""

import logging
from collections import Counter

import numpy as np
import oracle
import pytest
from huggingface_hub import hf_hub_download

import opweld
from opweld.plugins.discovery import list_entry_points

pytestmark = pytest.mark.hub

REPOSITORY, FILE, LAYERS = "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx", 6


@pytest.fixture(scope="module")
def example():
    mask = (np.arange(23) < np.array([[23], [4], [11]])).astype(np.int64)
    ids = np.random.default_rng(0).integers(1000, 25000, mask.shape) * mask
    feeds = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(mask)}
    return feeds, oracle.run_onnxruntime(hf_hub_download(REPOSITORY, FILE), feeds)[0]


def run_model(example, **options):
    session = opweld.InferenceSession(f"hf://{REPOSITORY}/{FILE}", opweld.SessionOptions(**options))
    return session.run(None, example[0])[0], session.explain()


@pytest.mark.parametrize("pass_set", ["default", pytest.param("onednn", marks=pytest.mark.onednn), "none"])
def test_output_matches_oracle_with_native_steps(example, pass_set, caplog):
    caplog.set_level(logging.DEBUG, "opweld")
    y, report = run_model(example, pass_set=pass_set)
    np.testing.assert_allclose(y, example[1], atol=5e-5)
    assert all(step.native for step in report.steps)
    ops, kernels = Counter(step.op for step in report.steps), Counter(step.kernel for step in report.steps)
    if pass_set == "onednn":
        assert (kernels["onednn_fc"], ops["FusedMatMul"], ops["Transpose"]) == (6 * LAYERS, 2 * LAYERS, 0)
    if pass_set == "default":
        assert (ops["FusedAttention"], ops["Softmax"]) == (LAYERS, 0)


@pytest.mark.parametrize(("precision", "min_cosine"), [("bf16", 0.999), ("int8", 0.99)])
def test_lower_precision_preserves_embeddings(example, precision, min_cosine):
    mask = example[0]["attention_mask"][..., None]
    actual, expected = ((y * mask).sum(1) for y in (run_model(example, precision=precision)[0], example[1]))
    assert (
        (actual * expected).sum(1) / np.linalg.norm(actual, axis=1) / np.linalg.norm(expected, axis=1)
    ).min() > min_cosine


@pytest.mark.no_rerun
@pytest.mark.parametrize("plugin", sorted({*list_entry_points("opweld.plugins")} - {"reference", "standard-ops"}))
def test_each_fusion_plugin_can_be_disabled(example, plugin):
    y, report = run_model(example, disabled_passes=[plugin])
    np.testing.assert_allclose(y, example[1], atol=5e-5)
    assert all(step.native for step in report.steps)
