"""Chooses among a data set's files: its records rather than their description, and one of its splits."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Literal

Split = Literal["train", "validation", "test"]

_RECORDS = re.compile(r"part-.*|.*\.(jsonl?|ndjson|[ct]sv|parquet|arrow)(\.gz|\.zstd?)?")
_CORPUS = re.compile(r"[^.]*|.*\.(txt|raw|tokens|bin|idx|train|valid|dev|test)(\.gz|\.zstd?)?")
# What the Hub, `datasets` and Spark put beside a data set's records.
_ABOUT_RECORDS = re.compile(
    r"(readme|licen[cs]e)(\.(md|txt))?|dataset_(infos?|dict)\.json|_(success|(common_)?metadata|(started|committed)_\d+)"
)
_BESIDE_ARROW = re.compile(r"state\.json|cache-[0-9a-f]{16}.*\.arrow")  # `map` leaves its results there.
# The words by which `datasets` knows a split.
_SPLIT_WORD = re.compile(
    r"(?<![a-z])(?:(?P<train>train(?:ing)?)|(?P<validation>valid(?:ation)?|val|dev)"
    r"|(?P<test>test(?:ing)?|eval(?:uation)?))(?![a-z])"
)


def without_descriptions(files: list[Path]) -> list[Path]:
    """Leaves out a README, a licence or a marker such as _SUCCESS, if it lies among records."""
    saved = {file.parent for file in files if file.suffix == ".arrow"}
    data = [
        file
        for file in files
        if not _ABOUT_RECORDS.fullmatch(file.name.lower())
        and not (file.parent in saved and _BESIDE_ARROW.fullmatch(file.name))
    ]
    return data if any(_RECORDS.fullmatch(file.name.lower()) for file in data) else files


def of_split(files: list[Path], wanted: Split) -> list[Path]:
    """The files of one split, if they hold a training split and another. Files of no split count as training's.

    A validation split and a test split stand in for each other.
    """
    splits = _splits(files) if files else {}
    found = set(splits.values())
    if "train" not in found or len(found) == 1:
        return files
    chosen = wanted if wanted in found else (found - {"train"}).pop()
    return [file for file in files if splits.get(file, "train") == chosen]


def _splits(files: list[Path]) -> dict[Path, str]:
    top = len(os.path.commonpath([file.absolute() for file in files]))
    names = {file: str(file.absolute())[top:].lower() for file in files}
    splits = {file: split for file, name in names.items() if (split := _split_of(name))}
    # Other files than records must be named alike, as wiki.train.raw and wiki.test.raw are and "blood test.txt" is not.
    stems = {file: re.sub(r"\d+", "", _SPLIT_WORD.sub("", names[file])) for file in splits}
    trained = {stems[file] for file, split in splits.items() if split == "train"}
    return {
        file: split
        for file, split in splits.items()
        if _RECORDS.fullmatch(name := file.name.lower()) or (_CORPUS.fullmatch(name) and stems[file] in trained)
    }


def _split_of(name: str) -> str | None:
    """The outermost folder or file name that names just one split decides."""
    for part in Path(name).parts:
        if len(named := {word.lastgroup for word in _SPLIT_WORD.finditer(part)}) == 1:
            return named.pop()
    return None


def left_out_note(files: list[Path], wanted: Split) -> list[str]:
    """A line about the files that `of_split` leaves out, if any."""
    others = sorted(set(files) - set(of_split(files, wanted)))
    more = f" and {len(others) - 1:,} more" if len(others) > 1 else ""
    return [f"left out as another split: {others[0]}{more}"] if others else []
