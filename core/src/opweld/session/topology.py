"""The physical cores and NUMA nodes that this process may use, from sysfs."""

import functools
import os
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple


class NumaNode(NamedTuple):
    cpus: tuple[int, ...]  # logical
    core_count: int  # physical


def read_system_file(path: Path | str) -> str:
    """Returns an empty string for a file that this kernel or container does not expose."""
    try:
        with open(path, "rb", buffering=0) as file:
            return os.fsdecode(file.read())
    except OSError:
        return ""


def parse_cpu_list(text: str) -> set[int]:
    """`text` is in the kernel's list format, such as "0-3,8"."""
    ranges = [item.split("-") for item in text.strip().split(",") if item]
    return {cpu for bounds in ranges for cpu in range(int(bounds[0]), int(bounds[-1]) + 1)}


@functools.lru_cache(maxsize=8)
def _read_numa_nodes(cpus: frozenset[int], root: Path) -> tuple[NumaNode, ...]:
    system = root / "sys/devices/system"

    def get_core_id(cpu: int) -> int:
        siblings = parse_cpu_list(read_system_file(system / f"cpu/cpu{cpu}/topology/thread_siblings_list"))
        return min(siblings, default=cpu)

    groups = [cpus & parse_cpu_list(read_system_file(path)) for path in sorted(system.glob("node/node*/cpulist"))]
    groups.append(cpus.difference(*groups))
    return tuple(NumaNode(tuple(sorted(group)), len({*map(get_core_id, group)})) for group in groups if group)


def list_numa_nodes(cpus: Collection[int], root: Path = Path("/")) -> tuple[NumaNode, ...]:
    """Groups the logical `cpus` by NUMA node. Without information from sysfs, each is a core of one node."""
    return _read_numa_nodes(frozenset(cpus), root)
