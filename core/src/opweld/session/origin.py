"""The source of a session's model, retained for recompilation and for pickling."""

import os
from pathlib import Path
from typing import Any

from opweld.errors import ModelError
from opweld.formats.files import MappedFile, Stamp
from opweld.formats.model_data import HUB_PREFIX, ModelFiles, ModelLike, serialize_proto
from opweld.options import SessionOptions


class Origin:
    def __init__(self, model: ModelLike) -> None:
        model = serialize_proto(model)
        if isinstance(model, bytearray | memoryview):
            model = bytes(model)  # its owner may change it
        elif isinstance(model, str | os.PathLike) and not os.fspath(model).startswith(HUB_PREFIX):
            model = Path(model).absolute()
        self.model = model
        self.files = ModelFiles()  # filled by the first load
        self._digest: str | None = None

    def require_intact(self, operation: str) -> None:
        for file in self.files.by_path.values():
            if not file.is_intact():
                raise ModelError(f"{operation}, but {file.path} has changed in place since it was loaded")

    def get_pickle_state(self, options: SessionOptions) -> tuple[ModelLike, Any, SessionOptions]:
        """The model, the arguments of `check`, and the options. Files are stored by path while all are in place."""
        files = self.files
        by_reference = all(file.is_in_place for file in files.by_path.values())
        if by_reference:
            return self.model, (self._get_stamps(), self._compute_digest()), options
        operation = "pickling the session needs its model"
        self.require_intact(operation)
        contents = {file: _copy_contents(file) for file in files.by_path.values()}
        self.require_intact(operation)
        buffers = [contents[file] for file in files.by_location.values()]
        options.add_external_initializers_from_files_in_memory(list(files.by_location), buffers, [*map(len, buffers)])
        return contents[files.model] if files.model else self.model, ({}, None), options

    def check(self, stamps: dict[Path, Stamp], digest: str | None) -> None:
        if stamps == self._get_stamps():
            self._digest = digest
        elif digest != self._compute_digest():
            paths = ", ".join(map(str, self.files.by_path))
            raise ModelError(f"{paths} is not the model that the pickled session had loaded")

    def _get_stamps(self) -> dict[Path, Stamp]:
        return {path: file.stamp for path, file in self.files.by_path.items()}

    def _compute_digest(self) -> str:
        import hashlib  # noqa: PLC0415 - slow to import

        if self._digest is None:
            digests = []
            for path in self.files.by_path:
                with path.open("rb") as stream:
                    digests.append(hashlib.file_digest(stream, "sha256").hexdigest())
            self.files.require_in_place()
            self._digest = " ".join(digests)
        return self._digest


def _copy_contents(file: MappedFile) -> bytes:
    contents = bytes(file.data)
    file.release_pages()
    return contents
