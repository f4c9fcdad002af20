"""What the drivers parse themselves gives a typed error, or an answer, whatever has happened to the file."""

from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tensord_drivers import InvalidModelError, UnsupportedModelError
from tests.support.drivers import compile_model, open_driver, source_of
from tests.support.subjects import SUBJECTS, WEIGHTS

CHANGES = st.lists(st.tuples(st.integers(0, 2**16), st.integers(0, 255)), min_size=1, max_size=3)


def damaged(model, changes):
    """Spares the weights, where no change matters."""
    start = model.find(WEIGHTS.tobytes())
    places = [*range(start), *range(start + WEIGHTS.nbytes, len(model))] if start > 0 else range(len(model))
    data = bytearray(model)
    for place, value in changes:
        data[places[place % len(places)]] = value
    return bytes(data)


@pytest.mark.parametrize("subject", [s for s in SUBJECTS if s.format in ("mnn", "onnx")], ids=str)
@settings(max_examples=60)
@given(changes=CHANGES)
def test_looking_at_a_damaged_file(subject, changes):
    driver = open_driver(subject.device)
    source = source_of(damaged(subject.model, changes))
    if driver.recognizes(source):
        with suppress(InvalidModelError, UnsupportedModelError):
            assert all(isinstance(name, str) for name in driver.companions(source))


@settings(max_examples=150)
@given(changes=CHANGES)
def test_a_damaged_onnx_file_compiles_exactly_when_its_operations_are_supported(changes):
    [subject] = [s for s in SUBJECTS if s.device == "onnxruntime"]
    driver, model = open_driver("onnxruntime"), damaged(subject.model, changes)
    with suppress(InvalidModelError):
        supported = all(answer for _, answer in driver.operations(source_of(model)))
        try:
            compile_model(driver, model)
        except UnsupportedModelError:
            assert not supported
        else:
            assert supported
