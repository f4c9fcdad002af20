"""The metadata that tensord writes into a model's file: a JSON object with a version and the fields of Metadata."""

import logging

import msgspec

from tensord_shm.errors import InvalidArgumentError
from tensord_shm.protocol.metadata import Statement
from tensord_shm.specs import DYNAMIC, Metadata, image_sides

ORIGIN = "tensord's metadata"
VERSION = 1

_log = logging.getLogger(__name__)


class _Document(Metadata, frozen=True, kw_only=True):
    version: int


def write(metadata: Metadata) -> bytes:
    return msgspec.json.encode(_Document(version=VERSION, **msgspec.structs.asdict(metadata)))


def read(content: bytes) -> Statement:
    try:
        document = msgspec.json.decode(content, type=_Document)
        if document.version != VERSION:
            raise InvalidArgumentError(f"it has version {document.version}; upgrade tensord")
        shape = document.input_shape or ()
        size = image_sides(shape) if len(shape) == 4 and DYNAMIC not in shape else None
        return msgspec.structs.replace(Statement.of(document), size=size).checked()
    except (msgspec.DecodeError, InvalidArgumentError, RecursionError, ValueError) as error:
        _log.warning("ignoring tensord's metadata in a model: %r", str(error)[:200])
        return Statement()
