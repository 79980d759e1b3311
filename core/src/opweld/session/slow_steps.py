"""Finds the steps that make a model much slower here than in a native engine."""

from opweld.ir.operators import schema_of
from opweld.ir.shapes.rules import ELEMENTWISE, REDUCTIONS
from opweld.session.report import Report

# Python runs these at about memory bandwidth: in one NumPy call, or by building a container.
_MEMORY_BOUND_OPS = ELEMENTWISE | {
    *("DFT", "STFT"),  # NumPy's FFT is faster than ONNX Runtime's
    *REDUCTIONS,
    *"""ArgMax ArgMin BitCast BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor CastLike Compress Concat
    ConcatFromSequence ConstantOfShape CumSum Expand EyeLike Flatten Gather NonZero Optional OptionalGetElement
    OptionalHasElement Pad Range Reshape SequenceAt SequenceConstruct SequenceEmpty SequenceErase SequenceInsert
    SequenceLength Shape Size Slice Split SplitToSequence Squeeze Tile Transpose Trilu Unique Unsqueeze
    ai.onnx.ml.CastMap ai.onnx.ml.DictVectorizer ai.onnx.ml.ZipMap""".split(),
}
# Strings are Python objects, which a native engine must first copy. So these lose little or nothing in Python.
_STRING_OPS = frozenset(
    """RegexFullMatch StringConcat StringNormalizer StringSplit TfIdfVectorizer ai.onnx.ml.CategoryMapper
    ai.onnx.ml.LabelEncoder ai.onnx.ml.OneHotEncoder com.microsoft.Tokenizer""".split()
)


def describe_slow_steps(report: Report) -> str:
    """Empty if there are none. How a plugin runs an operator of its own is the plugin's choice."""
    in_python = {step.op for step in report.steps if not step.native}
    compute_intensive = sorted(op for op in in_python - _MEMORY_BOUND_OPS - _STRING_OPS if schema_of(op) or "." in op)
    return f"{', '.join(compute_intensive)} would run in Python" if compute_intensive else ""
