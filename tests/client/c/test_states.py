"""An executor has the same states and transitions in both clients."""

from typing import get_args

from tensord._runs.state import TRANSITIONS, Event, State
from tests.support import c_library


def test_c_has_the_table_that_python_has(tmp_path_factory, tmp_path):
    states, events = get_args(State), get_args(Event)
    claims = [f"STATE_COUNT == {len(states) + 1}", f"EVENT_COUNT == {len(events)}"]
    claims += [
        f"TRANSITIONS[{state}][on_{event}] == {TRANSITIONS[state].get(event, 'no_state')}".upper()
        for state in states
        for event in events
    ]
    checks = "".join(f"  assert({claim});\n" for claim in claims)
    (tmp_path / "table.c").write_text(
        f'#include <assert.h>\n#include "runs/state.h"\nint main(void) {{\n{checks}}}'
    )
    build = c_library.build(tmp_path_factory)
    c_library.call(
        build.compile(tmp_path / "table", tmp_path / "table.c", flags=[f"-I{c_library.SOURCE / 'src'}"])
    )
