"""The daemon and its command line. Private to tensord."""

from tensord_shm import __version__

__all__ = ["__version__"]
