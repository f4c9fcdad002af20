"""What each SOURCE on the command line is, and where its output goes."""

from __future__ import annotations

import enum
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tensord_daemon.cli.run.photos import is_photo
from tensord_shm.errors import InvalidArgumentError, NotFoundError, PermissionDeniedError

TENSOR_SUFFIXES = (".npy", ".npz")

_URL = re.compile(r"(?P<scheme>[a-z][a-z0-9+]*://)(.*@)?(?P<place>[^?]*).*", re.IGNORECASE | re.DOTALL)


class Kind(enum.Enum):
    """The value is the suffix of what is written for it into a folder."""

    PHOTO = ".jpg"
    CLIP = ".mp4"
    CAMERA = ".mkv"  # Unlike MP4, it still plays if the power fails while it is written.
    ARRAY = ".npz"


class Source(NamedTuple):
    name: str
    """As the user gave it, but a URL without its credentials and query."""
    kind: Kind
    location: Path | str
    """Text for a URL."""
    key: str | None = None
    """The input that an array is for, if the user named it."""
    output: Path | None = None
    further: tuple[Source, ...] = ()
    """The arrays for the model's other inputs."""


def find_sources(words: Sequence[str], destination: str | None) -> list[Source]:
    sources = [_identify(word) for word in words]
    if destination is None:
        return sources
    output = Path(destination)
    if not output.suffix or destination.endswith("/") or (_identity(output) and output.is_dir()):
        outputs = _in_folder(output, sources)
    elif len(sources) == 1 or all(source.kind is Kind.ARRAY for source in sources):
        outputs = [output] * len(sources)
    else:
        raise InvalidArgumentError(f"--output {output} is one file, but {len(sources)} sources need a folder")
    inputs = {_identity(source.location) for source in sources if isinstance(source.location, Path)}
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


def readable_path(source: Source) -> Path:
    """The source's file, or an error that says why it cannot be read."""
    path = Path(source.location)
    try:
        if not path.is_fifo():  # Its writer would take our closing it for the end.
            path.open("rb").close()
    except IsADirectoryError:
        raise InvalidArgumentError(f"it is a folder; name its files, as in {path / '*.jpg'}") from None
    except PermissionError:
        advice = "; join the group that owns it, usually video" if source.kind is Kind.CAMERA else ""
        raise PermissionDeniedError(f"no permission to read it{advice}") from None
    except OSError as error:
        advice = f"; a camera is named as in /dev/video{path}" if source.name.isdecimal() else ""
        raise NotFoundError(f"cannot open it: {error.strerror}{advice}") from None
    return path


def _identify(word: str) -> Source:
    if url := _URL.fullmatch(word):
        return Source(url["scheme"] + url["place"], Kind.CAMERA, word)
    path = Path(word)
    if path.suffix.lower() == ".npy":
        key, equals, rest = word.partition("=")
        if equals and not _identity(path):
            return Source(rest, Kind.ARRAY, Path(rest), key)
        return Source(word, Kind.ARRAY, path)
    if word.startswith(("/dev/video", "/dev/v4l/")) or (_identity(path) and path.is_char_device()):
        return Source(word, Kind.CAMERA, path)
    return Source(word, Kind.PHOTO if is_photo(path) else Kind.CLIP, path)


def _in_folder(folder: Path, sources: list[Source]) -> list[Path]:
    """Named after the sources, and numbered where those share a name."""
    uses: dict[Path, int] = {}
    paths = []
    for source in sources:
        stem = Path(source.name).stem or "stream"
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
