"""Builds convolutional networks with random weights, for the tests of several plugins."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper
from oracle import run_onnxruntime

from opweld.testing import assert_equivalent, assert_fuses


def draw_with_non_finite(rng, shape):
    """Returns normally distributed values with two infinities and a NaN."""
    x = rng.standard_normal(shape)
    x.flat[rng.integers(0, x.size, 3)] = np.inf, -np.inf, np.nan
    return x


class Network:
    """Operators are methods that take and return value names; scalars and arrays become constants."""

    def __init__(self, shape, seed=0):
        self.rng = np.random.default_rng(seed)
        self.nodes, self.constants, self.inputs = [], [], []
        self.rank = len(shape)
        self.x = self.add_input(shape)

    def add_input(self, shape):
        self.inputs.append(helper.make_tensor_value_info(f"x{len(self.inputs)}", TensorProto.FLOAT, shape))
        return self.inputs[-1].name

    def draw_normal(self, *shape):
        return self.rng.standard_normal(shape).astype(np.float32)

    def __getattr__(self, op):
        def add_node(*inputs, **attrs):
            name = f"v{len(self.nodes)}"
            self.nodes.append(
                helper.make_node(op, [self._to_value_name(item) for item in inputs], [name], name, **attrs)
            )
            return name

        return add_node

    def _to_value_name(self, item):
        if isinstance(item, str):
            return item
        array = np.asarray(item, np.float32 if isinstance(item, float) else None)
        self.constants.append(numpy_helper.from_array(array, f"c{len(self.constants)}"))
        return self.constants[-1].name

    def add_conv(self, x, channels, filters, window=1, bias=True, op="Conv", **attrs):
        """An int `window` is square, and by default padded to preserve the spatial size."""
        if isinstance(window, int):
            if op == "Conv" and "auto_pad" not in attrs:
                attrs.setdefault("pads", [window // 2] * 2 * (self.rank - 2))
            window = [window] * (self.rank - 2)
        group = attrs.get("group", 1)
        shape = [filters, channels // group] if op == "Conv" else [channels, filters // group]
        weights = self.draw_normal(*shape, *window) / np.float32(np.sqrt(channels // group * np.prod(window)))
        return getattr(self, op)(x, weights, *[self.draw_normal(filters)] * bias, **attrs)

    def add_depthwise(self, x, channels, window=3, **attrs):
        return self.add_conv(x, channels, channels, window, group=channels, **attrs)

    def add_batch_norm(self, x, channels):
        return self.BatchNormalization(
            x, *self.draw_normal(3, channels), abs(self.draw_normal(channels)) + np.float32(0.5)
        )

    def add_squeeze_excite_gate(self, x, channels, hidden):
        squeezed = self.Relu(self.add_conv(self.GlobalAveragePool(x), channels, hidden))
        return self.HardSigmoid(self.add_conv(squeezed, hidden, channels))

    def build_model(self, *outputs, opset=19):
        declared = [
            helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs or self.nodes[-1].output
        ]
        graph = helper.make_graph(self.nodes, "network", self.inputs, declared, self.constants)
        return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", opset)])

    def assert_fuses(self, ops, kernels=(), **settings):
        return assert_fuses(
            self.build_model(), ops, kernels, **{"oracle": run_onnxruntime, "near_misses": False} | settings
        )

    def assert_matches_oracle(self, **settings):
        return assert_equivalent(self.build_model(), oracle=run_onnxruntime, **settings)
