"""The process that the supervisor starts, with its link as standard input.

It is a throwaway process that tries devices and models, until a Serve command makes it a worker.
"""

import contextlib
import ctypes
import faulthandler
import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from tensord_daemon import logs, worker_protocol
from tensord_daemon.worker.trials.commands import Response, run_trial
from tensord_shm.errors import Error, as_error
from tensord_shm.memory import Descriptor
from tensord_shm.protocol import framing
from tensord_shm.protocol.control import Done, Failure

if TYPE_CHECKING:
    from tensord_daemon.worker.service import Service

log = logging.getLogger("tensord_daemon.worker")

_PR_SET_PDEATHSIG = 1


class _Link:
    def __init__(self, sock: socket.socket) -> None:
        self._socket = sock
        self._sending = threading.Lock()
        self._reader = framing.Reader(framing.MAX_REPLY_BYTES)
        self._service: Service | None = None

    def obey_next(self) -> None:
        while (envelope := self._reader.pop()) is None:
            self._reader.receive(self._socket)
        self._answer(
            envelope.id, lambda: self._obey(envelope.open(worker_protocol.COMMANDS), envelope.descriptors)
        )

    def _obey(
        self, command: worker_protocol.Command, descriptors: list[Descriptor]
    ) -> Response | Callable[[], Response]:
        if isinstance(command, worker_protocol.TrialCommand):
            return lambda: self._run_trial(command, descriptors)
        if isinstance(command, worker_protocol.Serve):
            from tensord_daemon.worker.service import Service

            self._service = Service(command, descriptors[0])
            return Done(), ()
        assert self._service is not None
        result = self._service.obey(command, descriptors)
        return (lambda: (result(), ())) if callable(result) else (result, ())

    def _run_trial(self, command: worker_protocol.TrialCommand, descriptors: list[Descriptor]) -> Response:
        """In the worker of an accelerator, the trial has the hardware to itself."""
        with self._service.hardware_lock if self._service else contextlib.nullcontext():
            return run_trial(command, descriptors)

    def _answer(self, command_id: int, work: Callable[[], Response | Callable[[], Response]]) -> None:
        """If `work` returns a function, that is the slow rest of it, and gets a thread of its own."""
        if self._service:
            self._service.running_table.enter_command()
        try:
            result = work()
        except Exception as fault:
            failure = Failure.of(as_error(fault))
            if failure.code == Error.code:
                log.exception("a command failed")
            result = failure, ()
        if callable(result):
            threading.Thread(target=self._answer, args=(command_id, result), daemon=True).start()
        else:
            with self._sending, contextlib.suppress(ConnectionError):
                framing.send(self._socket, command_id, *result)


def _abort(failure: threading.ExceptHookArgs) -> None:
    """A worker that has lost a thread would leave runs unanswered, so it ends and the supervisor starts another."""
    log.critical("a thread of the worker failed", exc_info=failure.exc_value)
    os._exit(worker_protocol.BUG_EXIT_CODE)


def main() -> None:
    supervisor, oom_score_adj, log_level, *inherited = sys.argv[1:]
    # The kernel delivers this even when a runtime hangs with the GIL held.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != int(supervisor):
        return
    for fd in inherited:  # Held until this process ends, and not by any that a runtime starts.
        os.set_inheritable(int(fd), False)
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text(oom_score_adj)
    logs.configure(log_level)
    faulthandler.enable(all_threads=False)
    threading.excepthook = _abort

    link = _Link(socket.socket(fileno=os.dup(0)))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    with contextlib.suppress(ConnectionError):
        while True:
            link.obey_next()
    os._exit(0)


if __name__ == "__main__":
    main()
