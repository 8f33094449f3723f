"""Reads texts for token classification: words with their tags, as records or CoNLL's columns, or character spans."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from itertools import accumulate, chain, groupby, pairwise
from pathlib import Path
from typing import Any, NamedTuple

from mtnlg.errors import MtnlgError, suggestion
from mtnlg.text.entities import OUTSIDE, Entity, add_tag, split_tag
from mtnlg.utils.text_files import find_surrogate, read_text
from mtnlg_data.bert.labelled import Columns, class_names
from mtnlg_data.records.reader import Record, file_format, read_records
from mtnlg_data.tables import Row, convert_records, nested, text

_TEXT_COLUMNS = ("tokens", "words", "text", "sentence")
_TAG_COLUMNS = ("ner_tags", "tags", "labels", "ner", "entities", "spans", "label", "upos", "pos_tags")
_SPAN_KEYS = (
    ("start", "start_offset", "begin"),
    ("end", "end_offset"),
    ("label", "type", "entity_group", "entity", "tag"),
)
# The hub's CoNLL-2003 numbers its tags, and JSON Lines cannot name them. Its columns tell it from other data.
_CONLL_2003_COLUMNS = {"tokens", "pos_tags", "chunk_tags", "ner_tags"}
_CONLL_2003_TAGS = ("O", "B-PER", "I-PER", "B-ORG", "I-ORG", "B-LOC", "I-LOC", "B-MISC", "I-MISC")
_CONLL_U_COLUMNS = 10
_HEADER = re.compile(r"(word|token)s?\s.*(tag|label|ner)s?\s*", re.IGNORECASE)

Span = tuple[int, int, str]  # Characters [start, end), and an entity's kind or a word's tag.


class Tagged(NamedTuple):
    """A text with each of its words' tags, or else with its entities."""

    text: str
    spans: list[Span]
    by_word: bool


def read_tagged(path: Path, columns: Columns, names: Sequence[str] = ()) -> list[Tagged]:
    """`names` are those of tags that are numbers, where the file does not name them."""
    wanted = [*_TEXT_COLUMNS, *_TAG_COLUMNS, *filter(None, columns)]
    form = file_format(path, wanted)
    if form in ("text", "table") and not _has_lists(path, wanted):
        found = list(_conll(path, columns, names))
    else:
        found = _records(path, list(read_records(path, wanted)), columns, names)
    if not found:
        raise MtnlgError(f"{path} has no examples. Give words with their tags, or texts with their spans.")
    return found


def has_prefixes(examples: Sequence[Tagged]) -> bool:
    """Whether the data marks entities. Otherwise each word has a tag of its own, such as its part of speech."""
    tags = {tag for example in examples for _, _, tag in example.spans}
    return any(not example.by_word for example in examples) or any(split_tag(tag)[1] != tag for tag in tags)


def entities_of(example: Tagged) -> list[Span]:
    """From any scheme: IOB1, IOB2, BIOES or BILOU."""
    if not example.by_word:
        return example.spans
    found: list[Entity] = []
    for start, end, tag in example.spans:
        add_tag(found, tag, start, end)
    return [(entity.start, entity.end, entity.kind) for entity in found if entity.kind != OUTSIDE]


def _has_lists(path: Path, wanted: list[str]) -> bool:
    """Whether it is a table with an example in each row, as pandas and `datasets` write one."""
    header, _, rest = read_text(path).lstrip().partition("\n")
    named = {name.strip('" \r').lower() for name in re.split("[,;\t]", header)} & {name.lower() for name in wanted}
    return len(named) > 1 and "[" in rest.partition("\n")[0]


def _conll(path: Path, columns: Columns, names: Sequence[str]) -> Iterator[Tagged]:
    """A word on each line, first, and its tag last. A blank line ends a sentence."""
    numbered = enumerate(read_text(path).split("\n"), 1)
    for is_blank, block in groupby(numbered, lambda item: not item[1].strip() or item[1].startswith("-DOCSTART-")):
        lines = [] if is_blank else list(block)
        while lines and _is_comment(lines[0][1], lines[-1][1]):
            del lines[0]
        rows = [(number, _cells(line)) for number, line in lines]
        if lines and lines[0][0] == 1 and _HEADER.fullmatch(lines[0][1]):
            del rows[0]
        is_universal = all(len(cells) == _CONLL_U_COLUMNS and cells[0][:1].isdigit() for _, cells in rows)
        if is_universal:  # Its other lines are contractions and words that are left unsaid.
            rows = [(number, cells) for number, cells in rows if cells[0].isdigit()]
        word_at = _column(path, columns.text_key, "text_key", 1 if is_universal else 0)
        tag_at = _column(path, columns.label_key, "label_key", 3 if is_universal else -1)
        words, tags = [], []
        for number, cells in rows:
            try:
                if len(cells) <= max(word_at, tag_at, 1) or len(cells) != len(rows[0][1]):
                    raise ValueError(
                        "expected a word and its tag, in the same columns as on the sentence's other lines"
                    )
                words.append(cells[word_at])
                tags.append(_tag(cells[tag_at], names))
            except ValueError as error:
                raise MtnlgError(f"{path}, line {number}: {error}. Correct it, or give JSON Lines.") from None
        if words:
            yield _from_words(words, tags)


def _is_comment(line: str, last_line: str) -> bool:
    """A line whose word is "#" has the columns of its sentence's last line."""
    is_alike = len(_cells(line)) == len(_cells(last_line)) and ("\t" in line) == ("\t" in last_line)
    return line.startswith("# ") and not (is_alike and "=" not in line)


