"""Kernels for FC, and for its low-precision forms from the plugins bf16 and int8."""

import numpy as np

import opweld_native as native
from opweld import Node, Priority, Recipe, kernel, post_ops, require
from opweld_native import onednn
from opweld_native.quantized import Quantized

# opweld's own bfloat16 and int8 kernels do not use AMX. Without it, they have the higher priority.
HAS_AMX = native.bfloat16_unit() == "amx"
BFLOAT16_PRIORITY = Priority.MATRIX_UNIT if HAS_AMX else Priority.LOW_PRECISION_LIBRARY


def _make_fc_recipe(node: Node, **settings: bool) -> Recipe:
    recipe = native.fc(
        node.input("x"),
        node.input("weights"),
        node.optional("bias"),
        row_axes=node.attrs["in_num_col_dims"],
        post_ops=node.attrs.get("post_ops", ()),
        operands=post_ops.operands(node),
        **settings,
    )
    return native.then_reshape(recipe, node.attrs.get("reshape"))


def _require_enabled(node: Node) -> None:
    native.require_onednn()
    require(node.attrs.get("onednn"), "the FC lacks the attribute onednn, which the pass fc_enable sets")


@kernel("FC", dtypes=["float32"])
def plain_fc(node: Node) -> Recipe:
    return _make_fc_recipe(node, onednn=False)


@kernel("FC", dtypes=["float32"], priority=Priority.LIBRARY)
def onednn_fc(node: Node) -> Recipe:
    _require_enabled(node)
    return _make_fc_recipe(node)


@kernel("FC", dtypes=["float32"], attributes=["*", "precision"], priority=BFLOAT16_PRIORITY)
def onednn_bfloat_fc(node: Node) -> Recipe:
    require(node.attrs.get("precision") == "bf16", "")
    _require_enabled(node)
    return _make_fc_recipe(node, bfloat16=True)


@kernel(
    "QuantizedFC",
    dtypes=["uint8", "int8"],
    attributes=["post_ops", "y_scale", "y_zero", "y_signed"],
    priority=Priority.SPECIALIZED if HAS_AMX else Priority.FALLBACK,
)
def onednn_quantized_fc(node: Node) -> Recipe:
    attrs, result = node.attrs, None
    if "y_scale" in attrs:
        result = np.float32(attrs["y_scale"]), (np.int8 if attrs["y_signed"] else np.uint8)(attrs["y_zero"])
    return onednn.quantized_fc(
        Quantized(node.input("x"), node.optional("x_scale"), node.optional("x_zero")),
        Quantized(node.input("weights"), node.optional("scales"), node.optional("zeros")),
        node.optional("bias"),
        post_ops=attrs.get("post_ops", ()),
        operands=post_ops.operands(node),
        result=result,
    )


KERNELS = [plain_fc, onednn_fc, onednn_bfloat_fc, onednn_quantized_fc]
