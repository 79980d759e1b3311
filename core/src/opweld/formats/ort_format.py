"""ONNX Runtime's own FlatBuffers format, which opweld neither reads nor writes."""

import os
from pathlib import Path

from opweld.errors import OptionError

SUFFIX = ".ort"
FILE_IDENTIFIER = b"ORTM"
LOAD_ADVICE = "opweld reads ONNX only; load the .onnx file from which the .ort file was converted"


def has_ort_identifier(data: memoryview) -> bool:
    return data[4:8] == FILE_IDENTIFIER


def has_ort_suffix(path: str | os.PathLike[str]) -> bool:
    return os.fspath(path).lower().endswith(SUFFIX)


def check_output_name(path: str | os.PathLike[str]) -> None:
    """ONNX Runtime selects its parser by the suffix, so it could not open such a file."""
    if has_ort_suffix(path) or has_ort_suffix(os.path.realpath(path)):
        raise OptionError(
            f"cannot write {os.fspath(path)!r}: the suffix {SUFFIX} denotes ONNX Runtime's own format, which opweld "
            f"does not write; expected a name such as {Path(path).stem + '.onnx'!r}"
        )
