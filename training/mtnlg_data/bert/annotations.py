"""What annotation tools export, as records with a text and its spans."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mtnlg.utils.files import parse_json
from mtnlg.utils.text_files import read_text
from mtnlg_data.records.reader import Record
from mtnlg_data.tables import Row, read_lines

_SPAN_KEYS = (
    ("start", "start_offset", "begin"),
    ("end", "end_offset"),
    ("label", "labels", "type", "entity_group", "entity", "tag"),
)
_SPACE = re.compile(r"\s|\\n")  # Label Studio escapes the line ends in a span's text.


def spacy_pairs(path: Path) -> list[Record] | None:
    """If the file has spaCy's [text, {"entities": spans}], in an array or on each line."""
    if not (opening := re.match(r'\s*\[\s*(\[\s*)?"', read_text(path, 1000))):
        return None
    if opening[1]:
        numbered, unit = list(enumerate(parse_json(read_text(path), path), 1)), "record"
    else:
        numbered, unit = [(number, parse_json(line, path, number)) for number, line in read_lines(path)], "line"
    return [Record(path, number, _pair(pair), unit) for number, pair in numbered]


def _pair(pair: Any) -> Row:
    is_pair = isinstance(pair, list) and len(pair) == 2 and isinstance(pair[1], dict)
    return pair[1] | {"text": pair[0]} if is_pair else {}


def is_label_studio(row: Row) -> bool:
    return isinstance(row.get("data"), dict) and isinstance(row.get("annotations"), list)


def label_studio_fields(task: Row) -> Row:
    """With the spans of its ground truth, or else of its last annotation. Empty if it was skipped or never seen."""
    done = [dict(each) for each in task["annotations"] if not dict(each).get("was_cancelled")]
    if not done:
        return {}
    results = [dict(x) for x in next((each for each in done if each.get("ground_truth")), done[-1])["result"]]
    return {**task["data"], "spans": [result["value"] for result in results if result.get("type") == "labels"]}


def span_parts(whole: str, span: Any) -> tuple[int, int, Any]:
    """Its start, end and label. A span that quotes its own text must agree with it."""
    parts, quoted = span, span.get("text") if isinstance(span, dict) else None
    if isinstance(span, dict):
        parts = [next((span[key] for key in keys if key in span), None) for keys in _SPAN_KEYS]
    if len(parts) != 3 or {type(parts[0]), type(parts[1])} != {int} or parts[2] is None:
        raise ValueError("each span needs a start, an end and a label")
    start, end, label = parts
    label = label[0] if isinstance(label, list) and len(label) == 1 else label
    if not isinstance(quoted, str) or not quoted:
        return start, end, label
    for first, stop in _readings(whole, start, end):
        if _SPACE.sub("", whole[first:stop]).lower() == _SPACE.sub("", quoted).lower():
            return first, stop, label
    raise ValueError(f"the span from {start} to {end} quotes {quoted!r:.40}, and the text has {whole[start:end]!r:.40}")


def _readings(whole: str, start: int, end: int) -> Iterator[tuple[int, int]]:
    """Offsets may count code points, or UTF-16 units as JavaScript does."""
    yield start, end
    units = whole.encode("utf-16-le")
    first, stop = (len(units[: 2 * at].decode("utf-16-le", "ignore")) for at in (start, end))
    yield first, stop
