"""The five phases of curation, each as a function of one item. No result depends on which task runs it."""

from __future__ import annotations

import json
import shutil
from collections.abc import Iterator
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from datatrove.data import Document

from mtnlg.utils.files import atomic_write
from mtnlg_data.curation.config import Source
from mtnlg_data.curation.filters import decontamination, dedup
from mtnlg_data.curation.filters.cleaning import Repair, cleanup_drop_reason, language_drop_reason
from mtnlg_data.curation.filters.quality import pareto_keeps
from mtnlg_data.curation.job import COMMON, EXACT, SHARD_STARTS, SURVIVORS, Job
from mtnlg_data.curation.reading import read_records
from mtnlg_data.curation.records import parts
from mtnlg_data.curation.shards import map_array, read_documents, write_array, write_documents
from mtnlg_data.curation.stats import EXCERPT_CHARACTERS, Stats
from mtnlg_data.curation.web import main_text
from mtnlg_data.curation.words import Words
from mtnlg_data.documents import in_chunks
from mtnlg_data.indexed_dataset import DatasetWriter, id_type_for
from mtnlg_data.tokenizing import count_unknown

Result = dict[str, Any]

_MAX_SHARD_DOCUMENTS = 100_000  # Their signatures are held in memory.
_COPIED_BYTES = 1 << 22
_repair = cache(Repair)


def read(job: Job, item: int) -> Result:
    """Files become shards of similar size, so that even one large file is shared among the workers."""
    stats = Stats()
    documents = _read_files(job, job.plan["reads"][item], stats)

    def shard(first: Document) -> Iterator[Document]:
        size = 0
        for count, document in enumerate(chain([first], documents), 1):
            yield document
            size += len(document.text)
            if size >= job.plan["shard_size"] or count >= _MAX_SHARD_DOCUMENTS:
                return

    counts = [write_documents(job.file("read", item, f"{n}.text"), shard(first)) for n, first in enumerate(documents)]
    return {"parts": len(counts), "ledger": stats.to_json()}


def filter_(job: Job, item: int) -> Result:
    """Runs the per-document filters, and stores the hashes and n-gram matches that later phases need."""
    config, shard, stats = job.config, job.shards[item], job.new_stats()
    minhash = config.near_duplicates and dedup.MinHash(config.near_duplicates, config.seed)
    exact, bands, rows, matches = [], [], [], [np.empty(0, decontamination.MATCH)]

    def kept() -> Iterator[Document]:
        source = config.sources[shard["source"]]
        documents = read_documents(job.file("read", shard["item"], f"{shard['part']}.text"))
        cleaned = _cleaned(job, source, documents, stats)
        for number, (document, words) in enumerate(_quality_filtered(job, source, cleaned, stats)):
            exact.append(dedup.exact_key(document.text))
            if minhash:
                keys, signature = minhash.sign(document.text, words)
                bands.append(keys)
                rows.append(signature)
            if config.decontaminate and len(found := job.matcher.matches(words, number)):
                matches.append(found)
            yield document

    count = write_documents(job.file("filter", item, "text"), kept())
    if count:
        write_array(job.file("filter", item, "keys.npy"), np.vstack([np.array(exact, np.uint64), *np.array(bands).T]))
    if rows:
        write_array(job.file("filter", item, "rows.npy"), np.array(rows))
    if config.decontaminate:
        write_array(job.file("filter", item, "matches.npy"), np.concatenate(matches))
    return {"documents": count, "ledger": stats.to_json()}


def compare(job: Job, item: int) -> Result:
    """Item 0 pairs the exact duplicates, and each later item the documents that share a MinHash band."""
    firsts = job.array(SHARD_STARTS)
    keys = np.empty(firsts[-1], np.uint64)
    for shard in np.flatnonzero(np.diff(firsts)).tolist():
        keys[firsts[shard] : firsts[shard + 1]] = map_array(job.file("filter", shard, "keys.npy"))[item]
    pairs = dedup.equal_pairs(keys)
    if item and (settings := job.config.near_duplicates):

        def signatures(documents: np.ndarray) -> np.ndarray:
            found = np.empty((len(documents), settings.bands * settings.rows), np.uint16)
            shards = np.searchsorted(firsts, documents, "right") - 1
            for shard in np.unique(shards).tolist():
                here = shards == shard
                found[here] = map_array(job.file("filter", shard, "rows.npy"))[documents[here] - firsts[shard]]
            return found

        pairs = dedup.similar_pairs(pairs, signatures, settings.similarity)
    write_array(job.file("compare", item, "npy"), pairs)
    return {}


def write(job: Job, item: int) -> Result:
    """Drops duplicates, cuts out contaminated passages and tokenizes."""
    stats = job.new_stats()
    documents = _final_documents(job, item, stats)
    sizes: list[int] = []
    unknown = 0
    with atomic_write(job.file("write", item, "out")) as file:
        if vocabulary := job.plan["vocabulary"]:
            id_type = id_type_for(vocabulary["vocab_size"])
            for ids, lengths in job.encoder.encode(in_chunks(document.text) for document in documents):
                file.write(ids.astype(id_type).tobytes())
                sizes += lengths
                unknown += count_unknown(ids, job.encoder.tokenizer)
        else:
            for document in documents:
                file.write(json.dumps({"text": document.text, "origin": document.id}, ensure_ascii=False).encode())
                file.write(b"\n")
                sizes.append(len(document.text))
    write_array(job.file("write", item, "sizes.npy"), np.array(sizes, np.int64))
    return {"documents": len(sizes), "size": sum(sizes), "unknown": unknown, "ledger": stats.to_json()}


