"""What /proc says about a child. A child that has gone reads as running, with zero of everything."""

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


def _status(pid: int, thread: int) -> dict[str, str]:
    """The first word of each field."""
    try:
        lines = Path(f"/proc/{pid}/task/{thread}/status").read_text(errors="replace").splitlines()
    except OSError:
        return {}
    return {words[0].rstrip(":"): words[1] for words in map(str.split, lines) if len(words) > 1}
