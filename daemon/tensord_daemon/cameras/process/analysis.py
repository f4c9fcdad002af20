"""Turns a camera's pictures into results and events. It belongs to the camera's thread."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import msgspec

import tensord
from tensord._cameras.records import runs_of_class_map, runs_of_mask
from tensord_daemon.cameras.process.models import TOP_CLASSES, CameraModel
from tensord_daemon.cameras.process.second_opinions import SecondOpinions
from tensord_daemon.cameras.process.selection import ClassFilter
from tensord_daemon.cameras.process.shots import Shot
from tensord_daemon.cameras.scene.motion import MotionGate
from tensord_daemon.cameras.scene.scene import Change, Scene, Tracked
from tensord_daemon.config import CameraTable
from tensord_shm.errors import ConfigError
from tensord_shm.protocol import cameras
from tensord_shm.protocol.frames import Box

_FOR_A_DETECTOR = ("then", "zones", "lines", "min_size")


class Happening(NamedTuple):
    event: cameras.Event
    shot: Shot | None
    """The picture that its detection is of, unless nobody wanted JPEGs then."""


class _DetectionSighting(msgspec.Struct, frozen=True):
    """A detection, as the tracker takes it."""

    index: int
    score: float
    box: Box
    detection: tensord.Detection
    shot: Shot | None
    """For the JPEG of an event. None for a faint one, and while none is wanted, since it keeps a frame from reuse."""


class Analysis:
    def __init__(
        self, settings: CameraTable, numbers: Iterator[int], wants_jpegs: Callable[[], bool]
    ) -> None:
        self.model: CameraModel | None = None
        self._settings = settings
        self._wants_jpegs = wants_jpegs
        self._second_model: CameraModel | None = None
        self._selection = ClassFilter(settings)
        lines = {name: (start, end) for name, (start, end) in settings.lines.items()}
        self._scene: Scene[_DetectionSighting] = Scene(numbers, settings.zones, lines)
        self._opinions = SecondOpinions(settings.then.classes if settings.then else None)
        self._gate: MotionGate | None = None
        self._latest: cameras.Result | None = None
        """Of the latest run, if the gate knows its picture."""
        self._view: object = None
        """Tracks go on only while this stays the same."""
        self._happenings: list[Happening] = []

    def open_models(self, runtime: tensord.Runtime) -> None:
        """Also in place of earlier versions. Raises ConfigError for what only a reload can mend."""
        settings = self._settings
        for old in filter(None, (self.model, self._second_model)):
            old.close()
        self.model = self._second_model = self._latest = None
        if settings.model is None:
            return
        model = CameraModel(runtime, settings.model, settings)
        model.check_classes("classes", settings.classes or ())
        if not model.is_detector and (idle := [key for key in _FOR_A_DETECTOR if getattr(settings, key)]):
            raise ConfigError(f"{idle[0]} needs a detector, and the model {model.name!r} finds no objects")
        if settings.then:
            model.check_classes("then.classes", settings.then.classes or ())
            second = CameraModel(runtime, settings.then.model, settings)
            if second.is_segmenter:
                raise ConfigError(
                    f"then needs a classifier or a detector, and {second.name!r} gives a class map"
                )
            self._second_model = second
        self._selection = (
            ClassFilter(settings) if model.is_detector else ClassFilter(settings, default_threshold=0.0)
        )
        self.model = model

    def analyse(self, shot: Shot, runtime: tensord.Runtime) -> cameras.Result:
        moment = shot.moment
        plain = cameras.Result(
            sequence=moment.sequence, time=moment.time, captured=moment.captured, layout=shot.layout
        )
        if not (model := self.model):
            return plain
        view = shot.layout.width, shot.layout.height, moment.round, model.metadata.labels
        if view != self._view:
            self.end_tracks(moment.time)
            self._view = view
        if not self._has_changed(shot) and (latest := self._latest):
            return msgspec.structs.replace(
                plain,
                still=True,
                detections=latest.detections,
                classes=latest.classes,
                class_map=latest.class_map,
            )
        # If the run fails, the next picture is not taken for one that the model has seen.
        self._latest = None
        frame = shot.frame(runtime)
        executor = model.run(frame, self._crop(frame))
        if model.is_classifier:
            count = max(len(model.metadata.labels), TOP_CLASSES) if self._settings.classes else TOP_CLASSES
            result = msgspec.structs.replace(plain, classes=self._wanted(executor.top_k(count))[:TOP_CLASSES])
        elif model.is_segmenter:
            runs = runs_of_class_map(executor.class_map())
            result = msgspec.structs.replace(
                plain, classes=self._wanted(model.classes_by_area(runs)), class_map=runs
            )
        else:
            result = msgspec.structs.replace(plain, detections=self._objects(executor, shot, frame))
        self._latest = result
        return result

    def end_tracks(self, time: float) -> None:
        self._note(self._scene.clear(), time)
        self._latest = None

    def take_happenings(self) -> list[Happening]:
        happenings, self._happenings = self._happenings, []
        return happenings

    def _has_changed(self, shot: Shot) -> bool:
        settings = self._settings
        if not settings.motion:
            return True
        self._gate = self._gate or MotionGate(settings.ignore, settings.crop)
        unsure = self._latest is None or not self._scene.settled or self._opinions.wants_another_look
        return self._gate.admits(shot.luma(), shot.moment.seconds, anyway=unsure)

    def _crop(self, frame: tensord.Frame) -> Box:
        x0, y0, x1, y1 = self._settings.crop
        width, height = frame.width, frame.height
        return int(x0 * width), int(y0 * height), math.ceil(x1 * width), math.ceil(y1 * height)

    def _wanted(self, classes: Iterable[tensord.Classification]) -> tuple[cameras.ScoredClass, ...]:
        wanted = filter(self._selection.is_clear, classes)
        return tuple(cameras.ScoredClass(each.index, each.label, each.score) for each in wanted)

    def _objects(
        self, executor: tensord.Executor, shot: Shot, frame: tensord.Frame
    ) -> tuple[cameras.FoundObject, ...]:
        selection, size, moment = self._selection, (frame.width, frame.height), shot.moment
        kept = shot if self._wants_jpegs() else None
        found: list[_DetectionSighting] = []
        faint: list[_DetectionSighting] = []
        for each in selection.wanted(executor.detections(threshold=selection.lowest), size):
            group, picture = (found, kept) if selection.is_clear(each) else (faint, None)
            group.append(_DetectionSighting(each.index, each.score, each.box, each, picture))
        tracked, changes = self._scene.update(found, faint, moment.seconds, size)
        try:
            if self._second_model:
                by_track = {each.track: each.detection.detection for each in reversed(tracked)}
                self._opinions.look(self._second_model, frame, by_track, moment.seconds)
        finally:  # The scene tells of each change once, so its events must not fail with the second model.
            self._note(changes, moment.time)
        return tuple(map(self._describe, tracked))

    def _note(self, changes: list[Change[_DetectionSighting]], time: float) -> None:
        for change in changes:
            event = cameras.Event(
                change.kind, time, self._describe(change.subject), change.name, change.direction
            )
            self._happenings.append(Happening(event, change.subject.detection.shot))
        self._opinions.keep_only(self._scene.track_numbers)

    def _describe(self, tracked: Tracked[_DetectionSighting]) -> cameras.FoundObject:
        detection = tracked.detection.detection
        return cameras.FoundObject(
            index=detection.index,
            label=detection.label,
            score=detection.score,
            box=detection.box,
            track=tracked.track,
            zones=tracked.zones,
            classes=self._opinions.of(tracked.track),
            keypoints=detection.keypoints,
            mask=() if detection.mask is None else runs_of_mask(detection.mask),
        )
