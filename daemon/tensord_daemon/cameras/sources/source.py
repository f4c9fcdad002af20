"""A clip's pictures, or a camera's for ever."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Iterator
from fractions import Fraction
from typing import NamedTuple

from av.video.reformatter import VideoReformatter

from tensord_daemon.cameras.address import Medium, SourceAddress
from tensord_daemon.cameras.sources.picture import DecodedPicture
from tensord_daemon.cameras.sources.reader import Arrival, Opening, SourceReader
from tensord_shm.errors import DeviceUnavailableError, Error, PermissionDeniedError

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.25, 10.0
_SHORT_OUTAGE = 30.0
_HASTY_PATIENCE = 1.5
_GREATEST_LEAP = 10.0
"""Seconds by which a camera's clock may run ahead of ours in one step, before it is taken to have been set."""


class Outage(NamedTuple):
    """The camera gives no pictures. It is told again only if the reason changes, and ends with the next picture."""

    error: Error

    @property
    def refused(self) -> bool:
        """Whether the camera is there but will not do, as with a wrong password or path. It is still tried again."""
        return not isinstance(self.error, DeviceUnavailableError)


class Notice(NamedTuple):
    """Something that the user should know, while the pictures go on."""

    text: str


class VideoSource:
    """Iterate over it in one thread. `close` may be called from any, and ends the iteration at once.

    A clip gives every frame, and after the last raises if it was damaged or cut short. Iterate again to loop it.
    A camera gives its newest picture each time, at most `rate` a second, and is reconnected for ever.
    No message names the source, so that the caller can: `address.name` holds no password.
    """

    def __init__(
        self, address: SourceAddress, *, rate: float | None = None, hardware_decoding: bool = False
    ) -> None:
        self.live = False
        """Whether it is a camera. Like the next two, it is known once the first picture has come."""
        self.nominal_rate = Fraction(25)
        self.frame_count: int | None = None
        self._address = address
        self._rate = rate
        self._hardware_decoding = hardware_decoding
        self._closed = threading.Event()
        self._reader: SourceReader | None = None
        self._converter = VideoReformatter()

    def __iter__(self) -> Iterator[DecodedPicture | Outage | Notice]:
        clock, retries, notices, earlier_frames = _Clock(), _Retries(), set(), 0
        while not self._closed.is_set():
            reader = self._start_reader(retries.patience())
            is_clip = self._address.medium is Medium.FILE
            try:
                for item in iter(reader.get, None):
                    if isinstance(item, Arrival):
                        retries.succeeded(reader.started)
                        yield self._picture(item, earlier_frames + item.number, clock.time_of(item))
                        del item  # Or the decoder could not use its memory again until the next one comes.
                    elif isinstance(item, Opening):
                        self.live, self.nominal_rate, self.frame_count = (
                            item.live,
                            item.rate,
                            item.frame_count,
                        )
                        is_clip = not item.live
                        clock.connected(item)
                    elif item not in notices:
                        notices.add(item)
                        yield Notice(item)
                return
            except Error as error:
                if is_clip:
                    raise
                failure = error
            finally:
                reader.abandon()
            earlier_frames += reader.count
            if retries.failed(failure):
                yield Outage(failure)
            self._closed.wait(retries.pause())

    def set_rate(self, rate: float | None) -> None:
        """From any thread."""
        self._rate = rate
        if self._reader:
            self._reader.rate = rate

    def close(self) -> None:
        self._closed.set()
        if self._reader:
            self._reader.abandon()

    def _start_reader(self, patience: float) -> SourceReader:
        reader = self._reader = SourceReader(
            self._address,
            live=self.live,
            rate=self._rate,
            hardware_decoding=self._hardware_decoding,
            patience=patience,
        )
        if self._closed.is_set():  # `close` may have missed this reader.
            reader.abandon()
        return reader

    def _picture(self, arrival: Arrival, number: int, seconds: float) -> DecodedPicture:
        captured = time.time() - (time.monotonic() - arrival.arrived)
        return DecodedPicture(
            arrival.frame,
            arrival.pixel_aspect,
            self._converter,
            number=number,
            time=seconds,
            captured=captured,
        )


class _Retries:
    """When to try a camera again, and for how long."""

    def __init__(self) -> None:
        self._seconds_to_start: float | None = None
        self._since = 0.0
        self._failure: Error | None = None

    def succeeded(self, attempt_began: float) -> None:
        if self._failure or self._seconds_to_start is None:
            self._seconds_to_start = time.monotonic() - attempt_began
        self._failure = None

    def failed(self, failure: Error) -> bool:
        """Says whether that is news."""
        earlier, self._failure = self._failure, failure
        if earlier is None:
            self._since = time.monotonic()
        return str(earlier) != str(failure)

    def pause(self) -> float:
        """A tenth of the outage so far, so that the pause adds little to any outage."""
        if isinstance(self._failure, PermissionDeniedError):
            return _LONGEST_PAUSE  # Cameras lock an account after a few quick wrong passwords.
        return min(max(self._outage() / 10, _SHORTEST_PAUSE), _LONGEST_PAUSE)

    def patience(self) -> float:
        """An attempt that began while the camera was away may hang, and must not hide its return for long."""
        if self._seconds_to_start is None or self._outage() > _SHORT_OUTAGE:
            return math.inf  # The connection has timeouts of its own.
        return max(_HASTY_PATIENCE, 2 * self._seconds_to_start, self._outage() / 3)

    def _outage(self) -> float:
        return time.monotonic() - self._since


class _Clock:
    """Follows the source's own clock, and bridges the steps where that is missing, runs back or starts anew."""

    def __init__(self) -> None:
        self._opening: Opening
        self._offset: float | None = None
        """From the source's clock to ours."""
        self._last: tuple[float, int, float] | None = None
        """The last picture's time, number and moment of arrival."""

    def connected(self, opening: Opening) -> None:
        self._opening = opening
        self._offset = None if opening.live or opening.start is None else -opening.start

    def time_of(self, arrival: Arrival) -> float:
        live = self._opening.live
        earliest, estimate = -1e-6, 0.0
        if self._last:
            earliest, number, arrived = self._last
            step = (
                arrival.arrived - arrived if live else float((arrival.number - number) / self._opening.rate)
            )
            estimate = earliest + max(step, 1e-6)
        seconds = estimate
        if arrival.stamp is not None:
            latest = estimate + _GREATEST_LEAP if live else math.inf
            if self._offset is None or not earliest < arrival.stamp + self._offset <= latest:
                self._offset = estimate - arrival.stamp
            seconds = arrival.stamp + self._offset
        self._last = seconds, arrival.number, arrival.arrived
        return round(seconds, 6) + 0.0
