"""One camera as the event loop sees it: its source, its thread and its subscribers, put together."""

from __future__ import annotations

import asyncio
import socket
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec

from tensord_daemon.cameras.address import PROGRAM, Medium, SourceAddress
from tensord_daemon.cameras.plans import CameraPlan, first_status
from tensord_daemon.cameras.process.analyst import Analyst, PictureReport, Readiness
from tensord_daemon.cameras.process.audience import Audience
from tensord_daemon.cameras.process.condition import Condition
from tensord_daemon.cameras.process.feeding import UNFED, Feeding
from tensord_daemon.cameras.process.playback import Playback
from tensord_daemon.cameras.process.shots import Interruption, Pacer, Shot
from tensord_shm.memory import Descriptor
from tensord_shm.protocol import control, status


class RunningCamera:
    def __init__(
        self,
        name: str,
        plan: CameraPlan,
        runtime_dir: Path,
        numbers: Iterator[int],
        on_kept: Callable[[Descriptor, bool], object],
    ) -> None:
        """`on_kept` hears of each frame that the camera lets go of, as `commands.FrameKept` describes."""
        self.name = name
        self.plan = plan
        self._condition = Condition(first_status(name, plan))
        self._audience = Audience()
        self._clients: set[asyncio.Task[None]] = set()
        self._pacer = Pacer(plan.settings.rate)
        self._pictures = 0
        self._sequence: int | None = None
        self._stopped = False
        self._on_kept = on_kept
        later = self._later = asyncio.get_running_loop().call_soon_threadsafe
        self._analyst = Analyst(
            name,
            plan.settings,
            runtime_dir,
            numbers,
            self._audience,
            lambda report: later(self._publish, report),
            lambda: later(self._leader._steer_playback),
        )

        self._leader = self
        """The camera that reads its source."""
        self._takers: list[RunningCamera] = []
        """Of this camera's source: itself, and those that name it as theirs. The list is replaced, never changed."""
        self._interruption: Interruption | None = UNFED if plan.source == PROGRAM else None
        """The source's, for as long as it lasts."""
        self._playback: Playback | None = None

    def lead(self, takers: list[RunningCamera]) -> None:
        new, self._takers = [taker for taker in takers if taker not in self._takers], takers
        for taker in new:
            taker._leader = self
            if interruption := self._interruption:
                taker._offer(interruption)
        self._steer_playback()

    def start(self) -> None:
        self._analyst.start()

    def stop(self) -> None:
        self._stopped = True
        self._stop_playback()
        self._takers = []
        self._analyst.stop()
        for client in self._clients:
            asyncio.get_running_loop().call_soon(client.cancel)

    def reopen(self, model: str) -> None:
        if model in self.plan.settings.models:
            self._analyst.reopen()

    def welcome(
        self, number: int, request: control.Subscribe | control.Feed, sock: socket.socket
    ) -> asyncio.Task[None]:
        """Serve a client, until it leaves or the task is cancelled."""
        if isinstance(request, control.Feed):
            feeding = Feeding(sock, self._distribute, lambda file: self._later(self._on_kept, file, True))
            client = asyncio.create_task(feeding.serve())
        else:
            subscriber = self._audience.admit(number, request, sock, self._condition.state())
            client = asyncio.create_task(subscriber.serve())
        self._clients.add(client)
        client.add_done_callback(self._clients.discard)
        return client

    def withhold(self, number: int, reason: control.Failure | None) -> None:
        self._audience.withhold(number, reason, self._condition.state())

    def status(self) -> status.Camera:
        return msgspec.structs.replace(
            self._condition.status(),
            task=self._analyst.task,
            decoder=self._analyst.decoder,
            classes=self._analyst.classes,
            keypoint_names=self._analyst.keypoint_names,
            pictures=self._pictures,
            dropped=self._analyst.inbox.overtaken,
            subscribers=len(self._audience),
        )

    def _steer_playback(self) -> None:
        """The source is read only for as long as one of its cameras may come to use a picture."""
        if not self._takers or self.plan.source == PROGRAM:
            return
        states = {taker._analyst.readiness for taker in self._takers}
        if states == {Readiness.UNFIT}:
            self._stop_playback()
        elif not self._playback and self._may_begin(states):
            self._playback = Playback(
                self.plan,
                self._distribute,
                lambda text: self._later(self._condition.notify, text),
                lambda file: self._later(self._on_kept, file, False),
            )
            self._playback.start()
        if self._playback:
            rates = [taker.plan.settings.rate for taker in self._takers]
            self._playback.set_rate(None if None in rates else max(filter(None, rates)))

    def _may_begin(self, states: set[Readiness]) -> bool:
        """A file waits for a model, or its first pictures would be lost."""
        is_file = SourceAddress.parse(self.plan.source).medium is Medium.FILE
        return not is_file or (Readiness.READY in states and self._analyst.readiness is not Readiness.UNKNOWN)

    def _stop_playback(self) -> None:
        if self._playback:
            self._playback.stop()
            self._playback = None
        self._distribute(Interruption(None))

    def _distribute(self, item: Shot | Interruption) -> None:
        """For the source's thread."""
        self._interruption = None if isinstance(item, Shot) else item
        for taker in self._takers:
            taker._offer(item)

    def _offer(self, item: Shot | Interruption) -> None:
        if isinstance(item, Shot):
            # A live source hands over no picture beyond its cameras' rates, but it numbers them all.
            sequence, before = item.moment.sequence, self._sequence
            self._pictures += 1 if before is None else max(sequence - before, 1)
            self._sequence = sequence
            if not self._pacer.admits(item.moment.seconds):
                return
        else:
            self._pacer = Pacer(self.plan.settings.rate)  # What comes next may have another clock.
            self._sequence = None
        self._analyst.inbox.put(item)

    def _publish(self, report: PictureReport) -> None:
        if self._stopped:
            return
        condition = self._condition
        # Events lie between `online` and `offline`, and a result comes before the end.
        before = condition.enter("streaming", None) if report.result else []
        for event in report.events:
            condition.count_event(event)
        condition.count("failed", report.failed)
        if report.result:
            condition.count_result(report.result)
        after = [] if report.result else condition.enter(report.state, report.error)
        self._audience.publish([*before, *report.posts, *after])
