"""Given the same model and arguments, libtensord sends the Python client's bytes and gives its answers."""

import contextlib

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tensord
from tensord_shm.protocol import frames, runs
from tensord_shm.specs import PortSpec, QuantParams
from tests.client.c.puppet import Puppet

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # Python doubts the normalisations drawn here.
CONVERSION = slice(runs.REQUEST.size + 8, runs.REQUEST.size + runs.FRAME.size)


class Pair:
    """Both clients, connected to one puppet."""

    def __init__(self, c, puppet, c_runtime, runtime):
        self.c, self.puppet, self._c_runtime, self._runtime = c, puppet, c_runtime, runtime

    def compare(self, read_in_python, read_in_c, frame=None, **options):
        """What each client makes of a run, or the class of its error."""
        outcomes = []
        for run, read in ((self._run_in_python, read_in_python), (self._run_in_c, read_in_c)):
            try:
                with contextlib.ExitStack() as stack:
                    outcomes.append(read(run(stack, frame, options)))
            except tensord.Error as error:
                outcomes.append(type(error))
        return outcomes

    def _run_in_python(self, stack, frame, options):
        model = stack.enter_context(self._runtime.compile(b"model"))
        executor = stack.enter_context(model.create_executor(burst=True))
        if frame:
            executor.set_input_frame(stack.enter_context(self._runtime.allocate_frame(**frame)), **options)
        executor.run()
        return executor

    def _run_in_c(self, stack, frame, options):
        c = self.c
        executor = stack.enter_context(c.executor(self._c_runtime, b"model"))
        if frame:
            layout, nbytes = c_frame(c, **frame)
            memory = stack.enter_context(c.handle("memory", "allocate_memory", self._c_runtime, nbytes))
            fields = c_options(c, **options)
            c.executor_set_input_frame(executor, 0, memory, layout, c.struct("frame_options", **fields))
        c.executor_run(executor, -1)
        return executor


def c_frame(c, *, format, matrix="bt601", stride=None, **fields):
    fields.setdefault("strides", [stride or 0])
    frame = c.struct("frame", format=c.constant(format), matrix=c.constant(matrix), **fields)
    nbytes = c.ffi.new("size_t *")
    c.frame_complete(frame, nbytes)
    return frame, nbytes[0]


def c_options(c, crop=None, fit=None, filter="bilinear", channel_order=None, pad=None, mean=None, scale=None):
    return {
        "crop": c.ffi.new("tensord_box *", crop) if crop else c.ffi.NULL,
        "fit": c.constant(f"fit_{fit or 'auto'}"),
        "filter": c.constant(f"filter_{filter}"),
        "channel_order": c.constant(f"order_{channel_order or 'default'}"),
        "pad": pad or 0,
        "has_pad": pad is not None,
        "mean_count": len(mean or ()),
        "mean": c.ffi.new("double[]", mean or 1),
        "scale_count": len(scale or ()),
        "scale": c.ffi.new("double[]", scale or 1),
    }


@pytest.fixture(scope="module")
def pair(c):
    with (
        Puppet() as puppet,
        c.runtime(puppet.runtime_dir) as c_runtime,
        tensord.connect(puppet.runtime_dir) as runtime,
    ):
        yield Pair(c, puppet, c_runtime, runtime)


def port(name, dtype, shape, quantization=None):
    return PortSpec(name=name, dtype=dtype, shape=shape, default_shape=shape, quantization=quantization)


def seeded(examples):
    """Gives the test a generator of numpy's, which draws far more cheaply than strategies do."""
    return lambda test: settings(max_examples=examples)(
        given(chance=st.integers(0).map(np.random.default_rng))(test)
    )


def pick(chance, *choices):
    return choices[chance.integers(len(choices))]


def draw_frame(chance):
    width, height = chance.integers(1, 700, 2).tolist()
    return {
        "width": width + width % 2 * pick(chance, 0, 1, 1),
        "height": height,
        "format": pick(chance, *frames.FORMATS),
        "stride": pick(chance, None, None, 4 * width + 5),
        "matrix": pick(chance, *frames.MATRICES),
        "full_range": pick(chance, False, True),
    }


def draw_placement(chance, frame):
    (x0, x1), (y0, y1) = (
        sorted(chance.integers(0, frame[side] + 2, 2).tolist()) for side in ("width", "height")
    )
    return {
        "crop": pick(chance, None, (x0, y0, x1, y1)),
        "fit": pick(chance, None, "stretch", "letterbox", "center_crop", "top_left"),
    }


@seeded(150)
def test_frames_are_laid_out_alike(c, chance):
    frame = draw_frame(chance)
    planes = len(frames.planes(1, 1, frame["format"]))
    if pick(chance, False, True):
        frame["stride"] = None
        frame["strides"] = chance.integers(1, pick(chance, 5000, 5000, 2**24), planes).tolist()
        frame["offsets"] = chance.integers(1, pick(chance, 10**6, 2**32), planes).tolist()
    try:
        layout = frames.FrameLayout.create(**frame)
    except tensord.InvalidArgumentError:
        with pytest.raises(tensord.InvalidArgumentError):
            c_frame(c, **frame)
    else:
        made, nbytes = c_frame(c, **frame)
        assert (tuple(made.strides)[:planes], tuple(made.offsets)[:planes]) == (
            layout.strides,
            layout.offsets,
        )
        assert nbytes == layout.nbytes


