import io
import zipfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tensord_drivers.formats.tflite.metadata import MAX_LABEL_BYTES, read_metadata
from tensord_drivers.formats.tflite.reader import read_metadata_buffer
from tensord_shm.specs import Metadata
from tests.support.needs import corpus

CLASSIFIER = "tflite/mobilenet_v1_0.25_224_uint8_metadata.tflite"


def metadata_of(name):
    return read_metadata(memoryview(corpus(name).read_bytes()))


def with_labels(content, compression=zipfile.ZIP_DEFLATED, name="labels.txt"):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w", compression) as writer:
        writer.writestr(name, content)
    return read_metadata(memoryview(corpus(CLASSIFIER).read_bytes() + archive.getvalue()))


def test_a_classifier_has_labels_and_normalisation():
    metadata = metadata_of(CLASSIFIER)
    assert (len(metadata.labels), metadata.labels[89]) == (1001, "macaw")
    assert (metadata.mean, metadata.scale, metadata.channel_order) == ((127.5,), (1 / 127.5,), "rgb")


def test_a_detector_has_the_labels_of_its_classes_output():
    labels = metadata_of("tflite/ssd_mobilenet_v1_coco_uint8_postprocess.tflite").labels
    assert (len(labels), labels[0], labels[16]) == (90, "person", "cat")


def test_a_model_may_have_none():
    assert metadata_of("tflite/hello_world_sine_int8.tflite") == Metadata()


@pytest.mark.parametrize("text", ["cat\n\ncafé", "\ufeffcat \r\n\r\ncafé\r\n\r\n", "cat\r\rcafé\r"])
def test_labels_keep_their_line_numbers_however_the_file_was_saved(text):
    assert with_labels(text.encode()).labels == ("cat", "", "café")


@pytest.mark.parametrize(
    "arguments",
    [
        {"content": b"a" * (MAX_LABEL_BYTES + 1)},
        {"content": b"a\n" * 1_000_000},
        {"content": b"a", "compression": zipfile.ZIP_BZIP2},
        {"content": b"a", "name": "other.txt"},
    ],
    ids=["long", "many", "bzip2", "missing"],
)
def test_unusable_labels_are_left_out_and_the_rest_is_kept(arguments, caplog):
    metadata = with_labels(**arguments)
    assert (metadata.labels, metadata.mean) == ((), (127.5,))
    assert "ignoring a model's labels" in caplog.text


@settings(max_examples=150)
@given(st.lists(st.tuples(st.integers(-200, 1000), st.integers(0, 255)), min_size=1, max_size=8))
def test_damage_to_the_metadata_or_the_archive_raises_nothing(edits):
    content = bytearray(corpus(CLASSIFIER).read_bytes())
    start = content.index(read_metadata_buffer(memoryview(content), "TFLITE_METADATA"))
    for position, value in edits:
        content[position if position < 0 else start + position] = value
    assert isinstance(read_metadata(memoryview(content)), Metadata)
