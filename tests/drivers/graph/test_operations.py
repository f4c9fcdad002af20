"""Each operation against numpy, across its attributes, on LiteRT's reference kernels and on its fast ones."""

import numpy as np
import pytest

from tensord_drivers.formats.graph.recipes import RECIPES
from tensord_shm.graph.operations import DTYPES, OPERATIONS
from tests.support.graph_cases import GENERATORS, trial
from tests.support.graph_cases.detection import detection_trial
from tests.support.graph_cases.draw import Draw
from tests.support.graphs import Sketch, lowered, run_tflite

VARIANTS = [
    ("float32", False, 12),
    ("float32", True, 8),
    ("float16", False, 2),
    ("int8", False, 6),
    ("int8", True, 2),
    ("uint8", False, 4),
    ("int16", False, 3),
]
"""How reals are stored, whether inputs have dynamic sizes, and how many cases to draw."""


@pytest.mark.parametrize("op", sorted(GENERATORS))
def test_an_operation_matches_numpy(op):
    for reals, dynamic, count in VARIANTS:
        for seed in range(count):
            case = trial(op, seed, reals, dynamic=dynamic)
            content = lowered(case.graph)
            case.check(run_tflite(content, case.feeds, reference=True))
            case.check(run_tflite(content, case.feeds, reference=False))


def test_every_operation_with_a_recipe_has_an_oracle():
    assert RECIPES.keys() - GENERATORS.keys() == {"DETECTION_POST_PROCESS"}
    assert OPERATIONS.keys() - RECIPES.keys() == {"ASSERT", "LSTM"}
    assert len(OPERATIONS) == 108


def test_the_cases_use_every_attribute():
    unused = {
        (op, tag)
        for op, generate in GENERATORS.items()
        for tag in OPERATIONS[op].attributes.keys()
        - {t for n in range(12) for t in generate(Draw(n)).attributes}
    }
    # These only restate what the tensors say, or have one value. test_quantization.py has the first three.
    assert unused == {
        *(("QUANT_DTYPE_CAST", tag) for tag in ("src_t", "dst_t", "axis")),
        ("LRN", "norm_region"),
    }


@pytest.mark.parametrize("seed", range(8))
def test_detection_post_process_matches_numpy(seed):
    case = detection_trial(seed)
    case.check(run_tflite(lowered(case.graph), case.feeds, reference=False))


@pytest.mark.parametrize("source", [dtype for dtype in DTYPES if dtype != "uint64"])
def test_cast_converts_between_all_dtypes_that_run(source):
    sketch, targets = Sketch(), [dtype for dtype in DTYPES if dtype != "uint64"]
    x, values = sketch.input([3], source), np.array([0, 1.75, 100]).astype(source)
    graph = sketch.finish(*(sketch.op("CAST", [x], [3], dtype) for dtype in targets))
    for result, dtype in zip(run_tflite(lowered(graph), [values], reference=False), targets, strict=True):
        np.testing.assert_array_equal(result, values.astype(dtype), strict=True)
