import json

import numpy as np
import onnx
import pytest

from opweld.testing import parse
from opweld_tools.feeds import create_feeds, create_verification_feeds

LAYERS = 12

WRONG_RULE = """
@rule(lambda op, x: op.Sin(x))
def sine(op, node, x):
    return op.Cos(op.Sub(x, 1.5707963 if node.name != "s7" else 1.0))
@hookimpl
def opweld_passes(): return [Pass("shift", [sine])]
"""
WRONG_KERNEL = """
@kernel({op!r}, priority=999)
def sloppy(node): return {function}
@hookimpl
def opweld_kernels(): return [sloppy]
"""
LOW_PRECISION_RULE = """
@rule(lambda op, x: op.Sin(x))
def rough(op, x, context):
    return op.Cos(op.Sub(x, 1.5)) if context.options.precision == "bf16" else None
@hookimpl
def opweld_passes(): return [Pass("rough", [rough], "lower")]
"""
CUSTOM_OPERATOR = """
@rule(lambda op, x: op.{op}(x))
def own(op, x): return op.Own(x)
@kernel("Own")
def own_kernel(node): return {function}
@hookimpl
def opweld_operators(): return [opweld.Operator("Own", lambda op, node: op.{definition}(node.input(0)), rows={rows})]
@hookimpl
def opweld_passes(): return [Pass("own", [own])]
@hookimpl
def opweld_kernels(): return [own_kernel]
"""
TERM_DROPPING_RULE = """
@rule(lambda op, x, y: {pattern})
def drop(x): return x
@hookimpl
def opweld_passes(): return [Pass("drop", [drop], "import")]
"""
CPU_SPECIFIC_PASSES = """
@rule(lambda op, x: op.Sin(x))
def sine(x): raise opweld.Decline("requires a CPU with AMX; got another")
@hookimpl
def opweld_passes(): return [Pass("cpu_specific", [sine], "import"), Pass("idle_pass", [])]
"""
# Neither the positions nor the mask show what they are by their names.
DECODER = """(int64[b,new] ids, int64[b,total] seen, int64[b,new] at, float[b,past,4] cache, float[9,4] Table,
    float[4] Rates) => (float[b,new,4] y, float[b,total,4] keys) <int64[1] last = {2}, int64[1] middle = {1}> {
    x = Gather(Table, ids)  column = Unsqueeze(at, last)  time = Cast<to=1>(column)  angle = Mul(time, Rates)
    cos = Cos(angle)  q = Mul(x, cos)  keys = Concat<axis=1>(cache, q)  flipped = Transpose<perm=[0,2,1]>(keys)
    scores = MatMul(q, flipped)  row = Unsqueeze(seen, middle)  kept = Cast<to=1>(row)  penalty = Log(kept)
    masked = Add(scores, penalty)  weights = Softmax(masked)  y = MatMul(weights, keys) }"""


@pytest.fixture
def save_model(tmp_path):
    def save_model(text):
        onnx.save(parse(text).model, tmp_path / "model.onnx")
        return tmp_path / "model.onnx"

    return save_model


@pytest.fixture
def deep_model(save_model):
    """Layers of MatMul, Add and Sin. One matmul result is an output too."""
    layers = (f"m{n} = MatMul(s{n}, W)  a{n} = Add(m{n}, B)  s{n + 1} = Sin(a{n})" for n in range(LAYERS))
    head = f"(float[n,3] s0, float[3,3] W, float[3] B) => (float[n,3] s{LAYERS}, float[n,3] m4)"
    return save_model(f"{head} {{ {' '.join(layers)} }}")


def test_explain_counts_the_layers_and_names_the_one_that_differs(run_opweld, deep_model):
    status, text = run_opweld("explain", deep_model, "--pass-set", "onednn")
    assert status == 0 and len(text.splitlines()) < 20
    assert "fc_fuse [fc-enable]: 12 applied" in text
    assert "declined Add 'a4': the result of MatMul is a graph output" in text
    assert " ms" not in text and " ms" in run_opweld("explain", deep_model, "--timings")[1]
    assert (
        run_opweld("explain", deep_model, "--all", "--pass-set", "onednn")[1].count("matmul_add at Add") == LAYERS - 1
    )


