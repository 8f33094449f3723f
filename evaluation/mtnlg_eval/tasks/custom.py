"""A user's own files of chats, of choices, of questions or of labelled texts."""

from __future__ import annotations

import glob
import re
import sys
from collections.abc import Callable
from operator import itemgetter
from pathlib import Path
from typing import Any

from mtnlg.errors import MtnlgError
from mtnlg.utils.cli import printable
from mtnlg.utils.files import user_path
from mtnlg_data.bert.label_names import canonical_number, tidy
from mtnlg_data.bert.labelled import has_usual_columns, join, open_records, read_labelled
from mtnlg_data.bert.questions import is_nested_squad
from mtnlg_data.conversations import ConversationReader, open_reader
from mtnlg_data.records.files import find_files
from mtnlg_data.records.reader import read_records
from mtnlg_data.records.splits import left_out_note
from mtnlg_data.tables import Row, convert_records, find, lower_keys, nested, text, texts
from mtnlg_eval.tasks import glue, publishers
from mtnlg_eval.tasks.base import File, Task

_AS_CHATS = "chat:"
_CHAT_METRICS = ("loss", "perplexity", "exact_match", "f1", "verbatim")
_COLUMNS = ("choices", "answers")
_CHOICES = {
    "output_type": "multiple_choice",
    # Functions, since the harness would treat what a template gives as Python.
    "doc_to_text": itemgetter("prompt"),
    "doc_to_choice": itemgetter("choices"),
    "doc_to_target": itemgetter("label"),
    "metric_list": [{"metric": name, "aggregation": "mean", "higher_is_better": True} for name in ("acc", "acc_norm")],
    "metadata": {"version": 1, "protocol": "the file's prompts and choices"},
}


def looks_like_file(name: str) -> bool:
    return any(mark in name for mark in "./*?[:") or user_path(name).exists()


def read_task(name: str) -> Task:
    """`name` is a file, a folder or a glob. Its first record decides the kind of task, unless `chat:` precedes it."""
    prefix = _AS_CHATS if name.startswith(_AS_CHATS) and not user_path(name).exists() else ""
    name = name.removeprefix(prefix)
    named = user_path(name).absolute()
    named = find(named) or named
    if not named.exists() and not glob.has_magic(name):
        raise MtnlgError(f"There is no file {name}. Name a task, or a file of records, or a folder or glob of them.")
    paths = find_files(named, "test")
    for note in left_out_note(find_files(named), "test"):
        print(printable(f"{name}: {note}"), file=sys.stderr)
    if (first := next((record for path in paths for record in open_records(path, _COLUMNS)), None)) is None:
        raise MtnlgError(f"{named} is empty. Give a header and rows, or a JSON object on each line.")

    def task(read: Callable[[list[Path]], list[Row]], **settings: Any) -> Task:
        shown = named.name if named.is_file() else named.resolve().name if named.is_dir() else name
        files = (File(str(named), lambda _: read(paths)),)
        return Task(name=prefix + shown.removesuffix(".gz"), files=files, **settings)

    keys = set() if prefix else {key.lower() for key in first.fields}
    if "choices" in keys:
        return task(_read_choices, definition=_CHOICES, metrics=("acc", "acc_norm"))
    if keys >= {"question", "answer"}:  # The trainer takes these for chats.
        print(printable(f"{name} is scored as questions. To score it as chats, name chat:{name}"), file=sys.stderr)
    if (keys and is_nested_squad(first.fields)) or ("question" in keys and keys & {"answer", "answers"}):
        return task(_read_questions, kind="generative:AnswerEvaluator", metrics=("f1", "exact_match"))
    if has_usual_columns(keys):
        from mtnlg_data.bert.metrics import usual_metrics  # It imports numpy, which --help should not wait for.

        labelled = join([read_labelled(path) for path in paths], str(named))
        metrics = (labelled.metric,) if labelled.metric else usual_metrics(len(labelled.labels))
        return task(lambda _: glue.to_rows(labelled), kind=glue.KIND, metrics=metrics, takes_shots=False)
    if isinstance(reader := open_reader(paths), ConversationReader):
        return task(lambda _: _read_chats(reader), kind="chats:ChatEvaluator", metrics=_CHAT_METRICS, takes_shots=False)
    raise MtnlgError(
        f"{first.where}: expected the keys of a chat, such as messages; or prompt, choices and answer; or question "
        f"and answer; or text and label. It has {', '.join(repr(key[:30]) for key in list(first.fields)[:12])}."
    )


def _read_choices(paths: list[Path]) -> list[Row]:
    return convert_records((record for path in paths for record in read_records(path, _COLUMNS)), _choice_row)


def _choice_row(row: Row) -> Row:
    row = lower_keys(row)
    given, answer = nested(row["choices"]), row["answer"]
    if not isinstance(given, list) or len(choices := texts(given, "choices")) < 2:
        raise ValueError("'choices' should be a list of two or more texts")
    if isinstance(row["choices"], str) and isinstance(answer, str):  # A table's cells have no types.
        answer = canonical_number(answer.strip()) if answer not in choices else answer
        answer = int(answer) if re.fullmatch("0|[1-9][0-9]{0,8}", answer) else answer
    if type(answer) is str and answer not in choices:
        answer = next((choice for choice in choices if tidy(choice) == tidy(answer)), answer)
    if type(answer) in (str, int) and str(answer) in choices:
        if answer in range(len(choices)) and choices[answer] != str(answer):
            raise ValueError(f"the answer {answer} could be a choice or the number of one; quote the choice, in JSON")
        answer = choices.index(str(answer))
    if isinstance(answer, bool) or answer not in range(len(choices)):
        raise ValueError(f"'answer' should be one of the choices, or its number from 0 to {len(choices) - 1}")
    # The harness puts a space between the two, and a second would be scored as a token of its own.
    prompt, choices = text(row, "prompt").rstrip(" "), [choice.lstrip(" ") for choice in choices]
    return {"prompt": prompt, "choices": choices, "label": int(answer)}


def _read_questions(paths: list[Path]) -> list[Row]:
    rows = [row for path in paths for row in publishers.squad(path, needs_context=False)]
    if len({row["context"] is None for row in rows}) > 1:
        raise MtnlgError(f"{paths[0]}: only some questions have a context. Give one to all of them, or to none.")
    return rows


def _read_chats(reader: ConversationReader) -> list[Row]:
    rows = list(reader.read(lambda conversation: {"chat": conversation}))
    if reader.unread_keys:
        print(printable(f"{reader.paths[0]}: not read: {', '.join(reader.unread_keys)}"), file=sys.stderr)
    return rows
