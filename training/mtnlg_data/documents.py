"""Reads documents from text and JSON Lines files, plain, gzip or zstd."""

from __future__ import annotations

import codecs
import gzip
import importlib
import io
import json
import re
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import islice
from pathlib import Path
from types import ModuleType
from typing import Any, TextIO, TypeVar

from mtnlg.errors import MtnlgError, suggestion

BLOCK_CHARACTERS = 1 << 16

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_LONGEST_SNIFFED_LINE = 1 << 22
_SNIFFED_LINES = 20
_Item = TypeVar("_Item")
_SURROGATE = re.compile("[\ud800-\udfff]")
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")
_ZSTD_START = re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18")  # A frame, or a skippable one.
PARQUET_START, WARC_START = b"PAR1\x15", b"WARC/1."
_OTHER_FORMATS = {
    b"\xfd7zXZ": "xz",
    b"BZh91AY": "bzip2",
    b"PK\x03\x04": "zip",
    b"%PDF-": "PDF",
}


class BadRecord(Exception):
    """Why one line of a JSON Lines file cannot be used."""


class Reader:
    """Reads files, and counts what it leaves out."""

    def __init__(self, paths: Iterable[str | Path], skip_bad: bool) -> None:
        self.paths = [Path(path) for path in paths]
        for path in self.paths:
            require_file(path)
        self.skip_bad = skip_bad
        self.empty_documents = 0
        self.bad_lines = 0
        self.first_bad_line: str | None = None

    def _from_all_files(self, read: Callable[[Path], Iterable[_Item]]) -> Iterator[_Item]:
        self.empty_documents = self.bad_lines = 0
        self.first_bad_line = None
        found = False
        for path in self.paths:
            for item in read(path):
                found = True
                yield item
        if not found:
            where = self.paths[0] if len(self.paths) == 1 else f"any of the {len(self.paths)} files"
            advice = f"The first bad line: {self.first_bad_line}" if self.bad_lines else "Give a file that holds some."
            raise MtnlgError(f"There is no text in {where}. {advice}")

    def _records(self, path: Path, convert: Callable[[dict[str, Any]], _Item]) -> Iterator[_Item]:
        for number, line in numbered_lines(path):
            try:
                item = convert(parse_record(line))
            except BadRecord as cause:
                problem = f"{path}, line {number}: {cause}"
                if not self.skip_bad:
                    raise MtnlgError(f"{problem} `mtnlg-data tokenize --skip-bad` leaves such lines out.") from None
                self.bad_lines += 1
                self.first_bad_line = self.first_bad_line or problem
            else:
                yield item


class DocumentReader(Reader):
    """Yields each document as blocks of text.

    A text file is one document, read as its blocks are taken: take them all before asking for the next document.
    """

    def __init__(self, paths: Iterable[str | Path], text_key: str = "text", skip_bad: bool = False) -> None:
        super().__init__(paths, skip_bad)
        self.text_key = text_key

    def __iter__(self) -> Iterator[Iterable[str]]:
        return self._from_all_files(self._documents)

    def _documents(self, path: Path) -> Iterator[Iterable[str]]:
        if is_json_lines(path, self.text_key):
            for text in self._records(path, self._text):
                if text.strip():
                    yield in_blocks(text)
                else:
                    self.empty_documents += 1
        elif any(block.strip() for block in text_blocks(path)):
            yield text_blocks(path)
        else:
            self.empty_documents += 1

    def _text(self, record: dict[str, Any]) -> str:
        advice = "Set the key with --text-key or text_key; for fine-tuning, set prompt_key and reply_key."
        return text_under(self.text_key, record, advice)


def in_blocks(text: str) -> list[str]:
    return [text[start : start + BLOCK_CHARACTERS] for start in range(0, len(text), BLOCK_CHARACTERS)]


def numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Those that are not blank, trimmed."""
    with open_text(path) as file:
        for number, line in enumerate(file, 1):
            if line := _trimmed(line):
                yield number, line


def require_file(path: Path) -> None:
    if path.is_dir():
        raise MtnlgError(f"{path} is a folder. Name the files in it.")
    if not path.exists():
        raise MtnlgError(f"{path} does not exist. Check the path.")
    if not path.is_file():
        raise MtnlgError(f"{path} is a pipe or a device, which cannot be read twice. Save its text to a file.")


def is_json_lines(path: Path, text_key: str) -> bool:
    """By its name; or else by its first line, so that a misnamed file is not trained on, braces and all."""
    return _is_named_json(path) or text_key in first_record(path)


def first_record(path: Path) -> dict[str, Any]:
    """Empty if the file does not begin as JSON Lines. One that is named so may begin with a few bad lines."""
    with open_text(path) as file:
        lines = filter(None, map(_trimmed, iter(lambda: file.readline(_LONGEST_SNIFFED_LINE), "")))
        for line in islice(lines, _SNIFFED_LINES if _is_named_json(path) else 1):
            with suppress(ValueError, RecursionError):
                if isinstance(record := json.loads(line, strict=False), dict):
                    return record
    return {}


def text_under(key: str, record: dict[str, Any], advice: str) -> str:
    """`advice` says how to name another key."""
    if key not in record:
        choices = f" {suggestion(key, record)} {advice}" if record else ""
        raise BadRecord(f"the object has no key '{key}'.{choices}")
    return checked_text(record[key], f"'{key}'")


def checked_text(value: Any, name: str) -> str:
    if not isinstance(value, str):
        raise BadRecord(f"{name} should be a string, but is {json.dumps(value, default=repr)[:40]}.")
    if not _encodable(value) and (half := _SURROGATE.search(value)):
        raise BadRecord(f"the text has half of a surrogate pair, {half[0]!a}. Remove it.")
    return value


def text_blocks(path: Path) -> Iterator[str]:
    """A file's text, with every kind of line ending as LF."""
    line = 1
    with open_text(path) as file:
        while block := file.read(BLOCK_CHARACTERS):
            if bad := find_not_text(block):
                line += block.count("\n", 0, bad.start())
                raise MtnlgError(f"{path}, line {line}: {why_not_text(bad[0])}")
            line += block.count("\n")
            yield block


