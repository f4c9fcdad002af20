"""Other ways to get an answer from another process. Each is a context manager that gives a function to time."""

import contextlib
import multiprocessing
import os
import tempfile
from multiprocessing import shared_memory

import zmq

_FORK = multiprocessing.get_context("fork")
_SPAWN = multiprocessing.get_context("spawn")
RECORD = bytes(88)
"""As long as the run record of a model with one input and one output."""


@contextlib.contextmanager
def _process(context, target, *arguments):
    process = context.Process(target=target, args=arguments, daemon=True)
    process.start()
    try:
        yield
    finally:
        process.kill()
        process.join()


def _zmq_server(endpoint):
    router = zmq.Context().socket(zmq.ROUTER)
    router.bind(endpoint)
    while True:
        router.send_multipart(router.recv_multipart())


@contextlib.contextmanager
def pyzmq_echo(*, polling=False):
    with (
        tempfile.TemporaryDirectory() as folder,
        _process(_SPAWN, _zmq_server, f"ipc://{folder}/echo"),
        zmq.Context() as context,
        context.socket(zmq.DEALER) as dealer,
    ):
        dealer.connect(f"ipc://{folder}/echo")

        def call():
            dealer.send(RECORD)
            dealer.recv()

        def call_and_poll():
            dealer.send(RECORD)
            while not dealer.get(events) & readable:
                os.sched_yield()
            dealer.recv()

        events, readable = int(zmq.EVENTS), int(zmq.POLLIN)
        yield call_and_poll if polling else call


def _eventfd_server(ask, answer):
    while True:
        os.eventfd_read(ask)
        os.eventfd_write(answer, 1)


@contextlib.contextmanager
def eventfd_echo():
    ask, answer = os.eventfd(0), os.eventfd(0)

    def call():
        os.eventfd_write(ask, 1)
        os.eventfd_read(answer)

    with _process(_FORK, _eventfd_server, ask, answer):
        yield call


def _detector(requests, done, name):
    memory = shared_memory.SharedMemory(name)
    while True:
        requests.get()
        memory.buf[1] = memory.buf[0]
        done.set()


@contextlib.contextmanager
def multiprocessing_echo():
    """A queue to ask, an event to answer, and the data in shared memory, as Frigate has it."""
    requests, done = _SPAWN.Queue(), _SPAWN.Event()
    memory = shared_memory.SharedMemory(create=True, size=64)

    def call():
        done.clear()
        requests.put("camera")
        done.wait(5)

    with _process(_SPAWN, _detector, requests, done, memory.name):
        yield call
    memory.close()
    memory.unlink()
