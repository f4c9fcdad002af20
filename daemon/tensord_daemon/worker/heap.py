"""The C library's heap, from which every runtime takes its working memory. Only glibc's can be steered."""

import ctypes

_libc = ctypes.CDLL(None)
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


def keep_freed_memory() -> None:
    """Let a run reuse what the last one freed, without having the kernel clear those pages again."""
    if hasattr(_libc, "malloc_trim"):
        _libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # The most that it takes.
        _libc.mallopt(_M_TRIM_THRESHOLD, 128 << 20)
        _libc.mallopt(_M_ARENA_MAX, 1)  # Only the first arena can be trimmed to its end.


def give_back_freed_memory() -> None:
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)
