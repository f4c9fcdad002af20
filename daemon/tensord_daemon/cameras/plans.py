"""Checks each camera of a configuration by itself, so that a fault in one leaves the others running."""

import grp
import itertools
import re
from pathlib import Path
from typing import NamedTuple

import msgspec

from tensord_daemon.cameras.address import OTHER_CAMERA, PROGRAM, Medium, SourceAddress, is_url
from tensord_daemon.config import CameraTable, Config, Outline
from tensord_shm.errors import ConfigError, Error
from tensord_shm.protocol import status
from tensord_shm.text import choices, printable

_Point = tuple[float, float]

MAX_CORNERS = 256
_CONTROL_OR_SURROGATE = re.compile(r"[\x00-\x1f\ud800-\udfff]")
_MAX_SOURCE_BYTES = 8192
_FOR_A_MODEL = (
    "threshold",
    "classes",
    "motion",
    "then",
    "zones",
    "lines",
    "ignore",
    "min_size",
    "crop",
    "priority",
)


class CameraPlan(msgspec.Struct, frozen=True, kw_only=True):
    """All that a camera runs by. A reload starts it anew only if this changes."""

    settings: CameraTable
    source: str
    """From `source` or `source_file`. It may hold a password."""
    shown_source: str
    origin: str
    """The camera that gets the pictures: this one, or the last of a chain of `camera:NAME`."""
    groups: tuple[int, ...]
    """A program must be in all of them, since it sees the pictures of every camera of that chain."""

    def __repr__(self) -> str:
        return f"<Plan for {self.shown_source}>"


class _SourceOrigin(NamedTuple):
    name: str
    groups: tuple[int, ...]


def plan_cameras(config: Config) -> dict[str, CameraPlan | ConfigError]:
    """It reads each `source_file`. An error names its camera."""
    plans: dict[str, CameraPlan | ConfigError] = {}
    for name in config.cameras:
        try:
            plans[name] = _plan(name, config, ())
        except Error as error:
            plans[name] = ConfigError(printable(f"camera {name}: {error}"))
    return plans


def first_status(name: str, plan: CameraPlan) -> status.Camera:
    settings = plan.settings
    return status.Camera(
        name=name,
        state="connecting",
        source=plan.shown_source,
        model=settings.model or "",
        zones=settings.zones,
        lines=settings.lines,
    )


def _plan(name: str, config: Config, followers: tuple[str, ...]) -> CameraPlan:
    settings = config.cameras[name]
    source = _source_of(settings)
    if _CONTROL_OR_SURROGATE.search(source.strip() + settings.source_file):
        raise ConfigError("its source has a control character, or lies in a folder whose name is not UTF-8")
    _check_models(settings, config)
    _check_regions(settings)
    origin, address = _SourceOrigin(name, ()), None
    if source.startswith(OTHER_CAMERA):
        origin = _origin_of(source.removeprefix(OTHER_CAMERA), config, (*followers, name))
        if settings.isolate:
            raise ConfigError(f"it shares the process of the camera {origin.name}; put isolate there")
    elif source != PROGRAM:
        address = SourceAddress.parse(source)
    shown = address.name if address else source
    if settings.hardware_decoding and not address:
        raise ConfigError(
            f"hardware_decoding does nothing for the source {shown!r}, which is not decoded here"
        )
    if settings.loop and (not address or address.medium is Medium.DEVICE):
        raise ConfigError(f"loop is for a video file, not for the source {shown!r}")
    return CameraPlan(
        settings=settings,
        source=source,
        shown_source=shown,
        origin=origin.name,
        groups=origin.groups + group_numbers(settings),
    )


def group_numbers(settings: CameraTable) -> tuple[int, ...]:
    if not isinstance(group := settings.group, str):
        return () if group is None else (group,)
    try:
        return (grp.getgrnam(group).gr_gid,)
    except KeyError:
        raise ConfigError(f"group: this machine has no group {group!r}") from None


def _origin_of(name: str, config: Config, followers: tuple[str, ...]) -> _SourceOrigin:
    if name in followers:
        raise ConfigError(
            f"source: these cameras take their pictures from each other: {', '.join(followers)}"
        )
    if name not in config.cameras:
        raise ConfigError(f"source: there is no such camera; {choices(name, config.cameras)}")
    try:
        plan = _plan(name, config, followers)
    except ConfigError as error:
        raise ConfigError(f"its source, the camera {name}, cannot start: {error}") from None
    return _SourceOrigin(plan.origin, plan.groups)


