"""The share of the machine that this daemon may use."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

_CGROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def thread_budget(cgroups: Path = _CGROUPS, membership: Path = _MEMBERSHIP) -> int:
    """The cores in the affinity mask, or fewer under a CPU quota such as Docker's --cpus."""
    quotas = (math.ceil(quota / period) for quota, period in _limits(cgroups, membership, "cpu.max"))
    return min([len(os.sched_getaffinity(0)), *quotas])


def usable_memory(cgroups: Path = _CGROUPS, membership: Path = _MEMBERSHIP) -> int:
    """The machine's RAM, or less under a limit such as systemd's MemoryMax or Docker's --memory."""
    limits = (nbytes for (nbytes,) in _limits(cgroups, membership, "memory.max"))
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE"), *limits])


def _limits(cgroups: Path, membership: Path, name: str) -> Iterator[list[int]]:
    """The numbers in this file, for our cgroup and each above it that sets a limit."""
    with contextlib.suppress(OSError):
        own = Path(membership.read_text().rpartition("0::/")[2].strip())
        for group in (own, *own.parents):
            with contextlib.suppress(OSError, ValueError):  # No such controller, or "max".
                yield [int(word) for word in (cgroups / group / name).read_text().split()]
