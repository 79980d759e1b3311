"""A model's inputs and outputs as it declares them, and the check of a request against them."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass
from typing import Any

import numpy as np

from opweld.errors import InputError, format_unknown_name
from opweld.formats.cache_entry import parse_dtype
from opweld.ir.graph import DType
from opweld.session.binding import OrtValue
from opweld.session.conversion import STRING_KINDS, convert_map, convert_to_array, convert_to_strings

ArraySignature = tuple[type, DType, tuple[int, ...]]  # class, dtype and shape: all that validation depends on
ScalarFeedShapes = frozenset[tuple[str, tuple[int | None, ...]]]  # declared scalars, and the shapes of their feeds
# ["optional", inner], ["sequence", inner], ["map", has_string_keys, has_string_values] or ["tensor", dtype or None]
type DeclaredType = Sequence[Any]
_get_array_signature = operator.attrgetter("__class__", "dtype", "shape")


class MissingInputError(InputError, ValueError):
    """ONNX Runtime raises a ValueError for this."""


@dataclass(frozen=True)
class NodeArg:
    """An input or output, described as ONNX Runtime does."""

    name: str
    type: str
    shape: list[int | str | None]

    def __getattribute__(self, name: str) -> Any:
        """`shape` is a new list on each access: programs overwrite its symbolic dimensions with sizes."""
        value = object.__getattribute__(self, name)
        return list(value) if name == "shape" else value


class Input:
    def __init__(self, arg: NodeArg, declared_type: DeclaredType, shape: Sequence[int | str] | None) -> None:
        """In `shape`, a dimension that the model leaves unnamed has a name that no other has."""
        self.arg, self._type, self._shape = arg, declared_type, shape
        self.optional = declared_type[0] == "optional"
        self._dtype = parse_dtype(declared_type[1]) if declared_type[0] == "tensor" and declared_type[1] else None
        self.rank = None if shape is None else len(shape)
        self._static_dims = [(axis, dim) for axis, dim in enumerate(shape or ()) if isinstance(dim, int)]
        self.named = [(axis, dim) for axis, dim in enumerate(shape or ()) if isinstance(dim, str)]

    def export_state(self) -> Any:
        return astuple(self.arg), self._type, self._shape

    def convert_value(self, value: Any, allow_nonscalar_feeds: bool = False) -> Any:
        """Validates `value`, and converts it for the executor."""
        if self._dtype is None:
            return self._convert_container(value, self._type)
        array = convert_to_array(value, self._dtype, self.arg.name)
        if not self._matches_shape(array.shape) and not (allow_nonscalar_feeds and self.rank == 0):
            raise InputError(f"input {self.arg.name!r} has shape {list(array.shape)}; the model takes {self.arg.shape}")
        return array

    def matches_exactly(self, signature: ArraySignature, sizes: dict[str, int]) -> bool:
        kind, dtype, shape = signature
        has_type = kind is np.ndarray and self._dtype is not None and dtype == self._dtype
        return has_type and self._matches_shape(shape) and self.match_named_dims(shape, sizes)

    def match_named_dims(self, shape: Sequence[int], sizes: dict[str, int]) -> bool:
        """Whether the named dimensions of `shape` match `sizes`, to which new names are added."""
        for axis, name in self.named:
            if sizes.setdefault(name, shape[axis]) != shape[axis]:
                return False
        return True

    def _matches_shape(self, shape: Sequence[int]) -> bool:
        if self.rank is not None and len(shape) != self.rank:
            return False
        for axis, size in self._static_dims:
            if shape[axis] != size:
                return False
        return True

    def _convert_container(self, value: Any, declared: DeclaredType) -> Any:
        name = self.arg.name
        if isinstance(value, OrtValue):
            value = value.numpy()
        match declared:
            case ["optional", inner] if value is not None:
                return self._convert_container(value, inner)
            case ["sequence", inner] if isinstance(value, list | tuple):
                return [self._convert_container(item, inner) for item in value]
            case ["map", *_] if isinstance(value, list | tuple):
                return [self._convert_container(item, declared) for item in value]
            case ["map", has_string_keys, has_string_values] if isinstance(value, Mapping):
                return convert_map(value, has_string_keys, has_string_values, name)
            case ["tensor", str(dtype_name)]:
                return convert_to_array(value, parse_dtype(dtype_name), name)
        is_text = isinstance(value, np.ndarray) and value.dtype.kind in STRING_KINDS
        return convert_to_strings(value, name) if is_text else value


class Signature:
    def __init__(self, inputs: Sequence[Input], overridable: Sequence[Input], outputs: list[NodeArg]) -> None:
        self.inputs = {item.arg.name: item for item in inputs}
        self.overridable = {item.arg.name: item for item in overridable}
        self.outputs = outputs
        self._output_index = {item.name: index for index, item in enumerate(self.outputs)}
        # Inputs with identical declarations, such as a language model's caches, share one representative.
        first: dict[object, Input] = {}
        self._representatives = [first.setdefault((x.arg.type, x.rank, *x.arg.shape), x) for x in self.inputs.values()]
        self._string_inputs = [
            (i, name) for i, (name, x) in enumerate(self.inputs.items()) if x.arg.type == "tensor(string)"
        ]
        self._last_signatures: list[ArraySignature] | None = None

    def export_state(self) -> Any:
        inputs = ([item.export_state() for item in group.values()] for group in (self.inputs, self.overridable))
        return *inputs, [*map(astuple, self.outputs)]

    @classmethod
    def restore(cls, state: Any) -> Signature:
        inputs, overridable = ([Input(NodeArg(*arg), *rest) for arg, *rest in group] for group in state[:2])
        return cls(inputs, overridable, [NodeArg(*arg) for arg in state[2]])

    def get_exact_inputs(self, feeds: Mapping[str, Any]) -> list[Any] | None:
        """The fast path: returns the arrays in the model's order if none needs conversion, and otherwise None."""
        if type(feeds) is not dict or len(feeds) != len(self.inputs):
            return None
        try:
            arrays = [*map(feeds.__getitem__, self.inputs)]
            signatures = [*map(_get_array_signature, arrays)]
            if signatures != self._last_signatures:
                sizes: dict[str, int] = {}
                for declared, signature in {*zip(self._representatives, signatures, strict=True)}:
                    if not declared.matches_exactly(signature, sizes):
                        return None
                self._last_signatures = signatures
        except KeyError, AttributeError, TypeError:
            return None
        for index, name in self._string_inputs:
            arrays[index] = convert_to_strings(arrays[index], name)
        return arrays

    def convert_feeds(
        self, feeds: Mapping[str, Any], allow_nonscalar_feeds: bool = False
    ) -> tuple[dict[str, Any], bool]:
        """Returns the converted inputs, and whether dimensions that share a name are equal.

        With `allow_nonscalar_feeds`, an input that is declared as a scalar may have any shape, as in ONNX Runtime.
        """
        if not isinstance(feeds, dict | Mapping):
            raise InputError(f"input_feed is a {type(feeds).__name__}; expected a dict from names to arrays")
        feeds = {name: value for name, value in feeds.items() if value is not None}  # None means omitted
        converted: dict[str, Any] = {}
        named_dims_match = True
        sizes: dict[str, int] = {}
        for name, declared in self.inputs.items():
            if name not in feeds:
                if not declared.optional:
                    unknown_names = [key for key in feeds if key not in self.inputs and key not in self.overridable]
                    raise MissingInputError(
                        self._describe_unknown_input(unknown_names[0])
                        if unknown_names
                        else f"input {name!r} is missing"
                    )
                converted[name] = None
        for name, value in feeds.items():
            declared = self._get_input(name)
            array = converted[name] = declared.convert_value(value, allow_nonscalar_feeds)
            if declared.rank and not declared.match_named_dims(np.shape(array), sizes):
                named_dims_match = False
        return converted, named_dims_match

    def get_scalar_feed_shapes(self, converted: Mapping[str, Any]) -> ScalarFeedShapes:
        scalars = ((name, np.shape(array)) for name, array in converted.items() if self._get_input(name).rank == 0)
        return frozenset((name, tuple(1 if size == 1 else None for size in shape)) for name, shape in scalars if shape)

    def _get_input(self, name: str) -> Input:
        declared = self.inputs.get(name) or self.overridable.get(name)
        if declared is None:
            raise InputError(self._describe_unknown_input(name))
        return declared

    def _describe_unknown_input(self, name: str) -> str:
        return format_unknown_name("input", str(name), self.inputs)

    def get_output_indices(self, names: Sequence[str]) -> list[int]:
        try:
            return [*map(self._output_index.__getitem__, names)]
        except KeyError as error:
            raise InputError(format_unknown_name("output", str(error.args[0]), self._output_index)) from None
