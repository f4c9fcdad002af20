"""Frame layouts, their arrays, and what is planned for an input."""

import struct

import numpy as np
import pytest

from tensord._answers.fitting import image_of
from tensord._preprocess import frame_array, plan
from tensord_shm.errors import BufferTooSmallError, InvalidArgumentError
from tensord_shm.protocol.frames import FrameLayout
from tensord_shm.specs import Metadata, PortSpec, QuantParams

HD = FrameLayout.create(1920, 1080, "nv12")


def port(shape=(1, 320, 320, 3), dtype="uint8", quantization=None, name="image"):
    return PortSpec(name=name, dtype=dtype, shape=shape, default_shape=shape, quantization=quantization)


def planned(port, metadata=None, **options):
    return plan(HD, port, port.shape, metadata or Metadata(), **options)


def gain_and_bias(conversion):
    return pytest.approx(struct.unpack_from("<f8xf", conversion.record, 80), rel=1e-6)


def test_the_record_is_laid_out_as_documented():
    layout = FrameLayout.create(
        640, 480, "i420", strides=(704, 352, 384), offsets=(16, 400_000, 500_000), matrix="bt709"
    )
    target = port((1, 3, 96, 128), "float16")
    options = {"filter": "area", "channel_order": "bgr", "pad": 114, "mean": (1, 2, 3), "scale": 0.5}
    record = plan(layout, target, target.shape, Metadata(), crop=(8, 4, 108, 104), fit="letterbox", **options)
    assert record.record == bytes.fromhex(
        "02 01 00 01 01 01 02 72  80020000 e0010000  c0020000 60010000 80010000  10000000 801a0600 20a10700"
        "08000000 04000000 6c000000 68000000  80000000 60000000  10000000 00000000 70000000 60000000"
        "0000003f 0000003f 0000003f  000000bf 000080bf 0000c0bf"
    )


@pytest.mark.parametrize(
    ("arguments", "options", "shape", "nbytes"),
    [
        ((640, 480, "nv12"), {}, (720, 640), 460_800),
        ((640, 480, "i420"), {"stride": 704}, (720, 704), 506_880),
        ((5, 3, "nv21"), {}, (5, 6), 30),
        ((5, 3, "i420"), {}, (5, 6), 30),
        ((5, 3, "i420"), {"stride": 5}, (27,), 27),
        ((1920, 1080, "nv12"), {"offsets": (0, 1920 * 1088)}, (1628, 1920), 1628 * 1920),
        ((8, 4, "nv12"), {"strides": (8, 16)}, (64,), 64),
        ((456, 4, "bgr"), {"stride": 1408}, (4, 456, 3), 5632),
        ((6, 4, "yuyv"), {"offsets": (5,)}, (4, 6, 2), 53),
        ((3, 4, "gray"), {}, (4, 3, 1), 12),
    ],
)
def test_a_frames_array_is_a_view_in_the_usual_shape(arguments, options, shape, nbytes):
    layout = FrameLayout.create(*arguments, **options)
    buffer = np.zeros(nbytes + 100, np.uint8)
    array = frame_array(layout, buffer)
    assert (array.shape, layout.nbytes) == (shape, nbytes)
    array[...] = 1
    assert buffer.sum() == array.size
    assert buffer.argmax() == layout.offsets[0]
    with pytest.raises(BufferTooSmallError, match=f"takes {nbytes} bytes"):
        frame_array(layout, buffer[: nbytes - 1])


@pytest.mark.parametrize(
    ("arguments", "options", "words"),
    [
        ((640, 480, "yv12"), {}, "one of nv12, nv21"),
        ((0, 480, "nv12"), {}, "from 1 to 32768"),
        ((640.0, 480, "nv12"), {}, "whole numbers"),
        ((641, 480, "yuyv"), {}, "even width"),
        ((640, 480, "rgb"), {"stride": 640}, "takes 1920 bytes, but the stride is 640"),
        ((5, 4, "nv12"), {"stride": 5}, "plane 1 .* takes 6 bytes"),
        ((640, 480, "nv12"), {"strides": (640,)}, "one per plane"),
        ((640, 480, "nv12"), {"stride": 640, "strides": (640, 640)}, "not both"),
        ((640, 480, "nv12"), {"offsets": (0, -1)}, "negative"),
        ((640, 480, "nv12"), {"stride": 2**40}, "4 GiB"),
        ((640, 480, "nv12"), {"matrix": "bt2020"}, "bt601, bt709"),
    ],
)
def test_an_impossible_frame_is_refused(arguments, options, words):
    with pytest.raises(InvalidArgumentError, match=words):
        FrameLayout.create(*arguments, **options)


