"""Tokenizing beside the `tokenizers` library's bare batch rate. Each run is a new process, with a cold word cache."""

import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import tokenizers

from curatebench.corpora import run, texts
from mtnlg.text.tokenizer import Tokenizer
from mtnlg_data.curation import driver
from mtnlg_data.documents import DocumentReader
from mtnlg_data.tokenizing import write_dataset

BARE = "encode_batch_fast"
_BARE_BATCH = 1000

Timing = tuple[int, float]  # Tokens, less the end tokens; and seconds.


def bare(corpus: Path, vocabulary: Path) -> Timing:
    """The library's quickest call, on texts in memory, with the ids left unread."""
    backend, documents = tokenizers.Tokenizer.from_file(str(vocabulary / "tokenizer.json")), texts(corpus)
    count, started = 0, time.perf_counter()
    for start in range(0, len(documents), _BARE_BATCH):
        count += sum(map(len, backend.encode_batch_fast(documents[start : start + _BARE_BATCH], False, False)))
    return count, time.perf_counter() - started


def tokenize_command(corpus: Path, vocabulary: Path) -> Timing:
    """From JSON Lines on disk to a synced dataset."""
    tokenizer = Tokenizer.load(vocabulary)
    assert tokenizer.fingerprint  # A part of starting, like the load.
    started = time.perf_counter()
    totals = write_dataset(DocumentReader([corpus]), tokenizer, corpus.with_name("tokens"))
    return totals.tokens - totals.documents, time.perf_counter() - started


def curate_command(corpus: Path, vocabulary: Path) -> Timing:
    """The phases that tokenize shards and merge them into a synced dataset, with the start of their workers."""
    seconds, run_phase = {}, driver._run

    def timed(job: object, runner: object, phase: str, count: int) -> None:
        started = time.perf_counter()
        run_phase(job, runner, phase, count)
        seconds[phase] = time.perf_counter() - started

    with mock.patch.object(driver, "_run", timed):
        (source,) = run(corpus.with_name("curated"), sources=str(corpus), tokenizer=str(vocabulary))["sources"]
    return source["size"] - source["documents"], seconds["write"] + seconds["merge"]


CONTENDERS: dict[str, Callable[[Path, Path], Timing]] = {
    BARE: bare,
    "mtnlg-data tokenize": tokenize_command,
    "mtnlg-data curate": curate_command,
}


def compare(corpus: Path, vocabulary: Path, rounds: int) -> dict[str, list[float]]:
    """Each contender's tokens a second in each round."""
    rates: dict[str, list[float]] = {name: [] for name in CONTENDERS}
    counts = set()
    for _ in range(rounds):
        for name, contender in CONTENDERS.items():
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
                count, seconds = process.submit(contender, corpus, vocabulary).result()
            counts.add(count)
            rates[name].append(count / seconds)
    if len(counts) > 1:
        raise SystemExit(f"The contenders gave different numbers of tokens: {sorted(counts)}")
    return rates
