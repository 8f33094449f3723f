"""Reads texts for token classification: words with their tags, as records or CoNLL's columns, or character spans."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, chain, pairwise
from pathlib import Path
from typing import Any, NamedTuple

from mtnlg.errors import MtnlgError, suggestion
from mtnlg.text.entities import OUTSIDE, Entity, add_tag, split_tag
from mtnlg.utils.text_files import find_surrogate, read_text
from mtnlg_data.bert.annotations import is_label_studio, label_studio_fields, spacy_pairs, span_parts
from mtnlg_data.bert.conll import Word, read_conll
from mtnlg_data.bert.labelled import Columns, class_names
from mtnlg_data.records.fields import is_empty
from mtnlg_data.records.reader import Record, file_format, read_records
from mtnlg_data.tables import Row, convert, convert_records, nested, text

_TEXT_COLUMNS = ("tokens", "words", "word", "token", "text", "sentence", "data")
_SPAN_COLUMNS = ("entities", "ents", "spans", "label")
_TAG_COLUMNS = ("ner_tags", "tags", "labels", "ner", *_SPAN_COLUMNS, "ner_tag", "tag", "upos", "pos_tags")
# In a table with a word in each row.
_SENTENCE_COLUMN = re.compile(r"sent(ence)?[ _]?(#|idx?|no|number)?", re.IGNORECASE)
_HEADER_LINES = 10  # Titles may come first.
# The hub's CoNLL-2003 numbers its tags, and JSON Lines cannot name them. Its columns tell it from other data.
_CONLL_2003_COLUMNS = {"tokens", "pos_tags", "chunk_tags", "ner_tags"}
_CONLL_2003_TAGS = ("O", "B-PER", "I-PER", "B-ORG", "I-ORG", "B-LOC", "I-LOC", "B-MISC", "I-MISC")
_SPELLINGS = (
    r"(?P<place>[BIMESLU])[-_](?P<kind>.+)",
    r"(?P<kind>.+)[-_](?P<place>[BIES])",
    "(?P<place>[BIES])(?P<kind>)",
)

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
    if form in ("text", "table"):
        found = _lines(path, wanted, columns, names)
    else:
        pairs = spacy_pairs(path) if form == "json" else None
        found = _records(path, pairs or list(read_records(path, wanted)), columns, names)
    if not found:
        raise MtnlgError(f"{path} has no examples. Give words with their tags, or texts with their spans.")
    return _respelled(found)


def has_prefixes(examples: Sequence[Tagged]) -> bool:
    """Whether the data marks entities. Otherwise each word has a tag of its own, such as its part of speech."""
    tags = {tag for example in examples for _, _, tag in example.spans}
    return any(not example.by_word for example in examples) or any(split_tag(tag)[1] != tag for tag in tags)


def entities_of(example: Tagged) -> list[Span]:
    """From any scheme: IOB1, IOB2, BIOES, BMES or BILOU."""
    if not example.by_word:
        return example.spans
    found: list[Entity] = []
    for start, end, tag in example.spans:
        add_tag(found, tag, start, end)
    return [(entity.start, entity.end, entity.kind) for entity in found if entity.kind != OUTSIDE]


def _respelled(examples: list[Tagged]) -> list[Tagged]:
    """A file whose tags are all like B_PER, b-PER, PER-B or a bare B gets the usual ones."""
    tags = {tag for example in examples if example.by_word for _, _, tag in example.spans}
    usual = dict.fromkeys(tags & {OUTSIDE, OUTSIDE.lower()}, OUTSIDE)
    for spelling in _SPELLINGS if usual else ():
        parts = [x for tag in tags if (x := re.fullmatch(spelling, tag, re.IGNORECASE))]
        if len(parts) + len(usual) == len(tags):
            usual |= {x[0]: f"{x['place'].upper()}-{x['kind'] or 'ENTITY'}" for x in parts}
            return [x._replace(spans=[(*span[:2], usual.get(span[2], span[2])) for span in x.spans]) for x in examples]
    return examples


def _lines(path: Path, wanted: list[str], columns: Columns, names: Sequence[str]) -> list[Tagged]:
    """CoNLL's columns, or a table with a header."""
    lines = read_text(path).split("\n")
    for number, line in enumerate(lines[:_HEADER_LINES], 1):
        header = [name.strip('" ') for name in re.split("[,;\t]" if re.search("[,;\t]", line) else " +", line)]
        text_key, tags_key = (
            _named(header, columns.text_key, _TEXT_COLUMNS),
            _named(header, columns.label_key, _TAG_COLUMNS),
        )
        if not (text_key and tags_key) or line.startswith("# "):
            continue
        text_at, tags_at = header.index(text_key), header.index(tags_key)
        tags = (cell.strip() for below in lines[number:] for cell in below.split("\t")[tags_at:][:1] if "\t" in below)
        is_table = re.search('[,;"]', line) or any(map(_SENTENCE_COLUMN.fullmatch, header)) or any(map(_is_list, tags))
        if is_table:
            return _records(path, list(read_records(path, wanted)), columns, names, is_table=True)
        # Not as a table, since a word may be a quotation mark.
        given = Columns(*(None if key in header else key for key in columns))
        numbers = Columns(given.text_key or str(text_at + 1), None, given.label_key or str(tags_at + 1))
        return _from_sentences(path, read_conll(path, lines[number:], numbers, number + 1), names)
    return _from_sentences(path, read_conll(path, lines, columns), names)


