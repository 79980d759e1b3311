"""FC  ->  FC<onednn>, which enables the oneDNN kernels
reshape(activation(FC * scale + residual))  ->  FC with post-ops and a reshape
"""

import opweld_native as native
from opweld import Builder, Context, Node, Value, dims, post_ops, require, rule


@rule(lambda op: op.FC(...))
def _enable_onednn(op: Builder, node: Node) -> Value | None:
    if node.attrs.get("onednn"):
        return None
    native.require_onednn()
    require(0 not in node.input(1).known_shape(), f"the weights are empty: their shape is {node.input(1).shape}")
    return op.like(node, onednn=1).output


def _require_no_reshape(fc: Node) -> None:
    require("reshape" not in fc.attrs, f"the FC already has the attribute reshape={fc.attrs.get('reshape')}")


RULES = [_enable_onednn, post_ops.absorb(["FC"], check=_require_no_reshape)]


@rule(lambda op: op(["Reshape", "Squeeze", "Unsqueeze", "Flatten"], op.FC(...).named("fc"), ...))
def _trailing_reshape(op: Builder, node: Node, fc: Value, context: Context) -> Value:
    assert fc.producer
    _require_no_reshape(fc.producer)
    target = dims.reshape_target(fc.shape, node.output.shape)
    require(target, f"no constant target reshapes {fc.shape} to {node.output.shape}")
    reshaped, kernel = op.like(fc.producer, reshape=target), context.winner(fc.producer).kernel
    require(context.winner(reshaped).kernel == kernel, f"the kernel {kernel!r} does not support the attribute reshape")
    return reshaped.output


RESHAPE_RULES = [_trailing_reshape]
