"""Reads CSV and TSV as spreadsheets and people write them."""

from __future__ import annotations

import csv
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from foredraft.files.lines import Line, line_error

TITLE_LINES = 20
"""How many lines may stand above a header."""

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"
_NAME = re.compile(r"[^\W\d_][^\W_]*(_[^\W_]+){0,2}")  # a few words: no number and no sentence
_LONGEST_CELL = 2**31 - 1  # the csv module's own limit is less than a long prompt


@dataclass(frozen=True)
class Header:
    line: int
    names: list[str]
    delimiter: str
    padded: bool
    """Whether a space follows each delimiter."""


def key_of(name: str) -> str:
    """`Question ID` and `question_id` are the same column."""
    return "_".join(name.lower().replace("-", " ").split())


def is_table(head: Sequence[Line], fields: Sequence[str]) -> bool:
    """Whether a file of no known suffix starts as a table does. Below a title, a row must bear the header out."""
    header = find_header(head[: TITLE_LINES + 1], fields)
    if header is None or len(header.names) < 2 or header.padded:
        return False
    rows = csv.reader((text for number, text in head if number > header.line), delimiter=header.delimiter)
    return header.line == head[0][0] or len(next(filter(None, rows), [])) == len(header.names)


def find_header(lines: Sequence[Line], fields: Sequence[str]) -> Header | None:
    """The first of the lines that look most like one. A title may spell one of `fields`, and so may a row's cell."""
    csv.field_size_limit(_LONGEST_CELL)
    headers = [_as_header(number, text, fields) for number, text in lines if text.strip(f" \n{_DELIMITERS}")]
    best = max(filter(None, headers), key=lambda header: _likeness(header, fields), default=None)
    if best and sum(map(bool, best.names)) == 1:  # such as the title "Prompts" over the one column "prompt"
        below = next(iter(headers[headers.index(best) + 1 :]), None)
        if below and sum(map(bool, below.names)) == 1 and below.names != best.names:
            return below
    return best


def _as_header(number: int, text: str, fields: Sequence[str]) -> Header | None:
    """A line that names any of `fields`, cut at the delimiter that finds the most of them in the most columns."""
    best, best_rank = None, (0, 0, 0)
    for delimiter in _DELIMITERS:
        names = [key_of(cell) for cell in next(csv.reader([text], delimiter=delimiter, skipinitialspace=True), [])]
        found = len(set(names) & set(fields))
        rank = (found, sum(map(bool, names)), len(names))
        if found and rank > best_rank:
            padded = text.count(f"{delimiter} ") == text.count(delimiter) and len(names) > 1
            # With one column, a comma is part of the text: nothing tells the writer to quote it.
            best, best_rank = Header(number, names, delimiter if names[1:] else _NO_DELIMITER, padded), rank
    return best


def _likeness(header: Header, fields: Sequence[str]) -> tuple[bool, int, bool, bool]:
    """Several columns that aren't prose cut at its commas; then the most `fields`, among nothing but names."""
    names = [name for name in header.names if name]
    only_names = all(map(_NAME.fullmatch, names))
    several = len(names) > 1 and (only_names or not header.padded)
    return several, len(set(names) & set(fields)) if only_names else 0, not header.padded, len(header.names) > 1


def table_rows(path: str, lines: Iterator[Line], fields: Sequence[str]) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each row's first line and its cells by column name."""
    head = list(islice(lines, TITLE_LINES + 1))
    header = find_header(head, fields)
    if header is None:
        wanted = " or ".join(map(repr, fields[:3]))
        raise line_error(path, head[0][0], f"no header names a column {wanted}; found {head[0][1].strip()[:60]!r}")
    names = header.names
    if twice := next((name for name in fields if names.count(name) > 1), None):
        raise line_error(path, header.line, f"two columns are named {twice!r}; keep one")
    body = (text for number, text in chain(head, lines) if number > header.line)
    reader = csv.reader(body, delimiter=header.delimiter, skipinitialspace=header.padded, strict=True)
    while True:
        number = header.line + reader.line_num + 1
        try:
            cells = next(reader, None)
        except csv.Error:
            cause = 'a quoted cell is not closed properly; end it with " and write each " inside it as ""'
            raise line_error(path, number, cause) from None
        if cells is None:
            return
        if any(cell.strip() for cell in cells[len(names) :]):
            cause = (
                f"{len(cells)} cells under {len(names)} columns; put quotes round text that has {header.delimiter!r}"
            )
            raise line_error(path, number, cause)
        repeats_header = len(names) > 1 and [key_of(cell) for cell in cells] == names
        if any(cell.strip() for cell in cells) and not repeats_header:
            cells += [""] * (len(names) - len(cells))
            yield number, {name: cell for name, cell in zip(names, cells, strict=False) if name}
