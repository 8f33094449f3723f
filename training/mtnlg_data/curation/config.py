"""The keys of a curation config, with their types and defaults."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BaseModel, BeforeValidator, Field, ValidationError, model_validator

from mtnlg.errors import MtnlgError, suggestion
from mtnlg.utils.files import user_path
from mtnlg.utils.validation import Amount, Count, Text, Whole, describe
from mtnlg.utils.yaml_file import parse_yaml, yaml_text
from mtnlg_data.manifest import SourceName, Weight

_LONGEST_DOCUMENT = 1 << 26
_LISTED = BeforeValidator(lambda value: value if isinstance(value, list) else [value])
_SWITCH = BeforeValidator(lambda value: {} if value is True else None if value is False else value)
_INT_AS_TEXT = BeforeValidator(lambda value: str(value) if type(value) is int else value)  # A source may be named 2024.
Location = Annotated[Text, _INT_AS_TEXT]
Paths = Annotated[list[Location], Field(min_length=1), _LISTED]
Share = Annotated[Amount, Field(le=1)]
Line = Annotated[str, Field(pattern=r"^[^\x00-\x1f]*$"), _INT_AS_TEXT]
Filter = Literal["repair", "cleanup", "language", "quality"]
STAGES = ("extract", *get_args(Filter), "exact_duplicates", "near_duplicates", "decontaminate")


class _Keys(BaseModel, extra="forbid", frozen=True):
    @model_validator(mode="before")
    @classmethod
    def _known(cls, given: Any) -> Any:
        known = cls.model_fields
        if not isinstance(given, dict):
            raise ValueError(f"should be a mapping with keys from: {', '.join(known)}")
        if unknown := [f"unknown key '{key}'. {suggestion(key, known)}" for key in given if key not in known]:
            raise ValueError(" ".join(unknown))
        return given


class Source(_Keys):
    path: Paths
    name: Annotated[SourceName, _INT_AS_TEXT]
    weight: Weight | None = None
    text_key: Text = "text"
    skip: Annotated[list[Filter], _LISTED] = []


def _named(given: Any) -> Any:
    """A path is short for a mapping, and the name follows from the first path."""
    given = {"path": given} if isinstance(given, str) else given
    if not isinstance(given, dict) or "name" in given:
        return given
    path = given.get("path")
    first = Path(str(path[0] if isinstance(path, list) and path else path))
    words = (re.findall(r"[A-Za-z0-9][A-Za-z0-9_-]*", part.partition(".")[0]) for part in reversed(first.parts))
    return given | {"name": "-".join(next(filter(None, words), ["corpus"]))[:100]}


class Language(_Keys):
    keep: Annotated[list[Text], Field(min_length=1), _LISTED] = ["en"]
    min_share: Annotated[Share, Field(gt=0)] = 0.5


class Quality(_Keys):
    good: Paths | None = None
    bad: Paths | None = None
    text_key: Text = "text"
    samples: Annotated[Count, Field(ge=5)] = 5000
    model: Location | None = None
    alpha: Amount = 3.0

    @model_validator(mode="after")
    def _has_one_origin(self) -> Self:
        if (self.good or self.bad) if self.model else not (self.good and self.bad):
            raise ValueError("give either `good` and `bad` samples to train on, or a trained `model`")
        return self


class NearDuplicates(_Keys):
    similarity: Share = 0.8
    words: Annotated[Count, Field(le=64)] = 5
    bands: Annotated[Count, Field(le=256)] = 20
    rows: Annotated[Count, Field(le=64)] = 13


class Decontaminate(_Keys):
    tasks: Paths
    words: Annotated[Count, Field(le=64)] = 13
    min_words: Count = 8
    margin: Annotated[Whole, Field(le=_LONGEST_DOCUMENT)] = 200
    min_piece: Whole = 200
    max_cuts: Whole = 10
    common: Annotated[Count, Field(ge=2)] | None = 10

    @property
    def lengths(self) -> range:
        return range(min(self.min_words, self.words), self.words + 1)


class Ray(_Keys):
    address: Text | None = None
    memory_gb: Count = 2


class Slurm(_Keys):
    partition: Line | None = None
    time: Line = "24:00:00"
    memory_gb: Count = 2
    options: dict[Annotated[str, Field(pattern=r"^[a-z][a-z-]*$")], Line] = {}


class Config(_Keys):
    out: Location
    sources: Annotated[list[Annotated[Source, BeforeValidator(_named)]], Field(min_length=1), _LISTED]
    skip_bad: bool = False
    max_characters: Annotated[Count, Field(ge=100, le=_LONGEST_DOCUMENT)] = 4_000_000
    seed: Annotated[Whole, Field(lt=1 << 63)] = 1

    extract: bool = True
    repair: bool = False
    cleanup: bool = False
    language: Annotated[Language | None, _SWITCH] = None
    quality: Annotated[Quality | None, _SWITCH] = None
    exact_duplicates: bool = False
    near_duplicates: Annotated[NearDuplicates | None, _SWITCH] = None
    decontaminate: Annotated[Decontaminate | None, _SWITCH] = None
    tokenizer: Location | None = None
    training_tokens: Count | None = None

    executor: Literal["local", "ray", "slurm"] = "local"
    workers: Count | None = None
    ray: Ray = Ray()
    slurm: Slurm = Slurm()

    def applies(self, stage: str, source: Source) -> Any:
        """The stage's settings, if it is on for this source."""
        return stage not in source.skip and getattr(self, stage)

    @model_validator(mode="after")
    def _sources_agree(self) -> Self:
        names = [source.name for source in self.sources]
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise ValueError(f"sources: two are named '{twice}'. Give each its own `name`.")
        weights = [source.weight for source in self.sources]
        if None in weights and set(weights) != {None}:
            raise ValueError("sources: give every source a weight, or none, which weighs them by size.")
        if set(weights) == {0}:
            raise ValueError("sources: every weight is 0. Give at least one a weight above 0.")
        if self.training_tokens and not self.tokenizer:
            raise ValueError("training_tokens: epochs can be counted only with a `tokenizer`. Name one.")
        return self


def read_config(path: Path, flags: dict[str, Any]) -> Config:
    path = user_path(path)
    if not path.exists() or path.is_dir():
        raise MtnlgError(f"{path} is not a file. Name a curation config, such as examples/curate.yaml.")
    errors: list[str] = []
    values = parse_yaml(yaml_text(path, "a config. Name data files inside it, under `sources`."), str(path), errors)
    if not isinstance(values, dict):
        raise MtnlgError(f"{path} must hold `key: value` lines, such as `sources: [crawl/]`.")
    # A stage whose keys are all commented out has no value, which must not be taken for false.
    errors += [f"{stage}: it has no value. Write true or false." for stage in STAGES if values.get(stage, 0) is None]
    if errors:
        raise MtnlgError(f"{path}: {' '.join(errors)}")
    try:
        return Config.model_validate(values | flags)
    except ValidationError as error:
        raise MtnlgError(f"{path}: {describe(error)}") from None
