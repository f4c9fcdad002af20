"""The programs around the daemon in bench_cameras. Each is a process that imports only what it needs.

One prints a line when it is ready, and then answers each line of its input with how many pictures it has handled.
"""

import sys
import threading
import time

THRESHOLD, IOU, PAD = 0.5, 0.45, 114


def opencv_and_litert(url, model, rate):
    import cv2
    import numpy as np
    from ai_edge_litert.interpreter import Interpreter

    cv2.setNumThreads(1)
    interpreter = Interpreter(model, num_threads=1)
    interpreter.allocate_tensors()
    (image,), (output,) = interpreter.get_input_details(), interpreter.get_output_details()
    side = image["shape"][1]
    scale, zero_point = image["quantization"]
    levels = np.round(np.arange(256) / 255 / scale + zero_point).clip(-128, 127).astype(np.int8)
    scale, zero_point = output["quantization"]
    letterbox = np.full((side, side, 3), PAD, np.uint8)
    capture = cv2.VideoCapture(url, cv2.CAP_FFMPEG, [cv2.CAP_PROP_N_THREADS, 1])
    interval, due = 1 / float(rate), 0
    while capture.grab():
        if (now := time.monotonic()) < due:
            continue
        due = max(due, now - interval / 2) + interval
        _, bgr = capture.retrieve()
        height = side * bgr.shape[0] // bgr.shape[1]
        top = (side - height) // 2
        letterbox[top : top + height] = cv2.cvtColor(cv2.resize(bgr, (side, height)), cv2.COLOR_BGR2RGB)
        interpreter.set_tensor(image["index"], cv2.LUT(letterbox, levels)[None])
        interpreter.invoke()
        stored = interpreter.get_tensor(output["index"])[0]
        rows = stored[:, stored[4:].max(axis=0) >= THRESHOLD / scale + zero_point].T
        rows = (rows.astype(np.float32) - zero_point) * scale
        boxes = np.hstack([rows[:, :2] - rows[:, 2:4] / 2, rows[:, 2:4]]) * side
        yield cv2.dnn.NMSBoxesBatched(
            boxes, rows[:, 4:].max(axis=1), rows[:, 4:].argmax(axis=1), THRESHOLD, IOU
        )


def decoder(url):
    import av

    with av.open(url, options={"rtsp_transport": "tcp"}) as container:
        container.streams.video[0].codec_context.thread_count = 1
        yield from container.decode(video=0)


def subscriber(runtime_dir):
    import tensord

    with tensord.connect(runtime_dir) as runtime:
        for result in runtime.subscribe():
            yield result.frame.array[0, 0], result.detections()


def main(name, threads, *arguments):
    counts = [0] * int(threads)

    def count(place):
        for _ in globals()[name](*arguments):
            counts[place] += 1

    for place in range(len(counts)):
        threading.Thread(target=count, args=(place,), daemon=True).start()
    while not all(counts):
        if threading.active_count() <= len(counts):
            sys.exit(f"{name} has failed")
        time.sleep(0.05)
    print("ready", flush=True)
    for _ in sys.stdin:
        print(sum(counts), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
