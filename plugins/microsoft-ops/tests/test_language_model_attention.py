"""Attention with KV caches and rotary embeddings, against ONNX Runtime or an equivalent graph."""

import numpy as np
import onnx
import oracle
import pytest

import opweld
from opweld.testing import Runner, assert_fuses, parse

HEADS, KV_HEADS, HEAD_SIZE = 6, 2, 16
INPUTS = "q k v past_k past_v last total Cos Sin positions bias Sinks k_scale v_scale QNorm KNorm counts".split()
INPUT_TYPES = {
    "k": "float[B,T,32]", "v": "float[B,T,32]", "past_k": "float[B,2,P,D]", "past_v": "float[B,2,P,D]",
    "last": "int32[B]", "total": "int32", "positions": "int64[B,T]", "bias": "float[B,1,T,S]", "Sinks": "float[6]",
    "k_scale": "float[1]", "v_scale": "float[1]", "counts": "int32[B]",
}  # fmt: skip
DEFAULT_INPUTS = "k v past_k past_v"


def build_group_query(attributes="", optional_inputs=DEFAULT_INPUTS, pairs=8):
    names = {"q", "last", "total", *optional_inputs.split()}
    types = (
        INPUT_TYPES
        | {"q": f"float[B,T,{96 if 'k' in names else 160}]"}
        | dict.fromkeys(["Cos", "Sin"], f"float[800,{pairs}]")
    )
    used = [name if name in names else '""' for name in INPUTS[: 1 + max(map(INPUTS.index, names))]]
    inputs, settings = ", ".join(f"{types[name]} {name}" for name in sorted(names)), attributes and f", {attributes}"
    call = f"com.microsoft.GroupQueryAttention<num_heads={HEADS}, kv_num_heads={KV_HEADS}{settings}>({', '.join(used)})"
    return parse(f"({inputs}) => (float[] y, float[] keys, float[] values) {{ y, keys, values = {call} }}").model


def create_feeds(model, totals, new_count, past):
    rng, batch = np.random.default_rng(new_count), len(totals)
    sizes = {"B": batch, "T": new_count, "P": past, "D": HEAD_SIZE, "S": max(totals)}
    shapes = {
        x.name: [d.dim_value or sizes[d.dim_param] for d in x.type.tensor_type.shape.dim] for x in model.graph.input
    }
    index_feeds = {"last": np.int32(totals) - 1, "total": np.array(max(totals), np.int32)}
    index_feeds["positions"] = rng.integers(0, 9, (batch, 1)) + np.arange(new_count)
    return {name: index_feeds.get(name, rng.standard_normal(shape, np.float32)) for name, shape in shapes.items()}


def assert_close(outputs, expected):
    for actual, reference in zip(outputs, expected, strict=True):
        np.testing.assert_allclose(actual, reference, atol=1e-4, strict=True)


# (total length of each sequence, new token count, capacity of the past)
LENGTH_CASES = [
    ([5], 5, 0),
    ([70, 9, 33], 70, 0),
    ([1], 1, 0),
    ([8], 1, 7),
    ([700, 3, 64], 1, 699),
    ([40], 3, 37),
    ([90], 30, 60),
]
VARIANTS = {
    "default": ("", DEFAULT_INPUTS),
    "packed, rotated": ("do_rotary=1", "past_k past_v Cos Sin"),
    "interleaved": ("do_rotary=1, rotary_interleaved=1, scale=0.1", f"{DEFAULT_INPUTS} Cos Sin"),
    "position_ids": ("do_rotary=1", f"{DEFAULT_INPUTS} Cos Sin positions"),
    "window, softcap": ("local_window_size=6, softcap=1.5", DEFAULT_INPUTS),
    "bias": ("", f"{DEFAULT_INPUTS} bias"),
    "bidirectional": ("causal=0", DEFAULT_INPUTS),
}


@pytest.mark.parametrize("form", VARIANTS)
def test_group_query_attention(form):
    model = build_group_query(*VARIANTS[form])
    runner, ort_session = Runner(model), oracle.create_session(model)
    steps = runner.report.steps
    kernel = "kv_cache_attention" if form == "bias" else "cached_attention"
    assert [step.kernel for step in steps if "Attention" in step.op or "Cache" in step.op] == [kernel]
    assert all(step.native for step in steps)
    for step in LENGTH_CASES:
        feeds = create_feeds(model, *step)
        assert_close(runner.run(feeds), ort_session.run(None, feeds))


