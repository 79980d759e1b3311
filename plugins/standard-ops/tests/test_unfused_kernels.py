"""Each unfused operator runs on its native kernel and agrees with ONNX Runtime."""

import numpy as np
import pytest
from oracle import run_onnxruntime

import opweld
from opweld import testing

SIZES = [{"n": 3, "m": 2, "w": 5}, {"n": 37, "m": 19, "w": 131}, {"n": 1, "m": 1, "w": 1}]


def assert_runs(kernel, text, **settings):
    settings = {"opset": 21, "oracle": run_onnxruntime, "near_misses": False, "plugins": []} | settings
    report = testing.assert_fuses(text, {}, [kernel], **settings)
    assert all(step.native for step in report.steps)


def run_graph(text, opset=21, **feeds):
    runner = testing.Runner(testing.parse(text, opset=opset, values=feeds).model, [])
    assert all(step.native for step in runner.report.steps)
    return runner.run(feeds)


def make_integer_sampler(low, high):
    return lambda rng, shape: rng.integers(low, high, shape)


@pytest.mark.parametrize(
    "op",
    """Abs Acos Acosh Asin Asinh Atan Atanh Ceil Celu Cos Cosh Elu Erf Exp Floor Gelu HardSigmoid HardSwish LeakyRelu
    Log Neg Reciprocal Relu Round Selu Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Tan Tanh ThresholdedRelu""".split(),
)
def test_unary_float(op):
    assert_runs("float_map", f"(float[n,m,w] x) => (float[] y) {{ y = {op}(x) }}", sizes=SIZES, tolerance=2e-6)


@pytest.mark.parametrize(("op", "exact"), [("Sin", np.sin), ("Cos", np.cos), ("Tan", np.tan), ("Atan", np.arctan)])
@pytest.mark.parametrize("scale", [1e-20, 1, 10, 1e5, 1e12])
def test_trigonometry_is_accurate_across_magnitudes(op, exact, scale):
    x = np.float32([*np.random.default_rng(0).standard_normal(3000) * scale, 0, np.inf, -np.inf, np.nan])
    with np.errstate(invalid="ignore"):
        expected = exact(x.astype(np.float64))
    np.testing.assert_allclose(run_graph(f"(float[n] x) => (float[] y) {{ y = {op}(x) }}", x=x)[0], expected, rtol=1e-6)


@pytest.mark.parametrize("op", ["Add", "Sub", "Mul", "Div", "Min", "Max", "Mod", "Less", "Equal", "GreaterOrEqual"])
@pytest.mark.parametrize("dtype", ["float", "int64", "int32"])
def test_binary_with_broadcasting(op, dtype):
    compares = op in ("Less", "Equal", "GreaterOrEqual")
    attrs = "<fmod=1>" if (op, dtype) == ("Mod", "float") else ""
    text = f"({dtype}[n,1,w] a, {dtype}[m,1] b) => ({'bool' if compares else dtype}[] y) {{ y = {op}{attrs}(a, b) }}"
    kernel = "float_map" if dtype == "float" and not compares and op != "Mod" else "scalar_op"
    assert_runs(kernel, text, sizes=SIZES, values={"a": make_integer_sampler(-9, 9), "b": make_integer_sampler(1, 5)})


@pytest.mark.parametrize(
    "body",
    ["Max(a, b, c)", "Min(c, b, a)", "Clip(a, , c)", "Clip(a, c)", "Pow(a, b)", "BitwiseXor(a, b)", "BitwiseNot(a)"],
)
def test_integer_operators(body):
    text = f"(int64[n,w] a, int64[w] b, int64 c) => (int64[] y) {{ y = {body} }}"
    assert_runs("scalar_op", text, values={"a": make_integer_sampler(-9, 9), "b": make_integer_sampler(0, 5), "c": 2})


