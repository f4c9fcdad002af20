"""What each client process, and everybody together, may use."""

from collections import Counter
from collections.abc import Sequence
from typing import Literal, get_args

from tensord_daemon.config import ClientLimits, Limits
from tensord_shm.errors import BudgetExceededError
from tensord_shm.protocol.status import Usage
from tensord_shm.text import size

Resource = Literal["shared_memory", "model_memory", "buffers", "models", "executors", "connections"]
Amounts = dict[Resource, int]


class Ledger:
    """What one party uses."""

    def __init__(self, budgets: "Budgets", *, overall: bool) -> None:
        self.used: Counter[Resource] = Counter()
        self._budgets = budgets
        self._overall = overall

    def check(self, amounts: Amounts) -> None:
        limits: ClientLimits = self._budgets.limits if self._overall else self._budgets.limits.client
        for resource, needed in amounts.items():
            limit = getattr(limits, resource)
            free = max(limit - self.used[resource], 0)
            if needed > free:
                whose, key = (
                    ("the daemon's", "limits") if self._overall else ("this process's", "limits.client")
                )
                raise BudgetExceededError(
                    f"{whose} budget for {resource} is too small: needed {_show(resource, needed)}, "
                    f"free {_show(resource, free)}, of {_show(resource, limit)}. "
                    f"Close what is no longer used, or raise {key}.{resource} in the configuration"
                )


class Charge:
    """The same amounts, taken from each of some ledgers: from all of them, or from none."""

    def __init__(self, ledgers: Sequence[Ledger] = (), amounts: Amounts | None = None) -> None:
        self._ledgers = ledgers
        self._taken: Counter[Resource] = Counter()
        self.add(amounts or {})

    def add(self, amounts: Amounts) -> None:
        for ledger in self._ledgers:
            ledger.check(amounts)
        for ledger in self._ledgers:
            ledger.used.update(amounts)
        self._taken.update(amounts)

    def refund(self) -> None:
        """Safe to call twice."""
        for ledger in self._ledgers:
            ledger.used.subtract(self._taken)
        self._taken.clear()


class Budgets:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.overall = Ledger(self, overall=True)

    def charge(self, client: Ledger, amounts: Amounts) -> Charge:
        return Charge([client, self.overall], amounts)

    def usage(self) -> dict[str, Usage]:
        return {
            resource: Usage(used=self.overall.used[resource], limit=int(getattr(self.limits, resource)))
            for resource in get_args(Resource)
        }


def _show(resource: Resource, amount: int) -> str:
    return f"{amount} bytes ({size(amount)})" if resource.endswith("memory") else str(amount)
