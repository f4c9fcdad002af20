"""Timing for benchmarks. Contenders take turns, so that a change in the machine's speed hits them all."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial


@dataclass(frozen=True)
class Timing:
    """Seconds per call."""

    median: float
    p99: float


@dataclass(frozen=True)
class SelfTimed:
    """A contender in another process, which times its own calls."""

    time_calls: Callable[[int, float], list[float]]
    """Takes how many to make, and the pause before each."""


def time_calls(function, count, pause):
    seconds = []
    for _ in range(count):
        if pause:
            time.sleep(pause)
        start = time.perf_counter()
        function()
        seconds.append(time.perf_counter() - start)
    return seconds


def interleave(contenders, *, rounds=20, calls=50, pause=0.0):
    """Time each of `contenders`, a dict from name to function. `pause` seconds pass before every call."""
    samples = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, each in contenders.items():
            timed = each.time_calls if isinstance(each, SelfTimed) else partial(time_calls, each)
            # The first call takes the caches back from the previous contender.
            samples[name] += timed(1 + calls, pause)[1:]
    return {
        name: Timing(statistics.median(times), statistics.quantiles(times, n=100)[98])
        for name, times in samples.items()
    }


def table(header, rows):
    """A Markdown table."""
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)
