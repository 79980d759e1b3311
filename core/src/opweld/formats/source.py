"""A model that is opened and parsed."""

import onnx
from google.protobuf.message import DecodeError

from opweld.errors import ModelError
from opweld.formats import ort_format, wire
from opweld.formats.model_data import ModelData, ModelFiles, ModelLike
from opweld.formats.names import decode_names
from opweld.options import SessionOptions

__all__ = ["ModelLike", "Source"]

LFS_POINTER = b"version https://git-lfs"


class Source(ModelData):
    def __init__(
        self, model: ModelLike, options: SessionOptions | None = None, mapped_files: ModelFiles | None = None
    ) -> None:
        super().__init__(model, options, mapped_files)
        with self.reading():
            self.proto, self.raw_data = self._parse_model(self.data)

    def _parse_model(self, data: memoryview) -> tuple[onnx.ModelProto, dict[int, memoryview]]:
        problem = f"{self.label} is not an ONNX model"
        if ort_format.has_ort_identifier(data):
            raise ModelError(f"{problem}: it is in ONNX Runtime's .ort format. {ort_format.LOAD_ADVICE}")
        advice = f". {ort_format.LOAD_ADVICE}" if self.path and ort_format.has_ort_suffix(self.path) else ""
        if not data:
            raise ModelError(f"{problem}: it is empty")
        if data[: len(LFS_POINTER)] == LFS_POINTER:
            raise ModelError(f"{problem}: it is a Git LFS pointer; fetch the real file with `git lfs pull`")
        try:
            proto, raw_data = wire.parse_model(data)
        except DecodeError as error:
            raise ModelError(f"{problem}: {error}{advice}") from error
        if not proto.HasField("graph"):
            raise ModelError(f"{problem}: it holds no graph{advice}")
        decode_names(proto)
        return proto, raw_data
