"""Find objects, then classify each, all from one frame.

python detect_then_classify.py DETECTOR CLASSIFIER PHOTO
"""

import sys

import numpy as np
from PIL import Image

import tensord

photo = Image.open(sys.argv[3]).convert("RGB")

with tensord.connect() as runtime:
    detector = runtime.compile(sys.argv[1]).create_executor()
    classifier = runtime.compile(sys.argv[2]).create_executor()
    frame = runtime.allocate_frame(photo.width, photo.height, "rgb")
    frame.array[...] = np.asarray(photo)  # The only copy. Both models read this memory.

    detector.set_input_frame(frame, filter="area")
    detector.run()
    for found in detector.detections():
        classifier.set_input_frame(frame, crop=found.box, filter="area")
        classifier.run()
        (best,) = classifier.top_k(1)
        print(f"{found.label} at {found.box}: {best.label} ({best.score:.0%})")
