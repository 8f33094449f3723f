"""Reads labelled texts (GLUE's files, or a user's TSV, CSV or JSON Lines) and SQuAD's questions."""

from __future__ import annotations

import json
import math
import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from mtnlg.errors import MtnlgError, suggestion
from mtnlg.utils.files import read_json
from mtnlg.utils.text_files import read_text
from mtnlg_data.records.files import require_file
from mtnlg_data.tables import Row, convert, read_json_lines, read_table, text

SCORE = "score"  # The one label of a regression.

# Column names that are recognized by default, in order of preference. Case does not matter.
_TEXT_COLUMNS = (
    ("#1 string", "#2 string"),
    ("sentence1", "sentence2"),
    ("question1", "question2"),
    ("question", "sentence"),
    ("premise", "hypothesis"),
    ("text", "pair"),
    ("text", "text_pair"),
    ("text1", "text2"),
    ("text_a", "text_b"),
    ("text",),
    ("sentence",),
)
_LABEL_COLUMNS = ("gold_label", "label", "quality", "is_duplicate", "score")
# CoLA alone has no header.
_COLA_LINE = re.compile(r"\s*[\w-]+\t[01]\t[*?]*\t")
_COLA_COLUMNS = ["cola_source", "label", "cola_mark", "sentence"]
_NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]{1,2})?", re.IGNORECASE)
_COMMA_NUMBER = re.compile(r"[-+]?([0-9]+[.\s])*[0-9]+,[0-9]+")
_NO_VALUE = re.compile(r"nan?|n/a|null|[-+]?inf(inity)?|#.*[!?]|#n/a", re.IGNORECASE)
_TOTAL = re.compile(r"(grand )?totals?:?|sum:?", re.IGNORECASE)


class Example(NamedTuple):
    text: str
    pair: str | None
    label: str


class Columns(NamedTuple):
    """A column that is None is found by its usual names."""

    text_key: str | None = None
    pair_key: str | None = None
    label_key: str | None = None


@dataclass(frozen=True)
class Labelled:
    source: str
    examples: list[Example]
    metric: str | None = None  # The task's standard metric, if it is not the default.
    columns: tuple[str, ...] = ()  # The names of the columns that were read.

    @cached_property
    def labels(self) -> tuple[str, ...]:
        """Sorted, by value if they are numbers. Numbers that are not all whole make a regression: `(SCORE,)`."""
        seen = {example.label for example in self.examples}
        if not all(map(_NUMBER.fullmatch, seen)):
            return tuple(sorted(seen))
        return tuple(sorted(seen, key=float)) if all(float(label).is_integer() for label in seen) else (SCORE,)

    def targets(self, labels: Sequence[str]) -> list[float]:
        """Each example's index in a model's `labels`, by name or else by number. With one label, its score."""
        seen = sorted({example.label for example in self.examples})
        if len(labels) == 1:
            indices = {name: float(name) for name in seen if _NUMBER.fullmatch(name)}
        else:
            exact: dict[str, float] = {name: index for index, name in enumerate(labels)}
            folded = {name.casefold(): index for name, index in exact.items()}
            indices = {name: exact.get(name, folded[name.casefold()]) for name in seen if name.casefold() in folded}
            if not indices and not any(map(_NUMBER.fullmatch, labels)):
                indices = {str(index): index for index in range(len(labels))}
        if unknown := [name for name in seen if name not in indices]:
            known = "gives a score" if len(labels) == 1 else f"has {', '.join(map(repr, labels[:20]))}"
            raise MtnlgError(
                f"{self.source} has the label {unknown[0][:40]!r}, and the model {known}. Use the same labels in both."
            )
        return [indices[example.label] for example in self.examples]


def read_labelled(path: Path, columns: Columns | None = None) -> Labelled:
    require_file(path)
    content = read_text(path)
    opening = content.lstrip()[:1]
    if opening == "[":
        raise MtnlgError(f"{path} holds a JSON list. Write one object on each line, as `jq -c '.[]'` does.")
    rows = list(read_json_lines(path) if opening == "{" else _named_cells(path, content))
    return labelled_rows(path, rows, columns)


def labelled_rows(source: Path, rows: Sequence[tuple[int, Row]], columns: Columns | None = None) -> Labelled:
    """`rows` are pairs of a line number and a row."""
    if not rows:
        raise MtnlgError(f"{source} has no examples. Give a header and rows, or a JSON object on each line.")
    names = list(dict.fromkeys(name for _, row in rows for name in row))
    first, second, label = _find_columns(source, names, columns or Columns())

    def to_example(row: Row) -> Example:
        return Example(text(row, first), None if second is None else text(row, second), _label(row[label], label))

    metric = "matthews" if _COLA_COLUMNS[0] in rows[0][1] else None
    examples = convert(source, rows, to_example)
    if stray := _stray_label(dict.fromkeys(example.label for example in examples)):
        line = next(number for (number, _), example in zip(rows, examples, strict=True) if example.label == stray)
        raise MtnlgError(
            f"{source}, line {line}: the label {stray[:40]!r} stands where a number should. "
            "Write one number, as in 2 or 3.5, or remove the line."
        )
    if _ends_in_total(examples):
        raise MtnlgError(f"{source}, line {rows[-1][0]}: this is a spreadsheet's total, not an example. Remove it.")
    return Labelled(str(source), examples, metric, tuple(filter(None, (first, second, label))))


