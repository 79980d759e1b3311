"""GroupQueryAttention with sinks, a bias, scores, a sliding-window cache or an encoded cache, against NumPy."""

import numpy as np
import pytest

import opweld
from opweld.testing import parse

HEADS, KV_HEADS, HEAD_SIZE, WINDOW = 6, 2, 22, 37
CACHE_DTYPES = {"float": np.float32, "float16": np.float16, "int8": np.int8, "uint8": np.uint8}
RNG = np.random.default_rng(0)
SINKS = RNG.standard_normal(HEADS, np.float32)
SCALES = RNG.uniform(0.2, 0.4, (KV_HEADS, 1, HEAD_SIZE)).astype(np.float32)


def create_session(cache_type, attributes="", **options):
    value_type, scales = "float16" if cache_type == "float16" else "float", ""
    if bits := {"int8": 8, "uint8": 4}.get(cache_type):
        attributes += f', kv_cache_bit_width={bits}, k_quant_type="PER_CHANNEL", v_quant_type="PER_CHANNEL"'
        scales = ", scales, scales"
    text = f"""({value_type}[B,T,132] q, {value_type}[B,T,44] k, {value_type}[B,T,44] v, {cache_type}[B,2,P,D] past_k,
        {cache_type}[B,2,P,D] past_v, int32[B] last, int32 total, {value_type}[6] sinks, float[2,1,22] scales)
        => ({value_type}[] y, {cache_type}[] keys, {cache_type}[] values) {{
        y, keys, values = com.microsoft.GroupQueryAttention<num_heads=6, kv_num_heads=2, local_window_size={WINDOW}
            {attributes}>(q, k, v, past_k, past_v, last, total, "", "", "", "", sinks{scales}) }}"""
    return opweld.InferenceSession(parse(text).model.SerializeToString(), opweld.SessionOptions(**options))


def create_tokens(cache_type, batch_size, token_count):
    """Returns [batch, heads, tokens, size] in the cache's format, and the values that it represents."""
    shape = (batch_size, KV_HEADS, token_count, HEAD_SIZE)
    if cache_type.startswith("float"):
        x = RNG.standard_normal(shape).astype(CACHE_DTYPES[cache_type])
        return x, x
    integers = RNG.integers(-8, 8, shape)
    encoded = integers if cache_type == "int8" else integers[..., ::2] + 8 + (integers[..., 1::2] + 8) * 16
    return encoded.astype(CACHE_DTYPES[cache_type]), (integers * SCALES).astype(np.float32)


def merge_heads(x):
    return np.ascontiguousarray(x.swapaxes(1, 2).reshape(len(x), x.shape[2], -1))


