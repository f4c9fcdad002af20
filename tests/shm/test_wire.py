import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensord_shm.errors import PermissionDeniedError, ProtocolError
from tensord_shm.model_files import ModelFiles
from tensord_shm.protocol import control, framing, runs

U32, U64 = st.integers(0, 2**32 - 1), st.integers(0, 2**64 - 1)


@given(st.lists(st.text(max_size=50), max_size=5), st.integers(1, 40))
def test_messages_come_out_whole_however_the_stream_is_cut(names, step):
    sent = [control.Hello(name=name) for name in names]
    stream = b"".join(framing.encode(number, message) for number, message in enumerate(sent))
    reader, received = framing.EnvelopeReader(1000), []
    for start in range(0, len(stream), step):
        reader.feed(stream[start : start + step])
        while envelope := reader.pop():
            received.append((envelope.id, envelope.open(control.REQUESTS)))
    assert received == list(enumerate(sent))


@given(st.lists(st.builds(runs.PortEntry, U32, U64, U64, st.lists(U32, max_size=10).map(tuple)), max_size=4))
def test_port_entries_round_trip(entries):
    assert runs.decode_ports(runs.encode_ports(entries)) == entries


@given(st.lists(st.sampled_from([bytes(4), b"\1\0\0\0", b"\xff" * 4, b"\0"]), max_size=20).map(b"".join))
def test_any_bytes_are_port_entries_or_a_protocol_error(data):
    with contextlib.suppress(ProtocolError):
        assert runs.encode_ports(runs.decode_ports(data)) == data


@pytest.fixture
def cached_model(tmp_path):
    """As a download cache lays it out: links into a folder of blobs."""
    for folder in ("blobs", "snapshot/weights"):
        (tmp_path / folder).mkdir(parents=True)
    for name in ("model", "linked"):
        (tmp_path / "blobs" / name).write_text(name)
        (tmp_path / "snapshot" / name).symlink_to(f"../blobs/{name}")
    (tmp_path / "snapshot/weights/empty").touch()
    (tmp_path / "secret").write_text("secret")
    (tmp_path / "snapshot/escape").symlink_to("../secret")
    return tmp_path / "snapshot/model"


def test_a_model_travels_with_the_files_beside_it(cached_model):
    files = ModelFiles.from_path(cached_model, ["linked", "weights/empty"])
    files.check()
    view = files.file.view()
    assert [bytes(view[part.offset :][: part.nbytes]) for part in files.parts] == [b"model", b"linked", b""]


@pytest.mark.parametrize("name", ["../secret", "escape", "weights/../../secret", "{root}/secret", "a\0b"])
def test_a_model_cannot_name_a_file_outside_its_folder(cached_model, tmp_path, name):
    with pytest.raises(PermissionDeniedError, match="outside the model's folder"):
        ModelFiles.from_path(cached_model, [name.format(root=tmp_path)])
