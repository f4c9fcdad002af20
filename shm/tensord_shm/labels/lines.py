"""Names in plain text or in a table: one class on each line, with or without its number."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from tensord_shm.labels.readings import MAX_CLASSES, Labels, Names, in_order, numbered

_DELIMITERS = "\t;,|"
_TABLE_SUFFIXES = (".csv", ".tsv")
_NAME_COLUMNS = ("displayname", "name", "classname", "labelname", "label", "class", "category")
"""Headings of the column of names, the surest first."""
_NUMBER_COLUMNS = ("index", "classindex", "idx", "classid", "labelid", "id", "number", "class", "label")

_COMMENT = re.compile(r"(#+|//)\s.*|##.*|```\w*")
_REMARK = re.compile(r"\s#\s.*")
_HEADING = re.compile(r"(class[ _]?)?(name|label)s?|class(es)?|.*\w:", re.IGNORECASE)
_NUMBER = re.compile(r"([0-9]{1,9})(?:\.0+)?")
_NUMBER_FIRST = re.compile(r"([0-9]{1,9})(?:\s*[:=,;]|[.)]\s|\s+-\s|\s|$)\s*(.*)")
_NUMBER_LAST = re.compile(r"(.*)[:=]\s*([0-9]{1,9})")
_WORDNET_ID = re.compile(r"^n[0-9]{8}[\s,;:]+")
_QUOTED = re.compile(r"""(["'])(.+)\1,?""")


class _LabelLine(NamedTuple):
    number: int | None
    name: str


def parse(text: str, suffix: str, source: str) -> Labels:
    lines = _content(text)
    filled = {at: line for at, line in lines.items() if line and not line.startswith("#")}
    texts = list(filled.values())
    table = _read_table(texts, suffix)
    whole = tuple(map(_tidy, texts))
    for entries in (table, list(map(_split_number, texts))):
        if entries and _is_numbered(entries):
            return numbered(_pairs(filled, entries), source, whole)
    if table:
        return _plain([entry.name for entry in table], source)
    if len(texts) == 1 and (cells := max((_rows(texts, each)[0] for each in _DELIMITERS), key=len))[1:]:
        return in_order(source, _without_last_blanks(cells), whole)  # As DeepStream has them.
    return _plain(list(lines.values()), source)


def _content(text: str) -> dict[int, str]:
    """The lines by their number, without comments and the blank lines that set those apart."""
    # str.splitlines would also break at characters that a name may hold.
    lines = [line.strip() for line in re.split(r"\r\n?|\n", text, maxsplit=2 * MAX_CLASSES)]
    if len(lines) > 2 * MAX_CLASSES:
        raise ValueError(f"it is beyond the limit of {MAX_CLASSES:,} classes")
    content: dict[int, str] = {}
    for is_spacing, group in itertools.groupby(enumerate(lines, 1), lambda each: _is_spacing(each[1])):
        run = dict(group)
        if not (is_spacing and any(run.values())):
            content |= {at: _REMARK.sub("", line).rstrip() for at, line in run.items()}
    return content


def _is_spacing(line: str) -> bool:
    return not line or bool(_COMMENT.fullmatch(line))


def _plain(lines: Sequence[str], source: str) -> Labels:
    """Each line is a class. What may be a heading, a comment or only spacing is settled by the model's count."""
    everything = _without_last_blanks([_tidy(line) for line in lines])
    names = tuple(name for name in everything if not name.startswith("#")) or everything
    filled = tuple(filter(None, names))
    first = names.index(filled[0]) if filled else 0
    if len(filled) > 1 and _HEADING.fullmatch(filled[0]):
        filled = filled[1:]
        first = names.index(filled[0], first + 1)
    places = names[first:]
    double_spaced = len(filled) > 2 and not any(places[1::2])
    return in_order(source, filled if double_spaced else places, places, filled, names, everything)


def _read_table(lines: Sequence[str], suffix: str) -> list[_LabelLine] | None:
    """An entry for each line of a table. Names may hold commas, so in a .txt file it takes more than those."""
    for delimiter in _DELIMITERS:
        if 2 * sum(delimiter in line for line in lines) <= len(lines):
            continue
        rows = _rows(lines, delimiter)
        start, name_column, number_column = _read_heading(rows)
        body = rows[start:]
        if number_column is None:
            number_column = _find_number_column(body, 3 if name_column is None else name_column)
        if name_column is None and number_column is None:
            if any(any(row[1:]) for row in body):
                continue
            name_column = 0
        return [_LabelLine(None, "")] * start + [_entry(row, name_column, number_column) for row in body]
    if suffix not in _TABLE_SUFFIXES or len(lines) == 1:
        return None
    if any(any(row[1:]) for row in _rows(lines, ",")) and all("," in line for line in lines):
        raise ValueError("its CSV has several columns; head the one that holds the names with 'name'")
    return None


def _rows(lines: Sequence[str], delimiter: str) -> list[list[str]]:
    try:
        # Line by line, so that a stray quote cannot swallow the classes after it.
        rows = (next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)) for line in lines)
        return [[cell.strip() for cell in row] for row in rows]
    except csv.Error as error:
        raise ValueError(f"it cannot be read as CSV: {error}") from None


