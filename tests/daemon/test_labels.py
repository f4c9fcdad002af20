import pytest

from tensord_daemon.labels import MAX_BYTES, read_labels
from tensord_shm.errors import InvalidArgumentError, NotFoundError
from tests.support.needs import corpus


def read(tmp_path, data):
    path = tmp_path / "labels.txt"
    path.write_bytes(data if isinstance(data, bytes) else data.encode())
    return read_labels(path)


@pytest.mark.parametrize(
    "text",
    [
        "cat\nhot dog\ncafé",
        "\ufeffcat\r\nhot dog \r\n\r\n\tcafé\r\n\r\n",
        "cat\rhot dog\rcafé\r",
        "0 cat\n1  hot dog\n2\tcafé\n",
        "2: café\n0:cat\n1: hot dog\n",
        "0,cat\n1,hot dog\n2,café\n",
        "n02123045 cat\nn07697537 hot dog\nn07920052 café\n",
    ],
)
def test_files_as_people_save_them(tmp_path, text):
    assert read(tmp_path, text) == ("cat", "hot dog", "café")


@pytest.mark.parametrize("text", ["1 person\n3 car\n", "1 person\n2\n3 car\n", "1,person\n2,\n3,car\n"])
def test_numbers_may_skip_classes(tmp_path, text):
    assert read(tmp_path, text) == ("", "person", "", "car")


@pytest.mark.parametrize("names", [("0", "1", "2"), ("20 km/h", "30 km/h"), ("1 euro", "dollar")])
def test_names_may_begin_with_a_number(tmp_path, names):
    assert read(tmp_path, "\n".join(names)) == names


@pytest.mark.parametrize(
    ("name", "count", "second"),
    [
        ("coco_90.txt", 90, "bicycle"),
        ("digits_10.txt", 10, "1"),
        ("imagenet_1000_synset.txt", 1000, "goldfish, Carassius auratus"),
        ("imagenet_1001.txt", 1001, "tench, Tinca tinca"),
    ],
)
def test_published_files(name, count, second):
    labels = read_labels(corpus(f"labels/{name}"))
    assert (len(labels), labels[1]) == (count, second)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b" \n", "empty"),
        ("café".encode("latin-1"), "UTF-8"),
        ("cat".encode("utf-16-le"), "UTF-8"),
        (b"0 cat\n0 dog", "class 0 is both 'cat' and 'dog'"),
        (b"\nid,name\n0,cat\n1,dog", "line 2, 'id,name', has no class number"),
        (b"0 cat\n999999999 dog", "beyond the limit"),
        pytest.param(b"a" * (MAX_BYTES + 1), "larger than 16 MiB", id="huge"),
    ],
)
def test_an_unusable_file_is_named_with_its_fault(tmp_path, data, words):
    with pytest.raises(InvalidArgumentError, match=rf"labels\.txt.*{words}"):
        read(tmp_path, data)


def test_no_file(tmp_path):
    with pytest.raises(NotFoundError):
        read_labels(tmp_path / "absent.txt")
    with pytest.raises(InvalidArgumentError, match="directory"):
        read_labels(tmp_path)
