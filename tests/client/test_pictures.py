"""A frame as an RGB array and as a JPEG, and the frames that a stream keeps with its results."""

import io
import time

import numpy as np
import pytest
from PIL import Image

import tensord
from tensord import _pictures
from tensord._cameras.records import from_wire, runs_of_mask
from tensord_daemon.cameras.luma import luma_view
from tensord_shm.protocol.cameras import FoundObject
from tensord_shm.protocol.frames import FORMATS
from tests.support import pictures, spots

BLOCKS = np.random.default_rng(0).integers(0, 256, (12, 16, 3), np.uint8).repeat(2, 0).repeat(2, 1)
"""Of 2 by 2 pixels, so that no format loses colour."""


@pytest.mark.parametrize("colour", [{}, {"matrix": "bt709"}, {"full_range": True}], ids=str)
@pytest.mark.parametrize("format", FORMATS)
def test_every_format_gives_back_its_picture_and_any_box_of_it(format, colour):
    rgb = BLOCKS if format in ("yuyv", "uyvy") else BLOCKS[:-1, :-1]
    layout = pictures.padded_layout(rgb, format, **colour)
    memory = pictures.frame_bytes(rgb, layout)
    whole = np.array(_pictures.to_image(layout, memory))
    expected = pictures.to_yuv(rgb, full_range=True)[0][..., None] if format == "gray" else rgb
    assert np.abs(whole.astype(int) - expected).max() <= 2
    assert np.array_equal(_pictures.to_image(layout, memory, (3, 5, 20, 1000)), whole[5:, 3:20])

    luma = luma_view(memory[: layout.height * layout.strides[0]].reshape(layout.height, -1), layout)
    if luma.ndim == 3:
        assert np.array_equal(np.sort(luma), np.sort(rgb))
    else:
        assert np.array_equal(
            luma, pictures.to_yuv(rgb, **({"full_range": True} if format == "gray" else colour))[0]
        )


def test_a_frame_gives_a_jpeg_of_a_box(runtime):
    frame = runtime.allocate_frame(128, 128, "bgr")
    frame.array[...] = spots.picture(("red", 1, 1))[..., ::-1]
    assert spots.painted(frame.to_rgb()) == [("red", 1, 1)]
    with Image.open(io.BytesIO(frame.to_jpeg((16, 16, 32, 40)))) as part:
        assert (part.format, part.size) == ("JPEG", (16, 24)) and part.getpixel((8, 4))[0] > 240
    with pytest.raises(tensord.InvalidArgumentError, match="no pixel"):
        frame.to_jpeg((200, 0, 300, 10))


@pytest.mark.parametrize("share", [0, 0.5, 1])
def test_a_mask_crosses_the_wire_unchanged(share):
    mask = np.random.default_rng(0).random((5, 7)) < share
    found = FoundObject(0, "cat", 1.0, (10, 20, 17, 25), 1, mask=runs_of_mask(mask))
    assert np.array_equal(from_wire(found).mask, mask)


def test_a_stream_keeps_each_results_frame_for_as_long_as_its_pixels_are_used(runtime, tmp_path):
    spots.served(tmp_path)
    model = runtime.compile(tmp_path / "tints.tflite", scale=1 / 255)
    with model.create_stream(128, 128, "rgb", keep_frames=True) as stream:
        kept = []
        for number in range(30):
            stream.put(spots.numbered(number))
            with stream.get() as result:
                assert result.top_k(1)[0].index == number % 3 and abs(result.time - time.time()) < 60
                kept += [result.frame.array[:]] * (number < 5)
        assert len(stream._frames) <= 8
    assert all(np.array_equal(array, spots.numbered(number)) for number, array in enumerate(kept))
    assert not kept[0].flags.writeable

    with (
        model.create_stream(128, 128, "rgb") as stream,
        pytest.raises(tensord.InvalidStateError, match="keep_frames"),
    ):
        stream.put(spots.numbered(0))
        _ = stream.get().frame
