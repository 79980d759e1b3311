"""Input conversion and IOBinding, with ONNX Runtime or literal values as the oracle."""

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest

import opweld

HEADER = '<ir_version: 10, opset_import: ["": 21, "ai.onnx.ml": 3]> g '
NEGATE = "(float[n] x) => (float[n] y) { y = Neg(x) }"
ENCODE = '(string[2] x) => (y) { y = ai.onnx.ml.LabelEncoder<keys_strings=["a", "é"], values_int64s=[1, 2]>(x) }'
VECTORIZE = '(map(string, float) x) => (y) { y = ai.onnx.ml.DictVectorizer<string_vocabulary=["a", "é"]>(x) }'
UTF8 = ["é".encode(), b"a"]


def create_session(library, text):
    return library.InferenceSession(onnx.parser.parse_model(HEADER + text).SerializeToString())


def run_identity(library, element_type, x):
    return create_session(library, f"({element_type}[n] x) => (y) {{ y = Identity(x) }}").run(None, {"x": x})[0]


@pytest.mark.parametrize(
    "x",
    [
        np.array(UTF8),
        np.array([UTF8[0], b"a\0junk"]),
        np.array(UTF8, object),
        np.array(["é", "a"], np.dtypes.StringDType()),
        [UTF8[0], "a"],
        [np.array(UTF8[0]), np.bytes_(b"a")],
        opweld.OrtValue.ortvalue_from_numpy(np.array(UTF8)),
    ],
)
def test_byte_strings_are_decoded(x):
    assert create_session(opweld, ENCODE).run(None, {"x": x})[0].tolist() == [2, 1]


def test_byte_strings_in_maps_and_sequences_are_decoded():
    assert create_session(opweld, VECTORIZE).run(None, {"x": {UTF8[0]: 3.0}})[0].tolist() == [[0, 3]]
    session = create_session(opweld, "(seq(string[n]) x, int64 i) => (y) { y = SequenceAt(x, i) }")
    assert session.run(None, {"x": [np.array(UTF8)], "i": 0})[0].tolist() == ["é", "a"]


@pytest.mark.parametrize(
    ("text", "x", "message"), [(ENCODE, [b"\xff", b"a"], "expected UTF-8"), (VECTORIZE, {1: 2.0}, "expected a string")]
)
def test_values_that_can_match_no_category_are_rejected(text, x, message):
    with pytest.raises(opweld.InputError, match=message):
        create_session(opweld, text).run(None, {"x": x})


@pytest.mark.parametrize(
    ("element_type", "x"),
    [
        ("float", [1.5, None, "2.5"]),
        ("float16", [None, True]),
        ("int64", [1.0, 2**63 - 1, "3"]),
        ("uint8", [255.0, True]),
        ("bool", [0, 1.0]),
    ],
)
def test_lossless_list_conversion_matches_onnxruntime(element_type, x):
    expected = run_identity(onnxruntime, element_type, x)
    np.testing.assert_array_equal(run_identity(opweld, element_type, x), expected, strict=True)


@pytest.mark.parametrize(
    ("element_type", "x"), [("int64", [1.5]), ("int64", [None]), ("uint8", [256.0]), ("bool", [2]), ("float", None)]
)
def test_lossy_conversion_is_rejected(element_type, x):
    with pytest.raises(opweld.InputError, match="'x'"):
        run_identity(opweld, element_type, x)


def run_binding(session, binding):
    session.run_with_iobinding(binding)
    return [array.tolist() for array in binding.copy_outputs_to_cpu()]


def run_with_output_feedback(library):
    session = create_session(library, "(float[n] x) => (float[n] y) { y = Add(x, x) }")
    binding = session.io_binding()
    binding.bind_cpu_input("x", np.float32([1, 2, 3]))
    binding.bind_output("y")
    history = [binding.get_outputs()[0].has_value(), run_binding(session, binding)]
    (state,) = binding.get_outputs()
    binding.bind_ortvalue_input("x", state)
    history += [(run_binding(session, binding), state.numpy().tolist()) for _ in range(3)]
    for clear in binding.synchronize_outputs, binding.clear_binding_outputs:
        clear()
        binding.bind_output("y")
        history.append((run_binding(session, binding), state.numpy().tolist()))
    return history


