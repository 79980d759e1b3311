"""The kernel registry: which code runs a node."""

import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from opweld.errors import Decline, OpweldError, PluginError
from opweld.ir.graph import DType, Graph, Node, Value
from opweld.ir.mapped import copy_mapped_constants
from opweld.ir.operators import get_default_attrs

ANY_OPERATOR = "*"


@dataclass(frozen=True)
class Recipe:
    """How the executor builds a native kernel. Nothing is built or packed until the kernel is selected.

    `attrs` may hold numbers, text, arrays, lists, other recipes and the node's bodies. `inputs` are the
    values that the kernel reads on each run, by default the node's; leave out those that it packs.
    An attribute that the family does not read is an error, unless it is in `may_ignore`.
    """

    family: str
    attrs: Mapping[str, Any] = field(default_factory=dict)
    inputs: Sequence[Value | None] | None = None
    may_ignore: Collection[str] = ()


# A native recipe, or a function from NumPy arrays (the node's inputs) to an array or a tuple of arrays.
Implementation = Recipe | Callable[..., Any]


@dataclass(frozen=True)
class Kernel:
    name: str
    ops: tuple[str, ...]
    prepare: Callable[[Node], Implementation]
    dtypes: tuple[str, ...] | None = None  # of the first input
    priority: int = 0
    attributes: tuple[str, ...] | None = None  # those that it handles


def kernel(
    *ops: str,
    dtypes: Iterable[str] | None = None,
    priority: int = 0,
    name: str | None = None,
    attributes: Iterable[str] | None = None,
) -> Callable[[Callable[[Node], Implementation]], Kernel]:
    """Decorate a function that takes a node and returns its implementation, or declines.

    It is not called for a node that uses an attribute outside `attributes`.
    """
    types, supported = (None if names is None else tuple(names) for names in (dtypes, attributes))
    return lambda prepare: Kernel(name or prepare.__name__, ops, prepare, types, priority, supported)


@dataclass
class Step:
    """A node with its selected kernel."""

    node: Node
    kernel: str
    plugin: str
    implementation: Implementation
    declined: list[tuple[str, str]]  # higher-priority kernels and their refusal reasons
    priority: int = 0
    variant: str = ""  # the method that the kernel chose when it was built, if it has several
    bodies: dict[Graph, Schedule] = field(default_factory=dict)
    flushes_subnormals: bool = False

    @property
    def native(self) -> bool:
        return isinstance(self.implementation, Recipe)

    @property
    def inputs(self) -> Sequence[Value | None]:
        chosen = self.implementation.inputs if isinstance(self.implementation, Recipe) else None
        return self.node.inputs if chosen is None else chosen


@dataclass
class Schedule:
    """What an executor runs."""

    inputs: Sequence[Value]
    outputs: Sequence[Value]
    steps: Sequence[Step]


class KernelRegistry:
    def __init__(self, kernels: Iterable[tuple[str, Kernel]]) -> None:
        """Takes each kernel with the name of its plugin."""
        self._kernels = sorted(kernels, key=lambda item: (-item[1].priority, item[1].name))
        self._by_op: dict[str, list[tuple[str, Kernel]]] = {}

    def choose(self, node: Node) -> Step:
        """The highest-priority kernel that accepts the node. Declines with all their reasons if none does."""
        if node.op not in self._by_op:
            self._by_op[node.op] = [item for item in self._kernels if {node.op, ANY_OPERATOR} & {*item[1].ops}]
        declined: list[tuple[str, str]] = []
        dtype = (node.operands or node.outputs)[0].dtype
        for plugin, candidate in self._by_op[node.op]:
            try:
                if candidate.dtypes is not None and (dtype is None or _get_dtype_name(dtype) not in candidate.dtypes):
                    actual = "not known" if dtype is None else dtype
                    raise Decline(f"the element type is {actual}; expected {', '.join(candidate.dtypes)}")
                _require_supported_attributes(node, candidate.attributes)
                implementation = candidate.prepare(node)
                if callable(implementation) and copy_mapped_constants(node):  # it may keep them; the file may change
                    implementation = candidate.prepare(node)
                if not isinstance(implementation, Recipe) and not callable(implementation):
                    raise TypeError(f"it returned {implementation!r}, not a recipe or a function")
                return Step(node, candidate.name, plugin, implementation, declined, candidate.priority)
            except Decline as decline:
                if str(decline):  # without a reason, the refusal is not reported
                    declined.append((candidate.name, str(decline)))
            except OpweldError:
                raise
            except (Exception, SystemExit) as error:
                raise PluginError.from_plugin(
                    plugin, f"kernel {candidate.name!r} failed on {node}: {error!r}"
                ) from error
        reasons = "; ".join(f"{name}: {reason}" for name, reason in declined)
        raise Decline(f"no kernel supports {node.op}" + (f" ({reasons})" if reasons else ""))


@functools.cache
def _get_dtype_name(dtype: DType) -> str:
    return dtype.name  # NumPy computes it in Python on each access


def _require_supported_attributes(node: Node, supported: Collection[str] | None) -> None:
    for name, value in () if supported is None else node.attrs.items():
        if name not in (supported or ()):
            default = get_default_attrs(node.op).get(name, ())
            if isinstance(value, np.ndarray) or value != default:
                raise Decline(f"it does not handle the attribute {name!r}")
