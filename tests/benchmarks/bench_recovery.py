"""How soon a client is served again, whether a crowd is served, and whether memory stays flat."""

import contextlib
import multiprocessing
import signal
import statistics
import time

import psutil

import tensord
from tests.benchmarks.bench_sharing import MOBILENET
from tests.benchmarks.measure import table
from tests.benchmarks.stand_in import first_element
from tests.support import needs
from tests.support.daemon import Daemon


def seconds_until_served(executor, kill):
    start = time.monotonic()
    kill()
    while True:
        with contextlib.suppress(tensord.WorkerLostError):
            executor.run()
            return time.monotonic() - start


def outages(daemon, device):
    def restart():
        daemon.stop(signal.SIGKILL)
        daemon.start(wait=False)

    with tensord.connect(daemon.runtime_dir) as runtime:
        executor = runtime.compile(MOBILENET, device=device).create_executor()
        for what, kill in (("its worker", daemon.kill_worker), ("the daemon", restart)):
            times = [seconds_until_served(executor, kill) for _ in range(5)]
            yield [
                f"served again on {device} after SIGKILL to {what}: median, worst",
                f"{statistics.median(times):.2f} s, {max(times):.2f} s",
            ]


def crowd_member(runtime_dir, barrier, counts, index):
    executor = (
        tensord.connect(runtime_dir)
        .compile(needs.CORPUS / "tflite/mlperf_vww_96_int8.tflite")
        .create_executor()
    )
    barrier.wait()
    end = time.monotonic() + 3
    while time.monotonic() < end:
        executor.run()
        counts[index] += 1


def crowd(daemon):
    context = multiprocessing.get_context("fork")
    barrier, counts = context.Barrier(100), context.RawArray("q", 100)
    members = [
        context.Process(target=crowd_member, args=(daemon.runtime_dir, barrier, counts, index))
        for index in range(100)
    ]
    for member in members:
        member.start()
    for member in members:
        member.join()
    failed = sum(member.exitcode != 0 for member in members)
    return [
        "100 processes at once for 3 s: failures; fewest and most runs",
        f"{failed}; {min(counts)} and {max(counts)}",
    ]


def million_runs(daemon):
    model = daemon.connect().compile(first_element((64,)), device="native")
    executors = [model.create_executor(burst=index > 0) for index in range(4)]
    processes = [psutil.Process(), psutil.Process(daemon.process.pid), daemon.worker()]

    def after(runs):
        for index in range(runs):
            executors[index % 4].run()
        return [process.memory_full_info().uss for process in processes]

    before = after(10_000)
    growth = ", ".join(
        f"{(now - then) / 1e3:+.0f} kB" for then, now in zip(before, after(1_000_000), strict=True)
    )
    return ["growth over a million runs: client, supervisor, worker", growth]


def main():
    with Daemon() as daemon:
        rows = [*outages(daemon, "native"), *outages(daemon, "litert"), crowd(daemon), million_runs(daemon)]
    print(table(["what", "result"], rows))


if __name__ == "__main__":
    main()
