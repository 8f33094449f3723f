"""The time and memory of the whole command, with every stage on."""

import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from curatebench.corpora import BOOLQ, LAMBADA, quality_samples, remixed, write_texts

SHAPES = ("jsonl", "text")
_SECONDS_BETWEEN_SAMPLES = 0.2  # Each lists every process of the machine.


class Run(NamedTuple):
    seconds: float
    cpu_seconds: float
    memory: int  # The peak of all its processes' resident memory, with shared pages counted in each.
    tokens: int  # Those read.


def measure(data: Path, folder: Path, vocabulary: Path, shape: str, size: int) -> Run:
    """The input is one file: JSON Lines, or plain text."""
    folder.mkdir()
    corpus, config = folder / f"corpus.{shape}", folder / "config.yaml"
    if shape == "jsonl":
        write_texts(corpus, remixed(data, size))
    else:
        with corpus.open("w", encoding="utf-8") as file:
            file.writelines(text + "\n" for text in remixed(data, size))
    # A text file's parts are all alike, and a low alpha makes sure that some pass the classifier.
    settings = dict.fromkeys(("repair", "cleanup", "language", "exact_duplicates", "near_duplicates"), True) | {
        "out": str(folder / "out"),
        "sources": str(corpus),
        "quality": quality_samples(data, folder) | {"alpha": 0.25},
        "decontaminate": {"tasks": [str(data / LAMBADA), str(data / BOOLQ)], "max_cuts": 1000},
        "tokenizer": str(vocabulary),
    }
    config.write_text(json.dumps(settings))
    before, started, memory = os.times(), time.perf_counter(), 0
    with psutil.Popen(
        [Path(sys.executable).with_name("mtnlg-data"), "curate", config], stdout=subprocess.DEVNULL
    ) as job:
        while job.poll() is None:
            with suppress(psutil.Error):
                memory = max(memory, sum(each.memory_info().rss for each in (job, *job.children(recursive=True))))
            time.sleep(_SECONDS_BETWEEN_SAMPLES)
    if job.returncode:
        raise SystemExit(f"Curation failed with status {job.returncode}")
    seconds, cpu_seconds = time.perf_counter() - started, sum(os.times()[2:4]) - sum(before[2:4])
    tokens = json.loads((folder / "out/report.json").read_bytes())["sources"][0]["stages"][0]["size"]
    shutil.rmtree(folder)
    return Run(seconds, cpu_seconds, memory, tokens)
