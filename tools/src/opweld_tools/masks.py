"""Finds the elements of an output that belong to padding, according to the request's attention masks."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opweld import Array
from opweld.tooling import ModelSource
from opweld_tools.feeds.samples import is_mask

MAX_MASKED_BIAS = -1000  # in an additive mask

type _Dim = int | str | None


class PaddingMasks:
    """The inputs of one model that are masks of the shape [batch, tokens]."""

    def __init__(self, source: ModelSource) -> None:
        self._input_shapes = {name: item.shape for name, item in source.inputs.items()}
        self._output_shapes = {item.name: item.shape for item in source.outputs}
        has_matrix = any(len(shape) == 2 for shape in self._input_shapes.values())
        inputs = source.read_graph().inputs if has_matrix else ()
        self.names = [value.name for value in inputs if value.rank == 2 and is_mask(value)]

    def find_padding(self, feeds: Mapping[str, Any], output_name: str, shape: Sequence[int]) -> Array | None:
        """Returns bools that broadcast to `shape`, and are true where every mask of that output marks padding."""
        combined = None
        for name in self.names:
            padding = _decode_mask(name, np.asarray(feeds.get(name)))
            if padding is None or padding.shape[:1] != tuple(shape[:1]):
                continue
            if axis := self._find_token_axis(name, padding.shape[1], output_name, shape):
                aligned_shape = [size if index in (0, axis) else 1 for index, size in enumerate(shape)]
                padding = padding[:, padding.shape[1] - shape[axis] :].reshape(aligned_shape)
                combined = padding if combined is None else combined & padding
        return combined

    def _find_token_axis(self, name: str, token_count: int, output_name: str, shape: Sequence[int]) -> int | None:
        """Equal sizes do not suffice: an embedding may have as many elements as the request has tokens."""
        mask_dim = self._input_shapes[name][1]
        other_dims = {dim for other, dims in self._input_shapes.items() if other != name for dim in dims} - {None}
        declared: Sequence[_Dim] = self._output_shapes[output_name]
        if len(declared) != len(shape):
            declared = [None] * len(shape)
        axes = range(1, len(shape))
        if isinstance(mask_dim, str) and mask_dim in declared[1:]:
            return next((axis for axis in axes if declared[axis] == mask_dim and shape[axis] == token_count), None)
        for axis in axes[:-1]:
            dim = declared[axis]
            if isinstance(dim, str) and dim in other_dims:  # a decoder's new tokens are the end of its mask
                is_token_axis = mask_dim not in other_dims and shape[axis] <= token_count
            else:
                is_token_axis = shape[axis] == token_count and (dim == mask_dim or not isinstance(dim, int))
            if is_token_axis:
                return axis
        return None


def _decode_mask(name: str, mask: Array) -> Array | None:
    """Returns true for padding, or None if the values are neither 0 and 1 nor those of an additive mask."""
    if mask.ndim != 2:
        return None
    is_zero = np.asarray(mask == 0)
    if mask.dtype.kind == "f" and not is_zero.all() and (is_zero | (mask <= MAX_MASKED_BIAS)).all():
        return ~is_zero
    if not (is_zero | (mask == 1)).all() or is_zero.all():  # all zeros may also be an additive mask without padding
        return None
    return ~is_zero if "key_padding" in name else is_zero  # PyTorch's key_padding_mask is true for padding
