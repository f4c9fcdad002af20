"""The rules of blame, on a fake clock. test_culprits.py tries them on real deaths."""

import signal

import pytest

from tensord_daemon.supervisor.blame import (
    CLIENT_STRIKES,
    PROCESS_STRIKES,
    STRIKE_SECONDS,
    STRIKES,
    Blame,
    Cause,
    Client,
    DeathEvidence,
    ModelIdentity,
    Strikes,
    Suspect,
    judge,
)
from tensord_daemon.supervisor.processes.child import Death
from tensord_daemon.worker_protocol import BUG_EXIT_CODE, DEVICE_LOST_EXIT_CODE

MODEL, OTHER_MODEL = ModelIdentity(1, "'one'"), ModelIdentity(2, "'two'")
ALICE, BOB = Client(1, 101, 0, program="alice"), Client(2, 102, 0, program="bob")
A, B, LOAD = Suspect(MODEL, ALICE), Suspect(MODEL, BOB), Suspect(OTHER_MODEL)
BUSY = {"runs": {0: [A], 1: [B]}, "commands": [LOAD]}


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def strikes(clock):
    return Strikes(clock)


def strike(strikes, suspect, times=STRIKES):
    for _ in range(times):
        strikes.add(suspect, "fell over")


@pytest.mark.parametrize(
    ("status", "cause"),
    [
        (-signal.SIGSEGV, Cause.CRASH),
        (-signal.SIGFPE, Cause.CRASH),
        (1, Cause.CRASH),
        (-signal.SIGKILL, Cause.OUTSIDE),
        (-signal.SIGTERM, Cause.OUTSIDE),
        (-signal.SIGHUP, Cause.OUTSIDE),
        (DEVICE_LOST_EXIT_CODE, Cause.DEVICE_LOST),
        (BUG_EXIT_CODE, Cause.OWN_FAULT),
    ],
)
def test_an_exit_status_gives_the_cause(status, cause):
    assert Death.of_status(status).cause is cause


@pytest.mark.parametrize(
    ("evidence", "suspects"),
    [
        (DeathEvidence(cause=Cause.CRASH, crashed_lanes=[1], **BUSY), {B}),
        (DeathEvidence(cause=Cause.CRASH, crashed_lanes=[2], **BUSY), set()),
        (DeathEvidence(cause=Cause.CRASH, a_command_crashed=True, **BUSY), {LOAD}),
        (DeathEvidence(cause=Cause.CRASH, **BUSY), {A, B, LOAD}),
        (DeathEvidence(cause=Cause.CRASH, crashed_lanes=[0], runs={0: [A, B]}), {A, B}),
        (DeathEvidence(cause=Cause.OVERRUN, overdue=[A], **BUSY), {A}),
        (DeathEvidence(cause=Cause.OUTSIDE, **BUSY), set()),
        (DeathEvidence(cause=Cause.DEVICE_LOST, **BUSY), set()),
        (DeathEvidence(cause=Cause.OWN_FAULT, **BUSY), set()),
    ],
)
def test_only_those_whom_the_evidence_names_are_suspects(evidence, suspects):
    assert judge(evidence) == Blame(evidence.cause, suspects)


def test_an_abort_in_an_accelerators_own_thread_is_the_hardwares_fault():
    usb_error = {"cause": Cause.CRASH, "signal": signal.SIGABRT, "on_accelerator": True, "runs": {0: [A]}}
    assert judge(DeathEvidence(**usb_error)) == Blame(Cause.DEVICE_LOST)
    for difference in ({"crashed_lanes": [0]}, {"signal": signal.SIGSEGV}, {"on_accelerator": False}):
        assert judge(DeathEvidence(**usb_error | difference)) == Blame(Cause.CRASH, {A})


@pytest.mark.parametrize(("target", "is_blamed"), [("/usr/lib/libedgetpu.so.1", False), ("NPU", True)])
def test_such_an_abort_is_a_loads_fault_except_on_a_coral(target, is_blamed):
    load = Suspect(ModelIdentity(1, "one", target))
    abort = {"cause": Cause.CRASH, "signal": signal.SIGABRT, "on_accelerator": True, "commands": [load]}
    assert judge(DeathEvidence(**abort)).suspects == ({load} if is_blamed else set())
    assert judge(DeathEvidence(**abort, a_command_crashed=True)).suspects == {load}


def test_a_clients_inputs_take_the_model_from_that_client_alone(strikes):
    strike(strikes, A, STRIKES - 1)
    assert not strikes.why_set_aside(*A)
    strike(strikes, A, 1)
    assert "'one' was set aside for this program" in strikes.why_set_aside(*A)
    assert not any(strikes.why_set_aside(*other) for other in (B, (MODEL, None), (OTHER_MODEL, ALICE)))
    assert strikes.refused(MODEL) == [A]


def test_each_caller_of_a_bridge_has_its_own_strikes_but_new_names_do_not_escape_for_ever(strikes):
    strike(strikes, Suspect(MODEL, ALICE, "rogue"), CLIENT_STRIKES)
    assert "for the caller 'rogue'" in strikes.why_set_aside(OTHER_MODEL, ALICE, "rogue")
    for number in range(PROCESS_STRIKES - CLIENT_STRIKES):
        assert not strikes.why_set_aside(MODEL, ALICE, "steady")
        strike(strikes, Suspect(MODEL, ALICE, f"rogue {number}"), 1)
    assert "its callers' inputs" in strikes.why_set_aside(MODEL, ALICE, "one more")
    assert not strikes.why_set_aside(MODEL, BOB, "rogue")


def test_no_number_of_clients_takes_a_model_from_the_rest(strikes):
    for number in range(10):
        strike(strikes, Suspect(MODEL, Client(number + 10, number, 0, program=number)))
    assert not strikes.why_set_aside(*A)


def test_a_model_that_kills_without_inputs_is_set_aside_for_everybody(strikes):
    strike(strikes, LOAD)
    assert all("3 times" in strikes.why_set_aside(OTHER_MODEL, client) for client in (None, ALICE, BOB))
    assert not strikes.why_set_aside(*A)


def test_changing_models_does_not_escape_the_strikes(strikes):
    for number in range(CLIENT_STRIKES):
        assert not strikes.why_set_aside(*A)
        strike(strikes, Suspect(ModelIdentity(number + 10, ""), ALICE), 1)
    assert "every model" in strikes.why_set_aside(*A)
    assert not strikes.why_set_aside(*B)


def test_each_strike_expires_by_itself(strikes, clock):
    for clock.now in (0, 100, 200):
        strike(strikes, A, 1)
    assert f"allowed again in {STRIKE_SECONDS - 200} s" in strikes.why_set_aside(*A)
    clock.now = STRIKE_SECONDS
    assert not strikes.why_set_aside(*A)
    strike(strikes, A, 1)
    assert "allowed again in 100 s" in strikes.why_set_aside(*A)


def test_a_program_keeps_its_strikes_when_it_starts_again_but_its_twin_does_not_get_them(strikes):
    twin = Client(9, 9, arrived=0, program="camera")
    for start in range(1, STRIKES + 1):
        strike(strikes, Suspect(MODEL, Client(start, start, start, start + 0.5, "camera")), 1)
    assert strikes.why_set_aside(MODEL, Client(7, 7, arrived=5, program="camera"))
    assert not strikes.why_set_aside(MODEL, Client(8, 8, arrived=5, program="doorbell"))
    assert not strikes.why_set_aside(MODEL, twin)
