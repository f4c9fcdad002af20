"""Several clients on one daemon: scaling, memory, fairness, priorities and merged runs."""

import collections
import statistics
import threading
import time

import numpy as np
import psutil

import tensord
from tests.benchmarks.crowd import Member, drive, gathered
from tests.benchmarks.measure import interleave, table
from tests.support import needs

MOBILENET = needs.CORPUS / "tflite/mobilenet_v2_1.0_224_uint8.tflite"
PERCHANNEL = needs.CORPUS / "tflite/mobilenet_v2_1.0_224_int8_perchannel_uint8io.tflite"


def client(runtime_dir, source, device, priority="medium", options=()):
    model = tensord.connect(runtime_dir).compile(source, device=device, **dict(options))
    return model.create_executor(priority=priority).run


def flooder(runtime_dir, source, device):
    """Always has 16 runs in flight."""
    model = tensord.connect(runtime_dir).compile(source, device=device)
    flying = collections.deque(
        (executor, executor.submit()) for executor in (model.create_executor() for _ in range(16))
    )

    def call():
        executor, future = flying.popleft()
        future.result()
        flying.append((executor, executor.submit()))

    return call


def processes(runtime):
    supervisor = psutil.Process(runtime.status().pid)
    return [supervisor, *supervisor.children()]


def megabytes(runtime):
    return sum(process.memory_full_info().pss for process in processes(runtime)) / 1e6


def rate(members, seconds):
    return sum(map(len, drive(members, seconds))) / seconds


def scaling_and_memory(device):
    with tensord.launch() as runtime:
        one = runtime.compile(MOBILENET, device=device).create_executor()
        one.run()
        time.sleep(1)
        alone = megabytes(runtime)
        before = sum(sum(process.cpu_times()[:2]) for process in processes(runtime))
        time.sleep(5)
        idle = (sum(sum(process.cpu_times()[:2]) for process in processes(runtime)) - before) / 5
        with gathered([Member(client, runtime.runtime_dir, MOBILENET, device) for _ in range(2)]) as pair:
            ratios = [rate(pair, 0.5) / rate(pair[:1], 0.5) for _ in range(5)]
        others = [client(runtime.runtime_dir, MOBILENET, device) for _ in range(9)]
        for call in others:
            call()
        crowded = megabytes(runtime)
    return [
        device,
        f"{statistics.median(ratios):.2f}×",
        f"{alone:.0f} MB",
        f"{crowded:.0f} MB",
        f"{idle:.1%}",
    ]


def beside_a_flood():
    with tensord.launch() as runtime:
        where = runtime.runtime_dir, MOBILENET, "litert"
        steady = [Member(client, *where, period=0.1) for _ in range(3)]
        urgent, flood = Member(client, *where, "high", period=0.1), Member(flooder, *where)
        with gathered([*steady, urgent, flood]):
            calm, flooded = drive(steady, 4), drive([*steady, flood], 4)[:3]
            (lone,), (pressed, _) = drive([urgent], 3), drive([urgent, flood], 5)
            status = runtime.status()
    waited = next(each for each in status.clients if each.pid == urgent.process.pid).activity.queue_ms
    run = status.models[0].activity.run_ms
    kept = min(len(after) / len(before) for before, after in zip(calm, flooded, strict=True))
    return [
        ["three clients at 10 runs/s keep, of their rate", f"{kept:.0%}"],
        [
            "a high-priority client's median latency, flooded against alone",
            f"{np.median(pressed) / np.median(lone):.2f}×",
        ],
        ["its wait in the queue, against the time of one run (p99)", f"{waited.p99 / run.p99:.2f}×"],
    ]


def overload():
    """One stream gets three frames in the time of one run, for five seconds."""
    with tensord.launch() as runtime:
        model = runtime.compile(MOBILENET, device="litert")
        run = interleave({"run": model.create_executor().run}, rounds=1)["run"].median
        stream = model.create_stream(640, 480, "nv12")
        ages = []
        reader = threading.Thread(
            target=lambda: ages.extend(time.monotonic() - each.captured for each in stream)
        )
        reader.start()
        start = time.monotonic()
        for frame in range(int(5 / run * 3)):
            time.sleep(max(start + frame * run / 3 - time.monotonic(), 0))
            stream.submit(stream.acquire())
        stream.finish()
        reader.join()
    first, last = (np.percentile(part, 95) / run for part in np.array_split(ages, 5)[::4])
    return [
        "at three times overload, a result's age in runs (p95): first second, fifth",
        f"{first:.1f}, {last:.1f}",
    ]


def perceptron():
    """32 MB of float weights, which a lone row has to fetch from memory for itself."""
    generator = np.random.default_rng(0)
    graph = tensord.Graph()
    first = last = graph.add_tensor("float32", (-1, 2048))
    for _ in range(2):
        weights = graph.add_tensor(
            "float32", (2048, 2048), data=generator.standard_normal((2048, 2048), np.float32) / 45
        )
        bias = graph.add_tensor("float32", (2048,), data=np.zeros(2048, np.float32))
        source, last = last, graph.add_tensor("float32", (-1, 2048))
        graph.add_operation("FULL_CONNECTION", [source, weights, bias], [last])
    graph.specify_inputs_and_outputs([first], [last])
    graph.finish()
    return graph


def merging():
    with tensord.launch() as runtime:
        source = runtime.lower(perceptron())
        members = [
            Member(client, runtime.runtime_dir, source, "litert", "medium", {"batch_size": size})
            for size in (1, 4)
            for _ in range(8)
        ]
        with gathered(members):
            ratios = [rate(members[8:], 0.5) / rate(members[:8], 0.5) for _ in range(5)]
    return ["total rate of eight clients with `batch_size=4`, against 1", f"{statistics.median(ratios):.2f}×"]


def autotuning():
    with tensord.launch() as runtime:
        chosen = runtime.compile(PERCHANNEL, compile_mode="max_autotune").device
        able = [
            name
            for name in ("native", "litert", "openvino")
            if name in {d.name for d in runtime.devices() if d.available}
        ]
        timings = interleave(
            {name: runtime.compile(PERCHANNEL, device=name).create_executor().run for name in able},
            rounds=5,
            calls=20,
        )
    best = min(timing.median for timing in timings.values())
    return [
        f"time of `max_autotune`'s choice ({chosen}), against the best device",
        f"{timings[chosen].median / best:.2f}×",
    ]


def main():
    header = ["device", "two clients against one", "daemon's PSS, one client", "ten clients", "idle CPU"]
    print(
        table(header, [scaling_and_memory(device) for device in ("native", "litert")]), end="\n\n", flush=True
    )
    print(table(["what", "result"], [*beside_a_flood(), overload(), merging(), autotuning()]))


if __name__ == "__main__":
    main()
