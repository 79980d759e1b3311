"""Finds the steps in which subnormal values may count as zero, as the accuracy contract allows.

Those are the matmuls, convolutions and attention steps whose result reaches no comparison, divisor or logarithm. The
analysis walks backwards from such consumers, through the definitions of fused operators, and stops where a subnormal
value and zero give the same result, as in a sum with a bias.
"""

import itertools
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from opweld.ir.builder import Builder
from opweld.ir.graph import Node, Value, sort_nodes
from opweld.ir.operators import Operator, schema_of
from opweld.plugins.kernels import Schedule

_DOT_PRODUCT_OPS = frozenset("Attention Conv ConvTranspose DeformConv Gemm LinearAttention MatMul".split())
# These compare, divide or take a logarithm, and have a floating-point output.
_SENSITIVE_OPS = frozenset(
    """Ceil Floor Hardmax Log LpNormalization MeanVarianceNormalization Mod Reciprocal ReduceLogSum Shrink Sign
    ThresholdedRelu""".split()
)
_ABSORBING_OPS = frozenset("Cos Cosh Exp IsInf IsNaN LogSoftmax QuantizeLinear Shape Sigmoid Size Softmax".split())
_BIAS_INDICES = {"Add": (0, 1), "Sub": (0, 1), "Conv": (2,), "ConvTranspose": (2,), "LayerNormalization": (2,)}
MIN_ABSORBING_MAGNITUDE = np.float64(1e-30)  # a subnormal float32 is below half of its last bit

MAX_KEY_LENGTH = 1024  # longer lists, such as the nodes of a forest, are not worth comparing


class _Summary(NamedTuple):
    has_dot_product: bool
    has_sensitive_operand: bool  # of the node, or of a node in its definition
    sensitive_indices: list[int]  # of the inputs in which a subnormal value differs from zero


def mark_flushing_steps(schedule: Schedule, operators: Mapping[str, Operator]) -> None:
    """Sets `flushes_subnormals` on the steps of `schedule` and of its bodies."""
    _Analysis(Builder(operators)).visit_schedule(schedule, set())


class _Analysis:
    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._summaries: dict[Hashable, _Summary] = {}  # a model repeats its layers, and an expansion is slow
        self._inner_nodes: set[Node] = set()  # of all definitions so far, which may be nested

    def visit_schedule(self, schedule: Schedule, sensitive: set[Value]) -> None:
        for step in reversed(schedule.steps):
            # A loop's outputs are also the inputs of its next iteration.
            has_sensitive_outputs = step.node.op != "If" or not sensitive.isdisjoint(step.node.outputs)
            for body in step.bodies.values():
                self.visit_schedule(body, set(body.outputs if has_sensitive_outputs else ()))
            summary = self._visit_node(step.node, sensitive)
            step.flushes_subnormals = step.native and summary.has_dot_product and not summary.has_sensitive_operand

    def _visit_node(self, node: Node, sensitive: set[Value]) -> _Summary:
        """Adds the sensitive inputs of `node` to `sensitive`, which must be complete for its outputs."""
        output_flags = tuple(output in sensitive for output in node.outputs)
        operator = self._builder.operators.get(node.op)
        if operator and operator.definition:
            key = node.op, output_flags, _compute_key([*node.attrs.items(), *node.inputs])
            if key not in self._summaries:
                self._summaries[key] = self._summarize_definition(node, output_flags)
            summary = self._summaries[key]
        else:
            summary = _summarize_operator(node, any(output_flags))
        sensitive.update(map(node.input, summary.sensitive_indices))
        return summary

    def _summarize_definition(self, node: Node, output_flags: tuple[bool, ...]) -> _Summary:
        try:
            results = self._builder.expand(node)
        except Exception:  # a faulty definition is an error only where no kernel accepts the node
            return _summarize_operator(node, True)
        inner_nodes = [item for item in sort_nodes(results, only_new=True) if item not in self._inner_nodes]
        self._inner_nodes.update(inner_nodes)
        sensitive = set(itertools.compress(results, output_flags))
        summaries = [self._visit_node(item, sensitive) for item in reversed(inner_nodes)]
        return _Summary(
            any(summary.has_dot_product for summary in summaries),
            any(summary.has_sensitive_operand for summary in summaries),
            [index for index, value in enumerate(node.inputs) if value in sensitive],
        )


def _compute_key(item: object) -> Hashable:
    """Equal for attributes and inputs that give a definition the same summary."""
    if isinstance(item, Value):
        is_vector = item.constant is not None and item.constant.size in (1, *item.constant.shape)
        return item.dtype, item.rank, item.scalar, _can_be_subnormal(item), is_vector and _is_absorbing(item)
    if isinstance(item, list | tuple) and len(item) <= MAX_KEY_LENGTH:
        return tuple(map(_compute_key, item))
    return item if isinstance(item, int | float | str | np.generic | None) else object()


def _summarize_operator(node: Node, has_sensitive_output: bool) -> _Summary:
    indices: Sequence[int] = [1] if node.op == "Div" else []
    if node.op not in _ABSORBING_OPS and (
        _is_sensitive_operator(node) or (has_sensitive_output and not _has_absorbing_bias(node))
    ):
        indices = range(len(node.inputs))
    indices = [index for index in indices if (value := node.inputs[index]) and _can_be_subnormal(value)]
    return _Summary(node.op in _DOT_PRODUCT_OPS, bool(indices), indices)


def _is_sensitive_operator(node: Node) -> bool:
    if node.op == "Pow":
        exponents = node.input(1).constant
        return exponents is None or bool((exponents <= 0).any())
    if node.op == "Equal" and any(value.scalar == -np.inf for value in node.operands):  # tests for a masked row
        return False
    is_opaque = schema_of(node.op) is None or "." in node.op or bool(node.list_bodies())
    lacks_epsilon = node.attrs.get("epsilon", 1) < MIN_ABSORBING_MAGNITUDE
    return node.op in _SENSITIVE_OPS or is_opaque or lacks_epsilon or not all(map(_is_float, node.outputs))


def _has_absorbing_bias(node: Node) -> bool:
    return any(_is_absorbing(bias) for index in _BIAS_INDICES.get(node.op, ()) if (bias := node.optional(index)))


def _is_absorbing(value: Value) -> bool:
    array = value.constant
    return array is not None and _is_float(value) and bool((np.abs(array) >= MIN_ABSORBING_MAGNITUDE).all())


def _is_float(value: Value) -> bool:
    return value.dtype is not None and value.dtype.kind not in "iubO"


def _can_be_subnormal(value: Value) -> bool:
    if value.dtype is not None and not _is_float(value):
        return False
    if value.scalar is not None:
        return bool(0 < abs(value.scalar) < MIN_ABSORBING_MAGNITUDE)
    cast = value.made_by("Cast", "Sqrt")
    return cast is None or _can_be_subnormal(cast.input(0))
