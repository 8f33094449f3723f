"""Opens a source of training data as documents or as fine-tuning examples, by what its records hold."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from mtnlg.errors import MtnlgError
from mtnlg_data import first_rules
from mtnlg_data.documents import FIRST_RULES, RULES, DocumentReader, Reader
from mtnlg_data.records.examples import example_keys, read_example, refuse_preferences
from mtnlg_data.records.fields import BadRecord, Fields, Lookup
from mtnlg_data.records.files import find_files, text_chunks
from mtnlg_data.records.messages import Conversation, ExampleKeys
from mtnlg_data.records.reader import file_format, read_records
from mtnlg_data.records.splits import Split

_Item = TypeVar("_Item")


@dataclass(frozen=True)
class Keys:
    """Which keys of a file's records to read. If none is named, the first record decides."""

    text: str | None = None
    messages: str | None = None
    prompt: str | None = None
    reply: str | None = None
    rules: int = RULES  # The version of the reading rules. A run keeps the one that it began with.
    split: Split = "train"  # Of a folder or a glob that holds several.

    @property
    def of_examples(self) -> ExampleKeys:
        return ExampleKeys(self.messages, self.prompt, self.reply)

    @property
    def name_examples(self) -> bool:
        return any(self.of_examples)

    @property
    def columns(self) -> list[str]:
        return list(filter(None, (self.text, *self.of_examples)))


USUAL_KEYS = Keys()


def open_reader(
    paths: Sequence[str | Path], keys: Keys = USUAL_KEYS, skip_bad: bool = False
) -> DocumentReader | ConversationReader:
    """Each of `paths` is a file, a folder or a glob."""
    if keys.messages and (keys.prompt or keys.reply):
        raise MtnlgError("A file is read either as messages or as prompts and replies. Name the keys of one kind.")
    if keys.name_examples and keys.text not in (None, "text"):
        raise MtnlgError("A file is read either as text or as examples. Name the keys of one kind.")
    files = [file for path in paths for file in find_files(path, keys.split)]
    if index := next((file for file in files if file.suffix == ".idx" and file.with_suffix(".bin") in files), None):
        raise MtnlgError(
            f"{index.with_suffix('')} is already tokenized. Name each such dataset as a source of its own."
        )
    found = {file: _example_keys(file, keys) for file in files}
    examples = {file: named for file, named in found.items() if named}
    if not examples:
        return DocumentReader(files, keys.text, skip_bad, keys.rules)
    if text := [file for file in files if file not in examples and _has_content(file)]:
        raise MtnlgError(f"{next(iter(examples))} holds examples, and {text[0]} does not. Make a source of each kind.")
    return ConversationReader([file for file in files if file in examples], examples, keys, skip_bad)


class ConversationReader(Reader):
    def __init__(self, paths: Iterable[Path], keys: dict[Path, ExampleKeys], named: Keys, skip_bad: bool) -> None:
        """`keys` are those of each file's first record, and `named` the user's."""
        super().__init__(paths, skip_bad, named.rules, named.columns)
        self.keys, self.named = keys, named.of_examples

    def __iter__(self) -> Iterator[Iterable[str]]:
        """Each conversation's texts, in the form that `DocumentReader` yields, for training a vocabulary."""
        return self.read(lambda conversation: list(_texts(conversation)))

    def read(self, convert: Callable[[Conversation], _Item]) -> Iterator[_Item]:
        """A conversation that `convert` refuses is a bad record."""

        def converted(fields: Fields, keys: ExampleKeys) -> _Item | None:
            conversation = self._conversation(fields, keys)
            return convert(conversation) if conversation else None

        return self._from_all_files(lambda path: self._records(path, lambda row: converted(row, self.keys[path])))

    def _conversation(self, fields: Fields, keys: ExampleKeys) -> Conversation | None:
        if self.rules == FIRST_RULES:
            return first_rules.conversation(fields, keys)
        record, unread = Lookup(fields), list[str]()
        conversation = read_example(record, example_keys(record, self.named) or keys, unread)
        refuse_preferences(record, any(self.named))
        self._note_unread(unread)
        for message in conversation.messages if conversation else ():
            self._checked_form(message["content"])
        return conversation


def _example_keys(path: Path, keys: Keys) -> ExampleKeys | None:
    """None for a file of documents."""
    if keys.rules == FIRST_RULES:
        return first_rules.example_keys(path, keys.text or "text", keys.of_examples)
    if keys.text and not keys.name_examples:
        return None
    if file_format(path, keys.columns) == "text":
        if keys.name_examples and _has_content(path):
            raise MtnlgError(f"{path} is plain text, so it has no keys to name. Give JSON, CSV, TSV or Parquet.")
        return None
    for record in read_records(path, keys.columns, on_bad=lambda _: None):
        try:
            found = example_keys(fields := Lookup(record.fields), keys.of_examples)
            if found and not keys.name_examples:
                refuse_preferences(fields, keys_are_named=False)
        except BadRecord as cause:
            raise MtnlgError(f"{record.where}: {cause}") from None
        return found
    return None


def _has_content(path: Path) -> bool:
    """Spark and other writers of shards leave empty ones."""
    if file_format(path) == "text":
        return any(chunk.strip() for chunk in text_chunks(path))
    return any(read_records(path))


def _texts(conversation: Conversation) -> Iterator[str]:
    for message in conversation.messages:
        yield from (message[key] for key in ("reasoning_content", "content") if key in message)
        yield from (json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", ()))
    yield from (json.dumps(tool["function"], ensure_ascii=False) for tool in conversation.tools)
