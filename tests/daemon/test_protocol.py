"""Version 1 of the protocol as the manual gives it, and what happens to those who break it."""

import contextlib
import json
import os
import random
import struct

import pytest

from tensord_shm import linux
from tests.support import fake
from tests.support.waiting import wait_until
from tests.support.wire import HEADER, WireClient, port, sealed

MODEL = fake.model(shape=(-1,), add=1, commands=False)
GOOD = port(1, 0, 64, 1) + port(1, 64, 64)
ONE_ELEMENT = struct.pack("<II", 1, 1)


@pytest.fixture
def client(shared_daemon):
    with WireClient(shared_daemon.runtime_dir) as connected:
        yield connected


def test_a_client_written_from_the_manual_runs_a_model(client):
    memory = client.attach(MODEL)
    assert client.compiled["signatures"][0]["inputs"] == [
        {
            "name": "data",
            "dtype": "int32",
            "shape": [-1],
            "default_shape": [1],
            "quantization": None,
            "zero_copy": True,
            "any_rank": False,
        }
    ]
    memory[:12] = struct.pack("<3i", 1, 2, 3)
    assert client.ask("Resize", executor=3, shapes=[[3]], key_of_a_later_release=1) == {"type": "Done"}
    assert client.exchange(client.record(port(1, 0, 64, 3) + port(1, 64, 64))) == struct.pack("<II", 1, 3)
    assert struct.unpack("<3i", memory[64:76]) == (2, 3, 4)


def test_bad_run_records_get_typed_errors_and_the_next_run_works(client):
    client.attach(MODEL)
    output = port(1, 64, 64)
    cases = [
        ([b""], "protocol"),
        ([client.record(GOOD)[:39]], "protocol"),
        ([client.record(GOOD), b"second part"], "protocol"),
        ([client.record(GOOD, version=9)], "protocol"),
        ([client.record(GOOD, kind=9)], "protocol"),
        ([client.record(GOOD, kind=2)], "invalid_state"),
        ([client.record(GOOD, frames=9)], "protocol"),
        ([client.record(GOOD[:-1])], "protocol"),
        ([client.record(GOOD + output)], "protocol"),
        ([client.record(GOOD + bytes(70_000))], "protocol"),
        ([client.record(GOOD, token=b"guess")], "not_found"),
        ([client.record(GOOD, deadline=1)], "deadline_exceeded"),
        ([client.record(port(9, 0, 64, 1) + output)], "not_found"),
        ([client.record(port(1, 2**64 - 64, 128, 1) + output)], "buffer_too_small"),
        ([client.record(port(1, 0, 2**63, 1) + output)], "buffer_too_small"),
        ([client.record(port(1, 4, 60, 1) + output)], "invalid_argument"),
        ([client.record(port(1, 0, 64, 1, 1) + output)], "invalid_argument"),
        ([client.record(port(1, 0, 64, 2**32 - 1) + output)], "invalid_argument"),
        ([client.record(port(1, 0, 64, 17) + output)], "buffer_too_small"),
        ([client.record(port(1, 0, 64, 2) + output)], "budget_exceeded"),
        ([client.record(port(1, 0, 64, *[1] * 11) + output)], "protocol"),
        ([client.record(struct.pack("<II104x", 0, 1) + GOOD, frames=1)], "invalid_argument"),
    ]
    for parts, code in cases:
        assert client.exchange(*parts)["code"] == code, parts
        assert client.exchange(client.record(GOOD)) == ONE_ELEMENT


def test_another_clients_handles_mean_nothing(shared_daemon, client):
    client.attach(MODEL)
    client.ask("Allocate", memory=77, nbytes=64)
    with WireClient(shared_daemon.runtime_dir) as other:
        assert other.ask("CreateExecutor", executor=9, model=2)["code"] == "not_found"
        assert other.ask("Export", model=2)["code"] == "not_found"
        for handle in (1, 2, 3):
            other.ask("Release", handle=handle)
        other.attach(MODEL)
        assert other.exchange(other.record(port(77, 0, 64, 1) + port(1, 64, 64)))["code"] == "not_found"
    assert client.exchange(client.record(port(77, 0, 64, 1) + port(1, 64, 64))) == ONE_ELEMENT


