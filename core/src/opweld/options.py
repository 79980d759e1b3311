"""Session and run options."""

import copy
import dataclasses
import enum
import os
from collections.abc import Buffer, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

from opweld.config_entries import EXTERNAL_DATA_DIRECTORY_KEY, OUTPUT_DATA_FILE_KEY, check_config_entries
from opweld.errors import OptionError

MAX_THREADS = 1024

type NamedArrays = dict[str, npt.NDArray[Any]]


class GraphOptimizationLevel(enum.IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(enum.IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclass(slots=True, kw_only=True)
class _Ignored:
    """Settings of ONNX Runtime's logger and providers, which programs set and opweld has no use for."""

    logid: str = field(default="", repr=False)
    log_severity_level: int = field(default=-1, repr=False)
    log_verbosity_level: int = field(default=0, repr=False)
    _entries: dict[str, str] = field(default_factory=dict, repr=False)

    def _add_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def _get_entry(self, key: str) -> str:
        if key not in self._entries:
            raise OptionError(f"there is no config entry {key!r}")
        return self._entries[key]


@dataclass(slots=True)
class SessionOptions(_Ignored):
    intra_op_num_threads: int = 0  # 0 or less: the cores that this process may use
    pass_set: str | os.PathLike[str] = "default"  # a name, or the path of a TOML file
    disabled_passes: list[str] = field(default_factory=list)  # names of passes, kernels or plugins
    skip_padding: bool = False
    precision: str = "f32"

    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    enable_profiling: bool = False
    profile_file_prefix: str = "opweld_profile"
    optimized_model_filepath: str | os.PathLike[str] = ""
    free_dimensions: dict[str, int] = field(default_factory=dict)  # fixed sizes for named dimensions
    enable_batching: bool = field(default=True, kw_only=True)  # of concurrent requests
    cache_directory: str | os.PathLike[str] | None = field(default=None, kw_only=True)  # None: as the environment says
    cache_max_bytes: int | None = field(default=None, kw_only=True)  # None: as the environment says, or 10 GiB

    # The methods named add_* fill these.
    denoted_dimensions: dict[str, int] = field(default_factory=dict, kw_only=True, repr=False)
    initializers: NamedArrays = field(default_factory=dict, kw_only=True, repr=False, compare=False)
    external_initializers: NamedArrays = field(default_factory=dict, kw_only=True, repr=False, compare=False)
    external_files: NamedArrays = field(default_factory=dict, kw_only=True, repr=False, compare=False)

    # These tune ONNX Runtime's allocator and scheduler, and have no effect here.
    inter_op_num_threads: int = field(default=0, repr=False)
    execution_mode: ExecutionMode = field(default=ExecutionMode.ORT_SEQUENTIAL, repr=False)
    execution_order: ExecutionOrder = field(default=ExecutionOrder.DEFAULT, repr=False)
    enable_cpu_mem_arena: bool = field(default=True, repr=False)
    enable_mem_pattern: bool = field(default=True, repr=False)
    enable_mem_reuse: bool = field(default=True, repr=False)
    use_deterministic_compute: bool = field(default=False, repr=False)
    use_per_session_threads: bool = field(default=True, repr=False)

    add_session_config_entry = _Ignored._add_entry
    get_session_config_entry = _Ignored._get_entry

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self.free_dimensions[name] = size

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        self.denoted_dimensions[denotation.lower()] = size

    def add_initializer(self, name: str, value: Any) -> None:
        """Replace the initializer `name`, if the model has it, with an OrtValue or an array."""
        _add_array(self.initializers, name, value)

    def add_external_initializers(self, names: Sequence[str], values: Sequence[Any]) -> None:
        """Supply initializers as OrtValues or arrays, so that their external data is not read."""
        if len(names) != len(values):
            raise OptionError(f"expected one value for each name; got {len(names)} names and {len(values)} values")
        for name, value in zip(names, values, strict=True):
            _add_array(self.external_initializers, name, value)

    def add_external_initializers_from_files_in_memory(
        self, names: Sequence[str], buffers: Sequence[Buffer], lengths: Sequence[int]
    ) -> None:
        """Supply the contents of external data files, by the names under which the model refers to them."""
        if not len(names) == len(buffers) == len(lengths):
            counts = f"{len(names)} names, {len(buffers)} buffers and {len(lengths)} lengths"
            raise OptionError(f"expected one buffer and one length for each name; got {counts}")
        for name, buffer, length in zip(names, buffers, lengths, strict=True):
            contents = np.frombuffer(buffer, np.uint8)
            if not _is_count(length, contents.size):
                raise OptionError(f"the length of {name!r} is {length!r}, expected 0 to {contents.size} bytes")
            self.external_files[os.path.normpath(name)] = contents[:length]

    @property
    def requested_thread_count(self) -> int:
        """`intra_op_num_threads` within the supported range, where 0 stands for the usable cores."""
        return min(max(int(self.intra_op_num_threads), 0), MAX_THREADS)

    @property
    def external_data_directory(self) -> str:
        return self._entries.get(EXTERNAL_DATA_DIRECTORY_KEY, "")

    @property
    def output_data_file_name(self) -> str:
        return self._entries.get(OUTPUT_DATA_FILE_KEY, "")

    def __setstate__(self, state: tuple[dict[str, Any] | None, dict[str, Any]]) -> None:
        SessionOptions.__init__(self)  # a pickle from an earlier release lacks the later fields
        for name, value in ((state[0] or {}) | state[1]).items():
            setattr(self, name, value)

    def check(self) -> None:
        if not isinstance(self.intra_op_num_threads, Integral):
            raise OptionError(f"intra_op_num_threads is {self.intra_op_num_threads!r}, expected an integer")
        check_config_entries(self._entries)
        if not isinstance(self.cache_directory, str | os.PathLike | None):
            raise OptionError(f"cache_directory is {self.cache_directory!r}, expected a path or None")
        if self.cache_max_bytes is not None and not _is_count(self.cache_max_bytes, 2**63):
            raise OptionError(f"cache_max_bytes is {self.cache_max_bytes!r}, expected an integer >= 0 or None")
        if not isinstance(self.precision, str):
            raise OptionError(f"precision must be a string, such as 'f32'; got {self.precision!r}")
        if isinstance(self.disabled_passes, str):
            raise OptionError(f"disabled_passes is a list of names: write [{self.disabled_passes!r}]")
        if self.graph_optimization_level not in list(GraphOptimizationLevel):
            raise OptionError(f"{self.graph_optimization_level!r} is no opweld.GraphOptimizationLevel")
        for name, size in (*self.free_dimensions.items(), *self.denoted_dimensions.items()):
            if not isinstance(size, Integral) or abs(int(size)) >= 2**63:
                raise OptionError(f"the dimension {name!r} cannot have the size {size!r}")

    def create_snapshot(self) -> SessionOptions:
        """A checked copy that keeps its meaning in another working directory, with Python's own integers."""
        self.check()
        arrays = *self.initializers.values(), *self.external_initializers.values(), *self.external_files.values()
        options = copy.deepcopy(self, {id(array): _freeze_array(array) for array in arrays})  # snapshots share weights
        if isinstance(self.optimized_model_filepath, bytes):
            options.optimized_model_filepath = os.fsdecode(self.optimized_model_filepath)
        if self.external_data_directory:
            options._entries[EXTERNAL_DATA_DIRECTORY_KEY] = str(Path(self.external_data_directory).absolute())
        if self.cache_directory:
            options.cache_directory = os.path.abspath(self.cache_directory)
        options.intra_op_num_threads = int(self.intra_op_num_threads)
        options.free_dimensions = {name: int(size) for name, size in self.free_dimensions.items()}
        if isinstance(self.pass_set, str | os.PathLike) and (path := Path(self.pass_set)).suffix.lower() == ".toml":
            options.pass_set = self.pass_set if path.is_absolute() else str(path.absolute())
        return options

    def resolve_settings(self) -> SessionOptions:
        """A snapshot, with the optimization level turned into a pass set."""
        options = self.create_snapshot()
        options.intra_op_num_threads = self.requested_thread_count
        if self.graph_optimization_level == GraphOptimizationLevel.ORT_DISABLE_ALL and self.pass_set == "default":
            options.pass_set = "none"
        return options


def _add_array(arrays: NamedArrays, name: str, value: Any) -> None:
    if name in arrays:
        raise OptionError(f"a value for the initializer {name!r} has already been added")
    array = value.numpy() if hasattr(value, "numpy") else value
    if not isinstance(array, np.ndarray):
        raise OptionError(f"the initializer {name!r} is a {type(value).__name__}, expected an OrtValue or an array")
    arrays[name] = array


def _freeze_array(array: npt.NDArray[Any]) -> npt.NDArray[Any]:
    """The array if nobody can write to its memory, and otherwise a read-only copy."""
    owner: object = array
    while isinstance(owner, np.ndarray) and not owner.flags.writeable:
        if owner.base is None or isinstance(owner.base, bytes):
            return array
        owner = owner.base
    frozen = array.copy()
    frozen.flags.writeable = False
    return frozen


def _is_count(number: object, maximum: int) -> bool:
    return isinstance(number, Integral) and 0 <= int(number) <= maximum


@dataclass(slots=True)
class RunOptions(_Ignored):
    stop: bytearray = field(default_factory=lambda: bytearray(1), init=False, repr=False)  # native code polls it
    terminate: bool = False  # ends the runs that were given these options, and refuses new ones
    only_execute_path_to_fetches: bool = field(default=False, repr=False)

    add_run_config_entry = _Ignored._add_entry
    get_run_config_entry = _Ignored._get_entry

    def __setattr__(self, name: str, value: object) -> None:
        object.__setattr__(self, name, value)
        if name == "terminate":
            self.stop[0] = bool(value)

    def __copy__(self) -> RunOptions:
        return dataclasses.replace(self)  # with a flag of its own
