"""A child as /proc shows it. One that has gone reads as running, with zero of everything."""

import contextlib
import os
from pathlib import Path


def is_stopped(pid: int) -> bool:
    """By SIGSTOP or by a debugger."""
    return _status(pid, pid).get("State") in ("T", "t")


def memory_bytes(pid: int) -> int:
    """What it holds in RAM or swap, without the pages of its libraries, which the kernel can drop."""
    status = _status(pid, pid)
    return 1024 * sum(int(status.get(name, 0)) for name in ("RssAnon", "RssShmem", "VmSwap"))


def times_slept(pid: int, thread: int) -> int:
    return int(_status(pid, thread).get("voluntary_ctxt_switches", 0))


def set_niceness(pid: int, niceness: int) -> None:
    """Each thread has a niceness, and so has the session, where the kernel shares the CPU among sessions first."""
    with contextlib.suppress(OSError):
        for thread in Path(f"/proc/{pid}/task").iterdir():
            os.setpriority(os.PRIO_PROCESS, int(thread.name), niceness)
    with contextlib.suppress(OSError):
        Path(f"/proc/{pid}/autogroup").write_text(str(niceness))


def _status(pid: int, thread: int) -> dict[str, str]:
    """The first word of each field."""
    try:
        lines = Path(f"/proc/{pid}/task/{thread}/status").read_text(errors="replace").splitlines()
    except OSError:
        return {}
    return {words[0].rstrip(":"): words[1] for words in map(str.split, lines) if len(words) > 1}
