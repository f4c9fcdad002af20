"""Small clips, written through PyAV."""

from fractions import Fraction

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
