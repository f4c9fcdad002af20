"""Logging for something that is tried again and again."""

import logging

log = logging.getLogger(__name__)


class LastingTrouble:
    """Says what is wrong once, and again only when that changes."""

    def __init__(self) -> None:
        self._text = ""

    def report(self, text: str) -> None:
        if text != self._text:
            log.warning("%s. The bridge keeps trying", text)
        self._text = text

    def end(self) -> bool:
        """Whether there was any."""
        text, self._text = self._text, ""
        return bool(text)
