"""Takes a clip or a camera through the model. Importing it needs PyAV."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from PIL import Image

import tensord
from tensord._executor import report_dropped
from tensord_daemon.cameras.sources import DecodedPicture, Notice, Outage, VideoSource
from tensord_daemon.cli.run.drawing import draw_findings
from tensord_daemon.cli.run.findings import Findings
from tensord_daemon.cli.run.recording import Recording
from tensord_daemon.cli.run.report import RunReport
from tensord_daemon.cli.run.sources import RunSource
from tensord_shm.protocol.frames import FrameLayout

_PASSING = (
    tensord.DeadlineExceededError,
    tensord.WorkerLostError,
    tensord.StateLostError,
    tensord.DaemonUnavailableError,
    tensord.DeviceUnavailableError,
)
"""What a camera outlives, at the cost of some frames."""


class VideoRunner:
    """Runs the pictures of one video, whose size and format may change on the way. It closes the executor."""

    def __init__(
        self,
        runtime: tensord.Runtime,
        executor: tensord.Executor,
        conversion: Mapping[str, Any],
        answer: Callable[[], Findings],
    ) -> None:
        """`answer` runs the executor and reads its outputs."""
        self.done = 0
        self._runtime = runtime
        self._executor = executor
        self._conversion = conversion
        self._answer = answer
        self._seen = 0
        self._started = time.monotonic()
        self._shared: tuple[FrameLayout, tensord.Frame] | None = None

    def run(self, picture: DecodedPicture) -> Findings:
        report_dropped(self._executor, picture.number - self._seen)
        self._seen = picture.number + 1
        layout = picture.layout
        if self._shared is None or self._shared[0] != layout:
            self._release()
            shared = self._runtime.allocate_frame(
                layout.width, layout.height, layout.format, matrix=layout.matrix, full_range=layout.full_range
            )
            self._shared = layout, shared
        picture.copy_to(self._shared[1].array)
        self._executor.set_input_frame(self._shared[1], **self._conversion)
        findings = self._answer()
        self.done += 1
        return findings

    def summary(self) -> str:
        rate = self.done / (time.monotonic() - self._started)
        return f"{self.done} frames done, {self._seen - self.done} dropped, {rate:.1f} per second"

    def close(self) -> None:
        self._executor.close()
        self._release()

    def _release(self) -> None:
        if self._shared:
            self._shared[1].close()
            self._shared = None


def play(
    source: RunSource, video: VideoSource, feed: VideoRunner, report: RunReport, limit: int | None
) -> None:
    """Every frame of a clip, and of a camera the newest each time that the model is free."""
    with contextlib.ExitStack() as stack:
        recording = advance = trouble = None
        for picture in _pictures(source.name, video, report):
            if advance is None:
                if source.output:
                    recording = stack.enter_context(
                        contextlib.closing(Recording(source.output, video.nominal_rate))
                    )
                total = min(filter(None, (video.frame_count, limit)), default=None)
                advance = stack.enter_context(report.progress(source.name, total))
                stack.callback(lambda: report.note(f"{source.name}: {feed.summary()}"))
            try:
                findings = feed.run(picture)
            except _PASSING as error:
                if not video.live:
                    raise
                if str(error) != trouble:
                    report.outage(source.name, error)
                trouble = str(error)
                continue
            trouble = None
            report.frame(source.name, picture.number, picture.time, findings)
            if recording:
                drawn = Image.fromarray(picture.to_rgb())
                draw_findings(drawn, findings)
                recording.write(drawn, picture.time)
            advance()
            if feed.done == limit:
                break


def _pictures(name: str, video: VideoSource, report: RunReport) -> Iterator[DecodedPicture]:
    has_worked = is_away = False
    for item in video:
        match item:
            case DecodedPicture():
                if is_away:
                    report.note(f"{name}: the camera is there")
                has_worked, is_away = True, False
                yield item
            case Outage() if item.refused and not has_worked:
                raise item.error  # Waiting will not mend what was typed.
            case Outage():
                is_away = True
                report.outage(name, item.error)
            case Notice():
                report.note(f"tensord: warning: {name}: {item.text}")