def test_is_inf():
    text = "(float[4] x) => (bool[] y, bool[] z) { y = IsInf(x) z = IsInf<detect_negative=0>(x) }"
    assert_runs("scalar_op", text, values={"x": [np.inf, -np.inf, np.nan, 1]})


def test_where():
    assert_runs("where", "(bool[n,1,w] c, float[m,w] a, float b) => (float[] y) { y = Where(c, a, b) }", sizes=SIZES)


@pytest.mark.parametrize("source", ["float", "int64", "uint8", "bool", "float16"])
@pytest.mark.parametrize(("target", "code"), [("float", 1), ("int32", 6), ("bool", 9), ("float16", 10), ("double", 11)])
def test_cast(source, target, code):
    assert_runs("cast", f"({source}[n,w] x) => ({target}[] y) {{ t = Transpose(x) y = Cast<to={code}>(t) }}")


@pytest.mark.parametrize(("name", "code"), [("float16", 10), ("bfloat16", 16)])
def test_16_bit_float_casts_are_exact_and_round_ties_to_even(name, code):
    all_values = np.arange(1 << 16).astype(np.uint16).view(name)
    with np.errstate(all="ignore"):
        as_float32 = all_values.astype(np.float32)
        ties = as_float32[:-1] / 2 + as_float32[1:] / 2
        floats = np.concatenate(
            [as_float32, ties, np.nextafter(ties, np.float32(0)), np.float32([65519, 65520, 3.4e38])]
        )
        expected = floats.astype(name).astype(np.float32)
    np.testing.assert_array_equal(
        run_graph(f"({name}[n] x) => (float[] y) {{ y = Cast<to=1>(x) }}", x=all_values)[0], as_float32
    )
    (rounded,) = run_graph(f"(float[n] x) => ({name}[] y) {{ y = Cast<to={code}>(x) }}", x=floats)
    np.testing.assert_array_equal(rounded.astype(np.float32), expected)


@pytest.mark.parametrize("op", opweld.REDUCTIONS)
@pytest.mark.parametrize("axes", ["2", "0", "0,2", "1,-1", "0,1,2"])
def test_reductions(op, axes):
    text = f"""(float[n,m,w] x) => (float[] y, float[] z) <int64[{axes.count(",") + 1}] a = {{{axes}}}>
        {{ y = {op}<keepdims=0>(x, a) t = Transpose<perm=[1,2,0]>(x) z = {op}(t, a) }}"""
    assert_runs("reduce", text, sizes=SIZES, values={"x": lambda rng, shape: rng.uniform(0.99, 1.01, shape)})


@pytest.mark.parametrize(("op", "exact"), [("ReduceMax", np.max), ("ReduceMin", np.min)])
@pytest.mark.parametrize("axis", [0, 1])
def test_reduce_min_max_propagate_nan(op, exact, axis):
    x = np.random.default_rng(0).standard_normal((70, 83)).astype(np.float32)
    x[[0, 5, 69], [82, 17, 0]] = np.nan
    (y,) = run_graph(f"(float[n,w] x) => (float[] y) {{ y = {op}<axes=[{axis}], keepdims=0>(x) }}", opset=17, x=x)
    np.testing.assert_array_equal(y, exact(x, axis))


def test_log_sum_exp_of_large_and_infinite_numbers():
    x = np.float32([[1000, 1000], [-np.inf, -np.inf], [np.inf, 0]])
    (y,) = run_graph("(float[3,2] x) => (float[] y) { y = ReduceLogSumExp<axes=[1], keepdims=0>(x) }", opset=17, x=x)
    np.testing.assert_allclose(y, [1000 + np.log(2), -np.inf, np.inf])


