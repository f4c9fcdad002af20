"""1, 4 and 16 cameras of 1080p NV12 on one classifier: through tensord, in each process, and through Triton.

Every camera is a process whose frames take turns in a ring of four, as a capture device fills them. It takes the
next as soon as it has an answer, or at 30 frames a second.
"""

import contextlib
import itertools
import statistics

import numpy as np
import psutil

import tensord
from tensord_shm.protocol.frames import FrameLayout
from tests.benchmarks import triton
from tests.benchmarks.crowd import Member, drive, gathered
from tests.benchmarks.measure import table
from tests.support import needs
from tests.support.pictures import frame_bytes, photo

MODEL = needs.CORPUS / "tflite/mobilenet_v1_0.5_160_uint8.tflite"
WIDTH, HEIGHT, SIDE = 1920, 1080, 160
SHAPES = (1, SIDE, SIDE, 3), (1, 1001)
RING, ROUNDS, SECONDS = 4, 5, 0.6
IN_PROCESS = "OpenCV and LiteRT in each process"
EGYPTIAN_CAT = 286


def camera(make, *arguments):
    ring, classify = make(*arguments)
    picture = frame_bytes(photo("cat_1080p.jpg"), FrameLayout.create(WIDTH, HEIGHT, "nv12"))
    for array in ring:
        array[...] = picture.reshape(-1, WIDTH)
    assert classify(0) == EGYPTIAN_CAT, classify(0)
    slots = itertools.cycle(range(RING))
    return lambda: classify(next(slots))


def with_opencv(pixels, run):
    import cv2

    cv2.setNumThreads(1)
    ring = [np.empty((HEIGHT * 3 // 2, WIDTH), np.uint8) for _ in range(RING)]
    rgb = np.empty((HEIGHT, WIDTH, 3), np.uint8)

    def classify(slot):
        cv2.cvtColor(ring[slot], cv2.COLOR_YUV2RGB_NV12, rgb)
        cv2.resize(rgb, (SIDE, SIDE), pixels()[0])
        return run().argmax()

    return ring, classify


def in_process():
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(str(MODEL), num_threads=1)
    interpreter.allocate_tensors()
    scores = interpreter.tensor(interpreter.get_output_details()[0]["index"])
    return with_opencv(
        interpreter.tensor(interpreter.get_input_details()[0]["index"]),
        lambda: interpreter.invoke() or scores(),
    )


def through_triton(address):
    pixels, scores, call = triton.connect(address, *SHAPES)
    return with_opencv(lambda: pixels, lambda: call() or scores)


def through_tensord(runtime_dir, device):
    runtime = tensord.connect(runtime_dir)
    executor = runtime.compile(MODEL, device=device).create_executor(burst=True)
    frames = [runtime.allocate_frame(WIDTH, HEIGHT, "nv12") for _ in range(RING)]

    def classify(slot):
        executor.set_input_frame(frames[slot])
        executor.run()
        return executor.get_output().argmax()

    return [frame.array for frame in frames], classify


def megabytes(members, server):
    processes = [psutil.Process(member.process.pid) for member in members]
    if server:
        processes += [psutil.Process(server), *psutil.Process(server).children(recursive=True)]
    return sum(process.memory_full_info().pss for process in processes) / 1e6


def measure(cameras):
    with contextlib.ExitStack() as stack:
        lanes = len(psutil.Process().cpu_affinity())
        server, address = stack.enter_context(
            triton.server(triton.LITERT.format(path=str(MODEL)), *SHAPES, lanes)
        )
        setups = {IN_PROCESS: (None, in_process), "OpenCV and Triton": (server.pid, through_triton, address)}
        for device in ("litert", "native"):
            runtime = stack.enter_context(tensord.launch())
            setups[f"tensord, {device}"] = (
                runtime.status().pid,
                through_tensord,
                runtime.runtime_dir,
                device,
            )
        groups = {
            name: stack.enter_context(gathered([Member(camera, *setup[1:]) for _ in range(cameras)]))
            for name, setup in setups.items()
        }
        latencies = {(name, period): [] for period in (0, 1 / 30) for name in groups}
        for _, (name, period) in itertools.product(range(ROUNDS), latencies):
            for member in groups[name]:
                member.period = period
            latencies[name, period].append(np.concatenate(drive(groups[name], SECONDS)))

        for name, members in groups.items():
            counts = np.array([[len(each) for each in latencies[which, 0]] for which in (name, IN_PROCESS)])
            times = [
                np.percentile(np.concatenate(latencies[name, period]), [50, 99]) * 1e3
                for period in (0, 1 / 30)
            ]
            yield [
                cameras,
                name,
                f"{np.median(counts[0]) / SECONDS:.0f}",
                f"{statistics.median(counts[0] / counts[1]):.2f}",
                *(f"{median:.1f} / {p99:.1f}" for median, p99 in times),
                f"{megabytes(members, setups[name][0]):.0f}",
            ]


def main():
    header = [
        "cameras",
        "path",
        "frames/s",
        "× in-process",
        "ms, median / p99",
        "at 30 frames/s each",
        "all PSS, MB",
    ]
    print(table(header, [row for cameras in (1, 4, 16) for row in measure(cameras)]))


if __name__ == "__main__":
    main()
