"""The bridge's threads: one for the broker, and one each for the daemon's list of cameras, events and results."""

import contextlib
import logging
import signal
import threading
import time
from collections.abc import Callable
from pathlib import Path
from queue import Empty, SimpleQueue

import tensord
from tensord_daemon.bridges.mqtt.broker import Broker
from tensord_daemon.bridges.mqtt.camera import PublishingOptions
from tensord_daemon.bridges.mqtt.link import BrokerLink
from tensord_daemon.bridges.mqtt.outbox import BrokerOutbox
from tensord_daemon.bridges.mqtt.published_board import PublishedBoard
from tensord_daemon.bridges.mqtt.topics import BoardTopics
from tensord_daemon.bridges.mqtt.trouble import LastingTrouble

log = logging.getLogger(__name__)

_LISTING_SECONDS = 1.0
_PATIENCE_SECONDS = 10.0
"""A daemon that is away for longer makes the board offline."""
_PARTING_SECONDS = 3.0
_RESULT_BACKLOG = 4


class MqttBridge:
    def __init__(
        self,
        broker: Broker,
        topics: BoardTopics,
        options: PublishingOptions,
        *,
        max_events: int,
        runtime_dir: Path | None,
    ) -> None:
        outbox = BrokerOutbox(max_events, topics.missed_events)
        self._board = PublishedBoard(topics, options, outbox)
        self._link = BrokerLink(broker, topics, outbox, self._board.note_retained)
        self._snapshots = options.snapshots
        self._runtime_dir = runtime_dir
        self._trouble = LastingTrouble()
        self._endings: SimpleQueue[Exception | None] = SimpleQueue()

    def run(self, on_ready: Callable[[], object]) -> None:
        """Until SIGTERM or SIGINT. It needs neither the daemon nor the broker to be there.

        If a thread fails, so does this: half a bridge would look healthy and publish nothing.
        """
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: self._endings.put(None))
        link = self._start(self._link.run)
        self._start(self._follow_daemon)
        on_ready()
        fault = self._await_ending()
        self._link.stop()
        link.join(_PARTING_SECONDS)
        if undelivered := self._link.undelivered_events:
            log.warning("stopping; events that the broker never got: %d", undelivered)
        if fault:
            raise fault

    def _await_ending(self) -> Exception | None:
        while True:
            with contextlib.suppress(Empty):  # A signal that another thread got is handled only on waking.
                return self._endings.get(timeout=1)

    def _start(self, work: Callable[[], None]) -> threading.Thread:
        def guarded() -> None:
            try:
                work()
            except Exception as fault:
                self._endings.put(fault)

        thread = threading.Thread(target=guarded, daemon=True)
        thread.start()
        return thread

    def _follow_daemon(self) -> None:
        """A runtime and its subscriptions outlive the daemon's restarts, so they are made only once."""
        runtime = None
        while True:
            try:
                runtime = runtime or self._subscribe()
                self._board.note_listing(runtime.cameras())
                if self._trouble.end():
                    log.info("the daemon answers")
            except tensord.Error as error:
                self._board.note_absent_daemon()
                self._trouble.report(str(error))
            time.sleep(_LISTING_SECONDS)

    def _subscribe(self) -> tensord.Runtime:
        with contextlib.ExitStack() as on_failure:
            runtime = on_failure.enter_context(tensord.connect(self._runtime_dir, timeout=_PATIENCE_SECONDS))
            events = runtime.events(jpegs=self._snapshots)
            results = runtime.subscribe(frames=False, backlog=_RESULT_BACKLOG)
            if not runtime.cameras():
                log.warning("the daemon has no camera that this user may see; add a [cameras.NAME] to it")
            on_failure.pop_all()
        self._start(lambda: self._follow_events(events))
        self._start(lambda: self._follow_results(results))
        return runtime

    def _follow_events(self, events: tensord.Subscription[tensord.Event]) -> None:
        reported = 0
        for event in events:
            if missed := events.dropped - reported:
                reported += missed
                self._board.note_missed_events(missed)
            self._board.note_event(event)

    def _follow_results(self, results: tensord.Subscription[tensord.Result]) -> None:
        for result in results:
            self._board.note_result(result)
