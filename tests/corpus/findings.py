"""What each detector finds in five photos on LiteRT or ONNX Runtime, fed and read with OpenCV and numpy.

The table is model-labelled: an oracle for our own fitting and decoding, and not the truth about the photos.
"""

import json
from dataclasses import dataclass

import cv2
import numpy as np
import onnxruntime
from ai_edge_litert.interpreter import Interpreter
from PIL import Image

from tests.support.expected import THRESHOLD

_PHOTOS = ("pets.jpg", "astronaut.png", "cat_720p.jpg", "coffee.png", "grace_hopper.bmp")
_OVERLAP = 0.45
_COCO = "labels/coco_90.txt"


@dataclass(frozen=True)
class _Detector:
    name: str
    head: str
    labels: str | tuple = ()
    """The names that the file itself carries, or a file of the corpus that has the same."""


_DETECTORS = (
    _Detector("yolov8n_416_int8.tflite", "v8", _COCO),
    _Detector("yolo11n_416_int8.tflite", "v8", _COCO),
    _Detector("yolo11n_person_256_int8.tflite", "v8"),
    _Detector("yolov8n_pose_256_int8.tflite", "pose"),
    _Detector("yolov8n_seg_256_int8.tflite", "segment", _COCO),
    _Detector("yolov8n_320_dynamic_range.tflite", "v8", _COCO),
    _Detector("yolo26n_640_dynamic_range.tflite", "end_to_end", _COCO),
    _Detector("yolov5n_640_int8.tflite", "v5"),
    _Detector("yolo26n_person_256_qdq.onnx", "v8", ("item",)),
    _Detector("yolo26n_pose_256_qdq.onnx", "pose", ("person",)),
    _Detector("yolov8n_640_dynamic_int8.onnx", "v8", _COCO),
    _Detector("yolox_nano_416_float.onnx", "yolox"),
    _Detector("derived_yolov8n_640_float.onnx", "v8", _COCO),
)


def table(corpus):
    coco = [name for name in (corpus / _COCO).read_text().splitlines() if name != "n/a"]
    lines = ["model\timage\tfound\n"]
    for detector in _DETECTORS:
        path = corpus / "detectors" / detector.name
        side, run = _on_litert(path) if path.suffix == ".tflite" else _on_onnx_runtime(path)
        labels = coco if detector.labels == _COCO else detector.labels
        for photo in _PHOTOS:
            rgb = np.asarray(Image.open(corpus / "images" / photo).convert("RGB"))
            found = [
                each | ({"label": labels[each["index"]]} if labels else {})
                for each in _objects(rgb, detector.head, side, run)
            ]
            lines.append(f"{detector.name}\timages/{photo}\t{json.dumps(found)}\n")
    return "".join(lines).encode()


def _on_litert(path):
    """The side of the input, and a function from an HWC picture to the outputs in real numbers."""
    interpreter = Interpreter(str(path))
    interpreter.allocate_tensors()
    [port] = interpreter.get_input_details()

    def real(output):
        values, (scale, zero) = interpreter.get_tensor(output["index"])[0], output["quantization"]
        return (values.astype("f4") - zero) * (scale or 1)

    def run(picture):
        scale, zero = port["quantization"]
        values = np.rint(picture / scale + zero) if scale else picture
        interpreter.set_tensor(port["index"], values.astype(port["dtype"])[None])
        interpreter.invoke()
        return sorted(map(real, interpreter.get_output_details()), key=np.ndim)

    return port["shape"][1], run


def _on_onnx_runtime(path):
    options = onnxruntime.SessionOptions()
    # Its fused int8 kernels saturate on an x86 processor without VNNI.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    session = onnxruntime.InferenceSession(path, options)
    [port] = session.get_inputs()

    def run(picture):
        return [output[0] for output in session.run(None, {port.name: picture.transpose(2, 0, 1)[None]})]

    return port.shape[2], run


def _objects(rgb, head, side, run):
    size = np.array(rgb.shape[1::-1])
    zoom = side / size.max()
    fitted = np.rint(size * zoom).astype(int)
    corner = np.zeros(2, int) if head == "yolox" else (side - fitted) // 2
    inside = np.s_[corner[1] : corner[1] + fitted[1], corner[0] : corner[0] + fitted[0]]
    canvas = np.full((side, side, 3), 114, np.float32)
    canvas[inside] = cv2.resize(rgb, fitted, interpolation=cv2.INTER_LINEAR)
    output, *prototypes = run(canvas[..., ::-1] if head == "yolox" else canvas / 255)
    boxes, scores, extras = _rows(output, head, side)
    unit = (
        side if boxes.max() < 4 else 1
    )  # Some exporters give fractions of the input, and others its pixels.
    boxes, classes, scores = boxes * unit, scores.argmax(1), scores.max(1)
    rectangles = np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]])
    kept = cv2.dnn.NMSBoxesBatched(
        rectangles, scores, classes, THRESHOLD, 1 if head == "end_to_end" else _OVERLAP
    )
    for row in kept:
        box = np.rint((boxes[row].reshape(2, 2) - corner) / zoom).clip(0, size).astype(int).ravel()
        found = {"index": int(classes[row]), "score": round(float(scores[row]), 2), "box": box.tolist()}
        if head == "pose":
            points = extras[row].reshape(-1, 3)
            places = (points[:, :2] * unit - corner) / zoom
            found["keypoints"] = np.hstack([places, points[:, 2:]]).round(2).tolist()
        if head == "segment":
            mask = cv2.resize(cv2.resize(prototypes[0] @ extras[row], (side, side))[inside], size)
            found["mask_pixels"] = int(np.count_nonzero(mask[box[1] : box[3], box[0] : box[2]] > 0))
        yield found


def _rows(output, head, side):
    """For each candidate: its corners, a score for each class, and its keypoints or mask coefficients."""
    if head == "end_to_end":
        return output[:, :4], np.eye(80)[output[:, 5].astype(int)] * output[:, 4:5], None
    if head in ("v5", "yolox"):
        rows, scores, extras = output, output[:, 4:5] * output[:, 5:], None
    else:
        rows = output.T
        end = rows.shape[1] - {"v8": 0, "pose": 17 * 3, "segment": 32}[head]
        scores, extras = rows[:, 4:end], rows[:, end:]
    centres, sides = rows[:, :2], rows[:, 2:4]
    if head == "yolox":
        cells = np.array(
            [(x, y, step) for step in (8, 16, 32) for y, x in np.ndindex(side // step, side // step)]
        )
        centres, sides = (centres + cells[:, :2]) * cells[:, 2:], np.exp(sides) * cells[:, 2:]
    return np.hstack([centres - sides / 2, centres + sides / 2]), scores, extras
