"""`hf://` addresses, against a mock of the hub's download."""

import pickle

import huggingface_hub
import numpy as np
import onnx
import pytest

import opweld

MODEL = '<ir_version: 10, opset_import: ["": 18]> g (float[2] x) => (y) { h = Add(x, a) y = Mul(h, b) }'


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Records the requests. A branch resolves to the next commit in `heads`; commit n multiplies by n."""

    class FakeHub:
        def __init__(self):
            self.requests, self.heads = [], []

        def download_file(self, repo, file, repo_type, revision):
            self.requests.append((repo_type, repo, revision or "main", file))
            commit = revision if revision in ("1", "2") else self.heads.pop(0) if self.heads else "1"
            return tmp_path / commit / file

    for commit in 1, 2:
        model = onnx.parser.parse_model(MODEL)
        model.graph.initializer.extend(
            map(onnx.numpy_helper.from_array, np.float32([[1, 1], [commit] * 2]), "ab", strict=True)
        )
        (directory := tmp_path / str(commit) / "onnx").mkdir(parents=True)
        onnx.save(model, directory / "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", (fake_hub := FakeHub()).download_file)
    return fake_hub


def run_model(address):
    return opweld.InferenceSession(address).run(None, {"x": [1, 2]})[0].tolist()


@pytest.mark.parametrize(
    ("address", "repository"),
    [
        ("hf://me/net", ("model", "me/net", "main")),
        ("hf://models/me/net", ("model", "me/net", "main")),
        ("hf://me/net@v1.0", ("model", "me/net", "v1.0")),
        ("hf://models/me/net@refs/pr/3", ("model", "me/net", "refs/pr/3")),
        ("hf://spaces/me/net@a%2Fb", ("space", "me/net", "a/b")),
    ],
)
def test_each_file_is_requested_once(hub, address, repository):
    assert run_model(f"{address}/onnx/m.onnx") == [2, 3]
    assert hub.requests == [(*repository, "onnx/m.onnx"), (*repository, "onnx/m.data")]


@pytest.mark.parametrize("shared", [["m.onnx"], ["m.data"], ["m.onnx", "m.data"]])
def test_files_in_the_shared_blob_store(hub, tmp_path, shared):
    """A snapshot links to its repository's blobs, and those of Xet files link on to a store for the whole cache."""
    (blobs := tmp_path / "models--me--net/blobs").mkdir(parents=True)
    for index, name in enumerate(["m.onnx", "m.data"]):
        link = tmp_path / "1/onnx" / name
        link.symlink_to(blob := link.rename(blobs / f"etag{index}"))
        if name in shared:
            (directory := tmp_path / f"blobs/0{index}").mkdir(parents=True)
            blob.symlink_to(blob.rename(directory / "hash"))
    for model in "hf://me/net/onnx/m.onnx", tmp_path / "1/onnx/m.onnx":
        session = pickle.loads(pickle.dumps(opweld.InferenceSession(model)))
        assert session.run(None, {"x": [1, 2]})[0].tolist() == [2, 3]


def test_the_data_comes_from_the_models_own_commit(hub):
    hub.heads = ["1", "2"]
    assert run_model("hf://me/net/onnx/m.onnx") == [2, 3]


@pytest.mark.parametrize("address", ["hf://", "hf://me", "hf://me/net", "hf://models/me/net@main"])
def test_address_without_a_file_is_rejected(hub, address):
    with pytest.raises(opweld.ModelError, match="OWNER/REPO/FILE"):
        run_model(address)
