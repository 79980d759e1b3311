"""Native kernels for unfused ONNX operators."""

import opweld
from opweld_standard_ops import (
    control,
    detection,
    elementwise,
    images,
    indexing,
    matmuls,
    movement,
    reductions,
    sequences,
    spectrum,
)


@opweld.hookimpl
def opweld_kernels() -> list[opweld.Kernel]:
    modules = (control, detection, elementwise, images, indexing, movement, matmuls, reductions, sequences, spectrum)
    return [kernel for module in modules for kernel in module.KERNELS]
