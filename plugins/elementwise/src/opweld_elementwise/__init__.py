"""Chains of element-wise operators and reductions, alone or as the epilogue of a layer."""

import opweld
from opweld_elementwise import batch_norm, chains, epilogues, norms, operator


@opweld.hookimpl
def opweld_operators() -> list[opweld.Operator]:
    return [operator.ELEMENTWISE, epilogues.FUSED_EPILOGUE]


@opweld.hookimpl
def opweld_passes() -> list[opweld.Pass]:
    return [
        opweld.Pass("product_batch_norm", [batch_norm.after_product], "combine", before=["fc_fuse"]),
        # These run last, because matmuls and convolutions first absorb what they can as post-ops.
        opweld.Pass("batch_norm_scale", [batch_norm.anywhere], "finish"),
        opweld.Pass("elementwise_norms", norms.RULES, "finish", before=["elementwise_epilogues"], phase="chain"),
        opweld.Pass(
            "elementwise_epilogues",
            epilogues.fuse_epilogues,
            "finish",
            after=["batch_norm_scale"],
            before=["conv_chains", "elementwise_chains"],
            phase="chain",
        ),
        opweld.Pass("elementwise_chains", chains.fuse_chains, "finish", after=["batch_norm_scale"], phase="chain"),
    ]


@opweld.hookimpl
def opweld_kernels() -> list[opweld.Kernel]:
    return [operator.elementwise_program, epilogues.layer_with_epilogue]
