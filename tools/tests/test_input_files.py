"""Input files as pandas, NumPy and spreadsheets save them, and generated inputs."""

import numpy as np
import onnx
import pytest

from opweld import InputError
from opweld_tools.feeds import create_feeds

HEADER = '<ir_version: 10, opset_import: ["": 18]>'
MATRIX = onnx.parser.parse_model(HEADER + "g (float[n, 3] x) => (y) { y = Relu(x) }")
COLUMNS = onnx.parser.parse_model(
    HEADER + "g (float[n, 1] age, string[n] city) => (y, z) { y = Relu(age)  z = Identity(city) }"
)


def read_text(tmp_path, model, name, text):
    (tmp_path / name).write_bytes(text.encode())
    return create_feeds(model.SerializeToString(), [str(tmp_path / name)])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("plain.csv", "1,2.5,\n4,5,-6\n"),
        ("header.csv", "\ufeffa;b;c\r\n1;2.5;\r\n4;5;-6\r\n;;\r\n"),
        ("pandas.csv", ",a,b,c\n0,1,2.5,\n1,4,5,-6\n"),
        ("trailing.csv", "x,y,z,\n1,2.5,,\n4,5,-6,\n"),
        ("tabs.tsv", "a\tb\tc\n1\t2.5\tnan\n4\t5\t-6"),
        ("lists.jsonl", "[1, 2.5, NaN]\n\n[4, 5, -6]\n"),
        ("objects.jsonl", '{"x": [1, 2.5, "NaN"], "label": 0}\r\n{"x": [4, 5, -6], "label": 1}'),
    ],
)
def test_rows_form_one_matrix(name, text, tmp_path):
    expected = np.float32([[1, 2.5, np.nan], [4, 5, -6]])
    np.testing.assert_array_equal(read_text(tmp_path, MATRIX, name, text)["x"], expected, strict=True)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("table.csv", 'City,label,age\n"Oslo, N",0,31\n007,1,4.5\n'),
        ("records.json", '[{"city": "Oslo, N", "age": 31}, {"age": 4.5, "city": "007"}]'),
    ],
)
def test_columns_are_assigned_by_name(name, text, tmp_path):
    feeds = {key: value.tolist() for key, value in read_text(tmp_path, COLUMNS, name, text).items()}
    assert feeds == {"age": [[31], [4.5]], "city": ["Oslo, N", "007"]}


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("ragged.csv", "1,2,3\n4,5\n", "line 2 has 2 columns; expected 3"),
        ("ambiguous.csv", "0,1,2\n4,5,6\n", "may be data or a header"),
        ("decimal_commas.csv", "1,5;2;3\n", "'1,5'"),
        ("header_only.csv", "a,b,c\n", "below the header"),
        ("empty.csv", "", "at least one row"),
        ("truncated.jsonl", "[1, 2, 3]\n[4, 5", "in line 2"),
    ],
)
def test_malformed_table_is_refused(name, text, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read_text(tmp_path, MATRIX, name, text)


def test_unnamed_arrays_without_batch_axis_fill_inputs_in_order(tmp_path):
    model = onnx.parser.parse_model(HEADER + "g (float[n, 3] a, float[n, 2] b) => (y) { y = Concat<axis = 1>(a, b) }")
    np.savez(tmp_path / "request.npz", [1, 2, 3], [4, 5])
    feeds = create_feeds(model.SerializeToString(), [str(tmp_path / "request.npz")])
    assert {name: value.tolist() for name, value in feeds.items()} == {"a": [[1, 2, 3]], "b": [[4, 5]]}


@pytest.mark.parametrize(("padding", "expected"), [(1, 10), (0, 11)])
def test_generated_length_fits_position_table_after_strided_convolution(padding, expected):
    text = f"""g (float[batch, features, frames] x) => (y)
        <float[1, 2, 3] w = {{1, 2, 3, 4, 5, 6}}, float[5, 1] positions = {{1, 2, 3, 4, 5}}> {{
        a = Conv<strides = [2], pads = [{padding}, {padding}]>(x, w)  b = Erf(a)  c = Mul(a, b)
        d = Transpose<perm = [0, 2, 1]>(c)  y = Add(d, positions) }}"""
    assert create_feeds(onnx.parser.parse_model(HEADER + text).SerializeToString())["x"].shape == (1, 2, expected)


def test_generated_scalar_divisor_is_one():
    text = "g (float[n] x, float[1] rate, float[1] gain) => (y) { scaled = Mul(x, gain) y = Div(scaled, rate) }"
    feeds = create_feeds(onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 18]> {text}'))
    assert feeds["gain"][0] < feeds["rate"][0] == 1


def test_records_may_have_other_keys_and_null_numbers(tmp_path):
    feeds = read_text(tmp_path, COLUMNS, "a.jsonl", '{"age": null, "city": "a"}\n{"age": 2, "city": "b", "id": 7}')
    np.testing.assert_equal(feeds, {"age": [[np.nan], [2]], "city": ["a", "b"]})
    with pytest.raises(InputError, match="null for the input 'city'"):
        read_text(tmp_path, COLUMNS, "a.jsonl", '{"age": 1, "city": null}')
