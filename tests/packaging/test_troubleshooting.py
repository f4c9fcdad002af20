"""Each heading of docs/troubleshooting.md quotes a message that the code really has."""

import ast
import functools
import re

import pytest

from tests.support.needs import ROOT

HEADINGS = re.findall(r"^### (.*)", (ROOT / "docs/troubleshooting.md").read_text(), re.MULTILINE)


@functools.cache
def messages():
    """Every string in the source, with "…" for what an f-string fills in."""
    found = []
    for folder in ("client/tensord", "daemon", "drivers", "shm"):
        for path in (ROOT / folder).rglob("*.py"):
            for node in ast.walk(ast.parse(path.read_bytes())):
                if isinstance(node, ast.JoinedStr):
                    found.append(
                        "".join(part.value if isinstance(part, ast.Constant) else "…" for part in node.values)
                    )
                elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                    found.append(node.value)
    return re.sub("…+", "…", "\0".join(found))


@pytest.mark.parametrize("heading", HEADINGS)
def test_the_quote_is_true(heading):
    quote = re.fullmatch("`([^`]{15,})`", heading)
    assert quote, "a heading is one quote, long enough to search for"
    assert messages().count(quote[1])
