"""The cameras that the configuration names."""

import asyncio
import contextlib
import itertools
import logging
import os
import socket
from collections import defaultdict
from collections.abc import Callable, Collection

from tensord_daemon.cameras import commands
from tensord_daemon.cameras.address import PROGRAM
from tensord_daemon.cameras.plans import CameraPlan, group_numbers, plan_cameras
from tensord_daemon.config import Config
from tensord_daemon.supervisor.cameras.kept_frames import KeptFrames
from tensord_daemon.supervisor.cameras.process import PATIENCE, CameraProcess
from tensord_daemon.supervisor.clients.peers import Peer
from tensord_daemon.supervisor.processes.worker import WorkerContext
from tensord_shm.errors import (
    BusyError,
    ConfigError,
    InvalidArgumentError,
    NotFoundError,
    PermissionDeniedError,
)
from tensord_shm.memory import Descriptor
from tensord_shm.protocol import control
from tensord_shm.protocol.status import Camera
from tensord_shm.text import choices

log = logging.getLogger(__name__)

_SHARED = ""
"""The key of the process that serves all cameras which have none of their own."""


class CameraRegistry:
    def __init__(self, context: WorkerContext, kept: KeptFrames) -> None:
        self._kept = kept
        self._context = context
        self._config = Config()
        self._plans: dict[str, CameraPlan | ConfigError] = {}
        self._processes: dict[str, CameraProcess] = {}
        self._shared_crashes = 0
        self._fed: set[str] = set()
        self._numbers = itertools.count(1)

    def apply(self, config: Config) -> None:
        self._config, self._plans = config, plan_cameras(config)
        for name, plan in self._plans.items():
            if isinstance(plan, ConfigError):
                log.error("%s", plan, extra={"TENSORD_CAMERA": name})
        self._place()

    async def stop(self) -> None:
        if tasks := [process.stop() for process in self._processes.values()]:
            await asyncio.wait(tasks)

    def serves_cameras(self, pid: int) -> bool:
        return any(process.child and process.child.pid == pid for process in self._processes.values())

    def follow(self, model: str) -> None:
        """A served model has a new version."""
        for process in self._processes.values():
            process.tell(commands.ReopenModel(model))

    async def describe(self) -> list[Camera]:
        reports = await asyncio.gather(*(process.report() for process in self._processes.values()))
        statuses = {name: status for report in reports for name, status in report.items()}
        for name, plan in self._plans.items():
            if isinstance(plan, ConfigError):
                statuses[name] = Camera(name=name, state="ended", error=str(plan), last_error=str(plan))
        return [statuses[name] for name in self._plans if name in statuses]

    def seen_by(
        self, peer: Peer, cameras: Collection[Camera], *, for_status: bool = False
    ) -> tuple[Camera, ...]:
        """The administrator learns from the status how every camera is doing, but gets no pictures for that."""
        sees_all = for_status and peer.uid in (0, os.getuid())
        return tuple(camera for camera in cameras if sees_all or self._may_see(peer, camera.name))

    async def connect(
        self,
        peer: Peer,
        request: control.Subscribe | control.Feed,
        on_release: Callable[[Callable[[], None]], object],
    ) -> Descriptor:
        """The client's end of a socket to the camera. `on_release` is given what cuts it off.

        If the camera has no process just now, the socket is closed from the start, and the client asks again.
        """
        name = request.camera
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._process_for(peer, request).started(), PATIENCE)
        process = self._process_for(peer, request)  # A reload may have come in between.
        ours, theirs = (Descriptor(end.detach()) for end in socket.socketpair())
        number = next(self._numbers)
        if isinstance(request, control.Subscribe) and request.to == "frames":
            self._kept.admit(
                number,
                peer.owner,
                lambda error: process.tell(
                    commands.Withhold(number, control.Failure.of(error) if error else None)
                ),
            )
        fed = {name} if isinstance(request, control.Feed) else set()
        self._fed |= fed

        def disconnect() -> None:
            self._fed -= fed
            if answer := process.tell(commands.Disconnect(number)):
                answer.add_done_callback(lambda _: self._kept.forget(number))
            else:
                self._kept.forget(number)

        on_release(disconnect)
        if answer := process.tell(commands.Connect(number, request), [ours]):
            await asyncio.wait([answer], timeout=PATIENCE)
        return theirs

    def _process_for(self, peer: Peer, request: control.Subscribe | control.Feed) -> CameraProcess:
        name = request.camera
        if name not in self._plans:
            known = [each for each in self._plans if self._may_see(peer, each)]
            raise NotFoundError(f"the configuration has no camera {name!r}; {choices(name, known)}")
        if not self._may_see(peer, name):
            raise PermissionDeniedError(
                f"the camera {name} is only for the members of a group; join it (sudo usermod -aG GROUP $USER) "
                "and log in again, or give a container --group-add"
            )
        if isinstance(plan := self._plans[name], ConfigError):
            raise ConfigError(str(plan))
        if isinstance(request, control.Feed) and plan.source != PROGRAM:
            raise InvalidArgumentError(f'the camera {name} takes no feed; that needs source = "{PROGRAM}"')
        if isinstance(request, control.Feed) and name in self._fed:
            raise BusyError(f"the camera {name} has a feed already; close that first")
        return next(process for process in self._processes.values() if name in process.plans)

    def _may_see(self, peer: Peer, name: str) -> bool:
        if isinstance(plan := self._plans.get(name), CameraPlan):
            return peer.groups.issuperset(plan.groups)
        with contextlib.suppress(ConfigError):  # If its group is its fault, all may hear of that.
            return plan is not None and peer.groups.issuperset(group_numbers(self._config.cameras[name]))
        return True

    def _place(self) -> None:
        placed: defaultdict[str, dict[str, CameraPlan]] = defaultdict(dict)
        for name, plan in self._plans.items():
            if isinstance(plan, CameraPlan):
                alone = self._config.cameras[plan.origin].isolate or self._shared_crashes > 1
                placed[plan.origin if alone else _SHARED][name] = plan
        for key in self._processes.keys() - placed.keys():
            self._processes.pop(key).stop()
        for key, plans in placed.items():
            if key not in self._processes:
                self._processes[key] = CameraProcess(self._context, self._kept, self._note_crash)
            self._processes[key].run(plans)

    def _note_crash(self, process: CameraProcess) -> None:
        """Nothing tells whose stream has crashed the decoder. If that happens again, no camera shares a process."""
        if (
            process is self._processes.get(_SHARED)
            and len({plan.origin for plan in process.plans.values()}) > 1
        ):
            self._shared_crashes += 1
            if self._shared_crashes > 1:
                log.error(
                    "the cameras' process has crashed twice, so each gets its own until the daemon restarts"
                )
                self._place()
