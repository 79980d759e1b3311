"""Conv or FusedConv with many channels  ->  FusedConv with `paired`, which trades multiplications for additions"""

import opweld_native as native
from opweld import Builder, Context, Node, Value, require, rule
from opweld_conv.kernels import direct_convolution
from opweld_conv.operator import CONVOLUTIONS, is_transposed


@rule(lambda op: op(CONVOLUTIONS, ...))
def _pair(op: Builder, node: Node, context: Context) -> Value | None:
    weights = node.input(1).constant
    if "paired" in node.attrs or is_transposed(node) or node.attrs["group"] != 1:
        return None
    if weights is None or weights.dtype != "float32" or weights.ndim not in (3, 4):
        return None
    native.require_pairing_pays(weights.shape[1], weights.shape[0])
    kernel_name = context.require_ours(node).kernel
    require(kernel_name == direct_convolution.name, f"expected the kernel direct_convolution; got {kernel_name}")
    return op.node("FusedConv", node.inputs, node.attrs | {"paired": 1}, name=node.name).output


RULES = [_pair]
