"""The runtime itself reads and writes the client's memory. No flag of ours is taken as evidence."""

import json
import socket
import tempfile
from pathlib import Path

import numpy as np
import pytest

from tests.support.drivers import open_driver
from tests.support.subjects import DEPTH, SUBJECTS, UNITS, dense, sample

MARK = 0x5A
BATCH = 3


def place(pid, address):
    """The inode, offset and name of the file that a process has mapped at an address."""
    for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
        span, _, offset, _, inode, *name = line.split()
        start, end = (int(edge, 16) for edge in span.split("-"))
        if start <= address < end:
            return int(inode), int(offset, 16) + address - start, " ".join(name)
    return None


@pytest.fixture
def spy():
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, socket.socket(socket.AF_UNIX) as listener:
        listener.settimeout(60)
        yield listener, f"{folder}/spy"


@pytest.mark.parametrize("device", ["native", "litert", "onnxruntime"])
def test_the_runtime_works_on_the_clients_memory_also_when_buffers_alternate(device, spy, start_daemon):
    open_driver(device)
    subject = next(subject for subject in SUBJECTS if subject.device == device)
    listener, path = spy
    site = str(Path(__file__).with_name("spy_site"))
    daemon = start_daemon(env={"PYTHONPATH": site, "SPY_SOCKET": path, "SPY_ON": device})
    runtime = daemon.connect()
    executor = runtime.compile(subject.model, device=device).create_executor()
    size = BATCH * np.dtype(subject.dtype).itemsize
    pairs = [(runtime.allocate_memory(size * DEPTH), runtime.allocate_memory(size * UNITS)) for _ in range(2)]
    worker = daemon.worker().pid
    listener.bind(path)
    listener.listen()

    for turn in range(6):
        source, target = pairs[turn % 2]
        executor.set_input_with_memory(0, source, shape=(BATCH, DEPTH))
        executor.set_output_with_memory(0, target)
        source.array[:] = 0
        target.array[:] = MARK
        pending = executor.submit()
        with listener.accept()[0] as stopped, stopped.makefile() as lines:
            # The runtime is about to be called, and has the addresses of the client's two memfds.
            handed = {place(worker, address) for address in json.loads(lines.readline())}
            for memory in (source, target):
                ours = place("self", memory.array.ctypes.data)
                assert ours[2].startswith("/memfd:") and ours in handed
            # A copy of the input made before now would be of zeros.
            x = sample(turn, subject.dtype, BATCH)
            source.array[:] = x.view(np.uint8).ravel()
            stopped.sendall(b".")

            # The runtime has returned, none of our code has run since, and the result is here.
            lines.readline()
            assert target.array.tobytes() == dense(x).tobytes()
            # A copy of the output made after now would overwrite this.
            target.array[:] = MARK
            stopped.sendall(b".")
        pending.result()
        assert (target.array == MARK).all()
