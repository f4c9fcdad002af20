"""Timing for benchmarks. Contenders take turns, so that a change in the machine's speed hits them all."""

import statistics
import time
from dataclasses import dataclass


@dataclass(frozen=True)
class Timing:
    """Seconds per call."""

    median: float
    p99: float


def interleave(contenders, *, rounds=20, calls=50, pause=0.0):
    """Time each of `contenders`, a dict from name to function. `pause` seconds pass before every call."""
    samples = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, function in contenders.items():
            function()  # Takes the caches back from the previous contender.
            for _ in range(calls):
                if pause:
                    time.sleep(pause)
                start = time.perf_counter()
                function()
                samples[name].append(time.perf_counter() - start)
    return {
        name: Timing(statistics.median(times), statistics.quantiles(times, n=100)[98])
        for name, times in samples.items()
    }


def table(header, rows):
    """A Markdown table."""
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)