def run_with_modified_inputs(library):
    session, history = create_session(library, NEGATE), []
    for step, is_writable in (1, True), (1, False), (2, True), (-1, False):
        base, binding = np.float32([1, 2, 3, 4]), session.io_binding()
        x = np.lib.stride_tricks.as_strided(base[::step], writeable=is_writable)
        value = library.OrtValue.ortvalue_from_numpy(x)
        binding.bind_cpu_input("x", x)
        binding.bind_output("y")
        base[:] = 9
        history.append((run_binding(session, binding), value.numpy().tolist()))
    return history


def run_with_omitted_feeds(library):
    session = create_session(library, "(float[n] x, float[1] b) => (y) <float[1] b = {5}> { y = Add(x, b) }")
    session.get_inputs()[0].shape[0] = 7
    return session.get_inputs()[0].shape, session.run(None, {"x": [1], "b": None, "other": None})[0].tolist()


def run_with_bfloat16_value(library):
    session, bits = create_session(library, "(bfloat16[2] x) => (y) { y = Cast<to=1>(x) }"), np.uint16([0x3F80, 0])
    value, binding = library.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, 16), session.io_binding()
    binding.bind_ortvalue_input("x", value)
    binding.bind_output("y")
    bits[1] = 0xC000
    return value.data_type(), session.run(None, {"x": value})[0].tolist(), run_binding(session, binding)


@pytest.mark.parametrize(
    "program", [run_with_output_feedback, run_with_modified_inputs, run_with_omitted_feeds, run_with_bfloat16_value]
)
def test_direct_and_routed_sessions_match_onnxruntime(program):
    expected = program(onnxruntime)
    assert program(opweld) == expected
    with opweld.replace_onnxruntime() as route:
        assert program(onnxruntime) == expected
    assert route.sessions == 1


def test_packed_int4_value_is_unpacked():
    value = opweld.OrtValue.ortvalue_from_numpy_with_onnx_type(np.uint8([0xF1, 0x03, 0]), onnx.TensorProto.INT4)
    np.testing.assert_array_equal(value.numpy(), np.array([1, -1, 3], ml_dtypes.int4), strict=True)
    assert value.tensor_size_in_bytes() == 2


def test_shape_change_reallocates_an_output_unless_it_is_preallocated():
    session = create_session(opweld, NEGATE)
    binding = session.io_binding()
    binding.bind_output("y")
    for x in [1, 2], [3, 4, 5]:
        binding.bind_cpu_input("x", np.float32(x))
        assert run_binding(session, binding) == [[-item for item in x]]
    binding.bind_ortvalue_output("y", opweld.OrtValue.ortvalue_from_shape_and_type([2], np.float32))
    with pytest.raises(opweld.InputError, match=r"'y' is float32\[3\], but its buffer is float32\[2\]"):
        session.run_with_iobinding(binding)


def test_outputs_that_alias_inputs_are_computed_from_the_old_values():
    text = "(float[4] a, float[4] b, float[2] head) => (y, z, w) { y = Neg(b) z = Identity(a) w = Add(head, head) }"
    session, a, b = create_session(opweld, text), np.float32([1, 2, 3, 4]), np.float32([5, 6, 7, 8])
    binding = session.io_binding()
    for name, array in ("a", a), ("b", b), ("head", a[:2]):
        binding.bind_cpu_input(name, array)
    binding.bind_ortvalue_output("y", opweld.OrtValue.ortvalue_from_numpy(a))
    binding.bind_ortvalue_output("z", opweld.OrtValue.ortvalue_from_numpy(b))
    binding.bind_output("w")
    assert run_binding(session, binding) == [[-5, -6, -7, -8], [1, 2, 3, 4], [2, 4]]
    assert run_binding(session, binding) == [[-1, -2, -3, -4], [-5, -6, -7, -8], [-10, -12]]
