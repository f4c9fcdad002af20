<<<<<<< Updated upstream
"""How many threads this daemon can keep busy."""
=======
"""The share of the machine that this daemon may use."""
>>>>>>> Stashed changes

import contextlib
import math
import os
<<<<<<< Updated upstream
from pathlib import Path


def thread_budget(
    cgroups: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")
) -> int:
    """The cores in the affinity mask, or fewer under a CPU quota such as Docker's --cpus."""
    budget = len(os.sched_getaffinity(0))
=======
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
>>>>>>> Stashed changes
    with contextlib.suppress(OSError):
        own = Path(membership.read_text().rpartition("0::/")[2].strip())
        for group in (own, *own.parents):
            with contextlib.suppress(OSError, ValueError):  # No such controller, or "max".
<<<<<<< Updated upstream
                quota, period = map(int, (cgroups / group / "cpu.max").read_text().split())
                budget = min(budget, math.ceil(quota / period))
    return budget
=======
                yield [int(word) for word in (cgroups / group / name).read_text().split()]
>>>>>>> Stashed changes
