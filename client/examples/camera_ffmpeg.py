"""Detect objects in frames that ffmpeg pipes straight into shared memory.

python camera_ffmpeg.py MODEL FILE_OR_URL
"""

import subprocess
import sys
import threading

import tensord

WIDTH, HEIGHT = 1280, 720
SCALE = f"scale={WIDTH}:{HEIGHT}:out_color_matrix=bt601:out_range=tv,format=nv12"
COMMAND = ["ffmpeg", "-nostdin", "-v", "error", "-re", "-i", sys.argv[2], "-vf", SCALE, "-f", "rawvideo", "-"]


def feed(stream, pipe):
    while pipe.readinto((frame := stream.acquire()).array) == frame.nbytes:
        stream.submit(frame)
    stream.finish()


with tensord.connect() as runtime:
    stream = runtime.compile(sys.argv[1]).create_stream(WIDTH, HEIGHT, "nv12")
    ffmpeg = subprocess.Popen(COMMAND, stdout=subprocess.PIPE)
    threading.Thread(target=feed, args=(stream, ffmpeg.stdout), daemon=True).start()
    for result in stream:
        print(result.sequence, result.detections())
    print(f"{stream.done} frames done, {stream.dropped} dropped")
sys.exit(ffmpeg.wait())
