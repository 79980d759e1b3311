"""How many cores and how much memory this process may use."""

import functools
import os
from collections.abc import Collection, Iterator
from pathlib import Path

from opweld.options import SessionOptions
from opweld.session.topology import NumaNode, list_numa_nodes, read_system_file

SYSTEM_ROOT = Path("/")

_bound_cpus: set[int] = set()


def set_bound_cpus(cpus: Collection[int]) -> None:
    """Under OMP_PROC_BIND the main thread is bound to one place, so its affinity mask hides the other `cpus`."""
    _bound_cpus.update(cpus)


def resolve_thread_count(options: SessionOptions) -> int:
    return options.requested_thread_count or count_default_threads()


def list_available_nodes(root: Path = SYSTEM_ROOT) -> tuple[NumaNode, ...]:
    return list_numa_nodes(_bound_cpus or os.sched_getaffinity(0), root)


def count_available_cores(root: Path = SYSTEM_ROOT) -> int:
    """The physical cores in the affinity mask, or fewer where a cgroup's quota would throttle that many threads."""
    quotas = _read_cgroup_limits(root, "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"], ["cpu.max"])
    core_count = sum(node.core_count for node in list_available_nodes(root))
    return max(1, min([core_count, *(quota // period for quota, period in quotas)]))


def count_default_threads(root: Path = SYSTEM_ROOT) -> int:
    """One request stays on one NUMA node, because its threads exchange data at every step."""
    return min(count_available_cores(root), max(node.core_count for node in list_available_nodes(root)))


def get_memory_limit(root: Path = SYSTEM_ROOT) -> int:
    """The physical memory in bytes, or a cgroup's limit if that is lower."""
    limits = _read_cgroup_limits(root, "memory", ["memory.limit_in_bytes"], ["memory.max"])
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE"), *(limit for (limit,) in limits)])


def _read_cgroup_limits(root: Path, controller: str, v1_files: list[str], v2_files: list[str]) -> Iterator[list[int]]:
    """Yields the numbers in those files, for this process's cgroup and each ancestor that sets a limit."""
    for directory, is_v1 in _list_cgroup_directories(root, controller, read_system_file(root / "proc/self/cgroup")):
        contents = [read_system_file(f"{directory}/{name}") for name in (v1_files if is_v1 else v2_files)]
        fields = " ".join(contents).split()
        if fields and all(map(str.isdigit, fields)):  # "max" and -1 mean unlimited
            yield list(map(int, fields))


@functools.lru_cache(maxsize=8)
def _list_cgroup_directories(root: Path, controller: str, membership: str) -> list[tuple[Path, bool]]:
    """The directories that /proc/self/cgroup names and their ancestors, each with whether it is of version 1."""
    directories = []
    for line in membership.splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        # Version 2 names no controllers. A container may see only its own group, mounted at the top.
        mount, group_path = root / "sys/fs/cgroup" / (controller if controllers else ""), Path(group.lstrip("/"))
        directories += [(mount / directory, bool(controllers)) for directory in (group_path, *group_path.parents)]
    return directories
