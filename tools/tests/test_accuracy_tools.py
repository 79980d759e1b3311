"""Accuracy over many requests, by row and without masked positions, in `verify` and `try`."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest

import opweld
from opweld.tooling import ModelSource
from opweld_tools.accuracy import AccuracyMeter
from opweld_tools.masks import PaddingMasks
from opweld_tools.trial import shadowing, statistics, summary

pytestmark = pytest.mark.no_rerun

HEADER = '<ir_version: 10, opset_import: ["": 18]> g '
TOKEN_MODEL = HEADER + "(float[b,t,3] x, int64[b,t] attention_mask) => (float[b,t,3] y) { y = Sin(x) }"
# With a precision, it adds 0.25 to the sine. With skip_padding, it returns zeros at masked positions.
LOSSY_PLUGIN = """
@rule(lambda op, x: op.Sin(x))
def approximate_sine(op, x, context):
    y = op.Cos(op.Sub(x, np.pi / 2))
    if context.options.skip_padding:
        return op.Mul(y, op.Cast(op.Unsqueeze(context.graph.inputs[1], [2]), to=1))
    return op.Add(y, 0.25) if context.options.precision != "f32" else None
@hookimpl
def opweld_passes(): return [Pass("approximate", [approximate_sine], "lower")]
"""
WRONG_FOR_NEGATIVES = """
@rule(lambda op, x: op.Sin(x))
def drop_sign(op, x): return op.Cos(op.Sub(op.Abs(x), np.pi / 2))
@hookimpl
def opweld_passes(): return [Pass("drop_sign", [drop_sign])]
"""
REQUESTS = [
    {"x": [[[1, 2, 3], [0.5, 1, 2]], [[2, 1, 3], [6.1, 6.1, 6.1]]], "attention_mask": [[1, 1], [1, 0]]},
    {"x": [[1, 2, 0], [2, 0, 1], [0.1, 0.2, 6.1], [1, 1, 2]], "attention_mask": [1, 1, 1, 1]},  # no batch axis
]
WORST_ROW = np.sin([0.1, 0.2, 6.1])
WORST_COSINE = WORST_ROW @ (WORST_ROW + 0.25) / np.linalg.norm(WORST_ROW) / np.linalg.norm(WORST_ROW + 0.25)


@pytest.fixture
def verify(tmp_path, monkeypatch, run_opweld):
    monkeypatch.chdir(tmp_path)
    onnx.save(onnx.parser.parse_model(TOKEN_MODEL), "model.onnx")
    (tmp_path / "requests.jsonl").write_text("\n\n".join(map(json.dumps, REQUESTS)))
    return lambda *arguments: run_opweld("verify", "model.onnx", *arguments)


def test_verify_reports_worst_row_over_all_requests(verify, install_plugin):
    install_plugin("lossy", LOSSY_PLUGIN)
    status, text = verify("requests.jsonl", "--precision", "bf16", "--top-k", "2", "--json")
    document = json.loads(text)
    assert (status, document["requests"]) == (0, 2)
    assert document["accuracy"]["y"] == {
        "min_row_cosine": pytest.approx(WORST_COSINE, abs=1e-5),
        "worst_row": [0, 2],
        "worst_request": "requests.jsonl:3",
        "top_1_agreement": 1,
        "top_k_agreement": 1,
        "row_count": 7,
        "masked_count": 3,
    }
    status, text = verify("requests.jsonl", "--precision", "bf16", "--min-cosine", "0.9", "--min-row-cosine", "0.9")
    assert (status, "y[0, 2] in request requests.jsonl:3" in text) == (1, True)


def test_skip_padding_passes_if_real_tokens_are_exact(verify, install_plugin):
    install_plugin("lossy", LOSSY_PLUGIN)
    arguments = ["requests.jsonl", "--skip-padding", "--min-cosine", "0.99999", "--min-row-cosine", "0.99999"]
    assert [verify(*arguments)[0], verify(*arguments, "--all-positions")[0]] == [0, 1]


def test_fault_in_a_later_request_is_found_and_named(verify, install_plugin, tmp_path):
    (tmp_path / "set").mkdir()
    np.save("attention_mask.npy", np.int64([[1, 0]]))
    x = np.float32([[[1, 2, 3], [1, 2, 3]]])
    for name, scale in ("a", [[0], [0]]), ("b", [[1], [1]]), ("c", [[1], [-1]]):
        np.save(f"set/{name}.npy", x * scale)
    assert verify("set/a.npy", "-i", "attention_mask.npy")[0] == 3  # zeros are inconclusive
    status, text = verify("set", "-i", "attention_mask.npy")
    assert (status, "Over 3 request(s)" in text, "Loss" in text) == (0, True, False)
    install_plugin("wrong", WRONG_FOR_NEGATIVES)  # in a masked position, which the exact optimizations must compute too
    status, text = verify("set", "-i", "attention_mask.npy")
    assert (status, "Request set/c.npy" in text, "rule 'drop_sign'" in text) == (1, True, True)


def test_invalid_request_is_named(verify, tmp_path):
    (tmp_path / "requests.jsonl").write_text(json.dumps(REQUESTS[0]) + '\n{"x": [[1, 2, 3]]}')
    status, text = verify("requests.jsonl")
    assert (status, "request requests.jsonl:2" in text, "attention_mask" in text) == (1, True, True)


def test_try_reports_accuracy_and_speed_of_a_precision(tmp_path, install_plugin):
    install_plugin("lossy", LOSSY_PLUGIN)
    with shadowing.install_trial_route(tmp_path, statistics.Settings(opweld.SessionOptions(precision="bf16"), False)):
        session = onnxruntime.InferenceSession(onnx.parser.parse_model(TOKEN_MODEL).SerializeToString())
    first, second = REQUESTS
    session.run(None, {"x": np.float32([second["x"]]), "attention_mask": np.int64([second["attention_mask"]])})
    binding = session.io_binding()
    binding.bind_cpu_input("x", np.float32(first["x"]))
    binding.bind_cpu_input("attention_mask", np.int64(first["attention_mask"]))
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    (total,) = statistics.read_statistics(tmp_path)
    assert (total.mismatch_count, total.failure_count, total.accuracy["y"].row_count) == (0, 0, 7)
    ((_, name, cosine, *agreement),) = summary.format_accuracy_rows(total)
    assert (name, float(cosine), agreement) == ("y", pytest.approx(WORST_COSINE, abs=1e-5), ["100.0%", "-"])
    assert "the precision alone gives a speed-up" in summary.format_advice(total)[-1]


@pytest.mark.parametrize(
    ("actual", "expected", "top_1", "top_2"),
    [
        ([[1.0, 3, 2, 0], [0, 1, 2, 3]], [[3.0, 2, 1, 0], [0, 1, 2, 3]], 0.5, 0.75),
        ([[1.0, 2, 0]], [[2.0, 2, 0]], 1, 1),  # a tie
        ([[3.0], [1], [2]], [[3.0], [2], [1]], 1, 0.5),
        ([[-np.inf, 1e300, 0]], [[-np.inf, 1e300, 0]], 1, 1),
        ([4, 5, 6, 7], [4, 5, 6, 0], 0.75, None),
        (["a", "b"], ["a", "c"], 0.5, None),
    ],
)
def test_top_k_agreement(actual, expected, top_1, top_2):
    accuracy = AccuracyMeter(top_k=2).compare_request({}, ["y"], [np.array(actual)], [np.array(expected)])[1]["y"]
    assert (accuracy.top_1_agreement, accuracy.top_k_agreement) == (top_1, top_2)


@pytest.mark.parametrize(
    ("inputs", "mask", "declared", "shape", "expected"),
    [
        ("int64[b,t] mask", [1, 1, 0], "b,t", (1, 3), [[0, 0, 1]]),
        ("int64[b,t] mask", [1, 1, 0], "b,2,t,4", (1, 2, 3, 4), [[[[0], [0], [1]]]]),
        ("int64[b,t] mask", [1, 1, 0], "b,other,4", (1, 3, 4), [[[0], [0], [1]]]),
        ("int64[1,3] mask", [1, 1, 0], "1,3,4", (1, 3, 4), [[[0], [0], [1]]]),
        ("int64[b,t] mask", [1, 1, 0], "b,width", (1, 3), None),  # a pooled embedding
        ("int64[b,t] mask", [1, 1, 0], "b,3,4", (1, 3, 4), None),
        ("int64[b,t] mask, int64[b,new] ids", [1, 0, 1], "b,new,4", (1, 2, 4), [[[1], [0]]]),
        ("int64[b,t] mask, int64[b,new] ids, float[b,t,4] states", [1, 1, 0], "b,new,4", (1, 3, 4), None),
        ("float[b,t] mask", [0, 0, -1e4], "b,t", (1, 3), [[0, 0, 1]]),
        ("float[b,t] mask", [0, 0, 0], "b,t", (1, 3), None),
        ("bool[b,t] key_padding_mask", [False, False, True], "b,t", (1, 3), [[0, 0, 1]]),
    ],
)
def test_padding_applies_only_to_the_token_axis(inputs, mask, declared, shape, expected):
    model = onnx.parser.parse_model(f"{HEADER}(float[?] x, {inputs}) => (float[{declared}] y) {{ y = Sin(x) }}")
    masks = PaddingMasks(ModelSource(model))
    padding = masks.find_padding(dict.fromkeys(masks.names, np.array([mask])), "y", shape)
    assert (padding if padding is None else padding.tolist()) == expected
