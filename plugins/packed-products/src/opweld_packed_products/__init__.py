"""Matmuls of two non-constant inputs, and recurrent layers, on opweld's own GEMM, which needs no per-shape setup."""

import dataclasses

import opweld
from opweld import Node, Priority, Recipe, kernel
from opweld_native import processor, products, recurrent


def _enable_packing(recipe: Recipe) -> Recipe:
    processor.require_own_gemm_pays()
    return dataclasses.replace(recipe, attrs={**recipe.attrs, "packs": True})


@kernel("MatMul", "FusedMatMul", dtypes=["float32"], attributes=["*"], priority=Priority.PACKED)
def packed_matmul(node: Node) -> Recipe:
    return _enable_packing(products.fused_matmul(node))


@kernel("Einsum", dtypes=["float32"], priority=Priority.PACKED)
def packed_einsum(node: Node) -> Recipe:
    return _enable_packing(products.einsum(node))


@kernel("LSTM", "GRU", dtypes=["float32"], priority=Priority.PACKED)
def packed_recurrent(node: Node) -> Recipe:
    processor.require_own_gemm_pays()
    return recurrent.packed_recurrent(node)


@opweld.hookimpl
def opweld_kernels() -> list[opweld.Kernel]:
    return [packed_matmul, packed_einsum, packed_recurrent]
