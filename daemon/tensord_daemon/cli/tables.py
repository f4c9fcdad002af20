"""Tables for the terminal. Names come from users, so no cell is ever read as markup or as an escape code."""

from collections.abc import Iterable, Iterator, Sequence

from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, Group, RenderableType
from rich.table import Table
from rich.text import Text

from tensord_shm.text import printable

_GAP = 2


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    """A title that begins with ">" marks a column of numbers."""
    made = Table(box=None, pad_edge=False, header_style="bold")
    for title in header:
        numeric = title.startswith(">")
        made.add_column(
            title.lstrip(">"), justify="right" if numeric else "left", no_wrap=numeric, overflow="fold"
        )
    for row in rows:
        made.add_row(*(line(cell) for cell in row))
    return made


class WideTable:
    """A table whose further columns, where the terminal is too narrow for them, go below under the same names."""

    def __init__(self, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
        self._header = header
        self._rows = list(rows)

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Table]:
        room = options.max_width - min(self._width(0), options.max_width // 2)
        bands, free = [[0]], room
        for column in range(1, len(self._header)):
            needed = _GAP + self._width(column)
            if needed > free and len(bands[-1]) > 1:
                bands.append([0])
                free = room
            bands[-1].append(column)
            free -= needed
        for band in bands:
            made = table([self._header[at] for at in band], ([row[at] for at in band] for row in self._rows))
            for other in made.columns[1:]:  # Only a long name is folded.
                other.no_wrap = True
            yield made

    def _width(self, column: int) -> int:
        title = self._header[column].lstrip(">").split("\n")
        return max(map(cell_len, [*title, *(printable(str(row[column])) for row in self._rows)]))


def line(value: object) -> Text:
    return Text(printable(str(value)))


def show(*parts: RenderableType) -> None:
    console = Console()
    if not console.is_terminal:
        console.width = 400  # A pipe wants whole lines.
    console.print(Group(*parts))
