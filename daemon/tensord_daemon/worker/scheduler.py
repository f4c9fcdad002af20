"""Decides which waiting run goes next. It knows no thread, socket or clock: the caller passes the time.

Priorities are strict, except that each lower one keeps a floor of the device time. Within a priority,
client processes share device time equally, by start-time fair queueing. An executor has one run in flight
at most, so the budget for executors bounds the queues.

Where runs can share the hardware, a high one may also *overtake*: it starts although lower ones hold the lanes.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import msgspec

PRIORITIES = ("high", "medium", "low")
"""A level is an index into this."""
NEVER = 2**64


@dataclass(eq=False)
class Account:
    """The device time that one client process has used at each level, in that level's virtual time."""

    used: list[int] = field(default_factory=lambda: [0] * len(PRIORITIES))


@dataclass(eq=False, slots=True)
class Group:
    """The runs of one model."""

    limit: int
    """How many may be in progress at once."""
    width: int = 1
    """Lanes that each takes."""
    batch_size: int = 1
    estimate: int = 0
    """Nanoseconds that one usually takes. Charged at the start, so that parallel starts are fair too."""
    running: int = 0


class Ticket(msgspec.Struct, kw_only=True, eq=False, gc=False):
    """What the scheduler knows of a run. Times are in nanoseconds.

    One is made for every run, and a struct without garbage collection is the quickest to make and to change.
    """

    account: Account
    level: int
    group: Group
    queued: int
    deadline: int
    batch_key: Hashable = None
    """Runs of one group with equal keys can be merged. None merges with nothing."""
    charged: int = 0
    """The device time that its account has paid for it so far."""
    overtakes: bool = False
    overtaking_before: int = 0
    """The scheduler's total time of overtaking runs when this one started."""


_T = TypeVar("_T", bound=Ticket)


