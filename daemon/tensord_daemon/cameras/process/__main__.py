"""Obeys the supervisor: starts and stops cameras, and hands them their clients' sockets."""

import gc
import os
import socket
from pathlib import Path

from tensord_daemon import heap
from tensord_daemon.asyncio_without_tls import asyncio
from tensord_daemon.cameras import commands
from tensord_daemon.cameras.plans import CameraPlan
from tensord_daemon.cameras.process.camera import RunningCamera
from tensord_daemon.cameras.process.track_numbers import TrackNumbers
from tensord_daemon.child_setup import join_supervisor
from tensord_daemon.link import Link
from tensord_shm.memory import Descriptor
from tensord_shm.protocol import framing
from tensord_shm.protocol.control import Done
from tensord_shm.protocol.framing import Message

_TIDYING_SECONDS = 2.0


class _Host:
    def __init__(self, sock: socket.socket) -> None:
        self._link = Link(sock, framing.MAX_REPLY_BYTES, lambda: os._exit(0))
        self._cameras: dict[str, RunningCamera] = {}
        self._clients: dict[int, asyncio.Task[None]] = {}
        self._numbers: TrackNumbers | None = None

    async def serve(self) -> None:
        while envelope := await self._link.receive():
            answer = await self._obey(envelope.open(commands.COMMANDS), envelope.descriptors)
            self._link.send(envelope.id, answer)

    async def _obey(self, command: commands.Command, descriptors: list[Descriptor]) -> Message:
        match command:
            case commands.SetCameras():
                self._set_cameras(command)
            case commands.Connect():
                sock = socket.socket(fileno=os.dup(descriptors[0].fileno()))
                descriptors[0].close()
                task = self._cameras[command.request.camera].welcome(command.number, command.request, sock)
                self._clients[command.number] = task
                task.add_done_callback(lambda _: self._clients.pop(command.number))
            case commands.Disconnect():
                if client := self._clients.get(command.number):
                    # It has begun by the next turn of the loop, and so tidies up after itself.
                    asyncio.get_running_loop().call_soon(client.cancel)
                    await asyncio.wait([client])
            case commands.Withhold():
                for camera in self._cameras.values():
                    camera.withhold(command.number, command.reason)
            case commands.ReopenModel():
                for camera in self._cameras.values():
                    camera.reopen(command.name)
            case commands.Report():
                return commands.Reported(
                    cameras={name: each.status() for name, each in self._cameras.items()}
                )
        return Done()

    def _set_cameras(self, command: commands.SetCameras) -> None:
        self._numbers = self._numbers or TrackNumbers(Path(os.fsdecode(command.state_dir)))
        for name, camera in list(self._cameras.items()):
            if command.plans.get(name) != camera.plan:
                self._cameras.pop(name).stop()
                asyncio.get_running_loop().call_later(_TIDYING_SECONDS, _tidy_up)
        new: dict[str, CameraPlan] = {
            name: plan for name, plan in command.plans.items() if name not in self._cameras
        }
        for name, plan in new.items():
            self._cameras[name] = RunningCamera(
                name, plan, Path(os.fsdecode(command.runtime_dir)), self._numbers, self._report_kept
            )
        for camera in self._cameras.values():
            camera.lead([each for each in self._cameras.values() if each.plan.origin == camera.name])
        for name in new:
            self._cameras[name].start()

    def _report_kept(self, file: Descriptor, is_fed: bool) -> None:
        self._link.send(0, commands.FrameKept(is_fed), [file])


async def _serve(sock: socket.socket) -> None:
    await _Host(sock).serve()


def _tidy_up() -> None:
    """The parts of a stopped camera refer to each other, and would keep its last pictures."""
    gc.collect()
    heap.give_back_freed_memory()


if __name__ == "__main__":
    asyncio.run(_serve(join_supervisor()))
