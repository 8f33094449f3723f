"""Reads labelled texts: GLUE's files, or a user's records in any format."""

from __future__ import annotations

import json
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from mtnlg.errors import MtnlgError, suggestion
from mtnlg.utils.text_files import open_text
from mtnlg_data.bert.label_names import NUMBER, canonical_number, class_key, malformed_number, missing_marker, tidy
from mtnlg_data.bert.version_1 import version_1_records
from mtnlg_data.records.fields import is_empty
from mtnlg_data.records.parquet import schema_metadata
from mtnlg_data.records.reader import Record, file_format, read_records
from mtnlg_data.tables import Row, convert_records, text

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
_LABEL_COLUMNS = ("gold_label", "label", "quality", "is_duplicate", "score", "labels")
# CoLA alone has no header.
_COLA_LINE = re.compile(r"\s*[\w-]+\t[01]\t[*?]*\t")
_COLA_COLUMNS = ["cola_source", "label", "cola_mark", "sentence"]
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
    unread: tuple[str, ...] = ()  # Those of the others.
    classes: tuple[str, ...] = ()  # The labels in the order of their numbers, if the file declares them.
    version_1: bool = False  # Runs of that version took each spelling for a label of its own.

    @cached_property
    def counts(self) -> Counter[str]:
        """How many examples have each spelling of a label."""
        return Counter(example.label for example in self.examples)

    @cached_property
    def labels(self) -> tuple[str, ...]:
        """Sorted, by value if they are numbers. Numbers that are not all whole make a regression: `(SCORE,)`.

        A label that is spelled in several ways goes by the commonest.
        """
        if self.classes:
            return self.classes
        rarest_first = sorted(self.counts, key=lambda name: (self.counts[name], name.isascii(), -len(name), name))
        seen = rarest_first if self.version_1 else {class_key(name): name for name in rarest_first}.values()
        if not all(map(NUMBER.fullmatch, seen)):
            return tuple(sorted(seen))
        return tuple(sorted(seen, key=float)) if all(float(label).is_integer() for label in seen) else (SCORE,)

    def targets(self, labels: Sequence[str]) -> list[float]:
        """Each example's index in a model's `labels`, by name or else by number. With one label, its score."""
        indices = _match(self.counts, labels)
        if self.classes and len(indices) < len(self.counts) and len(labels) in (1, len(self.classes)):
            numbers = {name: str(number) for number, name in enumerate(self.classes)}
            by_number = _match(numbers.values(), labels)
            if all(numbers[name] in by_number and index == by_number[numbers[name]] for name, index in indices.items()):
                indices = {name: by_number[number] for name, number in numbers.items() if number in by_number}
        if unknown := sorted(self.counts.keys() - indices.keys()):
            known = "gives a score" if len(labels) == 1 else f"has {', '.join(map(repr, labels[:20]))}"
            raise MtnlgError(
                f"{self.source} has the label {unknown[0][:40]!r}, and the model {known}. Use the same labels in both."
            )
        return [indices[example.label] for example in self.examples]


def _match(names: Iterable[str], labels: Sequence[str]) -> dict[str, float]:
    """The target of each name that has one."""
    if len(labels) == 1:
        return {name: float(name) for name in names if NUMBER.fullmatch(name)}
    exact: dict[str, float] = {label: index for index, label in enumerate(labels)}
    folded = {class_key(label).casefold(): index for label, index in exact.items()}
    names = list(names)
    indices = {name: exact.get(name, folded[key]) for name in names if (key := class_key(name).casefold()) in folded}
    if indices or any(map(NUMBER.fullmatch, labels)):
        return indices
    numbered = {str(index): index for index in range(len(labels))}
    return {name: numbered[name] for name in names if name in numbered}


def read_labelled(path: Path, columns: Columns | None = None, version_1: bool = False) -> Labelled:
    columns = columns or Columns()
    if version_1:
        return labelled_records(path, version_1_records(path, _cola_header(path)), columns, version_1=True)
    records = list(open_records(path, filter(None, columns)))
    return labelled_records(path, records, columns, class_names(path))


def open_records(path: Path, columns: Iterable[str] = ()) -> Iterator[Record]:
    """`read_records`, knowing GLUE's column names as well as `columns`."""
    names = [*columns, *chain.from_iterable(_TEXT_COLUMNS), *_LABEL_COLUMNS]
    return read_records(path, names, header=_cola_header(path))


def has_usual_columns(names: Iterable[str]) -> bool:
    spelled = {name.lower() for name in names}
    return any(map(spelled.issuperset, _TEXT_COLUMNS)) and not spelled.isdisjoint(_LABEL_COLUMNS)