def _stray_label(seen: Collection[str]) -> str | None:
    """A malformed number, which would become a class of its own and turn a regression into a classification."""
    numbers = [float(label) for label in seen if _NUMBER.fullmatch(label)]
    words = [label for label in seen if not _NUMBER.fullmatch(label)]
    are_malformed = all(_COMMA_NUMBER.fullmatch(word) or (numbers and _NO_VALUE.fullmatch(word)) for word in words)
    return words[0] if words and (are_malformed or not all(map(float.is_integer, numbers))) else None


def _ends_in_total(examples: Sequence[Example]) -> bool:
    """A sum or a count of the rows above, which would become a class of its own, or a huge score."""
    *above, last = examples
    if not (above and _TOTAL.fullmatch(last.text.strip()) and _NUMBER.fullmatch(last.label)):
        return False
    numbers = [float(example.label) for example in above if _NUMBER.fullmatch(example.label)]
    total = float(last.label)
    return total not in numbers and (total == len(above) or math.isclose(total, sum(numbers), rel_tol=0.01))


def _named_cells(path: Path, content: str) -> Iterable[tuple[int, Row]]:
    rows = read_table(path, content)
    header = _COLA_COLUMNS if _COLA_LINE.match(content) else [name.strip() for name in next(rows, (0, []))[1]]
    if repeated := [name for name in header if name and header.count(name) > 1]:
        raise MtnlgError(f"{path} has two columns called {repeated[0][:30]!r}. Rename one.")
    for number, cells in rows:
        if [cell.strip("\ufeff ") for cell in cells] == header:  # Repeated by concatenating files.
            continue
        if any(cell.strip() for cell in cells[len(header) :]) or any(header[len(cells) :]):
            raise MtnlgError(
                f"{path}, line {number}: {len(cells)} cells under a header of {len(header)}. "
                "Correct the line, or quote the cell that holds a separator."
            )
        yield number, dict(zip(header, cells, strict=False))


def _find_columns(source: Path, names: list[str], given: Columns) -> tuple[str, str | None, str]:
    for key, name in given._asdict().items():
        if name is not None and name not in names:
            raise MtnlgError(f"{source} has no column {name!r} for {key}. {suggestion(name, names)}")
    spelled = {name.lower(): name for name in names}
    usual = next(([spelled[x] for x in both] for both in _TEXT_COLUMNS if all(x in spelled for x in both)), [])
    first, second = [*([given.text_key] if given.text_key else usual), None, None][:2]
    label = given.label_key or next((spelled[name] for name in _LABEL_COLUMNS if name in spelled), None)
    if first is None or label is None:
        raise MtnlgError(
            f"{source} has no column for the {'text' if first is None else 'label'} among "
            f"{', '.join(repr(name[:30]) for name in names[:12])}. Call the columns text, pair (if any) and label, "
            "or name them in the recipe with text_key, pair_key and label_key."
        )
    return first, given.pair_key or second, label


def _label(value: object, key: str) -> str:
    """1, "1" and "1.0" are one label."""
    if isinstance(value, bool | int | float):
        value = json.dumps(value)
    name = text({key: value}, key).strip()
    if _NUMBER.fullmatch(narrow := unicodedata.normalize("NFKC", name)):  # Full-width digits.
        name = narrow
    return str(int(float(name))) if _NUMBER.fullmatch(name) and "." in name and float(name).is_integer() else name


class Question(NamedTuple):
    context: str
    question: str
    answers: list[str]
    start: int  # Where the first answer begins in the context, in characters.


def read_questions(path: Path) -> list[Question]:
    """Reads a file in SQuAD 1.1's format."""
    require_file(path)
    questions: list[Question] = []
    where = "the file"
    try:
        for number, article in enumerate(read_json(path)["data"], 1):
            where = f"article {number}"
            for index, paragraph in enumerate(article["paragraphs"], 1):
                where = f"article {number}, paragraph {index}"
                questions += [_question(text(paragraph, "context"), asked) for asked in paragraph["qas"]]
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise MtnlgError(f"{path} is not SQuAD 1.1. In {where}: {cause}. Correct it, or get that version.") from None
    if not questions:
        raise MtnlgError(f"{path} has no questions. Give a file in the form of SQuAD 1.1 that has some.")
    return questions


def _question(context: str, asked: Row) -> Question:
    question, answers = text(asked, "question"), asked["answers"]
    if not answers:
        raise ValueError(f"{question[:60]!r} has no answer, as in SQuAD 2.0")
    start = int(answers[0].get("answer_start", -1))
    return Question(context, question, [text(answer, "text") for answer in answers], start)
