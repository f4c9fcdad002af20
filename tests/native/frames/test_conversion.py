"""The C pass, planned as the client plans it, against OpenCV and against the formulas in floating point."""

import ctypes
import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tensord._preprocess import plan
from tensord_native.frames import Converter, instruction_sets
from tensord_shm.protocol.frames import FORMATS, MAX_SIDE, RECORD_SIZE, FrameLayout
from tensord_shm.specs import Metadata, PortSpec, QuantParams
from tests.support.pictures import LUMA_SHARES, frame_bytes, opencv_rgb, padded_layout, photo, to_yuv

CONVERTERS = [Converter(name) for name in instruction_sets()]
BARS = [(255, 255, 255), (255, 255, 0), (0, 255, 255), (0, 255, 0), (255, 0, 255), (255, 0, 0), (0, 0, 255)]
BARS = np.array([*BARS, (0, 0, 0)], np.uint8)


def port(shape, dtype="uint8", quantization=None):
    return PortSpec(name="image", dtype=dtype, shape=shape, default_shape=shape, quantization=quantization)


def convert(buffer, layout, port, **options):
    """The tensor, on which all instruction sets must agree."""
    record = plan(layout, port, port.shape, Metadata(), **options).record
    tensors = [np.full(port.shape, index, port.dtype) for index in range(len(CONVERTERS))]
    for converter, tensor in zip(CONVERTERS, tensors, strict=True):
        converter.convert(record, buffer.ctypes.data, buffer.nbytes, tensor.ctypes.data, tensor.nbytes)
        assert tensor.tobytes() == tensors[0].tobytes()
    return tensors[0][0]


def convert_rgb(rgb, port, **options):
    return convert(np.ascontiguousarray(rgb), FrameLayout.create(*rgb.shape[1::-1], "rgb"), port, **options)


def noise(width, height, low=0, high=256):
    return np.random.default_rng(width).integers(low, high, (height, width, 3), np.uint8)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("name", ["pets.jpg", "parrot.jpg", "sunflower.bmp", "cat_720p.jpg"])
def test_photos_are_within_a_level_and_a_half_of_opencv(name, format):
    cv2 = pytest.importorskip("cv2")
    rgb = photo(name)
    layout = padded_layout(rgb, format)
    buffer, decoded = frame_bytes(rgb, layout), opencv_rgb(rgb, format)
    for filter, flag, size, crop in [
        ("bilinear", cv2.INTER_LINEAR, (320, 320), (0, 0, layout.width, layout.height)),
        ("bilinear", cv2.INTER_LINEAR, (224, 200), (33, 51, 130, 128)),
        ("area", cv2.INTER_AREA, (96, 70), (1, 3, layout.width - 2, layout.height)),
    ]:
        x0, y0, x1, y1 = crop
        expected = cv2.resize(decoded[y0:y1, x0:x1], size, interpolation=flag)
        tensor = convert(buffer, layout, port((1, *size[::-1], 3)), crop=crop, filter=filter)
        assert np.abs(tensor.astype(int) - expected).mean() < 1.5


@pytest.mark.parametrize("format", ["rgb", "bgra"])
def test_bilinear_gives_opencvs_very_bytes_for_rgb(format):
    cv2 = pytest.importorskip("cv2")
    chance = np.random.default_rng(0)
    for height, width, *size in [
        (64, 64, 32, 32),
        (40, 50, 50, 40),
        *chance.integers(2, 300, (40, 4)).tolist(),
    ]:
        rgb = chance.integers(0, 256, (height, width, 3), np.uint8)
        layout = padded_layout(rgb, format)
        tensor = convert(frame_bytes(rgb, layout), layout, port((1, *size[::-1], 3)))
        assert np.array_equal(tensor.reshape(*size[::-1], 3), cv2.resize(rgb, size)), (width, height, size)


@pytest.mark.parametrize("full_range", [False, True])
@pytest.mark.parametrize("matrix", LUMA_SHARES)
@pytest.mark.parametrize("format", [format for format in FORMATS if format != "gray"])
def test_color_bars_456_wide_survive_every_format(format, matrix, full_range):
    rgb = np.tile(np.repeat(BARS, 57, axis=0), (6, 1, 1))
    layout = padded_layout(rgb, format, matrix=matrix, full_range=full_range)
    buffer = frame_bytes(rgb, layout)
    assert np.abs(convert(buffer, layout, port((1, 2, 8, 3))).astype(int) - BARS).max() <= 1
    gray = convert(buffer, layout, port((1, 2, 8, 1)))
    assert np.abs(gray[..., 0] - BARS @ LUMA_SHARES[matrix]).max() <= 1


