"""Operators that onnx.reference lacks or computes incorrectly. Each class overrides its namesake, in bodies too."""

import itertools
from typing import Any

import numpy as np
from onnx.helper import np_dtype_to_tensor_dtype, tensor_dtype_to_np_dtype
from onnx.reference.op_run import OpRun
from onnx.reference.ops import op_attention, op_rotary_embedding
from onnx.reference.ops.op_cast import cast_to

from opweld_reference.images import ConvTranspose, GridSample, MaxRoiPool, Resize
from opweld_reference.movement import Concat, MaxUnpool, Slice, Unique
from opweld_reference.norms import (
    GroupNormalization,
    InstanceNormalization,
    LayerNormalization,
    MeanVarianceNormalization,
)
from opweld_reference.pools import AveragePool, GlobalLpPool, LpPool, MaxPool
from opweld_reference.quantized import ConvInteger, DynamicQuantizeLinear, QLinearConv, QuantizeLinear
from opweld_reference.recurrent import GRU, LSTM, RNN
from opweld_reference.spectrum import STFT


class _Corrected(OpRun):
    op_domain = ""

    def _check_and_fix_outputs(self, res: tuple[Any, ...]) -> tuple[Any, ...]:
        """An empty optional is None, which the base class rejects."""
        return res


class Optional(_Corrected):
    """An optional is its element, or None; onnx.reference wraps it in a list, and never unwraps it."""

    def _run(self, x: Any = None, **_: Any) -> tuple[Any, ...]:
        return (x,)


class CastLike(_Corrected):
    """Supports `round_mode`."""

    def _run(self, x: Any, like: Any, *, saturate: int = 1, round_mode: str = "up") -> tuple[Any, ...]:
        return (cast_to(x, np_dtype_to_tensor_dtype(like.dtype), bool(saturate), round_mode),)


class Squeeze(_Corrected):
    """An empty list of axes is the same as none."""

    def _run(self, x: Any, axes: Any = None) -> tuple[Any, ...]:
        return (x.squeeze(tuple(axes.flat) if axes is not None and axes.size else None),)


class Attention(op_attention.Attention):
    """In mode 0, the fourth output is the scaled product before the softcap."""

    op_domain = ""

    def _run(self, *inputs: Any, **attrs: Any) -> Any:
        results = super()._run(*inputs, **attrs)
        if len(self.output) < 4 or attrs["qk_matmul_output_mode"] or not attrs["softcap"]:
            return results
        attrs["softcap"] = 0.0
        return *results[:3], super()._run(*inputs, **attrs)[3]


class RotaryEmbedding(op_rotary_embedding.RotaryEmbedding):
    """Checks the ranks of its inputs, which NumPy would otherwise broadcast."""

    op_domain = ""

    def _run(self, *inputs: Any, **attrs: Any) -> Any:
        cos, sin = inputs[1:3]
        position_ids = inputs[3] if len(inputs) > 3 else None
        if position_ids is not None and position_ids.ndim != 2:
            shape = list(position_ids.shape)
            raise ValueError(f"position_ids must have shape [batch_size, sequence_length]; got {shape}")
        rank, condition = (3, "without") if position_ids is None else (2, "with")
        for name, cache in (("cos_cache", cos), ("sin_cache", sin)):
            if cache.ndim != rank:
                raise ValueError(f"{name} must have rank {rank} {condition} position_ids; got {list(cache.shape)}")
        return super()._run(*inputs, **attrs)


class _WithBodies(_Corrected):
    def need_context(self) -> bool:
        return True


class If(_WithBodies):
    """A branch may return an empty optional."""

    def _run(self, condition: Any, *, context: Any, then_branch: Any, else_branch: Any, **_: Any) -> tuple[Any, ...]:
        return tuple((then_branch if condition.item() else else_branch).run(None, context))


class Loop(_WithBodies):
    """Runs without a condition too, and stacks scan outputs of any rank along a new axis."""

    def _run(self, trip_count: Any, condition: Any, *state: Any, context: Any, body: Any, **_: Any) -> tuple[Any, ...]:
        keep_going = np.array(True) if condition is None else condition
        scans: list[list[Any]] = [[] for _ in body.output_names[1 + len(state) :]]
        for iteration in itertools.count() if trip_count is None else range(trip_count.item()):
            if not keep_going.item():
                break
            body_inputs = zip(body.input_names, [np.array(iteration, np.int64), keep_going, *state], strict=True)
            keep_going, *results = body.run(None, context | dict(body_inputs))
            state, scanned = tuple(results[: len(state)]), results[len(state) :]
            for scan, item in zip(scans, scanned, strict=True):
                scan.append(item)
        declared = body.onnx_graph_.output[1 + len(state) :]
        return (
            *state,
            *(
                np.stack(scan) if scan else _make_empty_scan_output(item)
                for scan, item in zip(scans, declared, strict=True)
            ),
        )


def _make_empty_scan_output(declared: Any) -> Any:
    tensor = declared.type.tensor_type
    return np.empty([0, *(dim.dim_value for dim in tensor.shape.dim)], tensor_dtype_to_np_dtype(tensor.elem_type))


CORRECTIONS: list[type[OpRun]] = [
    GRU, LSTM, RNN, STFT, Attention, AveragePool, CastLike, Concat, ConvInteger, ConvTranspose, DynamicQuantizeLinear,
    GlobalLpPool, GridSample, GroupNormalization, If, InstanceNormalization, LayerNormalization, Loop, LpPool, MaxPool,
    MaxRoiPool, MaxUnpool, MeanVarianceNormalization, Optional, QLinearConv, QuantizeLinear, Resize, RotaryEmbedding,
    Slice, Squeeze, Unique,
]  # fmt: skip
