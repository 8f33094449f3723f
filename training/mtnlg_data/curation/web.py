"""Reads web pages from WARC and WET records, and extracts the main text of HTML."""

from __future__ import annotations

import codecs
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from resiliparse.extract.html2text import extract_plain_text
from resiliparse.parse.encoding import bytes_to_str, detect_encoding, map_encoding_to_html5
from warcio.archiveiterator import ArchiveIterator
from warcio.exceptions import ArchiveLoadFailed
from warcio.statusandheaders import StatusAndHeadersParser

from mtnlg.errors import MtnlgError
from mtnlg.utils.text_files import open_bytes
from mtnlg_data.curation.records import Record

LARGEST_PAGE_BYTES = 1 << 24

_HTML_TYPES = ("text/html", "application/xhtml+xml")
_TEXT_TYPES = (*_HTML_TYPES, "text/plain")
_CONTENT_RECORDS = ("response", "resource", "conversion")
_READABLE_ENCODINGS = ("identity", "gzip", "x-gzip", "deflate")
_HTTP_HEAD = StatusAndHeadersParser(["HTTP/1.0", "HTTP/1.1"], verify=False)
_CHARSET = re.compile(r"charset=[\"']?([\w-]+)")
_SNIFFED_CHARACTERS = 1024
# Extraction takes time with the square of the depth: hours, for a megabyte of unclosed tags.
_DEEPEST_PAGE = 1000
_BLOCK_TAG = re.compile(
    r"<(/?)(?:div|[uod]l|table|blockquote|center|section|article|main|nav|aside|header|footer)[\s/>]", re.IGNORECASE
)


def main_text(html: str) -> str:
    return extract_plain_text(html, main_content=True, alt_texts=False, list_bullets=False, comments=False).strip()


def page_record(origin: str, content: bytes, content_type: str) -> Record:
    if len(content) > LARGEST_PAGE_BYTES:
        return Record(origin, f"the page is over {LARGEST_PAGE_BYTES >> 20} MiB", "other")
    text = _decoded(content, content_type)
    if "\0" in text[:_SNIFFED_CHARACTERS]:
        return Record(origin, "binary data that is labelled as text", "other")
    if not content_type.startswith(_HTML_TYPES):
        return Record(origin, text)
    if _is_too_deep(text):
        return Record(origin, f"the page nests over {_DEEPEST_PAGE:,} blocks", "other")
    return Record(origin, text, "html")


def warc_records(path: Path) -> Iterator[Record]:
    number = 1
    with open_bytes(path) as file:
        archive = ArchiveIterator(file, no_record_parse=True)
        try:
            for record in archive:
                if record.format != "warc" or not (record.rec_headers.get("Content-Length") or "").isdecimal():
                    raise ArchiveLoadFailed("it has no WARC header with a length")
                origin = f"{path}, record {number}"
                page = _page(record, origin) if record.rec_type in _CONTENT_RECORDS else None
                body = record.raw_stream
                archive.read_to_end()
                if body.limit or archive.err_count:
                    raise ArchiveLoadFailed("its content has another length than its header says")
                if page:
                    yield page
                number += 1
        except (ArchiveLoadFailed, EOFError) as error:
            raise MtnlgError(
                f"{path}, record {number}: damaged or cut short ({str(error).strip():.100}). Download the file again."
            ) from error
        file.read(1)  # warcio takes a decompressor's EOFError for the end of the file. This raises it again.


def _page(record: Any, origin: str) -> Record:
    if address := record.rec_headers.get("WARC-Target-URI"):
        origin += f" ({address:.200})"
    content_type = (record.content_type or "").lower()
    if content_type.startswith("application/http") and record.length:
        head = record.http_headers = _HTTP_HEAD.parse(record.raw_stream)
        if head.get_statuscode() != "200":
            return Record(origin, f"HTTP status {head.get_statuscode():.20}", "other")
        if (encoding := (head.get("Content-Encoding") or "identity").lower()) not in _READABLE_ENCODINGS:
            return Record(origin, f"the content is encoded as {encoding:.20}", "other")
        content_type = (head.get("Content-Type") or "").lower()
    # The crawler has looked at the bytes, whereas servers often mislabel them.
    if identified := record.rec_headers.get("WARC-Identified-Payload-Type"):
        content_type = f"{identified.lower()};{content_type.partition(';')[2]}"
    if not content_type.startswith(_TEXT_TYPES):
        return Record(origin, f"not text, but {content_type.partition(';')[0] or 'of no stated type':.60}", "other")
    return page_record(origin, record.content_stream().read(LARGEST_PAGE_BYTES + 1), content_type)


def _is_too_deep(html: str) -> bool:
    """Judged by the tags, since parsing such a page is slow too."""
    depth = 0
    for closes in _BLOCK_TAG.findall(html):
        if (depth := max(0, depth - 1) if closes else depth + 1) > _DEEPEST_PAGE:
            return True
    return False


def _decoded(content: bytes, content_type: str) -> str:
    """A byte-order mark or valid UTF-8 overrides the stated charset, which is often wrong, and skips slow detection."""
    if (marked := json.detect_encoding(content)) in ("utf-16", "utf-32"):  # These two names mean a byte-order mark.
        return content.decode(marked, "replace")
    with suppress(UnicodeDecodeError):
        # Crawlers cut long pages short, even within a character.
        return codecs.getincrementaldecoder("utf-8-sig")().decode(content)
    stated = _CHARSET.search(content_type)
    encoding = stated and map_encoding_to_html5(stated[1], fallback_utf8=False)
    return bytes_to_str(content, encoding or detect_encoding(content, from_html_meta=True) or "utf-8", "replace")
