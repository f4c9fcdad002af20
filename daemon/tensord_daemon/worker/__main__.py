"""The process that the supervisor starts, with its link as standard input.

It is a throwaway process that tries devices and models, until a Serve command makes it a worker.
"""

import contextlib
import logging
import os
import socket
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from tensord_daemon import worker_protocol
from tensord_daemon.child_setup import join_supervisor
from tensord_daemon.worker_protocol import Response
from tensord_shm.errors import Error, as_error
from tensord_shm.memory import Descriptor
from tensord_shm.protocol import framing
from tensord_shm.protocol.control import Done, Failure

if TYPE_CHECKING:
    from tensord_daemon.worker.service import WorkerService

log = logging.getLogger("tensord_daemon.worker")


class _SupervisorLink:
    def __init__(self, sock: socket.socket) -> None:
        self._socket = sock
        self._sending = threading.Lock()
        self._reader = framing.EnvelopeReader(framing.MAX_REPLY_BYTES)
        self._service: WorkerService | None = None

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
            from tensord_daemon.worker.service import WorkerService

            self._service = WorkerService(command, descriptors[0])
            return Done(), ()
        assert self._service is not None
        result = self._service.obey(command, descriptors)
        return (lambda: (result(), ())) if callable(result) else (result, ())

    def _run_trial(self, command: worker_protocol.TrialCommand, descriptors: list[Descriptor]) -> Response:
        """In the worker of an accelerator, the trial has the hardware to itself."""
        from tensord_daemon.worker.trials.commands import run_trial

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


def main() -> None:
    link = _SupervisorLink(join_supervisor())
    with contextlib.suppress(ConnectionError):
        while True:
            link.obey_next()
    os._exit(0)


if __name__ == "__main__":
    main()
