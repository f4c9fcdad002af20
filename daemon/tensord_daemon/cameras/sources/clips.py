"""Every frame of a clip, and afterwards what was wrong with it."""

from __future__ import annotations

import bisect
import threading
from collections.abc import Iterator
from typing import Any

import av

from tensord_daemon.cameras.sources.connection import MAX_PIXELS, SourceConnection, reason
from tensord_shm.errors import InvalidArgumentError

_STATE_THEIR_DURATION = ("matroska,webm", "flv", "asf")
"""For most other formats FFmpeg measures the file as it is, or guesses from a bit rate."""


class Clip:
    def __init__(self, connection: SourceConnection) -> None:
        self._connection = connection
        self._number = 0
        self._decoded = 0
        self._damaged = 0
        self._first_damaged = 0
        self._lost: list[int] = []
        """The sorted times of packets that could not be decoded, until the frames before them have come."""
        self._packets = 0
        self._last_is_partial = False
        self._end = 0.0
        """How far any stream has come, in seconds."""
        self._longest_step = 1 / float(connection.rate)

    def frames(self, stopped: threading.Event) -> Iterator[tuple[int, av.VideoFrame]]:
        """Each with its number. After the last one, it raises if any were damaged or are missing."""
        broke_off = None
        try:
            for packet in self._connection.packets(stopped):
                self._note_progress(packet)
                if packet.stream_index == self._connection.stream.index:
                    self._packets += 1
                    yield from self._decode(packet)
        except av.FFmpegError as error:
            broke_off = reason(error)
        yield from self._decode(None)
        self._count_lost(len(self._lost))
        self._check(broke_off)

    def _decode(self, packet: av.Packet[Any] | None) -> Iterator[tuple[int, av.VideoFrame]]:
        try:
            frames = self._connection.decoder.decode(packet)
        except av.FFmpegError:
            bisect.insort(self._lost, (packet.pts or 0) if packet is not None else 0)
            return
        for frame in frames:
            self._count_lost(len(self._lost) if frame.pts is None else bisect.bisect(self._lost, frame.pts))
            if frame.is_corrupt:  # The decoder has patched it up, and a player shows it so.
                self._count_damaged()
            yield self._number, frame
            self._number += 1
            self._decoded += 1

    def _count_lost(self, count: int) -> None:
        del self._lost[:count]
        for _ in range(count):
            self._count_damaged()
            self._number += 1

    def _count_damaged(self) -> None:
        if not self._damaged:
            self._first_damaged = self._number
        self._damaged += 1

    def _note_progress(self, packet: av.Packet[Any]) -> None:
        self._last_is_partial = packet.is_corrupt
        if packet.pts is not None and packet.time_base:
            end = float((packet.pts + (packet.duration or 0)) * packet.time_base)
            if self._packets:
                self._longest_step = max(self._longest_step, end - self._end)
            self._end = max(self._end, end)

    def _check(self, broke_off: str | None) -> None:
        connection = self._connection
        if not self._decoded:
            raise InvalidArgumentError(
                f"the clip holds no frame that can be decoded: its {connection.decoder.name} is damaged, "
                f"too new for this PyAV, or beyond the limit of {MAX_PIXELS:,} pixels"
            )
        missing = self._missing()
        if missing or broke_off or self._last_is_partial:
            extent = missing or f"{self._decoded} frames"
            raise InvalidArgumentError(
                f"the clip is cut short: it ends after {extent}" + (f" ({broke_off})" if broke_off else "")
            )
        if self._damaged:
            others = f", and at {self._damaged - 1} more" if self._damaged > 1 else ""
            raise InvalidArgumentError(f"the clip is damaged at frame {self._first_damaged}{others}")

    def _missing(self) -> str | None:
        """How much there is of what the header promises, if that is not all."""
        container, stream = self._connection.container, self._connection.stream
        format, duration = container.format.name, (container.duration or 0) / av.time_base
        if "mp4" in format:
            # An edit list leaves frames out on purpose, and then the duration is that of what remains.
            if self._packets < stream.frames and not self._index_is_read():
                return f"{self._decoded} of {stream.frames} frames"
            return None
        if format == "avi":  # It also counts frames that were never recorded, so only the time tells.
            duration = float(stream.frames * (stream.time_base or 0))
        elif format not in _STATE_THEIR_DURATION:
            return None
        if self._end < duration - 1.5 * self._longest_step:
            return f"{self._end:.1f} of {duration:.1f} seconds"
        return None

    def _index_is_read(self) -> bool:
        stream = self._connection.stream
        last = float(((stream.start_time or 0) + (stream.duration or 0)) * (stream.time_base or 0))
        return self._end >= last - 0.5 / float(self._connection.rate)
