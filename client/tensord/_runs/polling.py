"""Decides whether to poll for a reply before sleeping. Waking a core can cost more than a small model's run."""

WINDOW_NS = 500_000
_PRICE_NS = 16_000
"""What polling in vain may cost for each run, on average."""
_LONGEST_PAUSE = 1024


class Polling:
    """Polls for as long as that pays. After a late reply, enough runs go without to make up for the whole wait.

    The model may be slow, or the machine so busy that yielding the core lost it for a time slice.
    """

    def __init__(self) -> None:
        self._pause = 0

    def pays(self) -> bool:
        """Ask once for each run."""
        if self._pause:
            self._pause -= 1
            return False
        return True

    def took(self, nanoseconds: int) -> None:
        """Report the wait of a run that polled."""
        if nanoseconds > WINDOW_NS:
            self._pause = min(nanoseconds // _PRICE_NS, _LONGEST_PAUSE)
