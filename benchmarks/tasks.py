"""Measures the quality of the four tasks on evenly spaced items of SQuAD, PIQA and CNN/DailyMail.

python benchmarks/tasks.py MODEL --data DIR [--limit N] [--only NAME,NAME] [--quantize int8] [--show]

DIR holds squad/dev-v1.1.json.gz, piqa/valid.jsonl, piqa/valid-labels.lst and cnn_dailymail/test_sample.jsonl.
"""

from __future__ import annotations

import argparse
import gzip
import json
import re
import string
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from mtnlg_serve import LLM

Item = dict[str, Any]
Measure = Callable[[LLM, Path, int], Iterator[tuple[float, str]]]  # Each item's score from 0 to 1, and its reply.


def spaced(items: list[Item], count: int) -> list[Item]:
    return items[:: max(1, len(items) // count)][:count]


def words(text: str) -> list[str]:
    """As SQuAD's script has them: lower case, with no punctuation or articles."""
    return re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(str.maketrans("", "", string.punctuation))).split()


def overlap_f1(given: list[str], expected: list[str]) -> float:
    return 2 * (Counter(given) & Counter(expected)).total() / max(1, len(given) + len(expected))


def squad(path: Path) -> list[Item]:
    """Each question with its paragraph, and with the twelve paragraphs around that."""
    items = []
    for article in json.loads(gzip.decompress(path.read_bytes()))["data"]:
        texts = [paragraph["context"] for paragraph in article["paragraphs"]]
        for index, paragraph in enumerate(article["paragraphs"]):
            long = "\n".join(texts[index // 12 * 12 :][:12])
            for asked in paragraph["qas"]:
                answers = [answer["text"] for answer in asked["answers"]]
                items.append({"context": texts[index], "long": long, "question": asked["question"], "answers": answers})
    return items


def piqa(data: Path) -> list[Item]:
    lines, labels = ((data / "piqa" / name).read_text().splitlines() for name in ("valid.jsonl", "valid-labels.lst"))
    return [json.loads(line) | {"label": int(label)} for line, label in zip(lines, labels, strict=True)]


def answer(llm: LLM, data: Path, count: int, extractive: bool, passage: str = "context") -> Iterator[tuple[float, str]]:
    for item in spaced(squad(data / "squad/dev-v1.1.json.gz"), count):
        given = llm.answer(item[passage], item["question"], extractive=extractive).answer
        score = max(overlap_f1(words(given), words(expected)) for expected in item["answers"])
        yield score, f"{item['question']} {given!r} (expected {item['answers'][0]!r})"


def choose(llm: LLM, data: Path, count: int, normalize: Any) -> Iterator[tuple[float, str]]:
    for item in spaced(piqa(data), count):
        reply = llm.choose(f"Question: {item['goal']}\nAnswer:", [item["sol1"], item["sol2"]], normalize=normalize)
        yield reply.index == item["label"], repr(reply)


def reason(llm: LLM, data: Path, count: int) -> Iterator[tuple[float, str]]:
    for item in spaced(piqa(data), count):
        choices = [item["sol1"], item["sol2"]]
        reply = llm.reason(item["goal"], list(dict.fromkeys(choices)), max_tokens=64, seed=1)
        yield reply.answer == choices[item["label"]], f"{item['goal']} {reply!r}"


def summarize(llm: LLM, data: Path, count: int) -> Iterator[tuple[float, str]]:
    articles = list(map(json.loads, (data / "cnn_dailymail/test_sample.jsonl").read_text().splitlines()))
    for item in spaced(articles, count):
        summary = llm.summarize(item["article"]).summary
        given, expected = (re.findall(r"[a-z0-9]+", text.lower()) for text in (summary, item["highlights"]))
        yield overlap_f1(given, expected), repr(summary)


MEASURES: dict[str, tuple[Measure, int]] = {  # With the usual number of items.
    "answer": (partial(answer, extractive=False), 50),
    "answer-extractive": (partial(answer, extractive=True), 50),
    "answer-extractive-long": (partial(answer, extractive=True, passage="long"), 20),
    "choose-none": (partial(choose, normalize="none"), 100),
    "choose-tokens": (partial(choose, normalize="tokens"), 100),
    "choose-characters": (partial(choose, normalize="characters"), 100),
    "choose-unconditional": (partial(choose, normalize="unconditional"), 100),
    "reason": (reason, 20),
    "summarize": (summarize, 10),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--limit", type=int, help="items for each measure, at least 2")
    parser.add_argument("--only", default=",".join(MEASURES), help="from: %(default)s")
    parser.add_argument("--quantize")
    parser.add_argument("--cache-tokens", type=int, help="a small cache shortens the context, and so the windows")
    parser.add_argument("--show", action="store_true", help="print every reply")
    arguments = parser.parse_args()
    if unknown := set(arguments.only.split(",")) - set(MEASURES):
        parser.error(f"there is no measure {min(unknown)!r}")
    with LLM(arguments.model, quantize=arguments.quantize, cache_tokens=arguments.cache_tokens) as llm:
        for name in arguments.only.split(","):
            (measure, count), scores = MEASURES[name], []
            for score, reply in measure(llm, arguments.data, arguments.limit or count):
                scores.append(100.0 * score)
                if arguments.show:
                    print(f"  {score:.2f} {reply}")
            error = stdev(scores) / len(scores) ** 0.5
            print(f"{name}: {fmean(scores):.1f} ± {error:.1f} on {len(scores)} items", flush=True)


if __name__ == "__main__":
    main()