def merge(job: Job, item: int) -> Result:
    """A source's shards become one dataset, or one JSON Lines file."""
    shards = [shard for shard in job.shards_of(item) if job.result("write", shard)["documents"]]
    prefix = job.staging / job.config.sources[item].name
    if shards and (vocabulary := job.plan["vocabulary"]):
        with DatasetWriter(prefix, **vocabulary) as writer:
            for shard in shards:
                with job.file("write", shard, "out").open("rb") as file:
                    while ids := file.read(_COPIED_BYTES):
                        writer.extend(np.frombuffer(ids, id_type_for(vocabulary["vocab_size"])))
                writer.index_documents(map_array(job.file("write", shard, "sizes.npy")).tolist())
    elif shards:
        with atomic_write(Path(f"{prefix}.jsonl")) as merged:
            for shard in shards:
                with job.file("write", shard, "out").open("rb") as file:
                    shutil.copyfileobj(file, merged)
    return {}


PHASES = {"read": read, "filter": filter_, "compare": compare, "write": write, "merge": merge}


def _read_files(job: Job, item: dict[str, Any], stats: Stats) -> Iterator[Document]:
    config, longest = job.config, job.config.max_characters
    for path in map(Path, item["files"]):
        for origin, text, kind in read_records(path, config.sources[item["source"]].text_key, longest, config.skip_bad):
            if kind in ("bad", "other"):
                stats.record(kind, Document("", origin), text)
            elif not text or text.isspace():
                stats.record("empty", Document("", origin), "it is empty")
            elif kind == "html" and config.extract and not (text := main_text(text)):
                stats.record("extract", Document("", origin), "the page has no main text")
            else:
                for number, part in enumerate(parts([text], longest), 1):
                    if not part.isspace():
                        yield Document(part, origin if number == 1 else f"{origin}, part {number}")


def _cleaned(job: Job, source: Source, documents: Iterator[Document], stats: Stats) -> Iterator[Document]:
    repair, cleanup, language = (job.config.applies(stage, source) for stage in ("repair", "cleanup", "language"))
    for document in documents:
        if repair and (text := _repair().format(document.text)) != document.text:
            if not text.strip():
                stats.record("repair", document, "it holds only control characters")
                continue
            stats.record("repair", document, "repaired", [text], text=_first_repair(document.text, text))
            document.text = text
        if cleanup and (why := cleanup_drop_reason(document.text)):
            stats.record("cleanup", document, why)
        elif language and (why := language_drop_reason(document.text, language)):
            stats.record("language", document, why)
        else:
            yield document


def _first_repair(before: str, after: str) -> str:
    index = next((n for n, (old, new) in enumerate(zip(before, after, strict=False)) if old != new), len(after))
    window = slice(max(0, index - 30), index + 50)
    return f"{before[window]}\nbecame\n{after[window]}"


def _quality_filtered(
    job: Job, source: Source, documents: Iterator[Document], stats: Stats
) -> Iterator[tuple[Document, Words]]:
    config, quality = job.config, job.config.applies("quality", source)
    no_words = None if quality or config.near_duplicates or config.decontaminate else Words("")
    for document in documents:
        words = Words(document.text) if no_words is None else no_words
        score = job.classifier.score(words) if quality else 1
        if quality and not pareto_keeps(document.text, score, quality.alpha, config.seed):
            why = f"it scored {score:.2f}, a {(2 - score) ** -quality.alpha:.0%} chance of staying"
            stats.record("quality", document, why)
        else:
            yield document, words


def _final_documents(job: Job, shard: int, stats: Stats) -> Iterator[Document]:
    settings, first = job.config.decontaminate, int(job.array(SHARD_STARTS)[shard])
    survivors, exact = job.array(SURVIVORS), job.array(EXACT)
    matches = np.empty(0, decontamination.MATCH)
    if settings:
        matches = map_array(job.file("filter", shard, "matches.npy"))
        matches = matches[matches["long"] | ~job.array(COMMON)[matches["ngram"]]]
    matched_documents = np.ascontiguousarray(matches["document"])
    contaminated = set(np.unique(matched_documents).tolist())
    for number, document in enumerate(read_documents(job.file("filter", shard, "text"))):
        if (survivor := int(survivors[first + number])) != first + number:
            stage = "exact_duplicates" if exact[first + number] else "near_duplicates"
            stats.record(stage, document, "a copy of", survivor=survivor)
        elif settings and number in contaminated:
            found = matches[slice(*np.searchsorted(matched_documents, [number, number + 1]))]
            fragments, why = decontamination.cut(document.text, found, settings)
            passage = document.text[found["start"][0] : found["end"].max()][:EXCERPT_CHARACTERS]
            stats.record("decontaminate", document, why, fragments, text=passage)
            yield from (Document(fragment, document.id) for fragment in fragments)
        else:
            yield document
