"""The cores and memory that this process may use, and each rank's share of them."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from mtnlg.layout import share


class Machine(NamedTuple):
    nodes: list[list[int]]  # One logical CPU of each usable core, by NUMA node.
    quota: int | None  # The cgroup's limit, in whole cores.
    memory: int  # Bytes available.


class Site(NamedTuple):
    """This host's place among the hosts."""

    host: int = 0
    hosts: int = 1
    run: str = ""  # A random name, which the hosts of one start share.
    interface: str = "lo"


class Placement(NamedTuple):
    threads: int
    cores: tuple[int, ...]  # The rank's own, a thread to each; empty where it has to share.
    affinity: tuple[int, ...]  # Where its process may run; empty for anywhere.


def inspect_machine(root: Path = Path("/"), allowed: set[int] | None = None) -> Machine:
    nodes: dict[str, dict[str, int]] = {}
    for cpu in sorted(allowed or _allowed_cpus()):
        folder = root / f"sys/devices/system/cpu/cpu{cpu}"
        node = next((path.name for path in folder.glob("node[0-9]*")), "")
        # Two threads on one core share its arithmetic units, and only get in each other's way.
        nodes.setdefault(node, {}).setdefault(_read(folder / "topology/thread_siblings_list") or str(cpu), cpu)
    return Machine([list(cores.values()) for cores in nodes.values()], _cpu_quota(root), _available_memory(root))


def place_ranks(machine: Machine, ranks: int, threads: int | None) -> list[Placement]:
    cores = [core for node in machine.nodes for core in node]
    if threads is None:
        # The slowest rank sets the pace, so a core that only some ranks get is no use.
        threads = min(len(cores), machine.quota or len(cores)) // ranks * ranks
    threads = max(threads, ranks)
    placements = []
    for rank in range(ranks):
        count = len(share(threads, ranks, rank))
        nearby = tuple(cores[place] for place in share(len(cores), ranks, rank))
        node = next((tuple(node) for node in machine.nodes if nearby and set(nearby) <= set(node)), ())
        if len(cores) - ranks < threads <= len(cores):
            placements.append(Placement(count, nearby[:count], nearby if ranks > 1 else ()))
        else:
            # With cores to spare, other programs may be using any of them: leave the choice to the kernel.
            on_node = len(machine.nodes) > 1 and threads <= len(cores)
            placements.append(Placement(count, (), node if on_node else ()))
    return placements


def _allowed_cpus() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup folders and their ancestors, in version 2 and version 1."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            inner = Path(path.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / folder for folder in (inner, *inner.parents))


def _cpu_quota(root: Path) -> int | None:
    limits = []
    for folder in _cgroups(root, "cpu"):
        pair = _read(folder / "cpu.max").split() or [_read(folder / f"cpu.cfs_{x}_us") for x in ("quota", "period")]
        if all(number.isdecimal() for number in pair):
            limits.append(max(1, int(pair[0]) // int(pair[1])))
    return min(limits, default=None)


def _available_memory(root: Path) -> int:
    lines = _read(root / "proc/meminfo").splitlines()
    limits = [int(line.split()[1]) * 1024 for line in lines if line.startswith("MemAvailable:")]
    for folder in _cgroups(root, "memory"):
        limit = _read(folder / "memory.max") or _read(folder / "memory.limit_in_bytes")
        if limit.isdecimal():
            # File pages are not counted as used, since the kernel can take them back.
            used = re.search(r"^(?:anon|total_rss) (\d+)", _read(folder / "memory.stat"), re.MULTILINE)
            limits.append(max(int(limit) - (int(used[1]) if used else 0), 1))
    return min(limits, default=0) or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
