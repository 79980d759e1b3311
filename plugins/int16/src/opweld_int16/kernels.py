"""Kernels for an FC, JoinedFC or GatedFC with precision="int16". They quantize the weights at load."""

import platform

from opweld import Node, Priority, Recipe, kernel, require, require_cpu
from opweld_native import get_hardware_config, packed

FC_OPERATORS = ("FC", "JoinedFC", "GatedFC")


def has_int16_arithmetic() -> bool:
    """NEON's widening multiply-add handles no more values than its float32 one, so only x86 gains."""
    return platform.machine() == "x86_64"


def require_int16_arithmetic() -> None:
    require_cpu(has_int16_arithmetic(), "x86 instructions for int16 arithmetic", get_hardware_config().cpu_name)


@kernel(*FC_OPERATORS, dtypes=["float32"], attributes=["*", "precision"], priority=Priority.LOW_PRECISION_PACKED)
def int16_fc(node: Node) -> Recipe:
    require(node.attrs.get("precision") == "int16", "")
    require_int16_arithmetic()
    return packed.make_fc_recipe(node, "int16")


@kernel(*FC_OPERATORS, dtypes=["float32"], attributes=["*", "precision"], priority=Priority.LOW_PRECISION_STORAGE)
def int16_storage_fc(node: Node) -> Recipe:
    """Stores the weights in int16, and computes in float32."""
    require(node.attrs.get("precision") == "int16", "")
    return packed.make_fc_recipe(node, "int16_weights")
