"""Pictures from clips, V4L2 cameras and network cameras, read through PyAV. docs/reference/sources.md describes them.

`source` reconnects and keeps time, `reader` is the thread that decodes, `connection` is one opening of FFmpeg,
and `picture` turns a decoded frame into what a player would show.
"""

from tensord_daemon.cameras.sources.picture import DecodedPicture
from tensord_daemon.cameras.sources.source import Notice, Outage, VideoSource

__all__ = ["DecodedPicture", "Notice", "Outage", "VideoSource"]
