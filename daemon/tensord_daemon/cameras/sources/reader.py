"""The thread that reads a source, until the source ends or fails.

FFmpeg cannot be interrupted while it waits for the network. So whoever has waited long enough abandons the
thread, and may start another. The abandoned one ends at its next packet, or at FFmpeg's own timeout.
"""

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections import deque
from fractions import Fraction
from typing import NamedTuple

import av

from tensord_daemon.cameras.address import Medium, SourceAddress
from tensord_daemon.cameras.sources import connection as limits
from tensord_daemon.cameras.sources.clips import Clip
from tensord_daemon.cameras.sources.connection import SourceConnection, reason
from tensord_shm.errors import DeviceUnavailableError, InvalidArgumentError

SNAPSHOT_RATE = 5.0
"""How often a second a snapshot URL is asked, unless a rate is given."""
SHORTEST_STALL = 2.0
"""A camera has stalled when it is silent for this many seconds, and for four times its longest pause so far."""

_WATCH_INTERVAL = 0.5


class Arrival(NamedTuple):
    frame: av.VideoFrame
    pixel_aspect: float
    number: int
    """Among this reader's frames."""
    stamp: float | None
    """Seconds on the source's own clock."""
    arrived: float
    """`time.monotonic()`"""


class Opening(NamedTuple):
    live: bool
    rate: Fraction
    frame_count: int | None
    start: float | None
    """Where a player would begin on a clip's clock. None means at the first frame."""


class SourceReader:
    """`patience` is the seconds that the first frame may take. `live` says that the source is known to be a camera."""

    def __init__(
        self,
        address: SourceAddress,
        *,
        live: bool,
        rate: float | None,
        hardware_decoding: bool,
        patience: float,
    ) -> None:
        self.started = time.monotonic()
        self.count = 0
        """A camera's frames so far, with those that nobody took."""
        self._address = address
        self._live = live
        self.rate = rate
        """Any thread may change it."""
        self._hardware_decoding = hardware_decoding
        self._abandoned = threading.Event()
        self._rhythm = _Rhythm(self.started, patience)
        self._due = 0.0
        self._has_delivered = False

        self._changed = threading.Condition()
        self._news: deque[Opening | str] = deque()
        self._waiting: Arrival | None = None
        self._ended = False
        self._error: Exception | None = None
        threading.Thread(target=self._run, name="source", daemon=True).start()

    def get(self) -> Opening | str | Arrival | None:
        """The opening, a notice or a frame. None at a clip's end, or once abandoned. Raises what went wrong."""
        with self._changed:
            while not self._abandoned.is_set():
                if self._news:
                    return self._news.popleft()
                if arrival := self._waiting:
                    self._waiting = None
                    self._changed.notify_all()
                    return arrival
                if self._error:
                    raise self._error
                if self._ended:
                    break
                self._changed.wait(min(self._rhythm.time_left(), _WATCH_INTERVAL))
        return None

    def abandon(self) -> None:
        with self._changed:
            self._abandoned.set()
            self._changed.notify_all()

    def _run(self) -> None:
        error = None
        try:
            self._read()
        except Exception as caught:  # `get` raises it.
            error = caught
        with self._changed:
            self._ended, self._error = True, error
            self._changed.notify_all()

    def _read(self) -> None:
        opened = False
        while not self._abandoned.is_set():
            asked, before = time.monotonic(), self.count
            connection = SourceConnection(self._address, hardware_decoding=self._hardware_decoding)
            with contextlib.closing(connection):
                self._live |= connection.live
                if not opened:
                    opened = True
                    self._announce(connection)
                if not self._live:
                    for number, frame in Clip(connection).frames(self._abandoned):
                        self._deliver(connection, frame, number, time.monotonic())
                    return
                self._read_camera(connection)
            if not connection.is_still or self.count != before + 1:
                raise DeviceUnavailableError(f"the stream ended after {self.count} frames")
            # One picture and no more is a snapshot, for which the camera is asked again and again.
            next_time = max(asked + 1 / (self.rate or SNAPSHOT_RATE), time.monotonic())
            self._rhythm.pause_until(next_time)
            self._abandoned.wait(next_time - time.monotonic())

    def _announce(self, connection: SourceConnection) -> None:
        container = connection.container
        if self._live:
            self._rhythm.limit(limits.READ_TIMEOUT)
        start = None if container.format.name == "avi" else max(0, container.start_time or 0) / av.time_base
        count = None if self._live else connection.stream.frames or None
        self._tell(Opening(self._live, connection.rate, count, start))

    def _read_camera(self, connection: SourceConnection) -> None:
        connection.decoder.thread_count = 1  # Each camera would otherwise start a thread for every core.
        decoded = time.monotonic()
        try:
            for packet in connection.packets(self._abandoned, lambda: time.monotonic() >= self._due):
                if packet.stream_index != connection.stream.index:
                    continue
                now = time.monotonic()
                self._rhythm.beat(now, steady=not connection.is_segmented)
                if not packet.size:
                    self.count, decoded = self.count + 1, now
                    continue
                # A stream is joined between key frames, and loses packets. The next key frame mends it.
                with contextlib.suppress(av.FFmpegError):
                    for frame in connection.decoder.decode(packet):
                        self.count, decoded = self.count + 1, now
                        if self._is_due(now):
                            self._deliver(connection, frame, self.count - 1, now)
                if now - decoded > limits.READ_TIMEOUT:
                    raise InvalidArgumentError(
                        f"nothing could be decoded for {limits.READ_TIMEOUT:g} s: its {connection.decoder.name} "
                        f"is damaged, or beyond the limit of {limits.MAX_PIXELS:,} pixels"
                    )
        except av.FFmpegError as error:
            if connection.is_still:
                return  # A snapshot that states no length ends with the connection, which is an error to FFmpeg.
            what = "camera" if self._address.medium is Medium.DEVICE else "stream"
            raise DeviceUnavailableError(
                f"the {what} broke off after {self.count} frames: {reason(error)}"
            ) from None

    def _is_due(self, now: float) -> bool:
        if (rate := self.rate) is None:
            return True
        if now < self._due:
            return False
        # A frame that is a little late does not put off the later ones, and one after a gap starts no burst.
        interval = 1 / rate
        self._due = max(self._due, now - interval / 2) + interval
        return True

    def _deliver(
        self, connection: SourceConnection, frame: av.VideoFrame, number: int, arrived: float
    ) -> None:
        """A camera's frame replaces one that still waits. A clip's waits its turn."""
        if not self._has_delivered:
            self._has_delivered = True
            if self._hardware_decoding and (lack := connection.lack_of_hardware(frame)):
                self._tell(f"decoding in software, since {lack}")
        arrival = Arrival(frame, connection.pixel_aspect(frame), number, connection.stamp(frame), arrived)
        with self._changed:
            self._changed.wait_for(lambda: self._live or not self._waiting or self._abandoned.is_set())
            self._waiting = arrival
            self._changed.notify_all()

    def _tell(self, news: Opening | str) -> None:
        with self._changed:
            self._news.append(news)
            self._changed.notify_all()


