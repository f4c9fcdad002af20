"""Counts the frames that have left a camera's ring, until no process has them any more.

The daemon's budget counts each whose memory is the daemon's. So does the budget of each program that still has the
frame, and one that is overdrawn gets no further frames. So no subscriber can use up what is there for the others.
"""

import asyncio
import os
from collections.abc import Callable
from dataclasses import dataclass, field

from tensord_daemon.cameras.loans import is_kept_by
from tensord_daemon.supervisor.budgets import Amounts, Budgets, Charge, Owner
from tensord_daemon.supervisor.clients.lifetimes import FileLifetimes
from tensord_shm.errors import BudgetExceededError
from tensord_shm.memory import Descriptor

_REVIEW_SECONDS = 0.25
"""Nothing says when a subscriber lets go, so the kernel is asked this often while any keeps a frame."""

Withhold = Callable[[BudgetExceededError | None], object]
"""Stops a subscriber's frames for this reason, or with None lets them come again."""


@dataclass
class _Borrower:
    owner: Owner
    withhold: Withhold
    is_withheld: bool = False


@dataclass
class _KeptFrame:
    file: Descriptor
    charge: Charge
    """For `file`, if the daemon's budget does not count the frame already."""
    keepers: dict[int, Owner] = field(default_factory=dict)
    """By subscriber. The reference keeps an owner's ledger, should the process close its connections and come back."""
    charges: dict[Owner, Charge] = field(default_factory=dict)


class KeptFrames:
    def __init__(self, budgets: Budgets, lifetimes: FileLifetimes) -> None:
        self._budgets = budgets
        self._lifetimes = lifetimes
        self._subscribers: dict[int, _Borrower] = {}
        self._frames: dict[int, _KeptFrame] = {}
        """By inode, those that subscribers keep."""
        self._timer: asyncio.TimerHandle | None = None

    def admit(self, subscriber: int, owner: Owner, withhold: Withhold) -> None:
        """Raises if the owner has kept more than its budget allows."""
        self._review()
        if error := _overdraft(owner):
            raise error
        self._subscribers[subscriber] = _Borrower(owner, withhold)

    def forget(self, subscriber: int) -> None:
        self._subscribers.pop(subscriber, None)

    def count(self, file: Descriptor, *, is_fed: bool) -> None:
        amounts: Amounts = {"shared_memory": file.size(), "buffers": 1}
        overall = Charge([self._budgets.overall])
        if not is_fed and self._lifetimes.watch(file, overall.refund):
            overall.overdraw(amounts)
        keepers = {
            number: each.owner for number, each in self._subscribers.items() if is_kept_by(file, number)
        }
        if not keepers:
            return
        # A feed may send the same memory again, and its camera give it up again.
        if not (frame := self._frames.get(inode := os.fstat(file.fileno()).st_ino)):
            frame = self._frames[inode] = _KeptFrame(file, Charge([self._budgets.overall]))
            frame.charge.overdraw({"buffers": int(is_fed)})
        frame.keepers |= keepers
        for owner in set(keepers.values()) - frame.charges.keys():
            frame.charges[owner] = Charge([owner.ledger])
            frame.charges[owner].overdraw(amounts)
        self._review()

    def _review(self) -> None:
        """Refund what has been let go of, and give frames only to those who can afford to keep another."""
        for inode, frame in list(self._frames.items()):
            frame.keepers = {
                number: owner for number, owner in frame.keepers.items() if is_kept_by(frame.file, number)
            }
            for owner in frame.charges.keys() - frame.keepers.values():
                frame.charges.pop(owner).refund()
            if not frame.keepers:
                self._frames.pop(inode).charge.refund()
        keeping = {owner for frame in self._frames.values() for owner in frame.charges}
        for subscriber in self._subscribers.values():
            error = _overdraft(subscriber.owner) if subscriber.owner in keeping else None
            if subscriber.is_withheld != bool(error):
                subscriber.is_withheld = bool(error)
                subscriber.withhold(error)
        if self._timer:
            self._timer.cancel()
        self._timer = (
            asyncio.get_running_loop().call_later(_REVIEW_SECONDS, self._review) if keeping else None
        )


def _overdraft(owner: Owner) -> BudgetExceededError | None:
    try:
        owner.ledger.check_not_overdrawn("shared_memory")
        owner.ledger.check_not_overdrawn("buffers")
    except BudgetExceededError as error:
        return BudgetExceededError(f"this process keeps too many frames of cameras: {error}")
    return None