def join(files: Sequence[Labelled], source: str) -> Labelled:
    """The examples of several files. Where some name their classes, a number in the others is one of those."""
    declared = {file.classes for file in files if file.classes}
    classes = declared.pop() if len(declared) == 1 else ()
    indices = _match({name for file in files if not file.classes for name in file.counts}, classes) if classes else {}
    examples = [
        example._replace(label=classes[int(indices[example.label])]) if example.label in indices else example
        for file in files
        for example in file.examples
    ]
    if len({example.pair is None for example in examples}) > 1:
        raise MtnlgError("some files have one text in each example, and some have two. Give all the same columns.")
    return replace(
        files[0],
        source=source,
        examples=examples,
        columns=tuple(dict.fromkeys(name for file in files for name in file.columns)),
        unread=tuple(dict.fromkeys(name for file in files for name in file.unread)),
        classes=classes if {example.label for example in examples} <= set(classes) else (),
    )


def labelled_records(
    source: Path,
    records: Sequence[Record],
    columns: Columns,
    declared: dict[str, tuple[str, ...]] | None = None,
    version_1: bool = False,
) -> Labelled:
    """`declared` has the names of the numbers in some columns."""
    if not records:
        raise MtnlgError(f"{source} has no examples. Give a header and rows, or a JSON object on each line.")
    names = list(dict.fromkeys(name for record in records for name in record.fields))
    first, second, label = _find_columns(source, names, columns)
    classes = (declared or {}).get(label, ())

    def to_example(row: Row) -> Example:
        name = _class_name(row[label], classes) if classes else _label(row[label], label, version_1)
        return Example(text(row, first), None if second is None else text(row, second), name)

    examples = convert_records(records, to_example)
    if not classes:
        _check_labels(records, examples, version_1)
    read = tuple(filter(None, (first, second, label)))
    unread = tuple(name for name in names if name not in read)
    metric = "matthews" if _COLA_COLUMNS[0] in names else None
    return Labelled(str(source), examples, metric, read, unread, classes, version_1)


def _check_labels(records: Sequence[Record], examples: Sequence[Example], version_1: bool) -> None:
    where = {example.label: record for record, example in zip(reversed(records), reversed(examples), strict=True)}
    seen = dict.fromkeys(example.label for example in examples)
    if not version_1 and (marker := missing_marker(seen)):
        raise MtnlgError(
            f"{where[marker].where}: the label {marker[:40]!r} marks a missing value. "
            "Fill it in, or remove the example. If it is a class, rename it."
        )
    if stray := malformed_number(seen):
        raise MtnlgError(
            f"{where[stray].where}: the label {stray[:40]!r} stands where a number should. "
            "Write one number, as in 2 or 3.5, or remove the example."
        )
    if _ends_in_total(examples):
        raise MtnlgError(f"{records[-1].where}: this is a spreadsheet's total, not an example. Remove it.")


def _ends_in_total(examples: Sequence[Example]) -> bool:
    """A sum or a count of the rows above, which would become a class of its own, or a huge score."""
    *above, last = examples
    if not (above and _TOTAL.fullmatch(last.text.strip()) and NUMBER.fullmatch(last.label)):
        return False
    numbers = [float(example.label) for example in above if NUMBER.fullmatch(example.label)]
    total = float(last.label)
    return total not in numbers and (total == len(above) or math.isclose(total, sum(numbers), rel_tol=0.01))


def _cola_header(path: Path) -> list[str] | None:
    if file_format(path) in ("parquet", "arrow"):
        return None
    with open_text(path) as file:
        return _COLA_COLUMNS if _COLA_LINE.match(file.read(1000)) else None


def class_names(path: Path) -> dict[str, tuple[str, ...]]:
    """The names of each ClassLabel column, which `datasets` keeps in a Parquet or Arrow file's metadata."""
    if file_format(path) not in ("parquet", "arrow"):
        return {}
    metadata = schema_metadata(path)
    try:
        features = json.loads(metadata[b"huggingface"])["info"]["features"]
        return {
            column: tuple(map(tidy, feature["names"]))
            for column, whole in features.items()
            for feature in [whole[0] if isinstance(whole, list) else whole.get("feature", whole)]  # Or a list of them.
            if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
        }
    except (LookupError, TypeError, ValueError, AttributeError):  # Another program's file.
        return {}


def _class_name(value: object, classes: tuple[str, ...]) -> str:
    if value in classes:
        return str(value)
    if not isinstance(value, int | float) or value not in range(len(classes)):
        cause = "marks an example that has no label" if value in (-1, None) else "is not one of the file's classes"
        raise ValueError(f"the label {value!r:.40} {cause}")
    return classes[int(value)]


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


def _label(value: object, key: str, version_1: bool) -> str:
    """1, "1" and "1.0" are one label."""
    if isinstance(value, bool | int | float):
        value = json.dumps(value)
    if is_empty(value):
        raise ValueError(f"'{key}' is empty, so the example has no label")
    if isinstance(value, list):
        raise ValueError(f"'{key}' should be one label, not a list")
    name = text({key: tidy(value) if isinstance(value, str) and not version_1 else value}, key)
    return canonical_number(name.strip())
