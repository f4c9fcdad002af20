import contextlib
import gc
import threading
import time

import numpy as np
import pytest

import tensord
from tests.support import fake
from tests.support.waiting import wait_until

SIDE = 8


@pytest.fixture
def stream_of(runtime, journal, monkeypatch):
    """Streams of gray frames into a model that echoes them. GATE is for the executor that is current."""
    # The model's second input takes the test's commands.
    monkeypatch.setattr("tensord._answers.heads.check_frame_is_enough", lambda head, inputs: None)

    def create(*, timeout=60, **model):
        source = fake.model(shape=(1, SIDE, SIDE, 1), dtype="uint8", journal=journal, **model)
        return runtime.compile(source).create_stream(
            2 * SIDE, 2 * SIDE, "gray", full_range=True, timeout=timeout
        )

    return create


def picture(level):
    return np.full((2 * SIDE, 2 * SIDE), level, np.uint8)


def command(stream, *words):
    stream._executor.get_input("command")[...] = words


def test_the_newest_frame_wins_and_every_frame_is_counted(stream_of, journal, runtime):
    stream = stream_of()
    command(stream, fake.GATE, 0)
    assert stream.put(picture(1), captured=10.0) == 0
    journal.await_run(1)
    assert [stream.put(picture(level), captured=level * 10.0) for level in (2, 3, 4)] == [1, 2, 3]
    assert stream.get(timeout=0) is None
    stream.finish()
    journal.open_gate()
    last = list(stream)[-1]
    assert (last.sequence, last.captured, int(last.outputs[0].max()), journal.runs()) == (3, 40.0, 4, [1, 4])
    assert stream.done + stream.dropped == stream.submitted == 4
    wait_until(lambda: runtime.status().models[-1].activity.dropped == 2)
    with pytest.raises(tensord.InvalidStateError, match="finished"):
        stream.acquire()


def test_under_overload_each_kept_result_is_its_own_frames_and_never_changes(stream_of):
    with stream_of(delay_ms=1) as stream:
        kept = []
        reader = threading.Thread(target=lambda: kept.extend(stream))
        reader.start()
        while len(kept) < 100:
            frame = stream.acquire()
            frame.array[...] = stream.submitted % 256
            stream.submit(frame)
        stream.finish()
        reader.join()
    assert all((result.outputs[0] == result.sequence % 256).all() for result in kept)
    sequences = [result.sequence for result in kept]
    assert sequences == sorted(set(sequences))
    assert (stream.done, stream.dropped, sequences[-1]) == (
        len(kept),
        stream.submitted - len(kept),
        stream.submitted - 1,
    )


def test_a_failure_is_raised_although_a_result_has_followed_and_the_stream_goes_on(stream_of):
    stream = stream_of(refuses_zeros=True)
    stream.put(picture(0))
    wait_until(lambda: stream.dropped)
    stream.put(picture(5))
    wait_until(lambda: stream._result)
    with pytest.raises(tensord.RunFailedError):
        stream.get()
    assert (stream.get().sequence, stream.done, stream.dropped) == (1, 1, 1)


def test_after_a_timeout_the_stream_goes_on_with_another_executor(stream_of, journal):
    stream = stream_of(timeout=0.2)
    command(stream, fake.GATE, 0)
    while not journal.runs():  # On a busy machine the time may pass before the run starts.
        stream.put(picture(1))
        with contextlib.suppress(tensord.DeadlineExceededError):
            stream.get()
    assert stream.dropped
    stream._timeout = 60
    stream.put(picture(2))
    assert (stream.get().outputs[0] == 2).all()


def test_the_status_counts_a_failed_frame_once(stream_of, runtime):
    stream = stream_of(refuses_zeros=True)
    stream.put(picture(0))
    with pytest.raises(tensord.RunFailedError):
        stream.get()
    stream.put(picture(1))
    stream.get()
    activity = wait_until(lambda: (counts := runtime.status().models[-1].activity).runs and counts)
    assert (activity.runs, activity.failed, activity.dropped) == (1, 1, 0)


def test_closing_an_acquired_frame_does_not_spoil_the_pool(stream_of):
    stream = stream_of()
    for level in range(1, 6):
        with stream.acquire() as frame:
            frame.array[...] = level
            stream.submit(frame)
        assert (stream.get().outputs[0] == level).all()


def test_frames_that_are_never_submitted_are_freed(stream_of, runtime):
    stream = stream_of()
    before = len(runtime._session.memories)
    for _ in range(20):
        stream.acquire()  # As a loop does whose camera fails to deliver.
    gc.collect()
    assert len(runtime._session.memories) <= before
    assert stream.put(picture(1)) == stream.get().sequence == 0


def test_a_frame_that_races_with_the_end_leaves_no_reader_waiting(stream_of):
    stream = stream_of()
    frame, check = stream.acquire(), stream._check_accepting
    finisher = threading.Thread(target=stream.finish)

    def check_and_be_overtaken():
        check()
        finisher.start()
        finisher.join(0.05)
        time.sleep(0.05)  # Room for the stream's thread to end, were that possible.

    stream._check_accepting = check_and_be_overtaken
    stream.submit(frame)
    assert stream.get(timeout=30).sequence == 0
    assert stream.get() is None


def test_closing_ends_a_run_and_a_reader(stream_of, journal):
    stream = stream_of()
    command(stream, fake.GATE, 0)
    stream.put(picture(1))
    results = []
    reader = threading.Thread(target=lambda: results.extend(stream))
    reader.start()
    journal.await_run(1)
    stream.close()
    reader.join()
    assert (results, stream.done, stream.dropped) == ([], 0, 1)


def test_misuse_is_named(stream_of, runtime):
    stream = stream_of()
    with pytest.raises(tensord.InvalidArgumentError, match=r"takes uint8 \(16, 16, 1\), not uint8 \(3, 3\)"):
        stream.put(np.zeros((3, 3), np.uint8))
    with pytest.raises(tensord.InvalidArgumentError, match="not NoneType"):
        stream.put(None)
    with pytest.raises(tensord.InvalidArgumentError, match="acquire"):
        stream.submit(runtime.allocate_frame(16, 16, "gray"))
    with pytest.raises(tensord.InvalidArgumentError, match="takes no image"):
        runtime.compile(fake.model()).create_stream(16, 16, "gray")


STREAM_AND_CALL = """
import sys, numpy as np, tensord
from tests.support import fake

model = tensord.connect().compile(fake.model(shape=(1, 8, 8, 1), dtype="uint8", commands=False))
stream = model.create_stream(16, 16, "gray")
stream.put(np.zeros((16, 16), np.uint8))
assert stream.get().sequence == 0
model(*(np.zeros(port.shape, port.dtype) for port in model.inputs))
assert not {"asyncio", "zmq"} & sys.modules.keys()
"""


def test_streams_and_calls_are_bursts_and_load_neither_zeromq_nor_asyncio(shared_daemon):
    assert shared_daemon.python(STREAM_AND_CALL).wait(100) == 0
