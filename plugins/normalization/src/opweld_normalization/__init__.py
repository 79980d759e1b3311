"""LayerNorm and RMSNorm, fused with a preceding residual add or embedding lookup."""

import opweld
from opweld_normalization import embedding, residual, rms


@opweld.hookimpl
def opweld_operators() -> list[opweld.Operator]:
    return [residual.ADD_NORM, embedding.EMBED_NORM]


@opweld.hookimpl
def opweld_passes() -> list[opweld.Pass]:
    return [
        opweld.Pass("rms_norm", rms.RULES),
        opweld.Pass("embed_norm", embedding.RULES, after=["rms_norm"]),
        # Matmuls take precedence: their epilogue adds a residual while the output tile is in cache.
        opweld.Pass("add_norm", residual.fuse_residuals, "combine", phase="remainder"),
    ]


@opweld.hookimpl
def opweld_kernels() -> list[opweld.Kernel]:
    return [residual.add_norm, embedding.embed_norm]