@pytest.mark.parametrize(
    ("attributes", "optional_inputs"),
    [
        ("smooth_softmax=1", DEFAULT_INPUTS),
        ("", f"{DEFAULT_INPUTS} Sinks"),
        ("softcap=1.5", f"{DEFAULT_INPUTS} bias Sinks"),
        ("", "k v"),
    ],
)
def test_sinks_and_no_past(attributes, optional_inputs):
    model = build_group_query(attributes, optional_inputs)
    for step in LENGTH_CASES if "past_k" in optional_inputs else LENGTH_CASES[:3]:
        feeds = create_feeds(model, *step)
        assert_close(Runner(model).run(feeds), oracle.run_onnxruntime(model, feeds))


def test_padded_chunk():
    model = build_group_query("do_rotary=1", f"{DEFAULT_INPUTS} Cos Sin counts")
    feeds = create_feeds(model, [9, 14], 7, 30) | {"counts": np.int32([2, 7]), "total": np.array(30, np.int32)}
    (actual, *_), (expected, *_) = Runner(model).run(feeds), oracle.run_onnxruntime(model, feeds)
    assert_close([actual[0, :2], actual[1]], [expected[0, :2], expected[1]])


@pytest.mark.parametrize("disabled", ["attention", "rotary", "simplify", "cached_attention", "update_cache"])
def test_disabled_fusion(disabled):
    model = build_group_query("do_rotary=1, local_window_size=6", "past_k past_v Cos Sin")
    feeds = create_feeds(model, [20, 3, 11], 1, 19)
    session = opweld.InferenceSession(model.SerializeToString(), opweld.SessionOptions(disabled_passes=[disabled]))
    assert_close(session.run(None, feeds), oracle.run_onnxruntime(model, feeds))


@pytest.mark.parametrize("attributes", ["", ", local_window_size=5, sliding_window_cache=1"])
def test_saved_file_runs_in_onnx_runtime(attributes, tmp_path):
    model, path = build_group_query("do_rotary=1" + attributes, "past_k past_v Cos Sin"), tmp_path / "saved.onnx"
    opweld.optimize(model.SerializeToString(), path)
    feeds, session = create_feeds(model, [20, 3, 11], 1, 7 if attributes else 19), opweld.InferenceSession(path)
    assert ("KVCacheAttention" if attributes else "CachedAttention") in [step.op for step in session.explain().steps]
    assert_close(session.run(None, feeds), oracle.run_onnxruntime(str(path), feeds))
    assert_close(session.run(None, feeds)[:1], oracle.run_onnxruntime(model, feeds)[:1])


@pytest.mark.parametrize("bias", ["", "bias"])
@pytest.mark.parametrize("capacity", [6, 10])
def test_sliding_window_cache_over_many_steps(capacity, bias):
    attributes = "do_rotary=1, local_window_size=6, sliding_window_cache=1"
    model = build_group_query(attributes, f"{DEFAULT_INPUTS} Cos Sin {bias}")
    engines = [Runner(model).run, lambda feeds, session=oracle.create_session(model): session.run(None, feeds)]  # noqa: B008
    caches, total = [[np.zeros((1, KV_HEADS, capacity, HEAD_SIZE), np.float32)] * 2] * 2, 0
    for new_count in [13, *[1] * 12, 3, 1, 25, 1]:
        feeds = create_feeds(model, [total := total + new_count], new_count, capacity)
        results = [run(feeds | {"past_k": k, "past_v": v}) for run, (k, v) in zip(engines, caches, strict=True)]
        assert_close(*([y, k[:, :, :6], v[:, :, :6]] for y, k, v in results))
        caches = [result[1:] for result in results]


def test_sliding_window_cache_accepts_empty_past():
    model = build_group_query("local_window_size=6, sliding_window_cache=1")
    feeds = create_feeds(model, [9], 9, 6)
    empty = {name: feeds[name][:, :, :0] for name in ("past_k", "past_v")}
    assert_close(Runner(model).run(feeds | empty), oracle.run_onnxruntime(model, feeds))


