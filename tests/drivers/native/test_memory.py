import itertools
from unittest import mock

from hypothesis import given
from hypothesis import strategies as st

from tensord_drivers.runtimes.native.steps import memory
from tensord_drivers.runtimes.native.steps.memory import Lifetime, place

lifetimes = st.builds(
    lambda nbytes, first, span: Lifetime(nbytes, first, first + span),
    st.integers(1, 1000),
    st.integers(0, 12),
    st.integers(0, 5),
)


@given(st.lists(lifetimes, max_size=30), st.sampled_from([0, 5, 30]))
def test_buffers_that_are_alive_together_share_no_byte(buffers, fitted):
    with mock.patch.object(memory, "MAX_FITTED", fitted):
        offsets, size = place(buffers)
    assert all(at % 64 == 0 and at + each.nbytes <= size for at, each in zip(offsets, buffers, strict=True))
    cells = [
        cell
        for at, each in zip(offsets, buffers, strict=True)
        for cell in itertools.product(range(each.first, each.last + 1), range(at, at + each.nbytes, 64))
    ]
    assert len(cells) == len(set(cells))


def test_a_chain_needs_only_its_largest_neighbours():
    sizes = [640, 6400, 1280, 3200, 64]
    assert place([Lifetime(size, step, step + 1) for step, size in enumerate(sizes)])[1] == 6400 + 1280


def test_a_very_long_chain_needs_little_more():
    assert place([Lifetime(1000, step, step + 1) for step in range(50_000)])[1] == 4 * 1024
