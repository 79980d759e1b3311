"""Each operator against ONNX Runtime. The reference tree kernel is tested with the fast one, in plugins/trees."""

import itertools
import os
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

import opweld

TRANSFORMS = ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"]
DTYPES = [np.float32, np.float64, np.int64, np.int32]
STRINGS = np.array([["b", "é", "z"], ["", "a", "b"]], object)


def make_type(value, has_shape):
    if isinstance(value, dict):
        key, value = (helper.np_dtype_to_tensor_dtype(np.array(item).dtype) for item in next(iter(value.items())))
        return helper.make_map_type_proto(key, helper.make_tensor_type_proto(value, []))
    return helper.make_tensor_type_proto(
        helper.np_dtype_to_tensor_dtype(value.dtype), value.shape if has_shape else None
    )


def make_model(op, inputs, attrs, has_shape=True, version=4):
    names, outputs = [f"x{index}" for index in range(len(inputs))], ["y", "z"][: 1 + op.endswith("Classifier")]
    node = helper.make_node(op, names, outputs, domain="ai.onnx.ml", **attrs)
    declared = [helper.make_value_info(name, make_type(x, has_shape)) for name, x in zip(names, inputs, strict=True)]
    graph = helper.make_graph([node], "g", declared, [*map(helper.make_empty_tensor_value_info, outputs)])
    opsets = [helper.make_opsetid("", 20), helper.make_opsetid("ai.onnx.ml", version)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString(), dict(
        zip(names, inputs, strict=True)
    )


def run_operator(op, *inputs, has_shape=True, **attrs):
    source, feeds = make_model(op, inputs, attrs, has_shape)
    return opweld.InferenceSession(source).run(None, feeds)


def assert_outputs_equal(outputs, expected):
    for actual, reference in zip(outputs, expected, strict=True):
        if isinstance(reference, list):
            assert [list(row.items()) for row in actual] == [list(row.items()) for row in reference]
        elif reference.dtype.kind == "f":
            max_magnitude = np.abs(reference[np.isfinite(reference)]).max(initial=0)
            np.testing.assert_allclose(actual, reference, rtol=0, atol=1e-4 * max_magnitude, strict=True)
        else:
            np.testing.assert_array_equal(actual, reference, strict=True)


def assert_matches_onnxruntime(op, *inputs, version=4, **attrs):
    """Checks static shapes with fusions, and unknown shapes without. Returns {kernel name: is native}."""
    source, feeds = make_model(op, inputs, attrs, version=version)
    expected = onnxruntime.InferenceSession(source).run(None, feeds)
    shapeless = make_model(op, inputs, attrs, False, version)[0]
    assert_outputs_equal(
        opweld.InferenceSession(shapeless, opweld.SessionOptions(pass_set="none")).run(None, feeds), expected
    )
    session = opweld.InferenceSession(source)
    assert_outputs_equal(session.run(None, feeds), expected)
    return {step.kernel: step.native for step in session.explain().steps}


def make_random_array(dtype, *shape, seed=0):
    return (np.random.default_rng([seed, *shape]).normal(size=shape) * 3).astype(dtype)


def make_random_floats(count, scale=1.0, seed=1):
    return (make_random_array(np.float32, count, seed=seed) * scale).tolist()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(5, 3), (3,), (0, 3)])
def test_scalers_and_normalizers(dtype, shape):
    x = make_random_array(dtype, *shape)
    x[1:2] = 0
    for count in 1, 3:
        assert all(
            assert_matches_onnxruntime(
                "Scaler", x, offset=make_random_floats(count), scale=make_random_floats(count, 0.1, seed=2)
            ).values()
        )
    for norm in "MAX", "L1", "L2":
        assert all(assert_matches_onnxruntime("Normalizer", x, norm=norm).values())


