"""A mapped file, which another process may delete, replace or overwrite at any time."""

import mmap
import os
from pathlib import Path

from opweld.errors import ModelError
from opweld.ir.mapped import FileMapping
from opweld.plugins.executors import find_executor

Stamp = tuple[int, int, int] | None

CHECKSUM_CHUNK_BYTES = 1 << 24  # bounds the resident pages while a checksum is computed


def read_stamp(file: Path | int) -> Stamp:
    try:
        status = os.stat(file)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


class MappedFile:
    """The mapping keeps the contents readable after the path is unlinked, and needs no file descriptor.

    An unlinked file cannot be passed to `stat`, so a checksum tells whether it was modified in place.
    """

    def __init__(self, path: Path, thread_count: int = 1) -> None:
        self.path = path
        self._thread_count = thread_count
        self._executor = find_executor()
        self._mapping: FileMapping | None = None
        with path.open("rb") as file:
            self.stamp = read_stamp(file.fileno())
            if self.stamp and (size := self.stamp[1]):
                self._mapping = FileMapping(file.fileno(), size, access=mmap.ACCESS_READ, trackfd=False)
                if self._executor:
                    self._executor.guard_mapping(self._mapping)
            self.checksum = self._compute_checksum()
            if read_stamp(file.fileno()) != self.stamp:
                raise create_modified_file_error(path)

    @property
    def data(self) -> memoryview:
        return memoryview(self._mapping or b"")

    @property
    def is_in_place(self) -> bool:
        return read_stamp(self.path) == self.stamp

    def is_intact(self) -> bool:
        """Whether `data` is what it was when the file was opened."""
        return self.is_in_place or (self._executor is not None and self._compute_checksum() == self.checksum)

    def release_pages(self) -> None:
        if self._mapping:
            self._mapping.madvise(mmap.MADV_DONTNEED)

    def _compute_checksum(self) -> str:
        if not self._executor or not self._mapping:
            return ""
        data = self.data
        self._executor.guard_mapping(data)  # another library may have installed a SIGBUS handler since the load
        checksums = []
        for offset in range(0, len(data), CHECKSUM_CHUNK_BYTES):
            chunk = data[offset : offset + CHECKSUM_CHUNK_BYTES]
            checksums.append(self._executor.compute_checksum(chunk, self._thread_count))
            self.release_pages()
        return self._executor.compute_checksum("".join(checksums).encode())


def create_modified_file_error(path: Path) -> ModelError:
    return ModelError(f"{os.fspath(path)!r} changed while it was being read; load it again")
