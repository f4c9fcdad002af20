"""The scheduler on a fake clock."""

import heapq
import itertools
from collections import Counter
from dataclasses import dataclass, field

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tensord_daemon.worker.scheduler import NEVER, Account, Group, Scheduler, Ticket

HIGH, MEDIUM, LOW = range(3)
MS = 10**6


@dataclass(eq=False)
class Client:
    """A process whose executors each send a run `pause` after their last one was answered."""

    cost: int
    level: int = MEDIUM
    executors: int = 4
    pause: int = 0
    begins: int = 0
    timeout: int = 10**15
    group: Group = field(default_factory=lambda: Group(limit=99))
    batch_key: object = None
    account: Account = field(default_factory=Account)
    served: int = 0
    expired: int = 0
    waits: list = field(default_factory=list)


class Run(Ticket):
    client: Client


def run_of(client, now):
    return Run(
        client,
        account=client.account,
        level=client.level,
        group=client.group,
        queued=now,
        deadline=now + client.timeout,
        batch_key=client.batch_key,
    )


def simulate(clients, *, lanes=1, until=10_000 * MS, floor=0.05, batch_delay=2 * MS, overtaking=False):
    """Drives the scheduler as the dispatcher does, and checks its invariants at every step."""
    scheduler = Scheduler(lanes, floor, batch_delay)
    scheduler.allows_overtaking = overtaking
    order = itertools.count()
    events = [(client.begins, next(order), client) for client in clients for _ in range(client.executors)]
    heapq.heapify(events)
    running, batches = [], []

    def begin(batch, now):
        assert all(run.deadline > now for run in batch)
        assert len(batch) <= batch[0].group.batch_size
        running.append(batch)
        batches.append(batch)
        high = [each for each in running if each[0].level == HIGH]
        for kind in (high, [each for each in running if each not in high]) if overtaking else (running,):
            assert len(kind) == 1 or sum(each[0].group.width for each in kind) <= lanes
        assert all(
            count <= group.limit for group, count in Counter(each[0].group for each in running).items()
        )
        for run in batch:
            run.client.waits.append(now - run.queued)
        heapq.heappush(events, (now + batch[0].client.cost, next(order), batch))

    now = 0
    while now < until:
        now = min(events[0][0] if events else NEVER, scheduler.next_event(now))
        if events and events[0][0] == now:
            _, _, event = heapq.heappop(events)
            if isinstance(event, Client):
                run = run_of(event, now)
                begin([run], now) if scheduler.start_alone(run) else scheduler.submit(run)
            else:
                running.remove(event)
                scheduler.finish(event, event[0].client.cost)
                for run in event:
                    run.client.served += event[0].client.cost
                    heapq.heappush(events, (now + run.client.pause, next(order), run.client))
        for run in scheduler.expire(now):
            assert now == run.deadline
            run.client.expired += 1
            heapq.heappush(events, (now, next(order), run.client))
        while batch := scheduler.start(now):
            begin(batch, now)
        assert running or not scheduler.waiting or scheduler.next_event(now) <= now + batch_delay
    return batches


def shares(clients):
    total = sum(client.served for client in clients)
    return [client.served / total for client in clients]


@settings(max_examples=40)
@given(st.lists(st.tuples(st.integers(2, 20), st.integers(4, 12)), min_size=2, max_size=4), st.integers(1, 2))
def test_processes_get_equal_time_whatever_their_costs_and_executors(loads, lanes):
    clients = [Client(cost * MS, executors=executors) for cost, executors in loads]
    simulate(clients, lanes=lanes, until=1500 * MS)
    assert shares(clients) == pytest.approx([1 / len(clients)] * len(clients), abs=0.03)


@pytest.mark.parametrize("floor", [0.05, 0.2])
@pytest.mark.parametrize("costs", [(2, 2, 2), (10, 2, 3), (2, 10, 25)])
def test_each_lower_priority_keeps_its_floor(floor, costs):
    clients = [Client(cost * MS, level) for level, cost in enumerate(costs)]
    simulate(clients, floor=floor)
    assert shares(clients) == pytest.approx([1 - 2 * floor, floor, floor], abs=0.005)


def test_without_a_floor_priorities_are_strict():
    clients = [Client(MS, HIGH), Client(MS, LOW)]
    simulate(clients, floor=0, until=500 * MS)
    assert shares(clients) == [1, 0]


@settings(max_examples=40)
@given(st.integers(1, 10), st.integers(1, 10), st.integers(11, 40), st.integers(1, 2))
def test_a_lone_high_priority_client_waits_for_at_most_one_other_run(cost, other_cost, pause, lanes):
    urgent = Client(cost * MS, HIGH, executors=1, pause=pause * MS)
    floods = [Client(other_cost * MS, level) for level in (MEDIUM, MEDIUM, LOW)]
    simulate([urgent, *floods], lanes=lanes, until=500 * MS)
    assert max(urgent.waits) <= other_cost * MS


