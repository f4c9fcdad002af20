"""What a list of names may mean, and which meaning fits a model."""

from collections.abc import Iterable

import msgspec

from tensord_shm.errors import InvalidArgumentError

MAX_CLASSES = 1 << 18

Names = tuple[str, ...]
"""By class number. A class without a name has ""."""

_PLACEHOLDERS = frozenset(
    ("", "background", "bg", "n/a", "unlabeled", "unlabelled", "void", "dummy", "placeholder")
)
"""What lists put before their first real class, once the punctuation of "???" or "__background__" is gone."""
_IMAGENET_WITH_BACKGROUND = 1001


class Labels(msgspec.Struct, frozen=True, kw_only=True):
    """A list of names that is not yet lined up with a model's classes."""

    source: str
    """For messages, such as "the label file coco.txt"."""
    readings: tuple[Names, ...]
    """The likeliest first. There are several if, say, a blank line may or may not hold a class's place."""
    partial: bool = False
    """Whether it names only a few classes, by their numbers, and so does not tell how many there are."""


def numbered(pairs: Iterable[tuple[int, str]], source: str, *others: Names) -> Labels:
    """Names with their class numbers. `others` are further readings of the same text."""
    by_number: dict[int, str] = {}
    for number, name in pairs:
        if by_number.setdefault(number, name) != name:
            raise ValueError(f"class {number} is both {by_number[number]!r} and {name!r}")
        if not 0 <= number < MAX_CLASSES:
            raise ValueError(f"class {number} is beyond the limit of {MAX_CLASSES:,} classes")
    names = tuple(by_number.get(number, "") for number in range(max(by_number) + 1))
    if 2 * len(by_number) < len(names):
        return Labels(source=source, readings=(names, *others), partial=True)
    # Trainers close the gaps in a dataset's ids: COCO's run to 90, and most of its models have 80 classes.
    return in_order(source, names, tuple(filter(None, names)), *others)


def in_order(source: str, *readings: Names) -> Labels:
    if not any(readings[0]):
        raise ValueError("it is empty; give one name for each class")
    if len(readings[0]) > MAX_CLASSES:
        raise ValueError(f"it is beyond the limit of {MAX_CLASSES:,} classes")
    return Labels(source=source, readings=tuple(dict.fromkeys(readings)))


def fit_labels(labels: Labels, class_count: int | None, *, background: bool = False) -> Names:
    """The names by the model's class index, or an error that says why they do not fit it.

    `class_count` is None for a model that does not tell, such as a detector that gives only class numbers.
    `background` says that the model's class 0 stands for no object. It is among those counted.
    """
    likeliest = labels.readings[0]
    if labels.partial and likeliest[0] and len(likeliest) <= (class_count or 0):
        return likeliest + ("",) * ((class_count or 0) - len(likeliest))
    if class_count is None:
        return _fit_uncounted(labels, background)
    for names in labels.readings:
        if len(names) == class_count:
            return names
        if len(names) == class_count + 1 and _is_placeholder(names[0]):
            return names[1:]
        # TensorFlow's ImageNet models put a background class before the thousand.
        has_background = background or class_count == _IMAGENET_WITH_BACKGROUND
        if len(names) == class_count - 1 and has_background and not _is_placeholder(names[0]):
            return ("background", *names)
    named = tuple(filter(None, likeliest))
    advice = "use the labels that it was trained with, one per line"
    if len(named) == class_count + 1:
        advice += f", or remove {named[0][:60]!r} if that is a heading"
    raise InvalidArgumentError(
        f"the model has {class_count} classes, but there are {len(named)} labels in {labels.source}; {advice}"
    )


def _fit_uncounted(labels: Labels, background: bool) -> Names:
    names = labels.readings[0]
    if _is_placeholder(names[0]) == background:
        return names
    if background:
        return ("background", *names)
    if labels.partial and not names[0]:
        raise InvalidArgumentError(
            f"{labels.source} numbers only some classes, and not class 0, so it may count from 0 or from 1; "
            "the model counts from 0: number the names that way, and name class 0 too"
        )
    return names[1:]


def _is_placeholder(name: str) -> bool:
    return name.strip("?_-<>[]() ").lower() in _PLACEHOLDERS
