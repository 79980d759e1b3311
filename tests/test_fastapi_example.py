"""The FastAPI server of docs/serving.md, as it stands there."""

import re
import runpy
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
from fastapi.testclient import TestClient

from opweld.testing import parse


def test_concurrent_requests_get_their_own_outputs(tmp_path, monkeypatch):
    model = parse("(float[n,300] x, float[300,1000] W) => (float[] y) { y = MatMul(x, W) }").model
    onnx.save(model, tmp_path / "model.onnx")
    weights = onnx.numpy_helper.to_array(model.graph.initializer[0]).astype(float)
    page = (Path(__file__).parents[1] / "docs/serving.md").read_text()
    (tmp_path / "api.py").write_text(re.search(r"```python\n(# api.py\n.*?)```", page, re.DOTALL)[1])
    monkeypatch.setenv("MODEL", str(tmp_path / "model.onnx"))

    with TestClient(runpy.run_path(str(tmp_path / "api.py"))["app"]) as client, ThreadPoolExecutor(8) as executor:

        def check_request(seed):
            x = np.random.default_rng(seed).standard_normal((1 + seed % 5, 300), np.float32)
            actual = client.post("/predict", json={"x": x.tolist()}).json()["y"]
            assert (abs(actual - x @ weights) <= 5e-5 * (abs(x) @ abs(weights))).all()

        list(executor.map(check_request, range(40)))
        response = client.post("/predict", json={"x": [[1, 2]]})
    assert response.status_code == 400
    assert "'x'" in response.json()["detail"]
