"""float16 and bfloat16 models, and bfloat16 on request."""

import opweld
from opweld_bf16 import kernels, on_request, upcast


@opweld.hookimpl
def opweld_operators() -> list[opweld.Operator]:
    return [kernels.BFLOAT_CONV]


@opweld.hookimpl
def opweld_passes() -> list[opweld.Pass]:
    return [
        opweld.Pass("widen_halves", upcast.upcast_model, "import", phase="element_types"),
        opweld.Pass("widen_half_nodes", upcast.upcast_each_node, "lower", before=["bf16_on_request"]),
        opweld.Pass(
            "bf16_on_request",
            on_request.convert_to_bf16,
            "lower",
            phase="precision",
            needs=["fc-enable", "fc_fuse"],
            precision="bf16",
        ),
    ]


@opweld.hookimpl
def opweld_kernels() -> list[opweld.Kernel]:
    return kernels.KERNELS
