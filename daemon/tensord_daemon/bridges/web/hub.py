"""Follows the daemon on behalf of all open pages. While there is none, it is not even connected."""

import asyncio
import contextlib
import logging
import socket
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path

import msgspec

import tensord
from tensord_daemon.bridges.web.channel import PictureChannel
from tensord_daemon.bridges.web.event_log import EventLog
from tensord_daemon.bridges.web.messages import History, LoadSample, Overview, Shown, Watch
from tensord_daemon.bridges.web.viewer import Viewer

log = logging.getLogger(__name__)

MAX_VIEWERS = 64
PATIENCE = 2.0
"""Seconds that a call bears with a daemon that is restarting."""
_STATUS_SECONDS = 1.0
_HISTORY_SAMPLES = 300


class Hub:
    """For the event loop's thread."""

    def __init__(self, runtime_dir: Path | None, *, rate: float, always_listen: bool) -> None:
        self.events = EventLog()
        self._runtime_dir = runtime_dir
        self._rate = rate
        self._always_listen = always_listen
        self._viewers: set[Viewer] = set()
        self._channels: dict[str, PictureChannel] = {}
        self._history: deque[LoadSample] = deque(maxlen=_HISTORY_SAMPLES)
        self._following: asyncio.Task[None] | None = None
        self._runtime: tensord.Runtime | None = None
        self._cameras: set[str] = set()
        """Those that the daemon lets this process see."""
        self._overview: bytes | None = None
        """The latest, while the daemon is followed."""

    def start(self) -> None:
        self._adjust()

    def stop(self) -> None:
        self._always_listen = False
        self._viewers.clear()
        self._adjust()

    @property
    def is_full(self) -> bool:
        return len(self._viewers) >= MAX_VIEWERS

    @contextlib.contextmanager
    def admit(self, viewer: Viewer) -> Iterator[None]:
        viewer.offer_text("history", msgspec.json.encode(History(list(self._history))))
        if self._overview:
            viewer.offer_text("overview", self._overview)
        self._viewers.add(viewer)
        self._adjust()
        try:
            yield
        finally:
            self._viewers.discard(viewer)
            self._adjust()

    def hear(self, viewer: Viewer, message: Watch | Shown) -> None:
        if isinstance(message, Watch):
            viewer.cameras = message.cameras
            self._adjust()
        else:
            viewer.note_shown(message.camera)
            if channel := self._channels.get(message.camera):
                channel.note_room()

    async def check_cameras(self) -> None:
        """Forget the events of cameras that a reload has taken away while nobody was looking."""
        if not self._runtime and self.events.numbers:
            with contextlib.suppress(tensord.Error), await self.connect() as runtime:
                self.events.keep_only({camera.name for camera in await asyncio.to_thread(runtime.cameras)})

    async def connect(self) -> tensord.Runtime:
        return await asyncio.to_thread(tensord.connect, self._runtime_dir, timeout=PATIENCE)

    def _adjust(self) -> None:
        """Do what the present viewers need, and nothing else."""
        if self._viewers or self._always_listen:
            self._following = self._following or asyncio.create_task(self._follow())
        elif self._following:
            self._following.cancel()
            self._following = self._overview = self._runtime = None
        for camera in self._cameras | self._channels.keys():
            viewers = {viewer for viewer in self._viewers if camera in viewer.cameras}
            if viewers and self._runtime and camera in self._cameras:
                if camera not in self._channels:
                    self._channels[camera] = PictureChannel(self._runtime, camera, self._rate)
                self._channels[camera].set_viewers(viewers)
            elif channel := self._channels.pop(camera, None):
                channel.close()

    async def _follow(self) -> None:
        """Connects afresh after each outage, since the next daemon may be in another of the usual folders."""
        while True:
            try:
                with await self.connect() as runtime:
                    await self._follow_connected(runtime)
                trouble = "the daemon's events have ended"
            except tensord.Error as error:
                trouble = str(error)
            except Exception:  # Nothing awaits this task, so its end would go unseen.
                log.exception("cannot follow the daemon")
                trouble = "the bridge cannot follow the daemon; its log says why"
            self._runtime = None
            self._adjust()
            self._publish(Overview(machine=socket.gethostname(), error=trouble))
            await asyncio.sleep(_STATUS_SECONDS)

    async def _follow_connected(self, runtime: tensord.Runtime) -> None:
        listening = asyncio.create_task(self._listen(await asyncio.to_thread(runtime.events)))
        try:
            while not listening.done():
                status = await asyncio.to_thread(_visible_status, runtime)
                self._runtime, self._cameras = runtime, {camera.name for camera in status.cameras}
                self.events.keep_only(self._cameras)
                self._adjust()
                sample = _sample(status)
                self._history.append(sample)
                self._publish(Overview(machine=socket.gethostname(), status=status, sample=sample))
                await asyncio.sleep(_STATUS_SECONDS)
            listening.result()
        finally:
            listening.cancel()

    async def _listen(self, events: tensord.Subscription[tensord.Event]) -> None:
        async for event in events:
            self.events.add(event)
            for viewer in self._viewers:
                viewer.wake()

    def _publish(self, overview: Overview) -> None:
        self._overview = msgspec.json.encode(overview)
        for viewer in self._viewers:
            viewer.offer_text("overview", self._overview)


def _visible_status(runtime: tensord.Runtime) -> tensord.Status:
    """The status shows root and the daemon's user even the cameras of groups that they are not in."""
    return msgspec.structs.replace(runtime.status(), cameras=tuple(runtime.cameras()))


def _sample(status: tensord.Status) -> LoadSample:
    rates: dict[str, float] = {}
    for model in status.models:
        name = model.name or model.digest[:12]
        rates[name] = round(rates.get(name, 0) + model.activity.rate, 2)
    return LoadSample(
        time.monotonic(), {device.name: round(device.busy, 4) for device in status.devices}, rates
    )