@pytest.mark.parametrize("variant", ["default", "window, softcap", "bias"])
@pytest.mark.parametrize(("totals", "new_count"), [([9, 4], 1), ([21], 12)])
def test_shared_past_present_buffer(totals, new_count, variant):
    model = build_group_query(*VARIANTS[variant])
    feeds, session = create_feeds(model, totals, new_count, 50), opweld.InferenceSession(model.SerializeToString())
    expected = oracle.run_onnxruntime(model, feeds)
    for name in "past_k", "past_v":
        feeds[name][:, :, 30:] = np.nan
    before = feeds["past_k"].copy()
    assert_close(session.run(None, feeds), expected)
    np.testing.assert_array_equal(feeds["past_k"], before)

    binding, values = session.io_binding(), {name: opweld.OrtValue.ortvalue_from_numpy(x) for name, x in feeds.items()}
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    binding.bind_output("y")
    binding.bind_ortvalue_output("keys", values["past_k"])
    binding.bind_ortvalue_output("values", values["past_v"])
    session.run_with_iobinding(binding)
    keys, min_length = values["past_k"].numpy(), min(totals)
    assert_close(
        [binding.get_outputs()[0].numpy(), keys[:, :, :min_length]], [expected[0], expected[1][:, :, :min_length]]
    )
    assert np.isnan(keys[:, :, 30:]).all()  # a copy would have zeros there


@pytest.mark.parametrize(
    ("last", "message"), [(30, r"past length .* in \[0, 7\].*got 30"), (-5, "past length .*got -4")]
)
def test_out_of_range_sequence_length_raises(last, message):
    model = build_group_query()
    with pytest.raises(opweld.RunError, match=message):
        Runner(model).run(create_feeds(model, [8], 1, 7) | {"last": np.int32([last])})


def assert_runs_natively(text, ops=None, **settings):
    report = assert_fuses(text, ops or {}, near_misses=False, **{"oracle": oracle.run_onnxruntime} | settings)
    assert all(step.native for step in report.steps), str(report)


def create_graph_oracle(text, **settings):
    """An oracle that runs an equivalent graph."""
    model = parse(text, **settings).model
    return lambda _, feeds: oracle.run_onnxruntime(model, feeds)


@pytest.mark.parametrize(
    ("x", "positions", "pairs", "attributes"),
    [
        ("B,T,48", "B,T", 8, "interleaved=0"),
        ("B,3,T,16", "1", 8, "interleaved=1"),
        ("B,T,48", "B,T", 2, "num_heads=3, rotary_embedding_dim=4"),
    ],
)
def test_rotary_embedding(x, positions, pairs, attributes):
    text = f"""(float[{x}] x, int64[{positions}] positions, float[40,{pairs}] Cos, float[40,{pairs}] Sin) => (float[] y)
        {{ y = com.microsoft.RotaryEmbedding<{attributes}>(x, positions, Cos, Sin) }}"""
    assert_runs_natively(text, {"Rotate": 1}, values={"positions": lambda rng, shape: rng.integers(0, 9, shape)})


@pytest.mark.parametrize("past", ["", ', "", "", "", pk, pv'])
def test_unidirectional_attention_with_unequal_lengths(past):
    text = f"""(float[B,T,12] q, float[B,S,12] k, float[B,S,12] v, float[B,3,2,4] pk, float[B,3,2,4] pv)
        => (float[] y, float[] nk, float[] nv)
        {{ y, nk, nv = com.microsoft.MultiHeadAttention<num_heads=3, unidirectional=1>(q, k, v{past}) }}"""
    assert_runs_natively(text, {"Softmax": 0}, sizes=[{"T": 1, "S": 5}, {"T": 3, "S": 5}, {"T": 7, "S": 2}])


@pytest.mark.parametrize(
    ("inputs", "parts"),
    [("float[B,T,3,3,4] x", "x"), ("float[B,T,12] q, float[B,S,3,2,4] x", "q, x")],
)
def test_packed_multi_head_attention(inputs, parts):
    names = "qkv"[-3 if parts == "x" else -2 :]
    nodes = " ".join(
        f"{name}5 = Gather<axis=3>(x, n{index}) {name} = Reshape({name}5, flat)" for index, name in enumerate(names)
    )
    text = f"""({inputs}) => (float[] y)
        <int64 n0 = {{0}}, int64 n1 = {{1}}, int64 n2 = {{2}}, int64[3] flat = {{0,0,12}}>
        {{ NODES y = com.microsoft.MultiHeadAttention<num_heads=3>(PARTS) }}"""
    unpacked_oracle = create_graph_oracle(text.replace("NODES", nodes).replace("PARTS", "q, k, v"))
    assert_runs_natively(
        text.replace("NODES", "").replace("PARTS", parts), {"FusedAttention": 1}, oracle=unpacked_oracle
    )


