"""The states of an executor's path to the worker. client/c/src/runs/state.h has the same table.

The worker takes one record from an executor at a time, and once it has begun a run nothing can stop it. So a run
whose caller has given up is not over: the worker may still be using its memory, and the next run has to wait for
its reply. Only that reply, or the end of the worker, says that the memory is free.

    detached    The daemon has no executor for it: not yet, not since the worker died, or never again.
    idle        It is attached to a worker, and no record is out.
    running     A record is out, and a call waits for the reply.
    abandoned   A record is out, but its call has timed out, was cancelled or was interrupted. The executor's
                next run takes it up, to wait for its end.
"""

from typing import Literal

State = Literal["detached", "idle", "running", "abandoned"]
Event = Literal["attach", "send", "reply", "give_up", "take_up", "detach"]

TRANSITIONS: dict[State, dict[Event, State]] = {
    "detached": {"attach": "idle", "detach": "detached"},
    "idle": {"send": "running", "detach": "detached"},
    "running": {"reply": "idle", "give_up": "abandoned", "detach": "detached"},
    "abandoned": {"reply": "idle", "take_up": "running", "detach": "detached"},
}
"""An event that a state does not list is a bug."""

IN_FLIGHT: tuple[State, ...] = ("running", "abandoned")
