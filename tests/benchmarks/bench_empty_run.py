"""What a run costs when the model does next to nothing."""

import contextlib

import numpy as np

import tensord
from tests.benchmarks import peers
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


def main():
    with contextlib.ExitStack() as stack:
        contenders = {
            "bare eventfd echo": stack.enter_context(peers.eventfd_echo()),
            BASE: stack.enter_context(peers.pyzmq_echo()),
            "multiprocessing": stack.enter_context(peers.multiprocessing_echo()),
        }
        runtime = stack.enter_context(tensord.launch())
        small, large = (runtime.compile(first_byte(nbytes), device="native") for nbytes in (64, 6_000_000))
        contenders |= {
            "tensord, 64 B": small.create_executor().run,
            "tensord, 6 MB": large.create_executor().run,
            "tensord, burst": small.create_executor(burst=True).run,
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
