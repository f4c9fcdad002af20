"""The usual camera loop: frames go in at the camera's pace, and the freshest answers come out."""

from __future__ import annotations

import threading
import time
import weakref
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tensord import _memory
from tensord._calls import Call, Monitor
from tensord._executor import Executor, report_dropped, run_in_background
from tensord._frame_result import Result
from tensord._link.control_thread import start_thread
from tensord._link.model_handle import ModelHandle
from tensord._link.session import DaemonSession
from tensord._memory import Frame, KeptMemory
from tensord._owner import Closeable
from tensord._result import RunOutputs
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

_POOL = 3
"""One frame is being written, one waits and one runs."""


class _StreamResult(Result):
    """It owns its arrays."""

    def __init__(self, sequence: int, captured: float, evidence: RunOutputs, frame: Frame | None) -> None:
        super().__init__(sequence, captured, time.time() - (time.monotonic() - captured), frame)
        self.outputs = tuple(map(np.array, evidence.outputs))
        self._held = evidence._replace(outputs=self.outputs)

    def _evidence(self) -> RunOutputs:
        return self._held


class _Submission(NamedTuple):
    frame: Frame
    sequence: int
    captured: float


class Stream(Closeable):
    """The newest frame wins, and so does the newest result. One thread may feed it while another reads.

    A frame is `done` when `get` has returned its result. One that was overtaken, timed out or failed is `dropped`.
    """

    # An interrupt may cut any change short. So a frame always leaves one place before it enters the next, which at
    # worst loses it to the garbage collector, and `dropped` is worked out rather than counted.

    def __init__(
        self,
        session: DaemonSession,
        model: ModelHandle,
        layout: FrameLayout,
        priority: Priority,
        timeout: float | None,
        keep_frames: bool,
        conversion: dict[str, Any],
    ) -> None:
        from tensord._answers.heads import check_frame_is_enough

        Call(timeout)  # Refuses a bad one now, and not at each run.
        self.submitted = 0
        self.done = 0
        self._session = session
        self._model: ModelHandle | None = model
        self._layout = layout
        self._priority = priority
        self._timeout = timeout
        self._conversion = conversion
        self._keep_frames = keep_frames
        self._kept: list[tuple[weakref.ref[NDArray[np.uint8]], Frame]] = []
        """The pool's frames that went out with results, each with the array that all its views keep alive."""
        self._monitor = Monitor()
        self._frames: weakref.WeakSet[Frame] = weakref.WeakSet()
        self._free = [self._new_frame() for _ in range(_POOL)]
        self._lent: weakref.WeakKeyDictionary[Frame, Frame] = weakref.WeakKeyDictionary()
        """From the caller's frame to the pool's on the same memory. The caller may close or forget its own."""
        self._executor = self._new_executor(model)
        check_frame_is_enough(model.meanings[0].head, self._executor.inputs)
        try:
            self._executor.set_input_frame(self._free[0], **conversion)
        except TypeError as error:
            raise InvalidArgumentError(f"cannot create the stream: {error}") from None
        self._waiting: _Submission | None = None
        self._running = False
        self._result: Result | None = None
        self._error: Error | None = None
        """The first that has not been raised yet. No result overtakes it."""
        self._unreported = 0
        """Frames that were overtaken, of which the daemon's status has yet to be told."""
        self._finished = False
        session.adopt(self)
        try:
            start_thread(threading.Thread(target=self._work, name="tensord-stream", daemon=True))
        except BaseException:
            self.close()
            raise

    @property
    def dropped(self) -> int:
        def count() -> int:
            under_way = (self._waiting is not None) + self._running + (self._result is not None)
            return self.submitted - self.done - under_way

        return count() if self._session.forked else self._monitor.hold(count)

    def acquire(self) -> Frame:
        """A frame to write the next picture into, and then to `submit`. It never waits for the model."""
        self._check_accepting()
        pooled = self._monitor.hold(self._take_free) or self._new_frame()
        frame = Frame(pooled._open(), self._layout, owns_memory=False)
        self._lent[frame] = pooled
        return frame

    def submit(self, frame: Frame, *, captured: float | None = None) -> int:
        """Hand an acquired frame back to be run. `captured` is by default now, by `time.monotonic`."""
        self._session.check_open()  # In a forked child the monitor may never come free.
        return self._monitor.change(self._enqueue, frame, time.monotonic() if captured is None else captured)

    def put(self, picture: ArrayLike, *, captured: float | None = None) -> int:
        """`acquire`, copy the picture in, and `submit`."""
        frame = self.acquire()
        try:
            _memory.fill(frame, picture, "stream")
        except InvalidArgumentError:
            self._free.append(self._lent.pop(frame))
            raise
        return self.submit(frame, captured=captured)

    def get(self, *, timeout: float | None = None) -> Result | None:
        """The newest result, or None if the timeout passes or the stream has ended.

        It raises the error of the first frame that has failed since the last call. The stream goes on after that.
        """
        deadline = Call(timeout).deadline
        if self._session.forked:
            self._session.check_open()
        return self._monitor.wait_for(self._take_result, deadline) or None

    def __iter__(self) -> Iterator[Result]:
        """Results, until the stream is finished or closed."""
        while result := self.get():
            yield result

    def finish(self) -> None:
        """No more frames will come. Iteration ends after the last result."""
        self._monitor.change(setattr, self, "_finished", True)

    def close(self) -> None:
        if self._session.forked:
            return
        frames = self._monitor.change(self._discard_all)
        self._executor.close()
        for frame in frames:
            frame.close()

    def __repr__(self) -> str:
        layout, counts = self._layout, f"{self.done} done, {self.dropped} dropped"
        return f"<tensord.Stream {layout.width}x{layout.height} {layout.format}: {counts}>"

    def _check_accepting(self) -> None:
        self._session.check_open()
        if self._finished:
            raise InvalidStateError("the stream is finished, and takes no more frames")

    def _new_frame(self) -> Frame:
        frame = Frame(_memory.allocate(self._session, self._layout.nbytes), self._layout, owns_memory=True)
        self._monitor.hold(self._frames.add, frame)
        return frame

    def _new_executor(self, model: ModelHandle) -> Executor:
        return Executor(self._session, model, 0, self._priority, burst=True, call=Call())

    # The stream's own thread.

    def _work(self) -> None:
        while shot := self._monitor.wait_for(self._take_shot):
            outcome: Result | Error
            try:
                outcome = self._run(shot)
            except Exception as fault:
                outcome = as_error(fault).with_traceback(None)
            self._monitor.change(self._publish, shot, outcome)
            if isinstance(outcome, DeadlineExceededError):
                self._leave_abandoned_run()
        self._executor.close()

    def _run(self, shot: _Submission) -> Result:
        executor = self._executor
        executor.set_input_frame(shot.frame, **self._conversion)
        if self._unreported:
            report_dropped(executor, self._monitor.hold(self._take_unreported))
        run_in_background(executor, self._timeout)
        evidence = executor._evidence()
        return _StreamResult(shot.sequence, shot.captured, evidence, self._keep(shot.frame))

    def _keep(self, pooled: Frame) -> Frame | None:
        """A read-only frame on the same memory, which returns to the pool when nothing refers to its pixels."""
        if not self._keep_frames:
            return None
        kept = KeptMemory(self._session, pooled._open()._open())
        self._monitor.hold(self._kept.append, (weakref.ref(kept.array), pooled))
        return Frame(kept, self._layout, owns_memory=False)

    def _leave_abandoned_run(self) -> None:
        """Go on with another executor, unless this one has state to lose or is free again."""
        model, old = self._model, self._executor
        try:
            if model and not model.stateful and old._is_stuck():
                self._executor = self._new_executor(model)
                old.close()
        except Error:
            pass  # The old one still works, once its run has ended.

    # The rest is for the holder of the monitor. What waits on it gets None to go on waiting, and False at the end.

    def _take_free(self) -> Frame | None:
        for entry in self._kept[:]:
            pixels, frame = entry
            if pixels() is None:
                self._kept[:] = [other for other in self._kept if other is not entry]
                return frame
        return self._free.pop() if self._free else None

    def _enqueue(self, frame: Frame, captured: float) -> int:
        self._check_accepting()
        if not isinstance(frame, Frame) or frame not in self._lent:
            raise InvalidArgumentError("submit takes a frame from this stream's acquire, once")
        shot, overtaken = _Submission(self._lent.pop(frame), self.submitted, captured), self._waiting
        self.submitted += 1
        self._waiting = shot
        if overtaken:
            self._free.append(overtaken.frame)
            self._unreported += 1
        return shot.sequence

    def _take_shot(self) -> _Submission | Literal[False] | None:
        if shot := self._waiting:
            self._waiting, self._running = None, True
            return shot
        return False if self._finished else None

    def _take_unreported(self) -> int:
        unreported, self._unreported = self._unreported, 0
        return unreported

    def _publish(self, shot: _Submission, outcome: Result | Error) -> None:
        if not self._model:
            return
        if not (self._keep_frames and isinstance(outcome, Result)):
            self._free.append(shot.frame)
        self._running = False
        self._unreported += self._result is not None  # The daemon has its own count of the runs that fail.
        self._result = outcome if isinstance(outcome, Result) else None
        if isinstance(outcome, Error):
            # Lost state is reported only once, so that error takes the place of any other.
            self._error = outcome if isinstance(outcome, StateLostError) else self._error or outcome

    def _take_result(self) -> Result | Literal[False] | None:
        if error := self._error:
            self._error = None
            raise error
        if result := self._result:
            self._result = None
            self.done += 1
            return result
        return False if self._finished and not (self._waiting or self._running) else None

    def _discard_all(self) -> list[Frame]:
        self._finished = True
        self._running = False
        self._model = self._waiting = self._result = self._error = None
        return list(self._frames)
