"""The hooks that a plugin implements. Each is optional."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

import pluggy

if TYPE_CHECKING:
    from opweld.ir.operators import Operator
    from opweld.plugins.kernels import Kernel
    from opweld.rewrite.passes import Pass

hookspec = pluggy.HookspecMarker("opweld")
hookimpl = pluggy.HookimplMarker("opweld")


@hookspec
def opweld_operators() -> Iterable[Operator]:  # type: ignore[empty-body]
    """Returns the `Operator`s that the plugin defines.

    Called first, each time that the plugin is loaded: when a session is created, before any pass runs.
    """


@hookspec
def opweld_passes() -> Iterable[Pass]:  # type: ignore[empty-body]
    """Returns the plugin's `Pass`es, in any order.

    Called after `opweld_operators`, each time that the plugin is loaded. The options then select the passes that run.
    """


@hookspec
def opweld_kernels() -> Iterable[Kernel]:  # type: ignore[empty-body]
    """Returns the plugin's `Kernel`s, in any order.

    Called after `opweld_passes`, each time that the plugin is loaded. A kernel's function is called later, per node.
    """
