"""Where a picture's brightness is, for the motion gate."""

import numpy as np
from numpy.typing import NDArray

from tensord_shm.protocol.frames import PACKED_CHANNELS, FrameLayout


def luma_view(first_plane: NDArray[np.uint8], layout: FrameLayout) -> NDArray[np.uint8]:
    """From rows of bytes to (height, width). An RGB picture has no luma, and gives its three colours."""
    step = PACKED_CHANNELS.get(layout.format, 1)
    pixels = first_plane[:, : layout.width * step].reshape(layout.height, layout.width, step)
    return pixels[..., :3] if step >= 3 else pixels[..., int(layout.format == "uyvy")]
