"""Turns documents into a dataset, in bounded memory."""

from __future__ import annotations

import os
import re
from array import array
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from mtnlg.errors import MtnlgError
from mtnlg.text.tokenizer import Tokenizer
from mtnlg.utils.progress import ProgressDisplay
from mtnlg_data.chat_format import ChatFormat
from mtnlg_data.conversations import ConversationReader
from mtnlg_data.documents import DocumentReader, in_batches, in_chunks
from mtnlg_data.indexed_dataset import DatasetWriter
from mtnlg_data.word_cache import WordCache, splits_at_spaces

_HIGH_UNKNOWN_FRACTION = 0.01
_BATCH_CHARACTERS = 1 << 20
_BATCH_SEGMENTS = 4096
_BATCH_CONVERSATIONS = 64
_BATCHES_IN_FLIGHT = 2
_MAX_THREADS_FOR_WORD_CACHE = 4
_MARGIN = 256  # Characters on each side of a cut; far longer than a token.
_CUTS_TRIED_PER_CHUNK = 32
_WORD_END = re.compile(r"(?<=[^\W_])(?=\W)")
_LONGEST_SEGMENT, _ANYWHERE = 1 << 19, re.compile("")
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class Totals(NamedTuple):
    documents: int
    tokens: int
    unknown_tokens: int
    reply_tokens: int | None = None  # None for text.


class _Segment(NamedTuple):
    text: str
    repeated_ids: int  # How many leading ids belong to the margin that overlaps the previous segment.
    ends_document: bool


def write_dataset(documents: DocumentReader | ConversationReader, tokenizer: Tokenizer, prefix: Path) -> Totals:
    """Write each document followed by one end token, or each fine-tuning example. Progress goes to stderr."""
    eos_id = require_end_token(tokenizer)
    if isinstance(documents, ConversationReader):
        return _write_examples(documents, ChatFormat(tokenizer, documents.rules), prefix)
    unknown_tokens = 0
    with _writing(prefix, tokenizer, eos_id) as (writer, show_progress):
        for ids, lengths in Encoder(tokenizer, len(os.sched_getaffinity(0))).encode(documents):
            writer.extend(ids)
            writer.index_documents(lengths)
            unknown_tokens += count_unknown(ids, tokenizer)
            show_progress()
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


def unknown_warning(share: float) -> str:
    """A warning to append to the fraction of unknown tokens, if it is high. Training itself would not fail."""
    return " (that is many: does the tokenizer suit this text?)" if share > _HIGH_UNKNOWN_FRACTION else ""


class Encoder:
    def __init__(self, tokenizer: Tokenizer, threads: int = 1) -> None:
        """`threads` is the tokenizer's thread count. Many threads beat the single-threaded word cache."""
        self.tokenizer, self._eos_id = tokenizer, require_end_token(tokenizer)
        use_cache = threads <= _MAX_THREADS_FOR_WORD_CACHE and splits_at_spaces(tokenizer)
        self._cache = WordCache(tokenizer) if use_cache else None
        self._overlap = threads > 1

    def encode(self, documents: Iterable[Iterable[str]]) -> Iterator[tuple[np.ndarray, list[int]]]:
        """Batches of ids, end tokens included, each with the lengths of the documents that end in it."""
        segments = (segment for chunks in documents for segment in _segments(chunks, self.tokenizer))
        batches = in_batches(segments, lambda segment: len(segment.text), _BATCH_CHARACTERS, _BATCH_SEGMENTS)
        length = 0
        for batch, encoded in _map_ahead(self._ids, batches) if self._overlap else map(self._ids, batches):
            run, lengths = array("I"), []
            for segment, ids in zip(batch, encoded, strict=True):
                del ids[: segment.repeated_ids]
                run += ids
                length += len(ids)
                if segment.ends_document:
                    run.append(self._eos_id)
                    lengths.append(length + 1)
                    length = 0
            yield np.asarray(run), lengths

    def tokens_lost(self, before: Sequence[str], after: Sequence[str]) -> int:
        """The net tokens lost by replacing documents `before` with `after`. Only changed sentences are tokenized."""
        by_sentence = bool(self._cache and after)
        counts = Counter(_sentences(before) if by_sentence else before)
        counts.subtract(_sentences(after) if by_sentence else after)
        changed = {text: count for text, count in counts.items() if count}
        lengths = (length for _, run in self.encode(map(in_chunks, changed)) for length in run)
        lost = sum(count * (length - 1) for count, length in zip(changed.values(), lengths, strict=True))
        return lost + len(before) - len(after)  # The end tokens.

    def _ids(self, batch: list[_Segment]) -> tuple[list[_Segment], list[array[int]]]:
        texts = [segment.text for segment in batch]
        if self._cache:
            return batch, self._cache.encode_batch(texts)
        return batch, [array("I", ids) for ids in self.tokenizer.encode_batch(texts)]


