"""Finds a model's bytes without parsing them: a path, `hf://`, bytes, and the external data beside a file."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from opweld.config_entries import EXTERNAL_DATA_DIRECTORY_KEY
from opweld.errors import ModelError, import_tools
from opweld.formats.files import MappedFile, create_modified_file_error
from opweld.options import SessionOptions

if TYPE_CHECKING:
    import onnx

type ModelLike = str | os.PathLike[str] | bytes | onnx.ModelProto

HUB_PREFIX = "hf://"


def serialize_proto(model: ModelLike) -> str | os.PathLike[str] | bytes:
    """`model` itself, unless it is a ModelProto. There can be none before onnx is imported."""
    is_proto = isinstance(model, getattr(sys.modules.get("onnx"), "ModelProto", ()))
    return model.SerializeToString() if is_proto else model  # type: ignore[union-attr, return-value]


class ModelFiles:
    """The files that a load has mapped. A later load that is given them reads the same mappings, and opens no path."""

    def __init__(self, thread_count: int = 1) -> None:
        self.thread_count = thread_count  # for checksums
        self.model: MappedFile | None = None
        self.by_path: dict[Path, MappedFile] = {}
        self.by_location: dict[str, MappedFile] = {}  # external data, by its name in the model

    def require_in_place(self) -> None:
        for file in self.by_path.values():
            if not file.is_in_place:
                raise create_modified_file_error(file.path)

    def release_pages(self) -> None:
        for file in self.by_path.values():
            file.release_pages()


class ModelData:
    """An opened model. Files are mapped, not read: kernels copy what they keep while the model loads.

    `options` may supply weights and the directory of the external data.
    """

    def __init__(
        self, model: ModelLike, options: SessionOptions | None = None, mapped_files: ModelFiles | None = None
    ) -> None:
        self.path: Path | None = None
        self.options = options or SessionOptions()
        self._hub: Any = None  # the HubFile of an hf:// model
        self._files = mapped_files or ModelFiles()
        self._has_opened_file = False
        model = serialize_proto(model)
        if isinstance(model, bytes | bytearray | memoryview):
            self.label, self.data = "the given data", memoryview(model)
        elif isinstance(model, str | os.PathLike):
            self.label = repr(os.fspath(model))
            self._files.model = self._files.model or self._map_file(
                self._resolve_model_path(os.fspath(model)), self.label
            )
            self.path, self.data = self._files.model.path, self._files.model.data
        else:
            raise ModelError(f"model has the type {type(model).__name__}; expected a path, an hf:// address or bytes")

    @property
    def files(self) -> list[Path]:
        """The files read so far."""
        return list(self._files.by_path)

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Raises ModelError if a mapped file changed during the block, whether or not the block raised."""
        try:
            yield
        except Exception:
            self.check_unchanged()
            raise
        self.check_unchanged()

    def check_unchanged(self) -> None:
        """A mapped file may be replaced. Files that belong together must stay in place while they are opened."""
        if self._has_opened_file and len(self._files.by_path) > 1:
            self._files.require_in_place()
        for file in self._files.by_path.values():
            if not file.is_intact():
                raise create_modified_file_error(file.path)

    def read_external_data(self, tensor: onnx.TensorProto, byte_count: int) -> memoryview:
        """As in ONNX Runtime, a length that is 0 or left out stands for the `byte_count` bytes."""
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get("location", "")
        description = f"the external data {location!r} of tensor {tensor.name!r}"
        if not byte_count:
            return memoryview(b"")
        if (buffer := self.options.external_files.get(os.path.normpath(location))) is not None:
            data = buffer.data
        else:
            data = self.map_external_file(location, description).data
        try:
            offset = int(entries.get("offset", 0))
            length = int(entries.get("length", 0)) or byte_count
        except ValueError:
            raise ModelError(f"{description} has an offset or length that is no number: {entries}") from None
        if offset < 0 or length < 0 or offset + length > len(data):
            raise ModelError(
                f"{description} reaches past the end of its file: "
                f"offset {offset} and length {length}, but the file has {len(data)} bytes"
            )
        return data[offset : offset + length]

    def map_external_file(self, location: str, description: str) -> MappedFile:
        if location not in self._files.by_location:
            path = self._resolve_location(location, description)
            self._files.by_location[location] = self._map_file(path, description)
        return self._files.by_location[location]

    def _resolve_location(self, location: str, description: str) -> Path:
        """The real path of an external data file, which must lie inside the directory of the external data."""
        if configured_directory := self.options.external_data_directory:
            directory, model_path = Path(configured_directory), None
        elif self.path:
            directory, model_path = self.path.parent, self.path
        else:
            raise ModelError(
                f"{description} cannot be found for a model given as bytes; pass its path, or set the session "
                f"config entry {EXTERNAL_DATA_DIRECTORY_KEY!r} to the directory that holds the data"
            )
        outside_error = ModelError(f"{description} is outside the model directory {os.fspath(directory)!r}")
        if "\0" in location or Path(location).is_absolute():
            raise outside_error
        if self._hub and model_path:
            if ".." in Path(location).parts:
                raise outside_error
            self._hub.download_external_data(location)
        link = directory / location
        path = Path(os.path.realpath(link))
        if path.is_relative_to(os.path.realpath(directory)):
            return path
        # In a Hugging Face cache the model and its data are both links into one directory, possibly to more links.
        if model_path and model_path.is_symlink() and ".." not in Path(location).parts:
            has_same_target_directory = link.is_symlink() and _get_link_target_directory(
                link
            ) == _get_link_target_directory(model_path)
            if has_same_target_directory or path.is_relative_to(model_path.resolve().parent):
                return path
        raise outside_error

    def _resolve_model_path(self, name: str) -> Path:
        if not name.startswith(HUB_PREFIX):
            return Path(name).absolute()
        self._hub = import_tools("hub", f"the address {name!r}").HubFile(name)
        return Path(self._hub.download_model())

    def _map_file(self, path: Path, label: str) -> MappedFile:
        if path not in self._files.by_path:
            try:
                if path.exists() and not path.is_file():
                    raise ModelError(f"cannot read {label}: it is not a regular file")
                self._files.by_path[path] = MappedFile(path, self._files.thread_count)
            except (OSError, ValueError) as error:
                raise ModelError(f"cannot read {label}: {error}") from error
            self._has_opened_file = True
        return self._files.by_path[path]


def _get_link_target_directory(link: Path) -> Path:
    return (link.parent / link.readlink()).parent.resolve()
