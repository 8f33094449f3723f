"""Turns a recipe's `data` and `validation_data` into token datasets, and weighs them."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from mtnlg.errors import MtnlgError
from mtnlg.text.tokenizer import Tokenizer
from mtnlg.utils.files import cache_folder, user_path
from mtnlg_data.bert.masked_lm import MaskedSource
from mtnlg_data.blend import Blend
from mtnlg_data.conversations import Keys
from mtnlg_data.dataset_cache import (
    check_source,
    holds_examples,
    is_tokenized,
    prepare,
    reading_notes,
    train_vocabulary,
)
from mtnlg_data.gpt_dataset import ExampleSource
from mtnlg_data.indexed_dataset import dataset_files, dataset_prefix
from mtnlg_data.manifest import blend_members, find_manifest
from mtnlg_data.records.files import find_files
from mtnlg_data.records.splits import Split, left_out_note, of_split
from mtnlg_train.config.encoder_tasks import require_plain_text
from mtnlg_train.config.recipe import DataSource, NewVocabulary, RawRecipe, Recipe
from mtnlg_train.job_model import InitialModel

_LARGEST_HASHED_BYTES = 1 << 30  # Of a dataset that came tokenized. A larger one is known by sampled tokens.


class Member(NamedTuple):
    """One source of the blend. An entry of `data` has several if it is a curated corpus or holds datasets."""

    entry: int
    path: str
    keys: Keys


@dataclass
class DataFiles:
    rules: int  # See `RunRecord`.
    members: list[Member] = field(default_factory=list)
    validation: Member | None = None
    notes: list[str] = field(default_factory=list)  # About the files that are left out.
    has_examples: bool = False  # Chats, or prompts and replies, among the members.

    def train_vocabulary(self, recipe: Recipe, size: int, wordpiece: bool) -> Tokenizer:
        paths, keys = [user_path(item.path) for item in self.members], [item.keys for item in self.members]
        return train_vocabulary(paths, size, _cache(recipe), keys, wordpiece)

    def tokenize(self, member: Member, recipe: Recipe, tokenizer: Tokenizer) -> Path:
        return prepare(user_path(member.path), tokenizer, _cache(recipe), member.keys)


def find_data(raw: RawRecipe, values: dict[str, Any], initial: InitialModel, rules: int) -> DataFiles:
    """Checks each source by its first records."""
    data = DataFiles(rules)
    sources: dict[int, DataSource] = {number: item for number, item in enumerate(values.get("data", [])) if item}
    if sources and all(source.weight == 0 for source in sources.values()):
        raw.errors.append("data: every weight is 0. Give at least one source a weight above 0.")
    validation = values.get("validation_data")
    data.notes = [note for source in sources.values() for note in _split_notes(source.path, "train")]
    data.notes += _split_notes(validation, "validation") if validation else []
    if values.get("task", True):  # Labelled files are read later, once the rest of the recipe is valid.
        files = {f"data.{number}": source.path for number, source in sources.items()}
        for key, name in (files | {"validation_data": validation}).items():
            if name:
                with raw.checking(key):
                    find_files(name)
        return data
    for number, source in sources.items():
        with raw.checking(f"data.{number}"):
            paths = _datasets_in(source.path) or [path for path, _ in blend_members(source.path, 1, alone=True)]
            keys = Keys(source.text_key, source.messages_key, source.prompt_key, source.reply_key, rules)
            data.members += [Member(number, path, keys) for path in paths]
    for member in data.members:
        key, source = f"data.{member.entry}", sources[member.entry]
        examples = _check(raw, key, member, values, initial)
        data.has_examples |= bool(examples)
        if source.skip_long and examples is False:
            raw.errors.append(f"{key}.skip_long: has no effect, as {member.path} holds text, not examples. Remove it.")
    if validation:  # It is read with the first source's keys that fit it.
        named = [*(member.keys for member in data.members), Keys(rules=rules)]
        choices = dict.fromkeys(replace(keys, split="validation") for keys in named)
        keys = next((keys for keys in choices if not check_source(user_path(validation), keys)), next(iter(choices)))
        data.validation = Member(0, validation, keys)
        _check(raw, "validation_data", data.validation, values, initial)
        if not raw.errors:
            raw.errors += _leaks(data.members, validation)
    return data


def blend_weights(entries: Sequence[DataSource], members: Sequence[Member], sizes: Sequence[int]) -> tuple[float, ...]:
    """Each member's weight. Entries without one count by size: beside weights, so that their own average 1."""
    sizes_of: list[list[int]] = [[] for _ in entries]
    for member, size in zip(members, sizes, strict=True):
        sizes_of[member.entry].append(size)
    unweighted = [sum(own) for entry, own in zip(entries, sizes_of, strict=True) if entry.weight is None]
    mixed = any(entry.weight for entry in entries)
    weights: list[float] = []
    for entry, own in zip(entries, sizes_of, strict=True):
        weight = sum(own) if entry.weight is None else entry.weight
        if mixed and entry.weight is None:
            weight = float(f"{weight * len(unweighted) / sum(unweighted):.6g}")
        parts = [part for _, part in blend_members(entry.path, weight, alone=len(entries) == 1)]
        weights += parts if len(parts) == len(own) else [weight * size / sum(own) for size in own]
    return tuple(weights)


