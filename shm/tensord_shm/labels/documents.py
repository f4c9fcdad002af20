"""Names in JSON and YAML, as datasets and training tools write them."""

import re
from collections.abc import Mapping, Sequence

import msgspec

from tensord_shm.labels.readings import Labels, in_order, numbered

_MAX_YAML_CHARACTERS = 1 << 20
"""ImageNet's 21,000 classes take half of this."""
_LIST_KEYS = ("names", "id2label", "categories", "classes", "class_names", "labels", "label_list", "label2id")
"""Where Ultralytics, Hugging Face, COCO, PaddleDetection and others keep the list."""
_DOCUMENT = re.compile(
    r"""\A\s*[{\[]\s*(["'{]|[0-9]+\s*:)|^names:[ \t]*([{\[]|\r?\n[ \t]*[-0-9])""", re.MULTILINE
)
_LABEL_MAP = re.compile(r"^item[ :]*\{", re.MULTILINE)
_NUMBER = re.compile(r"-?[0-9]{1,18}")


def is_document(text: str, suffix: str) -> bool:
    """By its content too, since such lists are often saved as .txt."""
    return suffix in (".json", ".yaml", ".yml") or bool(_DOCUMENT.search(text) or _LABEL_MAP.search(text))


def load(text: str, suffix: str) -> object:
    if _LABEL_MAP.search(text):
        raise ValueError("it is a TensorFlow label map (pbtxt); write one name per line, as in '1 person'")
    try:
        return _load_json(text) if suffix == ".json" else _load_yaml(text)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def find_names(value: object, source: str) -> Labels:
    if isinstance(value, Mapping):
        for key in _LIST_KEYS:
            if _is_collection(value.get(key)):
                return _read_collection(value[key], source)
    return _read_collection(value, source)


def _load_json(text: str) -> object:
    try:
        return msgspec.json.decode(text)
    except msgspec.DecodeError as error:
        raise ValueError(str(error)) from None


def _load_yaml(text: str) -> object:
    """YAML also reads JSON, and a list or dictionary as Python prints it."""
    import yaml  # Most programs never need it, and it is slow to import.

    if len(text) > _MAX_YAML_CHARACTERS:
        raise ValueError(f"it is YAML of more than {_MAX_YAML_CHARACTERS >> 20} MiB; write one name per line")
    try:
        # This loader leaves every value a string. The others turn the classes "no" and "010" into False and 8.
        return yaml.load(text, yaml.BaseLoader)
    except yaml.YAMLError as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", error)
        raise ValueError(
            f"its YAML is malformed{f' at line {mark.line + 1}' if mark else ''}: {problem}"
        ) from None


def _read_collection(value: object, source: str) -> Labels:
    if isinstance(value, Mapping) and value:
        if all(map(_is_number, value)):
            return numbered(((int(key), _name(name)) for key, name in value.items()), source)
        if all(map(_is_number, value.values())):
            return numbered(((int(number), _name(name)) for name, number in value.items()), source)
    elif isinstance(value, Sequence) and _is_collection(value):
        if value and all(isinstance(item, Mapping) and _is_number(item.get("id")) for item in value):
            return numbered(((int(item["id"]), _name(item)) for item in value), source)
        return in_order(source, tuple(map(_name, value)))
    raise ValueError(
        "it holds no list of names, and no mapping between numbers and names, "
        f"at its top or under any of the keys {', '.join(_LIST_KEYS)}"
    )


def _name(entry: object) -> str:
    if isinstance(entry, Mapping):
        entry = entry.get("display_name", entry.get("name", entry))
    elif isinstance(entry, list) and entry:  # Keras gives a WordNet id and then the name.
        entry = entry[-1]
    if entry is None:
        return ""
    if not isinstance(entry, str | int) or isinstance(entry, bool):
        raise ValueError(f"a class's name must be text, not a {type(entry).__name__}")
    name = str(entry)
    if b"\0" in name.encode():  # C would end the name there.
        raise ValueError(f"the name {name[:60]!r} holds a NUL")
    return name.strip() or name


def _is_collection(value: object) -> bool:
    return isinstance(value, Mapping | Sequence) and not isinstance(value, str | bytes)


def _is_number(value: object) -> bool:
    return isinstance(value, str | int) and _NUMBER.fullmatch(str(value)) is not None
