"""For a process that has closed its standard streams, or was started without them."""

import os

_STDERR = 2


def fill_standard_descriptors() -> None:
    """Open /dev/null as any of 0, 1 and 2 that is closed.

    A socket that got such a number would receive whatever is printed, and could not be handed to a child.
    """
    while (fd := os.open(os.devnull, os.O_RDWR)) <= _STDERR:
        os.set_inheritable(fd, True)
    os.close(fd)
