"""Graphs whose load could outgrow their size: wide nodes, long chains, and values with many consumers.

Each function takes a count, and returns ONNX text and its constants.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import onnx.parser

type GraphText = tuple[str, dict[str, Any]]

HEADER = '<ir_version: 10, opset_import: ["": 20, "ai.onnx.ml": 3]> g '
SHAPES: dict[str, Callable[[int], GraphText]] = {}
# Repeated blocks. Each consumes v{i} and produces v{j}, with its own weights w{i} and b{i}.
BLOCKS = {
    "activations": "a{i} = Tanh(v{i}) v{j} = Add(a{i}, b{i})",
    "layers": "m{i} = MatMul(v{i}, w{i}) a{i} = Add(m{i}, b{i}) r{i} = Relu(a{i}) s{i} = Add(r{i}, v{i}) "
    "v{j} = LayerNormalization(s{i}, b{i})",
    "shared_input": "m{i} = MatMul(v0, w{i}) v{j} = Add(v{i}, m{i})",
    "shared_weights": "m{i} = MatMul(v{i}, w0) a{i} = Add(m{i}, b0) v{j} = Softmax(a{i})",
    "reshapes": "s{i} = Shape(v{i}) t{i} = Transpose(v{i}) f{i} = Flatten<axis=0>(t{i}) v{j} = Reshape(f{i}, s{i})",
    "no_ops": "t{i} = Transpose(v{i}) c{i} = Cast<to=1>(t{i}) v{j} = Transpose(c{i})",
}


def register_shape(function: Callable[[int], GraphText]) -> Callable[[int], GraphText]:
    SHAPES[function.__name__.removeprefix("make_")] = function
    return function


def build_model(shape_name: str, count: int) -> bytes:
    text, constants = SHAPES[shape_name](count)
    model = onnx.parser.parse_model(HEADER + text)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in constants.items())
    return model.SerializeToString()


def _repeat_text(template: str, indices: int | Iterable[int], separator: str = " ") -> str:
    """Formats `template` with each index as `i`, and the next index as `j`."""
    return separator.join(
        template.format(i=i, j=i + 1) for i in (range(indices) if isinstance(indices, int) else indices)
    )


def _list_names(prefix: str, count: int) -> str:
    return _repeat_text(prefix + "{i}", count, ", ")


def _make_indices(count: int) -> dict[str, Any]:
    return {f"i{index}": [index] for index in range(count + 1)}


def _make_factors(count: int) -> dict[str, Any]:
    return {f"f{index}": np.float32(1.5 + index) for index in range(count)}


def _make_block_chain(block: str, count: int) -> GraphText:
    rng = np.random.default_rng(0)
    weights = {
        f"{prefix}{index}": rng.standard_normal(shape, np.float32)
        for prefix, shape in (("w", (8, 8)), ("b", 8))
        for index in range(count if prefix + "{i}" in block else prefix + "0" in block)
    }
    return f"(float[n,8] v0) => (v{count}) {{ {_repeat_text(block, count)} }}", weights


SHAPES.update({name: functools.partial(_make_block_chain, block) for name, block in BLOCKS.items()})


@register_shape
def make_column_scalers(count: int) -> GraphText:
    nodes = _repeat_text(
        "c{i} = ai.onnx.ml.ArrayFeatureExtractor(x, i{i}) s{i} = ai.onnx.ml.Scaler<offset=[{i}.5], scale=[2.0]>(c{i})",
        count,
    )
    return f"(float[n,{count}] x) => (y) {{ {nodes} y = Concat<axis=1>({_list_names('s', count)}) }}", _make_indices(
        count
    )


@register_shape
def make_string_columns(count: int) -> GraphText:
    nodes = _repeat_text(
        """c{i} = ai.onnx.ml.ArrayFeatureExtractor(x, i{i}) m{i} = Equal(c{i}, empty) f{i} = Where(m{i}, fill, c{i})
        h{i} = ai.onnx.ml.OneHotEncoder<cats_strings=["a", "v{i}"]>(f{i})""",
        count,
    )
    strings = {"empty": np.array("", object), "fill": np.array("a", object)}
    text = f"(string[n,{count}] x) => (y) {{ {nodes} y = Concat<axis=2>({_list_names('h', count)}) }}"
    return text, _make_indices(count) | strings


@register_shape
def make_wide_sum(count: int) -> GraphText:
    nodes = _repeat_text("m{i} = Mul(x, f{i}) t{i} = Tanh(m{i})", count)
    return f"(float[n,8] x) => (y) {{ {nodes} y = Sum({_list_names('t', count)}) }}", _make_factors(count)


@register_shape
def make_wide_split(count: int) -> GraphText:
    split = f"{_list_names('s', count)} = Split<axis=1, num_outputs={count}>(x)"
    nodes = _repeat_text("m{i} = Mul(s{i}, f{i}) r{i} = Relu(m{i})", count)
    text = f"(float[n,{4 * count}] x) => (y) {{ {split} {nodes} y = Concat<axis=1>({_list_names('r', count)}) }}"
    return text, _make_factors(count)


@register_shape
def make_reversed_split(count: int) -> GraphText:
    split = f"{_list_names('s', count)} = Split<axis=1, num_outputs={count}>(x)"
    nodes = _repeat_text("u{i} = Unsqueeze(s{i}, i1)", count)
    inputs = _repeat_text("u{i}", reversed(range(count)), ", ")
    return f"(float[n,{count},16] x) => (y) {{ {split} {nodes} y = Concat<axis=1>({inputs}) }}", _make_indices(1)


@register_shape
def make_stacked_slices(count: int) -> GraphText:
    nodes = _repeat_text("s{i} = Slice(x, i{i}, i{j}, i1) u{i} = Unsqueeze(s{i}, i1)", count)
    text = f"(float[n,{count},16] x) => (y) {{ {nodes} y = Concat<axis=2>({_list_names('u', count)}) }}"
    return text, _make_indices(count)


@register_shape
def make_many_inputs(count: int) -> GraphText:
    inputs, nodes = _repeat_text("int64[n{i},1] x{i}", count, ", "), _repeat_text("c{i} = Cast<to=1>(x{i})", count)
    return f"({inputs}) => (y) {{ {nodes} y = Concat<axis=1>({_list_names('c', count)}) }}", {}


@register_shape
def make_summed_inputs(count: int) -> GraphText:
    inputs = _repeat_text("float[n{i},8] x{i}", count, ", ")
    return f"({inputs}) => (y) {{ y = Sum({_list_names('x', count)}) }}", {}


@register_shape
def make_ragged_inputs(count: int) -> GraphText:
    inputs = _repeat_text("float[n{i},8] x{i}", count, ", ")
    return f"({inputs}) => (y) {{ y = Concat<axis=0>({_list_names('x', count)}) }}", {}


@register_shape
def make_many_outputs(count: int) -> GraphText:
    nodes = _repeat_text("m{i} = Mul(x, f{i}) y{i} = Tanh(m{i})", count)
    return f"(float[n,8] x) => ({_list_names('y', count)}) {{ {nodes} }}", _make_factors(count)


@register_shape
def make_many_heads(count: int) -> GraphText:
    nodes = _repeat_text("m{i} = MatMul(x, w{i}) a{i} = Add(m{i}, bias) y{i} = Relu(a{i})", count)
    weights = {f"w{index}": np.full((8, 3), index + 1, np.float32) for index in range(count)}
    return f"(float[n,8] x) => ({_list_names('y', count)}) {{ {nodes} }}", weights | {"bias": np.ones(3, np.float32)}


@register_shape
def make_duplicate_branches(count: int) -> GraphText:
    nodes = _repeat_text("t{i} = Tanh(x)", count)
    return f"(float[n,8] x) => (y) {{ {nodes} y = Concat<axis=1>({_list_names('t', count)}) }}", {}


@register_shape
def make_convolution_chain(count: int) -> GraphText:
    nodes = _repeat_text("c{i} = Conv<pads=[1,1,1,1]>(x{i}, w) x{j} = Relu(c{i})", count)
    return f"(float[n,4,8,8] x0) => (x{count}) {{ {nodes} }}", {"w": np.full((4, 4, 3, 3), 1 / 36, np.float32)}


@register_shape
def make_reshape_chain(count: int) -> GraphText:
    nodes = _repeat_text("t{i} = Transpose<perm=[0,2,1]>(x{i}) x{j} = Reshape(t{i}, shape)", count)
    return f"(float[n,6,10] x0) => (x{count}) {{ {nodes} }}", {"shape": [0, 6, 10]}


@register_shape
def make_concat_chain(count: int) -> GraphText:
    """An unrolled loop that prepends one frame at a time."""
    nodes = _repeat_text("s{i} = Slice(x, i{i}, i{j}, i1) y{j} = Concat<axis=1>(s{i}, y{i})", range(1, count))
    return f"(float[n,{count},3,16,16] x) => (y{count}) {{ y1 = Slice(x, i0, i1, i1) {nodes} }}", _make_indices(count)


@register_shape
def make_mixed_chain(count: int) -> GraphText:
    """Data movement that joins another input at each step, so that no part of it has a single input."""
    inputs = _repeat_text("float[n,2,16] x{j}", count, ", ")
    nodes = _repeat_text(
        "s{i} = Slice(x{j}, i0, i1, i1) t{i} = Slice(y{i}, i1, i2, i1) y{j} = Concat<axis=1>(t{i}, s{i})", count
    )
    return f"(float[n,2,16] y0, {inputs}) => (y{count}) {{ {nodes} }}", _make_indices(2)


@register_shape
def make_isolation_forest(count: int) -> GraphText:
    """Each tree returns a leaf's id, from which further nodes compute a path length."""
    rng, branch_count, trees = np.random.default_rng(0), 63, []
    branches, leaves = range(branch_count), list(range(branch_count, 2 * branch_count + 1))
    zeros, modes = [0] * len(leaves), str(["BRANCH_LEQ"] * branch_count + ["LEAF"] * len(leaves)).replace("'", '"')
    for i in range(count):
        trees.append(f"""leaf{i} = ai.onnx.ml.TreeEnsembleRegressor<n_targets=1, nodes_modes={modes},
            nodes_treeids={zeros + zeros[1:]}, nodes_nodeids={[*branches, *leaves]},
            nodes_featureids={rng.integers(0, 4, branch_count).tolist() + zeros},
            nodes_values={rng.normal(size=2 * branch_count + 1).round(3).tolist()},
            nodes_truenodeids={[2 * index + 1 for index in branches] + zeros},
            nodes_falsenodeids={[2 * index + 2 for index in branches] + zeros},
            target_treeids={zeros}, target_ids={zeros}, target_nodeids={leaves},
            target_weights={[*map(float, leaves)]}>(x)
            id{i} = Cast<to=7>(leaf{i})
            size{i} = ai.onnx.ml.LabelEncoder<keys_int64s={leaves},
                values_floats={rng.uniform(1, 9, len(leaves)).round(3).tolist()}>(id{i})
            large{i} = Greater(size{i}, two) mask{i} = Cast<to=1>(large{i}) clipped{i} = Max(size{i}, two)
            log{i} = Log(clipped{i}) length{i} = Mul(log{i}, mask{i})""")
    text = f"(float[n,4] x) => (y) {{ {' '.join(trees)} y = Sum({_list_names('length', count)}) }}"
    return text, {"two": np.float32([2])}