def _cells(line: str) -> list[str]:
    return [cell.strip() for cell in line.rstrip().split("\t")] if "\t" in line else re.split(" +", line.strip(" \r"))


def _column(path: Path, given: str | None, key: str, usual: int) -> int:
    if given is not None and not (given.isdecimal() and int(given)):
        raise MtnlgError(f"{path} has CoNLL's columns, which have no names. Give {key} as a number from 1, as in '2'.")
    return usual if given is None else int(given) - 1


def _records(path: Path, records: list[Record], columns: Columns, names: Sequence[str]) -> list[Tagged]:
    present = list(dict.fromkeys(chain.from_iterable(record.fields for record in records)))
    if not present:
        return []
    if records[0].unit == "record" and not any(isinstance(x, list) for x in records[0].fields.values()):
        # The file is one example, whose lists the reader took for a table's columns.
        records = [Record(path, 1, {name: [record.fields.get(name) for record in records] for name in present})]
    tags_key = _find(path, present, columns.label_key, _TAG_COLUMNS, "label_key")
    has_spans = tags_key.lower() in ("entities", "spans", "label")  # Prodigy saves tokens beside such a text.
    text_key = _find(path, present, columns.text_key, ("text",) * has_spans + _TEXT_COLUMNS, "text_key")
    if _CONLL_2003_COLUMNS.issubset(present) and tags_key == "ner_tags":
        names = names or _CONLL_2003_TAGS
    names = class_names(path).get(tags_key) or names

    def example(row: Row) -> Tagged | None:
        words, tags = nested(row[text_key]), nested(row.get(tags_key) if has_spans else row[tags_key])
        if isinstance(tags, str):
            tags = tags.strip().removeprefix("[").removesuffix("]").split()  # As NumPy prints numbers.
        if not isinstance(tags := [] if tags is None and has_spans else tags, list):
            raise ValueError(f"'{tags_key}' should be a list of tags or of spans")
        if isinstance(words, str) and all(isinstance(span, list | tuple | dict) for span in tags):
            return _from_spans(text(row, text_key), tags, names)
        words = words.split() if isinstance(words, str) else words
        if not isinstance(words, list) or not all(isinstance(word, str) for word in words):
            raise ValueError(f"'{text_key}' should be a list of words, or a text")
        if len(words) != len(tags):
            raise ValueError(f"it has {len(words)} words and {len(tags)} tags")
        if find_surrogate("".join(words)) is not None:
            raise ValueError(f"'{text_key}' has half of a surrogate pair")
        return _from_words(words, [_tag(tag, names) for tag in tags]) if words else None

    return [each for each in convert_records(records, example) if each]


def _find(path: Path, present: list[str], given: str | None, usual: Sequence[str], key: str) -> str:
    if given is not None and given not in present:
        raise MtnlgError(f"{path} has no column {given!r} for {key}. {suggestion(given, present)}")
    spelled = {name.lower(): name for name in present}
    if found := given or next((spelled[name] for name in usual if name in spelled), None):
        return found
    raise MtnlgError(
        f"{path} has no column for the {'text' if key == 'text_key' else 'tags'} among "
        f"{', '.join(repr(name[:30]) for name in present[:12])}. Call the columns tokens and tags, or text and spans, "
        "or name them in the recipe with text_key and label_key."
    )


def _tag(value: Any, names: Sequence[str]) -> str:
    if isinstance(value, str) and value.strip() and not value.strip().isdecimal():
        return value.strip()
    if type(value) is not int and not (isinstance(value, str) and value.strip()):
        raise ValueError(f"{value!r:.40} is not a tag")
    if not names:
        raise ValueError(
            f"the tag {value} is a number, and nothing names it. List the names on the source, as in labels: [O, B-PER]"
        )
    if not 0 <= int(value) < len(names):
        raise ValueError(f"the tag {value} is not the number of one of the {len(names)} labels, from 0")
    return names[int(value)]


def _from_words(words: list[str], tags: list[str]) -> Tagged:
    starts = accumulate((len(word) + 1 for word in words), initial=0)
    spans = [(start, start + len(word), tag) for word, tag, start in zip(words, tags, starts, strict=False)]
    return Tagged(" ".join(words), spans, by_word=True)


def _from_spans(whole: str, given: list[Any], names: Sequence[str]) -> Tagged:
    spans = []
    for span in given:
        if isinstance(span, dict):
            span = [next((span[key] for key in keys if key in span), None) for keys in _SPAN_KEYS]
        if len(span) != 3 or {type(span[0]), type(span[1])} != {int}:
            raise ValueError("each span needs a start, an end and a label")
        start, end, kind = span
        if not 0 <= start < end <= len(whole) or not (inside := whole[start:end]).strip():
            raise ValueError(f"the span from {start} to {end} holds no word of a text of {len(whole)} characters")
        kind = _tag(kind[0] if isinstance(kind, list) and len(kind) == 1 else kind, names)
        spans.append((end - len(inside.lstrip()), start + len(inside.rstrip()), kind))
    spans = sorted(span for span in set(spans) if span[2] != OUTSIDE)
    for before, after in pairwise(spans):
        if after[0] < before[1]:
            raise ValueError(f"the spans at {before[0]} and {after[0]} overlap, and a token can have only one label")
    return Tagged(whole, spans, by_word=False)
