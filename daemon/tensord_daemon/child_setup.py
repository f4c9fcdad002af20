"""The first steps of every process that the supervisor starts."""

import contextlib
import ctypes
import faulthandler
import logging
import os
import signal
import socket
import sys
import threading
from pathlib import Path

from tensord_daemon import logs, worker_protocol

log = logging.getLogger(__name__)

_PR_SET_PDEATHSIG = 1


def join_supervisor() -> socket.socket:
    """Follow the command line, and return the link, which came as standard input."""
    supervisor, oom_score_adj, log_level, *inherited = sys.argv[1:]
    # The kernel delivers this even when a runtime hangs with the GIL held.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != int(supervisor):
        sys.exit()
    for fd in inherited:  # Held until this process ends, and not by any that a runtime starts.
        os.set_inheritable(int(fd), False)
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text(oom_score_adj)
    logs.configure(log_level)
    faulthandler.enable(all_threads=False)
    threading.excepthook = _abort

    link = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    return link


def _abort(failure: threading.ExceptHookArgs) -> None:
    """A process that has lost a thread would leave work undone, so it ends and the supervisor starts another."""
    log.critical("a thread failed", exc_info=failure.exc_value)
    os._exit(worker_protocol.BUG_EXIT_CODE)