def resize_matrix(length, outputs, filter):
    """Row i holds the weights of output i."""
    if filter == "area" and length > outputs:
        return np.repeat(np.eye(length), outputs, axis=0).reshape(outputs, length, length).mean(axis=1)
    centers = np.clip((np.arange(outputs) + 0.5) * length / outputs - 0.5, 0, length - 1)
    return np.maximum(0, 1 - np.abs(centers[:, None] - np.arange(length)))


def decoded_exactly(rgb, layout):
    """The frame as real RGB, by inverting the encoding."""
    if layout.format == "gray":
        return np.dstack([to_yuv(rgb, full_range=True)[0]] * 3)
    if layout.format.startswith(("rgb", "bgr")):
        return rgb
    y, u, v = (plane.astype(float) for plane in to_yuv(rgb, layout.matrix, layout.full_range))
    rows, columns = np.indices(y.shape)
    shared = (rows if layout.format in ("yuyv", "uyvy") else rows & ~1), columns & ~1
    u, v = u[shared] - 128, v[shared] - 128
    if not layout.full_range:
        y, u, v = (y - 16) * 255 / 219, u * 255 / 224, v * 255 / 224
    share_r, share_g, share_b = LUMA_SHARES[layout.matrix]
    red, blue = y + 2 * (1 - share_r) * v, y + 2 * (1 - share_b) * u
    return np.dstack([red, (y - share_r * red - share_b * blue) / share_g, blue])


def spans(length):
    return st.lists(st.integers(0, length), min_size=2, max_size=2, unique=True).map(sorted)


@settings(max_examples=300)
@given(st.data(), st.sampled_from(FORMATS), st.sampled_from(["bilinear", "area"]), st.booleans())
def test_any_size_stride_and_crop_follows_the_formulas(data, format, filter, full_range):
    width = data.draw(st.integers(1, 70)) * (2 if format in ("yuyv", "uyvy") else 1)
    height = data.draw(st.integers(1, 30))
    (x0, x1), (y0, y1) = data.draw(spans(width)), data.draw(spans(height))
    out_width, out_height = data.draw(st.integers(2, 70)), data.draw(st.integers(2, 12))
    rgb = noise(width, height)
    layout = padded_layout(rgb, format, data.draw(st.integers(1, 9)), matrix="bt709", full_range=full_range)
    unaligned = np.concatenate([np.zeros(1, np.uint8), frame_bytes(rgb, layout)])[1:]

    target = port((1, out_height, out_width, 3), "float32")
    tensor = convert(unaligned, layout, target, crop=(x0, y0, x1, y1), filter=filter, scale=1)

    down, across = resize_matrix(y1 - y0, out_height, filter), resize_matrix(x1 - x0, out_width, filter)
    crop = decoded_exactly(rgb, layout)[y0:y1, x0:x1]
    error = np.abs(tensor - np.einsum("iy,yxc,jx->ijc", down, crop, across, optimize=True).clip(0, 255))
    # Blended rows are whole bytes, with weights in 128ths, and the matrix amplifies chroma.
    assert error.max() < (1.6 if format.startswith(("rgb", "bgr", "gray")) else 4)


def test_a_picture_of_the_inputs_size_arrives_unchanged():
    rgb = noise(45, 33)
    assert np.array_equal(convert_rgb(rgb, port((1, 33, 45, 3))), rgb)
    assert np.array_equal(convert_rgb(rgb, port((1, 33, 45, 3), "int8")), rgb.astype(int) - 128)
    planar = convert_rgb(rgb, port((1, 3, 33, 45)), channel_order="bgr")
    assert np.array_equal(planar, rgb[..., ::-1].transpose(2, 0, 1))