def tokens_digest(member: Member, prefix: Path) -> str | None:
    """A hash of every token and boundary, where that costs no more than finding the text in the cache did."""
    tokens, _, index = dataset_files(prefix)
    if is_tokenized(user_path(member.path)) and tokens.stat().st_size > _LARGEST_HASHED_BYTES:
        return None
    digest = xxhash.xxh3_128()
    for path in (tokens, index):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, xxhash.xxh3_128).digest())
    return digest.hexdigest()


def source_notes(data: DataFiles, prefixes: Sequence[Path], blend: Blend, samples_left: int) -> Iterator[str]:
    """Each source's share, and how often the whole run passes over it."""
    yield from data.notes
    positions, total = blend.state()["positions"], sum(blend.weights)
    members = [*data.members, data.validation] if data.validation else data.members
    for member, prefix, source, weight in zip(members, prefixes, blend.sources, [*blend.weights, None], strict=False):
        size = f"{source.training_windows or source.validation_windows:,} sequences"
        summary = source.summary if isinstance(source, ExampleSource | MaskedSource) else size
        summary = "; ".join([summary, *reading_notes(prefix)])
        if weight is None:
            yield f"{member.path}: for validation; {summary}"
        else:
            epochs = (positions[source.identity] + samples_left * weight / total) / source.training_windows
            shown = f"{epochs:,.2f}" if epochs >= 0.1 else f"{epochs:.2g}"
            yield f"{member.path}: {100 * weight / total:.3g}% of the blend, {shown} epochs; {summary}"


def _cache(recipe: Recipe) -> Path:
    return user_path(recipe.data_cache) if recipe.data_cache else cache_folder("data")


def _split_notes(name: str, split: Split) -> list[str]:
    try:
        return [f"{name}: {note}" for note in left_out_note(find_files(name), split)]
    except (MtnlgError, OSError):  # A dataset's prefix, or an error that is reported elsewhere.
        return []


def _datasets_in(name: str) -> list[str]:
    """The .bin/.idx prefixes in a folder or a glob, unless it is a curated corpus."""
    path = user_path(name)
    if path.is_file() or find_manifest(path) or any(map(Path.exists, dataset_files(dataset_prefix(path)))):
        return []
    try:
        files = find_files(path)
    except MtnlgError:  # `check_source` reports it.
        return []
    prefixes = dict.fromkeys(dataset_prefix(file) for file in files if is_tokenized(file))
    own = {file for prefix in prefixes for file in (*dataset_files(prefix), Path(f"{prefix}.tokenizer"))}
    others = [file for file in files if file not in own and file.parent not in own]
    if prefixes and others:
        raise MtnlgError(f"{name} holds both tokenized datasets and {others[0]}. Name one kind, as in {path}/*.bin.")
    return [str(dataset_prefix(file)) for file in of_split([dataset_files(x)[0] for x in prefixes], "train")]


def _leaks(members: Sequence[Member], validation: str) -> Iterator[str]:
    """A folder or a glob of training files may take in the validation files unnoticed."""
    if not is_tokenized(user_path(validation)):
        held = {file.resolve() for file in find_files(validation, "validation")}
        for name in (member.path for member in members):
            if user_path(name).is_file() or is_tokenized(user_path(name)):
                continue
            if both := [file for file in find_files(name, "train") if file.resolve() in held]:
                yield f"validation_data: {both[0]} is in {name} too, so it would be trained on. Move it out."


def _check(raw: RawRecipe, key: str, member: Member, values: dict[str, Any], initial: InitialModel) -> bool | None:
    """Whether the source holds examples, or None if it cannot be used."""
    path = user_path(member.path)
    if error := check_source(path, member.keys):
        beside = raw.path.parent / path
        if not path.exists() and check_source(beside) is None:
            error += f" Paths start from the working folder; did you mean {beside}?"
        raw.errors.append(f"{key}: {error}")
        return None
    examples, is_encoder = holds_examples(path, member.keys), initial.config and initial.config.is_encoder
    if is_encoder and not is_tokenized(path):
        with raw.checking(key):
            require_plain_text(find_files(path, member.keys.split)[0], member.keys.text)
    if is_encoder and examples:
        raw.errors.append(f"{key}: {path} holds conversations, and BERT writes no replies. Give it text.")
        return None
    if is_tokenized(path) and initial.tokenizer:
        with raw.checking(key):
            prepare(path, initial.tokenizer, cache_folder("data"), member.keys)  # This only compares tokenizers.
    elif is_tokenized(path) and isinstance(values.get("tokenizer"), NewVocabulary):
        raw.errors.append(f"{key}: {path} is already tokenized. Name its tokenizer instead of training one.")
    return examples
