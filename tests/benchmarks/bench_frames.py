"""From a 1080p frame to a 320x320 input: through the daemon, beside OpenCV in the caller's own process."""

import itertools

import cv2
import numpy as np

import tensord
from tensord._preprocess import plan
from tensord_native.frames import Converter, instruction_sets
from tensord_shm.protocol.frames import FrameLayout
from tensord_shm.specs import Metadata, PortSpec
from tests.benchmarks.measure import interleave, table
from tests.benchmarks.stand_in import first_element
from tests.support.pictures import frame_bytes, photo

WIDTH, HEIGHT, SIDE = 1920, 1080, 320
SHAPES = {"uint8": (1, SIDE, SIDE, 3), "float32": (1, 3, SIDE, SIDE)}
FILTERS = {"bilinear": cv2.INTER_LINEAR, "area": cv2.INTER_AREA}
OTHER_CASES = [
    ("nv12", "bilinear", "float32"),
    ("nv12", "area", "uint8"),
    ("i420", "bilinear", "uint8"),
    ("yuyv", "bilinear", "uint8"),
    ("bgr", "bilinear", "uint8"),
]

# Each way gives a function that converts a frame, and the tensor that it fills.


def opencv(format, filter, dtype):
    """The quickest usual way: every array is reused, and BGR is resized before it is reordered."""
    rgb, small = np.empty((HEIGHT, WIDTH, 3), np.uint8), np.empty((SIDE, SIDE, 3), np.uint8)
    code = getattr(cv2, "COLOR_BGR2RGB" if format == "bgr" else f"COLOR_YUV2RGB_{format.upper()}")
    tensor = np.empty(SHAPES[dtype], dtype)
    pixels = tensor[0] if dtype == "uint8" else np.empty_like(small)

    def convert(frame, array):
        if format == "bgr":
            cv2.resize(array, (SIDE, SIDE), small, interpolation=FILTERS[filter])
            cv2.cvtColor(small, code, pixels)
        else:
            cv2.cvtColor(array, code, rgb)
            cv2.resize(rgb, (SIDE, SIDE), pixels, interpolation=FILTERS[filter])
        if dtype == "float32":
            np.multiply(pixels.transpose(2, 0, 1), np.float32(1 / 255), out=tensor[0])

    return convert, tensor


def through_the_daemon(runtime, filter, dtype, *, burst):
    model = runtime.compile(first_element(SHAPES[dtype], dtype), device="native")
    executor = model.create_executor(burst=burst)
    scale = 1 / 255 if dtype == "float32" else None

    def convert(frame, array):
        executor.set_input_frame(frame, filter=filter, scale=scale)
        executor.run()

    return convert, executor.get_input()


def c_pass(format):
    """The worker's part, in this process."""
    tensor, converter = np.empty(SHAPES["uint8"], np.uint8), Converter()
    port = PortSpec(name="image", dtype="uint8", shape=tensor.shape, default_shape=tensor.shape)
    record = plan(FrameLayout.create(WIDTH, HEIGHT, format), port, port.shape, Metadata()).record

    def convert(frame, array):
        converter.convert(record, array.ctypes.data, array.nbytes, tensor.ctypes.data, tensor.nbytes)

    return convert, tensor


def frames_of(runtime, format, count):
    """Each with its array."""
    picture = frame_bytes(photo("cat_1080p.jpg"), FrameLayout.create(WIDTH, HEIGHT, format))
    frames = [runtime.allocate_frame(WIDTH, HEIGHT, format) for _ in range(count)]
    for frame in frames:
        frame.array[...] = picture.reshape(frame.array.shape)
    return [(frame, frame.array) for frame in frames]


def medians(ways, frames, *, rounds=15, pause=0.0):
    turns = itertools.cycle(frames)
    calls = {name: lambda convert=convert: convert(*next(turns)) for name, (convert, _) in ways.items()}
    for call in calls.values():
        for _ in frames:  # The worker's first look at a frame maps its pages.
            call()
    return {
        name: timing.median
        for name, timing in interleave(calls, rounds=rounds, calls=20, pause=pause).items()
    }


def nv12(runtime):
    ways = {
        "OpenCV": opencv("nv12", "bilinear", "uint8"),
        "tensord, burst": through_the_daemon(runtime, "bilinear", "uint8", burst=True),
        "tensord, ZeroMQ": through_the_daemon(runtime, "bilinear", "uint8", burst=False),
        "its C pass alone": c_pass("nv12"),
    }
    frames = frames_of(runtime, "nv12", 32)
    columns = medians(ways, frames[:1]), medians(ways, frames), medians(ways, frames, rounds=8, pause=0.005)
    rows = [
        [name, *(f"{times[name] * 1e3:.2f} ({times[name] / times['OpenCV']:.2f}×)" for times in columns)]
        for name in ways
    ]
    return table(["NV12 to uint8, ms", "one frame", "32 frames in turn", "the same, paced"], rows)


def other_case(runtime, format, filter, dtype):
    ways = {
        "ours": through_the_daemon(runtime, filter, dtype, burst=True),
        "theirs": opencv(format, filter, dtype),
    }
    times = medians(ways, frames_of(runtime, format, 1), rounds=10)
    (_, ours), (_, theirs) = ways.values()
    levels = np.abs(ours.astype(float) - theirs).mean() * (1 if dtype == "uint8" else 255)
    return [
        *(format, filter, "uint8 NHWC" if dtype == "uint8" else "float32 NCHW"),
        *(f"{seconds * 1e3:.2f}" for seconds in times.values()),
        *(f"{times['ours'] / times['theirs']:.2f}", f"{levels:.2f}"),
    ]


def main():
    cv2.setNumThreads(1)
    print(f"{instruction_sets()[0]}, OpenCV {cv2.__version__}\n")
    with tensord.launch() as runtime:
        print(nv12(runtime), end="\n\n")
        header = [
            "one frame",
            "filter",
            "input",
            "tensord, burst, ms",
            "OpenCV, ms",
            "ratio",
            "mean difference, levels",
        ]
        print(table(header, [other_case(runtime, *case) for case in OTHER_CASES]))


if __name__ == "__main__":
    main()
