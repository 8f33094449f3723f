"""What `mtnlg-data inspect` shows."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path

from mtnlg.errors import MtnlgError
from mtnlg.text.tokenizer import Tokenizer
from mtnlg_data.dataset_cache import is_tokenized, require_same_tokenizer
from mtnlg_data.indexed_dataset import IndexedDataset
from mtnlg_data.manifest import TOKENIZER_FOLDER, find_manifest, read_manifest

_DEFAULT_DOCUMENTS = 3
_DEFAULT_TOKENS = 100


def inspect(path: Path, tokenizer_name: str | None, documents: Sequence[int]) -> Iterator[str]:
    """Lines about a dataset, or about each dataset of a curated blend. Named `documents` are shown whole."""
    file = find_manifest(path)
    if file is None:
        if not is_tokenized(path):
            raise MtnlgError(f"{path} is neither a .bin/.idx dataset nor a curated folder. Check the path.")
        yield from _describe(IndexedDataset(path), tokenizer_name, documents)
        return
    manifest = read_manifest(file)
    if not manifest.tokenized:
        raise MtnlgError(f"{file.parent} was curated with no tokenizer, so it holds JSON Lines. Read those as text.")
    for member in manifest.sources:
        yield f"{'Source':<11}{member.name}, {manifest.share_of(member):.1%} of the blend"
        yield from _describe(IndexedDataset(manifest.path_of(member, file.parent)), tokenizer_name, documents)
        yield ""


def _describe(dataset: IndexedDataset, tokenizer_name: str | None, documents: Sequence[int]) -> Iterator[str]:
    count, sidecar = len(dataset), dataset.sidecar
    for number in documents:
        if not 0 <= number < count:
            raise MtnlgError(f"{dataset.prefix} has no document {number}. Choose from 0 to {count - 1}.")
    tokenizer_name, tokenizer = _find_tokenizer(dataset, tokenizer_name)
    recorded = sidecar and f"{sidecar.tokenizer_fingerprint}, {sidecar.vocab_size:,} tokens, end token {sidecar.eos_id}"
    facts = {
        "Dataset": str(dataset.prefix),
        "Examples" if dataset.holds_examples else "Documents": f"{count:,}",
        "Tokens": f"{len(dataset.tokens):,} as {dataset.tokens.dtype.name}, {len(dataset.tokens) / count:,.1f} each",
        "Tokenizer": recorded or "not recorded",
        "Text": f"decoded with {tokenizer_name}" if tokenizer else "shown as ids; pass --tokenizer to decode them",
    }
    yield from (f"{label:<11}{value}" for label, value in facts.items())
    for number in documents or range(min(count, _DEFAULT_DOCUMENTS)):
        ids = dataset[number]
        shown = ids if documents else ids[:_DEFAULT_TOKENS]
        if tokenizer:
            dataset.require_in_vocabulary(shown, tokenizer.vocab_size)
        text = tokenizer.decode(shown.tolist()) if tokenizer else " ".join(map(str, shown.tolist()))
        yield f"\nDocument {number}, {len(ids):,} tokens"
        yield textwrap.indent(text + " ..." * (len(shown) < len(ids)), "    ")


def _find_tokenizer(dataset: IndexedDataset, name: str | None) -> tuple[str | None, Tokenizer | None]:
    """The named tokenizer, or else one beside the dataset with a matching fingerprint."""
    if name:
        tokenizer = Tokenizer.load(name)
        require_same_tokenizer(dataset, tokenizer)
        return name, tokenizer
    for folder in (Path(f"{dataset.prefix}.tokenizer"), dataset.prefix.parent / TOKENIZER_FOLDER):
        if dataset.sidecar and Tokenizer.present_in(folder):
            tokenizer = Tokenizer.load(folder)
            if tokenizer.accepts(dataset.sidecar.tokenizer_fingerprint):
                return str(folder), tokenizer
    return None, None
