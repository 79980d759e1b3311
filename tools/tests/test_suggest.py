"""`opweld suggest`. Step times are injected, so no test depends on the machine's speed."""

import dataclasses
import json
import math

import onnx
import pytest

import opweld
from opweld_tools import suggestions
from opweld_tools.suggestions import sequences

HEADER = '<ir_version: 10, opset_import: ["": 20]>'
SCANS = """g (float[3, 5, 7] x) => (y) <int64 axis = {1}> {
    a = CumSum(x, axis)  b = Softmax<axis = 0>(a)  y = CumSum(b, axis) }"""
GRAPHS = {
    "standard": SCANS,
    "diamond": """g (float[3, 5] x) => (y) <int64 axis = {1}> {
        a = CumSum(x, axis)  b = Softmax(a)  y = Concat<axis = 0>(a, b, x) }""",
    "fused": """g (float[3, 2] x) => (y) <int64 axis = {1}, float[2, 4] w = {1, 2, 3, 4, 5, 6, 7, 8}> {
        a = MatMul(x, w)  b = Relu(a)  y = CumSum(b, axis) }""",
    "container": """g (float[3, 5] x, float[5] z) => (y) <int64 axis = {1}> {
        a = Sin(x)  b = Mul(a, z)  c = Cos(b)  y = CumSum(c, axis) }""",
    "omitted_input": """g (float[3, 5] x) => (y) <int64 axis = {1}, float limit = {2}> {
        a = Softmax(x)  b = Clip(a, , limit)  y = CumSum(b, axis) }""",
    "variadic": """g (float[3, 5] x, float[2, 5] z) => (y) { a = Softmax(x)  y = Concat<axis = 0>(z, a, x, z, x) }""",
}
STEP_SECONDS, COPY_SECONDS_PER_BYTE, VIEW_SECONDS = 1e-3, 1e-7, 2e-5


@pytest.fixture(autouse=True)
def step_seconds(tmp_path, monkeypatch):
    """Maps an operator to its injected time."""
    seconds, profile_compilation = {"Transpose": VIEW_SECONDS}, suggestions.profile_compilation

    def profile_with_injected_times(compilation, _seconds, _runs, after_pass):
        profile = profile_compilation(compilation, 0, 1, after_pass)
        steps = [dataclasses.replace(step, seconds=seconds.get(step.op, STEP_SECONDS)) for step in profile.steps]
        return dataclasses.replace(profile, steps=steps)

    monkeypatch.setattr(suggestions, "profile_compilation", profile_with_injected_times)
    monkeypatch.setattr(sequences, "estimate_copy_seconds", lambda byte_count: byte_count * COPY_SECONDS_PER_BYTE)
    monkeypatch.chdir(tmp_path)
    return seconds


def save_model(text, path="model.onnx"):
    onnx.save(onnx.parser.parse_model(HEADER + text), path)


def get_suggestions(run_opweld, *arguments):
    status, output = run_opweld("suggest", *(arguments or ["model.onnx"]), "--json", "--threads", 1)
    assert status == 0, output
    return json.loads(output)["suggestions"]


@pytest.mark.parametrize("name", GRAPHS)
def test_printed_pattern_matches_in_printed_pass(name, run_opweld, install_plugin):
    save_model(GRAPHS[name])
    *_, decorator, pass_source = run_opweld("suggest", "model.onnx", "--top", 1)[1].splitlines()
    source = f"""
{decorator}
def my_rule(op, node):
    return op.Neg(np.zeros(node.output.shape, np.float32))

@hookimpl
def opweld_passes():
    return [{pass_source}]
"""
    install_plugin("pasted", source)
    report = opweld.InferenceSession("model.onnx").explain()
    assert [item.applied for item in report.passes if item.name == "my_fusion"] == [1]
    assert "Elementwise" not in decorator


def test_stage_is_the_earliest_at_which_the_pattern_matches(run_opweld):
    save_model(SCANS)
    (item,) = get_suggestions(run_opweld)
    assert item["pattern"] == "lambda op, x0, c1, c2: op.CumSum(op.Softmax(op.CumSum(x0, c1), axis=0), c2)"
    assert (item["stage"], item["after"], item["before"]) == ("fuse", [], [])
    save_model(GRAPHS["fused"])
    (item,) = get_suggestions(run_opweld)
    assert (item["steps"], item["stage"], item["after"]) == (["FC + relu", "CumSum"], "combine", ["fc_enable"])


