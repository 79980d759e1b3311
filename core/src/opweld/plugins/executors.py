"""The executor: the installed package that runs a schedule."""

from collections.abc import Buffer, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from opweld.errors import OpweldError
from opweld.plugins import installation

if TYPE_CHECKING:
    from opweld.plugins.kernels import Schedule

EXECUTORS_GROUP = "opweld.executors"


class Program(Protocol):
    def run(self, inputs: Sequence[Any]) -> list[Any]: ...

    def export_state(self) -> Any:
        """Plain data and arrays for `restore_program`. Raises UncacheableError if a step cannot be cached."""


class Executor(Protocol):
    def __call__(self, schedule: Schedule, threads: int, *, is_exportable: bool = False) -> Program:
        """Build the kernels, and set each step's `variant`. `export_state` requires `is_exportable`."""

    def restore_program(self, state: Any, threads: int) -> Program:
        """The program whose `export_state` returned `state`. It retains the read-only arrays of weights."""

    def describe_host(self) -> Any:
        """What programs depend on in the CPU and in the environment, as data with a stable `repr`."""

    def update_resource_limits(self) -> None:
        """Read the process's limits on cores and memory, which may have changed since the last session started."""

    def create_session_executor(self) -> Executor:
        """An executor whose programs share equal constants and packed weights."""

    def compute_checksum(self, data: Buffer, threads: int = 1) -> str:
        """A fast, non-cryptographic checksum of a contiguous buffer."""

    def guard_mapping(self, mapping: Buffer) -> None:
        """Make reads beyond the end of a truncated file return zeros instead of raising SIGBUS."""


def find_executor() -> Executor | None:
    targets = installation.list_targets(EXECUTORS_GROUP)
    try:
        return installation.load_target(targets[0]) if targets else None
    except ImportError as error:
        raise OpweldError(f"opweld-native failed to load: {error}") from error
