"""The preprocessing operators, decomposed into standard operators."""

import numpy as np

from opweld import Array, Builder, Node, Value
from opweld_ml.common import DOMAIN, define_operator, get_numeric_input, read_array, read_enum, to_float32, to_matrix


def _read_per_feature(node: Node, name: str, dtype: object) -> Array:
    values, shape = read_array(node, name, dtype), node.input(0).shape
    if not len(values) or (shape and isinstance(shape[-1], int) and len(values) not in (1, shape[-1])):
        raise ValueError(f"{name} has {len(values)} elements; expected 1, or 1 per feature of the input shape {shape}")
    return values.reshape(()) if len(values) == 1 else values


def decompose_scaler(op: Builder, node: Node) -> Value:
    x = get_numeric_input(node)
    x = x if x.dtype == "float64" else to_float32(op, x)
    for name, apply in ("offset", op.Sub), ("scale", op.Mul):
        x = apply(x, _read_per_feature(node, name, x.dtype)) if name in node.attrs else x
    return to_float32(op, x)


def decompose_imputer(op: Builder, node: Node) -> Value:
    x = get_numeric_input(node)
    kind = "float" if len(node.attrs.get("imputed_value_floats", ())) else "int64"
    dtype = x.dtype or np.dtype("float32" if kind == "float" else kind)
    if dtype.kind != kind[0]:
        raise ValueError(f"imputed_value_{kind}s requires an input of that type; got {dtype}")
    replaced = node.attrs[f"replaced_value_{kind}"]
    is_missing = op.IsNaN(x) if np.isnan(replaced) else op.Equal(x, np.array(replaced, dtype))
    return op.Where(is_missing, _read_per_feature(node, f"imputed_value_{kind}s", dtype), x)


def decompose_binarizer(op: Builder, node: Node) -> Value:
    x, threshold = get_numeric_input(node), node.attrs["threshold"]
    is_integer = x.dtype is not None and x.dtype.kind == "i"
    return op.CastLike(op.Greater(x, float(np.floor(threshold) if is_integer else threshold)), x)


def decompose_normalizer(op: Builder, node: Node) -> Value:
    x, norm = to_float32(op, get_numeric_input(node)), read_enum("norm", node.attrs["norm"], ("MAX", "L1", "L2"))
    if norm == "MAX":
        row_max = op.ReduceMax(x, [-1])
        return op.Div(x, op.Where(op.Equal(row_max, 0.0), 1.0, row_max))
    if norm == "L1" and (softmax := x.made_by("Softmax")) and softmax.attrs["axis"] == -1:
        return x  # skl2onnx emits an L1 Normalizer after every softmax, whose rows already sum to 1
    return op.LpNormalization(x, p=int(norm[1]))


def decompose_feature_vectorizer(op: Builder, node: Node) -> Value:
    """Truncates or zero-pads each input to its entry of `inputdimensions`."""
    parts = []
    widths = read_array(node, "inputdimensions", int, len(node.inputs)).tolist()
    for x, width in zip(node.operands, widths, strict=True):
        part = to_float32(op, x)
        part = part if x.rank == 2 else op.Flatten(to_matrix(op, part))
        if not part.shape or part.shape[1] != width:
            part = op.Slice(op.Pad(part, [0, 0, 0, width]), [0], [width], [1])
        parts.append(part)
    return op.Concat(*parts, axis=1)


def decompose_array_feature_extractor(op: Builder, node: Node) -> Value:
    indices = node.input(1) if node.input(1).rank == 1 else op.Reshape(node.input(1), [-1])
    return to_matrix(op, op.Gather(node.input(0), indices, axis=-1))


OPERATORS = [
    define_operator(f"{DOMAIN}ArrayFeatureExtractor", definition=decompose_array_feature_extractor),
    define_operator(f"{DOMAIN}Binarizer", definition=decompose_binarizer),
    define_operator(f"{DOMAIN}FeatureVectorizer", definition=decompose_feature_vectorizer),
    define_operator(f"{DOMAIN}Imputer", definition=decompose_imputer),
    define_operator(f"{DOMAIN}Normalizer", definition=decompose_normalizer),
    define_operator(f"{DOMAIN}Scaler", definition=decompose_scaler),
]
