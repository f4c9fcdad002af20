"""What everything that owns something has in common."""

from abc import ABC, abstractmethod

from typing_extensions import Self


class Closeable(ABC):
    @abstractmethod
    def close(self) -> None:
        """Free what this owns. Safe to call twice."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
