"""Turns the function calls of an optimized file back into fused nodes."""

from collections.abc import Sequence

import onnx

from opweld.errors import Decline, ModelError, UnsupportedError
from opweld.formats.saved import DOMAIN, FORMAT, FORMAT_KEY, attributes, opset, read_metadata
from opweld.formats.saved.definitions import build_function
from opweld.ir.builder import Builder
from opweld.ir.graph import Node, Value


class StoredFunctions:
    """Empty unless the model is an optimized file whose functions are all as opweld writes them."""

    def __init__(self, model: onnx.ModelProto) -> None:
        version = read_metadata(model).get(FORMAT_KEY)
        if version is not None and version not in map(str, range(1, FORMAT + 1)):
            raise UnsupportedError(
                f"the file has opweld's format {version!r}, and this release reads up to {FORMAT}; upgrade opweld"
            )
        self._opsets = {entry.domain: entry.version for entry in model.opset_import}
        is_restorable = version is not None and all(map(self._is_flat, model.functions))
        self._functions = {(item.name, item.overload): item for item in model.functions if is_restorable}

    def __bool__(self) -> bool:
        return bool(self._functions)

    def restore_node(self, op: Builder, call: onnx.NodeProto, inputs: Sequence[Value | None]) -> Node | None:
        """The fused node, if an installed plugin defines it exactly as the file does."""
        if call.op_type not in op.operators:
            return None
        try:
            node = op.node(
                call.op_type, inputs, attributes.decode_attributes(call.attribute), len(call.output), call.name
            )
            installed = build_function(op, node)
        except Decline, ModelError, LookupError, TypeError, ValueError, AttributeError, RecursionError:
            return None  # attributes that today's plugin does not understand
        opset.drop_later_defaults(installed.node, self._opsets)
        stored = self._functions[call.op_type, call.overload]
        same = all(getattr(installed, part) == getattr(stored, part) for part in ("input", "output", "node"))
        return node if same else None

    def _is_flat(self, function: onnx.FunctionProto) -> bool:
        nodes = list(opset.walk_nodes(function.node))
        return (
            function.domain == DOMAIN
            and all(self._opsets.get(entry.domain) == entry.version for entry in function.opset_import)
            and not any(node.domain == DOMAIN or any(item.ref_attr_name for item in node.attribute) for node in nodes)
        )
