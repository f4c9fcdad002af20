"""What each client process, and everybody together, may use.

Whoever takes something makes a Charge first, and refunds it only when the thing is gone.
"""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from tensord_daemon.config import Limits
from tensord_daemon.supervisor.blame import Client
from tensord_shm.errors import BudgetExceededError
from tensord_shm.protocol.status import Usage
from tensord_shm.text import size

log = logging.getLogger(__name__)

Resource = Literal[
    "shared_memory", "model_memory", "buffers", "models", "executors", "connections", "subscriptions"
]
Amounts = dict[Resource, int]

RESERVED_DESCRIPTORS = 128
"""Never granted to clients, so that the supervisor can always start a worker or a trial, and refuse a connection."""


def descriptor_ceilings(open_files: int) -> Amounts:
    """The most of each thing that fits beside all the others, in processes that may have this many open files."""
    tenth = max(open_files - RESERVED_DESCRIPTORS, open_files // 2) // 10
    # Each line says how many tenths it takes in the supervisor, and in a worker, whose run socket may take five.
    return {
        "buffers": 4 * tenth,  # Four, and none: a worker only maps them.
        "models": tenth // 2,  # One, and two: a file and a compiled program, which a worker also maps.
        "connections": tenth,  # Five, and none: a socket, a pidfd, and the files of two requests and a reply.
        "executors": 2 * tenth,  # None, and two: the socket of a burst.
        "subscriptions": tenth,  # None: its socket is in a camera process.
    }


class Ledger:
    """What one party uses."""

    def __init__(self, budgets: "Budgets", *, overall: bool) -> None:
        self.used: Counter[Resource] = Counter()
        self._budgets = budgets
        self._overall = overall

    def limit(self, resource: Resource) -> int:
        configured = self._configured(resource)
        ceiling = self._budgets.ceilings.get(resource)
        if ceiling is None or ceiling >= getattr(self._budgets.limits, resource):
            return configured
        # Where the system lowers the daemon's limit, one client must still not get all of it.
        return min(configured, ceiling if self._overall else ceiling // 2)

    def free(self, resource: Resource) -> int:
        return max(self.limit(resource) - self.used[resource], 0)

    def check(self, amounts: Amounts) -> None:
        for resource, needed in amounts.items():
            if needed > self.free(resource):
                raise self._shortage(resource, needed)

    def check_not_overdrawn(self, resource: Resource) -> None:
        if self.used[resource] > self.limit(resource):
            raise self._shortage(resource, self.used[resource] - self.limit(resource))

    def _configured(self, resource: Resource) -> int:
        limits = self._budgets.limits
        return int(getattr(limits if self._overall else limits.client, resource))

    def _shortage(self, resource: Resource, needed: int) -> BudgetExceededError:
        whose, table = ("the daemon's", "limits") if self._overall else ("this process's", "limits.client")
        remedy = f"{table}.{resource} in the configuration"
        if self.limit(resource) < self._configured(resource):
            remedy = "the daemon's limit of open files (ulimit -Hn, or LimitNOFILE=)"
        return BudgetExceededError(
            f"{whose} budget for {resource} is too small: needed {_show(resource, needed)}, "
            f"free {_show(resource, self.free(resource))}, of {_show(resource, self.limit(resource))}. "
            f"Close what is no longer used, or raise {remedy}"
        )


class Charge:
    """The same amounts, taken from each of some ledgers: from all of them, or from none."""

    def __init__(self, ledgers: Sequence[Ledger] = (), amounts: Amounts | None = None) -> None:
        self._ledgers = ledgers
        self._taken: Counter[Resource] = Counter()
        self.add(amounts or {})

    def __enter__(self) -> "Charge":
        return self

    def __exit__(self, *_: object) -> None:
        self.refund()

    def add(self, amounts: Amounts) -> None:
        for ledger in self._ledgers:
            ledger.check(amounts)
        self.overdraw(amounts)

    def overdraw(self, amounts: Amounts) -> None:
        """Count these even if that passes a limit."""
        for ledger in self._ledgers:
            ledger.used.update(amounts)
        self._taken.update(amounts)

    def refund(self) -> None:
        """Safe to call twice."""
        for ledger in self._ledgers:
            ledger.used.subtract(self._taken)
        self._taken.clear()


@dataclass(frozen=True, eq=False)
class Owner:
    """Whom the daemon works for: a client process, the configuration, or itself."""

    ledger: Ledger
    client: Client | None = None


class Budgets:
    def __init__(self, limits: Limits, open_files: int) -> None:
        self.ceilings = descriptor_ceilings(open_files)
        self.overall = Ledger(self, overall=True)
        self._open_files = open_files
        self.set_limits(limits)

    def set_limits(self, limits: Limits) -> None:
        self.limits = limits
        lowered = [f"{most} {name}" for name, most in self.ceilings.items() if most < getattr(limits, name)]
        if lowered:
            log.warning(f"a limit of {self._open_files} open files allows only {', '.join(lowered)}")

    def charge(self, owner: Owner, amounts: Amounts) -> Charge:
        """Take from the owner's budget and from the daemon's."""
        return Charge(list(dict.fromkeys([owner.ledger, self.overall])), amounts)

    def free(self, owner: Owner, resource: Resource) -> int:
        return min(owner.ledger.free(resource), self.overall.free(resource))

    def usage(self) -> dict[str, Usage]:
        return {
            resource: Usage(used=self.overall.used[resource], limit=self.overall.limit(resource))
            for resource in get_args(Resource)
        }


def _show(resource: Resource, amount: int) -> str:
    return f"{amount} bytes ({size(amount)})" if resource.endswith("memory") else str(amount)
