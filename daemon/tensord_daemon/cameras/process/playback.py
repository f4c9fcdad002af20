"""The thread that takes a stream's, a device's or a file's pictures to their cameras."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from tensord_daemon.cameras.address import SourceAddress, hide_passwords
from tensord_daemon.cameras.plans import CameraPlan
from tensord_daemon.cameras.process.ring import Ring
from tensord_daemon.cameras.process.shots import Interruption, Moment, Shot
from tensord_shm.errors import DeviceUnavailableError, Error, NotFoundError, as_error, error_from_code
from tensord_shm.memory import Descriptor

if TYPE_CHECKING:
    from tensord_daemon.cameras.sources import DecodedPicture, VideoSource

_RETRY_SECONDS = 1.0
_LONGEST_LAG = 1.0
"""A file that has fallen further behind than this many seconds does not hurry to catch up."""


class Playback:
    """A file plays at its own speed, like a camera. It says nothing more once it is stopped."""

    def __init__(
        self,
        plan: CameraPlan,
        deliver: Callable[[Shot | Interruption], None],
        notify: Callable[[str], object],
        on_abandoned: Callable[[Descriptor], object],
    ) -> None:
        self._address = SourceAddress.parse(plan.source)
        self._settings = plan.settings
        self._hand_on = deliver
        self._notify = notify
        self._ring = Ring(on_abandoned)
        self._stopped = threading.Event()
        self._source: VideoSource | None = None
        self._rate: float | None = None
        self._first = Moment(sequence=0, seconds=0.0, time=0.0, captured=0.0)
        """Where the present round of a file begins."""
        self._latest: Moment | None = None
        self._zero: float | None = None
        """When a file's second 0 was, on the monotonic clock."""

    def start(self) -> None:
        threading.Thread(target=self._work, name="playback", daemon=True).start()

    def set_rate(self, rate: float | None) -> None:
        """The most pictures a second that any of its cameras takes."""
        self._rate = rate
        if source := self._source:
            source.set_rate(rate)

    def stop(self) -> None:
        self._stopped.set()
        if source := self._source:
            source.close()

    def _work(self) -> None:
        try:
            from tensord_daemon.cameras.sources import VideoSource
        except ImportError as error:
            advice = "install it with pip install 'tensord[video]', and restart the daemon"
            self._interrupt(DeviceUnavailableError(f"it needs PyAV ({error}); {advice}"), ended=True)
            return
        source = self._source = VideoSource(self._address, hardware_decoding=self._settings.hardware_decoding)
        source.set_rate(self._rate)
        while not self._stopped.is_set() and self._play_once(source):
            pass
        self._ring.clear()

    def _play_once(self, source: VideoSource) -> bool:
        """Says whether to play it again. A camera returns only when it is stopped, or for a fault of its pictures."""
        before, error = self._latest, None
        try:
            self._play(source)
        except Exception as fault:
            error = as_error(fault)
        played = self._latest is not before
        if latest := self._latest:
            next_second = latest.seconds + float(1 / source.nominal_rate)
            self._first = latest._replace(
                sequence=latest.sequence + 1, seconds=next_second, round=latest.round + 1
            )
        if source.live or isinstance(error, NotFoundError):  # A file's disk may yet be mounted.
            self._interrupt(error)
            self._stopped.wait(_RETRY_SECONDS)
            return True
        if not (played and self._settings.loop):
            self._interrupt(error, ended=True)
            return False
        if error:
            self._notify(str(error))
        return True

    def _play(self, source: VideoSource) -> None:
        from tensord_daemon.cameras.sources import Notice, Outage

        for item in source:
            if isinstance(item, Outage):
                self._interrupt(item.error)
            elif isinstance(item, Notice):
                self._notify(item.text)
            else:
                self._latest = self._moment_of(item, live=source.live)
                self._deliver(Shot(self._latest, item.layout, self._ring, item))
                del item  # Or the decoder could not use its memory again until the next one comes.

    def _moment_of(self, picture: DecodedPicture, *, live: bool) -> Moment:
        first = self._first
        seconds = first.seconds + picture.time
        if not live:
            self._wait_for(seconds)
        age = time.time() - picture.captured if live else 0.0
        return Moment(
            first.sequence + picture.number, seconds, time.time() - age, time.monotonic() - age, first.round
        )

    def _wait_for(self, seconds: float) -> None:
        now = time.monotonic()
        if self._zero is None or now - (self._zero + seconds) > _LONGEST_LAG:
            self._zero = now - seconds
        self._stopped.wait(self._zero + seconds - now)

    def _deliver(self, item: Shot | Interruption) -> None:
        if not self._stopped.is_set():
            self._hand_on(item)

    def _interrupt(self, error: Error | None, *, ended: bool = False) -> None:
        # A source's own errors never hold its password, but one that a library raised unexpectedly might.
        named = error and error_from_code(error.code, f"{self._address.name}: {hide_passwords(str(error))}")
        self._deliver(Interruption(named, ended))
