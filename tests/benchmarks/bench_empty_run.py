"""What a run costs when the model does next to nothing, and the memory that a client holds."""

import contextlib
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import psutil

import tensord
from tests.benchmarks import peers, triton
from tests.benchmarks.crowd import Member, gathered
from tests.benchmarks.measure import SelfTimed, interleave, table
from tests.benchmarks.stand_in import first_element
from tests.support import c_library
from tests.support.c_library import call

BASE = "bare pyzmq echo"
CHANNELS = {"burst": 1, "ZeroMQ": 0}

IDLE_PYTHON_CLIENT = """
import sys, tensord
executor = tensord.connect().compile(sys.argv[1]).create_executor(burst=int(sys.argv[2]))
executor.run()
print(flush=True)
sys.stdin.read()
"""


def build_c_client(folder):
    call("cmake", "-S", c_library.SOURCE, "-B", folder)
    call("cmake", "--build", folder)
    return c_library.CBuild(folder, "").compile(
        folder / "client", Path(__file__).with_name("c_client.c"), flags=["-O2"]
    )


def start_clients(stack, runtime, *command):
    """A process for each channel."""
    env = os.environ | {"TENSORD_RUNTIME_DIR": str(runtime.runtime_dir)}
    start = partial(subprocess.Popen, env=env, text=True, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    return {
        channel: stack.enter_context(start([*command, str(burst)])) for channel, burst in CHANNELS.items()
    }


def time_c_runs(client, count, pause):
    print(count, round(pause * 1e6), file=client.stdin, flush=True)
    return list(map(float, client.stdout.readline().split()))


def memory_table(clients):
    rows = []
    for language, by_channel in clients.items():
        for channel, client in by_channel.items():
            held = psutil.Process(client.pid).memory_full_info()
            rows.append([f"{language}, {channel}", f"{held.rss / 1e6:.1f}", f"{held.uss / 1e6:.1f}"])
    return table(["a client's memory", "resident MB", "of which its own"], rows)


def idlers(runtime_dir, source):
    """25 clients, each with its own connection and an executor that has run."""
    models = [tensord.connect(runtime_dir).compile(source, device="native") for _ in range(25)]
    executors = [model.create_executor(burst=index % 2) for index, model in enumerate(models)]
    return lambda: [executor.run() for executor in executors]


def main():
    with contextlib.ExitStack() as stack:
        contenders = {
            "bare eventfd echo": stack.enter_context(peers.eventfd_echo()),
            BASE: stack.enter_context(peers.pyzmq_echo()),
            "pyzmq echo that polls": stack.enter_context(peers.pyzmq_echo(polling=True)),
            "multiprocessing": stack.enter_context(peers.multiprocessing_echo()),
        }
        _, address = stack.enter_context(triton.server(triton.EMPTY, (64,), (1,)))
        contenders["Triton"] = triton.connect(address, (64,), (1,))[2]
        contenders["Triton, gRPC stream"] = triton.connect(address, (64,), (1,), stack)[2]
        runtime, crowded = (stack.enter_context(tensord.launch()) for _ in range(2))
        source = runtime.lower(first_element((64,)))
        small, large = (
            runtime.compile(each, device="native") for each in (source, first_element((6_000_000,)))
        )
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (path := folder / "empty.tflite").write_bytes(source)
        c_clients = start_clients(stack, runtime, build_c_client(folder), path)
        stack.enter_context(gathered([Member(idlers, crowded.runtime_dir, source) for _ in range(4)]))
        busy = crowded.compile(source, device="native")
        for channel, burst in CHANNELS.items():
            contenders |= {
                f"tensord, {channel}": small.create_executor(burst=burst).run,
                f"tensord, {channel}, from C": SelfTimed(partial(time_c_runs, c_clients[channel])),
                f"tensord, {channel}, 6 MB": large.create_executor(burst=burst).run,
                f"tensord, {channel}, 100 idle clients": busy.create_executor(burst=burst).run,
            }
        tight = interleave(contenders, rounds=40, calls=200)
        paced = interleave(contenders, rounds=10, calls=30, pause=0.002)
        python_clients = start_clients(stack, runtime, sys.executable, "-c", IDLE_PYTHON_CLIENT, path)
        for client in python_clients.values():
            client.stdout.readline()
        memory = memory_table({"C": c_clients, "Python": python_clients})

    def cells(timings, name):
        timing = timings[name]
        return (
            f"{timing.median * 1e6:.0f}",
            f"{timing.p99 * 1e6:.0f}",
            f"{timing.median / timings[BASE].median:.2f}",
        )

    header = ["path", "median µs", "p99 µs", "× echo", "paced: median µs", "p99 µs", "× echo"]
    print(table(header, [[name, *cells(tight, name), *cells(paced, name)] for name in contenders]))
    print(f"\n{memory}")


if __name__ == "__main__":
    main()
