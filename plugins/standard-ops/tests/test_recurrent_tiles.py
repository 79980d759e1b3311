"""Recurrent kernels that split their work among threads, or skip padded time steps."""

import numpy as np
import oracle
import pytest

import opweld
from opweld import testing
from opweld_native import get_hardware_config


@pytest.mark.parametrize("lengths", [[3, 0, 5, 1, 2, 4, 5], [0] * 7, [50, 9, 0, 1, 49, 2, 7]])
@pytest.mark.parametrize(("direction", "count"), [("reverse", 1), ("bidirectional", 2)])
def test_padding_beyond_longest_sequence(direction, count, lengths):
    text = f"""(float[61,7,11] x, float[{count},76,11] W, float[{count},76,19] R, int32[7] lengths,
        float[{count},7,19] h)
        => (float[] y, float[] last_h)
        {{ y, last_h = LSTM<hidden_size=19, direction="{direction}">(x, W, R, "", lengths, h) }}"""
    values = dict.fromkeys("WR", lambda rng, shape: rng.standard_normal(shape) / 4) | {"lengths": lengths}
    settings = {
        "values": values,
        "oracle": oracle.run_onnxruntime,
        "options": opweld.SessionOptions(5),
        "near_misses": False,
    }
    # Without AVX2, x86 has another kernel.
    kernels = ["packed_recurrent"] if get_hardware_config().lanes > 4 else []
    testing.assert_fuses(text, {}, kernels, tolerance=2e-5 if any(lengths) else 0, **settings)


@pytest.mark.parametrize("value_size", [45, 96])
def test_linear_attention_splits_columns_among_threads(value_size):
    text = f"""(float[1,53,46] q, float[1,53,46] k, float[1,53,{2 * value_size}] v) => (float[] y, float[] state)
        {{ y, state = LinearAttention<q_num_heads=2, kv_num_heads=2, update_rule="linear">(q, k, v) }}"""
    case = testing.parse(text, opset=29)
    (feeds, *_), session = (
        case.requests,
        opweld.InferenceSession(case.model.SerializeToString(), opweld.SessionOptions(5)),
    )
    q, k, v = (feeds[name].reshape(53, 2, -1).swapaxes(0, 1).astype(np.float64) for name in "qkv")
    y, state = session.run(None, feeds)
    expected = (np.tril(q @ k.swapaxes(1, 2)) @ v / 23**0.5).swapaxes(0, 1).reshape(1, 53, -1)
    np.testing.assert_allclose(y, expected, atol=1e-4)
    np.testing.assert_allclose(state[0], k.swapaxes(1, 2) @ v, atol=1e-4)
