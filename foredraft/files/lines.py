"""Reads a file as numbered lines of text, whatever program saved it."""

from __future__ import annotations

import io
import json
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from foredraft.engine.errors import InputError
from foredraft.files.paths import expanded

Line = tuple[int, str]
"""A line's number, from 1, and its text. Any line ending has become a newline."""

_NOT_TEXT = re.compile("[\0\ud800-\udfff]")  # bytes that don't decode arrive as surrogates


def name_of(path: str | Path) -> str:
    return "standard input" if str(path) == "-" else str(path)


def line_error(path: str | Path, line: int, cause: object) -> InputError:
    return InputError(f"{name_of(path)}, line {line}: {cause}")


def read_lines(path: str | Path) -> Iterator[Line]:
    """The lines of a UTF-8, UTF-16 or UTF-32 file, with or without a BOM. `-` is standard input."""
    number = 0
    with _opened(path) as binary:
        encoding = json.detect_encoding(binary.peek(4)[:4])
        errors = "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass"
        text = io.TextIOWrapper(binary, encoding, errors)
        try:
            for number, line in enumerate(text, 1):
                if found := _NOT_TEXT.search(line):
                    raise line_error(path, number, _why_not_text(found.group(), encoding))
                yield number, line.removeprefix("\ufeff")  # joined files keep each one's BOM
        except UnicodeDecodeError:
            raise line_error(path, number + 1, "the file is cut short or is not text; save it as UTF-8") from None
        finally:
            text.detach()


def read_text(path: str | Path) -> str:
    return "".join(line for _, line in read_lines(path))


@contextmanager
def _opened(path: str | Path) -> Iterator[io.BufferedReader]:
    try:
        stream = sys.stdin.fileno() if str(path) == "-" else expanded(path)
        binary = open(stream, "rb", closefd=str(path) != "-")  # noqa: SIM115
    except OSError as error:
        raise InputError(f"cannot read {name_of(path)}: {error.strerror or error}") from error
    with binary:
        yield binary


def _why_not_text(character: str, encoding: str) -> str:
    if character == "\0" or not encoding.startswith("utf-8"):
        return "this is binary data, not text; give a text, JSON or CSV file, saved as UTF-8"
    return f"byte 0x{ord(character) - 0xDC00:02X} is not UTF-8; save the file as UTF-8"
