"""From a 1080p frame to a 320x320 input: our C pass beside OpenCV, one thread each."""

import itertools

import cv2
import numpy as np

from tensord._preprocess import plan
from tensord_native.frames import Converter, instruction_sets
from tensord_shm.protocol.frames import FrameLayout
from tensord_shm.specs import Metadata, PortSpec
from tests.benchmarks.measure import interleave, table
from tests.support.pictures import frame_bytes, photo

SIDE = 320
FILTERS = {"bilinear": cv2.INTER_LINEAR, "area": cv2.INTER_AREA}
CASES = [
    # format, filter, dtype, and how many frames take turns
    ("nv12", "bilinear", "uint8", 1),
    ("nv12", "bilinear", "uint8", 32),
    ("nv12", "bilinear", "float32", 1),
    ("nv12", "area", "uint8", 1),
    ("i420", "bilinear", "uint8", 1),
    ("yuyv", "bilinear", "uint8", 1),
    ("bgr", "bilinear", "uint8", 1),
]


def opencv(layout, filter, tensor):
    """The quickest usual way: every array is reused, and BGR is resized before it is reordered."""
    rgb, small = np.empty((layout.height, layout.width, 3), np.uint8), np.empty((SIDE, SIDE, 3), np.uint8)
    code = getattr(
        cv2, "COLOR_BGR2RGB" if layout.format == "bgr" else f"COLOR_YUV2RGB_{layout.format.upper()}"
    )
    shape = (-1, layout.width) if len(layout.strides) > 1 else (layout.height, layout.width, -1)
    pixels = tensor[0] if tensor.dtype == np.uint8 else np.empty_like(small)

    def convert(frame):
        if layout.format == "bgr":
            cv2.resize(frame.reshape(shape), (SIDE, SIDE), small, interpolation=FILTERS[filter])
            cv2.cvtColor(small, code, pixels)
        else:
            cv2.cvtColor(frame.reshape(shape), code, rgb)
            cv2.resize(rgb, (SIDE, SIDE), pixels, interpolation=FILTERS[filter])
        if tensor.dtype == np.float32:
            np.multiply(pixels.transpose(2, 0, 1), np.float32(1 / 255), out=tensor[0])

    return convert


def tensord(layout, filter, tensor):
    """Planned anew for each frame, as by set_input_frame."""
    port = PortSpec(name="image", dtype=tensor.dtype.name, shape=tensor.shape, default_shape=tensor.shape)
    metadata, converter = Metadata(scale=(1 / 255,) if tensor.dtype == np.float32 else None), Converter()

    def convert(frame):
        record = plan(layout, port, port.shape, metadata, filter=filter).record
        converter.convert(record, frame.ctypes.data, frame.nbytes, tensor.ctypes.data, tensor.nbytes)

    return convert


def measure(rgb, format, filter, dtype, frame_count):
    layout = FrameLayout.create(1920, 1080, format)
    first = frame_bytes(rgb, layout)
    frames = itertools.cycle([first.copy() for _ in range(frame_count)])
    shape = (1, SIDE, SIDE, 3) if dtype == "uint8" else (1, 3, SIDE, SIDE)
    ours, theirs = np.empty(shape, dtype), np.empty(shape, dtype)
    ways = {"tensord": tensord(layout, filter, ours), "opencv": opencv(layout, filter, theirs)}
    times = interleave(
        {name: lambda way=way: way(next(frames)) for name, way in ways.items()}, rounds=10, calls=20
    )
    levels = np.abs(ours.astype(float) - theirs).mean() * (1 if dtype == "uint8" else 255)
    return [
        format if frame_count == 1 else f"{format}, {frame_count} frames in turn",
        filter,
        "uint8 NHWC" if dtype == "uint8" else "float32 NCHW",
        f"{times['tensord'].median * 1e3:.2f}",
        f"{times['opencv'].median * 1e3:.2f}",
        f"{times['tensord'].median / times['opencv'].median:.2f}",
        f"{levels:.2f}",
    ]


def main():
    cv2.setNumThreads(1)
    rgb = photo("cat_1080p.jpg")
    print(f"1080p to {SIDE}x{SIDE}, {instruction_sets()[0]}, OpenCV {cv2.__version__}, median of 200\n")
    header = ["frame", "filter", "input", "tensord, ms", "OpenCV, ms", "ratio", "mean difference, levels"]
    print(table(header, [measure(rgb, *case) for case in CASES]))


if __name__ == "__main__":
    main()
