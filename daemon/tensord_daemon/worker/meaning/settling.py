"""Settles a model's metadata. This is the only place that does, so no two clients can disagree."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec
from msgspec.structs import replace
from numpy.typing import NDArray

from tensord._answers import fitting, heads
from tensord_daemon.model_facts import ModelFacts, PictureInput
from tensord_drivers.formats.metadata import ultralytics
from tensord_shm.errors import InvalidArgumentError
from tensord_shm.labels import parse_labels
from tensord_shm.protocol.metadata import SIDECAR, Head, Settled, Statement
from tensord_shm.specs import DYNAMIC, Metadata, Shape, image_sides, sized_shape

CALLER = "the caller"
CONFIGURATION = "the configuration"

_COCO_KEYPOINTS = (
    "nose",
    *(
        f"{side}_{joint}"
        for joint in ("eye", "ear", "shoulder", "elbow", "wrist", "hip", "knee", "ankle")
        for side in ("left", "right")
    ),
)
_UNSPOKEN = {"task": "the outputs", "decoder": "the outputs", "keypoint_names": "the convention of COCO"}
"""Where these come from if nobody says them."""
_WISHES = ("mean", "scale", "channel_order", "fit", "pad")


class Statements:
    """Statements with their origins, the strongest first. For each field, the first that speaks wins."""

    def __init__(self, statements: Iterable[tuple[str, Statement]]) -> None:
        self._statements = list(statements)

    def merged(self) -> Statement:
        return functools.reduce(Statement.over, (statement for _, statement in self._statements), Statement())

    def origins(self) -> dict[str, str]:
        return {name: origin for origin, statement in reversed(self._statements) for name in statement.said()}


def settle(facts: ModelFacts, caller: Statement, configuration: Statement) -> Settled:
    """Raises for a fault in what the caller says. A fault of others is kept for whoever asks for answers."""
    users = [(CALLER, _parsed(caller)), (CONFIGURATION, _parsed(configuration))]
    stated = Statements(users).merged()
    sidecar, warnings = Statement(), []
    try:
        sidecar = _sidecar(stated.sidecar, facts)
    except ValueError as fault:
        warnings.append(f"the {SIDECAR} beside the model is not used: {fault}")
    files = [
        (origin, _suited(each, facts.picture)) for origin, each in (*facts.statements, (SIDECAR, sidecar))
    ]
    said = Statements((*users, *files)).merged()

    head, custom = replace(facts.head, decoder=stated.decoder or facts.head.decoder), Statement()
    if facts.outputs is not None:
        image = fitting.image_of(facts.picture.port, facts.picture.tried_shape) if facts.picture else None
        shapes = heads.Shapes(image, facts.outputs)
        head = (
            recognize_as_said(facts.head, shapes, Statements(files).merged())
            if sidecar.said()
            else facts.head
        )
        head = heads.overrule(head, shapes, stated.decoder, said.labels)
        custom = _suited(heads.convention(head, shapes), facts.picture)
    if said.mean or said.scale:  # Half of one normalisation does not go with half of another.
        custom = replace(custom, mean=None, scale=None)
    counted = replace(head, class_count=head.class_count or said.class_count or 0)
    named, labels = heads.name_classes(counted if head.decoder != "rotated" else head, said.labels)
    head = replace(named, class_count=head.class_count or (0 if named.label_fault else named.class_count))

    everyone = Statements((*users, *files, (f"the convention of {head.decoder}", custom)))
    metadata = _metadata(everyone.merged(), head, labels, facts)
    _check_caller(users[0][1], head, metadata, facts.picture)
    # Labels that do not fit are refused when a caller says them, as it would on its return after a restart.
    statement = replace(stated, labels=None) if head.label_fault else stated
    origins = _origins(metadata, everyone.origins(), said, facts.picture)
    return Settled(
        metadata=metadata, origins=origins, head=head, statement=statement, warnings=tuple(warnings)
    )


def recognize_as_said(
    head: Head, shapes: heads.Shapes, said: Statement, arrays: Sequence[NDArray[Any]] | None = None
) -> Head:
    """The head, going by what a file says of it. A decoder that its own outputs do not fit is passed over."""
    hints: dict[str, Any] = {"task": said.task or ""}
    if said.keypoint_shape:
        hints["keypoint_count"], hints["keypoint_fields"] = said.keypoint_shape

    def starting_from(start: Head) -> Head:
        return heads.recognize(replace(start, **hints), shapes, said.labels, arrays)

    if said.decoder and said.decoder != head.decoder:
        found = starting_from(heads.blank(head, said.decoder))
        if heads.fits(found, shapes):
            return found
    agrees = all(getattr(head, name) == hint for name, hint in hints.items() if hint)
    return starting_from(head if agrees and not head.refusal else heads.blank(head))


def _parsed(statement: Statement) -> Statement:
    if file := statement.label_file:
        return replace(statement, labels=parse_labels(file.text.encode(), file.name), label_file=None)
    return statement


def _sidecar(text: str | None, facts: ModelFacts) -> Statement:
    """A folder may hold several models, so the file counts only for one that says nothing else and has its size."""
    if text is None or facts.picture is None or any(each.labels for _, each in facts.statements):
        return Statement()
    statement = ultralytics.from_sidecar(text)
    sides = zip(image_sides(facts.picture.shape), statement.size or (), strict=False)
    if any(side not in (DYNAMIC, stated) for side, stated in sides):
        raise ValueError(f"its imgsz does not suit the input's shape {facts.picture.shape}")
    return statement


def _suited(statement: Statement, picture: PictureInput | None) -> Statement:
    """Files and conventions describe the float model. An 8-bit export may have their normalisation built in."""
    if picture and statement.scale and not fitting.keeps_levels(picture.port, statement.scale):
        return replace(statement, mean=None, scale=None)
    return statement


def _metadata(said: Statement, head: Head, labels: tuple[str, ...], facts: ModelFacts) -> Metadata:
    # Any row of numbers can be ranked. It is a classifier's if it comes from a picture, or is the probabilities
    # of classes. A mask's are those of an input's elements, unless somebody names them or the task.
    is_mask = facts.gives_mask and not (labels or said.task)
    is_mere_row = head.task == "classify" and not facts.picture and (head.logits is not False or is_mask)
    is_read = bool(head.task) or not head.refusal
    task = said.task if facts.outputs is None else "" if is_mere_row else head.task
    names = said.keypoint_names or ()
    if len(names) != head.keypoint_count:
        names = _COCO_KEYPOINTS if head.keypoint_count == len(_COCO_KEYPOINTS) else ()
    fields = {
        "labels": labels,
        "task": task or None,
        "decoder": head.decoder if head.decoder and is_read else None,
        "keypoint_names": names,
        "input_shape": facts.picture and _input_shape(facts.picture.shape, said.size),
    }
    return msgspec.convert(fields | {name: getattr(said, name) for name in _WISHES}, Metadata)


def _input_shape(shape: Shape, size: tuple[int, int] | None) -> Shape:
    return sized_shape(shape, *size) if size and image_sides(shape) == (DYNAMIC, DYNAMIC) else shape


def _origins(
    metadata: Metadata, spoken: dict[str, str], said: Statement, picture: PictureInput | None
) -> dict[str, str]:
    """`spoken` has the origins of what was said, which is not always what was settled."""
    fields = {
        name: value for name, value in msgspec.structs.asdict(metadata).items() if value not in (None, ())
    }
    origins = {name: spoken[name] for name in fields if name in ("labels", *_WISHES)}
    if "input_shape" in fields:
        origins["input_shape"] = (
            "the input" if picture and picture.shape == metadata.input_shape else spoken["size"]
        )
    for name, otherwise in _UNSPOKEN.items():
        if name in fields:
            origins[name] = spoken[name] if getattr(said, name) == fields[name] else otherwise
    return origins


def _check_caller(caller: Statement, head: Head, metadata: Metadata, picture: PictureInput | None) -> None:
    if caller.labels and head.label_fault:
        raise InvalidArgumentError(head.label_fault)
    if picture and (caller.mean or caller.scale):
        fitting.plan(picture.port, picture.tried_shape, metadata, (1, 1), None)
