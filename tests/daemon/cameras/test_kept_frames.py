"""A subscriber that keeps frames pays for them itself, whether or not it says that it has finished with them."""

import json
import mmap
import os
import socket

import pytest

import tensord
from tensord_daemon.cameras import loans
from tensord_shm import memory
from tests.support import spots
from tests.support.clips import write_clip
from tests.support.waiting import wait_until
from tests.support.wire import HEADER, WireClient

PATIENCE = 60
FRAME_BYTES = 128 * 128 * 3 // 2
LIMITS = (
    f"[limits]\nshared_memory = {100 * FRAME_BYTES}\n[limits.client]\nshared_memory = {10 * FRAME_BYTES}\n"
)
BYSTANDER = f"""
import tensord
runtime = tensord.connect()
with runtime.subscribe("door") as door:
    assert all(door.get({PATIENCE}).frame.zero_copy for _ in range(3))
print(runtime.allocate_memory({4 * FRAME_BYTES}).nbytes)
"""


class LeakySubscriber:
    """It answers its results, but never unmaps their frames."""

    def __init__(self, client, handle, mappings):
        assert client.ask("Subscribe", subscription=handle, camera="door", holds=6) == {"type": "Done"}
        self._socket = socket.socket(fileno=client.fds.pop())
        self._socket.settimeout(PATIENCE)
        self._mappings = mappings
        self._unanswered = []

    def close(self):
        self._socket.close()

    def answer(self):
        body = b'{"type": "Done"}'
        while self._unanswered:
            self._socket.sendall(HEADER.pack(1, 0, self._unanswered.pop(), len(body)) + body)

    def read(self):
        header, fds, _, _ = socket.recv_fds(self._socket, HEADER.size, 1)
        _, _, message_id, length = HEADER.unpack(header)
        self._unanswered += [message_id] if message_id else []
        for fd in fds:
            self._mappings.append(mmap.mmap(fd, 0, prot=mmap.PROT_READ))
            os.close(fd)
        return json.loads(self._socket.recv(length, socket.MSG_WAITALL))

    def take_six_more(self):
        """The error that it gets in their place, if any."""
        self.answer()
        while len(self._unanswered) < 6:
            if error := self.read().get("error"):
                return error
        return None


@pytest.fixture
def daemon(start_daemon, tmp_path):
    pytest.importorskip("av")
    clip = write_clip(tmp_path / "clip.mp4", [spots.numbered(number) for number in range(12)])
    return start_daemon(f'{LIMITS}[cameras.door]\nsource = "{clip}"\nloop = true\n')


def check_that_others_are_served(daemon):
    with daemon.python(BYSTANDER) as bystander:
        assert int(bystander.stdout.read()) == 4 * FRAME_BYTES
    assert not daemon.status().cameras[0].failed


def test_a_loan_lasts_as_long_as_any_descriptor_or_mapping_of_it():
    file, _ = memory.for_one_writer(4096)
    first, second = loans.lend(file, 1), loans.lend(file, 2)
    view = second.view()
    second.close()
    assert [loans.is_kept_by(file, subscriber) for subscriber in (1, 2, 3)] == [True, True, False]
    first.close()
    assert (loans.is_kept_by(file, 1), loans.is_kept(file)) == (False, True)
    del view
    assert not loans.is_kept(file)


@pytest.mark.system
def test_one_that_answers_but_keeps_the_memory_gets_no_more_until_it_lets_go(daemon):
    mappings = []
    with WireClient(daemon.runtime_dir) as client:
        # By turns they hold more frames than the camera has, so that it gives some up.
        pair = [LeakySubscriber(client, handle, mappings) for handle in (1, 2)]
        subscriber, error = next(
            ((each, error) for each in pair * 20 if (error := each.take_six_more())), (None, None)
        )
        assert error and "limits.client.shared_memory" in error["message"]
        assert client.ask("Subscribe", subscription=3, camera="door")["code"] == error["code"]
        check_that_others_are_served(daemon)

        pair.remove(subscriber)
        pair.pop().close()
        subscriber.answer()
        mappings.clear()
        assert subscriber.read()["state"] == "streaming"
        wait_until(lambda: subscriber.read()["type"] == "Result")
        subscriber.close()


@pytest.mark.system
def test_one_that_holds_frames_through_many_subscriptions_is_told_why_it_gets_no_more(daemon):
    runtime, subscriptions, held = daemon.connect(), [], []
    with pytest.raises(tensord.BudgetExceededError, match="keeps too many frames"):
        for _ in range(30):
            subscriptions.append(runtime.subscribe("door"))
            held += [subscriptions[-1].get(PATIENCE) for _ in range(4)]
    check_that_others_are_served(daemon)
