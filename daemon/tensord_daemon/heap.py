"""The C library's heap, from which runtimes take their working memory and sockets their messages.

Only glibc's can be steered. With another, these functions do nothing.
"""

import ctypes

_libc = ctypes.CDLL(None)
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


def keep_freed_memory(nbytes: int) -> None:
    """Let a request reuse this much of what the last one freed on any thread: new pages are slow."""
    if hasattr(_libc, "malloc_trim"):
        _libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # The most that it takes.
        _libc.mallopt(_M_TRIM_THRESHOLD, nbytes)
        _libc.mallopt(_M_ARENA_MAX, 1)  # Only the first arena can be trimmed to its end.


def keep_no_large_blocks() -> None:
    """For a process that seldom reads a model. By default glibc keeps blocks as large as any that it has freed."""
    if hasattr(_libc, "malloc_trim"):
        _libc.mallopt(_M_MMAP_THRESHOLD, 1 << 20)


def give_back_freed_memory() -> None:
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)