def test_scaler_preserves_rounding_order_and_float64_precision():
    x, offset, scale = (
        make_random_array(np.float32, 500, 3),
        np.float32(make_random_floats(3)),
        np.float32(make_random_floats(3, seed=2)),
    )
    assert (run_operator("Scaler", x, offset=offset.tolist(), scale=scale.tolist())[0] == (x - offset) * scale).all()
    assert run_operator("Scaler", np.float64([[1e8 + 1]]), offset=[1e8], scale=[2.0])[0].tolist() == [[2]]


def test_imputers_and_binarizers():
    x = np.float32([[np.nan, 0, 2], [1, np.nan, -np.inf]])
    for replaced, values in itertools.product([np.nan, 0.0], [[7.0], [7.0, 8.0, 9.0]]):
        assert_matches_onnxruntime("Imputer", x, replaced_value_float=replaced, imputed_value_floats=values)
    assert_matches_onnxruntime(
        "Imputer", np.int64([[-1, 2], [3, -1]]), replaced_value_int64=-1, imputed_value_int64s=[2**60 + 1, 5]
    )
    assert_matches_onnxruntime("Binarizer", np.float32([[0.5, 0.6, -1]]), threshold=0.5)
    assert_outputs_equal(run_operator("Binarizer", np.int64([-1, 0, 1]), threshold=-0.5), [np.int64([0, 1, 1])])


def test_feature_extractor_and_vectorizer():
    for x in (
        make_random_array(np.float32, 2, 3),
        make_random_array(np.int64, 3),
        make_random_array(np.float64, 2, 4, 3),
        STRINGS,
        STRINGS[0],
    ):
        for indices in 1, [2, 0, 2], [[1], [0]]:
            assert_matches_onnxruntime("ArrayFeatureExtractor", x, np.array(indices))
    parts = (
        make_random_array(np.float32, 2, 3),
        make_random_array(np.float32, 2, 1),
        make_random_array(np.float32, 2, 2, 2),
    )
    assert_matches_onnxruntime("FeatureVectorizer", *parts, inputdimensions=[2, 3, 4])
    assert_matches_onnxruntime("FeatureVectorizer", make_random_array(np.int64, 3), inputdimensions=[3])


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_linear_models(transform):
    x = make_random_array(np.float32, 7, 5)
    x[0] = 0
    for count in 1, 3:
        attrs = {
            "coefficients": make_random_floats(5 * count, 0.005),
            "intercepts": [0.4, 0.0, 0.6][:count],
            "post_transform": transform,
        }
        if count > 1 or transform != "LOGISTIC":  # ONNX Runtime omits that one
            assert all(assert_matches_onnxruntime("LinearRegressor", x, targets=count, **attrs).values())
        if (count > 1 and transform != "SOFTMAX_ZERO") or transform == "LOGISTIC":  # the others: see the next test
            assert all(
                assert_matches_onnxruntime(
                    "LinearClassifier", x, classlabels_ints=[9, 4, 6][: max(count, 2)], **attrs
                ).values()
            )


@pytest.mark.parametrize("transform", TRANSFORMS[:4])
def test_the_label_is_the_class_with_the_highest_output(transform):
    x, attrs = np.float32([[-2], [0.3], [4]]), {"post_transform": transform, "classlabels_ints": [0, 1]}
    labels, scores = run_operator("LinearClassifier", x, coefficients=[1.0], intercepts=[0.0], **attrs)
    margins = x * np.float32([-1, 1])
    expected = margins if transform == "NONE" else 1 / (1 + np.exp(-margins * (1 if transform == "LOGISTIC" else 2)))
    assert_outputs_equal([labels, scores], [np.int64([0, 1, 1]), expected])
    labels, scores = run_operator("LinearClassifier", x, coefficients=[0.0, 1.0], intercepts=[0.0, 0.0], **attrs)
    assert labels.tolist() == scores.argmax(1).tolist() == [transform == "SOFTMAX_ZERO", 1, 1]
    if transform != "NONE":
        labels, scores = run_operator(
            "SVMClassifier", make_random_array(np.float32, 39, 5), **CLASSIFIER, post_transform=transform
        )
        assert labels.tolist() == scores.argmax(1).tolist()


