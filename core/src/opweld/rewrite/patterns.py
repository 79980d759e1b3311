"""Patterns that read like formulas."""

import annotationlib
import inspect
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from opweld.ir.graph import Array

type Operand = Pattern | float | Sequence[float] | Array
type Formula = Callable[..., Pattern | Sequence[Pattern]]


@dataclass(frozen=True, eq=False)
class Pattern:
    """Matches a value: any (a variable), a constant, an output of a node, or one of several patterns."""

    name: str | None = None
    ops: tuple[str, ...] = ()
    inputs: tuple[Pattern, ...] = ()
    more_inputs: bool = False
    attrs: dict[str, Any] = field(default_factory=dict)
    literal: float | Array | None = None
    choices: tuple[Pattern, ...] = ()
    may_be_shared: bool = False
    output_index: int | None = None  # if set, matches this output of the node that `inputs[0]` matches

    __array_ufunc__ = None  # so that `array * pattern` calls `__rmul__`

    def output(self, index: int) -> Pattern:
        """The output `index` of this node. All outputs of one pattern belong to the same node."""
        if not self.ops or index < 0:
            raise TypeError(f"output({index}) requires an operator's pattern and an index of at least 0")
        return Pattern(inputs=(self,), output_index=index)

    def outputs(self, count: int) -> tuple[Pattern, ...]:
        """The first `count` outputs of this node: `values, indices = op.TopK(x, k).outputs(2)`."""
        return tuple(map(self.output, range(count)))

    def named(self, name: str) -> Pattern:
        """Pass the matched value to the rule as the parameter `name`."""
        return replace(self, name=name)

    def shared(self) -> Pattern:
        """Allow this node, and its producers, to have consumers outside the match."""
        return replace(self, may_be_shared=True)

    @property
    def size(self) -> int:
        """The number of nodes in the largest graph that matches."""
        return len(self.find_largest_alternative())

    def find_largest_alternative(self) -> set[Pattern]:
        if self.choices:
            return max((choice.find_largest_alternative() for choice in self.choices), key=len)
        return ({self} if self.ops else set()).union(*(item.find_largest_alternative() for item in self.inputs))

    @property
    def names(self) -> set[str]:
        """The names of its variables and named values, without the attribute variables."""
        return set(filter(None, [self.name])).union(*(item.names for item in (*self.inputs, *self.choices)))

    def collect_node_patterns(self) -> set[Pattern]:
        """The patterns of all its nodes, in every choice."""
        return ({self} if self.ops else set()).union(
            *(item.collect_node_patterns() for item in (*self.inputs, *self.choices))
        )

    @property
    def root_ops(self) -> frozenset[str]:
        if self.output_index is not None:
            return self.inputs[0].root_ops
        return frozenset(self.ops).union(*(choice.root_ops for choice in self.choices))

    def can_match(self, ops: Set[str]) -> bool:
        """Whether some alternative needs only operators in `ops`."""
        if self.choices:
            return any(choice.can_match(ops) for choice in self.choices)
        return (not self.ops or not ops.isdisjoint(self.ops)) and all(item.can_match(ops) for item in self.inputs)

    def __add__(self, other: Operand) -> Pattern:
        return _make_node_pattern("Add", self, other)

    def __mul__(self, other: Operand) -> Pattern:
        return _make_node_pattern("Mul", self, other)

    def __sub__(self, other: Operand) -> Pattern:
        return _make_node_pattern("Sub", self, other)

    def __rsub__(self, other: Operand) -> Pattern:
        return _make_node_pattern("Sub", other, self)

    def __truediv__(self, other: Operand) -> Pattern:
        quotient = _make_node_pattern("Div", self, other)
        # The plugin simplify turns a division by a constant into a multiplication.
        divisor = quotient.inputs[1].literal
        if divisor is None or not (divisor.all() if isinstance(divisor, np.ndarray) else divisor):
            return quotient
        return Pattern(choices=(quotient, self * (1 / divisor)))

    def __rtruediv__(self, other: Operand) -> Pattern:
        return _make_node_pattern("Div", other, self)

    def __neg__(self) -> Pattern:
        return _make_node_pattern("Neg", self)

    def __pow__(self, other: Operand) -> Pattern:
        return _make_node_pattern("Pow", self, other)

    def __matmul__(self, other: Pattern) -> Pattern:
        return _make_node_pattern("MatMul", self, other)

    __radd__ = __add__
    __rmul__ = __mul__


def _convert_to_pattern(item: Any) -> Pattern:
    if isinstance(item, Pattern):
        return item
    if item is None or isinstance(item, int | float):
        return Pattern(literal=item)
    array = np.asarray(item)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"an input of a pattern is {item!r}; expected a pattern, a number or a list of numbers")
    return Pattern(literal=array if array.ndim else array.item())


def _make_node_pattern(ops: str | Sequence[str], *inputs: Any, **attrs: Any) -> Pattern:
    input_patterns = [_convert_to_pattern(item) for item in inputs if item is not ...]
    names = (ops,) if isinstance(ops, str) else tuple(ops)
    return Pattern(ops=names, inputs=tuple(input_patterns), more_inputs=len(input_patterns) < len(inputs), attrs=attrs)


class PatternBuilder:
    """The `op` of a pattern: `op.Relu(x)`, `op.Conv(x, ...)`, `op(["Min", "Max"], a, b)`."""

    def __getattr__(self, op: str) -> Callable[..., Pattern]:
        return lambda *inputs, **attrs: _make_node_pattern(op, *inputs, **attrs)

    def __call__(self, ops: str | Sequence[str], *inputs: Any, **attrs: Any) -> Pattern:
        return _make_node_pattern(ops, *inputs, **attrs)

    @staticmethod
    def one_of(*choices: Pattern) -> Pattern:
        """The first choice that leads to a rewrite. Variables that it does not use are None."""
        return Pattern(choices=choices)


def build_roots(formula: Formula) -> tuple[Pattern, ...]:
    """Call `formula(op, x, y, ...)` with a variable for each parameter after the first. Returns its root patterns."""
    _, *variables = get_parameter_names(formula)
    result = formula(PatternBuilder(), *(Pattern(name=name) for name in variables))
    roots = tuple(result) if isinstance(result, list | tuple) else (result,)
    if not roots or not all(isinstance(root, Pattern) for root in roots):
        raise TypeError(f"a pattern function returned {result!r}; expected a pattern or a tuple of patterns")
    return roots


def list_attribute_variables(expected: Any) -> list[str]:
    """The names of the variables in the value of a pattern's attribute."""
    if isinstance(expected, list | tuple):
        return [name for item in expected for name in list_attribute_variables(item)]
    if not isinstance(expected, Pattern):
        return []
    if expected.name is None or expected.root_ops:
        raise TypeError("an attribute of a pattern is an operator's result; expected a variable or a Python value")
    return [expected.name]


def get_parameter_names(function: Callable[..., object]) -> list[str]:
    """Does not evaluate annotations, which may name types that are imported only for type checkers."""
    return list(inspect.signature(function, annotation_format=annotationlib.Format.FORWARDREF).parameters)
