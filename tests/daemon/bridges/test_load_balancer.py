"""Two boards behind HAProxy, configured as docs/bridges.md says."""

import contextlib
import re
import signal
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support import fake
from tests.support.bridges import serving
from tests.support.needs import ROOT, program
from tests.support.waiting import wait_until

pytest.importorskip("uvicorn")
triton = pytest.importorskip("tritonclient.http")

pytestmark = pytest.mark.system

TOKEN = "0123456789abcdef"
SHAPE = (1, 300, 300, 3)
"""A real frame's size: HAProxy repeats only a request that fits its buffer."""


def start_haproxy(stack, folder, bridges):
    """Only the addresses differ from the page's."""
    (config,) = re.findall(r"```haproxy\n(.*?)```", (ROOT / "docs/bridges.md").read_text(), re.DOTALL)
    listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
    addresses = iter(bridge.address for bridge in bridges)
    config, binds = re.subn(r"(?m)^( *bind) \S+", rf"\1 fd@{listener.fileno()}", config)
    config, servers = re.subn(
        r"(?m)^( *server \S+) \S+", lambda match: f"{match[1]} {next(addresses)}", config
    )
    assert (binds, servers) == (1, len(bridges))
    (folder / "haproxy.cfg").write_text(config)
    command = [program("haproxy"), "-db", "-f", folder / "haproxy.cfg"]
    stack.callback(stack.enter_context(subprocess.Popen(command, pass_fds=[listener.fileno()])).kill)
    return "{}:{}".format(*listener.getsockname())


@pytest.mark.parametrize("victim", ["daemon", "bridge"])
def test_two_boards_share_the_load_and_killing_one_loses_no_request(
    start_daemon, start_bridge, stack, tmp_path, victim
):
    program("haproxy")
    (tmp_path / "token").write_text(TOKEN)
    (tmp_path / "echo").write_bytes(fake.model(shape=SHAPE, dtype="uint8", commands=False, delay_ms=20))
    daemons = [start_daemon(serving(echo=tmp_path / "echo")) for _ in range(2)]
    bridges = [start_bridge(daemon, "kserve", "--token-file", tmp_path / "token") for daemon in daemons]
    for daemon in daemons:
        wait_until(lambda daemon=daemon: daemon.status().models[0].state == "ready")
    address = start_haproxy(stack, tmp_path, bridges)
    done = threading.Event()
    answered = [0] * 6

    def camera(number):
        random = np.random.default_rng(number)
        with triton.InferenceServerClient(address) as client:
            while not done.is_set():
                frame = random.integers(0, 256, SHAPE, np.uint8)
                inputs = [triton.InferInput("data", list(SHAPE), "UINT8").set_data_from_numpy(frame)]
                result = client.infer("echo", inputs, headers={"Authorization": f"Bearer {TOKEN}"})
                assert np.array_equal(result.as_numpy("echo"), frame)
                answered[number] += 1

    def runs(daemon):
        return daemon.status().models[0].activity.runs

    def await_traffic(condition):
        wait_until(lambda: any(each.done() for each in cameras) or condition())

    with ThreadPoolExecutor(len(answered)) as threads, contextlib.ExitStack() as ending:
        ending.callback(done.set)
        cameras = [threads.submit(camera, number) for number in range(len(answered))]
        await_traffic(lambda: min(map(runs, daemons)) >= 30)

        killed = {"daemon": daemons[0], "bridge": bridges[0]}[victim]
        killed.stop(signal.SIGKILL)
        before = np.array(answered)
        await_traffic(lambda: min(answered - before) >= 10)

        if victim == "bridge":
            killed.command += ["--listen", killed.address]
        killed.start()
        before = runs(daemons[0])
        await_traffic(lambda: runs(daemons[0]) >= before + 10)
    for each in cameras:
        each.result()
