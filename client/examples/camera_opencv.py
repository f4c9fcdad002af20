"""Detect objects in what OpenCV captures: python camera_opencv.py MODEL [CAMERA_NUMBER | FILE | URL]"""

import sys

import cv2

import tensord

source = sys.argv[2] if len(sys.argv) > 2 else "0"
capture = cv2.VideoCapture(int(source) if source.isdigit() else source)
grabbed, picture = capture.read()
if not grabbed:
    sys.exit(f"cannot read from {source}")
height, width, _ = picture.shape

with tensord.connect() as runtime:
    stream = runtime.compile(sys.argv[1]).create_stream(width, height, "bgr")
    # Nothing in this loop waits for the model, so frames never pile up in the camera's queue.
    while grabbed:
        stream.put(picture)
        if result := stream.get(timeout=0):
            print(result.sequence, result.detections())
        grabbed, picture = capture.read()
    stream.finish()
    for result in stream:
        print(result.sequence, result.detections())