def _source_of(settings: CameraTable) -> str:
    if bool(settings.source) == bool(settings.source_file):
        raise ConfigError("give it either source or source_file")
    if not settings.source_file:
        return settings.source
    path = Path(settings.source_file)
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(_MAX_SOURCE_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"cannot read the source_file {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"the source_file {path} is not UTF-8; save it as UTF-8") from None
    lines = [line for line in map(str.strip, text.splitlines()) if line and not line.startswith("#")]
    if len(lines) != 1 or len(text) > _MAX_SOURCE_BYTES or not is_url(lines[0]):
        raise ConfigError(f"the source_file {path} must hold one line: the URL, without quotes")
    return lines[0]


def _check_models(settings: CameraTable, config: Config) -> None:
    if settings.model is None:
        default = CameraTable()
        if idle := [key for key in _FOR_A_MODEL if getattr(settings, key) != getattr(default, key)]:
            raise ConfigError(f"{idle[0]} does nothing without a model")
    for model in settings.models:
        if model not in config.models:
            raise ConfigError(f"the configuration serves no model {model!r}; {choices(model, config.models)}")
    for key, classes in (
        ("classes", settings.classes),
        ("then.classes", settings.then and settings.then.classes),
    ):
        if classes is not None and not classes:
            raise ConfigError(f"{key} is empty; leave it out to have all classes")


def _check_regions(settings: CameraTable) -> None:
    for name in (*settings.zones, *settings.lines):
        if not (name.isprintable() and 0 < len(name) <= 64):
            raise ConfigError(
                f"the name {name[:80]!r} of a zone or a line must be 1 to 64 printable characters"
            )
    polygons = {f"zones.{name}": zone for name, zone in settings.zones.items()}
    polygons |= {f"polygon {number} of ignore": polygon for number, polygon in enumerate(settings.ignore, 1)}
    for key, polygon in polygons.items():
        _check_inside(key, polygon)
        if not 3 <= len(polygon) <= MAX_CORNERS or _is_flat(polygon):
            raise ConfigError(f"{key} needs from 3 to {MAX_CORNERS} corners that are not all in one line")
        if edges := _crossing_edges(polygon):
            first, second = (" to ".join(map(_written, edge)) for edge in edges)
            raise ConfigError(
                f"{key} crosses itself: the edge from {first} crosses the one from {second}; "
                "list the corners in the order in which you would walk round it"
            )
    for name, line in settings.lines.items():
        _check_inside(f"lines.{name}", line)
        if len(line) != 2 or line[0] == line[1]:
            raise ConfigError(f"lines.{name} needs two different points, its ends")
    x0, y0, x1, y1 = settings.crop
    _check_inside("crop", ((x0, y0), (x1, y1)))
    if x0 >= x1 or y0 >= y1:
        raise ConfigError("crop is empty; give it as [left, top, right, bottom]")


def _check_inside(key: str, shape: Outline) -> None:
    for x, y in shape:
        if not (0 <= x <= 1 and 0 <= y <= 1):
            raise ConfigError(
                f"the point {_written((x, y))} of {key} is outside the picture; "
                "give fractions of its width and height, from 0 to 1"
            )


def _written(point: _Point) -> str:
    return "[{:g}, {:g}]".format(*point)


def _is_flat(polygon: Outline) -> bool:
    start, end = min(polygon), max(polygon)
    return not any(_side(start, end, corner) for corner in polygon)


def _crossing_edges(polygon: Outline) -> tuple[Outline, Outline] | None:
    """Edges that only touch do not cross, so the last corner may repeat the first, and a slit may lead to a hole.

    The page checks a drawn zone in the same way, in bridges/web/page/toml.js.
    """
    edges = list(itertools.pairwise((*polygon, polygon[0])))
    for edge in edges:
        sides = [_side(*edge, corner) for corner in (*polygon, *polygon[:2])]
        for at, other in enumerate(edges):
            # If the other edge ends right on this one, the corner after that tells whether the outline goes through.
            changes_sides = sides[at] * (sides[at + 1] or sides[at + 2]) < 0
            if changes_sides and _side(*other, edge[0]) * _side(*other, edge[1]) < 0:
                return edge, other
    return None


def _side(start: _Point, end: _Point, point: _Point) -> float:
    """Its sign says on which side of the line through `start` and `end` the point is. On the line it is 0."""
    turn = (end[0] - start[0]) * (point[1] - start[1]) - (end[1] - start[1]) * (point[0] - start[0])
    return turn if abs(turn) > 1e-12 else 0
