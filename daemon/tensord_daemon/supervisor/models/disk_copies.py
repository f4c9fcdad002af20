"""Moves a large model's file out of RAM when its runtime has a copy of the weights.

The daemon and each client keep the file, in order to load the model again after a crash. Until then nobody reads
it, so it can wait on disk, where it takes only pages that the kernel may drop.
"""

import asyncio
import os
import stat
from dataclasses import replace

from tensord_daemon.supervisor.models.cache import Cache
from tensord_daemon.supervisor.models.sources import ReceivedModel
from tensord_daemon.supervisor.models.trials import Tried
from tensord_shm import memory
from tensord_shm.memory import Descriptor
from tensord_shm.model_files import ModelFiles

_SMALLEST_BYTES = 1 << 20
_CHUNK_BYTES = 1 << 20


async def moved_to_disk(cache: Cache, source: ReceivedModel, tried: Tried) -> ReceivedModel:
    """The source with its file on disk, if that is of use and possible, or else as it is."""
    file = source.files.file
    if tried.report.copies_weights and file.size() >= _SMALLEST_BYTES and memory.is_in_ram(file):
        copy = await asyncio.to_thread(cache.open_copy, source.digest, file.view())
        if copy:
            return replace(source, files=ModelFiles(copy, source.files.parts))
    return source


def is_disk_copy(file: Descriptor) -> bool:
    """Whether a client's file looks like one that this daemon, or the one before it, handed out."""
    info = os.fstat(file.fileno())
    return info.st_mode == stat.S_IFREG | Cache.COPY_MODE and info.st_uid == os.geteuid()


def back_in_ram(file: Descriptor, nbytes: int) -> Descriptor:
    """A sealed copy of a file that a client sent. It is read and not mapped, since its sender might shrink it."""
    offsets = range(0, nbytes, _CHUNK_BYTES)
    return memory.immutable(os.pread(file.fileno(), min(_CHUNK_BYTES, nbytes - at), at) for at in offsets)
