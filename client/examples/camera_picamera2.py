"""Detect objects with a Raspberry Pi camera: python camera_picamera2.py MODEL

Untested: this has never run with a camera.
"""

import sys

from picamera2 import Picamera2

import tensord

with Picamera2() as camera, tensord.connect() as runtime:
    camera.configure(camera.create_preview_configuration({"format": "YUV420", "size": (1280, 720)}))
    main = camera.stream_configuration("main")
    # Rows may be padded, and a preview's colour space is sYCC: the BT.601 matrix at full range.
    model = runtime.compile(sys.argv[1])
    stream = model.create_stream(*main["size"], "i420", stride=main["stride"], full_range=True)
    camera.start()
    while True:
        stream.put(camera.capture_array("main"))
        if result := stream.get(timeout=0):
            print(result.sequence, result.detections())
