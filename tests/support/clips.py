"""Small clips, written through PyAV."""

import struct
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest


def write_clip(path, pictures, *, codec="libx264", pixels="yuv420p", prepare=None, **container_options):
    """Ten RGB pictures, or gray levels, a second. `prepare` may change the stream first."""
    av = pytest.importorskip("av")
    pictures = [np.full((64, 64, 3), each, np.uint8) if np.isscalar(each) else each for each in pictures]
    with av.open(str(path), "w", container_options=container_options) as container:
        stream = container.add_stream(codec, Fraction(10))
        stream.codec_context.height, stream.codec_context.width = pictures[0].shape[:2]
        stream.codec_context.pix_fmt = pixels
        if prepare:
            prepare(stream)
        for picture in pictures:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(picture), "rgb24")))
        container.mux(stream.encode())
    return path


def write_phone_clip(path, pictures):
    """A QuickTime clip that is stored on its side, and whose track's matrix turns it upright."""

    def matrix(*turn):
        a, b, c, d = (each << 16 for each in turn)
        return struct.pack(">9i", a, b, 0, c, d, 0, 0, 0, 1 << 30)

    write_clip(path, [np.rot90(picture) for picture in pictures])
    before, _, after = Path(path).read_bytes().rpartition(matrix(1, 0, 0, 1))
    Path(path).write_bytes(before + matrix(0, 1, -1, 0) + after)
    return path