def _is_list(cell: str) -> bool:
    """An entity's kind may have spaces too."""
    return cell.startswith("[") or _is_several(cell) or (" " in cell and split_tag(cell)[1] == cell)


def _is_several(tags: str) -> bool:
    return any(tag == OUTSIDE or split_tag(tag)[1] != tag for tag in tags.split()[1:])


def _from_sentences(path: Path, sentences: Iterable[list[Word]], names: Sequence[str]) -> list[Tagged]:
    def tags(words: list[Word]) -> list[str]:
        return convert(path, ((word.line, word.tag) for word in words), lambda tag: _tag(tag, names, is_word=True))

    return [_from_words([word.text for word in words], tags(words)) for words in sentences if words]


def _sentences(records: list[Record], text_key: str, tags_key: str) -> Iterator[list[Word]]:
    """From a word in each row. A sentence ends where its column changes, or without one at an empty row."""
    key = next((name for name in records[0].fields if name != text_key and _SENTENCE_COLUMN.fullmatch(name)), None)
    words: list[Word] = []
    sentence = ""
    for record in records:
        own = record.fields[key].strip() or sentence if key else ""  # Some name it only on its first row.
        if words and (own != sentence if key else record.number > words[-1].line + 1):
            yield words
            words = []
        if "\n" in (word := record.fields[text_key].strip()):
            raise MtnlgError(f'{record.where}: a quote is not closed. Write the word " as """".')
        sentence = own
        words.append(Word(record.number, word, record.fields[tags_key]))
    yield words