def test_logistic_applies_to_one_target():
    linear = {"coefficients": make_random_floats(5, 0.1)}
    svm = make_svm_attrs([6]) | {"n_supports": 6}
    for op, attrs in ("LinearRegressor", linear), ("SVMRegressor", linear | {"rho": [0.5]}), ("SVMRegressor", svm):
        (margins,) = run_operator(op, X, **attrs)
        assert_outputs_equal(run_operator(op, X, post_transform="LOGISTIC", **attrs), [1 / (1 + np.exp(-margins))])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(7, 5), (5,)])
def test_linear_classifiers_with_string_labels(dtype, shape):
    for count in 1, 2:
        attrs = {
            "coefficients": make_random_floats(5 * count),
            "intercepts": make_random_floats(count),
            "post_transform": "LOGISTIC",
        }
        assert_matches_onnxruntime(
            "LinearClassifier", make_random_array(dtype, *shape), classlabels_strings=["no", "sí"], **attrs
        )


KERNEL_TYPES = [("LINEAR", 3), ("RBF", 3), ("SIGMOID", 3), ("POLY", 3), ("POLY", 2), ("POLY", 5), ("POLY", 2.5)]


def make_svm_attrs(counts, kernel_type="RBF", degree=3, features=5):
    classes, total = len(counts), sum(counts)
    return {
        "kernel_type": kernel_type,
        "kernel_params": [0.003 if kernel_type == "POLY" else 0.01, 0.9, float(degree)],
        "support_vectors": make_random_floats(total * features),
        "coefficients": make_random_floats(total * max(classes - 1, 1), 0.1, seed=2),
        "rho": make_random_floats(max(classes * (classes - 1) // 2, 1), 0.1),
    }


@pytest.mark.parametrize(("kernel_type", "degree"), KERNEL_TYPES)
@pytest.mark.parametrize("counts", [[3, 4], [30, 1, 50], [9, 8, 7, 6, 5]])
def test_support_vector_machines(kernel_type, degree, counts):
    x, attrs = make_random_array(np.float32, 39, 5), make_svm_attrs(counts, kernel_type, degree)
    attrs |= {"vectors_per_class": counts, "classlabels_ints": [8, 3, 5, 1, 2][: len(counts)]}
    pairs = len(attrs["rho"])
    assert assert_matches_onnxruntime("SVMClassifier", x, **attrs) == {"svm": True}
    assert_matches_onnxruntime(
        "SVMClassifier", x, prob_a=[-0.7] * pairs, prob_b=make_random_floats(pairs, 0.1), **attrs
    )
    assert_matches_onnxruntime(
        "SVMRegressor",
        x,
        n_supports=sum(counts),
        one_class=len(counts) == 2,
        **make_svm_attrs([sum(counts)], kernel_type, degree),
    )


@pytest.mark.parametrize("isa", ["AVX2", "SSE41"])
@pytest.mark.no_rerun
def test_other_instruction_sets(isa):
    script = f"""import runpy; tests = runpy.run_path({__file__!r})
for kernel_type in tests["KERNEL_TYPES"][1:4]: tests["test_support_vector_machines"](*kernel_type, [30, 1, 50])"""
    subprocess.run([sys.executable, "-c", script], env=os.environ | {"ONEDNN_MAX_CPU_ISA": isa}, check=True)


@pytest.mark.parametrize("dtype", DTYPES)
def test_svm_input_types_string_labels_and_linear_mode(dtype):
    string_label_attrs = {"classlabels_strings": ["a", "b", "c"], "post_transform": "SOFTMAX"}
    for x in make_random_array(dtype, 7, 5), make_random_array(dtype, 5):
        assert_matches_onnxruntime(
            "SVMClassifier", x, vectors_per_class=[2, 3, 4], **make_svm_attrs([2, 3, 4]), **string_label_attrs
        )
        assert_matches_onnxruntime(
            "SVMClassifier",
            x,
            coefficients=make_random_floats(15),
            rho=[0.5],
            kernel_params=[0.0] * 3,
            **string_label_attrs,
        )
    assert_matches_onnxruntime(
        "SVMRegressor",
        make_random_array(np.float32, 7, 5),
        coefficients=make_random_floats(5),
        rho=[0.5],
        kernel_params=[0.0] * 3,
    )


def test_distances_do_not_cancel_far_from_the_origin():
    attrs = make_svm_attrs([6]) | {"kernel_params": [0.1, 0.0, 0.0]}
    attrs["support_vectors"] = [value + 1e4 for value in attrs["support_vectors"]]
    assert_matches_onnxruntime("SVMRegressor", make_random_array(np.float32, 7, 5) + 1e4, n_supports=6, **attrs)


KEYS = {"strings": ["a", "é", "", "a"], "int64s": [-3, 2**53 + 1, 0, -3], "floats": [np.nan, 0.5, 0.0, 0.5]}
INPUTS = {
    "strings": STRINGS,
    "int64s": np.int64([[2**53, 2**53 + 1], [-3, 0]]),
    "floats": np.float32([-np.nan, -0.0, 0.5, 1]),
}


@pytest.mark.parametrize(("keys", "values"), list(itertools.product(KEYS, KEYS)))
def test_label_encoders(keys, values):
    attrs = {f"keys_{keys}": KEYS[keys], f"values_{values}": KEYS[values][::-1]}
    assert assert_matches_onnxruntime("LabelEncoder", INPUTS[keys], **attrs) == {
        "label_encoder": "strings" not in (keys, values)
    }
    if keys != "floats":  # ONNX Runtime finds NaN only from version 4
        assert_matches_onnxruntime(
            "LabelEncoder", INPUTS[keys], version=2, default_int64=7, default_float=0.25, default_string="?", **attrs
        )


def test_label_encoder_tensor_attributes_and_version_1():
    tensors = {
        "keys_tensor": np.float64([0.1, np.nan]),
        "values_tensor": np.float64([1e300, 2]),
        "default_tensor": np.float64([5]),
    }
    attrs = {name: numpy_helper.from_array(array) for name, array in tensors.items()}
    assert_matches_onnxruntime("LabelEncoder", np.float64([np.nan, 0.1, np.float32(0.1)]), **attrs)
    int16_attrs = {
        "values_tensor": numpy_helper.from_array(np.int16([3, 4])),
        "default_tensor": numpy_helper.from_array(np.int16([9])),
    }
    assert_matches_onnxruntime("LabelEncoder", STRINGS, keys_strings=["a", "b"], **int16_attrs)
    assert_outputs_equal(
        run_operator("LabelEncoder", np.int64([6, 5, 4]), keys_int64s=[5, 6], **int16_attrs), [np.int16([4, 3, 9])]
    )
    for x in STRINGS, np.int64([0, 5, 1, -1]):
        assert_matches_onnxruntime("LabelEncoder", x, version=1, classes_strings=["b", "a", "b"])
        assert_matches_onnxruntime(
            "CategoryMapper", x, cats_strings=["b", "a", "b"], cats_int64s=[5, 0, 5], default_int64=-7
        )


def test_encoders_convert_non_strings_and_accept_strided_inputs():
    x = np.array([[np.nan, "a", 7], [None, "nan", "b"]], object)
    for part in x, x.T, x[:, ::-2], x[:0], x[0, 1, ...]:
        assert_matches_onnxruntime("OneHotEncoder", part.copy(), cats_strings=["a", "nan", "None", "7"])
        expected = np.vectorize({"nan": "x", "None": "y"}.get, [object])(part.astype(str), "_Unused")
        assert_outputs_equal(
            run_operator("LabelEncoder", part, keys_strings=["nan", "None"], values_strings=["x", "y"]), [expected]
        )
    assert_matches_onnxruntime("LabelEncoder", np.int64([]), keys_int64s=[1], values_strings=["x"])


def test_categories_match_byte_for_byte():
    keys = [b"a", b"a\0", "é".encode(), b"\xe9"]
    texts = [key.decode(errors="surrogateescape") for key in keys]
    for x in np.array([*keys[:3], texts[3]], object), np.array(texts, object):
        assert run_operator("LabelEncoder", x, keys_strings=keys, values_strings=keys[::-1])[0].tolist() == texts[::-1]
        assert run_operator("OneHotEncoder", x, cats_strings=keys)[0].tolist() == np.eye(4).tolist()
    source, _ = make_model("DictVectorizer", [{"a": 1.0}], {"string_vocabulary": keys})
    session = opweld.InferenceSession(source)
    assert session.run(None, {"x0": {b"a\0": 2.0, "é": 3.0}})[0].tolist() == [[0, 2, 3, 0]]
    with pytest.raises(opweld.InputError, match="key 7; expected a string"):
        session.run(None, {"x0": {7: 2.0}})


def test_one_hot_encoders():
    assert_matches_onnxruntime("OneHotEncoder", STRINGS, cats_strings=["é", "b", "a", "b"])
    for dtype in DTYPES[:3]:
        x = make_random_array(dtype, 4, 3)
        assert assert_matches_onnxruntime("OneHotEncoder", x, cats_int64s=[2, -1, 0, 2, 4]) == {"one_hot_encoder": True}
    assert_matches_onnxruntime("OneHotEncoder", np.float32([np.nan, np.inf, 1.5]), cats_int64s=[0, 1])
    for x, categories in (STRINGS, {"cats_strings": ["b"]}), (np.int64([1, 77]), {"cats_int64s": [1]}):
        with pytest.raises(opweld.RunError, match=r"('é'|77) is not one of"):
            run_operator("OneHotEncoder", x, zeros=0, **categories)


def test_maps():
    for x in make_random_array(np.float32, 4, 3), make_random_array(np.float32, 3), make_random_array(np.float32, 0, 3):
        assert_matches_onnxruntime("ZipMap", x, classlabels_int64s=[5, -1, 2])
        assert_matches_onnxruntime("ZipMap", x, classlabels_strings=["z", "é", "a"])
    with pytest.raises(opweld.RunError, match="2 scores per row"):
        run_operator("ZipMap", make_random_array(np.float32, 4, 3), classlabels_int64s=[1, 2])
    assert_matches_onnxruntime(
        "DictVectorizer", {"b": np.float32(0.5), "x": np.float32(1)}, string_vocabulary=["a", "b", "c"]
    )
    assert_outputs_equal(
        run_operator("DictVectorizer", {"c": 2**40}, string_vocabulary=["a", "c"]), [np.int64([[0, 2**40]])]
    )
    assert_matches_onnxruntime("DictVectorizer", {7: np.float32(3)}, int64_vocabulary=[7, 1])
    for kind in "TO_FLOAT", "TO_INT64", "TO_STRING":
        for form in "DENSE", "SPARSE":
            assert_matches_onnxruntime(
                "CastMap", {3: np.float32(2.5), 1: np.float32(-1)}, cast_to=kind, map_form=form, max_map=5
            )


X = make_random_array(np.float32, 2, 5)
CLASSIFIER = make_svm_attrs([2, 3]) | {"vectors_per_class": [2, 3], "classlabels_ints": [0, 1]}


@pytest.mark.parametrize(
    ("op", "attrs", "message"),
    [
        ("Scaler", {"offset": [1.0, 2.0], "scale": [1.0]}, "offset has 2 elements"),
        ("Scaler", {"offsets": [1.0]}, "unknown attribute 'offsets'"),
        ("Normalizer", {"norm": "L3"}, "L3"),
        ("Imputer", {"imputed_value_int64s": [1]}, "got float32"),
        ("OneHotEncoder", {"cats_int64s": [1], "zeros": "0"}, "zeros must have the type INT"),
        ("OneHotEncoder", {"cats_int64s": [1], "cats_strings": ["a"]}, "at most one of"),
        ("LabelEncoder", {"keys_floats": [1.0], "values_int64s": [0.5]}, "values_int64s must have the type INTS"),
        ("SVMRegressor", {"coefficients": make_random_floats(5), "rho": [0.5], "kernel_type": "RBF"}, "got RBF"),
        (
            "SVMRegressor",
            {"coefficients": make_random_floats(5), "support_vectors": make_random_floats(5)},
            "support_vectors",
        ),
        ("LinearRegressor", {"coefficients": make_random_floats(4)}, "4 features"),
        ("LinearRegressor", {"coefficients": make_random_floats(5), "targets": 0}, "0 scores"),
        (
            "LinearClassifier",
            {"coefficients": make_random_floats(10), "intercepts": make_random_floats(2)},
            "no class labels",
        ),
        (
            "LinearClassifier",
            {"coefficients": make_random_floats(10), "intercepts": make_random_floats(2), "classlabels_ints": [1]},
            "1 classes",
        ),
        ("SVMClassifier", CLASSIFIER | {"vectors_per_class": [6, -1]}, "vectors_per_class"),
        ("SVMClassifier", CLASSIFIER | {"vectors_per_class": [2, 2]}, "support_vectors"),
        ("SVMClassifier", CLASSIFIER | {"coefficients": [1.0]}, "coefficients"),
        ("SVMClassifier", CLASSIFIER | {"prob_a": [1.0]}, "prob_b"),
        ("SVMClassifier", CLASSIFIER | {"kernel_type": "CUBIC"}, "CUBIC"),
        ("LabelEncoder", {"keys_floats": [1.0], "values_int64s": [1, 2]}, "1 keys and 2 values"),
        ("LabelEncoder", {"keys_int64s": [1], "values_int64s": [1]}, "element type"),
        ("OneHotEncoder", {"cats_strings": ["a"]}, "no categories"),
    ],
)
def test_malformed_node_raises_model_error(op, attrs, message):
    with pytest.raises(opweld.ModelError, match=message):
        run_operator(op, X, **attrs)


def test_extra_input_raises_model_error():
    with pytest.raises(opweld.ModelError, match="2 inputs"):
        run_operator("ZipMap", X, X, classlabels_int64s=[1])
    with pytest.raises(opweld.ModelError, match="2 inputs"):
        run_operator("Normalizer", X, X)


def test_wrong_feature_count_raises_run_error():
    with pytest.raises(opweld.RunError, match="5 features"):
        run_operator("SVMClassifier", X[:, :4], has_shape=False, **CLASSIFIER)


def test_optimized_pipeline_runs_on_both_engines(tmp_path):
    string_label_attrs = CLASSIFIER | {
        "classlabels_ints": None,
        "classlabels_strings": ["n", "y"],
        "prob_a": [-1.0],
        "prob_b": [0.0],
    }
    nodes = [
        helper.make_node("LabelEncoder", ["x"], ["codes"], domain="ai.onnx.ml", keys_strings=["a"], values_int64s=[3]),
        helper.make_node("Scaler", ["codes"], ["s"], domain="ai.onnx.ml", offset=[0.5], scale=[0.7]),
        helper.make_node("SVMClassifier", ["s"], ["label", "p"], domain="ai.onnx.ml", **string_label_attrs),
        helper.make_node("ZipMap", ["p"], ["rows"], domain="ai.onnx.ml", classlabels_strings=["n", "y"]),
    ]
    x = helper.make_tensor_value_info("x", TensorProto.STRING, ["n", 5])
    graph = helper.make_graph(nodes, "g", [x], [*map(helper.make_empty_tensor_value_info, ["label", "p", "rows"])])
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("ai.onnx.ml", 2)]
    source = helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()
    opweld.optimize(source, tmp_path / "saved.onnx")
    feeds = {"x": np.array([[*"ababa"], [*"bbaab"]], object)}
    expected = onnxruntime.InferenceSession(source).run(["label", "p"], feeds)
    for engine in opweld, onnxruntime:
        *outputs, rows = engine.InferenceSession(tmp_path / "saved.onnx").run(None, feeds)
        assert_outputs_equal(outputs, expected)
        assert [row["y"] for row in rows] == outputs[1][:, 1].tolist()