@pytest.mark.parametrize("shape", [(1, 33, 45, 3), (1, 3, 33, 45)])
@pytest.mark.parametrize(
    ("dtype", "quantization", "tolerance"),
    [
        ("float32", None, 1e-5),
        ("float16", None, 1e-3),
        ("int8", QuantParams((0.0123,), (-14,)), 0.5001),
        ("uint8", QuantParams((0.0123,), (101,), signed=False), 0.5001),
    ],
)
def test_normalisation_and_quantization(shape, dtype, quantization, tolerance):
    rgb, mean, scale = noise(45, 33), (123.7, 116.3, 103.5), (1 / 58.4, 1 / 57.1, 1 / 57.4)
    tensor = convert_rgb(rgb, port(shape, dtype, quantization), mean=mean, scale=scale)
    expected = (rgb - np.array(mean)) * scale
    if quantization:
        expected = expected / quantization.scales[0] + quantization.zero_points[0]
        expected = expected.clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    assert np.abs(tensor - (expected if shape[3] == 3 else expected.transpose(2, 0, 1))).max() <= tolerance


@pytest.mark.parametrize("shape", [(1, 50, 50, 3), (1, 3, 50, 50)])
@pytest.mark.parametrize(("size", "padding"), [((50, 21), (14, 15, 0, 0)), ((21, 50), (0, 0, 14, 15))])
def test_the_bars_of_a_letterbox_are_normalised_like_pixels(shape, size, padding):
    rgb = noise(*size)
    tensor = convert_rgb(rgb, port(shape, "float32"), fit="letterbox", pad=114, mean=(1, 2, 3))
    expected = np.pad(rgb, (padding[:2], padding[2:], (0, 0)), constant_values=114) - np.array([1, 2, 3])
    assert np.array_equal(tensor, expected if shape[3] == 3 else expected.transpose(2, 0, 1))


def test_a_center_crop_takes_the_middle():
    rgb = noise(60, 20)
    assert np.array_equal(convert_rgb(rgb, port((1, 20, 20, 3)), fit="center_crop"), rgb[:, 20:40])


@pytest.mark.parametrize("filter", ["bilinear", "area"])
@pytest.mark.parametrize("size", [(MAX_SIDE, 2), (2, MAX_SIDE)])
def test_the_longest_sides_keep_a_flat_color(size, filter):
    flat = np.full((*size[::-1], 3), (255, 7, 130), np.uint8)
    assert np.array_equal(convert_rgb(flat, port((1, 2, 2, 3)), filter=filter), flat[:2, :2])
    assert np.array_equal(convert_rgb(flat[:2, :2], port((1, *flat.shape)), filter=filter), flat)


def test_planes_may_lie_anywhere():
    rgb = noise(10, 6)
    usual = FrameLayout.create(10, 6, "i420")
    scattered = FrameLayout.create(10, 6, "i420", strides=(11, 7, 5), offsets=(101, 50, 3))
    tensors = [convert(frame_bytes(rgb, each), each, port((1, 8, 8, 3))) for each in (usual, scattered)]
    assert np.array_equal(*tensors)


@pytest.mark.parametrize(
    ("offset", "field", "value", "words"),
    [
        (0, "B", 10, "no format number 10"),
        (6, "B", 4, "no dtype number 4"),
        (8, "I", 2**32 - 1, "32768 pixels at most"),
        (16, "I", 15, "takes 16 bytes, but the stride is 15"),
        (20, "I", 2**32 - 1, "plane 1 ends at byte"),
        (32, "I", 129, "plane 1 ends at byte 193, but the frame's memory has 192"),
        (48, "I", 17, r"\(0, 0, 17, 8\) is empty or outside the 16x8 frame"),
        (56, "I", 5, "fills 60 bytes, but the input has 48"),
        (64, "I", 4, "is empty or outside the 4x4 tensor"),
        (84, "f", float("nan"), "channel 1 is not finite"),
    ],
)
def test_a_bad_record_is_refused_with_its_fault_and_writes_nothing(offset, field, value, words):
    layout, target = FrameLayout.create(16, 8, "nv12"), port((1, 4, 4, 3))
    record = bytearray(plan(layout, target, target.shape, Metadata()).record)
    struct.pack_into(f"<{field}", record, offset, value)
    frame, tensor = np.ones(layout.nbytes, np.uint8), ctypes.create_string_buffer(48)
    with pytest.raises(ValueError, match=words):
        CONVERTERS[0].convert(bytes(record), frame.ctypes.data, frame.nbytes, ctypes.addressof(tensor), 48)
    assert tensor.raw == bytes(48)


@pytest.mark.parametrize("length", [0, RECORD_SIZE - 1, RECORD_SIZE + 1])
def test_a_record_of_the_wrong_length_is_refused(length):
    with pytest.raises(ValueError, match="wrong length"):
        CONVERTERS[0].convert(bytes(length), 0, 0, 0, 0)