@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize(
    ("kernel", "node", "result"),
    [
        ("softmax", "Softmax<AXIS>(x)", "float"),
        ("softmax", "LogSoftmax<AXIS>(x)", "float"),
        ("lp_normalization", "LpNormalization<AXIS>(x)", "float"),
        ("lp_normalization", "LpNormalization<AXIS, p=1>(x)", "float"),
        ("arg_extreme", "ArgMax<AXIS>(x)", "int64"),
        ("arg_extreme", "ArgMin<AXIS, keepdims=0, select_last_index=1>(x)", "int64"),
        ("cumulative_sum", "CumSum(x, a)", "float"),
        ("cumulative_sum", "CumSum<exclusive=1, reverse=1>(x, a)", "float"),
        ("concat", "Concat<AXIS>(x, x, x)", "float"),
    ],
)
def test_along_an_axis(kernel, node, result, axis):
    text = f"(float[n,m,w] x) => ({result}[] y) <int64 a = {{{axis}}}> {{ y = {node.replace('AXIS', f'axis={axis}')} }}"
    assert_runs(kernel, text, sizes=SIZES, values={"x": make_integer_sampler(-4, 4)})


@pytest.mark.parametrize("dtype", ["float", "int64"])
@pytest.mark.parametrize("attrs", ["axis=1", "axis=1, largest=0", "axis=0"])
@pytest.mark.parametrize("k", [0, 1, 7, 150])
def test_top_k_breaks_ties_by_lower_index(dtype, attrs, k):
    text = f"({dtype}[150,301] x) => ({dtype}[] v, int64[] i) <int64[1] k = {{{k}}}> {{ v, i = TopK<{attrs}>(x, k) }}"
    assert_runs("top_k", text, values={"x": make_integer_sampler(-60, 60)})


@pytest.mark.parametrize(("dtype", "name"), [("f4", "float"), ("f8", "double"), ("i4", "int32"), ("i8", "int64")])
@pytest.mark.parametrize(("axis", "k"), [(0, 3), (1, 1), (1, 32), (2, 5)])
@pytest.mark.parametrize("largest", [0, 1])
def test_top_k_of_many_short_rows(dtype, name, axis, k, largest):
    """`pool` is ascending, so a stable sort of the ranks is the oracle, with ties and extreme values."""
    limits = np.iinfo(dtype) if "i" in dtype else None
    pool = np.array([limits.min, -1, 0, 1, limits.max] if limits else [-np.inf, -1, 0, np.inf, np.nan], dtype)
    ranks = np.random.default_rng(0).integers(0, len(pool), (3, 37, 45))
    text = f"""({name}[a,b,c] x) => ({name}[] v, int64[] i) <int64[1] k = {{{k}}}>
        {{ v, i = TopK<axis={axis}, largest={largest}>(x, k) }}"""
    expected = np.argsort(-ranks if largest else ranks, axis, stable=True).take(range(k), axis)
    np.testing.assert_equal(run_graph(text, x=pool[ranks]), [np.take_along_axis(pool[ranks], expected, axis), expected])


@pytest.mark.parametrize("length", [3, 4, 7, 13])
def test_sum_of_a_short_row_is_independent_of_its_position(length):
    """A thread's partition may end at any row, so the vector loop and its remainder must round identically."""
    x = np.random.default_rng(0).standard_normal((64, length), np.float32)
    text = "(float[n,m] x) => (y) <int64[1] axes = {1}> { y = ReduceSum(x, axes) }"
    np.testing.assert_array_equal(run_graph(text, x=x[-15:])[0], run_graph(text, x=x)[0][-15:])


def test_top_k_counts_nan_as_largest():
    x = np.float32([1, np.nan, np.inf, *range(80), np.nan])
    text = "(float[n] x) => (float[] v, int64[] i) <int64[1] k = {4}> { v, i = TopK(x, k) }"
    assert run_graph(text, x=x)[1].tolist() == [1, 83, 2, 82]