def test_multi_head_attention_scores_output():
    assert_runs_natively("""(float[B,T,12] q, float[B,S,12] k, float[B,S,12] v, float[B,3,T,S] bias)
        => (float[] y, float[] scores)
        { y, nk, nv, scores = com.microsoft.MultiHeadAttention<num_heads=3>(q, k, v, "", "", bias) }""")


def test_multi_head_attention_with_a_shared_buffer_and_beams():
    text = """(float[4,1,12] q, float[4,1,12] k, float[4,1,12] v, float[4,3,9,4] pk, float[4,3,9,4] pv,
        int32[1] past_length, int32[2,2,9] beams) => (float[] y)
        { y, nk, nv = com.microsoft.MultiHeadAttention<num_heads=3>(
            q, k, v, "", "", "", pk, pv, past_length, beams) }"""

    def run_with_gathered_pasts(_, feeds):
        rows = feeds["beams"].reshape(4, 1, 9, 1) + np.array([0, 0, 2, 2]).reshape(4, 1, 1, 1)
        pasts = {name: np.take_along_axis(feeds[name], rows, 0)[:, :, :5] for name in ("pk", "pv")}
        return create_graph_oracle(text.replace(", past_length, beams)", ")").replace("3,9,4", "3,5,4"))(
            _, feeds | pasts
        )

    assert_runs_natively(text, values={"past_length": [5]}, oracle=run_with_gathered_pasts)


def test_attention_with_rotation_and_a_shared_buffer():
    text = """(float[2,3,10] x, float[10,48] w, float[2,2,2,9,8] past, int32 past_length)
        => (float[] y, float[] present) {
        y, present = com.microsoft.Attention<num_heads=2, unidirectional=1, do_rotary=1, past_present_share_buffer=1>(
            x, w, "", "", past, "", past_length) }"""

    def compute_reference(_, feeds):
        q, k, v = (feeds["x"] @ feeds["w"]).reshape(2, 3, 3, 2, 8).transpose(2, 0, 3, 1, 4)
        rotation = np.exp(1j * np.arange(4, 7)[:, None] * 0.1 ** np.arange(4))
        q, k = (
            np.concatenate([z.real, z.imag], -1) for z in ((x[..., :4] + 1j * x[..., 4:]) * rotation for x in (q, k))
        )
        keys, values = present = np.concatenate([feeds["past"][..., :4, :], [k, v], np.zeros((2, 2, 2, 2, 8))], 3)
        weights = np.exp(q @ keys.swapaxes(2, 3) / 8**0.5) * np.tri(3, 9, 4)
        y = (weights / weights.sum(-1, keepdims=True) @ values).swapaxes(1, 2).reshape(2, 3, 16)
        return [y.astype(np.float32), present.astype(np.float32)]

    assert_runs_natively(text, {"Rotate": 2}, values={"past_length": 4}, oracle=compute_reference)


def test_float16():
    model = build_group_query("do_rotary=1, local_window_size=6", "past_k past_v Cos Sin")
    feeds = create_feeds(model, [20, 3, 11], 1, 19)
    float16_feeds = {name: x.astype(np.float16) if x.dtype == np.float32 else x for name, x in feeds.items()}
    expected = oracle.run_onnxruntime(model, feeds)
    for item in (*model.graph.input, *model.graph.output):
        if item.type.tensor_type.elem_type == onnx.TensorProto.FLOAT:
            item.type.tensor_type.elem_type = onnx.TensorProto.FLOAT16
    for table in model.graph.initializer:
        table.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(table).astype(np.float16), table.name))
    runner = Runner(model)
    assert all(step.native for step in runner.report.steps), str(runner.report)
    for actual, reference in zip(runner.run(float16_feeds), expected, strict=True):
        np.testing.assert_allclose(actual, reference.astype(np.float16), atol=2e-2, strict=True)