def test_the_floor_holds_beside_a_client_that_comes_and_goes():
    clients = [Client(5 * MS, HIGH, executors=1, pause=3 * MS), Client(2 * MS), Client(2 * MS, LOW)]
    simulate(clients)
    assert shares(clients)[LOW] >= 0.05


def test_steady_clients_go_ahead_of_a_flood():
    steady = [Client(10 * MS, executors=1, pause=90 * MS, begins=begins * MS) for begins in (5, 38, 71)]
    simulate([Client(10 * MS, executors=50), *steady])
    assert max(wait for client in steady for wait in client.waits) <= 20 * MS


def test_idle_time_is_not_saved_up():
    early, late = Client(MS), Client(MS, begins=1000 * MS)
    simulate([early, late], until=2000 * MS)
    assert late.served == pytest.approx(500 * MS, rel=0.02)


def test_a_run_behind_a_long_one_expires_on_time():
    hurried = Client(MS, executors=1, timeout=50 * MS, begins=1)
    simulate([Client(2000 * MS, executors=1), hurried], until=1900 * MS)
    assert (hurried.expired, hurried.served) == (38, 0)


def test_a_cancelled_run_never_starts():
    scheduler = Scheduler(1, 0.05, 0)
    first, second = (run_of(Client(MS), 0) for _ in range(2))
    assert scheduler.start_alone(first)
    scheduler.submit(second)
    assert (scheduler.cancel(first), scheduler.cancel(second)) == (False, True)
    scheduler.finish([first], MS)
    assert scheduler.start(MS) == []


def test_a_run_of_several_threads_is_not_starved_by_narrow_ones():
    wide, narrow = Client(3 * MS, group=Group(99, width=2)), Client(7 * MS)
    simulate([wide, narrow], lanes=2)
    assert 2 * wide.served == pytest.approx(narrow.served, rel=0.05)


def test_waiting_runs_merge_and_a_lone_one_waits_no_longer_than_the_delay():
    group = Group(1, batch_size=4)
    crowd = [Client(5 * MS, executors=1, group=group, batch_key="same") for _ in range(8)]
    assert {len(batch) for batch in simulate(crowd, until=200 * MS)} == {4}
    lone = Client(5 * MS, executors=1, group=Group(1, batch_size=4), batch_key="same")
    simulate([lone], until=200 * MS)
    assert set(lone.waits) == {2 * MS}


@settings(max_examples=40)
@given(st.data())
def test_no_mix_of_clients_breaks_a_limit_or_starves_anybody(data):
    numbers = st.integers
    groups = [Group(*data.draw(st.tuples(numbers(1, 3), numbers(1, 3), numbers(1, 3)))) for _ in range(3)]
    clients = [
        Client(
            cost=data.draw(numbers(2, 6)) * MS,
            level=data.draw(numbers(0, 2)),
            executors=data.draw(numbers(1, 3)),
            pause=data.draw(numbers(0, 5)) * MS,
            timeout=data.draw(st.sampled_from([7 * MS, 10**15])),
            group=(group := data.draw(st.sampled_from(groups))),
            batch_key=data.draw(numbers(0, 1)) if group.batch_size > 1 else None,
        )
        for _ in range(data.draw(numbers(1, 4)))
    ]
    batches = simulate(clients, lanes=data.draw(numbers(1, 3)), until=600 * MS, floor=0.2)
    assert all(len({(run.group, run.batch_key) for run in batch}) == 1 for batch in batches)
    assert all(client.served for client in clients if client.timeout > 600 * MS)


@pytest.mark.parametrize(("lanes", "width"), [(1, 1), (2, 1), (2, 2), (4, 3)])
def test_where_it_may_overtake_a_high_run_never_waits_for_a_lower_one(lanes, width):
    high = Client(cost=MS, level=HIGH, executors=1, pause=31 * MS)
    lower = [Client(cost=300 * MS, level=level, group=Group(99, width)) for level in (MEDIUM, LOW)]
    simulate([high, *lower], lanes=lanes, overtaking=True)
    assert len(high.waits) > 300
    assert max(high.waits) == 0
    assert all(client.served for client in lower)


@pytest.mark.parametrize("lanes", [1, 2])
def test_the_floors_hold_at_half_speed_under_a_flood_of_runs_that_overtake(lanes):
    high = Client(cost=5 * MS, level=HIGH)
    lower = [Client(cost=20 * MS, level=level) for level in (MEDIUM, LOW)]
    simulate([high, *lower], lanes=lanes, overtaking=True)
    for client in lower:
        assert 0.05 <= client.served / 2 / (lanes * 10_000 * MS) < 0.1


def test_a_long_low_run_and_a_flood_of_high_ones_leave_medium_its_floor():
    stuck, medium = Client(cost=9_000 * MS, level=LOW, executors=1), Client(cost=5 * MS, begins=MS)
    simulate(
        [stuck, Client(cost=5 * MS, level=HIGH, begins=MS), medium],
        lanes=2,
        until=8_000 * MS,
        overtaking=True,
    )
    assert medium.served > 0.05 * 8_000 * MS
