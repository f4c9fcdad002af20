"""A cost at another batch size follows from the trial's report."""

from functools import partial

import pytest

from tensord_daemon.batch_cost import BatchCost
from tensord_shm.specs import Cost, PortSpec, Signature
from tests.support.drivers import compile_model, open_driver
from tests.support.subjects import DEPTH, SUBJECTS


def signature(rows):
    image = PortSpec(name="image", dtype="uint8", shape=(-1, -1), default_shape=(rows, 8))
    scale = PortSpec(name="scale", dtype="float32", shape=(), default_shape=())
    return Signature(inputs=(scale, image), outputs=())


def measured(rows, flops, memory=lambda n: 1000 + 8 * n, *, counts_weights=True):
    def cost_at(shapes):
        return Cost(flops=flops(shapes[1][0]), working_bytes=memory(shapes[1][0]))

    return BatchCost.measure(
        signature(rows), cost_at([(), (rows, 8)]), cost_at, counts_weights=counts_weights
    )


@pytest.mark.parametrize("rows", [1, 2, 32])
def test_it_answers_for_the_batch_alone_and_only_if_rows_are_equal_work(rows):
    batch = measured(rows, lambda n: 500 * n)
    assert batch.at(signature(rows), [(), (7, 8)]) == Cost(flops=3500, working_bytes=1056)
    assert batch.at(signature(rows), [(), (7, 9)]) is None
    assert batch.at(signature(rows), [(), (0, 8)]) is None
    for flops in (lambda n: 10**9 * n + 8 * n * n, lambda n: 500, lambda n: 0):
        assert measured(rows, flops) is None


def test_it_does_not_answer_if_a_passing_peak_hides_how_the_memory_grows():
    def flops(rows):
        return 500 * rows

    assert measured(1, flops, lambda n: max(1000 + 8 * n, 400 * n), counts_weights=False) is None
    batch = measured(1, flops, lambda n: 400 * n, counts_weights=False)
    assert batch.at(signature(1), [(), (64, 8)]).working_bytes == 400 * 64


@pytest.mark.parametrize("subject", [each for each in SUBJECTS if each.device in ("mnn", "torch")], ids=str)
def test_it_gives_the_runtimes_own_figures(subject):
    program = compile_model(open_driver(subject.device), subject.model)
    [ports], cost_at = program.signatures, partial(program.cost, 0)
    default = cost_at([ports.inputs[0].default_shape])
    batch = BatchCost.measure(ports, default, cost_at, counts_weights=not program.weight_bytes)
    actual, expected = batch.at(ports, [(64, DEPTH)]), cost_at([(64, DEPTH)])
    assert actual.flops == pytest.approx(expected.flops, rel=1e-3)
    assert actual.working_bytes == pytest.approx(expected.working_bytes, rel=0.2)
