"""Counts the frames that have left a camera's ring, until no process has them any more.

The daemon's budget counts each, since their memory is the daemon's. A subscriber's own counts those that it still had
when it left, and so limits how many it can gather by subscribing again and again.
"""

from tensord_daemon.supervisor.budgets import Amounts, Budgets, Charge, Owner
from tensord_daemon.supervisor.clients.lifetimes import FileLifetimes
from tensord_shm.memory import Descriptor


class KeptFrames:
    def __init__(self, budgets: Budgets, lifetimes: FileLifetimes) -> None:
        self._budgets = budgets
        self._lifetimes = lifetimes
        self._subscribers: dict[int, Owner] = {}

    def admit(self, subscriber: int, owner: Owner) -> None:
        """Raises if the owner has kept more than its budget allows."""
        owner.ledger.check_not_overdrawn("shared_memory")
        owner.ledger.check_not_overdrawn("buffers")
        self._subscribers[subscriber] = owner

    def forget(self, subscriber: int) -> None:
        self._subscribers.pop(subscriber, None)

    def count(self, subscriber: int | None, file: Descriptor) -> None:
        owner = None if subscriber is None else self._subscribers.get(subscriber)
        if subscriber is not None and not owner:  # Its camera's process is being stopped.
            return
        charge = Charge([owner.ledger if owner else self._budgets.overall])

        # The reference to the owner keeps its ledger, should the process close its connections and come back.
        def refund(_owner: object = owner) -> None:
            charge.refund()

        if self._lifetimes.watch(file, refund):
            amounts: Amounts = {"shared_memory": file.size(), "buffers": 1}
            charge.overdraw(amounts)
