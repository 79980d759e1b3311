"""The cases of operators.py, as ONNX text. Inputs whose names start with a capital are constants."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

Values = Callable[[np.random.Generator, tuple[int, ...]], Any]


class Case(NamedTuple):
    name: str
    inputs: str
    nodes: str
    small: str = "n=4 w=96"
    large: str = "n=1024 w=768"
    outputs: str = "float[] y"
    constants: str = ""
    values: Mapping[str, Values] = {}
    checked: bool = True


def make_uniform(low: float, high: float) -> Values:
    return lambda rng, shape: rng.uniform(low, high, shape)


def draw_boxes(rng: np.random.Generator, shape: tuple[int, ...]) -> Any:
    corners = rng.uniform(0, 48, (*shape[:-1], 2))
    return np.concatenate([corners, corners + rng.uniform(2, 16, corners.shape)], axis=-1)


X, XZ, INTS = "float[n,w] x", "float[n,w] x, float[n,w] z", "int64[n,w] x, int64[n,w] z"
BOOLS, INT64S = "bool[] y", "int64[] y"
FIRST, LAST = "int64[1] a = {0}", "int64[1] a = {-1}"
POSITIVE, INDICES = {"x": make_uniform(0.5, 2)}, {"i": make_uniform(0, 96)}
IMAGE, IMAGES = "float[1,64,h,w] x", ("h=7 w=7", "h=112 w=112")
HEADS = ("s=16", "s=256")
POOL_2X2 = "kernel_shape=[2,2], strides=[2,2]"
CHANNELS = "float[64] S, float[64] B"


def make_recurrent_case(name: str, op: str, gates: int, attrs: str, directions: int, sizes: tuple[str, str]) -> Case:
    rows = gates * 128
    weights = f"float[{directions},{rows},128] W, float[{directions},{rows},128] R, float[{directions},{2 * rows}] B"
    values = dict.fromkeys("WRB", make_uniform(-0.1, 0.1))
    return Case(
        name, f"float[t,n,128] x, {weights}", f"y = {op}<hidden_size=128{attrs}>(x, W, R, B)", *sizes, values=values
    )


LOOP = """y = Loop<body = step (int64 i, bool c, float[n,w] h) => (bool more, float[] next)
    { more = Identity(c) t = Tanh(h) next = Add(t, x) }>(trips, go, x)"""
SEQUENCE = """rows = SplitToSequence(x) count = SequenceLength(rows) none = SequenceEmpty()
    all = Loop<body = step (int64 i, bool c, seq(float[]) s) => (bool more, seq(float[]) t)
        { more = Identity(c) row = SequenceAt(rows, i) r = Relu(row) t = SequenceInsert(s, r) }>(count, go, none)
    y = ConcatFromSequence<axis=0>(all)"""
IF = """y = If<then_branch = yes () => (float[] r) { r = Relu(x) },
    else_branch = no () => (float[] s) { s = Abs(x) }>(c)"""

CASES = [
    Case("call overhead", X, "y = Relu(x)", "n=1 w=1", "n=1 w=16"),
    *(Case(op, X, f"y = {op}(x)") for op in "Relu Sigmoid Tanh Exp Erf Gelu Softplus Sin Atan Floor".split()),
    *(Case(op, X, f"y = {op}(x)", values=POSITIVE) for op in ("Log", "Sqrt")),
    Case("Pow", X, "y = Pow(x, e)", constants="float e = {1.7}", values=POSITIVE),
    *(Case(op, XZ, f"y = {op}(x, z)") for op in ("Add", "Div", "Max")),
    Case("Mul by a row", "float[n,w] x, float[w] z", "y = Mul(x, z)"),
    Case("Mul by a column", "float[n,w] x, float[n,1] z", "y = Mul(x, z)"),
    Case("Add of short rows", "float[n,w,3] x, float[3] z", "y = Add(x, z)", large="n=512 w=512"),
    Case("Add int64", INTS, "y = Add(x, z)", outputs=INT64S),
    Case("Mod int64", "int64[n,w] x", "y = Mod(x, m)", outputs=INT64S, constants="int64 m = {7}"),
    Case("Less", XZ, "y = Less(x, z)", outputs=BOOLS),
    Case("Equal int64", INTS, "y = Equal(x, z)", outputs=BOOLS),
    Case("And", "bool[n,w] x, bool[n,w] z", "y = And(x, z)", outputs=BOOLS),
    Case("Where", "bool[n,w] c, float[n,w] x, float z", "y = Where(c, x, z)"),
    Case("Cast int64 to float", "int64[n,w] x", "y = Cast<to=1>(x)"),
    Case("Cast bool to float", "bool[n,w] x", "y = Cast<to=1>(x)"),
    Case("Cast float to int64", X, "y = Cast<to=7>(x)", outputs=INT64S),
    Case("Cast float to float16", X, "y = Cast<to=10>(x)", outputs="float16[] y"),
    *(
        Case(f"{op} of {side}", X, f"y = {op}(x, a)", constants=axis)
        for op in ("ReduceSum", "ReduceMax", "ReduceL2")
        for side, axis in (("rows", LAST), ("columns", FIRST))
    ),
    Case("ReduceMean of short rows", "float[n,w,4] x", "y = ReduceMean(x, a)", large="n=512 w=512", constants=LAST),
    Case("ReduceMean of all", X, "y = ReduceMean(x)"),
    Case("ReduceLogSumExp", X, "y = ReduceLogSumExp(x, a)", constants=LAST),
    Case("ArgMax of rows", X, "y = ArgMax<axis=1>(x)", outputs=INT64S),
    Case("ArgMax of columns", X, "y = ArgMax(x)", large="n=21 w=65536", outputs=INT64S),
    Case("CumSum", X, "y = CumSum(x, a)", constants="int64 a = {1}"),
    Case("Softmax", X, "y = Softmax(x)"),
    Case("Softmax of columns", X, "y = Softmax<axis=0>(x)", large="n=16 w=33600"),
    Case("Softmax of short rows", "float[n,w,4] x", "y = Softmax(x)", large="n=256 w=256"),
    Case("LogSoftmax", X, "y = LogSoftmax(x)"),
    Case(
        "LayerNormalization",
        "float[n,768] x, float[768] S, float[768] B",
        "y = LayerNormalization(x, S, B)",
        "n=1",
        "n=1024",
    ),
    Case("LpNormalization", X, "y = LpNormalization(x)"),
    *(
        Case(
            f"TopK of {k}", X, "y, i = TopK(x, k)", "n=1 w=400", large, "float[] y, int64[] i", f"int64[1] k = {{{k}}}"
        )
        for k, large in ((1, "n=1024 w=768"), (5, "n=8 w=50257"), (300, "n=1 w=24000"))
    ),
    Case("NonZero", "bool[n,w] x", "y = NonZero(x)", outputs=INT64S),
    Case("Compress", "float[n,w] x, bool[n] c", "y = Compress<axis=0>(x, c)"),
    Case("Gather of rows", "float[96,w] x, int64[n] i", "y = Gather(x, i)", values=INDICES),
    Case("Gather of columns", "float[n,96] x, int64[w] i", "y = Gather<axis=1>(x, i)", values=INDICES),
    Case("GatherElements", "float[n,96] x, int64[n,w] i", "y = GatherElements<axis=1>(x, i)", values=INDICES),
    Case("GatherND", "float[96,96] x, int64[n,w,2] i", "y = GatherND(x, i)", large="n=256 w=256", values=INDICES),
    Case(
        "ScatterElements",
        "float[n,96] x, int64[n,w] i, float[n,w] u",
        "y = ScatterElements<axis=1>(x, i, u)",
        values=INDICES,
    ),
    Case("ScatterND", "float[n,w] x, int64[1,1] i, float[1,w] u", "y = ScatterND(x, i, u)"),
    Case(
        "OneHot",
        "int64[n,w] i, float[2] V",
        "y = OneHot(i, d, V)",
        "n=1 w=8",
        "n=64 w=128",
        constants="int64 d = {96}",
        values=INDICES,
    ),
    Case("Trilu", X, "y = Trilu(x)"),
    Case("Transpose", X, "y = Transpose(x)"),
    Case("Transpose of heads", "float[1,s,12,64] x", "y = Transpose<perm=[0,2,1,3]>(x)", *HEADS),
    Case("Transpose to 3 channels", "float[1,3,h,w] x", "y = Transpose<perm=[0,2,3,1]>(x)", "h=8 w=8", "h=512 w=512"),
    Case(
        "Transpose of bytes",
        "uint8[1,h,w,3] x",
        "y = Transpose<perm=[0,3,1,2]>(x)",
        "h=8 w=8",
        "h=512 w=512",
        "uint8[] y",
    ),
    Case("Reshape", X, "y = Reshape(x, a)", constants=LAST),
    Case("Concat", XZ, "y = Concat<axis=1>(x, z)"),
    Case("Concat of pairs", "float[n,w,1] x, float[n,w,1] z", "y = Concat<axis=2>(x, z)"),
    Case("Split", X, "y, z = Split<axis=1, num_outputs=2>(x)", outputs="float[] y, float[] z"),
    Case(
        "Slice with a step",
        X,
        "y = Slice(x, s, e, s, p)",
        constants="int64[1] s = {1}, int64[1] e = {9999}, int64[1] p = {2}",
    ),
    Case("Tile", X, "y = Tile(x, r)", large="n=256 w=512", constants="int64[2] r = {2,3}"),
    Case("Expand", "float[n,1,w] x", "y = Expand(x, r)", large="n=128 w=768", constants="int64[2] r = {8,1}"),
    Case("ConstantOfShape", X, "s = Shape(x) y = ConstantOfShape(s)"),
    Case("Range", X, "e = Size(x) y = Range(s, e, s)", outputs=INT64S, constants="int64 s = {1}"),
    Case("Pad", IMAGE, "y = Pad(x, p)", *IMAGES, constants="int64[8] p = {0,0,1,1,0,0,1,1}"),
    Case("RandomNormalLike", X, "y = RandomNormalLike(x)", checked=False),
    Case("MatMul with weights", "float[n,768] x, float[768,768] W", "y = MatMul(x, W)", "n=1", "n=256"),
    Case("MatMul of two inputs", "float[n,w] x, float[w,n] z", "y = MatMul(x, z)", large="n=512 w=768"),
    Case("MatMul of heads", "float[1,12,s,64] x, float[1,12,64,s] z", "y = MatMul(x, z)", *HEADS),
    Case("MatMul of tiny matrices", "float[n,4,8] x, float[n,8,4] z", "y = MatMul(x, z)", "n=4", "n=4096"),
    Case("Einsum", "float[1,s,12,64] x, float[1,s,12,64] z", 'y = Einsum<equation="bihd,bjhd->bhij">(x, z)', *HEADS),
    Case("Conv", f"{IMAGE}, float[64,64,3,3] W", "y = Conv<pads=[1,1,1,1]>(x, W)", *IMAGES),
    Case("Conv depthwise", f"{IMAGE}, float[64,1,3,3] W", "y = Conv<pads=[1,1,1,1], group=64>(x, W)", *IMAGES),
    Case("Conv 1-D", "float[1,128,t] x, float[128,128,3] W", "y = Conv<pads=[1,1]>(x, W)", "t=4", "t=3000"),
    Case("ConvTranspose", f"{IMAGE}, float[64,32,2,2] W", "y = ConvTranspose<strides=[2,2]>(x, W)", *IMAGES),
    *(Case(op, IMAGE, f"y = {op}<kernel_shape=[3,3], strides=[2,2]>(x)", *IMAGES) for op in ("MaxPool", "AveragePool")),
    Case("GlobalAveragePool", IMAGE, "y = GlobalAveragePool(x)", *IMAGES),
    *(
        Case(f"Resize {mode}", IMAGE, f'y = Resize<mode="{mode}">(x, , s)', *IMAGES, constants="float[4] s = {1,1,2,2}")
        for mode in ("nearest", "linear")
    ),
    Case(
        "BatchNormalization",
        f"{IMAGE}, {CHANNELS}",
        "y = BatchNormalization(x, S, B, B, S)",
        *IMAGES,
        values={"S": make_uniform(1, 2)},
    ),
    Case("InstanceNormalization", f"{IMAGE}, {CHANNELS}", "y = InstanceNormalization(x, S, B)", *IMAGES),
    Case("LRN", IMAGE, "y = LRN<size=5>(x)", *IMAGES),
    Case("DepthToSpace", IMAGE, "y = DepthToSpace<blocksize=2>(x)", *IMAGES),
    Case(
        "GridSample",
        "float[8,32,h,h] x, float[8,q,4,2] g",
        "y = GridSample(x, g)",
        "h=8 q=4",
        "h=40 q=300",
        values={"g": make_uniform(-1, 1)},
    ),
    Case(
        "RoiAlign",
        "float[2,64,64,64] x, float[k,4] r, int64[k] i",
        "y = RoiAlign<output_height=7, output_width=7, sampling_ratio=2>(x, r, i)",
        "k=2",
        "k=300",
        values={"r": draw_boxes},
    ),
    Case(
        "NonMaxSuppression",
        "float[1,k,4] b, float[1,c,k] s",
        "y = NonMaxSuppression(b, s, max_boxes, iou, min_score)",
        "k=50 c=1",
        "k=8400 c=8",
        INT64S,
        "int64[1] max_boxes = {300}, float[1] iou = {0.5}, float[1] min_score = {0.5}",
        {"b": draw_boxes},
    ),
    Case(
        "STFT",
        "float[1,t,1] x, float[400] W",
        "y = STFT(x, step, W)",
        "t=400",
        "t=16000",
        constants="int64 step = {160}",
    ),
    make_recurrent_case("LSTM", "LSTM", 4, "", 1, ("t=1 n=1", "t=200 n=1")),
    make_recurrent_case("LSTM bidirectional", "LSTM", 4, ', direction="bidirectional"', 2, ("t=25 n=1", "t=100 n=32")),
    make_recurrent_case("GRU", "GRU", 3, ", linear_before_reset=1", 1, ("t=1 n=1", "t=100 n=32")),
    *(
        Case(f"{op} of one channel", "float[1,1,h,w] x", f"y = {op}<{window}>(x)", "h=12 w=16", "h=480 w=640")
        for op, window in (("MaxPool", "kernel_shape=[9,9], pads=[4,4,4,4]"), ("AveragePool", POOL_2X2))
    ),
    Case("MaxPool with indices", IMAGE, f"y, i = MaxPool<{POOL_2X2}>(x)", *IMAGES, "float[] y, int64[] i"),
    Case("MaxUnpool", f"{IMAGE}, int64[1,64,h,w] i", f"y = MaxUnpool<{POOL_2X2}>(x, i)", *IMAGES, values=INDICES),
    *(
        Case(
            f"ConvTranspose {name}",
            f"float[1,128,t] x, float[128,{shape}] W",
            f"y = ConvTranspose<{attrs}>(x, W)",
            "t=8",
            "t=400",
        )
        for name, shape, attrs in (("1-D", "64,11", "strides=[5]"), ("depthwise", "1,12", "strides=[2], group=128"))
    ),
    Case("ConvTranspose 3x3", f"{IMAGE}, float[64,32,3,3] W", "y = ConvTranspose<strides=[2,2]>(x, W)", *IMAGES),
    Case(
        "DeformConv",
        f"{IMAGE}, float[64,64,3,3] W, float[1,18,h,w] at",
        "y = DeformConv<pads=[1,1,1,1]>(x, W, at)",
        "h=7 w=7",
        "h=56 w=56",
    ),
    Case(
        "GridSample of a volume",
        "float[1,4,8,h,h] x, float[1,8,h,h,3] g",
        "y = GridSample(x, g)",
        "h=4",
        "h=64",
        values={"g": make_uniform(-1, 1)},
    ),
    *(
        Case(
            f"Resize of bytes, {name}",
            f"uint8[{shape}] x",
            'y = Resize<mode="linear">(x, , s)',
            "h=8",
            "h=320",
            "uint8[] y",
            f"float[4] s = {{{scales}}}",
        )
        for name, shape, scales in (("planes", "1,3,h,h", "1,1,1.5,1.5"), ("pixels", "1,h,h,3", "1,1.5,1.5,1"))
    ),
    Case("MatMul float64", "double[n,256] x, double[256,256] W", "y = MatMul(x, W)", "n=4", "n=512", "double[] y"),
    *(
        Case(f"{op} float64", "double[n,w] x", f"y = {op}(x)", outputs="double[] y", values=POSITIVE)
        for op in ("Tanh", "Log", "Softmax")
    ),
    Case("Sequence in a loop", X, SEQUENCE, large="n=500 w=768", constants="bool go = {1}"),
    Case("If", f"bool c, {X}", IF),
    Case("Loop of 50", X, LOOP, large="n=64 w=768", constants="int64 trips = {50}, bool go = {1}"),
]
