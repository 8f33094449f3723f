"""Reads documents from text and JSON Lines files, plain or gzipped."""

from __future__ import annotations

import codecs
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TextIO

from mtnlg.errors import MtnlgError, suggestion

BLOCK_CHARACTERS = 1 << 16

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_LONGEST_SNIFFED_LINE = 1 << 22
_SURROGATE = re.compile("[\ud800-\udfff]")
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")
_OTHER_FORMATS = {
    b"\x28\xb5\x2f\xfd": "Zstandard",
    b"\xfd7zXZ": "xz",
    b"BZh91AY": "bzip2",
    b"PK\x03\x04": "zip",
    b"PAR1\x15": "Parquet",
    b"%PDF-": "PDF",
}


class _BadRecord(Exception):
    """Why one line of a JSON Lines file cannot be used."""


class DocumentReader:
    """Yields each document as blocks of text, and counts what it leaves out.

    A text file is one document, read as its blocks are taken: take them all before asking for the next document.
    """

    def __init__(self, paths: Iterable[str | Path], text_key: str = "text", skip_bad: bool = False) -> None:
        self.paths = [Path(path) for path in paths]
        for path in self.paths:
            require_file(path)
        self.text_key = text_key
        self.skip_bad = skip_bad
        self.empty_documents = 0
        self.bad_lines = 0
        self.first_bad_line: str | None = None

    def __iter__(self) -> Iterator[Iterable[str]]:
        self.empty_documents = self.bad_lines = 0
        self.first_bad_line = None
        found = False
        for path in self.paths:
            for document in self._records(path) if is_json_lines(path, self.text_key) else self._whole_file(path):
                found = True
                yield document
        if not found:
            where = self.paths[0] if len(self.paths) == 1 else f"any of the {len(self.paths)} files"
            advice = f"The first bad line: {self.first_bad_line}" if self.bad_lines else "Give a file that holds some."
            raise MtnlgError(f"There is no text in {where}. {advice}")

    def _whole_file(self, path: Path) -> Iterator[Iterable[str]]:
        if any(block.strip() for block in text_blocks(path)):
            yield text_blocks(path)
        else:
            self.empty_documents += 1

    def _records(self, path: Path) -> Iterator[Iterable[str]]:
        with _open_text(path) as file:
            for number, line in enumerate(file, 1):
                line = line.lstrip("\ufeff").strip()  # Joining files leaves byte-order marks in the middle.
                if not line:
                    continue
                try:
                    text = _record_text(line, self.text_key)
                except _BadRecord as cause:
                    problem = f"{path}, line {number}: {cause}"
                    if not self.skip_bad:
                        raise MtnlgError(f"{problem} `mtnlg-data tokenize --skip-bad` leaves such lines out.") from None
                    self.bad_lines += 1
                    self.first_bad_line = self.first_bad_line or problem
                    continue
                if text.strip():
                    yield [text[start : start + BLOCK_CHARACTERS] for start in range(0, len(text), BLOCK_CHARACTERS)]
                else:
                    self.empty_documents += 1


def require_file(path: Path) -> None:
    if path.is_dir():
        raise MtnlgError(f"{path} is a folder. Name the files in it.")
    if not path.exists():
        raise MtnlgError(f"{path} does not exist. Check the path.")
    if not path.is_file():
        raise MtnlgError(f"{path} is a pipe or a device, which cannot be read twice. Save its text to a file.")


def is_json_lines(path: Path, text_key: str) -> bool:
    """By its name; or else by its first line, so that a misnamed file is not trained on, braces and all."""
    if path.name.lower().removesuffix(".gz").endswith(_JSON_SUFFIXES):
        return True
    with _open_text(path) as file:
        lines = iter(lambda: file.readline(_LONGEST_SNIFFED_LINE), "")
        first = next((line for line in lines if line.strip()), "")
    try:
        record = json.loads(first, strict=False)
    except (ValueError, RecursionError):
        return False
    return isinstance(record, dict) and text_key in record


def text_blocks(path: Path) -> Iterator[str]:
    """A file's text, with every kind of line ending as LF."""
    line = 1
    with _open_text(path) as file:
        while block := file.read(BLOCK_CHARACTERS):
            if bad := _NOT_TEXT.search(block):
                line += block.count("\n", 0, bad.start())
                raise MtnlgError(f"{path}, line {line}: {_why_not_text(bad[0])}")
            line += block.count("\n")
            yield block


def _why_not_text(character: str) -> str:
    if character == "\0":
        return "a NUL byte, as in binary or UTF-16 data. Convert the file to UTF-8, or remove the NULs."
    return "the bytes are not UTF-8 text. Convert the file to UTF-8, for example with iconv."


def _record_text(line: str, text_key: str) -> str:
    if bad := _NOT_TEXT.search(line):
        raise _BadRecord(_why_not_text(bad[0]))
    try:
        record = json.loads(line, strict=False)
    except json.JSONDecodeError as error:
        if line in ("{", "[") or (line.startswith("[") and not line.endswith("]")):
            raise _BadRecord(
                "this JSON spans several lines. Put one object on each line (`jq -c .`, or `jq -c '.[]'` for an array)."
            ) from None
        reason = error.msg.removesuffix(" at")
        advice = "Is the line cut short?" if line.startswith("{") and not line.endswith("}") else "Correct the line."
        raise _BadRecord(f"not valid JSON ({reason} at column {error.colno}). {advice}") from None
    except (ValueError, RecursionError):
        raise _BadRecord("the JSON is nested too deeply, or holds a number that is too long.") from None
    if not isinstance(record, dict):
        raise _BadRecord("expected one JSON object on each line (`jq -c '.[]'` converts an array).")
    if text_key not in record:
        choices = f" {suggestion(text_key, record)} Set the key with --text-key." if record else ""
        raise _BadRecord(f"the object has no key '{text_key}'.{choices}")
    text = record[text_key]
    if not isinstance(text, str):
        raise _BadRecord(f"'{text_key}' should be a string, but is {json.dumps(text)[:40]}.")
    if half := _SURROGATE.search(text):
        raise _BadRecord(f"the text has half of a surrogate pair, {half[0]!a}. Remove it.")
    return text


@contextmanager
def _open_text(path: Path) -> Iterator[TextIO]:
    """Bytes that are not UTF-8 come through as surrogates, so that the caller can name their line."""
    try:
        with ExitStack() as stack:
            file: io.BufferedReader | gzip.GzipFile = stack.enter_context(path.open("rb"))
            if file.peek(2).startswith(b"\x1f\x8b"):
                file = stack.enter_context(gzip.GzipFile(fileobj=file))
            start = file.peek(8)
            for magic, name in _OTHER_FORMATS.items():
                if start.startswith(magic):
                    raise MtnlgError(f"{path} is a {name} file. Convert it to text or JSON Lines, plain or gzipped.")
            if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
                encoding, errors = "utf-32", "strict"
            elif start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
                encoding, errors = "utf-16", "surrogatepass"
            else:
                encoding, errors = "utf-8-sig", "surrogateescape"
            yield stack.enter_context(io.TextIOWrapper(file, encoding, errors))
    except (EOFError, zlib.error, gzip.BadGzipFile, UnicodeDecodeError) as error:
        raise MtnlgError(f"{path} is damaged or cut short ({error}). Copy or download it again.") from error
