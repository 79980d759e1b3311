"""`opweld run`, `bench` and `optimize`, and the profile."""

import json
import os
import pty
import signal
import subprocess
import sys

import numpy as np
import onnx
import pytest

import opweld
from opweld_tools.cli import main
from opweld_tools.feeds import create_feeds

MODEL = """
<ir_version: 10, opset_import: ["": 18]>
main (float[batch, 3] x, int64[batch, length] ids) => (float[batch, 2] y, float[batch, length] file)
<float[3, 2] w = {1, -2, 3, 4, -5, 6}, float[4] table = {10, 11, 12, 13}> {
    product = MatMul(x, w)
    y = Relu(product)
    file = Gather(table, ids)
}"""
X, IDS = [[1, 2, 0.5]], [[3, 0]]
EXPECTED = {"y": [[4.5, 9]], "file": [[13, 10]]}
COMMAND = [sys.executable, "-c", "from opweld_tools.cli import main; main()"]


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(onnx.parser.parse_model(MODEL), "model.onnx")
    np.savez("both.npz", x=X, ids=IDS)
    return tmp_path


@pytest.fixture
def cli(monkeypatch, capsys):
    """Returns what the command prints, or its error."""

    def run_command(line):
        monkeypatch.setattr(sys, "argv", ["opweld", *line.split()])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code or capsys.readouterr().out

    return run_command


def test_each_input_file_format_is_read(cli, directory):
    np.save("first.npy", X)  # float64, as NumPy makes it
    np.save("ids.npy", np.array(IDS, np.int32))
    (directory / "both.json").write_text(json.dumps({"ids": [[3.0, 0.0]], "x": X}), "utf-16")
    (directory / "set").mkdir()
    for index, array in enumerate([np.array(X, np.float32), np.array(IDS)]):
        onnx.save_tensor(onnx.numpy_helper.from_array(array), f"set/input_{index}.pb")
    for arguments in ["both.npz", "both.json", "set", "ids.npy -i first.npy", "ids=both.npz -i x=first.npy"]:
        assert json.loads(cli(f"run model.onnx --json -i {arguments}")) == EXPECTED


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"x": [[1, 2, 3]], "ids": [[1.5]]}', "input 'ids' cannot become an array of int64: it holds 1.5"),
        ('{"x": [[1, 2, 1e300]], "ids": [[1]]}', "input 'x' cannot become an array of float32: it holds 1e+300"),
        ('{"x": [[1, 2, null]], "ids": [[1]]}', "None at index [0, 2]; expected a number"),
        ('{"x": [[1, 2, 3], [1]], "ids": [[1]]}', "input 'x' cannot become an array"),
        ('{"x": [1, 2, 3, 4], "ids": [[1]]}', "input 'x' has shape [4]"),
        ('{"x": [[1, 2, 3]], "idss": [[1]]}', "did you mean 'ids'"),
        ('{"x": [[1, 2, 3]], "x": [[1]]}', "one name twice"),
        ('{"x": [[1, 2, 3]]}', "input 'ids' is missing"),
        ("", "cannot read 'bad.json'"),
    ],
)
def test_a_bad_input_file_is_explained(cli, directory, text, message):
    (directory / "bad.json").write_text(text)
    assert message in cli("run model.onnx -i bad.json")


def test_json_encodes_infinity_as_a_string(cli, directory):
    (directory / "odd.json").write_text('{"x": [["Infinity", 0, 0]], "ids": [["2"]]}')
    assert json.loads(cli("run model.onnx -i odd.json --json")) == {"y": [["Infinity", 0]], "file": [[12]]}


@pytest.mark.parametrize("shapes", ["ids=5x70", "5,70", "batch=5 --shape length=70"])
def test_generated_inputs_are_valid(cli, shapes):
    outputs = json.loads(cli(f"run model.onnx --json --shape {shapes}"))
    assert (np.shape(outputs["y"]), np.shape(outputs["file"])) == ((5, 2), (5, 70))
    assert set(np.ravel(outputs["file"])) == {10, 11, 12, 13}


