"""One state for several executors, which may run different signatures."""

import threading
from collections.abc import Callable

from tensord_drivers import Instance, Program


class SharedState:
    """The driver's instances that hold one state: one for each signature in use. All calls need `lock`."""

    def __init__(self, program: Program, accelerator_lock: "threading.RLock | None") -> None:
        self.lock = accelerator_lock or threading.RLock()
        """Also held for every run, so that those of the executors take turns."""
        self._program = program
        self._instances: dict[int, Instance] = {}
        self._users: list[Callable[[], None]] = []

    def join(self, unbind: Callable[[], None]) -> None:
        """`unbind` closes all of this user's bindings."""
        self._users.append(unbind)

    def instance(self, signature: int) -> Instance:
        """Valid until the next `reset`."""
        if signature not in self._instances:
            first = next(iter(self._instances.values()), None)
            self._instances[signature] = (
                first.sibling(signature) if first else self._program.instantiate(signature)
            )
        return self._instances[signature]

    def leave(self, unbind: Callable[[], None]) -> None:
        self._users.remove(unbind)
        if not self._users:
            self.reset()

    def reset(self) -> None:
        for unbind in self._users:
            unbind()
        while self._instances:
            self._instances.popitem()[1].close()
