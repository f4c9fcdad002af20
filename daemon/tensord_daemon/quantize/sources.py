"""Finds the samples in the user's files, and picks from them evenly."""

import contextlib
import os
import shutil
import tempfile
import warnings
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from tensord_daemon.cameras.address import Medium, SourceAddress
from tensord_daemon.media.arrays import read_array
from tensord_daemon.media.photos import is_photo, read_photo, shrink_factor
from tensord_daemon.quantize.feeding import Feeder
from tensord_daemon.quantize.formats.interface import Arrays
from tensord_shm.errors import Error, InvalidArgumentError, NotFoundError
from tensord_shm.protocol.frames import FrameLayout

if TYPE_CHECKING:
    from tensord_daemon.cameras.sources import DecodedPicture

_ARRAY_SUFFIXES = (".npy", ".npz")
_CLIP_SUFFIXES = (
    ".3gp", ".avi", ".flv", ".gif", ".h264", ".h265", ".m4v", ".mjpeg", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts",
    ".ts", ".webm", ".wmv",
)  # fmt: skip
"""In a folder, only these are taken for clips. Data sets keep labels and notes beside their pictures."""


class SampleSource(ABC):
    def __init__(self, path: Path, feeder: Feeder, *, was_named: bool) -> None:
        self.path = path
        self._feeder = feeder
        self._was_named = was_named

    @abstractmethod
    def count(self) -> int: ...

    @abstractmethod
    def read(self, indices: Sequence[int]) -> Iterator[Arrays]:
        """The samples with these rising indices."""

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        """Names the file in an error. One bad file in a folder is only passed over, with a warning."""
        try:
            yield
        except Error as error:
            if self._was_named:
                raise InvalidArgumentError(f"{self.path}: {error}") from None
            warnings.warn(f"passing over {self.path}: {error}", stacklevel=1)


class _Photo(SampleSource):
    def count(self) -> int:
        return 1

    def read(self, indices: Sequence[int]) -> Iterator[Arrays]:
        photo = read_photo(self.path)
        photo = photo.reduce(shrink_factor(photo))
        layout = FrameLayout.create(*photo.size, "rgb", stride=3 * photo.width)
        yield self._feeder.from_frame(layout, np.asarray(photo))


class _VideoSamples(SampleSource):
    def count(self) -> int:
        count = 0
        for _, stated in self._pictures():
            if stated:
                return stated
            count += 1
        return count

    def read(self, indices: Sequence[int]) -> Iterator[Arrays]:
        wanted = set(indices)
        for picture, _ in self._pictures():
            if picture.number in wanted:
                frame = np.empty(picture.layout.nbytes, np.uint8)
                picture.copy_to(frame)
                yield self._feeder.from_frame(picture.layout, frame)

    def _pictures(self) -> Iterator[tuple["DecodedPicture", int | None]]:
        """Each with the number of frames that the clip's header states."""
        try:
            from tensord_daemon.cameras.sources import DecodedPicture, VideoSource
        except ImportError as error:
            raise InvalidArgumentError(
                f"it is no photo, and clips need PyAV ({error}): pip install 'tensord[video]'"
            ) from None
        with contextlib.closing(
            VideoSource(SourceAddress(str(self.path), Medium.FILE, str(self.path)))
        ) as video:
            yield from ((each, video.frame_count) for each in video if isinstance(each, DecodedPicture))


class _Arrays(SampleSource):
    def __init__(self, path: Path, feeder: Feeder, scratch: Path, *, was_named: bool) -> None:
        super().__init__(path, feeder, was_named=was_named)
        self._scratch = scratch

    def count(self) -> int:
        with self._stacks() as stacks:
            return len(stacks[0])

    def read(self, indices: Sequence[int]) -> Iterator[Arrays]:
        with self._stacks() as stacks:
            yield from (self._feeder.from_stacks(stacks, index) for index in indices)

    @contextlib.contextmanager
    def _stacks(self) -> Iterator[Arrays]:
        """An archive is unpacked to disk and mapped from there, so that only the picked samples take memory."""
        if self.path.suffix.lower() == ".npy":
            yield self._feeder.stacks({"": read_array(self.path)})
            return
        with tempfile.TemporaryDirectory(dir=self._scratch) as folder:
            arrays = {}
            try:
                with zipfile.ZipFile(self.path) as archive:
                    for position, member in enumerate(archive.namelist()):
                        unpacked = Path(folder, str(position))
                        with archive.open(member) as source, unpacked.open("wb") as target:
                            shutil.copyfileobj(source, target)
                        with contextlib.suppress(InvalidArgumentError):  # Labels may be Python objects.
                            arrays[member.removesuffix(".npy")] = read_array(unpacked)
            except (zipfile.BadZipFile, zlib.error, OSError, EOFError, RuntimeError) as error:
                raise InvalidArgumentError(f"cannot unpack it as an .npz file: {error}") from None
            yield self._feeder.stacks(arrays)


def find_sources(paths: Sequence[Path], feeder: Feeder, scratch: Path) -> list[SampleSource]:
    sources: list[SampleSource] = []
    for named in paths:
        if not os.access(named, os.R_OK) or not (named.is_dir() or named.is_file()):
            raise NotFoundError(
                f"{SourceAddress.parse(str(named)).name} is no file or folder that can be read; "
                "samples are photos, clips, .npy and .npz files, or folders of them"
            )
        for path in _files_in(named) if named.is_dir() else [named]:
            was_named, suffix = path == named, path.suffix.lower()
            if suffix in _ARRAY_SUFFIXES:
                sources.append(_Arrays(path, feeder, scratch, was_named=was_named))
            elif is_photo(path):
                sources.append(_Photo(path, feeder, was_named=was_named))
            elif was_named or suffix in _CLIP_SUFFIXES:
                sources.append(_VideoSamples(path, feeder, was_named=was_named))
    if not sources:
        raise InvalidArgumentError(
            f"there are no samples: no photo, clip, .npy or .npz file is in {', '.join(map(str, paths))}"
        )
    if has_pictures(sources):
        feeder.check_takes_pictures()
    return sources


def has_pictures(sources: Sequence[SampleSource]) -> bool:
    return not all(isinstance(source, _Arrays) for source in sources)


def pick(sources: Sequence[SampleSource], limit: int) -> list[tuple[SampleSource, list[int]]]:
    """At most `limit` samples. Each file gets an equal share, so that one long clip does not crowd out the photos."""
    counts = {}
    for index in _spread(len(sources), limit):
        with (source := sources[index]).blamed():
            counts[source] = source.count()
    shares: dict[SampleSource, int] = {}
    for source in sorted(counts, key=counts.__getitem__):
        shares[source] = min(counts[source], limit // (len(counts) - len(shares)))
        limit -= shares[source]
    return [(source, _spread(count, shares[source])) for source, count in counts.items() if count]


def _spread(count: int, most: int) -> list[int]:
    """One index from each of `most` equal stretches. A fixed step could keep in time with the order of the data."""
    edges = np.linspace(0, count, min(count, most) + 1).round().astype(int)
    return [int(index) for index in np.random.default_rng(0).integers(edges[:-1], edges[1:])]


def _files_in(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        paths = (Path(parent, name) for name in sorted(names) if not name.startswith("."))
        yield from filter(Path.is_file, paths)
