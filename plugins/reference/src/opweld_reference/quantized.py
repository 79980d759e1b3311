"""Quantization operators where onnx.reference is wrong for some inputs."""

# Each `_run` of onnx.reference has parameters of its own, and no types.
# mypy: disable-error-code="override, no-untyped-call, arg-type"

from typing import Any

import numpy as np
from onnx.reference.ops import op_conv_integer, op_dynamic_quantize_linear, op_quantize_linear
from onnx.reference.ops._quant_utils import reshape_input

SATURATION_BOUND = 2.0**20  # past the range of every quantized type


class QuantizeLinear(op_quantize_linear.QuantizeLinear_23):
    """Saturates also where the quotient does not fit an int32."""

    op_domain = ""

    def _run(self, x: Any, scale: Any, *zero_point: Any, **attrs: Any) -> Any:
        results = super()._run(x, scale, *zero_point, **attrs)
        if "int" not in results[0].dtype.name:
            return results
        quotient = (x / reshape_input(scale, x.shape, attrs["axis"], attrs["block_size"])).astype(float)
        bounded = np.copysign(SATURATION_BOUND, quotient).astype(np.float32), np.ones(scale.shape, np.float32)
        (saturated,) = super()._run(*bounded, *zero_point, **attrs | {"precision": 0})
        return (np.where(abs(quotient) > SATURATION_BOUND, saturated, results[0]),)


class DynamicQuantizeLinear(op_dynamic_quantize_linear.DynamicQuantizeLinear):
    """Accepts an empty input."""

    op_domain = ""

    def _run(self, x: Any) -> Any:
        return super()._run(x) if x.size else (x.astype(np.uint8), np.ones((), x.dtype), np.zeros((), np.uint8))


def _align_to_axis(axis: int, vector: Any, rank: int) -> Any:
    return vector.reshape(-1, *[1] * (rank - axis - 1))


class ConvInteger(op_conv_integer.ConvInteger):
    """Accepts a zero point for each channel at any rank."""

    op_domain = ""

    def _run(self, x: Any, w: Any, x_zero: Any = None, w_zero: Any = None, **attrs: Any) -> Any:
        weights = w if w_zero is None else w.astype(np.int32) - _align_to_axis(0, w_zero, w.ndim)
        return super()._run(x, weights, x_zero, None, **attrs)


class QLinearConv(ConvInteger):
    """Accepts a scale for each channel at any rank, and rounds before it adds the zero point."""

    def _run(self, *inputs: Any, **attrs: Any) -> Any:
        x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero = inputs[:8]
        bias = inputs[8] if len(inputs) > 8 else None
        (sums,) = super()._run(x, w, x_zero, w_zero, **attrs)
        sums = sums if bias is None else sums + _align_to_axis(1, bias, sums.ndim)
        scaled = sums.astype(np.float32) * _align_to_axis(1, x_scale * w_scale / y_scale, sums.ndim)
        limits = np.iinfo(y_zero.dtype)
        return (np.clip(np.rint(scaled) + y_zero, limits.min, limits.max).astype(y_zero.dtype),)
