"""Reductions, scans and normalizations along axes."""

import opweld_native as native
from opweld import REDUCTIONS, Kernel, Node, Recipe, kernel, require

ARITHMETIC_TYPES = ("float32", "float64", "int64", "int32")


_REDUCED_TYPES = {
    **dict.fromkeys(["ReduceSum", "ReduceMean", "ReduceProd", "ReduceSumSquare", "ReduceL1"], ARITHMETIC_TYPES),
    **dict.fromkeys(["ReduceMax", "ReduceMin"], native.NUMBER_TYPES),
}


@kernel(*REDUCTIONS)
def reduce(node: Node) -> Recipe:
    dtype, supported = node.input(0).dtype, _REDUCED_TYPES.get(node.op, ("float32",))
    require(dtype in supported, f"the element type is {dtype}; expected one of {supported}")
    return native.standard(node)


@kernel("LayerNormalization", "RMSNormalization", dtypes=["float32"])
def layer_norm(node: Node) -> Recipe:
    require(len(node.outputs) == 1, f"expected 1 output, without Mean and InvStdDev; got {len(node.outputs)}")
    native.require_float32(*node.inputs)
    return native.standard(node)


KERNELS = [
    reduce,
    native.standard_kernel(["LpNormalization"], ["float32"]),
    native.standard_kernel(["ArgMax", "ArgMin"], native.NUMBER_TYPES),
    native.standard_kernel(["CumSum"], ARITHMETIC_TYPES),
    native.standard_kernel(["Softmax", "LogSoftmax"], ["float32"]),
    layer_norm,
    Kernel("local_response_norm", ("LRN",), native.local_response_norm, ("float32",)),
]
