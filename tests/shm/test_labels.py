import json

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tensord_shm.errors import InvalidArgumentError, NotFoundError
from tensord_shm.labels import MAX_BYTES, Labels, fit_labels, labels_from, parse_labels, read_labels
from tests.support.needs import corpus

NAMES = ("cat", "hot dog", "café")


def fit(text, count, suffix=".txt", **keywords):
    data = text if isinstance(text, bytes) else text.encode()
    return fit_labels(parse_labels(data, f"labels{suffix}"), count, **keywords)


SAME_THREE = {
    ".txt": [
        "cat\nhot dog\ncafé",
        "\ufeffcat\r\nhot dog \r\n\tcafé\r\n\r\n",
        "cat\rhot dog\rcafé\r",
        "cat\r\r\nhot dog\r\r\ncafé\r\r\n",
        "\n\ncat\nhot dog\ncafé",
        "???\ncat\nhot dog\ncafé",
        "__background__\ncat\nhot dog\ncafé",
        "0 background\n1 cat\n2 hot dog\n3 café",
        "# Animals\n\ncat  # Any breed.\n\n# Food\nhot dog\n#tea\ncafé\n",
        "```text\ncat\nhot\xa0dog\ncafé\n```",
        "Classes:\n\ncat\nhot dog\ncafé",
        "0 cat\n1  hot dog\n\n2\tcafé\n",
        "1. cat\n2. hot dog\n3. café\n",
        "2: café\n0:cat\n1: hot dog\n",
        "cat: 0\nhot dog: 1\ncafé: 2\n",
        "My classes\n0: 'cat',\n1: 'hot dog',\n2: 'café'\n",
        "n02123045 cat\nn07697537 hot dog\nn07920052 café\n",
        "cat;hot dog;café;\n",
        "cat, hot dog, café",
        '"0","cat"\n"1","hot dog"\n"2","café"\n',
        "0,cat,\n1,hot dog,\n2,café,\n",
        "{0: 'cat',\n 1: 'hot dog',\n 2: 'café'}",
        str({"task": "detect", "imgsz": [64, 64], "names": dict(enumerate(NAMES))}),
        "nc: 3\nnames:\n- cat\n- hot dog\n- café\n",
    ],
    ".csv": [
        "name\ncat\nhot dog\ncafé\n",
        '"cat"\n"hot dog"\n"café"\n',
        "cat,,\nhot dog,,\ncafé,,\n,,\n",
        "sep=;\nid;name\n1;cat\n2;hot dog\n3;café\n;\n",
        "index,mid,display_name\n0,/m/01,cat\n1,/m/02,hot dog\n2,/m/03,café\n",
        "LabelName,DisplayName\n/m/01,cat\n/m/02,hot dog\n/m/03,café\n",
        "class,description\n0,cat\n1,hot dog\n2,café\n",
        "name,r,g,b\ncat,0,0,0\nhot dog,1,128,0\ncafé,255,0,0\n",
        "café,2\ncat,0\nhot dog,1\n",
        "0\tcat\t255\n1\thot dog\t0\n2\tcafé\t9\n",
    ],
    ".yaml": [
        "path: ../data\nnames:\n  0: cat\n  1: hot dog\n  2: café\n",
        "nc: 3\nnames: ['cat', 'hot dog', 'café']  # As Roboflow writes it.\n",
    ],
    ".JSON": [
        json.dumps(NAMES),
        json.dumps(dict(enumerate(NAMES, 1)), indent="\t"),
        json.dumps({name: number for number, name in enumerate(NAMES)}),
        json.dumps({number: ["n01", name] for number, name in enumerate(NAMES)}),
        json.dumps({"model_type": "detr", "id2label": dict(enumerate(NAMES))}),
        json.dumps({"categories": [{"id": number, "name": name} for number, name in enumerate(NAMES, 1)]}),
    ],
}


@pytest.mark.parametrize(("suffix", "text"), [(key, text) for key in SAME_THREE for text in SAME_THREE[key]])
def test_files_as_people_save_them_name_the_same_classes_of_any_model(suffix, text):
    assert fit(text, 3, suffix) == fit(text, None, suffix) == NAMES
    assert fit(text, 4, suffix, background=True)[1:] == fit(text, None, suffix, background=True)[1:] == NAMES


@pytest.mark.parametrize(
    "text", ["cat\n\ncafé", "0 cat\n2 café", "1 cat\n2\n3 café", "1,cat\n2,\n3,café", "cat,\n,\ncafé,"]
)
def test_a_gap_holds_a_place_unless_the_model_has_no_class_for_it(text):
    assert fit(text, 3) == fit(text, None) == ("cat", "", "café")
    assert fit(text, 2) == ("cat", "café")


