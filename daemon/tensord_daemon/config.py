"""The TOML configuration. docs/reference/configuration.md describes every key."""

import ipaddress
import math
import os
import re
import types
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from tensord_daemon.cameras.address import anchored, hide_passwords
from tensord_daemon.machine_limits import usable_memory
from tensord_shm.errors import ConfigError
from tensord_shm.specs import ChannelOrder, Decoder, DeviceSettings, Fit, ModelConfig, Priority
from tensord_shm.text import choices

VERSION = 1
MAX_BYTES = 1 << 20
MAX_LINE = 4096
"""Characters before any comment. The parser's time and memory grow with the square of a dotted key's length."""

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 1 << 10, "mi": 1 << 20, "gi": 1 << 30}
_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,63}")
_TOML_WORDS = {
    " | null": "",
    " | ": " or ",
    "object": "a table",
    "array": "an array",
    "str": "text in quotes",
    "int": "a whole number",
    "float": "a decimal number",
    "bool": "true or false",
}

Count = Annotated[int, Meta(ge=1, le=10**6)]
Seconds = Annotated[float, Meta(gt=0, le=86400)]
PerChannel = float | Annotated[tuple[float, ...], Meta(min_length=1, max_length=4)]
Fraction = Annotated[float, Meta(ge=0, le=1)]
Outline = tuple[tuple[float, float], ...]
"""The corners of a polygon or the ends of a line, in fractions of the picture."""
_RAM = usable_memory()


class Bytes(int):
    """Written as a number of bytes, or as text such as "64MiB"."""


class _ConfigTable(msgspec.Struct, frozen=True, kw_only=True):
    pass


class ServiceTable(_ConfigTable, frozen=True):
    threads: Annotated[int, Meta(ge=1, le=256)] | None = None
    run_timeout: Seconds = 30
    load_timeout: Seconds = 900
    priority_floor: Annotated[float, Meta(ge=0, le=0.3)] = 0.05
    batch_delay_ms: Annotated[float, Meta(ge=0, le=1000)] = 2
    trust_unsealed_memory: bool = False
    cache_size: Bytes = Bytes(512 << 20)


