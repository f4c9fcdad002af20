"""Runs the benchmarks one after another, and writes what they print into docs/performance.md.

With arguments, such as `empty_run`, only those. Leave the machine alone meanwhile.
"""

import os
import re
import subprocess
import sys
import tempfile

from tests.benchmarks.chart import draw
from tests.support import needs

PAGE = needs.ROOT / "docs/performance.md"
SECTION = re.compile(r"<!-- bench_(\w+) -->\n(.*?)<!-- end -->", re.DOTALL)


def run(name):
    with tempfile.TemporaryDirectory() as scratch:
        environment = os.environ | {
            "XDG_CACHE_HOME": scratch,
            "XDG_STATE_HOME": scratch,
            "ORT_DISABLE_TELEMETRY": "1",
        }
        command = [sys.executable, "-m", f"tests.benchmarks.bench_{name}"]
        return subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout


def main(names):
    sections = dict(SECTION.findall(PAGE.read_text()))
    if unknown := set(names) - sections.keys():
        sys.exit(f"there is no benchmark {unknown.pop()!r}; choose from {', '.join(sections)}")
    for name in names or list(sections):
        print(f"{name}\n", flush=True)
        sections[name] = f"\n{run(name).strip()}\n\n"
        print(sections[name], flush=True)
        PAGE.write_text(
            SECTION.sub(
                lambda old: f"<!-- bench_{old[1]} -->\n{sections[old[1]]}<!-- end -->", PAGE.read_text()
            )
        )
    draw(sections, PAGE.with_suffix(".svg"))


main(sys.argv[1:])