@pytest.mark.parametrize(
    ("kernel", "inputs", "node"),
    [
        ("gather", "float[n,5,w] x, int64[m,2] i", "Gather<axis=1>(x, i)"),
        ("gather", "float[n,5] x, int32[w] i", "Gather<axis=-1>(x, i)"),
        ("gather", "float[5,w] x, int64 i", "Gather(x, i)"),
        ("gather_elements", "float[n,5,w] x, int64[n,m,w] i", "GatherElements<axis=1>(x, i)"),
        ("gather_elements", "float[n,4,5] x, int32[n,2,w] i", "GatherElements<axis=2>(x, i)"),
        ("gather_nd", "float[5,6,w] x, int64[n,m,2] i", "GatherND(x, i)"),
        ("gather_nd", "float[n,5,w] x, int64[n,m,1] i", "GatherND<batch_dims=1>(x, i)"),
        ("scatter", "float[n,5,w] x, int64[n,1,w] i, float[n,1,w] u", "ScatterElements<axis=1>(x, i, u)"),
        ("scatter", "float[n,5] x, int32[n,w] i, float[n,w] u", 'ScatterElements<axis=1, reduction="add">(x, i, u)'),
        ("scatter", "float[5,w] x, int64[n,w] i, float[n,w] u", 'ScatterElements<reduction="max">(x, i, u)'),
        ("scatter", "float[5,6,w] x, int64[1,2] i, float[1,w] u", "ScatterND(x, i, u)"),
        ("scatter", "float[5,w] x, int64[m,1] i, float[m,w] u", 'ScatterND<reduction="mul">(x, i, u)'),
        ("one_hot", "int64[n,w] i, float[2] v", "OneHot<axis=1>(i, four, v)"),
        ("one_hot", "int64[n,w] i, float[2] v", "OneHot(i, four, v)"),
        ("trilu", "float[m,n,w] x, int64 i", "Trilu(x, i)"),
        ("trilu", "float[w,n] x, int64 i", "Trilu<upper=0>(x, i)"),
        ("compress", "float[n,m,w] x, bool[m] c", "Compress<axis=1>(x, c)"),
        ("compress", "float[n,m,w] x, bool[w] c", "Compress(x, c)"),
    ],
)
def test_indexing(kernel, inputs, node):
    text = f"({inputs}) => (float[] y) <int64 four = {{4}}> {{ y = {node} }}"
    sizes = [{name: size for name, size in binding.items() if name in inputs.replace("int", "")} for binding in SIZES]
    assert_runs(kernel, text, sizes=sizes, values={"i": make_integer_sampler(-5, 5)} if " i" in inputs else {})


@pytest.mark.parametrize("dtype", ["bool", "float"])
@pytest.mark.parametrize("shape", ["w", "n,m,w", "n,0"])
def test_non_zero(dtype, shape):
    assert_runs(
        "non_zero",
        f"({dtype}[{shape}] x) => (int64[] y) {{ y = NonZero(x) }}",
        values={"x": make_integer_sampler(0, 2)},
    )


@pytest.mark.parametrize(
    "node", ["Gather(x, i)", "GatherElements(x, i)", "GatherND(x, i)", "ScatterElements(x, i, U)", "ScatterND(x, i, V)"]
)
def test_index_out_of_range(node):
    text = f"(float[3,2] x, int64[1,1] i, float[1,1] U, float[1,2] V) => (float[] y) {{ y = {node} }}"
    with pytest.raises(opweld.RunError, match="index 3 is out of range for a dimension of size 3"):
        run_graph(text, x=np.ones((3, 2), np.float32), i=np.int64([[3]]))


