"""Attention's tiles depend on the session's thread count."""

import numpy as np
import pytest

import opweld
from opweld.testing import parse

CAUSAL_ATTENTION = """(float[B,6,T,20] q, float[B,2,S,20] k, float[B,2,S,12] v, int64[B] lengths) => (float[] y)
    { y = Attention<is_causal=1>(q, k, v, "", "", "", lengths) }"""


@pytest.mark.parametrize("thread_count", [2, 7, 64])
def test_tiles_cover_all_queries_and_keys(thread_count):
    options = opweld.SessionOptions()
    options.intra_op_num_threads = thread_count
    session = opweld.InferenceSession(parse(CAUSAL_ATTENTION, opset=24).model.SerializeToString(), options)
    rng = np.random.default_rng(0)
    for batch_size, query_count, key_count in (1, 1, 1301), (3, 3, 517), (1, 61, 83), (1, 401, 403):
        shapes = (6, query_count, 20), (2, key_count, 20), (2, key_count, 12)
        q, k, v = (rng.standard_normal((batch_size, *shape), np.float32) for shape in shapes)
        (actual,) = session.run(None, {"q": q, "k": k, "v": v, "lengths": np.full(batch_size, key_count)})
        weights = np.exp(q @ k.repeat(3, 1).swapaxes(2, 3) / 20**0.5)
        weights = weights * np.tri(query_count, key_count, key_count - query_count)
        np.testing.assert_allclose(actual, weights / weights.sum(-1, keepdims=True) @ v.repeat(3, 1), atol=1e-5)
