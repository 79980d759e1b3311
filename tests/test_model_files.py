"""Model files as they are found: changing while they load, with odd lengths, links and encodings."""

import os
import pickle
import subprocess
import sys

import numpy as np
import onnx
import pytest

import opweld

X = {"x": np.ones((1, 64), np.float32)}


def make_dense_model(value, name="W"):
    text = (
        f'<ir_version: 10, opset_import: ["": 20]> g (float[1,64] x) => (y) {{ hQ = MatMul(x, {name}) y = Relu(hQ) }}'
    )
    model = onnx.parser.parse_model(text)
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.full((64, 64), value, np.float32), name))
    return model


def compute_output(model):
    session = model if isinstance(model, opweld.InferenceSession) else opweld.InferenceSession(model)
    return session.run(None, X)[0][0, 0]


def install_load_hook(install_plugin, action):
    """Installs a plugin that does something in the middle of the first load."""
    source = f"""
        import os, shutil
        pending = [lambda: {action}]
        @hookimpl
        def opweld_passes(): return [Pass("meanwhile", lambda context: pending and pending.pop()(), "import")]
    """
    install_plugin("meanwhile", source)


@pytest.mark.parametrize("action", ["os.truncate(PATH, 0)", "shutil.copyfile(PATH + '.new', PATH)"])
@pytest.mark.parametrize("use", [opweld.InferenceSession, lambda path: opweld.optimize(path, f"{path}.out")])
def test_a_file_that_is_overwritten_while_it_loads_is_refused(install_plugin, tmp_path, action, use):
    path = tmp_path / "m.onnx"
    onnx.save(make_dense_model(1), path)
    os.utime(path, (0, 0))
    onnx.save(make_dense_model(2), f"{path}.new")
    install_load_hook(install_plugin, action.replace("PATH", repr(str(path))))
    with pytest.raises(opweld.ModelError, match="changed while it was being read"):
        use(path)
    assert not os.path.exists(f"{path}.out")


def test_a_file_that_is_replaced_while_it_loads_stays_one_model(install_plugin, tmp_path):
    path = tmp_path / "m.onnx"
    onnx.save(make_dense_model(1), path)
    onnx.save(make_dense_model(2), f"{path}.new")
    install_load_hook(install_plugin, f"os.replace('{path}.new', '{path}')")
    session = opweld.InferenceSession(path)
    assert (compute_output(session), compute_output(pickle.loads(pickle.dumps(session))), compute_output(path)) == (
        64,
        64,
        128,
    )


def test_weights_that_are_replaced_while_they_load_are_refused(install_plugin, tmp_path):
    for name, value in ("old", 1), ("new", 2):
        (tmp_path / name).mkdir()
        onnx.save(make_dense_model(value), tmp_path / name / "m.onnx", save_as_external_data=True, location="w")
    install_load_hook(install_plugin, f"os.replace('{tmp_path}/new/w', '{tmp_path}/old/w')")
    with pytest.raises(opweld.ModelError, match="changed while it was being read"):
        compute_output(tmp_path / "old" / "m.onnx")


def test_unrelated_sigbus_terminates_the_process(tmp_path):
    onnx.save(make_dense_model(1), tmp_path / "m.onnx")
    (tmp_path / "other").write_bytes(bytes(8192))
    script = """import faulthandler, mmap, opweld
opweld.InferenceSession("m.onnx"); faulthandler.enable(); opweld.InferenceSession("m.onnx")
file = open("other", "r+b"); pages = mmap.mmap(file.fileno(), 0); file.truncate(0); pages[5000]"""
    ended = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, timeout=120, check=False)
    assert ended.returncode == -7


@pytest.mark.parametrize("side", [4, 64])
@pytest.mark.parametrize("factor", [0.5, 2])
def test_weights_of_the_wrong_length_are_refused(side, factor):
    model = make_dense_model(1)
    model.graph.initializer[0].dims[:] = [64, side // 4]
    model.graph.initializer[0].raw_data = bytes(int(64 * side * factor))
    with pytest.raises(opweld.ModelError, match=f"needs {64 * side} bytes of data"):
        opweld.InferenceSession(model)


def set_external_data(model, **entries):
    tensor = model.graph.initializer[0]
    tensor.ClearField("raw_data")
    tensor.data_location = tensor.EXTERNAL
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=value)
    return model.SerializeToString()


@pytest.mark.parametrize("length", [{}, {"length": "0"}])
def test_external_data_without_a_length(tmp_path, length):
    (tmp_path / "w").write_bytes(np.full(5000, 3, np.float32).tobytes())
    (tmp_path / "m.onnx").write_bytes(set_external_data(make_dense_model(1), location="w", **length))
    assert compute_output(tmp_path / "m.onnx") == 192


def test_a_hub_cache_with_shared_blobs(tmp_path):
    files = {
        "m.onnx": set_external_data(make_dense_model(1), location="w"),
        "w": np.full(4096, 3, np.float32).tobytes(),
    }
    for directory in "repo/snapshots/main", "repo/blobs", "blobs/0", "blobs/1":
        (tmp_path / directory).mkdir(parents=True)
    for index, (name, data) in enumerate(files.items()):
        (tmp_path / f"blobs/{index}/hash").write_bytes(data)
        (tmp_path / f"repo/blobs/{index}").symlink_to(f"../../blobs/{index}/hash")
        (tmp_path / "repo/snapshots/main" / name).symlink_to(f"../../blobs/{index}")
    assert compute_output(tmp_path / "repo/snapshots/main/m.onnx") == 192
    (tmp_path / "repo/snapshots/main/w").unlink()
    (tmp_path / "repo/snapshots/main/w").symlink_to(tmp_path / "blobs/1/hash")
    with pytest.raises(opweld.ModelError, match="outside the model directory"):
        compute_output(tmp_path / "repo/snapshots/main/m.onnx")


def test_names_in_latin_1(tmp_path, run_opweld):
    model = make_dense_model(1, "WQ")
    model.graph.node[0].name = model.graph.name = model.producer_name = "nQ"
    onnx.helper.set_model_props(model, {"kQ": "vQ"})
    model.graph.output[0].name = model.graph.node[1].output[0] = "yQ"
    path = tmp_path / "m.onnx"
    path.write_bytes(model.SerializeToString().replace(b"Q", "é".encode("latin-1")))
    status, printed = run_opweld("explain", path, "--all", "--print-after", "load")
    assert status == 0 and "'né'" in printed
    assert run_opweld("optimize", path, "-o", tmp_path / "out.onnx")[0] == 0
    session = opweld.InferenceSession(tmp_path / "out.onnx")
    assert session.run(["yé"], X)[0][0, 0] == 64
    assert session.get_modelmeta().custom_metadata_map["ké"] == "vé"
