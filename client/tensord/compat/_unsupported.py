"""How a stand-in says that it lacks something of the real runtime."""

from typing import TYPE_CHECKING, NoReturn


class UnsupportedError(NotImplementedError, ValueError):
    """The real runtime can do this, and its stand-in cannot."""


class _MissingMemberError(UnsupportedError, AttributeError):
    """A program that asks with `hasattr` first is told no, and can do without."""


def unsupported(what: str) -> UnsupportedError:
    return UnsupportedError(f"tensord's stand-in does not support {what}")


def missing(owner: str, name: str) -> AttributeError:
    return _MissingMemberError(str(unsupported(f"{owner}.{name}")))


class StandIn:
    """Asking it for a member that it lacks raises an error that says so."""

    __slots__ = ()

    if not TYPE_CHECKING:  # A type checker would take any name for a member.

        def __getattr__(self, name: str) -> NoReturn:
            raise missing(type(self).__name__, name)


class _Absent(type):
    def __getattr__(cls, name: str) -> NoReturn:
        raise missing(cls.__name__, name)

    def __call__(cls, *_: object, **__: object) -> NoReturn:
        raise unsupported(cls.__name__)


def absent_class(name: str) -> type:
    """One that a program can import, and name in an annotation or in `isinstance`, but not use."""
    return _Absent(name, (), {})
