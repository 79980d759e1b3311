"""x / sqrt(mean(x ** 2) + epsilon) * scale  ->  RMSNormalization(x, scale)"""

import numpy as np

from opweld import Builder, Context, Node, Pattern, PatternBuilder, Value, dims, require, rule


def _build_rms_pattern(op: PatternBuilder, x: Pattern, axes: Pattern, epsilon: Pattern) -> Pattern:
    mean = op.ReduceMean(op.one_of(x**2.0, x * x), axes, keepdims=1) + epsilon
    root = op.Sqrt(mean)
    return op.one_of(x / root, x * op.one_of(op.Reciprocal(root), 1.0 / root, mean**-0.5))


@rule(_build_rms_pattern)
def _rms_norm(op: Builder, node: Node, context: Context, x: Value, axes: Value | None, epsilon: Value) -> Value:
    shape = x.known_shape()
    require(x.dtype == "float32", f"the element type is {x.dtype}; expected float32")
    require(axes and axes.ints in ([-1], [len(shape) - 1]), f"ReduceMean axes must be [-1]; got {axes and axes.ints}")
    require(
        epsilon.scalar is not None and dims.fits(epsilon.shape, shape),
        f"epsilon must be a scalar constant; got a tensor of shape {epsilon.shape}",
    )
    context.require_no_decision(node.output)
    return op.RMSNormalization(x, np.ones(dims.static(shape[-1:]) or (), np.float32), epsilon=epsilon.scalar)


@rule(lambda op, x, ones, scale: op.RMSNormalization(x, ones).named("normalized") * scale)
def _rms_scale(op: Builder, x: Value, ones: Value, scale: Value, normalized: Value) -> Value | None:
    norm = normalized.producer
    if norm is None or ones.constant is None or x.shape is None or scale.shape != x.shape[norm.attrs["axis"] :]:
        return None
    return op.like(norm, [x, scale]).output if (ones.constant == 1).all() else None


RULES = [_rms_norm, _rms_scale]