@pytest.mark.parametrize(
    ("shape", "image"),
    [
        ((1, 240, 320, 3), (320, 240, 3, False)),
        ((1, 3, 240, 320), (320, 240, 3, True)),
        ((1, 1, 28, 30), (30, 28, 1, True)),
        ((1, 28, 30), (30, 28, 1, True)),
        ((28, 30, 3), (30, 28, 3, False)),
    ],
)
def test_image_shapes(shape, image):
    assert image_of(port(shape), shape) == image


@pytest.mark.parametrize(
    "target",
    [port((1, 640)), port((1, 1, 257)), port((4, 32, 32, 3)), port((1, 32, 32, 8)), port(dtype="int16")],
)
def test_an_input_that_takes_no_image_says_so(target):
    with pytest.raises(InvalidArgumentError, match="'image' takes no image"):
        planned(target)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"crop": (0, 0, 1921, 10)}, "outside the frame"),
        ({"crop": (-1, 0, 10, 10)}, "outside the frame"),
        ({"crop": (10, 10, 10, 20)}, "is empty"),
        ({"crop": (0.1, 0.1, 0.9, 0.9)}, "4 whole numbers"),
        ({"fit": "cover"}, "stretch, letterbox, center_crop"),
        ({"filter": "cubic"}, "bilinear, area"),
        ({"channel_order": "gray"}, "rgb, bgr"),
        ({"pad": 256}, "0 to 255"),
        ({"mean": (1, 2)}, "one per channel"),
        ({"mean": "imagenet"}, "must be a number"),
        ({"scale": float("nan")}, "finite"),
        ({"scale": 1 / 255}, "uint8 input .* too few levels"),
        ({"crop": (0, 0, 10**30, 10)}, "outside the frame"),
        ({"mean": 1e30, "scale": -1e30}, "overflow"),
    ],
)
def test_bad_options(options, words):
    with pytest.raises(InvalidArgumentError, match=words):
        planned(port(), **options)


def test_fits_keep_proportions():
    assert planned(port(), fit="top_left").placement.target == (0, 0, 320, 180)
    assert planned(port(), fit="letterbox").placement[:2] == ((0, 0, 1920, 1080), (0, 70, 320, 250))
    assert planned(port(), fit="center_crop").placement[:2] == ((420, 0, 1500, 1080), (0, 0, 320, 320))
    assert planned(port(), fit="letterbox", crop=np.array([0, 0, 1920, 1])).placement.target == (
        0,
        159,
        320,
        160,
    )


def test_the_call_overrules_the_metadata():
    target, metadata = port(dtype="float32"), Metadata(mean=(127.5,), scale=(1 / 127.5,), channel_order="bgr")
    assert gain_and_bias(planned(target, metadata)) == (1 / 127.5, -1)
    assert gain_and_bias(planned(target, metadata, mean=0)) == (1 / 127.5, 0)
    assert planned(target, metadata).record[4] == 1
    assert planned(target, metadata, channel_order="rgb").record[4] == 0


def test_fit_and_pad_are_the_models_unless_the_call_says_otherwise():
    metadata = Metadata(fit="letterbox", pad=114)
    assert planned(port(), metadata) == planned(port(), fit="letterbox", pad=114)
    assert planned(port(), metadata, fit="stretch", pad=0) == planned(port())


def test_a_normalisation_that_quantization_undoes_leaves_pixels_as_they_are():
    target = port(quantization=QuantParams((1 / 128,), (128,), signed=False))
    assert gain_and_bias(planned(target, mean=127.5, scale=1 / 127.5)) == (1, 0)
    assert gain_and_bias(planned(target, scale=1 / 256)) == (0.5, 128)


def test_a_float_input_about_which_nothing_speaks_is_refused_with_keywords_to_paste():
    target = port(dtype="float32")
    with pytest.raises(InvalidArgumentError, match="nothing says how to normalise") as refusal:
        planned(target)
    lines = [line for line in str(refusal.value).splitlines()[1:] if "=" in line]
    choices = [gain_and_bias(planned(target, **eval(f"dict({line})"))) for line in lines]
    assert choices == [(1 / 255, 0), (1 / 127.5, -1), (1 / 58.395, -123.675 / 58.395), (1, -104), (1, 0)]


@pytest.mark.parametrize("scale", [255, (1 / 0.229, 1 / 0.224, 1 / 0.225)])
def test_a_scale_that_is_a_divisor_or_meant_for_fractions_is_questioned(scale):
    with pytest.warns(UserWarning, match="multiplies pixels from 0 to 255"):
        planned(port(dtype="float32", name="overdone"), scale=scale)


def test_a_scale_that_quantization_would_round_away_is_questioned():
    with pytest.warns(UserWarning, match="too few levels"):
        planned(port(quantization=QuantParams((1.0,), (0,), signed=False)), scale=1 / 255)
