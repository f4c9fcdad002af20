"""A driver that leaves part of its output unwritten still shows nobody what another caller sent."""

import numpy as np
import pytest

from tests.support import fake


@pytest.mark.parametrize("careless", ["in place", "in its own array"])
def test_what_a_driver_leaves_unwritten_is_zero(shared_daemon, runtime, careless):
    source = fake.model(commands=False, careless=careless)
    first, second = (each.compile(source).create_executor() for each in (runtime, shared_daemon.connect()))
    for executor, data in ((first, [1, 2, 3, 4]), (second, [5, 0, 0, 0]), (first, [0, 0, 6, 0])):
        executor.set_input(0, np.int32(data))
        executor.run()
        assert executor.get_output().tolist() == data


def test_a_driver_that_returns_rows_of_its_weights_keeps_them_and_is_taken_to_have_state(runtime):
    source = fake.model(shape=(-1,), commands=False, careless="from a table")
    with pytest.warns(RuntimeWarning, match="only a model without state"):
        model = runtime.compile(source, batch_size=2)
    assert [model(np.int32([row] * 4))[0].tolist() for row in (1, 2, 1)] == [[1] * 4, [2] * 4, [1] * 4]
