"""Builds a random graph and its requests, deterministically from a seed."""

import math
import random
from typing import NamedTuple

import numpy as np
from onnx import helper, numpy_helper

from random_graphs.adversarial_data import INPUT_TRANSFORMS, WEIGHT_TRANSFORMS, make_adversarial

REQUEST_COUNT = 3
MAX_ELEMENTS = 6000
SIZES = (2, 3, 1, 4, 5, 7, 8, 16, 17, 33, 48)


class Dim(tuple):
    """A dimension: one size per request."""

    @property
    def static(self):
        return len(set(self)) == 1

    def map_sizes(self, function, *others):
        return Dim(map(function, self, *map(to_dim, others), strict=False))


def to_dim(size):
    return size if isinstance(size, Dim) else Dim([size] * REQUEST_COUNT)


ONE = to_dim(1)


def multiply_dims(shape):
    return Dim(map(math.prod, zip(ONE, *shape, strict=True)))


def broadcast_shapes(*shapes):
    rank = max(map(len, shapes))
    columns = zip(*([ONE] * (rank - len(shape)) + list(shape) for shape in shapes), strict=True)
    return [Dim(min(set(sizes) - {1}, default=1) for sizes in zip(*column, strict=True)) for column in columns]


class Tensor(NamedTuple):
    name: str
    shape: list
    dtype: str

    @property
    def rank(self):
        return len(self.shape)

    def make_value_info(self, shape=None):
        return helper.make_tensor_value_info(self.name, helper.np_dtype_to_tensor_dtype(np.dtype(self.dtype)), shape)


