"""Rounding sensitivity analysis, which a pass consults before it moves a rounding that the graph specifies.

Floor(41 / 41) is 1, and Floor(41 * (1 / 41)) is 0. The analysis follows a value's consumers until one is
discontinuous or ill-conditioned, or mixes in a value with unspecified rounding, such as a dot product.
"""

import itertools
from enum import IntEnum

import numpy as np

from opweld.ir.graph import Array, Node, Value
from opweld.ir.operators import schema_of

_DISCONTINUOUS_OPS = frozenset(
    """ArgMax ArgMin BitCast Ceil Equal Floor Greater GreaterOrEqual Hardmax Less LessOrEqual Mod NonMaxSuppression
    NonZero OneHot Range Round Shrink Sign ThresholdedRelu TopK Unique""".split()
)
_SAMPLING_OPS = frozenset(["GridSample", "Resize", "RoiAlign"])  # discontinuous in coordinates and scales
_ILL_CONDITIONED_OPS = frozenset("Acos Acosh Asin Atanh Log Pow QuantizeLinear Reciprocal Sqrt Tan".split())
_SMOOTH_OPS = frozenset("Erf Exp Gelu LayerNormalization LogSoftmax RMSNormalization Sigmoid Softmax Tanh".split())
_DOT_PRODUCT_OPS = frozenset("Conv ConvTranspose Einsum Gemm GRU LSTM MatMul RNN".split())
_ERROR_PROPAGATING_OPS = frozenset("Add BatchNormalization Mul Relu Reshape Transpose".split())
ROUNDING_SENSITIVE_REASON = "the last bit of the result may matter to a consumer"
MAX_PRODUCER_DEPTH = 4
SAMPLE_SIZE = 4096
EXACT_WEIGHT_UNIT = 2.0**-10


class _Sensitivity(IntEnum):
    NONE = 0
    ILL_CONDITIONED = 1
    DISCONTINUOUS = 2


def is_power_of_two(factors: float | Array) -> bool:
    """Whether all `factors` are powers of two, so that multiplying or dividing by them is exact."""
    return bool((np.abs(np.frexp(np.asarray(factors, np.float64))[0]) == 0.5).all())


def has_round_numbers(weights: Array) -> bool:
    """Whether dot products with `weights` are likely to be exact, as with counts, masks and binomial filters."""
    sample = np.asarray(weights.flat[:SAMPLE_SIZE], np.float64)
    magnitudes = np.abs(sample[np.isfinite(sample)])
    has_two_magnitudes = np.count_nonzero(np.diff(np.sort(magnitudes))) < 2  # np.unique is slow on its first call
    return bool(has_two_magnitudes) or not np.mod(magnitudes, EXACT_WEIGHT_UNIT).any()


class RoundingAnalysis:
    """Caches its results, which stay valid under rewrites that preserve semantics."""

    def __init__(self, is_body: bool) -> None:
        # The consumers of a body's outputs are unknown.
        self._output_sensitivity = _Sensitivity.DISCONTINUOUS if is_body else _Sensitivity.NONE
        self._cache: dict[Value, _Sensitivity] = {}
        self._inexact_nodes: dict[Node, bool] = {}
        self._inexact_operands: dict[Node, list[Value]] = {}

    def reaches_discontinuity(self, value: Value) -> bool:
        """Whether the value reaches a comparison, a rounding or a cast to an integer."""
        return self._compute_sensitivity(value) == _Sensitivity.DISCONTINUOUS

    def is_sensitive(self, value: Value) -> bool:
        """Whether `value` reaches a discontinuity, a quantizer, a divisor or a singularity, such as that of Sqrt."""
        return self._compute_sensitivity(value) != _Sensitivity.NONE

    def _compute_sensitivity(self, start: Value) -> _Sensitivity:
        pending = [start]
        while pending:
            value = pending[-1]
            if value in self._cache:
                pending.pop()
                continue
            consumers = [node for node in value.users if not self._is_rounding_masked(node, value)]
            if any(_is_discontinuous(node, value) for node in consumers):
                self._cache[value] = _Sensitivity.DISCONTINUOUS
            elif unvisited := [output for node in consumers for output in node.outputs if output not in self._cache]:
                pending += unvisited
            else:
                initial = self._output_sensitivity if value.is_output else _Sensitivity.NONE
                self._cache[value] = max([initial, *(self._propagate_sensitivity(node, value) for node in consumers)])
        return self._cache[start]

    def _propagate_sensitivity(self, node: Node, value: Value) -> _Sensitivity:
        downstream = max(self._cache[output] for output in node.outputs)
        if node.op in _ILL_CONDITIONED_OPS or (node.op == "Div" and node.input(1) is value):
            return max(downstream, _Sensitivity.ILL_CONDITIONED)
        is_smoothed = node.op in _SMOOTH_OPS and downstream == _Sensitivity.ILL_CONDITIONED
        return _Sensitivity.NONE if is_smoothed else downstream

    def _is_rounding_masked(self, node: Node, value: Value) -> bool:
        if node.op in ("Add", "Sum"):
            if node not in self._inexact_operands:  # two are enough for one to differ from `value`
                inexact = filter(self._is_inexact_value, dict.fromkeys(node.operands))
                self._inexact_operands[node] = list(itertools.islice(inexact, 2))
            return any(other is not value for other in self._inexact_operands[node])
        return _is_shape_consumer(node) or self._is_inexact_node(node)

    def _is_inexact_value(self, value: Value, depth: int = MAX_PRODUCER_DEPTH) -> bool:
        node = value.producer
        if node is None or depth == 0:
            return False
        sources = node.operands if node.op in _ERROR_PROPAGATING_OPS else ()
        return self._is_inexact_node(node) or any(self._is_inexact_value(source, depth - 1) for source in sources)

    def _is_inexact_node(self, node: Node) -> bool:
        """Whether `node` computes inexact dot products, whose summation order the graph does not specify."""
        if node not in self._inexact_nodes:
            is_dot_product = node.op in _DOT_PRODUCT_OPS or (schema_of(node.op) is None and not node.list_bodies())
            weights = [value.constant for value in node.operands[:3] if is_dot_product and value.constant is not None]
            self._inexact_nodes[node] = any(
                array.ndim > 1 and "float" in array.dtype.name and not has_round_numbers(array) for array in weights
            )
        return self._inexact_nodes[node]


def _is_discontinuous(node: Node, value: Value) -> bool:
    if node.op in ("Cast", "CastLike"):
        dtype = node.output.dtype
        return node.input(0) is value and (dtype is None or "float" not in dtype.name)
    if node.op in _SAMPLING_OPS:
        return value in node.inputs[1:]
    # Other domains' operators, such as trees, may compare. So may a fused one with integer outputs.
    is_opaque = bool(node.list_bodies()) or "." in node.op or (schema_of(node.op) is None and _has_integer_output(node))
    return node.op in _DISCONTINUOUS_OPS or is_opaque


def _is_shape_consumer(node: Node) -> bool:
    return node.op in ("Shape", "Size") or node.output.items is not None


def _has_integer_output(node: Node) -> bool:
    return any(output.dtype is not None and output.dtype.kind in "iub" for output in node.outputs)
