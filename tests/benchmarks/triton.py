"""Triton as a peer: its Python back end, gRPC on loopback, and system shared memory for every tensor.

The server comes from NVIDIA's nvidia-pytriton wheel, in an environment of its own that `make bench` makes.
"""

import contextlib
import mmap
import os
import queue
import secrets
import socket
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import numpy as np
import posix_ipc

from tests.support import needs
from tests.support.waiting import wait_until

ENVIRONMENT = Path(os.environ.get("TENSORD_TRITON_ENV", needs.ROOT / "build/triton"))

EMPTY = """
def execute(self, tensor):
    return tensor[:1]
"""

LITERT = """
def initialize(self, _):
    from ai_edge_litert.interpreter import Interpreter

    self.interpreter = Interpreter({path!r}, num_threads=1)
    self.interpreter.allocate_tensors()
    self.input = self.interpreter.get_input_details()[0]["index"]
    self.output = self.interpreter.get_output_details()[0]["index"]

def execute(self, tensor):
    self.interpreter.set_tensor(self.input, tensor)
    self.interpreter.invoke()
    return self.interpreter.get_tensor(self.output)
"""

_MODEL = """
import sys

sys.path.insert(0, {site!r})
import triton_python_backend_utils as triton

def initialize(self, _):
    pass
{functions}
class TritonPythonModel:
    initialize = initialize

    def execute(self, requests):
        results = (execute(self, request.inputs()[0].as_numpy()) for request in requests)
        return [triton.InferenceResponse([triton.Tensor("y", result)]) for result in results]
"""

_CONFIG = """
backend: "python"
input [{{name: "x", data_type: TYPE_UINT8, dims: {input_shape}}}]
output [{{name: "y", data_type: TYPE_UINT8, dims: {output_shape}}}]
instance_group [{{count: {instances}, kind: KIND_CPU}}]
"""


@contextlib.contextmanager
def server(functions, input_shape, output_shape, instances=1):
    """Serves one model of uint8 tensors. Gives the process and the address."""
    from tritonclient.grpc import InferenceServerClient, InferenceServerException

    version = sysconfig.get_python_version()
    site = ENVIRONMENT.absolute() / f"lib/python{version}/site-packages"
    home = site / "pytriton/tritonserver"
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]

    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder, "models/model")
        (model / "1").mkdir(parents=True)
        (model / "1/model.py").write_text(_MODEL.format(site=str(site), functions=functions))
        shapes = {"input_shape": list(input_shape), "output_shape": list(output_shape)}
        (model / "config.pbtxt").write_text(_CONFIG.format(instances=instances, **shapes))
        backend = Path(folder, "backends/python")
        backend.mkdir(parents=True)
        for file in (
            *(home / "backends/python").iterdir(),
            *(home / "python_backend_stubs" / version).iterdir(),
        ):
            (backend / file.name).symlink_to(file)
        command = [
            home / "bin/tritonserver",
            f"--model-repository={model.parent}",
            f"--backend-directory={backend.parent}",
            *("--grpc-address=127.0.0.1", f"--grpc-port={port}"),
            *("--allow-http=false", "--allow-metrics=false", "--pinned-memory-pool-byte-size=0"),
            *("--log-info=false", "--log-warning=false", "--disable-auto-complete-config"),
        ]
        environment = os.environ | {
            "PYTHONHOME": sys.base_prefix,
            "LD_LIBRARY_PATH": sysconfig.get_config_var("LIBDIR"),
            "OPENBLAS_NUM_THREADS": "1",
        }

        def ready():
            assert process.poll() is None, "Triton did not start"
            with contextlib.suppress(InferenceServerException), InferenceServerClient(address) as client:
                return client.is_model_ready("model")

        address = f"127.0.0.1:{port}"
        with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as process:
            try:
                wait_until(ready)
                yield process, address
            finally:
                process.terminate()


def connect(address, input_shape, output_shape, stack=None):
    """The input and output arrays, and a function that runs the model on them.

    With an ExitStack, the calls go over one gRPC stream, which ends with it.
    """
    from tritonclient import grpc

    client = grpc.InferenceServerClient(address)
    sizes = [int(np.prod(shape)) for shape in (input_shape, output_shape)]
    segment = posix_ipc.SharedMemory(
        f"/tensord-bench-{secrets.token_hex(8)}", posix_ipc.O_CREX, size=sum(sizes)
    )
    memory = np.frombuffer(mmap.mmap(segment.fd, 0), np.uint8)
    region = segment.name.strip("/")
    client.register_system_shared_memory(region, segment.name, sum(sizes))
    segment.unlink()
    given, wanted = grpc.InferInput("x", list(input_shape), "UINT8"), grpc.InferRequestedOutput("y")
    given.set_shared_memory(region, sizes[0])
    wanted.set_shared_memory(region, sizes[1], offset=sizes[0])

    def call():
        client.infer("model", [given], outputs=[wanted])

    def call_in_stream():
        client.async_stream_infer("model", [given], outputs=[wanted])
        if error := errors.get():
            raise error

    if stack:
        errors = queue.SimpleQueue()
        client.start_stream(lambda result, error: errors.put(error))
        stack.callback(client.stop_stream)
    tensors = memory[: sizes[0]].reshape(input_shape), memory[sizes[0] :].reshape(output_shape)
    return *tensors, call_in_stream if stack else call
