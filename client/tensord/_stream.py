"""The usual camera loop: frames go in at the camera's pace, and the freshest answers come out."""

from __future__ import annotations

import threading
import time
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tensord import _memory
from tensord._executor import Executor, deadline_after, report_dropped
from tensord._link.runner import LONGEST_WAIT_MS
from tensord._link.session import Session
from tensord._memory import Frame
from tensord._owner import Owner
from tensord._result import Answers, Evidence
from tensord_shm.errors import (
    DeadlineExceededError,
    Error,
    InvalidArgumentError,
    InvalidStateError,
    StateLostError,
    as_error,
)
from tensord_shm.protocol.frames import FrameLayout
from tensord_shm.specs import Priority

if TYPE_CHECKING:
    from tensord._model import ModelHandle

_POOL = 3
"""One frame is being written, one waits and one runs."""


class Result(Answers):
    """What the model made of one frame. It owns its arrays, and never changes."""

    def __init__(self, sequence: int, captured: float, evidence: Evidence) -> None:
        self.sequence: int = sequence
        """The number that `submit` or `put` returned for the frame."""
        self.captured: float = captured
        self._held = evidence._replace(outputs=[(spec, np.array(array)) for spec, array in evidence.outputs])
        self.outputs: tuple[NDArray[Any], ...] = tuple(array for _, array in self._held.outputs)

    def _evidence(self) -> Evidence:
        return self._held

    def __repr__(self) -> str:
        return f"<tensord.Result of frame {self.sequence}>"


class _Shot(NamedTuple):
    frame: Frame
    sequence: int
    captured: float


