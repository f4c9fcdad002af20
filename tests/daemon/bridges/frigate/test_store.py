import pytest

from tensord import ConfigError
from tensord_daemon.bridges.frigate.store import MAX_MODELS, Store
from tensord_daemon.bridges.frigate.wire import FrameKind
from tensord_daemon.bridges.sockets import binding_to

SSD = FrameKind((1, 300, 300, 3), "uint8", "ssd")
YOLO = FrameKind((1, 3, 320, 320), "float32", "yologeneric")

INDEX_VERSION_1 = """{"version": 1, "models": {
    "a.tflite": [{"shape": [1, 300, 300, 3], "dtype": "uint8", "model_type": "ssd"}],
    "b.onnx": [{"shape": [1, 3, 320, 320], "dtype": "float32", "model_type": "yologeneric"}]
}}"""


def add(store, name):
    with store.receiving(name, memoryview(b"model")):
        pass
    store.note_load(name)


def test_an_index_of_version_1_is_read(tmp_path):
    (tmp_path / "index.json").write_text(INDEX_VERSION_1)
    store = Store(tmp_path)
    assert (store.names_for(SSD), store.names_for(YOLO), store.latest()) == (
        ["a.tflite"],
        ["b.onnx"],
        "b.onnx",
    )


@pytest.mark.parametrize("index", ["", "{", '{"version": 2}', '{"version": 1, "models": {"../up": []}}'])
def test_a_damaged_index_loses_no_model(tmp_path, index):
    add(Store(tmp_path), "a.tflite")
    (tmp_path / "index.json").write_text(index)
    store = Store(tmp_path)
    assert store.names_for(SSD) == ["a.tflite"]
    assert store.find("a.tflite").read_bytes() == b"model"


def test_the_model_loaded_longest_ago_makes_room(tmp_path):
    store = Store(tmp_path)
    for index in range(MAX_MODELS):
        add(store, str(index))
    store.note_load("0")
    add(store, "new")
    assert [name for name in ("0", "1", "2", "new") if store.find(name)] == ["0", "2", "new"]
    assert len(list((tmp_path / "models").iterdir())) == MAX_MODELS


def test_a_model_that_is_sent_ever_new_kinds_of_frame_is_a_candidate_for_all(tmp_path):
    store = Store(tmp_path)
    add(store, "a")
    for side in range(8, 100):
        store.note_frame("a", FrameKind((1, side, side, 3), "uint8"))
    assert store.names_for(YOLO) == ["a"]
    assert (tmp_path / "index.json").stat().st_size < 500


def test_a_file_is_never_replaced_by_a_socket(tmp_path):
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(ConfigError, match="not a socket"), binding_to(tmp_path / "notes"):
        pass
    assert (tmp_path / "notes").read_text() == "mine"
