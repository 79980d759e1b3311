"""The cache of compiled sessions: see docs/caching.md."""

import dataclasses
import os
from collections.abc import Buffer
from typing import Any

import numpy as np

from opweld.errors import get_logger
from opweld.formats.cache_directory import CacheDirectory
from opweld.formats.cache_entry import EntryWriter, read_entry
from opweld.formats.model_data import ModelData
from opweld.options import SessionOptions
from opweld.plugins import fingerprint
from opweld.plugins.executors import Executor
from opweld.plugins.installation import UncacheableError, list_targets
from opweld.session.compiled import CompiledModel
from opweld.session.origin import Origin

# Options that do not affect the compiled program.
IGNORED_OPTIONS = frozenset(
    """cache_directory cache_max_bytes enable_batching enable_profiling intra_op_num_threads log_severity_level
    log_verbosity_level logid optimized_model_filepath profile_file_prefix""".split()
)
IGNORED_VARIABLE_PREFIXES = ("OPWELD_CACHE_", "OPWELD_TRIAL")


class SessionCache:
    """The entry of one session.

    Only a parsed model shows which external data files it has. So the entry under `_base_key` of such a model lists
    their locations, and the compiled model is under a key that covers their contents too.
    """

    def __init__(
        self, directory: CacheDirectory, origin: Origin, options: SessionOptions, executor: Executor, seed: int | None
    ) -> None:
        self._directory, self._options, self._executor, self._seed = directory, options, executor, seed
        self._files, self._thread_count = origin.files, origin.files.thread_count
        self._model = ModelData(origin.model, options, origin.files)
        model_file = origin.files.model
        self._model_checksum = model_file.checksum if model_file else self._compute_checksum(self._model.data)
        self._base_key = ""  # empty if this process cannot use the cache

    def load_model(self) -> CompiledModel | None:
        """None on a miss."""
        try:
            self._base_key = self._compute_base_key()
        except (UncacheableError, OSError) as error:
            self._log_problem("cannot be used", error)
            return None
        return self._load_entry()

    def can_store(self) -> bool:
        return bool(self._base_key) and self._directory.is_writable()

    def store_model(self, model: CompiledModel, *, has_outside_plugins: bool) -> CompiledModel:
        """Returns the model as it is restored from the new entry, so that this process shares its weights too."""
        try:
            state = model.export_state()
            self._check_installation()
            modules = fingerprint.describe_local_modules() if has_outside_plugins else {}
            contents = {"model": state, "modules": list(modules.items())}
            locations = list(self._files.by_location)
            self._write_entry(self._compute_key(locations), contents, self._list_buffers(locations))
            if locations:
                self._write_entry(self._base_key, {"locations": locations}, [])
        except (UncacheableError, OSError) as error:
            self._log_problem("gets no entry", error)
            return model
        return self._load_entry() or model

    def _load_entry(self) -> CompiledModel | None:
        key = self._base_key
        try:
            contents = self._read_entry(key, [])
            if contents and (locations := contents.get("locations")):
                key = ""  # a data file that cannot be opened is no fault of the entry
                key = self._compute_key(locations)
                contents = self._read_entry(key, locations)
            if contents is None:
                return None
            for path, description in contents["modules"]:
                if fingerprint.describe_file(path) != description:
                    raise ValueError(f"{path} has changed")
            enable_batching = self._options.enable_batching
            model = CompiledModel.restore(
                contents["model"], self._executor, self._thread_count, enable_batching=enable_batching
            )
        except Exception as error:  # whatever an entry holds, the model can still be compiled
            self._log_problem("has an unusable entry", error)
            self._directory.remove_entry(key)
            return None
        self._model.check_unchanged()
        return model

    def _read_entry(self, key: str, locations: list[str]) -> Any:
        if (file := self._directory.open_entry(key)) is None:
            return None
        with file:
            return read_entry(file, key, self._list_buffers(locations), self._executor, self._thread_count)

    def _write_entry(self, key: str, contents: Any, buffers: list[Buffer]) -> None:
        writer = EntryWriter(key, contents, buffers)
        with self._directory.create_entry(key, writer.byte_count) as file:
            writer.write_entry(file, self._executor, self._thread_count)
            self._model.check_unchanged()

    def _list_buffers(self, locations: list[str]) -> list[Buffer]:
        return [self._model.data, *(self._files.by_location[location].data for location in locations)]

    def _check_installation(self) -> None:
        from opweld.plugins import discovery  # noqa: PLC0415 - imports onnx

        if self._compute_base_key() != self._base_key:
            raise UncacheableError("a plugin, a pass set or an option changed during the compilation")
        entries = discovery.list_entry_points(discovery.PLUGINS_GROUP).values()
        targets = {entry.value.replace(" ", "") for group in entries for entry in group}
        if missing := sorted(targets.symmetric_difference(list_targets(discovery.PLUGINS_GROUP))):
            raise UncacheableError(f"the plugins {missing} are not installed in a directory on sys.path")

    def _compute_key(self, locations: list[str]) -> str:
        files = [self._model.map_external_file(location, f"the external data {location!r}") for location in locations]
        return self._hash_description([self._base_key, *(file.checksum for file in files)]) if files else self._base_key

    def _compute_base_key(self) -> str:
        variables = [
            (name, value)
            for name, value in sorted(os.environ.items())
            if name.startswith("OPWELD_") and not name.startswith(IGNORED_VARIABLE_PREFIXES)
        ]
        installation = fingerprint.describe_installation()
        host = self._executor.describe_host(), self._thread_count
        return self._hash_description(
            [self._model_checksum, self._describe_options(), self._seed, variables, installation, host]
        )

    def _describe_options(self) -> dict[str, Any]:
        options = self._options
        names = (field.name for field in dataclasses.fields(options) if field.name not in IGNORED_OPTIONS)
        description = {name: getattr(options, name) for name in names}
        for name in "initializers", "external_initializers", "external_files":
            description[name] = {key: self._describe_array(array) for key, array in description[name].items()}
        if options.pass_set != "default":  # it may be a file, or extend one
            from opweld.plugins.pass_sets import resolve_chain  # noqa: PLC0415 - slow to import

            description["pass_set"] = resolve_chain(options.pass_set)
        return description

    def _describe_array(self, array: Any) -> Any:
        if array.dtype.kind in "OT":
            return array.shape, array.tolist()
        return str(array.dtype), array.shape, self._compute_checksum(np.ravel(array).view(np.uint8).data)

    def _hash_description(self, description: Any) -> str:
        return self._compute_checksum(ascii(description).encode())

    def _compute_checksum(self, data: Buffer) -> str:
        return self._executor.compute_checksum(data, self._thread_count)

    def _log_problem(self, outcome: str, error: Exception) -> None:
        get_logger().info("the cache in %s %s for %s: %s", self._directory.path, outcome, self._model.label, error)
