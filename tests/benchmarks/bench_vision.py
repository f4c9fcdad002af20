"""Reading a YOLOv8 output of 84x8400 as objects: `Executor.detections` beside the usual numpy and OpenCV code."""

import cv2
import numpy as np

import tensord
from tensord_drivers.model.description import Tensor
from tests.benchmarks.measure import interleave, table
from tests.support import subjects
from tests.support.needs import corpus
from tests.support.pictures import overlap, photo

SIDE, THRESHOLD, IOU = 640, 0.25, 0.45
INT8 = tensord.QuantParams((1 / 240,), (-128,))


def real_output(runtime):
    """What YOLOv8n gives for a photo of two dogs, with boxes in fractions as its TFLite exports have them."""
    rgb = photo("pets.jpg")
    frame = runtime.allocate_frame(rgb.shape[1], rgb.shape[0], "rgb")
    frame.array[...] = rgb
    executor = runtime.compile(corpus("detectors/derived_yolov8n_640_float.onnx")).create_executor()
    executor.set_input_frame(frame)
    executor.run()
    output = np.array(executor.get_output())
    output[0, :4] /= SIDE
    return output


def executor_giving(runtime, output, quantization):
    """Its model only copies a constant, so that one output can be read in both dtypes."""
    tensors = [
        Tensor(dtype="uint8", shape=(1, SIDE, SIDE, 3), name="image"),
        subjects.constant(output, quantization),
        subjects.constant(np.array(output.shape, np.int32)),
        Tensor(dtype=output.dtype.name, shape=output.shape, quantization=quantization, name="output"),
    ]
    content = subjects.tflite_model(tensors, [("RESHAPE", [1, 2], [3])], (0,), (3,))
    executor = runtime.compile(content).create_executor()
    executor.run()
    return executor


def dequantized(stored, quantization):
    if not quantization:
        return stored
    return (stored.astype(np.float32) - quantization.zero_points[0]) * np.float32(quantization.scales[0])


def suppress(rows, classes, scores):
    boxes = np.hstack([rows[:, :2] - rows[:, 2:4] / 2, rows[:, 2:4]]) * SIDE
    kept = cv2.dnn.NMSBoxesBatched(boxes, scores, classes, THRESHOLD, IOU)
    return [(classes[each], scores[each], boxes[each]) for each in kept]


def usual(output, quantization):
    """Dequantize, take every row's best class and score, filter, and let OpenCV drop the overlaps."""
    rows = dequantized(output[0], quantization).T
    classes, scores = rows[:, 4:].argmax(axis=1), rows[:, 4:].max(axis=1)
    chosen = scores >= THRESHOLD
    return suppress(rows[chosen], classes[chosen], scores[chosen])


def tuned(output, quantization):
    """The same, but it looks for the best class only in the rows that are left."""
    table = dequantized(output[0], quantization)
    rows = table[:, table[4:].max(axis=0) >= THRESHOLD].T
    return suppress(rows, rows[:, 4:].argmax(axis=1), rows[:, 4:].max(axis=1))


def measure(runtime, real, quantization):
    executor = executor_giving(runtime, quantization.quantize(real) if quantization else real, quantization)
    output = executor.get_output()
    ways = {
        "tensord": lambda: executor.detections(threshold=THRESHOLD, iou=IOU),
        "usual": lambda: usual(output, quantization),
        "tuned": lambda: tuned(output, quantization),
    }
    for ours, (index, _, (x, y, width, height)) in zip(ways["tensord"](), ways["usual"](), strict=True):
        assert ours.index == index and overlap(ours.box, (x, y, x + width, y + height)) > 0.95
    times = {name: timing.median for name, timing in interleave(ways, rounds=10, calls=30).items()}
    ratios = (times["tensord"] / times[name] for name in ("usual", "tuned"))
    return [
        output.dtype,
        *(f"{time * 1e6:.0f}" for time in times.values()),
        *(f"{ratio:.2f}" for ratio in ratios),
    ]


def main():
    cv2.setNumThreads(1)
    with tensord.launch() as runtime:
        real = real_output(runtime)
        rows = [measure(runtime, real, quantization) for quantization in (INT8, None)]
    print(f"numpy {np.__version__}, OpenCV {cv2.__version__}, median of 300\n")
    print(
        table(["output", "tensord, µs", "usual, µs", "tuned, µs", "ratio to usual", "ratio to tuned"], rows)
    )


if __name__ == "__main__":
    main()