@pytest.mark.parametrize(
    ("kernel", "constants", "body"),
    [
        ("tile", "int64[3] r = {2,1,3}", "y = Tile(x, r)"),
        ("expand", "int64[4] r = {2,1,1,1}", "y = Expand(x, r)"),
        (
            "slice",
            "int64[2] s = {-1,1}, int64[2] e = {-99,99}, int64[2] a = {2,0}, int64[2] p = {-2,3}",
            "y = Slice(x, s, e, a, p)",
        ),
        (
            "split",
            "",
            "c = Concat<axis=1>(x, x) a, b = Split<axis=1, num_outputs=2>(c) y = Mul(a, b)",
        ),
        ("transpose", "", "y = Transpose<perm=[2,0,1]>(x)"),
        ("reshape", "int64[2] r = {0,-1}", "t = Transpose(x) y = Reshape(t, r)"),
        ("constant_of_shape", "", "s = Shape<start=1>(x) y = ConstantOfShape<value=float[1] {2}>(s)"),
        ("range", "float s = {0.5}, float d = {1.5}", "n = Size(x) e = Cast<to=1>(n) y = Range(s, e, d)"),
    ],
)
def test_movement(kernel, constants, body):
    assert_runs(kernel, f"(float[n,m,w] x) => (float[] y) <{constants}> {{ {body} }}", sizes=SIZES)


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhid,bhjd->bhij", "n,2,m,w n,2,3,w"),
        ("bqc,bchw->bqhw", "n,m,3 n,3,4,w"),
        ("ibnd,jbnd->bnij", "m,n,2,w 3,n,2,w"),
        ("i,j->ij", "n w"),
        ("ij,jk", "n,m m,w"),
        ("...ij,...jk->...ik", "n,1,m,3 1,4,3,w"),
        ("ii->i", "n,n"),
        ("ijk->kj", "n,m,w"),
        ("ij,jk,kl->li", "n,m m,w w,4"),
        ("ij,kj->", "n,m w,m"),
        ("ij,ij->i", "n,w n,w"),
        ("ij,jk->ik", "n,1 m,w"),
        ("ij,jk->ik", "n,0 0,w"),
    ],
)
def test_einsum(equation, shapes):
    names = "abc"[: len(shapes.split())]
    inputs = ", ".join(f"float[{shape}] {name}" for name, shape in zip(names, shapes.split(), strict=True))
    text = f'({inputs}) => (float[] y) {{ y = Einsum<equation="{equation}">({", ".join(names)}) }}'
    assert_runs("einsum", text, oracle=lambda _, feeds: [np.asarray(np.einsum(equation, *feeds.values()))])


@pytest.mark.parametrize("attrs", ["alpha=0.5, beta=2.0", "transA=1, transB=1"])
def test_gemm(attrs):
    a, b = ("m,n", "w,m") if "trans" in attrs else ("n,m", "m,w")
    text = f"(float[{a}] a, float[{b}] b, float[n,1] c) => (float[] y) {{ y = Gemm<{attrs}>(a, b, c) }}"
    assert_runs("onednn_gemm", text, sizes=SIZES)


@pytest.mark.parametrize("shapes", ["n,m m,w", "m m,w", "n,m m", "m m", "2,1,n,m 3,m,w", "n,m 4,m,w"])
def test_matmul(shapes):
    a, b = shapes.split()
    assert_runs("onednn_matmul", f"(float[{a}] a, float[{b}] b) => (float[] y) {{ y = MatMul(a, b) }}")


def test_random_numbers_have_their_distribution_and_follow_the_seed():
    text = """(float[n] x) => (float[] a, float[] b)
        { a = RandomNormalLike<mean=3.0, scale=2.0, seed=1.0>(x)
          b = RandomUniform<low=-1.0, high=3.0, shape=[40000]>() }"""
    feeds = {"x": np.zeros(40000, np.float32)}
    first, second = (testing.Runner(testing.parse(text).model) for _ in range(2))
    normal, uniform = first.run(feeds)
    np.testing.assert_allclose(np.quantile(normal, [0.0228, 0.1587, 0.5, 0.8413]), [-1, 1, 3, 5], atol=0.1)
    np.testing.assert_allclose(np.quantile(uniform, [0, 0.25, 0.5, 1]), [-1, 0, 1, 3], atol=0.1)
    np.testing.assert_array_equal(second.run(feeds)[0], normal)
    assert abs(np.corrcoef(first.run(feeds)[0], normal)[0, 1]) < 0.03


