"""Client processes for benchmarks, which start together and can be measured again and again."""

import contextlib
import multiprocessing
import time

_SPAWN = multiprocessing.get_context("spawn")


def _serve(pipe, setup, arguments):
    """`setup` gives the function to call. An order is (start, end, period): a period of 0 is back to back."""
    call = setup(*arguments)
    call()
    pipe.send("ready")
    while True:
        due, end, period = pipe.recv()
        latencies = []
        while due < end and time.monotonic() < end:
            if (wait := due - time.monotonic()) > 0:
                time.sleep(wait)
            start = time.monotonic()
            call()
            latencies.append(time.monotonic() - start)
            due = max(due + period, start)  # A camera does not make up for frames that it missed.
        pipe.send(latencies)


class Member:
    def __init__(self, setup, *arguments, period=0.0):
        self.period = period
        self.pipe, theirs = _SPAWN.Pipe()
        self.process = _SPAWN.Process(target=_serve, args=(theirs, setup, arguments), daemon=True)
        self.process.start()
        theirs.close()


@contextlib.contextmanager
def gathered(members):
    try:
        for member in members:
            member.pipe.recv()
        yield members
    finally:
        for member in members:
            member.process.kill()
            member.process.join()


def drive(members, seconds):
    """Each member's latencies over the same interval. Paced ones are spread over their period."""
    start = time.monotonic() + 0.05
    for index, member in enumerate(members):
        offset = member.period * index / len(members)
        member.pipe.send((start + offset, start + offset + seconds, member.period))
    return [member.pipe.recv() for member in members]