class Stream(Owner):
    """The newest frame wins, and so does the newest result. One thread may feed it while another reads.

    A frame is `done` when `get` has returned its result. One that was overtaken, timed out or failed is `dropped`.
    """

    def __init__(
        self,
        session: Session,
        model: ModelHandle,
        layout: FrameLayout,
        priority: Priority,
        timeout: float | None,
        conversion: dict[str, Any],
    ) -> None:
        deadline_after(timeout)
        self.submitted = 0
        self.done = 0
        self.dropped = 0
        self._session = session
        self._model: ModelHandle | None = model
        self._layout = layout
        self._priority = priority
        self._timeout = timeout
        self._conversion = conversion
        self._changed = threading.Condition()
        self._frames: weakref.WeakSet[Frame] = weakref.WeakSet()
        self._free = [self._new_frame() for _ in range(_POOL)]
        self._lent: weakref.WeakKeyDictionary[Frame, Frame] = weakref.WeakKeyDictionary()
        """From the caller's frame to the pool's on the same memory. The caller may close or forget its own."""
        self._executor = Executor(session, model, 0, priority, burst=False)
        try:
            self._executor.set_input_frame(self._free[0], **conversion)
        except TypeError as error:
            raise InvalidArgumentError(f"cannot create the stream: {error}") from None
        self._waiting: _Shot | None = None
        self._running = False
        self._result: Result | None = None
        self._error: Error | None = None
        """The first that has not been raised yet. No result overtakes it."""
        self._unreported = 0
        self._finished = False
        threading.Thread(target=self._work, name="tensord-stream", daemon=True).start()
        session.adopt(self)

    def acquire(self) -> Frame:
        """A frame to write the next picture into, and then to `submit`. It never waits for the model."""
        self._check_accepting()
        with self._changed:
            pooled = self._free.pop() if self._free else None
        pooled = pooled or self._new_frame()
        frame = Frame(pooled._open(), self._layout, owns_memory=False)
        self._lent[frame] = pooled
        return frame

    def submit(self, frame: Frame, *, captured: float | None = None) -> int:
        """Hand an acquired frame back to be run. `captured` is by default now, by `time.monotonic`."""
        self._session.check_open()  # In a forked child the lock may never come free.
        with self._changed:
            self._check_accepting()
            if not isinstance(frame, Frame) or frame not in self._lent:
                raise InvalidArgumentError("submit takes a frame from this stream's acquire, once")
            if self._waiting:
                self._free.append(self._waiting.frame)
                self._drop()
            captured = time.monotonic() if captured is None else captured
            self._waiting = _Shot(self._lent.pop(frame), self.submitted, captured)
            self.submitted += 1
            self._changed.notify_all()
            return self._waiting.sequence

    def put(self, picture: ArrayLike, *, captured: float | None = None) -> int:
        """`acquire`, copy the picture in, and `submit`."""
        pixels = np.asarray(picture)
        frame = self.acquire()
        target = frame.array
        if pixels.dtype != np.uint8 or target.shape not in (pixels.shape, (*pixels.shape, 1)):
            with self._changed:
                self._free.append(self._lent.pop(frame))
            given = f"{pixels.dtype} {pixels.shape}" if pixels.ndim else type(picture).__name__
            raise InvalidArgumentError(f"this stream takes uint8 {target.shape}, not {given}")
        target[...] = pixels.reshape(target.shape)
        return self.submit(frame, captured=captured)

    def get(self, *, timeout: float | None = None) -> Result | None:
        """The newest result, or None if the timeout passes or the stream has ended.

        It raises the error of the first frame that has failed since the last call. The stream goes on after that.
        """
        deadline = deadline_after(timeout)
        if self._session.forked:
            self._session.check_open()
        with self._changed:
            while (
                not (self._error or self._result or self._ended())
                and (left := deadline - time.monotonic_ns()) > 0
            ):
                self._changed.wait(min(left / 1e9, LONGEST_WAIT_MS / 1e3))
            if error := self._error:
                self._error = None
                raise error
            result, self._result = self._result, None
            self.done += result is not None
            return result

    def __iter__(self) -> Iterator[Result]:
        """Results, until the stream is finished or closed."""
        while result := self.get():
            yield result

    def finish(self) -> None:
        """No more frames will come. Iteration ends after the last result."""
        with self._changed:
            self._finished = True
            self._changed.notify_all()

    def close(self) -> None:
        if self._session.forked:
            return
        with self._changed:
            self._finished = True
            self._model = self._waiting = self._result = self._error = None
            self._running = False
            self.dropped = self.submitted - self.done
            frames = list(self._frames)
            self._changed.notify_all()
        self._executor.close()
        for frame in frames:
            frame.close()

    def __repr__(self) -> str:
        layout, counts = self._layout, f"{self.done} done, {self.dropped} dropped"
        return f"<tensord.Stream {layout.width}x{layout.height} {layout.format}: {counts}>"

    def _work(self) -> None:
        while shot := self._next():
            outcome: Result | Error
            try:
                outcome = self._run(shot)
            except Exception as fault:
                outcome = as_error(fault).with_traceback(None)
            self._publish(shot, outcome)
            if isinstance(outcome, DeadlineExceededError):
                self._leave_abandoned_run()
        self._executor.close()

    def _publish(self, shot: _Shot, outcome: Result | Error) -> None:
        with self._changed:
            if not self._model:
                return
            self._free.append(shot.frame)
            self._running = False
            if self._result:
                self._drop()
            self._result = None
            if isinstance(outcome, Result):
                self._result = outcome
            else:
                self.dropped += 1  # The daemon has its own count of the runs that fail or expire.
                # Lost state is reported only once, so that error takes the place of any other.
                self._error = outcome if isinstance(outcome, StateLostError) else self._error or outcome
            self._changed.notify_all()

    def _next(self) -> _Shot | None:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._finished)
            shot, self._waiting = self._waiting, None
            self._running = shot is not None
            return shot

    def _run(self, shot: _Shot) -> Result:
        executor = self._executor
        executor.set_input_frame(shot.frame, **self._conversion)
        with self._changed:
            unreported, self._unreported = self._unreported, 0
        report_dropped(executor, unreported)
        executor.run(timeout=self._timeout)
        with executor._changing():  # Against `close`, from another thread.
            return Result(shot.sequence, shot.captured, executor._evidence())

    def _leave_abandoned_run(self) -> None:
        """Go on with another executor, unless this one has state to lose or is free again."""
        model, old = self._model, self._executor
        try:
            if model and not model.stateful and old._is_stuck():
                self._executor = Executor(self._session, model, 0, self._priority, burst=False)
                old.close()
        except Error:
            pass  # The old one still works, once its run has ended.

    def _drop(self) -> None:
        self.dropped += 1
        self._unreported += 1

    def _ended(self) -> bool:
        return self._finished and not (self._waiting or self._running)

    def _new_frame(self) -> Frame:
        frame = Frame(_memory.allocate(self._session, self._layout.nbytes), self._layout, owns_memory=True)
        with self._changed:
            self._frames.add(frame)
        return frame

    def _check_accepting(self) -> None:
        self._session.check_open()
        if self._finished:
            raise InvalidStateError("the stream is finished, and takes no more frames")
