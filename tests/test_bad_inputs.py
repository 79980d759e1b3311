"""A bad request gives an error that names the cause, and the session still works."""

import contextlib
import pickle

import numpy as np
import onnx
import pytest
from oracle import run_onnxruntime
from resource_limits import limit_resources
from small_models import CONVOLUTIONAL, ENCODER, POSITIONS, VOCABULARY, build_model, make_images, make_tokens

import opweld

VALID_FEEDS = make_tokens(2, 5)


@pytest.fixture(scope="module", params=["default", "onednn", "none"])
def options(request):
    return opweld.SessionOptions(pass_set=request.param)


@pytest.fixture(scope="module")
def encoder(options):
    return opweld.InferenceSession(build_model(ENCODER), options)


@contextlib.contextmanager
def assert_recovers_from(session, valid, error, cause):
    before = session.run(None, valid)
    with limit_resources(), pytest.raises(error, match=cause):
        yield
    np.testing.assert_equal(session.run(None, valid), before)


@pytest.mark.parametrize(
    ("feeds", "cause"),
    [
        ({"idz": VALID_FEEDS["ids"], "mask": VALID_FEEDS["mask"]}, "unknown input 'idz'; did you mean 'ids'"),
        ({"ids": VALID_FEEDS["ids"]}, "input 'mask' is missing"),
        (
            VALID_FEEDS | {"ids": np.float32(VALID_FEEDS["ids"])},
            "'ids' has element type float32; the model takes int64",
        ),
        (VALID_FEEDS | {"ids": [[0.5] * 5] * 2}, "'ids' cannot become an array of int64: 0.5 is not an integer"),
        (VALID_FEEDS | {"ids": VALID_FEEDS["ids"][0]}, r"'ids' has shape \[5\]"),
        (VALID_FEEDS | {"ids": [[1, 2], [3]]}, "'ids' cannot become an array"),
        (VALID_FEEDS | {"ids": [[2**70] * 5] * 2}, "'ids'"),
        (VALID_FEEDS | {"ids": None}, "'ids'"),
        (VALID_FEEDS | {"ids": "some text"}, "'ids'"),
        (VALID_FEEDS | {"ids": np.zeros((2, 5), "datetime64[s]")}, "'ids'"),
        (list(VALID_FEEDS.values()), "dict from names to arrays"),
    ],
)
def test_invalid_feeds_are_rejected(encoder, feeds, cause):
    with assert_recovers_from(encoder, VALID_FEEDS, opweld.InputError, cause):
        encoder.run(None, feeds)


def create_identity_session(declared):
    text = f'<ir_version: 10, opset_import: ["": 21]> g ({declared} x) => ({declared} y) {{ y = Identity(x) }}'
    return opweld.InferenceSession(onnx.parser.parse_model(text))


@pytest.mark.parametrize(
    ("declared", "value"),
    [
        ("uint8[n,m]", [np.array([300, 1])]),
        ("uint8[n,m]", (range(-1, 1),)),
        ("uint8[n]", [np.int64(256)]),
        ("uint8[n]", [np.array(-1, np.int8)]),
        ("int8", 128),
        ("int32[n,m]", [[1], np.array([2**31])]),
        ("int64[n]", [np.uint64(2**63)]),
        ("int64[n]", [-1, 2**63]),
        ("uint64[n]", [np.int64(-1)]),
        ("uint64[n]", [np.int64(-1), 2**63]),
        ("int4[n]", [8]),
        ("float[n]", [1e39]),
        ("float[n]", [10**400]),
        ("float", np.float64(-1e39)),
        ("float16[n,m]", [np.array([70000])]),
        ("bool[n]", [2]),
        ("seq(uint8[n])", [[300]]),
        ("seq(uint8[n])", [np.array([300])]),
        ("optional(uint8[n])", [np.int16(300)]),
    ],
)
def test_out_of_range_number_is_rejected(declared, value):
    with pytest.raises(opweld.InputError, match="input 'x'"):
        create_identity_session(declared).run(None, {"x": value})


@pytest.mark.parametrize(
    ("declared", "value"),
    [
        ("uint8[n]", [np.int64(255), 0, True]),
        ("int64[n]", [2**63 - 1, -(2**63), np.uint64(2**53 + 1)]),
        ("uint64[n]", [1, 2**64 - 1]),
        ("float16[n]", [65504, -np.inf]),
        ("double[n]", [2**70, 0.5]),
        ("int32[n]", []),
    ],
)
def test_number_at_the_range_limit_is_accepted(declared, value):
    assert create_identity_session(declared).run(None, {"x": value})[0].tolist() == value


def test_validation_cache_checks_the_element_type(encoder):
    with assert_recovers_from(encoder, VALID_FEEDS, opweld.InputError, "element type uint64"):
        encoder.run(None, VALID_FEEDS | {"mask": VALID_FEEDS["mask"].astype(np.uint64)})


@pytest.mark.parametrize(("address", "dtype", "shape"), [(0, np.int64, [2]), (8, object, [2]), (8, np.int64, [-2])])
def test_invalid_raw_pointer_is_rejected(encoder, address, dtype, shape):
    with pytest.raises(opweld.InputError, match="address"):
        encoder.io_binding().bind_input("ids", "cpu", 0, dtype, shape, address)