@seeded(120)
@pytest.mark.filterwarnings("ignore:scale multiplies")
def test_a_frame_gets_the_same_conversion_record(pair, chance):
    def per_channel(usual, largest):
        values = (
            [None] * 5
            + [(usual,)] * 3
            + [tuple(chance.uniform(-largest, largest, count).tolist()) for count in (1, 1, 3, 3)]
        )
        return pick(chance, *values * 5, (1.0, 2.0), (1e38,))

    width, height = chance.integers(2, 300, 2).tolist()
    channels, dtype = pick(chance, 1, 3, 3, 3), pick(chance, *frames.TENSOR_DTYPES * 5, "int32")
    shape = pick(
        chance,
        *[(1, height, width, channels), (1, channels, height, width), (height, width, channels)] * 5,
        (2, 3),
    )
    quantization = pick(
        chance,
        None,
        QuantParams((1 / 128,), (128 if dtype == "uint8" else 0,)),
        QuantParams((chance.uniform(0.001, 1),), (3,)),
        QuantParams(tuple(chance.uniform(0.001, 1, 3)), (1, 2, 3), axis=-1),
    )
    pair.puppet.outputs = []
    pair.puppet.serve_model(
        [port("image", dtype, shape, quantization)],
        [],
        mean=per_channel(127.5, 255),
        scale=per_channel(1 / 127.5, 1),
        channel_order=pick(chance, None, "rgb", "bgr"),
        fit=pick(chance, None, "letterbox", "top_left"),
        pad=pick(chance, None, 114),
    )
    frame = draw_frame(chance)

    def conversion(_):
        return pair.puppet.records[-1][CONVERSION].hex(" ", 4)

    expected, found = pair.compare(
        *(conversion, conversion, frame),
        **draw_placement(chance, frame),
        filter=pick(chance, *frames.FILTERS),
        channel_order=pick(chance, None, "rgb", "bgr"),
        pad=pick(chance, None, 0, int(chance.integers(260))),
        mean=per_channel(0.0, 255),
        scale=per_channel(1 / 255, 1),
    )
    assert found == expected


def serve_outputs(puppet, chance, arrays, dtype, labels):
    """Stores reals as `dtype`, if that is uint8 with a quantization that spans them."""
    ports, puppet.outputs = [], []
    for index, array in enumerate(arrays):
        quantization = None
        if dtype == "uint8":
            whole = np.array_equal(array, np.rint(array))
            step = 1.0 if whole else max(np.abs(array).max(), 0.1) / 127
            channels = pick(chance, 1, 1, array.shape[-1])
            quantization = QuantParams((step,) * channels, (128,) * channels, axis=-1, signed=False)
        puppet.outputs.append(quantization.quantize(array) if quantization else array.astype(dtype))
        ports.append(port(f"output{index}", dtype, array.shape, quantization))
    if dtype != "uint8" and chance.random() < 0.05:
        puppet.outputs[0].flat[0] = np.nan
    puppet.serve_model([port("image", "uint8", (1, 200, 320, 3))], ports, labels=labels)


def assert_same_answers(expected, found):
    if isinstance(expected, list):
        answers = map(msgspec.structs.astuple, expected)
        expected = [answer[:4] for answer in answers]
    assert found == expected


@seeded(100)
def test_top_k_gives_the_same_classes(pair, chance):
    count, k = pick(chance, 1, 2, 10, 10, 1001), pick(chance, 1, 5, 20)
    scores = chance.random(pick(chance, *[(count,), (1, count), (1, count, 1)] * 4, (2, count)))
    scores = pick(chance, scores, scores.round(1), scores * 20 - 10, scores * 1.0011)
    labels = tuple(f"class {index}" for index in range(count))
    labels = pick(chance, (), labels, labels, labels[1:], ("other", *labels))
    serve_outputs(
        pair.puppet, chance, [scores], pick(chance, "uint8", "float16", "float32", "float64"), labels
    )
    assert_same_answers(
        *pair.compare(
            lambda executor: executor.top_k(k),
            lambda executor: pair.c.answers("classification", "executor_top_k", executor, capacity=k),
        )
    )


@seeded(100)
def test_ssd_gives_the_same_detections(pair, chance):
    rows = pick(chance, 1, 10, 40)
    corners = chance.uniform(-0.2, 0.9, (1, rows, 2))
    boxes = np.concatenate(
        [corners, corners + chance.uniform(-0.05, 0.7, (1, rows, 2)) ** pick(chance, 1, 7)], 2
    )
    classes = chance.integers(-1, 4, (1, rows)) + pick(chance, *[0.0] * 15, 0.5)
    scores = chance.random((1, rows)).round(pick(chance, 1, 6)) * pick(chance, *[1] * 15, 3)
    count = np.array([pick(chance, *[rows, rows // 2] * 8, rows + 1)], float)
    arrays = pick(
        chance,
        [boxes, classes, scores, count],
        [scores, boxes, count, classes],
        [boxes, scores, classes, count],
    )
    labels = pick(chance, (), ("person", "", "dog"))
    serve_outputs(pair.puppet, chance, arrays, pick(chance, "uint8", "float32", "float32"), labels)
    frame = draw_frame(chance)
    threshold, iou = pick(chance, 0, 0.3, 0.5), pick(chance, 0, 0.1, 0.45, 1)
    assert_same_answers(
        *pair.compare(
            lambda executor: executor.detections(threshold=threshold, iou=iou),
            lambda executor: pair.c.answers(
                "detection", "executor_detections", executor, threshold, iou, capacity=rows
            ),
            pick(chance, None, frame, frame),
            **draw_placement(chance, frame),
        )
    )
