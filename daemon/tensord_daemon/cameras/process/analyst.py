"""A camera's thread: it takes the newest picture whenever it is free, and runs the models on the camera's account."""

import contextlib
import enum
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import tensord
from tensord._link.session import DaemonSession
from tensord._runtime import DEFAULT_PATIENCE
from tensord_daemon.cameras.process.analysis import Analysis
from tensord_daemon.cameras.process.audience import Audience, Post
from tensord_daemon.cameras.process.shots import Inbox, Interruption, Shot
from tensord_daemon.config import CameraTable
from tensord_shm.errors import ConfigError, Error, as_error, error_from_code
from tensord_shm.protocol import cameras
from tensord_shm.protocol.status import CameraState

_RETRY_SECONDS = 2.0
_FAILURES_BEFORE_A_PAUSE = 3
"""A model that fails on every picture must not keep the device busy."""


class Readiness(enum.Enum):
    """What has come of opening a camera's models."""

    UNKNOWN = enum.auto()
    READY = enum.auto()
    FAILING = enum.auto()
    """It tries again every few seconds."""
    UNFIT = enum.auto()
    """They do not suit its keys, which only a reload can mend."""


class PictureReport(NamedTuple):
    """What came of one picture, or of an interruption."""

    posts: list[Post]
    events: list[cameras.Event]
    """With those that nobody listens to, which have no posts."""
    result: cameras.Result | None = None
    state: CameraState | None = None
    """If there is no result: the state that it enters, if any, and why."""
    error: Error | None = None
    failed: bool = False


class Analyst:
    def __init__(
        self,
        name: str,
        settings: CameraTable,
        runtime_dir: Path,
        numbers: Iterator[int],
        audience: Audience,
        report: Callable[[PictureReport], object],
        on_readiness: Callable[[], object],
    ) -> None:
        self.inbox = Inbox()
        self.readiness = Readiness.UNKNOWN
        self.task = self.decoder = ""
        self.classes: tuple[str, ...] = ()
        self.keypoint_names: tuple[str, ...] = ()
        self._name = name
        self._runtime_dir = runtime_dir
        self._analysis = Analysis(settings, numbers, lambda: audience.wants_jpegs)
        self._audience = audience
        self._report = report
        self._runtime: tensord.Runtime | None = None
        self._on_readiness = on_readiness
        self._interruption = Interruption(None)
        """The source's latest, until a picture comes."""
        self._must_open = threading.Event()
        self._failures_in_a_row = 0
        self._stopped = False

    def start(self) -> None:
        self._must_open.set()
        threading.Thread(target=self._work, name="camera", daemon=True).start()

    def reopen(self) -> None:
        self._must_open.set()
        self.inbox.rouse()

    def stop(self) -> None:
        self._stopped = True
        self.reopen()

    def _work(self) -> None:
        while not self._stopped:
            if self.readiness is Readiness.FAILING:
                self._must_open.wait(_RETRY_SECONDS)
                self._must_open.set()
            if not self._must_open.is_set():
                self._handle(self.inbox.take())
            elif not self._stopped:
                self._open()
                self._on_readiness()
        if self._runtime:
            self._runtime.close()

    def _open(self) -> None:
        """Meanwhile the inbox keeps the newest picture, and word of the latest interruption."""
        self._must_open.clear()
        try:
            self._runtime = self._runtime or tensord.Runtime(
                DaemonSession(self._runtime_dir, DEFAULT_PATIENCE, f"camera {self._name}")
            )
            self._analysis.open_models(self._runtime)
        except Error as error:
            is_final = isinstance(error, ConfigError)
            self.readiness = Readiness.UNFIT if is_final else Readiness.FAILING
            self._interrupt(Interruption(_without_traceback(error), ended=is_final))
            return
        model = self._analysis.model
        if model:
            self.classes, self.keypoint_names = model.chosen_classes, model.metadata.keypoint_names
            self.task, self.decoder = model.metadata.task or "detect", model.metadata.decoder or ""
        if self.readiness in (Readiness.FAILING, Readiness.UNFIT):
            self._interrupt(self._interruption)
        self.readiness = Readiness.READY

    def _handle(self, item: Shot | Interruption | None) -> None:
        if item is None:
            return
        self._interruption = Interruption(None) if isinstance(item, Shot) else item
        if self.readiness is Readiness.UNFIT:
            return
        if isinstance(item, Shot):
            self._analyse(item)
        else:
            self._interrupt(item)

    def _interrupt(self, interruption: Interruption) -> None:
        self._analysis.end_tracks(time.time())
        state: CameraState = "ended" if interruption.ended else "connecting"
        self._report(self._events()._replace(state=state, error=interruption.error))

    def _analyse(self, shot: Shot) -> None:
        assert self._runtime is not None
        try:
            if shot.slot:  # A feed's memory counts against the budget before anything reads it.
                shot.frame(self._runtime)
            result = self._analysis.analyse(shot, self._runtime)
            if shares_frame := "frames" in self._audience.topics:
                shot.frame(self._runtime)
        except (Error, OSError, MemoryError) as fault:
            self._report(self._events()._replace(error=_without_traceback(as_error(fault)), failed=True))
            self._failures_in_a_row += 1
            if self._failures_in_a_row >= _FAILURES_BEFORE_A_PAUSE:
                self._must_open.wait(_RETRY_SECONDS / 2)
            return
        self._failures_in_a_row = 0
        report = self._events()
        report.posts.append(Post(result, shot if shares_frame else None))
        self._report(report._replace(result=result))

    def _events(self) -> PictureReport:
        happenings = self._analysis.take_happenings()
        heard = happenings if "events" in self._audience.topics else []
        posts = [
            Post(event, jpeg=self._jpeg(shot))
            if shot and self._audience.wants_jpegs
            else Post(event, is_pictured=False)
            for event, shot in heard
        ]
        return PictureReport(posts, [each.event for each in happenings])

    def _jpeg(self, shot: Shot) -> bytes:
        """An event that cannot have its picture is still worth telling."""
        assert self._runtime is not None
        with contextlib.suppress(Error, OSError, MemoryError):
            return shot.jpeg(self._runtime)
        return b""


def _without_traceback(error: Error) -> Error:
    """Its frames would keep a picture from being freed."""
    return error_from_code(error.code, str(error))
