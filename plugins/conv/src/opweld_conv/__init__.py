"""Fusions and channels-last kernels for convolutional networks."""

import opweld
from opweld_conv import (
    activations,
    before_resize,
    chains,
    channels_last,
    dense_blocks,
    few_filters,
    folding,
    kernels,
    merge_linear,
    merge_operator,
    merge_rules,
    operator,
    paired,
    pixel_shuffle,
    squeeze_excite,
    tokens,
    transposed,
)


@opweld.hookimpl
def opweld_operators() -> list[opweld.Operator]:
    return [
        operator.FUSED_CONV,
        squeeze_excite.SQUEEZE_EXCITE,
        merge_operator.MERGE_MAPS,
        dense_blocks.APPEND_CHANNELS,
        chains.CONV_CHAIN,
    ]


@opweld.hookimpl
def opweld_passes() -> list[opweld.Pass]:
    return [
        opweld.Pass(
            "conv_of_channels_last",
            channels_last.RULES,
            "combine",
            after=["fc_fuse"],
            before=["conv_fold", "fc_enable"],
        ),
        opweld.Pass("conv_fold", folding.RULES, "combine"),
        opweld.Pass("conv_post_ops", activations.RULES, "combine", after=["conv_fold"]),
        opweld.Pass("squeeze_excite", squeeze_excite.RULES, "combine", after=["conv_post_ops"]),
        opweld.Pass(
            "conv_pixel_shuffle", pixel_shuffle.RULES, "lower", before=["conv_transpose_subpixel"], phase="algorithm"
        ),
        opweld.Pass("conv_transpose_subpixel", transposed.RULES, "lower"),
        opweld.Pass("conv_before_resize", before_resize.RULES, "lower", before=["conv_of_tokens"], phase="algorithm"),
        opweld.Pass("conv_of_tokens", tokens.RULES, "lower", before=["conv_merge_linear"], phase="algorithm"),
        opweld.Pass("conv_merge_linear", merge_linear.RULES, "lower", after=["conv_before_resize"], phase="algorithm"),
        opweld.Pass(
            "conv_dense_blocks", dense_blocks.fuse_dense_blocks, "finish", before=["conv_merge_maps"], phase="merge"
        ),
        opweld.Pass("conv_merge_maps", merge_rules.RULES, "finish", before=["batch_norm_scale"], phase="merge"),
        opweld.Pass("conv_few_filters", few_filters.RULES, "finish", phase="reassociate"),
        opweld.Pass("conv_paired", paired.RULES, "finish", after=["winograd"], phase="algorithm"),
        opweld.Pass("conv_chains", chains.fuse_chains, "finish", phase="chain"),
    ]


@opweld.hookimpl
def opweld_kernels() -> list[opweld.Kernel]:
    return [
        *kernels.CHAINABLE_KERNELS,
        transposed.fused_transposed_convolution,
        kernels.fused_onednn_convolution,
        dense_blocks.append_channels,
        chains.layer_chain,
    ]
