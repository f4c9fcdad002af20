"""An empty run from C and from Python, and the memory that each client holds."""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

import tensord
from tests.benchmarks.measure import table
from tests.support import c_library
from tests.support.c_library import call

ROUNDS, RUNS = 40, 200

PYTHON_CLIENT = """
import sys, time, tensord
model = tensord.connect().compile(sys.argv[1])
executors = [model.create_executor(burst=burst) for burst in (False, True)]
for line in sys.stdin:
    burst, count = map(int, line.split())
    run, seconds = executors[burst].run, []
    for _ in range(count):
        start = time.perf_counter()
        run()
        seconds.append(time.perf_counter() - start)
    print(*seconds, flush=True)
"""
"""Does what c_client.c does. Each client has a process to itself, and times its own runs."""


def empty_model(runtime):
    graph = tensord.Graph()
    quantization = tensord.QuantParams((1.0,), (0,))
    ports = [[graph.add_tensor("int8", (1,), quantization=quantization)] for _ in range(2)]
    graph.add_operation("RELU", *ports)
    graph.specify_inputs_and_outputs(*ports)
    graph.finish()
    return runtime.lower(graph)


def build_c_client(folder):
    call("cmake", "-S", c_library.SOURCE, "-B", folder)
    call("cmake", "--build", folder)
    return c_library.CBuild(folder, "").compile(
        folder / "client", Path(__file__).with_name("c_client.c"), flags=["-O2"]
    )


def time_runs(client, burst):
    """The first run takes the caches back from the previous contender, and does not count."""
    print(int(burst), RUNS + 1, file=client.stdin, flush=True)
    return list(map(float, client.stdout.readline().split()))[1:]


def main():
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        commands = {"C": [build_c_client(folder)], "Python": [sys.executable, "-c", PYTHON_CLIENT]}
        runtime = stack.enter_context(tensord.launch())
        (folder / "empty.tflite").write_bytes(empty_model(runtime))
        options = {
            "env": os.environ | {"TENSORD_RUNTIME_DIR": str(runtime.runtime_dir)},
            "text": True,
            "stdin": subprocess.PIPE,
            "stdout": subprocess.PIPE,
        }
        clients = {
            name: stack.enter_context(subprocess.Popen([*command, folder / "empty.tflite"], **options))
            for name, command in commands.items()
        }
        samples = {(name, burst): [] for burst in (False, True) for name in clients}
        for _ in range(ROUNDS):
            for (name, burst), seconds in samples.items():
                seconds += time_runs(clients[name], burst)
        held = {name: psutil.Process(client.pid).memory_full_info() for name, client in clients.items()}

    medians = {key: statistics.median(seconds) for key, seconds in samples.items()}
    rows = [
        (
            f"{name}, {'burst' if burst else 'ZeroMQ'}",
            f"{medians[name, burst] * 1e6:.1f}",
            f"{statistics.quantiles(seconds, n=100)[98] * 1e6:.1f}",
            f"{medians[name, burst] / medians['Python', burst]:.2f}×",
        )
        for (name, burst), seconds in samples.items()
    ]
    print(table(("empty run", "median µs", "p99 µs", "of Python's"), rows), end="\n\n")
    rows = [(name, f"{memory.rss / 1e6:.1f}", f"{memory.uss / 1e6:.1f}") for name, memory in held.items()]
    print(table(("client", "resident MB", "of which its own"), rows))


if __name__ == "__main__":
    main()
