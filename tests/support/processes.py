"""Stopping other processes, and looking at them while they change.

A signal is only a request: each thread obeys when it next runs.
"""

import contextlib
import os
import signal
from pathlib import Path

import psutil

from tests.support.waiting import wait_until


def freeze(pid):
    """Returns once every thread has stopped. Until then one of them may still answer, or reap a child."""
    process = psutil.Process(pid)
    process.send_signal(signal.SIGSTOP)

    def is_frozen():
        with contextlib.suppress(psutil.NoSuchProcess):  # A thread ended meanwhile.
            return {psutil.Process(each.id).status() for each in process.threads()} == {psutil.STATUS_STOPPED}
        return False

    wait_until(is_frozen)


def cores_of_threads(process):
    """The cores that each of its threads may use, without the threads that end meanwhile."""
    masks = []
    for thread in process.threads():
        with contextlib.suppress(ProcessLookupError):
            masks.append(os.sched_getaffinity(thread.id))
    return masks


def open_files(pid):
    """The name and the `stat` of what each of its descriptors leads to, without those that it closes meanwhile."""
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            yield os.fspath(link.readlink()), link.stat()


def has_ended(process):
    """Whether all its threads have ended, and so its descriptors are closed. It need not have been reaped."""
    try:
        return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1
    except psutil.NoSuchProcess:
        return True