@pytest.mark.parametrize(
    "names",
    [
        ("0", "1", "2"),
        ("20 km/h", "30 km/h"),
        ("1 euro", "dollar"),
        ("1 Dollar", "10 Dollar", "5 Dollar", "50 Dollar"),
        ("1 star", "2 stars", "3 stars"),
        ("1 euro", "20 francs", "500 yen"),
        ("tench, Tinca tinca", "goldfish, Carassius auratus"),
        ("tench, Tinca tinca",),
        ("!", '"', "#", "$", "a"),
        ("[UNK]", "[PAD]", "a"),
        ("label", "bottle"),
        ("background", "person"),
    ],
)
def test_as_many_lines_as_classes_are_the_names_however_they_look(names):
    assert fit("\n".join(names), len(names)) == names


def test_yaml_keeps_names_that_look_like_other_values():
    assert fit("names: [no, on, 010, null, 1.50]", 5, ".yml") == ("no", "on", "010", "null", "1.50")


def test_a_file_may_name_a_few_classes_if_it_is_clear_where_it_counts_from():
    assert fit("0 person\n17 dog", 90)[17] == fit("0 person\n17 dog", None)[17] == "dog"
    with pytest.raises(InvalidArgumentError, match="from 0 or from 1"):
        fit("1 person\n18 dog", None)


def test_labels_of_another_model_are_refused():
    with pytest.raises(InvalidArgumentError, match=r"has 2 classes, but there are 3 labels.*remove 'Pets'"):
        fit("Pets\ncat\ndog", 2)
    with pytest.raises(InvalidArgumentError, match="has 4 classes, but there are 3 labels"):
        fit("background\ncat\ndog", 4, background=True)


def test_lists_and_mappings_follow_the_same_rules_and_cross_the_wire():
    for value in (["???", *NAMES], dict(enumerate(NAMES, 1)), {"names": NAMES}):
        sent = msgspec.msgpack.encode(labels_from(value))
        assert fit_labels(msgspec.msgpack.decode(sent, type=Labels), 3) == NAMES


@pytest.mark.parametrize(
    ("name", "count", "second"),
    [
        ("coco_90.txt", 90, "bicycle"),
        ("digits_10.txt", 10, "1"),
        ("imagenet_1000_synset.txt", 1000, "goldfish, Carassius auratus"),
        ("imagenet_1000_synset.txt", 1001, "tench, Tinca tinca"),
        ("imagenet_1001.txt", 1000, "goldfish, Carassius auratus"),
        ("imagenet_1001.txt", 1001, "tench, Tinca tinca"),
    ],
)
def test_published_files(name, count, second):
    names = fit_labels(read_labels(corpus(f"labels/{name}")), count)
    assert (len(names), names[1]) == (count, second)


@pytest.mark.parametrize(
    ("suffix", "data", "words"),
    [
        (".txt", " \n# Nothing.\n", "empty"),
        (".txt", "café".encode("latin-1"), "UTF-8"),
        (".txt", "cat".encode("utf-16-le"), "UTF-8"),
        (".txt", "0 cat\n0 dog", "class 0 is both 'cat' and 'dog'"),
        (".txt", "0,cat\n\ndog\n2,owl", "line 3, 'dog', has no class number"),
        (".txt", "0 cat\n999999999 dog", "beyond the limit"),
        (".pbtxt", 'item {\n  id: 1\n  name: "cat"\n}', "pbtxt"),
        (".csv", "/m/01,cat\n/m/02,dog", "several columns"),
        (".json", '["cat",', "truncated"),
        (".json", '{"train": "images"}', "no list of names"),
        (".json", '["cat", 1.5]', "not a float"),
        (".json", '["cat\\u0000"]', "holds a NUL"),
        (".yaml", '["\\ud800"]', "UTF-8"),
        (".yaml", "names:\n  - cat\n - dog", "malformed at line 3"),
        pytest.param(".yaml", "- " * 2000, "nested too deeply", id="deep yaml"),
        pytest.param(".json", "[" * 100_000, "nested too deeply", id="deep json"),
        pytest.param(".yaml", "- a\n" * 300_000, "more than 1 MiB", id="long yaml"),
        pytest.param(".txt", "a\n" * 1_000_000, "beyond the limit", id="many"),
        pytest.param(".txt", b"a" * (MAX_BYTES + 1), "larger than 16 MiB", id="huge"),
    ],
)
def test_an_unusable_file_is_named_with_its_fault(suffix, data, words):
    with pytest.raises(InvalidArgumentError, match=rf"labels{suffix}.*{words}"):
        fit(data, None, suffix)


def test_no_file(tmp_path):
    with pytest.raises(NotFoundError):
        read_labels(tmp_path / "absent.txt")
    with pytest.raises(InvalidArgumentError, match="directory"):
        read_labels(tmp_path)


PIECES = [*"01\n\n\n ,;:#\"'[]{}-\t", "cat", "name", "id", "names:", "12", "???"]


@settings(max_examples=300)
@given(st.lists(st.sampled_from(PIECES)).map("".join), st.sampled_from(list(SAME_THREE)), st.integers(1, 4))
def test_any_text_gives_a_name_for_each_class_or_a_clear_error(text, suffix, count):
    try:
        assert len(fit(text, count, suffix)) == count
    except InvalidArgumentError as error:
        assert "labels" in str(error)