class _Rhythm:
    """Learns how long a camera may be silent. The reader's thread writes to it, and another asks `time_left`."""

    def __init__(self, now: float, patience: float) -> None:
        self._since = now, patience
        self._beats = 0
        self._longest_pause = 0.0
        self._first = now

    def beat(self, now: float, *, steady: bool) -> None:
        """`steady` is false for a stream that comes in segments, with long pauses between them."""
        self._beats += 1
        if self._beats == 1:
            self._first = now
        else:
            self._longest_pause = max(self._longest_pause, now - self._since[0])
        # The first frames come in a burst, from what FFmpeg read ahead, and tell nothing of the pace.
        known = steady and self._beats >= 3 and now - self._first >= SHORTEST_STALL / 10
        patience = max(SHORTEST_STALL, 4 * self._longest_pause) if known else math.inf
        self._since = now, min(patience, limits.READ_TIMEOUT)

    def limit(self, patience: float) -> None:
        self._since = self._since[0], min(self._since[1], patience)

    def pause_until(self, moment: float) -> None:
        self._since = moment, self._since[1]

    def time_left(self) -> float:
        """Raises when there is none."""
        since, patience = self._since
        left = since + patience - time.monotonic()
        if left <= 0 and not self._beats:
            # Without the seconds, which differ for each attempt and would make each seem a new reason.
            raise DeviceUnavailableError("it does not answer, or sends no picture")
        if left <= 0:
            raise DeviceUnavailableError(f"it has sent no picture for {patience:.3g} s")
        return left
