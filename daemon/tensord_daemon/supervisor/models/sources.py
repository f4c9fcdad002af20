"""A model's files as the daemon holds them."""

import asyncio
import contextlib
import hashlib
import os
from collections.abc import AsyncIterator
from dataclasses import dataclass, replace
from weakref import WeakValueDictionary

import msgspec

from tensord_daemon import worker_protocol
from tensord_daemon.supervisor.budgets import Charge, Ledger
from tensord_daemon.supervisor.processes.devices import KnownDevice
from tensord_shm import memory
from tensord_shm.memory import Descriptor
from tensord_shm.model_files import ModelFiles
from tensord_shm.specs import CompileOptions


@dataclass(frozen=True)
class ReceivedModel:
    files: ModelFiles
    digest: str
    trusted: bool
    """From the administrator's configuration."""

    @classmethod
    async def of(cls, files: ModelFiles, *, trusted: bool = False) -> "ReceivedModel":
        files.check()
        layout = msgspec.json.encode([files.parts[0].nbytes, files.parts[1:]])  # The main name is no content.

        def digest() -> str:
            hashed = hashlib.sha256(layout)
            hashed.update(files.file.view())
            return hashed.hexdigest()

        return cls(files, await asyncio.to_thread(digest), trusted)

    def __str__(self) -> str:
        return repr(self.files.name) if self.files.name else "the model"

    def recipe(self, device: KnownDevice, options: CompileOptions) -> worker_protocol.Recipe:
        return worker_protocol.Recipe(
            device=device.recipe, parts=self.files.parts, options=options, trusted=self.trusted
        )

    def open_for_client(self) -> Descriptor:
        """The same file, opened anew, so that the client shares no offset, flag or lock with anybody."""
        return Descriptor(os.open(f"/proc/self/fd/{self.files.file.fileno()}", os.O_RDONLY | os.O_CLOEXEC))


class Copies:
    """The daemon's own copies of the files that clients send, one for each content.

    Seals protect a memfd's bytes, but the user who made it can still take away everybody's right to open it.
    """

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._by_digest: WeakValueDictionary[str, ModelFiles] = WeakValueDictionary()
        self._copying: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    def add(self, source: ReceivedModel) -> None:
        """For a source whose file the daemon made."""
        self._by_digest[source.digest] = source.files

    @contextlib.asynccontextmanager
    async def of(self, sent: ReceivedModel) -> AsyncIterator[tuple[ReceivedModel, Charge]]:
        """The source with the daemon's file, and the reservation for that file if it is a new one."""
        with Charge([self._ledger]) as reservation:
            async with self._copying.setdefault(sent.digest, asyncio.Lock()):
                if not (copy := self._by_digest.get(sent.digest)):
                    reservation.add({"model_memory": sent.files.file.size()})
                    file = await asyncio.to_thread(memory.immutable, [sent.files.file.view()])
                    copy = self._by_digest[sent.digest] = ModelFiles(file, sent.files.parts)
            yield replace(sent, files=ModelFiles(copy.file, sent.files.parts)), reservation
