"""Whose fault a worker's death was, and what follows for them. It knows no process, socket or clock.

`judge` turns the evidence that a death leaves into suspects. If there is exactly one, it gets a strike, which names
the model and, if a run was executing, the client process whose inputs those were. `Strikes` then sets the model
aside for that client alone. Only a model that kills its worker without anybody's inputs is set aside for everybody.
A process that passes on the inputs of others, as a bridge does, names a caller for each executor, and each caller
then has strikes of its own.
"""

import enum
import math
import signal
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

STRIKES = 3
"""This many set a model aside."""
CLIENT_STRIKES = 6
"""This many, with whichever models, set every model aside for the client."""
PROCESS_STRIKES = 30
"""This many, of all its callers together, do the same. Otherwise new names would escape the strikes for ever."""
STRIKE_SECONDS = 600
"""How long a strike counts."""


class Cause(enum.Enum):
    """Why a process that the supervisor started has ended."""

    CRASH = enum.auto()
    OVERRUN = enum.auto()
    """The supervisor killed it for taking too long."""
    OVER_BUDGET = enum.auto()
    """The supervisor killed it for taking too much memory."""
    OUTSIDE = enum.auto()
    """Somebody else killed or stopped it: an administrator, or the kernel when memory ran out."""
    DEVICE_LOST = enum.auto()
    OWN_FAULT = enum.auto()
    """tensord's own code failed."""


@dataclass(eq=False)
class Client:
    """A client process."""

    id: int
    pid: int
    arrived: float
    departed: float = math.inf
    """When its last connection closed."""
    program: Hashable = None
    """Equal for processes that one user started in the same way. None until it has said Hello."""

    def answers_for(self, other: "Client") -> bool:
        """A program that starts again, or only connects again, does not leave its strikes behind."""
        return self is other or (self.program == other.program and other.departed <= self.arrived)


@dataclass(frozen=True)
class ModelIdentity:
    """A model as it is loaded. The same file with another device or other options is another model."""

    key: Hashable
    name: str = field(compare=False)
    target: str | None = field(default=None, compare=False)
    """Of its device."""

    @property
    def is_on_edge_tpu(self) -> bool:
        return "edgetpu" in (self.target or "")


class Suspect(NamedTuple):
    model: ModelIdentity
    client: Client | None = None
    """Whose inputs the model had. None while it was being loaded or warmed up."""
    caller: str = ""
    """From whom the client had those inputs, if it said so."""

    @property
    def sender(self) -> str:
        """For logs and the status: the pid, and any caller."""
        assert self.client is not None
        return f"{self.client.pid} (caller {self.caller!r})" if self.caller else str(self.client.pid)


@dataclass(frozen=True, kw_only=True)
class DeathEvidence:
    cause: Cause
    signal: int = 0
    on_accelerator: bool = False
    runs: Mapping[int, Collection[Suspect]] = field(default_factory=dict)
    """By lane. A merged run has several suspects."""
    commands: Collection[Suspect] = ()
    """The loads and trials that were in progress."""
    crashed_lanes: Collection[int] = ()
    a_command_crashed: bool = False
    overdue: Collection[Suspect] = ()
    """Those for whom the supervisor killed the worker."""


class Blame(NamedTuple):
    cause: Cause
    suspects: frozenset[Suspect] = frozenset()


def judge(evidence: DeathEvidence) -> Blame:
    def of_lanes(lanes: Collection[int]) -> frozenset[Suspect]:
        return frozenset(suspect for lane in lanes for suspect in evidence.runs.get(lane, ()))

    if evidence.cause is Cause.OVERRUN:
        return Blame(Cause.OVERRUN, frozenset(evidence.overdue))
    if evidence.cause is not Cause.CRASH:
        return Blame(evidence.cause)
    if evidence.crashed_lanes:
        return Blame(Cause.CRASH, of_lanes(evidence.crashed_lanes))
    if evidence.a_command_crashed:
        return Blame(Cause.CRASH, frozenset(evidence.commands))
    # The thread that crashed is one that a runtime started for itself. That is where libedgetpu aborts when a
    # USB transfer fails, as it does with a weak supply or cable, whichever model is running. A load ends with a
    # run, which draws the most power. Other runtimes compile on their own threads, so their loads stay suspect.
    may_be_compiling = not all(suspect.model.is_on_edge_tpu for suspect in evidence.commands)
    if evidence.on_accelerator and evidence.signal == signal.SIGABRT and not may_be_compiling:
        return Blame(Cause.DEVICE_LOST)
    return Blame(Cause.CRASH, of_lanes(evidence.runs.keys()).union(evidence.commands))


class _Strike(NamedTuple):
    suspect: Suspect
    expires: float
    death: str


class Strikes:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._strikes: list[_Strike] = []

    def add(self, suspect: Suspect, death: str) -> None:
        """`death` ends the sentence "the worker ..."."""
        self._strikes = [*self._unexpired(), _Strike(suspect, self._clock() + STRIKE_SECONDS, death)]

    def clear(self) -> None:
        self._strikes = []

    def why_set_aside(self, model: ModelIdentity, client: Client | None = None, caller: str = "") -> str:
        """Why this client, or with None everybody, must do without the model. Empty if they need not."""
        strikes = self._unexpired()
        of_model = [strike for strike in strikes if strike.suspect == Suspect(model)]
        if len(of_model) >= STRIKES:
            opening = f"{model.name} was set aside: loading it ended its worker"
            return self._explain(opening, of_model, STRIKES, "Try another device")
        of_process = [
            strike
            for strike in strikes
            if client and strike.suspect.client and client.answers_for(strike.suspect.client)
        ]
        of_client = [strike for strike in of_process if strike.suspect.caller == caller]
        whom = f"the caller {caller!r}" if caller else "this program"
        of_both = [strike for strike in of_client if strike.suspect.model == model]
        if len(of_both) >= STRIKES:
            opening = f"{model.name} was set aside for {whom}: its inputs ended the worker"
            return self._explain(opening, of_both, STRIKES, "Check the inputs, or try another device")
        if len(of_client) >= CLIENT_STRIKES:
            opening = f"every model was set aside for {whom}: its models and inputs ended a worker"
            return self._explain(opening, of_client, CLIENT_STRIKES, "Check them")
        if len(of_process) >= PROCESS_STRIKES:
            opening = "every model was set aside for this program: its callers' inputs ended a worker"
            return self._explain(opening, of_process, PROCESS_STRIKES, "Check who may reach it")
        return ""

    def refused(self, model: ModelIdentity) -> list[Suspect]:
        """Those that were struck with the model, and must now do without it."""
        struck = (strike.suspect for strike in self._unexpired() if strike.suspect.model == model)
        return [
            suspect for suspect in dict.fromkeys(struck) if suspect.client and self.why_set_aside(*suspect)
        ]

    def _unexpired(self) -> list[_Strike]:
        now = self._clock()
        return [strike for strike in self._strikes if strike.expires > now]

    def _explain(self, opening: str, strikes: list[_Strike], limit: int, advice: str) -> str:
        seconds = math.ceil(strikes[-limit].expires - self._clock())
        return (
            f"{opening} {len(strikes)} times, and last time the worker {strikes[-1].death}. "
            f"{advice}. It is allowed again in {seconds} s, or when the daemon is reloaded"
        )
