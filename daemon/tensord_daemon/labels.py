"""Label files: one class per line, with or without its number in front."""

import os
import re
from pathlib import Path

from tensord_shm.errors import InvalidArgumentError, NotFoundError, PermissionDeniedError

MAX_BYTES = 16 << 20
MAX_CLASSES = 1 << 20

_NUMBERED = re.compile(r"([0-9]{1,9})(?:\s*[:,;]|\s|$)\s*(.*)")
_WORDNET_ID = re.compile(r"^n[0-9]{8}\s+")


def read_labels(path: str | os.PathLike[str]) -> tuple[str, ...]:
    """The class names in a UTF-8 file, by class index. A class that the file skips has the name ""."""
    try:
        with Path(path).open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except FileNotFoundError:
        raise NotFoundError(f"the label file {path} does not exist") from None
    except PermissionError:
        raise PermissionDeniedError(f"no permission to read the label file {path}") from None
    except OSError as error:
        raise InvalidArgumentError(f"cannot read the label file {path}: {error.strerror}") from None
    try:
        if len(data) > MAX_BYTES:
            raise ValueError(f"it is larger than {MAX_BYTES >> 20} MiB")
        return _parse(data.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise InvalidArgumentError(f"the label file {path} is not UTF-8 text; save it as UTF-8") from None
    except ValueError as error:
        raise InvalidArgumentError(f"cannot use the label file {path}: {error}") from None


def _parse(text: str) -> tuple[str, ...]:
    if "\0" in text:
        raise ValueError("it is not UTF-8 text; save it as UTF-8")
    lines = {
        number: stripped for number, line in enumerate(text.splitlines(), 1) if (stripped := line.strip())
    }
    if not lines:
        raise ValueError("it is empty; write one class name per line")
    # Names can begin with a number too ("20 km/h", "30 km/h"), but a list of classes begins at 0 or 1.
    indices = [int(match[1]) for line in lines.values() if (match := _NUMBERED.fullmatch(line)) and match[2]]
    if 2 * len(indices) > len(lines) and min(indices) <= 1:
        return _by_index(lines)
    return tuple(_WORDNET_ID.sub("", line) for line in lines.values())


def _by_index(lines: dict[int, str]) -> tuple[str, ...]:
    names: dict[int, str] = {}
    for number, line in lines.items():
        if not (match := _NUMBERED.fullmatch(line)):
            # Were a heading taken for a class, every name would be off by one.
            raise ValueError(
                f"line {number}, {line[:60]!r}, has no class number, though most lines have one; "
                "remove it, or begin every line with its class number"
            )
        index, name = int(match[1]), match[2]
        if index in names:
            raise ValueError(f"class {index} is both {names[index]!r} and {name!r}")
        if index >= MAX_CLASSES:
            raise ValueError(f"class {index} is beyond the limit of {MAX_CLASSES} classes")
        names[index] = name
    return tuple(names.get(index, "") for index in range(max(names) + 1))
