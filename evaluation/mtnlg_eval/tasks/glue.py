"""GLUE's development sets, from its own files or from the hub's copy."""

from __future__ import annotations

from functools import partial
from pathlib import Path

from mtnlg_data.bert.labelled import Columns, Labelled, labelled_records, read_labelled
from mtnlg_data.records.reader import Record
from mtnlg_data.tables import Row
from mtnlg_eval.tasks.base import File, Hub, Task

KIND = "labels:LabelEvaluator"


def read_examples(path: Path) -> list[Row]:
    return to_rows(read_labelled(path))


def to_rows(labelled: Labelled) -> list[Row]:
    """The first row also has the classes that the file declares."""
    rows = [example._asdict() for example in labelled.examples]
    return [rows[0] | {"classes": labelled.classes}, *rows[1:]] if labelled.classes else rows


def _from_hub(names: tuple[str, ...], rows: list[Row]) -> list[Row]:
    """The hub numbers the labels that GLUE's files name."""
    named = [row | {"label": names[row["label"]]} if names else row for row in rows]
    records = [Record(Path("glue"), number, row, "row") for number, row in enumerate(named, 1)]
    return to_rows(labelled_records(Path("glue"), records, Columns()))


def _task(name: str, file: str, rows: int, metrics: tuple[str, ...] = ("acc",), labels: tuple[str, ...] = ()) -> Task:
    split = Path(file).stem.replace("dev", "validation")
    return Task(
        name=name,
        kind=KIND,
        hub=Hub("nyu-mll/glue", name.partition("-")[0], split, convert=partial(_from_hub, labels)),
        metrics=metrics,
        files=(File(f"glue/{file}", read_examples),),
        rows=rows,
        publisher="GLUE, by Wang et al.",
        takes_shots=False,
    )


_TWO_WAY, _THREE_WAY = ("entailment", "not_entailment"), ("entailment", "neutral", "contradiction")
GLUE = [
    _task("cola", "CoLA/dev.tsv", 1043, ("matthews",)),
    _task("sst2", "SST-2/dev.tsv", 872),
    _task("mrpc", "MRPC/dev.tsv", 408, ("acc", "f1")),
    _task("stsb", "STS-B/dev.tsv", 1500, ("pearson", "spearman")),
    _task("qqp", "QQP/dev.tsv", 40430, ("acc", "f1")),
    _task("mnli", "MNLI/dev_matched.tsv", 9815, labels=_THREE_WAY),
    _task("mnli-mismatched", "MNLI/dev_mismatched.tsv", 9832, labels=_THREE_WAY),
    _task("qnli", "QNLI/dev.tsv", 5463, labels=_TWO_WAY),
    _task("rte", "RTE/dev.tsv", 277, labels=_TWO_WAY),
    _task("wnli", "WNLI/dev.tsv", 71),
]
