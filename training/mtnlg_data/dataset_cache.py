"""Turns a recipe's data sources into .bin/.idx datasets, tokenizing text once into a cache."""

from __future__ import annotations

import hashlib
import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain
from pathlib import Path

import xxhash

from mtnlg.errors import MtnlgError
from mtnlg.text.tokenizer import Tokenizer
from mtnlg.utils.files import atomic_write, read_optional_object
from mtnlg.utils.locks import locked
from mtnlg.utils.os_errors import explain
from mtnlg_data.chat_format import ChatFormat
from mtnlg_data.conversations import USUAL_KEYS, ConversationReader, Keys, open_reader
from mtnlg_data.documents import FIRST_RULES, DocumentReader
from mtnlg_data.indexed_dataset import EXAMPLES_VERSION, TEXT_VERSION, IndexedDataset, dataset_files, dataset_prefix
from mtnlg_data.records.files import find_files, text_chunks
from mtnlg_data.tokenizing import write_dataset


def is_tokenized(path: str | Path) -> bool:
    """Whether `path` names a .bin/.idx dataset rather than text."""
    path = Path(path)
    return dataset_prefix(path) != path or (not path.is_file() and any(file.exists() for file in dataset_files(path)))


def check_source(path: str | Path, keys: Keys | None = None) -> str | None:
    """The error that a source's first records show, if any. Records are checked only if `keys` is given."""
    path = Path(path)
    try:
        if is_tokenized(path):
            IndexedDataset(path)
            return f"{path} is already tokenized, so it has no keys to name." if keys and keys.name_examples else None
        if keys is not None:
            next(iter(open_reader([path], keys)))
        elif not any(chunk.strip() for file in find_files(path) for chunk in text_chunks(file)):
            return f"There is no text in {path}. Give a file that holds some."
    except (MtnlgError, OSError) as error:
        return explain(error)
    return None


def holds_examples(path: str | Path, keys: Keys = USUAL_KEYS) -> bool:
    """Whether a source is for fine-tuning on replies."""
    if is_tokenized(path):
        return IndexedDataset(path).holds_examples
    return isinstance(open_reader([path], keys), ConversationReader)


def prepare(path: str | Path, tokenizer: Tokenizer, cache_dir: str | Path, keys: Keys = USUAL_KEYS) -> Path:
    """The prefix of a dataset with the tokens of a file, folder or glob, read by the rules of `keys.rules`.

    Text is tokenized once, however many processes ask at once.
    """
    if is_tokenized(path):
        dataset = IndexedDataset(path)
        require_same_tokenizer(dataset, tokenizer)
        return dataset.prefix
    documents = open_reader([path], keys)
    ending = ChatFormat(tokenizer).fingerprint if isinstance(documents, ConversationReader) else tokenizer.eos_id
    prefix = Path(cache_dir) / f"tokens-{_cache_key([documents], tokenizer.fingerprint, ending)}"
    files = (*dataset_files(prefix), _notes_file(prefix))
    if all(map(Path.exists, files)):  # With no lock, so that a cache that is full or read-only still serves.
        return prefix
    with _locked(prefix):
        if not all(map(Path.exists, files)):
            write_dataset(documents, tokenizer, prefix)
            with atomic_write(_notes_file(prefix), locked=True) as file:
                file.write(json.dumps({"notes": documents.notes}).encode())
    return prefix


def reading_notes(prefix: Path) -> list[str]:
    """What reading a source left out, such as keys that were not read. `prefix` is what `prepare` returned."""
    return list(read_optional_object(_notes_file(prefix)).get("notes", ()))


def train_vocabulary(
    paths: Sequence[str | Path],
    vocab_size: int,
    cache_dir: str | Path,
    keys: Sequence[Keys] | None = None,
    wordpiece: bool = False,
) -> Tokenizer:
    """A byte-level BPE for these files, or BERT's WordPiece. The same text always gives the same one."""
    for path in paths:
        if is_tokenized(path):
            raise MtnlgError(f"{path} is already tokenized, so it cannot train a vocabulary. Name its tokenizer.")
    readers = [open_reader([path], named) for path, named in zip(paths, keys or [USUAL_KEYS] * len(paths), strict=True)]
    folder = Path(cache_dir) / f"{'wordpiece' if wordpiece else 'vocabulary'}-{_cache_key(readers, vocab_size)}"
    with _locked(folder):
        if not folder.exists():
            partial = Path(f"{folder}.partial")
            if wordpiece:
                learned = Tokenizer.train_wordpiece(lambda: chain.from_iterable(chain(*readers)), vocab_size)
            else:
                learned = Tokenizer.train_bpe(chain.from_iterable(chain(*readers)), vocab_size)
            learned.save(partial)
            partial.rename(folder)
    return Tokenizer.load(folder)


def require_same_tokenizer(dataset: IndexedDataset, tokenizer: Tokenizer) -> None:
    sidecar = dataset.sidecar
    if sidecar is None:
        dataset.require_in_vocabulary(dataset.probe(), tokenizer.vocab_size)
    elif not tokenizer.accepts(sidecar.tokenizer_fingerprint):
        raise MtnlgError(
            f"{dataset.prefix} was made with another tokenizer ({sidecar.tokenizer_fingerprint[:8]}, "
            f"{sidecar.vocab_size:,} tokens) than this one ({tokenizer.fingerprint[:8]}, {tokenizer.vocab_size:,}). "
            "Use that tokenizer, or tokenize the text again."
        )
    elif dataset.holds_examples:
        if sidecar.chat_format != ChatFormat(tokenizer).fingerprint:
            raise MtnlgError(
                f"{dataset.prefix} was made with another chat template or other special tokens than this tokenizer's. "
                "Use the tokenizer that made it, or tokenize the examples again."
            )
    elif sidecar.eos_id != tokenizer.eos_id:
        raise MtnlgError(
            f"{dataset.prefix} ends its documents with id {sidecar.eos_id}, but this tokenizer uses "
            f"{tokenizer.eos_id}. Use the tokenizer that made it, or tokenize the text again."
        )


def _notes_file(prefix: Path) -> Path:
    return Path(f"{prefix}.notes.json")


def _cache_key(readers: Sequence[DocumentReader | ConversationReader], *settings: str | int | None) -> str:
    """Under the first rules it is the key that it always was, so a resumed run finds its tokens."""

    def how_read(reader: DocumentReader | ConversationReader, path: Path) -> object:
        form = reader.format_of(path)
        if isinstance(reader, DocumentReader):
            keys: object = None if form == "text" else reader.text_key
        elif reader.rules == FIRST_RULES:
            keys = [EXAMPLES_VERSION, "text", *reader.keys[path]]
        else:
            keys = reader.named
        return keys if reader.rules == FIRST_RULES else {"rules": reader.rules, "format": form, "keys": keys}

    files = [(_content_hash(path), how_read(reader, path)) for reader in readers for path in reader.paths]
    return xxhash.xxh3_128_hexdigest(json.dumps([TEXT_VERSION, settings, files]).encode())


def _content_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


@contextmanager
def _locked(entry: Path) -> Iterator[None]:
    def notify() -> None:
        print(f"Waiting for another process that is writing {entry}", file=sys.stderr)

    with ExitStack() as stack:
        try:
            # Not the entry's own name, which `DatasetWriter` locks.
            stack.enter_context(locked(Path(f"{entry}.entry"), on_wait=notify))
        except OSError as error:
            message = f"Cannot write to the data cache {entry.parent} ({error.strerror}). Set data_cache to another."
            raise MtnlgError(message) from error
        yield
