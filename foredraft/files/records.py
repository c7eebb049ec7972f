"""The one reader of users' files: text, JSON Lines, a JSON array, CSV, TSV and FASTA."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

from foredraft.engine.errors import InputError
from foredraft.files.lines import Line, line_error, name_of, read_lines
from foredraft.files.tables import TITLE_LINES, is_table, key_of, table_rows

Rows = Iterator[tuple[int, dict[str, Any]]]
Parser = Callable[[str, Iterator[Line], Sequence[str]], Rows]

_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"|\s*\[\s*"(\\.|[^"\\])*"\s*(,|\]\s*\Z)')
_FASTA_START = re.compile(r"\s*>(.*\n\s*[A-Z*-]+|\S.*\n\s*[A-Za-z*-]+)\s*$", re.MULTILINE)
_SPACE = re.compile(r"\s*")


@dataclass(frozen=True, slots=True)
class Record:
    """A row of a file."""

    line: int
    """Where it starts."""
    values: dict[str, Any]
    """All its columns or keys, named in lower case. Empty cells are empty text."""
    path: str = ""

    def error(self, cause: object) -> InputError:
        """An error that names this row's file and line."""
        return line_error(self.path, self.line, cause)


def read_records(path: str | Path, fields: Sequence[str]) -> Iterator[Record]:
    """A file's rows, read lazily. Blank rows are skipped, and a file with no row is an error.

    A table's header must name at least one of `fields`. The first of them takes what has no name:
    a plain line, a JSON string, or a FASTA sequence (whose name goes to `id`).
    """
    path, fields = str(path), [key_of(field) for field in fields]
    lines = read_lines(path)
    head = _head(lines)
    empty = True
    if any(text.strip() for _, text in head):
        for line, values in _parser(path, head, fields)(path, chain(head, lines), fields):
            empty = False
            yield Record(line, values, path)
    if empty:
        raise InputError(f"{name_of(path)} has no rows; give at least one")


def _head(lines: Iterator[Line]) -> list[Line]:
    """The first lines, from the first that isn't blank."""
    first = next((line for line in lines if line[1].strip()), None)
    return [first, *islice(lines, TITLE_LINES + 1)] if first else []


def _parser(path: str, head: list[Line], fields: Sequence[str]) -> Parser:
    """A known suffix decides; any other file is told by its first lines."""
    suffix, start = Path(path).suffix.lower(), "".join(text for _, text in head)
    if suffix in (".csv", ".tsv"):
        return table_rows
    if suffix in (".fa", ".faa", ".fasta", ".fna"):
        return _fasta_rows
    if suffix in (".json", ".jsonl", ".ndjson") or _JSON_START.match(start):
        first = head[0][1].strip()
        spread = first.startswith("[") or first == "{" or (suffix == ".json" and not first.endswith(("}", '"')))
        return _json_document_rows if spread else _json_line_rows
    if _FASTA_START.match(start):
        return _fasta_rows
    return table_rows if is_table(head, fields) else _text_rows


def _text_rows(path: str, lines: Iterator[Line], fields: Sequence[str]) -> Rows:
    return ((number, {fields[0]: text.rstrip("\n")}) for number, text in lines if text.strip())


def _json_line_rows(path: str, lines: Iterator[Line], fields: Sequence[str]) -> Rows:
    for number, line in lines:
        if text := line.strip():
            value, end = _decode(path, number, text, 0)
            if end < len(text):
                raise line_error(path, number, f"{text[end:][:20]!r} follows the JSON value; put one object a line")
            yield number, _named(path, number, value, fields)


def _json_document_rows(path: str, lines: Iterator[Line], fields: Sequence[str]) -> Rows:
    """The items of an array, or objects that each spread over several lines."""
    number, text = next(lines)
    text = (text + "".join(line for _, line in lines)).strip()
    array = text.startswith("[")
    at, counted = _skip_space(text, int(array)), 0
    while at < len(text) and not (array and text[at : at + 1] == "]"):
        number, counted = number + text.count("\n", counted, at), at
        value, at = _decode(path, number, text, at)
        yield number, _named(path, number, value, fields)
        at = _skip_space(text, at)
        if array and not text.startswith(",", at):
            break
        at = _skip_space(text, at + array)
    if array and text[at:] != "]":
        cause = f"unexpected {text[at : at + 20]!r} in the JSON array" if text[at:] else "the JSON array is cut short"
        raise line_error(path, number + text.count("\n", counted, at), cause)


def _skip_space(text: str, at: int) -> int:
    return match.end() if (match := _SPACE.match(text, at)) else at


def _decode(path: str, number: int, text: str, at: int) -> tuple[Any, int]:
    """The JSON value that starts at `at`, which is on line `number`, and where it ends."""
    try:
        return json.JSONDecoder().raw_decode(text, at)
    except json.JSONDecodeError as error:
        cause = f"not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}"
        raise line_error(path, number + text.count("\n", at, error.pos), cause) from None
    except (RecursionError, ValueError):
        raise line_error(path, number, "the JSON is nested too deeply or holds a number that is too long") from None


def _named(path: str, number: int, value: Any, fields: Sequence[str]) -> dict[str, Any]:
    if isinstance(value, str):
        return {fields[0]: value}
    if not isinstance(value, dict):
        raise line_error(
            path, number, f'expected an object such as {{"{fields[0]}": ...}}, not {json.dumps(value):.40}'
        )
    values: dict[str, Any] = {}
    for key, item in value.items():
        if key_of(key) in values and key_of(key) in fields:
            raise line_error(path, number, f"{key_of(key)!r} is given twice; keep one")
        values[key_of(key)] = item
    return values


def _fasta_rows(path: str, lines: Iterator[Line], fields: Sequence[str]) -> Rows:
    start, name, parts = 0, "", list[str]()
    for number, line in chain(lines, [(0, ">")]):  # the last ">" ends the last sequence
        text = line.strip()
        if text.startswith(">"):
            if start and not parts:
                raise line_error(path, start, f"no sequence follows >{name}")
            if start:
                yield start, {"id": name, fields[0]: "".join(parts)}
            start, name, parts = number, next(iter(text[1:].split()), ""), []
        elif text and not text.startswith((";", "#")):
            if not start:
                raise line_error(path, number, "a FASTA sequence needs a >name line above it")
            parts += text.split()
