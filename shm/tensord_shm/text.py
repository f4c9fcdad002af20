"""Wording that error messages share."""

from collections.abc import Iterable

_LISTED = 20


def printable(text: str) -> str:
    """Escape whatever could start a new line or steer a terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def size(nbytes: int) -> str:
    """Such as "8.0 MiB"."""
    for unit, shift in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if nbytes >> shift > 0:
            return f"{nbytes / (1 << shift):.1f} {unit}"
    return f"{nbytes} B"


def choices(wrong: str, known: Iterable[str]) -> str:
    """What to say after "there is no X": the nearest valid name, and the valid names."""
    import difflib  # Most processes never need it.

    names = list(known)
    if not names:
        return "there are none"
    listing = ", ".join(map(repr, names[:_LISTED])) + (", ..." if len(names) > _LISTED else "")
    nearest = difflib.get_close_matches(wrong[:100].lower(), names, n=1)
    return (f"did you mean {nearest[0]!r}? " if nearest else "") + f"choose from {listing}"