def test_outputs_are_shown_and_saved(cli, directory):
    assert cli("run model.onnx -i both.npz -o out.npz").splitlines()[1].split() == [
        "y",
        "float32",
        "[1,",
        "2]",
        "4.5",
        "9",
    ]
    assert {name: array.tolist() for name, array in np.load("out.npz").items()} == EXPECTED
    cli("run model.onnx -i both.npz -o out.json")
    assert json.loads((directory / "out.json").read_text()) == EXPECTED
    assert "use .npz" in cli("run model.onnx -o out.npy")
    assert "No such file or directory: 'nowhere/out.npz'" in cli("run model.onnx -o nowhere/out.npz")


@pytest.mark.no_rerun
def test_bench_compares_with_onnxruntime(cli):
    result = json.loads(cli("bench model.onnx -i both.npz --runs 7 --threads 1 --against onnxruntime --json"))
    assert result["inputs"] == {"x": [1, 3], "ids": [1, 2]}
    for metrics in result["engines"].values():
        assert metrics["runs"] == 7
        assert 0 < metrics["p50_ms"] <= metrics["p90_ms"] <= metrics["p99_ms"]
        assert min(metrics[key] for key in ("load_ms", "first_run_ms", "runs_per_second", "peak_mb")) > 0
    assert result["engines"]["onnxruntime"]["max_difference"] == 0
    assert "did you mean 'openvino'" in cli("bench model.onnx --against openvin")


@pytest.mark.no_rerun
def test_bench_propagates_run_errors(cli):
    np.savez("outside.npz", x=X, ids=[[9]])
    assert "Gather node 'file'" in cli("bench model.onnx -i outside.npz")


def test_the_profile_names_kernels_and_writes_a_trace(cli, directory):
    steps = opweld.InferenceSession("model.onnx").explain().steps
    text = cli("bench model.onnx --seconds 0 --trace trace.json")
    assert all(word in text for step in steps for word in (step.label, step.kernel, step.plugin))
    events = json.loads((directory / "trace.json").read_text())
    assert [event["args"]["op_name"] for event in events[1:]] == [step.label for step in steps]


CHAIN = " ".join(f"c{n} = Conv(v{n}, w) v{n + 1} = Tanh(c{n})" for n in range(30)).replace("v0", "x")
CHAIN += " s = Softmax(v30) y = Conv(s, w)"


@pytest.mark.parametrize("pass_set", ["default", "none"])
@pytest.mark.parametrize(
    ("nodes", "shape", "weights", "multiply_adds"),
    [
        ("p = MatMul(x, w)  y = Relu(p)", (2, 3, 5), (5, 7), 2 * 3 * 5 * 7),
        ("y = Gemm<transB = 1>(x, w)", (3, 5), (7, 5), 3 * 5 * 7),
        ("y = Conv<group = 2>(x, w)", (2, 6, 9, 8), (4, 3, 3, 2), 2 * 4 * 7 * 7 * 3 * 3 * 2),
        (CHAIN, (2, 6, 9, 8), (6, 6, 1, 1), 31 * 2 * 6 * 9 * 8 * 6),
        ("y = ConvTranspose(x, w)", (2, 6, 9, 8), (6, 5, 3, 2), 2 * 6 * 9 * 8 * 5 * 3 * 2),
    ],
)
def test_the_profile_counts_operations(nodes, shape, weights, multiply_adds, pass_set):
    dims = ", ".join(["n", *map(str, shape[1:])])
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 18]> g (float[{dims}] x) => (y) {{{nodes}}}')
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(weights, np.float32), "w"))
    options = opweld.SessionOptions(1, pass_set, ["conv_transpose_subpixel"])  # which makes another convolution
    profile = opweld.profile(model, {"x": np.ones(shape, np.float32)}, options, seconds=0)
    assert sum(step.flops for step in profile.steps) == 2 * multiply_adds
    assert sum(item.seconds for item in profile.by_kernel()) == pytest.approx(profile.seconds)


def test_profile_reports_the_variant_of_a_matmul_with_fused_reshape():
    nodes = "p = MatMul(x, w)  s = Constant<value_ints = [0, 3, 4]>()  y = Reshape(p, s)"
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 18]> g (float[n, 5] x) => (y) {{{nodes}}}')
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones((5, 12), np.float32), "w"))
    (step,) = opweld.profile(model, {"x": np.ones((2, 5), np.float32)}, seconds=0).steps
    assert step.runner == "packed_fc (plain)"


