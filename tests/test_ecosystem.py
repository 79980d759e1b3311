"""opweld under real libraries and servers: `tox -e ecosystem`."""

# ruff: noqa: PLC0415 (only that environment has these packages)

import http.client
import json
import os
import re
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest

import opweld

sys.path.append(str(Path(__file__).parents[1] / "benchmarks"))
import libraries

pytestmark = pytest.mark.ecosystem

ROOT = Path(__file__).parents[1]
TABLE_ROWS, WIDTH = 100_000, 256
# Without these, Ray probes the network for its own address, and queries cloud metadata services.
RAY_OFFLINE_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_ADDRESS": "local",
}
RAY_CLUSTER_FILE = "ray_bootstrap_config.yaml", "provider: {type: local}"


@pytest.mark.hub
@pytest.mark.parametrize("name", libraries.CASES)
def test_routed_library_matches_onnxruntime(name):
    case = libraries.CASES[name]
    try:
        expected = case.create(libraries.TEST_SENTENCES)()
    except libraries.NoVoiceError as error:
        pytest.skip(str(error))
    with opweld.replace_onnxruntime(case.options) as route:
        actual = case.create(libraries.TEST_SENTENCES)()
    assert {decision.engine for decision in route.decisions} == {"opweld"}, route
    assert len(expected) and case.matches(actual, expected)


FASTEMBED_WITH_WORKERS = """
import libraries

if __name__ == "__main__":
    print(len([*libraries.load_fastembed_model().embed(libraries.sample_sentences(64), batch_size=8, parallel=2)]))
"""


@pytest.mark.hub
def test_try_command_counts_requests_of_fastembed_workers(tmp_path):
    (tmp_path / "app.py").write_text(FASTEMBED_WITH_WORKERS)
    command = [sys.executable, "-m", "opweld", "try", "--", sys.executable, tmp_path / "app.py"]
    environment = os.environ | {"PYTHONPATH": str(ROOT / "benchmarks")}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert result.stdout == "64\n"
    assert re.search(r"MiniLM-L6-v2/onnx/model.onnx +8 .* [0-9.]+x +[0-9.]+e-0[4-9]\n", result.stderr), result.stderr


def test_rapidocr_reads_the_same_text():
    lines = ["Invoice 20417 of 3 March", "Twelve boxes of copper wire", "Total due: 1,284.50"]
    image = libraries.render_text(lines)
    expected = libraries.create_ocr()(image)
    with opweld.replace_onnxruntime() as route:
        assert libraries.create_ocr()(image) == expected
    assert route.sessions == 3
    assert [line.replace(" ", "") for line in expected] == [line.replace(" ", "") for line in lines]


@pytest.fixture
def expected_outputs(tmp_path):
    """Saves a Gather from a 100 MB table followed by a MatMul. Returns the expected output for each row."""
    rng = np.random.default_rng(0)
    rows, weights = rng.random((TABLE_ROWS, WIDTH), np.float32), rng.random((WIDTH, 3), np.float32)
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 18]>
        g (int64[n] id) => (float[n, 3] y) { found = Gather(rows, id)  y = MatMul(found, weights) }""")
    model.graph.initializer.extend(map(onnx.numpy_helper.from_array, (rows, weights), ("rows", "weights"), strict=True))
    onnx.save(model, tmp_path / "model.onnx")
    return rows @ weights


def write_recipe(name, directory):
    code = re.search(rf"```python\n(# {name}\n.*?)```", (ROOT / "docs/serving.md").read_text(), re.DOTALL)[1]
    (directory / name).write_text(code)


def read_memory_megabytes(pid, field):
    return int(Path(f"/proc/{pid}/smaps_rollup").read_text().split(f"{field}:")[1].split()[0]) / 1024


def test_web_workers_share_the_weights(expected_outputs, tmp_path):
    write_recipe("serve.py", tmp_path)

    def send_request(request):
        connection = http.client.HTTPConnection(*listener.getsockname(), timeout=60)
        connection.request("POST", "/", json.dumps(request))
        response = connection.getresponse()
        return response.status, json.load(response)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, "-m", "gunicorn", "--preload", "--workers", "3", "serve:app"]
        server = subprocess.Popen(
            [*command, "--bind", f"fd://{listener.fileno()}"],
            cwd=tmp_path,
            env=os.environ | {"MODEL": "model.onnx", "HOME": str(tmp_path)},
            pass_fds=[listener.fileno()],
        )
        try:
            batches = np.arange(TABLE_ROWS).reshape(200, -1)
            with ThreadPoolExecutor(6) as pool:
                outputs = [
                    response["y"] for _, response in pool.map(send_request, ({"id": ids.tolist()} for ids in batches))
                ]
            np.testing.assert_allclose(np.concatenate(outputs), expected_outputs, rtol=1e-5)
            assert send_request({"id": [TABLE_ROWS]})[0] == send_request({"ids": [1]})[0] == send_request([1])[0] == 400
            workers = Path(f"/proc/{server.pid}/task/{server.pid}/children").read_text().split()
            assert len(workers) == 3
            assert all(
                read_memory_megabytes(pid, "Private_Dirty") < 30 and read_memory_megabytes(pid, "Rss") > 100
                for pid in workers
            )
        finally:
            server.terminate()
            server.wait()


def test_ray_data_scores_every_row(expected_outputs, tmp_path):
    import pyarrow.parquet

    write_recipe("batch.py", tmp_path)
    (tmp_path / RAY_CLUSTER_FILE[0]).write_text(RAY_CLUSTER_FILE[1])
    pyarrow.parquet.write_table(pyarrow.table({"id": np.arange(500)}), tmp_path / "inputs.parquet")
    paths = [str(tmp_path / name) for name in ("batch.py", "model.onnx", "inputs.parquet", "outputs")]
    environment = os.environ | RAY_OFFLINE_ENVIRONMENT | {"HOME": str(tmp_path)}
    subprocess.run([sys.executable, *paths], env=environment, check=True, timeout=240)
    scored = pyarrow.parquet.read_table(tmp_path / "outputs").sort_by("id")
    np.testing.assert_allclose(scored["y"].to_pylist(), expected_outputs[:500], rtol=1e-5)
