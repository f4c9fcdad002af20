"""Clients that behave badly, for the chaos test.

Each runs as a process of its own. For every line on its standard input it misbehaves once, and prints what came of it.
"""

import contextlib
import random
import signal
import socket
import sys

import numpy as np

import tensord
from tests.support import fake


class Neighbour:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.runtime = tensord.connect(timeout=100)
        self.model = self.runtime.open("served")
        self.executor = self.model.create_executor()
        self.leaked = []

    def crash(self):
        fake.run(self.executor, 1, fake.CRASH, timeout=None)

    def hang_with_the_gil(self):
        fake.run(self.executor, 1, fake.HANG, timeout=None)

    def hang_and_walk_away(self):
        """The run outlasts its executor."""
        with self.model.create_executor() as executor:
            fake.run(executor, 1, fake.SLEEP, 10**7, timeout=0.05)

    def send_a_bad_model(self):
        bad = fake.model(add=self.random.randrange(10**9), on_load=self.random.choice(["crash", "swell"]))
        self.runtime.compile(bad, device="fake")

    def leak(self):
        """Takes one kind of thing until it is refused."""
        if self.random.random() < 0.3:
            self.leaked.clear()
        take = self.random.choice(
            [
                lambda: self.runtime.allocate_memory(1 << 20).array,
                lambda: self.model.create_executor(burst=True),
                tensord.connect,
            ]
        )
        while True:
            self.leaked.append(take())

    def leak_connections_to_the_worker(self):
        for endpoint in self.runtime.runtime_dir.glob("run-*.sock"):
            for _ in range(100):
                self.leaked.append(leaked := socket.socket(socket.AF_UNIX))
                with contextlib.suppress(OSError):
                    leaked.connect(str(endpoint))
        while len(self.leaked) > 500:
            self.leaked.pop(0).close()

    def interrupt(self):
        """A KeyboardInterrupt lands somewhere among its calls. Its next run must be right all the same."""
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        try:
            with contextlib.suppress(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, self.random.uniform(1e-4, 0.02), 0.5)
                while True:
                    self.executor.set_input("data", np.ones(self.random.randint(1, 4096), np.int32))
                    fake.run(self.executor, 1, fake.SLEEP, 1, timeout=None)
                    self.model.create_executor().close()
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
        assert fake.run(self.executor, 2, timeout=None) == 9


def main():
    misdeed = getattr(Neighbour(int(sys.argv[2])), sys.argv[1])
    print("ready", flush=True)
    for _ in sys.stdin:
        try:
            misdeed()
            print("ok", flush=True)
        except tensord.Error as error:
            print(type(error).__name__, flush=True)