def _records(
    path: Path, records: list[Record], columns: Columns, names: Sequence[str], is_table: bool = False
) -> list[Tagged]:
    if records and is_label_studio(records[0].fields):
        tasks = zip(records, convert_records(records, label_studio_fields), strict=True)
        records = [record._replace(fields=fields) for record, fields in tasks if fields]
        columns = columns._replace(label_key="spans")
    present = list(dict.fromkeys(chain.from_iterable(record.fields for record in records)))
    if not present:
        return []
    if records[0].unit == "record" and not any(isinstance(x, list) for x in records[0].fields.values()):
        # The file is one example, whose lists the reader took for a table's columns.
        records = [Record(path, 1, {name: [record.fields.get(name) for record in records] for name in present})]
    tags_key = _find(path, present, columns.label_key, _TAG_COLUMNS, "label_key")
    if is_table and not any(_is_list(record.fields[tags_key].strip()) for record in records):
        text_key = _find(path, present, columns.text_key, _TEXT_COLUMNS, "text_key")
        if 2 * sum(" " in record.fields[text_key].strip() for record in records) < len(records):
            return _from_sentences(path, _sentences(records, text_key, tags_key), names)
    has_spans = tags_key.lower() in _SPAN_COLUMNS  # Prodigy saves tokens beside such a text.
    text_key = _find(path, present, columns.text_key, ("text",) * has_spans + _TEXT_COLUMNS, "text_key")
    if _CONLL_2003_COLUMNS.issubset(present) and tags_key == "ner_tags":
        names = names or _CONLL_2003_TAGS
    names = class_names(path).get(tags_key) or names

    def example(row: Row) -> Tagged | None:
        words, tags = nested(row[text_key]), nested(row.get(tags_key) if has_spans else row[tags_key])
        if row.get("answer") in ("reject", "ignore") or (is_empty(words) and is_empty(tags)):  # Prodigy's verdicts.
            return None
        if isinstance(tags, str):
            tags = tags.strip().removeprefix("[").removesuffix("]").split()  # As NumPy prints numbers.
        if isinstance(tags, dict) and all(isinstance(column, list) for column in tags.values()):  # As `datasets` does.
            tags = [dict(zip(tags, span, strict=True)) for span in zip(*tags.values(), strict=True)]
        if not isinstance(tags := [] if tags is None and has_spans else tags, list):
            raise ValueError(f"'{tags_key}' should be a list of tags or of spans")
        is_text = isinstance(row[text_key] if tags else words, str)  # A text with spans may look like a list.
        if is_text and all(isinstance(span, list | tuple | dict) for span in tags):
            return _from_spans(text(row, text_key), tags, names)
        words = words.split() if isinstance(words, str) else words
        if not isinstance(words, list) or not all(isinstance(word, str) for word in words):
            raise ValueError(f"'{text_key}' should be a list of words, or a text")
        if len(words) != len(tags):
            raise ValueError(f"it has {len(words)} words and {len(tags)} tags")
        if find_surrogate("".join(words)) is not None:
            raise ValueError(f"'{text_key}' has half of a surrogate pair")
        return _from_words(words, [_tag(tag, names) for tag in tags])

    return [each for each in convert_records(records, example) if each]


def _named(present: list[str], given: str | None, usual: Sequence[str]) -> str | None:
    if given in present and not str(given).isdecimal():
        return given
    spelled = {name.lower(): name for name in present}
    return next((spelled[name] for name in usual if name in spelled), None)


def _find(path: Path, present: list[str], given: str | None, usual: Sequence[str], key: str) -> str:
    if given is not None and given not in present:
        raise MtnlgError(f"{path} has no column {given!r} for {key}. {suggestion(given, present)}")
    if found := given or _named(present, None, usual):
        return found
    raise MtnlgError(
        f"{path} has no column for the {'text' if key == 'text_key' else 'tags'} among "
        f"{', '.join(repr(name[:30]) for name in present[:12])}. Call the columns tokens and tags, or text and spans, "
        "or name them in the recipe with text_key and label_key."
    )


def _tag(value: Any, names: Sequence[str], is_word: bool = False) -> str:
    if is_word and _is_several(value):
        raise ValueError(f"{value!r:.40} is several tags, and no header names the columns as text and tags")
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
        start, end, kind = span_parts(whole, span)
        if not 0 <= start < end <= len(whole) or not (inside := whole[start:end]).strip():
            raise ValueError(f"the span from {start} to {end} holds no word of a text of {len(whole)} characters")
        spans.append((end - len(inside.lstrip()), start + len(inside.rstrip()), _tag(kind, names)))
    spans = sorted(span for span in set(spans) if span[2] != OUTSIDE)
    for before, after in pairwise(spans):
        if after[0] < before[1]:
            raise ValueError(f"the spans at {before[0]} and {after[0]} overlap, and a token can have only one label")
    return Tagged(whole, spans, by_word=False)
