"""Four 1080p NV12 cameras on one model: through tensord, and as four processes with OpenCV and LiteRT.

Every camera is a process that takes its next frame as soon as it has an answer. Its frames take turns in a ring
of four, either as they are, which is a capture device's DMA, or after a copy, which is a decoder's write.
"""

import itertools
import multiprocessing
import statistics
import time

import numpy as np

import tensord
from tensord_shm.frames import FrameLayout
from tests.benchmarks.measure import table
from tests.support.needs import corpus
from tests.support.pictures import frame_bytes, photo

MODEL = "tflite/mobilenet_v1_0.5_160_uint8.tflite"
WIDTH, HEIGHT, SIDE = 1920, 1080, 160
CAMERAS, RING, ROUNDS, SECONDS = 4, 4, 5, 0.8


def in_process(_):
    import cv2
    from ai_edge_litert.interpreter import Interpreter

    cv2.setNumThreads(1)
    interpreter = Interpreter(str(corpus(MODEL)), num_threads=1)
    interpreter.allocate_tensors()
    pixels = interpreter.tensor(interpreter.get_input_details()[0]["index"])
    scores = interpreter.tensor(interpreter.get_output_details()[0]["index"])
    ring = [np.empty((HEIGHT * 3 // 2, WIDTH), np.uint8) for _ in range(RING)]
    rgb = np.empty((HEIGHT, WIDTH, 3), np.uint8)

    def classify(slot):
        cv2.cvtColor(ring[slot], cv2.COLOR_YUV2RGB_NV12, rgb)
        cv2.resize(rgb, (SIDE, SIDE), pixels()[0])
        interpreter.invoke()
        return scores().argmax()

    return ring, classify


def through_tensord(runtime_dir, device):
    runtime = tensord.connect(runtime_dir)
    executor = runtime.compile(corpus(MODEL), device=device).create_executor()
    frames = [runtime.allocate_frame(WIDTH, HEIGHT, "nv12") for _ in range(RING)]

    def classify(slot):
        executor.set_input_frame(frames[slot])
        executor.run()
        return executor.get_output().argmax()

    return [frame.array for frame in frames], classify


CONTENDERS = {
    "OpenCV and LiteRT in each process": in_process,
    "tensord, native": lambda runtime_dir: through_tensord(runtime_dir, "native"),
    "tensord, litert": lambda runtime_dir: through_tensord(runtime_dir, "litert"),
}


def camera(name, runtime_dir, picture, parent):
    """Each order gives a span of time and whether to copy. The reply is the frames done within it."""
    ring, classify = CONTENDERS[name](runtime_dir)
    for array in ring:
        array[...] = picture
    parent.send(int(classify(0)))
    for start, end, copies in iter(parent.recv, None):
        done = 0
        for slot in itertools.cycle(range(RING)):
            if copies:
                ring[slot][...] = picture
            classify(slot)
            if (now := time.monotonic()) > end:
                break
            done += now > start
        parent.send(done)


def total_rate(pipes, copies):
    start = time.monotonic() + 0.1
    for pipe in pipes:
        pipe.send((start, start + SECONDS, copies))
    return sum(pipe.recv() for pipe in pipes) / SECONDS


def main():
    picture = frame_bytes(photo("cat_1080p.jpg"), FrameLayout.create(WIDTH, HEIGHT, "nv12")).reshape(
        -1, WIDTH
    )
    context = multiprocessing.get_context("spawn")
    pipes = {name: [] for name in CONTENDERS}
    with tensord.launch() as runtime:
        for name, _ in itertools.product(CONTENDERS, range(CAMERAS)):
            ours, theirs = context.Pipe()
            context.Process(
                target=camera, args=(name, runtime.runtime_dir, picture, theirs), daemon=True
            ).start()
            pipes[name].append(ours)
        answers = {pipe.recv() for pipe in itertools.chain(*pipes.values())}
        assert len(answers) == 1, f"the contenders disagree on the class: {answers}"

        rates = {(name, copies): [] for copies in (False, True) for name in CONTENDERS}
        for _, (name, copies) in itertools.product(range(ROUNDS), rates):
            rates[name, copies].append(total_rate(pipes[name], copies))
        for pipe in itertools.chain(*pipes.values()):
            pipe.send(None)

    rows = []
    for (name, copies), samples in rates.items():
        ratios = np.divide(samples, rates[next(iter(CONTENDERS)), copies])
        spread = f"{statistics.median(ratios):.2f} ({ratios.min():.2f} to {ratios.max():.2f})"
        rows.append(
            [name, "copied in" if copies else "in place", f"{statistics.median(samples):.0f}", spread]
        )
    print(f"{CAMERAS} cameras of 1080p NV12 on {corpus(MODEL).stem}, median of {ROUNDS} rounds\n")
    print(table(["path", "frames", "total frames/s", "ratio (range)"], rows))


if __name__ == "__main__":
    main()
