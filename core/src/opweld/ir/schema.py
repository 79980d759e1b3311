"""The names of an operator's inputs and attributes."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from opweld.errors import format_unknown_name

POST_OPS, OPERANDS = "post_ops", "operands"


@dataclass(frozen=True)
class Schema:
    op: str
    inputs: tuple[str, ...]
    rest: str | None  # names any number of further inputs
    attributes: frozenset[str]
    required: frozenset[str] = frozenset()  # of both kinds

    @classmethod
    def parse(cls, op: str, inputs: Sequence[str], attributes: Sequence[str]) -> Schema:
        """`"bias?"` may be left out, and a last input `"*tables"` stands for any number."""
        if isinstance(inputs, str) or isinstance(attributes, str):
            raise TypeError(f"the inputs and attributes of {op} must be lists of names; got a string")
        rest = inputs[-1][1:] if inputs and inputs[-1].startswith("*") else None
        fixed = inputs[:-1] if rest else inputs
        names = [name.removesuffix("?") for name in (*fixed, *attributes)]
        for name in names:
            if not name.isidentifier() or [*names, rest].count(name) > 1:
                raise ValueError(f"{op} declares {name!r} twice, or it is no identifier; expected unique identifiers")
        attribute_names = frozenset(names[len(fixed) :])
        required = frozenset(name for name in (*fixed, *attributes) if not name.endswith("?"))
        return cls(
            op,
            tuple(names[: len(fixed)]),
            rest or (OPERANDS if POST_OPS in attribute_names else None),
            attribute_names,
            required,
        )

    def get_input_index(self, name: str) -> int:
        if name == self.rest:
            return len(self.inputs)
        if name not in self.inputs:
            raise TypeError(f"{self.op}: {format_unknown_name('input', name, filter(None, [*self.inputs, self.rest]))}")
        return self.inputs.index(name)

    def is_input(self, name: str) -> bool:
        return name in self.inputs or name == self.rest

    def bind_inputs(self, inputs: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
        """`inputs`, with each of `named` at its declared index."""
        result = [*inputs, *[None] * (len(self.inputs) - len(inputs))]
        for name, value in named.items():
            if name == self.rest:
                result[len(self.inputs) :] = value
            else:
                result[self.get_input_index(name)] = value
        return result

    def check_attributes(self, names: Collection[str], extra_names: Collection[str] = ()) -> None:
        for name in names:
            if name not in self.attributes and name not in extra_names:
                if self.is_input(name):
                    raise TypeError(f"{name!r} is an input of {self.op}, not an attribute")
                if not self.attributes:
                    raise TypeError(f"unknown attribute {name!r}; {self.op} has none")
                raise TypeError(f"{self.op}: {format_unknown_name('attribute', name, self.attributes)}")

    def check_complete(self, inputs: Sequence[object], attrs: Mapping[str, Any]) -> None:
        if len(inputs) > len(self.inputs) and not self.rest:
            raise TypeError(f"{self.op} takes the inputs {list(self.inputs)}, and got {len(inputs)}")
        present = {name for name, value in zip(self.inputs, inputs, strict=False) if value is not None}
        for name in sorted(self.required - present - attrs.keys()):
            raise TypeError(f"{self.op} lacks its {'input' if name in self.inputs else 'attribute'} {name!r}")
