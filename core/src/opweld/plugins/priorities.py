"""The priorities of the bundled kernels. Of the kernels that accept a node, the one with the highest priority runs."""

from enum import IntEnum


class Priority(IntEnum):
    REFERENCE = -100  # runs any operator, slowly
    PYTHON = -50  # a NumPy implementation of one operator
    FALLBACK = -1  # for the nodes that the default kernel declines
    DEFAULT = 0
    SPECIALIZED = 1  # a faster path of a default kernel
    LIBRARY = 10  # a third-party library's primitive
    PACKED = 20  # opweld's own GEMM and convolution kernels
    PACKED_SPECIALIZED = 21  # the same, for particular shapes or CPUs
    FAST_ALGORITHM = 25  # fewer multiplications than the direct algorithm
    QUANTIZED_WEIGHTS = 30  # reads quantized weights without dequantizing them first
    LOW_PRECISION_STORAGE = 40  # low-precision weights, float32 arithmetic
    LOW_PRECISION_LIBRARY = 41  # low-precision arithmetic in a third-party library
    LOW_PRECISION_PACKED = 42  # low-precision arithmetic in opweld's own GEMM
    MATRIX_UNIT = 43  # low-precision arithmetic on a matrix unit
