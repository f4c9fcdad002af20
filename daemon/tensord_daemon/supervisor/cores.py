"""How many threads this daemon can keep busy."""

import contextlib
import math
import os
from pathlib import Path


def thread_budget(
    cgroups: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")
) -> int:
    """The cores in the affinity mask, or fewer under a CPU quota such as Docker's --cpus."""
    budget = len(os.sched_getaffinity(0))
    with contextlib.suppress(OSError):
        own = Path(membership.read_text().rpartition("0::/")[2].strip())
        for group in (own, *own.parents):
            with contextlib.suppress(OSError, ValueError):  # No such controller, or "max".
                quota, period = map(int, (cgroups / group / "cpu.max").read_text().split())
                budget = min(budget, math.ceil(quota / period))
    return budget
