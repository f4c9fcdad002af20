"""Pictures for `tensord run`, and what its JSON lines say of them."""

import numpy as np

from tensord_daemon.cli.demo.scene import HEIGHT, WIDTH, DigitScene


def digit_pictures(count):
    """Square RGB pictures, and the digit in each."""
    scene, frame = DigitScene(1), np.empty((HEIGHT * 3 // 2, WIDTH), np.uint8)
    margin = (WIDTH - HEIGHT) // 2
    drawn = [(scene.draw(frame), frame[:HEIGHT:4, margin:-margin:4].copy()) for _ in range(count)]
    return [np.dstack([gray] * 3) for _, gray in drawn], [digit for digit, _ in drawn]


def best(line):
    return line["classes"][0]["index"]


def boxes(line):
    return [(found["label"], found["box"]) for found in line["detections"]]
