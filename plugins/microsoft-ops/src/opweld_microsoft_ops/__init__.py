"""The operators in files that ONNX Runtime's optimizer and quantizers save, mapped onto standard ones."""

from functools import partial

import opweld
from opweld_microsoft_ops import (
    attention,
    blocks,
    cache,
    cache_attention,
    delta_net,
    experimental,
    experts,
    group_query,
    hybrid,
    hyper_connections,
    layers,
    norms,
    quantized,
    recurrent,
    rotary,
    tensors,
    token_bounds,
    unsupported,
)

MODULES = (
    attention, blocks, delta_net, experimental, group_query, hybrid, hyper_connections, layers, norms, quantized,
    recurrent, rotary, tensors,
)  # fmt: skip
OPERATORS = [operator for module in MODULES for operator in module.OPERATORS]


def _expand_operators(operators: list[opweld.Operator], context: opweld.Context) -> None:
    names = {operator.name for operator in operators}
    for node in context.graph.nodes():
        if node.op in names:
            context.replace(node, context.op.expand(node), node.op.rpartition(".")[2])


@opweld.hookimpl
def opweld_operators() -> list[opweld.Operator]:
    with_kernels = [
        *cache.OPERATORS,
        cache_attention.OPERATOR,
        recurrent.QUANTIZED_STATE_LSTM,
        tensors.INVERSE,
        token_bounds.OPERATOR,
    ]
    return [*OPERATORS, *experts.OPERATORS, *unsupported.OPERATORS, *with_kernels]


@opweld.hookimpl
def opweld_passes() -> list[opweld.Pass]:
    consumer_passes = ["block_quant_import", "microsoft_import"]  # quantized experts become MatMulNBits nodes
    return [
        opweld.Pass(
            "microsoft_experts", partial(_expand_operators, experts.OPERATORS), "import", before=consumer_passes
        ),
        opweld.Pass("microsoft_import", partial(_expand_operators, OPERATORS), "import", phase="operators"),
    ]


@opweld.hookimpl
def opweld_kernels() -> list[opweld.Kernel]:
    return [
        *cache.KERNELS,
        cache_attention.kv_cache_attention,
        recurrent.quantized_state_lstm,
        tensors.numpy_inverse,
        token_bounds.token_bounds,
    ]