class ClientLimits(_ConfigTable, frozen=True):
    shared_memory: Bytes = Bytes(_RAM // 8)
    model_memory: Bytes = Bytes(_RAM // 3)
    buffers: Count = 512
    models: Count = 32
    executors: Count = 128
    connections: Count = 32
    subscriptions: Count = 128


class Limits(ClientLimits, frozen=True):
    shared_memory: Bytes = Bytes(_RAM // 4)
    model_memory: Bytes = Bytes(_RAM // 2)
    buffers: Count = 2048
    models: Count = 128
    executors: Count = 1024
    connections: Count = 512
    subscriptions: Count = 512
    client: ClientLimits = ClientLimits()


class Metrics(_ConfigTable, frozen=True):
    port: Annotated[int, Meta(ge=1, le=65535)] = 9464
    address: str = "127.0.0.1"

    def __post_init__(self) -> None:
        if self.address != "localhost":
            ipaddress.ip_address(self.address)


class DeviceTable(DeviceSettings, frozen=True, kw_only=True):
    driver: str
    hardware: str | None = None
    exclusive: bool = True


class ServedModel(ModelConfig, frozen=True, kw_only=True):
    isolate: bool = False
    export: bool | None = None
    """Whether clients may export it. By default they may if everybody may read its files."""
    labels: str | tuple[str, ...] | dict[str, str | int] | None = None
    """The path of a label file, or the names themselves."""
    mean: PerChannel | None = None
    scale: PerChannel | None = None
    channel_order: ChannelOrder | None = None
    fit: Fit | None = None
    pad: Annotated[int, Meta(ge=0, le=255)] | None = None
    decoder: Decoder | None = None

    @property
    def label_file(self) -> str | None:
        return self.labels if isinstance(self.labels, str) else None


class SecondModel(_ConfigTable, frozen=True):
    model: str
    classes: tuple[str, ...] | None = None


class CameraTable(_ConfigTable, frozen=True):
    """Only the types are checked here. cameras/plans.py checks the rest, for each camera by itself."""

    source: str = ""
    source_file: str = ""
    loop: bool = False
    hardware_decoding: bool = False
    rate: Annotated[float, Meta(ge=1e-4, le=1000)] | None = None
    model: str | None = None
    priority: Priority = "medium"
    threshold: Fraction | None = None
    classes: tuple[str, ...] | dict[str, Fraction] | None = None
    min_size: Fraction = 0
    crop: tuple[float, float, float, float] = (0, 0, 1, 1)
    ignore: tuple[Outline, ...] = ()
    motion: bool = False
    then: SecondModel | None = None
    zones: dict[str, Outline] = {}
    lines: dict[str, Outline] = {}
    isolate: bool = False
    group: str | Annotated[int, Meta(ge=0, lt=2**32)] | None = None

    @property
    def models(self) -> list[str]:
        return [name for name in (self.model, self.then.model if self.then else None) if name is not None]


class Config(_ConfigTable, frozen=True):
    version: int = VERSION
    service: ServiceTable = ServiceTable()
    limits: Limits = Limits()
    metrics: Metrics | None = None
    devices: dict[str, DeviceTable] = {}
    models: dict[str, ServedModel] = {}
    cameras: dict[str, CameraTable] = {}


def load(path: Path | None) -> Config:
    """Read and check a file. The paths in the result are absolute."""
    if path is None:
        return Config()
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise ConfigError(f"the file is over the limit of {MAX_BYTES} bytes")
        return _parse(data.decode("utf-8-sig"), path.absolute().parent)
    except OSError as error:
        raise ConfigError(f"cannot read the configuration {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path}: byte {error.start} is not UTF-8; save the file as UTF-8") from None
    except (msgspec.DecodeError, RecursionError, ValueError) as error:
        raise ConfigError(f"{path}: not valid TOML: {error}") from None
    except ConfigError as error:
        raise ConfigError(f"{path}: {hide_passwords(str(error))}") from None


def _parse(text: str, folder: Path) -> Config:
    for number, line in enumerate(text.split("\n"), 1):
        if len(line.partition("#")[0]) > MAX_LINE:
            raise ConfigError(f"line {number} is over the limit of {MAX_LINE} characters")
    document = msgspec.toml.decode(text)
    if (version := _convert(document.get("version", VERSION), int, "version")) != VERSION:
        raise ConfigError(
            f"version: the file has version {version!r}, and this tensord reads version {VERSION}"
        )
    config: Config = _convert(document, Config, "")
    models = {}
    for name, model in config.models.items():
        if not model.model_path:
            raise ConfigError(f"models.{name}: model_path is missing")
        models[name] = msgspec.structs.replace(
            model,
            model_path=_beside(model.model_path, folder),
            labels=_beside(model.label_file, folder) if model.label_file else model.labels,
        )
    cameras = {
        name: msgspec.structs.replace(
            camera,
            source=camera.source and anchored(camera.source, folder),
            source_file=camera.source_file and _beside(camera.source_file, folder),
        )
        for name, camera in config.cameras.items()
    }
    return msgspec.structs.replace(config, models=models, cameras=cameras)


def _beside(path: str, folder: Path) -> str:
    return str(folder / os.path.expanduser(path))  # noqa: PTH111  Path.expanduser raises for an unknown user.


def _convert(value: Any, kind: Any, key: str) -> Any:
    """As msgspec.convert, but an error names the key as the file spells it, and the nearest valid one."""
    table = _table_type(kind)
    if isinstance(value, dict) and table:
        fields = {field.name: field.type for field in msgspec.structs.fields(table)}
        prefix = f"{key}." if key else ""
        for name in value:
            if name not in fields:
                homes = " or ".join(_tables_with(name, Config))
                advice = choices(name, fields) + (f"; or move it {homes}" if homes else "")
                raise ConfigError(f"unknown key {prefix}{name}; {advice}")
        converted = {name: _convert(item, fields[name], prefix + name) for name, item in value.items()}
        try:
            return table(**converted)
        except (TypeError, ValueError) as error:
            raise ConfigError(f"{key}: {error}") from None
    if isinstance(value, dict) and (entry := _entry_type(kind)):
        for name in value:
            if not _NAME.fullmatch(name):
                raise ConfigError(f"{key}.{name!r}: a name has up to 64 letters, digits, '_', '.' and '-'")
        return {name: _convert(item, entry, f"{key}.{name}") for name, item in value.items()}
    if kind is Bytes:
        return _bytes(value, key)
    if isinstance(value, str) and (words := _literals(kind)):
        if value.lower() not in words:
            raise ConfigError(f"{key}: {value!r} is not valid; {choices(value, words)}")
        return value.lower()
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else [value]:
        if isinstance(item, float) and not math.isfinite(item):
            raise ConfigError(f"{key}: {item} is not a finite number")
        if isinstance(item, str) and "\0" in item:
            raise ConfigError(f"{key}: {item!r} has a null character")
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise ConfigError(f"{key}: {_in_toml_words(error)}") from None


def _in_toml_words(error: msgspec.ValidationError) -> str:
    text = str(error).partition(" - at ")[0].replace("`", "").replace("Expected", "expected")
    return re.sub(r" \| null| \| |\w+", lambda word: _TOML_WORDS.get(word[0], word[0]), text)


def _tables_with(name: str, table: type[msgspec.Struct], path: str = "") -> Iterator[str]:
    """Where a key is valid. One that stands elsewhere has often lost its table's heading."""
    for field in msgspec.structs.fields(table):
        inner = f"{path}.{field.name}".lstrip(".")
        if field.name == name:
            yield f"under [{path}]" if path else "to the top level"
        if child := _table_type(field.type):
            yield from _tables_with(name, child, inner)
        elif child := _entry_type(field.type):
            yield from _tables_with(name, child, f"{inner}.NAME")


def _alternatives(kind: Any) -> tuple[Any, ...]:
    return typing.get_args(kind) if typing.get_origin(kind) in (typing.Union, types.UnionType) else (kind,)


def _table_type(kind: Any) -> type[msgspec.Struct] | None:
    return next((item for item in _alternatives(kind) if hasattr(item, "__struct_fields__")), None)


def _entry_type(kind: Any) -> type[msgspec.Struct] | None:
    """Of tables that the user names."""
    return _table_type(typing.get_args(kind)[1]) if typing.get_origin(kind) is dict else None


def _literals(kind: Any) -> list[str]:
    literals = [item for item in _alternatives(kind) if typing.get_origin(item) is Literal]
    return [word for literal in literals for word in typing.get_args(literal)]


def _bytes(value: object, key: str) -> Bytes:
    match = re.fullmatch(r"\s*(\d{1,15}(?:\.\d+)?)\s*([kmg]i?|)b?\s*", str(value).lower())
    if match and (match[2] or float(match[1]).is_integer()):  # Whoever writes 0.5 does not mean bytes.
        return Bytes(float(match[1]) * _UNITS[match[2]])
    raise ConfigError(f'{key}: {value!r} is not a size; write a number of bytes, or text such as "64MiB"')