def test_an_unknown_output(encoder):
    with assert_recovers_from(encoder, VALID_FEEDS, opweld.InputError, "unknown output 'z'"):
        encoder.run(["z"], VALID_FEEDS)


@pytest.mark.parametrize("token", [VOCABULARY, -VOCABULARY - 1, 2**31, 2**32, 2**63 - 1, -(2**63)])
@pytest.mark.parametrize("shape", [(1, 1), (9, 100)])
def test_a_token_that_is_not_in_the_vocabulary(encoder, token, shape):
    feeds = make_tokens(*shape)
    feeds["ids"][-1, -1] = token
    with assert_recovers_from(encoder, VALID_FEEDS, opweld.RunError, f"node '.*index {token} .*{VOCABULARY}"):
        encoder.run(None, feeds)


def test_a_sequence_longer_than_the_position_table(encoder):
    assert encoder.run(None, make_tokens(1, POSITIONS))[0].shape[1] == POSITIONS
    with assert_recovers_from(
        encoder, VALID_FEEDS, opweld.RunError, f"node '.*({POSITIONS}.*{POSITIONS + 1}|{POSITIONS + 1}.*{POSITIONS})"
    ):
        encoder.run(None, make_tokens(2, POSITIONS + 1))


@pytest.mark.parametrize("shape", [(2, 4), (2, 6), (3, 5), (2, 0)])
def test_a_mask_of_another_shape(encoder, shape):
    with assert_recovers_from(encoder, VALID_FEEDS, opweld.RunError, "node '"):
        encoder.run(None, VALID_FEEDS | {"mask": np.ones(shape, np.int64)})


def test_a_mask_that_broadcasts_against_its_declared_shape(encoder):
    feeds = VALID_FEEDS | {"mask": VALID_FEEDS["mask"][:1]}
    np.testing.assert_allclose(encoder.run(None, feeds)[0], run_onnxruntime(build_model(ENCODER), feeds)[0], atol=1e-3)


@pytest.mark.parametrize("batch", [2**24, 2**40, 2**56])
def test_a_batch_too_large_for_memory(encoder, batch):
    huge = np.broadcast_to(np.int64(1), (batch, 8))
    with assert_recovers_from(encoder, VALID_FEEDS, opweld.RunError, "node '.*(out of memory|overflows)"):
        encoder.run(None, {"ids": huge, "mask": huge})


def test_an_image_smaller_than_a_window(options):
    session = opweld.InferenceSession(build_model(CONVOLUTIONAL), options)
    with assert_recovers_from(session, make_images(1, 9, 8), opweld.RunError, "node '"):
        session.run(None, make_images(1, 0, 0))


@pytest.mark.parametrize(
    ("op", "valid", "invalid", "cause"),
    [
        ("Reshape", [2, 3], [4, 2], r"\[4, 2\]"),
        ("Reshape", [2, 3], [-1, -1], "-1"),
        ("Reshape", [2, 3], [2**63 - 1, 2**63 - 1, 6], "overflows"),
        ("Reshape", [2, 3], [1] * 64 + [6], "dimensions"),
        ("Expand", [2, 6], [2**32, 2**32, 6], "overflows"),
        ("Expand", [2, 6], [2**40, 6], "out of memory"),
        ("Expand", [2, 6], [-2, 6], "negative"),
        ("Tile", [2], [2**62], "overflow"),
        ("Pad", [1, 1], [2**63 - 1, 2**63 - 1], "pad"),
        ("Gather", [5], [6], "index 6"),
        ("Unsqueeze", [0], [7], "axis 7"),
    ],
)
def test_invalid_shape_inputs_are_rejected(options, op, valid, invalid, cause):
    model = build_model(f"(float[6] x, int64[n] s) => (float[] y) {{ r = {op}(x, s) y = Softmax(r) }}")
    session, x = opweld.InferenceSession(model, options), np.ones(6, np.float32)
    with assert_recovers_from(session, {"x": x, "s": valid}, opweld.RunError, f"node '.*{cause}"):
        session.run(None, {"x": x, "s": invalid})


def make_unaligned(array):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


@pytest.mark.parametrize(
    "convert_layout",
    [
        np.asfortranarray,
        make_unaligned,
        lambda x: x.astype(">f4"),
        lambda x: pickle.loads(pickle.dumps(x)),
        lambda x: np.flip(np.flip(x).copy()),
        lambda x: np.repeat(x, 2, axis=-1)[..., ::2],
        lambda x: np.rec.fromarrays([x, x > 0]).f0,
        np.ma.masked_array,
        np.ndarray.tolist,
    ],
)
def test_an_input_in_any_layout(options, convert_layout):
    session, feeds = opweld.InferenceSession(build_model(CONVOLUTIONAL), options), make_images(2, 9, 7)
    for actual, expected in zip(
        session.run(None, {"x": convert_layout(feeds["x"])}), session.run(None, feeds), strict=True
    ):
        np.testing.assert_allclose(actual, expected, atol=1e-5 * abs(expected).max())