def test_bad_requests_get_typed_errors_and_the_connection_goes_on(client):
    unsealed = linux.memfd_create("unsealed")
    os.write(unsealed, MODEL)
    client.fds += [unsealed, model := sealed(MODEL)]
    whole = [{"name": "", "offset": 0, "nbytes": len(MODEL)}]
    client.ask("Allocate", memory=1, nbytes=64)
    cases = [
        ("Reboot", {}, [], "protocol"),
        ("Allocate", {"memory": 1, "nbytes": 64}, [], "invalid_argument"),
        ("Allocate", {"memory": 2, "nbytes": 0}, [], "invalid_argument"),
        ("Allocate", {"memory": 2, "nbytes": -1}, [], "protocol"),
        ("Allocate", {"memory": 2**63, "nbytes": 1}, [], "protocol"),
        ("Allocate", {"memory": 2, "nbytes": 2**61}, [], "budget_exceeded"),
        ("ImportMemory", {"memory": 2, "nbytes": 8}, [], "protocol"),
        ("ImportMemory", {"memory": 2, "nbytes": 8}, [unsealed], "permission_denied"),
        ("ImportMemory", {"memory": 2, "nbytes": 2**61, "offset": 2**61}, [model], "buffer_too_small"),
        ("Compile", {"model": 2, "parts": whole}, [unsealed], "protocol"),
        ("Compile", {"model": 2, "parts": []}, [model], "protocol"),
        (
            "Compile",
            {"model": 2, "parts": [{"name": "", "offset": -5, "nbytes": 2**62}]},
            [model],
            "protocol",
        ),
        ("Compile", {"model": 2, "parts": whole, "config": {"batch_size": 0}}, [model], "protocol"),
        ("CreateExecutor", {"executor": 2, "model": 1}, [], "not_found"),
    ]
    for kind, keys, fds, code in cases:
        assert client.ask(kind, fds, **keys)["code"] == code, (kind, keys)
    for body in (
        b"",
        b"\xff",
        b"[" * 100_000,
        b'{"type":"Hello","x":' + b"[" * 100_000,
        b'{"type":"Hello","name":"\xff"}',
    ):
        client.send(body)
        assert client.receive()["code"] == "protocol"
    assert client.ask("Allocate", memory=2, nbytes=1) == {"type": "Done"}


@pytest.mark.parametrize(
    ("header", "words"),
    [
        (HEADER.pack(2, 0, 1, 0), "version 2 was received, but this side speaks version 1"),
        (HEADER.pack(1, 0, 1, 2**31), "over the limit of 1048576"),
        (HEADER.pack(1, 3, 1, 0), "announced 3 descriptors"),
    ],
)
def test_a_bad_header_ends_the_connection_with_the_reason(client, header, words):
    client.socket.sendall(header)
    assert words in client.receive()["message"]
    assert client.receive() is None


def test_hello_comes_first(shared_daemon):
    with WireClient(shared_daemon.runtime_dir, hello=False) as client:
        assert client.ask("GetStatus")["code"] == "protocol"


def test_a_client_that_never_reads_holds_up_nobody(shared_daemon, client, runtime):
    client.attach(MODEL)
    client.socket.setblocking(False)
    with contextlib.suppress(BlockingIOError):
        for _ in range(100_000):
            client.send(b'{"type": "Hello"}')
    for _ in range(900):
        client.dealer.send(client.record(GOOD))
    assert fake.run(runtime.compile(fake.model()).create_executor(), 1) == 1


def mutate(generator, data):
    data = bytearray(data)
    for _ in range(generator.randint(1, 3)):
        at = generator.randrange(len(data) + 1)
        data[at : at + generator.choice([0, 1, 1, 1, 4, 99])] = generator.choice(
            [b"", b"\0", b"\xff" * 4, generator.randbytes(1), generator.randbytes(8)]
        )
    return bytes(data)


def test_no_message_takes_the_supervisor_or_the_worker_down(start_daemon):
    daemon = start_daemon('[limits]\nshared_memory = "64MiB"')
    worker = daemon.worker()
    generator = random.Random(1)
    values = [
        0,
        1,
        2,
        3,
        4,
        64,
        -1,
        2**31,
        2**32,
        2**64,
        1.5,
        None,
        True,
        "",
        "fake",
        "\x1b\n\0",
        [],
        [[1]],
        [[2**30]],
        {},
    ]
    keys = {
        "Allocate": ["memory", "nbytes"],
        "ImportMemory": ["memory", "nbytes", "offset"],
        "Compile": ["model", "parts", "config"],
        "Open": ["model", "name"],
        "ImportModel": ["model", "device"],
        "Export": ["model"],
        "CreateExecutor": ["executor", "model", "signature", "burst"],
        "Resize": ["executor", "shapes"],
        "Measure": ["model", "signature", "shapes"],
        "Release": ["handle"],
        "Hello": ["name"],
    }
    with WireClient(daemon.runtime_dir) as client:
        client.attach(MODEL)
        for _ in range(3000):
            record = mutate(generator, client.record(GOOD))
            answer = client.exchange(record)
            assert isinstance(answer, bytes) or answer["code"] != "internal", record
        client.fds += [blob := sealed(bytes(4096)), *os.pipe()]
        files = [blob, client.fds[-1], client.socket.fileno()]
        for _ in range(3000):
            kind = generator.choice(list(keys))
            small = generator.random() < 0.5
            chosen = {
                key: generator.choice(values[:5] if small else values)
                for key in keys[kind]
                if generator.random() < 0.9
            }
            body = json.dumps({"type": kind, **chosen}).encode()
            body = mutate(generator, body) if generator.random() < 0.3 else body
            client.send(body, generator.sample(files, generator.choice([0, 0, 1, 1, 2])))
            assert client.receive().get("code") != "internal", body
            while len(client.fds) > 50:
                os.close(client.fds.pop())
    for _ in range(200):
        with WireClient(daemon.runtime_dir, hello=False) as client:
            client.socket.sendall(mutate(generator, HEADER.pack(1, 0, 1, 16) + b'{"type":"Hello"}'))

    assert fake.run(daemon.connect().compile(fake.model()).create_executor(), 1) == 1
    wait_until(lambda: daemon.used("buffers") == 0)
    assert daemon.worker() == worker
    assert "Traceback" not in daemon.log()
