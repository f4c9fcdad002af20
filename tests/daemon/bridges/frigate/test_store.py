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


def add(store, name, data=b"model"):
    return store.add(name, memoryview(data))[0]


def test_a_store_of_version_1_is_read(tmp_path):
    (tmp_path / "index.json").write_text(INDEX_VERSION_1)
    (tmp_path / "models/a.tflite").mkdir(parents=True)
    (tmp_path / "models/a.tflite/a.tflite").write_bytes(b"model")
    store = Store(tmp_path)
    assert (store.guess(SSD), store.guess(YOLO), store.latest()) == ("a.tflite", "b.onnx", "b.onnx")
    assert store.path_of("a.tflite").read_bytes() == b"model"
    assert store.add("a.tflite", memoryview(b"model")) == ("a.tflite", False)


@pytest.mark.parametrize("index", ["", "{", '{"version": 2}', '{"version": 1, "models": {"../up": []}}'])
def test_a_damaged_index_loses_no_model(tmp_path, index):
    key = add(Store(tmp_path), "a.tflite")
    (tmp_path / "index.json").write_text(index)
    store = Store(tmp_path)
    assert store.guess(SSD) == key
    assert store.path_of(key).read_bytes() == b"model"


def test_a_key_stands_for_one_name_and_one_content(tmp_path):
    store = Store(tmp_path)
    large = bytes(1 << 20)
    files = [("a", large + b"1"), ("a", large + b"2"), ("a", large), (".b", large)]
    keys = [add(store, *file) for file in files]
    assert [(store.path_of(key).name, store.path_of(key).read_bytes()) for key in keys] == files
    assert [add(store, *file) for file in files] == keys


def test_a_frame_is_never_taken_to_be_for_a_model_that_another_has_uploaded_since_the_start(tmp_path):
    store = Store(tmp_path)
    store.note_frame(add(store, "a"), SSD)
    assert store.guess(SSD) is None


def test_the_model_uploaded_longest_ago_makes_room(tmp_path):
    store = Store(tmp_path)
    keys = [add(store, str(index)) for index in range(MAX_MODELS)]
    add(store, "0")
    add(store, "new")
    assert [key in store for key in keys[:3]] == [True, False, True]
    assert len(list((tmp_path / "models").iterdir())) == MAX_MODELS


def test_a_model_that_is_sent_ever_new_kinds_of_frame_is_a_candidate_for_all(tmp_path):
    store = Store(tmp_path)
    key = add(store, "a")
    for side in range(8, 100):
        store.note_frame(key, FrameKind((1, side, side, 3), "uint8"))
    del store
    assert Store(tmp_path).guess(YOLO) == key
    assert (tmp_path / "index.json").stat().st_size < 500


def test_a_file_is_never_replaced_by_a_socket(tmp_path):
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(ConfigError, match="not a socket"), binding_to(tmp_path / "notes"):
        pass
    assert (tmp_path / "notes").read_text() == "mine"
