"""Turns each publisher's files into rows with the columns of the hub's copy, which the harness's tasks expect."""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path

from mtnlg.errors import MtnlgError
from mtnlg.utils.files import read_json
from mtnlg.utils.text_files import read_text
from mtnlg_data.bert.questions import read_questions
from mtnlg_data.tables import Row, convert, find, label, read_json_lines, read_lines, text


def json_lines_reader(to_row: Callable[[Row], Row]) -> Callable[[Path], list[Row]]:
    """Makes a function of one line's object into the reader of a whole file."""
    return lambda path: convert(path, read_json_lines(path), to_row)


def lambada(path: Path) -> list[Row]:
    return convert(path, read_json_lines(path), lambda row: {"text": text(row, "text")})


def piqa(path: Path) -> list[Row]:
    rows = convert(path, read_json_lines(path), lambda row: {key: text(row, key) for key in ("goal", "sol1", "sol2")})
    return _labelled(rows, path, path.name.split(".")[0] + "-labels.lst", ["0", "1"])


@json_lines_reader
def winogrande(row: Row) -> Row:
    label(row["answer"], ["1", "2"])
    if "_" not in text(row, "sentence"):
        raise ValueError("the sentence has no _ to fill")
    return {key: text(row, key) for key in ("sentence", "option1", "option2", "answer")}


def wikitext_articles(path: Path) -> list[Row]:
    # The hub's copy is cut before each line that looks like a title, which two lines within articles do too.
    pages = re.split(r"\n(?= *= (?!=).* = *$)", read_text(path), flags=re.MULTILINE)
    return [{"page": page} for page in pages if page.strip()]


def wikitext_lines(path: Path) -> list[Row]:
    return [{"text": line} for line in re.findall(r".*\n|.+", read_text(path))]


@json_lines_reader
def boolq(row: Row) -> Row:
    """Google's release or SuperGLUE's, which puts the title before the passage."""
    title = f"{text(row, 'title')} -- " if "title" in row else ""
    answer = label(row["answer" if "answer" in row else "label"], [False, True])
    return {"question": text(row, "question"), "passage": title + text(row, "passage"), "label": answer}


def race(folder: Path) -> list[Row]:
    def to_row(row: Row) -> Row:
        problems = []
        for question, answer, options in zip(row["questions"], row["answers"], row["options"], strict=True):
            label(answer, list("ABCD"))
            if len(options) != 4:
                raise ValueError("a question should have four options")
            problems.append({"question": question, "answer": answer, "options": options})
        if not problems:
            raise ValueError("it has no questions")
        return {"article": text(row, "article"), "problems": repr(problems)}

    plain = {path.with_name(path.name.removesuffix(".gz")) for path in folder.glob("[!.]*.txt*")}
    paths = [found for path in sorted(plain) if path.suffix == ".txt" and (found := find(path))]
    return [row for path in paths for row in convert(path, [(1, read_json(path))], to_row)]


@json_lines_reader
def hellaswag(row: Row) -> Row:
    texts = {"activity_label": text(row, "activity_label"), "ctx_a": text(row, "ctx_a"), "ctx_b": row["ctx_b"]}
    return texts | {"endings": list(row["endings"]), "label": str(label(str(row["label"]), list("0123")))}


def hellaswag_text(path: Path) -> list[Row]:
    """llama.cpp's copy: six lines a question. It joins `ctx_a` to `ctx_b`, the start of an unfinished sentence."""

    def to_row(six: list[str]) -> Row:
        if len(six) != 6 or ": " not in six[0]:
            raise ValueError("expected 'activity: context', a label and four endings, on six lines")
        activity, context = six[0].split(": ", 1)
        parts = re.fullmatch(r"(.*[.!?]) ([^A-Z.!?][^.!?]*)", context)
        first, second = parts.groups() if parts else (context, "")
        answer = str(label(six[1].strip(), list("0123")))
        return {"activity_label": activity, "ctx_a": first, "ctx_b": second, "endings": six[2:], "label": answer}

    lines = read_lines(path)
    sixes = [(lines[at][0], [line for _, line in lines[at : at + 6]]) for at in range(0, len(lines), 6)]
    return convert(path, sixes, to_row)


@json_lines_reader
def anli(row: Row) -> Row:
    answer = label(row["label"], list("enc"))
    return {"premise": text(row, "context"), "hypothesis": text(row, "hypothesis"), "label": answer}


def hans(path: Path) -> list[Row]:
    lines = read_lines(path)

    def to_row(line: str) -> Row:
        row = dict(zip(lines[0][1].split("\t"), line.split("\t"), strict=False))
        answer = label(row["gold_label"], ["entailment", "non-entailment"])
        return {"premise": text(row, "sentence1"), "hypothesis": text(row, "sentence2"), "label": answer}

    return convert(path, lines[1:], to_row)


def wic(path: Path) -> list[Row]:
    """The authors' package, which locates the word by its number among the sentence's words."""

    def to_row(line: str) -> Row:
        _, _, indices, first, second = line.split("\t")
        start, end = list(re.finditer(r"\S+", first))[int(indices.split("-")[0])].span()
        return {"sentence1": first, "sentence2": second, "start1": start, "end1": end}

    rows = convert(path, read_lines(path), to_row)
    return _labelled(rows, path, path.name.split(".")[0] + ".gold.txt", ["F", "T"])


@json_lines_reader
def wic_superglue(row: Row) -> Row:
    sentences = {key: text(row, key) for key in ("sentence1", "sentence2")}
    indices = {key: int(row[key]) for key in ("start1", "end1")}
    return sentences | indices | {"label": label(row["label"], [False, True])}


def squad(path: Path, needs_context: bool = True) -> list[Row]:
    questions = read_questions(path, needs_context)
    return [{"context": x.context or None, "question": x.question, "answers": {"text": x.answers}} for x in questions]


def cnn_dailymail(path: Path) -> list[Row]:
    return convert(path, read_json_lines(path), lambda row: {key: text(row, key) for key in ("article", "highlights")})


def _labelled(rows: list[Row], path: Path, name: str, names: list[str]) -> list[Row]:
    if not (labels_path := find(path.with_name(name))):
        raise MtnlgError(f"{path} has no labels. Get {name}, which is published with it, and put it in {path.parent}.")
    labels = convert(labels_path, read_lines(labels_path), lambda line: {"label": label(line.strip(), names)})
    if len(labels) != len(rows):
        raise MtnlgError(f"{path} has {len(rows):,} items, and {name} has {len(labels):,} labels. Get both again.")
    return [row | answer for row, answer in zip(rows, labels, strict=True)]
