"""Operators that plugins define, and the schemas of ONNX's operators."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import onnx.defs

from opweld.ir.graph import Node, Value
from opweld.ir.schema import Schema

OPSET = onnx.defs.onnx_opset_version()
MAX_LIST_LENGTH = 4096
_INT, _INTS, _FLOATS, _STRING, _STRINGS = map(
    onnx.AttributeProto.AttributeType.Value, "INT INTS FLOATS STRING STRINGS".split()
)


@dataclass(frozen=True)
class Rows:
    """Says that the first `leading` axes of a node's outputs index rows that do not depend on each other.

    An input broadcasts against the outputs, unless it is among the `parameters`, which all rows read whole,
    or among the `indices`, which have the leading axes only. One with more axes than the outputs starts with
    the leading axes. Inputs are given by name or by number.
    """

    leading: int
    parameters: tuple[int | str, ...] = ()
    indices: tuple[int | str, ...] = ()


@dataclass(frozen=True)
class Operator:
    """A fused operator.

    `definition(op, node)` decomposes it into other operators. That gives its types and shapes, its form in a
    saved file, and a way to run when no kernel accepts it. `infer(node)` sets `dtype` and `shape` on the
    outputs directly, which is quicker. `rows(node)` tells `live-rows` how its rows depend on each other.

    `inputs` and `attributes` are their names, as in `["x", "bias?", "*tables"]`: a question mark marks an
    optional one, and a star a variadic one. Without `inputs`, nothing is checked.
    """

    name: str
    definition: Callable[[Any, Node], Value | Sequence[Value]] | None = None  # takes a Builder
    infer: Callable[[Node], None] | None = None
    rows: Callable[[Node], Rows | None] | None = None
    _: KW_ONLY
    inputs: Sequence[str] | None = None
    attributes: Sequence[str] = ()
    schema: Schema | None = field(init=False, default=None, repr=False)

    def __post_init__(self) -> None:
        if self.inputs is not None:
            object.__setattr__(self, "schema", Schema.parse(self.name, self.inputs, self.attributes))
        elif self.attributes:
            raise TypeError(f"{self.name} declares its attributes, and so must declare its inputs")


def like_first_input(node: Node) -> None:
    """An `infer` for operators whose outputs have the type and shape of their first input."""
    for output in node.outputs:
        output.dtype, output.shape = node.input(0).dtype, node.input(0).shape


def split_domain(op: str) -> tuple[str, str]:
    domain, _, name = op.rpartition(".")
    return domain, name


@functools.lru_cache(maxsize=1024)
def schema_of(op: str) -> onnx.defs.OpSchema | None:
    """The newest schema of an operator that ONNX defines."""
    domain, name = split_domain(op)
    return onnx.defs.get_schema(name, domain) if onnx.defs.has(name, domain) else None


@functools.lru_cache(maxsize=1024)
def get_standard_schema(op: str) -> Schema | None:
    """The names that ONNX gives an operator's inputs and attributes."""
    schema = schema_of(op)
    if schema is None:
        return None
    names = [item.name for item in schema.inputs]
    rest = names.pop() if schema.max_input > len(names) else None
    return Schema(op, tuple(names), rest, frozenset(schema.attributes))


@functools.cache
def list_standard_operators() -> frozenset[str]:
    return frozenset(f"{item.domain}.{item.name}".removeprefix(".") for item in onnx.defs.get_all_schemas())


@functools.lru_cache(maxsize=1024)
def get_default_attrs(op: str) -> dict[str, Any]:
    schema = schema_of(op)
    defaults = {name: attr.default_value for name, attr in schema.attributes.items()} if schema else {}
    return {name: decode_attribute(proto) for name, proto in defaults.items() if proto.type}


def decode_attribute(proto: onnx.AttributeProto) -> Any:
    """An attribute's value, with text as str."""
    kind = proto.type
    if kind == _STRING:
        return proto.s.decode(errors="surrogateescape")
    if kind == _STRINGS:
        strings = proto.strings[:]
        decoded = {text: text.decode(errors="surrogateescape") for text in set(strings)}  # a forest has few kinds
        return list(map(decoded.__getitem__, strings))
    if kind in (_INTS, _FLOATS):
        numbers = proto.ints if kind == _INTS else proto.floats
        return numbers if len(numbers) > MAX_LIST_LENGTH else numbers[:]  # a sequence too, without an object per number
    return proto.i if kind == _INT else onnx.helper.get_attribute_value(proto)