class Scheduler(Generic[_T]):
    def __init__(self, lanes: int, floor: float, batch_delay: int) -> None:
        self._waiting: list[list[_T]] = [[] for _ in PRIORITIES]
        self._clock = [0] * len(PRIORITIES)
        self._owed = [[0.0] * len(PRIORITIES) for _ in PRIORITIES]
        """`[higher][lower]`: the time that a level has earned by waiting while a higher one ran."""
        self._busy_lanes = 0
        self._high_lanes = 0
        """Those of the busy ones that high runs have."""
        self._overtaking_time = 0
        self.allows_overtaking = False
        self.waiting = 0
        self.configure(lanes, floor, batch_delay)

    def configure(self, lanes: int, floor: float, batch_delay: int) -> None:
        self._lanes = lanes
        self._batch_delay = batch_delay
        # What a waiting level earns for each nanosecond that a higher one runs. When all three levels are busy,
        # this gives each lower one its floor, and the highest the rest.
        self._earning_rate = floor / (1 - 2 * floor)

    def start_alone(self, ticket: _T) -> bool:
        """Start a run at once if it competes with nothing: a short cut for `submit` and `start`."""
        group = ticket.group
        if (
            self.waiting
            or ticket.batch_key is not None
            or group.running >= group.limit
            or self._busy_lanes + group.width > self._lanes
        ):
            return False
        level = ticket.level
        used, clock = ticket.account.used, self._clock
        if used[level] > clock[level]:
            clock[level] = used[level]
        used[level] = clock[level] + group.estimate
        ticket.charged = group.estimate
        group.running += 1
        self._busy_lanes += group.width
        if not level:
            self._high_lanes += group.width
        ticket.overtaking_before = self._overtaking_time
        return True

    def submit(self, ticket: _T) -> None:
        level = ticket.level
        # Idle time is not saved up: a client that comes back starts level with the others.
        ticket.account.used[level] = max(ticket.account.used[level], self._clock[level])
        self._waiting[level].append(ticket)
        self.waiting += 1

    def cancel(self, ticket: _T) -> bool:
        """Whether the run was still waiting. If so, it will never start."""
        if ticket not in self._waiting[ticket.level]:
            return False
        self._remove(ticket)
        return True

    def expire(self, now: int) -> list[_T]:
        """Remove the waiting runs whose deadline has passed. Call it before `start`."""
        late = [ticket for queue in self._waiting for ticket in queue if ticket.deadline <= now]
        for ticket in late:
            self._remove(ticket)
        return late

    def next_event(self, now: int) -> int:
        """When `expire` or `start` may have something new to say although nothing else has happened."""
        soonest = NEVER
        for queue in self._waiting:
            for ticket in queue:
                due = self._batch_due(ticket)
                soonest = min(soonest, due if due > now else ticket.deadline)
        return soonest

    def can_start(self, now: int) -> bool:
        return self._choose(now) is not None

    def start(self, now: int) -> list[_T]:
        """The run to start now, with any that merge into it. Empty if there is none, or no lane for it."""
        first = self._choose(now)
        if first is None:
            return []
        batch = [first, *self._partners(first)[: first.group.batch_size - 1]]
        self._clock[first.level] = max(self._clock[first.level], first.account.used[first.level])
        for ticket in batch:
            ticket.charged = 0
            self._charge(ticket, first.group.estimate // len(batch))
            self._remove(ticket)
        first.group.running += 1
        self._busy_lanes += first.group.width
        if not first.level:
            self._high_lanes += first.group.width
            first.overtakes = self._lanes < self._busy_lanes > self._high_lanes
        first.overtaking_before = self._overtaking_time
        return batch

    def finish(self, batch: list[_T], duration: int) -> None:
        first = batch[0]
        group = first.group
        group.running -= 1
        self._busy_lanes -= group.width
        if not first.level:
            self._high_lanes -= group.width
            self._overtaking_time += duration if first.overtakes else 0
        elif overtaken := self._overtaking_time - first.overtaking_before:
            duration -= (
                min(overtaken, duration) * 2 // 3
            )  # Meanwhile it shared a core, often with two others.
        duration *= group.width
        group.estimate = (3 * group.estimate + duration) // 4 if group.estimate else duration
        share = duration // len(batch)
        for ticket in batch:
            if self.waiting:
                self._charge(ticket, share)
            else:
                ticket.account.used[ticket.level] += share - ticket.charged

    def _choose(self, now: int) -> _T | None:
        return self._next_in_turn(now) or (self._overtaker(now) if self._waiting[0] else None)

    def _overtaker(self, now: int) -> _T | None:
        """A high run that only lower ones keep from starting."""
        lower_lanes = self._busy_lanes - self._high_lanes
        if not (self.allows_overtaking and lower_lanes and (head := self._head(self._waiting[0], now))):
            return None
        if self._high_lanes + head.group.width > self._lanes:
            return None
        # A lower run that is owed its floor needs the high ones to let a lane fall free.
        for queue in self._waiting[1:] if self._high_lanes else ():
            owed = self._head(queue, now)
            if owed and self._owed[0][owed.level] > 0 and lower_lanes + owed.group.width <= self._lanes:
                return None
        return head

    def _next_in_turn(self, now: int) -> _T | None:
        if self._busy_lanes >= self._lanes:
            return None
        heads = [head for queue in self._waiting if (head := self._head(queue, now)) is not None]
        if not heads:
            return None
        chosen = next((head for head in heads[1:] if self._owed[heads[0].level][head.level] > 0), heads[0])
        # A wide run keeps its turn while lanes drain, or narrow ones would starve it.
        fits = self._busy_lanes + chosen.group.width <= self._lanes or not self._busy_lanes
        return chosen if fits else None

    def _head(self, queue: list[_T], now: int) -> _T | None:
        """The oldest ready run of the client that has used least."""
        ready = (ticket for ticket in queue if self._ready(ticket, now))
        return min(ready, key=lambda ticket: ticket.account.used[ticket.level], default=None)

    def _ready(self, ticket: _T, now: int) -> bool:
        group = ticket.group
        return group.running < group.limit and (
            now >= self._batch_due(ticket) or 1 + len(self._partners(ticket)) >= group.batch_size
        )

    def _batch_due(self, ticket: _T) -> int:
        """When a run stops waiting for others to merge with: never so late that it risks its deadline."""
        if ticket.batch_key is None:
            return 0
        return ticket.queued + min(self._batch_delay, (ticket.deadline - ticket.queued) // 2)

    def _partners(self, ticket: _T) -> list[_T]:
        if ticket.batch_key is None:
            return []
        return [
            other
            for queue in self._waiting
            for other in queue
            if other is not ticket and other.group is ticket.group and other.batch_key == ticket.batch_key
        ]

    def _charge(self, ticket: _T, total: int) -> None:
        """Bring what the run has been charged to `total`."""
        level = ticket.level
        amount, ticket.charged = total - ticket.charged, total
        ticket.account.used[level] += amount
        for other, queue in enumerate(self._waiting):
            if other > level and queue:
                self._owed[level][other] += amount * self._earning_rate
            elif other < level and queue:
                self._owed[other][level] -= amount
            elif other < level:
                self._pass_debts_down(other)

    def _pass_debts_down(self, idle: int) -> None:
        """While a level is idle, the next one down takes over what it owed to the levels below them both."""
        heir = idle + 1
        for lower in range(heir, len(PRIORITIES)):
            if (debt := self._owed[idle][lower]) > 0:
                self._owed[idle][lower] = 0
                if lower > heir:
                    self._owed[heir][lower] += debt

    def _remove(self, ticket: _T) -> None:
        queue = self._waiting[ticket.level]
        queue.remove(ticket)
        self.waiting -= 1
        if not queue:
            for owed in self._owed:
                owed[ticket.level] = min(owed[ticket.level], 0)
