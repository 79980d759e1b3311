"""Default thread counts on the sysfs layouts of common machines."""

import os

import pytest

from opweld.session.resources import count_available_cores, count_default_threads
from opweld.session.topology import list_numa_nodes, parse_cpu_list

# Each is the content of every core's thread_siblings_list, and of every node's cpulist.
LAYOUTS = {
    "cloud-8-vcpu": ([f"{core},{core + 4}" for core in range(4)], ["0-7"]),
    "adjacent-siblings": ([f"{cpu}-{cpu + 1}" for cpu in range(0, 16, 2)], ["0-15"]),
    "two-sockets": ([f"{core},{core + 48}" for core in range(48)], ["0-23,48-71", "24-47,72-95"]),
    "interleaved-nodes": ([str(core) for core in range(8)], ["0,2,4,6", "1,3,5,7"]),
    "hybrid-8p-16e": ([*(f"{cpu}-{cpu + 1}" for cpu in range(0, 16, 2)), *map(str, range(16, 32))], ["0-31"]),
    "no-smt": ([str(core) for core in range(64)], ["0-63"]),
    "memory-only-node": (["0,2", "1,3"], ["0-3", ""]),
    "no-numa-support": (["0,2", "1,3"], []),
    "no-sysfs": ([], []),
}


def write_layout(root, name, cpu_quota=None):
    siblings, nodes = LAYOUTS[name]
    files = {f"sys/devices/system/node/node{index}/cpulist": text for index, text in enumerate(nodes)}
    for text in siblings:
        files |= {
            f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list": text for cpu in parse_cpu_list(text)
        }
    if cpu_quota:
        files |= {"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": f"{cpu_quota}00000 100000"}
    for path, text in files.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(f"{text}\n")


@pytest.mark.parametrize(
    ("layout", "affinity", "cpu_quota", "core_count", "thread_count"),
    [
        ("cloud-8-vcpu", "0-7", None, 4, 4),
        ("cloud-8-vcpu", "0-3", None, 4, 4),
        ("cloud-8-vcpu", "0,4", None, 1, 1),
        ("cloud-8-vcpu", "0-7", 6, 4, 4),
        ("adjacent-siblings", "0-15", None, 8, 8),
        ("adjacent-siblings", "0-4", None, 3, 3),
        ("two-sockets", "0-95", None, 48, 24),
        ("two-sockets", "0-95", 30, 30, 24),
        ("two-sockets", "0-95", 10, 10, 10),
        ("two-sockets", "20-33", None, 14, 10),
        ("interleaved-nodes", "0-7", None, 8, 4),
        ("hybrid-8p-16e", "0-31", None, 24, 24),
        ("no-smt", "0-63", None, 64, 64),
        ("memory-only-node", "0-3", None, 2, 2),
        ("no-numa-support", "0-3", None, 2, 2),
        ("no-sysfs", "0-5", None, 6, 6),
    ],
)
def test_default_thread_count(tmp_path, monkeypatch, layout, affinity, cpu_quota, core_count, thread_count):
    write_layout(tmp_path, layout, cpu_quota)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: parse_cpu_list(affinity))
    assert count_available_cores(tmp_path) == core_count
    assert count_default_threads(tmp_path) == thread_count


def test_nodes_hold_only_the_allowed_cpus(tmp_path):
    write_layout(tmp_path, "two-sockets")
    nodes = list_numa_nodes({22, 23, 24, 71}, tmp_path)
    assert [(node.cpus, node.core_count) for node in nodes] == [((22, 23, 71), 2), ((24,), 1)]