def test_explain_as_json(run_opweld, deep_model):
    report = json.loads(run_opweld("explain", deep_model, "--json", "--pass-set", "onednn")[1])
    (fuse,) = (item for item in report["passes"] if item["name"] == "fc_fuse")
    assert (fuse["plugin"], fuse["applied"], fuse["declined"][0]["node"]) == ("fc-enable", LAYERS, "a4")
    assert {"op": "FC", "kernel": "onednn_fc", "plugin": "fc-enable", "native": True}.items() <= report["steps"][
        0
    ].items()


def test_steps_in_python_or_without_a_kernel_are_flagged(run_opweld, save_model):
    model = save_model("(float[3,3] x) => (float y) { y = Det(x) }")
    assert "reference [reference]  RUNS IN PYTHON" in run_opweld("explain", model)[1]
    assert "1 without a kernel" in run_opweld("explain", model, "--disable", "reference")[1]


def test_print_after(run_opweld, deep_model):
    text = run_opweld("explain", deep_model, "--print-after", "load,fc_fuse")[1]
    loaded, fused = text.split("// after fc_fuse")
    assert "m0: float32[n, 3] = MatMul(s0, constant float32[3, 3])" in loaded and "= FC(s0, " in fused
    status, text = run_opweld("explain", deep_model, "--print-after", "fc_fuze")
    assert status == 1 and "did you mean 'fc_fuse'" in text


def test_control_characters_in_names_are_escaped(run_opweld, deep_model):
    model = onnx.load(deep_model)
    for node in model.graph.node:
        node.name = "\x1b[2J"
    model.graph.node[-1].output[0] = model.graph.output[0].name = "\x1b[31m"
    onnx.save(model, deep_model)
    for arguments in (["explain", "--all", "--print-after", "all"], ["verify"]):
        status, text = run_opweld(*arguments, deep_model)
        assert status == 0 and "\x1b" not in text and "\\x1b" in text


def test_verify_accepts_correct_outputs(run_opweld, deep_model):
    status, text = run_opweld("verify", deep_model, "--shape", "n=5")
    assert status == 0 and "agrees" in text
    status, text = run_opweld("explain", deep_model, "--verify-each")
    assert status == 0 and "verified after fc_fuse" in text


def test_verify_finds_the_one_wrong_rewrite(run_opweld, install_plugin, deep_model):
    install_plugin("wrong", WRONG_RULE)
    status, text = run_opweld("verify", deep_model)
    assert status == 1
    assert "plugin 'wrong', pass 'shift', rule 'sine', at Sin node 's7'" in text and "--disable wrong" in text
    result = json.loads(run_opweld("verify", deep_model, "--json")[1])
    assert (
        not result["ok"]
        and result["culprit"]["rewrite"]["node"] == "s7"
        and result["outputs"]["m4"]["max_error"] < 1e-4
    )
    status, text = run_opweld("explain", deep_model, "--verify-each")
    assert status == 1 and "after pass 'shift'" in text and "'s7'" in text
    assert run_opweld("verify", deep_model, "--disable", "wrong")[0] == 0


@pytest.mark.parametrize(
    ("op", "function", "cause"),
    [
        ("Sin", "np.cos", "Cause: plugin 'wrong', kernel 'sloppy'."),
        ("Sin", "lambda x: x * np.nan", "Cause: plugin 'wrong', kernel 'sloppy'."),
        ("Sin", "lambda x: 1 / 0", "Cause: plugin 'wrong', kernel 'sloppy'."),
        ("FC", "lambda x, w, *_: x @ w", "Cause: plugin 'wrong', kernel 'sloppy', first used after pass 'fc_fuse'"),
    ],
)
def test_verify_reports_the_wrong_kernel_and_not_its_fusion(
    run_opweld, install_plugin, deep_model, op, function, cause
):
    install_plugin("wrong", WRONG_KERNEL.format(op=op, function=function))
    status, text = run_opweld("verify", deep_model)
    assert status == 1 and cause in text


def test_verify_reports_precision_loss_on_input_files(run_opweld, install_plugin, save_model, tmp_path):
    install_plugin("rough", LOW_PRECISION_RULE)
    x = np.array([0, 1, 2], np.float32)
    np.save(tmp_path / "x.npy", x)
    arguments = [
        "verify",
        save_model("(float[n] x) => (float[n] y) { y = Sin(x) }"),
        "--precision",
        "bf16",
        "-i",
        tmp_path / "x.npy",
    ]
    status, text = run_opweld(*arguments, "--json")
    approximate, exact = np.cos(x - 1.5), np.sin(x)
    loss = json.loads(text)["loss"]["y"]
    assert status == 0
    assert loss["max_error"] == pytest.approx(abs(approximate - exact).max(), abs=1e-5)
    assert loss["cosine"] == pytest.approx(
        approximate @ exact / np.linalg.norm(approximate) / np.linalg.norm(exact), abs=1e-5
    )
    status, text = run_opweld(*arguments, "--min-cosine", "0.9999")
    assert status == 1 and "Loss with --precision bf16" in text and "Too far" in text


