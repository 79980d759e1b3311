"""Times element-wise programs: as the epilogue of a convolution, and with reductions.

python benchmarks/fused_programs.py [CASE ...]

Each figure is the minimum CPU time of a request on one thread. A case's variants are interleaved. To compare two
releases, run this file with the Python of each.
"""

import argparse
import time

import numpy as np
import onnx

import opweld

ROUND_COUNT = 40
ACTIVATIONS = {
    "relu": "{y} = Relu({x})",
    "prelu": "{y} = PRelu({x}, slopes)",
    "snake": """{y}m = Mul({x}, slopes) {y}s = Sin({y}m) {y}q = Mul({y}s, {y}s) {y}d = Mul({y}q, slopes)
        {y} = Add({x}, {y}d)""",
}
CHANNEL_COUNT = 64
LAYERS = {
    "pointwise": "Conv({x}, pointwise)",
    "strided": "Conv<pads=[1,1,1,1], strides=[2,2]>({x}, dense)",
    "winograd": "Conv<pads=[1,1,1,1]>({x}, dense)",
    "depthwise": f"Conv<pads=[1,1,1,1], group={CHANNEL_COUNT}>({{x}}, depthwise)",
}
NETWORKS = {name: [name] for name in LAYERS} | {"chain": ["pointwise", "depthwise", "pointwise"]}
WEIGHT_SHAPES = {
    "pointwise": (CHANNEL_COUNT, CHANNEL_COUNT, 1, 1),
    "dense": (CHANNEL_COUNT, CHANNEL_COUNT, 3, 3),
    "depthwise": (CHANNEL_COUNT, 1, 3, 3),
    "slopes": (CHANNEL_COUNT, 1, 1),
    "gamma": (384,),
    "beta": (384,),
}
CONSTANTS = (
    "int64[2] pixels = {1, 2}, int64[1] last = {-1}, float epsilon = {1e-6}, float two = {2}, float half = {0.5}"
)
GRN = """m = ReduceMean(g, last) e = Add(m, epsilon) k = Div(g, e) s = Mul(x, k) t = Mul(gamma, s) b = Add(t, beta)
    y = Add(b, x)"""
DECOMPOSED_NORM = "a = Abs(x) p = Pow(a, two) q = ReduceSum(p, {axes}) g = Pow(q, half)"
L2 = "c = Max(g, epsilon) y = Div(x, c)"
# The input's shape, and the graph of each variant.
REDUCTIONS = {
    "grn": (
        (1, 56, 56, 384),
        {"ReduceL2": f"g = ReduceL2(x, pixels) {GRN}", "decomposed": f"{DECOMPOSED_NORM.format(axes='pixels')} {GRN}"},
    ),
    "l2": (
        (4096, 384),
        {
            "ReduceL2": f"g = ReduceL2(x, last) {L2}",
            "F.normalize": "g = ReduceL2(x, last) c = Clip(g, epsilon) s = Shape(x) e = Expand(c, s) y = Div(x, e)",
            "LpNormalization": "y = LpNormalization(x)",
            "decomposed": f"{DECOMPOSED_NORM.format(axes='last')} {L2}",
            "copy": "y = Neg(x)",  # the lower bound: one read and one write
        },
    ),
}


def build_network(layers: list[str], activation: str) -> str:
    """The input and the output are channels-last, as they are inside a model."""
    statements = ["v0 = Transpose<perm=[0,3,1,2]>(x)"]
    for index, layer in enumerate(layers):
        statements.append(f"c{index} = {LAYERS[layer].format(x=f'v{index}')}")
        statements.append(activation.format(x=f"c{index}", y=f"v{index + 1}"))
    return " ".join([*statements, f"y = Transpose<perm=[0,2,3,1]>(v{len(layers)})"])


def create_session(shape: tuple[int, ...], body: str) -> opweld.InferenceSession:
    header = '<ir_version: 10, opset_import: ["": 21]>'
    model = onnx.parser.parse_model(f"{header} main (float{list(shape)} x) => (float[] y) <{CONSTANTS}> {{ {body} }}")
    generator = np.random.default_rng(0)
    for name, weight_shape in WEIGHT_SHAPES.items():
        weights = generator.standard_normal(weight_shape, np.float32) / 8
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, name))
    return opweld.InferenceSession(model.SerializeToString(), opweld.SessionOptions(intra_op_num_threads=1))


def measure_variants(shape: tuple[int, ...], bodies: dict[str, str]) -> dict[str, float]:
    """The seconds per request of each variant."""
    sessions = {name: create_session(shape, body) for name, body in bodies.items()}
    feeds = {"x": np.random.default_rng(1).standard_normal(shape, np.float32)}
    seconds = dict.fromkeys(bodies, float("inf"))
    for _ in range(ROUND_COUNT):
        for name, session in sessions.items():
            for _ in range(2):  # the first request fills the caches
                start = time.thread_time()
                session.run(None, feeds)
                seconds[name] = min(seconds[name], time.thread_time() - start)
    return seconds


def main() -> None:
    cases = {
        name: ((1, 56, 60, CHANNEL_COUNT), {key: build_network(layers, text) for key, text in ACTIVATIONS.items()})
        for name, layers in NETWORKS.items()
    } | REDUCTIONS
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", choices=cases)
    for name in parser.parse_args().cases or cases:
        times = (f"{variant} {seconds * 1e6:.0f} µs" for variant, seconds in measure_variants(*cases[name]).items())
        print(f"{name:10}", ", ".join(times))


if __name__ == "__main__":
    main()