def _read_heading(rows: Sequence[list[str]]) -> tuple[int, int | None, int | None]:
    """Where the rows below the heading start, and the columns of names and of numbers that it names."""
    for at, row in enumerate(rows[:5]):
        if any(map(_NUMBER.fullmatch, row)):
            break
        titles = [re.sub(r"[\W_]", "", cell.lower()) for cell in row]
        below = rows[-1] + [""] * len(row)
        names = [titles.index(title) for title in _NAME_COLUMNS if title in titles]
        numbers = [titles.index(title) for title in _NUMBER_COLUMNS if title in titles]
        numbers = [column for column in numbers if _NUMBER.fullmatch(below[column])]
        if names and len(row) > 1:
            # A column headed "class" or "label" holds numbers as often as names.
            name_column = min(names, key=lambda column: bool(_NUMBER.fullmatch(below[column])))
            return at + 1, name_column, next(iter(numbers), None)
    return 0, None, None


def _find_number_column(rows: Sequence[list[str]], among_first: int) -> int | None:
    numbers: dict[int, set[str]] = {}
    for row in rows:
        for column, cell in enumerate(row[:among_first]):
            if number := _NUMBER.fullmatch(cell):
                numbers.setdefault(column, set()).add(number[1])
    for column, found in sorted(numbers.items()):
        if 2 * len(found) >= len(rows) and min(map(int, found)) <= 1:
            return column
    return None


def _entry(row: list[str], name_column: int | None, number_column: int | None) -> _LabelLine:
    cells = dict(enumerate(row))
    number = None if number_column is None else _NUMBER.fullmatch(cells.pop(number_column, ""))
    if name_column is not None:
        name = cells.get(name_column, "")
    else:
        # Further numbers are a colour or a count. Further words are the rest of a name with commas in it.
        rest = list(filter(None, cells.values()))
        name = ", ".join([cell for cell in rest if not _NUMBER.fullmatch(cell)] or rest[:1])
    return _LabelLine(int(number[1]) if number else None, _tidy(name))


def _split_number(line: str) -> _LabelLine:
    if match := _NUMBER_FIRST.fullmatch(line):
        return _LabelLine(int(match[1]), _tidy(match[2]))
    if match := _NUMBER_LAST.fullmatch(line):
        return _LabelLine(int(match[2]), _tidy(match[1].strip()))
    return _LabelLine(None, line)


def _is_numbered(entries: Sequence[_LabelLine]) -> bool:
    """Names can begin with a number too. But classes count from 0 or 1, and differ in more than the number."""
    named = [(number, name) for number, name in entries if number is not None and name]
    if 2 * len(named) <= sum(bool(entry.name) for entry in entries) or min(named)[0] > 1:
        return False
    ((_, repeats),) = Counter(name.removesuffix("s") for _, name in named).most_common(1)
    return repeats == 1 or repeats < len(named)


def _pairs(lines: dict[int, str], entries: Sequence[_LabelLine]) -> list[tuple[int, str]]:
    """What stands above the first number is a heading."""
    pairs: list[tuple[int, str]] = []
    for (at, line), (number, name) in zip(lines.items(), entries, strict=True):
        if number is not None:
            pairs.append((number, name))
        elif pairs and line.strip(_DELIMITERS + '" '):
            raise ValueError(
                f"line {at}, {line[:60]!r}, has no class number, though most lines have one; "
                "remove it, or begin every line with its class number"
            )
    return pairs


def _tidy(name: str) -> str:
    name = _WORDNET_ID.sub("", name)
    quoted = _QUOTED.fullmatch(name)
    return quoted[2].replace(2 * quoted[1], quoted[1]) if quoted else name


def _without_last_blanks(names: Sequence[str]) -> Names:
    return tuple(itertools.dropwhile(lambda name: not name, reversed(names)))[::-1]
