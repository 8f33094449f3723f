"""A user's own file of choices, of questions or of labelled texts."""

from __future__ import annotations

import re
from operator import itemgetter
from pathlib import Path

from mtnlg.errors import MtnlgError
from mtnlg.utils.files import user_path
from mtnlg.utils.text_files import read_text
from mtnlg_data.bert.labelled import SCORE, read_labelled
from mtnlg_data.tables import Row, convert, find, read_json_lines, text
from mtnlg_eval.tasks import glue, publishers
from mtnlg_eval.tasks.base import File, Task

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
    return "." in name or "/" in name


def read_task(name: str) -> Task:
    if not (path := find(user_path(name).absolute())) or not path.is_file():
        raise MtnlgError(f"There is no file {name}. Name a task, or a JSON Lines, TSV or CSV file.")
    shown, content = path.name.removesuffix(".gz"), read_text(path).lstrip()
    if re.match(r'{\s*("version"\s*:[^,]*,\s*)?"data"\s*:\s*\[', content):
        return _questions_task(shown, File(str(path), publishers.squad))
    if content and not content.startswith(("{", "[")) and not shown.endswith((".json", ".jsonl")):
        return _labels_task(shown, path)
    if (first := next(read_json_lines(path), None)) is None:
        raise MtnlgError(f"{path} is empty. Write one JSON object on each line.")
    if "choices" in first[1]:
        files = (File(str(path), _read_choices),)
        return Task(name=shown, definition=_CHOICES, metrics=("acc", "acc_norm"), files=files)
    if first[1].keys() & {"label", "gold_label", SCORE} and not first[1].keys() & {"answer", "answers"}:
        return _labels_task(shown, path)
    if "question" in first[1]:
        return _questions_task(shown, File(str(path), _read_questions))
    raise MtnlgError(
        f"{path}, line {first[0]}: expected the keys prompt, choices and answer, or question and answer, "
        "or text and label. Rename them."
    )


def _questions_task(name: str, file: File) -> Task:
    return Task(name=name, kind="generative:AnswerEvaluator", metrics=("f1", "exact_match"), files=(file,))


def _labels_task(name: str, path: Path) -> Task:
    from mtnlg_data.bert.metrics import usual_metrics  # It imports numpy, which --help should not wait for.

    labelled = read_labelled(path)
    metrics = (labelled.metric,) if labelled.metric else usual_metrics(len(labelled.labels))
    return Task(
        name=name, kind=glue.KIND, metrics=metrics, files=(File(str(path), glue.read_examples),), takes_shots=False
    )


@publishers.json_lines_reader
def _read_choices(row: Row) -> Row:
    choices, answer = _texts(row["choices"], "choices"), row["answer"]
    if not isinstance(row["choices"], list) or len(choices) < 2:
        raise ValueError("'choices' should be a list of two or more texts")
    if type(answer) in (str, int) and str(answer) in choices:
        if answer in range(len(choices)) and choices[answer] != str(answer):
            raise ValueError(f"the answer {answer} could be a choice or the number of one; quote the choice")
        answer = choices.index(str(answer))
    if isinstance(answer, bool) or answer not in range(len(choices)):
        raise ValueError(f"'answer' should be one of the choices, or its number from 0 to {len(choices) - 1}")
    # The harness puts a space between the two, and a second would be scored as a token of its own.
    prompt, choices = text(row, "prompt").rstrip(" "), [choice.lstrip(" ") for choice in choices]
    return {"prompt": prompt, "choices": choices, "label": int(answer)}


def _read_questions(path: Path) -> list[Row]:
    def to_row(row: Row) -> Row:
        if "choices" in row:
            raise ValueError("it has choices, and the first line has none")
        key = "answers" if "answers" in row else "answer"
        context = text(row, "context") if row.get("context") else None
        return {"context": context, "question": text(row, "question"), "answers": {"text": _texts(row[key], key)}}

    rows = convert(path, read_json_lines(path), to_row)
    if len({row["context"] is None for row in rows}) > 1:
        raise MtnlgError(f"{path}: only some questions have a context. Give one to all of them, or to none.")
    return rows


def _texts(given: object, key: str) -> list[str]:
    values = given if isinstance(given, list) and given else [given]
    return [text({key: str(value) if type(value) is int else value}, key) for value in values]
