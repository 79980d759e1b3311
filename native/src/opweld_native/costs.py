"""The cost model with which passes compare equivalent graphs. The unit is one float32 multiply-add."""

import math
from collections.abc import Sequence

CHANNEL_BLOCK = 16  # output channels are costed in whole blocks, on every CPU, so that all choose the same graph
MEMORY_COST = 24  # of one element that is stored to memory and loaded again
INTERPOLATION_COST = 2  # of one tap: a multiply-add that loads both of its factors
MAX_CACHED_WEIGHT_COUNT = 1 << 17
MIN_COMPUTE_BOUND_ROWS = 14  # with fewer rows, loading uncached weights takes longer than the arithmetic
WINOGRAD_COST_RATIO = 0.5  # a quarter of the multiplications, plus the transforms
WINOGRAD_TRANSFORM_COST = 10  # per point and channel
SHIFT_ADD_COST = 400  # of shifting and adding one group of channels, per pixel
ACTIVATION_COST = 12  # of a sigmoid-based post-op, per element
PER_HEAD_READ_COST = 32  # of one attention head's pass over an element of the unprojected input
INT16_K_BLOCK = 16  # k is padded to a multiple of it
INT16_GROUP_SIZE = 128  # values of k that share a scale
INT16_QUANTIZATION_COST = 16  # per input
INT16_GROUP_COST = 600  # of computing the scale of one group of inputs
INT16_RESCALING_COST = 10  # per output and group


def round_up_channels(channel_count: int) -> int:
    """`channel_count`, rounded up to a multiple of `CHANNEL_BLOCK`."""
    return -(-channel_count // CHANNEL_BLOCK) * CHANNEL_BLOCK


def estimate_matmul_cost(k: int, column_count: int, row_count: int | None = None) -> int:
    """The cost of `[row_count, k] @ [k, column_count]`. Without `row_count`, the cost per row of a large input."""
    weight_count = k * round_up_channels(column_count)
    if row_count is None:
        return weight_count
    return weight_count * max(row_count, MIN_COMPUTE_BOUND_ROWS if weight_count > MAX_CACHED_WEIGHT_COUNT else 1)


def estimate_convolution_cost(input_channels: int, output_channels: int, kernel_shape: Sequence[int] = ()) -> float:
    """The cost per output pixel. A 3x3 convolution is assumed to use Winograd's algorithm."""
    ratio = WINOGRAD_COST_RATIO if list(kernel_shape) == [3, 3] else 1
    return estimate_matmul_cost(input_channels * math.prod(kernel_shape), output_channels) * ratio


def estimate_winograd_cost(tile_size: int, tile_count: int, channels: int, filters: int, groups: int = 1) -> int:
    """The cost of a 3x3 convolution on `tile_count` tiles of `tile_size` x `tile_size` output pixels."""
    point_count = (tile_size + 2) ** 2
    transformed_channels = round_up_channels(channels) + round_up_channels(filters // groups) * groups
    transform_cost = tile_count * point_count * transformed_channels * WINOGRAD_TRANSFORM_COST
    return estimate_matmul_cost(point_count * channels, filters // groups, tile_count) + transform_cost


def estimate_pairing_saving(k: int, column_count: int) -> float:
    """The paired GEMM's saving per row: a third of the multiplications, less correcting outputs and packing inputs."""
    return (k * column_count - 40 * column_count - 50 * k) / 3


def estimate_int16_saving(k: int, column_count: int, multiply_cost: float) -> float:
    """The int16 GEMM's saving per row, if its multiply-add costs `multiply_cost`. Inputs are scaled in groups."""
    padded_k, group_count = -(-k // INT16_K_BLOCK) * INT16_K_BLOCK, -(-k // INT16_GROUP_SIZE)
    arithmetic_saving = (k - padded_k * multiply_cost - group_count * INT16_RESCALING_COST) * column_count
    return arithmetic_saving - k * INT16_QUANTIZATION_COST - group_count * INT16_GROUP_COST


def estimate_reassociation_saving(head_size: int) -> int:
    """The saving per input element if a single-query attention head reads the input instead of its projection."""
    return head_size - PER_HEAD_READ_COST


def is_compute_intensive(parameter_rank: int | None) -> bool:
    """Whether applying a parameter of this rank to each row is a matmul, whose cost dominates that of copying rows."""
    return parameter_rank is not None and parameter_rank >= 2
