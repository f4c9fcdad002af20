"""Real crashes and hangs beside innocent runs: who gets the strike, and who goes on working."""

import contextlib
import re
import signal

import pytest

import tensord
from tests.support import fake
from tests.support.waiting import wait_until

SENDER = """
import sys, tensord
from tests.support import fake
executor = tensord.connect().open("guilty").create_executor()
for _ in sys.stdin:
    try:
        fake.run(executor, 1, int(sys.argv[1]))
    except tensord.Error as error:
        print(type(error).__name__, flush=True)
"""


@pytest.fixture
def serve(start_daemon, tmp_path, journal):
    """Starts a daemon with two lanes that serves "guilty" and "innocent"."""

    def start(service="", tables=""):
        configuration = f"[service]\nthreads = 2\n{service}\n"
        for add, name in enumerate(("innocent", "guilty")):
            (tmp_path / name).write_bytes(fake.model(add=add, journal=journal))
            configuration += f'[models.{name}]\nmodel_path = "{tmp_path / name}"\ndevice = "fake"\n'
        return start_daemon(configuration + tables)

    return start


def struck(daemon):
    """The model and the pid of each strike so far. Call it once the worker's successor has answered."""
    return [
        (name, int(pid))
        for name, pid in re.findall(r"'(\w+)' was working for the process (\d+)", daemon.log())
    ]


def begin_a_long_run(executor, value, journal):
    future = fake.prepare(executor, value, fake.GATE).submit()
    journal.await_run(value)
    return future


def send(sender):
    print(file=sender.stdin, flush=True)
    return sender.stdout.readline().strip()


def test_crashing_inputs_take_a_model_from_their_sender_alone_although_another_is_running_it(serve, journal):
    daemon = serve()
    bystander = daemon.connect().open("guilty").create_executor()
    with daemon.python(SENDER, fake.CRASH) as sender:
        for value in (11, 12, 13):
            caught = begin_a_long_run(bystander, value, journal)
            assert send(sender) == "WorkerLostError"
            assert isinstance(caught.exception(), tensord.WorkerLostError)
        assert send(sender) == "ModelSetAsideError"
    assert fake.run(bystander, 1) == 2
    assert struck(daemon) == [("guilty", sender.pid)] * 3
    status = daemon.status()
    assert (status.workers[0].lanes, status.models[1].state) == (2, "ready")
    assert status.models[1].reason.endswith(f"pid {sender.pid}")

    restarted = daemon.python(SENDER, fake.CRASH)
    assert restarted.communicate()[0] == "" and restarted.returncode == 1  # Its executor is refused.
    daemon.reload()
    with daemon.python(SENDER, fake.CRASH) as pardoned:
        assert send(pardoned) == "WorkerLostError"


@pytest.mark.system
def test_a_hang_with_the_gil_held_is_not_blamed_on_the_older_run_that_it_stalls(serve, journal):
    daemon = serve("run_timeout = 2")
    runtime = daemon.connect()
    innocent, guilty = (runtime.open(name).create_executor() for name in ("innocent", "guilty"))
    caught = begin_a_long_run(innocent, 11, journal)
    with pytest.raises(tensord.WorkerLostError):
        fake.run(guilty, 1, fake.HANG)
    assert isinstance(caught.exception(), tensord.WorkerLostError)
    assert fake.run(innocent, 1) == 1
    assert [name for name, _ in struck(daemon)] == ["guilty"]


def test_a_run_that_never_ends_is_struck_while_its_neighbour_keeps_the_other_lane(serve, journal):
    daemon = serve("run_timeout = 1")
    runtime = daemon.connect()
    innocent, guilty = (runtime.open(name).create_executor() for name in ("innocent", "guilty"))
    endless = begin_a_long_run(guilty, 11, journal)
    while not endless.done():
        with contextlib.suppress(tensord.WorkerLostError):  # Unless the worker dies between two of these.
            fake.run(innocent, 0, fake.SLEEP, 20)
    assert isinstance(endless.exception(), tensord.WorkerLostError)
    assert fake.run(innocent, 1) == 1
    assert [name for name, _ in struck(daemon)] == ["guilty"]
    assert daemon.status().workers[0].lanes == 2


@pytest.mark.system
def test_a_crash_with_several_suspects_strikes_nobody_and_the_search_starves_nobody(serve, journal):
    daemon = serve()
    runtime = daemon.connect()
    innocent, guilty = (runtime.open(name).create_executor() for name in ("innocent", "guilty"))
    caught = begin_a_long_run(innocent, 11, journal)
    with pytest.raises(tensord.WorkerLostError):
        fake.run(guilty, 1, fake.CRASH_ELSEWHERE)
    caught.exception()
    assert fake.run(innocent, 1) == 1
    wait_until(lambda: daemon.status().workers[0].lanes == 1)
    assert struck(daemon) == []

    slow = begin_a_long_run(guilty, 12, journal)
    assert fake.run(innocent, 2) == 2
    journal.open_gate()
    slow.result()
    with pytest.raises(tensord.WorkerLostError):
        fake.run(guilty, 1, fake.CRASH_ELSEWHERE)
    assert fake.run(innocent, 1) == 1
    assert [name for name, _ in struck(daemon)] == ["guilty"]


@pytest.mark.parametrize(
    "number",
    [signal.SIGKILL, pytest.param(signal.SIGSTOP, marks=pytest.mark.system)],
    ids=lambda number: number.name,
)
def test_a_signal_from_outside_strikes_nobody(serve, journal, number):
    daemon = serve("run_timeout = 1" if number == signal.SIGSTOP else "")
    executor, worker = daemon.connect().open("innocent").create_executor(), daemon.worker()
    future = begin_a_long_run(executor, 11, journal)
    worker.send_signal(number)
    assert isinstance(future.exception(), tensord.WorkerLostError)
    assert (fake.run(executor, 9), struck(daemon)) == (9, [])


@pytest.mark.system
def test_an_accelerator_that_aborts_by_itself_costs_no_strike(start_daemon):
    daemon = start_daemon('[devices.stick]\ndriver = "fake"\ntarget = "usb"')
    executor = daemon.connect().compile(fake.model(), device="stick").create_executor()
    for _ in range(3):
        with pytest.raises(tensord.WorkerLostError):
            fake.run(executor, 1, fake.CRASH_ELSEWHERE)
    assert fake.run(executor, 2) == 2


@pytest.mark.system
def test_a_model_that_kills_its_worker_while_loading_is_set_aside(start_daemon):
    daemon = start_daemon('[devices.stick]\ndriver = "fake"\ntarget = "usb"')
    runtime = daemon.connect()
    with pytest.raises(tensord.ModelSetAsideError, match=r"loading it ended its worker 3 times.*signal 6"):
        runtime.compile(fake.model(on_load="crash in the worker"), device="fake")
    # Where the trial has to be in the worker, it is the sender who gets the strikes.
    for expected in (*[tensord.InvalidModelError] * 3, tensord.ModelSetAsideError):
        with pytest.raises(expected, match="signal 6"):
            runtime.compile(fake.model(on_load="crash"), device="stick")
    assert fake.run(runtime.compile(fake.model(), device="stick").create_executor(), 1) == 1
