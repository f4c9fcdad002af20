"""What each bridge adds to a 300×300 frame, over a client of the daemon that copies the frame in and runs it.

The SSD's run takes many times what a bridge adds, and varies by more. So the table also has a stand-in with the
SSD's input and outputs, ten detections, and no work.
"""

import contextlib
import io
import json
import secrets
import socket
import tempfile
from pathlib import Path

import numpy as np
import tritonclient.http as triton
from tritonclient.utils import shared_memory

from tests.benchmarks.measure import interleave, table
from tests.support.bridges import SSD, Bridge, Frigate, pets, serving
from tests.support.daemon import Daemon
from tests.support.needs import corpus
from tests.support.subjects import onnx_model


def stand_in():
    text = """(uint8[1, 300, 300, 3] image) => (float[1, 10, 4] boxes, float[1, 10] classes, float[1, 10] scores, float[1] count) {
        boxes = Identity(b)
        classes = Identity(c)
        scores = Identity(s)
        count = Identity(n)
    }"""  # noqa: E501
    outputs = {
        "b": [[[0.1, 0.1, 0.5, 0.5]] * 10],
        "c": [range(10)],
        "s": [np.linspace(0.9, 0.5, 10)],
        "n": [10],
    }
    return onnx_model(text, **{name: np.array(value, np.float32) for name, value in outputs.items()})


def bare_client(stack, bridge, name, port, frame):
    """The request that tritonclient sends, without the time that tritonclient takes over it."""
    host, number = bridge.address.split(":")
    peer = stack.enter_context(socket.create_connection((host, int(number))))
    peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    replies = stack.enter_context(peer.makefile("rb"))
    image = {
        "name": port.name,
        "shape": frame.shape,
        "datatype": "UINT8",
        "parameters": {"binary_data_size": frame.nbytes},
    }
    text = json.dumps({"inputs": [image], "parameters": {"binary_data_output": True}})
    head = (
        f"POST /v2/models/{name}/infer HTTP/1.1\r\nHost: {bridge.address}\r\n"
        f"Content-Length: {len(text) + frame.nbytes}\r\nInference-Header-Content-Length: {len(text)}\r\n\r\n{text}"
    ).encode()

    def infer():
        peer.sendall(head + frame.data)
        status, *headers = iter(replies.readline, b"\r\n")
        assert b" 200 " in status
        replies.read(int(dict(line.lower().split(b":", 1) for line in headers)[b"content-length"]))

    return infer


def contenders(stack, runtime, frigate_bridge, kserve_bridge, client, name, path, frame):
    model = runtime.open(name)
    executor = model.create_executor()
    frigate = stack.enter_context(Frigate(frigate_bridge.address, path.name, path.read_bytes()))
    assert frigate.handshake()
    key = f"/tensord-bench-{secrets.token_hex(8)}"
    segment = shared_memory.create_shared_memory_region(name, key, frame.nbytes)
    stack.callback(shared_memory.destroy_shared_memory_region, segment)
    client.register_system_shared_memory(name, key, frame.nbytes)

    def direct():
        executor.set_input(0, frame)
        executor.run()

    def through_frigate():
        assert frigate.detect(frame)[0, 1] > 0.5

    def through_kserve(mode):
        image = triton.InferInput(model.input().name, list(frame.shape), "UINT8")
        if mode == "shared memory":
            shared_memory.set_shared_memory_region(segment, [frame])
            image.set_shared_memory(name, frame.nbytes)
        else:
            image.set_data_from_numpy(frame)
        client.infer(name, [image]).as_numpy(model.outputs[0].name)

    return {
        "tensord's client": direct,
        "Frigate bridge, Unix socket": through_frigate,
        "KServe bridge, binary, bare socket": bare_client(stack, kserve_bridge, name, model.input(), frame),
        "KServe bridge, binary, tritonclient": lambda: through_kserve("binary"),
        "KServe bridge, shared memory, tritonclient": lambda: through_kserve("shared memory"),
    }


def main():
    rows = []
    with contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.redirect_stdout(io.StringIO()))  # The logs that tests print.
        paths = {
            "stand-in": Path(stack.enter_context(tempfile.TemporaryDirectory()), "stand-in.onnx"),
            "ssd": corpus(SSD),
        }
        paths["stand-in"].write_bytes(stand_in().SerializeToString())
        daemon = stack.enter_context(Daemon(serving(**paths)))
        frigate = stack.enter_context(Bridge(daemon, "frigate"))
        kserve = stack.enter_context(Bridge(daemon, "kserve", "--shared-memory"))
        client = stack.enter_context(triton.InferenceServerClient(kserve.address))
        for name, path in paths.items():
            calls = contenders(stack, daemon.connect(), frigate, kserve, client, name, path, pets())
            timings = interleave(calls, rounds=40, calls=50 if name == "stand-in" else 5)
            direct = timings.pop("tensord's client")
            rows += [
                [
                    name,
                    way,
                    f"{(timing.median - direct.median) * 1e3:.2f}",
                    f"{(timing.p99 - direct.p99) * 1e3:.2f}",
                    f"{timing.median / direct.median:.2f}",
                ]
                for way, timing in timings.items()
            ]
    print(table(["model", "through", "added to the median, ms", "to the p99, ms", "ratio"], rows))


if __name__ == "__main__":
    main()
