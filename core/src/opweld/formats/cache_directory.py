"""The directory of cache entries: atomic insertion, and eviction of the least recently used."""

import contextlib
import os
import re
import time
from collections.abc import Iterator
from typing import BinaryIO

from opweld.errors import OptionError
from opweld.options import SessionOptions
from opweld.plugins.installation import UncacheableError

DIRECTORY_VARIABLE, MAX_BYTES_VARIABLE = "OPWELD_CACHE_DIRECTORY", "OPWELD_CACHE_MAX_BYTES"
DEFAULT_MAX_BYTES = 10 << 30
ENTRY_SUFFIX, TEMPORARY_SUFFIX = ".opweld-cache", ".opweld-tmp"
TEMPORARY_FILE_TIMEOUT_SECONDS = 3600  # after which its writer is assumed to have been killed


class CacheDirectory:
    def __init__(self, path: str, max_bytes: int) -> None:
        self.path = path
        self._max_bytes = max_bytes

    @classmethod
    def from_options(cls, options: SessionOptions) -> CacheDirectory | None:
        """None if the cache is off."""
        path = os.environ.get(DIRECTORY_VARIABLE) if options.cache_directory is None else options.cache_directory
        if not path:
            return None
        if (max_bytes := options.cache_max_bytes) is None:
            text = os.environ.get(MAX_BYTES_VARIABLE) or str(DEFAULT_MAX_BYTES)
            if not text.isdecimal():
                raise OptionError(f"{MAX_BYTES_VARIABLE} is {text!r}, expected a number of bytes")
            max_bytes = int(text)
        return cls(os.path.abspath(path), max_bytes)

    def get_entry_path(self, key: str) -> str:
        return f"{self.path}/{key}{ENTRY_SUFFIX}"

    def open_entry(self, key: str) -> BinaryIO | None:
        """Also marks the entry as recently used, if the directory permits that."""
        if not os.path.isfile(path := self.get_entry_path(key)):
            return None
        with contextlib.suppress(OSError):
            os.utime(path)
        return open(path, "rb")

    def remove_entry(self, key: str) -> None:
        with contextlib.suppress(OSError):
            os.unlink(self.get_entry_path(key))

    def is_writable(self) -> bool:
        with contextlib.suppress(OSError):
            os.makedirs(self.path, exist_ok=True)
        return os.path.isdir(self.path) and os.access(self.path, os.W_OK | os.X_OK, effective_ids=True)

    @contextlib.contextmanager
    def create_entry(self, key: str, byte_count: int) -> Iterator[BinaryIO]:
        """A file that becomes the entry when the block ends. It is not synced, since readers verify a checksum."""
        if byte_count > self._max_bytes:
            raise UncacheableError(f"the entry has {byte_count} bytes, but cache_max_bytes is {self._max_bytes}")
        self._evict_entries(self._max_bytes - byte_count)
        temporary_path = f"{self.path}/{os.urandom(16).hex()}{TEMPORARY_SUFFIX}"
        try:
            with open(temporary_path, "x+b") as file:
                yield file
            # Of concurrent writers the first wins, so that all of them then map the same file.
            if not os.path.exists(path := self.get_entry_path(key)):
                os.replace(temporary_path, path)
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(temporary_path)
        self._evict_entries(self._max_bytes)  # other processes may have added entries meanwhile

    def _evict_entries(self, max_bytes: int) -> None:
        """A process that has mapped an evicted entry keeps its contents."""
        entries = []
        for name in os.listdir(self.path):
            with contextlib.suppress(OSError):
                if re.fullmatch(f"[0-9a-f]+({ENTRY_SUFFIX}|{TEMPORARY_SUFFIX})", name):
                    status = os.stat(path := f"{self.path}/{name}")
                    if name.endswith(ENTRY_SUFFIX):
                        entries.append((status.st_mtime_ns, status.st_size, path))
                    elif status.st_mtime < time.time() - TEMPORARY_FILE_TIMEOUT_SECONDS:
                        os.unlink(path)
        total_bytes = 0
        for _, byte_count, path in sorted(entries, reverse=True):
            total_bytes += byte_count
            if total_bytes > max_bytes:
                with contextlib.suppress(OSError):
                    os.unlink(path)
