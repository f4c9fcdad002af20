"""How the time to build and compile a graph grows with its number of operations."""

import itertools
import time

import numpy as np

import tensord
from tests.benchmarks.measure import table
from tests.support.daemon import Daemon
from tests.support.graphs import Sketch

COUNTS = (1_000, 4_000, 10_000)
DEVICES = ("native", "litert")


def build(count, seed):
    """Residual blocks of int8 layers, each with its own weights."""
    rng, sketch = np.random.default_rng(seed), Sketch()
    activations, weights = tensord.QuantParams([0.05], [0]), tensord.QuantParams([0.002], [0])
    x = sketch.input([1, 16], "int8", quantization=activations)
    for _ in range(count // 2):
        matrix = sketch.constant(rng.integers(-127, 128, (16, 16)), "int8", quantization=weights)
        y = sketch.op("FULL_CONNECTION", [x, matrix], [1, 16], "int8", quantization=activations)
        x = sketch.op("ADD", [x, y], [1, 16], "int8", quantization=activations)
    return sketch.finish(x)


def timed(function, *arguments, **keywords):
    start = time.perf_counter()
    result = function(*arguments, **keywords)
    return time.perf_counter() - start, result


def measure(runtime, count, seeds):
    """Seconds for each step. A new seed makes a graph that no cache has seen."""
    building, graph = timed(build, count, next(seeds))
    times = [building, timed(runtime.lower, graph)[0]]
    for device in DEVICES:
        try:
            compiling, model = timed(runtime.compile, build(count, next(seeds)), device=device)
            model.close()
        except tensord.UnsupportedModelError:
            compiling = None
        times.append(compiling)
    return times


def cell(seconds, count):
    return "refused" if seconds is None else f"{seconds:.2f} s ({seconds / count * 1e6:.0f} µs)"


def main():
    seeds = itertools.count()
    with Daemon() as daemon:
        runtime = daemon.connect()
        measure(runtime, 2, seeds)
        results = [measure(runtime, count, seeds) for count in COUNTS]
        rows = [
            [f"{count:,}", *(cell(seconds, count) for seconds in times)]
            for count, times in zip(COUNTS, results, strict=True)
        ]
        print("Time in all, and per operation. Compiling includes lowering.\n")
        print(table(["Operations", "Build", "Lower", *(f"Compile on {device}" for device in DEVICES)], rows))


if __name__ == "__main__":
    main()