def test_tolerance_is_relative_for_small_outputs(run_opweld, install_plugin, save_model):
    model = save_model("(float[9] x) => (float[9] y) <float c = {1e-9}> { small = Mul(x, c) y = Sin(small) }")
    assert run_opweld("verify", model)[0] == 0
    install_plugin("wrong", WRONG_KERNEL.format(op="Sin", function="np.zeros_like"))
    status, text = run_opweld("verify", model)
    assert status == 1 and "kernel 'sloppy'" in text


@pytest.mark.parametrize(("op", "reason"), [("Relu", "no finite number but 0"), ("Tanh", "values are the same")])
def test_an_output_that_would_hide_a_fault_is_inconclusive(run_opweld, save_model, op, reason):
    model = save_model(f"(float[9] x) => (float[9] y) <float c = {{50}}> {{ low = Sub(x, c) y = {op}(low) }}")
    status, text = run_opweld("verify", model)
    assert status == 3 and "inconclusive" in text and reason in text and "agrees" not in text
    assert not json.loads(run_opweld("verify", model, "--json")[1])["ok"]
    assert run_opweld("verify", model, "--tolerance", "0")[0] == 0


@pytest.mark.parametrize("pattern", ["x * op.Cos(y)", "x + op.Log(y)"], ids=["rotation", "mask"])
def test_generated_inputs_exercise_a_decoder(run_opweld, install_plugin, save_model, pattern):
    model = save_model(DECODER)
    status, text = run_opweld("verify", model)
    assert status == 0 and "at: int64[2, 64], positions from 64 on" in text
    assert "seen: int64[2, 128], a mask with up to 21 zeros at the start" in text
    install_plugin("wrong", TERM_DROPPING_RULE.format(pattern=pattern))
    status, text = run_opweld("verify", model)
    assert status == 1 and "plugin 'wrong'" in text


@pytest.mark.parametrize("element", ["int64", "float", "bool"])
def test_masks_are_padded_only_for_verification(element):
    model = parse(f"({element}[b,6] attention_mask) => (y) {{ y = Identity(attention_mask) }}").model
    assert create_verification_feeds(model)[0]["attention_mask"].tolist() == [[1] * 6, [1, 1, 1, 1, 0, 0]]
    assert create_feeds(model)["attention_mask"].tolist() == [[1] * 6]


def test_inputs_are_generated_for_a_plugin_operator(run_opweld, save_model):
    model = save_model("(float[n,4] x, float[4] G) => (float[n,4] y) { y = SimplifiedLayerNormalization(x, G) }")
    assert run_opweld("verify", model, "--against", "onnxruntime")[0] == 0


def test_a_quantized_model_that_magnifies_a_last_bit_is_checked_step_by_step(run_opweld, install_plugin, save_model):
    model = save_model("""(float[99] x) => (float[99] y) <float large = {1e7}, float step = {0.01}> {
        near = Tanh(x)  far = Mul(near, large)  wave = Sin(far)  q = QuantizeLinear(wave, step)
        y = DequantizeLinear(q, step) }""")
    install_plugin(
        "rounder", WRONG_KERNEL.format(op="Tanh", function="lambda x: np.nextafter(np.tanh(x), np.float32(9))")
    )
    assert run_opweld("verify", model)[0] == 0
    status, text = run_opweld("verify", model, "--against", "onnxruntime")
    assert status == 3 and "rounding alone" in text


@pytest.mark.parametrize(
    ("function", "definition", "cause"),
    [
        ("lambda x: np.tanh(x) * np.float32(1 + 1e-6)", "Tanh", None),
        ("lambda x: np.tanh(x) * np.float32(0.8)", "Tanh", "kernel 'own_kernel'"),
        ("np.tanh", "Sigmoid", "the `definition`"),
    ],
)
@pytest.mark.parametrize("start", ["(float[99] x)", "(uint8[99] ids)"])
def test_amplified_rounding_causes_no_false_positive_or_negative(
    run_opweld, install_plugin, save_model, start, function, definition, cause
):
    first = "x = DequantizeLinear(ids, step)" if "ids" in start else ""
    model = save_model(f"""{start} => (float[99] y) <float large = {{1e7}}, float step = {{0.01}}> {{
        {first}  near = Tanh(x)  far = Mul(near, large)  wave = Sin(far)  q = QuantizeLinear(wave, step)
        y = DequantizeLinear(q, step) }}""")
    install_plugin("own", CUSTOM_OPERATOR.format(op="Tanh", function=function, definition=definition, rows=None))
    status, text = run_opweld("verify", model)
    assert (status == 1 and "plugin 'own'" in text and cause in text) if cause else status == 0, text


