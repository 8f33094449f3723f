"""CoNLL's columns: a word on each line, and a blank line after each sentence. Corpora order the columns differently."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from mtnlg.errors import MtnlgError
from mtnlg.text.entities import OUTSIDE, split_tag
from mtnlg_data.bert.labelled import Columns

_CONLL_U_COLUMNS, _UPOS = 10, 3
_INDEX = re.compile(r"\d+([-.]\d+)?")
_BARRED = re.compile(r"(\S+?)\|(?:\S*\|)?(O|[BIESLU]-\S+)")  # spaCy's .iob has a sentence of word|tag on each line.


class Word(NamedTuple):
    line: int
    text: str
    tag: str


class _Line(NamedTuple):
    number: int
    cells: list[str]


def read_conll(path: Path, lines: Sequence[str], columns: Columns, first_number: int = 1) -> Iterator[list[Word]]:
    """Each sentence's words. `columns` are numbers from 1."""
    numbered = [(number, line.lstrip("\ufeff")) for number, line in enumerate(lines, first_number)]
    if all(_BARRED.fullmatch(word) for _, line in numbered for word in line.split()):
        yield from ([Word(number, *both) for both in _BARRED.findall(line)] for number, line in numbered)
        return
    sentences = list(_sentences(numbered))
    if not (rows := [line.cells for sentence in sentences for line in sentence]):
        return
    is_numbered = all(len(cells) > 2 and _INDEX.fullmatch(cells[0]) for cells in rows)
    is_universal = is_numbered and len(rows[0]) == _CONLL_U_COLUMNS
    tag_at = _given(path, columns.label_key, "label_key")
    if tag_at is None:
        tag_at = _UPOS if is_universal else _tag_column(rows)
    word_at = _given(path, columns.text_key, "text_key")
    if word_at is None:
        word_at = is_numbered + (tag_at == is_numbered)
    for sentence in sentences:
        for number, cells in sentence:
            if len(cells) <= max(word_at, tag_at, 1) or len(cells) != len(sentence[0].cells):
                raise MtnlgError(
                    f"{path}, line {number}: expected a word and its tag, in the same columns as on the sentence's "
                    "other lines. Correct it, or give JSON Lines."
                )
        # Lines such as 1-2 and 1.1 are contractions, and words that are left unsaid.
        yield [Word(n, x[word_at], x[tag_at]) for n, x in sentence if not is_numbered or x[0].isdecimal()]


def _sentences(numbered: list[tuple[int, str]]) -> Iterator[list[_Line]]:
    for is_blank, block in groupby(numbered, lambda item: not item[1].strip() or item[1].startswith("-DOCSTART-")):
        lines = [] if is_blank else list(block)
        while lines and _is_comment(lines[0][1], lines[-1][1]):
            del lines[0]
        if kept := [_Line(n, _cells(line)) for n, line in lines if line.rstrip() != f"  {OUTSIDE}"]:  # A space's tag.
            yield kept


def _is_comment(line: str, last_line: str) -> bool:
    """A line whose word is "#" has the columns of its sentence's last line."""
    is_alike = len(_cells(line)) == len(_cells(last_line)) and ("\t" in line) == ("\t" in last_line)
    return line.startswith(("# ", "#\t")) and not (is_alike and "=" not in line)


def _cells(line: str) -> list[str]:
    return [cell.strip() for cell in line.rstrip().split("\t")] if "\t" in line else re.split(" +", line.strip(" "))


def _tag_column(rows: list[list[str]]) -> int:
    """The last that marks entities, or else the last of all. Of two with the same kinds, the second has nested ones."""
    kinds = {}
    for at in range(len(rows[0])):
        tags = [cells[at] for cells in rows if at < len(cells)]
        marked = [kind for tag in tags if (kind := split_tag(tag)[1]) != tag]
        if 2 * (len(marked) + tags.count(OUTSIDE)) > len(tags):
            kinds[at] = set(marked)
    if not kinds:
        return -1
    last = max(kinds)
    return next((at for at in kinds if kinds[at] & kinds[last]), last)


def _given(path: Path, given: str | None, key: str) -> int | None:
    if given is not None and not (given.isdecimal() and int(given)):
        raise MtnlgError(f"{path} has CoNLL's columns, which have no names. Give {key} as a number from 1, as in '2'.")
    return None if given is None else int(given) - 1
