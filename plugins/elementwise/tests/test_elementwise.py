import numpy as np
import pytest
from oracle import run_onnxruntime

from opweld import testing

PLUGIN_OPTIONS = {"plugins": ["elementwise"], "oracle": run_onnxruntime}
BATCH_NORM = "float[5] S, float[5] B, float[5] M, float[5] V"
VARIANCE = {"V": np.linspace(0.5, 2, 5)}


def assert_single_kernel(text, **options):
    testing.assert_fuses(text, ["Elementwise"], ["elementwise_program"], **PLUGIN_OPTIONS, **options)


def test_chain_that_forks_joins_and_broadcasts():
    assert_single_kernel("""(float[n,5,w] x, float[5,1] S, float[w] b) => (float[] y)
        { m = Mul(x, S) t = Tanh(m) a = Sub(b, m) y = Max(a, t) }""")


@pytest.mark.parametrize(
    "body",
    [
        "s = Softplus(x) y = Tanh(s)",
        "s = Softplus(x) y = Clip(s, low, high)",
        "s = Add(x, z) y = Relu(s)",
        "s = Sub(x, z) y = Mul(s, high)",
        "s = Mul(x, z) y = HardSigmoid<alpha=0.3, beta=0.4>(s)",
        "s = Min(x, z) y = Clip(s, , high)",
        "s = Pow(x, two) y = Sum(s, x, z)",
        "s = Celu<alpha=1.5>(x) y = ThresholdedRelu<alpha=0.2>(s)",
    ],
)
def test_two_operators(body):
    constants = "<float low = {0.25}, float high = {0.75}, int64 two = {2}>"
    assert_single_kernel(f"(float[n,3,w] x, float[n,3,w] z) => (float[] y) {constants} {{ {body} }}", near_misses=False)


@pytest.mark.parametrize("shape", ["n,5", "n,5,w", "n,5,h,w"])
def test_batch_norm_and_activation(shape):
    text = f"""(float[{shape}] x, {BATCH_NORM}) => (float[] y)
        {{ b = BatchNormalization<epsilon=0.01>(x, S, B, M, V) y = HardSwish(b) }}"""
    assert_single_kernel(text, values=VARIANCE, near_misses=shape == "n,5")


def test_batch_norm_becomes_matmul_post_ops():
    text = f"""(float[n,7] x, float[7,5] W, {BATCH_NORM}) => (float[] y)
        {{ m = MatMul(x, W) b = BatchNormalization(m, S, B, M, V) y = Relu(b) }}"""
    plugins = ["elementwise", "fc-enable"]
    testing.assert_fuses(text, ["FC + mul + add + relu"], plugins=plugins, oracle=run_onnxruntime, values=VARIANCE)


def test_comparisons_logic_and_where():
    assert_single_kernel("""(float[n,w] x, float[n,w] z, bool[w] flags) => (float[] y)
        { a = Greater(x, z) e = Exp(x) b = LessOrEqual(e, z) c = Xor(a, flags) d = Not(b) f = And(c, d)
          g = Equal(x, x) h = And(f, g) i = Or(h, b) y = Where(i, e, z) }""")


def test_where_ignores_unselected_nan():
    x = np.float32([-1, 0, 2, np.inf, np.nan])
    text = "(float[5] x) => (float[] y) <float o = {0}> { p = Greater(x, o) l = Log(x) y = Where(p, l, x) }"
    assert_single_kernel(text, values={"x": x}, near_misses=False)


@pytest.mark.parametrize("dtype", ["int64", "uint8", "bool", "double"])
def test_cast_begins_a_chain(dtype):
    text = f"({dtype}[n,w] m) => (float[] y) <float one = {{1}}> {{ c = Cast<to=1>(m) s = Sub(one, c) y = Exp(s) }}"
    assert_single_kernel(text, near_misses=False)


def test_transposed_operand():
    text = "(float[n,w] x, float[w,n] z) => (float[] y) { t = Transpose(z) a = Add(x, t) m = Mul(a, t) y = Sub(m, a) }"
    testing.assert_fuses(
        text, ["Transpose", "Elementwise"], **PLUGIN_OPTIONS, sizes=[{"n": 70, "w": 131}], near_misses=False
    )


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("(float[n,3] x) => (float[] y, float[] t) { t = Tanh(x) y = Neg(t) }", "is a graph output"),
        ("(float[n,3] x) => (float[] y) { t = Tanh(x) s = Softmax(t) y = Add(s, t) }", "has another consumer"),
        ("(float[n,3] x, float[3] z) => (float[] y) { t = Tanh(z) y = Add(x, t) }", "is broadcast"),
        ("(float[n,3] x) => (float[] y) { t = Shrink(x) y = Neg(t) }", "does not implement Shrink"),
    ],
)
def test_chain_boundaries(text, reason):
    testing.assert_declines(text, reason, by="elementwise_chains", **PLUGIN_OPTIONS)


def test_batch_norm_with_dynamic_parameters_is_declined():
    text = f"(float[n,5] x, {BATCH_NORM.replace('M', 'm')}) => (float[] y) {{ y = BatchNormalization(x, S, B, m, V) }}"
    testing.assert_declines(
        text, "a parameter is not constant", by="batch_norm_scale", **PLUGIN_OPTIONS, values=VARIANCE
    )


def test_long_chain_is_split():
    body = " ".join(f"v{n + 1} = Add(v{n}, C{n})" for n in range(40))
    constants = ", ".join(f"float[3] C{n}" for n in range(40))
    text = f"(float[n,3] v0, {constants}) => (float[] v40) {{ {body} }}"
    testing.assert_fuses(text, ["Elementwise"] * 3, **PLUGIN_OPTIONS, near_misses=False)


@pytest.mark.parametrize("seed", range(25))
def test_random_graphs(seed):
    rng = np.random.default_rng(seed)
    values, nodes = ["a", "b", "c", "D"], []
    for index in range(rng.integers(3, 30)):
        binary = rng.random() < 0.6
        op = rng.choice(["Add", "Sub", "Min", "Max"] if binary else ["Tanh", "Neg", "Sigmoid", "Abs", "Elu", "Erf"])
        operands = rng.permutation([values[-1], rng.choice(values)]) if binary else [values[-1]]
        nodes.append(f"v{index} = {op}({', '.join(operands)})")
        values.append(f"v{index}")
    text = (
        f"(float[n,h,w] a, float[h,1] b, float[n,1,w] c, float[1] D) => (float[] {values[-1]}) {{ {' '.join(nodes)} }}"
    )
    testing.assert_equivalent(text, **PLUGIN_OPTIONS, sizes=[{"n": 2, "h": 5, "w": 3}, {"n": 3, "h": 67, "w": 130}])