def test_saving_counts_only_memory_passes_and_overheads(run_opweld):
    save_model(SCANS)
    ((saving,),) = (item["models"] for item in get_suggestions(run_opweld))
    expected_seconds = 2 * (math.prod([3, 5, 7, 4]) * COPY_SECONDS_PER_BYTE + sequences.MAX_STEP_OVERHEAD_SECONDS)
    assert (saving["steps_ms"], saving["saving_ms"]) == pytest.approx((3, expected_seconds * 1e3))


def test_fused_step_is_no_faster_than_its_slowest_part(run_opweld, step_seconds):
    save_model("g (float[3, 5, 7] x) => (y) <int64 axis = {1}> { a = CumSum(x, axis)  y = Softmax(a) }")
    step_seconds["Softmax"] = 2e-5  # less than a copy of its input
    assert get_suggestions(run_opweld)[0]["models"][0]["saving_ms"] == pytest.approx(0.02)


@pytest.mark.parametrize(
    "text",
    [
        "g (float[3, 5, 7] x) => (y) { a = Transpose(x)  y = Softmax(a) }",
        "g (float[3, 5, 7] x) => (y) { a = Softmax(x)  y = Transpose(a) }",
        "g (float[3, 5, 7] x) => (a, y) { a = Softmax(x)  y = Softmax<axis = 0>(a) }",
        "g (float[3, 5, 7] x) => (y, z) { a = Softmax(x)  y = Softmax<axis = 0>(a)  z = Softmax<axis = 1>(a) }",
        "g (float[3, 5] x, float[5, 7] v, float[7, 2] w) => (y) { a = MatMul(x, v)  y = MatMul(a, w) }",
    ],
    ids=["leading_view", "trailing_view", "graph_output", "second_consumer", "two_matmuls"],
)
def test_sequence_without_a_saving_is_not_suggested(text, run_opweld):
    save_model(text)
    assert run_opweld("suggest", "model.onnx", "--threads", 1) == (0, "No sequence of steps can be fused.\n")


def test_occurrences_are_summed_across_a_directory_and_ranked(run_opweld, tmp_path):
    (tmp_path / "zoo/nested").mkdir(parents=True)
    text = """g (float[3, 5] x, float[3, 7] z) => (p, q, r) <int64 axis = {1}> {
        a = CumSum(x, axis)  p = Softmax(a)  b = CumSum(z, axis)  q = Softmax(b)
        c = Softmax(z)  r = CumSum(c, axis) }"""
    save_model(text, "zoo/a.onnx")
    save_model(text, "zoo/nested/b.onnx")
    ranked = [(item["steps"], [m["count"] for m in item["models"]]) for item in get_suggestions(run_opweld, "zoo")]
    assert ranked == [(["CumSum", "Softmax"], [2, 2]), (["Softmax", "CumSum"], [1, 1])]


def test_failing_models_are_skipped(run_opweld, tmp_path):
    save_model(SCANS)
    save_model("g (float[n] x) => (y) <int64[1] shape = {7}> { y = Reshape(x, shape) }", "unrunnable.onnx")
    (tmp_path / "corrupt.onnx").write_bytes(b"corrupt")
    (tmp_path / "empty").mkdir()
    failing = ["corrupt.onnx", "unrunnable.onnx", "missing.onnx", "empty"]
    status, output = run_opweld("suggest", *failing, "model.onnx")
    assert (status, "1. CumSum > Softmax > CumSum" in output) == (0, True)
    assert [name for name in failing if f"skipped {name}: " in output] == failing
    assert run_opweld("suggest", *failing)[0] == 1


def test_model_names_are_escaped_and_stay_out_of_the_pattern(run_opweld):
    model = onnx.parser.parse_model(HEADER + SCANS)
    model.graph.node[-1].name = "[bold]\x1b[2J\nimport os"
    model.graph.input[0].name = model.graph.node[0].input[0] = "x): exit("
    onnx.save(model, "model.onnx")
    output = run_opweld("suggest", "model.onnx")[1]
    assert r"[bold]\x1b[2J\nimport os" in output
    assert "\x1b" not in output
    assert "exit" not in output
