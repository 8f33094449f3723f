"""Turns documents into a dataset or a vocabulary, in bounded memory."""

from __future__ import annotations

import os
import re
from array import array
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from mtnlg.errors import MtnlgError
from mtnlg.text.tokenizer import Tokenizer
from mtnlg_data.chat_format import ChatFormat
from mtnlg_data.conversations import ConversationReader
from mtnlg_data.documents import DocumentReader, in_blocks
from mtnlg_data.indexed_dataset import DatasetWriter
from mtnlg_data.word_cache import WordCache, splits_at_spaces

_WORRYING_UNKNOWN_SHARE = 0.01
_BATCH_CHARACTERS = 1 << 20
_BATCH_PIECES = 4096
_BATCH_CONVERSATIONS = 64
_BATCHES_IN_FLIGHT = 2
_MOST_THREADS_FOR_LOOKUP = 4
_MARGIN = 256  # Characters on each side of a cut; far longer than a token.
_CUTS_TRIED_PER_BLOCK = 32
_WORD_END = re.compile(r"(?<=[^\W_])(?=\W)")
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Totals:
    documents: int
    tokens: int
    unknown_tokens: int
    reply_tokens: int | None = None  # None for text.


class _Piece(NamedTuple):
    text: str
    repeated_ids: int  # Those of the margin that this piece shares with the one before.
    ends_document: bool


def write_dataset(
    documents: DocumentReader | ConversationReader,
    tokenizer: Tokenizer,
    prefix: Path,
    progress: Callable[[int, int], None] | None = None,
) -> Totals:
    """Write each document and one end token, or each example. `progress` is told the documents and tokens so far."""
    eos_id = require_end_token(tokenizer)
    if isinstance(documents, ConversationReader):
        return _write_examples(documents, ChatFormat(tokenizer), prefix, progress)
    unknown_tokens = 0
    with DatasetWriter(prefix, tokenizer.fingerprint, tokenizer.vocab_size, eos_id) as writer:
        for ids, lengths in Encoder(tokenizer, len(os.sched_getaffinity(0))).encode(documents):
            writer.extend(ids)
            writer.index_documents(lengths)
            unknown_tokens += count_unknown(ids, tokenizer)
            if progress:
                progress(writer.documents, writer.tokens)
    return Totals(writer.documents, writer.tokens, unknown_tokens)


def require_end_token(tokenizer: Tokenizer) -> int:
    if tokenizer.eos_id is None:
        raise MtnlgError("The tokenizer has no token to end documents with. Set eos_token in tokenizer_config.json.")
    return tokenizer.eos_id


def count_unknown(ids: Sequence[int] | np.ndarray, tokenizer: Tokenizer) -> int:
    # GPT-2 names its end token as the unknown token too, but never needs one.
    if tokenizer.unk_id in (None, tokenizer.eos_id):
        return 0
    return int(np.count_nonzero(np.asarray(ids) == tokenizer.unk_id))


def unknown_doubt(share: float) -> str:
    """To follow a share of unknown tokens; empty for a small one. Such text trains without an error."""
    return " (that is many: does the tokenizer suit this text?)" if share > _WORRYING_UNKNOWN_SHARE else ""


class Encoder:
    def __init__(self, tokenizer: Tokenizer, threads: int = 1) -> None:
        """`threads` is how many the tokenizer has. With many, they outrun the one that would look words up."""
        self.tokenizer, self._eos_id = tokenizer, require_end_token(tokenizer)
        looks_up = threads <= _MOST_THREADS_FOR_LOOKUP and splits_at_spaces(tokenizer)
        self._cache = WordCache(tokenizer) if looks_up else None
        self._overlap = threads > 1

    def encode(self, documents: Iterable[Iterable[str]]) -> Iterator[tuple[np.ndarray, list[int]]]:
        """Runs of ids with their end tokens, each with the lengths of the documents that end in it."""
        batches = _batches(piece for blocks in documents for piece in _pieces(blocks, self.tokenizer))
        length = 0
        for batch, encoded in _map_ahead(self._ids, batches) if self._overlap else map(self._ids, batches):
            run, lengths = array("I"), []
            for piece, ids in zip(batch, encoded, strict=True):
                del ids[: piece.repeated_ids]
                run += ids
                length += len(ids)
                if piece.ends_document:
                    run.append(self._eos_id)
                    lengths.append(length + 1)
                    length = 0
            yield np.asarray(run), lengths

    def tokens_lost(self, before: Sequence[str], after: Sequence[str]) -> int:
        """When some documents are replaced with others. A small edit to a long one is quick to count."""
        divides = bool(self._cache and after)
        counts = Counter(_sentences(before) if divides else before)
        counts.subtract(_sentences(after) if divides else after)
        changed = {text: count for text, count in counts.items() if count}
        lengths = (length for _, run in self.encode(map(in_blocks, changed)) for length in run)
        lost = sum(count * (length - 1) for count, length in zip(changed.values(), lengths, strict=True))
        return lost + len(before) - len(after)  # The end tokens.

    def _ids(self, batch: list[_Piece]) -> tuple[list[_Piece], list[array[int]]]:
        texts = [piece.text for piece in batch]
        if self._cache:
            return batch, self._cache.encode_batch(texts)
        return batch, [array("I", ids) for ids in self.tokenizer.encode_batch(texts)]


