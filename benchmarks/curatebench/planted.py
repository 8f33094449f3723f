"""How many planted copies and planted task passages curation removes."""

import random
import re
from pathlib import Path
from typing import NamedTuple

from curatebench.corpora import BOOLQ, LAMBADA, WEB, records, run, texts, write_texts

_EDIT_RATES = (0.002, 0.005, 0.009, 0.011, 0.02, 0.04, 0.07, 0.075, 0.09, 0.15)  # Dense near 0.9 and near 0.5.
_TRACE_WORDS = 8


class Copy(NamedTuple):
    similarity: float
    removed: bool


def shingles(text: str, length: int) -> set[tuple[str, ...]]:
    """Plain Python, so that it shares nothing with mtnlg's hashing."""
    words = re.findall(r"[^\W_]+", text.lower())
    return set(zip(*(words[start:] for start in range(length)), strict=False))


def planted_copies(data: Path, folder: Path, count: int | None) -> tuple[list[Copy], int]:
    """An edited copy of `count` web pages, or all, in a later source. Also, how many originals were removed."""
    pages, rng, copies = texts(data / WEB)[:count], random.Random(1), []
    for number, page in enumerate(pages):
        words = page.split(" ")
        for index in rng.sample(range(len(words)), round(len(words) * _EDIT_RATES[number % len(_EDIT_RATES)])):
            words[index] = f"edit{rng.randrange(10**6)}"
        copies.append(" ".join(words))
    sources = [write_texts(folder / "web.jsonl", pages), write_texts(folder / "copies.jsonl", copies)]
    report = run(folder / "deduplicated", sources=sources, near_duplicates=True)
    kept = {int(record["origin"].rpartition(" ")[2]) for record in records(folder / "deduplicated/copies.jsonl")}
    found = []
    for line, (page, copy) in enumerate(zip(pages, copies, strict=True), 1):
        before, after = shingles(page, 5), shingles(copy, 5)
        found.append(Copy(len(before & after) / len(before | after), line not in kept))
    return found, len(pages) - report["sources"][0]["documents"]


def planted_passages(data: Path, folder: Path, count: int | None) -> dict[str, int]:
    """`count` passages of each task, or all, each in the middle of a web page. One is left if 8 of its words are."""
    pages, rng, passages = texts(data / WEB), random.Random(1), []
    for task in (texts(data / LAMBADA), sorted(set(texts(data / BOOLQ, "passage")))):
        passages += rng.sample(task, count or len(task))
    hosts = [pages[number % len(pages)][:1600] for number in range(len(passages))]
    planted = [f"{host[:800]} {passage} {host[800:]}" for host, passage in zip(hosts, passages, strict=True)]
    tasks = [str(data / LAMBADA), str(data / BOOLQ)]
    run(folder / "cut", sources=write_texts(folder / "planted.jsonl", planted), decontaminate={"tasks": tasks})
    left = [""] * len(passages)
    for record in records(folder / "cut/planted.jsonl"):
        left[int(record["origin"].rpartition(" ")[2]) - 1] += record["text"] + " | "
    traces = [shingles(passage, _TRACE_WORDS) for passage in passages]
    return {
        "planted": len(passages),
        "left": sum(
            passage in text or bool(trace & shingles(text, _TRACE_WORDS))
            for passage, trace, text in zip(passages, traces, left, strict=True)
        ),
        "too_short": sum(not trace for trace in traces),
        "host_characters": sum(map(len, hosts)),
        "kept_characters": sum(map(len, left)),
    }
