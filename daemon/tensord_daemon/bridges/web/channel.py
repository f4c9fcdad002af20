"""One camera's pictures, encoded once for all who look."""

import asyncio
import logging
import time

import tensord
from tensord_daemon.bridges.web.pictures import encode_result
from tensord_daemon.bridges.web.viewer import Viewer

log = logging.getLogger(__name__)

_RETRY_SECONDS = 1.0


class PictureChannel:
    """It exists only while the camera has viewers, and encodes only when one of them has room for a picture."""

    def __init__(self, runtime: tensord.Runtime, camera: str, rate: float) -> None:
        self._runtime = runtime
        self._camera = camera
        self._interval = 1 / rate
        self._viewers: set[Viewer] = set()
        self._latest: bytes | None = None
        self._room_changed = asyncio.Event()
        self._task = asyncio.create_task(self._follow())

    def set_viewers(self, viewers: set[Viewer]) -> None:
        for viewer in self._viewers - viewers:
            viewer.withdraw_picture(self._camera)
        if self._latest:
            for viewer in viewers - self._viewers:
                viewer.offer_picture(self._camera, self._latest)
        self._viewers = viewers
        self.note_room()

    def note_room(self) -> None:
        self._room_changed.set()

    def close(self) -> None:
        self.set_viewers(set())
        self._task.cancel()

    async def _follow(self) -> None:
        """A subscription outlives outages, but ends with its camera, which a reload may start again."""
        while True:
            try:
                with await asyncio.to_thread(self._runtime.subscribe, self._camera) as results:
                    await self._pass_on(results)
            except tensord.Error as error:
                log.debug("no pictures of %s: %s", self._camera, error)  # The camera's status tells the page.
            except Exception:  # Or the picture would stand still for as long as anybody looks at it.
                log.exception("cannot show the camera %s", self._camera)
            await asyncio.sleep(_RETRY_SECONDS)

    async def _pass_on(self, results: tensord.Subscription[tensord.Result]) -> None:
        """While this waits, newer results overtake each other in the subscription."""
        due = time.monotonic()
        async for result in results:
            due = max(due + self._interval, time.monotonic())
            with result:
                self._latest = await asyncio.to_thread(encode_result, result)
            for viewer in self._viewers:
                viewer.offer_picture(self._camera, self._latest)
            await asyncio.sleep(due - time.monotonic())
            while not any(viewer.has_room(self._camera) for viewer in self._viewers):
                self._room_changed.clear()
                await self._room_changed.wait()
