"""Runs any of ONNX's operators in Python, if no other kernel accepts it."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx

import opweld

UNIMPLEMENTED_OPS = ("Multinomial",)
TEXT_OPS = ("RegexFullMatch", "StringNormalizer")  # incorrect in onnx.reference, like much of ai.onnx.ml

# Indices of scalar inputs. Models also pass them with shape [1], which onnx.reference rejects.
SCALAR_INPUTS = {
    **dict.fromkeys(["BlackmanWindow", "HammingWindow", "HannWindow"], (0,)),
    "CumSum": (1,),
    "DFT": (1, 2),
    "MelWeightMatrix": (0, 1, 2, 3, 4),
    "OneHot": (1,),
    "Range": (0, 1, 2),
    "STFT": (1, 3),
    "Trilu": (1,),
}


@opweld.kernel("*", priority=opweld.Priority.REFERENCE)
def reference(node: opweld.Node) -> Callable[..., Any]:
    opweld.require(opweld.schema_of(node.op), f"{node.op} is not one of ONNX's operators")
    opweld.require(_is_standard(node), f"a body of {node.op} contains fused operators; expected only ONNX's")
    opweld.require(node.op not in UNIMPLEMENTED_OPS, f"onnx.reference does not implement {node.op}")
    opweld.require(not node.op.startswith("ai.onnx.ml."), f"{node.op} needs the plugin ml or trees")
    casts_text = node.op in ("Cast", "CastLike") and (node.input(0).dtype == "O") != (node.output.dtype == "O")
    opweld.require(node.op not in TEXT_OPS and not casts_text, f"{node.op} on strings needs the plugin text")
    scalar_names = [f"input{index}" for index in SCALAR_INPUTS.get(node.op, ())]
    inputs = [f"input{index}" if value else "" for index, value in enumerate(node.inputs)]
    outputs = [f"output{index}" for index in range(len(node.outputs))]
    node_label, expected = str(node), [(value.dtype, value.shape) for value in node.outputs]
    types = [opweld.type_proto(value) for value in node.operands]
    proto = opweld.node_proto(node, inputs, outputs)

    @functools.cache
    def get_evaluator() -> Any:
        from onnx.reference import ReferenceEvaluator  # noqa: PLC0415 (slow to import, and seldom needed)

        from opweld_reference.corrections import CORRECTIONS  # noqa: PLC0415

        graph = onnx.helper.make_graph(
            [proto],
            "node",
            [onnx.helper.make_value_info(name, kind) for name, kind in zip(filter(None, inputs), types, strict=True)],
            [onnx.helper.make_empty_tensor_value_info(name) for name in outputs],
        )
        opsets = {domain: newest for domain, (_, newest) in onnx.defs.C.schema_version_map().items()}
        return ReferenceEvaluator(graph, opsets=opsets, new_ops=CORRECTIONS)

    def run_node(*arrays: Any) -> tuple[Any, ...]:
        try:
            named_arrays = zip(inputs, arrays, strict=True)
            with np.errstate(all="ignore"):
                results = get_evaluator().run(
                    None, {key: x.reshape(()) if key in scalar_names else x for key, x in named_arrays if key}
                )
            return tuple(
                _convert_output(result, *signature) for result, signature in zip(results, expected, strict=True)
            )
        except Exception as error:
            raise opweld.RunError(f"{node_label}: {_format_root_cause(error)}") from error

    return run_node


def _convert_output(result: Any, dtype: Any, shape: opweld.dims.Shape | None) -> Any:
    """Casts to `dtype` and checks `shape`, since NumPy promotes types and broadcasts more freely than ONNX."""
    if dtype is None:
        return result
    array = np.asarray(result, dtype)
    if not opweld.dims.matches_sizes(shape, array.shape):
        raise ValueError(f"the output must have shape {list(shape or ())}; got {list(array.shape)}")
    return array


def _is_standard(node: opweld.Node) -> bool:
    body_nodes = (item for body in node.list_bodies() for item in body.nodes())
    return opweld.schema_of(node.op) is not None and all(map(_is_standard, body_nodes))


def _format_root_cause(error: BaseException) -> str:
    return _format_root_cause(error.__cause__) if error.__cause__ else str(error) or repr(error)


@opweld.hookimpl
def opweld_kernels() -> list[opweld.Kernel]:
    return [reference]