def test_optimize_writes_a_model_that_runs(cli):
    cli("optimize model.onnx -o fast.onnx --precision int8")
    assert json.loads(cli("run fast.onnx -i both.npz --json")) == EXPECTED
    assert "choose another name" in cli("optimize model.onnx -o ./model.onnx")


def test_help_does_not_import_large_packages():
    process = subprocess.run(
        [COMMAND[0], "-X", "importtime", *COMMAND[1:], "--help"], capture_output=True, text=True, check=True
    )
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "opweld_tools.cli.commands" in imported
    assert not imported & {"numpy", "onnx", "opweld", "rich"}


def test_a_terminal_shows_progress_and_ctrl_c_ends_it_cleanly():
    primary_fd, secondary_fd = pty.openpty()
    arguments = [*COMMAND, "bench", "model.onnx", "--seconds", "60"]
    # A background job ignores Ctrl-C, and so would its child.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    bench = subprocess.Popen(arguments, stderr=secondary_fd, start_new_session=True, env=os.environ | {"TERM": "xterm"})
    signal.signal(signal.SIGINT, inherited)
    with bench:
        os.close(secondary_fd)
        terminal_output = b""
        while b"Timing opweld" not in terminal_output:
            terminal_output += os.read(primary_fd, 4096)
        os.killpg(bench.pid, signal.SIGINT)
        assert bench.wait(timeout=10) == 130
    with pytest.raises(OSError, match="Input/output"):  # the last process that had the terminal is gone
        while True:
            terminal_output += os.read(primary_fd, 4096)
    os.close(primary_fd)
    assert b"Traceback" not in terminal_output


DECODER = """g (int64[b, new] ids, int64[b, total] mask, float[b, past, 3] cache) => (grown, y) {
    found = Gather(table, ids)  grown = Concat<axis = 1>(cache, found)  weights = Cast<to = 1>(mask)
    y = Einsum<equation = "bt,btc->bc">(weights, grown) }"""


@pytest.mark.parametrize(
    ("graph", "shape_options", "shapes"),
    [
        (DECODER, [], [(1, 64), (1, 128), (1, 64, 3)]),
        (DECODER, ["2x7"], [(2, 7), (2, 7), (2, 0, 3)]),
        (DECODER, ["new=1", "past=9"], [(1, 1), (1, 10), (1, 9, 3)]),
        ("g (float[b, c, h, w] x) => (y) { y = Conv(x, filters) }", [], [(1, 3, 224, 224)]),
        ("g (float[b, depth] x) => (y) { y = MatMul(x, table) }", ["b=2"], [(2, 5)]),
        ("g (float[b, n] mask, int64[b, n] ids) => (mask, y) { y = Gather(table, ids) }", [], [(1, 64), (1, 64)]),
    ],
)
def test_symbolic_dimensions_get_valid_sizes(graph, shape_options, shapes):
    model = onnx.parser.parse_model('<ir_version: 10, opset_import: ["": 18]>' + graph)
    for name, shape in {"table": (5, 3), "filters": (2, 3, 4, 5)}.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(shape, np.float32), name))
    feeds = create_feeds(model, shapes=shape_options)
    assert [array.shape for array in feeds.values()] == shapes
    assert np.isfinite(opweld.InferenceSession(model).run(["y"], feeds)).all()


@pytest.mark.parametrize(("width", "arguments"), [(96, "q, k, k"), (192, "q, , ")])
def test_a_cache_gets_the_head_size_of_its_attention(width, arguments):
    model = onnx.parser.parse_model(
        f"""<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>
        g (float[b,t,{width}] q, float[b,t,48] k, float[b,2,past,size] cache, int32[b] last_index, int32 n) => (y) {{
            y, ks, vs = com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=2>(
                {arguments}, cache, cache, last_index, n)
        }}"""
    )
    assert create_feeds(model)["cache"].shape[-1] == 24


def test_run_error_mentions_generated_inputs(cli):
    text = '<ir_version: 10, opset_import: ["": 18]> g (float[n] x) => (y) <int64[1] to = {7}> { y = Reshape(x, to) }'
    onnx.save(onnx.parser.parse_model(text), "odd.onnx")
    assert "The inputs were made up (x [1]); give others with --shape" in cli("run odd.onnx")