def learn_vocabulary(documents: Iterable[Iterable[str]], vocab_size: int) -> Tokenizer:
    return Tokenizer.train_bpe(chain.from_iterable(documents), vocab_size)


def _write_examples(
    reader: ConversationReader,
    chat: ChatFormat,
    prefix: Path,
    progress: Callable[[int, int], None] | None,
) -> Totals:
    tokenizer, conversations = chat.tokenizer, reader.read(chat.turns)
    unknown_tokens = reply_tokens = 0
    with DatasetWriter(prefix, tokenizer.fingerprint, tokenizer.vocab_size, chat.end_id, chat.fingerprint) as writer:
        while batch := list(islice(conversations, _BATCH_CONVERSATIONS)):
            for runs in chat.examples(batch):
                writer.add_example(runs)
                reply_tokens += sum(map(len, runs[1::2]))
                unknown_tokens += sum(count_unknown(run, tokenizer) for run in runs)
            if progress:
                progress(writer.documents, writer.tokens)
    return Totals(writer.documents, writer.tokens, unknown_tokens, reply_tokens)


def _sentences(texts: Iterable[str]) -> Iterator[str]:
    """Cut before each space that follows a full stop, which changes no id where words are looked up."""
    for text in texts:
        runs = text.split(". ")
        yield from (" " * (number > 1) + run + "." * (number < len(runs)) for number, run in enumerate(runs, 1))


def _pieces(blocks: Iterable[str], tokenizer: Tokenizer) -> Iterator[_Piece]:
    """Cut a document so that the pieces' ids add up to those of the whole.

    Each piece repeats the end of the one before, because some tokenizers treat the start of a text specially.
    """
    text, repeated_ids = "", 0
    for block in blocks:
        start = len(text)
        text += block
        if start and (found := _find_cut(text, start, tokenizer)):
            cut, margin_ids = found
            yield _Piece(text[:cut], repeated_ids, False)
            text, repeated_ids = text[cut - _MARGIN :], margin_ids
    yield _Piece(text, repeated_ids, True)


def _find_cut(text: str, start: int, tokenizer: Tokenizer) -> tuple[int, int] | None:
    """A word's end that no token spans, and the number of ids in the margin before it."""
    for word_end in islice(_WORD_END.finditer(text, max(start, _MARGIN), len(text) - _MARGIN), _CUTS_TRIED_PER_BLOCK):
        cut = word_end.start()
        before = tokenizer.encode(text[cut - _MARGIN : cut])
        if tokenizer.encode(text[cut - _MARGIN : cut + _MARGIN])[: len(before)] == before:
            return cut, len(before)
    return None


def _batches(pieces: Iterable[_Piece]) -> Iterator[list[_Piece]]:
    batch: list[_Piece] = []
    characters = 0
    for piece in pieces:
        batch.append(piece)
        characters += len(piece.text)
        if characters >= _BATCH_CHARACTERS or len(batch) >= _BATCH_PIECES:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch


def _map_ahead(function: Callable[[_Item], _Result], items: Iterable[_Item]) -> Iterator[_Result]:
    """The tokenizer's threads have the next batch in hand while Python reads and writes."""
    with ThreadPoolExecutor(_BATCHES_IN_FLIGHT) as threads:
        started: deque[Future[_Result]] = deque()
        for item in items:
            started.append(threads.submit(function, item))
            if len(started) > _BATCHES_IN_FLIGHT:
                yield started.popleft().result()
        yield from (future.result() for future in started)