def compute_reference(q, keys, values, sinks):
    """One sequence, whose last tokens are the queries."""
    keys, values = (np.repeat(x, HEADS // KV_HEADS, 0).astype(np.float64) for x in (keys, values))
    distances = np.arange(keys.shape[1])[-q.shape[1] :, None] - np.arange(keys.shape[1])
    weights = np.exp(q @ keys.swapaxes(1, 2) / HEAD_SIZE**0.5) * ((distances >= 0) & (distances < WINDOW))
    return weights @ values / (weights.sum(-1, keepdims=True) + np.exp(sinks.astype(np.float64))[:, None, None])


def run_steps(session, cache_type, capacity, token_counts):
    """Decodes in bound caches, and checks each output. Returns the key cache and all encoded keys."""
    (encoded_keys, keys), (_, values) = (create_tokens(cache_type, 3, sum(token_counts)) for _ in "kv")
    binding, total, sinks = session.io_binding(), 0, SINKS.astype(keys.dtype)
    padding = np.nan if cache_type.startswith("float") else 77
    caches = [np.full((3, KV_HEADS, capacity, encoded_keys.shape[3]), padding, encoded_keys.dtype) for _ in "kv"]
    for count in token_counts:
        total += count
        q = RNG.standard_normal((3, HEADS, count, HEAD_SIZE)).astype(keys.dtype)
        feeds = {"q": q, "k": keys[:, :, total - count : total], "v": values[:, :, total - count : total]}
        feeds = {name: merge_heads(x) for name, x in feeds.items()} | {"sinks": sinks, "scales": SCALES}
        for name, x in (feeds | {"last": np.full(3, total - 1, np.int32), "total": np.array(total, np.int32)}).items():
            binding.bind_cpu_input(name, x)
        binding.bind_output("y")
        for past, present, cache in zip(("past_k", "past_v"), ("keys", "values"), caches, strict=True):
            buffer = opweld.OrtValue.ortvalue_from_numpy(cache)
            binding.bind_ortvalue_input(past, buffer)
            binding.bind_ortvalue_output(present, buffer)
        session.run_with_iobinding(binding)
        expected = [compute_reference(q[i], keys[i, :, :total], values[i, :, :total], sinks) for i in range(3)]
        tolerance = 2e-3 if cache_type == "float16" else 1e-5
        np.testing.assert_allclose(binding.get_outputs()[0].numpy(), merge_heads(np.stack(expected)), atol=tolerance)
    return caches[0], encoded_keys


@pytest.mark.parametrize("attributes", ["", ", sliding_window_cache=1"])
@pytest.mark.parametrize("cache_type", CACHE_DTYPES)
def test_bound_cache_is_updated_in_place(cache_type, attributes):
    session = create_session(cache_type, attributes)
    assert [step.kernel for step in session.explain().steps if "Cache" in step.op] == ["kv_cache_attention"]
    cache, expected = run_steps(session, cache_type, 120, [50, 1, 3, 29, 1])
    np.testing.assert_array_equal(cache[:, :, :84], expected)
    assert (cache[:, :, 84:] != 0).all()  # a copy would have zeros there


@pytest.mark.parametrize("disabled", [[], ["kv_cache_attention"]])
@pytest.mark.parametrize("capacity", [WINDOW, WINDOW + 4])
@pytest.mark.parametrize("cache_type", ["float", "uint8"])
def test_sliding_window_evicts_tokens(cache_type, capacity, disabled):
    session = create_session(cache_type, ", sliding_window_cache=1", disabled_passes=disabled)
    run_steps(session, cache_type, capacity, [35, *[1] * 13, 3, 1, 50, 2, 1])


def create_biased_session(cache_type, attributes, has_bias, has_sinks, **options):
    bias, sinks = "bias" if has_bias else '""', "sinks" if has_sinks else '""'
    scores = ", scores" if "qk_output" in attributes else ""
    text = f"""({cache_type}[B,T,132] q, {cache_type}[B,T,44] k, {cache_type}[B,T,44] v, {cache_type}[B,2,P,22] past_k,
        {cache_type}[B,2,P,22] past_v, int32[B] last, int32 total, {cache_type}[1,6,T,L] bias, {cache_type}[6] sinks)
        => (y, keys, values{scores}) {{
        y, keys, values{scores} = com.microsoft.GroupQueryAttention<num_heads=6, kv_num_heads=2 {attributes}>
            (q, k, v, past_k, past_v, last, total, "", "", "", {bias}, {sinks}) }}"""
    return opweld.InferenceSession(parse(text).model.SerializeToString(), opweld.SessionOptions(**options))


def create_biased_feeds(cache_type, capacity, token_count, total):
    """The padding of the caches is NaN."""
    shapes = {"q": (3, token_count, 132), "k": (3, token_count, 44), "v": (3, token_count, 44), "sinks": (HEADS,)}
    shapes |= {"bias": (1, HEADS, token_count, total)} | dict.fromkeys(("past_k", "past_v"), (3, 2, capacity, 22))
    feeds = {name: RNG.standard_normal(shape).astype(CACHE_DTYPES[cache_type]) for name, shape in shapes.items()}
    feeds["past_k"][:, :, total - token_count :] = feeds["past_v"][:, :, total - token_count :] = np.nan
    return feeds | {"last": np.full(3, total - 1, np.int32), "total": np.array(total, np.int32)}


@pytest.mark.parametrize("cache_type", ["float", "float16"])
@pytest.mark.parametrize(
    ("attributes", "has_bias", "has_sinks"),
    [
        ("", True, False),
        (", qk_output=1", False, False),
        (f", qk_output=1, softcap=3.0, local_window_size={WINDOW}", True, True),
        (", qk_output=2", True, False),
        (f", qk_output=2, softcap=3.0, local_window_size={WINDOW}", False, True),
        (f", sliding_window_cache=1, local_window_size={WINDOW}", True, False),
    ],
)
def test_bias_and_scores_do_not_touch_unused_capacity(cache_type, attributes, has_bias, has_sinks):
    session, total = create_biased_session(cache_type, attributes, has_bias, has_sinks), 71
    for token_count in 1, 29:
        feeds, binding = create_biased_feeds(cache_type, 101, token_count, total), session.io_binding()
        for name, x in feeds.items():
            binding.bind_cpu_input(name, x)
        for output in session.get_outputs():
            binding.bind_output(output.name)
        for past, present in ("past_k", "keys"), ("past_v", "values"):
            binding.bind_ortvalue_output(present, opweld.OrtValue.ortvalue_from_numpy(feeds[past]))
        session.run_with_iobinding(binding)
        y, keys, values, *actual_scores = binding.copy_outputs_to_cpu()
        assert np.isnan(keys[:, :, total:]).all()  # a copy would have zeros there
        np.testing.assert_array_equal(merge_heads(keys[:, :, total - token_count : total]), feeds["k"])

        keys, values = (np.repeat(x[:, :, :total], 3, 1).astype(np.float64) for x in (keys, values))
        scores = feeds["q"].reshape(3, -1, HEADS, HEAD_SIZE).swapaxes(1, 2) @ keys.swapaxes(2, 3) / HEAD_SIZE**0.5
        scores = (3 * np.tanh(scores / 3) if "softcap" in attributes else scores) + feeds["bias"] * has_bias
        distances = np.arange(total)[-token_count:, None] - np.arange(total)
        in_bounds = (distances >= 0) & (distances < (WINDOW if "window" in attributes else total))
        weights = np.exp(scores) * in_bounds
        weights /= weights.sum(-1, keepdims=True) + np.exp(feeds["sinks"].astype(np.float64))[:, None, None] * has_sinks
        tolerance = 4e-3 if cache_type == "float16" else 1e-5
        np.testing.assert_allclose(y, merge_heads(weights @ values), atol=tolerance)
        for actual in actual_scores:
            np.testing.assert_allclose(
                actual, weights if "qk_output=2" in attributes else scores * in_bounds, atol=tolerance
            )


def test_bias_with_too_few_columns_raises():
    feeds = create_biased_feeds("float", 101, 1, 71)
    with pytest.raises(opweld.RunError, match=r"at least 71 columns, one per key; got shape \[1, 6, 1, 70\]"):
        create_biased_session("float", "", True, False).run(None, feeds | {"bias": feeds["bias"][..., :70]})


def test_float16_step_casts_only_the_queries_and_the_output():
    steps = create_biased_session("float16", "", False, False).explain().steps
    assert [step.op for step in steps].count("Cast") == 2 + 1  # the third converts the total length to int64
