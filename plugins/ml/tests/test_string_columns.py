"""Imputers and encoders of string columns, as skl2onnx emits them, against ONNX Runtime."""

import numpy as np
import onnx.parser
import pytest
from oracle import run_onnxruntime

import opweld

pytestmark = pytest.mark.no_rerun

TEXTS = ["", "a", "b", "c", "é", "missing", "unseen", "nan"]
CATEGORIES = 'cats_strings=["b", "a", "missing", "é", "a"]'
COLUMN = "c = ai.onnx.ml.ArrayFeatureExtractor(x, i)"
MASK = """m = ai.onnx.ml.LabelEncoder<keys_strings=["", "nan"], values_int64s=[1, 2], default_int64=0>(c)
    b = Cast<to=9>(m)"""
IMPUTER = f"{COLUMN} {MASK} f = Where(b, fill, c)"
ONE_HOT = f"y = ai.onnx.ml.OneHotEncoder<{CATEGORIES}>"
ORDINAL = 'y = ai.onnx.ml.LabelEncoder<keys_strings=["a", "missing", "c"], values_floats=[3.0, 4.0, 5.0]>'
RENAME = 'ai.onnx.ml.LabelEncoder<keys_strings=["c", "b"], values_strings=["a", ""], default_string="missing">'


def build_model(nodes):
    return onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 20, "ai.onnx.ml": 3]>
        g (string[n,3] x, string[n,2] z) => (y) <string[1] fill = {{"missing"}}, string empty = {{""}},
        int64[1] i = {{1}}, int64[2] two = {{-1, 0}}, int64[1] flat = {{-1}}, int64[2] pairs = {{-1, 2}}>
        {{ {nodes} }}""")


def draw_feeds(row_count, texts=TEXTS):
    rng = np.random.default_rng(0)
    return {name: rng.choice(np.array(texts, object), (row_count, width)) for name, width in (("x", 3), ("z", 2))}


@pytest.mark.parametrize("disabled", [[], ["find_strings"]])
@pytest.mark.parametrize(
    ("nodes", "is_fused"),
    [
        (f"{IMPUTER} {ONE_HOT}(f)", True),
        (f"{IMPUTER} r = Reshape(f, flat) {ORDINAL}(r)", True),
        (f"{IMPUTER} j = Concat<axis=1>(z, f) g = Gather<axis=1>(j, two) {ONE_HOT}(g)", True),
        (f"b = Equal(empty, x) f = Where(b, fill, x) {ONE_HOT}(f)", True),
        (f"{COLUMN} {MASK} f = Where(b, c, fill) {ORDINAL}(f)", True),
        (f"c = {RENAME}(x) {MASK} f = Where(b, x, c) {ONE_HOT}(f)", True),
        (f"{COLUMN} y = {RENAME}(c)", True),
        (f"{COLUMN} {MASK} y = Where(b, z, fill)", True),
        (f"{COLUMN} b = Equal(c, empty) f = Where(b, fill, z) {ONE_HOT}(f)", False),
        (f"j = Concat<axis=0>(x, x) {ONE_HOT}(j)", False),
        (f"j = Concat<axis=1>(x, x) r = Reshape(j, pairs) {ONE_HOT}(r)", False),
        (f"{ONE_HOT}(x)", False),
    ],
)
def test_string_steps_are_one_lookup(nodes, is_fused, disabled):
    model = build_model(nodes)
    session = opweld.InferenceSession(model.SerializeToString(), opweld.SessionOptions(disabled_passes=disabled))
    assert ("FindStrings" in [step.op for step in session.explain().steps]) == (is_fused and not disabled)
    for row_count in 1, 41:
        feeds = draw_feeds(row_count)
        np.testing.assert_array_equal(session.run(None, feeds)[0], run_onnxruntime(model, feeds)[0], strict=True)


def test_unknown_category_is_named():
    model = build_model(f"{IMPUTER} y = ai.onnx.ml.OneHotEncoder<{CATEGORIES}, zeros=0>(f)")
    session, feeds = opweld.InferenceSession(model.SerializeToString()), draw_feeds(7, ["", "a", "nan"])
    assert [step.op for step in session.explain().steps] == ["FindStrings", "ai.onnx.ml.OneHotEncoder"]
    np.testing.assert_array_equal(session.run(None, feeds)[0], run_onnxruntime(model, feeds)[0], strict=True)
    assert session.run(None, draw_feeds(0))[0].shape == (0, 1, 5)
    with pytest.raises(opweld.RunError, match="OneHotEncoder node 'y': the input 'unseen' is not one of cats_strings"):
        session.run(None, draw_feeds(7, ["unseen"]))


def test_unequal_row_counts_raise():
    session = opweld.InferenceSession(build_model(f"j = Concat<axis=1>(x, z) {ONE_HOT}(j)").SerializeToString())
    with pytest.raises(opweld.RunError, match=r"expected an input of 4 rows .* got shape \(5, 2\)"):
        session.run(None, draw_feeds(4) | {"z": draw_feeds(5)["z"]})