class GraphBuilder:
    def __init__(self, seed):
        self._choices = random.Random(seed)
        self.adversarial_percent = 0  # probability for an input; half of it for weights
        self.opset = self.choose([17, 18, 13, 21, 23, 11, 14])
        self.float = self.choose_mostly("float32", "float64", percent=4)
        self._free_inputs = []  # unconstrained float inputs, each with its request's non-finite values
        self._allows_empty = self.draw_bool(12)
        self._reuses_dim_name = self.draw_bool(4)
        self.rng = np.random.default_rng(seed)
        self.nodes, self.inputs, self.constants, self.tensors, self.outputs = [], [], [], [], []
        self.requests = [{} for _ in range(REQUEST_COUNT)]
        self.last = None
        self._count = 0

    def draw_index(self, count):
        return self._choices.randrange(count) if count > 1 else 0

    def choose(self, options):
        return options[self.draw_index(len(options))]

    def draw_bool(self, percent):
        return self.draw_index(100) >= 100 - percent

    def choose_mostly(self, default, *others, percent=10):
        return self.choose(others) if self.draw_bool(percent) else default

    def draw_permutation(self, count):
        remaining = list(range(count))
        return [remaining.pop(self.draw_index(len(remaining))) for _ in range(count)]

    def draw_axis(self, rank, axis=None):
        """Returns `axis`, or a random one, as a non-negative or a negative index."""
        return (self.draw_index(rank) if axis is None else axis % rank) - rank * self.draw_bool(50)

    def draw_dim(self, max_size=48, min_size=1, static=False):
        sizes = [size for size in SIZES if min_size <= size <= max_size] or [min_size]
        if static or self.draw_bool(55):
            return to_dim(0 if self._allows_empty and min_size == 1 and self.draw_bool(8) else self.choose(sizes))
        last = 0 if self._allows_empty and min_size == 1 and self.draw_bool(50) else self.choose(sizes)
        return Dim([self.choose(sizes), self.choose(sizes), last])

    def draw_shape(self, rank, static=(), max_elements=MAX_ELEMENTS):
        """`static` lists the axes that must have the same size in every request."""
        shape = []
        for axis in reversed(range(rank)):
            shape.insert(0, self.draw_dim(max_elements // 2**axis, static=axis in static or axis - rank in static))
            max_elements //= max(*shape[0], 1)
        return shape

    def make_name(self, prefix):
        self._count += 1
        return f"{prefix}{self._count}"

    def draw_array(self, shape, dtype):
        if dtype.startswith("float"):
            return np.asarray(self.rng.standard_normal(shape), dtype)
        low, high = {"bool": (0, 2), "uint8": (0, 256), "int8": (-128, 128)}.get(dtype, (-9, 10))
        return np.asarray(self.rng.integers(low, high, shape)).astype(dtype)

    def add_input(self, shape, dtype=None, fill=None):
        """`fill(shape)` generates the elements."""
        tensor = Tensor(self.make_name("x"), list(map(to_dim, shape)), dtype or self.float)
        declared = [self._declare_dim(size) for size in tensor.shape]
        self.inputs.append(tensor.make_value_info(self.choose_mostly(declared, None, percent=2)))
        for index, feeds in enumerate(self.requests):
            sizes = tuple(size[index] for size in tensor.shape)
            array = np.array(fill(sizes) if fill else self.draw_array(sizes, tensor.dtype), tensor.dtype)
            if not fill and array.dtype.kind == "f" and self.draw_bool(self.adversarial_percent):
                array = np.array(make_adversarial(self.rng, array, INPUT_TRANSFORMS), tensor.dtype)
            if index and not fill and array.size and array.dtype.kind == "f":
                self._free_inputs.append((array, np.nan if index == 1 else [np.inf, -np.inf]))
            feeds[tensor.name] = array
        self.tensors.append(tensor)
        return tensor

    def _declare_dim(self, size):
        if size.static and not self.draw_bool(5):
            return size[0]
        return "n" if self._reuses_dim_name else self.choose_mostly("d" + "_".join(map(str, size)), None)

    def add_constant(self, value, dtype=None):
        with np.errstate(over="ignore"):
            array = np.asarray(value, dtype or self.float)
        tensor = Tensor(self.make_name("C"), list(map(to_dim, array.shape)), array.dtype.name)
        if self.draw_bool(5):
            self.nodes.append(helper.make_node("Constant", [], [tensor.name], value=numpy_helper.from_array(array)))
        else:
            self.constants.append(numpy_helper.from_array(array, tensor.name))
        return tensor

    def add_ints(self, values):
        return self.add_constant(values, "int64")

    def add_scalar(self, value, like):
        """Adds a scalar constant, occasionally with unit axes or a perturbed value."""
        shape = self.choose_mostly((), (1,), (1,) * like.rank, (1,) * (like.rank + 1), percent=8)
        return self.add_constant(np.full(shape, self.choose_mostly(value, value * 1.01, -value, percent=3)), like.dtype)

    def add_weights(self, shape, fill=None, dtype=None):
        """Adds a constant, or an input if `shape` is dynamic and in 10% of the other cases."""
        shape, dtype = list(map(to_dim, shape)), dtype or self.float
        if not all(size.static for size in shape) or self.draw_bool(10):
            return self.add_input(shape, dtype, fill)
        sizes = [size[0] for size in shape]
        return self.add_constant(fill(sizes) if fill else self.draw_array(sizes, dtype), dtype)

    def make_initializer(self, fan_in):
        """Returns a fill function that scales by 1 / sqrt(fan_in), and may make the weights adversarial."""

        def fill_weights(shape):
            x = self.rng.standard_normal(shape) / math.sqrt(max(fan_in, 1))
            is_adversarial = self.draw_bool(self.adversarial_percent // 2)
            return make_adversarial(self.rng, x, WEIGHT_TRANSFORMS) if is_adversarial else x

        return fill_weights

    def draw_positive(self, shape):
        return self.rng.uniform(0.5, 2, shape)

    def draw_broadcast_shape(self, shape, enlarge=True):
        """Returns a shape that broadcasts against `shape`."""
        match self.draw_index(8 if enlarge and max(multiply_dims(shape)) < MAX_ELEMENTS else 6):
            case 0:
                return list(shape)
            case 1:
                return list(shape[-1:])
            case 2:
                return [ONE] * self.draw_index(len(shape) + 1)
            case 3:
                return [size if axis == 1 else ONE for axis, size in enumerate(shape)][self.draw_index(2) :]
            case 4:
                return [self.choose([size, ONE]) for size in shape[self.draw_index(len(shape) + 1) :]]
            case 5:  # broadcasts in one request only
                return [self.choose([size, size if size.static else Dim([size[0], 1, size[2]])]) for size in shape]
            case 6:
                return [self.draw_dim(3) if size == ONE else size for size in shape]
        return [self.draw_dim(3), *shape] if len(shape) < 6 else list(shape)

    def choose_operand(self, x):
        """Returns a second operand for `x`: an earlier value, a constant or an input."""
        earlier = [item for item in self.tensors if item.dtype == x.dtype and item.shape == x.shape]
        if earlier and self.draw_bool(30):
            return self.choose(earlier)
        return self.choose([self.add_weights, self.add_input])(self.draw_broadcast_shape(x.shape), dtype=x.dtype)

    def choose_source(self, ranks=(2, 3, 1, 4, 0, 5), static=(), make_shape=None):
        """Returns a motif's input: an earlier value that satisfies `ranks` and `static`, or else a new input."""
        for x in (self.choose_mostly(self.last, *self.tensors or [None]), self.last):
            if x and x.dtype == self.float and x.rank in ranks and all(x.shape[axis].static for axis in static):
                if max(multiply_dims(x.shape)) <= 4 * MAX_ELEMENTS:
                    return x
        rank = self.choose(ranks)
        return self.add_input(make_shape(rank) if make_shape else self.draw_shape(rank, static))

    def add_node(self, op, inputs, shapes, dtypes, **attrs):
        """Attributes that are None are omitted."""
        results = [Tensor(self.make_name("v"), list(map(to_dim, s)), t) for s, t in zip(shapes, dtypes, strict=True)]
        names = [item.name if item else "" for item in inputs]
        while names and not names[-1]:
            names.pop()
        self.nodes.append(helper.make_node(op, names, [item.name for item in results], **attrs))
        self.tensors += results
        self.last = results[0]
        if self.draw_bool(2):
            self.outputs.append(self.choose(results))
        return results

    def add_op(self, op, *inputs, shape=None, dtype=None, **attrs):
        """By default the result has the first input's type and shape."""
        shape = inputs[0].shape if shape is None else shape
        return self.add_node(op, inputs, [shape], [dtype or inputs[0].dtype], **attrs)[0]

    def add_binary(self, op, a, b, dtype=None):
        """Either operand may be a Python scalar. The operands of Add and Mul are often swapped."""
        like = a if isinstance(a, Tensor) else b
        a, b = (item if isinstance(item, Tensor) else self.add_scalar(item, like) for item in (a, b))
        if self.draw_bool(40 if op in ("Add", "Mul") else 2):
            a, b = b, a
        return self.add_op(op, a, b, shape=broadcast_shapes(a.shape, b.shape), dtype=dtype)

    def add_cast(self, x, dtype):
        return self.add_op("Cast", x, dtype=dtype, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def add_op_with_axes(self, op, x, axes, shape, **attrs):
        """The axes became an input in opset 13 or 18."""
        if self.opset >= (13 if op in ("ReduceSum", "Squeeze", "Unsqueeze") else 18):
            return self.add_op(op, x, self.add_ints(axes), shape=shape, **attrs)
        return self.add_op(op, x, shape=shape, axes=axes, **attrs)

    def add_reduce(self, op, x, axes, keepdims=1):
        reduced = {axis % x.rank for axis in axes}
        shape = [
            ONE if axis in reduced else size for axis, size in enumerate(x.shape) if keepdims or axis not in reduced
        ]
        return self.add_op_with_axes(op, x, axes, shape, keepdims=keepdims)

    def insert_non_finite(self):
        """Inserts NaN and infinities in some graphs' inputs; rarely if it quantizes, which is undefined for NaN."""
        quantizes = any(node.op_type.endswith("QuantizeLinear") for node in self.nodes)
        if self.draw_bool(1 if quantizes else 14):
            for array, specials in self._free_inputs:
                array.flat[self.rng.integers(0, array.size, 2)] = specials

    def build_model(self):
        consumed = {name for node in self.nodes for name in node.input}
        outputs = {item.name: item for item in [*self.outputs, *(x for x in self.tensors if x.name not in consumed)]}
        declared = [item.make_value_info() for item in outputs.values()]
        graph = helper.make_graph(self.nodes, "g", self.inputs, declared, self.constants)
        return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", self.opset)])
