"""What a stream or a camera made of one picture."""

from typing import Any

from numpy.typing import NDArray

from tensord._memory import Frame
from tensord._owner import Closeable
from tensord._result import Answers
from tensord_shm.errors import InvalidStateError


class Result(Answers, Closeable):
    """It never changes, and neither does its frame."""

    sequence: int
    """The number that `submit` or `put` returned for the frame, or its place among a camera's pictures."""
    captured: float
    """When the picture was taken, by `time.monotonic`."""
    time: float
    """The same moment by `time.time`."""
    camera: str | None = None
    """None for a stream's result."""
    outputs: tuple[NDArray[Any], ...] = ()
    """A camera passes on answers, and no outputs."""

    _lack_of_frame = "the stream keeps no frames; create it with keep_frames=True"

    def __init__(self, sequence: int, captured: float, time: float, frame: Frame | None) -> None:
        self.sequence = sequence
        self.captured = captured
        self.time = time
        self._frame = frame

    @property
    def frame(self) -> Frame:
        """The picture that the result is about, read-only."""
        if (frame := self._frame) is None:
            raise InvalidStateError(self._lack_of_frame)
        return frame

    def close(self) -> None:
        """Let go of the frame, as forgetting the result does. Its answers, and arrays that were handed out, stay."""
        if frame := self._frame:
            self._lack_of_frame = "the result is closed, and has let go of its frame"
            self._frame = None
            frame.close()

    def __repr__(self) -> str:
        return f"<tensord.Result of frame {self.sequence}{f' of {self.camera}' if self.camera else ''}>"
