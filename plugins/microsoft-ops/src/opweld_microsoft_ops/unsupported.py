"""Operators that are refused at load, with a message that says which file to use instead."""

from opweld import Node, Operator, UnsupportedError

_GENERATION_LOOP = (
    "it holds a whole generation loop, which opweld does not run. Use the encoder and decoder files that were"
    " exported without it, and run the loop in your program or with Optimum's generate()"
)
_NCHWC = (
    "ONNX Runtime saved this file at ORT_ENABLE_ALL, in the NCHWc layout of one processor. Use the original .onnx file,"
    " or one that was saved at ORT_ENABLE_EXTENDED or a lower level"
)
_COMPILED_CONTEXT = "it holds code that was compiled for another execution provider. Use the original .onnx file"
_NCHWC_OPERATORS = "AveragePool Conv GlobalAveragePool GlobalMaxPool MaxPool ReorderInput ReorderOutput Upsample"

_REASONS = {
    **dict.fromkeys(["BeamSearch", "GreedySearch", "Sampling", "WhisperBeamSearch"], _GENERATION_LOOP),
    **{f"nchwc.{name}": _NCHWC for name in _NCHWC_OPERATORS.split()},
    "EPContext": _COMPILED_CONTEXT,
}


def _refuse_node(node: Node) -> None:
    raise UnsupportedError(f"cannot run {node}: {_REASONS[node.op.removeprefix('com.microsoft.')]}")


OPERATORS = [Operator(f"com.microsoft.{name}", infer=_refuse_node) for name in _REASONS]
