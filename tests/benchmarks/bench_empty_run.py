"""What a run costs when the model does next to nothing."""

import contextlib

import numpy as np

import tensord
from tests.benchmarks import peers, triton
from tests.benchmarks.crowd import Member, gathered
from tests.benchmarks.measure import interleave, table

BASE = "bare pyzmq echo"


def first_byte(nbytes):
    """A model whose output is the first byte of its input."""
    graph = tensord.Graph()
    data = graph.add_tensor("int8", (nbytes,))
    begin, size = (graph.add_tensor("int32", (1,), data=np.array([value], np.int32)) for value in (0, 1))
    result = graph.add_tensor("int8", (1,))
    graph.add_operation("SLICE", [data, begin, size], [result])
    graph.specify_inputs_and_outputs([data], [result])
    graph.finish()
    return graph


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
        small, large = (runtime.compile(first_byte(nbytes), device="native") for nbytes in (64, 6_000_000))
        contenders |= {
            "tensord, 64 B": small.create_executor().run,
            "tensord, 6 MB": large.create_executor().run,
            "tensord, burst": small.create_executor(burst=True).run,
        }
        source = runtime.lower(first_byte(64))
        stack.enter_context(gathered([Member(idlers, crowded.runtime_dir, source) for _ in range(4)]))
        busy = crowded.compile(source, device="native")
        contenders |= {
            "tensord, 100 idle clients": busy.create_executor().run,
            "tensord, burst, 100 idle clients": busy.create_executor(burst=True).run,
        }
        tight = interleave(contenders, rounds=40, calls=200)
        paced = interleave(contenders, rounds=10, calls=30, pause=0.002)

    def cells(timings, name):
        timing = timings[name]
        return (
            f"{timing.median * 1e6:.0f}",
            f"{timing.p99 * 1e6:.0f}",
            f"{timing.median / timings[BASE].median:.2f}",
        )

    header = ["path", "median µs", "p99 µs", "× echo", "paced: median µs", "p99 µs", "× echo"]
    print(table(header, [[name, *cells(tight, name), *cells(paced, name)] for name in contenders]))


if __name__ == "__main__":
    main()