def find_not_text(text: str) -> re.Match[str] | None:
    """The first NUL, or byte that was not UTF-8."""
    return _NOT_TEXT.search(text) if "\0" in text or not _encodable(text) else None


def _encodable(text: str) -> bool:
    """Many times quicker than a search for surrogates."""
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False


def why_not_text(character: str) -> str:
    if character == "\0":
        return "a NUL byte, as in binary or UTF-16 data. Convert the file to UTF-8, or remove the NULs."
    return "the bytes are not UTF-8 text. Convert the file to UTF-8, for example with iconv."


def plain_name(path: Path) -> str:
    """In lower case, with no suffix of compression."""
    return re.sub(r"\.(gz|zstd?)$", "", path.name.lower())


def _is_named_json(path: Path) -> bool:
    return plain_name(path).endswith(_JSON_SUFFIXES)


def _trimmed(line: str) -> str:
    return line.lstrip("\ufeff").strip()  # Joining files leaves byte-order marks in the middle.


def parse_record(line: str) -> dict[str, Any]:
    if bad := find_not_text(line):
        raise BadRecord(why_not_text(bad[0]))
    try:
        record = json.loads(line, strict=False)
    except json.JSONDecodeError as error:
        if line in ("{", "[") or (line.startswith("[") and not line.endswith("]")):
            raise BadRecord(
                "this JSON spans several lines. Put one object on each line (`jq -c .`, or `jq -c '.[]'` for an array)."
            ) from None
        reason = error.msg.removesuffix(" at")
        advice = "Is the line cut short?" if line.startswith("{") and not line.endswith("}") else "Correct the line."
        raise BadRecord(f"not valid JSON ({reason} at column {error.colno}). {advice}") from None
    except (ValueError, RecursionError):
        raise BadRecord("the JSON is nested too deeply, or holds a number that is too long.") from None
    if not isinstance(record, dict):
        raise BadRecord("expected one JSON object on each line (`jq -c '.[]'` converts an array).")
    return record


@contextmanager
def open_bytes(path: Path) -> Iterator[io.BufferedReader]:
    """A file's content, whether or not it is compressed."""
    damage: tuple[type[Exception], ...] = (EOFError, zlib.error, gzip.BadGzipFile, UnicodeDecodeError)
    try:
        with ExitStack() as stack:
            file: Any = stack.enter_context(path.open("rb"))
            if file.peek(2).startswith(b"\x1f\x8b"):
                file = stack.enter_context(gzip.GzipFile(fileobj=file))
            elif _ZSTD_START.match(file.peek(4)):
                zstd = _zstd(path)
                damage += (zstd.ZstdError,)
                file = stack.enter_context(zstd.ZstdFile(file))
            yield file
    except damage as error:
        raise MtnlgError(f"{path} is damaged or cut short ({error}). Copy or download it again.") from error


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Bytes that are not UTF-8 come through as surrogates, so that the caller can name their line."""
    with open_bytes(path) as file:
        start = file.peek(8)
        if start.startswith((PARQUET_START, WARC_START)):
            raise MtnlgError(f"{path} is a Parquet, WARC or WET file. Read it with `mtnlg-data curate`.")
        for magic, name in _OTHER_FORMATS.items():
            if start.startswith(magic):
                raise MtnlgError(f"{path} is a {name} file. Convert it to text or JSON Lines: plain, gzip or zstd.")
        if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
            encoding, errors = "utf-32", "strict"
        elif start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            encoding, errors = "utf-16", "surrogatepass"
        else:
            encoding, errors = "utf-8-sig", "surrogateescape"
        with io.TextIOWrapper(file, encoding, errors) as text:
            yield text


def _zstd(path: Path) -> ModuleType:
    try:
        return importlib.import_module("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")
    except ImportError:
        raise MtnlgError(
            f"{path} is a Zstandard file. Install the extra that reads it: pip install '.[data]'"
        ) from None
