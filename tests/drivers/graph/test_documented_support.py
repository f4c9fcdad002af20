"""Keeps the table of operations in docs/reference/graphs.md true."""

import re

import pytest

from tensord_drivers.formats.graph import supported_operations
from tensord_shm.errors import UnsupportedModelError
from tensord_shm.graph.operations import OPERATIONS, REQUIRED
from tests.support.drivers import compile_model, open_driver, run_once, source_of
from tests.support.engine.case import floats_allowed
from tests.support.graph_cases import GENERATORS, trial
from tests.support.graph_cases.detection import detection_trial
from tests.support.graphs import lowered
from tests.support.needs import ROOT

REALS = {"native": "int8", "litert": "float32", "openvino": "float32"}
"""The table's columns of devices, and the tensors that each is about."""
CASES = {"no": 2, "yes": 3, "some": 12}
"""How many cases put each claim to the test."""


def documented():
    """From each operation to its row. A row may list several."""
    text = (ROOT / "docs/reference/graphs.md").read_text()
    header, _, *rows = (
        [cell.strip(" `") for cell in line.split("|")[1:-1]]
        for line in re.search(r"^\| Operation \|.*?\n\n", text, re.DOTALL | re.MULTILINE)[0]
        .strip()
        .splitlines()
    )
    return {op: dict(zip(header, row, strict=True)) for row in rows for op in re.findall(r"\w+", row[0])}


def runs(driver, case):
    """Whether the driver says that it runs the graph. Its word is then put to the test."""
    answers = supported_operations(
        memoryview(case.graph._serialize()),
        lambda content: [supported for _, supported in driver.operations(source_of(content))],
    )
    if all(answers):
        case.check(run_once(compile_model(driver, lowered(case.graph)), *case.feeds))
    else:
        with pytest.raises(UnsupportedModelError):
            compile_model(driver, lowered(case.graph))
    return all(answers)


def observed(driver, op, reals, count):
    if op == "DETECTION_POST_PROCESS":
        cases = [detection_trial(seed) for seed in range(count)]
    else:
        cases = [trial(op, seed, reals, typical=True) for seed in range(count) if op in GENERATORS]
    answers = [runs(driver, case) for case in cases]
    return "no" if not any(answers) else "yes" if all(answers) else "some"


@pytest.mark.timeout(300)
@pytest.mark.parametrize("device", ["native", "litert", pytest.param("openvino", marks=pytest.mark.system)])
def test_the_table_says_what_a_device_runs(device):
    driver = open_driver(device)
    claimed = {op: row[device] for op, row in documented().items()}
    with floats_allowed():
        assert claimed == {op: observed(driver, op, REALS[device], CASES[claimed[op]]) for op in OPERATIONS}


def test_the_table_lists_every_attribute_and_gives_defaults_to_the_optional_ones():
    for op, row in documented().items():
        listed = dict(re.findall(r"(\w+)(=?)[^`]*(?:`, `|$)", row["Attributes"]))
        assert listed == {
            tag: "" if a.default is REQUIRED else "=" for tag, a in OPERATIONS[op].attributes.items()
        }, op
