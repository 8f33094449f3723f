"""Reads questions with their answers: SQuAD 1.1's own JSON, or a record for each, as `datasets` saves them."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from mtnlg.errors import MtnlgError
from mtnlg_data.records.reader import Record, read_records
from mtnlg_data.tables import Row, lower_keys, nested, text, texts


class Question(NamedTuple):
    context: str  # Empty for none.
    question: str
    answers: list[str]
    start: int  # Where the first answer begins in the context, in characters.


def read_questions(path: Path, needs_context: bool = True) -> list[Question]:
    questions = [question for record in read_records(path) for question in _questions(record, needs_context)]
    if not questions:
        raise MtnlgError(f"{path} has no questions. Give a file in the form of SQuAD 1.1 that has some.")
    return questions


def is_nested_squad(row: Row) -> bool:
    """Whether a record is SQuAD's whole file, one of its articles or one of its paragraphs."""
    return any(isinstance(row.get(key), list) for key in ("data", "paragraphs", "qas")) and "messages" not in row


def _questions(record: Record, needs_context: bool) -> Iterator[Question]:
    row, where = lower_keys(record.fields), record.where
    try:
        if "question" in row or not is_nested_squad(row):
            if "choices" in row and not needs_context:
                raise ValueError("it has choices, and the first record has none")
            yield _question(text(row, "context") if needs_context or row.get("context") else "", row)
            return
        for number, article in enumerate(row.get("data", [row]), 1):
            where = f"{record.where}, article {number}"
            if "question" in article:  # The form of transformers' question-answering example.
                yield _question(text(article, "context"), article)
                continue
            for index, paragraph in enumerate([article] if "qas" in article else article["paragraphs"], 1):
                where = f"{record.where}, article {number}, paragraph {index}"
                yield from (_question(text(paragraph, "context"), asked) for asked in paragraph["qas"])
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise MtnlgError(f"{where}: {cause}. That is not SQuAD 1.1. Correct it, or get that version.") from None


def _question(context: str, asked: Row) -> Question:
    question, key = text(asked, "question"), "answer" if "answer" in asked and "answers" not in asked else "answers"
    answers = nested(asked[key]) if key == "answers" else asked[key]
    starts = asked.get("answer_start")
    if isinstance(answers, dict):
        answers, starts = answers["text"], answers.get("answer_start")
    elif isinstance(answers, list) and answers and isinstance(answers[0], dict):
        answers, starts = [text(answer, "text") for answer in answers], answers[0].get("answer_start")
    if answers == []:
        raise ValueError(f"{question[:60]!r} has no answer, as in SQuAD 2.0")
    start = next(iter(starts), None) if isinstance(starts, list) else starts
    return Question(context, question, texts(answers, key), -1 if start in (None, "") else int(float(start)))
