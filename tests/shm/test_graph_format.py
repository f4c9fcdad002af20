from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tensord_drivers.formats.graph import lower
from tensord_shm.errors import InvalidModelError, UnsupportedModelError
from tensord_shm.graph import is_serialized_graph
from tensord_shm.graph.format import deserialize, serialize
from tests.support.graph_cases.mutation import joined, parts
from tests.support.graphs import run_tflite

FIXTURE = (Path(__file__).parent / "fixtures" / "version_1.graph").read_bytes()
"""min(relu(x @ [[1, 2], [-3, 4]].T), 5), with weights quantized per channel, as a C client might write it."""


def test_a_graph_in_the_first_format_still_runs():
    assert is_serialized_graph(FIXTURE)
    (result,) = run_tflite(lower(memoryview(FIXTURE)), [np.float32([[1, 0], [0, 2], [-1, -1]])])
    assert result.tolist() == [[1, 0], [4, 5], [0, 0]]


def test_serialising_what_was_read_changes_nothing():
    graph, _ = deserialize(memoryview(FIXTURE))
    assert deserialize(memoryview(serialize(graph)))[0] == graph


def test_every_truncation_is_refused():
    for length in range(len(FIXTURE)):
        with pytest.raises(InvalidModelError, match=r"truncated|header is missing"):
            deserialize(memoryview(FIXTURE[:length]))


def test_a_later_format_is_refused_with_the_reason():
    with pytest.raises(InvalidModelError, match="in format 2, but this daemon reads format 1"):
        deserialize(joined(*parts(FIXTURE), version=2))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda d: d["tensors"][1]["data"].update(offset=1), "tensor 1: its data lies outside"),
        (lambda d: d["tensors"].append(d["tensors"][1]), "constants need more than 4 bytes"),
        (lambda d: d["tensors"][1]["quantization"].update(scales=[1, -1]), "tensor 1: .* must be positive"),
        (lambda d: d["tensors"][0].update(layout="NCHW"), "unknown field"),
        (lambda d: d["operations"][0].update(inputs=[0, 9]), r"\(FULL_CONNECTION\): there is no tensor 9"),
        (lambda d: d["operations"][0].update(inputs=[3, 1]), "cycle"),
        (lambda d: d["operations"][1]["attributes"].update(max=[[[1]]]), "description is damaged"),
        (lambda d: d["operations"].clear(), "no operations"),
    ],
)
def test_the_daemon_does_not_rely_on_the_checks_of_the_client(change, reason):
    description, constants = parts(FIXTURE)
    change(description)
    with pytest.raises(InvalidModelError, match=reason):
        deserialize(joined(description, constants))


@settings(max_examples=500)
@given(st.integers(0, len(FIXTURE) - 1), st.sampled_from(b'0123456789-e.,"[]{}\xff') | st.integers(0, 255))
def test_a_changed_byte_gives_a_model_or_a_typed_error(position, value):
    content = bytearray(FIXTURE)
    content[position] = value
    try:
        assert lower(memoryview(content))[4:8] == b"TFL3"
    except (InvalidModelError, UnsupportedModelError) as error:
        assert str(error).isprintable()