def test_pow_is_within_one_ulp():
    rng = np.random.default_rng(0)
    x = np.exp(rng.uniform(-1, 1, 20001) * 10.0 ** rng.uniform(-6, 1.9, 20001)).astype(np.float32)
    e = (rng.uniform(-110, 95, x.size) / np.maximum(np.abs(np.log(x)), 1e-7)).astype(np.float32)
    with np.errstate(over="ignore"):
        expected = (x.astype(float) ** e).astype(np.float32)
    np.testing.assert_array_max_ulp(
        run_graph("(float[n] x, float[n] e) => (y) { y = Pow(x, e) }", x=x, e=e)[0], expected, 1
    )


@pytest.mark.parametrize("shape", [(701, 3, 90), (5, 300, 90), (2, 2000, 90)])
def test_large_split_returns_contiguous_outputs(shape):
    x = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    text = "(float[a,b,90] x) => (p, q, r) <int64[3] s = {61, 2, 27}> { t = Neg(x) p, q, r = Split<axis=2>(t, s) }"
    for actual, expected in zip(run_graph(text, x=x), np.split(-x, [61, 63], 2), strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)
        assert actual.flags.c_contiguous


LINEAR_ATTENTION = """(float[n,t,d] q, float[n,t,e] k, float[n,t,f] v, float[n,h,r,c] s, float[n,t,i] g, float[n,t,j] b)
    => ({outputs}) {{ {outputs} = LinearAttention<q_num_heads=2, kv_num_heads=2, v_num_heads=4>(q, k, v, s, g, b) }}"""
HEADS = {"n": 3, "t": 5, "d": 14, "e": 14, "f": 36, "h": 4, "r": 7, "c": 9, "i": 4, "j": 1}


@pytest.mark.parametrize("mismatch", [{"d": 15}, {"e": 7}, {"f": 37}, {"h": 2}, {"r": 9}, {"i": 5}, {"j": 2}])
def test_linear_attention_rejects_mismatched_shapes(mismatch):
    case = testing.parse(LINEAR_ATTENTION.format(outputs="y, z"), opset=29, sizes=[HEADS | mismatch])
    with pytest.raises(opweld.RunError, match="has the shape"):
        testing.Runner(case.model, []).run(case.requests[0])


def test_linear_attention_declines_per_token_state_output():
    text = LINEAR_ATTENTION.format(outputs="y, z, all")
    testing.assert_declines(text, "state after every token", "linear_attention", opset=29, sizes=[HEADS], plugins=[])


@pytest.mark.parametrize(("int16_type", "code"), [("int16", 5), ("uint16", 4)])
@pytest.mark.parametrize(
    ("other", "other_code"), [("int64", 7), ("uint8", 2), ("double", 11), ("bool", 9), ("float16", 10)]
)
def test_casts_to_and_from_16_bit_integers(int16_type, code, other, other_code):
    text = f"({int16_type}[n] x, {other}[n] z) => (y, w) {{ y = Cast<to={other_code}>(x) w = Cast<to={code}>(z) }}"
    high = 10**12 if other == "int64" else 200
    assert_runs(
        "cast", text, values={"x": make_integer_sampler(-2000, 2000), "z": make_integer_sampler(0, high)}, tolerance=0
    )


@pytest.mark.parametrize("last", [2**31 - 1, -(2**31), 2**31, -(2**31) - 1, 2**63 - 1, -(2**63), 2**40 + 3])
@pytest.mark.parametrize(("code", "dtype"), [(1, np.float32), (11, np.float64)])
def test_int64_casts_to_the_nearest_float(last, code, dtype):
    x = np.array([*range(-20, 20), last])
    np.testing.assert_array_equal(
        run_graph(f"(int64[n] x) => (y) {{ y = Cast<to={code}>(x) }}", x=x)[0], x.astype(dtype)
    )
