"""One camera as the event loop sees it: its source, its thread and its subscribers, put together."""

from __future__ import annotations

import asyncio
import socket
from collections.abc import Iterator
from pathlib import Path

import msgspec

from tensord_daemon.cameras.address import PROGRAM
from tensord_daemon.cameras.plans import CameraPlan, first_status
from tensord_daemon.cameras.process.analyst import Analyst, PictureReport
from tensord_daemon.cameras.process.audience import Audience
from tensord_daemon.cameras.process.condition import Condition
from tensord_daemon.cameras.process.feeding import UNFED, Feeding
from tensord_daemon.cameras.process.playback import Playback
from tensord_daemon.cameras.process.shots import Interruption, Pacer, Shot
from tensord_shm.protocol import control, status


class RunningCamera:
    def __init__(self, name: str, plan: CameraPlan, runtime_dir: Path, numbers: Iterator[int]) -> None:
        self.name = name
        self.plan = plan
        self._condition = Condition(first_status(name, plan))
        self._audience = Audience()
        self._clients: set[asyncio.Task[None]] = set()
        self._pacer = Pacer(plan.settings.rate)
        self._pictures = 0
        self._stopped = False
        later = asyncio.get_running_loop().call_soon_threadsafe
        self._analyst = Analyst(
            name,
            plan.settings,
            runtime_dir,
            numbers,
            self._audience,
            lambda report: later(self._publish, report),
        )

        self._takers: list[RunningCamera] = []
        """Of this camera's source: itself, and those that name it as theirs. The list is replaced, never changed."""
        self._interruption: Interruption | None = UNFED if plan.source == PROGRAM else None
        """The source's, for as long as it lasts."""
        self._playback: Playback | None = None
        if plan.origin == name and plan.source != PROGRAM:
            self._playback = Playback(
                plan,
                self._distribute,
                lambda text: later(self._condition.notify, text),
                self._analyst.prepared,
            )

    def lead(self, takers: list[RunningCamera]) -> None:
        new, self._takers = [taker for taker in takers if taker not in self._takers], takers
        for taker in new:
            if interruption := self._interruption:
                taker._offer(interruption)
        if self._playback:
            rates = [taker.plan.settings.rate for taker in takers]
            self._playback.set_rate(None if None in rates else max(filter(None, rates)))

    def start(self) -> None:
        self._analyst.start()
        if self._playback:
            self._playback.start()

    def stop(self) -> None:
        self._stopped = True
        self._distribute(Interruption(None))
        self._takers = []
        if self._playback:
            self._playback.stop()
        self._analyst.stop()
        for client in self._clients:
            asyncio.get_running_loop().call_soon(client.cancel)

    def reopen(self, model: str) -> None:
        if model in self.plan.settings.models:
            self._analyst.reopen()

    def welcome(self, request: control.Subscribe | control.Feed, sock: socket.socket) -> asyncio.Task[None]:
        """Serve a client, until it leaves or the task is cancelled."""
        if isinstance(request, control.Feed):
            client = asyncio.create_task(Feeding(sock, self._distribute).serve())
        else:
            client = asyncio.create_task(self._audience.admit(request, sock, self._condition.state()).serve())
        self._clients.add(client)
        client.add_done_callback(self._clients.discard)
        return client

    def status(self) -> status.Camera:
        return msgspec.structs.replace(
            self._condition.status(),
            task=self._analyst.task,
            classes=self._analyst.classes,
            keypoint_names=self._analyst.keypoint_names,
            pictures=self._pictures,
            dropped=self._analyst.inbox.overtaken,
            subscribers=len(self._audience),
        )

    def _distribute(self, item: Shot | Interruption) -> None:
        """For the source's thread."""
        self._interruption = None if isinstance(item, Shot) else item
        for taker in self._takers:
            taker._offer(item)

    def _offer(self, item: Shot | Interruption) -> None:
        if isinstance(item, Shot):
            self._pictures += 1
            if not self._pacer.admits(item.moment.seconds):
                return
        else:
            self._pacer = Pacer(self.plan.settings.rate)  # What comes next may have another clock.
        self._analyst.inbox.put(item)

    def _publish(self, report: PictureReport) -> None:
        if self._stopped:
            return
        condition = self._condition
        # Events lie between `online` and `offline`, and a result comes before the end.
        before = condition.enter("streaming", None) if report.result else []
        condition.count("events", report.event_count)
        condition.count("failed", report.failed)
        if report.result:
            condition.count_result(report.result)
        after = [] if report.result else condition.enter(report.state, report.error)
        self._audience.publish([*before, *report.posts, *after])