def test_a_wrong_definition_is_found(run_opweld, install_plugin, deep_model):
    install_plugin("wrong", CUSTOM_OPERATOR.format(op="Sin", function="np.sin", definition="Cos", rows=None))
    status, text = run_opweld("verify", deep_model)
    assert status == 1 and "plugin 'wrong': the `definition` of operator 'Own' is wrong" in text


@pytest.mark.parametrize("rows", ["lambda node: opweld.Rows(2)", "lambda node: 1 / 0"])
def test_wrong_rows_are_attributed_to_the_defining_plugin(run_opweld, install_plugin, save_model, rows):
    model = save_model("""(float[b,t,8] x, float[8,8] W) => (float[b,8] y) <int64 first = {0}>
        { p = MatMul(x, W)  s = Softmax<axis=1>(p)  q = MatMul(s, W)  y = Gather<axis=1>(q, first) }""")
    parts = {"op": "Softmax", "function": "lambda x: np.exp(x) / np.exp(x).sum(1, keepdims=True)", "rows": rows}
    install_plugin("wrong", CUSTOM_OPERATOR.replace("(0))", "(0), axis=1)").format(definition="Softmax", **parts))
    status, text = run_opweld("verify", model)
    assert status == 1 and "plugin 'wrong': the `rows` of operator 'Own' is wrong" in text and "live-rows" not in text
    assert json.loads(run_opweld("verify", model, "--json")[1])["outputs"]["y"]["cosine"] < 0.9999
    assert run_opweld("verify", model, "--disable", "wrong")[0] == 0


def test_onnxruntime_reference_finds_a_wrong_baseline_kernel(run_opweld, install_plugin, save_model):
    model = save_model("(float[9] x) => (float[9] y) { y = Sin(x) }")
    assert run_opweld("verify", model, "--against", "onnxruntime")[0] == 0
    install_plugin("wrong", WRONG_KERNEL.format(op="Sin", function="np.cos"))
    install_plugin("wrong", "", "opweld.in_every_set", package="marker")
    assert run_opweld("verify", model)[0] == 0
    status, text = run_opweld("verify", model, "--against", "onnxruntime")
    assert status == 1 and "DIFFERS from ONNX Runtime's" in text and "--disable sloppy" in text


def test_json_integers_are_exact(tmp_path):
    (tmp_path / "x.json").write_text('[9007199254740993, 2.0, "3", 9007199254740995.0, true]')
    model = parse("(int64[n] x) => (y) { y = Identity(x) }").model
    assert create_feeds(model, [str(tmp_path / "x.json")])["x"].tolist() == [2**53 + 1, 2, 3, 2**53 + 3, 1]


def test_a_random_model_cannot_be_verified(run_opweld, save_model):
    status, text = run_opweld("verify", save_model("(float[9] x) => (float[9] y) { y = RandomNormalLike(x) }"))
    assert status == 1 and "two unoptimized runs give different outputs" in text


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("9lives", "start with a letter"),
        ("a b", "start with a letter"),
        ("fc_enable", "taken"),
        ("opweld-core", "taken"),
        ("full", "exists"),
    ],
)
def test_new_plugin_refuses_and_writes_nothing(run_opweld, tmp_path, name, message):
    (tmp_path / "full").mkdir()
    (tmp_path / "full/README.md").write_text("mine")
    status, text = run_opweld("new-plugin", tmp_path / name)
    assert status == 1 and message in text
    assert [path.read_text() for path in tmp_path.rglob("*") if path.is_file()] == ["mine"]


def test_explain_omits_idle_passes_and_cpu_refusals_by_default(run_opweld, install_plugin, deep_model):
    install_plugin("other", CPU_SPECIFIC_PASSES)
    default, everything = (run_opweld("explain", deep_model, *flags)[1] for flags in ([], ["--all"]))
    for text in "cpu_specific", "requires a CPU with", "idle_pass":
        assert text not in default and text in everything
