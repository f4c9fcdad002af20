"""What each detector of the corpus finds in each photo, when it is fed and read as its publisher describes."""

import csv
import json

import numpy as np
from PIL import Image

from tests.support.needs import CORPUS, corpus

TABLE = "detectors/EXPECTED.tsv"
THRESHOLD = 0.5
NEAR_THRESHOLD = 0.15
"""The scores of a quantized model move by about this much with the way that the photo is resized."""
ROUNDING_SHOWS = {"yolov8n_pose_256_int8.tflite": "litert", "yolo26n_pose_256_qdq.onnx": "onnxruntime"}
"""In one photo, `native` puts a keypoint of these just over 2% of the picture from where the runtime that made the
table does, since the two round differently. That photo's keypoints are checked on that runtime."""


def models():
    """Names to parametrize over. Without the corpus, one for which `rows_of` skips."""
    if not (CORPUS / TABLE).exists():
        return ["none"]
    return list(dict.fromkeys(row["model"] for row in rows(CORPUS / TABLE)))


def rows_of(model):
    """The photos' paths, each with the objects in it."""
    return {corpus(row["image"]): row["found"] for row in rows(corpus(TABLE)) if row["model"] == model}


def assert_matches(found, expected, photo):
    """Each object is a dict with index, label, score and box, and perhaps keypoints and mask_pixels."""
    left = list(found)
    for wanted in expected:
        alike = [each for each in left if each["index"] == wanted["index"]]
        match = max(alike, key=lambda each: _overlap(each["box"], wanted["box"]), default=None)
        if match is None or _overlap(match["box"], wanted["box"]) < 0.8:
            assert wanted["score"] < THRESHOLD + NEAR_THRESHOLD, (
                f"{photo.name}: {wanted} is not among {found}"
            )
            continue
        left.remove(match)
        assert match["label"] == wanted.get("label", match["label"])
        if "keypoints" in wanted:
            points, true_points = np.array(match["keypoints"]), np.array(wanted["keypoints"])
            errors = np.abs(points - true_points)[true_points[:, 2] >= THRESHOLD, :2]
            assert errors.max() <= 0.02 * max(Image.open(photo).size), f"{photo.name}: {errors}"
        if "mask_pixels" in wanted:
            assert abs(match["mask_pixels"] / wanted["mask_pixels"] - 1) <= 0.15, f"{photo.name}: {match}"
    assert all(each["score"] < THRESHOLD + NEAR_THRESHOLD for each in left), f"{photo.name}: also {left}"


def rows(path):
    with path.open() as table:
        lines = csv.DictReader(table, delimiter="\t", quoting=csv.QUOTE_NONE)
        return [row | {"found": json.loads(row["found"])} for row in lines]


def _overlap(first, second):
    sides = np.minimum(first[2:], second[2:]) - np.maximum(first[:2], second[:2])
    common = np.prod(sides.clip(0))
    return common / (sum(np.prod(np.subtract(box[2:], box[:2])) for box in (first, second)) - common)
