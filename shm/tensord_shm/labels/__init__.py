"""The names of a model's classes. docs/reference/labels.md states the rules.

There are two steps, because a file alone does not tell which class its first name belongs to. `read_labels`,
`parse_labels` and `labels_from` give what a list says. `fit_labels` lines that up with a model's classes.
"""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from tensord_shm.errors import InvalidArgumentError, NotFoundError, PermissionDeniedError
from tensord_shm.labels import documents, lines
from tensord_shm.labels.readings import MAX_CLASSES, Labels, fit_labels

__all__ = ["MAX_BYTES", "MAX_CLASSES", "Labels", "fit_labels", "labels_from", "parse_labels", "read_labels"]

MAX_BYTES = 16 << 20


def read_labels(path: str | os.PathLike[str]) -> Labels:
    try:
        with Path(path).open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except FileNotFoundError:
        raise NotFoundError(f"the label file {path} does not exist") from None
    except PermissionError:
        raise PermissionDeniedError(f"no permission to read the label file {path}") from None
    except OSError as error:
        raise InvalidArgumentError(f"cannot read the label file {path}: {error.strerror}") from None
    return parse_labels(data, os.fsencode(path).decode(errors="replace"))


def parse_labels(data: bytes, name: str) -> Labels:
    """The content of a label file, on disk or inside a model. The suffix of `name` helps to tell its format."""
    source = f"the label file {name}"
    with _naming(source):
        if len(data) > MAX_BYTES:
            raise ValueError(f"it is larger than {MAX_BYTES >> 20} MiB")
        text = data.decode("utf-8-sig").replace("\N{NO-BREAK SPACE}", " ")
        if "\0" in text:
            raise UnicodeError
        suffix = Path(name).suffix.lower()
        if text.strip() and documents.is_document(text, suffix):
            return documents.find_names(documents.load(text, suffix), source)
        return lines.parse(text, suffix, source)


def labels_from(value: object, source: str = "the list of labels") -> Labels:
    """A list of names, a mapping between numbers and names, or a document that holds one of these."""
    with _naming(source):
        return documents.find_names(value, source)


@contextlib.contextmanager
def _naming(source: str) -> Iterator[None]:
    try:
        yield
    except UnicodeError:
        raise InvalidArgumentError(f"{source} is not UTF-8 text; save it as UTF-8") from None
    except ValueError as error:
        raise InvalidArgumentError(f"cannot use {source}: {error}") from None
