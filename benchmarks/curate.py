"""Measures curation: what it removes, how fast it tokenizes, and how its time and memory grow.

    python benchmarks/curate.py removal tokenizing scaling --data ../shared/data

The exit status is 1 if a measure misses its target.
"""

import argparse
import os
import statistics
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from curatebench import corpora, planted, scaling, tokenizing
from genbench.machine import describe_cpu
from mtnlg.text.tokenizer import Tokenizer

MB = 10**6
_MOST_MEMORY = 2000 * MB
_MOST_GROWTH = 1.15  # Of the time that each megabyte takes.


def removal(arguments: argparse.Namespace, folder: Path) -> Iterator[bool]:
    copies, originals = planted.planted_copies(arguments.data, folder, None)
    for low, high in ((0.9, 1.1), (0.8, 0.9), (0.5, 0.8), (0, 0.5)):
        removed = [copy.removed for copy in copies if low <= copy.similarity < high]
        print(f"Copies with Jaccard similarity {low} to {min(high, 1)}: {sum(removed)} of {len(removed)} removed")
        yield statistics.mean(removed) >= 0.95 if low == 0.9 else statistics.mean(removed) < 0.01 or high > 0.5
    print(f"Originals removed: {originals}")
    passages = planted.planted_passages(arguments.data, folder, None)
    print(f"Passages: {passages}")
    yield passages["left"] == 0
    samples = corpora.quality_samples(arguments.data, folder)
    print(f"Classifier: {corpora.run(folder / 'scored', sources=samples['good'], quality=samples)['classifier']}")


def tokenizing_speed(arguments: argparse.Namespace, folder: Path) -> Iterator[bool]:
    corpus = folder / "corpus.jsonl"
    corpora.write_texts(corpus, corpora.natural(arguments.data))
    print(f"Tokenizing {corpus.stat().st_size / MB:.1f} MB of JSON Lines")
    rates = tokenizing.compare(corpus, _vocabulary(arguments, folder), arguments.rounds)
    for name, own in rates.items():
        ratios = [ours / bare for ours, bare in zip(own, rates[tokenizing.BARE], strict=True)]
        spread = ", ".join(f"{ratio:.0%}" for ratio in ratios)
        print(f"{name}: {statistics.median(own):,.0f} tokens/s, {statistics.median(ratios):.0%} of bare ({spread})")
        yield statistics.median(ratios) >= 0.9


def growth(arguments: argparse.Namespace, folder: Path) -> Iterator[bool]:
    vocabulary, sizes = _vocabulary(arguments, folder), sorted(arguments.mb)
    print("| Input | MB | Tokens | Seconds | Seconds per MB | CPU seconds | Peak memory, MB |\n" + "|---" * 7 + "|")
    for shape in arguments.shapes:
        seconds_per_mb = []
        for size in sizes:
            run = scaling.measure(arguments.data, folder / "scaling", vocabulary, shape, size * MB)
            seconds_per_mb.append(run.seconds / size)
            print(
                f"| {shape} | {size} | {run.tokens:,} | {run.seconds:.1f} | {seconds_per_mb[-1]:.3f} "
                f"| {run.cpu_seconds:.1f} | {run.memory / MB:,.0f} |",
                flush=True,
            )
            yield run.memory < _MOST_MEMORY and seconds_per_mb[-1] <= _MOST_GROWTH * min(seconds_per_mb)


def _vocabulary(arguments: argparse.Namespace, folder: Path) -> Path:
    Tokenizer.load(arguments.tokenizer).save(folder / "vocabulary")
    return folder / "vocabulary"


MEASURES = {"removal": removal, "tokenizing": tokenizing_speed, "scaling": growth}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measures", nargs="+", choices=MEASURES)
    parser.add_argument("--data", type=Path, default=Path(__file__).parents[2] / "shared/data", help="the samples")
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    parser.add_argument("--rounds", type=int, default=3, help="of the tokenizing comparison")
    parser.add_argument("--mb", type=int, nargs="+", default=[50, 500], help="the sizes for scaling")
    parser.add_argument("--shapes", nargs="+", choices=scaling.SHAPES, default=scaling.SHAPES)
    arguments = parser.parse_args()
    print(f"{describe_cpu()}, {len(os.sched_getaffinity(0))} cores")
    with tempfile.TemporaryDirectory() as folder:
        met = [verdict for name in arguments.measures for verdict in MEASURES[name](arguments, Path(folder))]
    sys.exit(0 if all(met) else "A measure missed its target.")


if __name__ == "__main__":
    main()
