"""What `tensord exec` tells the program and its children, in one variable of their environment."""

import os

import msgspec

VARIABLE = "TENSORD_EXEC"
"""tensord/compat/_startup/sitecustomize.py reads it too, before tensord can be imported."""


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    device: str | None = None
    """For models that ask for no accelerator. By default, the runtime that the stand-in stands for."""
    threads: int = 1
    """For each run of a model for which the program names no number."""
    python: str = ""
    """Which interpreters can load the extension modules in `folders`: the suffix of their files."""
    folders: tuple[str, ...] = ()
    """Where tensord and its dependencies are, for a program whose environment lacks them."""


def current() -> Settings:
    return msgspec.json.decode(os.environ.get(VARIABLE) or "{}", type=Settings)
