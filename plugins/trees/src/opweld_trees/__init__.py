"""Tree ensembles, in C++ that depends only on opweld's C kernel interface.

The hooks import `lowering`, which imports onnx, so that a cache hit can import `capsule` alone.
"""
# ruff: noqa: PLC0415

import opweld


@opweld.hookimpl
def opweld_passes() -> list[opweld.Pass]:
    from opweld_trees.lowering import float_features, numbered_classes

    return [opweld.Pass("tree_types", [float_features, numbered_classes], "lower")]


@opweld.hookimpl
def opweld_kernels() -> list[opweld.Kernel]:
    from opweld_trees.lowering import tree_ensemble

    return [tree_ensemble]
