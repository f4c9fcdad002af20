"""What each SOURCE on the command line is, and where its output goes."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tensord_daemon.cameras.address import Medium, SourceAddress, is_url
from tensord_daemon.media.photos import is_photo
from tensord_shm.errors import InvalidArgumentError, NotFoundError, PermissionDeniedError

TENSOR_SUFFIXES = (".npy", ".npz")


class Kind(enum.Enum):
    """The value is the suffix of what is written for it into a folder."""

    PHOTO = ".jpg"
    CLIP = ".mp4"
    CAMERA = ".mkv"  # Unlike MP4, it still plays if the power fails while it is written.
    ARRAY = ".npz"


class RunSource(NamedTuple):
    name: str
    """As the user gave it, but a URL without what may be a password."""
    kind: Kind
    address: SourceAddress
    key: str | None = None
    """The input that an array is for, if the user named it."""
    output: Path | None = None
    further: tuple[RunSource, ...] = ()
    """The arrays for the model's other inputs."""


def find_sources(words: Sequence[str], destination: str | None) -> list[RunSource]:
    sources = _told_apart([_identify(word) for word in words])
    if destination is None:
        return sources
    if is_url(destination):
        raise InvalidArgumentError("--output is a file or a folder; it cannot send a stream to a URL")
    output = Path(destination)
    if not output.suffix or destination.endswith("/") or (_identity(output) and output.is_dir()):
        outputs = _in_folder(output, sources)
    elif len(sources) == 1 or all(source.kind is Kind.ARRAY for source in sources):
        outputs = [output] * len(sources)
    else:
        raise InvalidArgumentError(f"--output {output} is one file, but {len(sources)} sources need a folder")
    inputs = {_identity(Path(source.address.location)) for source in sources}
    for source, path in zip(sources, outputs, strict=True):
        if (identity := _identity(path)) and identity in inputs:
            raise InvalidArgumentError(f"--output would overwrite the source {path}; choose another place")
        if source.kind is Kind.ARRAY and path.suffix not in TENSOR_SUFFIXES:
            raise InvalidArgumentError(f"--output for arrays is a .npy or .npz file or a folder, not {path}")
        if source.kind in (Kind.CLIP, Kind.CAMERA) and path.suffix in TENSOR_SUFFIXES:
            raise InvalidArgumentError(f"--output for a video is a video file or a folder, not {path}")
    try:
        outputs[0].parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InvalidArgumentError(f"cannot make the folder {outputs[0].parent}: {error.strerror}") from None
    return [source._replace(output=path) for source, path in zip(sources, outputs, strict=True)]


def readable_path(source: RunSource) -> Path:
    """The source's file, or an error that says why it cannot be read."""
    path = Path(source.address.location)
    try:
        if not path.is_fifo():  # Its writer would take our closing it for the end.
            path.open("rb").close()
    except IsADirectoryError:
        raise InvalidArgumentError(f"it is a folder; name its files, as in {path / '*.jpg'}") from None
    except PermissionError:
        raise PermissionDeniedError("no permission to read it") from None
    except OSError as error:
        advice = f"; a camera is named as in /dev/video{path}" if source.name.isdecimal() else ""
        raise NotFoundError(f"cannot open it: {error.strerror}{advice}") from None
    return path


def _identify(word: str) -> RunSource:
    address = SourceAddress.parse(word)
    if address.medium is not Medium.FILE:
        return RunSource(address.name, Kind.CAMERA, address)
    path = Path(address.location)
    if path.suffix.lower() == ".npy":
        key, equals, rest = word.partition("=")
        if equals and not _identity(path):
            return RunSource(rest, Kind.ARRAY, SourceAddress.parse(rest), key)
        return RunSource(word, Kind.ARRAY, address)
    return RunSource(word, Kind.PHOTO if is_photo(path) else Kind.CLIP, address)


def _told_apart(sources: list[RunSource]) -> list[RunSource]:
    """Numbers the cameras whose URLs differ only in what is not shown, such as "?channel=2"."""
    locations: dict[str, list[str]] = {}
    named = []
    for source in sources:
        alike = locations.setdefault(source.name, [])
        if source.address.location not in alike:
            alike.append(source.address.location)
        rank = alike.index(source.address.location) + 1
        named.append(source._replace(name=f"{source.name} ({rank})") if rank > 1 else source)
    return named


def _in_folder(folder: Path, sources: list[RunSource]) -> list[Path]:
    """Named after the sources, and numbered where those share a name."""
    uses: dict[Path, int] = {}
    paths = []
    for source in sources:
        stem = Path(source.address.name).stem.strip(".") or "stream"
        path = plain = folder / f"{stem}{source.kind.value}"
        while path in uses:
            uses[plain] += 1
            path = folder / f"{stem}-{uses[plain]}{source.kind.value}"
        uses[path] = 1
        paths.append(path)
    return paths


def _identity(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino
