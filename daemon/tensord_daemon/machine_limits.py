"""The share of the machine that this daemon may use."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

_CGROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_CPUS = Path("/sys/devices/system/cpu")
_FAST_SHARE = 0.75
"""Of the greatest capacity. Big cores differ by a tenth or so, and little ones have about half of it."""


def thread_budget(cgroups: Path = _CGROUPS, membership: Path = _MEMBERSHIP) -> int:
    """The cores in the affinity mask, or fewer under a CPU quota such as Docker's --cpus."""
    limits = (
        *_limits(cgroups, membership, "", "cpu.max"),
        *_limits(cgroups, membership, "cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us"),
    )
    quotas = (math.ceil(quota / period) for quota, period in limits if quota > 0)
    return min([len(os.sched_getaffinity(0)), *quotas])


def usable_memory(cgroups: Path = _CGROUPS, membership: Path = _MEMBERSHIP) -> int:
    """The machine's RAM, or less under a limit such as systemd's MemoryMax or Docker's --memory."""
    limits = (
        *_limits(cgroups, membership, "", "memory.max"),
        *_limits(cgroups, membership, "memory", "memory.limit_in_bytes"),
    )
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE"), *(nbytes for (nbytes,) in limits)])


def fast_and_slow_cores(allowed: set[int], cpus: Path | None = None) -> tuple[set[int], set[int]]:
    """By the kernel's own rating. No core is slow where all are alike, or where it rates none."""
    try:
        capacities = {
            core: int(((cpus or _CPUS) / f"cpu{core}/cpu_capacity").read_text()) for core in allowed
        }
    except OSError:
        return allowed, set()
    fast = {core for core in allowed if capacities[core] >= _FAST_SHARE * max(capacities.values())}
    return fast, allowed - fast


def _limits(cgroups: Path, membership: Path, controller: str, *names: str) -> Iterator[list[int]]:
    """The numbers in these files, for our cgroup and each above it that sets a limit.

    In cgroup v1, which older vendors' kernels use, each controller has a tree of its own. The one tree of v2 is
    listed with no controller's name.
    """
    with contextlib.suppress(OSError):
        for line in membership.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controller in controllers.split(","):
                own = Path(path.lstrip("/"))
                for group in (own, *own.parents):
                    with contextlib.suppress(OSError, ValueError):  # No such controller, or "max".
                        files = (cgroups / controller / group / name for name in names)
                        yield [int(word) for file in files for word in file.read_text().split()]
