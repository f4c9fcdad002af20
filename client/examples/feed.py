"""Feed a camera whose source is "program" with NV12 frames from a pipe:

ffmpeg -v error -re -i FILE -vf scale=1280:720:out_color_matrix=bt601,format=nv12 -f rawvideo - |
    python feed.py CAMERA
"""

import sys

import tensord

with tensord.connect() as runtime, runtime.feed(sys.argv[1], 1280, 720, "nv12") as feed:
    while True:
        frame = feed.acquire()
        if sys.stdin.buffer.readinto(frame.array) < frame.array.nbytes:
            break
        feed.submit(frame)