@contextmanager
def _writing(
    prefix: Path, tokenizer: Tokenizer, eos_id: int, chat_format: str = ""
) -> Iterator[tuple[DatasetWriter, Callable[[], None]]]:
    """A dataset's writer, and a function that shows its counts so far."""
    writer = DatasetWriter(prefix, tokenizer.fingerprint, tokenizer.vocab_size, eos_id, chat_format)

    def show_progress() -> None:
        progress.update(task, description=f"Tokenizing: {writer.documents:,} documents, {writer.tokens:,} tokens")

    with writer, ProgressDisplay() as progress:
        task = progress.add_task("Tokenizing", total=None)
        yield writer, show_progress


def _write_examples(reader: ConversationReader, chat: ChatFormat, prefix: Path) -> Totals:
    tokenizer, conversations = chat.tokenizer, reader.read(chat.turns)
    unknown_tokens = reply_tokens = 0
    with _writing(prefix, tokenizer, chat.end_id, chat.fingerprint) as (writer, show_progress):
        while batch := list(islice(conversations, _BATCH_CONVERSATIONS)):
            for runs in chat.examples(batch):
                writer.add_example(runs)
                reply_tokens += sum(map(len, runs[1::2]))
                unknown_tokens += sum(count_unknown(run, tokenizer) for run in runs)
            show_progress()
    return Totals(writer.documents, writer.tokens, unknown_tokens, reply_tokens)


def _sentences(texts: Iterable[str]) -> Iterator[str]:
    """Cut before each space that follows a full stop, which changes no id if `splits_at_spaces` holds."""
    for text in texts:
        runs = text.split(". ")
        yield from (" " * (number > 1) + run + "." * (number < len(runs)) for number, run in enumerate(runs, 1))


def _segments(chunks: Iterable[str], tokenizer: Tokenizer) -> Iterator[_Segment]:
    """Cut a document so that the segments' ids, concatenated, equal those of the whole.

    Each segment repeats the end of the one before, because some tokenizers treat the start of a text specially.
    """
    text, repeated_ids = "", 0
    for chunk in chunks:
        start = len(text)
        text += chunk
        if start and (found := _find_cut(text, start, tokenizer)):
            cut, margin_ids = found
            yield _Segment(text[:cut], repeated_ids, False)
            text, repeated_ids = text[cut - _MARGIN :], margin_ids
    yield _Segment(text, repeated_ids, True)


def _find_cut(text: str, start: int, tokenizer: Tokenizer) -> tuple[int, int] | None:
    """A word's end that no token crosses, and the number of ids in the margin before it.

    A long stretch with no word's end, such as blank lines or DNA, is cut inside a word to bound the memory.
    """
    ends = _WORD_END if len(text) < _LONGEST_SEGMENT else _ANYWHERE
    for word_end in islice(ends.finditer(text, max(start, _MARGIN), len(text) - _MARGIN), _CUTS_TRIED_PER_CHUNK):
        cut = word_end.start()
        before = tokenizer.encode(text[cut - _MARGIN : cut])
        if tokenizer.encode(text[cut - _MARGIN : cut + _MARGIN])[: len(before)] == before:
            return cut, len(before)
    return None


def _map_ahead(function: Callable[[_Item], _Result], items: Iterable[_Item]) -> Iterator[_Result]:
    """`map` with prefetch, so that the tokenizer's threads stay busy while Python reads and writes."""
    with ThreadPoolExecutor(_BATCHES_IN_FLIGHT) as threads:
        started: deque[Future[_Result]] = deque()
        for item in items:
            started.append(threads.submit(function, item))
            if len(started) > _BATCHES_IN_FLIGHT:
                yield started.popleft().result()
        yield from (future.result() for future in started)
